"""The effective thermal expansion, from the solutions for the unit strains.

By reciprocity, C alpha = beta, where beta_i is the mean of beta(x) . strain_i(x). That inherits the solver's
error to first order: it is off by the work of case i's residual on the thermal problem's own solution. So
that solution is approximated by the best sum of the cases' fluctuations, and the work is taken away. With two
phases it is such a sum, which is Levin's formula, and then alpha is as exact as the tensor.

On a mirrored grid, only cases of equal parity have the same fixed values. The expansion along the axes is
then that of the mirrored image, and its shear follows from the mean stresses over the original.
"""

import numpy as np
import torch

from cellsmith.voxels.boundary import MIRROR
from cellsmith.voxels.cell import LabelledCell
from cellsmith.voxels.fields import voxel_strains
from cellsmith.voxels.solver.fixed import reversed_loads
from cellsmith.voxels.solver.solver import Solver

ROUNDING = 10  # times eps and the mean stiffness: a fluctuation with less energy is noise


def _row_strains(cell: LabelledCell, solver: Solver) -> tuple[np.ndarray, np.ndarray]:
    """What each row of the cell adds to the mean strain, [row, case, component], and to the volume."""
    grid = solver.grid
    cases = cell.physics.cases
    index = cell.boundary.padded(cell.index, len(cell.tensors) - 1)[grid.slab]
    sums = grid.device.zeros(cases + 1, cases, len(cell.tensors), dtype=torch.float64)
    for case, load in enumerate(np.eye(cases)):
        for run, strains in voxel_strains(solver, load):
            rows = grid.device.tensor(index[run].astype(np.int64).ravel(), torch.int64)
            sums[case].index_add_(1, rows, strains.flatten(1).double())
            sums[-1, case] += rows.bincount(minlength=len(cell.tensors))
    means = grid.ranks.sum_(sums).permute(2, 0, 1).cpu().numpy() / grid.voxels
    return cell.resisted @ means[:, :-1], means[:, -1, 0]  # the solid follows the other loads rigidly


def _best_weights(energies: np.ndarray, works: np.ndarray, noise: float) -> np.ndarray:
    """Of fluctuations with these products, for a load that does these works on them."""
    values, vectors = np.linalg.eigh(energies)
    kept = vectors[:, values > noise]
    return kept @ (works @ kept / values[values > noise])


def thermal_expansion(cell: LabelledCell, solver: Solver | None) -> np.ndarray:
    """The strain [case] of a free cell for one degree, in the solver's axes. NaN where nothing resists it."""
    if solver is None:
        return np.full(cell.physics.cases, np.nan)
    strains, volumes = _row_strains(cell, solver)
    voigt = np.tensordot(volumes, cell.tensors, 1)
    uniform = np.linalg.solve(voigt, volumes @ cell.thermal)  # an expansion that all share causes no stress
    excess = cell.thermal - cell.tensors @ uniform
    parity = reversed_loads(cell.physics) & (cell.boundary == MIRROR)
    alike = (parity[:, None] == parity).all(-1)
    tensor = cell.resisted @ solver.tensor().cpu().numpy() @ cell.resisted * cell.unit
    stresses = np.einsum("riv,rvw->iw", strains, cell.tensors)
    beta = np.einsum("riv,rv->i", strains, excess)
    noise = ROUNDING * torch.finfo(solver.u.dtype).eps * voigt.max()
    weights = _best_weights(alike * (tensor - stresses - stresses.T + voigt), beta, noise)
    beta -= alike * (tensor - stresses) @ weights
    relations = np.where(alike, tensor, stresses * parity.any(1, keepdims=True))
    expansion = uniform + np.linalg.lstsq(relations, beta)[0]
    return np.where(np.isclose(cell.resisted.diagonal(), 1), expansion, np.nan)
