"""Every step of every structure, in ASE's trajectory format. A structure's steps stand together.

A job packs each structure's steps into its journal, and makes the file from that at the end. A Python call
writes them as structures finish, from a thread of its own so that the loop goes on meanwhile.
"""

import io
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from ase import Atoms

from cellsmith.atoms.driver.entries import Entry
from cellsmith.atoms.driver.results import recorded_step
from cellsmith.core.errors import InputError
from cellsmith.core.output import check_output, locking, replacing

if TYPE_CHECKING:
    from ase.io.trajectory import TrajectoryWriter

BACKLOG = 2_000  # structures whose steps may wait in memory
MARK = "cellsmith_trajectory"  # in the file's description
FRAME_PARTS = ("positions", "cell", "energy", "forces", "virial")


def check_trajectory(path: Path, overwrite: bool) -> None:
    if path.suffix != ".traj":
        raise InputError(f"a trajectory is written in ASE's format, so {path} must end in .traj")
    check_output(path, overwrite)


def pack_steps(entry: Entry) -> bytes:
    """An .npy array of each part of the frames, and then the structure as a trajectory of one frame."""
    from ase.io.trajectory import TrajectoryWriter

    if not entry.frames:
        return b""
    steps = io.BytesIO()
    for part in zip(*entry.frames, strict=True):
        np.save(steps, np.array(part))
    structure = io.BytesIO()
    TrajectoryWriter(structure, master=True).write(entry.atoms.copy())  # a copy has no calculator
    return steps.getvalue() + structure.getvalue()


class Trajectory:
    def __init__(self, writer: "TrajectoryWriter") -> None:
        self._writer = writer

    def add(self, atoms: Atoms, place: int, frames: Iterable[Sequence]) -> None:
        for step, frame in enumerate(frames):
            self._writer.write(recorded_step(atoms, {"structure": place, "step": step}, *frame))

    def add_packed(self, packed: bytes, place: int) -> None:
        from ase.io.trajectory import TrajectoryReader

        if not packed:
            return
        steps = io.BytesIO(packed)
        parts = [np.load(steps) for _ in FRAME_PARTS]
        atoms = TrajectoryReader(io.BytesIO(steps.read()))[0]
        self.add(atoms, place, zip(*parts, strict=True))


@contextmanager
def writing(path: Path, job: str | None = None) -> Iterator[Trajectory]:
    from ase.io.trajectory import TrajectoryWriter

    with replacing(path) as partial, TrajectoryWriter(partial, master=True) as writer:
        writer.set_description({MARK: job})
        yield Trajectory(writer)


@contextmanager
def recording(path: Path | None, overwrite: bool) -> Iterator[Callable[[Entry], None] | None]:
    """Yield what a `Runner` calls with a finished structure. A run that is cut short keeps its steps."""
    if path is None:
        yield None
        return
    pending: deque[Future] = deque()
    interruption = None

    def record(entry: Entry) -> None:
        while pending and (pending[0].done() or len(pending) > BACKLOG):
            pending.popleft().result()
        pending.append(thread.submit(trajectory.add, entry.atoms, entry.key, entry.frames))

    with locking([path]):
        check_trajectory(path, overwrite)
        with writing(path) as trajectory, ThreadPoolExecutor(1) as thread:
            try:
                yield record
            except (GeneratorExit, KeyboardInterrupt) as error:
                interruption = error
            for future in pending:
                future.result()
    if interruption is not None:
        raise interruption
