"""pymatgen's and phonopy's structures as ASE's, from objects or from JSON, without importing either."""

import json
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, TypeGuard

import numpy as np
from ase import Atoms

from cellsmith.atoms.files.elements import element_number
from cellsmith.atoms.files.fields import check_occupancies, fix_atoms, per_atom_array
from cellsmith.atoms.files.frames import Frame
from cellsmith.atoms.files.streams import OpenInput, check_atom_count
from cellsmith.core.errors import InputError

_ARRAY_NAMES = {"magmom": "initial_magmoms", "charge": "initial_charges"}
_VISIBLE = re.compile(r"\S")
_ID_KEYS = ("material_id", "entry_id", "mat_id", "id")


def convert(item: Any) -> Atoms:
    """An ASE Atoms (as it is), a pymatgen Structure or Molecule, or a PhonopyAtoms."""
    if isinstance(item, Atoms):
        return item
    ancestors = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(item).__mro__}
    if ancestors & {("pymatgen", "IStructure"), ("pymatgen", "IMolecule")}:
        return _from_pymatgen(item.as_dict())
    if ("phonopy", "PhonopyAtoms") in ancestors:
        return Atoms(
            numbers=[element_number(symbol) for symbol in item.symbols],
            cell=item.cell,
            scaled_positions=item.scaled_positions,
            masses=item.masses,
            magmoms=item.magnetic_moments,
            pbc=True,
        )
    raise InputError(
        "expected an ASE Atoms, a pymatgen Structure or Molecule, or a PhonopyAtoms, "
        f"not {type(item).__name__}"
    )


def frames(source: OpenInput) -> Iterator[Frame]:
    """Every pymatgen structure in a JSON or JSON Lines file, however deep, or every row of ASE's JSON."""
    text = source.read_text()
    decoder = json.JSONDecoder()
    position = 0
    while start := _VISIBLE.search(text, position):
        try:
            document, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise InputError(f"bad JSON syntax in line {error.lineno}, column {error.colno}") from None
        if isinstance(document, dict) and "nextid" in document and "ids" in document:
            from cellsmith.atoms.files.databases import json_frames

            yield from json_frames(text)
        else:
            yield from _find(document, None)


def _find(node: object, name: object) -> Iterator[Frame]:
    """A structure is named by an id beside it, or by its key in a mapping of structures."""
    if _is_structure(node):
        yield partial(_from_pymatgen, node, name)
    elif isinstance(node, dict):
        name = next((node[key] for key in _ID_KEYS if isinstance(node.get(key), str | int)), name)
        for key, child in node.items():
            is_named_by_key = _is_structure(child) and "structure" not in key
            yield from _find(child, key if is_named_by_key else name)
    elif isinstance(node, list):
        for child in node:
            yield from _find(child, name)


def _is_structure(node: object) -> TypeGuard[dict[str, Any]]:
    return isinstance(node, dict) and isinstance(node.get("sites"), list)


def _from_pymatgen(stored: dict[str, Any], name: object = None) -> Atoms:
    sites = stored["sites"]
    check_atom_count(len(sites))
    check_occupancies(species.get("occu", 1) for site in sites for species in site["species"])
    if any(len(site["species"]) != 1 for site in sites):
        raise InputError("a site holds several species, or none: make an ordered structure")
    atoms = Atoms(numbers=[element_number(site["species"][0]["element"]) for site in sites])
    if "lattice" in stored:
        atoms.cell = stored["lattice"]["matrix"]
        atoms.pbc = stored["lattice"].get("pbc", True)
        atoms.set_scaled_positions([site["abc"] for site in sites])
    else:
        atoms.positions = [site["xyz"] for site in sites]
    properties = stored.get("properties") or {}
    atoms.info = {key: _unwrap(value) for key, value in properties.items()}
    atoms.info.update({key: stored[key] for key in ("charge", "spin_multiplicity") if stored.get(key)})
    if name is not None:
        atoms.info.setdefault("id", name)
    _copy_site_properties(atoms, sites)
    return atoms


def _copy_site_properties(atoms: Atoms, sites: list[dict[str, Any]]) -> None:
    properties = [site.get("properties") or {} for site in sites]
    for key in dict.fromkeys(key for site in properties for key in site):
        values = [_unwrap(site.get(key)) for site in properties]
        if key == "selective_dynamics":
            moves = np.array([[True] * 3 if flags is None else flags for flags in values], bool)
            fix_atoms(atoms, ~moves, along_cell=atoms.cell.rank == 3)
            continue
        array = per_atom_array(values)
        key = _ARRAY_NAMES.get(key, key) if array.dtype != object else key
        atoms.arrays.setdefault(key, array)
    states = [site["species"][0].get("oxidation_state") or 0 for site in sites]
    if any(states):
        atoms.arrays.setdefault("oxi_states", np.array(states, float))


def _unwrap(value: Any) -> object:
    """Arrays and magnetic moments, as pymatgen stores them."""
    if isinstance(value, dict) and value.get("@class") in ("array", "Magmom"):
        return _unwrap(value.get("data", value.get("moment")))
    return value.moment if type(value).__name__ == "Magmom" else value
