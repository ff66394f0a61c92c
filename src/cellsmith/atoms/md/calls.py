"""`md` and `md_files`."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
import torch
from ase import Atoms

from cellsmith.atoms import files
from cellsmith.atoms.calls import Item, collect, run, structures_of
from cellsmith.atoms.defaults import EVERY
from cellsmith.atoms.driver.trajectory import scratch_folder
from cellsmith.atoms.dynamics import defaults
from cellsmith.atoms.dynamics.settings import DynamicsSettings
from cellsmith.atoms.files import records
from cellsmith.atoms.jobs.calls import FileName, as_optional_path, as_path, input_paths, run_job
from cellsmith.atoms.jobs.job import Request
from cellsmith.atoms.jobs.outputs import Outputs
from cellsmith.atoms.md import reports
from cellsmith.atoms.md.job import DynamicsJob, DynamicsOutcome
from cellsmith.atoms.md.recording import RunRecorder, read_log
from cellsmith.atoms.md.runs import Run, RunFolder
from cellsmith.atoms.md.summary import RunSummary, outline, summarize
from cellsmith.atoms.md.task import Simulating
from cellsmith.atoms.placement import placed, sized
from cellsmith.core.defaults import MODEL
from cellsmith.core.errors import InputError
from cellsmith.core.keywords import known_keywords
from cellsmith.core.options import as_flag
from cellsmith.core.output import locking
from cellsmith.core.timers import Timers
from cellsmith.potentials.potential import Potential


@dataclass(frozen=True)
class Simulation:
    status: str  # finished or failed
    atoms: Atoms  # at the end, with momenta. Of a failed run, as it came in, with info["reason"]
    log: dict[str, np.ndarray]  # a value for each frame
    summary: RunSummary

    def __repr__(self) -> str:
        return f"Simulation({self.atoms.get_chemical_formula()}, {self.status}, {self.summary.steps} steps)"


class _Session:
    """The runs of one call. A run's samples are dropped when it ends, unless it is to be plotted."""

    def __init__(self, task: Simulating, potential: Potential, folder: RunFolder) -> None:
        self._settings = task.dynamics
        self._folder = folder
        self._recorder = RunRecorder(folder, task.dynamics, task.every)
        self._runner = task.streamer(potential, Timers(), self._recorder)
        self.provenance = self._runner.provenance
        self.summaries: dict[int, RunSummary] = {}
        self.first_runs: list[Run] = []

    def stream(self, structures: Iterable[tuple[int, Atoms]]) -> Iterator[tuple[int, Atoms]]:
        for place, atoms in self._runner.stream(self._recorder.opening(structures)):
            ended = self._recorder.close(place, atoms)
            self.summaries[place] = summarize(ended, atoms, self._settings)
            if place < reports.MOST_PLOTTED and ended.frames:
                ended.result = records.encode(atoms)
                self.first_runs.append(ended)
            yield place, atoms

    @property
    def places(self) -> list[int]:
        """Of the runs that have begun."""
        return sorted([*self.summaries, *self._recorder.running])

    def simulation(self, place: int, atoms: Atoms) -> Simulation:
        summary = self.summaries.get(place) or outline(Run(place, len(atoms)), atoms)
        return Simulation(atoms.info["status"], atoms, read_log(self._folder.log(place)), summary)


def _keeping_places(items: Iterable[Item], replicas: int) -> Iterator[Item]:
    for item in items:
        yield from [item] * replicas if isinstance(item, files.Unreadable) else [item]


@known_keywords
def md(
    structures: object,
    model: object = MODEL,
    *,
    steps: int,
    ensemble: str = defaults.ENSEMBLE,
    temperature_k: float | Sequence[float] | None = None,
    ramp_to_k: float | None = None,
    timestep_fs: float | None = None,
    thermostat: str | None = None,
    thermostat_time_fs: float | None = None,
    pressure_gpa: float | Sequence[float] | None = None,
    barostat: str | None = None,
    barostat_time_fs: float | None = None,
    strain_mask: Sequence[int] | None = None,
    cell: str | None = None,
    swap: str | Sequence[str] | None = None,
    swap_every: int | None = None,
    swap_only: bool = False,
    seed: int = defaults.SEED,
    every: int = EVERY,
    trajectory: FileName | None = None,
    log: FileName | None = None,
    plot: FileName | None = None,
    overwrite: bool = False,
    format: str | None = None,
    types: Sequence[str] | None = None,
    device: str | torch.device | None = None,
    precision: str | None = None,
    head: str | None = None,
    d3: str | None = None,
) -> list[Simulation]:
    """Run molecular dynamics or swap Monte Carlo. Each structure gets a run at each temperature and pressure.

    structures and model: as for `relax`.
    every: the steps from one frame of the log and the trajectory to the next.
    """
    settings = DynamicsSettings(
        steps=steps,
        ensemble=ensemble,
        temperature_k=temperature_k,
        ramp_to_k=ramp_to_k,
        timestep_fs=timestep_fs,
        thermostat=thermostat,
        thermostat_time_fs=thermostat_time_fs,
        pressure_gpa=pressure_gpa,
        barostat=barostat,
        barostat_time_fs=barostat_time_fs,
        strain_mask=strain_mask,
        cell=cell,
        swap=swap,
        swap_every=swap_every,
        swap_only=swap_only,
        seed=seed,
    )
    task = Simulating(settings, every)
    frames_path = as_optional_path("trajectory", trajectory)
    log_path = as_optional_path("log", log)
    plot_path = as_optional_path("plot", plot)
    paths = [path for path in (frames_path, log_path, plot_path) if path is not None]
    if as_flag("overwrite", overwrite) and not paths:
        raise InputError("overwrite replaces a trajectory, a log or a plot, and none was asked for")
    with ExitStack() as stack:
        stack.enter_context(locking(paths))
        reports.check_reports(frames_path, log_path, plot_path, overwrite)
        items = structures_of(structures, format, types, frames_path)
        seconds, items = sized(items, task.expected_calls, model, device)
        potential = placed(model, device, precision, head, None, seconds, d3=d3, more_trials=task.trials)
        beside = paths[0] if paths else Path(tempfile.gettempdir(), "cellsmith")
        folder = RunFolder(stack.enter_context(scratch_folder(beside)), has_frames=frames_path is not None)
        folder.path.mkdir()
        session = _Session(task, potential, folder)
        try:
            results = list(run(session, _keeping_places(task.replicas(items), settings.replicas)))
        except KeyboardInterrupt:
            reports.write_frames(frames_path, log_path, folder, session.places, None)
            raise
        reports.write_frames(frames_path, log_path, folder, session.places, None)
        if plot_path is not None:
            shown = sorted(session.first_runs, key=lambda each: each.place)
            reports.write_plot(plot_path, shown, len(results), settings, None)
        return [session.simulation(*result) for result in enumerate(collect(results))]


@known_keywords
def md_files(
    inputs: FileName | Iterable[FileName],
    output: FileName,
    model: object = MODEL,
    *,
    steps: int,
    ensemble: str = defaults.ENSEMBLE,
    temperature_k: float | Sequence[float] | None = None,
    ramp_to_k: float | None = None,
    timestep_fs: float | None = None,
    thermostat: str | None = None,
    thermostat_time_fs: float | None = None,
    pressure_gpa: float | Sequence[float] | None = None,
    barostat: str | None = None,
    barostat_time_fs: float | None = None,
    strain_mask: Sequence[int] | None = None,
    cell: str | None = None,
    swap: str | Sequence[str] | None = None,
    swap_every: int | None = None,
    swap_only: bool = False,
    seed: int = defaults.SEED,
    every: int = EVERY,
    trajectory: FileName | None = None,
    log: FileName | None = None,
    plot: FileName | None = None,
    summary: FileName | None = None,
    output_format: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    format: str | None = None,
    types: Sequence[str] | None = None,
    device: str | torch.device | None = None,
    precision: str | None = None,
    head: str | None = None,
    d3: str | None = None,
) -> DynamicsOutcome | None:
    """Do what `cellsmith md` does, with any model that `relax` takes. Ranks but the first get None."""
    settings = DynamicsSettings(
        steps=steps,
        ensemble=ensemble,
        temperature_k=temperature_k,
        ramp_to_k=ramp_to_k,
        timestep_fs=timestep_fs,
        thermostat=thermostat,
        thermostat_time_fs=thermostat_time_fs,
        pressure_gpa=pressure_gpa,
        barostat=barostat,
        barostat_time_fs=barostat_time_fs,
        strain_mask=strain_mask,
        cell=cell,
        swap=swap,
        swap_every=swap_every,
        swap_only=swap_only,
        seed=seed,
    )
    outputs = Outputs(
        results=as_path("output", output),
        summary=as_optional_path("summary", summary),
        trajectory=as_optional_path("trajectory", trajectory),
        log=as_optional_path("log", log),
        plot=as_optional_path("plot", plot),
    )
    request = Request(
        inputs=input_paths(inputs),
        outputs=outputs,
        output_format=output_format,
        resume=resume,
        overwrite=overwrite,
        format=format,
        types=types,
        model=model,
        device=device,
        precision=precision,
        head=head,
        d3=d3,
    )
    return cast(DynamicsOutcome | None, run_job(DynamicsJob(Simulating(settings, every), request)))
