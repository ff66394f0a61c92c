"""Measures a smooth part, in time linear in its voxels."""

import edt
import numpy as np

from cellsmith.topology.making.form import Form
from cellsmith.topology.making.necks import Side, narrowest
from cellsmith.topology.making.shapes import is_joined, sealed_pieces
from cellsmith.topology.making.surface_points import Surface, even_grid, fine_splits
from cellsmith.topology.problem.group import SymmetryGroup
from cellsmith.voxels.boundary import MIRROR, PERIODIC, Boundary
from cellsmith.voxels.connectivity import find_pieces
from cellsmith.voxels.geometry.level_set import LevelSet

FIRST_MARGIN = 0.25  # of the cell: how far into its neighbours the nearest solid is first sought
OVERSHOOT = 0.2  # in samples: by how much the nearest solid sample lies beyond the surface, on average
THROAT_RESOLUTION = 0.05  # in samples


def _clearances(void: np.ndarray, lengths: np.ndarray, boundary: Boundary) -> np.ndarray:
    """Each sample's distance from the solid, of which there must be some. With mirrors, only between them."""
    edges = lengths / void.shape
    if boundary == MIRROR:
        return edt.edt(void[*(slice(count // 2 + 1) for count in void.shape)].copy(), edges.tolist())
    margin = FIRST_MARGIN * lengths.max()
    while True:
        pads = np.ceil(np.minimum(margin, lengths / 2) / edges).astype(int)
        padded = np.pad(void, np.column_stack([pads, pads]), "wrap")
        distances = edt.edt(padded, edges.tolist())[*(slice(pad, -pad) for pad in pads)]
        if distances.max() <= margin or margin >= lengths.max() / 2:
            return distances
        margin = float(distances.max())


def _widest_passage(clearances: np.ndarray, boundary: Boundary, step: float) -> float:
    """The radius of the largest ball that reaches its own copy in another cell, by bisection."""
    passes = 0.0
    sticks = float(clearances.max())
    while sticks - passes > THROAT_RESOLUTION * step:
        radius = (passes + sticks) / 2
        if find_pieces(clearances > radius, boundary=boundary).periods:
            passes = radius
        else:
            sticks = radius
    return passes


def measure(part: LevelSet, group: SymmetryGroup | None = None) -> Form:
    """A `group` under which the part is symmetric only saves time."""
    dimension = len(part.shape)
    group = group or SymmetryGroup("none", dimension)
    splits = fine_splits(part, group)
    surface = Surface.of(part, group, splits)
    # The samples are at corners, as pores and throats often have their centres on the cell's mirrors.
    axes = zip(part.lengths, even_grid(part, splits), strict=True)
    void = part.on_grid([np.linspace(0, length, count, endpoint=False) for length, count in axes]) >= 0
    void = np.ascontiguousarray(void)
    voids = find_pieces(void, faces=True)
    feature = gap = None
    pore = throat = 0.0
    if len(surface.points) and not void.all():
        feature = narrowest(surface, Side.SOLID)
        gap = narrowest(surface, Side.VOID)
        boundary = MIRROR if group.mirrors else PERIODIC
        clearances = _clearances(void, part.lengths, boundary) - OVERSHOOT * surface.step
        if voids.periods:
            # Widths are measured more finely than clearances, and no throat is narrower than every gap.
            throat = max(2 * _widest_passage(clearances, boundary, surface.step), gap or 0)
        pore = max(2 * float(clearances.max()), throat, gap or 0)
    sealed = sealed_pieces(voids) if dimension == 3 else []  # a 2D cell is extruded, so its holes are open
    return Form(
        dimension=dimension,
        area=surface.area,
        specific_area=surface.area / float(part.lengths.prod()),
        feature=feature,
        gap=gap,
        pore=pore,
        throat=throat,
        cavities=sorted((voids.sizes()[sealed] / void.size).tolist(), reverse=True),
        joined=is_joined(find_pieces(~void, faces=True)),
    )
