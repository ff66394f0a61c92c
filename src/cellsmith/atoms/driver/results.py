"""Results as `Atoms`: the input at its new geometry, with this run's numbers and no earlier run's."""

import copy
from collections.abc import Mapping
from typing import NotRequired, TypedDict, cast

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

from cellsmith.atoms.files.fields import (
    BARRIER_KEYS,
    RUN_KEYS,
    UNSAVED_KEY,
    attach_results,
    is_band_image,
    keep_input_results,
    new_atoms,
)
from cellsmith.core import voigt
from cellsmith.potentials.potential import Potential

IDENTITY_KEYS = ("model", "model_sha256", "head")
_REPLACED_KEYS = RUN_KEYS - {UNSAVED_KEY}
_IMMUTABLE = (str, int, float, np.number, np.bool_)


class Provenance(TypedDict):
    """What made a result, under the keys that its `info` has."""

    model: str
    model_sha256: NotRequired[str]
    head: NotRequired[str]
    settings: dict[str, object]
    cellsmith_job: NotRequired[str]


def provenance(potential: Potential, settings: Mapping[str, object]) -> Provenance:
    described = potential.describe()
    identity = {key: described.pop(key) for key in IDENTITY_KEYS if key in described}
    if potential.precision is not None:
        described["precision"] = potential.precision
    return cast(Provenance, identity | {"settings": {**settings, **described}})


def moved(atoms: Atoms, positions: np.ndarray, cell: np.ndarray, info: dict[str, object]) -> Atoms:
    """As `Atoms.copy`, which takes ten times as long. Only `info` is not copied."""
    new = new_atoms(atoms.arrays["numbers"].copy(), positions.copy(), cell.copy(), atoms.pbc.copy(), info)
    if len(atoms.arrays) > len(new.arrays):
        new.arrays |= {name: array.copy() for name, array in atoms.arrays.items() if name not in new.arrays}
    if atoms.constraints:
        new.constraints = copy.deepcopy(atoms.constraints)
    new._celldisp = atoms.get_celldisp()
    return new


def snapshot(atoms: Atoms) -> Atoms:
    """A copy that later changes to a caller's `atoms` do not reach. Its labels are kept as input_*."""
    info = {key: v if isinstance(v, _IMMUTABLE) else copy.deepcopy(v) for key, v in atoms.info.items()}
    new = moved(atoms, atoms.positions, atoms.cell.array, info)
    labels = getattr(atoms.calc, "results", None)
    if labels:
        computed_for = getattr(atoms.calc, "atoms", None)
        if computed_for is None or _same_geometry(computed_for, atoms):  # structures may share a calculator
            attach_results(new, copy.deepcopy(dict(labels)))
    keep_input_results(new)
    return new


def _same_geometry(a: Atoms, b: Atoms) -> bool:
    pairs = ((a.numbers, b.numbers), (a.positions, b.positions), (a.cell.array, b.cell.array))
    return all(np.array_equal(*pair) for pair in pairs)


def _info(atoms: Atoms, labels: Mapping[str, object]) -> dict[str, object]:
    info = atoms.info.copy()
    for key in _REPLACED_KEYS.intersection(info):
        del info[key]
    if is_band_image(info):
        for key in BARRIER_KEYS:
            info.pop(key, None)
    info.update(labels)
    if "settings" in info:
        info["settings"] = dict(info["settings"])
    return info


def volumes(cells: np.ndarray) -> np.ndarray:
    """Of cells [..., 3, 3]."""
    return np.abs(np.linalg.det(cells))


def extents(cells: np.ndarray) -> np.ndarray:
    """The volumes; or where vectors are missing, the area or length that the others span."""
    missing = np.asarray(~cells.any(axis=-1))
    return np.sqrt(np.abs(np.linalg.det(cells @ cells.mT + missing[..., None] * np.eye(3))))


def stresses(cells: np.ndarray, virials: np.ndarray) -> np.ndarray:
    """In Voigt order, from [..., 3, 3]. Without a volume, stress is zero."""
    volume = volumes(cells)[..., None]
    return voigt.components(virials) / np.where(volume > 0, volume, np.inf)


def result(
    atoms: Atoms,
    labels: Mapping[str, object],
    positions: np.ndarray,
    cell: np.ndarray,
    numbers: dict[str, object],
) -> Atoms:
    """A copy of `atoms` at a new geometry, with `labels` in its info. Its calculator owns `numbers`."""
    new = moved(atoms, positions, cell, _info(atoms, labels))
    attach_results(new, numbers)
    return new


class _Failed(SinglePointCalculator):
    def check_state(self, atoms: Atoms, tol: float = 0.0) -> list[str]:
        """NaN holds for any geometry. ASE would take a NaN in the input for a change, and raise."""
        return []


def failure(atoms: Atoms, reason: str, origin: Provenance, calls: int = 0) -> Atoms:
    """The structure as it came in, with NaN for every result."""
    labels = {"status": "failed", "reason": reason, "force_calls": calls, "cell_relaxed": False, **origin}
    new = moved(atoms, atoms.positions, atoms.cell.array, _info(atoms, labels))
    forces = np.full((len(atoms), 3), np.nan)
    new.calc = _Failed(new, energy=np.nan, forces=forces, stress=np.full(6, np.nan))
    return new
