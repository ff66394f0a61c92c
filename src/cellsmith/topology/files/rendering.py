"""A shaded view of a closed surface, from beyond its highest corner.

The triangles that face the eye are cut into rows of pixels, which fill a depth buffer. The constants decide
only how the picture looks.
"""

import itertools
from collections.abc import Iterator

import numpy as np
from matplotlib.colors import to_rgb
from scipy import ndimage

from cellsmith.topology.surfaces.strips import ranges
from cellsmith.topology.surfaces.surface import ClosedMesh, area_vectors

SOLID = "#2b5d8a"
SKIN = "#4f8fc6"
CUT = "#d5e4f1"  # where the block's faces cut the solid
PIXELS = 1000  # along the picture's longer side; it is shown at half that, which smooths its edges
PIXELS_AT_ONCE = 1 << 20  # bounds the memory
EYE = np.array([0.76, 0.46, 0.46]) / np.linalg.norm([0.76, 0.46, 0.46])
LIGHT = np.array([0.62, 0.0, 0.78]) / np.linalg.norm([0.62, 0.0, 0.78])
AMBIENT = 0.42
DIFFUSE = 0.68
CUT_SHADES = np.array([0.9, 0.76, 1.0])  # of the faces across x, y and z
GLOSS = 0.25
GLOSS_POWER = 24
HOLLOW_WIDTH = 0.012  # of the picture: what lies behind its surroundings within this width is in their shade
HOLLOW_SHADE = 0.45
FADING = 1.5  # of the light, over the block's depth


def _view() -> np.ndarray:
    """Its columns point down the picture, to the right, and to the eye."""
    right = np.cross([0, 0, 1], EYE) / np.hypot(*EYE[:2])
    return np.stack([np.cross(right, EYE), right, EYE], 1)


def _weights(corners: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """[pixel, 3]: each pixel's barycentric coordinates in its triangle [pixel, 3, (row, column, ...)]."""
    down = corners[..., 0] - rows[:, None]
    across = corners[..., 1] - columns[:, None]
    areas = np.roll(down * np.roll(across, -1, 1) - across * np.roll(down, -1, 1), -1, 1)
    return areas / areas.sum(1, keepdims=True)


def _fragments(corners: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Batches of the rows and columns of pixels whose centres a triangle covers, and that triangle."""
    top, middle, bottom = np.take_along_axis(corners, corners[..., :1].argsort(1), 1).swapaxes(0, 1)
    rows, owners = ranges(np.ceil(top[:, 0]).astype(int), np.ceil(bottom[:, 0]).astype(int))
    top, middle, bottom = top[owners], middle[owners], bottom[owners]
    is_upper = (rows < middle[:, 0])[:, None]
    sides = [(top, bottom), (np.where(is_upper, top, middle), np.where(is_upper, middle, bottom))]
    ends = [a[:, 1] + (rows - a[:, 0]) * (b[:, 1] - a[:, 1]) / (b[:, 0] - a[:, 0]) for a, b in sides]
    left, right = np.ceil(np.sort(ends, 0)).astype(int)
    breaks = np.flatnonzero(np.diff((right - left).cumsum() // PIXELS_AT_ONCE)) + 1
    for spans in np.split(np.arange(len(rows)), breaks):
        columns, span = ranges(left[spans], right[spans])
        yield rows[spans][span], columns, owners[spans][span]


class _Raster:
    """What each pixel sees of a surface: the triangle, or -1, and how near it is."""

    def __init__(self, surface: ClosedMesh, extent: np.ndarray) -> None:
        box = np.array(list(itertools.product(*zip([0, 0, 0], extent, strict=True)))) @ _view()
        scale = (PIXELS - 1) / np.ptp(box[:, :2], axis=0).max()
        self.points = (surface.vertices @ _view() - box.min(0)) * scale
        shape = np.ceil(np.ptp(box[:, :2], axis=0) * scale).astype(int) + 1
        self.nearness = np.zeros(shape)
        self.triangle = np.full(shape, -1)
        first = 0
        for batch in surface.batches():
            corners = self.points[batch]
            facing = np.flatnonzero(area_vectors(corners)[:, 2] > 0)
            self._draw(corners[facing], first + facing)
            first += len(batch)

    def _draw(self, corners: np.ndarray, numbers: np.ndarray) -> None:
        normals = area_vectors(corners)
        slopes = -normals[:, :2] / normals[:, 2:]
        offsets = corners[:, 0, 2] - (slopes * corners[:, 0, :2]).sum(1)
        for rows, columns, owners in _fragments(corners):
            nearness = offsets[owners] + slopes[owners, 0] * rows + slopes[owners, 1] * columns
            pixels = rows * self.nearness.shape[1] + columns
            np.maximum.at(self.nearness.ravel(), pixels, nearness)
            seen = nearness == self.nearness.take(pixels)
            self.triangle.put(pixels[seen], numbers[owners[seen]])


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), np.finfo(float).tiny)


def _vertex_normals(surface: ClosedMesh) -> np.ndarray:
    """Without the caps, so that their rims stay sharp."""
    normals = np.zeros_like(surface.vertices)
    ends = surface.vertices.max(0)
    for batch in surface.batches():
        corners = surface.vertices[batch]
        is_skin = ~((corners == 0).all(1) | (corners == ends).all(1)).any(1)
        areas = area_vectors(corners[is_skin]).repeat(3, 0)
        for axis in range(3):
            np.add.at(normals[:, axis], batch[is_skin].ravel(), areas[:, axis])
    return _unit(normals)


def _skin_colours(normals: np.ndarray, shade: np.ndarray) -> np.ndarray:
    lit = AMBIENT + DIFFUSE * np.clip(normals @ LIGHT, 0, 1)
    gloss = GLOSS * np.clip(normals @ _unit(LIGHT + EYE), 0, 1) ** GLOSS_POWER
    return shade[:, None] * (lit[:, None] * to_rgb(SKIN) + gloss[:, None])


def rendered(surface: ClosedMesh, extent: np.ndarray, smooth: bool) -> np.ndarray:
    """An RGB picture of a surface that lies in the box from the origin to `extent`."""
    raster = _Raster(surface, extent)
    rows, columns = np.nonzero(raster.triangle >= 0)
    triangles = surface.triangles[raster.triangle[rows, columns]]
    weights = _weights(raster.points[triangles], rows, columns)
    corners = surface.vertices[triangles]
    places = np.einsum("pc,pca->pa", weights, corners)
    if smooth:
        normals = np.einsum("pc,pca->pa", weights, _vertex_normals(surface)[triangles])
    else:
        normals = area_vectors(corners)
    width = HOLLOW_WIDTH * PIXELS
    behind = (ndimage.gaussian_filter(raster.nearness, width) - raster.nearness)[rows, columns]
    shade = 1 - HOLLOW_SHADE * np.tanh(np.maximum(behind, 0) / (4 * width))
    shade *= np.exp(-FADING * (extent - places).min(1) / extent.max())
    colours = _skin_colours(_unit(normals), shade)
    cuts = np.isclose(corners, extent, atol=0).all(1)
    is_cut = cuts.any(1)
    colours[is_cut] = CUT_SHADES[cuts[is_cut].argmax(1), None] * to_rgb(CUT)
    picture = np.full((*raster.triangle.shape, 3), 255, np.uint8)
    picture[rows, columns] = 255 * colours.clip(0, 1)
    return picture
