"""Relaxes each structure with its symmetry, and runs the displaced copies of all in one batch."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from typing import TypeVar

import numpy as np
from ase import Atoms

from cellsmith.atoms.driver.results import Provenance, failure
from cellsmith.atoms.driver.runner import Runner
from cellsmith.atoms.driver.single_point import SinglePoint
from cellsmith.atoms.relax.method import Relaxation
from cellsmith.atoms.relax.rigid import periodic_directions
from cellsmith.atoms.space.constraints import Operations, read_constraints
from cellsmith.atoms.space.freedom import VOLUME_KEYS
from cellsmith.atoms.space.space_group import SNAP, space_group
from cellsmith.atoms.space.vacuum import Kind
from cellsmith.atoms.studies.phonons.crystal import CrystalVibrations
from cellsmith.atoms.studies.phonons.local import LocalVibrations
from cellsmith.atoms.studies.phonons.result import MEASURED_KEY
from cellsmith.atoms.studies.phonons.settings import PhononSettings
from cellsmith.atoms.studies.phonons.supercell import SYMMETRY_TOLERANCE, periodic_axes
from cellsmith.core.errors import InputError
from cellsmith.core.timers import Timers
from cellsmith.potentials.neighbours import search_lattice
from cellsmith.potentials.potential import Potential

EXPECTED_CALLS = 200  # for each atom of a typical crystal: eight displacements of a supercell of 24 cells
STAGE = "phonopy"
MOST_ENLARGEMENTS = 2  # of a supercell. Each may double the time

Item = TypeVar("Item")
Ended = TypeVar("Ended")


@dataclass
class _Pending:
    key: int
    atoms: Atoms
    vibrations: CrystalVibrations | LocalVibrations
    enlargements: int = 0  # of its supercell
    forces: dict[int, np.ndarray] = field(default_factory=dict)  # by displacement
    reason: str | None = None  # why one failed


def _in_rounds(
    run: Callable[[Iterator[Item]], Iterator[Ended]], items: Iterable[Item], again: deque[Item]
) -> Iterator[Ended]:
    """Stream the items through `run`, and with them those that the caller adds to `again` meanwhile."""
    source = iter(items)

    def mixed() -> Iterator[Item]:
        while (item := again.popleft() if again else next(source, None)) is not None:
            yield item

    yield from run(mixed())
    while again:
        yield from run(mixed())


def _vibrations(atoms: Atoms, settings: PhononSettings) -> CrystalVibrations | LocalVibrations:
    if not (np.isfinite(atoms.get_masses()).all() and atoms.get_masses().min() > 0):
        raise InputError("its masses must be positive numbers")
    constraints = read_constraints(atoms, projects_centre=False)
    is_bulk = atoms.pbc.all() and VOLUME_KEYS[Kind.BULK] in atoms.info  # as its relaxation decided
    lattice = search_lattice(atoms.cell.array, atoms.pbc)
    directions = np.eye(3) if is_bulk else periodic_directions(atoms, lattice)
    if len(directions) and not constraints.holds_atoms:
        return CrystalVibrations(atoms, periodic_axes(atoms, directions), settings)
    if settings.supercell or settings.supercell_length:
        raise InputError("it is a molecule or has held atoms, so a supercell has nothing to act on")
    return LocalVibrations(atoms, constraints, settings.displacement, is_molecule=not len(directions))


def _has_gained_symmetry(atoms: Atoms) -> bool:
    if atoms.info["status"] != "converged" or atoms.constraints:
        return False
    exact, near = (space_group(atoms, tolerance) for tolerance in (SYMMETRY_TOLERANCE, SNAP))
    return exact is not None and near is not None and len(near.rotations) > len(exact.rotations)


class _Symmetric(Relaxation):
    def snapped(self, atoms: Atoms) -> tuple[Atoms, Operations | None]:
        """Only what is periodic in three directions, and has no constraint of its own."""
        return super().snapped(atoms) if atoms.pbc.all() and not atoms.constraints else (atoms, None)


class PhononStudy:
    """Streams structures like a `Runner`. `phonons_of` gives a result's vibrations."""

    def __init__(
        self, potential: Potential, settings: PhononSettings, origin: Provenance, timers: Timers | None = None
    ) -> None:
        self.provenance = origin
        self._settings = settings
        self._timers = timers or Timers()
        relaxation = _Symmetric(replace(settings.relaxation, keep_symmetry=True))
        self._relaxer = Runner(potential, relaxation, timers=timers, origin=self.provenance)
        self._evaluator = Runner(potential, SinglePoint(), timers=timers)

    def _relaxed(self, structures: Iterable[tuple[int, Atoms]]) -> Iterator[tuple[int, Atoms]]:
        """One that has come near to a higher symmetry is snapped to that, and relaxed again.

        Otherwise its path, its supercell and the interpolation would depend on how near it came.
        """
        again: deque[tuple[int, Atoms]] = deque()
        firsts: dict[int, Atoms] = {}
        for key, atoms in _in_rounds(self._relaxer.stream, structures, again):
            if key in firsts:
                first = firsts.pop(key)
                atoms.info["force_calls"] += first.info["force_calls"]
                atoms.info["volume_change"] = first.info["volume_change"]
            elif _has_gained_symmetry(atoms):
                firsts[key] = atoms
                again.append((key, atoms))
                continue
            yield key, atoms

    def _failure(self, atoms: Atoms, reason: str) -> Atoms:
        return failure(atoms, reason, self.provenance, atoms.info["force_calls"])

    def _begin(self, key: int, atoms: Atoms) -> _Pending | Atoms:
        """Or else its result."""
        if atoms.info["status"] != "converged":
            return atoms
        try:
            with self._timers(STAGE):
                return _Pending(key, atoms, _vibrations(atoms, self._settings))
        except InputError as error:
            return self._failure(atoms, str(error))
        except RuntimeError as error:
            return self._failure(atoms, f"phonopy could not use its symmetry ({error})")

    def _conclude(self, pending: _Pending) -> _Pending | Atoms:
        """Its result, unless it goes on in a larger supercell. If that one fails, the smaller one stands."""
        atoms = pending.atoms
        atoms.info["force_calls"] += len(pending.forces)
        if pending.reason and pending.enlargements:
            return atoms
        if pending.reason:
            return self._failure(atoms, f"with an atom displaced, {pending.reason}")
        with self._timers(STAGE):
            pending.vibrations.conclude(np.array([forces for _, forces in sorted(pending.forces.items())]))
            larger = self._enlarged(pending)
        atoms.info[MEASURED_KEY] = pending.vibrations
        return larger or atoms

    def _enlarged(self, pending: _Pending) -> _Pending | None:
        """Where only interpolation gave imaginary modes, a larger supercell decides, unless one was given."""
        smaller = pending.vibrations
        is_given = self._settings.supercell or self._settings.supercell_length
        if is_given or pending.enlargements == MOST_ENLARGEMENTS:
            return None
        if isinstance(smaller, CrystalVibrations) and smaller.is_in_doubt:
            with suppress(InputError):  # it would be too large
                settings = replace(self._settings, supercell_length=smaller.next_length)
                larger = CrystalVibrations(pending.atoms, smaller.axes, settings)
                return _Pending(pending.key, pending.atoms, larger, pending.enlargements + 1)
        return None

    def _measured(self, pendings: Iterator[_Pending]) -> Iterator[_Pending]:
        """Each, once it has the forces of all its displaced copies."""
        owners: dict[int, _Pending] = {}  # of the copies that are running

        def copies() -> Iterator[tuple[int, Atoms]]:
            numbers = count()
            for pending in pendings:
                for copy in pending.vibrations.displaced():
                    number = next(numbers)
                    owners[number] = pending
                    yield number, copy

        for number, copy in self._evaluator.stream(copies()):
            pending = owners.pop(number)
            pending.forces[number] = copy.calc.results["forces"]
            pending.reason = pending.reason or copy.info.get("reason")
            if len(pending.forces) == pending.vibrations.count:
                yield pending

    def stream(self, structures: Iterable[tuple[int, Atoms]]) -> Iterator[tuple[int, Atoms]]:
        ended: list[tuple[int, Atoms]] = []
        again: deque[_Pending] = deque()

        def begun() -> Iterator[_Pending]:
            for key, atoms in self._relaxed(structures):
                outcome = self._begin(key, atoms)
                if isinstance(outcome, Atoms):
                    ended.append((key, outcome))
                else:
                    yield outcome

        for pending in _in_rounds(self._measured, begun(), again):
            outcome = self._conclude(pending)
            if isinstance(outcome, Atoms):
                ended.append((pending.key, outcome))
            else:
                again.append(outcome)
            while ended:
                yield ended.pop()
        yield from ended
