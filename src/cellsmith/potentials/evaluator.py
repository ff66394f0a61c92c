"""One force call on a batch: neighbour lists, their faults and overflows, and the sum over the terms.

A width is the room for edges that an atom has in the longest list. A shorter list starts with the share of it
that its sphere has, and each list is widened on its own.
"""

import math
from collections.abc import Callable

import numpy as np
import torch

from cellsmith.core.kernels.launch import kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.core.kernels.walks import span
from cellsmith.core.timers import Timers
from cellsmith.potentials.batch import CLOSEST, Batch, Membership, Observables, OutsideResults, Status
from cellsmith.potentials.neighbours import (
    MOST_NEIGHBOURS,
    Neighbours,
    Survey,
    most_neighbours,
    too_many_neighbours,
)
from cellsmith.potentials.potential import BOND_REACH, ListKind, Potential, Term

MARGIN = 1.15  # on a width that was found too small, so that a structure that shrinks seldom widens it again
LARGEST_GROWTH = 100.0  # of a cell's volume, or of its inverse
REASONS = {
    Status.OVERLAP: f"two atoms overlap: they are closer than {CLOSEST} A",
    Status.COLLAPSED: "the structure collapsed: it is far denser than any solid",
    Status.EXPLODED: f"the structure exploded: it grew {LARGEST_GROWTH:.0f} times, or an atom flew away",
    Status.NOT_FINITE: "the model gave an energy, force or stress that is not finite",
}
PARTIAL_RESULTS = ("free_energy", "energies", "stresses")  # of a term, which are not those of its sum


def _shares(kinds: list[ListKind]) -> list[float]:
    return [(kind.cutoff / kinds[-1].cutoff) ** 3 for kind in kinds]


def _bond_list(kinds: list[ListKind]) -> int:
    """The number of the shortest list that holds the bonds, or else of the longest."""
    return next((n for n, kind in enumerate(kinds) if kind.cutoff >= BOND_REACH), len(kinds) - 1)


def _own_list(term: Term, kinds: list[ListKind]) -> int:
    return _bond_list(kinds) if term.list_kind is None else kinds.index(term.list_kind)


def bytes_per_atom(potential: Potential, width: int) -> int:
    """Of the terms' buffers."""
    kinds = potential.lists
    widths = [math.ceil(share * width) for share in _shares(kinds)]
    return sum(
        term.bytes_per_atom + term.bytes_per_edge * widths[_own_list(term, kinds)] for term in potential.terms
    )


@kernel
def _begin(
    k: Trace,
    needed: Pointer,
    widths: Pointer,
    members: Membership[Pointer],
    observables: Observables[Pointer],
    slots: Value,
    *,
    lists: int,
) -> None:
    """A slot is active if it is running and fits every list. Then its sums start from zero."""
    slot = k.program
    running = members.status[slot] == Status.RUNNING
    active = running
    for n in range(lists):
        active &= needed[n * slots + slot] <= widths[n]
    k.barrier()
    with k.when(~running):  # a structure that has just failed widens nothing
        for n in range(lists):
            needed[n * slots + slot] = 0
    members.active[slot] = active
    with k.when(active):
        start = members.start[slot]
        size = members.size[slot]
        observables.energy[slot] = 0
        for item, exists in span(k, 9 * slot, 9):
            observables.virial.store(item, 0, exists)
        for atom, exists in span(k, start, size):
            observables.energies.store(atom, 0, exists)
        for item, exists in span(k, 3 * start, 3 * size):
            observables.forces.store(item, 0, exists)


class Evaluator:
    """A call sets `batch.active`, and the observables of those slots.

    A structure that needs a wider list sits the call out, and says so in `needed`: [lists, slots].
    """

    def __init__(self, potential: Potential, batch: Batch, width: int, timers: Timers) -> None:
        self.potential = potential
        self.batch = batch
        self._timers = timers
        self._kinds = potential.lists
        self._shares = np.array(_shares(self._kinds))
        bonding = [term for term in potential.terms if not term.is_dispersion] or potential.terms
        self.sees_further = any(term.cutoff is None for term in bonding)  # perhaps, than any list
        zeros = batch.device.zeros
        count = len(self._kinds)
        self.needed = zeros(count, batch.slots, dtype=torch.int64)
        fewest = zeros(count, batch.slots, dtype=torch.int64)
        closest = zeros(count, batch.slots, dtype=torch.float64)
        self._surveys = [Survey(self.needed[n], fewest[n], closest[n]) for n in range(count)]
        self.fewest = fewest[-1]
        self.closest = closest[-1]
        self.lists: dict[int, Neighbours] = {}
        self._calls: dict[int, Callable[[], None]] = {}
        self._allocate({n: math.ceil(share * width) for n, share in enumerate(self._shares)})

    def _allocate(self, widths: dict[int, int]) -> None:
        """Make these lists anew, and bind their terms to them."""
        batch = self.batch
        for n, width in widths.items():
            kind = self._kinds[n]
            self.lists[n] = Neighbours(batch, kind.cutoff, kind.dtype, width, self._surveys[n])
        for number, term in enumerate(self.potential.terms):
            n = _own_list(term, self._kinds)
            if n in widths:
                self._calls[number] = lambda: None  # so that the old buffers are free before the new are made
                self._calls[number] = term.bind(batch, self.lists[n])
        self._widths = np.array([neighbours.width for neighbours in self.lists.values()])
        self._begin = _begin.bind(
            batch.slots,
            self.needed,
            batch.device.tensor(self._widths, torch.int64),
            batch.members,
            batch.observables,
            batch.slots,
            lists=len(self.lists),
            threaded=False,
        )
        self.neighbours = self.lists[_bond_list(self._kinds)]
        self.width = int((self._widths / self._shares).min())  # the widest start that every list has room for

    def __call__(self) -> None:
        with self._timers("neighbours"):
            for neighbours in self.lists.values():
                neighbours.update()
            self._begin()
        with self._timers("model"):
            for call in self._calls.values():
                call()

    def _lacking(self, needed: np.ndarray) -> np.ndarray:
        """The width that each slot should have in each list, or 0 where it has enough."""
        return np.where(needed > self._widths[:, None], MARGIN * needed, 0).astype(int)

    def overflows(self, needed: np.ndarray) -> bool:
        return bool((needed.max(axis=1) > self._widths).any())

    def wanted(self, needed: np.ndarray) -> np.ndarray:
        """For each slot, the width at which a new evaluator would hold it, or 0 if this one does."""
        return np.ceil(self._lacking(needed) / self._shares[:, None]).max(axis=0).astype(int)

    def widen(self, needed: np.ndarray) -> None:
        """Make room in the lists that overflowed. `neighbours` may be replaced, and a graph is then stale."""
        widths = self._lacking(needed).max(axis=1).tolist()
        self._allocate({n: width for n, width in enumerate(widths) if width > 0})

    def reason(self, slot: int, status: int) -> str:
        """Why the structure in this slot failed."""
        if status == Status.REFUSED:
            return self.batch.reasons.pop(slot)
        cutoff = self._kinds[-1].cutoff
        if status == Status.COLLAPSED and most_neighbours(cutoff) == MOST_NEIGHBOURS:
            return f"{too_many_neighbours(cutoff)}, unless the structure collapsed"
        return REASONS[Status(status)]

    def extras(self, slot: int) -> dict[str, object]:
        """Take the other results that outside models gave for a structure that has ended."""
        if self.potential.on_device:
            return {}
        outside = [term for term in self.potential.terms if not term.on_device]
        taken = {term: self.batch.outside_results.pop((slot, term), None) for term in set(outside)}
        given = [taken[term] or OutsideResults(0.0, {}) for term in outside]
        return given[0].others if len(self.potential.terms) == 1 else self._combined(slot, given)

    def _combined(self, slot: int, given: list[OutsideResults]) -> dict[str, object]:
        """Energies add. Other results, such as magnetic moments, come from the first term that has them."""
        batch = self.batch
        combined: dict[str, object] = {}
        for own in reversed(given):
            combined |= {name: value for name, value in own.others.items() if name not in PARTIAL_RESULTS}
        if any("free_energy" in own.others for own in given):
            excess = [np.asarray(own.others.get("free_energy", own.energy)) - own.energy for own in given]
            combined["free_energy"] = float(batch.energy[slot]) + float(np.sum(excess))
        if all("energies" in own.others for own in given):
            start = int(batch.start[slot])
            on_device = batch.energies[start : start + int(batch.size[slot])].cpu().numpy()
            combined["energies"] = sum((np.asarray(own.others["energies"]) for own in given), on_device)
        return combined
