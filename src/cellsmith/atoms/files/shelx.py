"""SHELX .res files, as structure searches write them, one structure or many in a row.

ASE reads the title. It would ignore symmetry and occupancies, and pass over atoms that it cannot parse.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import gemmi
import numpy as np
from ase import Atoms
from ase.io.res import Res

from cellsmith.atoms.files.elements import element_number
from cellsmith.atoms.files.fields import attach_results, check_occupancies
from cellsmith.atoms.files.frames import Frame
from cellsmith.atoms.files.streams import OpenInput, check_atom_count, pieces_of, rows_of
from cellsmith.atoms.files.symmetry import cell_of, expand, operation_of
from cellsmith.core.errors import InputError

_STRUCTURE = re.compile(r".*\n(?:(?!TITL).*\n)*+")
_CENTRINGS = "PIRFABC"  # by the size of LATT. It is positive where there is a centre of inversion
_INSTRUCTIONS = ("TITL", "CELL", "ZERR", "LATT", "SYMM", "SFAC", "UNIT", "REM", "END")


def frames(source: OpenInput) -> Iterator[Frame]:
    for piece in pieces_of(source.open_text(), _STRUCTURE):
        if re.search(r"(?m)^[ \t]*(TITL|CELL)", piece):
            yield partial(_read, piece)


def _read(text: str) -> Atoms:
    rows = rows_of(re.sub("!.*", "", text))
    given: dict[str, list[list[str]]] = {name: [] for name in _INSTRUCTIONS}
    sites = []
    for row in rows:
        if row[0] in given:
            given[row[0]].append(row[1:])
        elif not row[0].startswith("#"):
            sites.append(row)
    if any(row[0] in ("FVAR", "HKLF") for row in rows):
        raise InputError("this is a refinement, with restraints and coded occupancies; give its CIF")
    if len(given["CELL"]) != 1 or len(given["CELL"][0]) != 7:
        raise InputError("there must be one CELL line, with a wavelength, three lengths and three angles")
    cell = cell_of([float(word) for word in given["CELL"][0][1:]])
    species = [element_number(name.capitalize()) for row in given["SFAC"] for name in row]
    check_atom_count(len(sites))
    for site in sites:
        if len(site) < 5 or not site[1].isdigit() or not 0 < int(site[1]) <= len(species):
            raise InputError(f"{' '.join(site)[:60]!r} is no atom: a name, a number in SFAC and a position")
    if not given["END"]:
        raise InputError("the structure has no END line, so atoms may be missing")
    check_occupancies(float(site[5]) % 10 for site in sites if len(site) > 5)  # 10 is added to fix a value
    numbers = np.array([_element(site[0], species[int(site[1]) - 1]) for site in sites])
    scaled = np.array([site[2:5] for site in sites], float)
    operations = _operations(given["LATT"], given["SYMM"])
    if len(operations) > 1:
        atoms, _ = expand(numbers, scaled, cell, operations)
    else:
        atoms = Atoms(numbers=numbers, scaled_positions=scaled, cell=cell, pbc=True)
    if given["TITL"]:
        _read_title(atoms, text.partition("\n")[0])
    return atoms


def _read_title(atoms: Atoms, title: str) -> None:
    with suppress(ValueError, IndexError):  # a title in prose
        atoms.info = Res.parse_title(title)
    if "energy" in atoms.info:
        attach_results(atoms, {"energy": atoms.info.pop("energy")})


def _element(label: str, number: int) -> int:
    if label.istitle() and label.isalpha() and gemmi.Element(label).atomic_number not in (0, number):
        raise InputError(f"the atom {label} points to {gemmi.Element(number).name} in SFAC")
    return number


def _operations(lattices: list[list[str]], symmetries: list[list[str]]) -> list[gemmi.Op]:
    if not lattices:
        raise InputError("there is no LATT line; write LATT -1 if every atom is listed")
    lattice = int(lattices[0][0])
    if not 1 <= abs(lattice) <= len(_CENTRINGS):
        raise InputError(f"LATT {lattice} is no lattice type")
    inversion = "-" if lattice > 0 else ""
    centring = gemmi.symops_from_hall(f"{inversion}{_CENTRINGS[abs(lattice) - 1]} 1")
    listed = [gemmi.Op("x,y,z"), *(operation_of("".join(words)) for words in symmetries)]
    return [outer * inner for outer in centring for inner in listed]
