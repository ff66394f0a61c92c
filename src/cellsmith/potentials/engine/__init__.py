"""One engine for NequIP and MACE networks, with a hand-written backward pass."""
