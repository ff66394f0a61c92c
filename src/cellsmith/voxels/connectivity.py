"""The connected pieces of a periodic cell, and the directions in which they run on from cell to cell."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from cellsmith.voxels.element import Element


@dataclass(frozen=True)
class Pieces:
    labels: np.ndarray  # 1, 2, ... in the solid, and 0 outside it
    count: int
    periods: dict[int, np.ndarray]  # for pieces that reach their own copies: independent shifts, in cells

    def spanning(self) -> np.ndarray:
        """The voxels that are not in floating islands."""
        return np.isin(np.arange(self.count + 1), list(self.periods))[self.labels]


def _joints(labels: np.ndarray, faces: bool) -> Iterator[tuple[int, int, np.ndarray]]:
    """Labels that touch across the cell's boundary, and the shift of the second one's cell."""
    d, shape = labels.ndim, np.array(labels.shape)[:, None]
    for axis in range(d):
        face = np.argwhere(labels.take([-1], axis)).T
        face[axis] = labels.shape[axis] - 1
        here = labels[tuple(face)].astype(np.int64)
        for step in itertools.product((0,) if faces else (-1, 0, 1), repeat=d - 1):
            cells, nodes = np.divmod(face + np.insert(step, axis, 1)[:, None], shape)
            there = labels[tuple(nodes)]
            codes = np.ravel_multi_index((here, there, *(cells + 1)), (2**28, 2**28) + (3,) * d)
            a, b, *shift = np.unravel_index(np.unique(codes[there > 0]), (2**28, 2**28) + (3,) * d)
            yield from zip(a.tolist(), b.tolist(), np.transpose(shift) - 1, strict=True)


def find_pieces(solid: np.ndarray, faces: bool = False) -> Pieces:
    """Voxels are joined by `faces` only or, as finite elements are, by any shared node."""
    labels, count = ndimage.label(solid, ndimage.generate_binary_structure(solid.ndim, 1 if faces else 3))
    links: dict[int, list[tuple[int, np.ndarray]]] = {}
    for a, b, shift in _joints(labels, faces):
        links.setdefault(a, []).append((b, shift))
        links.setdefault(b, []).append((a, -shift))
    # Lay each piece out in the tiled plane. A link that comes back to a part in another cell is a period.
    root, cell, periods = np.arange(count + 1, dtype=np.int32), {}, {}
    for first in links:
        if first in cell:
            continue
        cell[first], queue, loops = np.zeros(solid.ndim, int), [first], set()
        for a in queue:
            root[a] = first
            for b, shift in links[a]:
                if b not in cell:
                    cell[b] = cell[a] + shift
                    queue.append(b)
                loops.add(tuple(cell[a] + shift - cell[b]))
        basis: list[tuple] = []
        for loop in sorted(loops - {(0,) * solid.ndim}, key=lambda shift: np.abs(shift).sum()):
            basis += [loop] * int(np.linalg.matrix_rank([*basis, loop]) > len(basis))
        if basis:
            periods[first] = np.array(basis)
    roots, number = np.unique(root, return_inverse=True)
    merged = number.astype(np.int32)[labels]
    return Pieces(merged, len(roots) - 1, {int(number[first]): basis for first, basis in periods.items()})


def resisted(element: Element, periods: list[np.ndarray], lengths: np.ndarray) -> np.ndarray:
    """The projector on the loads that some piece resists, for a cell with these edge lengths.

    A piece with the periods t follows the strain E by a rigid rotation if t . E t' = 0 for all of them, and
    carries no flux if t . gradient = 0.
    """
    unit, rows = element.unit_loads, [np.zeros(element.cases)]
    for basis in {basis.tobytes(): basis for basis in periods}.values():
        along = np.linalg.qr((basis * lengths).T)[0].T
        across = along if element.elastic else np.ones((1, 1))
        rows += list(np.einsum("si,via,ta->stv", across, unit, along).reshape(-1, element.cases))
    projector = np.linalg.pinv(rows, 1e-9) @ rows
    return np.where(abs(projector) < 1e-12, 0, projector)
