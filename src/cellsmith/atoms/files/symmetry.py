"""From the sites of an asymmetric unit, and a space group's operations, to every atom of the cell."""

import gemmi
import numpy as np
from ase import Atoms
from ase.cell import Cell
from ase.data import chemical_symbols

from cellsmith.atoms.files.streams import MAX_ATOMS, check_atom_count
from cellsmith.core.errors import InputError

_SAME_SITE = 0.2  # A. Images this near are one atom whose coordinates were rounded.
_TOO_NEAR = 0.5  # A. No bond is this short.
_MOST_DISTORTION = 0.1  # of the metric, by an operation that fits the cell. A wrong setting gives 0.5 or more
_FEW_ATOMS = 1000  # whose pairs are all tried in less time than SciPy takes to import


def cell_of(parameters: list[float]) -> Cell:
    if not (min(parameters) > 0 and gemmi.UnitCell(*parameters).volume > 0):
        raise InputError(f"the cell's lengths and angles, {parameters}, enclose no volume")
    return Cell.fromcellpar(parameters)


def operation_of(triplet: str) -> gemmi.Op:
    try:
        return gemmi.Op(triplet.lower())
    except (RuntimeError, ValueError):
        raise InputError(f"{triplet[:60]!r} is not a symmetry operation such as -x, y+1/2, z") from None


def expand(
    numbers: np.ndarray, scaled: np.ndarray, cell: Cell, operations: list[gemmi.Op]
) -> tuple[Atoms, np.ndarray]:
    """Every image once, and the site that each came from."""
    seitz = np.array([operation.float_seitz() for operation in operations])
    _check_fit(seitz[:, :3, :3], cell)
    if len(numbers) * len(operations) > MAX_ATOMS:  # count the images before making them
        moves = (scaled @ matrix[:3, :3].T + matrix[:3, 3] - scaled for matrix in seitz)
        stabilizers = sum((np.abs(move - np.rint(move)) < 1e-3).all(axis=1) for move in moves)
        check_atom_count(round((len(operations) / np.maximum(stabilizers, 1)).sum()))
    images = (np.einsum("oij,sj->soi", seitz[:, :3, :3], scaled) + seitz[:, :3, 3]).reshape(-1, 3) % 1 % 1
    origins = np.repeat(np.arange(len(numbers)), len(operations))
    rounded = np.column_stack([np.rint(images * 1e5) % 1e5, numbers[origins]])
    distinct = np.sort(np.unique(rounded, axis=0, return_index=True)[1])
    images = images[distinct]
    origins = origins[distinct]
    check_atom_count(len(images))
    if cell.volume < 0.05 * len(images):
        raise InputError(f"{len(images)} atoms do not fit in a cell of {cell.volume:.3g} A^3")
    repeats = _repeats(images, numbers[origins], cell)
    images = np.delete(images, repeats, axis=0)
    origins = np.delete(origins, repeats)
    return Atoms(numbers=numbers[origins], scaled_positions=images, cell=cell, pbc=True), origins


def _check_fit(rotations: np.ndarray, cell: Cell) -> None:
    metric = cell.array @ cell.array.T
    turned = rotations.transpose(0, 2, 1) @ metric @ rotations
    if (np.abs(turned - metric) > _MOST_DISTORTION * np.outer(cell.lengths(), cell.lengths())).any():
        raise InputError("the cell's lengths and angles do not fit its space group")


def _repeats(images: np.ndarray, numbers: np.ndarray, cell: Cell) -> np.ndarray:
    """The images that are an earlier one again."""
    first, second = _near_pairs(images, 1 / cell.reciprocal().lengths())
    gaps = images[second] - images[first]
    distances = np.linalg.norm((gaps - np.rint(gaps)) @ cell.array, axis=1)
    same = (distances < _SAME_SITE) & (numbers[first] == numbers[second])
    for pair in np.flatnonzero(~same & (distances < _TOO_NEAR))[:1]:
        a, b = (chemical_symbols[numbers[end[pair]]] for end in (first, second))
        raise InputError(
            f"{a} and {b} lie {distances[pair]:.2f} A apart: a disordered site, or wrong symmetry"
        )
    return second[same]


def _near_pairs(images: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """[2, pairs]: at least those that are too near."""
    if len(images) > _FEW_ATOMS:
        from scipy.spatial import KDTree

        tree = KDTree(images * heights % heights, boxsize=heights)
        return tree.query_pairs(_TOO_NEAR, p=np.inf, output_type="ndarray").T
    gaps = images[:, None, 0] - images[:, 0]
    return np.array(np.nonzero(np.triu(np.abs(gaps - np.rint(gaps)) * heights[0] < _TOO_NEAR, 1)))
