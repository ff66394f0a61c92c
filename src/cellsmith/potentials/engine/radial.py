"""Radial networks as tables: w(r) = sum_n B_n(t) table[pair's scale, first row + n], with B-splines B.

The coordinate t = (sqrt(cutoff) - sqrt(r)) / step puts more knots at short range. The step is refined until
the derivative is right. A table depends on an element pair only through one length scale, a sum of tabulated
radii, so 4,005 pairs share about 400 tables. Each is filled when a structure first needs it. Small atoms need
finer steps, so the step is refined at a few scales, and those between take the finer of their neighbours'.
"""

import math
import threading
from dataclasses import dataclass
from typing import Generic, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from cellsmith.core.device import Device
from cellsmith.core.errors import InputError
from cellsmith.core.kernels.launch import Array
from cellsmith.potentials.batch import CLOSEST
from cellsmith.potentials.engine.layout import upload
from cellsmith.potentials.engine.network import Network, RadialFunction

MEAN_SHARE = 8  # an error that is spread over all distances adds up over edges, so it must be that much less
ORDER = {torch.float32: 4, torch.float64: 6}  # terms of the spline
TOLERANCE = {torch.float32: 1e-4, torch.float64: 3e-8}  # of the error in w', relative to its size
FEWEST_INTERVALS = 40  # where refinement starts
MOST_INTERVALS = 3000  # a function that needs more is noise, and its tables would leave the cache
OVERSHOOT = 1.05  # of the intervals that the error's order predicts, so that one refinement mostly does
PROBES = 7  # length scales at which the step is refined
WORST_FRACTION = 0.21  # of an interval, where a spline's slope is worst
DIFFERENCE_STEP = 2e-4  # A, for the true slope: truncation and rounding are both far below the tolerance
SHORTEST_BOND = 1.5  # A, of the ordinary ones, at which w' is compared with its error
LEAST_SLOPE = 1e-6  # that an error is compared with, where a function is flat


@dataclass(frozen=True, eq=False)
class Radial:
    """w(r) = hidden(r) @ last. Its table has the columns of `last`."""

    hidden: RadialFunction
    last: torch.Tensor


class Grids(NamedTuple, Generic[Array]):
    """The splines of all pairs of elements. The first four are [elements, elements], in float64."""

    first_rows: Array  # in every table
    first_pieces: Array
    intervals: Array
    densities: Array  # of the knots: 1 / step
    pieces: Array  # as `Spline.pieces` gives them, one spline after another


class Spline:
    def __init__(self, cutoff: float, kink: float | None, order: int, intervals: int) -> None:
        self.order = order
        self.root = math.sqrt(cutoff)
        self.step = (self.root - math.sqrt(CLOSEST)) / intervals
        repeated = []
        if kink is not None:  # a repeated knot there lets the second derivative jump
            at = math.ceil((self.root - math.sqrt(kink)) / self.step)
            self.step = (self.root - math.sqrt(kink)) / at
            repeated = [at] * (order - 3)
        self.intervals = math.ceil((self.root - math.sqrt(CLOSEST)) / self.step - 1e-9)
        ends = [0] * (order - 1) + [self.intervals] * (order - 1)
        self.knots = np.sort([*range(self.intervals + 1), *ends, *repeated]).astype(float)
        self.rows = len(self.knots) - order
        sites = np.convolve(self.knots[1:-1], np.ones(order - 1), "valid") / (order - 1)  # Greville's
        self.distances = self.distance(sites)
        self._interpolation = torch.linalg.inv(torch.from_numpy(self._basis(sites)))

    def _basis(self, t: np.ndarray, nu: int = 0) -> np.ndarray:
        """The nu-th derivative of each B-spline, by de Boor's recursion. SciPy's takes 0.4 s to import."""
        knots = self.knots
        t = np.minimum(t, np.nextafter(self.intervals, 0))[:, None]
        values = ((knots[:-1] <= t) & (t < knots[1:])).astype(float)
        for degree in range(1, self.order):
            values /= np.maximum(knots[degree:] - knots[:-degree], 1)  # a spline of no width is zero
            if degree < self.order - nu:
                rising = (t - knots[: -degree - 1]) * values[:, :-1]
                falling = (knots[degree + 1 :] - t) * values[:, 1:]
                values = rising + falling
            else:
                values = -degree * np.diff(values)
        return values

    def distance(self, t: np.ndarray) -> torch.Tensor:
        return torch.from_numpy((self.root - t * self.step) ** 2)

    def fit(self, function: RadialFunction, scale: float) -> torch.Tensor:
        return self._interpolation @ function(self.distances, scale)

    def pieces(self) -> np.ndarray:
        """For each interval, its first row, then the power series of its B-splines as [spline, power]."""
        left = np.arange(self.intervals)
        first = np.searchsorted(self.knots, left, side="right") - self.order
        own = (left[:, None], first[:, None] + np.arange(self.order))
        series = [self._basis(left, nu=n)[own] / math.factorial(n) for n in range(self.order)]
        return np.column_stack([first, np.stack(series, axis=2).reshape(self.intervals, -1)])

    def error(self, radial: Radial, scale: float) -> float:
        """The largest error of w', relative to |w'| there or at ordinary bond lengths, whichever is more."""
        t = np.arange(self.intervals) + WORST_FRACTION
        r = self.distance(t)
        gram = radial.last @ radial.last.T

        def difference(reach: float) -> torch.Tensor:
            return radial.hidden(r + reach, scale) - radial.hidden(r - reach, scale)

        def norm(hidden: torch.Tensor) -> torch.Tensor:
            return ((hidden @ gram) * hidden).sum(1).abs().sqrt()

        h = DIFFERENCE_STEP
        exact = (8 * difference(h / 4) - difference(h / 2)) / (3 * h)
        fitted = torch.from_numpy(self._basis(t, nu=1)) @ self.fit(radial.hidden, scale)
        fitted /= -2 * self.step * r.sqrt()[:, None]
        size = norm(exact)
        ordinary = size[r > min(SHORTEST_BOND, self.root**2 / 2)].max().clamp(min=LEAST_SLOPE)
        error = norm(fitted - exact) / size.clamp(min=ordinary)
        return float(max(error.max(), MEAN_SHARE * error.mean()))


def _refine(network: Network, radials: list[Radial], scale: float, device: Device) -> Spline:
    """A spline that is fine enough for all the functions at this length scale."""
    order = ORDER[device.dtype]
    tolerance = TOLERANCE[device.dtype]
    intervals = FEWEST_INTERVALS
    while intervals <= MOST_INTERVALS:
        spline = Spline(network.cutoff, network.kink, order, intervals)
        error = max(spline.error(radial, scale) for radial in radials)
        if error <= tolerance:
            return spline
        if not math.isfinite(error):
            break
        intervals = math.ceil(OVERSHOOT * spline.intervals * (error / tolerance) ** (1 / (order - 1)))
    raise InputError(f"its radial functions are too rough to tabulate in {device.precision} precision")


def _splines(network: Network, radials: list[Radial], scales: np.ndarray, device: Device) -> list[Spline]:
    """One for each of the ascending scales: that of a probe, or the finer of those on either side."""
    probes = np.unique(np.geomspace(1, len(scales), PROBES).round().astype(int) - 1)
    probed = [_refine(network, radials, float(scales[i]), device) for i in probes]
    splines = []
    for i in range(len(scales)):
        below = probed[probes.searchsorted(i, "right") - 1]
        above = probed[probes.searchsorted(i)]
        splines.append(above if above.rows > below.rows else below)
    return splines


class Tables:
    """One table for each radial function, with the rows of all scales one after another."""

    def __init__(self, device: Device, network: Network, radials: list[Radial]) -> None:
        self.order = ORDER[device.dtype]
        count = len(network.numbers)
        scales = np.zeros((count, count)) if network.scales is None else network.scales.numpy()
        _, first, which = np.unique(scales.round(9), return_index=True, return_inverse=True)
        self._scales = scales.flat[first]
        self._scale_of_pair = which.reshape(count, count)
        self._splines = _splines(network, radials, self._scales, device)
        self._rows = np.cumsum([0, *(spline.rows for spline in self._splines)])
        self.grids = self._grids(device)
        self._exact = Device(device.where, torch.float64)
        self._last = {radial: upload(self._exact, radial.last) for radial in radials}
        rows = int(self._rows[-1])
        self._tables = {radial: device.large_zeros(rows, radial.last.shape[1]) for radial in radials}
        self._filled = np.zeros(len(self._scales), bool)
        self._filling = threading.Lock()

    def _grids(self, device: Device) -> Grids[torch.Tensor]:
        def of_pairs(of_scales: ArrayLike) -> torch.Tensor:
            return device.tensor(np.asarray(of_scales)[self._scale_of_pair], torch.float64)

        distinct = list(dict.fromkeys(self._splines))
        starts = np.cumsum([0, *(spline.intervals for spline in distinct)])
        return Grids(
            first_rows=of_pairs(self._rows),
            first_pieces=of_pairs([starts[distinct.index(spline)] for spline in self._splines]),
            intervals=of_pairs([spline.intervals for spline in self._splines]),
            densities=of_pairs([1 / spline.step for spline in self._splines]),
            pieces=device.tensor(np.concatenate([spline.pieces() for spline in distinct])),
        )

    def __getitem__(self, radial: Radial) -> torch.Tensor:
        return self._tables[radial]

    def fill(self, elements: np.ndarray) -> None:
        """Make the tables for all pairs of these elements."""
        needed = self._scale_of_pair[elements[:, None], elements]
        for i in set(needed[~self._filled[needed]]):
            with self._filling:
                if not self._filled[i]:  # another thread may have been first
                    self._fill(i)

    def _fill(self, i: int) -> None:
        for radial, table in self._tables.items():
            hidden = self._splines[i].fit(radial.hidden, self._scales[i])
            table[self._rows[i] : self._rows[i + 1]] = upload(self._exact, hidden) @ self._last[radial]
        self._filled[i] = True
