"""Radial networks as tables: w(r) = sum_n B_n(t) table[pair's scale, first row + n], with B-splines B.

The coordinate t = (sqrt(cutoff) - sqrt(r)) / step puts more knots at short range. The step is refined until
the derivative is right. A table depends on an element pair only through one length scale, a sum of tabulated
radii, so 4,005 pairs share about 400 tables. Each is filled when a structure first needs it. Small atoms need
finer steps, so the step is refined at a few scales, and those between take the finer of their neighbours'.
"""

import math
import threading

import numpy as np
import torch

from cellsmith.core.device import Device
from cellsmith.core.errors import InputError
from cellsmith.potentials.batch import CLOSEST
from cellsmith.potentials.engine.layout import upload
from cellsmith.potentials.engine.network import Network, RadialFunction

MEAN_SHARE = 8  # an error that is spread over all distances adds up over edges, so it must be that much less
# Terms of the spline, and the largest error allowed in w', relative to its size.
ACCURACY = {torch.float32: (4, 1e-4), torch.float64: (6, 3e-8)}
MOST_INTERVALS = 3000


class Spline:
    def __init__(self, cutoff: float, kink: float | None, order: int, intervals: int) -> None:
        self.order, self.root = order, math.sqrt(cutoff)
        self.step = (self.root - math.sqrt(CLOSEST)) / intervals
        repeated = []
        if kink is not None:  # a repeated knot there lets the second derivative jump
            at = math.ceil((self.root - math.sqrt(kink)) / self.step)
            self.step, repeated = (self.root - math.sqrt(kink)) / at, [at] * (order - 3)
        self.intervals = math.ceil((self.root - math.sqrt(CLOSEST)) / self.step - 1e-9)
        ends = [0] * (order - 1) + [self.intervals] * (order - 1)
        self.knots = np.sort([*range(self.intervals + 1), *ends, *repeated]).astype(float)
        self.rows = len(self.knots) - order
        sites = np.convolve(self.knots[1:-1], np.ones(order - 1), "valid") / (order - 1)  # Greville's
        self.distances = self.distance(sites)
        self._interpolation = torch.linalg.inv(torch.from_numpy(self._basis(sites)))

    def _basis(self, t: np.ndarray, nu: int = 0) -> np.ndarray:
        """The nu-th derivative of each B-spline, by de Boor's recursion. SciPy's takes 0.4 s to import."""
        knots, t = self.knots, np.minimum(t, np.nextafter(self.intervals, 0))[:, None]
        values = ((knots[:-1] <= t) & (t < knots[1:])).astype(float)
        for degree in range(1, self.order):
            values /= np.maximum(knots[degree:] - knots[:-degree], 1)  # a spline of no width is zero
            if degree < self.order - nu:
                values = (t - knots[: -degree - 1]) * values[:, :-1] + (knots[degree + 1 :] - t) * values[
                    :, 1:
                ]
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

    def error(self, function: RadialFunction, last: torch.Tensor, scale: float) -> float:
        """The largest error of w', relative to |w'| there or at ordinary bond lengths, whichever is more."""
        t = np.arange(self.intervals) + 0.21  # where a spline's slope is worst
        r, h = self.distance(t), 2e-4
        near, far = (function(r + d, scale) - function(r - d, scale) for d in (h * 0.25, h * 0.5))
        exact = (8 * near - far) / (3 * h)
        fitted = torch.from_numpy(self._basis(t, nu=1)) @ self.fit(function, scale)
        fitted /= -2 * self.step * r.sqrt()[:, None]
        gram = last @ last.T
        size, error = (((x @ gram) * x).sum(1).abs().sqrt() for x in (exact, fitted - exact))
        ordinary = size[r > min(1.5, self.root**2 / 2)].max().clamp(min=1e-6)
        error /= size.clamp(min=ordinary)
        return float(max(error.max(), MEAN_SHARE * error.mean()))


class Tables:
    """One table for each radial function, with the rows of all scales one after another."""

    def __init__(
        self, device: Device, network: Network, functions: list[tuple[RadialFunction, torch.Tensor]]
    ) -> None:
        self.device, self.functions, self.order = device, functions, ACCURACY[device.dtype][0]
        count = len(network.numbers)
        scales = np.zeros((count, count)) if network.scales is None else network.scales.numpy()
        _, first, which = np.unique(scales.round(9), return_index=True, return_inverse=True)
        self.scales, self._which = scales.flat[first], which.reshape(count, count)

        probes = np.unique(np.geomspace(1, len(first), 7).round().astype(int) - 1)
        probed = [self._refine(network, float(self.scales[i])) for i in probes]
        numbers = np.arange(len(first))
        brackets = zip(probes.searchsorted(numbers, "right") - 1, probes.searchsorted(numbers), strict=True)
        chosen = [max(bracket, key=lambda n: probed[n].rows) for bracket in brackets]
        self.splines = [probed[n] for n in chosen]
        self._rows = np.cumsum([0, *(spline.rows for spline in self.splines)])
        pieces = np.cumsum([0, *(spline.intervals for spline in probed)])
        grids = [
            (row, pieces[n], probed[n].intervals, 1 / probed[n].step)
            for row, n in zip(self._rows, chosen, strict=False)
        ]
        # For each pair: its first row, its first piece, its intervals and their inverse length.
        self.grids = device.tensor(np.array(grids)[self._which], torch.float64)
        self.pieces = device.tensor(np.concatenate([spline.pieces() for spline in probed]))
        self.tables = [
            torch.empty(self._rows[-1], last.shape[1], dtype=device.dtype, device=device.where)
            for _, last in functions
        ]
        self._exact = Device(device.where, torch.float64)
        self._last = [upload(self._exact, last) for _, last in functions]
        self._filled = np.zeros(len(self.scales), bool)
        self._filling = threading.Lock()

    def _refine(self, network: Network, scale: float) -> Spline:
        tolerance, intervals = ACCURACY[self.device.dtype][1], 40
        while intervals <= MOST_INTERVALS:
            spline = Spline(network.cutoff, network.kink, self.order, intervals)
            error = max(spline.error(*function, scale) for function in self.functions)
            if error <= tolerance:
                return spline
            if not math.isfinite(error):
                break
            intervals = math.ceil(1.05 * spline.intervals * (error / tolerance) ** (1 / (self.order - 1)))
        raise InputError(
            f"its radial functions are too rough to tabulate in {self.device.precision} precision"
        )

    def fill(self, elements: np.ndarray) -> None:
        """Make the tables for all pairs of these elements."""
        needed = self._which[elements[:, None], elements]
        for i in set(needed[~self._filled[needed]]):
            with self._filling:
                if not self._filled[i]:  # another thread may have been first
                    self._fill(i)

    def _fill(self, i: int) -> None:
        for table, (function, _), last in zip(self.tables, self.functions, self._last, strict=True):
            hidden = self.splines[i].fit(function, self.scales[i])
            table[self._rows[i] : self._rows[i + 1]] = upload(self._exact, hidden) @ last
        self._filled[i] = True
