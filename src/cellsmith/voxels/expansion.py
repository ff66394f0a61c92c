"""The effective thermal stress, from the solutions for the unit strains.

By reciprocity, beta_i is the mean of beta(x) . strain_i(x). That inherits the solver's error to first order:
it is off by the work of the residual of case i on the thermal problem's own solution. So that solution is
approximated by the best sum of the cases' fluctuations, and the work taken away. With two phases it is such a
sum, which is Levin's formula, and then beta is as exact as the tensor.
"""

import numpy as np
import torch

from cellsmith.voxels.cell import LabelledCell
from cellsmith.voxels.fields import voxel_strains
from cellsmith.voxels.solver.solver import Solver

ROUNDING = 100  # times eps and the mean stiffness: a fluctuation with less energy is noise


def _row_strains(cell: LabelledCell, solver: Solver) -> tuple[np.ndarray, np.ndarray]:
    """What each row of the cell adds to the mean strain, [row, case, component], and to the volume."""
    grid = solver.grid
    cases = cell.physics.cases
    index = cell.boundary.padded(cell.index, len(cell.tensors) - 1)[grid.slab]
    sums = grid.device.zeros(cases, cases, len(cell.tensors), dtype=torch.float64)
    for case, load in enumerate(np.eye(cases)):
        for run, strains in voxel_strains(solver, load):
            rows = grid.device.tensor(index[run].astype(np.int32).ravel(), torch.int32)
            sums[case].index_add_(1, rows, strains.flatten(1).double())
    strains = grid.ranks.sum_(sums).permute(2, 0, 1).cpu().numpy() / grid.voxels
    volumes = np.bincount(cell.index.ravel(), minlength=len(cell.tensors)) / grid.voxels
    return cell.resisted @ strains, volumes  # the solid follows the other loads rigidly


def effective_thermal_stress(cell: LabelledCell, solver: Solver | None) -> np.ndarray:
    """beta [case], in the solver's axes and the phases' units."""
    if solver is None:
        return np.zeros(cell.physics.cases)
    strains, volumes = _row_strains(cell, solver)
    tensor = cell.resisted @ solver.tensor().cpu().numpy() @ cell.resisted * cell.unit
    stresses = np.einsum("riv,rvw->iw", strains, cell.tensors)
    thermal = np.einsum("riv,rv->i", strains, cell.thermal)
    voigt = np.tensordot(volumes, cell.tensors, 1)
    energies, fluctuations = np.linalg.eigh(tensor - stresses - stresses.T + voigt)
    kept = energies > ROUNDING * torch.finfo(solver.u.dtype).eps * voigt.max()
    works = (thermal - volumes @ cell.thermal) @ fluctuations
    weights = fluctuations[:, kept] @ (works[kept] / energies[kept])
    return thermal - (tensor - stresses) @ weights
