"""The effective tensor of a solved cell, in the solver's axes and the phases' units.

A mirrored image is orthotropic: the couplings between loads that the reflections treat differently cancel
among its copies. Over the original alone they do not. There the mean strains G and mean stresses Q of the
load cases give an estimate of the whole tensor, A = G^-1 Q, which is exact for a uniform material of any
anisotropy. The result has the mirrored image's entries, and A's couplings. But where a phase is itself
oblique, its reflections are twins that the sample lacks, and the result is A.
"""

import numpy as np
import torch

from cellsmith.voxels.boundary import MIRROR
from cellsmith.voxels.cell import LabelledCell
from cellsmith.voxels.solver.fixed import reversed_loads
from cellsmith.voxels.solver.solver import Solver

REUSS_SHARE = 0.5  # a tensor under this share of the Reuss bound is impossible, however coarse the grid
LEAST_SHARE = 0.05  # of its mirrored stiffness, which every load keeps where there is no such bound
SINGULAR = 1e-12  # eigenvalues below this share of the largest are rounding
OBLIQUE = 1e-4  # of a phase's largest entry; smaller couplings change the others by their square
ESTIMATED = "The couplings that mirroring erases are estimates, from the mean fields over the image."
TWINNED = (
    "Mirroring twins the phases that lie oblique to the axes, so the whole tensor is an estimate, from the"
    " mean fields over the image."
)
TOO_OBLIQUE = (
    "The image is so anisotropic along oblique axes that the mirrored image's entries cannot hold with its"
    " couplings, so {}; a crop along the material's own axes is more exact."
)


def _first_moments(forces: torch.Tensor, first_plane: int) -> torch.Tensor:
    """Of forces [case, component, x, ...], as [case, component, axis], in voxels."""
    axes = range(2, forces.ndim)
    moments = []
    for axis in axes:
        on_planes = forces.sum([other for other in axes if other != axis]).double()
        start = first_plane if axis == axes[0] else 0
        places = torch.arange(start, start + forces.shape[axis], dtype=torch.float64, device=forces.device)
        moments.append(on_planes @ places)
    return torch.stack(moments, -1)


def mean_stresses(cell: LabelledCell, solver: Solver) -> np.ndarray:
    """[case, component]: the moments of the forces that hold the faces."""
    grid = solver.grid
    scratch = solver.cg.work.r
    moments = []
    for first in range(0, cell.physics.cases, len(scratch)):
        loads = solver.loads(solver.scale, scratch, first)
        moments.append(_first_moments(grid.own(loads), grid.slab.start))
    total = grid.ranks.sum_(torch.cat(moments)).cpu().numpy() * grid.spacing
    return -np.einsum("cia,via->cv", total, cell.physics.unit_loads) * cell.unit / grid.voxels


def _face_weights(solid: np.ndarray) -> np.ndarray:
    """Those of a face's nodes in a mean over its solid part."""
    weights = solid / max(np.count_nonzero(solid), 1)
    for axis in range(solid.ndim):
        padded = np.insert(weights, weights.shape[axis], 0, axis)
        weights = (padded + np.roll(padded, 1, axis)) / 2
    return weights


def _face_mean(cell: LabelledCell, solver: Solver, axis: int, end: int) -> torch.Tensor:
    """This rank's part in the mean of u [case, component] over the first (0) or last (-1) face."""
    grid = solver.grid
    weights = _face_weights(cell.solid[np.moveaxis(cell.index, axis, 0)[end]])
    if axis > 0:
        weights = weights[grid.slab]
    elif end % grid.ranks.size != grid.ranks.rank:
        weights *= 0
    face = grid.own(solver.u).select(2 + axis, end).double()
    return torch.tensordot(face, grid.device.tensor(weights, torch.float64), weights.ndim)


def _mean_strains(cell: LabelledCell, solver: Solver) -> np.ndarray:
    """[case, component], from how opposite faces move. Void on a face is taken to move with the solid."""
    grid = solver.grid
    axes = range(grid.dimension)
    rises = torch.stack([_face_mean(cell, solver, a, -1) - _face_mean(cell, solver, a, 0) for a in axes], -1)
    gradients = grid.ranks.sum_(rises).cpu().numpy() / np.multiply(grid.image_shape, grid.spacing)
    return np.eye(cell.physics.cases) + np.einsum("cia,via->cv", gradients, cell.physics.gradient)


def _least_ratio(tensor: np.ndarray, reference: np.ndarray) -> float:
    """Of a load's energies in the two, over all loads."""
    values, vectors = np.linalg.eigh(reference)
    whitening = vectors / np.sqrt(np.maximum(values, SINGULAR * values.max()))
    return float(np.linalg.eigvalsh(whitening.T @ tensor @ whitening)[0])


def _joined(
    cell: LabelledCell, mirrored: np.ndarray, couplings: np.ndarray, estimate: np.ndarray
) -> np.ndarray:
    """Where the two would be too soft together, the less certain gives way."""
    if not cell.has_void:  # so the mean strains are exact
        reuss = np.linalg.inv(np.tensordot(cell.shares, np.linalg.inv(cell.tensors[:-1]), 1))
        if _least_ratio(mirrored + couplings, reuss) >= REUSS_SHARE:
            return mirrored + couplings
        if _least_ratio(estimate, reuss) >= REUSS_SHARE:
            cell.notes.append(TOO_OBLIQUE.format("the whole tensor is the mean fields' estimate"))
            return estimate
    loss = -_least_ratio(couplings, mirrored)
    share = (1 - LEAST_SHARE) / max(loss, 1 - LEAST_SHARE)
    if share < 1:
        cell.notes.append(TOO_OBLIQUE.format(f"the couplings are cut to {share:.0%}"))
    return mirrored + share * couplings


def _surviving(cell: LabelledCell) -> np.ndarray:
    """The entries that reflections keep."""
    parity = reversed_loads(cell.physics)
    return (parity[:, None] == parity).all(-1)


def _has_oblique_phase(cell: LabelledCell) -> bool:
    couplings = abs(cell.tensors[:, ~_surviving(cell)]).max(1)
    return bool((couplings > OBLIQUE * cell.tensors.max((1, 2))).any())


def _with_couplings(cell: LabelledCell, solver: Solver, energies: np.ndarray) -> np.ndarray:
    cases = np.flatnonzero(cell.resisted.any(1))
    block = np.ix_(cases, cases)
    survives = _surviving(cell)[block]
    mirrored = survives * energies[block]
    stresses = np.where(survives, mirrored, mean_stresses(cell, solver)[block])  # energies are more exact
    estimate = np.linalg.lstsq(_mean_strains(cell, solver)[block], stresses)[0]
    estimate = (estimate + estimate.T) / 2
    tensor = np.zeros_like(energies)
    if _has_oblique_phase(cell) and _least_ratio(estimate, mirrored) >= LEAST_SHARE:
        cell.notes.append(TWINNED)
        tensor[block] = estimate
    else:
        cell.notes.append(ESTIMATED)
        tensor[block] = _joined(cell, mirrored, np.where(survives, 0, estimate), estimate)
    return tensor


def effective_tensor(cell: LabelledCell, solver: Solver | None) -> np.ndarray:
    """Every rank must ask. Without a solver, nothing resists any load."""
    if solver is None:
        return np.zeros_like(cell.resisted)
    tensor = cell.resisted @ solver.tensor().cpu().numpy() @ cell.resisted * cell.unit
    if cell.boundary == MIRROR and tensor.any():
        tensor = _with_couplings(cell, solver, tensor)
    return (tensor + tensor.T) / 2
