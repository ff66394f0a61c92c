"""L-BFGS that starts from H = scale P^-1, and caps each move at a trust radius that follows the value.

The constants were tuned together with the springs' for the fewest force calls.
"""

from typing import Generic, NamedTuple, Protocol

from torch import Tensor

from cellsmith.atoms.relax.optimizers.lbfgs import History, Pair, shorten
from cellsmith.atoms.space.vectors import Rows, Vectors, dot, items
from cellsmith.core.kernels.launch import Array, kernel
from cellsmith.core.kernels.trace import Number, Pointer, Trace, Value

MEMORY = 16  # pairs
NOISE = 1e-4  # eV: a smaller rise is no rise
FIRST_RADIUS = 0.3  # A
LARGEST_RADIUS = 0.35
RADIUS_GROWTH = 1.5  # after a fall of the value
RADIUS_SHRINKAGE = 0.7  # after a rise
LEAST_BENT = 10 * NOISE  # eV: a pair with less curvature is not corrected
BEND_LIMITS = (0.5, 3.0)  # of the factor that corrects a pair's curvature
SCALE_LIMITS = (0.35, 10.0)
SCALE_POWER = 0.35  # the scale goes this share of the way, in logarithms, to the one that fits the last pair
CONCAVE_GROWTH = 1.5  # of the scale, where a move met no curvature
ROUGH = 0.2  # the tolerance of the solve for the scale, which follows slowly
FINE = 0.02  # and of that for the direction


class Metric(Protocol):
    """An approximate Hessian P at the current point, and a measure of moves."""

    def solve(self, v: Tensor, tolerance: float) -> Tensor: ...

    def length(self, move: Tensor) -> Tensor: ...


class Trust(NamedTuple, Generic[Array]):
    """For each slot."""

    scale: Array
    radius: Array
    value: Array  # at the last point


def _clamp(k: Trace, value: Value, low: Number, high: Number) -> Value:
    return k.minimum(k.maximum(value, low), high)


@kernel
def _bend(
    k: Trace,
    pair: Pair[Pointer],
    gradient: Pointer,
    value: Pointer,
    trust: Trust[Pointer],
    moving: Pointer,
    rows: Rows[Pointer, Value],
) -> None:
    """s.y is the curvature halfway along s. The cubic through both ends tells how it changes from there to
    the new point, and the pair takes half of that change.
    """
    slot = k.program
    curvature = pair.curvature[slot]
    with k.when(moving[slot] & (curvature > LEAST_BENT)):
        rise = value[slot] - trust.value[slot]
        change = 3 * (2 * (dot(k, gradient, pair.s, rows) - rise) - curvature)
        bend = _clamp(k, 1 + 0.5 * change / curvature, *BEND_LIMITS)
        for item, exists in items(k, rows):
            pair.y.store(item, bend * pair.y.load(item, exists), exists)
        k.barrier()
        pair.curvature[slot] = bend * curvature


@kernel
def _adapt(
    k: Trace,
    trust: Trust[Pointer],
    pair: Pair[Pointer],
    solved: Pointer,
    value: Pointer,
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
        factor = k.where(curvature > 0, k.exp(SCALE_POWER * k.log(fitted / scale)), CONCAVE_GROWTH)
        rose = value[slot] - trust.value[slot] > NOISE
        radius = k.where(rose, RADIUS_SHRINKAGE * radius, k.minimum(RADIUS_GROWTH * radius, LARGEST_RADIUS))
        k.barrier()
        trust.scale[slot] = k.where(first[slot], 1.0, _clamp(k, scale * factor, *SCALE_LIMITS))
        trust.radius[slot] = k.where(first[slot], FIRST_RADIUS, radius)
        trust.value[slot] = value[slot]


class Precon:
    def __init__(self, vectors: Vectors, metric: Metric, memory: int = MEMORY) -> None:
        self.vectors = vectors
        self.metric = metric
        self.history = History(vectors, memory)
        declare = vectors.state.by_slot
        self.trust = Trust(declare("trust.scale"), declare("trust.radius"), declare("trust.value"))

    def step(self, point: Tensor, gradient: Tensor, value: Tensor, first: Tensor, moving: Tensor) -> Tensor:
        vectors = self.vectors
        metric = self.metric
        trust = self.trust
        pair = self.history.pair(point, gradient, moving)
        vectors.launch(_bend, pair, gradient, value, trust, moving)
        self.history.remember(pair, first, moving, convex=True)
        vectors.launch(_adapt, trust, pair, metric.solve(pair.y, ROUGH), value, first, moving)
        direction = self.history.direction(gradient, lambda q: metric.solve(q, FINE), trust.scale, moving)
        return shorten(vectors, direction, metric.length(direction), trust.radius, moving)
