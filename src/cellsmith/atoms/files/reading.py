"""Structures from files, folders and archives, one at a time. What fails is reported in its place."""

import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase import Atoms

from cellsmith.atoms.files.archives import is_archive, open_archive
from cellsmith.atoms.files.elements import checked_types
from cellsmith.atoms.files.fields import VERSION_KEY, check_occupancies, keep_input_results
from cellsmith.atoms.files.formats import checked_format, detect, frames_of
from cellsmith.atoms.files.frames import Frame, failing
from cellsmith.atoms.files.listing import input_files
from cellsmith.atoms.files.selection import is_bundle
from cellsmith.atoms.files.streams import OpenInput, check_atom_count, open_source, plain_name
from cellsmith.core.errors import InputError
from cellsmith.core.output import is_stream

_SUFFIX = re.compile(
    r"(?i)(?<=.)\.((ext)?xyz|cif|vasp|poscar|contcar|traj|db|jsonl?|pwi|in|data|lmp"
    r"|aselmdb|pdb|res|cell|xml|pwo|out|dump|lammpstrj|xsf|gen|cfg|gro|sdf|mol)$"
)
_RUN_FILES = ("POSCAR", "CONTCAR", "OUTCAR", "XDATCAR", "vasprun.xml", "geometry.in")  # in every run
_LAST_ELEMENT = 118
_NUMBERED_XYZ = re.compile(rb"(?m)^[ \t]*\d+[ \t]+[-+.\d]|[=:]type:")


@dataclass(frozen=True)
class Unreadable:
    """A file or frame that gave no structure."""

    source: str
    reason: str


@dataclass
class _Origin:
    """A file, or a member of an archive."""

    source: str
    name: str
    format: str | None = None


_Found = tuple[_Origin, int, Frame]  # with the frame's number in that origin


class _FirstFrame(NamedTuple):
    """It waits for the next, since it is numbered only if others of its origin follow."""

    number: int
    item: Atoms | str
    origin: _Origin

    def labelled(self, is_alone: bool) -> tuple[int, Atoms | Unreadable]:
        return self.number, _labelled(self.item, self.origin, None if is_alone else 0)


def read_structures(
    paths: Sequence[str | Path], format: str | None = None, types: Sequence[str] | None = None
) -> Iterator[Atoms | Unreadable]:
    """Every structure, lazily and in order, with info["source"] and info["id"] unless it has its own.

    `types` has the elements of LAMMPS's atom types 1, 2 and so on.
    """
    format = checked_format(format)
    files = input_files(paths, format)
    if checked_types(types) and not any(_may_have_types(path, format) for path in files):
        raise InputError("--types names LAMMPS's numbered atom types, and no input has any; leave it out")
    return (item for path in files for _, item in read_frames(path, format, types))


def read_frames(
    path: Path,
    format: str | None = None,
    types: Sequence[str] | None = None,
    wanted: Callable[[int], bool] = lambda _: True,
    shown_as: Path | None = None,
) -> Iterator[tuple[int, Atoms | Unreadable]]:
    """One file's structures with their frame numbers. Frames that are not `wanted` are not parsed.

    `wanted` is asked once for each frame, in order. Ids and sources are made from `shown_as`, if given.
    """
    found = _find(path, shown_as or path, checked_format(format), checked_types(types))
    held: _FirstFrame | None = None
    for number, (origin, index, frame) in enumerate(found):
        if held is not None:
            yield held.labelled(is_alone=origin is not held.origin)
            held = None
        if not wanted(number):
            continue
        if index > 0:
            yield number, _labelled(_built(frame, origin), origin, index)
        else:
            held = _FirstFrame(number, _built(frame, origin), origin)
    if held is not None:
        yield held.labelled(is_alone=True)


def _find(path: Path, shown: Path, format: str | None, types: tuple[int, ...]) -> Iterator[_Found]:
    if not is_stream(path) and os.path.isdir(path):
        return _numbered(_Origin(str(shown), _default_id(shown), "bundletrajectory"), _folder_frames(path))
    return _find_in(open_source(path, types), shown, format)


def _folder_frames(path: Path) -> Iterator[Frame]:
    if not is_bundle(path):
        raise InputError("the folder cannot be listed")
    from cellsmith.atoms.files.general import bundle_frames

    yield from bundle_frames(path)


def _find_in(opening: AbstractContextManager[OpenInput], shown: Path, format: str | None) -> Iterator[_Found]:
    origin = _Origin(str(shown), _default_id(shown))
    try:
        with opening as source:
            if not source.start:
                raise InputError("the file is empty")
            if not is_archive(source):
                origin.format = format or detect(source.path, source.start)
                yield from _numbered(origin, frames_of(source, origin.format))
                return
            origin.format = "zip or tar"
            with open_archive(source, format) as archive:
                for member in archive.paths:
                    archive.check_size()
                    yield from _find_in(archive.open(member), shown / member, format)
    except Exception as error:
        yield origin, 0, failing(_reason(error, origin.format))


def _numbered(origin: _Origin, frames: Iterator[Frame]) -> Iterator[_Found]:
    """At least one frame. Parsers raise errors of every type on bad input, and one becomes the last frame."""
    count = 0
    try:
        for frame in frames:
            yield origin, count, frame
            count += 1
        if not count:
            raise InputError("the file holds no structure")
    except Exception as error:
        yield origin, count, failing(_reason(error, origin.format))


def _built(frame: Frame, origin: _Origin) -> Atoms | str:
    """The structure, or the reason why there is none."""
    try:
        return _checked(frame())
    except Exception as error:
        return _reason(error, origin.format)


def _checked(atoms: Atoms) -> Atoms:
    numbers = atoms.numbers.tolist()
    check_atom_count(len(numbers))
    if VERSION_KEY not in atoms.info:  # a failed result of ours may hold anything
        if not 0 < min(numbers) <= max(numbers) <= _LAST_ELEMENT:
            raise InputError(f"an atom is no element: its atomic number is outside 1 to {_LAST_ELEMENT}")
        positions = atoms.positions
        cell = atoms.cell.array
        if not math.isfinite(np.vdot(positions, positions) + np.vdot(cell, cell)):
            raise InputError("a position or a cell vector is not finite")
    sites = atoms.info.get("occupancy")  # left by ASE's CIF reader
    if isinstance(sites, dict):
        shared_sites = [site for site in sites.values() if isinstance(site, dict)]
        check_occupancies(share for site in shared_sites for share in site.values())
    keep_input_results(atoms)
    return atoms


def _reason(error: Exception, format: str | None) -> str:
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, MemoryError):
        return "not enough memory to read it"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return (
        f"not a valid {format or 'structure'} file: it is damaged, cut short or of another format, "
        "or uses a feature that cannot be read"
    )


def _labelled(item: Atoms | str, origin: _Origin, index: int | None) -> Atoms | Unreadable:
    source = origin.source if index is None else f"{origin.source}@{index}"
    if isinstance(item, str):
        return Unreadable(source, item)
    if "id" not in item.info:
        item.info["id"] = origin.name if index is None else f"{origin.name}-{index}"
    item.info.setdefault("source", source)
    return item


def _default_id(path: Path) -> str:
    """The file's name without suffixes. A bare POSCAR takes its folder's name too."""
    name = _SUFFIX.sub("", plain_name(path))
    if name in _RUN_FILES or plain_name(path) in _RUN_FILES:
        return f"{Path(os.path.abspath(path)).parent.name}/{name}"
    return "stdin" if name == "-" else name


def _may_have_types(path: Path, format: str | None) -> bool:
    if is_stream(path):
        return format is None or format == "extxyz" or format.startswith("lammps")
    try:
        with open_source(path) as source:
            if is_archive(source):
                return True
            format = format or detect(path, source.start)
    except (InputError, OSError):
        return False
    return format.startswith("lammps") or (format == "extxyz" and bool(_NUMBERED_XYZ.search(source.start)))
