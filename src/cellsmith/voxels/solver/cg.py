"""Preconditioned conjugate gradients, for several slots at once, decided on the device.

This is Chronopoulos and Gear's form, with one reduction an iteration: z = M r and w = K z give g = r.z and
z.w, and from them alpha and beta. A step lowers the energy, and its error |u - u*|_K^2, by alpha g. The error
that is left is estimated as g times the largest ratio, so far, of the energy gained since a step to that
step's g. A cell far softer than its stiffest phase has slow modes that the steps may not have met yet, so
that ratio is also kept above a share of stiffest / effective.

Once the estimate passes, or is about to, the residual is computed afresh from u. Only a step that passes on
such a true residual is converged; otherwise CG restarts from it, and after too many restarts it has stalled.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from cellsmith.core.kernels.launch import kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.core.loop import DeviceLoop
from cellsmith.voxels.solver import pointwise
from cellsmith.voxels.solver.grid import Launch
from cellsmith.voxels.solver.multigrid import Level
from cellsmith.voxels.solver.operator import FORCED, PRODUCT, STRAINED

RUNNING, CONVERGED, STALLED = range(3)
MEMORY = 64  # steps that the estimate looks back; a longer solve has a longer tail, and scales it up
BRISK_STEPS = 6  # a slower solve flatters itself: on foams the error was twice the estimate after 25 steps
MOST_RESTARTS = 12
FIRST_RATIO = 1.5


class Stop(NamedTuple):
    """Energies are sums over the voxels."""

    tolerance: float
    floor: float  # stands in for a smaller energy
    confirm: bool
    stiffest: float = 0.0  # over the energy, it is the least ratio
    hopeless: float = 0.0  # stall as soon as g would have to fall below this


# A slot's state: these items, of which the first four are reported, then for past steps g and the gain since.
ITEMS = ["status", "steps", "error", "energy"]
ITEMS += ["alpha", "beta", "g", "fresh_g", "curvature", "ratio", "restarts", *Stop._fields]
STATUS, STEPS, ERROR, ENERGY, ALPHA, BETA = range(6)
WIDTH = len(ITEMS) + 2 * MEMORY


class Preconditioner(Protocol):
    setup: list[Launch]  # follows a change of the scale

    def bind(
        self, z: torch.Tensor, r: torch.Tensor, t: torch.Tensor, cases: torch.Tensor
    ) -> list[Launch]: ...


class Outcome(NamedTuple):
    """With one entry for each case solved."""

    iterations: np.ndarray
    error: np.ndarray  # the estimate of |u - u*|_K^2, relative to the energy
    converged: np.ndarray


@kernel
def _begin(k: Trace, state: Pointer, active: Pointer, fresh: Pointer, packed: Value, *stop: Value) -> None:
    case, first = ((packed >> 4 * k.program) & 15) - 1, k.program * WIDTH
    active[k.program] = fresh[k.program] = case
    for part in range(2):
        state[first + len(ITEMS) + part * MEMORY + k.lane] = 0
    start: dict[str, Any] = {"status": k.where(case < 0, CONVERGED, RUNNING), "ratio": FIRST_RATIO}
    start |= dict(zip(Stop._fields, stop, strict=True))
    for item, name in enumerate(ITEMS):
        state[first + item] = start.get(name, 0)


@kernel
def _add_tiles(k: Trace, totals: Pointer, sums: Pointer, count: Value) -> None:
    running = k.variable(0, torch.float64, wide=True)
    for first in k.range(0, count, k.lanes):
        running += sums.load(k.program * count + first + k.lane, first + k.lane < count)
    totals[k.program] = k.sum(running)


def _ratio(k: Trace, state: Pointer, first: Value, steps: Value, g: Value, gain: Value) -> Value:
    """Remember this step, and return the largest gain since a past step over that step's g."""
    now, places = k.lane == steps.to(torch.int32) % MEMORY, first + len(ITEMS) + k.lane
    past, gained = k.where(now, g, state[places]), k.where(now, 0, state[places + MEMORY]) + gain
    state[places], state[places + MEMORY] = past, gained
    return k.max(k.where(past > 0, gained / k.maximum(past, 1e-300), 0))


@kernel
def _decide(
    k: Trace, state: Pointer, totals: Pointer, active: Pointer, fresh: Pointer, moving: Pointer, slots: Value,
    noise: Value,
) -> None:  # fmt: skip
    slot, first = k.program, k.program * WIDTH
    case, true_residual = active[slot], fresh[slot] >= 0
    old = SimpleNamespace(**{name: state[first + item] for item, name in enumerate(ITEMS)})
    k.barrier()
    moving[slot] = case
    with k.when(case >= 0):
        zw, g = totals[2 * slot], totals[2 * slot + 1]
        beta = k.where(true_residual, 0, g / k.maximum(old.g, 1e-300))
        curvature = zw - beta * beta * old.curvature
        sound = (curvature > 0) & (g > 0)  # else there is nothing left, or only rounding
        alpha = k.where(sound, g / k.maximum(curvature, 1e-300), 0)
        energy = k.where(true_residual, totals[2 * (slots + slot)], old.energy) - alpha * g
        size = k.maximum(abs(energy), old.floor)
        ratio = k.maximum(_ratio(k, state, first, old.steps, g, alpha * g), old.ratio)
        tail = k.maximum(k.maximum(old.steps / MEMORY, old.confirm * k.sqrt(old.steps / BRISK_STEPS)), 1)
        amplified = k.maximum(ratio * tail, old.stiffest / size) / size
        error, fresh_g = abs(g) * amplified, k.where(true_residual, g, old.fresh_g)
        done = (error <= old.tolerance) & (true_residual | (old.confirm == 0))
        nearly = (old.confirm > 0) & ~true_residual & (error * k.minimum(2 * beta, 1) <= old.tolerance)
        lost = ~sound | (g < noise * k.maximum(fresh_g, abs(energy)))  # K is singular, so CG would drift
        again = ~done & (nearly | lost)
        stalled = (again & (old.restarts >= MOST_RESTARTS)) | (old.hopeless * amplified > old.tolerance)
        status = k.where(stalled, STALLED, k.where(done, CONVERGED, RUNNING))
        restarts = old.restarts + again.to(torch.float64)
        new = (status, old.steps + 1, error, energy, alpha, beta, g, fresh_g, curvature, ratio, restarts)
        for item, value in enumerate(new):
            state[first + item] = value
        active[slot] = k.where(done | stalled, -1, case)
        fresh[slot] = k.where(again & ~stalled, case, -1)


@kernel
def _update(
    k: Trace, u: Pointer, r: Pointer, p: Pointer, q: Pointer, z: Pointer, t: Pointer, weight: Pointer,
    damping: Pointer, state: Pointer, moving: Pointer, active: Pointer, fresh: Pointer, size: Value, *,
    n: int,
) -> None:  # fmt: skip
    """Take the step. `t` comes in as K z, and leaves as the next cycle's first sweep."""
    slot = pointwise.slot_of(k, size)
    case = moving[slot]
    with k.when(case >= 0):
        alpha, beta = (state[slot * WIDTH + item].to(u.dtype) for item in (ALPHA, BETA))
        goes_on = (active[slot] >= 0) & (fresh[slot] < 0)  # the end, or a restart, needs only u
        for i, node, item, inside in pointwise.walk(k, size, n):
            at, place, kept = slot * n * size + item, case * n * size + item, inside & (beta != 0)
            direction = z.load(at, inside) + beta * p.load(at, kept)
            u.store(place, u.load(place, inside) + alpha * direction, inside)
            with k.when(goes_on):
                product = t.load(at, inside) + beta * q.load(at, kept)
                residual = r.load(at, inside) - alpha * product
                sweep = damping[i] * weight.load(node, inside) * residual
                for field, value in ((p, direction), (q, product), (r, residual), (t, sweep)):
                    field.store(at, value, inside)


class ConjugateGradients:
    """Five work fields a slot, shared by every system that is solved with this operator."""

    def __init__(self, level: Level, preconditioner: Preconditioner) -> None:
        self.level, operator = level, level.operator
        device, slots = operator.grid.device, operator.slots
        self.r, self.p, self.q, self.z, self.t = (operator.field() for _ in range(5))
        self.active, self.fresh, self.moving = device.zeros(3, slots, dtype=torch.int64)
        self.state = device.zeros(slots, WIDTH, dtype=torch.float64)
        self.sums = torch.stack([operator.sums(), operator.sums()])  # of K z, and of the true residual
        totals = device.zeros(2, slots, 2, dtype=torch.float64)
        noise = 10 * torch.finfo(device.dtype).eps ** 2
        small: dict[str, Any] = {"lanes": MEMORY, "threaded": False}
        self._middle: list[Any] = [
            level.jacobi(self.t, self.r, self.fresh),
            *preconditioner.bind(self.z, self.r, self.t, self.active),
            *operator.bind(PRODUCT, self.t, self.z, self.r, self.active, self.sums[0]),
            _add_tiles.bind(4 * slots, totals, self.sums, self.sums.shape[-1], **small),
            lambda: operator.grid.ranks.sum_(totals),
            _decide.bind(
                slots, self.state, totals, self.active, self.fresh, self.moving, slots, noise, **small
            ),
        ]

    def loop(self, u: torch.Tensor, b: torch.Tensor | None) -> DeviceLoop:
        """The iteration for K u = b or, without b, K (u + affine) = 0. Both are [case, component, ...]."""
        operator = self.level.operator
        grid, job = operator.grid, STRAINED if b is None else FORCED
        programs = operator.slots * pointwise.programs(grid.device, grid.size)
        update = _update.bind(
            programs, u, self.r, self.p, self.q, self.z, self.t, *self.level.sweeps[0],
            self.state, self.moving, self.active, self.fresh, grid.size, n=u.shape[1],
            **grid.pointwise_options(operator.slots),
        )  # fmt: skip
        residual = operator.bind(job, self.r, u, u if b is None else b, self.fresh, self.sums[1])
        launches = [*residual, *self._middle, update]

        def step() -> None:
            for launch in launches:
                launch()

        return DeviceLoop(step, self.state[:, : ENERGY + 1])

    def run(
        self, loop: DeviceLoop, cases: list[int], stop: Stop, limit: int, show: Callable[[str], None] | None
    ) -> np.ndarray:
        """Solve one case a slot, and return their reported states."""
        packed = sum((case + 1) << 4 * slot for slot, case in enumerate(cases))
        _begin(len(self.state), self.state, self.active, self.fresh, packed, *map(float, stop), lanes=MEMORY)

        def finished(state: np.ndarray) -> bool:
            if show is not None:
                show(f"iteration {state[:, STEPS].max():.0f}, error {state[:, ERROR].max():.0e}")
            return all(state[:, STATUS].tolist())

        return loop.run(finished, limit)[0][: len(cases)]
