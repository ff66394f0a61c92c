"""Every step of every structure, in ASE's trajectory format. A structure's steps stand together.

A job packs each structure's steps into its journal, and makes the file from that at the end. A Python call
writes them as structures finish, from a thread of its own so that the loop goes on meanwhile.
"""

import io
import math
import shutil
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np
from ase import Atoms
from numpy.lib import format as npy

from cellsmith.atoms.driver.recorder import FRAME_FIELDS, CallRecorder, Recorder, Steps
from cellsmith.atoms.driver.results import result, stresses
from cellsmith.core.errors import InputError
from cellsmith.core.output import check_output, locking, replacing, scratch_path

if TYPE_CHECKING:
    from ase.io.trajectory import TrajectoryWriter

BACKLOG = 2_000  # structures whose steps may wait for the thread
MARK = "cellsmith_trajectory"  # in the file's description


def check_trajectory(path: Path, overwrite: bool) -> None:
    if path.suffix != ".traj":
        raise InputError(f"a trajectory is written in ASE's format, so {path} must end in .traj")
    check_output(path, overwrite)


def pack_steps(steps: Steps, file: IO[bytes]) -> None:
    """Write an .npy array of each field of the frames, then the structure as a trajectory of one frame."""
    from ase.io.trajectory import TrajectoryWriter

    if not steps.count:
        return
    for name in FRAME_FIELDS:
        field = steps.frame[name]
        header = {"descr": field.base.str, "fortran_order": False, "shape": (steps.count, *field.shape)}
        npy.write_array_header_1_0(file, header)
        for block in steps.blocks():
            file.write(block[name].tobytes())
    structure = io.BytesIO()
    TrajectoryWriter(structure, master=True).write(steps.atoms.copy())  # a copy has no calculator
    file.write(structure.getvalue())


class PackedSteps(NamedTuple):
    """Where what `pack_steps` wrote lies in a file."""

    file: IO[bytes]
    start: int
    size: int


class _RowReader:
    """The .npy array at a file's position, which is read a row at a time. The position moves past it."""

    def __init__(self, file: IO[bytes]) -> None:
        npy.read_magic(file)
        self._shape, _, self._dtype = npy.read_array_header_1_0(file)
        self._file = file
        self._start = file.tell()
        self._row_bytes = math.prod(self._shape[1:]) * self._dtype.itemsize
        file.seek(self._start + self._shape[0] * self._row_bytes)

    def __iter__(self) -> Iterator[np.ndarray]:
        for row in range(self._shape[0]):
            self._file.seek(self._start + row * self._row_bytes)
            yield np.frombuffer(self._file.read(self._row_bytes), self._dtype).reshape(self._shape[1:])


class Trajectory:
    def __init__(self, writer: "TrajectoryWriter") -> None:
        self._writer = writer

    def _add(self, atoms: Atoms, place: int, frames: Iterable[Sequence[np.ndarray]]) -> None:
        for step, (positions, cell, energy, forces, virial) in enumerate(frames):
            numbers = {"energy": float(energy), "forces": forces, "stress": stresses(cell, virial)}
            self.add_frame(result(atoms, {"structure": place, "step": step}, positions, cell, numbers))

    def add_frame(self, atoms: Atoms) -> None:
        self._writer.write(atoms)

    def add(self, steps: Steps, place: int) -> None:
        with closing(steps):
            self._add(steps.atoms, place, (frame for block in steps.blocks() for frame in block))

    def add_packed(self, packed: PackedSteps, place: int) -> None:
        from ase.io.trajectory import TrajectoryReader

        file, start, size = packed
        if not size:
            return
        file.seek(start)
        fields = [_RowReader(file) for _ in FRAME_FIELDS]
        atoms = TrajectoryReader(io.BytesIO(file.read(start + size - file.tell())))[0]
        self._add(atoms, place, zip(*fields, strict=True))


@contextmanager
def writing(path: Path, job: str | None = None) -> Iterator[Trajectory]:
    from ase.io.trajectory import TrajectoryWriter

    with replacing(path) as partial, TrajectoryWriter(partial, master=True) as writer:
        writer.set_description({MARK: job})
        yield Trajectory(writer)


@contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    folder = scratch_path(path)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)  # it is made only if it is needed


@contextmanager
def recording(path: Path | None, overwrite: bool) -> Iterator[Recorder | None]:
    """Yield a recorder for a `Runner`. A run that is cut short keeps the steps of finished structures."""
    if path is None:
        yield None
        return
    pending: deque[Future[None]] = deque()
    interruption = None

    def deliver(key: int, steps: Steps) -> None:
        while pending and (pending[0].done() or len(pending) > BACKLOG):
            pending.popleft().result()
        pending.append(thread.submit(trajectory.add, steps, key))

    with locking([path]):
        check_trajectory(path, overwrite)
        with scratch_folder(path) as folder, writing(path) as trajectory, ThreadPoolExecutor(1) as thread:
            try:
                yield CallRecorder(folder, deliver)
            except (GeneratorExit, KeyboardInterrupt) as error:
                interruption = error
            for future in pending:
                future.result()
    if interruption is not None:
        raise interruption
