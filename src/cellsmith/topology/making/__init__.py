"""From a density to a cell that can be made, and the verdict on it."""
