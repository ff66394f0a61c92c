"""Harmonic vibrations from finite displacements: of crystals on phonopy, and of molecules and adsorbates."""
