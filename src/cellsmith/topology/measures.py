"""How far a tensor is from a target, from isotropy and from the bounds. Tensors are Voigt matrices."""

import numpy as np

from cellsmith.voxels.physics.physics import Physics

MODULI = {"bulk": "K", "shear": "G", "conductivity": "k"}


def mandel(physics: Physics) -> np.ndarray:
    """Factors that turn a Voigt matrix into one whose plain norm is the tensor's."""
    rows = np.array([np.sqrt(len(set(name))) for name in physics.names])
    return np.outer(rows, rows)


def relative_error(physics: Physics, tensor: np.ndarray, target: np.ndarray) -> float:
    """|C - C*| / |C*|."""
    factors = mandel(physics)
    return float(np.linalg.norm(factors * (tensor - target)) / np.linalg.norm(factors * target))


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
