"""Read xyz and extended xyz, a frame at a time.

ASE's reader indexes the whole file first, stops at the first blank line or bad frame, and takes longer
to import than most jobs take to read. On a GPU this reader sets the pace. The tests compare it with ASE's.
"""

import re
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import NamedTuple, TypedDict

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols

from cellsmith.atoms.files.elements import keep_deuterium, numbers_of_names, numbers_of_types
from cellsmith.atoms.files.fields import (
    ATOM_RESULTS,
    CELL_RESULTS,
    VERSION_KEY,
    attach_results,
    fix_atoms,
    new_atoms,
    numbers_as_array,
    per_atom_array,
    vouch_for_version_1,
)
from cellsmith.atoms.files.frames import Frame, failing
from cellsmith.atoms.files.keyvalues import parse_line
from cellsmith.atoms.files.streams import OpenInput, check_atom_count, pieces_of, rows_of
from cellsmith.core import voigt
from cellsmith.core.errors import InputError

EXTRA_KEY = "cellsmith_extra"  # the info, arrays and constraints that extxyz has no place for
_COUNT = r"[ \t]*+\d{1,18}+[ \t]*+\n"
# From one count line to the next, so that a bad frame spoils no other. The comment may hold anything.
_PIECE = re.compile(rf"(?:{_COUNT}(?:.*+\n)?+|.*+\n)(?:(?!{_COUNT}).*+\n)*+")
_COUNT_LINE = re.compile(_COUNT)
_CONTENT = re.compile(r"(?m)^[^\S\n]*+[^#\s].*+\n")  # neither blank nor a comment
_ATOM_LINE = re.compile(r"\s*\S+(\s+[-+]?[\d.]\S*){3}")
_PLAIN = "species:S:1:pos:R:3"
_MOST_COLUMNS = 100_000  # far more than any descriptor has
_FLAGS = {"t": True, "true": True, "1": True, "f": False, "false": False, "0": False}
_BRACKETS = str.maketrans("\"'[]{},", "       ")
_AS_VERSION_1_WROTE_IT = f' {VERSION_KEY}=1 pbc="'  # ASE puts the energy between the two
_ENDING_LENGTH = 50  # of the comment line, in which that stands


class Extra(TypedDict, total=False):
    """The JSON under `EXTRA_KEY`."""

    info: dict[str, object]
    arrays: dict[str, list[object]]
    constraints: list[dict[str, object]]


class _Column(NamedTuple):
    name: str
    kind: str  # R, I, S or L
    start: int
    width: int


def frames(source: OpenInput) -> Iterator[Frame]:
    line = 1
    for piece in pieces_of(source.open_text(), _PIECE):
        lines = piece.count("\n")
        count = _COUNT_LINE.match(piece)
        if count and lines == int(count[0]) + 2:
            yield partial(parse_frame, piece, source.types)
        else:
            yield from _untidy_frames(piece, line, source.types)
        line += lines


def _untidy_frames(piece: str, line: int, types: tuple[int, ...]) -> Iterator[Frame]:
    """A frame with blank lines, comments or a wrong count, and whatever follows it that is no frame."""
    count = _COUNT_LINE.match(piece)
    start = 0
    if count:
        start = piece.find("\n", count.end()) + 1 or len(piece)  # after the comment line
    rows: list[str] = []
    stray = None
    for row in _CONTENT.finditer(piece, start):
        if not count or (len(rows) >= int(count[0]) and not _ATOM_LINE.match(row[0])):
            stray = row
            break
        rows.append(row[0])
    if count:
        yield partial(parse_frame, "".join([piece[:start], *rows, "\n"]), types)
    if stray:
        number = line + piece.count("\n", 0, stray.start())
        yield failing(f"line {number}: expected a number of atoms, got {stray[0].strip()[:40]!r}")


def parse_frame(text: str, types: tuple[int, ...] = ()) -> Atoms:
    first, comment, body = text.split("\n", 2)
    count = int(first)
    check_atom_count(count)
    info, layout = parse_line(comment)
    vectors: list[list[str]] = []
    if "VEC" in body:
        body, vectors = _split_vectors(body)
    species, columns = _columns(body, count, layout.get("properties"))
    positions = columns.pop("pos")
    numbers = _numbers(species, columns, positions, comment, types)
    cell, pbc = _cell(layout.get("lattice"), layout.get("pbc"), vectors)
    atoms = new_atoms(numbers, positions, cell, pbc, info)
    if columns:
        _constrain(atoms, columns)
    results = _take_results(info, columns)
    atoms.arrays.update(columns)
    if "D" in body:
        keep_deuterium(atoms, species)
    if EXTRA_KEY in info:
        _restore_extra(atoms)
    if results:
        attach_results(atoms, results)
        if _AS_VERSION_1_WROTE_IT in comment[-_ENDING_LENGTH:]:
            vouch_for_version_1(atoms)
    return atoms


def _constrain(atoms: Atoms, columns: dict[str, np.ndarray]) -> None:
    """By ASE's column, or else by pymatgen's. In our own results, the latter is only carried along."""
    if "move_mask" in columns:
        fix_atoms(atoms, _fixed(columns.pop("move_mask"), "move_mask"))
    elif "selective_dynamics" in columns and VERSION_KEY not in atoms.info:
        fixed = _fixed(columns["selective_dynamics"], "selective_dynamics")
        fix_atoms(atoms, fixed, along_cell=atoms.cell.rank == 3)


def _fixed(moves: np.ndarray, name: str) -> np.ndarray:
    """Flags [atoms, 3], from one or three columns that say what may move."""
    count = len(moves)
    if moves.dtype == object:
        moves = np.array(_flags(moves.ravel().tolist(), name))
    return np.broadcast_to(~moves.astype(bool).reshape(count, -1), (count, 3))


def _split_vectors(body: str) -> tuple[str, list[list[str]]]:
    rows = body.rstrip().split("\n")
    vectors: list[list[str]] = []
    while rows and rows[-1].lstrip().startswith("VEC"):
        vectors.insert(0, rows.pop().split()[1:4])
    return "\n".join([*rows, ""]), vectors


@lru_cache(maxsize=64)
def _parse_properties(properties: str) -> tuple[list[_Column], int]:
    """The columns, and the number of words in an atom's line."""
    text = properties.strip("\"'")
    if not re.fullmatch(r"([^:]+:[RISLrisl]:[1-9]\d{0,8}(:|$))++", text):
        raise InputError(f"Properties={text[:200]} is not a list of name:type:columns")
    fields = text.rstrip(":").split(":")
    columns = []
    start = 0
    for name, kind, width in zip(fields[::3], fields[1::3], map(int, fields[2::3]), strict=True):
        kind = "R" if name == "pos" else kind.upper()
        columns.append(_Column(name, kind, start, width))
        start += width
    if start > _MOST_COLUMNS:
        raise InputError("too many columns")
    if len(set(fields[::3])) < len(columns):
        raise InputError(f"Properties={text[:200]} names a column twice")
    if not any(column.name == "pos" and column.width == 3 for column in columns):
        raise InputError("Properties has no pos:R:3")
    return columns, start


def _columns(body: str, count: int, properties: str | None) -> tuple[list[str], dict[str, np.ndarray]]:
    """The species as words, if there are any, and the other columns."""
    columns, width = _parse_properties(properties or _PLAIN)
    words = body.split()
    if len(words) != count * width or body.count("\n") != count:
        words = _words_by_row(body, count, width, may_have_more=properties is None)
    species = []
    found = {}
    for name, kind, start, size in columns:
        texts = words[start::width]
        for offset in range(1, size):
            texts += words[start + offset :: width]
        if name == "species" and size == 1:
            species = texts
        else:
            values = _values(texts, kind, name)
            found[name] = values.reshape(size, count).T.copy() if size > 1 else values
    return species, found


def _words_by_row(body: str, count: int, width: int, may_have_more: bool) -> list[str]:
    rows = rows_of(body)
    if len(rows) != count:
        raise InputError(f"the frame announces {count} atoms and has {len(rows)}")
    for number, row in enumerate(rows, 1):
        has_more = len(row) > width and not row[width].startswith("#")
        if len(row) < width or (has_more and not may_have_more):
            raise InputError(f"atom {number} has {len(row)} columns, and {width} are expected")
    return [word for row in rows for word in row[:width]]


def _values(texts: list[str], kind: str, name: str) -> np.ndarray:
    if kind == "L":
        return np.array(_flags(texts, name))
    if kind == "S":
        return np.array(texts, object)
    try:
        return np.array(texts, float if kind == "R" else int)
    except (ValueError, OverflowError):
        return np.array([_fortran_number(text, kind, name) for text in texts])


def _fortran_number(text: str, kind: str, name: str) -> float:
    try:
        return float(text.lower().replace("d", "e")) if kind == "R" else int(np.int64(text))
    except (ValueError, OverflowError):
        wanted = "a number" if kind == "R" else "a whole number"
        raise InputError(f"{name} holds {text[:40]!r}, which is not {wanted}") from None


def _flags(words: list[str], name: str) -> list[bool]:
    try:
        return [_FLAGS[word.lower()] for word in words]
    except KeyError as error:
        raise InputError(f"{name} holds {error}, not T or F") from None


def _numbers(
    species: list[str],
    columns: dict[str, np.ndarray],
    positions: np.ndarray,
    comment: str,
    types: tuple[int, ...],
) -> np.ndarray:
    if "Z" in columns:
        return columns.pop("Z").astype(int)
    if not species:
        if "type" in columns and columns["type"].dtype.kind == "i":
            return numbers_of_types(columns["type"], types)
        raise InputError("Properties has neither species nor Z, so the elements are unknown")
    if not any(map(str.isdigit, species)):
        return numbers_of_names(species, positions)
    if not all(map(str.isdigit, species)):
        names = [chemical_symbols[int(name)] if name.isdigit() else name for name in species]
        return numbers_of_names(names, positions)
    numbers = np.array(species, int)
    count_from_one = numbers.max() == len(set(numbers.tolist()))
    if types or count_from_one or "timestep" in comment.lower():  # LAMMPS's types, not atomic numbers
        return numbers_of_types(numbers, types)
    return numbers


def _cell(lattice: str | None, pbc: str | None, vectors: list[list[str]]) -> tuple[np.ndarray, np.ndarray]:
    if lattice is None:
        cell = np.zeros((3, 3))
        for axis, vector in enumerate(vectors):
            cell[axis] = _values(vector, "R", "VEC")
        periodic = [axis < len(vectors) for axis in range(3)]
    else:
        is_usual = lattice[0] == '"' and "," not in lattice  # then slicing is enough, and faster
        numbers = lattice[1:-1] if is_usual else lattice.translate(_BRACKETS)
        words = numbers.split()
        if len(words) != 9:
            raise InputError(f"Lattice must be 9 numbers in quotes, not {lattice[:100]}")
        cell = _values(words, "R", "Lattice").reshape(3, 3)
        periodic = [True, True, True]
    return cell, np.array(periodic) if pbc is None else _parse_pbc(pbc).copy()


@lru_cache(maxsize=64)
def _parse_pbc(text: str) -> np.ndarray:
    flags = _flags(text.replace("_JSON", "").translate(_BRACKETS).split(), "pbc")
    if len(flags) not in (1, 3):
        raise InputError('pbc must be three flags, such as "T T F"')
    return np.resize(flags, 3)


def _take_results(info: dict[str, object], columns: dict[str, np.ndarray]) -> dict[str, object]:
    if not columns and CELL_RESULTS.isdisjoint(info) and "virial" not in info:
        return {}
    if "charge" in columns and "charges" not in columns:
        columns["charges"] = columns.pop("charge")
    _shape_tensors(info)
    results: dict[str, object] = {}
    for name, column in list(columns.items()):
        if name in ATOM_RESULTS and column.dtype == float:
            results[name] = columns.pop(name)
    for name, value in list(info.items()):
        if name in CELL_RESULTS and type(value) in (int, float, np.ndarray):
            results[name] = value.astype(float) if isinstance(value, np.ndarray) else value
            del info[name]
    return results


def _shape_tensors(info: dict[str, object]) -> None:
    """As ASE holds them: the virial as a matrix, and the stress in Voigt order."""
    for name in ("stress", "virial"):
        tensor = info.get(name)
        if isinstance(tensor, np.ndarray) and tensor.shape == (9,):
            info[name] = tensor.reshape(3, 3).T
    stress = info.get("stress")
    if isinstance(stress, np.ndarray) and stress.shape == (3, 3):
        info["stress"] = voigt.components(stress)


def _restore_extra(atoms: Atoms) -> None:
    extra: Extra = atoms.info.pop(EXTRA_KEY)
    atoms.info.update({key: numbers_as_array(value) for key, value in extra.get("info", {}).items()})
    for name, values in extra.get("arrays", {}).items():
        atoms.new_array(name, per_atom_array(values))
    for stored in extra.get("constraints", ()):
        from ase.constraints import dict2constraint

        atoms.constraints.append(dict2constraint(stored))
