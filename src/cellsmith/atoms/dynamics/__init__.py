"""Molecular dynamics and swap Monte Carlo, as a method on the device loop."""
