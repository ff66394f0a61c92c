"""Dynamics from files to files. Its runs lie in the journal's folder, and afterwards in OUTPUT.resume."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from ase import Atoms

from cellsmith.atoms import files
from cellsmith.atoms.jobs.campaign import Item, Sources
from cellsmith.atoms.jobs.identity import EarlierRun, Identity, identify
from cellsmith.atoms.jobs.job import Job, Outcome, Progress, Request
from cellsmith.atoms.jobs.outputs import Outputs, is_made_by, is_occupied
from cellsmith.atoms.jobs.tally import Note, note_of, note_of_unreadable
from cellsmith.atoms.md import reports
from cellsmith.atoms.md.recording import RunRecorder
from cellsmith.atoms.md.restart import Manifest, Restart, open_restart, write_restart
from cellsmith.atoms.md.runs import START_ANEW, Run, RunFolder
from cellsmith.atoms.md.summary import RunSummary, summarize
from cellsmith.atoms.md.task import Simulating
from cellsmith.atoms.md.working import Worker
from cellsmith.core.claim import on_first_rank
from cellsmith.core.errors import InputError
from cellsmith.core.output import check_output, is_stream
from cellsmith.core.stored import check_resumable
from cellsmith.potentials.potential import Potential


@dataclass
class DynamicsOutcome(Outcome):
    runs: list[RunSummary] = field(default_factory=list)


def _with_restart(outputs: Outputs) -> Outputs:
    if is_stream(outputs.results):
        return outputs
    results = outputs.results if outputs.results.name not in ("", "..") else outputs.results.resolve()
    return replace(outputs, restart=results.with_name(f"{results.name}.resume"))


def _checked_items(sources: Sources) -> Iterator[Item]:
    """A file that is unchanged now was so when it was read. So no run is of other input."""
    for number in range(len(sources.inputs)):
        for _, item in sources.frames(number, lambda _: True):
            sources.check_unchanged([number])
            yield item


class DynamicsJob(Job):
    task: Simulating
    kept = "The runs so far"

    def __init__(self, task: Simulating, request: Request) -> None:
        super().__init__(task, replace(request, outputs=_with_restart(request.outputs)))
        self._steps_wanted = task.dynamics.steps
        self._unreadable: list[Note] = []
        self._count = 0  # of the runs that have been read

    @property
    def _folder(self) -> RunFolder:
        return RunFolder(self.journal.runs, has_frames=self.outputs.trajectory is not None)

    @property
    def _kinds(self) -> list[str]:
        return [kind for kind, path in vars(self.outputs).items() if path is not None]

    def _check_outputs(self, may_exist: bool) -> None:
        self._writer(may_exist)
        reports.check_reports(self.outputs.trajectory, self.outputs.log, self.outputs.plot, may_exist)
        for path in filter(None, (self.outputs.summary, self.outputs.restart)):
            check_output(path, may_exist)

    def _writer(self, overwrite: bool) -> files.StructureWriter:
        return files.StructureWriter(self.outputs.results, self.request.output_format, overwrite)

    def _compute(
        self, potential: Potential, sources: Sources, skipped: dict[Path, int], progress: Progress
    ) -> DynamicsOutcome:
        recorder = RunRecorder(self._folder, self.task.dynamics, self.task.every)
        runner = self.task.streamer(potential, self._timers, recorder)
        identity = identify(self.task, runner.provenance, sources)
        if self._folder.has_frames:  # frames cannot be made afterwards, and other outputs can
            identity = identity._replace(description={**identity.description, "the trajectory": "recorded"})
        recorder.job = identity.id
        outcome = DynamicsOutcome(identity.provenance, skipped)
        outcome.finished_before = on_first_rank(self.ranks, lambda: self._begin_runs(identity, outcome))
        if outcome.finished_before:
            return outcome
        worker = Worker(runner, recorder, self.ranks, self._timers)
        self._work(
            sources,
            progress,
            total=lambda: self._total_steps(sources),
            share=lambda show: worker.run(self._structures(sources), show),
            publish=lambda _: self._publish(identity, outcome),
        )
        return outcome

    def _total_steps(self, sources: Sources) -> int | None:
        count = sources.count()
        return count and count * self.task.dynamics.replicas * self._steps_wanted

    def _structures(self, sources: Sources) -> Iterator[tuple[int, Atoms]]:
        """Every rank reads them all, which costs little beside their dynamics."""
        for item in self.task.replicas(_checked_items(sources)):
            if isinstance(item, files.Unreadable):
                self._unreadable.append(note_of_unreadable(item))
            else:
                self._count += 1
                yield self._count - 1, item

    def _begin_runs(self, identity: Identity, outcome: DynamicsOutcome) -> bool:
        """Fill the journal with the runs that go on. Or fill `outcome`, and say that all is done."""
        resume = self.request.resume
        if resume and self.journal.has_results():
            stored = self.journal.stored_job()
            runs = self._folder.runs(self._folder.places())
            self._check_continues(self.journal.folder, stored, identity, runs)
            self._check_own(identity)
            self.journal.begin(identity.description, keep=True)
            return False
        if resume:
            try:
                self._reopen(identity, outcome)
            except InputError:
                if not self.request.overwrite:
                    raise
        if outcome.finished_before:
            self.journal.remove()
        elif not (resume and self.journal.has_results()):
            self.journal.begin(identity.description, keep=False)
            self.journal.runs.mkdir()
        return outcome.finished_before

    def _check_own(self, identity: Identity) -> None:
        if not self.request.overwrite:
            EarlierRun(self.task, identity, self.outputs, self.request.output_format).check_is_own()

    def _check_continues(
        self, place: Path, stored: Mapping[str, object], identity: Identity, runs: Iterable[Run]
    ) -> None:
        then = stored.get("settings")
        if isinstance(then, dict) and "ramp_to_k" in then and then["steps"] != self._steps_wanted:
            raise InputError(
                f"cannot resume from {place} with other steps: its ramp spans {then['steps']:,}. "
                "To go on after a ramp, give its output as the input of another job"
            )
        check_resumable(place, stored, identity.description)
        fewest = max((run.fewest_steps for run in runs), default=0)
        if fewest > self._steps_wanted:
            advice = f"give --steps {fewest} or more, which count from the start, or {START_ANEW}"
            raise InputError(f"cannot resume from {place}: a run is past step {self._steps_wanted}; {advice}")

    def _reopen(self, identity: Identity, outcome: DynamicsOutcome) -> None:
        """Report a finished job. If it is to go on or lacks an output, put its runs back into the journal."""
        path = self.outputs.restart
        if path is None or not path.exists():
            self._check_own(identity)
            if is_occupied(self.outputs.results):
                raise InputError(f"cannot resume without {path}; give --overwrite to run again")
            return
        with open_restart(path) as restart, self._timers("reading"):
            manifest = restart.manifest
            self._check_continues(path, manifest.description, identity, restart.runs())
            self._check_own(identity)
            is_current = manifest.steps == self._steps_wanted and set(self._kinds) <= set(manifest.written)
            if is_current and all(is_made_by(output, identity.id) for output in self.outputs.paths):
                self._report(restart.runs(), manifest.unreadable, outcome)
                outcome.finished_before = True
            else:
                self._unpack(restart, identity)

    def _unpack(self, restart: Restart, identity: Identity) -> None:
        """The runs appear in the journal all at once."""
        self.journal.begin(identity.description, keep=False)
        folder = RunFolder(self.journal.new_steps_folder(), self._folder.has_frames)
        try:
            restart.unpack(folder)
            if self.outputs.trajectory is not None:
                reports.split_trajectory(self.outputs.trajectory, folder, restart.runs(), self.task.every)
        except InputError:
            self.journal.remove()
            raise
        folder.path.rename(self.journal.runs)

    def _report(self, runs: Iterable[Run], unreadable: list[Note], outcome: DynamicsOutcome) -> None:
        for note in unreadable:
            outcome.tally.add(note)
        for run in runs:
            atoms = run.final()
            outcome.tally.add(note_of(atoms.info))
            outcome.runs.append(summarize(run, atoms, self.task.dynamics))

    def _publish(self, identity: Identity, outcome: DynamicsOutcome) -> None:
        """The restart file comes last: until then, the journal is what a job resumes from."""
        folder = self._folder
        places = range(self._count)
        self.journal.check_undisturbed(identity.description, folder.places() == list(places))
        self._report(folder.runs(places), self._unreadable, outcome)
        self._check_any_read(outcome.tally)
        writer = self._writer(overwrite=True)
        writer.write(run.result for run in folder.runs(places))
        outcome.remarks = writer.remarks
        outputs = self.outputs
        reports.write_frames(outputs.trajectory, outputs.log, folder, places, identity.id)
        if outputs.plot is not None:
            shown = list(folder.runs(places[: reports.MOST_PLOTTED]))
            reports.write_plot(outputs.plot, shown, self._count, self.task.dynamics, identity.id)
        if outputs.summary is not None:
            reports.write_table(outputs.summary, outcome.runs, identity.id)
        if outputs.restart is not None:
            manifest = Manifest(
                identity.id,
                identity.description,
                self._steps_wanted,
                self._count,
                self._unreadable,
                self._kinds,
            )
            write_restart(outputs.restart, manifest, folder)
        self.journal.remove()
