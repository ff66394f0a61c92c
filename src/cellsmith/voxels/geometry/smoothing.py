"""The smooth boundary that an image's voxels sample, as fractions on its own grid and on one twice as fine.

A voxel on a boundary is shared between its own label and its *rival*, the neighbouring label that weighs
most around it. The boundary is where the two weigh the same under a smoothing kernel. The kernel has no
second moment, so it does not shrink what is curved. Each label then grows or shrinks evenly, to the volume
that it has in the image.

A sampled slope shows as steps one voxel high. Smoothing acts only along the axes of the steps nearby, so flat
faces, and the edges where they meet, stay as they are.
"""

import itertools
from functools import cache
from typing import NamedTuple

import numpy as np

from cellsmith.voxels.boundary import Boundary
from cellsmith.voxels.geometry.levels import LEAST_SLOPE, ramp
from cellsmith.voxels.geometry.mixed import MixedImage, Mixtures, mixed_image, split

WIDTH = 1.2  # of the kernel, in voxels: less leaves ripples on sheets, and more blurs the joints of struts
RADIUS = 4.2  # where it is cut off
STEP_REACH = 2  # voxels from a step, up to which the boundary is smoothed
MARGIN = max(int(RADIUS), STEP_REACH + 2)
DEEPEST = 3  # in fine voxels; the depth that the slope suggests means nothing beyond
VOXELS_AT_ONCE = 4096  # their neighbourhoods then stay in the cache
VOLUME_TOLERANCE = 1e-7  # of the gradient of the scaled problem, in the optimizer's sense


def _corners(dimension: int) -> np.ndarray:
    """[child, axis]: where each of a voxel's children lies in it, as 0 or 1."""
    return np.array(list(itertools.product((0, 1), repeat=dimension)))


class _Kernel(NamedTuple):
    offsets: np.ndarray  # [neighbour, axis]
    centre: np.ndarray  # [neighbour]: the weights at the voxel's centre
    children: np.ndarray  # [neighbour, 1 + axis, child]: the weights at its children's, and their gradients


@cache
def _kernel(smoothed: tuple[bool, ...]) -> _Kernel:
    """(1 + d / 2 - r^2 / 2) exp(-r^2 / 2) along the d axes that are `smoothed`, with r in widths."""
    reach = range(-int(RADIUS), int(RADIUS) + 1)
    offsets = np.array(list(itertools.product(*(reach if along else [0] for along in smoothed))))
    offsets = offsets[np.linalg.norm(offsets, axis=1) <= RADIUS]
    children = (_corners(len(smoothed)) - 0.5) / 2 * smoothed
    apart = (children.T - offsets[..., None]) / WIDTH
    half_square = np.square(apart).sum(1, keepdims=True) / 2
    gaussian = np.exp(-half_square)
    weights = (1 + sum(smoothed) / 2 - half_square) * gaussian
    gradients = -apart / WIDTH * (weights + gaussian) / 2  # per fine voxel
    centre = np.exp(-np.square(offsets / WIDTH).sum(1) / 2)
    return _Kernel(
        offsets, centre.astype(np.float32), np.concatenate([weights, gradients], 1).astype(np.float32)
    )


def _near_steps(padded: np.ndarray) -> np.ndarray:
    """[axis, x, ...]: whether a step nearby rises or runs along each axis."""
    near = np.zeros((padded.ndim, *padded.shape), bool)
    for up, along in itertools.permutations(range(padded.ndim), 2):
        differs = padded != np.roll(padded, -1, up)  # from the voxel above
        for side, rise in itertools.product((-1, 1), repeat=2):
            beside = np.roll(differs, side, along)
            # The boundary goes on one voxel higher or lower, and not at the same height.
            steps = differs & ~beside & np.roll(beside, rise, up)
            steps |= np.roll(steps, 1, up)
            near[up] |= steps
            near[along] |= steps
    for axis, _ in itertools.product(range(1, near.ndim), range(STEP_REACH)):
        near |= np.roll(near, 1, axis) | np.roll(near, -1, axis)
    return near


class _Border(NamedTuple):
    """The voxels in which the boundary may move."""

    places: np.ndarray  # [voxel, axis]
    labels: np.ndarray  # [voxel, 2]: its own and its rival
    depths: np.ndarray  # [voxel, child]: below the boundary of its own label, in fine voxels


def _rebuild(padded: np.ndarray, places: np.ndarray, kernel: _Kernel) -> _Border:
    flat = np.ravel_multi_index(tuple(places.T + MARGIN), padded.shape)
    around = padded.take(flat[:, None] + kernel.offsets @ np.array(padded.strides) // padded.itemsize)
    own = padded.take(flat)[:, None]
    beside = around[:, abs(kernel.offsets).sum(1) == 1]
    weights = np.stack([(around == label[:, None]) @ kernel.centre for label in beside.T], 1)
    rival = np.take_along_axis(beside, np.where(beside == own, -1, weights).argmax(1, keepdims=True), 1)
    lead = np.tensordot(np.subtract(around == own, around == rival, dtype=np.float32), kernel.children, 1)
    slope = np.maximum(np.linalg.norm(lead[:, 1:], axis=1), LEAST_SLOPE)
    depths = np.clip(lead[:, 0] / slope, -DEEPEST, DEEPEST)
    depths -= np.minimum(depths.mean(1, keepdims=True), 0)  # its centre was sampled, so it keeps its label
    return _Border(places, np.concatenate([own, rival], 1), depths)


def _border(labels: np.ndarray, boundary: Boundary) -> _Border:
    dimension = labels.ndim
    beyond = [boundary.image(np.arange(-MARGIN, count + MARGIN), count) for count in labels.shape]
    padded = np.ascontiguousarray(labels[np.ix_(*beyond)])
    inside = (slice(MARGIN, -MARGIN),) * dimension
    near = _near_steps(padded)
    movable = np.zeros(padded.shape, bool)
    for axis, side in itertools.product(range(dimension), (-1, 1)):
        movable |= near[axis] & (padded != np.roll(padded, side, axis))
    places = np.argwhere(movable[inside])
    axes = near[:, *(places.T + MARGIN)].T
    parts = [_rebuild(padded, places[:0], _kernel((True,) * dimension))]
    for smoothed in itertools.product((False, True), repeat=dimension):
        chosen = places[(axes == smoothed).all(1)]
        for first in range(0, len(chosen), VOXELS_AT_ONCE):
            parts.append(_rebuild(padded, chosen[first : first + VOXELS_AT_ONCE], _kernel(smoothed)))
    return _Border(*map(np.concatenate, zip(*parts, strict=True)))


def _grown_depths(border: _Border) -> np.ndarray:
    """[voxel, child], when each label has grown by the depth that gives it its volume back.

    The labels' gains in volume are the gradient of a convex function of their growths.
    """
    from scipy.optimize import minimize  # slow to import

    values, pairs = np.unique(border.labels, return_inverse=True)
    own, rival = pairs.reshape(-1, 2).T
    scale = np.bincount(pairs.ravel()) ** -0.5  # evens out the curvature

    def depths(scaled: np.ndarray) -> np.ndarray:
        growth = scale * scaled
        return border.depths + (growth[own] - growth[rival])[:, None]

    def potential(scaled: np.ndarray) -> tuple[float, np.ndarray]:
        depth = depths(scaled)
        lost = ramp(-depth)
        voxels = lost.mean(1)
        gains = np.bincount(rival, voxels, len(values)) - np.bincount(own, voxels, len(values))
        return (lost * (0.5 - depth - lost / 2)).mean(1).sum(), scale * gains

    options = {"gtol": VOLUME_TOLERANCE, "ftol": 0}
    found = minimize(potential, np.zeros(len(values)), jac=True, method="L-BFGS-B", options=options)
    return depths(found.x)


def _children(places: np.ndarray) -> np.ndarray:
    """The places [child, axis] on the finer grid, voxel by voxel."""
    dimension = places.shape[1]
    return (2 * places[:, None] + _corners(dimension)).reshape(-1, dimension)


def _shared(labels: np.ndarray, places: np.ndarray, pairs: np.ndarray, own: np.ndarray) -> MixedImage:
    flat = np.ravel_multi_index(tuple(places.T), labels.shape)
    return mixed_image(labels, flat, Mixtures(pairs, np.stack([own, 1 - own], 1)))


def smoothed(labels: np.ndarray, boundary: Boundary) -> tuple[MixedImage, MixedImage] | None:
    """On the image's grid and on the finer one. None if the image has only flat faces."""
    border = _border(labels, boundary)
    if not len(border.places):
        return None
    own = ramp(_grown_depths(border))
    coarse = _shared(labels, border.places, border.labels, own.mean(1))
    pairs = border.labels.repeat(own.shape[1], 0)
    return coarse, _shared(split(labels), _children(border.places), pairs, own.ravel())


def solid_depths(solid: np.ndarray, boundary: Boundary, fine: bool) -> np.ndarray | None:
    """How far each voxel's centre, or each `fine` voxel's, lies inside a mask's smooth boundary, in steps.

    Where the boundary does not move, that is 1 or -1. None if the mask has only flat faces.
    """
    border = _border(solid.view(np.uint8), boundary)
    if not len(border.places):
        return None
    inwards = _grown_depths(border) * np.where(border.labels[:, :1], 1, -1)
    depths = np.where(split(solid) if fine else solid, np.float32(1), np.float32(-1))
    if fine:
        depths[*_children(border.places).T] = inwards.ravel()
    else:
        depths[*border.places.T] = inwards.mean(1) / 2
    return depths
