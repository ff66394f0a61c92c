"""Local fields under one macroscopic load, as means over each voxel."""

import itertools
from typing import Any

import numpy as np
import torch

from cellsmith.core.errors import InputError
from cellsmith.voxels.cell import Cell
from cellsmith.voxels.labels import plane_runs
from cellsmith.voxels.physics.element import Element
from cellsmith.voxels.solver.solver import Solver
from cellsmith.voxels.solver.stencil import butterflies


def as_load(load: Any, element: Element) -> np.ndarray:
    """A case's name, or the macroscopic Voigt strain or temperature gradient."""
    if isinstance(load, str) and (name := "".join(sorted(load.strip().lower()))) in element.names:
        return np.eye(element.cases)[element.names.index(name)]
    try:
        values = np.array(load.replace(",", " ").split() if isinstance(load, str) else load, float)
    except (TypeError, ValueError):
        values = np.zeros(0)
    if values.shape != (element.cases,) or not np.isfinite(values).all():
        raise InputError(
            f"the load must be one of {', '.join(element.names)}, or {element.cases} numbers; got {load}"
        )
    return values


def _strains(solver: Solver, load: np.ndarray) -> np.ndarray:
    """[case, x, ...] on this rank's planes."""
    grid, d = solver.grid, solver.grid.dimension
    weights, mean = grid.device.tensor(load), grid.device.tensor(solver.element.strain(grid.spacing))
    parts = []
    for run in plane_runs(slice(0, grid.owned), grid.shape):
        planes = torch.arange(run.start, run.stop + 1, device=weights.device) % grid.stored[0]
        u = torch.tensordot(weights, solver.u.index_select(2, planes), 1)
        shifts = itertools.product((0, -1), repeat=d)
        modes = butterflies([u.roll(shift, tuple(range(1, d + 1)))[:, :-1] for shift in shifts])
        strains = torch.tensordot(mean, torch.cat(modes), 1) + weights.view(-1, *[1] * d)
        parts.append(strains.cpu().numpy())
    return np.concatenate(parts, 1)


def local_fields(cell: Cell, solver: Solver | None, load: np.ndarray) -> dict[str, np.ndarray]:
    """Strain and stress, or gradient and flux, as [x, y, z, component]: whole on rank 0, and 0 in void."""
    arranged = np.zeros_like(load)
    arranged[cell.cases] = load
    arranged *= cell.resisted.any(1)  # the solid follows the other loads rigidly
    parts = (
        [np.zeros((len(load), *cell.index.shape))]
        if solver is None
        else solver.grid.ranks.gather(_strains(solver, arranged))
    )
    if not parts:
        return {}
    strain = np.moveaxis(parts[0] if len(parts) == 1 else np.concatenate(parts, 1), 0, -1)
    stress, sign = np.empty_like(strain), 1 if cell.element.elastic else -1
    d, tensors = cell.element.dimension, sign * cell.tensors
    for run in plane_runs(slice(0, len(strain)), cell.index.shape):
        index, local = cell.index[run], strain[run]
        local *= cell.solid[index][..., None]
        lame = tensors[:, 0, 1][index][..., None]
        stress[run] = local * tensors.diagonal(0, 1, 2)[index]
        stress[run, ..., :d] += lame * (local[..., :d].sum(-1, keepdims=True) - local[..., :d])
    names = ("strain", "stress") if cell.element.elastic else ("gradient", "flux")
    return {
        name: field[..., cell.cases].transpose(*np.argsort(cell.order), d)
        for name, field in zip(names, (strain, stress), strict=True)
    }
