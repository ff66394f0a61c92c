"""The error of the grid: its estimate from one solve, and its removal with two.

An element's energy in its higher modes, those beyond a uniform strain, falls as its error does: with h^2 where
the fields are smooth, and more slowly at re-entrant corners and at the steps of a staircase. So that energy
measures the error, and its fall from one grid to the next gives the rate of convergence.
"""

import numpy as np

from cellsmith.voxels.physics.physics import Physics

SINGULAR = 1e-9  # eigenvalues below this share of the largest belong to loads that nothing resists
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
