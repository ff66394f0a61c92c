"""The rows that each slot owns. They are consecutive, and come from the smallest gap that fits."""

from bisect import bisect_left, insort

import numpy as np


def row_numbers(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The rows of each structure in turn."""
    return np.arange(sizes.sum()) + np.repeat(starts + sizes - sizes.cumsum(), sizes)


class Rows:
    def __init__(self, atoms: int, slots: int) -> None:
        self.owner = np.zeros(atoms, np.int64)  # slot 0 owns the free rows
        self.free_slots = list(range(slots - 1, 0, -1))
        self._gaps = [(atoms, 0)]  # size and first row, sorted

    def take(self, size: int) -> tuple[int, int] | None:
        """A slot and its first row, if there is room. `assign` must follow before the next `release`."""
        place = bisect_left(self._gaps, (size, 0))
        if place == len(self._gaps) or not self.free_slots:
            return None
        room, start = self._gaps.pop(place)
        if room > size:
            insort(self._gaps, (room - size, start + size))
        return self.free_slots.pop(), start

    def assign(self, slots: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> None:
        self.owner[row_numbers(starts, sizes)] = np.repeat(slots, sizes)

    def release(self, slots: list[int]) -> None:
        self.free_slots += slots
        self.owner[np.isin(self.owner, slots, kind="table")] = 0
        ends = np.flatnonzero(np.diff(np.concatenate([[False], self.owner == 0, [False]])))
        starts = ends[::2]
        self._gaps = sorted(zip((ends[1::2] - starts).tolist(), starts.tolist(), strict=True))
