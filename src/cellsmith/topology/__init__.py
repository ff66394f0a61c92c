"""Design of unit cells: targets, objective, optimizers, finishing and export."""
