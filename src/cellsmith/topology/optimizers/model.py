"""Minimizes the model m(p) = f(p) with z linearized + sigma / 2 mean (p - x)^2 over the box [0, 1].

sigma is the proximal weight. The method is projected L-BFGS with one evaluation of the model a step, and no
solve. A step that does not lower m is masked out, and the next is shorter. Everything is decided on the
device. The two-loop recursion runs on the inner products of the stored pairs (s, y), so a step passes over
those fields just twice. They are numbered s_0, y_0, s_1, y_1, ..., with the newest pair first.
"""

import itertools
import weakref
from functools import partial
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from cellsmith.core.kernels.launch import Array, Count, blocks, kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.core.loop import DeviceLoop
from cellsmith.topology.optimizers.outer import TINY
from cellsmith.topology.problem.problem import GridProblem
from cellsmith.topology.problem.slabs import new_field
from cellsmith.voxels.solver import pointwise

PAIRS = 4  # each takes 16 bytes a voxel
FIELDS = 2 * PAIRS
FIRST_LENGTH = 0.3  # a share of the step that the proximal term alone would allow
BACKTRACKING = 0.3  # shortens a step that did not lower m
LEAST_CURVATURE = 1e-12  # s.y over y.y, below which a pair is passed over
LARGEST_CHANGE = 1e100  # of the gradient; beyond it, or with NaN, the objective is taken to be undefined
# Stored fields begin this many items after a multiple of the block, and so on different cache sets.
BLOCK = 512
STAGGER = 40


class ModelState(NamedTuple, Generic[Array]):
    """One number each, unless a shape is given."""

    proximal_weight: Array
    value: Array  # m at the best point so far
    distance: Array  # its mean (p - x)^2
    trial_value: Array  # at the trial point, without the proximal term
    trial_distance: Array
    steps: Array
    length: Array  # of the next step, along the direction -(gamma g + sum_i mix[i] field_i)
    gamma: Array
    mix: Array  # [field]
    gram: Array  # [field, pair]: its product with the pair's y, where it is no newer than the pair


STATE_SIZES = {"mix": FIELDS, "gram": FIELDS * PAIRS}


class ModelFields(NamedTuple, Generic[Array, Count]):
    x: Array
    point: Array  # the best so far
    gradient: Array  # of m there
    trial: Array
    stored: Array  # a ring of pairs
    size: Count
    stride: Count  # from one stored field to the next


def _s(pair: int) -> int:
    return 2 * pair


def _y(pair: int) -> int:
    return 2 * pair + 1


def _free(point: Value, gradient: Value) -> Value:
    """Where no bound stops a descent."""
    return ~(((point <= 0) & (gradient >= 0)) | ((point >= 1) & (gradient <= 0)))


def _starts(steps: Value, stride: Value) -> list[Value]:
    """Where the stored fields begin, after so many steps."""
    return [((steps + PAIRS - field // 2) % PAIRS * 2 + field % 2) * stride for field in range(FIELDS)]


def _trial_value(state: ModelState[Pointer]) -> Value:
    return state.trial_value[0] + 0.5 * state.proximal_weight[0] * state.trial_distance[0]


@kernel
def _propose(
    k: Trace, step: Pointer, sums: Pointer, fields: ModelFields[Pointer, Value], state: ModelState[Pointer]
) -> None:
    """Store the trial point and its `step` from x, and add up the squares of that."""
    starts = _starts(state.steps[0].to(torch.int64), fields.stride)
    squares = k.variable(0, torch.float64, wide=True)
    for _, i, _, inside in pointwise.walk(k, fields.size, 1):
        p = fields.point.load(i, inside)
        g = fields.gradient.load(i, inside)
        terms = (state.mix[n] * fields.stored.load(start + i, inside) for n, start in enumerate(starts))
        uphill = state.gamma[0] * g + sum(terms)
        unbounded = p - k.where(_free(p, g), state.length[0] * uphill, 0)
        trial = k.minimum(k.maximum(unbounded, 0.0), 1.0)
        away = trial - fields.x.load(i, inside)
        fields.trial.store(i, trial, inside)
        step.store(i, away, inside)
        squares += away * away
    sums[k.program] = k.sum(squares)


@kernel
def _record(
    k: Trace, sums: Pointer, slope: Pointer, fields: ModelFields[Pointer, Value], state: ModelState[Pointer]
) -> None:
    """Store the new pair, move if that is better, and add up the stored fields times y and times g.

    `slope` is the gradient at the trial point, without the proximal term.
    """
    starts = _starts(state.steps[0].to(torch.int64) + 1, fields.stride)
    better = _trial_value(state) < state.value[0]
    running = [k.variable(0, torch.float64, wide=True) for _ in range(2 * FIELDS)]
    for _, i, _, inside in pointwise.walk(k, fields.size, 1):
        p = fields.point.load(i, inside)
        g = fields.gradient.load(i, inside)
        trial = fields.trial.load(i, inside)
        there = slope.load(i, inside) + state.proximal_weight[0] * (trial - fields.x.load(i, inside))
        s = trial - p
        y = k.where(trial == p, 0, there - g)
        older = [fields.stored.load(start + i, inside) for start in starts[_s(1) :]]
        y = k.where(abs(y) < LARGEST_CHANGE, y, 0)
        p = k.where(better, trial, p)
        g = k.where(better, there, g)
        fields.point.store(i, p, inside)
        fields.gradient.store(i, g, inside)
        fields.stored.store(starts[_s(0)] + i, s, inside)
        fields.stored.store(starts[_y(0)] + i, y, inside)
        free_g = k.where(_free(p, g), g, 0)
        for n, (a, b) in enumerate(itertools.product([y, free_g], [s, y, *older])):
            running[n] += a * b
    for n, variable in enumerate(running):
        sums[k.program * len(running) + n] = k.sum(variable)


Gram = dict[tuple[int, int], Value]  # as in the state


def _shifted_gram(state: ModelState[Pointer], with_y: Pointer) -> Gram:
    """The products with the new y, and the earlier ones, whose fields and pairs are now one pair older."""
    gram = {(field, 0): with_y[field] for field in range(FIELDS)}
    for field in range(FIELDS):
        for pair in range(1, field // 2 + 1):
            gram[field, pair] = state.gram[(field - 2) * PAIRS + pair - 1]
    return gram


def _two_loops(gram: Gram, with_g: Pointer, rho: list[Value], gamma: Value) -> dict[int, Value]:
    """Nocedal's recursion, for each stored field's share of H g. rho is 1 / s.y, or 0 to pass a pair over."""
    alpha: list[Value] = []
    for i in range(PAIRS):
        along_s = with_g[_s(i)] - sum(alpha[j] * gram[_s(i), j] for j in range(i))
        alpha.append(rho[i] * along_s)
    mix = {_y(i): -gamma * alpha[i] for i in range(PAIRS)}
    for i in reversed(range(PAIRS)):
        along_y = gamma * with_g[_y(i)]
        along_y += sum(mix[_y(j)] * gram[_y(max(i, j)), min(i, j)] for j in range(PAIRS))
        along_y += sum(mix[_s(j)] * gram[_s(j), i] for j in range(i + 1, PAIRS))
        mix[_s(i)] = alpha[i] - rho[i] * along_y
    return mix


@kernel
def _recur(k: Trace, state: ModelState[Pointer], with_y: Pointer, with_g: Pointer) -> None:
    """Choose the next step, from the stored fields' products with the new y and with the free gradient."""
    trial_value = _trial_value(state)
    gram = _shifted_gram(state, with_y)
    curved = [gram[_s(j), j] > LEAST_CURVATURE * gram[_y(j), j] for j in range(PAIRS)]
    rho = [k.where(curved[j], 1 / k.maximum(gram[_s(j), j], TINY), 0) for j in range(PAIRS)]
    gamma = k.where(curved[0], gram[_s(0), 0] / k.maximum(gram[_y(0), 0], TINY), state.gamma[0])
    mix = _two_loops(gram, with_g, rho, gamma)
    better = trial_value < state.value[0]
    steps = state.steps[0] + 1
    length = k.where(better, 1, BACKTRACKING * state.length[0])
    value = k.where(better, trial_value, state.value[0])
    distance = k.where(better, state.trial_distance[0], state.distance[0])
    k.barrier()
    for field, share in mix.items():
        state.mix[field] = share
    state.gamma[0] = gamma
    state.steps[0] = steps
    state.length[0] = length
    state.value[0] = value
    state.distance[0] = distance
    for (field, pair), product in gram.items():
        state.gram[field * PAIRS + pair] = product


class ProximalModel:
    """Around the design `x`, which the problem must have linearized."""

    def __init__(self, problem: GridProblem, x: Tensor) -> None:
        grid = problem.grid
        zeros = partial(grid.device.zeros, dtype=torch.float64)
        size = x.numel()
        stride = blocks(size, BLOCK) * BLOCK + STAGGER
        programs = pointwise.programs(grid.device, size)
        self.problem = problem
        self.x = x
        self.point = new_field(grid)
        self.gradient = new_field(grid)
        self._trial = new_field(grid)
        self._scratch = new_field(grid)  # the step to the trial point, and then the slope there
        sizes = [STATE_SIZES.get(name, 1) for name in ModelState._fields]
        self._numbers = zeros(sum(sizes))  # one block, so that one launch clears the state
        self.state = ModelState(*self._numbers.split(sizes))
        self._squares = zeros(programs)
        self._sums = zeros(programs, 2 * FIELDS)
        self._products = zeros(2 * FIELDS)
        fields = ModelFields(x, self.point, self.gradient, self._trial, zeros(FIELDS, stride), size, stride)
        options = grid.pointwise_options()
        self._propose = _propose.bind(programs, self._scratch, self._squares, fields, self.state, **options)
        self._record = _record.bind(programs, self._sums, self._scratch, fields, self.state, **options)
        self._recur = _recur.bind(1, self.state, *self._products.split(FIELDS))
        # A cycle of references would keep the memory from the next stage.
        step = partial(ProximalModel.step, weakref.proxy(self))
        self.loop = DeviceLoop(step, self.state.value, waits=problem.objective.goal.waits)

    def begin(self, proximal_weight: float) -> None:
        """Start from x, with the gradient there."""
        self._numbers.zero_()
        self.state.value.copy_(self.problem.model(self.point.copy_(self.x), None, self.gradient))
        self.state.proximal_weight.fill_(proximal_weight)
        self.state.gamma.fill_(1 / proximal_weight)
        self.state.length.fill_(FIRST_LENGTH)

    def step(self) -> None:
        grid = self.problem.grid
        self._propose()
        self.state.trial_distance.copy_(grid.ranks.sum_(self._squares.sum()) / grid.voxels)
        self.state.trial_value.copy_(self.problem.model(self._trial, self._scratch, self._scratch))
        self._record()
        grid.ranks.sum_(torch.sum(self._sums, 0, out=self._products))
        self._recur()

    def run(self, steps: int) -> None:
        for _ in range(steps):
            self.loop.advance()
