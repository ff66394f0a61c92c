"""The outer iteration of a design, and the two ways to propose its steps."""
