"""Other packages' structures as ASE's."""

from ase import Atoms

from cellsmith.core.errors import InputError


def convert(item: object) -> Atoms:
    if isinstance(item, Atoms):
        return item
    raise InputError(f"expected a structure, got {type(item).__name__}")
