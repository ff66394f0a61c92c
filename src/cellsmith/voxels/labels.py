"""Passes over a whole image of labels on the host, in pieces that stay in the cache."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

CHUNK_VOXELS = 1 << 20  # few enough for a chunk's temporaries not to count beside the image
CACHED_VOXELS = 1 << 17  # and for them to stay in the cache, at 8 bytes a voxel
FEW_LABELS = 16  # up to here, one comparison for each label is faster than a sort or a search


def plane_runs(planes: slice, shape: Sequence[int], voxels: int = CHUNK_VOXELS) -> Iterator[slice]:
    """Runs of planes along the first axis, with about so many voxels in each."""
    step = max(1, voxels // math.prod(shape[1:]))
    return (slice(x, min(x + step, planes.stop)) for x in range(planes.start, planes.stop, step))


def cached_runs(image: np.ndarray) -> Iterator[slice]:
    return plane_runs(slice(0, len(image)), image.shape, CACHED_VOXELS)


def count_labels(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted values and their counts, as from `np.unique`. Only a run with a new value is sorted."""
    slowest_first = np.argsort(np.abs(labels.strides))[::-1]
    stored = labels.transpose(slowest_first)
    totals: Counter[float] = Counter()
    for run in cached_runs(stored):
        counts = {value: int(np.count_nonzero(stored[run] == value)) for value in totals}
        if sum(counts.values()) < stored[run].size:
            values, numbers = np.unique(stored[run], return_counts=True)
            seen = totals.keys() | set(values[: FEW_LABELS + 1])
            if len(seen) > FEW_LABELS:
                return np.unique(labels.ravel("K"), return_counts=True)
            counts = dict(zip(values, numbers.tolist(), strict=True))
        totals.update(counts)
    found = sorted(totals)
    return np.array(found, labels.dtype), np.array([totals[value] for value in found])


def index_labels(labels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Each voxel's place among the sorted values: in C order, and of the least type with one to spare."""
    index = np.empty(labels.shape, np.min_scalar_type(len(values)))
    # Runs along the middle axis have whole rows in both C and Fortran order, so they transpose in the cache.
    source = labels.swapaxes(0, -2)
    target = index.swapaxes(0, -2)
    for run in cached_runs(source):
        if len(values) > FEW_LABELS:
            target[run] = np.searchsorted(values, source[run])
            continue
        places = np.zeros_like(source[run], index.dtype)
        for value in values[1:]:
            places += source[run] >= value
        target[run] = places
    return index


def look_up(table: np.ndarray, index: np.ndarray) -> np.ndarray:
    """table[index], without NumPy's copy of the whole index as 8-byte numbers."""
    found = np.empty(index.shape, table.dtype)
    for run in cached_runs(index):
        table.take(index[run], out=found[run], mode="clip")  # the default mode copies `out`
    return found
