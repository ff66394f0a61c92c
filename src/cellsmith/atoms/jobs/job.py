"""A job from files to files: it holds its outputs, journals its results, and resumes or reports itself.

Rank 0 makes every decision about files, and writes the outputs. A job's id is a hash of its command, model,
settings and input. Every output carries it, which is how `resume` knows a finished job with no other record.
"""

import hashlib
import json
import math
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ase import Atoms

from cellsmith.atoms import files
from cellsmith.atoms.driver import trajectory
from cellsmith.atoms.driver.entries import Entry
from cellsmith.atoms.files.fields import to_json
from cellsmith.atoms.jobs.campaign import Campaign, Sources
from cellsmith.atoms.jobs.journal import Journal, Record, difference
from cellsmith.atoms.jobs.outputs import JOB_KEY, Outputs, is_made_by, is_occupied
from cellsmith.atoms.jobs.tally import Tally, note_of, note_of_unreadable
from cellsmith.atoms.jobs.tasks import Streamer, Task
from cellsmith.atoms.placement import placed, sized
from cellsmith.core.claim import on_first_rank
from cellsmith.core.device import Device
from cellsmith.core.errors import InputError
from cellsmith.core.inputs import taking
from cellsmith.core.output import STANDARD_STREAM, is_stream, locking
from cellsmith.core.ranks import Ranks
from cellsmith.core.timers import Timers

Progress = Callable[[int | None], AbstractContextManager[Callable[[int], None]]]  # from the total, if known


@dataclass(frozen=True, kw_only=True)
class Request:
    """A job's files and model, as the user gave them."""

    inputs: Sequence[Path]
    outputs: Outputs
    format: str | None = None
    types: Sequence[str] | None = None
    output_format: str | None = None
    model: str
    head: str | None = None
    resume: bool = False
    overwrite: bool = False


@dataclass
class Outcome:
    tally: Tally
    provenance: dict[str, Any]
    skipped: dict[Path, int]  # files that hold no structure, in each input folder
    stages: dict[str, float]  # seconds
    remarks: list[str] = field(default_factory=list)  # on what the output could not hold
    finished_before: bool = False
    first_result: float | None = None  # by `time.perf_counter`


class Job:
    """A context that holds the job's files. Inside it, call `run` once."""

    def __init__(self, task: Task, request: Request, device: Device, ranks: Ranks) -> None:
        self.task = task
        self.request = request
        self.device = device
        self.ranks = ranks
        self.outputs = request.outputs
        self.timers = Timers()
        self.resumable = False  # whether a stop now would leave results in the journal
        self._held = ExitStack()

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *error: Any) -> bool | None:
        return self._held.__exit__(*error)

    def run(self, progress: Progress) -> Outcome | None:
        """Only rank 0 has an outcome."""
        request = self.request
        piped = is_stream(request.outputs.results)
        if piped:
            self.outputs = replace(request.outputs, results=self._stand_in())
        self.journal = Journal(self.outputs.results, steps=self.outputs.trajectory is not None)
        listing = on_first_rank(self.ranks, self._hold_outputs)
        with self.timers("loading the model"):
            options = (self.device, self.device.precision, request.head)
            model = placed(request.model, *options, self.task.settings, self._core_seconds(listing.files))
        self.device = model.device
        steps: dict[int, bytes] = {}

        def keep_steps(entry: Entry) -> None:
            steps[entry.key] = trajectory.pack_steps(entry)

        streamer = self.task.streamer(model, self.timers, keep_steps if self.outputs.trajectory else None)
        self.provenance = dict(streamer.provenance)
        self.sources = on_first_rank(self.ranks, lambda: self._take_inputs(listing.files))
        self.description = self._describe()
        digest = hashlib.sha256(json.dumps(self.description, sort_keys=True).encode()).hexdigest()
        self.id = f"j{digest[:16]}"  # the letter keeps it text in every format
        self.provenance[JOB_KEY] = self.id
        if finished := on_first_rank(self.ranks, self._begin):
            outcome = Outcome(finished, self.provenance, listing.skipped, {}, finished_before=True)
        else:
            self.resumable = not piped
            outcome = self._work(streamer, steps, listing.skipped, progress)
            self.resumable = False
        if self.ranks.rank > 0:
            return None
        if piped:
            _send(self.outputs.results, request.outputs.results)
        return replace(outcome, stages=self.timers.seconds())

    def _core_seconds(self, paths: list[Path]) -> float:
        """A job on several ranks counts as large, and so does a pipe, which cannot be read twice."""
        request = self.request
        if not self.device.automatic or self.ranks.size > 1 or any(map(is_stream, paths)):
            return math.inf
        items = files.read_structures(paths, request.format, request.types)
        return sized(items, self.task.expected_calls, request.model, self.device)[0]

    def _stand_in(self) -> Path:
        """A temporary file, for results that go to a pipe."""
        pipe = self.request.outputs.results
        if self.request.resume or self.ranks.size > 1:
            raise InputError(f"{pipe} is a pipe, and --resume and torchrun need an output that is a file")
        folder = Path(self._held.enter_context(tempfile.TemporaryDirectory(prefix="cellsmith-")))
        format = self.request.output_format
        suffix = self.task.suffix if format is None else f".{format.strip().replace('/', '')}"
        path = folder / (pipe.name if pipe.suffix else f"output{suffix}")
        if getattr(self.task.writer(Outputs(path), format, False, {}), "is_folder", False):
            raise InputError(f"{pipe} is a pipe, and {format} is written as a folder")
        return path

    def _hold_outputs(self) -> files.Listing:
        """Refuse what is wrong with the files, before a model is downloaded or a pipe is read."""
        request = self.request
        listing = self.outputs.list_inputs(request.inputs, request.format, self.journal.folder)
        if request.types is not None:
            files.read_structures(listing.files, request.format, request.types)  # refuses at the call
        self._held.enter_context(locking(self.outputs.paths, [Path(os.path.expanduser(request.model))]))
        may_exist = request.overwrite or request.resume
        self.task.writer(self.outputs, request.output_format, may_exist, {})
        if self.outputs.trajectory is not None:
            trajectory.check_trajectory(self.outputs.trajectory, may_exist)
        if self.journal.has_results() and not may_exist:
            raise InputError(
                f"{self.journal.folder} holds unfinished work; give --resume, or --overwrite to discard it"
            )
        return listing

    def _take_inputs(self, paths: list[Path]) -> Sources:
        with self.timers("reading"):
            inputs = self._held.enter_context(taking(paths, self.outputs.results))
            for item in inputs:
                item.fingerprint()
        return Sources(inputs, self.request.format, self.request.types)

    def _describe(self) -> dict[str, Any]:
        """All that the results depend on, as JSON holds it. The inputs' order counts."""
        description = self.provenance | {"command": self.task.name, "format": self.request.format}
        if self.request.types is not None:
            description["types"] = self.request.types
        for number, item in enumerate(self.sources.inputs, 1):
            description[f"input {number}"] = item.fingerprint()
        return json.loads(json.dumps(description))

    def _begin(self) -> Tally | None:
        """Open the journal, or return the tally of this job's finished output."""
        request = self.request
        unfinished = request.resume and self.journal.has_results()
        if unfinished:
            self.journal.check_same(self.description)
        if request.resume:
            try:
                self._check_outputs_are_own()
                if not unfinished and is_occupied(self.outputs.results):
                    tally = self._finished_tally()
                    self.journal.remove()
                    return tally
            except InputError:
                if not request.overwrite:
                    raise
        self.journal.begin(self.description, keep=unfinished)
        return None

    def _check_outputs_are_own(self) -> None:
        for path in self.outputs.paths:
            if is_occupied(path) and not is_made_by(path, self.id):
                change = self._change_since() if path == self.outputs.results else None
                cause = "this job did not make it" + (f" ({change})" if change else "")
                raise InputError(f"{path} exists, and {cause}; give --overwrite to replace it")

    def _change_since(self) -> str | None:
        """How the job that made the output differs from this one."""
        try:
            info = next(self.task.stored_results(self.outputs.results, self.request.output_format), {})
        except InputError:
            return None
        if JOB_KEY not in info:
            return None
        names = [name for name in self.provenance if name != JOB_KEY]
        then = json.loads(to_json({name: info[name] for name in names if name in info}))
        now = {name: self.description[name] for name in names}
        return difference(then, now) or "its input was another"

    def _finished_tally(self) -> Tally:
        """From the output, and from the input for what could not be read and so is not in the output."""
        results = self.outputs.results
        for path in self.outputs.paths:
            if not is_occupied(path):
                raise InputError(
                    f"{results} is finished, but {path} is missing; give --overwrite to run again"
                )
        tally = Tally()
        readable = 0
        with self.timers("reading"):
            for number in range(len(self.sources.inputs)):
                for _, item in self.sources.frames(number, lambda _: True):
                    if isinstance(item, files.Unreadable):
                        tally.add(note_of_unreadable(item))
                    else:
                        readable += 1
            for info in self.task.stored_results(results, self.request.output_format):
                if info.get(JOB_KEY) == self.id:
                    tally.add(note_of(info))
        if tally.written != readable:
            raise InputError(
                f"{results} holds {tally.written} of this job's {readable} results;"
                " give --overwrite to run again"
            )
        return tally

    def _work(
        self, streamer: Streamer, steps: dict[int, bytes], skipped: dict[Path, int], progress: Progress
    ) -> Outcome:
        def stream(structures: Iterable[tuple[int, Atoms]]) -> Iterator[tuple[int, Atoms]]:
            for key, atoms in streamer.stream(structures):
                if outcome.first_result is None:
                    outcome.first_result = time.perf_counter()
                atoms.info[JOB_KEY] = self.id
                yield key, atoms

        outcome = Outcome(Tally(), self.provenance, skipped, {})
        writer = self.task.writer(self.outputs, self.request.output_format, True, self.provenance)
        kept_steps = steps if self.outputs.trajectory else None
        campaign = Campaign(self.sources, self.journal, self.ranks, self.timers, kept_steps)
        if self.ranks.rank > 0:
            campaign.run(stream, writer.encode, lambda _: None)
            return outcome
        total = files.count_structures([item.path for item in self.sources.inputs], self.request.format)
        with progress(total) as show:
            count = campaign.run(stream, writer.encode, show)
        with self.timers("writing"):
            writer.write(self._results(self.journal.records(self.description, count), outcome.tally))
            self.journal.remove()
        outcome.remarks = getattr(writer, "remarks", [])
        return outcome

    def _results(self, records: Iterable[Record], tally: Tally) -> Iterator[bytes]:
        """Pass the results on to their writer, count them, and write the trajectory."""
        self.sources.check_unchanged()
        with ExitStack() as stack:
            path = self.outputs.trajectory
            steps = stack.enter_context(trajectory.writing(path, self.id)) if path else None
            for record in records:
                if steps is not None:
                    steps.add_packed(record.steps, place=tally.written)
                tally.add(record.note)
                if record.result:
                    yield record.result
            if not tally.written:
                self.journal.remove()
                causes = [f"{note['source']}: {note['reason']}" for note in tally.problems.first[:1]]
                raise InputError(". ".join(["no structure could be read", *causes]))


def _send(path: Path, pipe: Path) -> None:
    with ExitStack() as stack:
        target = sys.stdout.buffer if pipe == STANDARD_STREAM else stack.enter_context(pipe.open("ab"))
        shutil.copyfileobj(stack.enter_context(path.open("rb")), target)
        target.flush()
