"""Read xyz and extended xyz, a frame at a time.

ASE's reader indexes the whole file first, stops at the first blank line or bad frame, and takes longer
to import than most jobs take to read. Here NumPy parses the columns, and the tests compare with ASE.
"""

import re
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

from cellsmith.atoms.files.fields import (
    ATOM_RESULTS,
    CELL_RESULTS,
    element_number,
    fix_atoms,
    numbers_as_array,
    per_atom_array,
)
from cellsmith.atoms.files.frames import Frame, failing
from cellsmith.atoms.files.keyvalues import parse_line
from cellsmith.atoms.files.streams import MAX_ATOMS, MAX_BYTES, MAX_LINE, check_atom_count, open_text
from cellsmith.core.errors import InputError

EXTRA_KEY = "cellsmith_extra"  # the info, arrays and constraints that extxyz has no place for
COUNT_LINE = re.compile(r"\s*\d{1,18}\s*")
_ATOM_LINE = re.compile(r"\s*\S+(\s+[-+]?[\d.]\S*){3}")
_COLUMN_TYPES = {"R": "f8", "I": "i8", "S": "O", "L": "U5"}


def frames(path: Path) -> Iterator[Frame]:
    with open_text(path) as text:
        for number, lines in _split(text):
            if lines and COUNT_LINE.fullmatch(lines[0]):
                yield partial(parse_frame, lines)
            else:
                yield failing(f"line {number}: expected a number of atoms, got {lines[0].strip()[:40]!r}")


def parse_frame(lines: list[str]) -> Atoms:
    """From a frame's lines, its count first."""
    count = int(lines[0])
    check_atom_count(count)
    rows = lines[2:]
    vectors: list[list[str]] = []
    while rows and rows[-1].lstrip().startswith("VEC"):
        vectors.insert(0, rows.pop().split()[1:4])
    if len(rows) != count:
        raise InputError(f"the frame announces {count} atoms and has {len(rows)}")
    info = parse_line(lines[1])
    spelled = {key.lower(): key for key in info}
    properties, lattice, pbc = (
        info.pop(name if name in info else spelled.get(name.lower(), name), None)
        for name in ("Properties", "Lattice", "pbc")
    )
    columns = _columns(rows, properties)
    atoms = Atoms(numbers=_numbers(columns), positions=columns.pop("pos"))
    _set_cell(atoms, lattice, pbc, vectors)
    if "move_mask" in columns:
        moves = columns.pop("move_mask").astype(bool).reshape(count, -1)
        fix_atoms(atoms, np.broadcast_to(~moves, (count, 3)))
    results = _take_results(info, columns)
    atoms.arrays.update(columns)
    atoms.info = info
    _restore_extra(atoms)
    if results:
        atoms.calc = SinglePointCalculator(atoms, **results)
    return atoms


def _split(text: IO[str]) -> Iterator[tuple[int, list[str]]]:
    """Each frame's first line number and lines. A count line starts a frame, so a bad one spoils no other."""
    lines: list[str] = []
    start = size = wanted = 0
    for number, line in enumerate(iter(partial(text.readline, MAX_LINE), ""), 1):
        size += len(line)
        if len(line) >= MAX_LINE or size > MAX_BYTES or number - start > 2 * MAX_ATOMS:
            raise InputError(
                f"line {number}: past the limit of {MAX_LINE >> 20} MiB a line, "
                f"or {MAX_ATOMS:,} atoms or {MAX_BYTES >> 20} MiB a frame"
            )
        if len(lines) == 1 and wanted:  # the comment may hold anything
            lines.append(line)
        elif COUNT_LINE.fullmatch(line):
            if lines:
                yield start, lines
            lines, start, size, wanted = [line], number, 0, int(line) + 2
            if wanted > MAX_ATOMS + 2:  # refused by its count alone
                wanted = 0
        elif line.isspace() or (lines and not wanted):
            continue
        elif len(lines) < wanted or (wanted and _ATOM_LINE.match(line)):
            lines.append(line)
        elif not line.lstrip().startswith("#"):
            if lines:
                yield start, lines
            lines, start, size, wanted = [line], number, 0, 0
    if lines:
        yield start, lines


@lru_cache(maxsize=64)
def _row_type(properties: str) -> np.dtype:
    fields = properties.split(":")
    try:
        columns = list(zip(fields[::3], fields[1::3], map(int, fields[2::3]), strict=True))
        if sum(width for _, _, width in columns) > 100_000:
            raise InputError("too many columns")
        row = np.dtype([(n, _COLUMN_TYPES[t.upper()], (w,) if w > 1 else ()) for n, t, w in columns])
    except (KeyError, ValueError):
        raise InputError(f"Properties={properties[:200]} is not a list of name:type:columns") from None
    if ("pos", 3) not in ((name, width) for name, _, width in columns):
        raise InputError("Properties has no pos:R:3")
    return row


def _columns(rows: list[str], properties: Any) -> dict[str, np.ndarray]:
    row_type = _row_type(str(properties or "species:S:1:pos:R:3"))
    wanted = None if properties else range(4)
    try:
        table = np.loadtxt(rows, row_type, comments=None, usecols=wanted, ndmin=1)
    except ValueError as error:
        raise InputError(f"bad atom line: {str(error).partition('; use')[0]}") from None
    columns = {name: table[name].copy() for name in row_type.names or ()}
    for name, column in columns.items():
        if column.dtype.kind == "U":
            columns[name] = _flags(column, name)
    return columns


def _flags(words: np.ndarray, name: str) -> np.ndarray:
    meaning = {"t": True, "true": True, "1": True, "f": False, "false": False, "0": False}
    try:
        return np.array([meaning[str(word).lower()] for word in words.ravel().tolist()]).reshape(words.shape)
    except KeyError as error:
        raise InputError(f"{name} holds {error}, not T or F") from None


def _numbers(columns: dict[str, np.ndarray]) -> Any:
    species = columns.pop("species", None)
    if "Z" in columns:
        return columns.pop("Z")
    if species is None:
        raise InputError("Properties has neither species nor Z, so the elements are unknown")
    return [int(name) if name.isdigit() else element_number(name) for name in map(str, species.tolist())]


def _set_cell(atoms: Atoms, lattice: Any, pbc: Any, vectors: list[list[str]]) -> None:
    if vectors:
        atoms.cell[: len(vectors)] = np.array(vectors, float)
        atoms.pbc[: len(vectors)] = True
    if lattice is not None:
        if not isinstance(lattice, np.ndarray) or lattice.size != 9:
            raise InputError(f"Lattice must be 9 numbers in quotes, not {str(lattice)[:100]}")
        atoms.cell[:] = lattice.reshape(3, 3)
        atoms.pbc[:] = True
    if pbc is not None:
        flags = _flags(np.array(pbc.split() if isinstance(pbc, str) else pbc), "pbc")
        if flags.size not in (1, 3):
            raise InputError('pbc must be three flags, such as "T T F"')
        atoms.pbc[:] = flags


def _take_results(info: dict[str, Any], columns: dict[str, np.ndarray]) -> dict[str, Any]:
    if "charge" in columns and "charges" not in columns:
        columns["charges"] = columns.pop("charge")
    for name in ("stress", "virial"):
        if getattr(info.get(name), "shape", None) == (9,):
            info[name] = info[name].reshape(3, 3).T
    if getattr(info.get("stress"), "shape", None) == (3, 3):
        info["stress"] = info["stress"][[0, 1, 2, 1, 0, 0], [0, 1, 2, 2, 2, 1]]
    results = {n: columns.pop(n) for n in list(columns) if n in ATOM_RESULTS and columns[n].dtype == float}
    numeric = (int, float, np.ndarray)
    return results | {n: info.pop(n) for n in list(info) if n in CELL_RESULTS and type(info[n]) in numeric}


def _restore_extra(atoms: Atoms) -> None:
    extra = atoms.info.pop(EXTRA_KEY, {})
    atoms.info.update({key: numbers_as_array(value) for key, value in extra.get("info", {}).items()})
    for name, values in extra.get("arrays", {}).items():
        atoms.new_array(name, per_atom_array(values))
    for stored in extra.get("constraints", ()):
        from ase.constraints import dict2constraint

        atoms.constraints.append(dict2constraint(stored))
