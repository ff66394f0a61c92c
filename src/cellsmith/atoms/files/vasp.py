"""POSCAR and CONTCAR of VASP 4 to 6. The elements are settled here, and ASE parses the rest."""

import io
import re
from collections.abc import Iterator
from functools import partial
from itertools import takewhile
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms, FixCartesian, FixScaled
from ase.data import atomic_numbers, chemical_symbols
from ase.io.vasp import read_vasp, write_vasp

from cellsmith.atoms.files.fields import element_number, fix_atoms, unpack_note
from cellsmith.atoms.files.frames import Frame
from cellsmith.atoms.files.streams import check_atom_count, read_text
from cellsmith.core.errors import InputError

_NOTE = " cellsmith: "
_TERM = r"([A-Z][a-z]?)(\d*)"
Rows = list[list[str]]


def frames(path: Path) -> Iterator[Frame]:
    yield partial(_read, path)


def poscar_text(atoms: Atoms, note: str) -> bytes:
    """Selective dynamics act along the cell's vectors, so a FixCartesian stays only where they line up."""
    fixed = np.zeros((len(atoms), 3), bool)
    for constraint in atoms.constraints:
        if isinstance(constraint, FixAtoms):
            fixed[constraint.index] = True
        elif isinstance(constraint, FixScaled):
            fixed[constraint.index] |= constraint.mask
        elif isinstance(constraint, FixCartesian):
            barred = np.abs(atoms.cell.array[:, constraint.mask]).max(axis=1, initial=0) > 1e-8
            if barred.sum() == constraint.mask.sum():
                fixed[constraint.index] |= barred
    bare = Atoms(numbers=atoms.numbers, positions=atoms.positions, cell=atoms.cell)
    fix_atoms(bare, fixed, along_cell=True)
    text = io.StringIO()
    write_vasp(text, bare, direct=True)
    body = text.getvalue().partition("\n")[2]
    return f"{atoms.symbols.formula.format('metal')}{_NOTE}{note}\n{body}".encode()


def _read(path: Path) -> Atoms:
    title, _, text = read_text(path).partition("\n")
    lines = io.StringIO(text)
    rows = (words for line in lines if (words := _words(line)))
    try:
        scale = list(takewhile(_is_number, next(rows)))
        vectors = [next(rows)[:3] for _ in range(3)]
        names, counts, mode = _species(rows)
        selective = mode[0] in "Ss"
        mode = next(rows)[0] if selective else mode
    except StopIteration:
        raise InputError("the file ends within its header") from None
    if len(scale) not in (1, 3) or not all(len(v) == 3 and all(map(_is_number, v)) for v in vectors):
        raise InputError("not a POSCAR file: a title, a scale and three lattice vectors must come first")
    sites = _sites(rows, sum(counts), lines)
    numbers = [element_number(name) for name in names] or _unnamed_species(path, title, counts, sites)
    header = [scale, *vectors, [chemical_symbols[number] for number in numbers], list(map(str, counts))]
    clean = [[_fortran(word) if _is_number(word) else word for word in row] for row in header]
    clean += [[mode], *([_fortran(word) for word in site[:3]] for site in sites)]
    atoms = read_vasp(io.StringIO("\n" + "\n".join(map(" ".join, clean))))
    if selective:
        fix_atoms(atoms, np.array([_fixed(site) for site in sites]), along_cell=True)
    if _NOTE in title:
        unpack_note(atoms, title.partition(_NOTE)[2])
    return atoms


def _species(rows: Iterator[list[str]]) -> tuple[list[str], list[int], str]:
    """Names and counts, which VASP wraps after 20, and the word that follows them."""
    names: list[str] = []
    counts: list[int] = []
    while not (row := next(rows))[0].isdigit():
        names += row
    while row[0].isdigit() and not (names and len(counts) >= len(names)):
        counts += map(int, takewhile(str.isdigit, row))
        row = next(rows)
    if names and len(names) != len(counts):
        raise InputError(f"{len(names)} element names but {len(counts)} counts")
    if _is_number(row[0]):
        raise InputError("no Direct or Cartesian line before the positions")
    check_atom_count(sum(counts))
    return names, counts, row[0]


def _sites(rows: Iterator[list[str]], count: int, lines: Iterator[str]) -> Rows:
    sites = [row for _, row in zip(range(count), rows, strict=False)]
    for index, site in enumerate(sites):
        if len(site) < 3 or not all(map(_is_number, site[:3])):
            raise InputError(f"position {index + 1} of {count} is not three numbers: {' '.join(site)[:60]!r}")
    if len(sites) < count:
        raise InputError(f"the header announces {count} atoms and the file has {len(sites)}")
    after = _words(next(lines, ""))  # velocities would follow a blank line or a word
    if len(after) >= 3 and all(map(_is_number, after[:3])):
        raise InputError(f"the header announces {count} atoms and the file has more")
    return sites


def _fixed(site: list[str]) -> list[bool]:
    flags = [word.lstrip(".")[:1].upper() for word in site[3:6]]
    if len(flags) < 3 or set(flags) - {"T", "F"}:
        raise InputError(f"selective dynamics need three flags, T or F: {' '.join(site)[:80]!r}")
    return [flag == "F" for flag in flags]


def _unnamed_species(path: Path, title: str, counts: list[int], sites: Rows) -> list[int]:
    """VASP 4 names no elements. Ask the atoms' labels, then the POTCAR, then the title."""
    if all(counts):
        labels = [sites[first][-1] for first in np.cumsum([0, *counts[:-1]])]
        if all(label not in "TF" and re.split("[^A-Za-z]", label)[0] in atomic_numbers for label in labels):
            return [element_number(label) for label in labels]
    for potcar in sorted(path.parent.glob("POTCAR*")):
        if potcar.name in ("POTCAR", "POTCAR.gz", "POTCAR.bz2", "POTCAR.xz"):
            names = re.findall(r"VRHFIN\s*=\s*(\w+)", read_text(potcar))
            if len(names) == len(counts):
                return [element_number(name) for name in names]
    words = [word for word in re.split(r"[\W_]+", title) if word not in ("BCC", "FCC", "HCP", "SC")]
    formulas = [re.findall(_TERM, word) for word in words if re.fullmatch(f"(?:{_TERM})+", word)]
    terms = [
        term for terms in formulas if all(atomic_numbers.get(name) for name, _ in terms) for term in terms
    ]
    if len(terms) == len(counts):
        shares = {count / max(int(digits or 1), 1) for (_, digits), count in zip(terms, counts, strict=True)}
        if len(shares) == 1 or not any(digits for _, digits in terms):
            return [atomic_numbers[name] for name, _ in terms]
    raise InputError(
        "the elements are unknown: no line names them, no POTCAR lies beside the file, and the title "
        "does not match the counts; add a line of element names above the counts"
    )


def _words(line: str) -> list[str]:
    return re.split("[!#]", line)[0].replace(",", " ").split()


def _fortran(word: str) -> str:
    return word.lower().replace("d", "e")


def _is_number(word: str) -> bool:
    return re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eEdD][-+]?\d+)?", word) is not None
