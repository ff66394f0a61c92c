"""The Green preconditioner: the exact inverse of K for a uniform reference material, by FFT. One rank only.

A wave with the angle t_a a voxel has the modes X_m = prod_a (2 i sin(t_a / 2) if m_a else 2 cos(t_a / 2)), up
to a common phase. The symbol sum conj(X_m) H X_m' is real, and is built and inverted as it is needed.
"""

from functools import partial
from typing import Any

import numpy as np
import torch

from cellsmith.core.kernels.launch import kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.voxels.physics.element import Element
from cellsmith.voxels.solver.grid import Grid, Launch
from cellsmith.voxels.solver.stencil import Run, total


def _adjugate(a: list[list[Any]]) -> list[list[Any]]:
    """Of a symmetric matrix with up to three rows."""
    if len(a) < 3:
        return [[a[1][1], -a[0][1]], [-a[0][1], a[0][0]]] if len(a) == 2 else [[1]]
    return [
        [a[i - 2][j - 2] * a[i - 1][j - 1] - a[i - 2][j - 1] * a[i - 1][j - 2] for j in range(3)]
        for i in range(3)
    ]


def _symbol(element: Element, matrix: Pointer, waves: list[tuple[Value, Value]]) -> list[list[Any]]:
    n, amplitudes = element.components, [1]
    for wave in waves:
        amplitudes = [a * part for a in amplitudes for part in wave]
    upper: dict[tuple[int, int], Any] = {}
    for position, (row, column) in enumerate(element.entries("matrix")):
        (m, i), (p, j) = divmod(row, n), divmod(column, n)
        sign = 1 if (m.bit_count() - p.bit_count()) % 4 == 0 else -1
        upper[i, j] = upper.get((i, j), 0) + sign * matrix[position] * (amplitudes[m] * amplitudes[p])
    return [[upper[min(i, j), max(i, j)] for j in range(n)] for i in range(n)]


@kernel
def _divide(
    k: Trace, spectrum: Pointer, matrix: Pointer, cosines: Pointer, sines: Pointer, nx: Value, ny: Value,
    nz: Value, parts: Value, *, element: Element,
) -> None:  # fmt: skip
    """`spectrum` is [slot, component, nx, ny, nz], where nz counts real and imaginary parts."""
    n = element.components
    slot, x, part = k.program // (nx * parts), k.program // parts % nx, k.program % parts
    for y in k.range(ny * part // parts, ny * (part + 1) // parts):
        for z in k.range(0, nz, k.lanes):
            run = Run(k, z, nz)
            waves = [(cosines[i], sines[i]) for i in (x, nx + y)[: element.dimension - 1]]
            symbol = _symbol(
                element, matrix, [*waves, (run.load(cosines, nx + ny), run.load(sines, nx + ny))]
            )
            trace = total(symbol[i][i] for i in range(n))
            unit = k.where(trace > 0, 1 / k.maximum(trace, 1e-30), 0)  # the mean is dropped
            symbol = [[entry * unit for entry in row] for row in symbol]
            adjugate = _adjugate(symbol)
            factor = unit / k.maximum(
                total(a * b for a, b in zip(symbol[0], adjugate[0], strict=True)), 1e-30
            )
            starts = [(((slot * n + i) * nx + x) * ny + y) * nz for i in range(n)]
            values = [run.load(spectrum, start) for start in starts]
            for start, row in zip(starts, adjugate, strict=True):
                run.store(spectrum, start, factor * total(a * v for a, v in zip(row, values, strict=True)))


class Green:
    def __init__(self, grid: Grid, element: Element, reference: np.ndarray) -> None:
        assert grid.ranks.size == 1
        self.grid, self.element = grid, element
        self.setup: list[Launch] = []
        matrix = element.matrix(reference, grid.spacing) * grid.voxels  # with the inverse transform's factor
        self._matrix = grid.device.tensor([matrix[entry] for entry in element.entries("matrix")])
        nx, ny, nz = grid.extents
        angles = np.pi * np.concatenate(
            [np.arange(nx) / nx, np.arange(ny) / ny, np.arange(nz // 2 + 1).repeat(2) / nz]
        )
        self._waves = [grid.device.tensor(2 * function(angles)) for function in (np.cos, np.sin)]

    def bind(self, z: torch.Tensor, r: torch.Tensor, t: torch.Tensor, cases: torch.Tensor) -> list[Launch]:
        """z = M r, a component at a time, which keeps the transforms' own scratch small."""
        grid, (nx, ny, nz) = self.grid, self.grid.extents
        parts = grid.device.zeros(*r.shape[:-1], nz // 2 + 1, 2)
        spectrum, axes = torch.view_as_complex(parts), tuple(range(-grid.dimension, 0))
        groups = [slice(None)] if len(r) > 1 else [(0, i) for i in range(r.shape[1])]
        programs = grid.plane_programs
        return [
            *(partial(torch.fft.rfftn, r[g], dim=axes, out=spectrum[g]) for g in groups),
            _divide.bind(
                len(r) * nx * programs, parts, self._matrix, *self._waves, nx, ny, 2 * parts.shape[-2],
                programs, element=self.element, **grid.options(len(r)),
            ),
            *(partial(torch.fft.irfftn, spectrum[g], grid.shape, axes, "forward", out=z[g]) for g in groups),
        ]  # fmt: skip
