"""A cell's phases as multiples of few materials, which is how the operator holds them.

Phases that are multiples of one or two materials are *mixed* from those. Isotropic tensors lie in a plane, so
two of them give all others; with those of the extreme Poisson ratios, no scale is negative. That is exact
only for an element whose matrix is linear in C. All other phases are *indexed*: each has its own material.
"""

from typing import NamedTuple

import numpy as np

from cellsmith.voxels.physics.physics import Physics

MOST_MIXED = 2  # materials; each costs every voxel as much as the first
SAME_RATIO = 1e-12  # phases whose C12 / G differ by less need only one material
COMPARED_BITS = 36  # of an entry, so that rounding does not tell multiples of a tensor apart


class MaterialField(NamedTuple):
    """The phase p has sum_t scales[t, p] materials[t], or else scales[0, p] materials[picks[p]]."""

    materials: np.ndarray  # with a largest entry of 1
    scales: np.ndarray  # [term, phase]
    picks: np.ndarray | None = None  # [phase], where they are indexed


def mix_isotropic(tensors: np.ndarray) -> MaterialField:
    """At least one of the phases is not void."""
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
    return MaterialField(np.array(materials), np.array(scales))


def material_field(physics: Physics, tensors: np.ndarray, hybrid: bool) -> MaterialField:
    """The cheapest one that gives each phase its own element matrix. At least one is not void."""
    if not hybrid and physics.is_isotropic(tensors):
        return mix_isotropic(tensors)
    sizes = tensors.max((1, 2))
    solid = sizes > 0
    shapes = tensors[solid] / sizes[solid, None, None]
    mantissas, exponents = np.frexp(shapes)
    rounded = np.ldexp(np.rint(np.ldexp(mantissas, COMPARED_BITS)), exponents) + 0.0  # which makes -0 into 0
    keys = np.ascontiguousarray(rounded).reshape(len(shapes), -1).view(f"V{rounded[0].nbytes}")
    _, firsts, numbers = np.unique(keys[:, 0], return_index=True, return_inverse=True)
    index = np.zeros(len(tensors), np.int32)
    index[solid] = numbers
    if len(firsts) > MOST_MIXED:
        return MaterialField(shapes[firsts], sizes[None], index)
    scales = [np.where(index == number, sizes, 0) for number in range(len(firsts))]
    return MaterialField(shapes[firsts], np.array(scales))
