"""Results of a job, stored as they finish, so that a killed job resumes and memory does not grow.

The folder OUTPUT.partial holds job.json and, for each process that worked on the job, a file of records.
A record is a header (key, two lengths, CRC-32), a JSON note and the result. Files are only appended to, and a
torn last record fails its checksum and is passed over. The output is made from them in key order, then they
are removed.
"""

import json
import os
import secrets
import shutil
import struct
import time
import zlib
from array import array
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.core.output import replacing

FORMAT_VERSION = 1
HEADER = struct.Struct("<QIQI")
SYNC_SECONDS = 5.0  # a killed process loses nothing; a machine that loses power, at most this


def _checksum(key: int, body: bytes) -> int:
    return zlib.crc32(body, zlib.crc32(key.to_bytes(8, "little")))


def _read(file: BinaryIO) -> tuple[int, bytes, bytes] | None:
    """The next record's key, note and result, if it is whole."""
    if len(header := file.read(HEADER.size)) < HEADER.size:
        return None
    key, note, size, checksum = HEADER.unpack(header)
    if not note or file.tell() + note + size > os.fstat(file.fileno()).st_size:
        return None
    body = file.read(note + size)
    return (key, body[:note], body[note:]) if _checksum(key, body) == checksum else None


def _difference(old: Any, new: Any, name: str = "") -> str | None:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return None if old == new else f"{name} was {old}, and now is {new}"
    changes = (_difference(old.get(key, "absent"), new.get(key, "absent"), key) for key in old | new)
    return next(filter(None, changes), None)


class Journal:
    def __init__(self, output: Path) -> None:
        self.folder = output.with_name(output.name + ".partial")
        self._job, self._complete = self.folder / "job.json", self.folder / "complete"

    @property
    def complete(self) -> bool:
        """All results are in, so an output that exists is this job's own."""
        return self._complete.exists()

    def begin(self, job: dict[str, Any], resume: bool, overwrite: bool) -> None:
        job = json.loads(json.dumps(job | {"format_version": FORMAT_VERSION}))
        if self._job.exists() and resume:
            if change := _difference(json.loads(self._job.read_text()), job):
                raise InputError(f"cannot resume from {self.folder}: {change}")
            return
        if self._job.exists():
            if not overwrite:
                raise InputError(
                    f"{self.folder} holds unfinished work; give --resume, or --overwrite to discard it"
                )
            self.remove()
        if self.folder.is_dir() and any(
            not path.name.endswith(".job.json") for path in self.folder.iterdir()
        ):
            raise InputError(f"{self.folder} is in the way: results are kept there while the job runs")
        self.folder.mkdir(exist_ok=True)
        with replacing(self._job) as partial:
            partial.write_text(json.dumps(job, indent=1))

    @contextmanager
    def appending(self) -> Iterator[Callable[[int, dict[str, Any], bytes], None]]:
        with (self.folder / f"{secrets.token_hex(6)}.records").open("xb") as file:
            synced = time.monotonic()

            def append(key: int, note: dict[str, Any], result: bytes) -> None:
                nonlocal synced
                body = json.dumps(note).encode() + result
                file.write(
                    HEADER.pack(key, len(body) - len(result), len(result), _checksum(key, body)) + body
                )
                file.flush()
                if time.monotonic() - synced > SYNC_SECONDS:
                    os.fsync(file.fileno())
                    synced = time.monotonic()

            try:
                yield append
            finally:
                os.fsync(file.fileno())

    def _index(self) -> tuple[list[Path], np.ndarray]:
        """The files, and in key order a row for each record: key, file and offset."""
        paths, rows = sorted(self.folder.glob("*.records")), array("q")
        for number, path in enumerate(paths):
            with path.open("rb") as file:
                offset = 0
                while record := _read(file):
                    rows.extend((record[0], number, offset))
                    offset = file.tell()
        table = np.array(rows, np.int64).reshape(-1, 3)
        return paths, table[np.unique(table[:, 0], return_index=True)[1]]

    def keys(self) -> np.ndarray:
        return self._index()[1][:, 0].copy()

    def records(self) -> Iterator[tuple[dict[str, Any], bytes]]:
        """Mark the job complete, and yield the notes and results in key order."""
        self._complete.touch()
        paths, table = self._index()
        with ExitStack() as stack:
            files = {n: stack.enter_context(paths[n].open("rb")) for n in np.unique(table[:, 1])}
            for _, number, offset in table:
                files[number].seek(offset)
                _, note, result = _read(files[number])  # type: ignore[misc]
                yield json.loads(note), result

    def remove(self) -> None:
        shutil.rmtree(
            self.folder.rename(self.folder.with_name(f".{secrets.token_hex(4)}.{self.folder.name}"))
        )
