"""What the commands for atoms share: their options, and a job with progress and a summary."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from cellsmith.cli.common import STARTED, finish, note, printable, progress
from cellsmith.core.errors import InputError
from cellsmith.core.output import STANDARD_STREAM, identity

if TYPE_CHECKING:
    from cellsmith.atoms.jobs.job import Job, Outcome, Request
    from cellsmith.atoms.jobs.tally import Examples, Note, Tally
    from cellsmith.atoms.jobs.tasks import Task

Inputs = Annotated[
    list[Path],
    typer.Argument(
        help="Structure files, folders of them, pipes, or - for standard input.", metavar="INPUT..."
    ),
]
Output = Annotated[Path, typer.Option("--output", "-o", help="Where the results go; - is standard output.")]
ModelOption = Annotated[str, typer.Option(help="A name from `cellsmith models`, or a checkpoint file.")]
HeadOption = Annotated[str | None, typer.Option(help="The head of a model that has several.")]
D3Option = Annotated[
    str | None,
    typer.Option(
        "--d3", metavar="FUNCTIONAL", help="Add D3 dispersion for the model's functional, as pbe or pbe-zero."
    ),
]
FormatOption = Annotated[str | None, typer.Option(help="The input's format, where its name does not tell.")]
TypesOption = Annotated[
    str | None, typer.Option(metavar="EL...", help="The elements of LAMMPS types 1, 2, ..., as in Bi Te.")
]
OutputFormat = Annotated[
    str | None, typer.Option(help="extxyz or db; or cif or poscar, for a folder of files.")
]
SummaryOption = Annotated[
    Path | None, typer.Option(help="Also write a CSV table with a row for each structure.")
]
ResumeOption = Annotated[
    bool, typer.Option("--resume", help="Go on with a job that was stopped, or report a finished one.")
]
FmaxOption = Annotated[float, typer.Option(help="Converged below this force, in eV/A.")]
StepsOption = Annotated[int, typer.Option(help="The most steps for one structure.")]
CellOption = Annotated[str, typer.Option(help="free, fixed, or auto: free for bulk crystals only.")]
PressureOption = Annotated[float, typer.Option(help="Outside pressure on cells that move.")]
KeepSymmetryOption = Annotated[
    bool, typer.Option("--keep-symmetry", help="Snap to the space group found within 0.01 A, and hold it.")
]
NoSymmetryOption = Annotated[
    bool,
    typer.Option("--no-symmetry", help="Compute every atom, also those that symmetry makes equal."),
]
SHOWN = 10  # structures that the closing text names, of each kind
SYMBOLS = re.compile(r"[A-Za-z]{0,2}(,[A-Za-z]{0,2})*")


def _ends_in_types(words: list[str]) -> bool:
    """Whether the last word is the value of --types."""
    return words[-2:-1] == ["--types"] or any(word.startswith("--types=") for word in words[-1:])


class Elements(TyperCommand):
    """Lets --types be followed by several symbols, which reach it as one text. An input ends the list."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        joined: list[str] = []
        for word in args:
            if _ends_in_types(joined) and SYMBOLS.fullmatch(word) and not Path(word).exists():
                joined[-1] += f" {word}"
            else:
                joined.append(word)
        return super().parse_args(ctx, joined)


def symbols(types: str | None) -> list[str] | None:
    return None if types is None else types.replace(",", " ").split()


def run(
    task: "Task",
    request: "Request",
    as_json: bool,
    details: Callable[[Path], list[str]] = lambda _: [],
) -> None:
    """Run the job, print its summary and exit. `details` gives more lines, from the file of results."""
    from cellsmith.atoms.jobs.job import Job

    with Job(task, request) as job:
        outcome = attend(job)
        if outcome is not None:
            conclude(job, outcome, details(job.outputs.results), {}, as_json)


def attend(job: "Job") -> "Outcome | None":
    """Run it with a progress bar. If it stops, say how it goes on."""

    @contextmanager
    def bar(total: int | None) -> Iterator[Callable[[int], None]]:
        with progress(job.task.name, total) as show:
            yield lambda done: show(min(done, total or done), "")

    try:
        return job.run(bar)
    except (SystemExit, OSError, InputError):
        if job.is_resumable:
            kept = f"{job.kept} are kept in {job.journal.folder}"
            note(f"Stopped. {kept}; add --resume to the command to go on.")
        raise


def conclude(
    job: "Job", outcome: "Outcome", lines: list[str], entries: Mapping[str, object], as_json: bool
) -> None:
    """Print the summary, with a command's own lines or JSON entries, and exit."""
    _note_problems(outcome)
    file = sys.stderr if _is_standard_output(job.request.outputs.results) else None
    text = "\n".join(map(printable, _lines(job, outcome) + lines))
    summary = {**_summary(job, outcome), **entries}
    finish(summary, text, outcome.stages, as_json, not outcome.tally.problems.count, file)


def _is_standard_output(path: Path) -> bool:
    return path == STANDARD_STREAM or identity(path) == identity(Path("/dev/stdout"))


def _counts(task: "Task", tally: "Tally") -> dict[str, int]:
    return {status: tally.statuses[status] for status in (task.success, "step_limit", "failed", "unreadable")}


def _plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _note_problems(outcome: "Outcome") -> None:
    from cellsmith.atoms.files import skipping_remarks

    for remark in skipping_remarks(outcome.skipped):
        note(remark)
    problems = outcome.tally.problems
    for problem in problems.first[:SHOWN]:
        status = problem["status"].replace("_", " ")
        note(f"{problem['source']}: {status}: {problem.get('reason', 'not converged')}")
    if problems.count > SHOWN:
        note(f"... and {problems.count - SHOWN} more")
    for remark in outcome.remarks:
        note(remark)


def _name(structure: "Note") -> str:
    name = structure.get("id", structure["source"])
    if "energy_gain" in structure:
        groups = f", {structure['space_groups']}" if "space_groups" in structure else ""
        return f"{name} ({structure['energy_gain']:.3g} eV gained{groups})"
    return f"{name} ({structure['volume_change']:+.0%})" if "volume_change" in structure else name


def _names(examples: "Examples") -> str:
    names = ", ".join(map(_name, examples.first[:SHOWN]))
    return f"{names} and {examples.count - SHOWN} more" if examples.count > SHOWN else names


def _fewer_cells(tally: "Tally") -> tuple[str, "Examples"] | None:
    """In a job with both free and fixed cells, the kind that it has fewer of."""
    if not (tally.free_cells.count and tally.fixed_cells.count):
        return None
    if tally.free_cells.count <= tally.fixed_cells.count:
        return "free", tally.free_cells
    return "fixed", tally.fixed_cells


def _lines(job: "Job", outcome: "Outcome") -> list[str]:
    tally = outcome.tally
    structures = _plural(tally.written, job.task.noun)
    output = job.request.outputs.results
    model = outcome.provenance["model"]
    if outcome.finished_before:
        title = f"Already finished: {structures} in {output} ({model})"
    else:
        title = f"Wrote {structures} to {output} ({model}; {job.device})"
    counts = _counts(job.task, tally)
    lines = [", ".join(f"{count} {status.replace('_', ' ')}" for status, count in counts.items() if count)]
    if job.task.name == "relax":
        lines.append(f"cell free in {tally.free_cells.count} and fixed in {tally.fixed_cells.count}")
        fewer = _fewer_cells(tally)
        if fewer:
            kind, examples = fewer
            lines.append(f"{kind}: {_names(examples)}")
        lines.append(f"{tally.force_calls / tally.written:.1f} force calls a structure")
    if tally.saddles.count:
        lines.append(f"{tally.saddles.count} left a saddle: {_names(tally.saddles)}")
    if tally.changed_cells.count:
        lines.append(
            f"volume changed by over half in {tally.changed_cells.count}: {_names(tally.changed_cells)}"
        )
    return [title, *(f"  {line}" for line in lines)]


def _summary(job: "Job", outcome: "Outcome") -> dict[str, object]:
    tally = outcome.tally
    summary: dict[str, object] = {
        **outcome.provenance,
        "device": str(job.device),
        "ranks": job.ranks.size,
        "output": str(job.request.outputs.results),
        "finished_before": outcome.finished_before,
        "structures": tally.statuses.total(),
        **_counts(job.task, tally),
        "problems": tally.problems.first,
        "force_calls": tally.force_calls,
        "cells_relaxed": tally.free_cells.count,
        "large_volume_changes": {"count": tally.changed_cells.count, "structures": tally.changed_cells.first},
        "skipped_files": {str(folder): count for folder, count in outcome.skipped.items()},
        "remarks": outcome.remarks,
    }
    fewer = _fewer_cells(tally)
    if fewer:
        kind, examples = fewer
        summary["fewer_cells"] = {"cell": kind, "count": examples.count, "structures": examples.first}
    if job.task.settings and job.task.settings.minimum:
        summary["saddles"] = {"count": tally.saddles.count, "structures": tally.saddles.first}
    if outcome.first_result is not None:
        summary["first_result_seconds"] = outcome.first_result - STARTED
    return summary
