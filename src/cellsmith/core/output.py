"""Output files appear whole or not at all, and replace nothing unasked."""

import glob
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cellsmith.core.errors import InputError


def check_output(path: Path, overwrite: bool) -> None:
    """Refuse, before any work, an output that could not or should not be written."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; give a file name")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists; give --overwrite to replace it")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: the folder {path.parent} does not exist")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: the folder {path.parent} is read-only")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path with the same suffix, which becomes `path` if the block succeeds."""
    partial = path.with_name(f".{secrets.token_hex(4)}.{path.name}")
    try:
        yield partial
        with partial.open("r+b") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_scratch(*paths: Path) -> None:
    """Remove what `replacing` left of these files in runs that were killed."""
    for path in paths:
        for stale in path.parent.glob(f".{'[0-9a-f]' * 8}.{glob.escape(path.name)}"):
            stale.unlink(missing_ok=True)
