"""A job's input files. Each can be read again and by every rank, and none may change while the job runs."""

import hashlib
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from cellsmith.core.errors import InputError
from cellsmith.core.output import STANDARD_STREAM, is_stream, scratch_path


class FileStamp(NamedTuple):
    inode: int
    size: int
    modified: int  # ns


UNREADABLE = FileStamp(0, 0, 0)  # its reader reports such a file, while the others run


def _stamp(path: Path) -> FileStamp:
    try:
        status = path.stat()
    except OSError:
        return UNREADABLE
    return FileStamp(status.st_ino, status.st_size, status.st_mtime_ns)


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError:
        return "unreadable"


@dataclass(slots=True)
class Input:
    name: Path  # as it was given
    path: Path  # where to read it: for a pipe, a copy
    stamp: FileStamp
    digest: str | None = None

    def fingerprint(self) -> str:
        """Its name, which results carry, and a hash. From now on, a mere `touch` is no change."""
        self.digest = self.digest or _digest(self.path)
        return f"{self.name} (content {self.digest})"

    def check_unchanged(self) -> None:
        stamp = _stamp(self.path)
        if stamp != self.stamp and (self.digest is None or _digest(self.path) != self.digest):
            raise InputError(f"{self.name} changed while the job ran, so no output was written")
        self.stamp = stamp


def _copy_stream(name: Path, folder: Path) -> Path:
    folder.mkdir(parents=True)
    copy = folder / ("stdin" if name == STANDARD_STREAM else name.name)
    source: BinaryIO
    with ExitStack() as stack:
        if name != STANDARD_STREAM:
            source = stack.enter_context(name.open("rb"))
        elif sys.stdin is None:
            raise InputError("standard input is closed")
        else:
            source = sys.stdin.buffer
        if name.is_char_device() and not source.isatty():  # most have no end
            raise InputError(f"{name} is a device; give a file or a pipe")
        shutil.copyfileobj(source, stack.enter_context(copy.open("wb")))
    return copy


@contextmanager
def taking(names: Sequence[Path], beside: Path | None) -> Iterator[list[Input]]:
    """Pipes are copied: beside a locked output, where all ranks see them, or else to a temporary folder."""
    streams = [name for name in names if is_stream(name)]
    if len(set(streams)) < len(streams):
        raise InputError(f"the pipe {max(streams, key=streams.count)} is given twice, and can be read once")
    scratch = scratch_path((beside or Path(tempfile.gettempdir(), "cellsmith")).absolute())
    copies: dict[Path, Path] = {}
    try:
        for number, name in enumerate(streams):
            copies[name] = _copy_stream(name, scratch / str(number))
        paths = [copies.get(name, name) for name in names]
        yield [Input(name, path, _stamp(path)) for name, path in zip(names, paths, strict=True)]
    except InputError as error:
        for name, copy in copies.items():  # a reader knows only the copy
            error.args = (str(error).replace(str(copy), str(name)),)
        raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
