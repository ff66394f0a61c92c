"""Files as bytes and text, compressed or not, and the limits on their size."""

import bz2
import gzip
import io
import lzma
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from cellsmith.core.errors import InputError

MAX_ATOMS = 1_000_000
MAX_BYTES = 512 << 20  # of whatever is held at once: an xyz frame, or a file that cannot be streamed
MAX_LINE = 32 << 20

# Level 9 takes twice as long as level 6 and saves under 1% of an extxyz file.
COMPRESSIONS: dict[str, Callable[..., Any]] = {
    ".gz": partial(gzip.open, compresslevel=6),
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in COMPRESSIONS


def is_stream(path: Path) -> bool:
    """Whether it can be read only once: `-` for standard input, a pipe or a device."""
    return str(path) == "-" or path.is_fifo() or path.is_char_device() or path.is_socket()


def plain_name(path: Path) -> str:
    """The file's name without its compression suffix."""
    return path.stem if is_compressed(path) else path.name


def open_bytes(path: Path, mode: str = "rb") -> Any:
    return COMPRESSIONS.get(path.suffix.lower(), open)(path, mode)


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    with open_bytes(path) as stream:
        start = stream.peek(1)
        if not start:
            raise InputError("the file is empty")
        if b"\0" in start[:256]:
            raise InputError("not UTF-8 text: the file is binary, compressed or saved as UTF-16")
        with io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace") as text:
            yield text


def read_text(path: Path) -> str:
    with open_text(path) as text:
        _check_size(path)
        return text.read()


@contextmanager
def uncompressed(path: Path) -> Iterator[Path]:
    """The file itself, or a temporary copy that a reader can seek in."""
    if not is_compressed(path):
        yield path
        return
    _check_size(path)
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "copy")
        with open_bytes(path) as source, copy.open("wb") as target:
            shutil.copyfileobj(source, target)
        yield copy


def check_atom_count(count: int) -> None:
    if count < 1:
        raise InputError("the structure has no atoms")
    if count > MAX_ATOMS:
        raise InputError(f"{count:,} atoms; the limit is {MAX_ATOMS:,} in one structure")


def _check_size(path: Path) -> None:
    if not path.is_file():  # a pipe can be read only once
        return
    with open_bytes(path) as stream:
        stream.seek(MAX_BYTES)  # decompresses without keeping anything
        if stream.read(1):
            raise InputError(
                f"the file holds over {MAX_BYTES >> 20} MiB, the limit for reading one whole; "
                "split it, or use extxyz or an uncompressed .db or .traj"
            )
