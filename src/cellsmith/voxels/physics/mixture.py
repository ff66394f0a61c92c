"""Isotropic phases as mixtures of one or two materials, which is how the operator holds them.

Isotropic tensors lie in a plane, so two of them give all others. With those of the extreme Poisson ratios,
no scale is negative.
"""

from typing import NamedTuple

import numpy as np

SAME_RATIO = 1e-12  # phases whose C12 / G differ by less need only one material


class MaterialField(NamedTuple):
    """A voxel of the phase p has the tensor sum_t scales[t, p] materials[t]."""

    materials: list[np.ndarray]  # with a largest entry of 1
    scales: np.ndarray  # [material, phase]


def mix_isotropic(tensors: np.ndarray, unit: float) -> MaterialField:
    """The phases' `tensors` over `unit`. At least one is not void."""
    shear = tensors[:, -1, -1]
    solid = shear > 0
    ratio = tensors[:, 0, 1] / np.where(solid, shear, 1)
    solids = np.flatnonzero(solid)
    low = solids[ratio[solids].argmin()]
    high = solids[ratio[solids].argmax()]
    shares = {low: np.ones_like(shear)}
    if ratio[high] - ratio[low] > SAME_RATIO:
        upper = np.clip((ratio - ratio[low]) / (ratio[high] - ratio[low]), 0, 1)
        shares = {low: 1 - upper, high: upper}
    materials = [tensors[phase] / tensors[phase].max() for phase in shares]
    scales = [share * shear / m[-1, -1] for share, m in zip(shares.values(), materials, strict=True)]
    return MaterialField(materials, np.array(scales) / unit)
