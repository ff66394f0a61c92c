"""Products through the element matrix, q_ij,e = u_i^T K_e u_j, of total displacements u = affine + field.

The effective tensor is mean_e(s_e q_ij,e), and q_ij,e / voxels is its derivative by s_e. With H = R^T R, each
field's modes are first turned into Y = R X, and then q_ij = Y_i . Y_j.
"""

import itertools
from functools import partial
from typing import Any, NamedTuple

import torch

from cellsmith.core.kernels.launch import kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.voxels.physics.element import Element
from cellsmith.voxels.solver.operator import Operator
from cellsmith.voxels.solver.stencil import Box, Row, Run, total


def pairs(cases: int) -> list[tuple[int, int]]:
    """The upper triangle, row by row."""
    return list(itertools.combinations_with_replacement(range(cases), 2))


def roots(
    element: Element, box: Box, row: Row, run: Run, u: Pointer, case: Value | int, factor: Pointer,
    affine: Pointer | None, term: Any = 0,
) -> list[Any]:  # fmt: skip
    """Traced: Y of one field of u [case, component, ...], with its unit strain if `affine` is given."""
    modes = run.modes(u, case * element.components * box.size, row, box.size, element.components)
    if affine is not None:
        moved = {j for loaded, j in element.entries("affine") if isinstance(case, Value) or loaded == case}
        for j in sorted(moved):
            modes[j] += affine[case * element.unknowns + j]
    entries = element.entries("factor")
    y: dict[int, Any] = {}
    for position, (i, j) in enumerate(entries):
        y[i] = y.get(i, 0) + factor[term * len(entries) + position] * modes[j]
    return list(y.values())


def dot(a: list[Any], b: list[Any]) -> Any:
    return total(x * y for x, y in zip(a, b, strict=True))


class _Share(NamedTuple):
    """The products that one program makes of a tile."""

    tile: Value  # counted through the materials
    cases: list[Any]
    pairs: list[tuple[Any, int, int]]  # the place in the upper triangle, and two items of `cases`


def _share(k: Trace, count: int) -> _Share:
    """A CPU makes them all. Six fields overflow a GPU's registers, so there each pair has a program."""
    triangle = pairs(count)
    if not k.triton:
        return _Share(k.program, list(range(count)), [(place, i, j) for place, (i, j) in enumerate(triangle)])
    own = k.program % len(triangle)
    cases = [
        total(k.where(own == place, pair[side], 0) for place, pair in enumerate(triangle)) for side in (0, 1)
    ]
    return _Share(k.program // len(triangle), cases, [(own, 0, 1)])


@kernel
def _products(
    k: Trace, out: Pointer, u: Pointer, scale: Pointer, factor: Pointer, affine: Pointer, tiles: Pointer,
    count: Value, stride: Value, *extents: Value, element: Element, summed: bool,
) -> None:  # fmt: skip
    """Store q [pair, voxel], or add s q over the tile for one material."""
    share = _share(k, element.cases)
    box = Box(k, tiles, share.tile % count, extents, element.dimension)
    term = share.tile // count
    sums = [k.variable(0, torch.float64, wide=True) for _ in share.pairs]
    for row in box.rows():
        for run in box.runs():
            y = [roots(element, box, row, run, u, case, factor, affine, term) for case in share.cases]
            for running, (place, i, j) in zip(sums, share.pairs, strict=True):
                if summed:
                    running += run.load(scale, term * box.size + row.starts[0]) * dot(y[i], y[j])
                else:
                    run.store(out, place * stride + row.starts[0], dot(y[i], y[j]))
    if summed:
        for running, (_, i, j) in zip(sums, share.pairs, strict=True):
            for a, b in ((share.cases[i], share.cases[j]), (share.cases[j], share.cases[i])):
                out[(share.tile * element.cases + a) * element.cases + b] = k.sum(running)


@kernel
def _contract(
    k: Trace, out: Pointer, u: Pointer, v: Pointer, weights: Pointer, factor: Pointer, affine: Pointer,
    tiles: Pointer, *extents: Value, element: Element, others: int, add: bool,
) -> None:  # fmt: skip
    """A CPU keeps the roots of all of u. A GPU has no room for them, and makes them anew in its loops."""
    box = Box(k, tiles, k.program, extents, element.dimension)
    cases = partial(k.range, 0) if k.triton else range
    for row in box.rows():
        for run in box.runs():
            root = partial(roots, element, box, row, run, factor=factor)
            kept = [] if k.triton else [root(u, i, affine=affine) for i in range(element.cases)]
            result = k.variable(run.load(out, row.starts[0]) if add else 0, out.dtype, wide=True)
            for j in cases(others):
                right = root(v, j, affine=None)
                column = k.variable(0, u.dtype, wide=True)
                for i in cases(element.cases):
                    left = root(u, i, affine=affine) if isinstance(i, Value) else kept[i]
                    column += weights[i * others + j].to(u.dtype) * dot(left, right)
                result += column.to(out.dtype)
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
        if grid.device.triton:
            programs *= len(pairs(self.operator.element.cases))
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
        self, weights: torch.Tensor, out: torch.Tensor, v: torch.Tensor, add: bool = False
    ) -> torch.Tensor:
        """out_e = sum_ij weights_ij u_i^T K_e v_j, where the fields v have no affine part."""
        grid = self.grid
        _contract.bind(
            len(self.tiles), out, self.u, v, weights.contiguous(), self.factor,
            self.operator.affine, self.tiles, *grid.extents, element=self.operator.element,
            others=len(v), add=add, **grid.options(),
        )()  # fmt: skip
        return out
