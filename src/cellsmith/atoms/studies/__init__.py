"""Calculations that expand a structure into many, run those, and reduce their results."""
