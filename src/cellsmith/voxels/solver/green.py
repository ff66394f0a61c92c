"""The Green preconditioner: the exact inverse of K for a uniform reference material, by FFT. One rank only.

A wave with the angle t_a a voxel has the modes X_m = prod_a (2 i sin(t_a / 2) if m_a else 2 cos(t_a / 2)), up
to a common phase. H joins only modes with equally many bits, so the symbol sum conj(X_m) H X_m' is real. It
is built and inverted as it is needed.
"""

import itertools
from collections import defaultdict
from typing import Generic, NamedTuple

import numpy as np
from torch import Tensor

from cellsmith.core.kernels import matrices
from cellsmith.core.kernels.launch import Array, kernel
from cellsmith.core.kernels.matrices import dot
from cellsmith.core.kernels.trace import Number, Pointer, Trace, Value
from cellsmith.voxels.boundary import MIRROR
from cellsmith.voxels.physics.element import Element
from cellsmith.voxels.solver.grid import Grid, Indexing, Launch
from cellsmith.voxels.solver.stencil import Lanes, Sharing, plane_part
from cellsmith.voxels.solver.waves import WaveExpansion, standing_waves, travelling_waves

TINY = 1e-30  # its inverse is still finite in single precision


class Waves(NamedTuple, Generic[Array]):
    """2 cos(t / 2) and 2 sin(t / 2) of the waves along x, then y, then z, over the roots of their weights."""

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
    """`spectrum` is [slot, component, nx, ny, nz]."""
    n = element.physics.components
    nx, ny, _ = sharing
    slot, x, y0, y1 = plane_part(k, sharing)
    for y in k.range(y0, y1):
        for z in k.range(0, nz, k.lanes):
            run = Lanes(k, z, nz)
            across = [x] if indexing.dimension == 2 else [x, nx + y]
            along_z = nx if indexing.dimension == 2 else nx + ny
            wave = [(waves.cosines[i], waves.sines[i]) for i in across]
            wave.append((run.load(waves.cosines, along_z), run.load(waves.sines, along_z)))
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

    def _waves(self, expansion: WaveExpansion) -> Waves[Tensor]:
        half_angles = np.concatenate(expansion.half_angles)
        size = 2 / np.sqrt(np.concatenate(expansion.weights))
        device = self.grid.device
        return Waves(device.tensor(size * np.cos(half_angles)), device.tensor(size * np.sin(half_angles)))

    def adapt(self, steps: float, error: float) -> bool:
        return False

    def bind(self, z: Tensor, r: Tensor, t: Tensor, cases: Tensor) -> list[Launch]:
        """z = M r."""
        grid = self.grid
        nx, ny, _ = grid.extents
        if grid.boundary == MIRROR:
            expansion = standing_waves(grid, self.element.physics, z, r, t, cases)
        else:
            expansion = travelling_waves(grid, z, r)
        divide = _divide.bind(
            len(r) * nx * grid.plane_programs,
            expansion.spectrum,
            self._matrix,
            self._waves(expansion),
            Sharing(nx, ny, grid.plane_programs),
            expansion.spectrum.shape[-1],
            element=self.element,
            indexing=grid.indexing,
            **grid.options(len(r)),
        )
        return [*expansion.forward, divide, *expansion.back]
