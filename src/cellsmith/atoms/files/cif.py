"""CIF. gemmi parses the file and knows the space groups; what is not one ordered compound is refused."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import cast

import gemmi
import numpy as np
from ase import Atoms
from ase.cell import Cell
from ase.data import atomic_numbers, chemical_symbols

from cellsmith.atoms.files.elements import element_number
from cellsmith.atoms.files.fields import check_occupancies, unpack_note
from cellsmith.atoms.files.frames import Frame
from cellsmith.atoms.files.streams import Source, check_atom_count
from cellsmith.atoms.files.symmetry import cell_of, expand, operation_of
from cellsmith.core.errors import InputError

_NOTE = "_cellsmith_result"
_MULTIPLICITY = "_atom_site_symmetry_multiplicity"
_CELL_TAGS = [f"_cell_length_{axis}" for axis in "abc"] + [
    f"_cell_angle_{a}" for a in ("alpha", "beta", "gamma")
]
_TOLERANCE = 0.02  # of the amounts in a formula, which are rounded
_HALL_SETTINGS = 530
Tags = dict[str, list[str]]


def frames(source: Source) -> Iterator[Frame]:
    text = source.read_text()
    starts = [
        match.start() for match in re.finditer(r"(?im)^;(?s:.*?)^;|^[ \t]*data_", text) if match[0][0] != ";"
    ]
    for start, end in zip(starts or [0], [*starts[1:], len(text)], strict=True):
        if re.search(r"(?i)_atom_site[_.]|_cell[_.]length_a", text[start:end]):  # others hold only authors
            yield partial(_read_block, text[start:end])


def cif_text(atoms: Atoms, note: str, name: str) -> bytes:
    """In P 1. Lengths and angles always make a right-handed cell, so a left-handed one is negated first."""
    cell = Cell(atoms.cell.array * atoms.cell.handedness)
    sites = zip(atoms.symbols, cell.scaled_positions(atoms.positions).tolist(), strict=True)
    lines = [
        f"data_{name}",
        f"{_NOTE}\n;\n{note}\n;",
        f"_chemical_formula_sum '{' '.join(f'{s}{n}' for s, n in atoms.symbols.formula.count().items())}'",
        *(f"{tag} {value!r}" for tag, value in zip(_CELL_TAGS, cell.cellpar().tolist(), strict=True)),
        "_symmetry_space_group_name_H-M 'P 1'\n_symmetry_Int_Tables_number 1",
        "loop_\n_symmetry_equiv_pos_as_xyz\n'x, y, z'\nloop_",
        *(
            f"_atom_site_{tag}"
            for tag in ("label", "type_symbol", "fract_x", "fract_y", "fract_z", "occupancy")
        ),
        *(f"{s}{i} {s} {x:.15f} {y:.15f} {z:.15f} 1" for i, (s, (x, y, z)) in enumerate(sites, 1)),
    ]
    return ("\n".join(lines) + "\n").encode()


def _read_block(text: str) -> Atoms:
    tags = _tags(text)
    parameters = []
    if not tags.keys().isdisjoint(_CELL_TAGS):  # by the CIF dictionary, an angle that is left out is 90
        parameters = [float(_numbers(tags, tag, 90 if "angle" in tag else None)[0]) for tag in _CELL_TAGS]
    cell = cell_of(parameters) if parameters else Cell.new()
    formula = _formula(tags)
    numbers, positions, kept = _sites(tags, cell, formula)
    symmetries = _symmetries(tags, parameters) if parameters else []
    if not symmetries or (_NOTE in tags and len(symmetries[0]) == 1):  # ours are taken as they stand
        atoms = Atoms(numbers=numbers, positions=positions, cell=cell, pbc=bool(parameters))
        unpack_note(atoms, tags.get(_NOTE, [""])[0])
        return atoms
    fits, errors = [], []
    for operations in symmetries:
        try:
            atoms, origins = expand(numbers, cell.scaled_positions(positions), cell, operations)
            _check_compound(atoms, tags, kept[origins], formula)
            _check_count(atoms, tags, formula, len(operations))
            fits.append((atoms, kept[origins]))
        except InputError as error:
            errors.append(error)
    if not fits:
        raise errors[0]
    return fits[0][0] if len(fits) == 1 else _choose_origin(fits, tags)


def _tags(text: str) -> Tags:
    """Each tag's values, in lower case and with CIF 2's dots as underscores. A missing value is empty."""
    # Outside quotes gemmi allows only ASCII, and names of blocks and authors are not always so.
    body = re.sub(r"\A[ \t]*data_.*", "", text, flags=re.IGNORECASE).encode("ascii", "backslashreplace")
    try:
        block = gemmi.cif.read_string(b"data_block" + body, check_level=0)[0]
    except (ValueError, RuntimeError) as error:
        line = re.match(r"\w+:(\d+)", str(error))
        place = f" in line {line[1]} of the block" if line else ""
        is_loop = "number of values in" in str(error)
        cause = (
            "a loop's values do not fill its last row"
            if is_loop
            else "check the quotes, tags and values there"
        )
        raise InputError(f"bad CIF syntax{place}: {cause}") from None
    tags = {}
    for item in block:
        for tag in item.loop.tags if item.loop else [cast(list[str], item.pair)[0]] if item.pair else []:
            name = tag.lower().replace(".", "_")
            if name.startswith(
                ("_atom_site_", "_cell", "_chemical_formula", "_symmetry", "_space_group", _NOTE)
            ):
                values = [gemmi.cif.as_string(value).strip() for value in block.find_values(tag)]
                if any(values):
                    tags[name] = values
    return tags


def _first(tags: Tags, *names: str) -> list[str]:
    return next((tags[name] for name in names if name in tags), [])


def _numbers(tags: Tags, name: str, default: float | None = None, count: int = 1) -> np.ndarray:
    """The values without their standard uncertainties."""
    numbers = []
    for text in tags.get(name, [""] * count):
        try:
            numbers.append(default if not text and default is not None else float(text.partition("(")[0]))
        except ValueError:
            raise InputError(
                f"{name} is {text[:40]!r}, not a number" if text else f"{name} is missing"
            ) from None
    return np.array(numbers)


def _formula(tags: Tags) -> Counter[int]:
    """Atoms of each element in _chemical_formula_sum; empty where it is absent or free text."""
    text = "".join(tags.get("_chemical_formula_sum", []))
    formula: Counter[int] = Counter()
    if re.fullmatch(r"(?:[A-Z][a-z]?(?:\d*\.?\d+)?\s*)++", text):
        for name, amount in re.findall(r"([A-Z][a-z]?)([\d.]*)", text):
            if name not in atomic_numbers and name != "D":
                return Counter()
            formula[element_number(name)] += float(amount or 1)  # type: ignore[assignment]
    return +formula


def _sites(tags: Tags, cell: Cell, formula: Counter[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Element, position and row number of each site that holds an atom."""
    names = _first(tags, "_atom_site_type_symbol", "_atom_site_label")
    check_atom_count(len(names))
    occupancies = _numbers(tags, "_atom_site_occupancy", 1, len(names))
    dummies = np.array(tags.get("_atom_site_calc_flag", [""] * len(names))) == "dum"
    kept = np.flatnonzero((occupancies != 0) & ~dummies)
    check_occupancies(occupancies[kept])
    kind = "fract" if "_atom_site_fract_x" in tags else "cartn"
    if kind == "fract" and cell.rank < 3:
        raise InputError("_cell_length_a is missing")
    coordinates = np.transpose([_numbers(tags, f"_atom_site_{kind}_{axis}") for axis in "xyz"])[kept]
    if not np.isfinite(coordinates).all():
        raise InputError("a coordinate is not finite")
    typed = "_atom_site_type_symbol" in tags
    numbers = np.array([_element(names[row], typed, formula) for row in kept], int)
    return numbers, coordinates @ cell.array if kind == "fract" else coordinates, kept


def _element(name: str, typed: bool, formula: Counter[int]) -> int:
    """A label may run on, as in Ow1, or be in capitals, so that CA1 is calcium or carbon."""
    if re.match("(?i)wat|O-?H(?![a-z])" if typed else "(?i)wat|O-H", name) and 1 not in formula:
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
    readings = list(
        dict.fromkeys(n for s in (name[:2], name[:1]) if (n := atomic_numbers.get(s.capitalize())))
    )
    readings = [number for number in readings if number in formula] or readings
    if not formula and name[0].upper() not in "HCNO":  # Ph1 is no phosphorus
        readings = [number for number in readings if len(chemical_symbols[number]) == 2 or name[1].isupper()]
    if len(readings) > 1 and name[1].isupper():
        options = " or ".join(chemical_symbols[number] for number in readings)
        raise InputError(f"site {name} could be {options}; add _atom_site_type_symbol")
    return readings[0] if readings else element_number(name)


def _symmetries(tags: Tags, parameters: list[float]) -> list[list[gemmi.Op]]:
    """The file's operations, or those of its space group: two sets where the origin choice is not given."""
    if triplets := _first(tags, "_space_group_symop_operation_xyz", "_symmetry_equiv_pos_as_xyz"):
        return [[operation_of(triplet) for triplet in triplets]]
    if any(tag.startswith(("_space_group_symop_magn", "_space_group_symop_ssg")) for tag in tags):
        raise InputError("magnetic and modulated space groups are not supported; export the cell in P 1")
    if hall := _first(tags, "_space_group_name_hall", "_symmetry_space_group_name_hall"):
        try:
            return [list(gemmi.symops_from_hall(hall[0]))]
        except (RuntimeError, ValueError):
            raise InputError(
                f"unknown Hall symbol {hall[0]!r}, and no symmetry operations are listed"
            ) from None
    symbol = _first(tags, "_space_group_name_h-m_alt", "_symmetry_space_group_name_h-m")
    symbol = symbol or _first(tags, *(tag for tag in tags if "name_h-m" in tag))
    name = (symbol or _first(tags, "_space_group_it_number", "_symmetry_int_tables_number") or ["P 1"])[0]
    name = re.sub(r" Z$", ":2", re.sub(r" S$", ":1", name.replace("_", "")))  # ICSD's marks of the origin
    group = gemmi.find_spacegroup_by_name(name, parameters[3], parameters[5])
    if group is None:
        group = gemmi.find_spacegroup_by_name(_short_symbol(name), parameters[3], parameters[5])
    if group is None:
        raise InputError(f"unknown space group {name!r}, and no symmetry operations are listed")
    if not symbol and 3 <= group.number <= 74:
        raise InputError(f"space group {name} has several settings; give its symbol or its operations")
    if group.ext in ("1", "2") and ":" not in name:
        code = "".join(tags.get("_space_group_it_coordinate_system_code", []))[:1]
        origins = code if code in ("1", "2") else "12"
        return [list(gemmi.SpaceGroup(f"{group.hm}:{origin}").operations()) for origin in origins]
    return [list(group.operations())]


def _short_symbol(name: str) -> str:
    """F m -3 m for F 4/m -3 2/m. gemmi knows few full symbols, and spglib all."""
    import spglib

    full, colon, origin = name.replace(" ", "").partition(":")
    with warnings.catch_warnings(action="ignore"):  # about how spglib reports errors
        for setting in map(spglib.get_spacegroup_type, range(1, _HALL_SETTINGS + 1)):
            if setting is not None and re.sub("[ _]", "", setting.international_full) == full:
                group = gemmi.find_spacegroup_by_ops(gemmi.symops_from_hall(setting.hall_symbol))
                return f"{group.hm}{colon}{origin}" if group else name
    return name


def _check_compound(atoms: Atoms, tags: Tags, rows: np.ndarray, formula: Counter[int]) -> None:
    """Refuse sites that make another compound than the file says it holds."""
    found = Counter(atoms.numbers.tolist())
    heavy = sum(formula.values()) - formula[1]
    units = (len(atoms) - found[1]) / heavy if heavy else found[1] / (formula[1] or 1)
    wrong = {
        z for z in found | formula if abs(found[z] - units * formula[z]) > _TOLERANCE * units * formula[z]
    }
    implicit = round(units * formula[1] - found[1]) if wrong == {1} else 0
    if "_atom_site_attached_hydrogens" in tags and (wrong or not formula[1]):
        implicit = round(_numbers(tags, "_atom_site_attached_hydrogens", 0)[rows].sum()) or implicit
    if implicit > 0:
        raise InputError(f"{implicit} hydrogens per cell are implicit (no coordinates): add them first")
    if formula and wrong:
        raise InputError(
            f"the sites make {atoms.get_chemical_formula()}, but _chemical_formula_sum says "
            f"{tags['_chemical_formula_sum'][0]}: add the missing atoms, or correct or delete the formula"
        )


def _check_count(atoms: Atoms, tags: Tags, formula: Counter[int], operations: int) -> None:
    """Too few atoms mean that the symmetry is missing, and too many that it is the wrong one."""
    stated = _numbers(tags, "_cell_formula_units_z", 0)[0]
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
    if not names_symmetry and (_numbers(tags, _MULTIPLICITY, 1) > 1).any():
        raise InputError(
            "the sites have multiplicities above 1, but the file gives no space group or operations"
        )


def _choose_origin(fits: list[tuple[Atoms, np.ndarray]], tags: Tags) -> Atoms:
    """The origin choice that gives the stated multiplicities, where Z has not decided."""
    if _MULTIPLICITY in tags:
        stated = _numbers(tags, _MULTIPLICITY, 0)
        fits = [(atoms, rows) for atoms, rows in fits if (np.bincount(rows)[rows] == stated[rows]).all()]
    if len(fits) != 1:
        raise InputError(
            "the space group has two origin choices and the file names neither: "
            "add :1 or :2 to its symbol, or list the symmetry operations"
        )
    return fits[0][0]
