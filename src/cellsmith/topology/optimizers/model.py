"""Minimizes the model m(p) = f(p) with z linearized + sigma / 2 mean (p - x)^2 over the box [0, 1].

It is projected L-BFGS with one evaluation of the model a step, and no solve. A step that does not lower m is
masked out, and the next is shorter. Everything is decided on the device. The two-loop recursion runs on the
inner products of the stored pairs (s, y), so a step passes over those fields just twice.
"""

import itertools
import weakref
from functools import partial
from typing import Any

import torch

from cellsmith.core.kernels.launch import blocks, kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.core.loop import DeviceLoop
from cellsmith.topology.problem.problem import Problem
from cellsmith.topology.problem.slabs import new_field
from cellsmith.voxels.solver import pointwise

PAIRS = 4
# The state. VALUE is m at the best point so far, and DISTANCE its mean (p - x)^2.
VALUE, DISTANCE, SIGMA, LENGTH, GAMMA, STEPS, TRIAL_VALUE, TRIAL_DISTANCE = range(8)
MIX = 8  # the direction is -(GAMMA g + sum MIX_i stored_i), where s and y alternate, newest first
GRAM = MIX + 2 * PAIRS  # [stored field i, pair j]: its product with y_j, where i is no newer than j


def _free(k: Trace, point: Value, gradient: Value) -> Value:
    return ~(((point <= 0) & (gradient >= 0)) | ((point >= 1) & (gradient <= 0)))


def _rows(newest: Value, stride: Value) -> list[Value]:
    """Where the stored fields begin. They form a ring."""
    return [((newest + PAIRS - i // 2) % PAIRS * 2 + i % 2) * stride for i in range(2 * PAIRS)]


@kernel
def _propose(
    k: Trace, trial: Pointer, step: Pointer, sums: Pointer, point: Pointer, gradient: Pointer, x: Pointer,
    stored: Pointer, state: Pointer, size: Value, stride: Value,
) -> None:  # fmt: skip
    rows, squares = _rows(state[STEPS].to(torch.int64), stride), k.variable(0, torch.float64, wide=True)
    for _, i, _, inside in pointwise.walk(k, size, 1):
        p, g = point.load(i, inside), gradient.load(i, inside)
        uphill = state[GAMMA] * g + sum(
            state[MIX + n] * stored.load(r + i, inside) for n, r in enumerate(rows)
        )
        moved = k.minimum(k.maximum(p - k.where(_free(k, p, g), state[LENGTH] * uphill, 0), 0.0), 1.0)
        away = moved - x.load(i, inside)
        trial.store(i, moved, inside)
        step.store(i, away, inside)
        squares += away * away
    sums[k.program] = k.sum(squares)


def _trial_value(state: Pointer) -> Value:
    return state[TRIAL_VALUE] + 0.5 * state[SIGMA] * state[TRIAL_DISTANCE]


@kernel
def _record(
    k: Trace, stored: Pointer, sums: Pointer, point: Pointer, gradient: Pointer, trial: Pointer,
    slope: Pointer, x: Pointer, state: Pointer, size: Value, stride: Value,
) -> None:  # fmt: skip
    """Store the new pair, move if that is better, and add up the stored fields times y and times g."""
    rows, better = _rows(state[STEPS].to(torch.int64) + 1, stride), _trial_value(state) < state[VALUE]
    running = [k.variable(0, torch.float64, wide=True) for _ in range(4 * PAIRS)]
    for _, i, _, inside in pointwise.walk(k, size, 1):
        p, g, moved = (field.load(i, inside) for field in (point, gradient, trial))
        there = slope.load(i, inside) + state[SIGMA] * (moved - x.load(i, inside))
        fields = [
            moved - p,
            k.where(moved == p, 0, there - g),
            *(stored.load(r + i, inside) for r in rows[2:]),
        ]
        fields[1] = k.where(abs(fields[1]) < 1e100, fields[1], 0)  # the objective may be undefined there
        p, g = k.where(better, moved, p), k.where(better, there, g)
        for field, at, value in (
            (point, i, p),
            (gradient, i, g),
            *((stored, rows[n] + i, fields[n]) for n in (0, 1)),
        ):
            field.store(at, value, inside)
        for n, (a, b) in enumerate(itertools.product((fields[1], k.where(_free(k, p, g), g, 0)), fields)):
            running[n] += a * b
    for n, variable in enumerate(running):
        sums[k.program * len(running) + n] = k.sum(variable)


@kernel
def _recur(k: Trace, state: Pointer, sums: Pointer) -> None:
    fields, value = range(2 * PAIRS), _trial_value(state)
    gram = {(i, 0): sums[i] for i in fields}
    gram |= {(i, j): state[GRAM + (i - 2) * PAIRS + j - 1] for i in fields for j in range(1, i // 2 + 1)}
    sound = [gram[2 * j, j] > 1e-12 * gram[2 * j + 1, j] for j in range(PAIRS)]
    inverse = [k.where(sound[j], 1 / k.maximum(gram[2 * j, j], 1e-300), 0) for j in range(PAIRS)]
    gamma = k.where(sound[0], gram[0, 0] / k.maximum(gram[1, 0], 1e-300), state[GAMMA])
    alpha: list[Value] = []
    for i in range(PAIRS):
        alpha.append(
            inverse[i] * (sums[2 * PAIRS + 2 * i] - sum(a * gram[2 * i, j] for j, a in enumerate(alpha)))
        )
    new: dict[int, Any] = {MIX + 2 * i + 1: -gamma * alpha[i] for i in range(PAIRS)}
    for i in reversed(range(PAIRS)):
        along = gamma * sums[2 * PAIRS + 2 * i + 1]
        along += sum(new[MIX + 2 * j + 1] * gram[2 * max(i, j) + 1, min(i, j)] for j in range(PAIRS))
        along += sum(new[MIX + 2 * j] * gram[2 * j, i] for j in range(i + 1, PAIRS))
        new[MIX + 2 * i] = alpha[i] - inverse[i] * along
    better = value < state[VALUE]
    new |= {GAMMA: gamma, STEPS: state[STEPS] + 1, LENGTH: k.where(better, 1, 0.3 * state[LENGTH])}
    new |= {VALUE: k.where(better, value, state[VALUE])}
    new |= {DISTANCE: k.where(better, state[TRIAL_DISTANCE], state[DISTANCE])}
    new |= {GRAM + i * PAIRS + j: product for (i, j), product in gram.items()}
    k.barrier()
    for item, number in new.items():
        state[item] = number


class Model:
    """Around the design `x`, which the problem must have linearized."""

    def __init__(self, problem: Problem, x: torch.Tensor) -> None:
        self.problem, self.x, grid = problem, x, problem.grid
        self.point, self.gradient, self._trial, self._slope = (new_field(grid) for _ in range(4))
        size, programs = x.numel(), pointwise.programs(grid.device, x.numel())
        stored = grid.device.zeros(2 * PAIRS, blocks(size, 512) * 512 + 40, dtype=torch.float64)
        self.state = state = grid.device.zeros(GRAM + 2 * PAIRS**2, dtype=torch.float64)
        self._squares = grid.device.zeros(programs, dtype=torch.float64)
        self._sums = grid.device.zeros(programs, 4 * PAIRS, dtype=torch.float64)
        here, tail = (self.point, self.gradient), (size, stored.shape[1])
        self._propose = _propose.bind(
            programs,
            self._trial,
            self._slope,
            self._squares,
            *here,
            x,
            stored,
            state,
            *tail,
            **grid.pointwise_options(),
        )
        self._record = _record.bind(
            programs,
            stored,
            self._sums,
            *here,
            self._trial,
            self._slope,
            x,
            state,
            *tail,
            **grid.pointwise_options(),
        )
        step = partial(Model.step, weakref.proxy(self))  # a cycle would keep the memory from the next stage
        self.loop = DeviceLoop(step, state[:1], waits=problem.objective.goal.waits)

    def begin(self, sigma: float) -> None:
        """Start from x, with the gradient there."""
        state = self.state.zero_()
        state[VALUE] = self.problem.model(self.point.copy_(self.x), None, self.gradient)
        for item, number in ((SIGMA, sigma), (GAMMA, 1 / sigma), (LENGTH, 0.3)):
            state[item].fill_(number)

    def step(self) -> None:
        grid, state = self.problem.grid, self.state
        self._propose()
        state[TRIAL_DISTANCE] = grid.ranks.sum_(self._squares.sum()) / grid.voxels
        state[TRIAL_VALUE] = self.problem.model(self._trial, self._slope, self._slope)
        self._record()
        _recur(1, state, grid.ranks.sum_(self._sums.sum(0)))

    def run(self, steps: int) -> None:
        for _ in range(steps):
            self.loop.advance()
