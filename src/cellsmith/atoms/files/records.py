"""A record is one result as an extxyz frame, at full precision. Every output is made from records."""

import json
import re
from functools import cache, lru_cache

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols

from cellsmith.atoms.files.fields import (
    ATOM_RESULTS,
    CELL_RESULTS,
    CHECKSUMS_KEY,
    RESULTS,
    UNSAVED_KEY,
    VERSION,
    VERSION_KEY,
    checksums,
    input_name,
    results_of,
    to_json,
)
from cellsmith.atoms.files.keyvalues import (
    FORMATTERS,
    LAYOUT_KEYS,
    format_numbers,
    format_value,
    number_rows,
    quote,
)
from cellsmith.atoms.files.xyz import EXTRA_KEY, Extra, parse_frame
from cellsmith.core import voigt

_RESERVED_COLUMNS = {"species", "symbols", "pos", "Z", "charge", "move_mask"}
_COLUMN_TYPES = {"f": "R", "i": "I", "u": "I", "b": "L", "U": "S", "O": "S"}
_NO_LATTICE = format_numbers(np.zeros(9))
_COLUMN_NAME = re.compile(r"[\w.-]+", re.ASCII)
_FULL_STRESS = voigt.PLACES.ravel()
_USUAL_RESULTS = frozenset(["energy", "forces", "stress"])
_INT32 = range(-(2**31), 2**31)  # ASE reads a column of whole numbers as these


def encode(atoms: Atoms) -> bytes:
    results = results_of(atoms)
    extra: Extra = {}
    columns = _columns(atoms, results.get("forces"), extra)
    other_pairs = [] if _USUAL_RESULTS.issuperset(results) else _place_other_results(atoms, columns)
    pairs = []
    lattice = format_numbers(atoms.cell.array)
    if lattice != _NO_LATTICE:
        pairs.append(f"Lattice={lattice}")
    pairs.append("Properties=species:S:1" + "".join([_property(*column) for column in columns.items()]))
    pairs += _info_pairs(atoms.info, extra)
    if "energy" in results:
        pairs.append(f"energy={float(results['energy'])!r}")
    if "stress" in results:
        stress = np.asarray(results["stress"], float)
        pairs.append(f"stress={format_numbers(stress[_FULL_STRESS] if stress.size == 6 else stress)}")
    pairs += other_pairs
    if extra:
        pairs.append(f"{EXTRA_KEY}={format_value(EXTRA_KEY, extra)}")
    pairs.append(f"{CHECKSUMS_KEY}={checksums(atoms)}")
    pairs.append(_ending(*atoms.pbc.tolist()))
    symbols = map(chemical_symbols.__getitem__, atoms.numbers.tolist())
    rows = list(map(" ".join, zip(symbols, *map(_row_texts, columns.values()), strict=True)))
    return "\n".join([str(len(rows)), " ".join(pairs), *rows, ""]).encode()


def decode(record: bytes) -> Atoms:
    return parse_frame(record.decode())


def _place_other_results(atoms: Atoms, columns: dict[str, np.ndarray]) -> list[str]:
    """An outside model's. Those of each atom join `columns`, and the others are returned as pairs."""
    pairs = []
    for name, value in results_of(atoms).items():
        if name in _USUAL_RESULTS or value is None:
            continue
        numbers = np.asarray(value, float)
        if name in ATOM_RESULTS and numbers.shape[:1] == (len(atoms),):
            columns[name] = numbers.reshape(len(atoms), -1) if numbers.ndim > 2 else numbers
        elif name in CELL_RESULTS:
            pairs.append(f"{name}={format_numbers(numbers) if numbers.ndim else repr(float(numbers))}")
    return pairs


@cache
def _ending(*pbc: bool) -> str:
    flags = " ".join("T" if flag else "F" for flag in pbc)
    return f'{VERSION_KEY}={VERSION} pbc="{flags}"'


def _info_pairs(info: dict[str, object], extra: Extra) -> list[str]:
    stale = {VERSION_KEY, CHECKSUMS_KEY}
    if VERSION_KEY in info and info.get("status") != "failed":
        stale.add("reason")
    pairs = []
    for name, value in info.items():
        if name in stale:
            continue
        formatter = FORMATTERS.get(type(value))
        if formatter and _is_ordinary(name):
            pairs.append(f"{name}={formatter(value)}")
            continue
        key = str(name)
        if _is_reserved(key):
            key = input_name(key, info)
        text = _info_text(key, value) if key.isprintable() else None
        if text is None:
            extra.setdefault("info", {})[key] = _as_json_holds(value)
        else:
            pairs.append(f"{quote(key)}={text}")
    return pairs


def _as_json_holds(value: object) -> object:
    return json.loads(to_json(value))


def _is_reserved(key: str) -> bool:
    return key in CELL_RESULTS or key in (EXTRA_KEY, "") or key.lower() in LAYOUT_KEYS


@lru_cache(maxsize=1024)
def _is_ordinary(name: object) -> bool:
    """Whether a key is written as it stands, and ASE treats its value as any other."""
    if not isinstance(name, str) or quote(name) != name:
        return False
    return not _is_reserved(name) and name.lower() not in ("virial", "uid")


def _info_text(key: str, value: object) -> str | None:
    if key == "virial":  # ASE insists on 9 numbers
        if isinstance(value, np.ndarray) and value.shape == (3, 3) and value.dtype.kind in "if":
            return format_numbers(value.T)
        return None
    if key.lower() == "uid":  # ASE takes it as it stands
        return quote(value) if isinstance(value, str) and value and value.isprintable() else None
    return format_value(key, value)


def _columns(atoms: Atoms, forces: np.ndarray | None, extra: Extra) -> dict[str, np.ndarray]:
    arrays = {"pos": atoms.positions}
    moves = _move_mask(atoms, extra) if atoms.constraints else None
    if moves is not None:
        arrays["move_mask"] = moves
    for name, array in atoms.arrays.items():
        if name in ("numbers", "positions"):
            continue
        name = input_name(name, atoms.arrays) if name in RESULTS else str(name)
        if _fits_columns(name, array, atoms.arrays):
            arrays[name] = array
        else:
            extra.setdefault("arrays", {})[name] = [_as_json_holds(value) for value in array]
    if forces is not None:
        arrays["forces"] = np.asarray(forces, float)
    return arrays


def _fits_columns(name: str, array: np.ndarray, others: dict[str, np.ndarray]) -> bool:
    stem = name.rstrip("0123456789")  # ASE calls the columns of "pos" pos0, pos1 and pos2
    stem_is_wide = stem in ("pos", "forces", "move_mask") or np.ndim(others.get(stem, 0)) > 1
    if (stem != name and stem_is_wide) or name in _RESERVED_COLUMNS or not _COLUMN_NAME.fullmatch(name):
        return False
    if not (array.ndim == 1 or (array.ndim == 2 and array.shape[1] > 1)):
        return False
    if array.dtype.kind in "iu":
        return array.size == 0 or (int(array.min()) in _INT32 and int(array.max()) in _INT32)
    if array.dtype.kind in "UO":
        return all(map(_is_one_word, array.flat))
    return array.dtype.kind in "fb" and array.itemsize <= 8


def _is_one_word(value: object) -> bool:
    return isinstance(value, str) and value.isprintable() and value.split() == [value]


def _property(name: str, array: np.ndarray) -> str:
    width = array.shape[1] if array.ndim == 2 else 1
    return f":{name}:{_COLUMN_TYPES[array.dtype.kind]}:{width}"


def _row_texts(array: np.ndarray) -> list[str]:
    """Each atom's part of its line."""
    if not len(array):
        return []
    table = array if array.ndim == 2 else array[:, None]
    if array.dtype.kind in "fiu":
        return number_rows(table)
    words = np.where(table, "T", "F") if array.dtype.kind == "b" else table
    return list(map(" ".join, words.tolist()))


def _move_mask(atoms: Atoms, extra: Extra) -> np.ndarray | None:
    """FixAtoms and FixCartesian as a column. Others go to `extra`, if they can be rebuilt from it."""
    from ase.constraints import FixAtoms, FixCartesian, dict2constraint

    moves = np.ones((len(atoms), 3), bool)
    unsaved = []
    for constraint in atoms.constraints:
        if isinstance(constraint, FixAtoms):
            moves[constraint.index] = False
        elif isinstance(constraint, FixCartesian):
            moves[constraint.index] &= ~constraint.mask
        else:
            try:
                stored = json.loads(to_json(constraint.todict()))
                dict2constraint(stored).adjust_forces(atoms, np.ones((len(atoms), 3)))  # as a database will
            except Exception:  # a user's own class, or one that holds a whole structure
                unsaved.append(type(constraint).__name__)
                extra.setdefault("info", {})[UNSAVED_KEY] = unsaved
            else:
                extra.setdefault("constraints", []).append(stored)
    if moves.all():
        return None
    return moves[:, 0] if (moves == moves[:, :1]).all() else moves
