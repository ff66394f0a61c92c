"""Local fields under one macroscopic load, as means over each voxel."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch

from cellsmith.core.errors import InputError
from cellsmith.voxels.cell import LabelledCell
from cellsmith.voxels.labels import cached_runs, plane_runs
from cellsmith.voxels.physics.physics import Physics
from cellsmith.voxels.solver.solver import Solver
from cellsmith.voxels.solver.stencil import butterflies


def as_load(load: object, physics: Physics) -> np.ndarray:
    """A case's name, or the macroscopic Voigt strain or temperature gradient."""
    numbers = load
    if isinstance(load, str):
        name = "".join(sorted(load.strip().lower()))
        if name in physics.names:
            return np.eye(physics.cases)[physics.names.index(name)]
        numbers = load.replace(",", " ").split()
    try:
        values = np.array(numbers, float)
    except (TypeError, ValueError):
        values = np.zeros(0)
    if values.shape != (physics.cases,) or not np.isfinite(values).all():
        names = ", ".join(physics.names)
        raise InputError(f"the load must be one of {names}, or {physics.cases} numbers; got {load}")
    return values


def _corners(u: torch.Tensor) -> list[torch.Tensor]:
    """The values at each corner of the voxels, from u [component, planes + 1, ...]."""
    for axis in range(2, u.ndim):
        beyond = u.narrow(axis, 0, 1)
        u = torch.cat([u, beyond], axis)
    corners = [u]
    for axis in range(1, u.ndim):
        voxels = u.shape[axis] - 1
        corners = [nodes.narrow(axis, side, voxels) for nodes, side in itertools.product(corners, (0, 1))]
    return corners


def voxel_strains(solver: Solver, load: np.ndarray) -> Iterator[tuple[slice, torch.Tensor]]:
    """Runs of this rank's planes, each with its strain [case, x, ...]."""
    grid = solver.grid
    weights = grid.device.tensor(load)
    macroscopic = weights.view(-1, *[1] * grid.dimension)
    mean_strain = grid.device.tensor(solver.element.strain(grid.spacing))
    for run in plane_runs(slice(0, grid.owned), grid.shape):
        planes = grid.stored_plane(torch.arange(run.start, run.stop + 1, device=weights.device))
        u = torch.tensordot(weights, solver.u.index_select(2, planes), 1)
        modes = butterflies(_corners(u))
        yield run, torch.tensordot(mean_strain, torch.cat(modes), 1) + macroscopic


def _response(cell: LabelledCell, strain: np.ndarray) -> np.ndarray:
    """The stress or flux [x, ..., case], from the entries that some phase has."""
    tensors = cell.physics.response_sign * cell.tensors
    entries = np.argwhere(tensors.any(0))
    response = np.zeros_like(strain)
    for run in cached_runs(cell.index):
        index = cell.index[run].astype(np.intp)
        for i, j in entries:
            response[run, ..., i] += tensors[:, i, j][index] * strain[run, ..., j]
    return response


def local_fields(cell: LabelledCell, solver: Solver | None, load: np.ndarray) -> dict[str, np.ndarray]:
    """Strain and stress, or gradient and flux, as [x, y, z, component]: whole on rank 0, and 0 in void."""
    arranged = np.zeros_like(load)
    arranged[cell.cases] = load
    arranged *= cell.resisted.any(1)  # the solid follows the other loads rigidly
    if solver is None:
        slabs = [np.zeros((len(load), *cell.index.shape))]
    else:
        runs = [strains.cpu().numpy() for _, strains in voxel_strains(solver, arranged)]
        slabs = solver.grid.ranks.gather(np.concatenate(runs, 1))
        del runs
    if not slabs:
        return {}
    strain = np.moveaxis(slabs[0] if len(slabs) == 1 else np.concatenate(slabs, 1), 0, -1)
    strain = strain[tuple(map(slice, cell.index.shape))]  # a mirrored grid has one more layer
    for run in plane_runs(slice(0, len(strain)), cell.index.shape):
        strain[run] *= cell.solid[cell.index[run]][..., None]
    fields = (strain, _response(cell, strain))
    users_axes = (*np.argsort(cell.order), cell.physics.dimension)
    arrays = [field[..., cell.cases].transpose(users_axes) for field in fields]
    return dict(zip(cell.physics.field_names, arrays, strict=True))
