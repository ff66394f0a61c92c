"""Solid fractions of a level set: the solid is where a smooth periodic field lies below a level.

Near the surface, (level - field) / |grad field| is the depth below it, in samples. A sample's share of solid
rises from 0 to 1 over one sample of depth. That ramp has the mean and the variance of a cube cut by a plane
in any direction, so the tensor of a solid in void converges at second order.
"""

import math
from collections.abc import Sequence

import numpy as np

LEAST_SLOPE = 1e-12  # keeps the depth finite where a field of order 1 is flat


def ramp(depth: np.ndarray) -> np.ndarray:
    """The share of a sample that lies below a surface, from the depth of its centre."""
    return np.clip(depth + 0.5, 0, 1)


def slopes(field: np.ndarray) -> np.ndarray:
    """|grad field|, by central differences, for each sample."""
    squares = np.zeros_like(field)
    for axis in range(field.ndim):
        squares += np.square(np.roll(field, 1, axis) - np.roll(field, -1, axis))
    return np.maximum(np.sqrt(squares) / 2, LEAST_SLOPE)


def solid_fractions(field: np.ndarray, level: float) -> np.ndarray:
    return ramp((level - field) / slopes(field))


def level_for_volume(field: np.ndarray, volume: float) -> float:
    """The level whose solid fractions have this mean."""
    from scipy.optimize import brentq  # slow to import

    slope = slopes(field)
    guess = np.quantile(field, volume)
    reach = float(slope.max())  # no ramp is wider, so the level lies within half of it from the guess
    near = abs(field - guess) <= 2 * reach
    wanted = volume * field.size - np.count_nonzero(field[~near] < guess)
    values = field[near]
    widths = slope[near]

    def excess(level: float) -> float:
        return float(ramp((level - values) / widths).sum(dtype=float) - wanted)

    return brentq(excess, guess - reach, guess + reach, xtol=np.finfo(field.dtype).eps * reach)


def block_means(samples: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """On a grid of this `shape`, each of whose voxels holds a whole block. Further axes are kept."""
    for axis, count in enumerate(shape):
        blocks = (math.prod(samples.shape[:axis]), count, samples.shape[axis] // count, -1)
        coarser = (*samples.shape[:axis], count, *samples.shape[axis + 1 :])
        samples = samples.reshape(blocks).mean(2).reshape(coarser)
    return samples
