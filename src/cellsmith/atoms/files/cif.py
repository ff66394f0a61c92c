"""CIF. gemmi parses the file and knows the space groups; what is not one ordered compound is refused."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import cast

import gemmi
import numpy as np
from ase import Atoms
from ase.cell import Cell
from ase.data import atomic_numbers, chemical_symbols

from cellsmith.atoms.files.fields import check_occupancies, element_number, unpack_note
from cellsmith.atoms.files.frames import Frame
from cellsmith.atoms.files.streams import MAX_ATOMS, check_atom_count, read_text
from cellsmith.core.errors import InputError

_NOTE = "_cellsmith_result"
_CELL_TAGS = [f"_cell_length_{axis}" for axis in "abc"] + [
    f"_cell_angle_{a}" for a in ("alpha", "beta", "gamma")
]
_SAME_SITE = 0.2  # A. Images this near are one atom whose coordinates were rounded.
_TOO_NEAR = 0.5  # A. No bond is this short.
Tags = dict[str, list[str]]


def frames(path: Path) -> Iterator[Frame]:
    text = read_text(path)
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
    parameters = [_numbers(tags, tag)[0] for tag in _CELL_TAGS if tag in tags or _CELL_TAGS[0] in tags]
    if parameters and not (min(parameters) > 0 and gemmi.UnitCell(*parameters).volume > 0):
        raise InputError(f"the cell's lengths and angles, {parameters}, enclose no volume")
    cell = Cell.fromcellpar(parameters) if parameters else Cell.new()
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
            atoms, origins = _expand(numbers, cell.scaled_positions(positions), cell, operations)
            _check_compound(atoms, tags, kept[origins], formula)
            fits.append((atoms, kept[origins]))
        except InputError as error:
            errors.append(error)
    if not fits:
        raise errors[0]
    return fits[0][0] if len(fits) == 1 else _choose_origin(fits, tags, formula)


def _tags(text: str) -> Tags:
    """Each tag's values, in lower case and with CIF 2's dots as underscores. A missing value is empty."""
    # Outside quotes gemmi allows only ASCII, and names of blocks and authors are not always so.
    body = re.sub(r"\A[ \t]*data_.*", "", text, flags=re.IGNORECASE).encode("ascii", "backslashreplace")
    try:
        block = gemmi.cif.read_string(b"data_block" + body, check_level=0)[0]
    except (ValueError, RuntimeError) as error:
        raise InputError(
            re.sub(r"^\w+:(\d+)\S*", r"bad CIF syntax in line \1 of the block:", str(error))
        ) from None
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
    if typed or not name[1:2].isalpha():
        return element_number(name)
    name = re.sub("(?i)^wat", "O", name)
    readings = list(
        dict.fromkeys(n for s in (name[:2], name[:1]) if (n := atomic_numbers.get(s.capitalize())))
    )
    readings = [number for number in readings if number in formula] or readings
    if len(readings) > 1 and name[1].isupper():
        options = " or ".join(chemical_symbols[number] for number in readings)
        raise InputError(f"site {name} could be {options}; add _atom_site_type_symbol")
    return readings[0] if readings else element_number(name)


def _symmetries(tags: Tags, parameters: list[float]) -> list[list[gemmi.Op]]:
    """The file's operations, or those of its space group: two sets where the origin choice is not given."""
    if triplets := _first(tags, "_space_group_symop_operation_xyz", "_symmetry_equiv_pos_as_xyz"):
        return [[gemmi.Op(triplet.lower()) for triplet in triplets]]
    if any(tag.startswith(("_space_group_symop_magn", "_space_group_symop_ssg")) for tag in tags):
        raise InputError("magnetic and modulated space groups are not supported; export the cell in P 1")
    if hall := _first(tags, "_space_group_name_hall", "_symmetry_space_group_name_hall"):
        return [list(gemmi.symops_from_hall(hall[0]))]
    symbol = _first(tags, "_space_group_name_h-m_alt", "_symmetry_space_group_name_h-m")
    name = (symbol or _first(tags, "_space_group_it_number", "_symmetry_int_tables_number") or ["P 1"])[0]
    name = re.sub(r" Z$", ":2", re.sub(r" S$", ":1", name.replace("_", "")))  # ICSD's marks of the origin
    group = gemmi.find_spacegroup_by_name(name, parameters[3], parameters[5])
    if group is None:
        raise InputError(f"unknown space group {name!r}, and no symmetry operations are listed")
    if not symbol and 3 <= group.number <= 74:
        raise InputError(f"space group {name} has several settings; give its symbol or its operations")
    if group.ext in ("1", "2") and ":" not in name:
        code = "".join(tags.get("_space_group_it_coordinate_system_code", []))[:1]
        origins = code if code in ("1", "2") else "12"
        return [list(gemmi.SpaceGroup(f"{group.hm}:{origin}").operations()) for origin in origins]
    return [list(group.operations())]


def _expand(
    numbers: np.ndarray, scaled: np.ndarray, cell: Cell, operations: list[gemmi.Op]
) -> tuple[Atoms, np.ndarray]:
    """Every image once, and the site that each came from."""
    from scipy.spatial import KDTree

    seitz = np.array([operation.float_seitz() for operation in operations])
    if len(numbers) * len(operations) > MAX_ATOMS:  # count the images before making them
        moves = (scaled @ matrix[:3, :3].T + matrix[:3, 3] - scaled for matrix in seitz)
        stabilizers = sum((np.abs(move - np.rint(move)) < 1e-3).all(axis=1) for move in moves)
        check_atom_count(round((len(operations) / np.maximum(stabilizers, 1)).sum()))
    images = (np.einsum("oij,sj->soi", seitz[:, :3, :3], scaled) + seitz[:, :3, 3]).reshape(-1, 3) % 1 % 1
    origins = np.repeat(np.arange(len(numbers)), len(operations))
    rounded = np.column_stack([np.rint(images * 1e5) % 1e5, numbers[origins]])
    distinct = np.sort(np.unique(rounded, axis=0, return_index=True)[1])
    images, origins = images[distinct], origins[distinct]
    check_atom_count(len(images))
    if cell.volume < 0.05 * len(images):
        raise InputError(f"{len(images)} atoms do not fit in a cell of {cell.volume:.3g} A^3")
    heights = 1 / cell.reciprocal().lengths()
    tree = KDTree(images * heights % heights, boxsize=heights)
    first, second = tree.query_pairs(_TOO_NEAR, p=np.inf, output_type="ndarray").T
    gaps = images[second] - images[first]
    distances = np.linalg.norm((gaps - np.rint(gaps)) @ cell.array, axis=1)
    same = (distances < _SAME_SITE) & (numbers[origins[first]] == numbers[origins[second]])
    for pair in np.flatnonzero(~same & (distances < _TOO_NEAR))[:1]:
        a, b = (chemical_symbols[numbers[origins[end[pair]]]] for end in (first, second))
        raise InputError(
            f"{a} and {b} lie {distances[pair]:.2f} A apart: a disordered site, or wrong symmetry"
        )
    images, origins = np.delete(images, second[same], axis=0), np.delete(origins, second[same])
    return Atoms(numbers=numbers[origins], scaled_positions=images, cell=cell, pbc=True), origins


def _check_compound(atoms: Atoms, tags: Tags, rows: np.ndarray, formula: Counter[int]) -> None:
    """Refuse sites that make another compound than the file says it holds."""
    found = Counter(atoms.numbers.tolist())
    heavy = sum(formula.values()) - formula[1]
    units = (len(atoms) - found[1]) / heavy if heavy else found[1] / (formula[1] or 1)
    wrong = {z for z in found | formula if abs(found[z] - units * formula[z]) > 0.02 * units * formula[z]}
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


def _choose_origin(fits: list[tuple[Atoms, np.ndarray]], tags: Tags, formula: Counter[int]) -> Atoms:
    """The origin choice that gives the stated number of atoms."""
    if "_atom_site_symmetry_multiplicity" in tags:
        stated = _numbers(tags, "_atom_site_symmetry_multiplicity", 0)
        fits = [(atoms, rows) for atoms, rows in fits if (np.bincount(rows)[rows] == stated[rows]).all()]
    elif formula and "_cell_formula_units_z" in tags:
        count = _numbers(tags, "_cell_formula_units_z")[0] * sum(formula.values())
        fits = [fit for fit in fits if len(fit[0]) == round(count)]
    if len(fits) != 1:
        raise InputError(
            "the space group has two origin choices and the file names neither: "
            "add :1 or :2 to its symbol, or list the symmetry operations"
        )
    return fits[0][0]
