"""The stiffness operator K = sum_e sum_t s_te K_t, fused with what follows it. Nothing is assembled.

A voxel mixes one or two materials t, with the scales s [t, voxel]. A lane owns a node of a row along z and
computes both elements that meet there, so lanes never talk: the scaled modes of the two are added first, and
H is applied once. Across x and y, forces are added up in the output, in an order that needs no atomics.

A kernel serves several *slots*, each with its own fields. `cases[slot]` is its load case, or -1 to skip it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from cellsmith.core.kernels.launch import kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.voxels.physics.element import Element
from cellsmith.voxels.solver.grid import Grid, Launch
from cellsmith.voxels.solver.stencil import Box, Row, Run, butterflies, total

# Jobs: what is stored, and what is summed. The last two read u and b at the slot's case.
PRODUCT = "product"  # K u; u.Ku and u.b
RESIDUAL = "residual"  # b - K u
SMOOTH = "smooth"  # u + W (b - K u)
STRAINED = "strained"  # -K (u + affine); its energy
FORCED = "forced"  # b - K u; u.Ku - 2 u.b

Table = Pointer | list[Value]  # the entries of H for each material, in memory or already loaded


def element_pair(run: Run, u: Pointer, starts: list[list[Value]], affine: list[Any]) -> list[list[Any]]:
    """The modes of the elements below and above each node of a row. `starts` is [component][line]."""
    lines = [[butterflies([run.load(u, s, shift) for s in rows]) for rows in starts] for shift in (-1, 0, 1)]
    pair = []
    for low, high in (lines[:2], lines[1:]):
        modes: list[Any] = []
        for m in range(len(starts[0])):
            modes += [b[m] + a[m] for a, b in zip(low, high, strict=True)]
            modes += [b[m] - a[m] for a, b in zip(low, high, strict=True)]
        pair.append([mode + offset for mode, offset in zip(modes, affine, strict=True)])
    return pair


def _forces(element: Element, pair: list[list[Any]], scales: list[list[Value]], matrix: Table) -> list[Any]:
    """The forces [component][line] on a row's lines of nodes."""
    n, entries = element.components, element.entries("matrix")
    forces: list[list[Any]] = [[0] * (1 << element.dimension - 1) for _ in range(n)]
    for term, (s_below, s_above) in enumerate(scales):
        for position, (row, column) in enumerate(entries):
            mode, i = divmod(row, n)
            below, above = s_below * pair[0][column], s_above * pair[1][column]
            both = below - above if mode & 1 else below + above  # the node is the low corner of `above`
            forces[i][mode >> 1] += matrix[term * len(entries) + position] * both
    return [butterflies(modes, back=True) for modes in forces]


def _energy(element: Element, modes: list[Any], scales: list[Value], matrix: Table) -> Any:
    entries = element.entries("matrix")
    return total(
        scale
        * total(
            matrix[term * len(entries) + position] * (modes[row] * modes[column]) * (1 + (row < column))
            for position, (row, column) in enumerate(entries)
            if row <= column
        )
        for term, scale in enumerate(scales)
    )


def line_masks(box: Box, row: Row, run: Run) -> list[Value]:
    """Which lanes of each line of nodes belong to the box."""
    sides = [row.x >= box.x0, row.x + 1 < box.x1]
    if box.dimension == 3:
        sides = [x & y for x in sides for y in (row.y >= box.y0, row.y + 1 < box.y1)]
    return [run.inside & side for side in sides]


def _scatter(out: Pointer, places: list[Value], forces: list[Any], masks: list[Value]) -> Value:
    """Add forces to a row's lines, and return the first, which is complete. The last has nothing yet."""
    sums = [
        force + out.load(place, mask) for force, place, mask in zip(forces[:-1], places, masks, strict=False)
    ]
    for force, place, mask in zip([*sums[1:], forces[-1]], places[1:], masks[1:], strict=True):
        out.store(place, force, mask)
    return sums[0]


@kernel
def _operator(
    k: Trace, out: Pointer, u: Pointer, b: Pointer, scale: Pointer, weight: Pointer, matrix: Pointer,
    affine: Pointer, damping: Pointer, sums: Pointer, cases: Pointer, tiles: Pointer, count: Value,
    all_tiles: Value, *extents: Value, element: Element, terms: int, job: str,
) -> None:  # fmt: skip
    slot, tile, n = k.program // count, k.program % count, element.components
    box, case = Box(k, tiles, tile, extents, element.dimension), cases[slot]
    source = case if job in (STRAINED, FORCED) else slot
    reads, writes = ([(field * n + i) * box.size for i in range(n)] for field in (source, slot))
    first, second = (k.variable(0, torch.float64, wide=True) for _ in range(2))
    with k.when(case >= 0):
        moved = {column for _, column in element.entries("affine")} if job == STRAINED else ()
        offsets = [affine[case * element.unknowns + j] if j in moved else 0 for j in range(element.unknowns)]
        entries = terms * len(element.entries("matrix"))
        table: Table = [matrix[i] for i in range(entries)] if k.triton else matrix  # a GPU has the registers
        for row in box.rows(below=1):
            for run in box.runs():
                here, masks = row.starts[0], line_masks(box, row, run)
                for start in row.starts[1::2]:  # the other lines were here a row ago
                    run.prefetch(u, [i + start for i in reads])
                    run.prefetch(out, [i + start for i in writes])
                run.prefetch(b, [i + here for i in reads if job != STRAINED])
                run.prefetch(scale, [t * box.size + here for t in range(terms)])
                run.prefetch(weight, [here] * (job == SMOOTH))
                pair = element_pair(run, u, [[i + start for start in row.starts] for i in reads], offsets)
                scales = [[run.load(scale, t * box.size + here, z) for z in (-1, 0)] for t in range(terms)]
                loads, products = [], []
                for i, forces in enumerate(_forces(element, pair, scales, table)):
                    places = [writes[i] + start + run.index for start in row.starts]
                    force, value = _scatter(out, places, forces, masks), run.load(u, reads[i] + here)
                    load = 0 if job == STRAINED else run.load(b, reads[i] + here)
                    result = force if job == PRODUCT else load - force
                    if job == SMOOTH:
                        result = value + damping[i] * run.load(weight, here) * result
                    out.store(places[0], result, masks[0])
                    loads.append(load * value)
                    products.append(force * value)
                if job == STRAINED:
                    products = [_energy(element, pair[1], [above for _, above in scales], table)]
                if job not in (RESIDUAL, SMOOTH):
                    first += k.where(masks[0], total(products) - (job == FORCED) * 2 * total(loads), 0)
                if job == PRODUCT:
                    second += k.where(masks[0], total(loads), 0)
        if job not in (RESIDUAL, SMOOTH):
            sums[2 * slot * all_tiles + tile] = k.sum(first)
            sums[(2 * slot + 1) * all_tiles + tile] = k.sum(second)


class Operator:
    """K on one grid, for `slots` fields at a time. Its methods return launches with their tensors fixed."""

    def __init__(self, grid: Grid, element: Element, materials: Sequence[np.ndarray], slots: int) -> None:
        self.grid, self.element, self.materials, self.slots = grid, element, materials, slots
        self.scale = grid.field(len(materials))
        self.matrices = [element.matrix(material, grid.spacing) for material in materials]
        self._matrix = grid.device.tensor([[m[e] for e in element.entries("matrix")] for m in self.matrices])
        self.affine = grid.device.tensor(element.affine(grid.spacing))
        # Planes that read no ghost come first, and run while the ghosts are on their way.
        n = grid.owned
        spans = [(0, n)] if grid.ranks.size == 1 or n < 3 else [(1, n - 1), (0, 1), (n - 1, n)]
        parts = [grid.tiles(*span, slots) for span in spans]
        self._tiles, self._interior = torch.cat(parts), len(parts[0]) if n >= 3 else 0

    def field(self, count: int | None = None) -> torch.Tensor:
        return self.grid.field(count or self.slots, self.element.components)

    def sums(self) -> torch.Tensor:
        """Room for the two sums of each slot and tile."""
        return self.grid.device.zeros(self.slots, 2, len(self._tiles), dtype=torch.float64)

    def bind(
        self, job: str, out: torch.Tensor, u: torch.Tensor, b: torch.Tensor, cases: torch.Tensor,
        sums: torch.Tensor | None = None, smoother: Sequence[torch.Tensor] = (),
        scale: torch.Tensor | None = None,
    ) -> list[Launch]:  # fmt: skip
        """`out` must not be `u` or `b`. STRAINED and FORCED expect u's ghosts to be current."""
        grid, tiles = self.grid, self._tiles
        weight, damping = smoother or (out, out)
        scale = self.scale if scale is None else scale
        flat = (self.sums() if sums is None else sums).view(-1)

        def part(first: int, last: int) -> Launch:
            return _operator.bind(
                self.slots * (last - first), out, u, b, scale, weight, self._matrix, self.affine, damping,
                flat[first:], cases, tiles[first:], last - first, len(tiles), *grid.extents,
                element=self.element, terms=len(self.materials), job=job, **grid.options(self.slots),
            )  # fmt: skip

        if grid.ranks.size == 1 or job in (STRAINED, FORCED):
            return [part(0, len(tiles))]
        halo = grid.halo(u)
        return [halo.start, part(0, self._interior), halo.finish, part(self._interior, len(tiles))]
