"""One rank's share of a job: the structures that it claims, and their results on the way to the journal.

A structure's key is its file's number and its frame. Ranks claim work from shared counters when they have
room, so faster ranks take more. They walk a large file together, and each parses only the chunks it claimed.
"""

import os
import secrets
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from tempfile import SpooledTemporaryFile

from ase import Atoms

from cellsmith.atoms import files
from cellsmith.atoms.driver.recorder import Steps
from cellsmith.atoms.driver.trajectory import pack_steps
from cellsmith.atoms.jobs.journal import PIECE, Appender, Journal
from cellsmith.atoms.jobs.tally import Note, note_of, note_of_unreadable
from cellsmith.core.inputs import Input
from cellsmith.core.ranks import Ranks
from cellsmith.core.timers import Timers

FRAME_BITS = 36  # of a key
SMALL_FILE = 2**20  # bytes. Where such files are many, each goes whole to one rank, which alone opens it
FILES_A_RANK = 4  # from which they count as many
# A claim takes a round trip, and a chunk is the least that ranks can differ by at the end. So chunks grow
# with the frames before them, up to a thirtieth of a rank's share of those.
SMALLEST_CHUNK = 8
LARGEST_CHUNK = 256
CHUNKS_A_RANK = 30
BLOCK_ATOMS = 500  # read at once, so that timing the reading costs little

Item = Atoms | files.Unreadable
Work = Callable[[Iterable[tuple[int, Atoms]]], Iterator[tuple[int, Atoms]]]
Counters = Callable[[str], int]  # gives each number from 0 up to one rank only, for each name


def _counters(ranks: Ranks) -> Counters:
    job = ranks.broadcast(secrets.token_hex(8))
    with ranks.talking() as dist:
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=False)

    def claim(name: str) -> int:
        with ranks.talking():
            return store.add(f"{job}/{name}", 1) - 1

    return claim


class Turns:
    """Tells which items of a sequence are this rank's. Ask for each item once, in order."""

    def __init__(self, claim: Counters, name: str, chunk_size: Callable[[int], int]) -> None:
        self._claim = claim
        self._name = name
        self._chunk_size = chunk_size
        self._item = 0
        self._chunk = -1
        self._chunk_end = 0
        self._claimed = -1

    def is_mine(self) -> bool:
        if self._item == self._chunk_end:
            self._chunk += 1
            self._chunk_end += self._chunk_size(self._item)
            if self._chunk > self._claimed:
                self._claimed = self._claim(self._name)
        self._item += 1
        return self._chunk == self._claimed


@dataclass(frozen=True)
class Sources:
    """The input files, and how to read them."""

    inputs: list[Input]
    format: str | None
    types: Sequence[str] | None

    def frames(self, number: int, wanted: Callable[[int], bool]) -> Iterator[tuple[int, Item]]:
        item = self.inputs[number]
        return files.read_frames(item.path, self.format, self.types, wanted, shown_as=item.name)

    def count(self) -> int | None:
        """Of the structures, where that is quick to tell."""
        return files.count_structures([item.path for item in self.inputs], self.format)

    def check_unchanged(self, numbers: Iterable[int] | None = None) -> None:
        for number in range(len(self.inputs)) if numbers is None else numbers:
            self.inputs[number].check_unchanged()


class Campaign:
    """`steps`, in a job with a trajectory, holds a structure's steps by the time its result comes."""

    def __init__(
        self, sources: Sources, journal: Journal, ranks: Ranks, timers: Timers, steps: dict[int, Steps] | None
    ) -> None:
        self.sources = sources
        self.journal = journal
        self.ranks = ranks
        self.timers = timers
        self.steps = steps
        self.done = journal.keys()
        self._sizes = [item.stamp.size for item in sources.inputs]  # as rank 0 found them
        ranks.gather(None)  # with the counters' broadcast: no rank adds a record until all have read these
        self._claim = _counters(ranks) if ranks.size > 1 else None

    def run(self, work: Work, encode: Callable[[Atoms], bytes], show: Callable[[int], None]) -> int:
        """Do this rank's share of what the journal lacks. On rank 0, return how many records it then has."""

        def fill(appender: Appender) -> None:
            for key, atoms in work(self._structures(appender)):
                self._record(appender, key, note_of(atoms.info), encode(atoms))

        return self.journalled(fill, show)

    def turns(self, name: str) -> Turns | None:
        """For items that each make a long task. A rank that is alone needs none."""
        return None if self._claim is None else Turns(self._claim, name, lambda _: 1)

    def journalled(self, fill: Callable[[Appender], None], show: Callable[[int], None]) -> int:
        """As `run`, for work that appends its own records. A key begins with the number of its file.

        `show` gets an estimate of the total done, from the journal's thread.
        """

        def approve(keys: list[int]) -> None:
            # A file that is unchanged now was so when it was read. So no record is of other input.
            self.sources.check_unchanged({key >> FRAME_BITS for key in keys})
            show(len(self.done) + appender.count * self.ranks.size)

        with self.journal.appending(approve) as appender, self.timers("writing"):
            fill(appender)
        return len(self.done) + sum(self.ranks.gather(appender.count))

    def _record(self, appender: Appender, key: int, note: Note, body: bytes) -> None:
        if self.steps is None:
            appender.append(key, note, body)
            return
        with SpooledTemporaryFile(PIECE, dir=str(self.journal.folder)) as packed:
            if key in self.steps:
                with closing(self.steps.pop(key)) as steps:
                    pack_steps(steps, packed)
            appender.append_with_steps(key, note, body, packed)

    def _structures(self, appender: Appender) -> Iterator[tuple[int, Atoms]]:
        share = self._share()
        while True:
            block = []
            atoms = 0
            # Reading ahead claims work, which in a small job would leave other ranks idle.
            most = 1 + appender.count // CHUNKS_A_RANK
            with self.timers("reading"):
                for key, item in share:
                    if isinstance(item, files.Unreadable):
                        self._record(appender, key, note_of_unreadable(item), b"")
                        continue
                    block.append((key, item))
                    atoms += len(item)
                    if atoms >= BLOCK_ATOMS or len(block) == most:
                        break
            if not block:
                return
            yield from block

    def _chunk_size(self, frame: int) -> int:
        return min(max(frame // (CHUNKS_A_RANK * self.ranks.size), SMALLEST_CHUNK), LARGEST_CHUNK)

    def _share(self) -> Iterator[tuple[int, Item]]:
        claim = self._claim
        if claim is None:
            for number in range(len(self._sizes)):
                yield from self._frames(number, None)
            return
        small_files = Turns(claim, "files", lambda _: 1)
        many = len(self._sizes) >= FILES_A_RANK * self.ranks.size
        for number, size in enumerate(self._sizes):
            if not (many and size < SMALL_FILE):
                yield from self._frames(number, Turns(claim, str(number), self._chunk_size))
            elif small_files.is_mine():
                yield from self._frames(number, None)

    def _frames(self, number: int, turns: Turns | None) -> Iterator[tuple[int, Item]]:
        first_key = number << FRAME_BITS
        done = self.done

        def wanted(frame: int) -> bool:
            if turns is not None and not turns.is_mine():
                return False
            place = bisect_left(done, first_key + frame)
            return place == len(done) or done[place] != first_key + frame

        for frame, item in self.sources.frames(number, wanted):
            yield first_key + frame, item
