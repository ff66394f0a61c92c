"""The exact surface of a block of voxels.

Their faces are merged into strips, whose corners are the mesh's vertices. It is a manifold if the block has
no hinges; see `shapes`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cellsmith.topology.surfaces.strips import fans, strip_ends
from cellsmith.topology.surfaces.surface import ClosedMesh, check_triangles
from cellsmith.voxels.boundary import Boundary


class StripAxes(NamedTuple):
    """A strip's nodes are numbered with the axes in this order."""

    normal: int
    across: int
    along: int


AXES = (StripAxes(0, 2, 1), StripAxes(1, 2, 0), StripAxes(2, 0, 1))


class Strips(NamedTuple):
    """Those with one outward normal. The first and last nodes of their lower sides are flat indices."""

    axes: StripAxes
    sign: int
    first: np.ndarray
    last: np.ndarray


def repeated(voxels: np.ndarray, counts: Sequence[int], boundary: Boundary) -> np.ndarray:
    """So many cells along each axis."""
    for axis, (size, count) in enumerate(zip(voxels.shape, counts, strict=True)):
        voxels = voxels.take(boundary.image(np.arange(size * count), size), axis)
    return voxels


def _strips(block: np.ndarray) -> Iterator[Strips]:
    for axes in AXES:
        padded = np.pad(block.transpose(axes), [(1, 1), (0, 0), (0, 0)])
        below = padded[:-1]
        above = padded[1:]
        for sign, faces in ((1, below & ~above), (-1, above & ~below)):
            yield Strips(axes, sign, *strip_ends(faces))


def _corners(block: np.ndarray, groups: list[Strips]) -> np.ndarray:
    """Whether each node is a corner of any strip."""
    corners: np.ndarray = np.zeros(np.add(block.shape, 1), bool)
    for strips in groups:
        nodes = corners.transpose(strips.axes)
        for ends in (strips.first, strips.last):
            nodes.flat[ends] = True
            nodes.flat[ends + nodes.shape[2]] = True
    return corners


def _triangles(strips: Strips, is_vertex: np.ndarray) -> np.ndarray:
    """Their nodes, as flat indices into `is_vertex`."""
    axes = strips.axes
    nodes = is_vertex.transpose(axes)
    corners = fans(np.flatnonzero(nodes), strips.first, strips.last, up=nodes.shape[2])
    right_handed = axes.along == (axes.normal + 1) % 3
    if right_handed != (strips.sign > 0):
        corners = corners[:, ::-1]
    places = np.unravel_index(corners, nodes.shape)
    return np.ravel_multi_index([places[axes.index(axis)] for axis in range(3)], is_vertex.shape)


@dataclass(frozen=True)
class Staircase:
    solid: np.ndarray  # [x, y, z]
    boundary: Boundary

    def block(self, counts: Sequence[int]) -> np.ndarray:
        return repeated(self.solid, counts, self.boundary)

    def surface(self, block: np.ndarray, counts: Sequence[int]) -> ClosedMesh:
        groups = list(_strips(block))
        is_vertex = _corners(block, groups)
        nodes = np.flatnonzero(is_vertex)
        check_triangles(2 * len(nodes))
        triangles = [np.searchsorted(nodes, _triangles(strips, is_vertex)) for strips in groups]
        vertices = np.stack(np.unravel_index(nodes, is_vertex.shape), 1) / self.solid.shape
        return ClosedMesh(vertices, np.concatenate(triangles))
