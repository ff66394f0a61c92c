"""What an outside model may read of a structure beside its geometry: charge, spin, per-atom arrays."""

from collections.abc import Mapping

import numpy as np
from ase import Atoms

Extras = dict[str, np.ndarray]

SYSTEM_SHAPES = ((), (3,), (3, 3))  # in `info`: a number, a vector or a tensor
NOT_INPUTS = {"numbers", "positions", "masses", "energy", "forces", "stress"}
# From a name in `Atoms` to one that TorchSim's models look for as well.
SYSTEM_NAMES = {
    "charge": "total_charge",
    "total_charge": "charge",
    "spin": "total_spin",
    "total_spin": "spin",
}
ATOM_NAMES = {"initial_charges": "partial_charges", "initial_magmoms": "magnetic_moments"}


def _numeric(items: Mapping[str, object], other_names: dict[str, str]) -> Extras:
    found = {}
    for name, value in items.items():
        is_flat = isinstance(value, list | tuple) and all(map(np.isscalar, value))
        if isinstance(name, str) and (is_flat or np.isscalar(value) or isinstance(value, np.ndarray)):
            array = np.asarray(value)
            if array.dtype.kind in "biuf" and name not in NOT_INPUTS:
                found[name] = array
    return {other: found[name] for name, other in other_names.items() if name in found} | found


def system_extras(atoms: Atoms) -> Extras:
    return {name: v for name, v in _numeric(atoms.info, SYSTEM_NAMES).items() if v.shape in SYSTEM_SHAPES}


def atom_extras(atoms: Atoms) -> Extras:
    """Without those that would pass for the structure's own, such as a column of charges named `charge`."""
    taken = SYSTEM_NAMES.keys() | system_extras(atoms).keys()
    return {name: v for name, v in _numeric(atoms.arrays, ATOM_NAMES).items() if name not in taken}


def same_extras(a: Atoms, b: Atoms) -> bool:
    for first, second in ((a.info, b.info), (a.arrays, b.arrays)):
        ours = _numeric(first, {})
        theirs = _numeric(second, {})
        if ours.keys() != theirs.keys():
            return False
        if not all(np.array_equal(ours[name], theirs[name], equal_nan=True) for name in ours):
            return False
    return True
