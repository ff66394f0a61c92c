"""The trajectory, log, plot and table of a job, which are put together from its runs, in order."""

import csv
import shutil
import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from cellsmith.atoms.driver import trajectory
from cellsmith.atoms.dynamics.settings import DynamicsSettings
from cellsmith.atoms.files import records
from cellsmith.atoms.files.streams import open_bytes, plain_name
from cellsmith.atoms.files.summary import open_table, table_cell
from cellsmith.atoms.jobs.outputs import JOB_KEY
from cellsmith.atoms.md.runs import LINES_ABOVE_ATOMS, START_ANEW, Run, RunFolder
from cellsmith.atoms.md.summary import RunSummary
from cellsmith.core.errors import InputError
from cellsmith.core.output import check_output, replacing

ENDINGS = {"trajectory": (".extxyz", ".xyz", ".traj"), "log": (".csv",), "plot": (".png",)}
TEXT_ENDINGS = (".extxyz", ".xyz", ".csv")  # which may be compressed
MOST_PLOTTED = 8  # runs


def _is_binary(path: Path) -> bool:
    return path.suffix.lower() == ".traj"


def check_reports(frames: Path | None, log: Path | None, plot: Path | None, overwrite: bool) -> None:
    for (name, endings), path in zip(ENDINGS.items(), (frames, log, plot), strict=True):
        if path is None:
            continue
        plain = Path(plain_name(path)).suffix.lower()
        suffix = plain if plain in TEXT_ENDINGS else path.suffix.lower()
        if suffix not in endings:
            raise InputError(f"the {name} {path} must end in {' or '.join(endings)}")
        check_output(path, overwrite)


def _write_log(path: Path, folder: RunFolder, places: Iterable[int]) -> None:
    header = b""
    with replacing(path) as partial, open_bytes(partial, "wb") as target:
        for place in places:
            with folder.log(place).open("rb") as rows:
                first_line = rows.readline()
                if not header:
                    header = first_line
                    target.write(header)
                shutil.copyfileobj(rows, target)


def _records_in(path: Path) -> Iterator[bytes]:
    with open_bytes(path) as file:
        for count in file:
            yield count + b"".join(islice(file, int(count) + LINES_ABOVE_ATOMS - 1))


def _write_trajectory(path: Path, folder: RunFolder, places: Iterable[int], job: str | None) -> None:
    if _is_binary(path):
        with trajectory.writing(path, job) as frames:
            for place in places:
                for record in _records_in(folder.frames(place)):
                    frames.add_frame(records.decode(record))
        return
    with replacing(path) as partial, open_bytes(partial, "wb") as target:
        for place in places:
            with folder.frames(place).open("rb") as source:
                shutil.copyfileobj(source, target)


def write_frames(
    frames: Path | None, log: Path | None, folder: RunFolder, places: Sequence[int], job: str | None
) -> None:
    """The trajectory and the log, where they have a path."""
    if frames is not None:
        _write_trajectory(frames, folder, places, job)
    if log is not None:
        _write_log(log, folder, places)


def write_plot(
    path: Path, runs: Sequence[Run], total: int, settings: DynamicsSettings, job: str | None
) -> None:
    """`runs` are the first of `total`."""
    from cellsmith.atoms.md.plot import DOTS_AN_INCH, draw_runs  # Matplotlib is slow to import

    with replacing(path) as partial, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # an id may have letters that the font lacks
        figure = draw_runs(runs, total, settings)
        figure.savefig(partial, dpi=DOTS_AN_INCH, format="png", metadata={JOB_KEY: job or ""})


def _stored_frames(path: Path) -> Iterator[bytes]:
    """They end where the file is damaged."""
    from ase.io.trajectory import TrajectoryReader

    try:
        if _is_binary(path):
            with TrajectoryReader(path) as reader:
                yield from map(records.encode, reader)
        else:
            yield from _records_in(path)
    except Exception:  # ASE and each kind of compression have their own errors
        return


def split_trajectory(path: Path, folder: RunFolder, runs: Iterable[Run], every: int) -> None:
    """Give each run its frames back."""
    frames = _stored_frames(path)
    for run in runs:
        with folder.frames(run.place).open("wb") as target:
            for step in range(0, run.frames * every, every):
                record = next(frames, b"")
                is_whole = record.count(b"\n") == run.atoms + LINES_ABOVE_ATOMS
                if not (is_whole and f" structure={run.place} step={step} ".encode() in record):
                    lack = f"step {step} of structure {run.place}"
                    raise InputError(f"the trajectory {path} has lost {lack}; restore it, or {START_ANEW}")
                target.write(record)


def _table_row(summary: RunSummary, job: str) -> dict[str, object]:
    row = {name: value for name, value in vars(summary).items() if not isinstance(value, dict | list)}
    coefficients = {f"diffusion_{name}_cm2_s": value for name, value in summary.diffusion_cm2_s.items()}
    for name, estimate in (summary.means | coefficients).items():
        row |= {name: estimate.value, f"{name}_error": estimate.error}
    row |= {f"swap_acceptance_{name}": share for name, share in summary.swap_acceptance.items()}
    return row | {"notes": "; ".join(summary.notes), JOB_KEY: job}


def write_table(path: Path, summaries: Sequence[RunSummary], job: str) -> None:
    """A row for each run, with the columns that any of them has."""
    columns = dict.fromkeys(name for summary in summaries for name in _table_row(summary, job))
    with replacing(path) as partial, open_table(partial) as file:
        csv.writer(file).writerow(columns)
        table = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        for summary in summaries:
            row = _table_row(summary, job)
            table.writerow([table_cell(row.get(name)) for name in columns])
