"""Which run a structure is: its conditions, and the key of its random numbers.

The key is a hash of the seed and of the run's own content. Its place in the input is no part of that, so a
run is the same alone, in any batch and on any rank. Only a repeat of an earlier run is told by its number.
"""

import hashlib
from collections import Counter
from contextlib import suppress

import numpy as np
from ase import Atoms

from cellsmith.atoms.driver.results import snapshot
from cellsmith.atoms.dynamics.settings import Conditions, DynamicsSettings, as_temperature
from cellsmith.core.errors import InputError
from cellsmith.core.options import as_number

TEMPERATURE_KEY = "target_temperature_k"
PRESSURE_KEY = "target_pressure_gpa"
COPY_KEY = "md_copy"
RAMP_KEY = "ramp_from_k"  # of a result, whose target is then where the ramp ended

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
        as_temperature(f"its {TEMPERATURE_KEY}", atoms.info.get(TEMPERATURE_KEY, first.temperature_k)),
        as_number(f"its {PRESSURE_KEY}", atoms.info.get(PRESSURE_KEY, first.pressure_gpa)),
    )


def keeps_momenta(atoms: Atoms, settings: DynamicsSettings) -> bool:
    """Many files have zeros for none. Those count only where nothing asks for a temperature."""
    if "momenta" not in atoms.arrays:
        return False
    has_temperature = settings.temperature_k is not None or TEMPERATURE_KEY in atoms.info
    return bool(atoms.arrays["momenta"].any()) or (settings.ensemble == "nve" and not has_temperature)


def random_key(atoms: Atoms, settings: DynamicsSettings) -> np.ndarray:
    """Two words of 32 bits."""
    run = (settings.seed, *conditions_of(atoms, settings), int(atoms.info.get(COPY_KEY, 0)))
    digest = hashlib.sha256(_content(atoms) + repr(run).encode()).digest()
    return np.frombuffer(digest, "<u4", count=2).astype(np.int64)


def _label(replica: Atoms, conditions: Conditions, settings: DynamicsSettings) -> None:
    """An option overrides a structure's own condition, and a default only stands in for one."""
    info = replica.info
    if settings.ensemble == "nve" and keeps_momenta(replica, settings):
        if settings.temperature_k is not None:  # which its momenta owe nothing to
            info.pop(TEMPERATURE_KEY, None)
    elif settings.temperature_k is not None or TEMPERATURE_KEY not in info:
        info[TEMPERATURE_KEY] = conditions.temperature_k
    if settings.ensemble != "npt":
        info.pop(PRESSURE_KEY, None)
    elif settings.pressure_gpa is not None or PRESSURE_KEY not in info:
        info[PRESSURE_KEY] = conditions.pressure_gpa


class Replicator:
    """Makes each structure's runs. It must be shown every structure of a job, in the input's order."""

    def __init__(self, settings: DynamicsSettings) -> None:
        self._settings = settings
        self._seen: Counter[tuple[bytes, Conditions]] = Counter()

    def __call__(self, atoms: Atoms) -> list[Atoms]:
        content = _content(atoms)
        replicas = []
        for conditions in self._settings.conditions:
            replica = snapshot(atoms)
            _label(replica, conditions, self._settings)
            with suppress(InputError):  # it fails alone when it is prepared
                run = (content, conditions_of(replica, self._settings))
                replica.info[COPY_KEY] = self._seen[run]
                self._seen[run] += 1
            replicas.append(replica)
        return replicas
