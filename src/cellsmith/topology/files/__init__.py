"""Checkpoints, and what a design is exported as."""
