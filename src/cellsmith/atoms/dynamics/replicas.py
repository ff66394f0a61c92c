"""Which run a structure is: its conditions, and the key of its random numbers.

The key is a hash of the seed and of the run's own content. Its place in the input is no part of that, so a
run is the same alone, in any batch and on any rank. Only a repeat of an earlier run is told by its number.
"""

import hashlib
from collections import Counter

import numpy as np
from ase import Atoms

from cellsmith.atoms.driver.results import snapshot
from cellsmith.atoms.dynamics.settings import Conditions, DynamicsSettings

TEMPERATURE_KEY = "target_temperature_k"
PRESSURE_KEY = "target_pressure_gpa"
COPY_KEY = "md_copy"

# Numbers are hashed on a grid, so that the rounding in a file seldom changes the key. No round number lies
# on a line of this one.
GRID_STEP = 2.0**-14
GRID_OFFSET = 1 / np.pi


def _content(atoms: Atoms) -> bytes:
    hasher = hashlib.sha256(atoms.numbers.astype("<i8").tobytes() + atoms.pbc.tobytes())
    arrays = [atoms.positions, atoms.cell.array, atoms.get_momenta(), atoms.get_masses()]
    for constraint in atoms.constraints:
        hasher.update(type(constraint).__name__.encode())
        parameters = [getattr(constraint, name, None) for name in ("index", "mask", "dir")]
        arrays += [array for array in parameters if isinstance(array, np.ndarray)]
    for array in arrays:
        hasher.update(np.floor(array / GRID_STEP + GRID_OFFSET).astype("<f8").tobytes())
    return hasher.digest()


def conditions_of(atoms: Atoms, settings: DynamicsSettings) -> Conditions:
    """Of a replica. Any other structure gets the first in the settings."""
    first = settings.conditions[0]
    return Conditions(
        float(atoms.info.get(TEMPERATURE_KEY, first.temperature_k)),
        float(atoms.info.get(PRESSURE_KEY, first.pressure_gpa)),
    )


def random_key(atoms: Atoms, settings: DynamicsSettings) -> np.ndarray:
    """Two words of 32 bits."""
    run = (settings.seed, *conditions_of(atoms, settings), int(atoms.info.get(COPY_KEY, 0)))
    digest = hashlib.sha256(_content(atoms) + repr(run).encode()).digest()
    return np.frombuffer(digest, "<u4", count=2).astype(np.int64)


class Replicator:
    """Makes each structure's runs. It must be shown every structure of a job, in the input's order."""

    def __init__(self, settings: DynamicsSettings) -> None:
        self._conditions = settings.conditions
        self._has_pressure = settings.ensemble == "npt"
        self._seen: Counter[bytes] = Counter()

    def count(self, atoms: Atoms) -> int:
        """Take note of a structure. Return how many of the same came before."""
        content = _content(atoms)
        self._seen[content] += 1
        return self._seen[content] - 1

    def __call__(self, atoms: Atoms) -> list[Atoms]:
        earlier = self.count(atoms)
        replicas = []
        for n, conditions in enumerate(self._conditions):
            replica = snapshot(atoms)
            replica.info[TEMPERATURE_KEY] = conditions.temperature_k
            replica.info.pop(PRESSURE_KEY, None)
            if self._has_pressure:
                replica.info[PRESSURE_KEY] = conditions.pressure_gpa
            repeats = self._conditions.count(conditions)  # a temperature may be given twice
            replica.info[COPY_KEY] = earlier * repeats + self._conditions[:n].count(conditions)
            replicas.append(replica)
        return replicas
