"""Radial distribution functions: the density of one element at r from another, over its mean density."""

from itertools import combinations_with_replacement

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols

from cellsmith.atoms.driver.results import volumes
from cellsmith.atoms.space.contacts import TooDense, find_contacts
from cellsmith.potentials.neighbours import search_lattice

REACH = 6.0  # A
EDGES = np.linspace(0, REACH, 121)
RADII = (EDGES[1:] + EDGES[:-1]) / 2
SHELLS = 4 / 3 * np.pi * np.diff(EDGES**3)
ENOUGH_ATOMS = 20_000  # over all the samples that are used, for a smooth curve
MOST_ELEMENTS = 3  # whose pairs are told apart


def _pairs(numbers: np.ndarray) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Which atoms are at either end of each kind of pair."""
    elements = np.unique(numbers).tolist()
    if len(elements) > MOST_ELEMENTS:
        return {"all": (numbers >= 0, numbers >= 0)}
    return {
        f"{chemical_symbols[a]}-{chemical_symbols[b]}": (numbers == a, numbers == b)
        for a, b in combinations_with_replacement(elements, 2)
    }


def distributions(samples: np.ndarray, atoms: Atoms) -> dict[str, np.ndarray]:
    """At `RADII`. What is not periodic all round has no density, and is compared with a sphere of `REACH`."""
    used = samples[:: -max(len(samples) * len(atoms) // ENOUGH_ATOMS, 1)]
    pairs = _pairs(atoms.numbers)
    found = {name: np.zeros(len(RADII)) for name in pairs}
    for sample in used:
        lattice = search_lattice(sample["cell"], atoms.pbc)
        try:
            contacts = find_contacts(sample["positions"].astype(float), lattice, REACH)
        except TooDense:
            return {}
        volume = volumes(lattice) if atoms.pbc.all() else SHELLS.sum()
        for name, (near, far) in pairs.items():
            ends = ((contacts.first, contacts.second), (contacts.second, contacts.first))
            counts = sum(np.histogram(contacts.length[near[i] & far[j]], EDGES)[0] for i, j in ends)
            found[name] += counts * volume / (near.sum() * far.sum() * SHELLS * len(used))
    return found
