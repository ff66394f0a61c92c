"""Brings a smooth part within its limits, and keeps it there while its surface moves.

A member that is too thin is thickened about its middle, and a gap that is too narrow is widened. Neither is
ever removed, so the part keeps every path that its load takes.
"""

import math

import numpy as np

from cellsmith.topology.making.cloud import Cloud
from cellsmith.topology.making.distances import around, as_distance, grown, holding
from cellsmith.topology.making.drains import channels
from cellsmith.topology.making.form import Limits
from cellsmith.topology.making.necks import NECK_TAPER, TINY, Side, medial_balls, without_tips
from cellsmith.topology.making.shapes import main_piece, sealed_pieces
from cellsmith.topology.making.surface_points import Surface, fine_splits
from cellsmith.topology.problem.group import SymmetryGroup
from cellsmith.voxels.connectivity import find_pieces
from cellsmith.voxels.geometry.level_set import LevelSet

# These are in voxels.
LEAST_RADII = {
    Side.SOLID: 0.8,  # a thinner member could pass between the centres
    Side.VOID: 1.2,  # across a narrower gap, partly filled voxels share nodes, and the solver sees a bridge
}
FILLET = 0.5  # around a neck that is widened
MARGIN = 0.1  # on a radius, for the spline's ripples between voxels
SPARE = 0.025  # a neck with less than this to spare is widened
CONTACT = 0.4  # the radius of a gap so narrow that the solver took it for a joint
GROWTHS = (0.5, 1.0, 1.5)  # by which a part that has come apart is grown, to find where it was joined
TRAVEL = 1.5  # the furthest that the surface may move within its `room`

TAPER = 0.4  # more than a neck's, so that a small move of the surface turns no thin corner into one
SLIT_TAPER = 0.15  # where no gap is asked for, only slits are widened, and pointed pores stay
PARTINGS = 3  # rounds in which overlapping balls move apart
MOST_PASSES = 8  # thickening a member may narrow a gap, and the reverse
DRAIN = 1 / 12  # the least diameter with which a channel is drilled, over the cell's shortest edge


def _radius(part: LevelSet, limits: Limits, side: Side) -> float:
    """The least of a neck."""
    width = limits.min_feature if side is Side.SOLID else limits.min_gap
    return max((width or 0) / 2, LEAST_RADII[side] * max(part.spacing))


def _guard(part: LevelSet, centres: np.ndarray, radius: float, group: SymmetryGroup) -> np.ndarray:
    return around(part, centres, radius + MARGIN * max(part.spacing), group)


def _union(first: np.ndarray, second: np.ndarray, fillet: float) -> np.ndarray:
    """Of two shapes given by their signed distances, with the crease between them rounded over this width."""
    return np.minimum(first, second) - np.square(np.maximum(fillet - abs(first - second), 0)) / (4 * fillet)


def _runs_on_everywhere(solid: np.ndarray) -> bool:
    return any(len(basis) == solid.ndim for basis in find_pieces(solid, faces=True).periods.values())


def _with_joints(part: LevelSet, limits: Limits, group: SymmetryGroup) -> LevelSet:
    """Join what nearly touches. If that leaves the cell apart, also join it where it comes nearest."""
    voxel = max(part.spacing)
    radius = _radius(part, limits, Side.SOLID)
    surface = Surface.of(part, group)
    contacts = medial_balls(surface, Side.VOID, voxel).necks_under(CONTACT * voxel)
    contacts = without_tips(surface, Side.VOID, contacts)
    values = _union(part.values, _guard(part, contacts.centres, radius, group), voxel)
    for growth in GROWTHS:
        if _runs_on_everywhere(values < 0):
            break
        swollen = Surface.of(LevelSet(part.values - growth * voxel, part.spacing), group)
        centres = medial_balls(swollen, Side.SOLID, radius + (growth + 1) * voxel).centres
        values = _union(values, _guard(part, centres[part.at(centres) > -radius], radius, group), voxel)
    return LevelSet(values, part.spacing)


def _without(part: LevelSet, voxels: np.ndarray, group: SymmetryGroup) -> LevelSet:
    """With these whole pieces on the surface's other side."""
    turned = np.where(part.solid, 0.5, -0.5) * max(part.spacing)
    values = np.where(voxels, turned.astype(np.float32), part.values)
    return as_distance(LevelSet(values, part.spacing), group)


def _tidied(part: LevelSet, limits: Limits, group: SymmetryGroup) -> LevelSet:
    """Without islands or specks of void, and with drains if it is to be open. If there are none, itself."""
    voxel = max(part.spacing)
    solids = find_pieces(part.solid)
    if solids.count > 1:
        part = _without(part, part.solid & ~solids.voxels([main_piece(solids)]), group)
    radius = _radius(part, limits, Side.VOID)
    if limits.open:
        radius = max(radius + MARGIN * voxel, DRAIN * float(part.lengths.min()) / 2)
    least_voxels = math.prod(2 * radius / edge for edge in part.spacing)
    voids = find_pieces(~part.solid)
    sizes = voids.sizes()
    specks = [piece for piece in sealed_pieces(voids) if sizes[piece] < least_voxels]
    if specks:
        part = _without(part, voids.voxels(specks), group)
    drilled = channels(part, radius, least_voxels, group) if limits.open else None
    return part if drilled is None else LevelSet(-_union(-part.values, drilled, voxel), part.spacing)


def _apart(part: LevelSet, centres: dict[Side, np.ndarray], distance: float) -> dict[Side, np.ndarray]:
    """Move the solid's balls and the void's away from each other, to where they no longer overlap."""
    if not all(map(len, centres.values())):
        return centres
    for _ in range(PARTINGS):
        moved = {}
        for side, own in centres.items():
            near, _, vectors = Cloud(centres[Side(-side)], part.lengths).nearest(own, distance)
            apart = np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), TINY)
            moved[side] = own.copy()
            moved[side][near] -= vectors * (distance / apart - 1) / 2
        centres = moved
    return centres


def _widened(
    part: LevelSet, surface: Surface, limits: Limits, sides: list[Side], doubtful: np.ndarray
) -> LevelSet:
    """With balls in the necks that are too narrow, if these `sides` have any near the `doubtful` voxels.

    If not, itself.
    """
    voxel = max(part.spacing)
    radii = {side: _radius(part, limits, side) for side in sides}
    among = grown(part, doubtful, 2 * max(radii.values()) + voxel)[holding(part, surface.points)]
    balls = {side: medial_balls(surface, side, radii[side] + voxel, among) for side in sides}

    def necks(side: Side) -> np.ndarray:
        """Not those that rest on a guard: the fillet would make such a hinge twice as stiff."""
        taper = SLIT_TAPER if side is Side.VOID and limits.min_gap is None else TAPER
        narrow = balls[side].necks_under(radii[side] + SPARE * voxel, taper)
        return without_tips(surface, side, narrow).centres

    centres = {side: necks(side) for side in sides}
    if not any(map(len, centres.values())):
        return part
    if len(sides) == len(Side):
        centres = _apart(part, centres, sum(radii.values()) + 2 * MARGIN * voxel)
    values = part.values
    for side in sides:
        values = -side * _union(
            -side * values, _guard(part, centres[side], radii[side], surface.group), FILLET * voxel
        )
    return LevelSet(values, part.spacing)


def _in_passes(
    part: LevelSet, limits: Limits, group: SymmetryGroup, splits: float, sides: list[Side]
) -> LevelSet:
    """Each pass after the first looks only near what has changed.

    A gap may cut the members beside it. If no later pass mends them, the last whole part is returned.
    """
    voxel = max(part.spacing)
    seen = np.full(part.shape, np.inf, np.float32)
    passed = []
    for _ in range(MOST_PASSES):
        part = _tidied(part, limits, group)
        changed = (part.values != seen) & (np.minimum(abs(part.values), abs(seen)) < 2 * voxel)
        if not changed.any():
            break
        seen = part.values
        passed.append(part)
        part = _widened(part, Surface.of(part, group, splits), limits, sides, changed)
    whole = (each for each in [part, *reversed(passed)] if _runs_on_everywhere(each.solid))
    return next(whole, part)


def conformed(part: LevelSet, limits: Limits, group: SymmetryGroup) -> LevelSet:
    """The nearest part that keeps the limits, with values near the signed distance from its surface.

    Where members and gaps have no room beside each other it may still break them, which `measure` shows.
    """
    part = _with_joints(as_distance(part, group), limits, group)
    both = [Side.VOID, Side.SOLID]
    # A rough look comes first, and then that of `measure`, for the limits that were asked for.
    part = _in_passes(part, limits, group, 1, both)
    return _in_passes(part, limits, group, fine_splits(part, group), both if limits.min_gap else [Side.SOLID])


def room(part: LevelSet, limits: Limits, group: SymmetryGroup) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest values between which a conformed part keeps its limits, as its surface moves.

    They are balls of the least width along the middle of every gap and member, and infinite far from these.
    """
    voxel = max(part.spacing)
    surface = Surface.of(part, group, fine_splits(part, group))
    guards = {}
    for side in Side:
        radius = _radius(part, limits, side)
        balls = medial_balls(surface, side, radius + (TRAVEL + 2 * MARGIN) * voxel)
        # Smaller balls lie in the tips of corners, where a guard would be a bulge.
        middle = balls.radii >= radius - MARGIN * voxel
        if side is Side.VOID:  # a pore's corners may fill as it shrinks, or they would be left as lobes
            middle &= balls.tapers <= (TAPER if limits.min_gap else NECK_TAPER)
        guards[side] = _guard(part, balls.centres[middle], radius, group)
    return np.minimum(-guards[Side.VOID], guards[Side.SOLID]), guards[Side.SOLID]
