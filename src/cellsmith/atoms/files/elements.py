"""Which element a name, a type or a mass stands for. Whatever could mean two things is refused."""

import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from ase import Atoms
from ase.data import atomic_masses, atomic_numbers, chemical_symbols, covalent_radii

from cellsmith.core.errors import InputError

HOW_TO_NAME_TYPES = "give each type's element in order, as in --types Bi Te (types= in Python)"
_LAST_WEIGHED = 96  # heavier elements have no standard mass, and no ordinary compounds
_POLONIUM = 84  # its mass is within 0.003 of bismuth's
_DEUTERIUM_MASS = 2.014
_DEUTERIUM_TOLERANCE = 0.005
# Tables of masses differ by this much. CH2 is 0.02 heavier than N.
_MASS_TOLERANCE = 0.012
_RELATIVE_MASS_TOLERANCE = 1e-3
# A named element's mass may be this far off, as an isotope's is.
_ISOTOPE_SHIFT = 2.1
_RELATIVE_ISOTOPE_SHIFT = 0.05
_DEUTERIUM = re.compile(r"D(?![A-Za-z])")
_EXACT_MASS = 1e-3  # within which a mass tells polonium from bismuth
_GROUP = re.compile(r"(?:CO|HO|PO)\d+(?![\d+])|[HD][23]O|C\d*H\d|OH(?![a-z])")
# Elements in capitals that force fields and proteins use for atoms of H, C, N, O, P or S.
_ATOM_NAME = re.compile(r"(?:C[ADEMORS]|H[EFGO]|N[ABDEP]|OS|P[ABO]|S[EM])(?![A-Za-z])")
_SHORTEST_BOND = 0.72  # of the summed covalent radii. C-N read as Ca-N has 0.6, and Co=O has 0.84
_HELIUM_AND_NEON = (2, 10)
_SHORTEST_NOBLE_CONTACT = 1.7  # A, of He and Ne, whose covalent radii say nothing


@lru_cache(maxsize=4096)
def element_number(name: str) -> int:
    """The element of Fe, FE, Fe1, Fe3+, Fe_pv, Fe/3a0f or D."""
    letters = re.split("[^A-Za-z]", name)[0]
    number = 1 if letters == "D" else atomic_numbers.get(letters.capitalize(), 0)
    if _GROUP.match(name) or (number > _LAST_WEIGHED and letters.isupper()):  # NO3, NH4, CN
        raise InputError(f"{name[:40]!r} names a group of atoms, not an element; list each atom")
    if not number:
        raise InputError(f"{name[:40]!r} is not an element")
    return number


def leading_elements(label: str) -> list[int]:
    """The elements that a label may start with, in any case. That of two letters comes first."""
    symbols = dict.fromkeys([label[:2].capitalize(), label[:1].upper()])
    return [atomic_numbers[symbol] for symbol in symbols if atomic_numbers.get(symbol)]


@lru_cache(maxsize=4096)
def _sure_number(name: str) -> int:
    """Zero for a name that could be an atom's name as well."""
    return 0 if _ATOM_NAME.match(name) else element_number(name)


def numbers_of_names(names: Sequence[str], positions: np.ndarray) -> np.ndarray:
    """CA is calcium only if it has room to be: a protein's CA is carbon."""
    numbers = list(map(_sure_number, names))
    if all(numbers):
        return np.array(numbers)
    from scipy.spatial import KDTree

    doubtful = np.flatnonzero(np.equal(numbers, 0))
    elements = np.array(list(map(element_number, names)))
    if len(names) == 1 or not np.isfinite(positions).all():
        return elements
    distances, nearest = KDTree(positions).query(positions[doubtful], k=[2])  # the first is the atom itself
    distances = distances.ravel()
    nearest = nearest.ravel()
    room = _SHORTEST_BOND * (covalent_radii[elements[doubtful]] + covalent_radii[elements[nearest]])
    room[np.isin(elements[doubtful], _HELIUM_AND_NEON)] = _SHORTEST_NOBLE_CONTACT
    if (distances < room).any():
        first = np.argmax(distances < room)
        atom = doubtful[first]
        raise InputError(
            f"{names[atom]!r} lies {distances[first]:.2f} A from its neighbour, so it is an atom's name and "
            f"not the element {chemical_symbols[elements[atom]]}; write each atom's element"
        )
    return elements


def checked_types(types: Sequence[str] | None) -> tuple[int, ...]:
    if types is None:
        return ()
    symbols = types.replace(",", " ").split() if isinstance(types, str) else list(types)
    if not symbols:
        raise InputError(f"no element is given for the types; {HOW_TO_NAME_TYPES}")
    for symbol in symbols:
        if not (isinstance(symbol, str) and atomic_numbers.get(symbol)):
            raise InputError(f"the types must be element symbols such as Bi Te, and {symbol!r} is none")
    return tuple(atomic_numbers[symbol] for symbol in symbols)


def numbers_of_types(kinds: Sequence[int] | np.ndarray, types: tuple[int, ...]) -> np.ndarray:
    """The elements of atoms whose types are numbered from 1."""
    if not types:
        raise InputError(f"the atoms have numbered types and no elements; {HOW_TO_NAME_TYPES}")
    indices = np.asarray(kinds) - 1
    outside = indices[(indices < 0) | (indices >= len(types))]
    if outside.size:
        raise InputError(
            f"there is an atom of type {outside[0] + 1}, and --types names types 1 to {len(types)}"
        )
    return np.array(types)[indices]


def number_of_mass(mass: float) -> int | None:
    """The one element of this mass, closely enough to tell CH2 from N."""
    if abs(mass - _DEUTERIUM_MASS) < _DEUTERIUM_TOLERANCE:
        return 1
    errors = np.abs(atomic_masses[: _LAST_WEIGHED + 1] - mass)
    errors[0] = np.inf
    near = np.flatnonzero(errors <= _tolerance_of(mass))
    if _POLONIUM in near and not _rounding_of(mass) and errors.min() < _EXACT_MASS:
        return int(errors.argmin())
    return int(near[0]) if len(near) == 1 else None


def is_other_mass(number: int, mass: float) -> bool:
    """Than any isotope of the element has."""
    return bool(abs(atomic_masses[number] - mass) > max(_ISOTOPE_SHIFT, _RELATIVE_ISOTOPE_SHIFT * mass))


def keep_isotope(atoms: Atoms, chosen: np.ndarray, mass: float) -> None:
    """Give atoms of one element a file's mass, unless that is the usual one or a placeholder."""
    number = atoms.numbers[chosen][0]
    if abs(atomic_masses[number] - mass) > _tolerance_of(mass) and not is_other_mass(number, mass):
        atoms.set_masses(np.where(chosen, mass, atoms.get_masses()))


def keep_deuterium(atoms: Atoms, names: Sequence[str]) -> None:
    """`names` has one for each atom."""
    heavy = list(filter(_DEUTERIUM.match, set(names)))
    if heavy and not atoms.has("masses"):
        keep_isotope(atoms, np.isin(names, heavy), _DEUTERIUM_MASS)


def _tolerance_of(mass: float) -> float:
    return max(_RELATIVE_MASS_TOLERANCE * mass, _MASS_TOLERANCE, _rounding_of(mass))


def _rounding_of(mass: float) -> float:
    """Half a unit of the last digit, if the mass is given with one decimal at most."""
    if mass == np.round(mass):
        return 0.5
    return 0.05 if mass == np.round(mass, 1) else 0
