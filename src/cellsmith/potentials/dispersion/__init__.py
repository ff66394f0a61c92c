"""Dispersion by the D3 method, as a term that adds to any model."""
