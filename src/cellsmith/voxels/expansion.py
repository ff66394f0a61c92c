"""The effective thermal expansion, from the solutions u_i for the unit strains and one more solve.

The thermal stresses beta(x) load the nodes with forces b. By reciprocity, C alpha has the entries
mean(beta_i) + b . u_i. That is off by v . r_i, where K v = b and r_i is the residual of u_i. With that term
added, the error is the product of those in v and u_i, so of second order, as the tensor's is.

On a mirrored grid, v has the fixed values of a stretch. The expansion along the axes is then that of the
mirrored image, and its shear follows from the mean stresses over the original.
"""

import itertools

import numpy as np
import torch
from torch import Tensor

from cellsmith.voxels.boundary import MIRROR
from cellsmith.voxels.cell import LabelledCell
from cellsmith.voxels.effective import mean_stresses
from cellsmith.voxels.labels import count_labels, plane_runs
from cellsmith.voxels.result import HomogenizeSettings
from cellsmith.voxels.solver.fixed import reversed_loads
from cellsmith.voxels.solver.solver import Solver

ROUNDING = 1e-12  # of the largest thermal stress: phases that differ by less expand alike
UNSOLVED = "The solve for the thermal expansion reached an error of {:.0e} only."


def _nodal_forces(cell: LabelledCell, solver: Solver, stresses: np.ndarray) -> Tensor:
    """b [1, component, ...], from each row's stress."""
    grid = solver.grid
    element = solver.element
    by_corner = stresses @ element.corner_strain(grid.spacing)
    tables = grid.device.tensor(by_corner.T).unflatten(0, (element.corners, -1))  # [corner, component, row]
    index = cell.boundary.padded(cell.index, len(stresses) - 1)
    forces = solver.operator.field(1)
    for run in plane_runs(grid.slab, grid.shape):
        around = index.take(range(run.start - 1, run.stop), 0, mode="wrap")
        rows = grid.device.tensor(around.astype(np.int64), torch.int64)
        nodes = forces[0, :, run.start - grid.slab.start : run.stop - grid.slab.start]
        for table, corner in zip(tables, itertools.product((0, 1), repeat=grid.dimension), strict=True):
            nodes += table[:, rows.roll(corner, list(range(grid.dimension)))[1:]]
    return forces


def _works(solver: Solver, fields: Tensor, other: Tensor) -> np.ndarray:
    """The product of each field with one other, for a voxel."""
    grid = solver.grid
    sums = [(grid.own(field) * grid.own(other)).sum(dtype=torch.float64) for field in fields]
    return grid.ranks.sum_(torch.stack(sums)).cpu().numpy() / grid.voxels


def _residual_works(solver: Solver, v: Tensor) -> np.ndarray:
    """v . r_i."""
    scratch = solver.cg.work.r
    firsts = range(0, solver.physics.cases, len(scratch))
    return np.concatenate([_works(solver, solver.loads(solver.scale, scratch, first), v) for first in firsts])


def _held_stress(
    cell: LabelledCell, solver: Solver, stresses: np.ndarray, even: np.ndarray, settings: HomogenizeSettings
) -> np.ndarray:
    """C alpha, for thermal stresses whose mean is zero. Only the `even` cases have v's fixed values."""
    size = abs(stresses).max()
    if size <= ROUNDING * abs(cell.thermal).max():
        return np.zeros(len(even))
    b = _nodal_forces(cell, solver, stresses / size)
    v = solver.operator.field(1)
    found = solver.solve_forced(v, b, settings.tolerance, limit=settings.max_iterations)
    if not found.converged.all():
        cell.notes.append(UNSOLVED.format(found.error.max()))
    return size * cell.resisted @ (_works(solver, solver.u, b) + even * _residual_works(solver, v))


def thermal_expansion(cell: LabelledCell, solver: Solver | None, settings: HomogenizeSettings) -> np.ndarray:
    """The strain [case] of a free cell for one degree, in the solver's axes. NaN where nothing resists it."""
    if solver is None:
        return np.full(cell.physics.cases, np.nan)
    rows, volumes = count_labels(cell.index)  # without the islands
    voigt = np.tensordot(volumes, cell.tensors[rows], 1)
    uniform = np.linalg.solve(voigt, volumes @ cell.thermal[rows])  # what all share causes no stress
    parity = reversed_loads(cell.physics) & (cell.boundary == MIRROR)
    even = ~parity.any(1)
    relations = cell.resisted @ solver.tensor().cpu().numpy() @ cell.resisted * cell.unit
    if not even.all():
        alike = (parity[:, None] == parity).all(-1)
        couplings = cell.resisted @ mean_stresses(cell, solver)
        relations = np.where(alike, relations, couplings * ~even[:, None])
    stress = _held_stress(cell, solver, cell.thermal - cell.tensors @ uniform, even, settings)
    expansion = uniform + np.linalg.lstsq(relations, stress)[0]
    return np.where(np.isclose(cell.resisted.diagonal(), 1), expansion, np.nan)
