"""L-BFGS with one force call a step: plain, as in ASE, and preconditioned.

The direction is -H g, where H is a starting inverse Hessian corrected by the last pairs of a move s and the
change y that it made in the gradient (Nocedal's two loops). Each slot keeps its own ring of pairs.
"""

from collections.abc import Callable
from typing import Protocol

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
    *layout: Pointer,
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
    *layout: Pointer,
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
        for second, rings in ((False, (self.moves, self.changes)), (True, (self.changes, self.moves))):
            q = start(q) if second else q
            _sweep(
                vectors.slots,
                q,
                self.alphas,
                *rings,
                *shared,
                memory=self.memory,
                second=second,
                lanes=vectors.lanes,
            )
        return q


class Lbfgs:
    MEMORY, STIFFNESS, LONGEST_MOVE = 100, 70.0, 0.2  # pairs, eV/A^2 and A: ASE's

    def __init__(self, vectors: Vectors) -> None:
        self.vectors, self.history = vectors, History(vectors, self.MEMORY)

    def step(self, point: Tensor, gradient: Tensor, value: Tensor, first: Tensor, moving: Tensor) -> Tensor:
        s, y, curvature = self.history.pair(point, gradient, moving)
        self.history.remember(s, y, curvature, keep=moving & ~first & (curvature != 0), forget=first)
        direction = self.history.direction(gradient, lambda q: q / self.STIFFNESS, moving)
        return direction * self.vectors.spread(
            (self.LONGEST_MOVE / self.vectors.longest(direction)).clamp(max=1)
        )


class Metric(Protocol):
    """An approximate Hessian P at the current point, and a measure of moves."""

    def solve(self, v: Tensor) -> Tensor: ...

    def length(self, move: Tensor) -> Tensor: ...


T = dict(
    lo=0.3, hi=4.0, cap0=0.3, cap1=0.4, grow=1.5, shrink=0.5, neg=1.0, mem=30, mix=1.0, noise=1e-4, fneg=0
)


class Precon:
    """Starts from H = scale P^-1, and caps each move at a radius that follows the value."""

    def __init__(self, vectors: Vectors, metric: Metric) -> None:
        self.vectors, self.metric, self.history = vectors, metric, History(vectors, T["mem"])
        self.scale, self.radius, self.value = (vectors.numbers() for _ in range(3))

    def step(self, point: Tensor, gradient: Tensor, value: Tensor, first: Tensor, moving: Tensor) -> Tensor:
        dot, spread = self.vectors.dot, self.vectors.spread
        s, y, curvature = self.history.pair(point, gradient, moving)
        convex = curvature > 0
        self.history.remember(s, y, curvature, keep=moving & ~first & convex, forget=first)
        scale = torch.where(
            convex,
            (curvature / dot(y, self.metric.solve(y))) ** T["mix"] * self.scale ** (1 - T["mix"]),
            T["neg"] * self.scale,
        )
        assign(self.scale, moving, torch.where(first, 1.0, scale.clamp(T["lo"], T["hi"])))
        radius = torch.where(
            value > self.value + T["noise"],
            T["shrink"] * self.radius,
            (T["grow"] * self.radius).clamp(max=T["cap1"]),
        )
        assign(self.radius, moving, torch.where(first, T["cap0"], radius))
        assign(self.value, moving, value)
        direction = self.history.direction(
            gradient, lambda q: spread(self.scale) * self.metric.solve(q), moving
        )
        return direction * spread((self.radius / self.metric.length(direction)).clamp(max=1))
