"""An image whose voxels may hold several phases, as an index into a table of mixtures.

Voxels with nearly the same shares take one row, which holds their mean. So every phase keeps its volume, and
a share that has no near neighbour, such as that along a flat face, stays exact.
"""

from typing import NamedTuple

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.voxels.labels import count_labels, index_labels

MOST_ROWS = 65_535  # with void, their index fits two bytes
LEAST_SHARE = 1e-3  # a trace below this would carry little, and slow the solver down
# The steps of a share from 0 to 1, and the rows that they are worth. The first that needs no more is taken.
STEPS = {512: 2048, 128: 4096, 32: 8192, 8: MOST_ROWS, 2: MOST_ROWS}


class Mixtures(NamedTuple):
    labels: np.ndarray  # [mixture, slot]
    shares: np.ndarray  # [mixture, slot]; a mixture's add up to 1


class MixedImage(NamedTuple):
    voxels: np.ndarray  # each voxel's row
    rows: Mixtures

    @property
    def shape(self) -> tuple[int, ...]:
        return self.voxels.shape


def split(image: np.ndarray) -> np.ndarray:
    """Each voxel as two along every axis."""
    for axis in range(image.ndim):
        image = image.repeat(2, axis)
    return image


def _alike(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of the rows of a table of small whole numbers: the first of each kind, and each one's kind."""
    first = kinds = np.zeros(len(columns), np.int64)
    for column in columns.T:
        keys = kinds * (column.max(initial=0) + 1) + column
        _, first, kinds = np.unique(keys, return_index=True, return_inverse=True)
    return first, kinds


def _merged(mixtures: Mixtures, most: int) -> tuple[Mixtures, np.ndarray]:
    """At most so many rows, and each mixture's row."""
    order = mixtures.labels.argsort(1)
    labels = np.take_along_axis(mixtures.labels, order, 1)
    shares = np.take_along_axis(mixtures.shares, order, 1)
    _, sets = _alike(np.searchsorted(np.unique(labels), labels))
    for steps, worth in STEPS.items():
        first, rows = _alike(np.column_stack([sets, np.rint(steps * shares[:, 1:]).astype(int)]))
        if len(first) <= min(worth, most):
            sums = np.stack([np.bincount(rows, column) for column in shares.T], 1)
            return Mixtures(labels[first], sums / sums.sum(1, keepdims=True)), rows
    raise InputError(f"the phases meet in more than {MOST_ROWS:,} ways; crop the image, or refine with sharp")


def mixed_image(labels: np.ndarray, places: np.ndarray, mixtures: Mixtures) -> MixedImage:
    """The voxels at these flat `places` hold the `mixtures`, and the others their `labels` alone."""
    labels = labels.copy("C")
    chief = mixtures.shares.argmax(1, keepdims=True)
    labels.flat[places] = np.take_along_axis(mixtures.labels, chief, 1)[:, 0]
    truly = mixtures.shares.max(1) < 1 - LEAST_SHARE
    values, _ = count_labels(labels)
    table, rows = _merged(Mixtures(*(part[truly] for part in mixtures)), MOST_ROWS - len(values))
    index = index_labels(labels, values).astype(np.uint16)
    index.flat[places[truly]] = len(values) + rows
    slots = mixtures.labels.shape[1]
    pure = Mixtures(np.repeat(values[:, None], slots, 1), np.tile(np.eye(slots)[0], (len(values), 1)))
    return MixedImage(index, Mixtures(*map(np.concatenate, zip(pure, table, strict=True))))


def from_fractions(labels: np.ndarray, fractions: np.ndarray) -> MixedImage:
    """From the `fractions` [label, x, ...], which add up to 1."""
    places = np.flatnonzero(fractions.max(0) < 1)
    shares = fractions.reshape(len(labels), -1)[:, places].T
    return mixed_image(
        labels[fractions.argmax(0)], places, Mixtures(np.broadcast_to(labels, shares.shape), shares)
    )
