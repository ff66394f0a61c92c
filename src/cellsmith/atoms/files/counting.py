"""The number of structures in the inputs, for a progress bar, without parsing them."""

from collections.abc import Sequence
from pathlib import Path

from cellsmith.atoms.files.archives import is_archive
from cellsmith.atoms.files.formats import checked_format, detect
from cellsmith.atoms.files.listing import input_files
from cellsmith.atoms.files.streams import is_compressed, open_source
from cellsmith.core.output import is_stream

_BUDGET = 256 << 20  # bytes that are searched for marks; about 0.2 s
_CHUNK = 4 << 20
_COUNT_LINE = 64  # bytes, which hold the first line of an xyz file
_SINGLE = ("vasp", "lammps-data", "espresso-in", "aims", "castep-cell")
_MARKS = {  # one of these stands in each structure
    "extxyz": (b"Properties=",),
    "cif": (b"_atom_site_fract_x",),
    "json": (b'"sites"', b'"positions"'),
    "res": (b"TITL",),
    "vasp-xdatcar": (b"configuration=",),
    "lammps-dump-text": (b"ITEM: ATOMS",),
}


def count_structures(paths: Sequence[str | Path], format: str | None = None) -> int | None:
    """The total, or None where it would take parsing. Damaged files can put it off."""
    format = checked_format(format)
    total = 0
    budget = _BUDGET
    for path in input_files(paths, format):
        if is_stream(path):
            return None
        try:
            with open_source(path) as source:
                kind = "archive" if is_archive(source) else format or detect(path, source.start)
            if kind in _MARKS:
                budget -= path.stat().st_size
            count = _count(path, kind) if budget > 0 else None
        except Exception:  # it will be reported as one unreadable input
            count = 1
        if count is None:
            return None
        total += count
    return total


def _count(path: Path, format: str) -> int | None:
    if format in _SINGLE:
        return 1
    if is_compressed(path):
        return None
    if format in ("traj", "db"):
        from cellsmith.atoms.files import databases

        return databases.trajectory_length(path) if format == "traj" else databases.sqlite_length(path)
    return _count_marks(path, format) if format in _MARKS else None


def _count_marks(path: Path, format: str) -> int | None:
    count = 0
    lines = 0
    with path.open("rb") as file:
        first = file.readline(_COUNT_LINE)
        file.seek(0)
        while chunk := file.read(_CHUNK) + file.readline(_CHUNK):
            count += sum(map(chunk.count, _MARKS[format]))
            if not count:
                lines += chunk.count(b"\n")
    if format == "extxyz" and not count:  # plain xyz, if its frames are of one size
        count, left = divmod(lines + 1, int(first) + 2)
        return count if count and left < 3 else None  # a blank line may end it
    return count or 1
