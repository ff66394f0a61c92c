"""Cell coordinates, as in ASE's filters. With n atoms and the cell's rows c of a point, A = c / n and

    F = exp(A) (Frechet) or I + A (unit),    cell = cell0 F^T,    dH/dF = W F^-T,    W = virial + p V I.

The exponential and its derivative are series with scaling and squaring. A lane is a slot.
"""

from typing import Generic, NamedTuple

import numpy as np
import torch

from cellsmith.core.kernels import matrices
from cellsmith.core.kernels.launch import Array, Count, kernel
from cellsmith.core.kernels.matrices import IDENTITY, array, load_matrix, load_vector, scaled
from cellsmith.core.kernels.trace import Pointer, Trace, Value

# The series is exact to rounding for |A| up to 5. A cell has failed long before.
HALVINGS = 4
TERMS = 12


def _variables(k: Trace, matrix: np.ndarray) -> np.ndarray:
    return array(k.variable(item, torch.float64, wide=True) for item in matrix.flat).reshape(3, 3)


def _assign(variables: np.ndarray, matrix: np.ndarray) -> None:
    for variable, item in zip(variables.flat, matrix.flat, strict=True):
        variable.set(item)


def _exponential(k: Trace, a: np.ndarray, direction: np.ndarray | None = None) -> np.ndarray:
    """exp(a), or its derivative along `direction`. The slope is updated first, from the old value."""
    value = _variables(k, IDENTITY)
    slope = _variables(k, 0 * IDENTITY)
    for n in k.range(0, TERMS):
        factor = 0.5**HALVINGS / (TERMS - n).to(torch.float64)
        if direction is not None:
            _assign(slope, scaled(direction @ value + a @ slope, factor))
        _assign(value, IDENTITY + scaled(a @ value, factor))
    for _ in k.range(0, HALVINGS):
        if direction is not None:
            _assign(slope, value @ slope + slope @ value)
        _assign(value, value @ value)
    return value if direction is None else slope


class Cells(NamedTuple, Generic[Array, Count]):
    """Of each slot."""

    coordinates: Array  # c
    sizes: Array  # n
    strains: Array  # [9, 9]: the projector on those allowed
    deformation: Array  # F
    growth: Array  # det F
    volume: Array
    slots: Count


class Frame(NamedTuple, Generic[Array]):
    cell: Array
    lattice: Array


class Response(NamedTuple, Generic[Array]):
    """What the model gave."""

    energy: Array
    virial: Array
    strained: Array


class Enthalpy(NamedTuple, Generic[Array]):
    value: Array
    gradient: Array  # dH/dc
    imbalance: Array  # the allowed part of W, over n


def own_slots(k: Trace, cells: Cells[Pointer, Value]) -> tuple[Value, Value]:
    """Each lane's slot, and whether it exists."""
    slot = k.program * k.lanes + k.lane
    return slot, slot < cells.slots


def _strain(k: Trace, cells: Cells[Pointer, Value]) -> tuple[Value, np.ndarray]:
    """1 / n and A."""
    slot, exists = own_slots(k, cells)
    share = 1 / k.maximum(cells.sizes.load(slot, exists), 1).to(torch.float64)
    return share, scaled(load_matrix(cells.coordinates, slot, exists), share)


def store_allowed(k: Trace, cells: Cells[Pointer, Value], out: Pointer, strain: np.ndarray) -> None:
    slot, exists = own_slots(k, cells)
    for item in k.range(0, 9):
        row = load_vector(cells.strains, 9 * slot + item, exists, length=9)
        out.store(9 * slot + item, row @ strain.ravel(), exists)


@kernel
def deform(
    k: Trace,
    cells: Cells[Pointer, Value],
    now: Frame[Pointer],
    first: Frame[Pointer],
    first_volumes: Pointer,
    *,
    frechet: bool,
) -> None:
    slot, exists = own_slots(k, cells)
    _, a = _strain(k, cells)
    f = _exponential(k, a) if frechet else IDENTITY + a
    matrices.store(cells.deformation, slot, f, exists)
    for target, source in zip(now, first, strict=True):
        matrices.store(target, slot, load_matrix(source, slot, exists) @ f.T, exists)
    growth = matrices.determinant(f)
    cells.growth.store(slot, growth, exists)
    cells.volume.store(slot, growth * first_volumes.load(slot, exists), exists)


@kernel
def pull_back(
    k: Trace,
    enthalpy: Enthalpy[Pointer],
    response: Response[Pointer],
    cells: Cells[Pointer, Value],
    pressure: Value,
    *,
    frechet: bool,
) -> None:
    slot, exists = own_slots(k, cells)
    share, a = _strain(k, cells)
    work = pressure * cells.volume.load(slot, exists)
    enthalpy.value.store(slot, response.energy.load(slot, exists) + work, exists)
    moves = response.strained.load(slot, exists)  # a fixed cell's virial may be NaN
    w = load_matrix(response.virial, slot, moves) + scaled(IDENTITY, k.where(moves, work, 0.0))
    store_allowed(k, cells, enthalpy.imbalance, scaled(w, share))
    allowed = load_matrix(enthalpy.imbalance, slot, exists)
    by_f = allowed @ matrices.inverse(load_matrix(cells.deformation, slot, exists)).T
    store_allowed(k, cells, enthalpy.gradient, _exponential(k, a.T, by_f) if frechet else by_f)


@kernel
def carry(
    k: Trace,
    out: Pointer,
    vectors: Pointer,
    deformations: Pointer,
    slots: Pointer,
    atoms: Value,
    *,
    back: bool,
) -> None:
    """out = F v for each atom, or going `back`, F^T v. Here a lane is an atom."""
    atom = k.program * k.lanes + k.lane
    exists = atom < atoms
    f = load_matrix(deformations, slots.load(atom, exists))
    matrices.store(out, atom, (f.T if back else f) @ load_vector(vectors, atom, exists), exists)
