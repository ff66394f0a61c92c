"""Preconditioned conjugate gradients, for several slots at once, decided on the device.

This is Chronopoulos and Gear's form, with one reduction an iteration: z = M r and w = K z give g = r.z and
z.w, and from them alpha and beta. A step lowers the energy, and its error |u - u*|_K^2, by alpha g. The error
that is left is estimated as g times the largest ratio, so far, of the energy gained since a step to that
step's g. A cell far softer than its stiffest phase has slow modes that the steps may not have met yet, so
that ratio is also kept above a share of stiffest / effective.

Once the estimate passes, or is about to, the residual is computed afresh from u. Only a step that passes on
such a true residual is converged; otherwise CG restarts from it, and after too many restarts it has stalled.
"""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from cellsmith.core.kernels.launch import Array, kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.core.loop import DeviceLoop
from cellsmith.voxels.solver import pointwise
from cellsmith.voxels.solver.grid import Launch
from cellsmith.voxels.solver.multigrid import Level
from cellsmith.voxels.solver.operator import Coefficients, Fused, Operands, Operator, Smoother

RUNNING, CONVERGED, STALLED = range(3)
MEMORY = 64  # steps that the estimate looks back; a longer solve has a longer tail, and scales it up
BRISK_STEPS = 6  # a slower solve underestimates: on foams the error was twice the estimate after 25 steps
MOST_RESTARTS = 12  # by then the true residual has stopped falling
FIRST_RATIO = 1.5  # of error to g, before any step has measured it: that of a good preconditioner
ROUNDING_MARGIN = 10  # g is only rounding below this many times eps^2 of the energy
TINY = 1e-300  # keeps the quotient finite in a branch that is not taken
CASE_BITS = 4  # the slots' cases reach the device in one integer, which needs no copy

# The records of state hold, for each slot: a tensor or a pointer, a traced value, or a number on the host.
Held = TypeVar("Held")


class Stop(NamedTuple, Generic[Held]):
    """When a solve ends. Energies are sums over the voxels."""

    tolerance: Held
    floor: Held  # stands in for a smaller energy
    confirm: Held  # 1 to end only on a true residual, or else 0
    stiffest: Held  # over the energy, it is the least ratio
    hopeless: Held  # stall as soon as g would have to fall below this


class Standing(NamedTuple, Generic[Held]):
    """What the host reads after a step."""

    status: Held
    steps: Held
    error: Held
    energy: Held


class Recurrence(NamedTuple, Generic[Held]):
    alpha: Held
    beta: Held
    g: Held
    fresh_g: Held  # g of the last true residual
    curvature: Held  # p.Kp
    ratio: Held  # the largest so far, of the energy gained since a step to that step's g
    restarts: Held


class PastSteps(NamedTuple, Generic[Array]):
    """Rings [slot, MEMORY]."""

    g: Array
    gained: Array  # the energy, since that step


class SlotCases(NamedTuple, Generic[Array]):
    """A slot's case where this holds, and otherwise -1."""

    active: Array  # it has not ended
    fresh: Array  # its next residual is computed from u
    moving: Array  # it takes this step, which may be its last


class Totals(NamedTuple, Generic[Array]):
    """The operator's two sums [slot, 2], over all tiles and ranks."""

    product: Array  # z.Kz and z.r
    residual: Array  # the energy of u, where the residual is fresh


class WorkFields(NamedTuple, Generic[Array]):
    r: Array  # the residual
    p: Array  # the direction
    q: Array  # K p
    z: Array  # M r
    t: Array  # K z, and between steps the next cycle's first sweep


class Convergence(NamedTuple):
    """With one entry for each case solved."""

    iterations: np.ndarray
    error: np.ndarray  # the estimate of |u - u*|_K^2, relative to the energy
    converged: np.ndarray


class Preconditioner(Protocol):
    setup: list[Launch]  # follows a change of the scale

    def bind(self, z: Tensor, r: Tensor, t: Tensor, cases: Tensor) -> list[Launch]: ...

    def adapt(self, steps: float, error: float) -> bool:
        """Hear how the first slot stands, and tell whether that has changed M."""


def _load(record: Sequence[Pointer], slot: Value) -> list[Value]:
    return [item[slot] for item in record]


def _store(record: Sequence[Pointer], slot: Value, values: Sequence[Value | float]) -> None:
    for item, value in zip(record, values, strict=True):
        item[slot] = value


@kernel
def _begin(
    k: Trace,
    standing: Standing[Pointer],
    recurrence: Recurrence[Pointer],
    past: PastSteps[Pointer],
    stop: Stop[Pointer],
    cases: SlotCases[Pointer],
    packed_cases: Value,
    wanted: Stop[Value],
) -> None:
    slot = k.program
    case = ((packed_cases >> CASE_BITS * slot) & (2**CASE_BITS - 1)) - 1
    cases.active[slot] = case
    cases.fresh[slot] = case
    for ring in past:
        ring[slot * MEMORY + k.lane] = 0
    status = k.where(case < 0, CONVERGED, RUNNING)
    _store(standing, slot, Standing[Value | float](status, steps=0, error=0, energy=0))
    first = Recurrence(alpha=0, beta=0, g=0, fresh_g=0, curvature=0, ratio=FIRST_RATIO, restarts=0)
    _store(recurrence, slot, first)
    _store(stop, slot, wanted)


@kernel
def _add_tiles(k: Trace, totals: Pointer, sums: Pointer, count: Value) -> None:
    running = k.variable(0, torch.float64, wide=True)
    for first in k.range(0, count, k.lanes):
        running += sums.load(k.program * count + first + k.lane, first + k.lane < count)
    totals[k.program] = k.sum(running)


def _remember(k: Trace, past: PastSteps[Pointer], steps: Value, g: Value, gain: Value) -> Value:
    """Keep this step, and return the largest gain since a past step over that step's g."""
    is_now = k.lane == steps.to(torch.int32) % MEMORY
    places = k.program * MEMORY + k.lane
    past_g = k.where(is_now, g, past.g[places])
    gained = k.where(is_now, 0, past.gained[places]) + gain
    past.g[places] = past_g
    past.gained[places] = gained
    return k.max(k.where(past_g > 0, gained / k.maximum(past_g, TINY), 0))


def _amplification(k: Trace, stop: Stop[Value], steps: Value, ratio: Value, energy: Value) -> Value:
    """The relative error, over g."""
    size = k.maximum(abs(energy), stop.floor)
    tail = k.maximum(k.maximum(steps / MEMORY, stop.confirm * k.sqrt(steps / BRISK_STEPS)), 1)
    return k.maximum(ratio * tail, stop.stiffest / size) / size


@kernel
def _decide(
    k: Trace,
    standing: Standing[Pointer],
    recurrence: Recurrence[Pointer],
    past: PastSteps[Pointer],
    limits: Stop[Pointer],
    cases: SlotCases[Pointer],
    totals: Totals[Pointer],
    *,
    noise: float,
) -> None:
    """Find a step's coefficients, and whether the slot then ends or restarts."""
    slot = k.program
    case = cases.active[slot]
    true_residual = cases.fresh[slot] >= 0
    before = Standing(*_load(standing, slot))
    old = Recurrence(*_load(recurrence, slot))
    stop = Stop(*_load(limits, slot))
    k.barrier()
    cases.moving[slot] = case
    with k.when(case >= 0):
        zw = totals.product[2 * slot]
        g = totals.product[2 * slot + 1]
        beta = k.where(true_residual, 0, g / k.maximum(old.g, TINY))
        curvature = zw - beta * beta * old.curvature
        descends = (curvature > 0) & (g > 0)  # else there is nothing left, or only rounding
        alpha = k.where(descends, g / k.maximum(curvature, TINY), 0)
        energy = k.where(true_residual, totals.residual[2 * slot], before.energy) - alpha * g

        ratio = k.maximum(_remember(k, past, before.steps, g, alpha * g), old.ratio)
        amplification = _amplification(k, stop, before.steps, ratio, energy)
        error = abs(g) * amplification
        fresh_g = k.where(true_residual, g, old.fresh_g)

        done = (error <= stop.tolerance) & (true_residual | (stop.confirm == 0))
        next_error = error * k.minimum(2 * beta, 1)
        nearly_done = (stop.confirm > 0) & ~true_residual & (next_error <= stop.tolerance)
        # K is singular, so CG would drift on a residual that is only rounding.
        broke_down = ~descends | (g < noise * k.maximum(fresh_g, abs(energy)))
        restart = ~done & (nearly_done | broke_down)
        beyond_precision = stop.hopeless * amplification > stop.tolerance
        stalled = (restart & (old.restarts >= MOST_RESTARTS)) | beyond_precision

        status = k.where(stalled, STALLED, k.where(done, CONVERGED, RUNNING))
        restarts = k.where(restart, old.restarts + 1, old.restarts)
        _store(standing, slot, Standing(status, before.steps + 1, error, energy))
        _store(recurrence, slot, Recurrence(alpha, beta, g, fresh_g, curvature, ratio, restarts))
        cases.active[slot] = k.where(done | stalled, -1, case)
        cases.fresh[slot] = k.where(restart & ~stalled, case, -1)


@kernel
def _update(
    k: Trace,
    u: Pointer,
    work: WorkFields[Pointer],
    smoother: Smoother[Pointer],
    recurrence: Recurrence[Pointer],
    cases: SlotCases[Pointer],
    size: Value,
    *,
    components: int,
) -> None:
    """Take the step, and make the next cycle's first sweep."""
    slot = pointwise.slot_of(k, size)
    case = cases.moving[slot]
    with k.when(case >= 0):
        alpha = recurrence.alpha[slot].to(u.dtype)
        beta = recurrence.beta[slot].to(u.dtype)
        goes_on = (cases.active[slot] >= 0) & (cases.fresh[slot] < 0)  # the end, or a restart, needs only u
        for i, node, offset, inside in pointwise.walk(k, size, components):
            in_slot = slot * components * size + offset
            in_case = case * components * size + offset
            kept = inside & (beta != 0)
            direction = work.z.load(in_slot, inside) + beta * work.p.load(in_slot, kept)
            u.store(in_case, u.load(in_case, inside) + alpha * direction, inside)
            with k.when(goes_on):
                product = work.t.load(in_slot, inside) + beta * work.q.load(in_slot, kept)
                residual = work.r.load(in_slot, inside) - alpha * product
                sweep = smoother.damping[i] * smoother.weight.load(node, inside) * residual
                work.p.store(in_slot, direction, inside)
                work.q.store(in_slot, product, inside)
                work.r.store(in_slot, residual, inside)
                work.t.store(in_slot, sweep, inside)


class ConjugateGradients:
    """Five work fields a slot, shared by every system that is solved with this operator."""

    def __init__(self, operator: Operator, level: Level, preconditioner: Preconditioner) -> None:
        self.operator = operator
        self.level = level
        self.preconditioner = preconditioner
        device = operator.grid.device
        slots = operator.slots

        def zeros(*shape: int) -> Tensor:
            return device.zeros(*shape, dtype=torch.float64)

        self.work = work = WorkFields(*(operator.field() for _ in WorkFields._fields))
        self.cases = cases = SlotCases(*device.zeros(len(SlotCases._fields), slots, dtype=torch.int64))
        self._watched = zeros(len(Standing._fields), slots)  # one tensor, so one copy to the host
        self.standing = Standing(*self._watched)
        self.recurrence = Recurrence(*zeros(len(Recurrence._fields), slots))
        self.past = PastSteps(*zeros(len(PastSteps._fields), slots, MEMORY))
        self.stop = Stop(*zeros(len(Stop._fields), slots))
        sums = torch.stack([operator.sums() for _ in Totals._fields])
        self.sums = Totals(*sums)
        totals = zeros(*sums.shape[:-1])
        product = Operands(out=work.t, u=work.z, b=work.r)
        noise = ROUNDING_MARGIN * torch.finfo(device.dtype).eps ** 2
        state = (self.standing, self.recurrence, self.past, self.stop, cases)
        self._middle: list[Launch] = [
            *level.fixed.zero(work.r, cases.fresh),
            level.jacobi(work.t, work.r, cases.fresh),
            *preconditioner.bind(work.z, work.r, work.t, cases.active),
            *operator.bind(Fused.PRODUCT, product, cases.active, sums=self.sums.product),
            *level.fixed.zero(work.t, cases.active),
            _add_tiles.bind(totals.numel(), totals, sums, sums.shape[-1], lanes=MEMORY, threaded=False),
            lambda: operator.grid.ranks.sum_(totals),
            _decide.bind(slots, *state, Totals(*totals), noise=noise, lanes=MEMORY, threaded=False),
        ]

    def strained_loop(self, u: Tensor, coefficients: Coefficients[Tensor]) -> DeviceLoop:
        """The iteration for K (u + affine) = 0, where u is [case, component, ...]."""
        return self._loop(Fused.STRAINED, Operands(self.work.r, u, u), coefficients)

    def forced_loop(self, u: Tensor, b: Tensor) -> DeviceLoop:
        """The iteration for K u = b."""
        return self._loop(Fused.FORCED, Operands(self.work.r, u, b), self.operator.coefficients)

    def _loop(self, fused: Fused, fields: Operands[Tensor], coefficients: Coefficients[Tensor]) -> DeviceLoop:
        operator = self.operator
        grid = operator.grid
        fresh = self.cases.fresh
        residual = operator.bind(fused, fields, fresh, sums=self.sums.residual, coefficients=coefficients)
        update = _update.bind(
            operator.slots * pointwise.programs(grid.device, grid.size),
            fields.u,
            self.work,
            self.level.sweeps[0],
            self.recurrence,
            self.cases,
            grid.size,
            components=operator.element.physics.components,
            **grid.pointwise_options(operator.slots),
        )
        launches = [*residual, *self._middle, update]

        def step() -> None:
            for launch in launches:
                launch()

        return DeviceLoop(step, self._watched)

    def run(
        self,
        loop: DeviceLoop,
        cases: Sequence[int],
        stop: Stop[float],
        limit: int,
        show: Callable[[str], None] | None,
    ) -> Standing[np.ndarray]:
        """Solve one case a slot, and return how each ended."""
        packed = sum((case + 1) << CASE_BITS * slot for slot, case in enumerate(cases))
        slots = self.operator.slots
        wanted = Stop(*map(float, stop))
        _begin(
            slots,
            self.standing,
            self.recurrence,
            self.past,
            self.stop,
            self.cases,
            packed,
            wanted,
            lanes=MEMORY,
        )

        def finished(watched: np.ndarray) -> bool:
            standing = Standing(*watched)
            if show is not None:
                show(f"iteration {standing.steps.max():.0f}, error {standing.error.max():.0e}")
            if RUNNING not in standing.status.tolist():
                return True
            if self.preconditioner.adapt(standing.steps[0], standing.error[0]):
                self.cases.fresh.copy_(self.cases.active)  # a restart
            return False

        (watched,) = loop.run(finished, limit)
        return Standing(*watched[:, : len(cases)])
