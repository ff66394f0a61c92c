"""The coordinates that atoms and cells move in, and what holds them."""
