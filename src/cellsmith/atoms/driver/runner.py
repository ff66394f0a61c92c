"""Keeps a batch full: admits structures in order as rows become free, and hands back those that finish."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Generic

import numpy as np
import torch
from ase import Atoms

from cellsmith.atoms.driver.entries import OUT_OF_MEMORY, Entry, Group, Preparation, Refusal, prepare
from cellsmith.atoms.driver.method import Ended, Method
from cellsmith.atoms.driver.recorder import Recorder
from cellsmith.atoms.driver.results import Provenance, failure, provenance
from cellsmith.atoms.driver.running_batch import ROWS_A_SLOT, Capacity, Departure, RunningBatch, members_of
from cellsmith.atoms.driver.state import Values
from cellsmith.core.errors import InputError
from cellsmith.core.timers import Timers
from cellsmith.potentials.evaluator import bytes_per_atom
from cellsmith.potentials.potential import Potential

THREAD_EDGES = 20_000  # in a batch, for each thread of the CPU; a step's fixed cost is then 3% of it
GPU_EDGES = 600_000  # in a batch; a step is then about 10 ms on an H200, which the host's work overlaps
ONE_GROUP = 1  # edges. Such a batch is full with any group, and no other is read ahead
FEWEST_EDGES = 30  # charged to any atom, for its own share of the work
BACKLOG = 1_000  # structures refused on their way in, at which they are handed back before more are read
BLOCK = 512  # groups prepared at once, at most; NumPy's calls then cost under 1 us for each
BLOCK_SHARE = 1 / 100  # of the edges of a batch: the most atoms in a block, about half of that batch's

LIST_BYTES = 40  # an edge, at most, in the neighbour list
SMALL_BYTES = 2**27  # so much is taken without asking what is free
PLANNED_SHARE = 0.5  # of the free memory, for a new batch, which leaves room for its lists to grow
LARGEST_SHARE = 0.9  # of the free memory, for any batch
# A new batch's lists are as wide as its densest structure suggests. They grow if that was too little.
WIDTH_MARGIN = 1.2
NARROWEST = 32
WIDEST_GUESS = 256

# A GPU's idle programs cost time: 4 ms a step in a nearly empty batch, against 0.9 ms in a small one. So the
# last structures move to a batch of their own size, once they have lost about as much as that move costs.
SPARSE_SHARE = 1 / 8  # of the rows
SPARSE_STEPS = 8
SMALL_BATCH = 256  # rows, whose step a smaller batch would not speed up


def _work(group: Group[Preparation]) -> float:
    return sum([entry.size * max(entry.edges, FEWEST_EDGES) for entry in group.entries])


def _width(group: Group[Preparation]) -> int:
    densest = max([entry.edges for entry in group.entries])
    return max(min(int(WIDTH_MARGIN * densest), WIDEST_GUESS), group.width)


class Runner(Generic[Preparation]):
    """Runs a method on structures, which must not change until they are handed back.

    `batch_edges` is the size of a batch, by default one that suits the device. Results carry `origin`, by
    default the potential's and the method's provenance. A potential that is not batched gains nothing from
    company, so each group runs alone, and its result is handed back before the next one starts.
    """

    def __init__(
        self,
        potential: Potential,
        method: Method[Preparation],
        *,
        timers: Timers | None = None,
        recorder: Recorder | None = None,
        batch_edges: float | None = None,
        origin: Provenance | None = None,
    ) -> None:
        self.potential = potential
        self.method = method
        self.provenance = origin or provenance(potential, method.stored())
        self.batch: RunningBatch[Preparation] | None = None
        self.finished: deque[tuple[int, list[Atoms]]] = deque()
        self._timers = timers or Timers()
        self._recorder = recorder
        self._on_gpu = potential.device.where.type == "cuda"
        usual_edges = GPU_EDGES if self._on_gpu else THREAD_EDGES * torch.get_num_threads()
        self._batch_edges = (batch_edges or usual_edges) if potential.batched else ONE_GROUP
        self._sparse_steps = 0
        self._quota = 0.0  # groups that the batch may still admit
        self._rehearsed = False
        self._waiting: deque[Group[Preparation]] = deque()
        self.feed([])

    def stream(self, structures: Iterable[tuple[int, Atoms]]) -> Iterator[tuple[int, Atoms]]:
        """Yield each key with its result, as soon as it is known. Input is read only a little ahead."""
        for key, (atoms,) in self.stream_groups((key, (atoms,)) for key, atoms in structures):
            yield key, atoms

    def stream_groups(
        self, groups: Iterable[tuple[int, Sequence[Atoms]]], saved: Mapping[int, Values] | None = None
    ) -> Iterator[tuple[int, list[Atoms]]]:
        """The same for groups. One whose key is in `saved`, from `checkpoint`, goes on from there."""
        self.feed(groups, saved)
        while self.turn():
            while self.finished:
                yield self.finished.popleft()

    def feed(
        self, groups: Iterable[tuple[int, Sequence[Atoms]]], saved: Mapping[int, Values] | None = None
    ) -> None:
        """Set the input, for a caller that takes each `turn` itself."""
        self._source = iter(groups)
        self._saved = {} if saved is None else saved  # the caller may add to it as the input is read

    def turn(self) -> bool:
        """Fill the batch and take a step, which may add to `finished`. False once nothing is left to do."""
        with torch.inference_mode(False):  # tensors that are made under it cannot be changed outside it
            if not (self._is_busy() or self._waiting or self._pull()):
                return False
            try:
                with self._timers("batching"):
                    self._refill()
                    self._advance()
            except OUT_OF_MEMORY:
                self._shrink()
        return True

    def checkpoint(self) -> dict[int, Values]:
        """The state of each group that has started and is not in `finished`. The run is not disturbed."""
        running = []
        if self.batch is not None:
            self.batch.save()
            self._hand_back(self.batch)
            running = self.batch.groups()
        return {group.key: group.saved for group in (*running, *self._waiting) if group.saved is not None}

    def _is_busy(self) -> bool:
        return self.batch is not None and bool(self.batch.running)

    def _read_block(self) -> list[tuple[int, Sequence[Atoms]]]:
        block = []
        room = BLOCK_SHARE * self._batch_edges
        try:
            for key, members in self._source:
                block.append((key, members))
                room -= sum(map(len, members))
                if room <= 0 or len(block) == BLOCK:
                    break
        except OUT_OF_MEMORY as error:  # a smaller batch cannot bring the input back
            raise InputError("memory ran out while the input was read") from error
        return block

    def _pull(self) -> bool:
        """Take a block of groups from the input, if it has any left."""
        block = self._read_block()
        if not block:
            return False
        structures = [atoms for _, members in block for atoms in members]
        prepared = prepare(structures, self.potential, self.method.entry_maker)
        start = 0
        for key, members in block:
            self._queue(key, members, prepared[start : start + len(members)])
            start += len(members)
        return True

    def _queue(
        self, key: int, members: Sequence[Atoms], prepared: list[Entry[Preparation] | Refusal]
    ) -> None:
        entries: list[Entry[Preparation]] = []
        size = 0
        for item in prepared:
            if isinstance(item, Refusal):
                reason = _first_reason({len(entries): item.reason}, len(members))
                self.finished.append((key, self._failures(members, reason)))
                return
            entries.append(item)
            size += item.size
        self._waiting.append(Group(key, entries, size, self._saved.get(key)))

    def _has_waiting(self, count: int = 1) -> bool:
        while len(self._waiting) < count:
            if len(self.finished) >= BACKLOG or not self._pull():
                return False
        return True

    def _failures(self, members: Iterable[Atoms], reason: str, calls: int = 0) -> list[Atoms]:
        return [failure(atoms, reason, self.provenance, calls) for atoms in members]

    def _bytes(self, atoms: int, width: int) -> int:
        own = self.method.bytes_per_atom + width * (self.method.bytes_per_edge + LIST_BYTES)
        return atoms * (bytes_per_atom(self.potential, width) + own)

    def _fits(self, atoms: int, width: int) -> bool:
        """An outside model's needs are only a guess, so it gets its try."""
        needed = self._bytes(atoms, width) if self.potential.on_device else 0
        return needed <= SMALL_BYTES or needed <= LARGEST_SHARE * self.potential.device.free_bytes()

    def _plan_batch(self) -> tuple[Capacity, float]:
        """The size and quota of a batch for the groups that come next, from their edges and the memory."""
        free_bytes = cache(self.potential.device.free_bytes)  # a lone group need not wait for it
        capacity = Capacity(atoms=0, width=NARROWEST)
        count = 0
        edges = 0.0
        cramped = False
        while edges < self._batch_edges and self._has_waiting(count + 1):
            group = self._waiting[count]
            rows = max(group.size, ROWS_A_SLOT * len(group.entries))
            larger = Capacity(capacity.atoms + rows, max(capacity.width, _width(group)))
            if count and (group.alone or self._bytes(*larger) > PLANNED_SHARE * free_bytes()):
                break
            capacity = larger
            count += 1
            edges += _work(group)
            cramped |= group.alone or group.width > 0
            if group.alone:
                break
        return capacity, count if cramped else math.inf  # later groups get a batch of the usual shape

    def _allocate(self) -> RunningBatch[Preparation]:
        self.batch = None  # its memory is free for the new one
        capacity, self._quota = self._plan_batch()
        if not self._fits(*capacity):
            raise MemoryError
        self.batch = RunningBatch(self.potential, self.method, capacity, self._timers, self._recorder)
        if self.potential.device.triton and not self._rehearsed:
            self._rehearsed = True
            self.batch.rehearse()
        return self.batch

    def _may_join(self, group: Group[Preparation]) -> bool:
        batch = self.batch
        if batch is None or self._quota <= 0 or group.alone:
            return False
        return group.width <= batch.evaluator.width and batch.has_room(group)

    def _refill(self) -> None:
        tenants = []
        if self._waiting and not self._is_busy() and not self._may_join(self._waiting[0]):
            tenants.append(self._allocate().reserve(self._next()))
        batch = self.batch
        if batch is None:
            return
        while self.potential.batched or not (tenants or batch.running):
            if not ((self._waiting or self._has_waiting()) and self._may_join(self._waiting[0])):
                break
            tenants.append(batch.reserve(self._next()))
        if tenants:
            batch.admit(tenants)

    def _next(self) -> Group[Preparation]:
        self._quota -= 1
        return self._waiting.popleft()

    def _advance(self) -> None:
        batch = self.batch
        if batch is None or not batch.running:
            return
        needed = batch.advance()
        if needed is not None and batch.evaluator.overflows(needed):
            self._widen(batch, needed)
        if self.batch is None:
            return
        self._hand_back(batch)
        self._sparse_steps = self._sparse_steps + 1 if self._is_sparse(batch) else 0
        if self._sparse_steps > SPARSE_STEPS:
            self._sparse_steps = 0
            self._vacate()

    def _is_sparse(self, batch: RunningBatch[Preparation]) -> bool:
        if not (self._on_gpu and self.potential.on_device) or self._waiting or batch.rows <= SMALL_BATCH:
            return False
        return 0 < batch.rows_in_use < SPARSE_SHARE * batch.rows

    def _widen(self, batch: RunningBatch[Preparation], needed: np.ndarray) -> None:
        """Where the wider lists do not fit, go on in batches that allow for the dense structures."""
        widths = batch.evaluator.wanted(needed)
        if self._fits(batch.rows, int(widths.max())):
            batch.widen(needed)
            return
        for tenant in batch.running.values():
            tenant.group.width = int(widths[tenant.slots].max()) or tenant.group.width
        self._vacate()

    def _hand_back(self, batch: RunningBatch[Preparation]) -> None:
        while batch.has_arrived():
            departure = batch.leaving[0]
            with np.errstate(all="ignore"):  # an outside model's stress may be NaN
                self.finished += self._results(batch, departure)
            batch.leaving.popleft()
            if self._recorder:
                values = departure.values()
                for tenant in departure.tenants:
                    self._recorder.finish(tenant.group, batch.part_of(tenant, values))

    def _results(
        self, batch: RunningBatch[Preparation], departure: Departure[Preparation]
    ) -> list[tuple[int, list[Atoms]]]:
        """A fault of one member fails its group. The method makes the results of the others."""
        values = departure.values()
        results = []
        done = []
        for tenant in departure.tenants:
            reasons = departure.reasons(tenant) if departure.faults else None
            if reasons:
                group = tenant.group
                reason = _first_reason(reasons, len(group.entries))
                reason = self.method.explain(reason, group.entries[0], batch.part_of(tenant, values))
                calls = int(values["calls"][tenant.slots.start])
                results.append((group.key, self._failures(_inputs(group), reason, calls)))
            else:
                done.append(tenant)
        if not done:
            return results
        made = self.method.results(Ended(members_of(done), values, departure.extras, self.provenance))
        start = 0
        for tenant in done:
            stop = start + len(tenant.group.entries)
            results.append((tenant.group.key, made[start:stop]))
            start = stop
        return results

    def _vacate(self) -> None:
        """Give up the batch. Its groups wait again, with their state if that can still be read."""
        batch = self.batch
        if batch is None:
            return
        with suppress(*OUT_OF_MEMORY):
            batch.save()
            self._hand_back(batch)
        self._waiting.extendleft(reversed(batch.groups()))
        self.batch = None

    def _shrink(self) -> None:
        """Out of memory: go on in a smaller batch. A group fails only when it has one to itself."""
        shared = self.batch is not None and len(self.batch.running) > 1
        self._vacate()
        if not self._waiting:
            return
        first = self._waiting[0]
        if first.alone:
            self._waiting.popleft()
            reason = f"its {first.size:,} atoms, with their neighbours, do not fit in the device's memory"
            self.finished.append((first.key, self._failures(_inputs(first), reason)))
            if self._recorder:
                self._recorder.discard(first)
        elif self._batch_edges > _work(first) and (shared or not first.width):
            self._batch_edges /= 2
        else:
            first.alone = True


def _inputs(group: Group[Preparation]) -> list[Atoms]:
    return [entry.atoms for entry in group.entries]


def _first_reason(reasons: Mapping[int, str], members: int) -> str:
    """Why a group failed, from the reasons of its members, by their place in it."""
    member = min(reasons)
    return reasons[member] if members == 1 else f"in its structure {member}, {reasons[member]}"
