"""Interatomic potentials: neighbour lists, the equivariant engine, checkpoint readers and adapters."""
