"""zip and tar archives, read like folders. Nothing is unpacked under its own name."""

import io
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, cast

from cellsmith.atoms.files import streams
from cellsmith.atoms.files.selection import choose, is_hidden, lack
from cellsmith.atoms.files.streams import OpenInput, open_source
from cellsmith.core.errors import InputError
from cellsmith.core.output import is_stream

_EXPANSION = 100  # times its size that an archive may hold, beyond MAX_BYTES. Structure files have 3 to 20
_TAR_MARK = slice(257, 263)
_ZIP_ENCRYPTED = 1  # a bit of a member's flags


@dataclass(frozen=True)
class _Member:
    path: Path
    size: int
    open: Callable[[], IO[bytes]]


class Archive:
    """`paths` are its structure files, in the order stored, which is the only quick one in a tar.gz."""

    def __init__(
        self, members: Iterator[_Member], size: int, format: str | None, types: tuple[int, ...]
    ) -> None:
        self._types = types
        self._limit = streams.MAX_BYTES + _EXPANSION * size
        self._unpacked = 0
        self._members: dict[Path, _Member] = {}
        for member in members:
            self._count(member.size)
            if not any(is_hidden(part) for part in member.path.parts if part != ".."):
                self._members[member.path] = member
        self.paths = choose(list(self._members), format, self.open)
        if not self.paths:
            raise InputError(f"the archive holds {lack(format)}")
        self.skipped = len(self._members) - len(self.paths)

    @contextmanager
    def open(self, path: Path) -> Iterator[OpenInput]:
        member = self._members[path]
        with member.open() as raw:
            source = OpenInput(path, io.BufferedReader(cast(io.RawIOBase, raw)), None, self._types)
            if is_archive(source):
                raise InputError("an archive within an archive is not read; unpack the outer one")
            yield source
        self._unpacked += max(source.bytes_read - member.size, 0)  # it may be compressed itself

    def check_size(self) -> None:
        if self._unpacked > self._limit:
            raise InputError(
                f"the archive holds over {self._limit >> 20:,} MiB, the limit for its size; unpack it"
            )

    def _count(self, size: int) -> None:
        self._unpacked += size + tarfile.BLOCKSIZE
        self.check_size()


def is_archive(source: OpenInput) -> bool:
    return _is_zip(source) or source.start[_TAR_MARK] in (b"ustar\0", b"ustar ")


@contextmanager
def open_archive(source: OpenInput, format: str | None) -> Iterator[Archive]:
    with ExitStack() as stack:
        if _is_zip(source):
            path = stack.enter_context(source.on_disk())
            members = _zip_members(stack.enter_context(zipfile.ZipFile(path)))
        else:
            path = source.file or stack.enter_context(source.on_disk())
            members = _tar_members(stack.enter_context(tarfile.open(path)))
        yield Archive(members, path.stat().st_size, format, source.types)


def skipped_members(path: Path, format: str | None) -> int:
    """How many visible members are not taken for structures. Zero for any other file, and for a pipe."""
    if is_stream(path):
        return 0
    try:
        with open_source(path) as source:
            if not is_archive(source):
                return 0
            with open_archive(source, format) as archive:
                return archive.skipped
    except Exception:  # reading it will say what is wrong
        return 0


def _is_zip(source: OpenInput) -> bool:
    return source.start.startswith((b"PK\x03\x04", b"PK\x05\x06"))


def _zip_members(archive: zipfile.ZipFile) -> Iterator[_Member]:
    for entry in archive.infolist():
        if entry.flag_bits & _ZIP_ENCRYPTED:
            raise InputError("the archive is encrypted; unpack it first")
        if not entry.is_dir():
            yield _Member(Path(entry.filename.lstrip("/")), entry.file_size, partial(archive.open, entry))


def _tar_members(archive: tarfile.TarFile) -> Iterator[_Member]:
    for entry in archive:
        if entry.isfile() or entry.issym() or entry.islnk():  # tar stores a file's second name as a hard link
            yield _Member(Path(entry.name.lstrip("/")), entry.size, partial(_open_in_tar, archive, entry))
    archive.fileobj.seek(archive.offset)  # tarfile takes a header that is cut or damaged for the end
    if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise InputError("the archive has no end mark, so it is damaged or cut short")


def _open_in_tar(archive: tarfile.TarFile, entry: tarfile.TarInfo) -> IO[bytes]:
    try:
        member = archive.extractfile(entry)
    except (KeyError, RecursionError):
        member = None
    if member is None:
        raise InputError(f"it is a link to {entry.linkname}, which is no file in the archive")
    return member
