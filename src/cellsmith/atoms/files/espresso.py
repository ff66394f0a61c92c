"""Input files of Quantum ESPRESSO's pw.x. The lattice is settled here, and ASE parses the cards."""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import takewhile
from math import pow, sqrt

import numpy as np
from ase import Atoms
from ase.cell import Cell
from ase.data import atomic_masses, atomic_numbers, chemical_symbols
from ase.io.espresso import get_atomic_positions, get_cell_parameters, units

from cellsmith.atoms.files.elements import leading_elements
from cellsmith.atoms.files.fields import fix_atoms
from cellsmith.atoms.files.frames import Frame
from cellsmith.atoms.files.streams import OpenInput, check_atom_count
from cellsmith.core.errors import InputError

# Twice the primitive vectors, in units of the conventional cell's edges, by ibrav.
_PRIMITIVE = ((2, 0, 0), (0, 2, 0), (0, 0, 2))
_CENTRED = {
    **dict.fromkeys((1, 4, 6, 8, 12, -12, 14), _PRIMITIVE),
    2: ((-1, 0, 1), (0, 1, 1), (-1, 1, 0)),
    3: ((1, 1, 1), (-1, 1, 1), (-1, -1, 1)),
    -3: ((-1, 1, 1), (1, -1, 1), (1, 1, -1)),
    7: ((1, -1, 1), (1, 1, 1), (-1, -1, 1)),
    9: ((1, 1, 0), (-1, 1, 0), (0, 0, 2)),
    -9: ((1, -1, 0), (1, 1, 0), (0, 0, 2)),
    91: ((2, 0, 0), (0, 1, -1), (0, 1, 1)),
    10: ((1, 0, 1), (1, 1, 0), (0, 1, 1)),
    11: ((1, 1, 1), (-1, 1, 1), (-1, -1, 1)),
    13: ((1, 0, -1), (0, 2, 0), (1, 0, 1)),
}
_CARD = re.compile(r"(?i)^(ATOMIC_POSITIONS|CELL_PARAMETERS)")
_ATOM_LINE = re.compile(r"[A-Za-z]\S*(\s+[-+.\d(]\S*){3}")
# What stands for celldm(4) to celldm(6) beside A, B and C, by ibrav. In all others, cosAB is celldm(4).
_COSINES = {14: ("cosbc", "cosac", "cosab"), -12: ("", "cosac", "")}
_OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def frames(source: OpenInput) -> Iterator[Frame]:
    yield partial(_read, source.read_text())


def _read(content: str) -> Atoms:
    text = re.sub(r"""'[^'\n]*'|"[^"\n]*"|[!#].*""", "", content)
    text = re.sub(r"(?<=[\d.])[dD](?=[-+]?\d)", "e", text)  # Fortran's exponents
    system = _system(text)
    if re.search(r"(?im)^[ \t]*CONSTRAINTS\b", text):
        raise InputError("the CONSTRAINTS card cannot be read; remove it, or fix atoms by flags after them")
    count = int(system["nat"])
    check_atom_count(count)
    lines = [line.strip() for line in text.replace(",", " ").split("\n")]
    lines = [_CARD.sub(lambda card: card[0].upper(), line) for line in lines if line]
    _settle_positions(lines, count)
    cell, alat = _lattice(system, lines)
    labels, positions, moves = zip(*get_atomic_positions(lines, count, cell, alat), strict=True)
    elements = {label: _element(label, lines) for label in set(labels)}
    numbers = [elements[label] for label in labels]
    atoms = Atoms(numbers=numbers, positions=positions, cell=cell, pbc=True)
    fix_atoms(atoms, np.array([flags or (1, 1, 1) for flags in moves]) == 0)
    return atoms


def _system(text: str) -> dict[str, str]:
    """The numbers of &SYSTEM. ASE's reader of namelists needs commas between them, and pw.x does not."""
    namelist = re.search(r"(?is)&system\b(.*?)(?:/|&end)", text)
    if not namelist:
        raise InputError("not a pw.x input: there is no &SYSTEM namelist")
    pairs = re.findall(r"(\w+(?:\s*\(\s*\d\s*\))?)\s*=\s*([-+]?[\d.][\w.+-]*)", namelist[1])
    system = {re.sub(r"\s", "", key).lower(): value for key, value in pairs}
    if int(system.get("space_group", 0)):
        raise InputError("space_group and crystal_sg are not supported; list every atom")
    for key in ("ibrav", "nat"):
        if key not in system:
            raise InputError(f"&SYSTEM does not give {key}")
    return system


def _settle_positions(lines: list[str], count: int) -> None:
    """Check the card, and work out its expressions, of which ASE gets some wrong."""
    starts = [index for index, line in enumerate(lines) if line.startswith("ATOMIC_POSITIONS")]
    if not starts:
        raise InputError("there is no ATOMIC_POSITIONS card")
    if len(starts) > 1:
        raise InputError(
            f"there are {len(starts)} ATOMIC_POSITIONS cards; give each structure a file of its own"
        )
    first = starts[0] + 1
    rows = list(takewhile(_ATOM_LINE.match, lines[first:]))
    if len(rows) != count:
        raise InputError(f"nat is {count} and ATOMIC_POSITIONS has {len(rows)} atoms")
    for index, row in enumerate(rows, first):
        label, *words = row.split()
        coordinates = [repr(_coordinate(word)) for word in words[:3]]
        lines[index] = " ".join([label, *coordinates, *words[3:]])


def _coordinate(word: str) -> float:
    with suppress(ValueError):
        return float(word)
    try:
        return _evaluate(ast.parse(word.replace("^", "**"), mode="eval").body)
    except (ArithmeticError, KeyError, RecursionError, SyntaxError, TypeError, ValueError):
        raise InputError(
            f"the coordinate {word[:40]!r} is neither a number nor arithmetic on numbers"
        ) from None


def _evaluate(node: ast.expr) -> float:
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)](_evaluate(node.left), _evaluate(node.right))
    if isinstance(node, ast.UnaryOp):
        return _OPERATORS[type(node.op)](_evaluate(node.operand))
    return float(ast.literal_eval(node))


def _element(label: str, lines: list[str]) -> int:
    """A label starts with its element. Os may be osmium or a surface oxygen, which ATOMIC_SPECIES tells."""
    readings = leading_elements(label)
    if not readings:
        raise InputError(f"{label[:40]!r} is not an element")
    species = (words for words in map(str.split, lines) if len(words) == 3 and words[0] == label)
    _, mass, file = next(species, ("", "0", ""))
    named = atomic_numbers.get(re.split("[^A-Za-z]", file)[0].capitalize())
    if named in readings:
        return named
    weighed = [number for number in readings if abs(atomic_masses[number] - float(mass)) < 1]
    if len(readings) > 1 and label[:2].isupper() and not weighed:
        options = " or ".join(chemical_symbols[number] for number in readings)
        raise InputError(f"the species {label} could be {options}; give its mass in ATOMIC_SPECIES")
    is_placeholder = float(mass) == 1 and not label[:2].isupper()
    return readings[0] if is_placeholder or not weighed else weighed[0]


def _lattice(system: dict[str, str], lines: list[str]) -> tuple[np.ndarray, float]:
    """The cell and the lattice parameter, in angstrom."""
    ibrav = int(system["ibrav"])
    shape = {key: float(value) for key, value in system.items() if re.fullmatch(r"celldm.*|[abc]|cos..", key)}
    alat = shape.get("celldm(1)", 0) * units["Bohr"] or shape.get("a")
    if ibrav == 0:
        cell, stated = get_cell_parameters(lines, alat)
        if cell is None:
            raise InputError("ibrav is 0 and there is no CELL_PARAMETERS card")
        return cell, stated or alat or float(np.linalg.norm(cell[0]))
    if not alat:
        raise InputError(f"ibrav is {ibrav} and &SYSTEM gives neither celldm(1) nor A")
    if shape.get("celldm(1)"):
        celldm = [shape.get(f"celldm({index})", 0.0) for index in range(2, 7)]
    else:
        cosines = _COSINES.get(ibrav, ("cosab", "", ""))
        celldm = [shape.get(key, 0) / alat for key in "bc"] + [shape.get(key, 0.0) for key in cosines]
    return alat * _bravais(ibrav, *celldm), alat


def _bravais(ibrav: int, b: float, c: float, cos4: float, cos5: float, cos6: float) -> np.ndarray:
    """pw.x's lattice vectors in units of alat, from celldm(2) to celldm(6)."""
    if abs(ibrav) == 5:
        x = sqrt((1 - cos4) / 2)
        y = sqrt((1 - cos4) / 6)
        z = sqrt((1 + 2 * cos4) / 3)
        if ibrav == 5:
            return np.array([(x, -y, z), (0, 2 * y, z), (-x, -y, z)])
        return (z + sqrt(2) * y * (1 - 3 * np.eye(3))) / sqrt(3)
    if ibrav not in _CENTRED:  # -13 has changed its meaning between versions of pw.x
        raise InputError(f"ibrav = {ibrav} is not supported; use ibrav = 0 and CELL_PARAMETERS")
    if abs(ibrav) <= 3:  # cubic
        lengths = (1.0, 1.0, 1.0)
    elif 4 <= ibrav <= 7:  # hexagonal or tetragonal
        lengths = (1.0, 1.0, c)
    else:
        lengths = (1.0, b, c)
    if min(lengths) <= 0:
        raise InputError(f"ibrav = {ibrav} needs more lengths: celldm(2) and celldm(3), or B and C")
    cosines = {4: (0, 0, -0.5), 12: (0, 0, cos4), 13: (0, 0, cos4), -12: (0, cos5, 0), 14: (cos4, cos5, cos6)}
    angles = np.degrees(np.arccos(cosines.get(ibrav, (0, 0, 0))))
    return np.array(_CENTRED[ibrav]) / 2 @ Cell.fromcellpar([*lengths, *angles]).array
