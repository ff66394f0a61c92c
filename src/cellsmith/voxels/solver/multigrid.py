"""A geometric multigrid cycle, z = M r, with Jacobi sweeps before and after each coarse correction.

A coarse voxel holds the sum of the scales that it covers, so every level runs the same matrix-free operator,
and the set-up is two kernels a level. The smoother's weight W is the inverse of a bound on the node's block
of K: the diagonal plus the sizes of the other entries, which cancel except at edges and corners of the solid.
With it, one damping factor is both stable at those corners and near its best in the bulk. In void, W is 0.

Coarse voxels are too stiff for `slender` parts, so their corrections fall short. One level, small enough to
cost little, can make up for that with three cycles: the eigenvalues x of its M K become
1 - (1 - 2.5 x)(1 - 1.5 x)(1 - x). The degree is odd, so they stay positive, even where x exceeds 1.
"""

import itertools
from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from cellsmith.core.kernels.launch import kernel
from cellsmith.core.kernels.trace import Number, Pointer, Trace, Value
from cellsmith.voxels.physics.element import KEPT_SPACINGS, Element, Spacing
from cellsmith.voxels.physics.physics import Conduction, LinearElasticity, Physics
from cellsmith.voxels.solver import pointwise
from cellsmith.voxels.solver.fixed import FixedValues
from cellsmith.voxels.solver.grid import Grid, Indexing, Launch, Tiling
from cellsmith.voxels.solver.operator import Fused, Operands, Operator, Smoother
from cellsmith.voxels.solver.rigid import rigid_correction
from cellsmith.voxels.solver.stencil import Box, butterflies
from cellsmith.voxels.solver.transfer import Transfer

# Damping factors of the sweeps, over the largest eigenvalue. On the coarse levels a second sweep, with
# Chebyshev's factors, saves 15 to 30% of the iterations and costs 8%.
Dampings = dict[type[Physics], Sequence[float]]
FINEST_SWEEPS: Dampings = {LinearElasticity: (1.85,), Conduction: (1.4,)}
COARSE_SWEEPS: Dampings = {LinearElasticity: (4.66, 1.16), Conduction: (3.15, 1.13)}
# The polynomial of the repeated cycles is 5 x (1 - 1.55 x (1 - 15 x / 31)). It saves a third of the
# iterations on struts and foams, and on a composite of low contrast it only costs 5%.
REPEATS = (15 / 31, 1.55)
REPEATED_GAIN = 5.0
REPEATED_SHARE = 1 / 12  # the most voxels of the level that is repeated, over the finest grid's
REPEATED_VOXELS = 500  # and its fewest: a smaller one no longer resolves the parts
# A barely connected solid shows in the first solve: after a few steps the error is still large, and falls
# slowly. The rigid motions of its lumps then halve the steps, for the cost of twenty or more. On other slow
# solids, such as a battery's electrode or a porous rubber, they save less than they cost.
TELLING_STEP = 4
SLOW_ERROR = 0.08
SLOW_RATE = 0.3  # of that step's error to the one before
RUBBERY = 10  # C11 / G, from nu = 0.44
LUMPED_VOXELS = range(10_000, 5_000_000)  # a smaller grid is quick anyway, and a larger has too many lumps
LUMP_BYTES = 100  # a voxel, on the host, while they are found
TINY = 1e-30  # a node's block below this is void; its inverse is still finite in single precision


@kernel
def _jacobi(
    k: Trace,
    out: Pointer,
    b: Pointer,
    smoother: Smoother[Pointer],
    cases: Pointer,
    size: Value,
    *,
    components: int,
) -> None:
    slot = pointwise.slot_of(k, size)
    with k.when(cases[slot] >= 0):
        for i, node, offset, inside in pointwise.walk(k, size, components):
            at = slot * components * size + offset
            out.store(
                at, smoother.damping[i] * smoother.weight.load(node, inside) * b.load(at, inside), inside
            )


def _largest_row_sum(k: Trace, element: Element, blocks: Pointer, moments: list[list[Value]]) -> Number:
    """Of a node's block of K, from the modes [material][mode] of the scales around it."""
    n = element.physics.components
    largest: Number = 0.0
    for i in range(n):
        row_sum: Number = 0
        for j in range(n):
            mode = element.bit(i) ^ element.bit(j)  # the entry changes sign across the axes i and j
            terms = [blocks[(t * n + i) * n + j] * modes[mode] for t, modes in enumerate(moments)]
            row_sum += abs(sum(terms[1:], terms[0]))
        largest = k.maximum(row_sum, largest)
    return largest


@kernel
def _weights(
    k: Trace,
    weight: Pointer,
    scale: Pointer,
    blocks: Pointer,
    tiling: Tiling[Pointer, Value],
    *,
    element: Element,
    materials: int,
    indexing: Indexing,
) -> None:
    box = Box(k, tiling, k.program, indexing)
    for row in box.rows(below=1, above=-1):  # the voxels around a node start one layer below it
        for run in box.runs():
            around = list(itertools.product(row.starts, (-1, 0)))
            moments = []
            for t in range(materials):
                scales = [run.load(scale, t * box.size + start, shift) for start, shift in around]
                moments.append(butterflies(scales))
            largest = k.convert(_largest_row_sum(k, element, blocks, moments), weight.dtype, wide=True)
            run.store(weight, row.starts[-1], k.where(largest > TINY, 1 / k.maximum(largest, TINY), 0))


def _node_block(operator: Operator, material: np.ndarray) -> np.ndarray:
    """A corner's block of the element matrix, scaled to bound that matrix."""
    element = operator.element
    grid = operator.grid
    flat = sum(element.bit(axis) for axis, count in enumerate(grid.shape) if count == 1)
    edge = min(grid.spacing)
    ratios = tuple(h / edge for h in grid.spacing)
    return _unit_block(element, tuple(map(tuple, material.tolist())), ratios, flat) / edge**2


@lru_cache(KEPT_SPACINGS)
def _unit_block(
    element: Element, rows: tuple[tuple[float, ...], ...], spacing: Spacing, flat: int
) -> np.ndarray:
    """Levels whose voxels have one shape share it. `flat` has the bits of the axes with a single voxel."""
    n = element.physics.components
    varies = np.repeat([not mode & flat for mode in range(element.corners)], n)  # not along one voxel
    matrix = np.where(np.outer(varies, varies), element.matrix(np.array(rows), spacing), 0)
    full = element.corner_matrix(matrix)
    own_blocks = full * np.kron(np.eye(element.corners), np.ones((n, n)))
    largest = np.linalg.eigvals(np.linalg.pinv(own_blocks) @ full).real.max()
    if element.isotropic:
        return full[:n, :n] * largest
    # Only isotropy makes each corner's block the mirror image of the first's. This bounds them all.
    row_sums = abs(own_blocks).sum(1).reshape(element.corners, n)
    return np.diag(row_sums.max(0)) * largest


class Level:
    """One grid's operator and smoother."""

    def __init__(self, operator: Operator, dampings: Dampings = FINEST_SWEEPS) -> None:
        self.operator = operator
        grid = operator.grid
        self.fixed = FixedValues(grid, operator.element.physics)
        blocks = np.array([_node_block(operator, material) for material in operator.materials])
        diagonal = blocks.sum(0).diagonal() + TINY
        weight = grid.field()
        factors = dampings[type(operator.element.physics)]
        self.sweeps = [Smoother(weight, grid.device.tensor(factor / diagonal)) for factor in factors]
        tiling = grid.tiling()
        self.weigh = _weights.bind(
            tiling.tiles,
            weight,
            operator.scale,
            grid.device.tensor(blocks / diagonal[:, None]),
            tiling,
            element=operator.element,
            materials=len(blocks),
            indexing=grid.indexing,
            **grid.options(),
        )

    def jacobi(self, out: Tensor, b: Tensor, cases: Tensor) -> Launch:
        """out = W b, the first sweep from zero."""
        grid = self.operator.grid
        slots, components = out.shape[:2]
        programs = slots * pointwise.programs(grid.device, grid.size)
        options = grid.pointwise_options(slots)
        return _jacobi.bind(
            programs, out, b, self.sweeps[0], cases, grid.size, components=components, **options
        )

    def smooth(self, fields: Operands[Tensor], cases: Tensor, sweep: Smoother[Tensor]) -> list[Launch]:
        launches = self.operator.bind(Fused.SMOOTH, fields, cases, smoother=sweep)
        return [*launches, *self.fixed.zero(fields.out, cases)]


def lump_bytes(grid: Grid) -> int:
    """What each rank may need for the lumps, beside the solver. A grid that never has them needs nothing."""
    on_cpu = grid.device.where.type == "cpu"  # a GPU would be done before its host had the lumps
    return LUMP_BYTES * grid.voxels if on_cpu and grid.voxels in LUMPED_VOXELS else 0


def _suits_lumps(operator: Operator) -> bool:
    rubbery = any(material[0, 0] > RUBBERY * material[-1, -1] for material in operator.materials)
    return lump_bytes(operator.grid) > 0 and not rubbery


class Multigrid:
    def __init__(self, finest: Level, slender: bool = False) -> None:
        operator = finest.operator
        self.levels = [finest]
        for grid in operator.grid.coarser_grids():
            coarser = Operator(grid, operator.element, operator.materials, operator.slots)
            self.levels.append(Level(coarser, COARSE_SWEEPS))
        self._repeated = self._level_to_repeat() if slender else None
        always = operator.grid.device.zeros(1, dtype=torch.int64)
        self._may_adapt = slender and _suits_lumps(operator)
        self._last_error = 0.0
        self._rigid_steps: list[Launch] = []
        self.setup: list[Launch] = [finest.weigh]
        for above, below in itertools.pairwise(self.levels):
            fine, coarse = above.operator, below.operator
            transfer = Transfer(fine.grid, coarse.grid, voxels=True)
            self.setup += transfer.restrict(coarse.scale[None], fine.scale[None], always)
            self.setup += [coarse.grid.halo(coarse.scale).fill, below.weigh]

    def _level_to_repeat(self) -> Level | None:
        """The first that is small enough, unless that is too small."""
        most = REPEATED_SHARE * self.levels[0].operator.grid.voxels
        for level in self.levels:
            voxels = level.operator.grid.voxels
            if voxels <= most:
                return level if voxels >= REPEATED_VOXELS else None
        return None

    def adapt(self, steps: float, error: float) -> bool:
        """Add the lumps' motions if the first solve proves slow. The scales must then stay as they are."""
        slow = error > max(SLOW_ERROR, SLOW_RATE * self._last_error)
        self._last_error = error
        if not self._may_adapt or steps < TELLING_STEP:
            return False
        self._may_adapt = False
        if not slow:
            return False
        finest = self.levels[0]
        u, residual, cases = self._corrected
        correction = rigid_correction(finest.operator, u, residual, cases)
        if correction:
            self._rigid_steps = [
                *finest.fixed.zero(residual, cases),
                *correction,
                *finest.fixed.zero(u, cases),
            ]
        return bool(correction)

    def _move_lumps(self) -> None:
        for launch in self._rigid_steps:
            launch()

    def bind(self, z: Tensor, r: Tensor, t: Tensor, cases: Tensor, depth: int = 0) -> list[Launch]:
        """z = M r, where the scratch field t holds the first sweep. Each further one swaps the two."""
        level = self.levels[depth]
        operator = level.operator
        steps: list[Launch] = []
        for sweep in level.sweeps[1:]:
            steps += level.smooth(Operands(z, t, r), cases, sweep)
            z, t = t, z
        if depth + 1 < len(self.levels):
            coarse = self.levels[depth + 1].operator
            transfer = Transfer(operator.grid, coarse.grid)
            coarse_z = coarse.field()
            coarse_r = coarse.field()
            steps += operator.bind(Fused.RESIDUAL, Operands(z, t, r), cases)
            steps += transfer.restrict(coarse_r, z, cases)
            steps += self._correct(coarse_z, coarse_r, cases, depth + 1)
            steps += transfer.interpolate(t, coarse_z, cases)
        if depth == 0 and self._may_adapt:
            self._corrected = (t, z, cases)
            steps.append(self._move_lumps)
        for sweep in reversed(level.sweeps):
            steps += level.smooth(Operands(z, t, r), cases, sweep)
            z, t = t, z
        return steps

    def _correct(self, z: Tensor, r: Tensor, cases: Tensor, depth: int) -> list[Launch]:
        """z = M r on a coarse level, where r may be overwritten."""
        level = self.levels[depth]
        t = level.operator.field()
        cycle = [*level.fixed.zero(r, cases), level.jacobi(t, r, cases), *self.bind(z, r, t, cases, depth)]
        if level is not self._repeated:
            return cycle
        kept = level.operator.field()
        residual = level.operator.bind(Fused.RESIDUAL, Operands(r, z, kept), cases)
        steps: list[Launch] = [partial(kept.copy_, r), *cycle]
        for factor in REPEATS:
            steps += [partial(z.mul_, factor), *residual, *cycle]
        return [*steps, partial(z.mul_, REPEATED_GAIN)]
