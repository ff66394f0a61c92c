"""A job from files to a file: shared among ranks, journalled as it goes, and written in input order.

A structure's key is its file's number and its frame. Every rank walks the input, and claims the next chunk
of a file from a shared counter when it has room, so faster ranks take more.
"""

import hashlib
import os
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from ase import Atoms

from cellsmith.atoms import files
from cellsmith.atoms.journal import Journal
from cellsmith.core.errors import InputError
from cellsmith.core.ranks import Ranks
from cellsmith.core.timers import Timers

CHUNK = 8  # structures claimed at once
SMALL_FILE = 2**20  # bytes. Where such files are many, each goes whole to one rank, which alone parses it
NOTED = ("status", "reason", "force_calls", "cell_relaxed")
MOST_PROBLEMS = 100  # that a summary lists; the output has the status of all

Work = Callable[[Iterable[tuple[int, Atoms]]], Iterator[tuple[int, Atoms]]]


class Writer(Protocol):
    def encode(self, atoms: Atoms) -> bytes: ...

    def write(self, records: Iterable[bytes]) -> None: ...


@dataclass
class Tally:
    statuses: Counter[str] = field(default_factory=Counter)
    force_calls: int = 0
    cells_relaxed: int = 0
    problems: list[dict[str, Any]] = field(default_factory=list)

    def add(self, note: dict[str, Any]) -> None:
        self.statuses[note["status"]] += 1
        self.force_calls += note.get("force_calls", 0)
        self.cells_relaxed += note.get("cell_relaxed", False)
        if note["status"] not in ("converged", "evaluated") and len(self.problems) < MOST_PROBLEMS:
            self.problems.append({key: note[key] for key in ("source", "status", "reason") if key in note})


def fingerprint(paths: list[Path]) -> dict[str, str]:
    """What must be unchanged for a job to resume. Order counts, and so do the names that results carry."""
    prints = {}
    for number, path in enumerate(paths, 1):
        try:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        except OSError:
            digest = "unreadable"  # reported in its turn, while the others run
        prints[f"input {number}"] = f"{path} (content {digest})"
    return prints


def _counters(ranks: Ranks) -> Callable[[int], int]:
    """Returns `claim(name)`, which gives each number from 0 up to one rank only."""
    job = ranks.broadcast(secrets.token_hex(8))
    with ranks.talking() as dist:
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=False)

    def claim(name: int) -> int:
        with ranks.talking():
            return store.add(f"{job}/{name}", 1) - 1

    return claim


def _share(paths: list[Path], format: str | None, ranks: Ranks) -> Iterator[tuple[int, Any]]:
    claim = _counters(ranks) if ranks.size > 1 else lambda _: 0
    for number, path in enumerate(paths):
        whole = ranks.size == 1 or (len(paths) >= 4 * ranks.size and path.stat().st_size < SMALL_FILE)
        if (mine := claim(number)) > 0 and whole:
            continue
        for frame, item in enumerate(files.read_structures([path], format)):
            chunk = 0 if whole else frame // CHUNK
            mine = claim(number) if chunk > mine else mine
            if chunk == mine:
                yield number << 36 | frame, item


@dataclass
class Campaign:
    paths: list[Path]
    format: str | None
    journal: Journal
    writer: Writer
    ranks: Ranks
    timers: Timers

    def run(self, work: Work, show: Callable[[int], None]) -> None:
        """Do this rank's share of what the journal lacks. `show` gets an estimate of the total done."""
        done = self.journal.keys()
        self.ranks.gather(None)  # no rank adds a record before all have read the same journal
        self.ranks.broadcast(None)
        count = len(done)

        def record(key: int, note: dict[str, Any], result: bytes) -> None:
            nonlocal count
            append(key, note, result)
            show(count := count + self.ranks.size)

        def pending() -> Iterator[tuple[int, Atoms]]:
            share = _share(self.paths, self.format, self.ranks)
            while True:
                with self.timers("reading"):
                    key, item = next(share, (-1, None))
                if item is None:
                    return
                if (place := np.searchsorted(done, key)) < len(done) and done[place] == key:
                    continue
                if isinstance(item, files.Unreadable):
                    record(key, {"status": "unreadable", "source": item.source, "reason": item.reason}, b"")
                else:
                    yield key, item

        with self.journal.appending() as append:
            for key, atoms in work(pending()):
                with self.timers("writing"):
                    note = {name: atoms.info[name] for name in NOTED if name in atoms.info}
                    record(key, note | {"source": str(atoms.info["source"])}, self.writer.encode(atoms))
        self.ranks.gather(None)

    def finish(self) -> Tally:
        """On rank 0, once all have run: write the output, and count what is in it."""
        tally = Tally()

        def results() -> Iterator[bytes]:
            for note, result in self.journal.records():
                tally.add(note)
                if result:
                    yield result
            if tally.statuses.total() == tally.statuses["unreadable"]:
                self.journal.remove()
                causes = [f"{problem['source']}: {problem['reason']}" for problem in tally.problems[:1]]
                raise InputError(". ".join(["no structure could be read", *causes]))

        with self.timers("writing"):
            self.writer.write(results())
            self.journal.remove()
        return tally
