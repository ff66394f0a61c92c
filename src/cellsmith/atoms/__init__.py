"""Batched relaxation of atomic structures."""
