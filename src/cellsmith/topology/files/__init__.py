"""Tensor tables to read, checkpoints, and what a design is exported as."""
