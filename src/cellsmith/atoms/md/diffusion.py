"""Mean squared displacements M(t), and tracer diffusion coefficients D = (M(3a) - M(a)) / (6 * 2a).

M is averaged over an element's atoms and over all origins in time, from unwrapped positions in A. The lag a
is a twentieth of the run, and the difference drops the part of M that is vibration. For n intervals of one
random walk in three dimensions, D has the relative variance 4 (b + 2a) / (9 n), with b = 3a in intervals too.
"""

import math
from typing import NamedTuple

import numpy as np
from ase import Atoms

from cellsmith.atoms.md.averages import Estimate

LAGS_A_RUN = 20
LAG_RATIO = 3
STRETCHES = 5  # of a run, each longer than the lags
SHORTEST_LAG_FS = 200.0  # below it, vibration still adds to the slope of M
STILL = 1e-3  # A. An atom that never gets farther is fixed
HOP = 2.0  # A, beyond any vibration
FEWEST_HOPS = 20  # of all an element's atoms together; counting them alone gives an error of 22%
BEND = 0.15  # by which the slope of M may change between two ranges of lags, beside its error
FRAMEWORK_SHARE = 0.2  # of the atoms. Fewer that keep their places among themselves may be a solute
CM2_A_SECOND = 0.1  # in one A^2/fs


class Paths(NamedTuple):
    """Of the atoms that are not fixed."""

    displacements: dict[str, np.ndarray]  # [samples, atoms, 3], for each element
    interval_fs: float


def _unstrained(samples: np.ndarray) -> np.ndarray:
    """Displacements in the mean cell. A barostat scales positions about the origin, which is no motion."""
    positions = samples["positions"].astype(float)
    cells = samples["cell"]
    if (cells != cells[0]).any():
        positions = positions @ np.linalg.solve(cells, cells.mean(axis=0)[None])
    return positions - positions[0]


def _centre(moved: np.ndarray, masses: np.ndarray) -> np.ndarray:
    return (masses @ moved / masses.sum())[:, None]


def _reference(moved: np.ndarray, atoms: Atoms) -> np.ndarray:
    """The motion of the elements that keep their sites, or else of all. A lattice recoils from its ions."""
    masses = atoms.get_masses()
    framework = np.zeros(len(atoms), bool)
    for number in np.unique(atoms.numbers):
        members = atoms.numbers == number
        last = moved[-1, members]
        framework[members] = len(last) > 1 and last.var(axis=0).sum() < HOP**2 / 2
    if framework.mean() < FRAMEWORK_SHARE:
        return _centre(moved, masses)
    return _centre(moved[:, framework], masses[framework])


def paths_of(samples: np.ndarray, atoms: Atoms) -> Paths:
    """From at least two samples."""
    moved = _unstrained(samples)
    free = np.abs(moved).max(axis=(0, 2)) > STILL
    if free.all():
        moved -= _reference(moved, atoms)
    symbols = np.array(atoms.get_chemical_symbols())
    elements = dict.fromkeys(symbols[free].tolist())
    interval = float(samples["time_fs"][1] - samples["time_fs"][0])
    return Paths({element: moved[:, free & (symbols == element)] for element in elements}, interval)


def mean_squares(moved: np.ndarray) -> np.ndarray:
    """M at each lag from 0 on."""
    flat = moved.reshape(len(moved), -1)
    products = flat @ flat.T
    squares = products.diagonal()[:, None] + products.diagonal() - 2 * products
    return np.array([squares.diagonal(lag).mean() for lag in range(len(moved))]) / moved.shape[1]


def _slope(moved: np.ndarray, short: int) -> tuple[float, float]:
    """Of M between two lags, for each interval. Its error is a random walk's, or the atoms' spread."""
    long = LAG_RATIO * short
    near, far = (np.square(moved[lag:] - moved[:-lag]).sum(axis=2).mean(axis=0) for lag in (short, long))
    slopes = (far - near) / (long - short)
    walk = slopes.mean() ** 2 * 4 * (long + 2 * short) / (9 * (len(moved) - 1))
    return float(slopes.mean()), float(np.sqrt(max(walk, slopes.var()) / len(slopes)))


def _error_in_time(moved: np.ndarray, short: int) -> float:
    """Of that slope, from stretches of the run. A dense liquid's atoms are all slow or all fast at once."""
    long = LAG_RATIO * short
    near, far = (np.square(moved[lag:] - moved[:-lag]).sum(axis=2).mean(axis=1) for lag in (short, long))
    middle = (long - short) // 2
    slopes = (far - near[middle : middle + len(far)]) / (long - short)
    means = [stretch.mean() for stretch in np.array_split(slopes, STRETCHES)]
    return float(np.std(means, ddof=1) / math.sqrt(STRETCHES))


def coefficient(moved: np.ndarray, interval_fs: float) -> Estimate | None:
    """In cm^2/s. None unless the atoms have hopped often, and M has become a straight line.

    What bend is left counts in the error.
    """
    short = (len(moved) - 1) // LAGS_A_RUN
    hops = np.square(moved[-1] - moved[0]).sum(axis=1) / HOP**2
    if short * interval_fs < SHORTEST_LAG_FS or hops[hops > 1].sum() < FEWEST_HOPS:
        return None
    slope, error = _slope(moved, short)
    later, later_error = _slope(moved, LAG_RATIO * short)
    if slope <= error:
        return None
    chance = 2 * later_error / max(later, slope)  # relative, so that a steep M does not excuse itself
    if abs(later / slope - 1) > BEND + chance:
        return None
    error = max(error, _error_in_time(moved, short))
    unit = CM2_A_SECOND / (6 * interval_fs)
    return Estimate(slope * unit, math.hypot(error, (later - slope) / 2) * unit)
