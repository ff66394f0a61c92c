"""LAMMPS's text dumps, a frame at a time. ASE parses each, and the elements are settled here."""

import re
from collections.abc import Iterator
from functools import partial

import numpy as np
from ase import Atoms

from cellsmith.atoms.files.elements import (
    HOW_TO_NAME_TYPES,
    number_of_mass,
    numbers_of_names,
    numbers_of_types,
)
from cellsmith.atoms.files.fields import add_velocities, attach_results, results_of
from cellsmith.atoms.files.frames import Frame
from cellsmith.atoms.files.general import read_piece
from cellsmith.atoms.files.lammps import velocity_unit
from cellsmith.atoms.files.streams import OpenInput, check_atom_count, pieces_of, rows_of
from cellsmith.core.errors import InputError

_FRAME = re.compile(r".*\n(?:(?!ITEM: TIMESTEP).*\n)*+")
_ATOMS = re.compile(r"(?m)^ITEM: ATOMS(.*)\n((?:(?!ITEM:).*\n)*+)")
_NAMING = ("element", "mass", "type", "typelabel")
_VELOCITIES = ("vx", "vy", "vz")  # which ASE would take for A/ps in any file


def frames(source: OpenInput) -> Iterator[Frame]:
    unit = None  # of velocities; a file states it once at most
    for piece in pieces_of(source.open_text(), _FRAME):
        units = re.search(r"ITEM: UNITS\s+(\w+)", piece)
        if units:
            unit = velocity_unit(units[1])
        if "ITEM: TIMESTEP" in piece:
            yield partial(_read, piece, source.types, unit)


def _read(text: str, types: tuple[int, ...], unit: float | None) -> Atoms:
    announced = re.search(r"ITEM: NUMBER OF ATOMS\s+(\d+)", text)
    section = _ATOMS.search(text)
    if announced is None or section is None:
        raise InputError("the frame lacks ITEM: NUMBER OF ATOMS or ITEM: ATOMS")
    if not re.search(r"ITEM: BOX BOUNDS.*( (pp|[fsm]{2})){3}\s", text):
        raise InputError("ITEM: BOX BOUNDS does not say which axes are periodic, as in 'pp pp ff'")
    count = int(announced[1])
    check_atom_count(count)
    names = section[1].split()
    rows = rows_of(section[2])
    if len(rows) != count:
        raise InputError(f"the frame announces {count} atoms and has {len(rows)}")
    if any(len(row) != len(names) for row in rows):
        raise InputError(f"an atom's line does not have the {len(names)} columns of ITEM: ATOMS")
    if "id" in names:
        rows.sort(key=lambda row: int(row[names.index("id")]))
    columns = dict(zip(names, zip(*rows, strict=True), strict=True))
    atoms = _geometry(text[: section.start()], columns, count)
    atoms.numbers = _numbers(columns, atoms.positions, types)
    if "type" in columns and columns["type"][0].isdigit():
        atoms.arrays["type"] = np.array(columns["type"], int)
    if columns.keys() >= set(_VELOCITIES):
        add_velocities(atoms, np.array([columns[name] for name in _VELOCITIES], float).T.copy(), unit)
    forces = results_of(atoms).get("forces")
    atoms.calc = None
    if forces is not None:  # without the energy of 0 that ASE makes up
        attach_results(atoms, {"forces": forces})
    return atoms


def _geometry(header: str, columns: dict[str, tuple[str, ...]], count: int) -> Atoms:
    """ASE gets no column from which it would guess an element."""
    if not any(f"x{kind}" in columns for kind in ("", "s", "u", "su")):
        raise InputError("the dump has no positions: no columns x, xs, xu or xsu")
    given = {name: words for name, words in columns.items() if name not in _NAMING + _VELOCITIES}
    given["element"] = ("X",) * count
    rows = "\n".join(map(" ".join, zip(*given.values(), strict=True)))
    return read_piece(f"{header}ITEM: ATOMS {' '.join(given)}\n{rows}\n", "lammps-dump-text")


def _numbers(
    columns: dict[str, tuple[str, ...]], positions: np.ndarray, types: tuple[int, ...]
) -> np.ndarray:
    kinds = columns.get("type", ())
    is_numbered = bool(kinds) and kinds[0].isdigit()
    if types and is_numbered:
        return numbers_of_types(np.array(kinds, int), types)
    labels = () if is_numbered else kinds
    names = columns.get("element") or columns.get("typelabel") or labels
    if set(names) == {"C"} and len(set(kinds)) > 1:  # what LAMMPS writes without dump_modify element
        raise InputError(f"atoms of every type are called C, which is LAMMPS's default; {HOW_TO_NAME_TYPES}")
    if names:
        return numbers_of_names(names, positions)
    elements = {mass: number_of_mass(float(mass)) for mass in set(columns.get("mass", ()))}
    are_placeholders = {float(mass) for mass in elements} == {1.0}
    if elements and all(elements.values()) and not are_placeholders:
        return np.array([elements[mass] for mass in columns["mass"]])
    if not kinds:
        raise InputError("the dump names no elements: it has no column element or type")
    return numbers_of_types(np.array(kinds, int), types)
