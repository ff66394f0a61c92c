"""Crystals of any space group, and a view of the symmetry that force calls use."""

import warnings
from contextlib import contextmanager
from functools import cache
from unittest import mock

import numpy as np
from ase import Atoms
from ase.spacegroup import Spacegroup

import cellsmith
from cellsmith.potentials.symmetry.search import OrbitSearch

# One space group of each point group, with screws, glides and centring where it has them.
OF_EACH_POINT_GROUP = [1, 2, 4, 9, 14, 19, 33, 62, 76, 82, 86, 92, 102, 114, 136, 144]
OF_EACH_POINT_GROUP += [148, 152, 161, 165, 169, 174, 176, 178, 186, 190, 194, 198, 205, 212, 218, 223]
VOLUME = 22.0  # cubic A for each atom
CLOSEST = 1.1  # A


def _distinct(fractions):
    offsets = fractions[:, None] - fractions
    is_same = np.abs(offsets - offsets.round()).max(axis=2) < 1e-9
    return fractions[~np.triu(is_same, 1).any(axis=0)]


@cache
def crystal_of(group, elements=(8, 12, 14)):
    """The elements are on a general site, at the origin, and on an axis or mirror."""
    rng = np.random.default_rng(group)
    rotations, translations = Spacegroup(group).get_op()
    while True:
        general, near_special = rng.random((2, 3))
        n = rng.integers(len(rotations))
        special = near_special
        for _ in range(11):  # the mean over the powers of an operation, which it keeps unless it glides
            near_special = rotations[n] @ near_special + translations[n]
            special = special + near_special
        orbits = [_distinct(rotations @ site + translations) for site in (general, np.zeros(3), special / 12)]
        fractions = np.concatenate(orbits)
        shape = np.eye(3) + rng.uniform(-0.15, 0.15, (3, 3))
        cell = np.linalg.cholesky((rotations.mT @ shape @ shape.T @ rotations).mean(axis=0))
        cell *= (VOLUME * len(fractions) / np.linalg.det(cell)) ** (1 / 3)
        offsets = fractions[:, None] - fractions
        distances = np.linalg.norm((offsets - offsets.round()) @ cell, axis=2)
        if np.sort(distances, axis=1)[:, 1].min() > CLOSEST:
            numbers = np.repeat(elements, list(map(len, orbits)))
            return Atoms(numbers, scaled_positions=fractions, cell=cell, pbc=True)


def disguised(atoms, seed):
    """The same crystal: turned, shifted, shuffled and unwrapped, in a skewed cell that may be left-handed."""
    rng = np.random.default_rng(seed)
    atoms = atoms[rng.permutation(len(atoms))]
    shear = np.eye(3) + np.tril(rng.integers(-3, 4, (3, 3)), -1)
    cell = (shear @ atoms.cell.array)[rng.permutation(3)]
    positions = atoms.positions + rng.normal(size=3) + rng.integers(-2, 3, (len(atoms), 3)) @ cell
    turn = np.linalg.qr(rng.normal(size=(3, 3)))[0]
    return Atoms(atoms.numbers, positions @ turn, cell=cell @ turn, pbc=True)


def spglib_orbits(atoms, mirrors=True):
    """How many there are."""
    import spglib

    fractions = atoms.get_scaled_positions()
    with warnings.catch_warnings(action="ignore"):  # about how spglib reports errors
        group = spglib.get_symmetry((atoms.cell.array, fractions, atoms.numbers), 1e-7)
    kept = mirrors | (np.linalg.det(group["rotations"]) > 0)
    unseen = np.ones(len(atoms), bool)
    count = 0
    while unseen.any():
        images = group["rotations"][kept] @ fractions[unseen.argmax()] + group["translations"][kept]
        offsets = images[:, None] - fractions
        unseen &= ~(np.abs(offsets - offsets.round()).max(axis=2) < 1e-5).any(axis=0)
        count += 1
    return count


@contextmanager
def computed_atoms():
    """Yield a list, which gains the number of atoms that are computed in each force call with a search."""
    counts = []
    search = OrbitSearch.__call__

    def counting(self):
        search(self)
        counts.append(int(self.orbits.is_computed.sum()))

    with mock.patch.object(OrbitSearch, "__call__", counting):
        yield counts


def differences(structures, model):
    """The largest that symmetry makes to energy an atom, forces and stress. Then their largest values."""
    results = [cellsmith.evaluate(structures, model, symmetry=symmetry) for symmetry in (True, False)]
    rows = []
    for reduced, whole in zip(*results, strict=True):
        assert reduced.info["status"] == "evaluated"
        ours, exact = (
            [atoms.get_potential_energy() / len(atoms), atoms.get_forces(), atoms.calc.results["stress"]]
            for atoms in (reduced, whole)
        )
        rows.append([[np.abs(a - b).max(), np.abs(b).max()] for a, b in zip(ours, exact, strict=True)])
    return np.max(rows, axis=0).T
