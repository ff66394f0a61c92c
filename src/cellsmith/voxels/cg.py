"""Preconditioned conjugate gradients, for several slots at once, decided on the device.

This is Chronopoulos and Gear's form, with one reduction an iteration: z = M r and w = K z give g = r.z and
z.w, and from them alpha and beta. A step lowers the energy, and its error |u - u*|_K^2, by alpha g. The error
that is left is estimated as g times the largest ratio, so far, of the energy gained since a step to that
step's g.

Once the estimate passes, or is about to, the residual is computed afresh from u. Only a step that passes on
such a true residual is converged; otherwise CG restarts from it, and after too many restarts it has stalled.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from cellsmith.core.kernel import kernel
from cellsmith.core.loop import DeviceLoop
from cellsmith.core.trace import Pointer, Trace, Value
from cellsmith.voxels.grid import Launch
from cellsmith.voxels.multigrid import Level, chunks, pointwise, slot_of
from cellsmith.voxels.operator import FORCED, PRODUCT, STRAINED

RUNNING, CONVERGED, STALLED = range(3)
# A slot's state. The first four are reported. FRESH_G and LEAST_G are since the last true residual.
STATUS, STEPS, ERROR, ENERGY, ALPHA, BETA, G, FRESH_G, LEAST_G, CURVATURE, RATIO, RESTARTS = range(12)
TOLERANCE, FLOOR, CONFIRM = range(12, 15)
MEMORY = 64  # steps that the estimate looks back
WIDTH = 16 + 2 * MEMORY  # the state, then for past steps g and the energy gained since
MOST_RESTARTS = 12
FIRST_RATIO = 1.5


class Preconditioner(Protocol):
    def bind(
        self, z: torch.Tensor, r: torch.Tensor, t: torch.Tensor, cases: torch.Tensor
    ) -> list[Launch]: ...


class Outcome(NamedTuple):
    """With one entry for each case solved."""

    iterations: np.ndarray
    error: np.ndarray  # the estimate of |u - u*|_K^2, relative to the energy
    converged: np.ndarray


@kernel
def _begin(
    k: Trace, state: Pointer, active: Pointer, fresh: Pointer, packed: Value, tolerance: Value, floor: Value,
    confirm: Value,
) -> None:  # fmt: skip
    case, first = ((packed >> 4 * k.program) & 15) - 1, k.program * WIDTH
    active[k.program] = fresh[k.program] = case
    for part in range(2):
        state[first + 16 + part * MEMORY + k.lane] = 0
    start: dict[int, Any] = {STATUS: k.where(case < 0, CONVERGED, RUNNING), RATIO: FIRST_RATIO}
    start |= {TOLERANCE: tolerance, FLOOR: floor, CONFIRM: confirm}
    for item in range(CONFIRM + 1):
        state[first + item] = start.get(item, 0)


@kernel
def _add_tiles(k: Trace, totals: Pointer, sums: Pointer, count: Value) -> None:
    running = k.variable(0, torch.float64, wide=True)
    for first in k.range(0, count, k.lanes):
        running += sums.load(k.program * count + first + k.lane, first + k.lane < count)
    totals[k.program] = k.sum(running)


def _ratio(k: Trace, state: Pointer, first: Value, steps: Value, g: Value, gain: Value) -> Value:
    """Remember this step, and return the largest gain since a past step over that step's g."""
    now = k.lane == steps.to(torch.int32) % MEMORY
    past = k.where(now, g, state[first + 16 + k.lane])
    gained = k.where(now, 0, state[first + 16 + MEMORY + k.lane]) + gain
    state[first + 16 + k.lane], state[first + 16 + MEMORY + k.lane] = past, gained
    return k.max(k.where(past > 0, gained / k.maximum(past, 1e-300), 0))


@kernel
def _decide(
    k: Trace, state: Pointer, totals: Pointer, active: Pointer, fresh: Pointer, moving: Pointer, slots: Value,
    noise: Value,
) -> None:  # fmt: skip
    slot, first = k.program, k.program * WIDTH
    case, true_residual = active[slot], fresh[slot] >= 0
    old = [state[first + item] for item in range(CONFIRM + 1)]
    k.barrier()
    moving[slot] = case
    with k.when(case >= 0):
        zw, g = totals[2 * slot], totals[2 * slot + 1]
        energy = k.where(true_residual, totals[2 * (slots + slot)], old[ENERGY])
        beta = k.where(true_residual, 0, g / k.maximum(old[G], 1e-300))
        curvature = zw - beta * beta * old[CURVATURE]
        sound = (curvature > 0) & (g > 0)  # else there is nothing left, or only rounding
        alpha = k.where(sound, g / k.maximum(curvature, 1e-300), 0)
        ratio = k.maximum(_ratio(k, state, first, old[STEPS], g, alpha * g), old[RATIO])
        energy = energy - alpha * g
        error = ratio * abs(g) / k.maximum(abs(energy), old[FLOOR])
        passed = error <= old[TOLERANCE]
        done = passed & (true_residual | (old[CONFIRM] == 0))
        nearly = (old[CONFIRM] > 0) & ~true_residual & (2 * error * beta <= old[TOLERANCE])
        fresh_g, least_g = (k.where(true_residual, g, x) for x in (old[FRESH_G], k.minimum(g, old[LEAST_G])))
        lost = (g < noise * k.maximum(fresh_g, abs(energy))) | (
            g > 1e3 * least_g
        )  # K is singular: CG would drift
        again = ~done & (passed | nearly | lost | ~sound)
        stalled = again & (old[RESTARTS] >= MOST_RESTARTS)
        new: dict[int, Any] = {STATUS: k.where(done, CONVERGED, k.where(stalled, STALLED, RUNNING))}
        new |= {STEPS: old[STEPS] + 1, RESTARTS: old[RESTARTS] + again.to(torch.float64)}
        new |= {
            ERROR: error,
            ENERGY: energy,
            ALPHA: alpha,
            BETA: beta,
            G: g,
            CURVATURE: curvature,
            RATIO: ratio,
        }
        for item, value in (new | {FRESH_G: fresh_g, LEAST_G: least_g}).items():
            state[first + item] = value
        active[slot] = k.where(done | stalled, -1, case)
        fresh[slot] = k.where(again & ~stalled, case, -1)


@kernel
def _update(
    k: Trace, u: Pointer, r: Pointer, p: Pointer, q: Pointer, z: Pointer, t: Pointer, weight: Pointer,
    damping: Pointer, state: Pointer, moving: Pointer, size: Value, *, n: int,
) -> None:  # fmt: skip
    """Take the step. `t` comes in as K z, and leaves as the next cycle's first sweep."""
    slot = slot_of(k, size)
    case = moving[slot]
    with k.when(case >= 0):
        alpha, beta = (state[slot * WIDTH + item].to(u.dtype) for item in (ALPHA, BETA))
        for i, node, item, inside in pointwise(k, size, n):
            at, place, kept = slot * n * size + item, case * n * size + item, inside & (beta != 0)
            direction = z.load(at, inside) + beta * p.load(at, kept)
            product = t.load(at, inside) + beta * q.load(at, kept)
            residual = r.load(at, inside) - alpha * product
            u.store(place, u.load(place, inside) + alpha * direction, inside)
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
        self.sums = torch.stack(
            [operator.sums(), operator.sums()]
        )  # of the product, and of the true residual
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
        update = _update.bind(
            operator.slots * chunks(grid), u, self.r, self.p, self.q, self.z, self.t, *self.level.smoother,
            self.state, self.moving, grid.size, n=u.shape[1], **grid.options(operator.slots),
        )  # fmt: skip
        residual = operator.bind(job, self.r, u, u if b is None else b, self.fresh, self.sums[1])
        launches = [*residual, *self._middle, update]

        def step() -> None:
            for launch in launches:
                launch()

        return DeviceLoop(step, self.state[:, : ENERGY + 1])

    def run(
        self, loop: DeviceLoop, cases: list[int], tolerance: float, floor: float, confirm: bool, limit: int
    ) -> np.ndarray:
        """Solve one case a slot, and return their reported states."""
        packed = sum((case + 1) << 4 * slot for slot, case in enumerate(cases))
        settings = (packed, float(tolerance), max(float(floor), 1e-300), int(confirm))
        _begin(len(self.state), self.state, self.active, self.fresh, *settings, lanes=MEMORY)
        return loop.run(lambda state: state[:, STATUS].all(), limit)[0][: len(cases)]
