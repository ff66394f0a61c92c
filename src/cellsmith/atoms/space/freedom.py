"""Whether a structure's cell moves, and along which directions."""

import math
from numbers import Real
from typing import NamedTuple

import numpy as np
from ase import Atoms

from cellsmith.atoms.files.fields import VERSION_KEY
from cellsmith.atoms.space.constraints import Constraints
from cellsmith.atoms.space.strains import EVERY_STRAIN, CellRules, strain_projector
from cellsmith.atoms.space.vacuum import Kind, shape_of
from cellsmith.core.errors import InputError

# A result has its volume under the key of what it was taken for, and its number of atoms. While it has both,
# it is taken for the same. A slab that is cut from a relaxed crystal inherits the keys, but not both numbers.
ATOMS_KEY = "cellsmith_atoms"
VOLUME_KEYS = {Kind.BULK: "cellsmith_bulk_volume", Kind.VACUUM: "cellsmith_box_volume"}
VOLUME_TOLERANCE = 1e-4  # relative; a file's rounding is less


class Freedom(NamedTuple):
    strains: np.ndarray | None  # the projector on the strains allowed; None for a fixed cell
    kind: Kind | None = None  # what it was taken for, if that had to be decided


FIXED = Freedom(None)


def remember_kind(atoms: Atoms, kind: Kind, volume: float) -> None:
    for key in VOLUME_KEYS.values():
        atoms.info.pop(key, None)
    atoms.info[VOLUME_KEYS[kind]] = volume
    atoms.info[ATOMS_KEY] = len(atoms)


def _kind_at_this_volume(atoms: Atoms) -> Kind | None:
    for kind, key in VOLUME_KEYS.items():
        volume = atoms.info.get(key)
        if isinstance(volume, Real) and math.isclose(volume, atoms.cell.volume, rel_tol=VOLUME_TOLERANCE):
            return kind
    return None


def _earlier_kind(atoms: Atoms) -> Kind | None:
    if ATOMS_KEY in atoms.info:
        return _kind_at_this_volume(atoms) if np.array_equal(atoms.info[ATOMS_KEY], len(atoms)) else None
    was_boxed = VOLUME_KEYS[Kind.VACUUM] in atoms.info and _kind_at_this_volume(atoms) is Kind.VACUUM
    return Kind.VACUUM if was_boxed else None


def _may_have_been_freed(atoms: Atoms) -> bool:
    """Older results lack the atoms' number or the volume, so this counts only where there is doubt."""
    if np.array_equal(atoms.info.get(VERSION_KEY), 1):
        return np.array_equal(atoms.info.get("cell_relaxed"), True)
    return ATOMS_KEY not in atoms.info and _kind_at_this_volume(atoms) is Kind.BULK


def _kind_when_fixed(atoms: Atoms, lattice: np.ndarray, surely_bulk: bool) -> Kind | None:
    """A user who fixes a cell calls its gaps vacuum, unless it is plainly a crystal."""
    if not atoms.pbc.all():
        return None
    if _earlier_kind(atoms) is Kind.VACUUM:
        return Kind.VACUUM
    is_bulk = surely_bulk or shape_of(atoms, lattice).kind is Kind.BULK
    return Kind.BULK if is_bulk else Kind.VACUUM


def _kind_when_moved(atoms: Atoms, rules: CellRules) -> Kind | None:
    """Of a cell that moves in three directions. Freeing only some strains does not call a sheet bulk."""
    has_every_strain = rules.mask == EVERY_STRAIN and not (rules.hydrostatic or rules.constant_volume)
    if rules.choice == "auto" or has_every_strain:
        return Kind.BULK
    return _earlier_kind(atoms)


def _automatic_kind(atoms: Atoms, lattice: np.ndarray, surely_bulk: bool) -> Kind:
    earlier = _earlier_kind(atoms)
    if earlier:
        return earlier
    kind = Kind.BULK if surely_bulk else shape_of(atoms, lattice, _may_have_been_freed(atoms)).kind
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
        shape = shape_of(atoms, lattice, _may_have_been_freed(atoms))
        if Kind.VACUUM in (shape.kind, _earlier_kind(atoms)):
            return shape.directions
    periodic = atoms.pbc.sum()
    return np.eye(3) if periodic == 3 else np.linalg.svd(lattice[:periodic])[2][:periodic]


def cell_freedom(
    atoms: Atoms, lattice: np.ndarray, constraints: Constraints | None, surely_bulk: bool, rules: CellRules
) -> Freedom:
    """Raise InputError where the rules cannot be honoured, or do not say enough."""
    if rules.choice == "fixed":
        return Freedom(None, _kind_when_fixed(atoms, lattice, surely_bulk))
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
        return Freedom(strain_projector(rules, rotations), _kind_when_moved(atoms, rules))
    if len(directions) == 0 and not option:
        return FIXED
    if len(directions) == 0:
        advice = "; give --cell free to move its box all the same" if atoms.pbc.any() else ""
        raise InputError(f"it is periodic in no direction, so {option} has nothing to act on{advice}")
    if rules.under_pressure and atoms.cell.rank < 3:
        raise InputError("a pressure needs three cell vectors, for the volume")
    kind_of_box = Kind.VACUUM if atoms.pbc.all() else None
    return Freedom(strain_projector(rules, rotations, directions), kind_of_box)
