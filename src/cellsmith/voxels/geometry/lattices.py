"""Named lattices, each as a field on the unit cube that is least in the middle of its sheets or struts."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from cellsmith.voxels.geometry.levels import block_means, level_for_volume, solid_fractions
from cellsmith.voxels.labels import cached_runs

LEAST_SAMPLES = 128  # along an edge, so that a coarse grid's fractions are those of the true shape
Field = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
Point = tuple[float, float, float]


def _sines_and_cosines(*places: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
    angles = [2 * np.pi * place for place in places]
    return [np.sin(angle) for angle in angles], [np.cos(angle) for angle in angles]


def _gyroid(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    (sx, sy, sz), (cx, cy, cz) = _sines_and_cosines(x, y, z)
    return abs(sx * cy + sy * cz + sz * cx)


def _diamond(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    (sx, sy, sz), (cx, cy, cz) = _sines_and_cosines(x, y, z)
    return abs((sx * sy + cx * cy) * sz + (sx * cy + cx * sy) * cz)


def _schwarz_p(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    _, (cx, cy, cz) = _sines_and_cosines(x, y, z)
    return abs(cx + cy + cz)


def _struts(node: Point, ends: Sequence[Point], x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    """The distance from the nearest strut, where those from `node` to its `ends` are mirrored to all others.

    The cube's mirrors fold the cell into the wedge 0 <= x <= y <= z <= 1/2, in which those points lie.
    """
    folded = [np.minimum(place, 1 - place) for place in (x, y, z)]
    least = reduce(np.minimum, folded)
    most = reduce(np.maximum, folded)
    points = np.stack([least - node[0], sum(folded) - least - most - node[1], most - node[2]])
    squares = []
    for strut in np.subtract(ends, node):
        along = np.clip(np.tensordot(strut / (strut @ strut), points, 1), 0, 1)
        apart = points - np.multiply.outer(strut, along)
        squares.append(np.einsum("a...,a...->...", apart, apart))
    return np.sqrt(reduce(np.minimum, squares))


FIELDS: dict[str, Field] = {
    "gyroid": _gyroid,
    "diamond": _diamond,
    "schwarz-p": _schwarz_p,
    "octet": partial(_struts, (0, 1 / 2, 1 / 2), [(0, 0, 0), (1 / 4, 1 / 4, 1 / 2)]),
    "bcc": partial(_struts, (0, 0, 0), [(1 / 2, 1 / 2, 1 / 2)]),
    "kelvin": partial(_struts, (0, 1 / 4, 1 / 2), [(0, 3 / 8, 3 / 8), (1 / 8, 1 / 8, 1 / 2)]),
}


def lattice_field(name: str, shape: Sequence[int]) -> np.ndarray:
    """At the centres of a grid's voxels."""
    x, y, z = np.ix_(*((np.arange(count) + 0.5) / count for count in shape))
    field = np.empty(shape, np.float32)
    for run in cached_runs(field):
        field[run] = FIELDS[name](x[run], y, z)
    return field


def samples_for(shape: Sequence[int]) -> list[int]:
    return [count * math.ceil(LEAST_SAMPLES / count) for count in shape]


def lattice_fractions(name: str, volume: float, shape: Sequence[int]) -> np.ndarray:
    """One cell, whose sheets or struts are just so thick that the fractions have the mean `volume`."""
    field = lattice_field(name, samples_for(shape))
    return block_means(solid_fractions(field, level_for_volume(field, volume)), shape)
