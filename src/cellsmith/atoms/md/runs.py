"""All that is known of one run, and the folder in which it lies while the job works.

The run at place N of the output has three files. N.extxyz and N.csv grow by a frame at a time. N.npz is
replaced whole, and says how many of those frames count: a run that goes on from it first drops the others.
"""

import io
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib.resources.abc import Traversable
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from ase import Atoms

from cellsmith.atoms.driver.state import Values
from cellsmith.atoms.files import records
from cellsmith.atoms.md.history import SampleHistory
from cellsmith.core.errors import InputError
from cellsmith.core.output import replacing
from cellsmith.core.stored import DAMAGE, DYNAMICS_RESTART, cause_of

STATE = "state."  # before the name of each of the device's fields
SCALARS = ("atoms", "step", "frames", "timestep_fs", "thermostat_time_fs")
LINES_ABOVE_ATOMS = 2  # in an extxyz frame
START_ANEW = "start anew with --overwrite and no --resume"


@dataclass
class Run:
    place: int
    atoms: int
    step: int = 0  # the last that was seen
    frames: int = 0
    timestep_fs: float = 0.0
    thermostat_time_fs: float | None = None
    history: SampleHistory = field(default_factory=SampleHistory)
    state: Values | None = None  # to go on from, at `step` or before. A failed run has none
    result: bytes = b""  # as a record, once it has ended

    @property
    def has_failed(self) -> bool:
        return bool(self.result) and self.state is None

    @property
    def fewest_steps(self) -> int:
        """Of a job that this run can be part of."""
        is_between_steps = self.frames > 0 and (self.has_failed or not self.result)
        return self.step + 1 if is_between_steps else self.step

    def is_over(self, steps: int) -> bool:
        return self.has_failed or (bool(self.result) and self.step == steps)

    def final(self) -> Atoms:
        return records.decode(self.result)


def load_run(folder: Traversable, place: int) -> Run:
    """From a folder on the disk, or in a zip file."""
    path = folder / f"{place}.npz"
    try:
        with np.load(io.BytesIO(path.read_bytes())) as stored:
            scalars = json.loads(stored["scalars"].item())
            DYNAMICS_RESTART.check(scalars)
            fields = {name.removeprefix(STATE): stored[name] for name in stored if name.startswith(STATE)}
            return Run(
                place,
                **{name: scalars[name] for name in SCALARS},
                history=SampleHistory(stored.get("samples")),
                state=fields or None,
                result=stored["result"].tobytes(),
            )
    except (*DAMAGE, BadZipFile, EOFError) as error:
        raise InputError(f"cannot resume from {path}: {cause_of(error)}; {START_ANEW}") from None


def _cut(path: Path, lines: int) -> None:
    with path.open("a+b") as file:
        file.seek(0)
        whole = sum(line.endswith(b"\n") for line in islice(file, lines))
        if whole < lines:
            raise InputError(f"{path} has lost frames; {START_ANEW}")
        file.truncate(file.tell())


class RunFolder:
    """It keeps each run's log, and with `has_frames` its trajectory."""

    def __init__(self, path: Path, has_frames: bool) -> None:
        self.path = path
        self.has_frames = has_frames

    def log(self, place: int) -> Path:
        return self.path / f"{place}.csv"

    def frames(self, place: int) -> Path:
        return self.path / f"{place}.extxyz"

    def saved(self, place: int) -> Path:
        return self.path / f"{place}.npz"

    def runs(self, places: Iterable[int]) -> Iterator[Run]:
        return (load_run(self.path, place) for place in places)

    def places(self) -> list[int]:
        """Of the runs that have been saved."""
        return sorted(int(path.stem) for path in self.path.glob("[0-9]*.npz"))

    def open(self, place: int, atoms: int) -> Run:
        """The run as it was last saved, or a new one."""
        run = load_run(self.path, place) if self.saved(place).exists() else Run(place, atoms)
        _cut(self.log(place), run.frames and run.frames + 1)  # the header comes with the first row
        if self.has_frames:
            _cut(self.frames(place), run.frames * (atoms + LINES_ABOVE_ATOMS))
        return run

    def save(self, run: Run) -> None:
        """Its frames reach the disk first."""
        for path in (self.log(run.place), self.frames(run.place)):
            if path.exists():
                with path.open("ab") as file:
                    os.fsync(file.fileno())
        arrays: dict[str, Any] = {STATE + name: values for name, values in (run.state or {}).items()}
        samples = run.history.samples()
        if samples is not None:
            arrays["samples"] = samples
        scalars = json.dumps(DYNAMICS_RESTART.written() | {name: getattr(run, name) for name in SCALARS})
        with replacing(self.saved(run.place)) as partial:
            result = np.frombuffer(run.result, np.uint8)
            np.savez(partial, scalars=scalars, result=result, **arrays)
