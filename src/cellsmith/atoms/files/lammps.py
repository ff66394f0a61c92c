"""LAMMPS data files. The elements and the atom style are settled here, and ASE parses box and atoms."""

import io
import re
from collections.abc import Iterator
from functools import partial

import numpy as np
from ase import Atoms
from ase.data import atomic_masses, atomic_numbers
from ase.io.lammpsdata import read_lammps_data

from cellsmith.atoms.files.elements import HOW_TO_NAME_TYPES, number_of_mass, numbers_of_types
from cellsmith.atoms.files.frames import Frame
from cellsmith.atoms.files.streams import Source, check_atom_count
from cellsmith.core.errors import InputError

_TYPE_COLUMN = {"atomic": 1, "charge": 1, "full": 2, "molecular": 2, "bond": 2, "angle": 2}
Section = list[tuple[str, str]]  # each line's text and comment, the heading first


def frames(source: Source) -> Iterator[Frame]:
    yield partial(_read, source.read_text(), source.types)


def check_units(units: str) -> None:
    if units not in ("metal", "real"):
        raise InputError(f"the file is in LAMMPS's {units} units; only metal and real (angstrom) are read")


def _read(content: str, given: tuple[int, ...]) -> Atoms:
    title, _, text = content.partition("\n")
    if units := re.search(r"units = (\w+)", title):
        check_units(units[1])
    if not (announced := re.search(r"(?m)^[ \t]*(\d+)\s+atoms\b", text)):
        raise InputError("not a LAMMPS data file: no line below the title gives the number of atoms")
    check_atom_count(count := int(announced[1]))
    sections = _sections(text)
    (_, comment), *lines = sections.get("Atoms", [("", "")])
    if len(lines) != count:
        raise InputError(f"the header announces {count} atoms and the Atoms section has {len(lines)}")
    header = "\n".join(line for line, _ in sections[""])
    if not all(f"{axis}lo {axis}hi" in header or "avec" in header for axis in "xyz"):
        raise InputError("the header does not give the box (xlo xhi, ylo yhi, zlo zhi)")
    rows = [line.split() for line, _ in lines]
    style = _style(comment, rows, header)
    labels = dict(line.split()[:2] for line, _ in sections.get("Atom Type Labels", [])[1:])
    types = {label: number for number, label in labels.items()}
    for row in rows:
        row[_TYPE_COLUMN[style]] = types.get(row[_TYPE_COLUMN[style]], row[_TYPE_COLUMN[style]])
    used = sorted({row[_TYPE_COLUMN[style]] for row in rows})
    if not all(kind.isdigit() for kind in used):
        raise InputError("an atom's type is neither a number nor one of the Atom Type Labels")
    kinds = list(map(int, used))
    numbers = (
        numbers_of_types(kinds, given).tolist() if given else _elements(used, labels, sections["Masses"])
    )
    elements = dict(zip(kinds, numbers, strict=True))
    clean = "\n".join(["", header, "Atoms", "", *map(" ".join, rows)])
    atoms = read_lammps_data(io.StringIO(clean), Z_of_type=elements, atom_style=style)
    atoms.info = {"comment": title.strip()} if title.strip() else {}
    return atoms


def _sections(text: str) -> dict[str, Section]:
    sections: dict[str, Section] = {"": [], "Masses": []}
    section = sections[""]
    for line in io.StringIO(text):
        content, _, comment = line.partition("#")
        content = " ".join(content.split())
        if re.fullmatch(r"[A-Z][A-Za-z]+(13)?( [A-Z][a-z]+)*", content):
            if content == "Atoms" and content in sections:
                raise InputError("the file has several Atoms sections, and a data file holds one structure")
            section = sections[content] = []
        if content:
            section.append((content, comment.strip()))
    return sections


def _style(comment: str, rows: list[list[str]], header: str) -> str:
    if (named := re.split(r"[\s/]", comment)[0]) in _TYPE_COLUMN:
        return named
    width = len(rows[0])
    if named in ("sphere", "spin", "dipole", "ellipsoid", "hybrid", "electron") or not 5 <= width <= 10:
        raise InputError(f"unsupported atom style; these are read: {', '.join(_TYPE_COLUMN)}")
    if width not in (6, 9):
        return "atomic" if width in (5, 8) else "full"
    kinds = int(match[1]) if (match := re.search(r"(\d+) atom types", header)) else len(rows)
    styles = [
        style
        for style in ("charge", "molecular")
        if all(
            row[_TYPE_COLUMN[style]].isdigit() and 0 < int(row[_TYPE_COLUMN[style]]) <= kinds for row in rows
        )
    ]
    if len(styles) != 1:
        raise InputError("the atom style is unclear: write 'Atoms # charge' or 'Atoms # molecular'")
    return styles[0]


def _elements(used: list[str], labels: dict[str, str], section: Section) -> list[int]:
    types = {label: number for number, label in labels.items()}
    masses = {}
    for line, comment in section[1:]:
        kind, mass = line.split()[:2]
        masses[types.get(kind, kind)] = float(mass), comment
    if {mass for mass, _ in masses.values()} == {1.0}:  # placeholders, not hydrogen
        masses = {kind: (np.nan, comment) for kind, (_, comment) in masses.items()}
    return [_element(kind, labels.get(kind, ""), *masses.get(kind, (np.nan, ""))) for kind in used]


def _element(kind: str, label: str, mass: float, comment: str) -> int:
    """From a label or comment that is an element, else from the mass."""
    for name in (label, *comment.split()[:1]):
        number = atomic_numbers.get(name, 0)
        if number and not abs(atomic_masses[number] - mass) > max(2.1, 0.05 * mass):
            return number
    if weighed := number_of_mass(mass):
        return weighed
    cause = "has no mass" if np.isnan(mass) else f"has the mass {mass:g}, which marks no one element"
    raise InputError(f"atom type {kind} {cause}; {HOW_TO_NAME_TYPES}")
