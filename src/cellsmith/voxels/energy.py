"""Products through the element matrix, q_ij,e = u_i^T K_e u_j, of total displacements u = affine + field.

The effective tensor is mean_e(s_e q_ij,e), and q_ij,e / voxels is its derivative by s_e. With H = R^T R, each
field's modes are first turned into Y = R X, and then q_ij = Y_i . Y_j.
"""

import itertools
from typing import Any

import torch

from cellsmith.core.kernel import kernel
from cellsmith.core.trace import Pointer, Trace, Value
from cellsmith.voxels.element import Element
from cellsmith.voxels.operator import Operator
from cellsmith.voxels.stencil import Box, Row, Run, total


def pairs(cases: int) -> list[tuple[int, int]]:
    """The upper triangle, row by row."""
    return list(itertools.combinations_with_replacement(range(cases), 2))


def roots(
    element: Element, box: Box, row: Row, run: Run, u: Pointer, count: int, factor: Pointer,
    affine: Pointer | None, term: Any = 0,
) -> list[list[Any]]:  # fmt: skip
    """Traced: Y of the first `count` fields of u [case, component, ...], with their unit strains if given."""
    entries, result = element.entries("factor"), []
    for case in range(count):
        modes = run.modes(u, case * element.components * box.size, row, box.size, element.components)
        for loaded, j in element.entries("affine"):
            if affine is not None and loaded == case:
                modes[j] += affine[case * element.unknowns + j]
        y: dict[int, Any] = {}
        for position, (i, j) in enumerate(entries):
            y[i] = y.get(i, 0) + factor[term * len(entries) + position] * modes[j]
        result.append(list(y.values()))
    return result


def dot(a: list[Any], b: list[Any]) -> Any:
    return total(x * y for x, y in zip(a, b, strict=True))


@kernel
def _products(
    k: Trace, out: Pointer, u: Pointer, scale: Pointer, factor: Pointer, affine: Pointer, tiles: Pointer,
    count: Value, stride: Value, *extents: Value, element: Element, summed: bool,
) -> None:  # fmt: skip
    """Store q [pair, voxel], or add s q over the tile for one material."""
    box, term = Box(k, tiles, k.program % count, extents, element.dimension), k.program // count
    sums = [k.variable(0, torch.float64, wide=True) for _ in pairs(element.cases)]
    for row in box.rows():
        for run in box.runs():
            y = roots(element, box, row, run, u, element.cases, factor, affine, term)
            for position, (i, j) in enumerate(pairs(element.cases)):
                if summed:
                    sums[position] += run.load(scale, term * box.size + row.starts[0]) * dot(y[i], y[j])
                else:
                    run.store(out, position * stride + row.starts[0], dot(y[i], y[j]))
    if summed:
        for (i, j), running in zip(pairs(element.cases), sums, strict=True):
            for item in {i * element.cases + j, j * element.cases + i}:
                out[k.program * element.cases**2 + item] = k.sum(running)


@kernel
def _contract(
    k: Trace, out: Pointer, u: Pointer, v: Pointer, weights: Pointer, factor: Pointer, affine: Pointer,
    tiles: Pointer, *extents: Value, element: Element, others: int, add: bool,
) -> None:  # fmt: skip
    box, columns = Box(k, tiles, k.program, extents, element.dimension), others or element.cases
    table = [[weights[i * columns + j].to(u.dtype) for i in range(element.cases)] for j in range(columns)]
    for row in box.rows():
        for run in box.runs():
            left = roots(element, box, row, run, u, element.cases, factor, affine)
            right = roots(element, box, row, run, v, others, factor, None) or left
            result: Any = run.load(out, row.starts[0]) if add else 0
            for j, column in enumerate(table):
                same = [(i, j) if others or i < j else (j, i) for i in range(element.cases)]  # q_ij is q_ji
                result += dot(column, [dot(left[a], right[b]) for a, b in same]).to(out.dtype)
            run.store(out, row.starts[0], result)


class Energies:
    """Products of the unit-strain solutions u [case, component, ...], whose ghosts must be current."""

    def __init__(self, operator: Operator, u: torch.Tensor) -> None:
        self.operator, self.u, self.grid = operator, u, operator.grid
        element, grid = operator.element, operator.grid
        factors = [element.factor(material, grid.spacing) for material in operator.materials]
        self.factor = grid.device.tensor([[f[e] for e in element.entries("factor")] for f in factors])
        self.tiles = grid.tiles(0, grid.owned)
        self._sums = grid.device.zeros(
            len(factors) * len(self.tiles), element.cases, element.cases, dtype=torch.float64
        )

    def _launch(self, programs: int, out: torch.Tensor, scale: torch.Tensor, summed: bool) -> None:
        grid = self.grid
        _products.bind(
            programs, out, self.u, scale, self.factor, self.operator.affine, self.tiles, len(self.tiles),
            out.stride(0), *grid.extents, element=self.operator.element, summed=summed, **grid.options(),
        )()  # fmt: skip

    def tensor(self, scale: torch.Tensor | None = None) -> torch.Tensor:
        """mean_e(s_e q_ij,e) in float64, over all ranks. `scale` stands in for the operator's."""
        self._launch(
            len(self._sums), self._sums, self.operator.scale if scale is None else scale, summed=True
        )
        return self.grid.ranks.sum_(self._sums.sum(0)) / self.grid.voxels

    def per_voxel(self, out: torch.Tensor) -> torch.Tensor:
        """out[pair, voxel] = q_ij,e of the first material, for the upper triangle's pairs, row by row."""
        self._launch(len(self.tiles), out, self.operator.scale, summed=False)
        return out

    def contract(
        self, weights: torch.Tensor, out: torch.Tensor, other: torch.Tensor | None = None, add: bool = False
    ) -> torch.Tensor:
        """out_e = sum_ij weights_ij u_i^T K_e v_j. v is u, or the fields `other`, with no affine part."""
        grid, v = self.grid, self.u if other is None else other
        _contract.bind(
            len(self.tiles), out, self.u, v, weights.contiguous(), self.factor,
            self.operator.affine, self.tiles, *grid.extents, element=self.operator.element,
            others=0 if other is None else len(other), add=add, **grid.options(),
        )()  # fmt: skip
        return out
