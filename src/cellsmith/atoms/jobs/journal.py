"""Results of a job, stored as they finish, so that a killed job resumes and memory does not grow.

The folder OUTPUT.partial holds job.json and, for each process that worked on the job, a file of records.
A record is a header (key, two lengths, CRC-32), a JSON note and a body: the result, and then the structure's
steps if the job keeps a trajectory. Files are only appended to, and a torn last record fails its checksum and
is passed over. The outputs are made from the records in key order, and then the folder is removed.
"""

import json
import os
import secrets
import shutil
import struct
import threading
import time
import zlib
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from cellsmith.atoms.jobs.tally import Note
from cellsmith.core.errors import InputError
from cellsmith.core.output import replacing, scratch_path

FORMAT_VERSION = 2
HEADER = struct.Struct("<QIQI")
WRITE_SECONDS = 0.1  # a killed process loses at most the results of so long
SYNC_SECONDS = 5.0  # and a machine that loses power, of so long
MOST_WAITING = 8 << 20  # bytes of records in memory, at which the job waits for the disk

_encode_note = json.JSONEncoder(check_circular=False, separators=(",", ":")).encode
_decode_note = json.JSONDecoder().raw_decode


class Record(NamedTuple):
    note: Note
    result: bytes  # empty for what could not be read
    steps: bytes


def _checksum(key: int, content: bytes) -> int:
    return zlib.crc32(content, zlib.crc32(key.to_bytes(8, "little")))


def _scan(path: Path) -> Iterator[tuple[int, int, bytes]]:
    """The key, offset and note of each whole record."""
    with path.open("rb", buffering=1 << 20) as file:
        size = os.fstat(file.fileno()).st_size
        offset = 0
        while offset + HEADER.size <= size:
            key, note_size, body_size, checksum = HEADER.unpack(file.read(HEADER.size))
            end = offset + HEADER.size + note_size + body_size
            if not note_size or end > size:
                return
            content = file.read(note_size + body_size)
            if _checksum(key, content) != checksum:
                return
            yield key, offset, content[:note_size]
            offset = end


def difference(old: Any, new: Any, name: str = "") -> str | None:
    """The first setting that differs between two JSON values, in words."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return None if old == new else f"{name} was {old}, and now is {new}"
    changes = (difference(old.get(key, "absent"), new.get(key, "absent"), key) for key in old | new)
    return next(filter(None, changes), None)


class Appender:
    """Takes records at once, and writes them in blocks from a thread, so that the device never waits.

    `approve` gets each block's keys just before it is written, and may refuse the block by raising.
    """

    def __init__(self, file: BinaryIO, approve: Callable[[list[int]], None]) -> None:
        self._file = file
        self._approve = approve
        self._waiting: deque[tuple[int, bytes]] = deque()
        self._waiting_bytes = 0
        self._writing = threading.Lock()
        self._failure: Exception | None = None
        self.count = 0

    def append(self, key: int, note: Note, body: bytes) -> None:
        text = _encode_note(note).encode()
        content = text + body
        self._waiting.append((key, HEADER.pack(key, len(text), len(body), _checksum(key, content)) + content))
        self._waiting_bytes += len(content)
        self.count += 1
        if self._waiting_bytes > MOST_WAITING or self._failure:
            self.flush()

    def flush(self, sync: bool = False) -> None:
        """After a failure nothing more is written, as it would lie behind a torn record."""
        with self._writing:
            if self._failure:
                raise self._failure
            self._waiting_bytes = 0
            block = [self._waiting.popleft() for _ in range(len(self._waiting))]
            try:
                self._approve([key for key, _ in block])
                self._file.write(b"".join([record for _, record in block]))
                self._file.flush()
                if sync:
                    os.fsync(self._file.fileno())
            except Exception as failure:
                self._failure = failure
                raise

    def keep_flushing(self, closed: threading.Event) -> None:
        synced = time.monotonic()
        while not closed.wait(WRITE_SECONDS):
            sync = time.monotonic() - synced > SYNC_SECONDS
            try:
                self.flush(sync)
            except Exception:  # the next append raises it in the job's own thread
                return
            if sync:
                synced = time.monotonic()


class Journal:
    """With `steps`, a record counts only if it was made for a trajectory."""

    def __init__(self, output: Path, steps: bool) -> None:
        output = Path(os.path.abspath(output))
        self.folder = output.parent / f"{output.name}.partial"
        self._output = output
        self._steps = steps
        self._job = self.folder / "job.json"

    def has_results(self) -> bool:
        return self._job.exists() and any(path.stat().st_size for path in self.folder.glob("*.records"))

    def _stored_job(self) -> dict[str, Any]:
        try:
            job = json.loads(self._job.read_bytes())
            later = job.pop("format_version") > FORMAT_VERSION
        except (ValueError, LookupError, TypeError, AttributeError):
            raise InputError(f"{self._job} is damaged; start anew with --overwrite and no --resume") from None
        if later:
            raise InputError(f"cannot resume from {self.folder}: a later release of cellsmith made it")
        for name in ("output format", "summary"):  # of version 1; the records do not depend on them
            job.pop(name, None)
        return job

    def check_same(self, job: dict[str, Any]) -> None:
        if change := difference(self._stored_job(), job):
            raise InputError(f"cannot resume from {self.folder}: {change}")

    def begin(self, job: dict[str, Any], keep: bool) -> None:
        """Keep the stored results, which `check_same` has passed, or else discard them."""
        if not keep:
            self.remove()
        if not keep and os.path.lexists(self.folder) and not self._is_blank():
            raise InputError(f"{self.folder} is in the way: results are kept there while the job runs")
        self.folder.mkdir(exist_ok=True)
        with replacing(self._job) as partial:
            partial.write_text(json.dumps(job | {"format_version": FORMAT_VERSION}, indent=1))

    def _is_blank(self) -> bool:
        """As a job leaves it that is killed before it has written job.json."""
        return self.folder.is_dir() and all(path.name.endswith(".job.json") for path in self.folder.iterdir())

    @contextmanager
    def appending(self, approve: Callable[[list[int]], None]) -> Iterator[Appender]:
        with (self.folder / f"{secrets.token_hex(6)}.records").open("xb") as file:
            appender = Appender(file, approve)
            closed = threading.Event()
            thread = threading.Thread(target=appender.keep_flushing, args=[closed], daemon=True)
            thread.start()
            try:
                yield appender
            finally:
                closed.set()
                thread.join()
                appender.flush(sync=True)

    def _index(self) -> tuple[list[Path], np.ndarray]:
        """The files, and in key order a row for each record: key, file and offset."""
        paths = sorted(self.folder.glob("*.records"))
        rows = array("q")
        for number, path in enumerate(paths):
            for key, offset, note in _scan(path):
                if not self._steps or "steps" in json.loads(note):
                    rows.extend((key, number, offset))
        table = np.array(rows, np.int64).reshape(-1, 3)
        return paths, table[np.unique(table[:, 0], return_index=True)[1]]

    def keys(self) -> array:
        """In rising order."""
        return array("q", self._index()[1][:, 0].tobytes())

    def records(self, job: dict[str, Any], count: int) -> Iterator[Record]:
        """In key order. Where files cannot be locked, `job` and `count` show another process's meddling."""
        paths, table = self._index()
        if not self._job.exists() or self._stored_job() != job or len(table) != count:
            raise InputError(f"another process changed {self.folder} while the job ran")
        with ExitStack() as stack:
            files = {n: stack.enter_context(paths[n].open("rb")) for n in np.unique(table[:, 1]).tolist()}
            for number, offset in zip(map(int, table[:, 1]), map(int, table[:, 2]), strict=True):
                file = files[number]
                file.seek(offset)
                _, note_size, body_size, _ = HEADER.unpack(file.read(HEADER.size))
                note = _decode_note(file.read(note_size).decode())[0]
                steps_size = note.get("steps", 0)
                yield Record(note, file.read(body_size - steps_size), file.read(steps_size))

    def remove(self) -> None:
        """A folder of the same name that is no journal stays."""
        if self._job.exists():
            shutil.rmtree(self.folder.rename(scratch_path(self._output)))
