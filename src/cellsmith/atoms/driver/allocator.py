"""Hands out a batch's rows, or its slots, in consecutive runs from the smallest gap that fits."""

from bisect import bisect_left, insort

import numpy as np


def runs(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The numbers of each run in turn."""
    return np.arange(sizes.sum()) + np.repeat(starts + sizes - sizes.cumsum(), sizes)


class Allocator:
    """Of the numbers from `first` to below `stop`."""

    def __init__(self, first: int, stop: int) -> None:
        self.owner = np.zeros(stop, np.int64)  # a slot; slot 0 owns what is free
        self._first = first
        self._gaps = [(stop - first, first)]  # size and start, sorted

    def has_room(self, size: int) -> bool:
        return bool(self._gaps) and self._gaps[-1][0] >= size

    def take(self, size: int) -> int:
        """The start of a run. Its `owner` must be set before the next `release`."""
        room, start = self._gaps.pop(bisect_left(self._gaps, (size, 0)))
        if room > size:
            insort(self._gaps, (room - size, start + size))
        return start

    def release(self, owners: list[int]) -> None:
        leaves = np.zeros(max(self.owner.max(), *owners) + 1, bool)
        leaves[owners] = True
        self.owner[leaves[self.owner]] = 0
        free = np.concatenate([[False], self.owner[self._first :] == 0, [False]])
        edges = self._first + np.flatnonzero(free[1:] != free[:-1])
        starts = edges[::2]
        sizes = edges[1::2] - starts
        self._gaps = sorted(zip(sizes.tolist(), starts.tolist(), strict=True))
