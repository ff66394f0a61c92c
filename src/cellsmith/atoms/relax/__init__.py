"""Relaxation: the minimization of the enthalpy."""
