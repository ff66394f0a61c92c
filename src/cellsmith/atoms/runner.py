"""Keeps a batch full: admits structures in order as rows become free, and hands back those that finish."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from ase import Atoms

from cellsmith.atoms.entries import Entry, failure, prepare, result
from cellsmith.atoms.settings import SINGLE_POINT, Settings
from cellsmith.atoms.stepper import LARGEST_GROWTH, Report, Stepper, bytes_per_atom
from cellsmith.core.errors import InputError
from cellsmith.core.loop import DeviceLoop
from cellsmith.core.timers import Timers
from cellsmith.potentials.batch import CLOSEST, Potential, Status

# Edges in a batch. On the CPU a step's fixed cost is then 3% of it; a GPU needs many more to fill it.
THREAD_EDGES, GPU_EDGES = 20_000, 2_000_000
FEWEST_EDGES = 30  # charged to any atom, for its own share of the work
BACKLOG = 1_000  # structures refused on their way in, at which they are handed back before more are read
REASONS = {
    Status.OVERLAP: f"two atoms overlap: they are closer than {CLOSEST} A",
    Status.COLLAPSED: "the structure collapsed: it is far denser than any solid",
    Status.EXPLODED: f"the structure exploded: it grew {LARGEST_GROWTH:.0f} times, or an atom flew away",
    Status.NOT_FINITE: "the model gave an energy, force or stress that is not finite",
}
Finished = tuple[Any, Atoms]


class Running(NamedTuple):
    entry: Entry
    rows: slice
    since: int  # steps queued before it came; their reports tell of the slot's last tenant


class Runner:
    """`record`, if given, gets each structure's steps when it finishes."""

    def __init__(
        self,
        potential: Potential,
        settings: Settings,
        timers: Timers | None = None,
        record: Callable[[Entry], None] | None = None,
    ) -> None:
        self.potential, self.settings, self.record = potential, settings, record
        self.timers = timers or Timers(potential.device.where)
        gpu = potential.device.where.type == "cuda"
        self.budget = float(GPU_EDGES if gpu else THREAD_EDGES * torch.get_num_threads())
        self.stepper: Any = None
        self._loop: DeviceLoop | None = None
        self.waiting: deque[Entry] = deque()
        self.running: dict[int, Running] = {}
        self.finished: deque[Finished] = deque()

    def stream(self, structures: Iterable[tuple[Any, Atoms]]) -> Iterator[Finished]:
        """Yield each key with its result, as soon as it is known. Input is read only when there is room."""
        self._source = iter(structures)
        while self.running or self.waiting or self._pull():
            try:
                with self.timers("batching"):
                    self._refill()
                    if self.running:
                        self._advance()
            except (MemoryError, torch.OutOfMemoryError):
                self._shrink()
            while self.finished:
                yield self.finished.popleft()

    def _pull(self) -> bool:
        """Take one more structure from the input, if there is one."""
        for key, atoms in self._source:
            try:
                self.waiting.append(prepare(key, atoms, self.potential, self.settings))
            except InputError as error:
                self.finished.append((key, failure(atoms, str(error))))
            return True
        return False

    def _check_memory(self, atoms: int, width: int) -> None:
        needed = atoms * bytes_per_atom(self.potential, width) if self.potential.on_device else 0
        if needed > 2**27 and needed > 0.9 * self.potential.device.free_bytes():
            raise MemoryError

    def _allocate(self) -> None:
        """Size a batch for the structures that come next, from their edges and the memory."""
        self.stepper = self._loop = None
        atoms, edges, width, room = 0, 0.0, 32, 0.5 * self.potential.device.free_bytes()
        seen = 0
        while edges < self.budget and atoms * bytes_per_atom(self.potential, width) < room:
            if seen == len(self.waiting) and (len(self.finished) > BACKLOG or not self._pull()):
                break
            if seen < len(self.waiting):
                entry, seen = self.waiting[seen], seen + 1
                atoms += max(len(entry.atoms), 4)
                edges += len(entry.atoms) * max(entry.edges, FEWEST_EDGES)
                width = max(width, min(int(1.2 * entry.edges), 256))
        self._check_memory(atoms, width)
        self.stepper = Stepper(self.potential, self.settings, atoms, width, self.timers)
        self._owner = np.zeros(self.stepper.batch.atoms, np.int64)
        self._free_slots = list(range(self.stepper.batch.slots - 1, 0, -1))
        self._queued = self._reported = 0

    def _refill(self) -> None:
        if not self.running:
            if not self.waiting:
                return
            if self.stepper is None or len(self.waiting[0].atoms) > self.stepper.batch.atoms:
                self._allocate()
        free = np.diff(np.concatenate([[False], self._owner == 0, [False]])).nonzero()[0]
        gaps, sizes, slots = free[::2], free[1::2] - free[::2], []
        while (
            self._free_slots and len(gaps) and len(self.finished) < BACKLOG and (self.waiting or self._pull())
        ):
            if not self.waiting:
                continue
            count = len(self.waiting[0].atoms)
            if sizes[gap := (sizes >= count).argmax()] < count:
                break
            slots.append(slot := self._free_slots.pop())
            self.running[slot] = Running(
                self.waiting.popleft(), slice(gaps[gap], gaps[gap] + count), self._queued
            )
            self._owner[self.running[slot].rows] = slot
            gaps[gap] += count
            sizes[gap] -= count
        if slots:
            self._admit(slots)

    def _admit(self, slots: list[int]) -> None:
        problem, upload = self.stepper.problem, self.potential.device.tensor
        constrained, new = problem.constrained, [self.running[slot] for slot in slots]
        problem.admit([r.entry for r in new], slots, [r.rows.start for r in new])
        problem.batch.slot.copy_(upload(self._owner, torch.int64))
        self.stepper.calls.index_fill_(0, upload(slots, torch.int64), 0)
        if problem.constrained != constrained:
            self._retire_loop()

    def _retire_loop(self) -> None:
        """The step is about to change, so its graph must be captured anew."""
        for report in self._loop.drain() if self._loop else ():
            self._harvest(Report(*report))
        self._loop = None

    def _advance(self) -> None:
        self._loop = self._loop or self.stepper.loop()
        self._queued += 1
        if (arrays := self._loop.advance()) is None:
            return
        self._harvest(report := Report(*arrays))
        if (needed := int(report.needed.max())) > self.stepper.neighbours.width:
            self._retire_loop()
            self._check_memory(self.stepper.batch.atoms, width := int(1.15 * needed))
            self.stepper.widen(width)

    def _harvest(self, report: Report) -> None:
        self._reported += 1
        slots = self.running if self.record else np.flatnonzero(report.status > Status.RUNNING).tolist()
        for slot in [s for s in slots if s in self.running and self.running[s].since < self._reported]:
            entry, rows, _ = self.running[slot]
            status, calls, state = Status(report.status[slot]), int(report.calls[slot]), report.of(slot, rows)
            if self.record and calls > len(entry.frames):
                entry.frames.append(tuple(item.copy() for item in state))
            if status != Status.RUNNING:
                self.finished.append((entry.key, self._result(entry, slot, status, calls, state)))
                self._owner[rows] = 0
                self._free_slots.append(slot)
                del self.running[slot]
                if self.record:
                    self.record(entry)

    def _result(self, entry: Entry, slot: int, status: Status, calls: int, state: tuple) -> Atoms:
        if status not in (Status.CONVERGED, Status.STEP_LIMIT):
            return failure(entry.atoms, REASONS.get(status) or self.stepper.batch.reasons.pop(slot), calls)
        name = "evaluated" if self.settings is SINGLE_POINT else status.name.lower()
        info = {"status": name, "force_calls": calls, "cell_relaxed": entry.strains is not None}
        return result(entry.atoms, info, *state)

    def _shrink(self) -> None:
        """Out of memory: start the running structures again in a smaller batch, or fail a lone one."""
        entries = [running.entry for running in self.running.values()]
        for entry in reversed(entries):
            entry.frames.clear()
            self.waiting.appendleft(entry)
        self.running, self.stepper, self._loop = {}, None, None
        if not self.waiting:
            return
        first = self.waiting[0]
        if self.budget > len(first.atoms) * max(first.edges, FEWEST_EDGES):
            self.budget /= 2
        else:
            reason = f"its {len(first.atoms):,} atoms do not fit in the device's memory"
            self.finished.append((self.waiting.popleft().key, failure(first.atoms, reason)))
