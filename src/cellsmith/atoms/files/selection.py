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
_UNREADABLE = "unreadable"  # in place of a format. Such a file is taken, and reading it will say why
Opener = Callable[[Path], AbstractContextManager[OpenInput]]


def is_bundle(folder: Path) -> bool:
    """ASE's BundleTrajectory is a folder."""
    return all(os.path.isfile(folder / name) for name in ("metadata.json", "frames"))


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SKIPPED_FOLDERS


def is_backup(name: str) -> bool:
    return _BACKUP.fullmatch(name) is not None


def choose(files: list[Path], format: str | None, opener: Opener) -> list[Path]:
    """Those of `format` or, where no file is known to hold structures, all.

    Without a format, what a calculation printed is passed over if its input lies beside it.
    """
    files = [file for file in files if not is_backup(plain_name(file))]
    found = {file: _format_of(file, opener) for file in files}
    if format is not None:
        if format in found.values():
            return [file for file in files if found[file] in (format, _UNREADABLE)]
        return [file for file in files if found[file] in (None, _UNREADABLE)] or files
    known = {file: kind for file, kind in found.items() if kind is not None}
    present = {(file.parent, kind) for file, kind in known.items()}
    return [file for file, kind in known.items() if (file.parent, _input_format(kind)) not in present]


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
