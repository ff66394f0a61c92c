"""The mean of a correlated series, and its standard error from the means of blocks.

Blocks of B values give the error e(B) of the mean of n. It rises with B until blocks are independent,
which is taken to be so from B^3 > 2 n (e(B) / e(1))^4 on.
"""

from dataclasses import dataclass

import numpy as np

FEWEST_BLOCKS = 4
TREND_ERRORS = 4  # between the means of two halves, which chance gives once in some hundred runs


@dataclass(frozen=True)
class Estimate:
    value: float
    error: float | None  # one standard error; None where the run is too short to tell


def _error_of_blocks(series: np.ndarray, size: int) -> float:
    count = len(series) // size
    blocks = series[len(series) - count * size :].reshape(count, size).mean(axis=1)
    return float(blocks.std(ddof=1) / np.sqrt(count))


def block_error(series: np.ndarray) -> float | None:
    """The largest error of the blocks up to those that are independent, or else of all that fit."""
    errors = []
    for size in range(1, len(series) // FEWEST_BLOCKS + 1):
        errors.append(_error_of_blocks(series, size))
        if size**3 * errors[0] ** 4 >= 2 * len(series) * errors[-1] ** 4:
            break
    return max(errors, default=None)


def has_trend(series: np.ndarray) -> bool:
    """Whether its halves differ by more than its scatter about a straight line explains."""
    if len(series) < 2 * FEWEST_BLOCKS:
        return False
    places = np.arange(len(series))
    scatter = series - np.polynomial.Polynomial.fit(places, series, 1)(places)
    early, late = np.array_split(series, 2)
    error = 2 * (block_error(scatter) or 0.0)  # of a difference of two halves
    return not np.isclose(early.mean(), late.mean(), rtol=1e-9, atol=TREND_ERRORS * error)
