"""L-BFGS with one force call a step, as in ASE.

The direction is -H g, where H is a starting inverse Hessian corrected by the last pairs of a move s and the
change y that it made in the gradient (Nocedal's two loops). Each group keeps its own ring of pairs.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from cellsmith.atoms.space.vectors import Rows, Vectors, dot, items
from cellsmith.core.kernels.launch import Array, Count, kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value


class Sample(NamedTuple, Generic[Array]):
    point: Array
    gradient: Array


class Pair(NamedTuple, Generic[Array]):
    s: Array
    y: Array
    curvature: Array  # s.y


class Ring(NamedTuple, Generic[Array, Count]):
    moves: Array  # [memory, rows, 3]
    changes: Array
    curvatures: Array  # [slots, memory]
    alphas: Array  # from the first loop for the second
    counts: Array  # of the pairs that a slot has ever kept
    stride: Count  # from one pair to the next


@kernel
def _difference(
    k: Trace,
    pair: Pair[Pointer],
    last: Sample[Pointer],
    now: Sample[Pointer],
    moving: Pointer,
    rows: Rows[Pointer, Value],
) -> None:
    with k.when(moving[k.program]):
        for item, exists in items(k, rows):
            for change, old, new in zip((pair.s, pair.y), last, now, strict=True):
                value = new.load(item, exists)
                change.store(item, value - old.load(item, exists), exists)
                old.store(item, value, exists)
        pair.curvature[k.program] = dot(k, pair.s, pair.y, rows)


@kernel
def _remember(
    k: Trace,
    ring: Ring[Pointer, Value],
    pair: Pair[Pointer],
    first: Pointer,
    moving: Pointer,
    rows: Rows[Pointer, Value],
    *,
    memory: int,
    convex: bool,
) -> None:
    slot = k.program
    count = ring.counts[slot]
    curvature = pair.curvature[slot]
    useful = curvature > 0 if convex else curvature != 0
    k.barrier()
    with k.when(first[slot]):
        ring.counts[slot] = 0
    with k.when(moving[slot] & ~first[slot] & useful):
        place = count % memory
        for item, exists in items(k, rows):
            ring.moves.store(item + place * ring.stride, pair.s.load(item, exists), exists)
            ring.changes.store(item + place * ring.stride, pair.y.load(item, exists), exists)
        ring.curvatures[slot * memory + place] = curvature
        ring.counts[slot] = count + 1


@kernel
def _sweep(
    k: Trace,
    q: Pointer,
    start: Pointer,
    scales: Pointer,
    ring: Ring[Pointer, Value],
    moving: Pointer,
    rows: Rows[Pointer, Value],
    *,
    memory: int,
    second: bool,
) -> None:
    """The first loop goes from -start through ever older pairs, and the second from scale x start back."""
    along = ring.changes if second else ring.moves
    onto = ring.moves if second else ring.changes
    with k.when(moving[k.program]):
        scale = scales[k.program] if second else -1
        for item, exists in items(k, rows):
            q.store(item, scale * start.load(item, exists), exists)
        count = ring.counts[k.program]
        held = k.minimum(count, memory)
        for n in k.range(0, held):
            pair = (count - held + n if second else count - 1 - n) % memory
            own = k.program * memory + pair
            share = dot(k, along, q, rows, pair * ring.stride) / ring.curvatures[own]
            if not second:
                ring.alphas[own] = share
            factor = ring.alphas[own] - share if second else -share
            for item, exists in items(k, rows):
                term = factor * onto.load(item + pair * ring.stride, exists)
                q.store(item, q.load(item, exists) + term, exists)


@kernel
def _shorten(
    k: Trace, move: Pointer, lengths: Pointer, radii: Pointer, moving: Pointer, rows: Rows[Pointer, Value]
) -> None:
    with k.when(moving[k.program]):
        share = k.minimum(radii[k.program] / lengths[k.program], 1.0)
        for item, exists in items(k, rows):
            move.store(item, share * move.load(item, exists), exists)


class Differences:
    def __init__(self, vectors: Vectors) -> None:
        self._vectors = vectors
        self._last = Sample(vectors.declare("lbfgs.point"), vectors.declare("lbfgs.gradient"))
        self._pair = Pair(vectors.zeros(), vectors.zeros(), vectors.scalars())

    def pair(self, point: Tensor, gradient: Tensor, moving: Tensor) -> Pair[Tensor]:
        """Since the last call, of the slots that are moving."""
        self._vectors.launch(_difference, self._pair, self._last, Sample(point, gradient), moving)
        return self._pair


class TwoLoops:
    def __init__(self, vectors: Vectors, ring: Ring[Tensor, int]) -> None:
        self._vectors = vectors
        self._ring = ring
        self._direction = vectors.zeros()

    def direction(
        self, gradient: Tensor, inverse: Callable[[Tensor], Tensor], scales: Tensor, moving: Tensor
    ) -> Tensor:
        """The starting inverse Hessian is each slot's scale times `inverse`."""
        q = self._direction
        launch = self._vectors.launch
        memory = len(self._ring.moves)
        launch(_sweep, q, gradient, scales, self._ring, moving, memory=memory, second=False)
        launch(_sweep, q, inverse(q), scales, self._ring, moving, memory=memory, second=True)
        return q


class History(TwoLoops):
    """Its results hold for the slots that are moving, until the next step."""

    def __init__(self, vectors: Vectors, memory: int) -> None:
        moves = vectors.declare("lbfgs.moves", memory)
        ring = Ring(
            moves=moves,
            changes=vectors.declare("lbfgs.changes", memory),
            curvatures=vectors.state.by_slot("lbfgs.curvatures", memory),
            alphas=vectors.scalars(memory),
            counts=vectors.state.by_slot("lbfgs.count", dtype=torch.int64),
            stride=moves[0].numel(),
        )
        super().__init__(vectors, ring)

    def remember(self, pair: Pair[Tensor], first: Tensor, moving: Tensor, convex: bool) -> None:
        """Slots that are `first` forget all. With `convex`, a pair of negative curvature is dropped."""
        memory = len(self._ring.moves)
        self._vectors.launch(_remember, self._ring, pair, first, moving, memory=memory, convex=convex)


def shorten(vectors: Vectors, move: Tensor, lengths: Tensor, radii: Tensor, moving: Tensor) -> Tensor:
    """Scale down, in place, the moves that are longer than their radius."""
    vectors.launch(_shorten, move, lengths, radii, moving)
    return move


class Lbfgs:
    """With ASE's constants."""

    MEMORY = 100  # pairs
    STIFFNESS = 70.0  # eV/A^2
    LONGEST_MOVE = 0.2  # A

    def __init__(self, vectors: Vectors) -> None:
        self.vectors = vectors
        self.history = History(vectors, self.MEMORY)
        self._differences = Differences(vectors)
        self._scales = vectors.scalars() + 1 / self.STIFFNESS
        self._radii = vectors.scalars() + self.LONGEST_MOVE

    def step(self, point: Tensor, gradient: Tensor, value: Tensor, first: Tensor, moving: Tensor) -> Tensor:
        history = self.history
        history.remember(self._differences.pair(point, gradient, moving), first, moving, convex=False)
        direction = history.direction(gradient, lambda q: q, self._scales, moving)
        return shorten(self.vectors, direction, self.vectors.longest(direction), self._radii, moving)
