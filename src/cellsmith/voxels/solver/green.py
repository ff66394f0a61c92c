"""The Green preconditioner: the exact inverse of K for a uniform reference material, by FFT. One rank only.

A wave with the angle t_a a voxel has the modes X_m = prod_a (2 i sin(t_a / 2) if m_a else 2 cos(t_a / 2)), up
to a common phase. H joins only modes with equally many bits, so the symbol sum conj(X_m) H X_m' is real. It
is built and inverted as it is needed.
"""

import itertools
from collections import defaultdict
from functools import partial
from typing import Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cellsmith.core.kernels import matrices
from cellsmith.core.kernels.launch import Array, kernel
from cellsmith.core.kernels.matrices import dot
from cellsmith.core.kernels.trace import Number, Pointer, Trace, Value
from cellsmith.voxels.physics.element import Element
from cellsmith.voxels.solver.grid import Grid, Indexing, Launch
from cellsmith.voxels.solver.stencil import Lanes, Sharing, plane_part

TINY = 1e-30  # its inverse is still finite in single precision


class Waves(NamedTuple, Generic[Array]):
    """2 cos(t / 2) and 2 sin(t / 2) of the waves along x, then y, then z."""

    cosines: Array
    sines: Array


def _symbol(element: Element, matrix: Pointer, waves: list[tuple[Value, Value]]) -> np.ndarray:
    n = element.physics.components
    amplitudes: list[Number] = [1]
    for wave in waves:
        amplitudes = [amplitude * part for amplitude, part in itertools.product(amplitudes, wave)]
    sums: dict[tuple[int, int], Number] = defaultdict(int)
    for position, (row, column) in enumerate(element.sparsity.matrix):
        row_mode, i = divmod(row, n)
        column_mode, j = divmod(column, n)
        sums[i, j] += matrix[position] * (amplitudes[row_mode] * amplitudes[column_mode])
    upper = (sums[min(i, j), max(i, j)] for i, j in np.ndindex(n, n))
    return matrices.array(upper).reshape(n, n)


def _cofactors(symbol: np.ndarray) -> np.ndarray:
    """Of a matrix with up to three rows. The zeros and ones that fill it up to three cost nothing."""
    n = len(symbol)
    filled = matrices.IDENTITY.copy()
    filled[:n, :n] = symbol
    return matrices.cofactors(filled)[:n, :n]


@kernel
def _divide(
    k: Trace,
    spectrum: Pointer,
    matrix: Pointer,
    waves: Waves[Pointer],
    sharing: Sharing[Value],
    nz: Value,
    *,
    element: Element,
    indexing: Indexing,
) -> None:
    """`spectrum` is [slot, component, nx, ny, nz], where nz counts real and imaginary parts."""
    n = element.physics.components
    nx, ny, _ = sharing
    slot, x, y0, y1 = plane_part(k, sharing)
    for y in k.range(y0, y1):
        for z in k.range(0, nz, k.lanes):
            run = Lanes(k, z, nz, indexing.boundary)
            across = [x] if indexing.dimension == 2 else [x, nx + y]
            wave = [(waves.cosines[i], waves.sines[i]) for i in across]
            wave.append((run.load(waves.cosines, nx + ny), run.load(waves.sines, nx + ny)))
            symbol = _symbol(element, matrix, wave)
            trace = symbol.trace()
            unit = k.where(trace > 0, 1 / k.maximum(trace, TINY), 0)  # the mean is dropped
            symbol = matrices.scaled(symbol, unit)
            cofactors = _cofactors(symbol)
            factor = unit / k.maximum(dot(symbol[0], cofactors[0]), TINY)
            starts = [(((slot * n + i) * nx + x) * ny + y) * nz for i in range(n)]
            values = [run.load(spectrum, start) for start in starts]
            for start, row in zip(starts, cofactors, strict=True):
                run.store(spectrum, start, factor * dot(row, values))


class Green:
    def __init__(self, grid: Grid, element: Element, reference: np.ndarray) -> None:
        assert grid.ranks.size == 1
        self.grid = grid
        self.element = element
        self.setup: list[Launch] = []
        (matrix,) = element.packed_matrices([reference], grid.spacing)
        self._matrix = grid.device.tensor(matrix * grid.voxels)  # with the inverse transform's factor
        nx, ny, nz = grid.extents
        longest = grid.boundary.longest_wave
        along_z = np.arange(nz // 2 + 1).repeat(2)  # for the real and the imaginary part
        turns = [np.arange(nx) / longest(nx), np.arange(ny) / longest(ny), along_z / longest(nz)]
        half_angles = np.pi * np.concatenate(turns)
        cosines = grid.device.tensor(2 * np.cos(half_angles))
        self._waves = Waves(cosines, grid.device.tensor(2 * np.sin(half_angles)))

    def bind(self, z: Tensor, r: Tensor, t: Tensor, cases: Tensor) -> list[Launch]:
        """z = M r. One slot goes a component at a time, which keeps the transforms' own scratch small."""
        grid = self.grid
        nx, ny, nz = grid.extents
        slots, components = r.shape[:2]
        waves_z = nz // 2 + 1
        real_parts = grid.device.zeros(*r.shape[:-1], waves_z, 2)
        spectrum = torch.view_as_complex(real_parts)
        divide = _divide.bind(
            slots * nx * grid.plane_programs,
            real_parts,
            self._matrix,
            self._waves,
            Sharing(nx, ny, grid.plane_programs),
            2 * waves_z,
            element=self.element,
            indexing=grid.indexing,
            **grid.options(slots),
        )
        groups = [slice(None)] if slots > 1 else [(0, i) for i in range(components)]
        forward = [partial(grid.boundary.to_waves, r[g], spectrum[g], grid.dimension) for g in groups]
        back = [partial(grid.boundary.from_waves, spectrum[g], z[g], grid.dimension) for g in groups]
        return [*forward, divide, *back]
