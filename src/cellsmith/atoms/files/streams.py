"""Files and pipes as bytes and text, compressed or not, and the limits on their size.

An input is opened once and read forwards, so that a pipe is as good as a file.
"""

import bz2
import gzip
import io
import lzma
import re
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, cast

from cellsmith.core.errors import InputError
from cellsmith.core.output import STANDARD_STREAM, is_stream

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

MAX_ATOMS = 1_000_000
MAX_BYTES = 512 << 20  # of whatever is held at once: an xyz frame, or a file that cannot be streamed
MAX_LINE = 32 << 20
BLOCK = 1 << 16  # bytes read at once; the first block tells the format
_COPIED_AT_ONCE = 1 << 20
# A file that goes on for longer than this, or than MAX_LINE, must have something to show for it.
_MOST_BLANK_LINES = 2_000_000
_VISIBLE_PER_LINE = 2
_VISIBLE_SHARE = 0.01
_VISIBLE_AHEAD = 64 * BLOCK  # counting costs, so it rests while the count is this far above the need
_TEXT_PROBE = 256  # bytes, in which UTF-16 or a binary header shows a NUL

_GZIP_LEVEL = 6  # level 9 takes twice as long and saves under 1% of an extxyz file
_SIGNATURES = {b"\x1f\x8b\x08": ".gz", b"BZh": ".bz2", b"\xfd7z": ".xz"}


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _SIGNATURES.values()


def plain_name(path: Path) -> str:
    """The file's name without its compression suffix."""
    return path.stem if is_compressed(path) else path.name


@contextmanager
def open_bytes(path: Path, mode: str = "rb") -> Iterator[IO[bytes]]:
    """Compressed if its suffix says so."""
    with path.open(mode, _COPIED_AT_ONCE) as file:
        stream = _compressed(file, path.suffix.lower(), mode) if is_compressed(path) else file
        with stream:
            yield stream


def _compressed(file: IO[bytes], suffix: str, mode: str) -> IO[bytes]:
    if suffix == ".gz":  # with no name or time in its header, so that a job's bytes repeat
        return cast(IO[bytes], gzip.GzipFile("", mode, _GZIP_LEVEL, file, mtime=0))
    if suffix == ".bz2":
        return cast(IO[bytes], bz2.open(file, mode))
    return cast(IO[bytes], lzma.open(file, mode))


def check_atom_count(count: int) -> None:
    if count < 1:
        raise InputError("the structure has no atoms")
    if count > MAX_ATOMS:
        raise InputError(f"{count:,} atoms; the limit is {MAX_ATOMS:,} in one structure")


class _Metered(io.RawIOBase):
    """Counts the bytes that pass, and stops a stream that holds next to nothing but blanks."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._lines = 0
        self._visible = 0
        self.size = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        target = memoryview(buffer)
        try:
            block = self._stream.read(len(target))
        except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            if getattr(error, "errno", None):
                raise
            raise InputError("the compressed data are damaged, or cut short") from None
        self.size += len(block)
        self._lines += block.count(b"\n") or block.count(b"\r")
        needed = _VISIBLE_PER_LINE * self._lines + self.size * _VISIBLE_SHARE
        if self._visible < needed + _VISIBLE_AHEAD:
            self._visible += len(block.translate(None, b" \t\r\n"))
        if self._visible < needed and (self._lines > _MOST_BLANK_LINES or self.size > MAX_LINE):
            raise InputError(f"its first {self.size >> 20} MiB hold next to nothing but blanks and line ends")
        target[: len(block)] = block
        return len(block)


class OpenInput:
    """An open input, decompressed. `start` is its first block. Call one of its methods, once.

    `file` is the file that holds it, and None for a pipe or a member of an archive.
    `types` has the atomic numbers that the user gave for types 1, 2 and so on.
    """

    def __init__(
        self, path: Path, raw: io.BufferedReader, file: Path | None, types: tuple[int, ...] = ()
    ) -> None:
        self.path = path
        self.file = file
        self.types = types
        compression = _SIGNATURES.get(raw.peek(3)[:3])
        self._is_plain_file = file is not None and compression is None
        self._meter = _Metered(_compressed(raw, compression, "rb") if compression else raw)
        self._stream = io.BufferedReader(self._meter, BLOCK)
        self.start = self._stream.peek(BLOCK)

    @property
    def bytes_read(self) -> int:
        return self._meter.size

    def check_text(self) -> None:
        if b"\0" in self.start[:_TEXT_PROBE]:
            raise InputError("not UTF-8 text: the file is binary, or saved as UTF-16")

    def open_text(self) -> IO[str]:
        self.check_text()
        return _as_text(self._stream)

    def read_text(self) -> str:
        self.check_text()
        content = io.BytesIO()
        self._copy(content)
        content.seek(0)
        return _as_text(content).read()

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        """The file itself, or a temporary copy that a reader can seek in."""
        if self._is_plain_file:
            yield self.path.absolute()
            return
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, "copy")
            with copy.open("wb") as target:
                self._copy(target)
            yield copy

    def _copy(self, target: IO[bytes]) -> None:
        while block := self._stream.read(_COPIED_AT_ONCE):
            if self.bytes_read > MAX_BYTES:
                raise InputError(
                    f"the file holds over {MAX_BYTES >> 20} MiB, the limit for reading one whole; "
                    "split it, or use extxyz or an uncompressed .db or .traj"
                )
            target.write(block)


def _as_text(stream: IO[bytes]) -> IO[str]:
    return io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace")


@contextmanager
def open_source(path: Path, types: tuple[int, ...] = ()) -> Iterator[OpenInput]:
    if path.is_symlink() and not path.exists():
        raise InputError(f"it is a link to {path.readlink()}, which leads to no file")
    if path == STANDARD_STREAM:
        yield OpenInput(path, cast(io.BufferedReader, sys.stdin.buffer), None, types)
        return
    with path.open("rb") as raw:
        yield OpenInput(path, raw, None if is_stream(path) else path, types)


def rows_of(text: str) -> list[list[str]]:
    """The words of each line that has any."""
    return list(filter(None, map(str.split, text.split("\n"))))


def pieces_of(text: IO[str], piece: re.Pattern[str]) -> Iterator[str]:
    """Cut a text of any length into matches of `piece`, which takes whole lines wherever it starts."""
    pending = ""
    while block := text.read(max(BLOCK, len(pending))):  # doubling keeps the work on a long piece linear
        lines, end, rest = (pending + block).rpartition("\n")
        *pieces, last = piece.findall(lines + end) or [""]
        yield from pieces
        pending = last + rest
        if len(rest) > MAX_LINE or len(pending) > MAX_BYTES or pending.count("\n") > 2 * MAX_ATOMS:
            raise InputError(
                f"past the limit of {MAX_LINE >> 20} MiB a line, "
                f"or {MAX_ATOMS:,} atoms or {MAX_BYTES >> 20} MiB a frame"
            )
    if pending:
        yield from piece.findall(pending if pending.endswith("\n") else pending + "\n")
