"""Products through the element matrix, q_ij,e = u_i^T K_e u_j, of total displacements u = affine + field.

The effective tensor is mean_e(s_e q_ij,e), and q_ij,e / voxels is its derivative by s_e. With H = R^T R, each
field's modes are first turned into Y = R X, and then q_ij = Y_i . Y_j.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from cellsmith.core.kernels.halves import packed
from cellsmith.core.kernels.launch import Array, kernel
from cellsmith.core.kernels.matrices import dot
from cellsmith.core.kernels.trace import Number, Pointer, Trace, Value
from cellsmith.voxels.physics.element import Element
from cellsmith.voxels.solver.grid import Indexing, Tiling
from cellsmith.voxels.solver.operator import Operator
from cellsmith.voxels.solver.stencil import Box, Lanes, Row


class Solutions(NamedTuple, Generic[Array]):
    u: Array  # [case, component, ...]
    affine: Array  # [case, unknown]: the modes of the unit strains
    factors: Array  # R [material, entry]
    material: Array  # [voxel], where the voxels are indexed


def pairs(cases: int) -> list[tuple[int, int]]:
    """The upper triangle, row by row."""
    return list(itertools.combinations_with_replacement(range(cases), 2))


class _Roots(NamedTuple):
    """Traces Y for one run of elements."""

    element: Element
    solutions: Solutions[Pointer]
    box: Box
    row: Row
    run: Lanes
    factors: Sequence[Value] = ()  # those of the lanes' materials, unless all have the first

    def of_field(self, fields: Pointer, number: Number) -> list[Value]:
        """For one of the fields [number, component, ...]."""
        return self._of_modes(self._modes(fields, number))

    def of_case(self, case: Number) -> list[Value]:
        """For a solution, with its unit strain."""
        modes = self._modes(self.solutions.u, case)
        entries = self.element.sparsity.affine
        moved = {j for loaded, j in entries if isinstance(case, Value) or loaded == case}
        for j in sorted(moved):
            modes[j] += self.solutions.affine[case * self.element.unknowns + j]
        return self._of_modes(modes)

    def _modes(self, fields: Pointer, number: Number) -> list[Value]:
        n = self.element.physics.components
        return self.run.modes(fields, number * n * self.box.size, self.row, self.box.size, n)

    def _of_modes(self, modes: list[Value]) -> list[Value]:
        """Those of the mean strain come first."""
        entries = self.element.sparsity.factor
        factors = self.factors or self.solutions.factors
        y: dict[int, Value] = {}
        for position, (i, j) in enumerate(entries):
            y[i] = y.get(i, 0) + factors[position] * modes[j]
        n = self.element.physics.components
        volume = 2 * n - 1  # the first normal strain's row takes all of the resistance to a change of volume
        return [y[row] for row in sorted(y, key=lambda row: ((row // n).bit_count(), row != volume))]


class _Share(NamedTuple):
    """The products that one program makes of a tile."""

    tile: Value  # counted through the terms
    cases: list[Number]
    pairs: list[tuple[Number, int, int]]  # the place in the upper triangle, and two items of `cases`


def _share(k: Trace, count: int) -> _Share:
    """A CPU makes them all. Six fields overflow a GPU's registers, so there each pair has a program."""
    triangle = pairs(count)
    if not k.triton:
        return _Share(k.program, list(range(count)), [(place, i, j) for place, (i, j) in enumerate(triangle)])
    own = k.program % len(triangle)
    first: Number = sum(k.where(own == place, i, 0) for place, (i, _) in enumerate(triangle))
    second: Number = sum(k.where(own == place, j, 0) for place, (_, j) in enumerate(triangle))
    return _Share(k.program // len(triangle), [first, second], [(own, 0, 1)])


def _by_modes(a: list[Value], b: list[Value], cases: int) -> tuple[Value, Value]:
    """The product of two fields' roots, and its part in the higher modes.

    The first root holds the change of volume. In rubber, the rounding of its square would hide a shear.
    """
    higher = dot(a[cases:], b[cases:])
    return a[0].to(torch.float64) * b[0].to(torch.float64) + (higher + dot(a[1:cases], b[1:cases])), higher


@kernel
def _products(
    k: Trace,
    out: Pointer,
    solutions: Solutions[Pointer],
    scale: Pointer,
    tiling: Tiling[Pointer, Value],
    stride: Value,
    *,
    element: Element,
    indexing: Indexing,
    summed: bool,
    indexed: bool,
) -> None:
    """Store q [pair, voxel], or add s q over the tile for one term, and apart from that its higher modes."""
    cases = element.physics.cases
    share = _share(k, cases)
    box = Box(k, tiling, share.tile % tiling.tiles, indexing)
    term = share.tile // tiling.tiles
    entries = len(element.sparsity.factor)
    sums = [k.variable(0, torch.float64, wide=True) for _ in share.pairs]
    higher_sums = [k.variable(0, scale.dtype, wide=True) for _ in share.pairs]
    for row in box.rows():
        for run in box.runs():
            material = run.load(solutions.material, row.starts[0]) if indexed else term
            factors = [solutions.factors[material * entries + position] for position in range(entries)]
            roots = _Roots(element, solutions, box, row, run, factors)
            y = [roots.of_case(case) for case in share.cases]
            for running, running_higher, (place, i, j) in zip(sums, higher_sums, share.pairs, strict=True):
                if summed:
                    weight = run.load(scale, term * box.size + row.starts[0])
                    whole, higher = _by_modes(y[i], y[j], cases)
                    running += weight * whole
                    running_higher += weight * higher
                else:
                    run.store(out, place * stride + row.starts[0], packed(k, dot(y[i], y[j]), out))
    if summed:
        for part, totals in enumerate((sums, higher_sums)):
            first = part * stride + share.tile * cases**2
            for running, (_, i, j) in zip(totals, share.pairs, strict=True):
                a, b = share.cases[i], share.cases[j]
                out[first + a * cases + b] = k.sum(running)
                out[first + b * cases + a] = k.sum(running)


def _each(k: Trace, count: int) -> Iterable[Value | int]:
    """A loop, which a CPU unrolls."""
    return k.range(0, count) if k.triton else range(count)


@kernel
def _contract(
    k: Trace,
    out: Pointer,
    solutions: Solutions[Pointer],
    v: Pointer,
    weights: Pointer,
    tiling: Tiling[Pointer, Value],
    *,
    element: Element,
    indexing: Indexing,
    others: int,
    add: bool,
) -> None:
    """A CPU keeps the roots of all of u. A GPU has no room for them, and makes them anew in its loops."""
    cases = element.physics.cases
    dtype = solutions.u.dtype
    box = Box(k, tiling, k.program, indexing)
    for row in box.rows():
        for run in box.runs():
            roots = _Roots(element, solutions, box, row, run)
            kept = [] if k.triton else [roots.of_case(i) for i in range(cases)]
            result = k.variable(run.load(out, row.starts[0]) if add else 0, out.dtype, wide=True)
            for j in _each(k, others):
                right = roots.of_field(v, j)
                column = k.variable(0, dtype, wide=True)
                for i in _each(k, cases):
                    left = roots.of_case(i) if isinstance(i, Value) else kept[i]
                    column += weights[i * others + j].to(dtype) * dot(left, right)
                result += column.to(out.dtype)
            run.store(out, row.starts[0], result)


class Energies:
    """Products of the unit-strain solutions u [case, component, ...], whose ghosts must be current."""

    def __init__(self, operator: Operator, u: Tensor) -> None:
        self.operator = operator
        self.grid = grid = operator.grid
        self.element = element = operator.element
        factors = grid.device.tensor(element.packed_factors(operator.materials, grid.spacing))
        self._solutions = Solutions(u, operator.coefficients.affine, factors, operator.material)
        self._tiling = grid.tiling()
        cases = element.physics.cases
        tiles = len(operator.scale) * self._tiling.tiles
        self._sums = grid.device.zeros(2, tiles, cases, cases, dtype=torch.float64)  # whole, and higher

    def _multiply(self, tiles: int, out: Tensor, scale: Tensor, summed: bool) -> None:
        grid = self.grid
        programs = tiles * len(pairs(self.element.physics.cases)) if grid.device.triton else tiles
        launch = _products.bind(
            programs,
            out,
            self._solutions,
            scale,
            self._tiling,
            out.stride(0),
            element=self.element,
            indexing=grid.indexing,
            summed=summed,
            indexed=self.operator.indexed,
            **grid.options(),
        )
        launch()

    def tensor(self, scale: Tensor | None = None) -> Tensor:
        """mean_e(s_e q_ij,e) in float64, over all ranks. `scale` stands in for the operator's."""
        if scale is None:
            scale = self.operator.scale
        self._multiply(self._sums.shape[1], self._sums, scale, summed=True)
        return self._mean(self._sums[0])

    def higher_part(self) -> Tensor:
        """What the higher modes gave to the last `tensor`."""
        return self._mean(self._sums[1])

    def _mean(self, sums: Tensor) -> Tensor:
        return self.grid.ranks.sum_(sums.sum(0)) / self.grid.voxels

    def per_voxel(self, out: Tensor) -> Tensor:
        """out[pair, voxel] = q_ij,e of the first material, for the upper triangle's pairs, row by row."""
        self._multiply(self._tiling.tiles, out, self.operator.scale, summed=False)
        return out

    def contract(self, weights: Tensor, out: Tensor, v: Tensor, add: bool = False) -> Tensor:
        """out_e = sum_ij weights_ij u_i^T K_e v_j, where the fields v have no affine part."""
        launch = _contract.bind(
            self._tiling.tiles,
            out,
            self._solutions,
            v,
            weights.contiguous(),
            self._tiling,
            element=self.element,
            indexing=self.grid.indexing,
            others=len(v),
            add=add,
            **self.grid.options(),
        )
        launch()
        return out
