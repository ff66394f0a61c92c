"""The files that a job writes: kept apart from its inputs, and told from other files by the job's id."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from cellsmith.atoms import files
from cellsmith.atoms.driver import trajectory
from cellsmith.atoms.files.streams import open_bytes
from cellsmith.core.errors import InputError
from cellsmith.core.output import check_apart, identity
from cellsmith.core.stored import ELASTIC

JOB_KEY = "cellsmith_job"
SEARCHED_BYTES = 16 << 20  # at a file's start, for a mark
EMPTY_TRAJECTORY = 56  # bytes. With no frame it has no description either


def _mentions(path: Path, *marks: str) -> bool:
    try:
        with open_bytes(path) as file:
            start = file.read(SEARCHED_BYTES)
    except Exception:  # each kind of compression has its own errors
        return False
    empty = path.suffix == ".traj" and len(start) <= EMPTY_TRAJECTORY
    return empty or any(mark.encode() in start for mark in marks)


def _contents(path: Path) -> list[Path]:
    """The file itself if it exists, or a folder's visible entries."""
    if path.is_dir():
        return [entry for entry in path.iterdir() if not entry.name.startswith(".")]
    return [path] if os.path.lexists(path) else []


def is_occupied(path: Path) -> bool:
    return bool(_contents(path))


def is_made_by(path: Path, job: str) -> bool:
    return any(file.is_file() and _mentions(file, job) for file in _contents(path))


def _is_earlier_output(path: Path) -> bool:
    return files.is_result(path) or _mentions(path, trajectory.MARK, JOB_KEY, f'"{ELASTIC.name}"')


@dataclass(frozen=True)
class Outputs:
    results: Path  # a file or a folder
    summary: Path | None = None
    trajectory: Path | None = None
    log: Path | None = None
    plot: Path | None = None
    restart: Path | None = None  # from which dynamics is extended

    @property
    def paths(self) -> list[Path]:
        return [path for path in vars(self).values() if path is not None]

    def list_inputs(
        self, inputs: Sequence[Path], format: str | None, journal: Path | None = None
    ) -> files.Listing:
        """The input files. Folders give none that a run wrote to these outputs. Other clashes are refused."""
        written = {identity(path) for path in self.paths}
        results_folder = identity(self.results) if os.path.isdir(self.results) else None
        journal_folder = identity(journal) if journal and os.path.isdir(journal) else None
        folder_identity = cache(identity)

        def folder_of(path: Path) -> tuple[int, int] | str:
            target = Path(os.path.realpath(path)) if os.path.islink(path) else path
            return folder_identity(target.parent)

        def is_ours(path: Path) -> bool:
            folder = folder_of(path)
            replaced = identity(path) in written or folder == results_folder
            return folder == journal_folder or (replaced and _is_earlier_output(path))

        check_apart([*self.paths, journal] if journal else self.paths, inputs)
        for path in [*inputs, *self.paths]:
            if folder_of(path) == journal_folder:
                raise InputError(f"{path} is in the way: results are kept in {journal} while the job runs")
        for path in inputs:
            if os.path.isfile(path) and is_ours(path):
                raise InputError(f"the output {self.results} could replace the input {path}; name another")
        listing = files.list_inputs(inputs, format, is_ours)
        check_apart(self.paths, listing.files)
        return listing
