"""The widths of a part's members and gaps, from the largest ball that touches each point of its surface.

Such a ball touches the surface again elsewhere. If it is moved away from its contacts, it can grow by its
*taper* for each unit of the way: by 0 between parallel faces, and by sin(a / 2) in a corner with the angle a.
A *neck* is a ball that can hardly grow. So it lies in a wall, a strut or a joint between lumps; or, in the
void, in a slit, a channel or a window. Only at a neck can the part break when all its faces move inward.

The balls shrink to size as in Ma, Bae and Choi, The Visual Computer 28, 7 (2012).
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from cellsmith.topology.making.surface_points import Surface
from cellsmith.topology.making.wedge import in_wedge

NECK_TAPER = 0.3  # faces that meet at up to 35 degrees bound a neck, and at more, a corner
CORNER_TAPER = 0.65  # a blunter corner, of over 80 degrees, leads to no neck
TIP_TAPER = 0.6  # by central differences; a neck with a flare on only one side has up to 0.5
NECKS_AT_ONCE = 256  # of the narrowest, that are checked for being tips
MOST_SHRINKINGS = 8  # nearly all balls take under four
TOUCH = 0.01  # of the surface's step: a point that is no deeper in a ball only touches it
SNUG = 0.8  # a contact still counts when the ball has shrunk to this share, as in a neck that is not round
STEPS_A_REACH = 12  # are enough for wide necks; with all points, a round pore would take quadratic time
FIRST_REACH = 4  # in steps: the radius up to which the narrowest neck is first sought
ALL = np.array(True)
TINY = 1e-12  # keeps a quotient finite


class Side(IntEnum):
    """The sign of the level set there."""

    SOLID = -1
    VOID = 1


class Balls(NamedTuple):
    centres: np.ndarray  # [ball, axis]
    radii: np.ndarray
    tapers: np.ndarray

    def only(self, chosen: np.ndarray) -> "Balls":
        return Balls(self.centres[chosen], self.radii[chosen], self.tapers[chosen])

    def necks_under(self, radius: float, taper: float = NECK_TAPER) -> "Balls":
        return self.only((self.tapers <= taper) & (self.radii < radius))


class _Pairs(NamedTuple):
    """Balls, and the normals into them at their two contacts."""

    balls: Balls
    first: np.ndarray
    second: np.ndarray

    def only(self, chosen: np.ndarray) -> "_Pairs":
        return _Pairs(self.balls.only(chosen), self.first[chosen], self.second[chosen])


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("pa,pa->p", a, b)


def _shrunk(surface: Surface, side: Side, reach: float, among: np.ndarray) -> _Pairs:
    """The balls at the wedge's points that touch the surface again. Each keeps its most opposite contact."""
    chosen = among & in_wedge(list((surface.points / surface.lengths).T), surface.group)
    points = surface.points[chosen]
    first = side * surface.normals[chosen]
    second = first.copy()
    radii = np.full(len(points), reach)
    fitted = np.zeros(len(points))
    active = np.arange(len(points))
    touch = TOUCH * surface.step
    for _ in range(MOST_SHRINKINGS):
        to_centres = radii[active, None] * first[active]
        nearest = surface.nearest(points[active] + to_centres, radii[active].max(initial=0) - touch)
        deep = np.linalg.norm(nearest.vectors, axis=1) < radii[active[nearest.places]] - touch
        active = active[nearest.places[deep]]
        chords = to_centres[nearest.places[deep]] + nearest.vectors[deep]
        normals = side * nearest.normals[deep]
        radii[active] = _dot(chords, chords) / (2 * _dot(chords, first[active]))
        cosines = _dot(first[active], normals)
        better = (cosines < _dot(first[active], second[active])) | (radii[active] < SNUG * fitted[active])
        second[active[better]] = normals[better]
        # The true contact lies between points, so the ball is fitted to the tangent plane there.
        fitted[active[better]] = (-_dot(normals, chords) / np.maximum(1 - cosines, TINY))[better]
    balls = Balls(points + fitted[:, None] * first, fitted, np.linalg.norm(first + second, axis=1) / 2)
    return _Pairs(balls, first, second).only((fitted > SNUG * radii) & (radii > SNUG * fitted))


def _beyond(surface: Surface, distances: np.ndarray) -> float:
    """Further than these, and than a ball may have slid from its first contact."""
    return float(distances.max(initial=0)) + 3 * surface.step


def _wedged(surface: Surface, side: Side, corners: _Pairs) -> Balls:
    """The balls that three faces hold, as in a triangular window. Each slides out of its corner."""
    balls, first, second = corners
    ways = (first + second) / (2 * balls.tapers[:, None])
    nearest = surface.nearest(balls.centres + surface.step * ways, _beyond(surface, balls.radii))
    third = side * nearest.normals
    clearances = -_dot(third, nearest.vectors + surface.step * ways) - balls.radii
    closing = -_dot(third, ways)
    slides = clearances / np.maximum(balls.tapers + closing, TINY)
    # The taper is the distance of the plane through the three normals from the origin.
    within, _ = np.linalg.qr(np.stack([second - first, third - first], 2))
    tapers = np.linalg.norm(first - np.einsum("pas,pbs,pb->pa", within, within, first), axis=1)
    slid = Balls(balls.centres + slides[:, None] * ways, balls.radii + slides * balls.tapers, tapers)
    return slid.only((closing > NECK_TAPER) & (-TOUCH * surface.step < slides) & (slides < surface.step))


def medial_balls(surface: Surface, side: Side, reach: float, among: np.ndarray = ALL) -> Balls:
    """Those in necks and sharp corners, up to the radius `reach`, at the wedge's points `among`."""
    pairs = _shrunk(surface, side, reach, among)
    pairs = pairs.only(pairs.balls.tapers <= CORNER_TAPER)
    wedged = _wedged(surface, side, pairs.only(pairs.balls.tapers > NECK_TAPER))
    wedged = wedged.only(wedged.tapers <= CORNER_TAPER)
    return Balls(*map(np.concatenate, zip(pairs.balls, wedged, strict=True)))


def without_tips(surface: Surface, side: Side, balls: Balls) -> Balls:
    """A ripple can make the tip of a sharp corner look like a neck, but not over a whole radius."""
    dimension = len(surface.lengths)
    steps = balls.radii[:, None, None, None] * [np.eye(dimension), -np.eye(dimension)]
    nearest = surface.nearest(
        (balls.centres[:, None, None] + steps).reshape(-1, dimension), _beyond(surface, 2 * balls.radii)
    )
    ahead, behind = (-side * _dot(nearest.normals, nearest.vectors)).reshape(-1, 2, dimension).swapaxes(0, 1)
    return balls.only(np.linalg.norm(ahead - behind, axis=1) / (2 * balls.radii) < TIP_TAPER)


def narrowest(surface: Surface, side: Side) -> float | None:
    """The least diameter of any neck, if there is one."""
    reach = FIRST_REACH * surface.step
    while True:
        points = surface.thinned(reach / STEPS_A_REACH)
        necks = medial_balls(points, side, reach + points.step).necks_under(reach)
        order = necks.radii.argsort()
        for first in range(0, len(order), NECKS_AT_ONCE):
            radii = without_tips(points, side, necks.only(order[first : first + NECKS_AT_ONCE])).radii
            if len(radii):
                return 2 * float(radii[0])
        if reach > np.linalg.norm(surface.lengths):
            return None
        reach *= 2
