"""Runs on the device, whose frames, log rows and samples go to their folder as they come."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from ase import Atoms

from cellsmith.atoms.driver.entries import Entry, Group, Preparation
from cellsmith.atoms.driver.recorder import Recorder
from cellsmith.atoms.driver.results import result, stresses, volumes
from cellsmith.atoms.driver.state import Values
from cellsmith.atoms.dynamics.preparation import VELOCITY_NAMES, Prepared
from cellsmith.atoms.dynamics.replicas import PRESSURE_KEY, TEMPERATURE_KEY
from cellsmith.atoms.dynamics.settings import DynamicsSettings
from cellsmith.atoms.files import records
from cellsmith.atoms.jobs.outputs import JOB_KEY
from cellsmith.atoms.md.history import SAMPLED, sample_of
from cellsmith.atoms.md.runs import Run, RunFolder
from cellsmith.potentials.batch import Status

LOGGED = ("kinetic_energy", "temperature_k", "pressure_gpa")  # beside what samples and frames have
CARRIED_KEYS = ("id", "source", TEMPERATURE_KEY, PRESSURE_KEY)  # from a structure to its frames
LONGEST_WAIT = 100  # steps, so that progress shows


def _append(path: Path, content: bytes) -> None:
    """No file stays open, as a batch may hold thousands of runs."""
    with path.open("ab") as file:
        file.write(content)


class LogRow(NamedTuple):
    step: int
    time_fs: float
    potential_energy: float
    kinetic_energy: float
    conserved_energy: float
    temperature_k: float
    volume: float
    pressure_gpa: float


def _log_row(run: Run, frame: Values) -> LogRow:
    return LogRow(
        step=run.step,
        time_fs=run.step * run.timestep_fs,
        potential_energy=float(frame["energy"][0]),
        kinetic_energy=float(frame["kinetic_energy"][0]),
        conserved_energy=float(frame["conserved_energy"][0]),
        temperature_k=float(frame["temperature_k"][0]),
        volume=float(volumes(frame["cell"][0])),
        pressure_gpa=float(frame["pressure_gpa"][0]),
    )


def read_log(path: Path) -> dict[str, np.ndarray]:
    """One run's columns. They are empty if it had no frame."""
    kind = np.dtype(list(LogRow.__annotations__.items()))
    rows = np.zeros(0, kind)
    if path.exists() and path.stat().st_size:
        columns = list(range(1, len(LogRow._fields) + 1))  # after the run's place
        rows = np.loadtxt(path, kind, delimiter=",", skiprows=1, usecols=columns, ndmin=1)
    return {name: rows[name].copy() for name in LogRow._fields}


def _frame_record(run: Run, atoms: Atoms, frame: Values, marks: Mapping[str, object]) -> bytes:
    cell = frame["cell"][0]
    numbers = {
        "energy": frame["energy"][0],
        "forces": frame["forces"],
        "stress": stresses(cell, frame["virial"][0]),
    }
    moved = result(atoms, {}, frame["positions"], cell, numbers)
    moved.info = {
        "structure": run.place,
        "step": run.step,
        "time_fs": run.step * run.timestep_fs,
        "temperature_k": float(frame["temperature_k"][0]),
        **{key: atoms.info[key] for key in CARRIED_KEYS if key in atoms.info},
        **marks,
    }
    for name in atoms.arrays:
        if name.startswith("input_") or name in ("momenta", *VELOCITY_NAMES):  # of the first geometry
            del moved.arrays[name]
    if run.timestep_fs:
        moved.arrays["momenta"] = frame["momenta"]
    return records.encode(moved)


class RunRecorder(Recorder):
    """A frame is due at each multiple of `every` steps. One that comes again is passed over."""

    fields = ("positions", "momenta", "energy", "forces", "virial", *LOGGED, *SAMPLED)
    keeps_state = True

    def __init__(self, folder: RunFolder, settings: DynamicsSettings, every: int) -> None:
        self.folder = folder
        self.job: str | None = None  # the id that frames and rows carry
        self.running: dict[int, Run] = {}  # by place
        self.saved: dict[int, Values] = {}  # for the runner: the states that those go on from
        self.steps_taken = 0  # by all runs, before they were opened too
        self._settings = settings
        self._steps = settings.steps
        self._every = every
        self._run_of: dict[object, Run] = {}  # by entry

    def opening(self, structures: Iterable[tuple[int, Atoms]]) -> Iterator[tuple[int, Atoms]]:
        """Pass on those that have steps left."""
        for place, atoms in structures:
            run = self.folder.open(place, len(atoms))
            if run.is_over(self._steps):
                self.steps_taken += self._steps
                continue
            self.steps_taken += run.step
            self.running[place] = run
            run.result = b""
            if run.state is not None:
                self.saved[place] = {**run.state, "status": np.array([Status.RUNNING.value])}
            yield place, atoms

    def close(self, place: int, final: Atoms) -> Run:
        """Take a run's result."""
        run = self.running.pop(place)
        self.saved.pop(place, None)
        self.steps_taken += self._steps - run.step
        if final.info["status"] == "failed":
            run.state = None
        return run

    def begin(self, group: Group[Preparation]) -> None:
        (entry,) = group.entries
        run = self._run_of[entry] = self.running[group.key]
        prepared = cast(Prepared, entry.preparation)
        run.timestep_fs = prepared.timestep_fs
        run.thermostat_time_fs = prepared.couplings.friction

    def add(self, entry: Entry[Preparation], frame: Values) -> int:
        run = self._run_of[entry]
        step = int(frame["step"][0])
        self._reach(run, step)
        if step == run.frames * self._every:
            self._write(run, entry, frame)
        if step == run.history.next_step:
            run.history.add(sample_of(frame, run.timestep_fs))
        return min(run.frames * self._every - step, run.history.next_step - step, LONGEST_WAIT)

    def _reach(self, run: Run, step: int) -> None:
        if step > run.step:
            self.steps_taken += step - run.step
            run.step = step

    def _write(self, run: Run, entry: Entry[Preparation], frame: Values) -> None:
        marks: dict[str, object] = {} if self.job is None else {JOB_KEY: self.job}
        row = {"structure": run.place, **_log_row(run, frame)._asdict(), **marks}
        header = "" if run.frames else ",".join(row) + "\n"
        _append(self.folder.log(run.place), (header + ",".join(map(str, row.values())) + "\n").encode())
        if self.folder.has_frames:
            if self._settings.ramp_to_k is not None:
                first_k = cast(Prepared, entry.preparation).conditions.temperature_k
                marks[TEMPERATURE_KEY] = self._settings.target_k(first_k, run.step)
            _append(self.folder.frames(run.place), _frame_record(run, entry.atoms, frame, marks))
        run.frames += 1

    def finish(self, group: Group[Preparation], state: Values) -> None:
        run = self._run_of.pop(group.entries[0])
        self._reach(run, int(state["step"][0]))
        run.state = state

    def discard(self, group: Group[Preparation]) -> None:
        self._run_of.pop(group.entries[0], None)
