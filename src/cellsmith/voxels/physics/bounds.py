"""The means of tensors [phase, case, case] that bound a cell's, and the reference materials for them."""

from collections.abc import Mapping

import numpy as np


def shifted_mean(tensors: np.ndarray, shares: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """<(C + shift)^-1>^-1 - shift, which without a shift is the Reuss mean."""
    shifted = tensors + shift
    if not shifted[:, 0, 0].all():
        return np.zeros_like(shift)
    return np.linalg.inv(np.tensordot(shares, np.linalg.inv(shifted), 1)) - shift


def enclosing_moduli(tensors: np.ndarray, parts: Mapping[str, np.ndarray]) -> list[dict[str, float]]:
    """Of isotropic materials below and above all phases: for isotropic and cubic ones, the nearest.

    An isotropic tensor is the sum of the `parts` times its moduli.
    """
    # In this basis the parts add up to the identity, so each projects on the strains that it resists.
    basis = np.linalg.inv(np.linalg.cholesky(np.sum(list(parts.values()), axis=0)))
    scaled = basis @ tensors @ basis.T
    spaces = []
    for part in parts.values():
        values, vectors = np.linalg.eigh(basis @ part @ basis.T)
        spaces.append(vectors[:, values > 0.5])
    ranges = [np.linalg.eigvalsh(space.T @ scaled @ space) for space in spaces]
    enclosing = []
    for extreme in (np.min, np.max):
        moduli = np.array([extreme(values) for values in ranges])
        if moduli.all():  # a phase that couples the spaces reaches further
            roots = np.hstack([space / np.sqrt(m) for space, m in zip(spaces, moduli, strict=True)])
            moduli *= extreme(np.linalg.eigvalsh(roots.T @ scaled @ roots))
        enclosing.append(dict(zip(parts, moduli.tolist(), strict=True)))
    return enclosing
