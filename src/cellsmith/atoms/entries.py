"""One structure on the host: checked and prepared on its way in, and rebuilt as `Atoms` on its way out."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.data import chemical_symbols, covalent_radii

from cellsmith.atoms.constraints import Constraints, read_constraints, strain_projector, symmetrized
from cellsmith.atoms.settings import SINGLE_POINT, Settings
from cellsmith.core.errors import InputError
from cellsmith.potentials.batch import Potential
from cellsmith.potentials.neighbours import FARTHEST, search_lattice, sphere

MOST_ATOMS = 5_000_000  # a sort key has 24 bits for the row
VACUUM = 4.5  # A between the covalent spheres on either side of an empty plane; graphite has 1.8


@dataclass
class Entry:
    key: Any  # the caller's
    atoms: Atoms
    lattice: np.ndarray
    edges: float  # for each atom, from the mean density
    constraints: Constraints | None
    strains: np.ndarray | None  # the projector on the strains allowed; None for a fixed cell
    frames: list[tuple] = field(default_factory=list)


def has_vacuum(atoms: Atoms, lattice: np.ndarray) -> bool:
    """Whether a wide empty slab lies parallel to a face of the cell."""
    inverse = np.linalg.inv(lattice)
    heights = 1 / np.sqrt((inverse * inverse).sum(axis=0))
    if heights.max() < VACUUM:
        return False
    depths = (atoms.positions @ inverse) % 1 * heights
    radii = covalent_radii[atoms.numbers][:, None]
    bottoms, tops = np.sort(depths - radii, axis=0), np.sort(depths + radii, axis=0)
    gaps = np.vstack([bottoms[1:], bottoms[:1] + heights]) - np.maximum(tops, tops[-1] - heights)
    return bool(gaps.max() > VACUUM)


def _cell_moves(atoms: Atoms, lattice: np.ndarray, constraints: Constraints | None, cell: str) -> bool:
    if cell == "auto":
        held = constraints is not None and not constraints.free.all()
        return bool(atoms.pbc.all()) and not held and not has_vacuum(atoms, lattice)
    if cell == "free" and atoms.pbc.any() and atoms.cell.rank < 3:
        raise InputError("a free cell needs three cell vectors, for its volume")
    return cell == "free" and bool(atoms.pbc.any())


def prepare(key: Any, atoms: Atoms, potential: Potential, settings: Settings) -> Entry:
    """Raise InputError, with the reason, for a structure that cannot run."""
    if not 0 < len(atoms) <= MOST_ATOMS:
        raise InputError(f"it has {len(atoms):,} atoms, and from 1 to {MOST_ATOMS:,} can be run")
    if not (np.abs(atoms.positions).max() < FARTHEST and np.abs(atoms.cell.array).max() < FARTHEST):
        raise InputError(f"its positions or cell are not finite, or pass {FARTHEST:,.0f} A")
    if not 0 <= atoms.numbers.min() <= atoms.numbers.max() < len(chemical_symbols):
        raise InputError("it has an atomic number that belongs to no element")
    potential.admit(atoms.numbers)
    atoms = symmetrized(atoms) if settings.keep_symmetry else atoms
    lattice = search_lattice(atoms.cell.array, atoms.pbc)
    constraints = (
        read_constraints(atoms, settings) if atoms.constraints and settings is not SINGLE_POINT else None
    )
    moves = _cell_moves(atoms, lattice, constraints, settings.cell)
    strains = strain_projector(settings, constraints.rotations if constraints else None) if moves else None
    density = len(atoms) / abs(np.linalg.det(lattice))
    return Entry(key, atoms, lattice, sphere(potential.cutoff) * density, constraints, strains)


def result(
    atoms: Atoms,
    info: dict[str, Any],
    positions: np.ndarray,
    cell: np.ndarray,
    energy: float,
    forces: np.ndarray,
    virial: np.ndarray,
) -> Atoms:
    """A copy of `atoms` at a new geometry, with its results. Without a volume, stress is zero."""
    copy = atoms.copy()
    copy.info.pop("reason", None)
    copy.info.update(info)
    copy.arrays["positions"][:], copy.cell.array[:] = positions, cell
    volume = abs(np.linalg.det(cell)) if np.isfinite(cell).all() else 0.0
    stress = virial.ravel()[[0, 4, 8, 5, 2, 1]] * (1 / volume if volume > 0 else 0.0)
    copy.calc = SinglePointCalculator(copy, energy=float(energy), forces=forces, stress=stress)
    return copy


class _Failed(SinglePointCalculator):
    def check_state(self, atoms: Atoms, tol: float = 0.0) -> list[str]:
        """NaN holds for any geometry. ASE would take a NaN in the input for a change, and raise."""
        return []


def failure(atoms: Atoms, reason: str, calls: int = 0) -> Atoms:
    """The structure as it came in, with NaN for every result."""
    info = {"status": "failed", "reason": reason, "force_calls": calls, "cell_relaxed": False}
    forces, virial = np.full((len(atoms), 3), np.nan), np.full((3, 3), np.nan)
    copy = result(atoms, info, atoms.positions, atoms.cell.array, np.nan, forces, virial)
    copy.calc = _Failed(copy, **copy.calc.results)
    return copy
