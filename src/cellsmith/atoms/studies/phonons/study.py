"""Relaxes each structure with its symmetry, and runs the displaced copies of all in one batch."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count

import numpy as np
from ase import Atoms

from cellsmith.atoms.driver.results import Provenance, failure
from cellsmith.atoms.driver.runner import Runner
from cellsmith.atoms.driver.single_point import SinglePoint
from cellsmith.atoms.relax.method import Relaxation
from cellsmith.atoms.relax.rigid import periodic_directions
from cellsmith.atoms.space.constraints import read_constraints
from cellsmith.atoms.space.freedom import VOLUME_KEYS
from cellsmith.atoms.space.space_group import space_group
from cellsmith.atoms.space.vacuum import Kind
from cellsmith.atoms.studies.phonons.crystal import CrystalVibrations
from cellsmith.atoms.studies.phonons.local import LocalVibrations
from cellsmith.atoms.studies.phonons.result import MEASURED_KEY, Vibrations
from cellsmith.atoms.studies.phonons.settings import PhononSettings
from cellsmith.atoms.studies.phonons.supercell import SYMMETRY_TOLERANCE, periodic_axes
from cellsmith.core.errors import InputError
from cellsmith.core.timers import Timers
from cellsmith.potentials.neighbours import search_lattice
from cellsmith.potentials.potential import Potential

EXPECTED_CALLS = 200  # for each atom of a typical crystal: eight displacements of a supercell of 24 cells
SNAP = 0.01  # A, within which a relaxation finds the symmetry that it keeps
STAGE = "phonopy"
MOST_ENLARGEMENTS = 2  # of a supercell. Each may double the time


@dataclass
class _Pending:
    key: int
    atoms: Atoms
    vibrations: CrystalVibrations | LocalVibrations
    forces: dict[int, np.ndarray] = field(default_factory=dict)  # by displacement
    reason: str | None = None  # why one failed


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
    def snapped(self, atoms: Atoms) -> Atoms:
        """Only what is periodic in three directions, and has no constraint of its own."""
        return super().snapped(atoms) if atoms.pbc.all() and not atoms.constraints else atoms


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
        self._second_relaxer = Runner(potential, relaxation, timers=timers, origin=self.provenance)
        self._evaluator = Runner(potential, SinglePoint(), timers=timers)
        self._second_evaluator = Runner(potential, SinglePoint(), timers=timers)

    def _relaxed(self, structures: Iterable[tuple[int, Atoms]]) -> Iterator[tuple[int, Atoms]]:
        """One that has come near to a higher symmetry is snapped to that, and relaxed again.

        Otherwise its path, its supercell and the interpolation would depend on how near it came.
        """
        for key, atoms in self._relaxer.stream(structures):
            if not _has_gained_symmetry(atoms):
                yield key, atoms
                continue
            ((_, again),) = self._second_relaxer.stream([(key, atoms)])
            again.info["force_calls"] += atoms.info["force_calls"]
            again.info["volume_change"] = atoms.info["volume_change"]
            yield key, again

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

    def _conclude(self, pending: _Pending) -> Atoms:
        atoms = pending.atoms
        atoms.info["force_calls"] += len(pending.forces)
        if pending.reason:
            return self._failure(atoms, f"with an atom displaced, {pending.reason}")
        with self._timers(STAGE):
            pending.vibrations.conclude(np.array([forces for _, forces in sorted(pending.forces.items())]))
        atoms.info[MEASURED_KEY] = self._settled(atoms, pending.vibrations)
        return atoms

    def _settled(self, atoms: Atoms, vibrations: Vibrations) -> Vibrations:
        """Where only interpolation gave imaginary modes, a larger supercell decides, unless one was given."""
        if self._settings.supercell or self._settings.supercell_length:
            return vibrations
        for _ in range(MOST_ENLARGEMENTS):
            if not (isinstance(vibrations, CrystalVibrations) and vibrations.sampling.is_in_doubt):
                break
            settings = replace(self._settings, supercell_length=vibrations.next_length)
            try:
                larger = CrystalVibrations(atoms, vibrations.axes, settings)
            except InputError:  # it has too many atoms
                break
            copies = dict(self._second_evaluator.stream(enumerate(larger.displaced())))
            atoms.info["force_calls"] += larger.count
            if any("reason" in copy.info for copy in copies.values()):
                break
            larger.conclude(np.array([copies[n].calc.results["forces"] for n in range(larger.count)]))
            vibrations = larger
        return vibrations

    def stream(self, structures: Iterable[tuple[int, Atoms]]) -> Iterator[tuple[int, Atoms]]:
        owners: dict[int, _Pending] = {}  # of the copies that are running
        ended: list[tuple[int, Atoms]] = []

        def copies() -> Iterator[tuple[int, Atoms]]:
            numbers = count()
            for key, atoms in self._relaxed(structures):
                begun = self._begin(key, atoms)
                if isinstance(begun, Atoms):
                    ended.append((key, begun))
                    continue
                for copy in begun.vibrations.displaced():
                    number = next(numbers)
                    owners[number] = begun
                    yield number, copy

        for number, copy in self._evaluator.stream(copies()):
            pending = owners.pop(number)
            pending.forces[number] = copy.calc.results["forces"]
            pending.reason = pending.reason or copy.info.get("reason")
            if len(pending.forces) == pending.vibrations.count:
                ended.append((pending.key, self._conclude(pending)))
            while ended:
                yield ended.pop()
        yield from ended
