"""PDB files, a model at a time. ASE parses each, but would guess elements and ignore symmetry."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, pairwise

from ase import Atoms

from cellsmith.atoms.files.elements import element_number, numbers_of_names
from cellsmith.atoms.files.fields import check_occupancies
from cellsmith.atoms.files.frames import Frame, failing
from cellsmith.atoms.files.general import read_piece
from cellsmith.atoms.files.streams import OpenInput, check_atom_count, pieces_of
from cellsmith.core.errors import InputError

_MODEL = re.compile(r".*\n(?:(?!END|MODEL).*\n)*+")
_SHIFTED = re.compile(r"(?m)^[^A-Z\n]++(ATOM |HETATM|CRYST1)")
_NO_CELL = re.compile(r"CRYST1(\s+[01]\.0+){3}\s")  # how the format says that there is none
# Many programs write a lone structure without END. An entry of the PDB, a model or a later frame has one.
_PROMISE_AN_END = ("HEADER", "MODEL", "END")
_SPACE_GROUP = slice(55, 66)  # of CRYST1
_ALTERNATE_LOCATION = slice(16, 17)  # of an atom
_ELEMENT = slice(76, 78)


def frames(source: OpenInput) -> Iterator[Frame]:
    box = ""  # holds until the next one
    pieces = pieces_of(source.open_text(), _MODEL)
    for piece, following in pairwise(chain(pieces, [""])):
        boxes = re.findall(r"(?m)^CRYST1.*", piece)
        if boxes:
            box = "" if _NO_CELL.match(boxes[-1]) else boxes[-1]
        lines = re.findall(r"(?m)^(?:ATOM|HETATM).*", piece)
        shifted = _SHIFTED.search(piece)
        if shifted:
            yield failing(f"a line of {shifted[1].strip()} does not start in column 1")
        elif lines and not following and piece.startswith(_PROMISE_AN_END):
            yield failing("no END or ENDMDL follows the last atom, so the file may be cut short")
        elif lines:
            yield partial(_read, box, lines)


def _read(box: str, lines: list[str]) -> Atoms:
    check_atom_count(len(lines))
    group = box[_SPACE_GROUP].strip()
    if group.replace(" ", "") not in ("", "P1"):
        raise InputError(
            f"the file lists only the asymmetric unit of {group}; give its CIF, or the cell in P 1"
        )
    if len({line[_ALTERNATE_LOCATION] for line in lines} - {" "}) > 1:
        raise InputError("some atoms have alternate locations: keep one of each")
    unnamed = [line[: _ELEMENT.start].ljust(_ELEMENT.start) + " X" for line in lines]
    atoms = read_piece("\n".join([box, *unnamed, ""]), "proteindatabank")
    if "occupancy" in atoms.arrays:  # many programs write 0 for all
        check_occupancies(share for share in atoms.arrays["occupancy"] if share)
    symbols = [line[_ELEMENT].strip() for line in lines]
    if all(symbol.isalpha() for symbol in symbols):
        atoms.numbers = [element_number(symbol.capitalize()) for symbol in symbols]
        return atoms
    try:
        atoms.numbers = numbers_of_names(atoms.arrays["atomtypes"].tolist(), atoms.positions)
    except InputError as error:
        raise InputError(f"columns 77 and 78 give no element, and {error}") from None
    return atoms
