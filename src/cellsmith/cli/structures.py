"""What `relax`, `evaluate` and `elastic` share: their options, and a job with progress and a summary."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from cellsmith.cli.common import STARTED, finish, note, progress

Inputs = Annotated[
    list[Path], typer.Argument(help="Structure files, or folders of them.", metavar="INPUT...")
]
Output = Annotated[Path, typer.Option("--output", "-o", help="Where the results go.")]
ModelOption = Annotated[str, typer.Option(help="A name from `cellsmith models`, or a checkpoint file.")]
HeadOption = Annotated[str | None, typer.Option(help="The head of a model that has several.")]
FormatOption = Annotated[str | None, typer.Option(help="The input's format, where its name does not tell.")]
OutputFormat = Annotated[
    str | None, typer.Option(help="extxyz or db; or cif or poscar, for a folder of files.")
]
SummaryOption = Annotated[
    Path | None, typer.Option(help="Also write a CSV table with a row for each structure.")
]
ResumeOption = Annotated[bool, typer.Option("--resume", help="Go on with a job that was stopped.")]
FmaxOption = Annotated[float, typer.Option(help="Converged below this force, in eV/A.")]
StepsOption = Annotated[int, typer.Option(help="The most steps for one structure.")]
CellOption = Annotated[str, typer.Option(help="free, fixed, or auto: free for bulk crystals only.")]
SymmetryOption = Annotated[
    bool, typer.Option("--keep-symmetry", help="Keep the space group found within 0.01 A.")
]
SHOWN_PROBLEMS = 10


@contextmanager
def _stoppable(folder: Path) -> Iterator[None]:
    """Results are saved as they finish, so a signal or a full disk only needs a word on how to go on."""

    def stop(number: int, _: Any) -> None:
        raise SystemExit(128 + number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    try:
        yield
    except (SystemExit, OSError):
        note(f"Stopped. Finished structures are kept in {folder}; add --resume to the command to go on.")
        raise


@dataclass
class Job:
    command: str
    inputs: list[Path]
    output: Path
    format: str | None
    model: str
    head: str | None
    device: str
    precision: str
    resume: bool
    overwrite: bool
    as_json: bool

    def run(
        self,
        settings: dict[str, Any],
        writer: Callable[[bool, dict[str, Any]], Any],
        work: Callable[[Any, Any, Any], AbstractContextManager],
        also: dict[str, Any] | None = None,
        report: Callable[[], str] = str,
    ) -> None:
        """`writer(overwrite, record)` checks the output, and `work(model, timers, ranks)` yields a runner.

        `settings` are stored with the results. They and `also` must be unchanged for the job to resume.
        """
        from cellsmith.atoms import files
        from cellsmith.atoms.campaign import Campaign, fingerprint
        from cellsmith.atoms.journal import Journal
        from cellsmith.core.ranks import join
        from cellsmith.core.timers import Timers
        from cellsmith.potentials.loading import load_model

        files.read_structures(self.inputs, self.format)  # refuses a wrong path or format at once
        journal = Journal(self.output.absolute())
        paths = [p for p in files.input_files(self.inputs) if journal.folder not in p.absolute().parents]
        record: dict[str, Any] = {}  # filled below: the output is checked before a model is downloaded
        output = writer(self.overwrite or (self.resume and journal.complete), record)
        device, ranks = join(self.device, self.precision)
        timers = Timers(device.where)
        with timers("loading the model"):
            model = load_model(self.model, device.where, self.precision, self.head)
        record |= model.describe() | {"settings": settings | {"precision": device.precision}}
        campaign = Campaign(paths, self.format, journal, output, ranks, timers)
        summary = record | {"device": str(device), "ranks": ranks.size}

        def stream(structures: Any) -> Iterator:
            for key, atoms in runner.stream(structures):
                summary.setdefault("first_result_seconds", time.perf_counter() - STARTED)
                atoms.info |= record
                yield key, atoms

        with work(model, timers, ranks) as runner:
            if ranks.rank == 0:
                call = {"command": self.command, "format": self.format, **(also or {})}
                journal.begin(record | call | fingerprint(paths), self.resume, self.overwrite)
            ranks.broadcast(None)
            with _stoppable(journal.folder):
                if ranks.rank:
                    return campaign.run(stream, lambda _: None)
                total = files.count_structures(paths, self.format)
                with progress(self.command, total) as show:
                    campaign.run(stream, lambda done: show(min(done, total or done), ""))
        with _stoppable(journal.folder):
            tally = campaign.finish()
        self._conclude(tally, summary, report(), timers.seconds())

    def _conclude(self, tally: Any, summary: dict[str, Any], report: str, stages: dict[str, float]) -> None:
        good = "evaluated" if self.command == "evaluate" else "converged"
        counts = {status: tally.statuses[status] for status in (good, "step_limit", "failed", "unreadable")}
        total = sum(counts.values())
        for problem in tally.problems[:SHOWN_PROBLEMS]:
            status, reason = problem["status"].replace("_", " "), problem.get("reason", "not converged")
            note(f"{problem['source']}: {status}: {reason}")
        if (unshown := total - counts[good] - SHOWN_PROBLEMS) > 0:
            note(f"... and {unshown} more")
        written, origin = total - counts["unreadable"], f"{summary['model']}; {summary['device']}"
        lines = [
            f"Wrote {written} structure{'s' * (written != 1)} to {self.output} ({origin})",
            ", ".join(f"{count} {status.replace('_', ' ')}" for status, count in counts.items() if count),
        ]
        if self.command == "relax":
            fixed = written - counts["failed"] - tally.cells_relaxed
            lines.append(f"cell free in {tally.cells_relaxed} and fixed in {fixed}")
            lines.append(f"{tally.force_calls / written:.1f} force calls a structure")
        summary |= {"output": str(self.output), "structures": total, **counts, "problems": tally.problems}
        summary |= {"force_calls": tally.force_calls, "cells_relaxed": tally.cells_relaxed}
        finish(summary, "\n  ".join(lines) + report, stages, self.as_json, ok=counts[good] == total)
