"""The exact surface of a block of voxels.

Their faces are merged into strips, whose corners are the mesh's vertices. No manifold can have a *hinge*,
where solid or void meets itself only at an edge or a corner. In a block that has one, a hairline of void is
taken off every face of the solid. That parts it at each hinge, and nowhere else.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cellsmith.core.memory import check_fits, free_host_bytes
from cellsmith.topology.making.shapes import hinges
from cellsmith.topology.surfaces.strips import fans, strip_ends
from cellsmith.topology.surfaces.surface import SMALLER, ClosedMesh, check_length, check_triangles, margin_for
from cellsmith.voxels.boundary import Boundary

PARTED_BYTES = 56  # of memory, for each voxel of a block with hinges: seven arrays on eight times the grid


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


def has_hinges(block: np.ndarray) -> bool:
    return bool(hinges(np.pad(block, (0, 1))).any())  # the void keeps opposite faces from meeting


def _parted(block: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """With a thin layer between any two, solid where both are; and its nodes' places along each axis."""
    check_length(max(block.shape))
    check_fits(f"parting {block.size:,} voxels", block.size * PARTED_BYTES, free_host_bytes(), SMALLER)
    half_gap = margin_for(max(block.shape)) / 2
    ticks = []
    for axis, count in enumerate(block.shape):
        doubled = np.moveaxis(block.repeat(2, axis), axis, 0)
        block = np.moveaxis(doubled[:-1] & doubled[1:], 0, axis)
        inner = np.arange(1, count)[:, None] + [-half_gap, half_gap]
        ticks.append(np.array([0, *inner.ravel(), count]))
    return block, ticks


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
        if has_hinges(block):
            block, ticks = _parted(block)
        else:
            ticks = [np.arange(count + 1) for count in block.shape]
        groups = list(_strips(block))
        is_vertex = _corners(block, groups)
        nodes = np.flatnonzero(is_vertex)
        check_triangles(2 * len(nodes))
        triangles = [np.searchsorted(nodes, _triangles(strips, is_vertex)) for strips in groups]
        places = map(np.take, ticks, np.unravel_index(nodes, is_vertex.shape))
        vertices = np.stack(list(places), 1) / self.solid.shape
        return ClosedMesh(vertices, np.concatenate(triangles))
