"""A shaded view of a block of voxels, from beyond its highest corner.

Points on the faces toward the eye fill a depth buffer. The constants decide only how the picture looks.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from matplotlib.colors import to_rgb
from scipy import ndimage

SOLID = "#2b5d8a"
CUT = "#b9d3e8"  # where the block's faces cut the solid
PIXELS = 560  # along each side of the picture
FRAME = 1.5  # the picture's side, over the block's longest edge
POINTS_PER_PIXEL = 1.5  # along a face, so that no pixel falls between them
MOST_VOXELS = 192  # along an edge of a drawn block; a larger one is thinned out
EYE = np.array([0.74, 0.47, 0.48])
LIGHT = np.array([0.35, 0.45, 0.82])
# Widths of Gaussian blurs, in voxels: one hides the staircase from the normals, and one finds the hollows.
NORMAL_BLUR = 1.3
OCCLUSION_BLUR = 5
FACE_BIAS = 1e-3  # gives a normal where the blur is flat
# Brightness is a base, plus a gain times the light or the occlusion.
SURFACE_LIGHT = (0.55, 1.1)
CUT_LIGHT = (0.72, 0.33)
OCCLUSION = (1.25, -0.6)
FADING = 3.5  # of the light, over the block's depth


def _brightness(rule: tuple[float, float], amount: np.ndarray) -> np.ndarray:
    base, gain = rule
    return base + gain * amount


class _Scene:
    """`block` has a layer of void around it, and `edges` are those of a voxel, in pixels."""

    def __init__(self, block: np.ndarray, spacing: Sequence[float]) -> None:
        step = math.ceil(max(block.shape) / MOST_VOXELS)
        longest = max(np.multiply(block.shape, spacing))
        self.block = np.pad(block[::step, ::step, ::step], 1)
        self.edges = np.divide(spacing, longest) * (step * PIXELS / FRAME)
        right = np.cross([0, 0, 1], EYE) / np.hypot(*EYE[:2])
        self._view = np.stack([np.cross(right, EYE), right, EYE], 1) * self.edges[:, None]
        self._smooth = ndimage.gaussian_filter(self.block.astype("f4"), NORMAL_BLUR, mode="nearest")
        self._enclosure = ndimage.gaussian_filter(self.block.astype("f4"), OCCLUSION_BLUR, mode="nearest")

    def faces(self, axis: int) -> tuple[np.ndarray, np.ndarray]:
        """Points (row, column, nearness) on the faces that look up an axis, and their colours."""
        voxels = np.argwhere(self.block & ~np.roll(self.block, -1, axis))
        ticks = [np.linspace(0, 1, int(POINTS_PER_PIXEL * edge) + 2) for edge in self.edges]
        ticks[axis] = np.ones(1)
        offsets = np.array(list(itertools.product(*ticks))) - np.divide(self.block.shape, 2)
        points = (voxels @ self._view).astype("f4")[:, None] + (offsets @ self._view).astype("f4")
        return points.reshape(-1, 3), self._colours(voxels, axis).repeat(len(offsets), 0)

    def _colours(self, voxels: np.ndarray, axis: int) -> np.ndarray:
        shape = self.block.shape
        units = np.eye(3, dtype=int)
        falls = [self._smooth[*(voxels - unit).T] - self._smooth[*(voxels + unit).T] for unit in units]
        normals = np.stack(falls, 1) / self.edges + FACE_BIAS * units[axis]
        lit = np.clip(normals @ LIGHT / np.linalg.norm(normals, axis=1), 0, 1)
        depth = (np.subtract(shape, 2) - voxels).min(1) / max(shape)
        shade = _brightness(SURFACE_LIGHT, lit) * _brightness(OCCLUSION, self._enclosure[*voxels.T])
        shade *= np.exp(-FADING * depth)
        colours = shade[:, None] * to_rgb(SOLID)
        cut = voxels[:, axis] == shape[axis] - 2
        colours[cut] = np.multiply(to_rgb(CUT), _brightness(CUT_LIGHT, LIGHT[axis]))
        return (255 * colours.clip(0, 1)).astype("u1")


def rendered(block: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
    """An RGB picture."""
    scene = _Scene(block, spacing)
    faces = [scene.faces(axis) for axis in range(3)]
    points, colours = map(np.concatenate, zip(*faces, strict=True))
    places = (points[:, :2].T + PIXELS / 2).astype(int)
    pixels = np.ravel_multi_index(tuple(places), (PIXELS, PIXELS), mode="clip")
    nearest = np.full(PIXELS**2, -np.inf, "f4")
    np.maximum.at(nearest, pixels, points[:, 2])
    seen = points[:, 2] == nearest[pixels]
    picture = np.full((PIXELS**2, 3), 255, "u1")
    picture[pixels[seen]] = colours[seen]
    return picture.reshape(PIXELS, PIXELS, 3)
