"""The frames of running structures, kept on disk so that memory is flat over any number of steps.

A `Recorder` says which fields it wants, and when. They are downloaded behind those steps and no others.
`CallRecorder` keeps every force call, as a record of float64: positions, cell, energy, forces and virial.
"""

import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import ClassVar

import numpy as np
from ase import Atoms

from cellsmith.atoms.driver.entries import Entry, Group, Preparation
from cellsmith.atoms.driver.state import Values

FRAME_FIELDS = ("positions", "cell", "energy", "forces", "virial")
BUFFER_BYTES = 1 << 15  # of a structure's frames, in memory. A usual relaxation then needs no file


class Recorder(ABC):
    fields: ClassVar[tuple[str, ...]]  # of the state, which make a frame
    keeps_state: ClassVar[bool] = False  # whether `finish` gets every field, or only those of the results

    @abstractmethod
    def begin(self, group: Group[Preparation]) -> None:
        """At each admission. A group that goes on from an earlier state will repeat the frames since."""

    @abstractmethod
    def add(self, entry: Entry[Preparation], frame: Values) -> int:
        """Return in how many steps, at the soonest, its next frame is due. It may have sat this step out."""

    @abstractmethod
    def finish(self, group: Group[Preparation], state: Values) -> None:
        """The group has ended in this state, well or not. Its results come after this call."""

    @abstractmethod
    def discard(self, group: Group[Preparation]) -> None:
        """The group fits in no batch. It may have begun."""


@lru_cache(maxsize=256)
def frame_type(atoms: int) -> np.dtype:
    shapes = ((atoms, 3), (3, 3), (), (atoms, 3), (3, 3))
    return np.dtype([(name, np.float64, shape) for name, shape in zip(FRAME_FIELDS, shapes, strict=True)])


class Steps:
    """One structure's frames, one for each force call. All but the latest few are in the file at `path`."""

    def __init__(self, atoms: Atoms, path: Path) -> None:
        self.atoms = atoms
        self.frame = frame_type(len(atoms))
        self.count = 0
        self.calls = 0  # of the last frame; more than `count` for a run that began at a checkpoint
        self._path = path
        self._has_file = False
        self._buffer = bytearray()

    def add(self, frame: Values) -> None:
        for name in FRAME_FIELDS:
            self._buffer += frame[name].tobytes()
        self.count += 1
        self.calls += 1
        if len(self._buffer) > BUFFER_BYTES:
            self._spill()

    def _spill(self) -> None:
        self._path.parent.mkdir(exist_ok=True)
        with self._path.open("ab") as file:
            file.write(self._buffer)
        self._has_file = True
        self._buffer.clear()

    def rewind(self, calls: int) -> None:
        """Drop the frames after that many force calls."""
        if self.count and calls < self.calls:
            self.count = max(self.count - (self.calls - calls), 0)
            self._spill()
            os.truncate(self._path, self.count * self.frame.itemsize)
        self.calls = calls

    def blocks(self) -> Iterator[np.ndarray]:
        """The frames in order, a few at a time."""
        if self._has_file:
            size = (BUFFER_BYTES // self.frame.itemsize + 1) * self.frame.itemsize
            with self._path.open("rb") as file:
                for block in iter(lambda: file.read(size), b""):
                    yield np.frombuffer(block, self.frame)
        yield np.frombuffer(bytes(self._buffer), self.frame)

    def close(self) -> None:
        if self._has_file:
            self._path.unlink()


class CallRecorder(Recorder):
    """`deliver` gets a group's key with the steps of each member, before its results. It closes them.

    `folder` is made when it is first needed. Removing it is the caller's task.
    """

    fields = ("calls", *FRAME_FIELDS)

    def __init__(self, folder: Path, deliver: Callable[[int, Steps], None]) -> None:
        self._folder = folder
        self._deliver = deliver
        self._numbers = itertools.count()
        self._open: dict[object, Steps] = {}  # by entry

    def begin(self, group: Group[Preparation]) -> None:
        for member, entry in enumerate(group.entries):
            if entry not in self._open:
                self._open[entry] = Steps(entry.atoms, self._folder / str(next(self._numbers)))
            self._open[entry].rewind(0 if group.saved is None else int(group.saved["calls"][member]))

    def add(self, entry: Entry[Preparation], frame: Values) -> int:
        steps = self._open[entry]
        if frame["calls"][0] > steps.calls:
            steps.add(frame)
        return 1

    def finish(self, group: Group[Preparation], state: Values) -> None:
        for entry in group.entries:
            self._deliver(group.key, self._open.pop(entry))

    def discard(self, group: Group[Preparation]) -> None:
        for entry in group.entries:
            if entry in self._open:
                self._open.pop(entry).close()
