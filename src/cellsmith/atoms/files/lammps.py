"""LAMMPS data files. The elements and the atom style are settled here, and ASE parses box and atoms."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers
from ase.io.lammpsdata import read_lammps_data
from ase.units import fs

from cellsmith.atoms.files.elements import (
    HOW_TO_NAME_TYPES,
    is_other_mass,
    keep_isotope,
    number_of_mass,
    numbers_of_types,
)
from cellsmith.atoms.files.fields import add_velocities
from cellsmith.atoms.files.frames import Frame
from cellsmith.atoms.files.streams import OpenInput, check_atom_count
from cellsmith.core.errors import InputError

_TYPE_COLUMN = {"atomic": 1, "charge": 1, "full": 2, "molecular": 2, "bond": 2, "angle": 2}
# By the columns of an atom, without and with its three image flags.
_STYLES_BY_WIDTH = {5: "atomic", 8: "atomic", 7: "full", 10: "full"}
_CHARGE_OR_MOLECULAR = (6, 9)
_OTHER_STYLES = ("sphere", "spin", "dipole", "ellipsoid", "hybrid", "electron")
_VELOCITY_UNITS = {"metal": 1e-3 / fs, "real": 1 / fs}  # A/ps and A/fs


class _Line(NamedTuple):
    text: str
    comment: str


@dataclass
class _Section:
    comment: str = ""  # of the heading
    lines: list[_Line] = field(default_factory=list)


def frames(source: OpenInput) -> Iterator[Frame]:
    yield partial(_read, source.read_text(), source.types)


def velocity_unit(units: str) -> float:
    if units not in _VELOCITY_UNITS:
        raise InputError(f"the file is in LAMMPS's {units} units; only metal and real (angstrom) are read")
    return _VELOCITY_UNITS[units]


def _read(content: str, given: tuple[int, ...]) -> Atoms:
    title, _, text = content.partition("\n")
    units = re.search(r"units = (\w+)", title)
    unit = velocity_unit(units[1]) if units else None
    count = _atom_count(text)
    sections = _sections(text)
    rows = [line.text.split() for line in sections["Atoms"].lines]
    if len(rows) != count:
        raise InputError(f"the header announces {count} atoms and the Atoms section has {len(rows)}")
    header = "\n".join(line.text for line in sections[""].lines)
    if not all(f"{axis}lo {axis}hi" in header or "avec" in header for axis in "xyz"):
        raise InputError("the header does not give the box (xlo xhi, ylo yhi, zlo zhi)")
    style = _style(sections["Atoms"].comment, rows, header)
    elements, masses = _settle_types(rows, _TYPE_COLUMN[style], sections, given)
    clean = "\n".join(["", header, "Atoms", "", *map(" ".join, rows)])
    atoms = read_lammps_data(io.StringIO(clean), Z_of_type=elements, atom_style=style)
    for kind, mass in masses.items():
        keep_isotope(atoms, atoms.arrays["type"] == kind, mass)
    if sections["Velocities"].lines:
        add_velocities(atoms, _velocities(sections["Velocities"], atoms.arrays["id"]), unit)
    atoms.info = {"comment": title.strip()} if title.strip() else {}
    return atoms


def _velocities(section: _Section, ids: np.ndarray) -> np.ndarray:
    by_id = {words[0]: words[1:] for words in (line.text.split() for line in section.lines)}
    try:
        return np.array([by_id[str(number)] for number in ids.tolist()], float).reshape(len(ids), 3)
    except (KeyError, ValueError):
        raise InputError("the Velocities section must have an id and three numbers for each atom") from None


def _atom_count(text: str) -> int:
    announced = re.search(r"(?m)^[ \t]*(\d+)\s+atoms\b", text)
    if not announced:
        raise InputError("not a LAMMPS data file: no line below the title gives the number of atoms")
    check_atom_count(int(announced[1]))
    return int(announced[1])


def _sections(text: str) -> dict[str, _Section]:
    """By heading. The header has none, and an absent section is empty."""
    sections: dict[str, _Section] = defaultdict(_Section)
    section = sections[""]
    for line in io.StringIO(text):
        content, _, comment = line.partition("#")
        content = " ".join(content.split())
        if re.fullmatch(r"[A-Z][A-Za-z]+(13)?( [A-Z][a-z]+)*", content):
            if content == "Atoms" and content in sections:
                raise InputError("the file has several Atoms sections, and a data file holds one structure")
            section = _Section(comment.strip())
            sections[content] = section
        elif content:
            section.lines.append(_Line(content, comment.strip()))
    return sections


def _style(comment: str, rows: list[list[str]], header: str) -> str:
    named = re.split(r"[\s/]", comment)[0]
    if named in _TYPE_COLUMN:
        return named
    width = len(rows[0])
    if named in _OTHER_STYLES or width not in (*_STYLES_BY_WIDTH, *_CHARGE_OR_MOLECULAR):
        raise InputError(f"unsupported atom style; these are read: {', '.join(_TYPE_COLUMN)}")
    if width in _STYLES_BY_WIDTH:
        return _STYLES_BY_WIDTH[width]
    announced = re.search(r"(\d+) atom types", header)
    kinds = int(announced[1]) if announced else len(rows)
    styles = [style for style in ("charge", "molecular") if _holds_types(rows, _TYPE_COLUMN[style], kinds)]
    if len(styles) != 1:
        raise InputError("the atom style is unclear: write 'Atoms # charge' or 'Atoms # molecular'")
    return styles[0]


def _holds_types(rows: list[list[str]], column: int, kinds: int) -> bool:
    return all(row[column].isdigit() and 0 < int(row[column]) <= kinds for row in rows)


def _settle_types(
    rows: list[list[str]], column: int, sections: dict[str, _Section], given: tuple[int, ...]
) -> tuple[dict[int, int], dict[int, float]]:
    """Put numbers for the labels in `column`, and return each type's element, and its mass if given."""
    labels = dict(line.text.split()[:2] for line in sections["Atom Type Labels"].lines)
    labelled = {label: kind for kind, label in labels.items()}
    for row in rows:
        row[column] = labelled.get(row[column], row[column])
    used = sorted({row[column] for row in rows})
    if not all(kind.isdigit() for kind in used):
        raise InputError("an atom's type is neither a number nor one of the Atom Type Labels")
    kinds = list(map(int, used))
    masses = {}
    comments = {}
    for line in sections["Masses"].lines:
        name, mass = line.text.split()[:2]
        kind = labelled.get(name, name)
        masses[kind] = float(mass)
        comments[kind] = line.comment
    if set(masses.values()) == {1.0}:  # placeholders, not hydrogen
        masses.clear()
    if given:
        numbers = numbers_of_types(kinds, given).tolist()
    else:
        numbers = [
            _element(kind, labels.get(kind, ""), masses.get(kind, np.nan), comments.get(kind, ""))
            for kind in used
        ]
    return dict(zip(kinds, numbers, strict=True)), {
        int(kind): masses[kind] for kind in used if kind in masses
    }


def _element(kind: str, label: str, mass: float, comment: str) -> int:
    """From a label or comment that is an element, else from the mass."""
    for name in (label, *comment.split()[:1]):
        number = atomic_numbers.get(name, 0)
        if number and not is_other_mass(number, mass):
            return number
    weighed = number_of_mass(mass)
    if weighed:
        return weighed
    cause = "has no mass" if np.isnan(mass) else f"has the mass {mass:g}, which marks no one element"
    raise InputError(f"atom type {kind} {cause}; {HOW_TO_NAME_TYPES}")
