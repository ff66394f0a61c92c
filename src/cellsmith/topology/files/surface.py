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
STRIPS_AT_ONCE = 200_000
RECORD = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("unused", "<u2")])


class Strips(NamedTuple):
    """Those with one outward normal. The first and last nodes of their lower sides are flat indices."""

    normal: int
    along: int
    sign: int
    first: np.ndarray
    last: np.ndarray


def _strips(block: np.ndarray, normal: int, along: int) -> Iterator[Strips]:
    """Nodes are numbered in the order of the axes normal, across, along."""
    padded = np.pad(block.transpose(normal, 3 - normal - along, along), 1)
    below, above = padded[:-1, 1:], padded[1:, 1:]
    for sign, faces in ((1, below & ~above), (-1, above & ~below)):
        ends = np.flatnonzero(faces[..., 1:] != faces[..., :-1])
        yield Strips(normal, along, sign, ends[::2], ends[1::2])


def _ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All numbers from each start up to its stop, and which pair each is from."""
    counts = stops - starts
    owners = np.repeat(np.arange(len(counts)), counts)
    return np.arange(len(owners)) + (stops - counts.cumsum())[owners], owners


def triangles(block: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Batches of corners [triangle, 3, axis], in voxels and anticlockwise from outside, with their normal."""
    groups = [
        strips for normal, along in ((0, 1), (1, 0), (2, 1)) for strips in _strips(block, normal, along)
    ]
    vertices: np.ndarray = np.zeros(np.add(block.shape, 1), bool)
    orders = [(strips.normal, 3 - strips.normal - strips.along, strips.along) for strips in groups]
    for strips, order in zip(groups, orders, strict=True):
        nodes = vertices.transpose(order)
        for ends in (strips.first, strips.last):
            nodes.flat[ends] = nodes.flat[ends + nodes.shape[2]] = True
    for strips, order in zip(groups, orders, strict=True):
        nodes = vertices.transpose(order)
        kept, up = np.flatnonzero(nodes), nodes.shape[2]
        turned = (strips.sign > 0) != (strips.along == (strips.normal + 1) % 3)
        for at in range(0, len(strips.first), STRIPS_AT_ONCE):
            first, last = strips.first[at : at + STRIPS_AT_ONCE], strips.last[at : at + STRIPS_AT_ONCE]
            # Segments of the lower side fan to the upper's first node, and the upper's to the lower's last.
            low, owners = _ranges(*np.searchsorted(kept, [first, last]))
            lower = np.stack([kept[low], kept[low + 1], first[owners] + up], 1)
            high, owners = _ranges(*np.searchsorted(kept, [first + up, last + up]))
            upper = np.stack([kept[high + 1], kept[high], last[owners]], 1)
            places = np.unravel_index(np.concatenate([lower, upper])[:, :: -1 if turned else 1], nodes.shape)
            yield (
                np.stack([places[order.index(axis)] for axis in range(3)], -1),
                strips.sign * np.eye(3)[order[0]],
            )


def write_stl(path: Path, block: np.ndarray, spacing: Sequence[float]) -> int:
    """Return the number of triangles."""
    count = 0
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(b"cellsmith".ljust(80) + bytes(4))
        for corners, normal in triangles(block):
            if (count := count + len(corners)) > MOST_TRIANGLES:
                raise InputError(
                    f"the surface has more than {MOST_TRIANGLES:,} triangles; tile it fewer times"
                )
            records = np.zeros(len(corners), RECORD)
            records["normal"], records["corners"] = normal, corners * np.array(spacing)
            file.write(records.data)
        file.seek(80)
        file.write(count.to_bytes(4, "little"))
    return count
