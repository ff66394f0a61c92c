"""A quasi-Newton step that starts from H = scale P^-1, within a trust radius that follows the value.

A learned potential has holes, in which the energy falls without end. A real one has huge forces only on its
walls, so a new lowest value with such forces is a hole. The structure then returns to its start, and goes on
with shorter steps.
"""

import math
from typing import Generic, NamedTuple, Protocol

import torch
from torch import Tensor

from cellsmith.atoms.relax.optimizers.lbfgs import Differences, History, Pair, Sample, shorten
from cellsmith.atoms.relax.optimizers.trail import Spokes, Trail
from cellsmith.atoms.space.vectors import Rows, Vectors, dot, items, longest
from cellsmith.core.kernels.launch import Array, kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value

# Tuned for the fewest force calls; docs/performance-relax.md says on what.
LARGEST_RADIUS = 0.35  # A
RADIUS_GROWTH = 1.5  # after a fall to a new lowest value
RADIUS_RECOVERY = 1.15  # after another fall. It is less than a rise takes, so no walk goes up and down long
RADIUS_SHRINKAGE = 0.7  # after a rise
SCALE_LIMITS = (0.35, 10.0)
SCALE_POWER = 0.3  # the scale goes this share of the way, in logarithms, to the one that fits the last pair
ROUGH = 0.1  # the tolerance of the solve for the scale, which follows slowly
FINE = 0.005  # and of that for the direction

NOISE = 1e-4  # eV: a smaller rise is no rise
HUGE_FORCE = 40.0  # eV/A
STEEPER = 2.0  # times the start's largest force is not huge either
CAUTION = 0.3  # of the largest radius is left after each return
MOST_RETURNS = 3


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


class Retreat(NamedTuple, Generic[Array]):
    """What a slot needs to find a hole, and to leave it."""

    start: Array
    huge_force: Array
    returns: Array
    returned: Array  # in its last move


@kernel
def _adapt(
    k: Trace,
    trust: Trust[Pointer],
    pair: Pair[Pointer],
    solved: Pointer,
    value: Pointer,
    returns: Pointer,
    fresh: Pointer,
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
        largest = LARGEST_RADIUS * k.exp(math.log(CAUTION) * returns[slot])
        rose = value[slot] - trust.value[slot] > NOISE
        lowest = k.where(fresh[slot], value[slot], k.minimum(value[slot], trust.lowest[slot]))
        grown = k.where(value[slot] - lowest > NOISE, RADIUS_RECOVERY * radius, RADIUS_GROWTH * radius)
        radius = k.where(rose, RADIUS_SHRINKAGE * radius, k.minimum(grown, largest))
        k.barrier()
        trust.scale[slot] = k.where(fresh[slot], 1.0, k.clamp(scale * factor, *SCALE_LIMITS))
        trust.radius[slot] = k.where(fresh[slot], largest, radius)
        trust.value[slot] = value[slot]
        trust.lowest[slot] = lowest


@kernel
def _leave_holes(
    k: Trace,
    move: Pointer,
    retreat: Retreat[Pointer],
    now: Sample[Pointer],
    trust: Trust[Pointer],
    first: Pointer,
    moving: Pointer,
    rows: Rows[Pointer, Value],
) -> None:
    slot = k.program
    with k.when(moving[slot]):
        force = longest(k, now.gradient, rows, cell_factor=0)  # a pressure pulls a cell without any hole
        returns = retreat.returns[slot]
        is_lowest = trust.value[slot] == trust.lowest[slot]
        is_steep = ~first[slot] & (force > retreat.huge_force[slot])
        in_hole = is_lowest & is_steep & (returns < MOST_RETURNS)
        k.barrier()
        retreat.returned[slot] = in_hole
        with k.when(first[slot]):
            retreat.huge_force[slot] = k.maximum(STEEPER * force, HUGE_FORCE)
            for item, exists in items(k, rows):
                retreat.start.store(item, now.point.load(item, exists), exists)
        with k.when(in_hole):
            retreat.returns[slot] = returns + 1
            for item, exists in items(k, rows):
                move.store(item, retreat.start.load(item, exists) - now.point.load(item, exists), exists)


class Precon:
    """A `history` gets each step's pair, for its owner's use."""

    def __init__(self, vectors: Vectors, metric: Metric, history: History | None = None) -> None:
        self._vectors = vectors
        self._metric = metric
        self._history = history
        self._differences = Differences(vectors)
        self._trail = Trail(vectors)
        declare = vectors.state.by_slot
        self._trust = Trust(*(declare(f"trust.{name}") for name in Trust._fields))
        self._retreat = Retreat(
            start=vectors.declare("retreat.start"),
            huge_force=declare("retreat.huge_force"),
            returns=declare("retreat.returns", dtype=torch.int64),
            returned=declare("retreat.returned", dtype=torch.bool),
        )

    def step(self, point: Tensor, gradient: Tensor, value: Tensor, first: Tensor, moving: Tensor) -> Tensor:
        vectors = self._vectors
        metric = self._metric
        trust = self._trust
        retreat = self._retreat
        now = Sample(point, gradient)
        retreat.returns.masked_fill_(first, 0)
        fresh = first | (retreat.returned & moving)
        pair = self._differences.pair(point, gradient, moving)
        solved = metric.solve(pair.y, ROUGH)
        vectors.launch(_adapt, trust, pair, solved, value, retreat.returns, fresh, moving)
        self._trail.extend(now, value, fresh, moving)
        metric.measure(self._trail.spokes, moving)
        self._trail.conjugate(trust.scale, moving)
        if self._history:
            self._history.remember(pair, fresh, moving, convex=True)
        direction = self._trail.direction(gradient, lambda q: metric.solve(q, FINE), trust.scale, moving)
        move = shorten(vectors, direction, metric.length(direction), trust.radius, moving)
        vectors.launch(_leave_holes, move, retreat, now, trust, first, moving)
        return move
