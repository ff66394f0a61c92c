"""The graph of the contacts between atoms, and the directions in which it is periodic.

An edge joins atom i to an image of atom j. Where a path of edges leads from an atom to one of its own images,
the lattice vector between the two is a period of the graph. The periods span no direction for molecules, one
for wires, two for sheets and three for a crystal, whatever the cell's basis. Time is linear in atoms.
"""

from typing import NamedTuple

import numpy as np

IMAGE_BASE = 1 << 20  # an image (a, b, c) is the one number (a base + b) base + c, so that images add
MOST_CANDIDATES = 20_000  # for each atom, on average; diamond has 1,000 around a cutoff of 7 A
CHUNK = 1 << 15  # pairs of an atom and a bin that are searched at once


class TooDense(Exception):
    """The atoms lie so thick that no list of their contacts is linear in their number."""


class Contacts(NamedTuple):
    """Each edge once."""

    first: np.ndarray
    second: np.ndarray
    image: np.ndarray
    length: np.ndarray

    def where(self, chosen: np.ndarray) -> "Contacts":
        return Contacts(*(column[chosen] for column in self))


class Connection(NamedTuple):
    directions: np.ndarray  # [0 to 3, 3]: an orthonormal basis of the periods
    pieces: int  # connected parts in one cell


def _half_stencil(reach: np.ndarray) -> np.ndarray:
    """Steps from a bin to those around it: first to itself, then one of each opposite pair."""
    steps = np.indices(2 * reach + 1).reshape(3, -1).T - reach
    return steps[len(steps) // 2 :]


def find_contacts(positions: np.ndarray, lattice: np.ndarray, cutoff: float) -> Contacts:
    """`lattice` is from `search_lattice`. Bins are found by bisection, so vacuum costs nothing."""
    inverse = np.linalg.inv(lattice)
    heights = 1 / np.linalg.norm(inverse, axis=0)
    bins = np.clip(heights // cutoff, 1, IMAGE_BASE).astype(np.int64)
    reach = np.ceil(cutoff * bins / heights)
    if np.prod(2 * reach + 1) > MOST_CANDIDATES:
        raise TooDense
    steps = _half_stencil(reach.astype(np.int64))
    fractions = (positions @ inverse + 0.5) % 1
    wrapped = fractions @ lattice
    homes = np.minimum((fractions * bins).astype(np.int64), bins - 1)
    strides = np.array([bins[1] * bins[2], bins[2], 1])
    order = np.argsort(homes @ strides, kind="stable")
    keys = (homes @ strides)[order]
    wrapped_in_order = wrapped[order]
    parts = []
    for atoms in np.array_split(order, 1 + len(order) * len(steps) // CHUNK):
        images, targets = np.divmod((homes[atoms, None] + steps).reshape(-1, 3), bins)
        starts = np.searchsorted(keys, targets @ strides, "left")
        counts = np.searchsorted(keys, targets @ strides, "right") - starts
        if counts.sum() > MOST_CANDIDATES * len(atoms):
            raise TooDense
        visit = np.repeat(np.arange(len(counts)), counts)
        rows = np.arange(len(visit)) + np.repeat(starts + counts - counts.cumsum(), counts)
        centres = np.repeat(wrapped[atoms], len(steps), axis=0) - images @ lattice
        vectors = wrapped_in_order.take(rows, axis=0) - np.repeat(centres, counts, axis=0)
        squares = np.einsum("ij,ij->i", vectors, vectors)
        near = np.flatnonzero(squares < cutoff**2)
        visit = visit[near]
        codes = images @ [IMAGE_BASE**2, IMAGE_BASE, 1]
        found = Contacts(atoms[visit // len(steps)], order[rows[near]], codes[visit], np.sqrt(squares[near]))
        parts.append(found.where((visit % len(steps) > 0) | (found.first < found.second)))
    return Contacts(*map(np.concatenate, zip(*parts, strict=True)))


def _decoded(codes: np.ndarray) -> np.ndarray:
    centre = IMAGE_BASE // 2
    shifted = codes + centre * (IMAGE_BASE**2 + IMAGE_BASE + 1)
    return np.column_stack(np.unravel_index(shifted, (IMAGE_BASE,) * 3)) - centre


def connect(contacts: Contacts, atoms: int, lattice: np.ndarray) -> Connection:
    """Merge the atoms into trees, many at a time. An edge within one tree closes a loop, maybe a period."""
    first, second, image, _ = contacts
    pieces = atoms
    loops = [np.zeros(1, np.int64)]
    while True:
        closed = first == second
        loops.append(np.unique(image[closed]))
        first = first[~closed]
        second = second[~closed]
        image = image[~closed]
        if not len(first):
            break
        # The higher root of an edge hangs from the lower one, by any one of its edges.
        higher = np.maximum(first, second)
        edge_of = np.full(atoms, -1)
        edge_of[higher] = np.arange(len(higher))
        edges = edge_of[edge_of >= 0]
        pieces -= len(edges)
        root = np.arange(atoms)
        root[higher[edges]] = np.minimum(first, second)[edges]
        offset = np.zeros(atoms, np.int64)  # the image of each atom that belongs with its root
        offset[higher[edges]] = np.where(second[edges] > first[edges], image[edges], -image[edges])
        while (root[root] != root).any():
            offset += offset[root]
            root = root[root]
        image = image + offset[first] - offset[second]
        first = root[first]
        second = root[second]
    periods = _decoded(np.concatenate(loops))
    axes = np.linalg.svd(periods @ lattice, full_matrices=False)[2]
    return Connection(axes[: np.linalg.matrix_rank(periods)], pieces)
