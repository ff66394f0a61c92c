"""Keeps a batch full: admits structures in order as rows become free, and hands back those that finish."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from ase import Atoms
from ase.units import GPa

from cellsmith.atoms.driver.entries import Entry, prepare
from cellsmith.atoms.driver.results import extents, failure, provenance, result, stresses, volumes
from cellsmith.atoms.driver.rows import Rows
from cellsmith.atoms.driver.stepper import Ending, Report, Stepper, bytes_per_atom
from cellsmith.atoms.relax.settings import SINGLE_POINT, Settings
from cellsmith.atoms.space.freedom import remember_kind
from cellsmith.core.errors import InputError
from cellsmith.core.loop import DeviceLoop
from cellsmith.core.timers import Timers
from cellsmith.potentials.batch import Status
from cellsmith.potentials.potential import Potential

# Edges in a batch. On the CPU a step's fixed cost is then 3% of it; a GPU needs many more to fill it.
THREAD_EDGES, GPU_EDGES = 20_000, 2_000_000
FEWEST_EDGES = 30  # charged to any atom, for its own share of the work
FEWEST_ROWS = 4  # charged to any structure, as a batch has a slot for each four rows
BACKLOG = 1_000  # structures refused on their way in, at which they are handed back before more are read
BLOCK = 512  # structures prepared at once, at most; NumPy's calls then cost under 1 us for each
BLOCK_SHARE = 1 / 100  # of the edges of a batch: the most atoms in a block, about half of that batch's
ENDINGS = {Ending.CONVERGED.value: "converged", Ending.STEP_LIMIT.value: "step_limit"}
Finished = tuple[Any, Atoms]


class Running(NamedTuple):
    entry: Entry
    rows: slice
    since: int  # steps queued before it came; their reports tell of the slot's last tenant


def _work(entry: Entry) -> float:
    return entry.size * max(entry.edges, FEWEST_EDGES)


class Runner:
    """The structures that it is given must not change until they are handed back.

    `record`, if given, gets each structure's steps when it finishes. With `needs_stress`, an outside model is
    asked for the stress of a fixed cell too.
    """

    def __init__(
        self,
        potential: Potential,
        settings: Settings,
        timers: Timers | None = None,
        record: Callable[[Entry], None] | None = None,
        needs_stress: bool = False,
    ) -> None:
        self.potential = potential
        self.settings = settings
        self.record = record
        self.needs_stress = needs_stress or settings is SINGLE_POINT
        self.provenance = provenance(potential, settings.stored())
        self.timers = timers or Timers()
        gpu = potential.device.where.type == "cuda"
        # The host sees no stages inside a step on a GPU, only its own wait for the whole.
        self._step_timers = Timers() if gpu else self.timers
        self._step_stage = "waiting for the GPU" if gpu else "batching"
        self.budget = float(GPU_EDGES if gpu else THREAD_EDGES * torch.get_num_threads())
        self.stepper: Any = None
        self._loop: DeviceLoop | None = None
        self._quota = 0.0  # structures that the batch may still admit
        self.waiting: deque[Entry] = deque()
        self.running: dict[int, Running] = {}
        self.finished: deque[Finished] = deque()

    def stream(self, structures: Iterable[tuple[Any, Atoms]]) -> Iterator[Finished]:
        """Yield each key with its result, as soon as it is known. Input is read only a little ahead."""
        self._source = iter(structures)
        while self._turn():
            while self.finished:
                yield self.finished.popleft()

    def _turn(self) -> bool:
        """Fill the batch and take a step. False once there is nothing left to do."""
        with torch.inference_mode(False):  # tensors that are made under it cannot be changed outside it
            if not (self.running or self.waiting or self._pull()):
                return False
            try:
                with self.timers("batching"):
                    self._refill()
                    if self.running:
                        self._advance()
            except (MemoryError, torch.OutOfMemoryError):
                self._shrink()
        return True

    def _pull(self) -> bool:
        """Take a block of structures from the input, if it has any left."""
        block = []
        room = BLOCK_SHARE * self.budget
        try:
            for item in self._source:
                block.append(item)
                room -= len(item[1])
                if room <= 0 or len(block) == BLOCK:
                    break
        except (MemoryError, torch.OutOfMemoryError) as error:  # a smaller batch cannot bring the input back
            raise InputError("memory ran out while the input was read") from error
        for prepared in prepare(block, self.potential, self.settings) if block else ():
            if isinstance(prepared, Entry):
                self.waiting.append(prepared)
            else:
                self._fail(prepared.key, prepared.atoms, prepared.reason)
        return bool(block)

    def _has_waiting(self, count: int = 1) -> bool:
        while len(self.waiting) < count:
            if len(self.finished) >= BACKLOG or not self._pull():
                return False
        return True

    def _fail(self, key: Any, atoms: Atoms, reason: str, calls: int = 0) -> None:
        self.finished.append((key, failure(atoms, reason, self.provenance, calls)))

    def _fits(self, atoms: int, width: int) -> bool:
        needed = atoms * bytes_per_atom(self.potential, width) if self.potential.on_device else 0
        return needed <= 2**27 or needed <= 0.9 * self.potential.device.free_bytes()

    def _allocate(self) -> None:
        """Size a batch for the structures that come next, from their edges and the memory."""
        self.stepper = self._loop = None
        room = 0.5 * self.potential.device.free_bytes()
        atoms = count = 0
        edges = 0.0
        width = 32
        cramped = False
        while edges < self.budget and self._has_waiting(count + 1):
            entry = self.waiting[count]
            rows = atoms + max(entry.size, FEWEST_ROWS)
            wider = max(width, min(int(1.2 * entry.edges), 256), entry.width)
            if count and (entry.alone or rows * bytes_per_atom(self.potential, wider) > room):
                break
            atoms, width = rows, wider
            count += 1
            edges += _work(entry)
            cramped |= entry.alone or entry.width > 0
            if entry.alone:
                break
        if not self._fits(atoms, width):
            raise MemoryError
        self.stepper = Stepper(self.potential, self.settings, atoms, width, self._step_timers)
        self.stepper.batch.reports_stress = self.needs_stress
        self._rows = Rows(self.stepper.batch.atoms, self.stepper.batch.slots)
        self._quota = count if cramped else math.inf  # those that come later get a batch of the usual shape
        self._queued = self._reported = self._last_admission = 0

    def _may_join(self, entry: Entry) -> bool:
        return self._quota > 0 and not entry.alone and entry.width <= self.stepper.evaluator.width

    def _refill(self) -> None:
        if not self.running:
            if not self.waiting:
                return
            first = self.waiting[0]
            if self.stepper is None or first.size > self.stepper.batch.atoms or not self._may_join(first):
                self._allocate()
        slots = []
        while self._rows.free_slots and (self.waiting or self._has_waiting()):
            entry = self.waiting[0]
            if self.running and not self._may_join(entry):
                break
            if (place := self._rows.take(entry.size)) is None:
                break
            slot, start = place
            self.running[slot] = Running(
                self.waiting.popleft(), slice(start, start + entry.size), self._queued
            )
            self._quota -= 1
            slots.append(slot)
        if slots:
            self._admit(slots)

    def _admit(self, new: list[int]) -> None:
        entries = [self.running[slot].entry for slot in new]
        slots = np.array(new)
        starts = np.array([self.running[slot].rows.start for slot in new])
        sizes = np.array([entry.size for entry in entries])
        self._rows.assign(slots, starts, sizes)
        self._last_admission = self._queued
        constrained = self.stepper.problem.constrained
        self.stepper.admit(entries, slots, starts, sizes, self._rows.owner)
        if self.stepper.problem.constrained != constrained:
            self._retire_loop()

    def _retire_loop(self) -> None:
        """The step is about to change, so its graph must be captured anew."""
        for report in self._loop.drain() if self._loop else ():
            self._harvest(Report(*report))
        self._loop = None

    def _advance(self) -> None:
        self._loop = self._loop or self.stepper.loop()
        self._queued += 1
        with self.timers(self._step_stage):
            late = self._loop.advance()
            reports = [] if late is None else [Report(*late)]
            if self._queued - self._last_admission > self.settings.steps:  # another step would find no work
                reports += [Report(*arrays) for arrays in self._loop.drain()]
        for report in reports:
            self._harvest(report)
        if reports and self.stepper.evaluator.overflows(reports[-1].needed):
            self._retire_loop()
            self._widen(reports[-1].needed)

    def _widen(self, needed: np.ndarray) -> None:
        """Where the wider lists do not fit, start again with batches that allow for the dense structures."""
        widths = self.stepper.evaluator.wanted(needed).tolist()
        if self._fits(self.stepper.batch.atoms, max(widths)):
            self.stepper.widen(needed)
            return
        for slot, running in self.running.items():
            if widths[slot]:
                running.entry.width = widths[slot]
        self._start_again()

    def _harvest(self, report: Report) -> None:
        self._reported += 1
        if self.record:
            self._keep_frames(report)
        ended = np.flatnonzero(report.status > Status.RUNNING).tolist()
        slots = [slot for slot in ended if slot in self.running and self.running[slot].since < self._reported]
        if not slots:
            return
        done = [self.running.pop(slot) for slot in slots]
        self._rows.release(slots)
        with np.errstate(all="ignore"):  # a structure that failed may hold anything
            self._hand_back(report, slots, done)
        if self.record:
            for running in done:
                self.record(running.entry)

    def _keep_frames(self, report: Report) -> None:
        for slot, (entry, rows, since) in self.running.items():
            if since < self._reported and report.calls[slot] > len(entry.frames):
                entry.frames.append(tuple(item.copy() for item in report.of(slot, rows)))

    def _hand_back(self, report: Report, slots: list[int], done: list[Running]) -> None:
        statuses = report.status[slots].tolist()
        calls = report.calls[slots].tolist()
        energies = report.energy[slots].tolist()
        cells = report.cell[slots]
        stress = stresses(cells, report.virial[slots])
        relaxing = self.settings is not SINGLE_POINT
        if relaxing:
            volume = volumes(cells).tolist()
            first_cells = np.array([running.entry.atoms.cell.array for running in done])
            changes = (extents(cells) / extents(first_cells) - 1).tolist()
        for n, (entry, rows, _) in enumerate(done):
            extras = self.stepper.evaluator.extras(slots[n])
            if statuses[n] not in ENDINGS:
                self._fail(entry.key, entry.atoms, self.stepper.reason(slots[n], statuses[n]), calls[n])
                continue
            moved = entry.freedom.strains is not None
            outcome = {
                "status": "evaluated",
                "force_calls": calls[n],
                "cell_relaxed": moved,
                **self.provenance,
            }
            if relaxing:
                outcome["status"] = ENDINGS[statuses[n]]
                outcome["enthalpy"] = energies[n] + self.settings.pressure_gpa * GPa * volume[n]
                outcome["volume_change"] = changes[n] if moved else 0.0
            numbers = {
                "energy": energies[n],
                "forces": report.forces[rows].copy(),
                "stress": stress[n].copy(),
            }
            atoms = result(entry.atoms, outcome, report.positions[rows], cells[n], numbers | extras)
            if entry.freedom.kind:
                remember_kind(atoms, entry.freedom.kind, volume[n])
            self.finished.append((entry.key, atoms))

    def _start_again(self) -> None:
        for running in reversed(self.running.values()):
            running.entry.frames.clear()
            self.waiting.appendleft(running.entry)
        self.running = {}
        self.stepper = self._loop = None

    def _shrink(self) -> None:
        """Out of memory: start again in a smaller batch. A structure fails only when it has one to itself."""
        shared = len(self.running) > 1
        self._start_again()
        if not self.waiting:
            return
        first = self.waiting[0]
        if first.alone:
            reason = f"its {first.size:,} atoms, with their neighbours, do not fit in the device's memory"
            self._fail(self.waiting.popleft().key, first.atoms, reason)
        elif self.budget > _work(first) and (shared or not first.width):
            self.budget /= 2
        else:
            first.alone = True
