"""POSCAR, CONTCAR and XDATCAR of VASP 4 to 6. The frames and elements are settled here, and ASE parses each.

Given the file as it is, ASE fails on wrapped lines of species, frees an atom marked `f`, takes elements
from any title, and stops silently at a frame that it cannot parse.
"""

import io
import os
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice, pairwise, takewhile
from pathlib import Path

import numpy as np
from ase import Atoms, units
from ase.constraints import FixAtoms, FixCartesian, FixConstraint, FixedLine, FixedPlane, FixScaled
from ase.data import atomic_numbers, chemical_symbols
from ase.io.vasp import read_vasp, write_vasp

from cellsmith.atoms.files.elements import element_number, keep_deuterium
from cellsmith.atoms.files.fields import add_velocities, fix_atoms, unpack_note
from cellsmith.atoms.files.frames import Frame
from cellsmith.atoms.files.streams import OpenInput, check_atom_count, open_source
from cellsmith.core.errors import InputError

_NOTE = " cellsmith: "
_TERM = r"([A-Z][a-z]?)(\d*)"
_FLOAT = r"[ \t]*+[-+]?[\d.][\d.eEdD+-]*+"
_REMARK = r"[ \t]*+(?:[^\d\s.+-].*+)?\n"  # and the end of the line
_HEADER = re.compile(
    rf"(?m)^.*+\n{_FLOAT}{_REMARK}(?:(?:{_FLOAT}){{3}}{_REMARK}){{3}}"
    rf"(?:[ \t]*+[A-Za-z].*+\n)*+(?:[ \t]*+\d[\d \t]*+{_REMARK})++(?=[ \t]*+[SsDdCcKk])"
)
_CONFIGURATION = re.compile(r"(?im)^[ \t]*+(?:direct|cartesian)[ \t]+configuration")
_MODE = re.compile(r"(?im)^[ \t]*+(?:direct|cartesian)\b")
_BLANK_BEFORE_POSITIONS = re.compile(r"(?<=\d)[ \t]*+\n[ \t]*+\n(?=[ \t]*+-?\d?\.\d)")
_LATTICE_VELOCITY_LINES = 7  # below their heading, after a run with a moving cell
_ALIGNED = 1e-6  # radians
_ENGLISH = ("Am", "As", "At", "Be", "He", "I", "In", "No")  # elements that may be words of a title
_LATTICES = ("BCC", "FCC", "HCP", "SC")  # which would pass for formulas
_POTCARS = ("POTCAR", "POTCAR.bz2", "POTCAR.gz", "POTCAR.xz")


def frames(source: OpenInput) -> Iterator[Frame]:
    """A header may come again before each frame, as where the cell changes or files were joined."""
    text = source.read_text()
    folder = source.file and source.file.parent
    mark = _CONFIGURATION  # in a CONTCAR, velocities may follow a bare Direct
    if "xdatcar" in source.path.name.lower():
        mark = _MODE
        text = _BLANK_BEFORE_POSITIONS.sub("\nDirect\n", text)  # as VASP 5.2 parts the frames
    second_line = len(text) - len(text.lstrip()) + 1
    starts = [0, *(match.start() for match in _HEADER.finditer(text) if match.start() >= second_line)]
    for start, end in pairwise([*starts, len(text)]):
        cuts = [match.start() for match in mark.finditer(text, text.find("\n", start), end)] or [end]
        header = text[start : cuts[0]]
        for first, last in pairwise([*cuts, end]):
            yield partial(_read, header + text[first:last], folder)


def selective_dynamics(atoms: Atoms) -> tuple[np.ndarray, list[str]]:
    """Flags [atoms, 3] that fix motion along the cell's vectors, and the constraints they cannot express."""
    fixed = np.zeros((len(atoms), 3), bool)
    lost = []
    for constraint in atoms.constraints:
        flags = _flags_for(constraint, atoms.cell.array)
        if flags is None:
            lost.append(type(constraint).__name__)
        else:
            fixed[constraint.index] |= flags
    return fixed, lost


def _flags_for(constraint: FixConstraint, cell: np.ndarray) -> np.ndarray | None:
    if isinstance(constraint, FixAtoms):
        return np.ones(3, bool)
    if isinstance(constraint, FixScaled):
        return constraint.mask
    if isinstance(constraint, FixCartesian):
        barred = np.diag(constraint.mask.astype(float))  # the projector on the directions that are fixed
    elif isinstance(constraint, FixedPlane):
        barred = np.outer(constraint.dir, constraint.dir)
    elif isinstance(constraint, FixedLine):
        barred = np.eye(3) - np.outer(constraint.dir, constraint.dir)
    else:
        return None
    flags = np.linalg.norm(cell @ barred, axis=1) > _ALIGNED * np.linalg.norm(cell, axis=1)
    return flags if flags.sum() == round(barred.trace()) else None


def poscar_text(atoms: Atoms, note: str, fixed: np.ndarray) -> bytes:
    """`fixed` [atoms, 3] is along the cell's vectors."""
    bare = Atoms(numbers=atoms.numbers, positions=atoms.positions, cell=atoms.cell)
    fix_atoms(bare, fixed, along_cell=True)
    text = io.StringIO()
    write_vasp(text, bare, direct=True)
    body = text.getvalue().partition("\n")[2]
    return f"{atoms.symbols.formula.format('metal')}{_NOTE}{note}\n{body}".encode()


def _read(content: str, folder: Path | None) -> Atoms:
    title, _, text = content.partition("\n")
    lines = io.StringIO(text)
    rows = filter(None, map(_words, lines))
    try:
        scale = list(takewhile(_is_number, next(rows)))
        vectors = [next(rows)[:3] for _ in range(3)]
        names, counts, mode = _species(rows)
        selective = mode[0] in "Ss"
        mode = next(rows)[0] if selective else mode
    except StopIteration:
        raise InputError("the file ends within its header") from None
    if len(scale) not in (1, 3) or not all(map(_starts_with_vector, vectors)):
        raise InputError("not a POSCAR file: a title, a scale and three lattice vectors must come first")
    sites = _sites(rows, sum(counts))
    after = _words(next(lines, ""))
    if _starts_with_vector(after):  # velocities would follow a blank line or a word
        raise InputError(f"the header announces {len(sites)} atoms and the file has more")
    numbers = [element_number(name) for name in names] or _unnamed_species(folder, title, counts, sites)
    clean = [
        "",
        _numbers_line(scale),
        *map(_numbers_line, vectors),
        " ".join(chemical_symbols[number] for number in numbers),
        " ".join(map(str, counts)),
        mode,
        *(_numbers_line(site[:3]) for site in sites),
    ]
    atoms = read_vasp(io.StringIO("\n".join(clean)))
    if names:
        keep_deuterium(atoms, np.repeat(names, counts).tolist())
    _add_velocities(atoms, "".join(after), lines)
    if selective:
        fix_atoms(atoms, np.array([_fixed(site) for site in sites]), along_cell=True)
    if _NOTE in title:
        unpack_note(atoms, title.partition(_NOTE)[2])
    return atoms


def _species(rows: Iterator[list[str]]) -> tuple[list[str], list[int], str]:
    """Names and counts, which VASP wraps after 20, and the word that follows them."""
    names: list[str] = []
    counts: list[int] = []
    row = next(rows)
    while not row[0].isdigit():
        names += row
        row = next(rows)
    while row[0].isdigit() and not (names and len(counts) >= len(names)):
        counts += map(int, takewhile(str.isdigit, row))
        row = next(rows)
    if names and len(names) != len(counts):
        raise InputError(f"{len(names)} element names but {len(counts)} counts")
    if _is_number(row[0]):
        raise InputError("no Direct or Cartesian line before the positions")
    check_atom_count(sum(counts))
    return names, counts, row[0]


def _sites(rows: Iterator[list[str]], count: int) -> list[list[str]]:
    sites = list(islice(rows, count))
    for index, site in enumerate(sites):
        if not _starts_with_vector(site):
            raise InputError(f"position {index + 1} of {count} is not three numbers: {' '.join(site)[:60]!r}")
    if len(sites) < count:
        raise InputError(f"the header announces {count} atoms and the file has {len(sites)}")
    return sites


def _add_velocities(atoms: Atoms, mode: str, lines: Iterator[str]) -> None:
    """Cartesian ones are in A/fs. Direct ones are per time step, which the file does not give."""
    if mode.startswith(("L", "l")):
        mode = next(islice(lines, _LATTICE_VELOCITY_LINES, None), "").strip()
    rows = list(map(_words, islice(lines, len(atoms))))
    if len(rows) == len(atoms) and all(map(_starts_with_vector, rows)):
        velocities = np.array([_numbers_line(row[:3]).split() for row in rows], float)
        add_velocities(atoms, velocities, 1 / units.fs if mode[:1] in ("", *"CcKk") else None)


def _fixed(site: list[str]) -> list[bool]:
    flags = [word.lstrip(".")[:1].upper() for word in site[3:6]]
    if len(flags) < 3 or set(flags) - {"T", "F"}:
        raise InputError(f"selective dynamics need three flags, T or F: {' '.join(site)[:80]!r}")
    return [flag == "F" for flag in flags]


def _unnamed_species(folder: Path | None, title: str, counts: list[int], sites: list[list[str]]) -> list[int]:
    """VASP 4 names no elements. Ask the atoms' labels, then the POTCAR, then the title."""
    numbers = (
        _species_in_labels(sites, counts)
        or _species_in_potcar(folder, counts)
        or _species_in_title(title, counts)
    )
    if numbers:
        return numbers
    raise InputError(
        "the elements are unknown: no line names them, no POTCAR lies beside the file, and the title "
        "is no formula that matches the counts; add a line of element names above the counts"
    )


def _species_in_labels(sites: list[list[str]], counts: list[int]) -> list[int]:
    if not all(counts):
        return []
    labels = [sites[first][-1] for first in np.cumsum([0, *counts[:-1]])]
    if all(label not in "TF" and re.split("[^A-Za-z]", label)[0] in atomic_numbers for label in labels):
        return [element_number(label) for label in labels]
    return []


def _species_in_potcar(folder: Path | None, counts: list[int]) -> list[int]:
    if folder is None:
        return []
    for name in _POTCARS:
        if os.path.isfile(folder / name):
            with open_source(folder / name) as source:
                names = re.findall(r"VRHFIN\s*=\s*(\w+)", source.read_text())
            if len(names) == len(counts):
                return [element_number(name) for name in names]
    return []


def _species_in_title(title: str, counts: list[int]) -> list[int]:
    """Only from a formula that stands in one piece: "CO on Pt" does not say which comes first."""
    words = [word for word in re.split(r"[\W_]+", title) if word and word not in _LATTICES]
    places = [index for index, word in enumerate(words) if _is_formula(word)]
    formulas = [re.findall(_TERM, words[index]) for index in places]
    terms = [term for formula in formulas for term in formula]
    if len(terms) != len(counts) or places[-1] - places[0] >= len(places):
        return []
    if len(places) < len(words) and any(words[index] in _ENGLISH for index in places):
        return []
    shares = [count / max(int(digits or 1), 1) for (_, digits), count in zip(terms, counts, strict=True)]
    if any(digits for _, digits in terms):
        agrees = len(set(shares)) == 1
    else:  # "Pt CO" says that C and O are as many, but a lone "LiFePO" only lists elements
        ends = np.cumsum([0, *map(len, formulas)])
        agrees = len(words) == 1 or all(len(set(shares[a:b])) == 1 for a, b in pairwise(ends))
    return [atomic_numbers[name] for name, _ in terms] if agrees else []


def _is_formula(word: str) -> bool:
    names = [name for name, _ in re.findall(_TERM, word)]
    return re.fullmatch(f"(?:{_TERM})+", word) is not None and all(map(atomic_numbers.get, names))


def _starts_with_vector(words: list[str]) -> bool:
    return len(words) >= 3 and all(map(_is_number, words[:3]))


def _words(line: str) -> list[str]:
    return re.split("[!#]", line)[0].replace(",", " ").split()


def _numbers_line(words: list[str]) -> str:
    """With Fortran's exponents as Python writes them."""
    return " ".join(words).lower().replace("d", "e")


def _is_number(word: str) -> bool:
    return re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eEdD][-+]?\d+)?", word) is not None
