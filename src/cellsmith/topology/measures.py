"""How far a tensor is from a target, from isotropy and from the bounds. Tensors are Voigt matrices."""

import numpy as np

from cellsmith.core import voigt
from cellsmith.voxels.physics.physics import Physics

MODULI = {"bulk": "K", "shear": "G", "conductivity": "k"}
AZIMUTHS = {2: 360, 3: 48}  # of the directions in a mean, over half a turn; in 3D, with as many heights
SOFTEST = 1e-12  # of the largest entry; gives a cell that has fallen apart a compliance
HALVINGS = 40  # of the range in which a volume is sought


def mandel(physics: Physics) -> np.ndarray:
    """Factors that turn a Voigt matrix into one whose plain norm is the tensor's."""
    rows = np.array([np.sqrt(len(set(name))) for name in physics.names])
    return np.outer(rows, rows)


def whitening(target: np.ndarray) -> np.ndarray:
    """W with W C* W^T = 1."""
    return np.linalg.inv(np.linalg.cholesky(target))


def mode_error(tensor: np.ndarray, target: np.ndarray) -> float:
    """The worst relative error of the energy under any load: the largest |eigenvalue of C*^-1 C, less 1|."""
    white = whitening(target)
    return float(abs(np.linalg.eigvalsh(white @ tensor @ white.T) - 1).max())


def nearest_isotropic(physics: Physics, tensor: np.ndarray) -> np.ndarray:
    moduli = physics.mean_moduli(tensor)
    return np.sum([moduli[name] * part for name, part in physics.isotropic_parts().items()], axis=0)


def _modulus_table(physics: Physics, name: str) -> np.ndarray:
    """T with modulus = sum_ij T_ij C_ij, for the mean K, G or k."""
    units = np.eye(physics.cases**2).reshape(-1, physics.cases, physics.cases)
    return np.reshape([physics.mean_moduli(unit)[name] for unit in units], units.shape[1:])


def anisotropy_table(physics: Physics) -> np.ndarray:
    """A with A vec(C) = C less its isotropic part, in the Mandel norm."""
    parts = physics.isotropic_parts()
    projector = sum(np.outer(part, _modulus_table(physics, name)) for name, part in parts.items())
    return mandel(physics).reshape(-1, 1) * (np.eye(physics.cases**2) - projector)


def anisotropy(physics: Physics, tensor: np.ndarray) -> float:
    """The distance from the tensor's own isotropic part, over its norm."""
    distance = np.linalg.norm(anisotropy_table(physics) @ tensor.ravel())
    return float(distance / np.linalg.norm(mandel(physics) * tensor))


def upper_bounds(physics: Physics, solid: np.ndarray, volume: float) -> dict[str, float]:
    """Hashin and Shtrikman's, with void. They hold for the mean moduli of anisotropic cells too."""
    found = physics.bounds([solid, 0 * solid], [volume, 1 - volume])
    return {name: kinds["hashin_shtrikman_upper"] for name, kinds in found.items()}


def energy_ratios(tensor: np.ndarray, solid: np.ndarray) -> np.ndarray:
    """A tensor's energy over the solid's, for loads among which are those with the least and the most."""
    return np.linalg.eigvals(np.linalg.solve(solid, tensor)).real


def least_volume(physics: Physics, solid: np.ndarray, tensor: np.ndarray) -> float:
    """The solid fraction under which the tensor would exceed Hashin and Shtrikman's bounds, or Voigt's."""
    moduli = physics.mean_moduli(tensor)
    low = min(float(energy_ratios(tensor, solid).max()), 1.0)
    high = 1.0
    for _ in range(HALVINGS):
        middle = (low + high) / 2
        limits = upper_bounds(physics, solid, middle)
        if all(moduli[name] <= limits[name] for name in moduli):
            high = middle
        else:
            low = middle
    return high


def poisson_quadrature(dimension: int) -> tuple[np.ndarray, np.ndarray]:
    """Tables A and B [direction, entry], with which the mean Poisson ratio is -sum (A vec S) / (B vec S).

    For a pull along each direction, B gives the strain along it. A gives the mean strain across it, times the
    direction's weight.
    """
    count = AZIMUTHS[dimension]
    heights, weights = np.polynomial.legendre.leggauss(count if dimension == 3 else 1)
    angles = np.pi * np.arange(count) / count
    radii = np.sqrt(1 - heights**2)
    axes = [
        np.outer(radii, np.cos(angles)),
        np.outer(radii, np.sin(angles)),
        np.outer(heights, np.ones(count)),
    ]
    pairs = voigt.PAIRS[dimension]
    pulls = np.stack([(axes[i] * axes[j]).ravel() for i, j in pairs], 1)
    sideways = (np.array([float(i == j) for i, j in pairs]) - pulls) / (dimension - 1)
    shares = weights.repeat(count) / (2 * count)
    across = np.einsum("d,di,dj->dij", shares, sideways, pulls)
    along = np.einsum("di,dj->dij", pulls, pulls)
    return across.reshape(len(pulls), -1), along.reshape(len(pulls), -1)


def mean_poisson(physics: Physics, tensor: np.ndarray) -> float:
    """Over all directions of the pull, and all across it."""
    across, along = poisson_quadrature(physics.dimension)
    compliance = np.linalg.inv(tensor + SOFTEST * (tensor.max() or 1) * np.eye(len(tensor))).ravel()
    return float(-(across @ compliance / (along @ compliance)).sum())
