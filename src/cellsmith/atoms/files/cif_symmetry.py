"""The symmetry operations of a CIF block: those that it lists, or else those of the space group it names."""

import re
import warnings

import gemmi

from cellsmith.atoms.files.cif_tags import Tags, first_of
from cellsmith.atoms.files.symmetry import operation_of
from cellsmith.core.errors import InputError

_HALL_SETTINGS = 530
_WITH_SETTINGS = range(3, 75)  # monoclinic and orthorhombic groups, whose number does not fix the axes


def symmetries_of(tags: Tags, alpha: float, gamma: float) -> list[list[gemmi.Op]]:
    """One set of operations, or two where the origin choice is not given. The angles tell R from H axes."""
    triplets = first_of(tags, "_space_group_symop_operation_xyz", "_symmetry_equiv_pos_as_xyz")
    if triplets:
        return [[operation_of(triplet) for triplet in triplets]]
    if any(tag.startswith(("_space_group_symop_magn", "_space_group_symop_ssg")) for tag in tags):
        raise InputError("magnetic and modulated space groups are not supported; export the cell in P 1")
    hall = first_of(tags, "_space_group_name_hall", "_symmetry_space_group_name_hall")
    if hall:
        return [_hall_operations(hall[0])]
    return [list(group.operations()) for group in _named_groups(tags, alpha, gamma)]


def _hall_operations(symbol: str) -> list[gemmi.Op]:
    try:
        return list(gemmi.symops_from_hall(symbol))
    except (RuntimeError, ValueError):
        raise InputError(f"unknown Hall symbol {symbol!r}, and no symmetry operations are listed") from None


def _named_groups(tags: Tags, alpha: float, gamma: float) -> list[gemmi.SpaceGroup]:
    other_spellings = [tag for tag in tags if "name_h-m" in tag]
    symbol = first_of(tags, "_space_group_name_h-m_alt", "_symmetry_space_group_name_h-m", *other_spellings)
    number = first_of(tags, "_space_group_it_number", "_symmetry_int_tables_number")
    name = (symbol or number or ["P 1"])[0].replace("_", "")
    name = re.sub(r" S$", ":1", name)  # ICSD's marks of the origin
    name = re.sub(r" Z$", ":2", name)
    group = gemmi.find_spacegroup_by_name(name, alpha, gamma)
    if group is None:
        group = gemmi.find_spacegroup_by_name(_short_symbol(name), alpha, gamma)
    if group is None:
        raise InputError(f"unknown space group {name!r}, and no symmetry operations are listed")
    if not symbol and group.number in _WITH_SETTINGS:
        raise InputError(f"space group {name} has several settings; give its symbol or its operations")
    if group.ext not in ("1", "2") or ":" in name:
        return [group]
    code = "".join(tags.get("_space_group_it_coordinate_system_code", []))[:1]
    origins = [code] if code in ("1", "2") else ["1", "2"]
    return [gemmi.SpaceGroup(f"{group.hm}:{origin}") for origin in origins]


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
