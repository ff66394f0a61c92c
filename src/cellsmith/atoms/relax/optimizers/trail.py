"""The Hessian at the current point, as its last few points show it.

Plain L-BFGS keeps the mean curvature along each step, however long and far away that was. Here the pairs are
made anew at each point, from the move s to each earlier one and the gradient's change y there:

1. The cubic through both ends' values and slopes moves the curvature s.y to this end.
2. Each pair is made conjugate to those of later points, so that none spoils what another has measured.
3. What is left of y is averaged with the model's P s, by their variances. In P's norm, P s errs by |s|, and y
   by |s| length(s) / HARMONIC for each whole pair that went into it. So far and parallel pairs count little.
4. A curvature that is negative or very small is raised.
"""

import math
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from cellsmith.atoms.relax.optimizers.lbfgs import Ring, Sample, TwoLoops
from cellsmith.atoms.space.vectors import Rows, Vectors, dot, items
from cellsmith.core.kernels.launch import Array, Count, kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value

# Tuned for the fewest force calls; docs/performance-relax.md says on what.
MEMORY = 6  # earlier points
HARMONIC = 0.45  # A: over such a move, the Hessian changes by as much as P errs
CUBIC_SHARE = 0.8  # of the change that the cubic gives
CUBIC_LIMIT = 3.0  # of that change, in P's curvatures for each A. Values may be noisy, or not fit the forces
MIRROR = 0.7  # a negative curvature counts as this share of its size
SOFTEST = 0.27  # of P's curvature, after a long step. It falls with the root of a shorter one
LONG_STEP = 0.15  # A

ROUNDING = 3e-4  # the variance of y's error in a very short pair, as a share of s.Ps
PARALLEL = 1e-6  # of s.Ps: a pair of which less is left has nothing to add
KEPT = MEMORY + 1  # points, with the current one


class Points(NamedTuple, Generic[Array]):
    """A ring for each slot."""

    points: Array  # [KEPT, rows, 3]
    gradients: Array
    values: Array  # [slots, KEPT]
    counts: Array  # of the points that a slot has ever kept


class Spokes(NamedTuple, Generic[Array, Count]):
    """From the current point to each earlier one, the oldest first."""

    moves: Array  # [MEMORY, rows, 3]: s
    changes: Array  # y
    pulls: Array  # P s, which the metric sets
    lengths: Array  # [slots, MEMORY], which it sets too
    rises: Array  # of the value, over its tangent
    curvatures: Array
    variances: Array  # of the error of y
    counts: Array
    stride: Count  # from one vector to the next

    @staticmethod
    def own(k: Trace, spoke: Value) -> Value:
        """In a kernel, where the numbers of one of this slot's spokes lie."""
        return k.program * MEMORY + spoke


@kernel
def _extend(
    k: Trace,
    spokes: Spokes[Pointer, Value],
    kept: Points[Pointer],
    now: Sample[Pointer],
    value: Pointer,
    first: Pointer,
    moving: Pointer,
    rows: Rows[Pointer, Value],
) -> None:
    slot = k.program
    with k.when(moving[slot]):
        count = k.where(first[slot], 0, kept.counts[slot])
        held = k.minimum(count, MEMORY)
        k.barrier()
        kept.counts[slot] = count + 1
        spokes.counts[slot] = held
        kept.values[slot * KEPT + count % KEPT] = value[slot]
        rings = (kept.points, kept.gradients)
        for item, exists in items(k, rows):
            for ring, new in zip(rings, now, strict=True):
                ring.store(item + count % KEPT * spokes.stride, new.load(item, exists), exists)
        for spoke in k.range(0, held):
            place = (count - held + spoke) % KEPT
            offset = spoke * spokes.stride
            for item, exists in items(k, rows):
                for change, ring, new in zip((spokes.moves, spokes.changes), rings, now, strict=True):
                    old = ring.load(item + place * spokes.stride, exists)
                    change.store(item + offset, old - new.load(item, exists), exists)
            slope = dot(k, spokes.moves, now.gradient, rows, offset)
            spokes.rises[spokes.own(k, spoke)] = kept.values[slot * KEPT + place] - value[slot] - slope


class _Spoke:
    """In a kernel. Its vectors are s, y and P s."""

    def __init__(
        self, k: Trace, spokes: Spokes[Pointer, Value], number: Value, rows: Rows[Pointer, Value]
    ) -> None:
        self.k = k
        self.spokes = spokes
        self.rows = rows
        self.offset = number * spokes.stride
        self.own = spokes.own(k, number)

    def along(self, vectors: Pointer, of: "_Spoke | None" = None) -> Value:
        """The product of s with one of its own vectors, or with another spoke's."""
        return dot(self.k, self.spokes.moves, vectors, self.rows, self.offset, (of or self).offset)

    def blend(self, of_change: Value | float, of_pull: Value) -> None:
        """y becomes this sum of y and P s."""
        spokes = self.spokes
        for item, exists in items(self.k, self.rows):
            y = spokes.changes.load(item + self.offset, exists)
            pull = spokes.pulls.load(item + self.offset, exists)
            spokes.changes.store(item + self.offset, of_change * y + of_pull * pull, exists)

    def subtract(self, other: "_Spoke", share: Value) -> None:
        for item, exists in items(self.k, self.rows):
            for vectors in (self.spokes.moves, self.spokes.changes, self.spokes.pulls):
                term = share * vectors.load(item + other.offset, exists)
                vectors.store(item + self.offset, vectors.load(item + self.offset, exists) - term, exists)


def _bend(k: Trace, spoke: _Spoke, square: Value, scale: Value) -> None:
    """`square` is s.Ps."""
    curvature = spoke.along(spoke.spokes.changes)
    change = CUBIC_SHARE * (6 * spoke.spokes.rises[spoke.own] - 3 * curvature) * scale / square
    limit = CUBIC_LIMIT * spoke.spokes.lengths[spoke.own]
    spoke.blend(1, k.clamp(change, -limit, limit) / scale)


def _weigh(k: Trace, spoke: _Spoke, square: Value, weight: Value, softest: Value, scale: Value) -> None:
    """Keep this `weight` of y, take the rest from the model, and set the curvature. `square` is s.Ps."""
    spokes = spoke.spokes
    modelled = square / scale
    measured = weight * spoke.along(spokes.changes) + (1 - weight) * modelled
    curvature = k.maximum(k.maximum(measured, -MIRROR * measured), softest * modelled)
    spoke.blend(weight, (1 - weight) / scale + (curvature - measured) / square)
    spokes.curvatures[spoke.own] = curvature


@kernel
def _conjugate(
    k: Trace, spokes: Spokes[Pointer, Value], scales: Pointer, moving: Pointer, rows: Rows[Pointer, Value]
) -> None:
    """The model is P / scale."""
    with k.when(moving[k.program]):
        held = spokes.counts[k.program]
        scale = scales[k.program]
        last_step = spokes.lengths[spokes.own(k, k.maximum(held - 1, 0))]
        softest = SOFTEST * k.sqrt(k.minimum(last_step / LONG_STEP, 1.0))
        for age in k.range(0, held):
            spoke = _Spoke(k, spokes, held - 1 - age, rows)
            whole = spoke.along(spokes.pulls)
            _bend(k, spoke, whole, scale)
            own_variance = whole * ((spokes.lengths[spoke.own] / HARMONIC) ** 2 + ROUNDING)
            variance = k.variable(own_variance, torch.float64)
            for later_age in k.range(0, age):
                later = _Spoke(k, spokes, held - 1 - later_age, rows)
                share = spoke.along(spokes.changes, later) / spokes.curvatures[later.own]
                spoke.subtract(later, share)
                variance += share**2 * spokes.variances[later.own]
            square = spoke.along(spokes.pulls)
            is_new = square > PARALLEL * whole
            with k.when(is_new):
                weight = k.where(age == 0, 1.0, square / (square + variance))
                spokes.variances[spoke.own] = weight * variance
                _weigh(k, spoke, square, weight, softest, scale)
            with k.when(~is_new):
                spokes.variances[spoke.own] = 0
                spokes.curvatures[spoke.own] = math.inf  # which takes it out of every sum
            k.barrier()


class Trail(TwoLoops):
    """In each step: `extend` it, have its `spokes` measured, `conjugate` them, and take a direction."""

    def __init__(self, vectors: Vectors) -> None:
        self._kept = Points(
            points=vectors.declare("trail.points", KEPT),
            gradients=vectors.declare("trail.gradients", KEPT),
            values=vectors.state.by_slot("trail.values", KEPT),
            counts=vectors.state.by_slot("trail.count", dtype=torch.int64),
        )
        moves = vectors.zeros(MEMORY)
        self.spokes = Spokes(
            moves=moves,
            changes=vectors.zeros(MEMORY),
            pulls=vectors.zeros(MEMORY),
            lengths=vectors.scalars(MEMORY),
            rises=vectors.scalars(MEMORY),
            curvatures=vectors.scalars(MEMORY),
            variances=vectors.scalars(MEMORY),
            counts=vectors.scalars(dtype=torch.int64),
            stride=moves[0].numel(),
        )
        spokes = self.spokes
        alphas = vectors.scalars(MEMORY)
        ring = Ring(moves, spokes.changes, spokes.curvatures, alphas, spokes.counts, spokes.stride)
        super().__init__(vectors, ring)

    def extend(self, now: Sample[Tensor], value: Tensor, first: Tensor, moving: Tensor) -> None:
        """Slots that are `first` forget their earlier points."""
        self._vectors.launch(_extend, self.spokes, self._kept, now, value, first, moving)

    def conjugate(self, scales: Tensor, moving: Tensor) -> None:
        self._vectors.launch(_conjugate, self.spokes, scales, moving)
