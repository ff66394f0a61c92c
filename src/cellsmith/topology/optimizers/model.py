"""Minimizes the model m(p) = f(p) with z linearized + a proximal term, over the box [0, 1].

With the step d = p - x and the last one, e, the proximal term is sigma mean(M d (d / 2 - beta e)). sigma is
the proximal weight, beta the momentum, and M the metric. The term stands for the tensor's own curvature,
which at a voxel goes with its strain energy. That is hundreds of times greater in a slit or a hinge than on
the rest of an interface, which would hardly move if M were uniform.

The method is projected L-BFGS with a diagonal preconditioner, one evaluation of the model a step, and no
solve. A step that does not lower m is masked out, and the next is shorter. Everything is decided on the
device. The two-loop recursion runs on the inner products of the stored pairs (s, y), so a step passes over
those fields just twice. They are numbered s_0, y_0, s_1, y_1, ..., with the newest pair first. Products of
two gradients are weighted by the preconditioner. Fields have the solver's precision.
"""

import itertools
import weakref
from functools import partial
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from cellsmith.core.kernels.launch import Array, Count, kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.core.loop import DeviceLoop
from cellsmith.topology.optimizers.outer import TINY
from cellsmith.topology.problem.problem import GridProblem
from cellsmith.topology.problem.slabs import new_field
from cellsmith.voxels.solver import pointwise

PAIRS = 3  # so that all s, and all y, fit in one of CG's work fields
FIELDS = 2 * PAIRS
FIRST_LENGTH = 0.3  # a share of the step that the proximal term alone would allow
BACKTRACKING = 0.3  # shortens a step that did not lower m
LEAST_CURVATURE = 1e-12  # s.y over y.y, below which a pair is passed over
LARGEST_CHANGE = 1e15  # of the gradient; beyond it, or with NaN, the objective is taken to be undefined
LEAST_METRIC = 0.1  # of the mean strain energy, which is added to it everywhere


class ModelState(NamedTuple, Generic[Array]):
    """One number each, unless a shape is given."""

    proximal_weight: Array
    momentum: Array
    curvature: Array  # of the rest of m at one variable, for the preconditioner
    value: Array  # m at the best point so far
    proximal: Array  # the proximal term there
    distance: Array  # and mean(M d^2)
    trial_value: Array  # at the trial point, without the proximal term
    trial_means: Array  # [2]: of M d^2 and M d e there
    steps: Array
    length: Array  # of the next step, along the direction -(gamma g + sum_i mix[i] field_i)
    gamma: Array
    mix: Array  # [field]
    gram: Array  # [field, pair]: its product with the pair's y, where it is no newer than the pair


STATE_SIZES = {"trial_means": 2, "mix": FIELDS, "gram": FIELDS * PAIRS}


class ModelFields(NamedTuple, Generic[Array, Count]):
    x: Array
    point: Array  # the best so far
    gradient: Array  # of m there
    trial: Array
    metric: Array
    last_step: Array
    ring_s: Array  # [pair, variable]
    ring_y: Array
    size: Count
    stride: Count  # from one pair to the next


class _Stored(NamedTuple):
    """Where a stored field is."""

    ring: Pointer
    start: Value


def _s(pair: int) -> int:
    return 2 * pair


def _y(pair: int) -> int:
    return 2 * pair + 1


def _free(point: Value, gradient: Value) -> Value:
    """Where no bound stops a descent."""
    return ~(((point <= 0) & (gradient >= 0)) | ((point >= 1) & (gradient <= 0)))


def _stored(fields: ModelFields[Pointer, Value], steps: Value) -> list[_Stored]:
    """After so many steps."""
    starts = [(steps + PAIRS - pair) % PAIRS * fields.stride for pair in range(PAIRS)]
    return [_Stored(ring, start) for start in starts for ring in (fields.ring_s, fields.ring_y)]


def _trial_proximal(state: ModelState[Pointer]) -> Value:
    return state.proximal_weight[0] * (0.5 * state.trial_means[0] - state.momentum[0] * state.trial_means[1])


def _preconditioner(state: ModelState[Pointer], metric: Value) -> Value:
    """The inverse of m's diagonal curvature, scaled to be 1 where the metric is."""
    share = (state.proximal_weight[0] / (state.proximal_weight[0] + state.curvature[0])).to(metric.dtype)
    return 1 / (share * (metric - 1) + 1)


@kernel
def _propose(
    k: Trace, step: Pointer, sums: Pointer, fields: ModelFields[Pointer, Value], state: ModelState[Pointer]
) -> None:
    """Store the trial point and its `step` from x, and add up what the proximal term needs."""
    stored = _stored(fields, state.steps[0].to(torch.int64))
    mix = [state.mix[field].to(step.dtype) for field in range(FIELDS)]
    gamma = state.gamma[0].to(step.dtype)
    length = state.length[0].to(step.dtype)
    squares = k.variable(0, step.dtype, wide=True)
    onward = k.variable(0, step.dtype, wide=True)
    for _, i, _, inside in pointwise.walk(k, fields.size, 1):
        p = fields.point.load(i, inside)
        g = fields.gradient.load(i, inside)
        metric = k.where(inside, fields.metric.load(i, inside), 1)
        terms = [
            share * ring.load(start + i, inside) for share, (ring, start) in zip(mix, stored, strict=True)
        ]
        uphill = _preconditioner(state, metric) * (gamma * g + sum(terms[1::2])) + sum(terms[::2])
        unbounded = p - k.where(_free(p, g), length * uphill, 0)
        trial = k.minimum(k.maximum(unbounded, 0.0), 1.0)
        away = trial - fields.x.load(i, inside).to(step.dtype)
        fields.trial.store(i, trial, inside)
        step.store(i, away, inside)
        squares += metric * away * away
        onward += metric * away * fields.last_step.load(i, inside)
    sums[2 * k.program] = k.sum(squares)
    sums[2 * k.program + 1] = k.sum(onward)


@kernel
def _record(
    k: Trace, sums: Pointer, slope: Pointer, fields: ModelFields[Pointer, Value], state: ModelState[Pointer]
) -> None:
    """Store the new pair, move if that is better, and add up the stored fields times y and times g.

    `slope` is the gradient at the trial point, without the proximal term.
    """
    stored = _stored(fields, state.steps[0].to(torch.int64) + 1)
    better = state.trial_value[0] + _trial_proximal(state) < state.value[0]
    sigma = state.proximal_weight[0].to(slope.dtype)
    beta = state.momentum[0].to(slope.dtype)
    running = [k.variable(0, slope.dtype, wide=True) for _ in range(2 * FIELDS)]
    for _, i, _, inside in pointwise.walk(k, fields.size, 1):
        p = fields.point.load(i, inside)
        g = fields.gradient.load(i, inside)
        trial = fields.trial.load(i, inside)
        metric = k.where(inside, fields.metric.load(i, inside), 1)
        away = trial - fields.x.load(i, inside).to(slope.dtype)
        there = slope.load(i, inside) + sigma * metric * (away - beta * fields.last_step.load(i, inside))
        s = trial - p
        y = k.where(trial == p, 0, there - g)
        older = [ring.load(start + i, inside) for ring, start in stored[_s(1) :]]
        y = k.where(abs(y) < LARGEST_CHANGE, y, 0)
        p = k.where(better, trial, p)
        g = k.where(better, there, g)
        fields.point.store(i, p, inside)
        fields.gradient.store(i, g, inside)
        for (ring, start), newest in zip(stored, (s, y), strict=False):
            ring.store(start + i, newest, inside)
        factors = [s, y, *older]
        factors[1::2] = [_preconditioner(state, metric) * factor for factor in factors[1::2]]
        free_g = k.where(_free(p, g), g, 0)
        for n, (a, b) in enumerate(itertools.product([y, free_g], factors)):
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
    trial_proximal = _trial_proximal(state)
    trial_value = state.trial_value[0] + trial_proximal
    gram = _shifted_gram(state, with_y)
    curved = [gram[_s(j), j] > LEAST_CURVATURE * gram[_y(j), j] for j in range(PAIRS)]
    rho = [k.where(curved[j], 1 / k.maximum(gram[_s(j), j], TINY), 0) for j in range(PAIRS)]
    gamma = k.where(curved[0], gram[_s(0), 0] / k.maximum(gram[_y(0), 0], TINY), state.gamma[0])
    mix = _two_loops(gram, with_g, rho, gamma)
    better = trial_value < state.value[0]
    steps = state.steps[0] + 1
    length = k.where(better, 1, BACKTRACKING * state.length[0])
    value = k.where(better, trial_value, state.value[0])
    proximal = k.where(better, trial_proximal, state.proximal[0])
    distance = k.where(better, state.trial_means[0], state.distance[0])
    k.barrier()
    for field, share in mix.items():
        state.mix[field] = share
    state.gamma[0] = gamma
    state.steps[0] = steps
    state.length[0] = length
    state.value[0] = value
    state.proximal[0] = proximal
    state.distance[0] = distance
    for (field, pair), product in gram.items():
        state.gram[field * PAIRS + pair] = product


class ProximalModel:
    """Around the design `x`, which the problem must have linearized. Only `point` outlasts a solve.

    The metric is uniform, unless it goes `by_energy`.
    """

    def __init__(self, problem: GridProblem, x: Tensor, by_energy: bool) -> None:
        grid = problem.grid
        zeros = partial(grid.device.zeros, dtype=torch.float64)
        programs = pointwise.programs(grid.device, x.numel())
        self.problem = problem
        self.point = new_field(grid, grid.device.dtype)
        self.gradient = problem.scratch.field()
        self._by_energy = by_energy
        self._scratch = problem.scratch.field()  # the step to the trial point, and then the slope there
        self._fields = fields = ModelFields(
            x=x,
            point=self.point,
            gradient=self.gradient,
            trial=problem.scratch.field(),
            metric=problem.scratch.field(),
            last_step=new_field(grid, grid.device.dtype),
            ring_s=problem.scratch.fields(PAIRS),
            ring_y=problem.scratch.fields(PAIRS),
            size=x.numel(),
            stride=grid.size,
        )
        sizes = [STATE_SIZES.get(name, 1) for name in ModelState._fields]
        self._numbers = zeros(sum(sizes))  # one block, so that one launch clears the state
        self.state = ModelState(*self._numbers.split(sizes))
        self._squares = zeros(programs, 2)
        self._sums = zeros(programs, 2 * FIELDS)
        self._products = zeros(2 * FIELDS)
        options = grid.pointwise_options()
        self._propose = _propose.bind(programs, self._scratch, self._squares, fields, self.state, **options)
        self._record = _record.bind(programs, self._sums, self._scratch, fields, self.state, **options)
        self._recur = _recur.bind(1, self.state, *self._products.split(FIELDS))
        # A cycle of references would keep the memory from the next stage.
        step = partial(ProximalModel.step, weakref.proxy(self))
        self.loop = DeviceLoop(step, self.state.value, waits=problem.objective.goal.waits)

    def _set_metric(self) -> None:
        """Its mean is 1."""
        metric = self._fields.metric
        if not self._by_energy:
            metric.fill_(1)
            return
        grid = self.problem.grid
        mean = grid.ranks.sum_(self.problem.strain_energy(metric).sum()) / grid.voxels
        metric.div_(mean * (1 + LEAST_METRIC)).add_(LEAST_METRIC / (1 + LEAST_METRIC))

    def begin(self, proximal_weight: float, momentum: float = 0.0) -> None:
        """Start from x, with the gradient there."""
        fields = self._fields
        for left_over in (self._numbers, fields.ring_s, fields.ring_y):
            left_over.zero_()
        self._set_metric()
        self.state.value.copy_(self.problem.model(self.point.copy_(fields.x), None, self.gradient))
        self.gradient.addcmul_(fields.metric, fields.last_step, value=-proximal_weight * momentum)
        self.state.proximal_weight.fill_(proximal_weight)
        self.state.momentum.fill_(momentum)
        if self.problem.regularization:
            self.state.curvature.fill_(self.problem.regularization.curvature)
        self.state.gamma.fill_(1 / proximal_weight)
        self.state.length.fill_(FIRST_LENGTH)

    def step(self) -> None:
        grid = self.problem.grid
        self._propose()
        grid.ranks.sum_(torch.sum(self._squares, 0, out=self.state.trial_means)).div_(grid.voxels)
        self.state.trial_value.copy_(self.problem.model(self._fields.trial, self._scratch, self._scratch))
        self._record()
        grid.ranks.sum_(torch.sum(self._sums, 0, out=self._products))
        self._recur()

    def run(self, steps: int) -> None:
        for _ in range(steps):
            self.loop.advance()

    def remember_step(self) -> None:
        """Keep the step from x to the point, for the momentum."""
        last_step = self._fields.last_step
        torch.sub(self.point, last_step.copy_(self._fields.x), out=last_step)
