"""Which files of a folder or an archive hold structures."""

import os
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from cellsmith.atoms.files.formats import FORMATS, first_fitting, hinted_by, owner_of
from cellsmith.atoms.files.streams import OpenInput, open_source, plain_name
from cellsmith.core.errors import InputError

_BACKUP = re.compile(r".*(~|\.(bak|orig|old|swp))|#.*#", re.IGNORECASE)
_SKIPPED_FOLDERS = ("__MACOSX", "__pycache__")
_NAMED_FREELY = ("espresso-in", "gaussian-in", "castep-cell", "extxyz")  # and their outputs after them
_UNREADABLE = "unreadable"  # in place of a format. Such a file is taken, and reading it will say why
Opener = Callable[[Path], AbstractContextManager[OpenInput]]


def is_bundle(folder: Path) -> bool:
    """ASE's BundleTrajectory is a folder."""
    return all(os.path.isfile(folder / name) for name in ("metadata.json", "frames"))


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SKIPPED_FOLDERS


def is_backup(name: str) -> bool:
    return _BACKUP.fullmatch(name) is not None


def lack(format: str | None) -> str:
    """What a folder or archive holds, where nothing was chosen."""
    if format is None:
        return "no structure files; if it does, give their --format"
    return f"no {format} files; if some have another format's name, give them one by one"


def choose(files: list[Path], format: str | None, opener: Opener) -> list[Path]:
    """Those of `format` or, where there are none, those of no known format.

    Without a format, what a calculation printed is passed over if its input lies beside it.
    """
    files = [file for file in files if not is_backup(plain_name(file))]
    found = {file: _format_of(file, opener) for file in files}
    if format is not None:
        if format in found.values():
            return [file for file in files if found[file] in (format, _UNREADABLE)]
        return [file for file in files if found[file] in (None, _UNREADABLE)]
    known = {file: kind for file, kind in found.items() if kind is not None}
    present = {_calculation(file, kind) for file, kind in known.items()}
    return [file for file, kind in known.items() if _calculation(file, _input_format(kind)) not in present]


def _calculation(file: Path, input_format: str | None) -> tuple[Path, str, str | None]:
    """What an input and its outputs share: their folder, and their stem where a folder may hold many runs."""
    stem = plain_name(file).rpartition(".")[0] if input_format in _NAMED_FREELY else ""
    return file.parent, stem, input_format


def _input_format(format: str) -> str | None:
    return FORMATS[format].output_of if format in FORMATS else None


def _format_of(path: Path, opener: Opener) -> str | None:
    owner = owner_of(path)
    hinted = hinted_by(path)
    if opener is open_source and os.path.isdir(path):
        return "bundletrajectory" if is_bundle(path) else _UNREADABLE
    may_be_empty = path.name == "CONTCAR"  # VASP leaves it so until a step ends
    if not may_be_empty and (owner or not hinted):
        return owner
    try:
        with opener(path) as source:
            start = source.start
    except (InputError, OSError):
        return _UNREADABLE
    if not start:
        return None
    return owner or first_fitting(hinted, start)
