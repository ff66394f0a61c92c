"""What every format shares: element names, fixed atoms, and which names are ours and which the user's."""

import json
import re
from collections.abc import Container, Iterable
from functools import lru_cache
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.data import atomic_numbers

from cellsmith.core.errors import InputError

VERSION_KEY = "cellsmith_format_version"
VERSION = 1

# ASE's readers take these names for a calculator's results.
CELL_RESULTS = frozenset(
    ["energy", "free_energy", "stress", "dipole", "magmom", "dielectric_tensor", "polarization"]
)
ATOM_RESULTS = frozenset(["forces", "energies", "stresses", "charges", "magmoms", "born_effective_charges"])
RUN_KEYS = frozenset(["status", "reason", "force_calls", "cell_relaxed", "model", "model_sha256", "settings"])


@lru_cache(maxsize=4096)
def element_number(name: str) -> int:
    """The element of Fe, FE, Fe1, Fe3+, Fe_pv, Fe/3a0f or D."""
    letters = re.split("[^A-Za-z]", name)[0].capitalize()
    number = 1 if letters in ("D", "T") else atomic_numbers.get(letters, 0)
    if not number:
        raise InputError(f"{name[:40]!r} is not an element")
    return number


def check_occupancies(occupancies: Iterable[float]) -> None:
    partial = [share for share in occupancies if abs(share - 1) > 1e-3]
    if partial:
        raise InputError(
            f"partial occupancies (min {min(partial):.3g}): make an ordered structure, with one atom a site"
        )


def fix_atoms(atoms: Atoms, fixed: np.ndarray, along_cell: bool = False) -> None:
    """Add the fewest constraints for flags [atoms, 3], along x, y, z or along the cell's vectors."""
    if not fixed.any():
        return
    from ase.constraints import FixAtoms, FixCartesian, FixScaled

    partly = FixScaled if along_cell else FixCartesian
    codes = fixed @ [1, 2, 4]
    for code in sorted(set(codes.tolist()) - {0}):
        indices = np.flatnonzero(codes == code)
        atoms.constraints.append(FixAtoms(indices) if code == 7 else partly(indices, fixed[indices[0]]))


def input_name(name: str, taken: Container[str]) -> str:
    """Where a user's value goes when a result needs its name."""
    name = f"input_{name}"
    return input_name(name, taken) if name in taken else name


def keep_input_results(atoms: Atoms) -> None:
    """Copy to input_* what a run would replace, such as a DFT energy, unless a run of ours made it."""
    if VERSION_KEY in atoms.info:
        return
    for name in sorted(RUN_KEYS.intersection(atoms.info)):
        atoms.info[input_name(name, atoms.info)] = atoms.info[name]
    for name, value in getattr(atoms.calc, "results", {}).items():
        per_atom = name in ATOM_RESULTS and np.shape(value)[:1] == (len(atoms),)
        home = atoms.arrays if per_atom else atoms.info
        home[input_name(name, home)] = value


def to_json(value: Any, **options: Any) -> str:
    """JSON for anything. What JSON cannot hold becomes text."""
    try:
        return json.dumps(value, default=_plain, **options)
    except (TypeError, ValueError, RecursionError):  # keys that are tuples, or a value that holds itself
        return json.dumps(str(value))


def numbers_as_array(value: Any) -> Any:
    """Undo what JSON did to an array of numbers, as ASE does."""
    if isinstance(value, list):
        try:
            array = np.array(value)
        except ValueError:
            return value
        return array if array.dtype.kind in "ifb" else value
    return value


def per_atom_array(values: list[Any]) -> np.ndarray:
    array = numbers_as_array(values)
    return array if isinstance(array, np.ndarray) else np.fromiter(values, object, len(values))


def pack_note(atoms: Atoms, **options: Any) -> str:
    """What a CIF or POSCAR file has no place for, as JSON."""
    energy = getattr(atoms.calc, "results", {}).get("energy")
    return to_json({"energy": energy, "pbc": atoms.pbc, "info": atoms.info}, **options)


def unpack_note(atoms: Atoms, text: str) -> None:
    try:
        note = json.loads(text)
    except ValueError:  # VASP cuts a title at 40 characters
        return
    atoms.info.update({key: numbers_as_array(value) for key, value in note["info"].items()})
    atoms.pbc = note["pbc"]
    if note["energy"] is not None:
        atoms.calc = SinglePointCalculator(atoms, energy=note["energy"])


def _plain(value: Any) -> Any:
    if isinstance(value, np.floating):
        return float(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if isinstance(value, Atoms):
        return value.todict()
    return value.symbol if type(value).__name__ == "Spacegroup" else str(value)
