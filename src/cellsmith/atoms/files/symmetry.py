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
_LEAST_ATOM_VOLUME = 0.05  # A^3. In less, atoms are certain to be too near, and their pairs too many to list
_SAME_COORDINATE = 1e-3  # of a cell vector, in an estimate of the count
_GRID = 1e5  # images that round to one point of this grid along the cell's vectors are merged at once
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
    rotations = seitz[:, :3, :3]
    translations = seitz[:, :3, 3]
    _check_fit(rotations, cell)
    if len(numbers) * len(operations) > MAX_ATOMS:
        check_atom_count(_count_images(scaled, rotations, translations))
    images = (np.einsum("oij,sj->soi", rotations, scaled) + translations).reshape(-1, 3)
    images = images % 1 % 1  # the first may round up to 1
    origins = np.repeat(np.arange(len(numbers)), len(operations))
    rounded = np.column_stack([np.rint(images * _GRID) % _GRID, numbers[origins]])
    _, firsts = np.unique(rounded, axis=0, return_index=True)
    distinct = np.sort(firsts)
    images = images[distinct]
    origins = origins[distinct]
    check_atom_count(len(images))
    if cell.volume < _LEAST_ATOM_VOLUME * len(images):
        raise InputError(f"{len(images)} atoms do not fit in a cell of {cell.volume:.3g} A^3")
    repeats = _repeats(images, numbers[origins], cell)
    images = np.delete(images, repeats, axis=0)
    origins = np.delete(origins, repeats)
    return Atoms(numbers=numbers[origins], scaled_positions=images, cell=cell, pbc=True), origins


def _count_images(scaled: np.ndarray, rotations: np.ndarray, translations: np.ndarray) -> int:
    """Without making them: each site has one for each operation, over those that leave it in place."""
    stabilizers = np.zeros(len(scaled), int)
    for rotation, translation in zip(rotations, translations, strict=True):
        move = scaled @ rotation.T + translation - scaled
        stabilizers += (np.abs(move - np.rint(move)) < _SAME_COORDINATE).all(axis=1)
    return round((len(rotations) / np.maximum(stabilizers, 1)).sum())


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
    clashes = ~same & (distances < _TOO_NEAR)
    if clashes.any():
        pair = clashes.argmax()
        a = chemical_symbols[numbers[first[pair]]]
        b = chemical_symbols[numbers[second[pair]]]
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
    is_near = np.abs(gaps - np.rint(gaps)) * heights[0] < _TOO_NEAR
    return np.array(np.nonzero(np.triu(is_near, 1)))
