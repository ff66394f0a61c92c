"""A quasi-Newton step that starts from H = scale P^-1, within a trust radius that follows the value."""

import math
from typing import Generic, NamedTuple, Protocol

from torch import Tensor

from cellsmith.atoms.relax.optimizers.lbfgs import Differences, History, Pair, Sample, shorten
from cellsmith.atoms.relax.optimizers.trail import Spokes, Trail
from cellsmith.atoms.space.vectors import Rows, Vectors, dot
from cellsmith.core.kernels.launch import Array, kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value

# Tuned for the fewest force calls; docs/performance-relax.md says on what.
LARGEST_RADIUS = 0.35  # A
RADIUS_GROWTH = 1.5  # after a fall to a new lowest value
RADIUS_RECOVERY = 1.15  # after another fall. It is less than a rise takes, so no walk goes up and down long
RADIUS_SHRINKAGE = 0.7  # after a rise
SCALE_LIMITS = (0.01, 100.0)  # wide, as a pair potential may have any stiffness
SCALE_POWER = 0.25  # the scale goes this share of the way, in logarithms, to the one that fits the last pair
ROUGH = 0.1  # the tolerance of the solve for the scale, which follows slowly
FINE = 0.005  # and of that for the direction

SMALLEST_RADIUS = 0.01  # A, so that noise in the values cannot stall a run
NOISE = 1e-4  # eV: a smaller rise is no rise
CAUTION = 0.4  # of the largest radius is left after each setback


class Metric(Protocol):
    """An approximate Hessian P at the current point, and a measure of moves."""

    def solve(self, v: Tensor, tolerance: float) -> Tensor: ...

    def length(self, move: Tensor) -> Tensor: ...

    def measure(self, spokes: Spokes[Tensor, int], chosen: Tensor) -> None:
        """Set their pulls and lengths."""


class Trust(NamedTuple, Generic[Array]):
    """For each slot."""

    scale: Array
    radius: Array
    value: Array  # at the last point
    lowest: Array  # value so far


@kernel
def _adapt(
    k: Trace,
    trust: Trust[Pointer],
    pair: Pair[Pointer],
    solved: Pointer,
    value: Pointer,
    setbacks: Pointer,
    first: Pointer,
    moving: Pointer,
    rows: Rows[Pointer, Value],
) -> None:
    """`solved` is P^-1 y."""
    slot = k.program
    with k.when(moving[slot]):
        scale = trust.scale[slot]
        radius = trust.radius[slot]
        curvature = pair.curvature[slot]
        fitted = curvature / dot(k, pair.y, solved, rows)
        factor = k.where(curvature > 0, k.exp(SCALE_POWER * k.log(fitted / scale)), 1.0)
        largest = LARGEST_RADIUS * k.exp(math.log(CAUTION) * setbacks[slot])
        rose = value[slot] - trust.value[slot] > NOISE
        lowest = k.where(first[slot], value[slot], k.minimum(value[slot], trust.lowest[slot]))
        grown = k.where(value[slot] - lowest > NOISE, RADIUS_RECOVERY * radius, RADIUS_GROWTH * radius)
        radius = k.clamp(k.where(rose, RADIUS_SHRINKAGE * radius, grown), SMALLEST_RADIUS, largest)
        k.barrier()
        trust.scale[slot] = k.where(first[slot], 1.0, k.clamp(scale * factor, *SCALE_LIMITS))
        trust.radius[slot] = k.where(first[slot], largest, radius)
        trust.value[slot] = value[slot]
        trust.lowest[slot] = lowest


class Precon:
    """Its owner counts each slot's `setbacks`. A `history` gets each step's pair, for the owner's use."""

    def __init__(
        self, vectors: Vectors, metric: Metric, setbacks: Tensor, history: History | None = None
    ) -> None:
        self._vectors = vectors
        self._metric = metric
        self._setbacks = setbacks
        self._history = history
        self._differences = Differences(vectors)
        self._trail = Trail(vectors)
        declare = vectors.state.by_slot
        self._trust = Trust(*(declare(f"trust.{name}") for name in Trust._fields))

    def step(self, point: Tensor, gradient: Tensor, value: Tensor, first: Tensor, moving: Tensor) -> Tensor:
        vectors = self._vectors
        metric = self._metric
        trust = self._trust
        pair = self._differences.pair(point, gradient, moving)
        solved = metric.solve(pair.y, ROUGH)
        vectors.launch(_adapt, trust, pair, solved, value, self._setbacks, first, moving)
        self._trail.extend(Sample(point, gradient), value, first, moving)
        metric.measure(self._trail.spokes, moving)
        self._trail.conjugate(trust.scale, moving)
        if self._history:
            self._history.remember(pair, first, moving, convex=True)
        direction = self._trail.direction(gradient, lambda q: metric.solve(q, FINE), trust.scale, moving)
        return shorten(vectors, direction, metric.length(direction), trust.radius, moving)
