"""Cell coordinates, as in ASE's filters. With n atoms and the cell's rows c of a point, A = c / n and

    F = exp(A) (Frechet) or I + A (unit),    cell = cell0 F^T,    dH/dF = W F^-T,    W = virial + p V I.

The exponential and its derivative are series with scaling and squaring. A lane is a slot.
"""

from typing import Any

import numpy as np
import torch

from cellsmith.core.kernels import matrices
from cellsmith.core.kernels.launch import kernel
from cellsmith.core.kernels.matrices import IDENTITY, array, load_matrix, scaled
from cellsmith.core.kernels.trace import Pointer, Trace, Value

HALVINGS, TERMS = 4, 12  # exact to rounding for |A| up to 5; a cell has failed long before


def _exponential(k: Trace, a: np.ndarray, direction: np.ndarray | None = None) -> np.ndarray:
    """exp(a), or its derivative along `direction`."""
    value, slope = (
        array(k.variable(x, torch.float64, wide=True) for x in m.flat).reshape(3, 3)
        for m in (IDENTITY, 0 * IDENTITY)
    )

    def update(new_value: np.ndarray, new_slope: Any) -> None:
        news = [(value, new_value)] if direction is None else [(value, new_value), (slope, new_slope())]
        for variables, new in news:
            for variable, item in zip(variables.flat, new.flat, strict=True):
                variable.set(item)

    for n in k.range(0, TERMS):
        factor = 0.5**HALVINGS / (TERMS - n).to(torch.float64)
        update(
            IDENTITY + scaled(a @ value, factor), lambda f=factor: scaled(direction @ value + a @ slope, f)
        )
    for _ in k.range(0, HALVINGS):
        update(value @ value, lambda: value @ slope + slope @ value)
    return value if direction is None else slope


def _slot(
    k: Trace, coordinates: Pointer, sizes: Pointer, slots: Value
) -> tuple[Value, Value, Value, np.ndarray]:
    """Each lane's slot, whether it exists, 1 / n and A."""
    slot = k.program * k.lanes + k.lane
    share = 1 / k.maximum(sizes.load(slot, slot < slots), 1).to(torch.float64)
    return slot, slot < slots, share, scaled(load_matrix(coordinates, slot, slot < slots), share)


@kernel
def deform(
    k: Trace,
    deformations: Pointer,
    cells: Pointer,
    lattices: Pointer,
    growth: Pointer,
    coordinates: Pointer,
    first_cells: Pointer,
    first_lattices: Pointer,
    sizes: Pointer,
    slots: Value,
    *,
    frechet: bool,
) -> None:
    slot, exists, _, a = _slot(k, coordinates, sizes, slots)
    f = _exponential(k, a) if frechet else IDENTITY + a
    matrices.store(deformations, slot, f, exists)
    matrices.store(cells, slot, load_matrix(first_cells, slot, exists) @ f.T, exists)
    matrices.store(lattices, slot, load_matrix(first_lattices, slot, exists) @ f.T, exists)
    growth.store(slot, matrices.determinant(f), exists)


@kernel
def pull_back(
    k: Trace,
    gradient: Pointer,
    virials: Pointer,
    deformations: Pointer,
    coordinates: Pointer,
    sizes: Pointer,
    slots: Value,
    *,
    frechet: bool,
) -> None:
    """dH/dc from W."""
    slot, exists, share, a = _slot(k, coordinates, sizes, slots)
    by_f = load_matrix(virials, slot, exists) @ matrices.inverse(load_matrix(deformations, slot, exists)).T
    matrices.store(gradient, slot, scaled(_exponential(k, a.T, by_f) if frechet else by_f, share), exists)
