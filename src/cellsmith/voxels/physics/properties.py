"""What follows from an effective tensor, and the bounds that follow from the phases.

Stiffness is Voigt, with engineering shear. In 2D, K is the planar bulk modulus: lambda + mu in plane strain.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from cellsmith.voxels.physics.element import VOIGT, Element

SINGULAR = 1e-13  # eigenvalues below this share of the largest belong to loads that nothing resists


def _element(tensor: np.ndarray, elastic: bool) -> Element:
    return Element({3: 2, 6: 3}[len(tensor)] if elastic else len(tensor), elastic)


def _inverse(tensor: np.ndarray) -> np.ndarray:
    """The inverse, huge in the directions where the tensor is singular."""
    values, vectors = np.linalg.eigh(tensor)
    return vectors / np.maximum(values, SINGULAR * values.max() or 1e-300) @ vectors.T


def _or_zero(moduli: np.ndarray, tensor: np.ndarray) -> np.ndarray:
    return np.where(moduli > max(1e3 * SINGULAR * tensor.max(), 1e-290), moduli, 0.0)


def mean_moduli(tensor: np.ndarray, elastic: bool = True) -> dict[str, float]:
    """K and G, or k, of the tensor's isotropic part: its (Voigt) average over all orientations."""
    d = _element(tensor, elastic).dimension
    if not elastic:
        return {"k": float(np.trace(tensor) / d)}
    bulk = tensor[:d, :d].sum() / d**2
    trace = np.trace(tensor[:d, :d]) + 2 * np.trace(tensor[d:, d:])
    return {"K": float(bulk), "G": float((trace - d * bulk) / (2 * len(tensor) - 2))}


def directional(tensor: np.ndarray, directions: np.ndarray, elastic: bool = True) -> np.ndarray:
    """Young's modulus, or the conductivity n . k n, along unit vectors [..., axis]."""
    if not elastic:
        return np.einsum("...i,ij,...j", directions, tensor, directions)
    stress = np.stack([directions[..., i] * directions[..., j] for i, j in VOIGT[directions.shape[-1]]], -1)
    return _or_zero(1 / np.einsum("...i,ij,...j", stress, _inverse(tensor), stress), tensor)


def constants(tensor: np.ndarray, elastic: bool = True) -> dict[str, float | None]:
    """nu_xy is the contraction along y under a stress along x, and None where x or y has no stiffness."""
    element, result = _element(tensor, elastic), dict[str, float | None]()
    if not elastic:
        result |= {f"k_{i + 1}": float(max(k, 0)) for i, k in enumerate(np.linalg.eigvalsh(tensor)[::-1])}
        return result | mean_moduli(tensor, elastic)
    d, compliance = element.dimension, _inverse(tensor)
    moduli = _or_zero(1 / compliance.diagonal(), tensor)
    for case, name in enumerate(element.names):
        result[f"E_{name[0]}" if case < d else f"G_{name}"] = float(moduli[case])
    for i, j in itertools.permutations(range(d), 2):
        ratio = float(-compliance[i, j] * moduli[i]) if moduli[i] and moduli[j] else None
        result[f"nu_{'xyz'[i]}{'xyz'[j]}"] = ratio
    return result | mean_moduli(tensor)


def _shifted_mean(values: np.ndarray, fractions: np.ndarray, shift: float) -> float:
    """<1 / (v + shift)>^-1 - shift: the Reuss mean for no shift, and the Voigt mean for an infinite one."""
    if shift == np.inf:
        return float(fractions @ values)
    return float(1 / (fractions @ (1 / (values + shift))) - shift) if (values + shift).all() else 0.0


def bounds(
    tensors: Sequence[np.ndarray], fractions: Sequence[float], elastic: bool = True
) -> dict[str, dict[str, float]]:
    """Bounds on K and G, or k, from the phases' isotropic tensors. Those of Hashin and Shtrikman, in
    Walpole's form for any number of phases, hold where the cell's response is isotropic."""
    present = [(mean_moduli(t, elastic), f) for t, f in zip(tensors, fractions, strict=True) if f > 0]
    values = {name: np.array([moduli[name] for moduli, _ in present]) for name in present[0][0]}
    shares, d = np.array([f for _, f in present]), _element(tensors[0], elastic).dimension

    def shifts(reference: dict[str, float]) -> dict[str, float]:
        if not elastic:
            return {"k": (d - 1) * reference["k"]}
        bulk, shear = reference["K"], reference["G"]
        ratio = (d * d * bulk + 2 * (d + 1) * (d - 2) * shear) / (2 * d * (bulk + 2 * shear)) if shear else 0
        return {"K": 2 * (d - 1) / d * shear, "G": shear * ratio}

    kinds = {
        "reuss": dict.fromkeys(values, 0.0),
        "hashin_shtrikman_lower": shifts({name: v.min() for name, v in values.items()}),
        "hashin_shtrikman_upper": shifts({name: v.max() for name, v in values.items()}),
        "voigt": dict.fromkeys(values, np.inf),
    }
    return {
        name: {kind: _shifted_mean(v, shares, shift[name]) for kind, shift in kinds.items()}
        for name, v in values.items()
    }
