"""The stiffness operator K = sum_e sum_t s_te K_t, fused with what follows it. Nothing is assembled.

A voxel mixes one or two materials t, with the scales s [t, voxel], or has one scale and the index of its
material. A lane owns a node of a row along z and computes both elements that meet there, so lanes never talk:
the scaled modes of the two are added first, and H is applied once. Across x and y, forces are added up in the
output, in an order that needs no atomics.

A kernel serves several *slots*, each with its own fields. `cases[slot]` is its load case, or -1 to skip it.
"""

from enum import StrEnum, auto
from functools import partial
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from cellsmith.core.kernels.launch import Array, Count, kernel
from cellsmith.core.kernels.trace import Number, Pointer, Trace, Value, Variable
from cellsmith.voxels.physics.element import Element, Materials
from cellsmith.voxels.solver.forces import (
    ElementPair,
    MaterialLoop,
    Reaction,
    Sides,
    SummedShears,
    Table,
    assign,
)
from cellsmith.voxels.solver.grid import Grid, Indexing, Launch, Tiling
from cellsmith.voxels.solver.stencil import Box, Lanes, Row, butterflies, pair_modes


class Fused(StrEnum):
    """What the kernel stores, and what it sums."""

    PRODUCT = auto()  # K u; u.Ku and u.b
    RESIDUAL = auto()  # b - K u
    SMOOTH = auto()  # u + W (b - K u)
    STRAINED = auto()  # -K (u + affine); its energy
    FORCED = auto()  # b - K u; u.Ku - 2 u.b


BY_CASE = (Fused.STRAINED, Fused.FORCED)  # these read u and b at the slot's case, and need u's ghosts current
SUMMING = (Fused.PRODUCT, Fused.STRAINED, Fused.FORCED)


class Operands(NamedTuple, Generic[Array]):
    """Fields [slot or case, component, ...]. `out` must not be one of the others."""

    out: Array
    u: Array
    b: Array


class Coefficients(NamedTuple, Generic[Array]):
    scale: Array  # [term, voxel]
    material: Array  # [voxel], where the voxels are indexed
    matrices: Array  # [material, entry]
    affine: Array  # [case, unknown]: the modes of each case's macroscopic strain


class Smoother(NamedTuple, Generic[Array]):
    """W, for one sweep."""

    weight: Array  # [node]
    damping: Array  # [component]


class TileSums(NamedTuple, Generic[Array, Count]):
    values: Array  # [slot, 2, tile], from the launch's first tile on
    tiles: Count  # of all launches


class OperatorKind(NamedTuple):
    """What the kernel is compiled for."""

    element: Element
    terms: int
    indexed: bool
    fused: Fused


class _Own(NamedTuple):
    """At the nodes that a row completes."""

    value: Value  # of u
    load: Number  # b
    weight: Number


class _Stencil:
    """The traced work of one slot on one box."""

    def __init__(
        self,
        box: Box,
        fields: Operands[Pointer],
        coefficients: Coefficients[Pointer],
        smoother: Smoother[Pointer],
        slot: Value,
        case: Value,
        kind: OperatorKind,
    ) -> None:
        self.box = box
        self.fields = fields
        self.scale = coefficients.scale
        self.material = coefficients.material
        self.smoother = smoother
        self.element, self.terms, self.indexed, self.fused = kind
        self.reads = self._components(case if self.fused in BY_CASE else slot)
        self.writes = self._components(slot)
        self.affine = self._affine(coefficients.affine, case) if self.fused is Fused.STRAINED else None
        self.matrices: Table = coefficients.matrices
        self.shears = SummedShears(self.element, coefficients.matrices)
        self.damping: Table = smoother.damping
        self.prepare()

    def prepare(self) -> None:
        """Before the first row."""

    def _components(self, field: Value) -> list[Value]:
        """Where each begins."""
        n = self.element.physics.components
        return [(field * n + i) * self.box.size for i in range(n)]

    def _affine(self, table: Pointer, case: Value) -> list[Number]:
        unknowns = self.element.unknowns
        moved = {column for _, column in self.element.sparsity.affine}
        return [table[case * unknowns + j] if j in moved else 0 for j in range(unknowns)]

    def _prefetch(self, row: Row, run: Lanes) -> None:
        here = row.starts[0]
        for start in row.starts[1::2]:  # the other lines were here a row ago
            run.prefetch(self.fields.u, [first + start for first in self.reads])
            run.prefetch(self.fields.out, [first + start for first in self.writes])
        if self.fused is not Fused.STRAINED:
            run.prefetch(self.fields.b, [first + here for first in self.reads])
        run.prefetch(self.scale, [t * self.box.size + here for t in range(self.terms)])
        if self.indexed:
            run.prefetch(self.material, [here])
        if self.fused is Fused.SMOOTH:
            run.prefetch(self.smoother.weight, [here])

    def _react(self, row: Row, run: Lanes) -> Reaction:
        def sides(field: Pointer, term: int = 0) -> Sides:
            start = term * self.box.size + row.starts[0]
            return Sides(run.load(field, start, -1), run.load(field, start))

        scales = [sides(self.scale, term) for term in range(self.terms)]
        materials = MaterialLoop(self.box.k, scales[0], sides(self.material)) if self.indexed else None
        modes = [self.shears.of(side) for side in pair_modes(partial(self._nodes, row, run), self.affine)]
        pair = ElementPair(self.element, self.matrices, modes, with_energy=self.fused is Fused.STRAINED)
        return pair.indexed(scales[0], materials) if materials else pair.mixed(scales)

    def _lines(self, run: Lanes, starts: list[Value], shift: int) -> list[list[Value]]:
        return [[run.load(self.fields.u, first + start, shift) for start in starts] for first in self.reads]

    def _nodes(self, row: Row, run: Lanes, shift: int) -> list[list[Value]]:
        """u [component][line] on the row's lines, moved along z."""
        return self._lines(run, row.starts, shift)

    def _own(self, row: Row, run: Lanes, component: int) -> _Own:
        start = self.reads[component] + row.starts[0]
        load: Number = 0 if self.fused is Fused.STRAINED else run.load(self.fields.b, start)
        weight: Number = run.load(self.smoother.weight, row.starts[0]) if self.fused is Fused.SMOOTH else 0
        return _Own(run.load(self.fields.u, start), load, weight)

    def _scatter(
        self, component: int, places: list[Value], forces: list[Number], masks: list[Value]
    ) -> Value:
        """Add forces to a row's lines, and return the first, which is complete. The last has nothing yet."""
        out = self.fields.out
        sums = [forces[line] + out.load(places[line], masks[line]) for line in range(len(places) - 1)]
        for force, place, mask in zip([*sums[1:], forces[-1]], places[1:], masks[1:], strict=True):
            out.store(place, force, mask)
        return sums[0]

    def apply(self, row: Row, run: Lanes, masks: list[Value]) -> tuple[Number, Number]:
        """Store the row's first line of nodes. Return its u.Ku, or its strained energy, and its u.b."""
        self._prefetch(row, run)
        reaction = self._react(row, run)
        works = []
        products = []
        for i, modes in enumerate(reaction.forces):
            forces = butterflies(modes, back=True)
            places = [self.writes[i] + start + run.index for start in row.starts]
            force = self._scatter(i, places, forces, masks)
            value, load, weight = self._own(row, run, i)
            result = force if self.fused is Fused.PRODUCT else load - force
            if self.fused is Fused.SMOOTH:
                result = value + self.damping[i] * weight * result
            self.fields.out.store(places[0], result, masks[0])
            works.append(load * value)
            products.append(force * value)
        if self.fused is Fused.STRAINED:
            return reaction.energy, 0
        return sum(products), sum(works)


class _SlidingStencil(_Stencil):
    """A GPU's schedule for the same arithmetic, on a box that is one run deep.

    A row's upper lines (the odd ones) are the next row's lower ones, so their values and forces stay in
    registers. A load cannot pass a store, so all of a row's loads come first, and travel together.
    """

    def prepare(self) -> None:
        k = self.box.k
        components = range(len(self.reads))
        sides = range(self.element.corners // 4)

        def registers() -> list[list[Variable]]:
            return [[k.variable(0, self.fields.u.dtype, wide=True) for _ in sides] for _ in components]

        self._lower = {shift: registers() for shift in (-1, 0, 1)}
        self._carried = registers()
        if self.element.isotropic and not self.indexed:  # other tables would not fit the registers
            self.matrices = [self.matrices[i] for i in range(self.terms * len(self.element.sparsity.matrix))]
        if self.fused is Fused.SMOOTH:
            self.damping = [self.damping[i] for i in components]

    def _nodes(self, row: Row, run: Lanes, shift: int) -> list[list[Value]]:
        lines = []
        for lower, upper in zip(self._lower[shift], self._lines(run, row.starts[1::2], shift), strict=True):
            lines.append([line for low, high in zip(lower, upper, strict=True) for line in (low.get(), high)])
            assign(lower, upper)
        return lines

    def _own(self, row: Row, run: Lanes, component: int) -> _Own:
        return self._owns[component]

    def _scatter(
        self, component: int, places: list[Value], forces: list[Number], masks: list[Value]
    ) -> Value:
        carried = self._carried[component]
        sums = [before + force for before, force in zip(carried, forces[::2], strict=True)]
        assign(carried, forces[1::2])
        if self.box.indexing.dimension == 2:
            return sums[0]
        self.fields.out.store(places[2], sums[1], masks[2])  # for the next plane
        return sums[0] + self._from_last_plane[component]

    def apply(self, row: Row, run: Lanes, masks: list[Value]) -> tuple[Number, Number]:
        box = self.box
        is_first = row.y < box.y0 if box.indexing.dimension == 3 else row.x < box.x0
        with box.k.when(is_first):
            for shift, lower in self._lower.items():
                for registers, values in zip(lower, self._lines(run, row.starts[::2], shift), strict=True):
                    assign(registers, values)
        self._owns = []
        for i, lines in enumerate(self._lower[0]):
            self._owns.append(super()._own(row, run, i)._replace(value=lines[0].get()))
        self._from_last_plane = [
            self.fields.out.load(first + row.starts[0] + run.index, masks[0]) for first in self.writes
        ]
        return super().apply(row, run, masks)


@kernel
def _operator(
    k: Trace,
    fields: Operands[Pointer],
    coefficients: Coefficients[Pointer],
    smoother: Smoother[Pointer],
    sums: TileSums[Pointer, Value],
    cases: Pointer,
    tiling: Tiling[Pointer, Value],
    *,
    kind: OperatorKind,
    indexing: Indexing,
) -> None:
    slot = k.program // tiling.tiles
    tile = k.program % tiling.tiles
    box = Box(k, tiling, tile, indexing)
    case = cases[slot]
    energy_sum = k.variable(0, torch.float64, wide=True)
    work_sum = k.variable(0, torch.float64, wide=True)
    with k.when(case >= 0):
        schedule = _SlidingStencil if k.triton else _Stencil
        stencil = schedule(box, fields, coefficients, smoother, slot, case, kind)
        for row in box.rows(below=1):
            for run in box.runs():
                masks = box.line_masks(row, run)
                energy, work = stencil.apply(row, run, masks)
                if kind.fused is Fused.FORCED:
                    energy = energy - 2 * work
                if kind.fused in SUMMING:
                    energy_sum += k.where(masks[0], energy, 0)
                if kind.fused is Fused.PRODUCT:
                    work_sum += k.where(masks[0], work, 0)
        if kind.fused in SUMMING:
            sums.values[2 * slot * sums.tiles + tile] = k.sum(energy_sum)
            sums.values[(2 * slot + 1) * sums.tiles + tile] = k.sum(work_sum)


class Operator:
    """K on one grid, for `slots` fields at a time. It gives launches with their tensors fixed."""

    def __init__(
        self, grid: Grid, element: Element, materials: Materials, slots: int, indexed: bool = False
    ) -> None:
        self.grid = grid
        self.element = element
        self.materials = materials
        self.slots = slots
        self.indexed = indexed
        self.scale = grid.field(1 if indexed else len(materials))
        self.material = grid.field(dtype=torch.int32) if indexed else self.scale
        matrices = grid.device.tensor(element.packed_matrices(materials, grid.spacing))
        unit_strains = grid.device.tensor(element.affine(grid.spacing))
        self.coefficients = Coefficients(self.scale, self.material, matrices, unit_strains)
        # Planes that read no ghost come first, and run while the ghosts are on their way.
        planes = range(grid.owned)
        inner = planes[1:-1]
        spans = [inner, planes[:1], planes[-1:]] if grid.has_ghosts and inner else [planes]
        tilings = [grid.tiling(span, slots) for span in spans]
        self._boxes = torch.cat([tiling.boxes for tiling in tilings])
        self._inner_tiles = tilings[0].tiles if inner else 0

    def field(self, count: int | None = None) -> Tensor:
        return self.grid.field(count or self.slots, self.element.physics.components)

    def sums(self) -> Tensor:
        """Room for the two sums of each slot and tile."""
        return self.grid.device.zeros(self.slots, 2, len(self._boxes), dtype=torch.float64)

    def bind(
        self,
        fused: Fused,
        fields: Operands[Tensor],
        cases: Tensor,
        *,
        sums: Tensor | None = None,
        smoother: Smoother[Tensor] | None = None,
        coefficients: Coefficients[Tensor] | None = None,
    ) -> list[Launch]:
        """`coefficients` stand in for the operator's own, whose loads are the unit strains."""
        grid = self.grid
        tiles = len(self._boxes)
        flat_sums = (self.sums() if sums is None else sums).view(-1)
        unread = Smoother(fields.out, fields.out)

        def part(first: int, last: int) -> Launch:
            return _operator.bind(
                self.slots * (last - first),
                fields,
                coefficients or self.coefficients,
                smoother or unread,
                TileSums(flat_sums[first:], tiles),
                cases,
                Tiling(self._boxes[first:], last - first, *grid.extents),
                kind=OperatorKind(self.element, len(self.scale), self.indexed, fused),
                indexing=grid.indexing,
                **grid.options(self.slots),
            )

        if not grid.has_ghosts or fused in BY_CASE:
            return [part(0, tiles)]
        halo = grid.halo(fields.u)
        return [halo.start, part(0, self._inner_tiles), halo.finish, part(self._inner_tiles, tiles)]
