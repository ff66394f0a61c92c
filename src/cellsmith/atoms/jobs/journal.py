"""Results of a job, stored as they finish, so that a killed job resumes and memory does not grow.

The folder OUTPUT.partial holds job.json and, for each process that worked on the job, a file of records.
A record is a header (key, two lengths, CRC-32), a JSON note and a body: the result, and then the structure's
steps if the job keeps a trajectory. Files are only appended to, and a torn last record fails its checksum and
is passed over. The outputs are made from the records in key order, and then the folder is removed.
A job of dynamics has no records. It keeps its runs in the folder `runs`.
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
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, BinaryIO, NamedTuple

import numpy as np

from cellsmith.atoms.driver.trajectory import PackedSteps
from cellsmith.atoms.jobs.tally import Note
from cellsmith.core.errors import InputError
from cellsmith.core.output import replacing, scratch_path
from cellsmith.core.stored import JOURNAL, LaterFormat, check_resumable

HEADER = struct.Struct("<QIQI")
WRITE_SECONDS = 0.1  # a killed process loses at most the results of so long
SYNC_SECONDS = 5.0  # and a machine that loses power, of so long
MOST_WAITING = 8 << 20  # bytes of records in memory, at which the job waits for the disk
PIECE = 1 << 18  # bytes of a long record that are in memory at once
NOT_COMPARED = ("format_version", "output format", "summary")  # version 1 had the last two

_encode_note = json.JSONEncoder(check_circular=False, separators=(",", ":")).encode
_decode_note = json.JSONDecoder().raw_decode


class JournalRecord(NamedTuple):
    note: Note
    result: bytes  # empty for what could not be read
    steps: PackedSteps


def _checksum(key: int, pieces: Iterable[bytes]) -> int:
    checksum = zlib.crc32(key.to_bytes(8, "little"))
    for piece in pieces:
        checksum = zlib.crc32(piece, checksum)
    return checksum


def _pieces(file: IO[bytes], size: int) -> Iterator[bytes]:
    """So many bytes from the file's position. A structure's steps may be more than memory holds."""
    for start in range(0, size, PIECE):
        yield file.read(min(PIECE, size - start))


def _scan(path: Path) -> Iterator[tuple[int, int, bytes]]:
    """The key, offset and note of each whole record."""
    with path.open("rb", buffering=PIECE) as file:
        size = os.fstat(file.fileno()).st_size
        offset = 0
        while offset + HEADER.size <= size:
            key, note_size, body_size, checksum = HEADER.unpack(file.read(HEADER.size))
            end = offset + HEADER.size + note_size + body_size
            if not note_size or end > size:
                return
            note = file.read(note_size)
            content = (
                (note, file.read(body_size)) if body_size < PIECE else chain([note], _pieces(file, body_size))
            )
            if _checksum(key, content) != checksum:
                return
            yield key, offset, note
            offset = end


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
        header = HEADER.pack(key, len(text), len(body), _checksum(key, (text, body)))
        self._waiting.append((key, header + text + body))
        self._waiting_bytes += len(body) + len(text)
        self.count += 1
        if self._waiting_bytes > MOST_WAITING or self._failure:
            self.flush()

    def append_with_steps(self, key: int, note: Note, result: bytes, steps: IO[bytes]) -> None:
        """`steps` holds what `pack_steps` wrote. Long ones go straight to the disk, a piece at a time."""
        size = steps.seek(0, os.SEEK_END)
        note["steps"] = size
        steps.seek(0)
        if size <= PIECE:
            self.append(key, note, result + steps.read())
            return
        text = _encode_note(note).encode()
        checksum = _checksum(key, chain([text, result], _pieces(steps, size)))
        header = HEADER.pack(key, len(text), len(result) + size, checksum)
        steps.seek(0)
        self.flush()  # or a signal that tears this record would lose those that wait
        with self._writing:
            self._write([key], chain([header, text, result], _pieces(steps, size)), sync=False)
        self.count += 1

    def flush(self, sync: bool = False) -> None:
        with self._writing:
            self._waiting_bytes = 0
            block = [self._waiting.popleft() for _ in range(len(self._waiting))]
            records = b"".join([record for _, record in block])
            self._write([key for key, _ in block], [records], sync)

    def _write(self, keys: list[int], pieces: Iterable[bytes], sync: bool) -> None:
        """After a failure nothing more is written, as it would lie behind a torn record."""
        if self._failure:
            raise self._failure
        try:
            self._approve(keys)
            self._file.writelines(pieces)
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
        self.runs = self.folder / "runs"
        self._output = output
        self._steps = steps
        self._job = self.folder / "job.json"

    def has_results(self) -> bool:
        stored = chain(self.folder.glob("*.records"), self.runs.glob("[0-9]*.npz"))
        return self._job.exists() and any(path.stat().st_size for path in stored)

    def stored_job(self) -> dict[str, object]:
        try:
            job = json.loads(self._job.read_bytes())
            JOURNAL.check(job)
        except LaterFormat as error:
            raise InputError(f"cannot resume from {self.folder}: {error}") from None
        except (ValueError, InputError):
            raise InputError(f"{self._job} is damaged; start anew with --overwrite and no --resume") from None
        return {name: value for name, value in job.items() if name not in NOT_COMPARED}

    def check_same(self, job: Mapping[str, object]) -> None:
        check_resumable(self.folder, self.stored_job(), job)

    def check_undisturbed(self, job: Mapping[str, object], is_complete: bool) -> None:
        """Where files cannot be locked, this shows another process's meddling."""
        if not (is_complete and self._job.exists() and self.stored_job() == job):
            raise InputError(f"another process changed {self.folder} while the job ran")

    def begin(self, job: Mapping[str, object], keep: bool) -> None:
        """Keep the stored results, which `check_same` has passed, or else discard them."""
        if keep:
            for stale in self.folder.glob("*.steps"):
                shutil.rmtree(stale)
        else:
            self.remove()
            if os.path.lexists(self.folder) and not self._is_blank():
                raise InputError(f"{self.folder} is in the way: results are kept there while the job runs")
        self.folder.mkdir(exist_ok=True)
        with replacing(self._job) as partial:
            partial.write_text(json.dumps({**job, **JOURNAL.written()}, indent=1))

    def _is_blank(self) -> bool:
        """As a job leaves it that is killed before it has written job.json."""
        return self.folder.is_dir() and all(path.name.endswith(".job.json") for path in self.folder.iterdir())

    def new_steps_folder(self) -> Path:
        """A name for this process's recorder. What a kill leaves there is of no use."""
        return self.folder / f"{secrets.token_hex(6)}.steps"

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

    def records(self, job: Mapping[str, object], count: int) -> Iterator[JournalRecord]:
        """In key order. The job expects so many."""
        paths, table = self._index()
        self.check_undisturbed(job, len(table) == count)
        with ExitStack() as stack:
            files = {n: stack.enter_context(paths[n].open("rb")) for n in np.unique(table[:, 1]).tolist()}
            for number, offset in zip(map(int, table[:, 1]), map(int, table[:, 2]), strict=True):
                file = files[number]
                file.seek(offset)
                _, note_size, body_size, _ = HEADER.unpack(file.read(HEADER.size))
                note = _decode_note(file.read(note_size).decode())[0]
                steps_size = note.get("steps", 0)
                result = file.read(body_size - steps_size)
                start = offset + HEADER.size + note_size + len(result)
                yield JournalRecord(note, result, PackedSteps(file, start, steps_size))

    def remove(self) -> None:
        """A folder of the same name that is no journal stays."""
        if self._job.exists():
            shutil.rmtree(self.folder.rename(scratch_path(self._output)))
