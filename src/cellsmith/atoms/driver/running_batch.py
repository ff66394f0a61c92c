"""One batch on the device, with the groups that run in it: their admission, step, download and suspension.

Every step reports only flags. The state of a group that has ended stands still, so it is downloaded once,
behind the step in flight, and read when the next step has been queued.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple

import numpy as np
import torch

from cellsmith.atoms.driver.allocator import Allocator, runs
from cellsmith.atoms.driver.entries import Entry, Group, Preparation
from cellsmith.atoms.driver.groups import Groups
from cellsmith.atoms.driver.method import RESULT_FIELDS, Context, Members, Method, Stepper
from cellsmith.atoms.driver.recorder import Recorder
from cellsmith.atoms.driver.state import State, Values
from cellsmith.core.kernels.launch import rehearsal
from cellsmith.core.loop import DeviceLoop, Download, Report
from cellsmith.core.timers import Timers
from cellsmith.potentials.batch import Batch, Status
from cellsmith.potentials.evaluator import Evaluator
from cellsmith.potentials.potential import Potential

ROWS_A_SLOT = 4  # a batch has one slot for so many rows
ATOM_FIELDS = ("numbers", "positions", "energies", "forces")  # of the batch
SLOT_FIELDS = ("cell", "lattice", "strained", "opening", "status", "energy", "virial")


class Capacity(NamedTuple):
    atoms: int
    width: int  # edges for each atom, to begin with


@dataclass(slots=True)
class Tenant(Generic[Preparation]):
    group: Group[Preparation]
    slots: slice
    rows: slice
    since: int  # steps queued before it came; their reports tell of the last tenant
    frame_due: int  # the first step after which the recorder may want a frame of it


@dataclass
class Departure(Generic[Preparation]):
    """Groups that ended in one step, while their results are on the way."""

    tenants: list[Tenant[Preparation]]
    faults: dict[int, str]  # the reason, by slot
    extras: Mapping[int, Mapping[str, object]]  # an outside model's other results, by slot
    names: tuple[str, ...]
    download: Download
    behind: int  # steps queued before the download

    def reasons(self, tenant: Tenant[Preparation]) -> dict[int, str]:
        """Of the members that failed, by their place in the group."""
        slots = range(tenant.slots.start, tenant.slots.stop)
        return {member: self.faults[slot] for member, slot in enumerate(slots) if slot in self.faults}

    def values(self) -> Values:
        return dict(zip(self.names, self.download.arrays(), strict=True))


class _BatchStep(Generic[Preparation]):
    """What the device loop repeats. It does not hold the loop, so a dropped batch is freed at once."""

    def __init__(self, context: Context, stepper: Stepper[Preparation], timers: Timers, stage: str) -> None:
        self._context = context
        self._stepper = stepper
        self._timers = timers
        self._stage = stage
        self.has_several = False  # until a group has several members, a step need not make them agree
        self.whole = True  # false while a step or an admission has changed only part of the state

    def __call__(self) -> None:
        context = self._context
        self.whole = True
        with self._timers(self._stage):
            self._stepper.place()
            context.evaluator()
            self._agree()
            self.whole = False
            context.calls.add_(context.batch.active)
            self._stepper.advance()
            self._agree()

    def _agree(self) -> None:
        if self.has_several:
            self._context.groups.agree()


class RunningBatch(Generic[Preparation]):
    def __init__(
        self,
        potential: Potential,
        method: Method[Preparation],
        capacity: Capacity,
        timers: Timers,
        recorder: Recorder | None,
    ) -> None:
        self._method = method
        self._recorder = recorder
        self._timers = timers
        on_gpu = potential.device.where.type == "cuda"
        # The host sees no stages inside a step on a GPU, only its own wait for the whole.
        step_timers = Timers() if on_gpu else timers
        self._step_stage = "waiting for the GPU" if on_gpu else "batching"

        self._batch = Batch(potential.device, capacity.atoms, slots=max(capacity.atoms // ROWS_A_SLOT, 1))
        self._batch.reports_stress = method.needs_stress
        self._batch.uses_symmetry = method.uses_symmetry
        self.evaluator = Evaluator(potential, self._batch, capacity.width, step_timers)
        self._state = State(self._batch)
        for name in ATOM_FIELDS + SLOT_FIELDS:
            self._state.declare(name, getattr(self._batch, name), by_atom=name in ATOM_FIELDS)
        self._calls = self._state.by_slot("calls", dtype=torch.int64)
        self._groups = Groups(self._batch)
        context = Context(self._batch, self.evaluator, self._state, self._groups, self._calls)
        self._stepper = method.bind(context)
        self._step = _BatchStep(context, self._stepper, step_timers, method.stage)

        self._rows = Allocator(0, self._batch.atoms)
        self._slots = Allocator(1, self._batch.slots)
        self.running: dict[int, Tenant[Preparation]] = {}  # by leader
        self.leaving: deque[Departure[Preparation]] = deque()
        self._loop: DeviceLoop | None = None
        self._queued = 0
        self._reported = 0
        self._last_admission = 0
        self._frame_due = 0  # the soonest of the tenants'
        self._frames: deque[Download | None] = deque()  # of each step in flight, if there is a recorder

    @property
    def rows(self) -> int:
        return self._batch.atoms

    @property
    def rows_in_use(self) -> int:
        return int(np.count_nonzero(self._rows.owner))

    def rehearse(self) -> None:
        """Start to compile the stepper's kernels side by side, as binding did the evaluator's. None runs."""
        with rehearsal():
            self._stepper.place()
            self._stepper.advance()

    def has_room(self, group: Group[Preparation]) -> bool:
        return self._rows.has_room(group.size) and self._slots.has_room(len(group.entries))

    def reserve(self, group: Group[Preparation]) -> Tenant[Preparation]:
        """`admit` must follow, before the next step."""
        self._step.whole = False
        members = len(group.entries)
        slot = self._slots.take(members)
        row = self._rows.take(group.size)
        rows = slice(row, row + group.size)
        tenant = Tenant(group, slice(slot, slot + members), rows, self._queued, self._queued + 1)
        self.running[slot] = tenant
        return tenant

    def admit(self, tenants: list[Tenant[Preparation]]) -> None:
        """Start groups from their input, or from their saved state."""
        entries = _entries(tenants)
        step_changes = self._stepper.expect(entries)
        if len(entries) > len(tenants) and not self._step.has_several:
            self._step.has_several = step_changes = True
        slots, rows = _places(tenants)
        self._arrange(tenants, entries, slots, rows)
        self._state.upload(self._first_values(entries), slots, rows)
        self._restore(tenants)
        if self._recorder:
            for tenant in tenants:
                self._recorder.begin(tenant.group)
        self._last_admission = self._queued
        self._frame_due = self._queued
        self._step.whole = True
        if step_changes:
            self.settle()

    def _restore(self, tenants: list[Tenant[Preparation]]) -> None:
        saved = [tenant.group.saved for tenant in tenants if tenant.group.saved is not None]
        if saved:
            values = {name: np.concatenate([each[name] for each in saved]) for name in self._state.names}
            restored = [tenant for tenant in tenants if tenant.group.saved is not None]
            self._state.upload(values, *_places(restored))

    def _arrange(
        self,
        tenants: list[Tenant[Preparation]],
        entries: list[Entry[Preparation]],
        slots: np.ndarray,
        rows: np.ndarray,
    ) -> None:
        """Tell the device whose slots and rows are whose."""
        sizes = np.array([entry.size for entry in entries])
        leaders = [tenant.slots.start for tenant in tenants]
        self._slots.owner[slots] = np.repeat(leaders, [len(tenant.group.entries) for tenant in tenants])
        self._rows.owner[rows] = np.repeat(slots, sizes)
        batch = self._batch
        to_device = batch.device.tensor
        index = to_device(slots, torch.int64)
        batch.start.index_copy_(0, index, to_device(rows[sizes.cumsum() - sizes], torch.int64))
        batch.size.index_copy_(0, index, to_device(sizes, torch.int64))
        batch.slot.copy_(to_device(self._rows.owner, torch.int64))
        batch.sources.update(zip(slots.tolist(), [entry.start for entry in entries], strict=True))
        self._groups.arrange(self._slots.owner, self._rows.owner)

    def _first_values(self, entries: list[Entry[Preparation]]) -> Values:
        structures = [entry.start for entry in entries]
        geometry = {
            "numbers": np.concatenate([atoms.arrays["numbers"] for atoms in structures]),
            "positions": np.concatenate([atoms.arrays["positions"] for atoms in structures]),
            "cell": np.array([atoms.cell.array for atoms in structures]),
            "lattice": np.array([entry.lattice for entry in entries]),
        }
        return {
            "status": np.full(len(entries), Status.RUNNING.value),
            "calls": np.zeros(len(entries), np.int64),
            **geometry,
            **self._stepper.start(entries, geometry),
        }

    def _new_loop(self) -> DeviceLoop:
        watched = (self._batch.status, self.evaluator.needed)
        return DeviceLoop(self._step, *watched, waits=not self.evaluator.potential.on_device)

    def advance(self) -> np.ndarray | None:
        """Queue a step, and take in the reports that are due. Return the last one's `evaluator.needed`."""
        self._loop = self._loop or self._new_loop()
        self._queued += 1
        self._step.whole = False
        with self._timers(self._step_stage):
            late = self._loop.advance()
            if self._recorder:
                is_due = self._queued >= self._frame_due
                self._frames.append(self._state.download(self._recorder.fields) if is_due else None)
            reports = [] if late is None else [late]
            if self._queued - self._last_admission >= self._method.most_calls:  # another step would be idle
                reports += self._loop.drain()
        needed = self._take_in(reports)
        self._step.whole = True
        return needed

    def settle(self) -> None:
        """Take in the steps in flight, and drop the loop, so that the step is captured anew."""
        loop = self._loop
        self._loop = None
        if loop is not None:
            self._step.whole = False
            self._take_in(loop.drain())
            self._step.whole = True

    def widen(self, needed: np.ndarray) -> None:
        self.settle()
        self.evaluator.widen(needed)
        self._stepper.rebind()

    def _take_in(self, reports: list[Report]) -> np.ndarray | None:
        needed = None
        for status, needed in reports:  # noqa: B007
            self._reported += 1
            if self._recorder:
                self._record(self._recorder, self._frames.popleft())
            self._retire(status)
        return needed

    def _record(self, recorder: Recorder, download: Download | None) -> None:
        if download is None:
            return
        values = dict(zip(recorder.fields, download.arrays(), strict=True))
        for tenant in self.running.values():
            if tenant.frame_due <= self._reported:
                waits = [
                    recorder.add(entry, self._state.part(values, slice(slot, slot + 1), rows))
                    for entry, slot, rows in zip(*members_of([tenant]), strict=True)
                ]
                tenant.frame_due = self._reported + min(waits)
        self._frame_due = min((tenant.frame_due for tenant in self.running.values()), default=0)

    def _retire(self, status: np.ndarray) -> None:
        """Free the places of the groups that have ended, and start the download of their results."""
        ended = [self.running.get(slot) for slot in np.flatnonzero(status > Status.RUNNING).tolist()]
        tenants = [tenant for tenant in ended if tenant is not None and tenant.since < self._reported]
        if not tenants:
            return
        slots = _numbers([tenant.slots for tenant in tenants])
        at_fault = slots[status[slots] > Status.DONE].tolist()
        faults = {slot: self.evaluator.reason(slot, int(status[slot])) for slot in at_fault}
        outside = [] if self.evaluator.potential.on_device else slots.tolist()
        extras = {slot: self.evaluator.extras(slot) for slot in outside}
        names = RESULT_FIELDS + self._method.reported
        if self._recorder and self._recorder.keeps_state:
            names = tuple(self._state.names)
        self.leaving.append(
            Departure(tenants, faults, extras, names, self._state.download(names), self._queued)
        )
        leaders = [tenant.slots.start for tenant in tenants]
        for leader in leaders:
            del self.running[leader]
        self._slots.release(leaders)
        self._rows.release(slots.tolist())

    def part_of(self, tenant: Tenant[Preparation], values: Values) -> Values:
        """A copy of its share of the whole batch's values."""
        return self._state.part(values, tenant.slots, tenant.rows)

    def has_arrived(self) -> bool:
        """Whether the first departure can be read without idling the device."""
        return bool(self.leaving) and (self.leaving[0].behind <= self._reported or not self.running)

    def save(self) -> None:
        """Give each running group its state as `saved`, where that is whole. This waits for the device."""
        if not self._step.whole:
            return
        self.settle()
        names = self._state.names
        values = dict(zip(names, self._state.download(names).arrays(), strict=True))
        for tenant in self.running.values():
            # A step that broke off may have found a fault, which is then found again from an earlier state.
            if (values["status"][tenant.slots] == Status.RUNNING).all():
                tenant.group.saved = self.part_of(tenant, values)

    def groups(self) -> list[Group[Preparation]]:
        """All that were admitted, and have not been handed back."""
        tenants = [tenant for departure in self.leaving for tenant in departure.tenants]
        return [tenant.group for tenant in (*tenants, *self.running.values())]


def _entries(tenants: Sequence[Tenant[Preparation]]) -> list[Entry[Preparation]]:
    return [entry for tenant in tenants for entry in tenant.group.entries]


def members_of(tenants: Sequence[Tenant[Preparation]]) -> Members[Preparation]:
    entries = _entries(tenants)
    if len(entries) == len(tenants):
        return Members(
            entries, [tenant.slots.start for tenant in tenants], [tenant.rows for tenant in tenants]
        )
    slots, rows = _places(tenants)
    sizes = np.array([entry.size for entry in entries])
    starts = rows[sizes.cumsum() - sizes]
    return Members(entries, slots.tolist(), list(map(slice, starts.tolist(), (starts + sizes).tolist())))


def _numbers(parts: list[slice]) -> np.ndarray:
    starts = np.array([part.start for part in parts])
    stops = np.array([part.stop for part in parts])
    return runs(starts, stops - starts)


def _places(tenants: Sequence[Tenant[Preparation]]) -> tuple[np.ndarray, np.ndarray]:
    """All their slots, and all their rows."""
    return _numbers([tenant.slots for tenant in tenants]), _numbers([tenant.rows for tenant in tenants])
