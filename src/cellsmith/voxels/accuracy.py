"""The error of the grid: its estimate from one solve, and its removal with two.

An element's energy in its higher modes, those beyond a uniform strain, falls as its error does: with h^2
where the fields are smooth, and more slowly at re-entrant corners and at the steps of a staircase. So that
energy measures the error, and its fall from one grid to the next gives the rate of convergence.
"""

import numpy as np

from cellsmith.voxels.answer import Answer
from cellsmith.voxels.geometry.levels import block_means
from cellsmith.voxels.physics.physics import Physics
from cellsmith.voxels.solver.cg import Convergence

SINGULAR = 1e-9  # eigenvalues below this share of the largest belong to loads that nothing resists
FALLS = (2, 4)  # of the error from grid to grid: at first order, and at second
ERROR_OVER_SHARE = 3.5
MOST_CHANGE = 4  # of a mode's stiffness between two grids, that is still taken for a trend


def mandel_norm(tensor: np.ndarray, physics: Physics) -> float:
    """The norm that does not depend on the axes."""
    weights = np.sqrt(physics.gradient.sum((1, 2)))
    return float(np.linalg.norm(tensor * np.outer(weights, weights)))


def relative_size(part: np.ndarray, tensor: np.ndarray, physics: Physics) -> float:
    whole = mandel_norm(tensor, physics)
    return mandel_norm(part, physics) / whole if whole else 0.0


def extrapolated(coarse: np.ndarray, fine: np.ndarray, fall: float) -> np.ndarray:
    """The limit of tensors whose error falls by this factor from grid to grid.

    It extrapolates the logarithm of each mode's stiffness, so the tensor stays positive.
    """
    values, vectors = np.linalg.eigh(fine)
    resisted = values > SINGULAR * values.max()
    root = vectors[:, resisted] * np.sqrt(values[resisted])
    whitening = root / values[resisted]
    changes, modes = np.linalg.eigh(whitening.T @ coarse @ whitening)
    factors = np.clip(changes, 1 / MOST_CHANGE, MOST_CHANGE) ** (-1 / (fall - 1))
    limit = root @ modes * factors @ (root @ modes).T
    return (limit + limit.T) / 2


def grid_error(answer: Answer, physics: Physics) -> float:
    """Relative, in the Mandel norm."""
    share = relative_size(np.diag(answer.higher), np.diag(answer.tensor.diagonal()), physics)
    return max(ERROR_OVER_SHARE * share, relative_size(answer.on_contacts, answer.tensor, physics))


def refined(coarse: Answer, fine: Answer, shape: tuple[int, ...], physics: Physics) -> tuple[Answer, float]:
    """The extrapolated answer, with the finer grid's fields as means over the coarser's, and its error."""
    fall = float(np.clip(coarse.higher.sum() / (fine.higher.sum() or 1), *FALLS))
    tensor = extrapolated(coarse.tensor, fine.tensor, fall)
    expansion = fine.expansion
    if expansion is not None and coarse.expansion is not None:
        expansion = expansion + np.nan_to_num(expansion - coarse.expansion) / (fall - 1)
    convergence = Convergence(
        iterations=coarse.convergence.iterations + fine.convergence.iterations,
        error=np.maximum(coarse.convergence.error, fine.convergence.error),
        converged=coarse.convergence.converged & fine.convergence.converged,
    )
    fields = {name: block_means(field, shape) for name, field in fine.fields.items()}
    answer = fine._replace(
        tensor=tensor, expansion=expansion, convergence=convergence, fields=fields, fractions=coarse.fractions
    )
    return answer, max(relative_size(tensor - fine.tensor, tensor, physics), grid_error(fine, physics))
