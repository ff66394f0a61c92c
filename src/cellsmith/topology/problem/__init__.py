"""What a design minimizes on one grid, with its derivatives."""
