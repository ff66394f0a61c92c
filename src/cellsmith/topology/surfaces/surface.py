"""A closed mesh of triangles, and what a cell must offer to be meshed as a block of cells.

A 2D cell is one layer of a 3D one, so its mesh is that of a plate.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple, Protocol

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.core.memory import check_fits, free_host_bytes

MOST_TRIANGLES = 200_000_000  # an STL of 10 GB
TRIANGLE_BYTES = 120  # of memory, at the peak of making a mesh
TRIANGLES_AT_ONCE = 1 << 17  # bounds the memory of what is derived from them
LEAST_MARGIN = 2e-3  # of a step
MARGIN_A_STEP = 2.0**-20  # for each step along the block: four roundings, also where a step is half as long
MOST_STEPS = 50_000  # along the block, where the margin is a twentieth of a step
SMALLER = "tile it fewer times, or crop it"


class ClosedMesh(NamedTuple):
    vertices: np.ndarray  # [vertex, axis]
    triangles: np.ndarray  # [triangle, 3], anticlockwise from outside

    def scaled(self, lengths: np.ndarray) -> "ClosedMesh":
        return ClosedMesh(self.vertices * lengths, self.triangles)

    def batches(self) -> Iterator[np.ndarray]:
        """Of the triangles."""
        for first in range(0, len(self.triangles), TRIANGLES_AT_ONCE):
            yield self.triangles[first : first + TRIANGLES_AT_ONCE]

    def volume(self) -> float:
        corners = (self.vertices.take(batch, 0) for batch in self.batches())
        return float(sum(np.vdot(batch[:, 0], area_vectors(batch)) for batch in corners)) / 3

    def outlines(self) -> list[np.ndarray]:
        """Of a plate: the loops [point, 2] around its top, without the points that lie on a straight run."""
        on_top = (self.vertices[:, 2] > 0)[self.triangles]
        is_wall = by_row(np.logical_or, on_top) & ~by_row(np.logical_and, on_top)
        walls = self.triangles[is_wall]
        on_top = on_top[is_wall]
        rim = on_top & np.roll(on_top, 1, 1)
        following = dict(zip(walls[rim].tolist(), np.roll(walls, 1, 1)[rim].tolist(), strict=True))
        loops = []
        while following:
            first, vertex = following.popitem()
            loop = [first]
            while vertex != first:
                loop.append(vertex)
                vertex = following.pop(vertex)
            points = self.vertices[loop, :2]
            straight = (points == np.roll(points, 1, 0)) & (points == np.roll(points, -1, 0))
            loops.append(points[~straight.any(1)])
        return loops


class Meshable(Protocol):
    """A cell that is known at samples. Samples belong to one piece if they are neighbours along an axis."""

    def block(self, counts: Sequence[int]) -> np.ndarray:
        """Which samples [x, y, z] are solid in a block of so many cells."""

    def surface(self, block: np.ndarray, counts: Sequence[int]) -> ClosedMesh:
        """Of the pieces that are left in that `block`, with a cell's edges as the units of length."""


def by_row(operation: np.ufunc, rows: np.ndarray) -> np.ndarray:
    """As `operation.reduce(rows, 1)`, which is several times slower where rows are short."""
    return reduce(operation, rows.swapaxes(0, 1))


def area_vectors(corners: np.ndarray) -> np.ndarray:
    """The outward normals times the areas, of triangles [triangle, 3, axis]."""
    return np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0]) / 2


def margin_for(steps: int) -> float:
    """The share of a step that keeps two vertices apart in single precision, in a block of this length."""
    return max(LEAST_MARGIN, MARGIN_A_STEP * steps)


def check_length(steps: int) -> None:
    if steps > MOST_STEPS:
        raise InputError(
            f"the block is {steps:,} steps of its mesh long, and single precision tells {MOST_STEPS:,}"
            f" apart; {SMALLER}"
        )


def check_triangles(count: int) -> None:
    work = f"a surface of about {count:,} triangles"
    if count > MOST_TRIANGLES:
        raise InputError(f"this is {work}, and the limit is {MOST_TRIANGLES:,}; {SMALLER}")
    check_fits(work, count * TRIANGLE_BYTES, free_host_bytes(), SMALLER)
