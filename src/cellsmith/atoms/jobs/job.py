"""A job from files to files: it holds its outputs, journals its results, and resumes or reports itself.

Rank 0 makes every decision about files, and writes the outputs.
"""

import math
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import TracebackType
from typing import TypeVar

import torch
from ase import Atoms

from cellsmith.atoms import files
from cellsmith.atoms.calls import Streamer
from cellsmith.atoms.driver import trajectory
from cellsmith.atoms.driver.recorder import CallRecorder, Steps
from cellsmith.atoms.driver.results import Provenance
from cellsmith.atoms.jobs.campaign import Campaign, Sources
from cellsmith.atoms.jobs.identity import EarlierRun, Identity, identify
from cellsmith.atoms.jobs.journal import Journal, JournalRecord
from cellsmith.atoms.jobs.outputs import JOB_KEY, Outputs, is_occupied
from cellsmith.atoms.jobs.tally import Tally
from cellsmith.atoms.jobs.tasks import Task
from cellsmith.atoms.placement import placed, sized
from cellsmith.core.claim import on_first_rank
from cellsmith.core.defaults import PRECISION
from cellsmith.core.errors import InputError
from cellsmith.core.inputs import taking
from cellsmith.core.output import STANDARD_STREAM, is_stream, locking
from cellsmith.core.ranks import join
from cellsmith.core.timers import Timers
from cellsmith.potentials.potential import Potential

Show = Callable[[int], None]  # takes how much is done
Progress = Callable[[int | None], AbstractContextManager[Show]]  # from the total, if known
Done = TypeVar("Done")


@dataclass(frozen=True, kw_only=True)
class Request:
    """A job's files, model and device, as the user gave them."""

    inputs: Sequence[Path]
    outputs: Outputs
    format: str | None
    types: Sequence[str] | None
    output_format: str | None = None
    model: object  # whatever `relax` takes
    head: str | None
    d3: str | None = None
    device: str | torch.device | None
    precision: str | None
    symmetry: bool = True
    resume: bool
    overwrite: bool


@dataclass
class Outcome:
    provenance: Provenance
    skipped: dict[Path, int]  # files that hold no structure, in each input folder
    tally: Tally = field(default_factory=Tally)
    stages: dict[str, float] = field(default_factory=dict)  # seconds
    remarks: list[str] = field(default_factory=list)  # on what the output could not hold
    finished_before: bool = False
    first_result: float | None = None  # by `time.perf_counter`

    @property
    def counts(self) -> dict[str, int]:
        """Of the structures, by their status."""
        return dict(self.tally.statuses)


def _silence(total: int | None) -> AbstractContextManager[Show]:
    return nullcontext(lambda done: None)


class Job:
    """A context that holds the job's files. Inside it, call `run` once."""

    kept = "Finished structures"  # in the journal of a job that was stopped

    def __init__(self, task: Task, request: Request) -> None:
        self.task = task
        self.request = request
        self.device, self.ranks = join(request.device, request.precision or PRECISION)
        self._timers = Timers()
        self._held = ExitStack()
        self._piped = is_stream(request.outputs.results)
        self._working = False
        self._steps: dict[int, Steps] = {}  # of finished structures, until their results are journalled

    def __enter__(self) -> "Job":
        with ExitStack() as held:
            self.outputs = self.request.outputs
            if self._piped:
                self.outputs = replace(self.outputs, results=self._stand_in(held))
            self.journal = Journal(self.outputs.results, steps=self.outputs.trajectory is not None)
            self._held = held.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._held.__exit__(kind, error, trace)

    @property
    def is_resumable(self) -> bool:
        """Whether `run` was cut short, and left results in the journal."""
        return self._working and not self._piped and self.journal.has_results()

    def run(self, progress: Progress = _silence) -> Outcome | None:
        """Only rank 0 has an outcome."""
        listing = on_first_rank(self.ranks, self._hold_outputs)
        with self._timers("loading the model"):
            potential = self._load_model(listing.files)
        self.device = potential.device
        sources = on_first_rank(self.ranks, lambda: self._take_inputs(listing.files))
        outcome = self._compute(potential, sources, listing.skipped, progress)
        if self.ranks.rank > 0:
            return None
        if self._piped:
            _send(self.outputs.results, self.request.outputs.results)
        outcome.stages = self._timers.seconds()
        return outcome

    def _compute(
        self, potential: Potential, sources: Sources, skipped: dict[Path, int], progress: Progress
    ) -> Outcome:
        recorder = None
        if self.outputs.trajectory is not None:
            recorder = CallRecorder(self.journal.new_steps_folder(), self._steps.__setitem__)
        streamer = self.task.streamer(potential, self._timers, recorder)
        identity = identify(self.task, streamer.provenance, sources)
        outcome = Outcome(identity.provenance, skipped)
        finished = on_first_rank(self.ranks, lambda: self._begin(identity, sources))
        if finished is None:
            self._stream(streamer, sources, identity, outcome, progress)
        else:
            outcome.tally = finished
            outcome.finished_before = True
        return outcome

    def _work(
        self,
        sources: Sources,
        progress: Progress,
        total: Callable[[], int | None],
        share: Callable[[Show], Done],
        publish: Callable[[Done], None],
    ) -> None:
        """Every rank does its share. Rank 0 shows the progress toward the total, and writes the outputs."""
        self._working = True
        is_first = self.ranks.rank == 0
        with progress(total()) if is_first else _silence(None) as show:
            done = share(show)
        if is_first:
            with self._timers("writing"):
                sources.check_unchanged()
                publish(done)
        self._working = False

    def _load_model(self, paths: list[Path]) -> Potential:
        """A model that is given by its name or file goes to this rank's device. Another stays where it is."""
        request = self.request
        device = self.device if isinstance(request.model, str | Path) else request.device
        seconds = self._core_seconds(paths)
        return placed(
            request.model,
            device,
            request.precision,
            request.head,
            self.task.settings,
            seconds,
            d3=request.d3,
            symmetry=request.symmetry,
            more_trials=self.task.trials,
        )

    def _core_seconds(self, paths: list[Path]) -> float:
        """A job on several ranks counts as large, and so does a pipe, which cannot be read twice."""
        request = self.request
        if not self.device.automatic or self.ranks.size > 1 or any(map(is_stream, paths)):
            return math.inf
        items = files.read_structures(paths, request.format, request.types)
        return sized(items, self.task.expected_calls, request.model, self.device)[0]

    def _stand_in(self, held: ExitStack) -> Path:
        """A temporary file, for results that go to a pipe."""
        pipe = self.request.outputs.results
        if self.request.resume or self.ranks.size > 1:
            raise InputError(f"{pipe} is a pipe, and --resume and torchrun need an output that is a file")
        folder = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="cellsmith-")))
        format = self.request.output_format
        suffix = self.task.suffix if format is None else f".{format.strip().replace('/', '')}"
        path = folder / (pipe.name if pipe.suffix else f"output{suffix}")
        if self.task.writer(Outputs(path), format, False, {}).is_folder:
            raise InputError(f"{pipe} is a pipe, and {format or 'this output'} is written as a folder")
        return path

    def _hold_outputs(self) -> files.Listing:
        """Refuse what is wrong with the files, before a model is downloaded or a pipe is read."""
        request = self.request
        listing = self.outputs.list_inputs(request.inputs, request.format, self.journal.folder)
        if request.types is not None:
            files.read_structures(listing.files, request.format, request.types)  # refuses at the call
        model_files = (
            [Path(os.path.expanduser(request.model))] if isinstance(request.model, str | Path) else []
        )
        self._held.enter_context(locking(self.outputs.paths, model_files))
        may_exist = request.overwrite or request.resume
        self._check_outputs(may_exist)
        if self.journal.has_results() and not may_exist:
            raise InputError(
                f"{self.journal.folder} holds unfinished work; give --resume, or --overwrite to discard it"
            )
        return listing

    def _check_outputs(self, may_exist: bool) -> None:
        self.task.writer(self.outputs, self.request.output_format, may_exist, {})
        if self.outputs.trajectory is not None:
            trajectory.check_trajectory(self.outputs.trajectory, may_exist)

    def _take_inputs(self, paths: list[Path]) -> Sources:
        with self._timers("reading"):
            inputs = self._held.enter_context(taking(paths, self.outputs.results))
            for item in inputs:
                item.fingerprint()
        return Sources(inputs, self.request.format, self.request.types)

    def _begin(self, identity: Identity, sources: Sources) -> Tally | None:
        """Open the journal, or return the tally of this job's finished output."""
        request = self.request
        unfinished = request.resume and self.journal.has_results()
        if unfinished:
            self.journal.check_same(identity.description)
        if request.resume:
            earlier = EarlierRun(self.task, identity, self.outputs, request.output_format)
            try:
                earlier.check_is_own()
                if not unfinished and is_occupied(self.outputs.results):
                    with self._timers("reading"):
                        tally = self._recount(earlier, sources)
                    self.journal.remove()
                    return tally
            except InputError:
                if not request.overwrite:
                    raise
        self.journal.begin(identity.description, keep=unfinished)
        return None

    def _recount(self, earlier: EarlierRun, sources: Sources) -> Tally:
        return earlier.tally(sources)

    def _stream(
        self, streamer: Streamer, sources: Sources, identity: Identity, outcome: Outcome, progress: Progress
    ) -> None:
        def stream(structures: Iterable[tuple[int, Atoms]]) -> Iterator[tuple[int, Atoms]]:
            for key, atoms in streamer.stream(structures):
                if outcome.first_result is None:
                    outcome.first_result = time.perf_counter()
                atoms.info[JOB_KEY] = identity.id
                yield key, atoms

        writer = self.task.writer(self.outputs, self.request.output_format, True, identity.provenance)
        steps = self._steps if self.outputs.trajectory else None
        campaign = Campaign(sources, self.journal, self.ranks, self._timers, steps)

        def publish(count: int) -> None:
            records = self.journal.records(identity.description, count)
            writer.write(self._results(records, identity.id, outcome.tally))
            self.journal.remove()
            outcome.remarks = writer.remarks

        self._work(
            sources,
            progress,
            total=sources.count,
            share=lambda show: campaign.run(stream, writer.encode, show),
            publish=publish,
        )

    def _results(self, records: Iterable[JournalRecord], job: str, tally: Tally) -> Iterator[bytes]:
        """Pass the results on to their writer, count them, and write the trajectory."""
        path = self.outputs.trajectory
        with trajectory.writing(path, job) if path else nullcontext() as steps:
            for record in records:
                if steps is not None:
                    steps.add_packed(record.steps, place=tally.written)
                tally.add(record.note)
                if record.result:
                    yield record.result
            self._check_any_read(tally)

    def _check_any_read(self, tally: Tally) -> None:
        if not tally.written:
            self.journal.remove()
            causes = [f"{note['source']}: {note['reason']}" for note in tally.problems.first[:1]]
            raise InputError(". ".join(["no structure could be read", *causes]))


def _send(path: Path, pipe: Path) -> None:
    with ExitStack() as stack:
        target = sys.stdout.buffer if pipe == STANDARD_STREAM else stack.enter_context(pipe.open("ab"))
        shutil.copyfileobj(stack.enter_context(path.open("rb")), target)
        target.flush()
