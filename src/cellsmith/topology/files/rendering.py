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
PIXELS_AT_ONCE = 1 << 15  # they then stay in the cache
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


def _weights(points: np.ndarray, triangles: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """[3, pixel]: each pixel's barycentric coordinates among the `points` of its triangle [3, pixel]."""
    down = points[:, 0][triangles] - rows
    across = points[:, 1][triangles] - columns
    areas = np.stack([down[a] * across[b] - across[a] * down[b] for a, b in ((1, 2), (2, 0), (0, 1))])
    return areas / areas.sum(0)


def _fragments(corners: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Batches of the rows and columns of pixels whose centres a triangle covers, and that triangle."""
    ordered = np.take_along_axis(corners[..., :2], corners[..., :1].argsort(1), 1).transpose(1, 2, 0)
    rows, owners = ranges(*np.ceil(ordered[::2, 0]).astype(int))
    top, middle, bottom = ordered.take(owners, 2)
    is_upper = rows < middle[0]
    sides = [(top, bottom), (np.where(is_upper, top, middle), np.where(is_upper, middle, bottom))]
    ends = [a[1] + (rows - a[0]) * (b[1] - a[1]) / (b[0] - a[0]) for a, b in sides]
    left = np.ceil(np.minimum(*ends)).astype(int)
    right = np.ceil(np.maximum(*ends)).astype(int)
    breaks = np.flatnonzero(np.diff((right - left).cumsum() // PIXELS_AT_ONCE)) + 1
    for spans in np.split(np.arange(len(rows)), breaks):
        columns, span = ranges(left[spans], right[spans])
        yield rows[spans][span], columns, owners[spans][span]


class _Raster:
    """What each pixel sees of a surface: the triangle, or -1, and how near it is."""

    def __init__(self, surface: ClosedMesh, extent: np.ndarray) -> None:
        box = np.array(list(itertools.product(*zip([0, 0, 0], extent, strict=True)))) @ _view()
        self.extent = extent
        self._origin = box.min(0)
        self._scale = (PIXELS - 1) / np.ptp(box[:, :2], axis=0).max()
        self.points = (surface.vertices @ _view() - self._origin) * self._scale
        shape = np.ceil(np.ptp(box[:, :2], axis=0) * self._scale).astype(int) + 1
        self.nearness = np.zeros(shape)
        self.triangle = np.full(shape, -1)
        first = 0
        for batch in surface.batches():
            corners = self.points.take(batch, 0)
            facing = np.flatnonzero(area_vectors(corners)[:, 2] > 0)
            self._draw(corners[facing], first + facing)
            first += len(batch)

    def places(self, points: np.ndarray) -> np.ndarray:
        """In the block, of points [(row, column, nearness), point]."""
        return _view() @ (points / self._scale + self._origin[:, None])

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
    """Of vectors [axis, ...]."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=0), np.finfo(float).tiny)


def _shared_faces(is_on: np.ndarray, triangles: np.ndarray) -> np.ndarray:
    """For triangles [3, triangle], one bit for each face that all three corners lie on [vertex, face]."""
    bits = np.packbits(is_on, 1, bitorder="little")[:, 0]
    return np.bitwise_and.reduce(bits[triangles])


def _vertex_normals(surface: ClosedMesh) -> np.ndarray:
    """[axis, vertex], without the caps, so that their rims stay sharp."""
    vertices = surface.vertices
    is_on = np.hstack([vertices == 0, vertices == vertices.max(0)])
    skin = ClosedMesh(vertices, surface.triangles[_shared_faces(is_on, surface.triangles.T) == 0])
    normals = np.zeros(vertices.shape[::-1])
    for batch in skin.batches():
        areas = area_vectors(vertices.take(batch, 0))
        for axis, corner in itertools.product(range(3), repeat=2):
            np.add.at(normals[axis], batch[:, corner], areas[:, axis])
    return _unit(normals)


def _skin_colours(surface: ClosedMesh, raster: _Raster, pixels: np.ndarray, smooth: bool) -> np.ndarray:
    """[colour, pixel]."""
    rows, columns = np.unravel_index(pixels, raster.triangle.shape)
    triangles = surface.triangles.take(raster.triangle.take(pixels), 0)
    if smooth:
        corners = np.ascontiguousarray(triangles.T)
        weights = _weights(raster.points, corners, rows, columns)
        normals = _unit(np.einsum("cp,acp->ap", weights, _vertex_normals(surface).take(corners, 1)))
    else:
        normals = _unit(area_vectors(surface.vertices.take(triangles, 0)).T)
    nearness = raster.nearness.take(pixels)
    width = HOLLOW_WIDTH * PIXELS
    behind = ndimage.gaussian_filter(raster.nearness, width).take(pixels) - nearness
    shade = 1 - HOLLOW_SHADE * np.tanh(np.maximum(behind, 0) / (4 * width))
    depths = raster.extent[:, None] - raster.places(np.stack([rows, columns, nearness]))
    shade *= np.exp(-FADING * depths.min(0) / raster.extent.max())
    lit = AMBIENT + DIFFUSE * np.clip(LIGHT @ normals, 0, 1)
    gloss = GLOSS * np.clip(_unit(LIGHT + EYE) @ normals, 0, 1) ** GLOSS_POWER
    return shade * (np.outer(to_rgb(SKIN), lit) + gloss)


def rendered(surface: ClosedMesh, extent: np.ndarray, smooth: bool) -> np.ndarray:
    """An RGB picture of a surface that lies in the box from the origin to `extent`."""
    raster = _Raster(surface, extent)
    pixels = np.flatnonzero(raster.triangle >= 0)
    is_on = np.isclose(surface.vertices, extent, atol=0)
    cuts = _shared_faces(is_on, surface.triangles.T)[raster.triangle.take(pixels)]
    picture = np.full((raster.triangle.size, 3), 255, np.uint8)
    for axis, shade in enumerate(CUT_SHADES):
        picture[pixels[cuts & (1 << axis) != 0]] = 255 * shade * np.array(to_rgb(CUT))
    skin = pixels[cuts == 0]
    picture[skin] = 255 * _skin_colours(surface, raster, skin, smooth).clip(0, 1).T
    return picture.reshape(*raster.triangle.shape, 3)
