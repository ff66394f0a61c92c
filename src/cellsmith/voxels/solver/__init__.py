"""The matrix-free solver: a grid, its operator, preconditioners and conjugate gradients."""
