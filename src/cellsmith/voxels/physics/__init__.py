"""Materials, the finite element, and what follows from an effective tensor."""
