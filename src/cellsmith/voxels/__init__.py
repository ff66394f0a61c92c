"""Periodic voxel cells: a matrix-free finite-element solver, and the effective properties it gives."""
