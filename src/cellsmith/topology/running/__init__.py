"""A run in progress: its design variable, where it stands, and what it has recorded."""
