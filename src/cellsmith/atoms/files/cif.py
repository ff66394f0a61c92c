"""CIF. gemmi parses the file and knows the space groups; what is not one ordered compound is refused."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.cell import Cell
from ase.data import atomic_numbers, chemical_symbols

from cellsmith.atoms.files.cif_symmetry import symmetries_of
from cellsmith.atoms.files.cif_tags import NOTE_TAG, Tags, first_of, numbers_of, tags_of
from cellsmith.atoms.files.elements import element_number, leading_elements
from cellsmith.atoms.files.fields import check_occupancies, unpack_note
from cellsmith.atoms.files.frames import Frame
from cellsmith.atoms.files.streams import OpenInput, check_atom_count
from cellsmith.atoms.files.symmetry import cell_of, expand
from cellsmith.core.errors import InputError

_MULTIPLICITY = "_atom_site_symmetry_multiplicity"
_LENGTH_TAGS = ("_cell_length_a", "_cell_length_b", "_cell_length_c")
_ANGLE_TAGS = ("_cell_angle_alpha", "_cell_angle_beta", "_cell_angle_gamma")
_CELL_TAGS = _LENGTH_TAGS + _ANGLE_TAGS
_WRITTEN_COLUMNS = ("label", "type_symbol", "fract_x", "fract_y", "fract_z", "occupancy")
_TOLERANCE = 0.02  # of the amounts in a formula, which are rounded
_TEXT_OR_BLOCK = re.compile(r"(?im)^;(?s:.*?)^;|^[ \t]*data_")  # a text field may hold a line with data_
Formula = dict[int, float]  # atoms of each element


class _Expansion(NamedTuple):
    """The cell that one set of symmetry operations makes."""

    atoms: Atoms
    rows: np.ndarray  # of the table of sites, for each atom


def frames(source: OpenInput) -> Iterator[Frame]:
    text = source.read_text()
    starts = [match.start() for match in _TEXT_OR_BLOCK.finditer(text) if not match[0].startswith(";")]
    for start, end in pairwise([*(starts or [0]), len(text)]):
        block = text[start:end]
        if re.search(r"(?i)_atom_site[_.]|_cell[_.]length_a", block):  # others hold only authors
            yield partial(_read_block, block)


def cif_text(atoms: Atoms, note: str, name: str) -> bytes:
    """In P 1. Lengths and angles always make a right-handed cell, so a left-handed one is negated first."""
    cell = Cell(atoms.cell.array * atoms.cell.handedness)
    formula = " ".join(f"{symbol}{count}" for symbol, count in atoms.symbols.formula.count().items())
    lines = [
        f"data_{name}",
        f"{NOTE_TAG}\n;\n{note}\n;",
        f"_chemical_formula_sum '{formula}'",
        *(f"{tag} {value!r}" for tag, value in zip(_CELL_TAGS, cell.cellpar().tolist(), strict=True)),
        "_symmetry_space_group_name_H-M 'P 1'\n_symmetry_Int_Tables_number 1",
        "loop_\n_symmetry_equiv_pos_as_xyz\n'x, y, z'\nloop_",
        *(f"_atom_site_{column}" for column in _WRITTEN_COLUMNS),
    ]
    sites = zip(atoms.symbols, cell.scaled_positions(atoms.positions).tolist(), strict=True)
    for number, (symbol, (x, y, z)) in enumerate(sites, 1):
        lines.append(f"{symbol}{number} {symbol} {x:.15f} {y:.15f} {z:.15f} 1")
    return ("\n".join(lines) + "\n").encode()


def _read_block(text: str) -> Atoms:
    tags = tags_of(text)
    parameters = _cell_parameters(tags)
    cell = cell_of(parameters) if parameters else Cell.new()
    formula = _formula(tags)
    numbers, positions, rows = _sites(tags, cell, formula)
    symmetries = symmetries_of(tags, alpha=parameters[3], gamma=parameters[5]) if parameters else []
    if not symmetries or (NOTE_TAG in tags and len(symmetries[0]) == 1):  # ours are taken as they stand
        atoms = Atoms(numbers=numbers, positions=positions, cell=cell, pbc=bool(parameters))
        unpack_note(atoms, tags.get(NOTE_TAG, [""])[0])
        return atoms
    fits = []
    errors = []
    for operations in symmetries:
        try:
            atoms, origins = expand(numbers, cell.scaled_positions(positions), cell, operations)
            _check_compound(atoms, tags, rows[origins], formula)
            _check_count(atoms, tags, formula, len(operations))
            fits.append(_Expansion(atoms, rows[origins]))
        except InputError as error:
            errors.append(error)
    if not fits:
        raise errors[0]
    return fits[0].atoms if len(fits) == 1 else _choose_origin(fits, tags)


def _cell_parameters(tags: Tags) -> list[float]:
    """Empty for a molecule. By the CIF dictionary, an angle that is left out is 90."""
    if tags.keys().isdisjoint(_CELL_TAGS):
        return []
    lengths = [float(numbers_of(tags, tag)[0]) for tag in _LENGTH_TAGS]
    angles = [float(numbers_of(tags, tag, default=90)[0]) for tag in _ANGLE_TAGS]
    return lengths + angles


def _formula(tags: Tags) -> Formula:
    """That of _chemical_formula_sum; empty where it is absent or free text."""
    text = "".join(tags.get("_chemical_formula_sum", []))
    if not re.fullmatch(r"(?:[A-Z][a-z]?(?:\d*\.?\d+)?\s*)++", text):
        return {}
    formula: Formula = {}
    for name, amount in re.findall(r"([A-Z][a-z]?)([\d.]*)", text):
        if name not in atomic_numbers and name != "D":
            return {}
        number = element_number(name)
        formula[number] = formula.get(number, 0) + float(amount or 1)
    return {number: amount for number, amount in formula.items() if amount > 0}


def _sites(tags: Tags, cell: Cell, formula: Formula) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Element, position and row number of each site that holds an atom."""
    names = first_of(tags, "_atom_site_type_symbol", "_atom_site_label")
    check_atom_count(len(names))
    occupancies = numbers_of(tags, "_atom_site_occupancy", 1, len(names))
    dummies = np.array(tags.get("_atom_site_calc_flag", [""] * len(names))) == "dum"
    kept = np.flatnonzero((occupancies != 0) & ~dummies)
    check_occupancies(occupancies[kept])
    kind = "fract" if "_atom_site_fract_x" in tags else "cartn"
    if kind == "fract" and cell.rank < 3:
        raise InputError("_cell_length_a is missing")
    coordinates = np.transpose([numbers_of(tags, f"_atom_site_{kind}_{axis}") for axis in "xyz"])[kept]
    if not np.isfinite(coordinates).all():
        raise InputError("a coordinate is not finite")
    typed = "_atom_site_type_symbol" in tags
    numbers = np.array([_element(names[row], typed, formula) for row in kept], int)
    positions = coordinates @ cell.array if kind == "fract" else coordinates
    return numbers, positions, kept


def _element(name: str, typed: bool, formula: Formula) -> int:
    """A label may run on, as in Ow1, or be in capitals, so that CA1 is calcium or carbon."""
    water = "(?i)wat|O-?H(?![a-z])" if typed else "(?i)wat|O-H"
    if re.match(water, name) and 1 not in formula:
        raise InputError(f"site {name} stands for water or hydroxide, whose hydrogens are implicit")
    if not (typed or formula) and re.match(r"OH(?![a-z])|CH\d|NH\d|[SP]O\d", name):
        raise InputError(
            f"site {name} could be an atom or a group; add _atom_site_type_symbol or the formula"
        )
    if typed:  # with a formula that has hydrogen, OH and OH2 mark the oxygen
        return element_number(re.sub(r"^O-?H\d?$", "O", name))
    if not name[1:2].isalpha():
        return element_number(name[:1] if formula else name)
    name = re.sub("(?i)^wat", "O", name)
    readings = leading_elements(name)
    readings = [number for number in readings if number in formula] or readings
    if not formula and name[0].upper() not in "HCNO":  # Ph1 is no phosphorus
        readings = [number for number in readings if len(chemical_symbols[number]) == 2 or name[1].isupper()]
    if len(readings) > 1 and name[1].isupper():
        options = " or ".join(chemical_symbols[number] for number in readings)
        raise InputError(f"site {name} could be {options}; add _atom_site_type_symbol")
    return readings[0] if readings else element_number(name)


def _check_compound(atoms: Atoms, tags: Tags, rows: np.ndarray, formula: Formula) -> None:
    """Refuse sites that make another compound than the file says it holds."""
    found = Counter(atoms.numbers.tolist())
    hydrogens = formula.get(1, 0)
    heavy = sum(formula.values()) - hydrogens
    units = (len(atoms) - found[1]) / heavy if heavy else found[1] / (hydrogens or 1)
    wrong = set()
    for number in found.keys() | formula.keys():
        expected = units * formula.get(number, 0)
        if abs(found[number] - expected) > _TOLERANCE * expected:
            wrong.add(number)
    implicit = round(units * hydrogens - found[1]) if wrong == {1} else 0
    if "_atom_site_attached_hydrogens" in tags and (wrong or not hydrogens):
        implicit = round(numbers_of(tags, "_atom_site_attached_hydrogens", 0)[rows].sum()) or implicit
    if implicit > 0:
        raise InputError(f"{implicit} hydrogens per cell are implicit (no coordinates): add them first")
    if formula and wrong:
        raise InputError(
            f"the sites make {atoms.get_chemical_formula()}, but _chemical_formula_sum says "
            f"{tags['_chemical_formula_sum'][0]}: add the missing atoms, or correct or delete the formula"
        )


def _check_count(atoms: Atoms, tags: Tags, formula: Formula, operations: int) -> None:
    """Too few atoms mean that the symmetry is missing, and too many that it is the wrong one."""
    stated = numbers_of(tags, "_cell_formula_units_z", 0)[0]
    if formula and stated > 0:
        units = len(atoms) / sum(formula.values())
        fits = abs(units - stated) <= _TOLERANCE * stated
        # pymatgen and others write the whole cell as the formula, and still count the reduced one in Z.
        is_whole_cell = units == 1 and all(amount % stated == 0 for amount in formula.values())
        is_supercell = operations == 1 and units % stated == 0
        if not (fits or is_whole_cell or is_supercell):
            raise InputError(
                f"the sites and symmetry make {len(atoms)} atoms, but the formula times Z is "
                f"{stated * sum(formula.values()):g}: correct the space group, or _cell_formula_units_Z"
            )
    names_symmetry = any(tag.startswith(("_symmetry", "_space_group")) for tag in tags)
    if not names_symmetry and (numbers_of(tags, _MULTIPLICITY, 1) > 1).any():
        raise InputError(
            "the sites have multiplicities above 1, but the file gives no space group or operations"
        )


def _choose_origin(fits: list[_Expansion], tags: Tags) -> Atoms:
    """The origin choice that gives the stated multiplicities, where Z has not decided."""
    if _MULTIPLICITY in tags:
        stated = numbers_of(tags, _MULTIPLICITY, 0)
        fits = [fit for fit in fits if (np.bincount(fit.rows)[fit.rows] == stated[fit.rows]).all()]
    if len(fits) != 1:
        raise InputError(
            "the space group has two origin choices and the file names neither: "
            "add :1 or :2 to its symbol, or list the symmetry operations"
        )
    return fits[0].atoms
