"""Flat squares of a grid, merged into strips one square wide, and cut into few triangles.

A strip takes in every vertex that lies on its long sides, so each of its edges meets just one other triangle.
Nodes are flat indices, in which a strip runs along the last axis.
"""

import numpy as np


def ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All numbers from each start up to its stop, and which pair each is from."""
    counts = stops - starts
    owners = np.repeat(np.arange(len(counts)), counts)
    return np.arange(len(owners)) + (stops - counts.cumsum())[owners], owners


def strip_ends(squares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first and the last node of each strip's lower side, for squares [..., across, along]."""
    padded = np.pad(squares, [(0, 0)] * (squares.ndim - 2) + [(0, 1), (1, 1)])
    ends = np.flatnonzero(padded[..., 1:] != padded[..., :-1])
    return ends[::2], ends[1::2]


def fans(vertices: np.ndarray, first: np.ndarray, last: np.ndarray, up: int) -> np.ndarray:
    """The nodes [triangle, 3] of strips whose upper side is `up` nodes on, given the sorted `vertices`.

    Segments of the lower side fan to the upper's first node, and the upper's to the lower's last. The
    triangles' normal is along x across.
    """
    low, owners = ranges(*np.searchsorted(vertices, [first, last]))
    lower = np.stack([vertices[low], vertices[low + 1], first[owners] + up], 1)
    high, owners = ranges(*np.searchsorted(vertices, [first + up, last + up]))
    upper = np.stack([vertices[high + 1], vertices[high], last[owners]], 1)
    return np.concatenate([lower, upper])
