"""Structures from files and folders, one at a time. Whatever cannot be read is reported in its place."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from ase import Atoms

from cellsmith.atoms.files.fields import VERSION_KEY, check_occupancies, keep_input_results
from cellsmith.atoms.files.formats import FORMATS, checked_format, detect, input_files
from cellsmith.atoms.files.streams import check_atom_count, is_compressed, plain_name
from cellsmith.core.errors import InputError

_SUFFIX = re.compile(r"(?i)(?<=.)\.((ext)?xyz|cif|vasp|poscar|contcar|traj|db|jsonl?|pwi|in|data|lmp)$")
_COUNTING_BUDGET = 256 << 20  # bytes; about 0.2 s


@dataclass(frozen=True)
class Unreadable:
    """A file or frame that gave no structure."""

    source: str
    reason: str


def read_structures(
    paths: Sequence[str | Path], format: str | None = None, types: Sequence[str] | None = None
) -> Iterator[Atoms | Unreadable]:
    """Every structure, lazily and in order, with info["source"] and info["id"] unless it has its own."""
    format = checked_format(format)
    files = input_files(paths, format)
    return (item for path in files for item in _read_file(path, format))


def read_frames(
    path: Path,
    format: str | None = None,
    types: Sequence[str] | None = None,
    wanted: Callable[[int], bool] = lambda _: True,
    shown_as: Path | None = None,
) -> Iterator[tuple[int, Atoms | Unreadable]]:
    """One file's structures with their frame numbers. `wanted` is asked once for each frame, in order."""
    return (pair for pair in enumerate(_read_file(path, checked_format(format))) if wanted(pair[0]))


def count_structures(paths: Sequence[str | Path], format: str | None = None) -> int | None:
    """The total for a progress bar, or None where it would take parsing. Damaged files can put it off."""
    format = checked_format(format)
    total, budget = 0, _COUNTING_BUDGET
    for path in input_files(paths, format):
        try:
            kind = format or detect(path)
            budget -= path.stat().st_size if kind in ("extxyz", "cif", "json") else 0
            count = _count(path, kind) if budget > 0 else None
        except Exception:
            count = 1
        if count is None:
            return None
        total += count
    return total


def _read_file(path: Path, format: str | None) -> Iterator[Atoms | Unreadable]:
    """One item is read ahead, as only a file with several numbers them."""
    name, items = _default_id(path), _items(path, format)
    item, following = next(items, "the file holds no structure"), next(items, None)
    if following is None:
        yield _labelled(item, str(path), name)
        return
    yield _labelled(item, f"{path}@0", f"{name}-0")
    yield _labelled(following, f"{path}@1", f"{name}-1")
    for index, item in enumerate(items, 2):
        yield _labelled(item, f"{path}@{index}", f"{name}-{index}")


def _items(path: Path, format: str | None) -> Iterator[Atoms | str]:
    """Structures, or the reasons why not. Parsers raise errors of every type on bad input."""
    try:
        if path.is_dir():
            raise InputError("the folder cannot be listed")
        format = format or detect(path)
        if format is None:
            raise InputError(f"the format is not recognized; give --format, one of {', '.join(FORMATS)}")
        for frame in FORMATS[format].frames(path):
            try:
                yield _checked(frame())
            except Exception as error:
                yield _reason(error, format)
    except Exception as error:
        yield _reason(error, format)


def _checked(atoms: Atoms) -> Atoms:
    check_atom_count(len(atoms))
    if VERSION_KEY not in atoms.info:  # a failed result of ours may hold anything
        if not 0 < min(numbers := atoms.numbers.tolist()) <= max(numbers) <= 118:
            raise InputError("an atom is no element: its atomic number is outside 1 to 118")
        if not (np.isfinite(atoms.positions).all() and np.isfinite(atoms.cell.array).all()):
            raise InputError("a position or a cell vector is not finite")
    if isinstance(sites := atoms.info.get("occupancy"), dict):  # left by ASE's CIF reader
        check_occupancies(
            share for site in sites.values() if isinstance(site, dict) for share in site.values()
        )
    keep_input_results(atoms)
    return atoms


def _reason(error: Exception, format: str | None) -> str:
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, MemoryError):
        return "not enough memory to read it"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    detail = f"{error} is missing" if isinstance(error, KeyError) else str(error) or type(error).__name__
    return f"not a valid {format or 'structure'} file: {' '.join(detail.split())[:300]}"


def _labelled(item: Atoms | str, source: str, name: str) -> Atoms | Unreadable:
    if isinstance(item, str):
        return Unreadable(source, item)
    item.info.setdefault("id", name)
    item.info.setdefault("source", source)
    return item


def _default_id(path: Path) -> str:
    """The file's name without suffixes. A bare POSCAR takes its folder's name too."""
    name = _SUFFIX.sub("", plain_name(path))
    return f"{Path(os.path.abspath(path)).parent.name}/{name}" if name in ("POSCAR", "CONTCAR") else name


def _count(path: Path, format: str | None) -> int | None:
    if format in ("vasp", "lammps-data", "espresso-in", None):
        return 1
    if is_compressed(path) or not path.is_file():
        return None
    if format in ("traj", "db"):
        from cellsmith.atoms.files import databases

        return databases.trajectory_length(path) if format == "traj" else databases.sqlite_length(path)
    marks = {
        "extxyz": (b"Properties=",),
        "cif": (b"_atom_site_fract_x",),
        "json": (b'"sites"', b'"positions"'),
    }
    count = lines = 0
    with path.open("rb") as file:
        first = file.readline(64)
        while chunk := file.read(1 << 22):
            chunk = (b"" if lines else first) + chunk + file.readline(1 << 22)
            count += sum(map(chunk.count, marks[str(format)]))
            lines += 1 if count else chunk.count(b"\n") + 1
    if format == "extxyz" and not count:  # plain xyz, if its frames are of one size
        count, left = divmod(lines, int(first) + 2)
        return count if count and left < 3 else None
    return count or 1
