"""Takes the ripples out of a 2D part's outline. A grid leaves them on every edge that is nearly along it.

Each point of the outline moves to the line that fits its neighbours. Those whose normals differ count less,
so corners stay, and the two sides of a member do not draw each other in. This is a bilateral filter.
"""

import numpy as np
from scipy.spatial import KDTree

from cellsmith.topology.making.cloud import shortest
from cellsmith.topology.making.distances import as_distance
from cellsmith.topology.making.surface_points import Surface
from cellsmith.topology.problem.group import SymmetryGroup
from cellsmith.voxels.geometry.level_set import LevelSet

WIDTH = 3  # the filter's standard deviation along the outline, in voxels
TURN = 0.25  # and in the normal's angle, in radians
SPLITS = 2  # points to a voxel's edge
NEIGHBOURS = 48  # that reach over the width, on both sides of a member
NEAREST = 4  # points whose mean move a voxel takes


def faired(part: LevelSet) -> LevelSet:
    """Its values are near the signed distance."""
    whole = SymmetryGroup("none", len(part.shape))
    voxel = max(part.spacing)
    part = as_distance(part, whole)
    outline = Surface.of(part, whole, SPLITS).thinned(voxel / SPLITS)
    if len(outline.points) < NEIGHBOURS:
        return part
    points = outline.points % part.lengths % part.lengths  # once may round up to the length itself
    tree = KDTree(points, boxsize=part.lengths)
    distances, neighbours = tree.query(points, NEIGHBOURS)
    normals = outline.normals[neighbours]
    cosines = np.einsum("pna,pa->pn", normals, outline.normals)
    weights = np.exp(-0.5 * (distances / (WIDTH * voxel)) ** 2 - (1 - cosines) / TURN**2)
    weights /= weights.sum(1, keepdims=True)
    chords = shortest(points[neighbours] - points[:, None], part.lengths)
    # Along the mean of its two normals, a chord of a circle has no height. So arcs keep their radii.
    moves = np.einsum("pn,pna,pna->p", weights, chords, normals + outline.normals[:, None]) / 2
    centres = (np.moveaxis(np.indices(part.shape), 0, -1) + 0.5) * part.spacing
    _, nearest = tree.query(centres, NEAREST)
    return LevelSet(part.values - moves[nearest].mean(-1, dtype=np.float32), part.spacing)
