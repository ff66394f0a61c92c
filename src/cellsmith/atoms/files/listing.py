"""Which files of a folder or an archive hold structures."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from cellsmith.atoms.files.formats import FORMATS, checked_format, first_fitting, hinted_by, owner_of
from cellsmith.atoms.files.streams import Source, open_source, plain_name
from cellsmith.core.errors import InputError
from cellsmith.core.output import is_stream

_BACKUP = re.compile(r".*(~|\.(bak|orig|old|swp))|#.*#", re.IGNORECASE)
_SKIPPED_FOLDERS = ("__MACOSX", "__pycache__")
_UNREADABLE = "unreadable"  # in place of a format. Such a file is taken, and reading it will say why
Opener = Callable[[Path], AbstractContextManager[Source]]


@dataclass(frozen=True)
class Listing:
    files: list[Path]
    skipped: dict[Path, int]  # for each folder that has any, its visible files that were not taken


def input_files(paths: Sequence[str | Path], format: str | None = None) -> list[Path]:
    return list_inputs(paths, format).files


def list_inputs(
    paths: Sequence[str | Path], format: str | None = None, ignored: Callable[[Path], bool] = lambda _: False
) -> Listing:
    """The files named, and the structure files in and below the folders named, sorted within each."""
    format = checked_format(format)
    files = []
    skipped = {}
    for path in map(Path, paths):
        if not (os.path.lexists(path) or is_stream(path)):
            raise InputError(f"{path} does not exist")
        if is_stream(path) or not path.is_dir() or is_bundle(path):
            files.append(path)
            continue
        visible = [file for file in _walk(path, {path.resolve()}) if not ignored(file)]
        chosen = choose(visible, format, open_source)
        if not chosen:
            raise InputError(f"the folder {path} holds no structure files; if it does, give their --format")
        files += chosen
        if len(chosen) < len(visible):
            skipped[path] = len(visible) - len(chosen)
    return Listing(files, skipped)


def is_bundle(folder: Path) -> bool:
    """ASE's BundleTrajectory is a folder."""
    return all(os.path.isfile(folder / name) for name in ("metadata.json", "frames"))


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SKIPPED_FOLDERS


def choose(files: list[Path], format: str | None, opener: Opener) -> list[Path]:
    """Those of `format` or, where no file is known to hold structures, all.

    Without a format, what a calculation printed is passed over if its input lies beside it.
    """
    files = [file for file in files if not _BACKUP.fullmatch(plain_name(file))]
    found = {file: _format_of(file, opener) for file in files}
    if format is not None:
        if format in found.values():
            return [file for file in files if found[file] in (format, _UNREADABLE)]
        return [file for file in files if found[file] in (None, _UNREADABLE)] or files
    present = {(file.parent, kind) for file, kind in found.items() if kind is not None}
    return [
        file
        for file, kind in found.items()
        if kind is not None and not (kind in FORMATS and (file.parent, FORMATS[kind].output_of) in present)
    ]


def _format_of(path: Path, opener: Opener) -> str | None:
    owner = owner_of(path)
    hinted = hinted_by(path)
    if opener is open_source and os.path.isdir(path):
        return "bundletrajectory" if is_bundle(path) else _UNREADABLE
    if path.name != "CONTCAR" and (owner or not hinted):
        return owner
    try:
        with opener(path) as source:  # VASP leaves CONTCAR empty until a step ends
            return (owner or first_fitting(hinted, source.start)) if source.start else None
    except (InputError, OSError):
        return _UNREADABLE


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError:
        yield folder  # to be reported as unreadable
        return
    for entry in entries:
        path = Path(entry.path)
        if is_hidden(entry.name):
            continue
        if not os.path.isdir(path):
            if os.path.isfile(path) or not os.path.exists(path):  # a broken link, but no pipe
                yield path
        elif is_bundle(path):
            yield path
        elif path.resolve() not in seen and not _BACKUP.fullmatch(entry.name):
            seen.add(path.resolve())
            yield from _walk(path, seen)
