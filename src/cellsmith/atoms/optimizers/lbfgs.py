"""L-BFGS with one force call a step: plain, as in ASE, and preconditioned.

The direction is -H g, where H is a starting inverse Hessian corrected by the last pairs of a move s and the
change y that it made in the gradient (Nocedal's two loops). Each slot keeps its own ring of pairs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from cellsmith.atoms.vectors import Vectors, assign, dot, items
from cellsmith.core.kernel import kernel
from cellsmith.core.trace import Pointer, Trace, Value


@kernel
def _remember(
    k: Trace,
    ring: Pointer,
    new: Pointer,
    counts: Pointer,
    keep: Pointer,
    size: Value,
    *layout: Any,
    memory: int,
) -> None:
    with k.when(keep[k.program]):
        for item, exists in items(k, *layout):
            ring.store(item + counts[k.program] % memory * size, new.load(item, exists), exists)


@kernel
def _sweep(
    k: Trace,
    q: Pointer,
    alphas: Pointer,
    along: Pointer,
    onto: Pointer,
    curvatures: Pointer,
    counts: Pointer,
    moving: Pointer,
    size: Value,
    *layout: Any,
    memory: int,
    second: bool,
) -> None:
    """One of the two loops: from the newest pair to the oldest, or back."""
    count = counts[k.program]
    held = k.where(moving[k.program], k.minimum(count, memory), 0)
    for n in k.range(0, held):
        pair = (count - held + n if second else count - 1 - n) % memory
        own = k.program * memory + pair
        share = dot(k, along, q, layout, pair * size) / curvatures[own]
        if not second:
            alphas[own] = share
        factor = alphas[own] - share if second else -share
        for item, exists in items(k, *layout):
            q.store(item, q.load(item, exists) + factor * onto.load(item + pair * size, exists), exists)


class History:
    def __init__(self, vectors: Vectors, memory: int) -> None:
        self.vectors, self.memory = vectors, memory
        self.moves, self.changes = vectors.zeros(memory), vectors.zeros(memory)
        self.point, self.gradient = vectors.zeros(), vectors.zeros()
        self.curvatures, self.alphas = vectors.numbers(memory), vectors.numbers(memory)
        self.counts = vectors.numbers(dtype=torch.int64)

    def pair(self, point: Tensor, gradient: Tensor, moving: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """s, y and s.y since the last call."""
        s, y, rows = point - self.point, gradient - self.gradient, self.vectors.spread(moving)
        assign(self.point, rows, point)
        assign(self.gradient, rows, gradient)
        return s, y, self.vectors.dot(s, y)

    def remember(self, s: Tensor, y: Tensor, curvature: Tensor, keep: Tensor, forget: Tensor) -> None:
        vectors = self.vectors
        self.counts.masked_fill_(forget, 0)
        for ring, new in ((self.moves, s), (self.changes, y)):
            args = (ring, new, self.counts, keep, new.numel(), *vectors.layout)
            _remember(vectors.slots, *args, memory=self.memory, lanes=vectors.lanes)
        place = (self.counts % self.memory)[:, None]
        self.curvatures.scatter_(
            1, place, torch.where(keep[:, None], curvature[:, None], self.curvatures.gather(1, place))
        )
        self.counts += keep

    def direction(self, gradient: Tensor, start: Callable[[Tensor], Tensor], moving: Tensor) -> Tensor:
        vectors, q = self.vectors, -gradient
        shared = (self.curvatures, self.counts, moving, q.numel(), *vectors.layout)
        sweep = partial(_sweep, vectors.slots, memory=self.memory, lanes=vectors.lanes)
        sweep(q, self.alphas, self.moves, self.changes, *shared, second=False)
        q = start(q)
        sweep(q, self.alphas, self.changes, self.moves, *shared, second=True)
        return q


class Lbfgs:
    MEMORY, STIFFNESS, LONGEST_MOVE = 100, 70.0, 0.2  # pairs, eV/A^2 and A: ASE's

    def __init__(self, vectors: Vectors) -> None:
        self.vectors, self.history = vectors, History(vectors, self.MEMORY)

    def step(self, point: Tensor, gradient: Tensor, value: Tensor, first: Tensor, moving: Tensor) -> Tensor:
        s, y, curvature = self.history.pair(point, gradient, moving)
        self.history.remember(s, y, curvature, keep=moving & ~first & (curvature != 0), forget=first)
        direction = self.history.direction(gradient, lambda q: q / self.STIFFNESS, moving)
        share = (self.LONGEST_MOVE / self.vectors.longest(direction)).clamp(max=1)
        return self.vectors.spread(share) * direction


class Metric(Protocol):
    """An approximate Hessian P at the current point, and a measure of moves."""

    def solve(self, v: Tensor, tolerance: float) -> Tensor: ...

    def length(self, move: Tensor) -> Tensor: ...


class Precon:
    """Starts from H = scale P^-1, and caps each move at a radius that follows the value.

    The constants were tuned together with the springs'.
    """

    MEMORY = 16
    FIRST_RADIUS, LARGEST_RADIUS, GROW, SHRINK = 0.3, 0.35, 1.5, 0.7  # A, and factors
    NOISE = 1e-4  # eV: a smaller rise is no rise

    def __init__(self, vectors: Vectors, metric: Metric) -> None:
        self.vectors, self.metric, self.history = vectors, metric, History(vectors, self.MEMORY)
        self.scale, self.radius, self.value = (vectors.numbers() for _ in range(3))

    def step(self, point: Tensor, gradient: Tensor, value: Tensor, first: Tensor, moving: Tensor) -> Tensor:
        dot, spread, solve = self.vectors.dot, self.vectors.spread, self.metric.solve
        s, y, curvature = self.history.pair(point, gradient, moving)
        convex, rise = curvature > 0, value - self.value
        # s.y is the curvature halfway along s. The cubic through both ends tells how it changes from there
        # to the new point, and the pair takes half of that change.
        change = 3 * (2 * (dot(gradient, s) - rise) - curvature)
        bend = torch.where(curvature > 10 * self.NOISE, (1 + 0.5 * change / curvature).clamp(0.5, 3), 1.0)
        y, curvature = spread(bend) * y, bend * curvature
        self.history.remember(s, y, curvature, keep=moving & ~first & convex, forget=first)

        fitted = curvature / dot(y, solve(y, 0.2))  # the scale follows this slowly, so a rough solve will do
        nudge = (0.35 * (fitted / self.scale).log()).exp()  # not pow, whose rounding depends on the slot
        scale = self.scale * torch.where(convex, nudge, 1.5)
        assign(self.scale, moving, torch.where(first, 1.0, scale.clamp(0.35, 10)))
        grown = (self.GROW * self.radius).clamp(max=self.LARGEST_RADIUS)
        radius = torch.where(rise > self.NOISE, self.SHRINK * self.radius, grown)
        assign(self.radius, moving, torch.where(first, self.FIRST_RADIUS, radius))
        assign(self.value, moving, value)

        direction = self.history.direction(gradient, lambda q: spread(self.scale) * solve(q, 0.02), moving)
        return spread((self.radius / self.metric.length(direction)).clamp(max=1)) * direction
