"""The surface of a block of voxels, as triangles and as binary STL.

The surface is exactly that of the voxels that were solved. Their faces are merged into strips, one voxel
wide. The corners of all strips are the mesh's vertices, and a strip takes in each that lies on its long
sides, so every edge belongs to just two triangles. That holds for a block without hinges; see `shapes`.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.core.output import replacing

MOST_TRIANGLES = 200_000_000  # 10 GB
STRIPS_AT_ONCE = 200_000  # bounds the memory
HEADER = b"cellsmith".ljust(80)
RECORD = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("unused", "<u2")])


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


def _strips(block: np.ndarray) -> Iterator[Strips]:
    for axes in AXES:
        padded = np.pad(block.transpose(axes), 1)
        below = padded[:-1, 1:]
        above = padded[1:, 1:]
        for sign, faces in ((1, below & ~above), (-1, above & ~below)):
            ends = np.flatnonzero(faces[..., 1:] != faces[..., :-1])
            yield Strips(axes, sign, ends[::2], ends[1::2])


def _vertices(block: np.ndarray, groups: list[Strips]) -> np.ndarray:
    """Whether each node is a corner of any strip."""
    vertices: np.ndarray = np.zeros(np.add(block.shape, 1), bool)
    for strips in groups:
        nodes = vertices.transpose(strips.axes)
        for ends in (strips.first, strips.last):
            nodes.flat[ends] = True
            nodes.flat[ends + nodes.shape[2]] = True
    return vertices


def _ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All numbers from each start up to its stop, and which pair each is from."""
    counts = stops - starts
    owners = np.repeat(np.arange(len(counts)), counts)
    return np.arange(len(owners)) + (stops - counts.cumsum())[owners], owners


def _fans(vertices: np.ndarray, first: np.ndarray, last: np.ndarray, up: int) -> np.ndarray:
    """The nodes [triangle, 3] of strips whose upper side is `up` nodes on, given the sorted `vertices`.

    Segments of the lower side fan to the upper's first node, and the upper's to the lower's last.
    """
    low, owners = _ranges(*np.searchsorted(vertices, [first, last]))
    lower = np.stack([vertices[low], vertices[low + 1], first[owners] + up], 1)
    high, owners = _ranges(*np.searchsorted(vertices, [first + up, last + up]))
    upper = np.stack([vertices[high + 1], vertices[high], last[owners]], 1)
    return np.concatenate([lower, upper])


def triangles(block: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Batches of corners [triangle, 3, axis], in voxels and anticlockwise from outside, with their normal."""
    groups = list(_strips(block))
    is_vertex = _vertices(block, groups)
    for axes, sign, first, last in groups:
        nodes = is_vertex.transpose(axes)
        vertices = np.flatnonzero(nodes)
        right_handed = axes.along == (axes.normal + 1) % 3
        for at in range(0, len(first), STRIPS_AT_ONCE):
            batch = slice(at, at + STRIPS_AT_ONCE)
            corners = _fans(vertices, first[batch], last[batch], up=nodes.shape[2])
            if right_handed != (sign > 0):
                corners = corners[:, ::-1]
            places = np.unravel_index(corners, nodes.shape)
            in_order = [places[axes.index(axis)] for axis in range(3)]
            yield np.stack(in_order, -1), sign * np.eye(3)[axes.normal]


def write_stl(path: Path, block: np.ndarray, spacing: Sequence[float]) -> int:
    """Return the number of triangles."""
    count = 0
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(HEADER + bytes(4))
        for corners, normal in triangles(block):
            count += len(corners)
            if count > MOST_TRIANGLES:
                raise InputError(
                    f"the surface has more than {MOST_TRIANGLES:,} triangles; tile it fewer times"
                )
            records = np.zeros(len(corners), RECORD)
            records["normal"] = normal
            records["corners"] = corners * np.array(spacing)
            file.write(records.data)
        file.seek(len(HEADER))
        file.write(count.to_bytes(4, "little"))
    return count
