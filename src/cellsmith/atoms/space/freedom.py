"""Whether a structure's cell moves, and along which directions."""

import math
from numbers import Real
from typing import NamedTuple

import numpy as np
from ase import Atoms

from cellsmith.atoms.files.fields import VERSION_KEY
from cellsmith.atoms.space.constraints import Constraints
from cellsmith.atoms.space.strains import CellRules, strain_projector
from cellsmith.atoms.space.vacuum import Kind, shape_of
from cellsmith.core.errors import InputError

# A result has its volume under the key of what it was taken for. While it has that volume it is taken for the
# same. A slab that is cut from a relaxed crystal inherits the key, but not the volume.
VOLUME_KEYS = {Kind.BULK: "cellsmith_bulk_volume", Kind.VACUUM: "cellsmith_box_volume"}
_KEYS = frozenset(VOLUME_KEYS.values())
VOLUME_TOLERANCE = 1e-4  # relative; a file's rounding is less


class Freedom(NamedTuple):
    strains: np.ndarray | None  # the projector on the strains allowed; None for a fixed cell
    kind: Kind | None = None  # what it was taken for, if that had to be decided


FIXED = Freedom(None)


def remember_kind(atoms: Atoms, kind: Kind, volume: float) -> None:
    for key in _KEYS:
        atoms.info.pop(key, None)
    atoms.info[VOLUME_KEYS[kind]] = volume


def _earlier_kind(atoms: Atoms) -> Kind | None:
    if _KEYS.isdisjoint(atoms.info):
        return None
    for kind, key in VOLUME_KEYS.items():
        volume = atoms.info.get(key)
        if isinstance(volume, Real) and math.isclose(volume, atoms.cell.volume, rel_tol=VOLUME_TOLERANCE):
            return kind
    return None


def _was_freed_by_version_1(atoms: Atoms) -> bool:
    """Those results hold no volume, so this counts only where the geometry leaves room for doubt."""
    is_version_1 = np.array_equal(atoms.info.get(VERSION_KEY), 1)
    return is_version_1 and np.array_equal(atoms.info.get("cell_relaxed"), True)


def _automatic_kind(atoms: Atoms, lattice: np.ndarray, surely_bulk: bool) -> Kind:
    kind = _earlier_kind(atoms)
    if kind is None:
        kind = Kind.BULK if surely_bulk else shape_of(atoms, lattice, _was_freed_by_version_1(atoms)).kind
    if kind is Kind.AMBIGUOUS:
        raise InputError(
            "its gaps could be vacuum, or those of a loose crystal: give --cell free or --cell fixed"
        )
    return kind


def _periodic_directions(
    atoms: Atoms, lattice: np.ndarray, surely_bulk: bool, rules: CellRules
) -> np.ndarray:
    """Orthonormal rows, for a cell that was told to move. A gap that may be no vacuum is taken for none."""
    known_bulk = surely_bulk or _earlier_kind(atoms) is Kind.BULK
    if rules.choice == "auto" and atoms.pbc.any() and not known_bulk:
        shape = shape_of(atoms, lattice, _was_freed_by_version_1(atoms))
        if shape.kind is Kind.VACUUM or _earlier_kind(atoms) is Kind.VACUUM:
            return shape.directions
    periodic = atoms.pbc.sum()
    return np.eye(3) if periodic == 3 else np.linalg.svd(lattice[:periodic])[2][:periodic]


def cell_freedom(
    atoms: Atoms, lattice: np.ndarray, constraints: Constraints | None, surely_bulk: bool, rules: CellRules
) -> Freedom:
    """Raise InputError where the rules cannot be honoured, or do not say enough."""
    if rules.choice == "fixed":
        return FIXED
    rotations = constraints.rotations if constraints else None
    option = rules.option
    if rules.choice == "auto" and not option:
        holds_atoms = constraints is not None and constraints.holds_atoms
        if holds_atoms or not (surely_bulk or atoms.pbc.all()):
            return FIXED
        kind = _automatic_kind(atoms, lattice, surely_bulk)
        return Freedom(strain_projector(rules, rotations) if kind is Kind.BULK else None, kind)
    directions = _periodic_directions(atoms, lattice, surely_bulk, rules)
    if len(directions) == 3:
        return Freedom(strain_projector(rules, rotations), Kind.BULK)
    if len(directions) == 0 and not option:
        return FIXED
    if len(directions) == 0:
        advice = "; give --cell free to move its box all the same" if atoms.pbc.any() else ""
        raise InputError(f"it is periodic in no direction, so {option} has nothing to act on{advice}")
    if rules.under_pressure and atoms.cell.rank < 3:
        raise InputError("a pressure needs three cell vectors, for the volume")
    kind_of_box = Kind.VACUUM if atoms.pbc.all() else None
    return Freedom(strain_projector(rules, rotations, directions), kind_of_box)
