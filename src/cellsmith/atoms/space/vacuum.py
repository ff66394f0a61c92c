"""Tells a bulk crystal from a sheet, wire or molecule in vacuum, by geometry that no choice of basis changes.

A structure is bulk if the graph of its contacts is periodic along every periodic cell vector. If it is not,
the width of the gap and the kind of thing that it parts decide. Lengths are in A, between the atoms' centres.
"""

from enum import StrEnum
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers, covalent_radii

from cellsmith.atoms.space.contacts import Contacts, TooDense, connect, find_contacts
from cellsmith.atoms.space.space_group import space_group
from cellsmith.potentials.batch import CLOSEST

# Each of these is added to the sum of two covalent radii.
BOND = 0.5
LEAST_CONTACT = 0.7  # binds only for the largest atoms, such as caesium
TOUCH = 2.0  # neighbours in a solid of molecules or layers; graphite has 1.8
METAL_CONTACT = 2.3
NONMETAL_CONTACT = 3.0  # van der Waals gaps are wide before they are relaxed: 2.9 among 500 WBM crystals

LONGEST_TOUCH = 3.9
LONGEST_METAL_CONTACT = 4.4
NARROW_VACUUM = 4.95  # a slab with 5 A of vacuum has it, and no one of those 500 crystals does
WIDEST_LAYER_GAP = 5.5  # between halogens or chalcogens, a gap up to this may still be a layered crystal's
WIDE_VACUUM = 7.0  # beyond the cutoffs of the models
MANY_ATOMS = 100  # with more, the bonds alone are tried first, as they take far less time to find
REGULAR_SHARE = 0.75  # of the atoms of something that was built
SHORTEST_BOND = 0.66  # of the sum of the covalent radii; the shortest in those crystals
MOST_RATTLED = 4  # atoms. Among so few, one bond that is too long or short hides that they were built
METAL_BONDS = 3  # the fewest that a metal atom has at a surface

# One loose random cell in a hundred is by chance a sheet, wire or molecule with vacuum around it.
MOST_BY_CHANCE = 20  # atoms; 16 was the most among 19,000 such cells
MOST_WELL_BONDED_BY_CHANCE = 7  # 6 was the most with usual bonds throughout
WIDEST_BY_CHANCE = 10.0
SHORTEST_METAL_BOND = 0.8  # like SHORTEST_BOND, between two metals
SYMMETRY_TOLERANCE = 0.2  # a rattled slab keeps its symmetry within this


def _elements(symbols: str) -> np.ndarray:
    return np.isin(np.arange(len(covalent_radii)), [atomic_numbers[symbol] for symbol in symbols.split()])


NONMETALS = _elements("H He B C N O F Ne P S Cl Ar As Se Br Kr Te I Xe Rn")
NOBLE_GASES = _elements("He Ne Ar Kr Xe Rn")
LAYER_FACES = _elements("S Se Te Cl Br I")

# For `surely_bulk`: an atom covers this far along a plane's normal. Atoms whose covers meet are near enough.
COVER_MARGIN = 0.7
COVER = np.minimum(covalent_radii + COVER_MARGIN, LONGEST_TOUCH / 2)
PLANES = np.indices((3, 3, 3)).reshape(3, -1).T[14:] - 1  # the 13 whose indices are 0, 1 or -1
SLICES = 32  # of a plane spacing, a bit each
LEAST_PACKING = 0.09  # the share of the volume in covalent spheres; silicon has 0.29
FULL_PACKING = 0.45  # more than one layer of atoms has, with NARROW_VACUUM above it
TIE_BREAK = 0.999  # in reducing a basis, so that a tie does not go back and forth
RIGHT_ANGLE = 1e-3  # the largest cosine of one


class Kind(StrEnum):
    BULK = "bulk"
    VACUUM = "vacuum"
    AMBIGUOUS = "ambiguous"


class Shape(NamedTuple):
    kind: Kind
    directions: np.ndarray  # [0 to 3, 3], orthonormal: those in which it is periodic, if the gap is vacuum


def _reduced(bases: np.ndarray) -> np.ndarray:
    """Shorten each vector by the others until none gets shorter. Shapes are [vector, axis, structure]."""
    bases = bases.copy()
    changed = True
    while changed:
        changed = False
        for by in range(3):
            shares = (bases * bases[by]).sum(axis=1)
            multiples = np.rint(TIE_BREAK * shares / shares[by])
            multiples[by] = 0
            bases -= multiples[:, None] * bases[by]
            changed |= bool(multiples.any())
    return bases


def surely_bulk(
    positions: np.ndarray, numbers: np.ndarray, sizes: np.ndarray, lattices: np.ndarray, packings: np.ndarray
) -> np.ndarray:
    """A quick test of many structures at once, which most small crystals pass. False decides nothing.

    Vacuum in a small, well filled cell leaves an empty layer along a lattice plane whose spacing is wide. So
    the widest planes are taken from the reduced reciprocal lattice, and atoms must cover each spacing.
    """
    normals = _reduced(np.linalg.inv(lattices).transpose(2, 1, 0))
    shortest, second, _ = np.sort((normals * normals).sum(axis=1), axis=0)
    others_are_narrow = 2 * shortest + second > NARROW_VACUUM**-2  # bounds the planes with a higher index
    too_full_for_a_gap = (2 * shortest + second > WIDE_VACUUM**-2) & (packings > FULL_PACKING)
    candidates = (others_are_narrow & (packings > LEAST_PACKING)) | too_full_for_a_gap
    if not candidates.any():
        return candidates
    weights = PLANES.T.astype(np.float32)[:, :, None]
    phases = (np.repeat(normals, sizes, axis=2) * positions.T).sum(axis=1)
    phases = (SLICES * (phases - np.floor(phases))).astype(np.float32)
    centres = weights[0] * phases[0] + weights[1] * phases[1] + weights[2] * phases[2]  # [plane, atom]
    planes = (weights[:, :, None] * normals[:, None]).sum(axis=0)
    slices_in_an_angstrom = (SLICES * np.sqrt((planes * planes).sum(axis=1))).astype(np.float32)
    reach = np.repeat(slices_in_an_angstrom, sizes, axis=1) * COVER[numbers].astype(np.float32)
    count = np.minimum(2 * reach + 0.5, SLICES).astype(np.uint64)
    first = (centres - np.minimum(reach, SLICES) + (4 * SLICES + 0.5)).astype(np.uint64) % SLICES
    covered = np.bitwise_or.reduceat(((1 << count) - 1) << first, sizes.cumsum() - sizes, axis=1)
    covered = (covered | covered >> SLICES) % (1 << SLICES)
    return candidates & (covered == (1 << SLICES) - 1).all(axis=0)


class _ContactGraph:
    """One structure's contacts, up to any length."""

    def __init__(self, atoms: Atoms, lattice: np.ndarray, cutoff: float) -> None:
        self.atoms = atoms
        self.lattice = lattice
        radii = covalent_radii[atoms.numbers]
        self.contacts = find_contacts(atoms.positions, lattice, max(cutoff, 2 * radii.max() + LEAST_CONTACT))
        self.radii = radii[self.contacts.first] + radii[self.contacts.second]

    def between(self, elements: np.ndarray) -> np.ndarray:
        chosen = elements[self.atoms.numbers]
        return chosen[self.contacts.first] & chosen[self.contacts.second]

    def within(self, length: np.ndarray | float) -> Contacts:
        return self.contacts.where(self.contacts.length < np.maximum(length, self.radii + LEAST_CONTACT))

    def directions(self, length: np.ndarray | float) -> np.ndarray:
        return connect(self.within(length), len(self.atoms), self.lattice).directions

    def contact_length(self) -> np.ndarray:
        nonmetal = np.minimum(self.radii + NONMETAL_CONTACT, NARROW_VACUUM)
        metal = np.minimum(self.radii + METAL_CONTACT, LONGEST_METAL_CONTACT)
        return np.where(self.between(NONMETALS), nonmetal, metal)

    def is_built(self, metal_bonds: int = METAL_BONDS) -> bool:
        """Whether most atoms have their usual bonds, and none far too short, unlike scattered ones."""
        numbers = self.atoms.numbers

        def count(longest: np.ndarray) -> np.ndarray:
            bonds = self.contacts.where(self.contacts.length < longest)
            return np.bincount(np.concatenate([bonds.first, bonds.second]), minlength=len(numbers))

        fewest = np.where(NOBLE_GASES[numbers], 0, np.where(NONMETALS[numbers], 1, metal_bonds))
        regular = (count(self.radii + BOND) >= fewest) & (count(SHORTEST_BOND * self.radii) == 0)
        return bool(regular.mean() >= REGULAR_SHARE)

    def is_one_body(self, dimensions: int, margin: float = TOUCH) -> bool:
        """Whether atoms that touch make one piece, periodic in this many directions."""
        touching = self.within(np.minimum(self.radii + margin, LONGEST_TOUCH))
        body = connect(touching, len(self.atoms), self.lattice)
        return body.pieces == 1 and len(body.directions) == dimensions

    def is_well_bonded(self, dimensions: int) -> bool:
        """Whether bonds alone are periodic in this many directions, and not one is squeezed."""
        shortest = np.where(self.between(~NONMETALS), SHORTEST_METAL_BOND, SHORTEST_BOND) * self.radii
        if (self.contacts.length < shortest).any():
            return False
        bonds = self.contacts.where(self.contacts.length < self.radii + BOND)
        periods = connect(bonds, len(self.atoms), self.lattice).directions
        return len(periods) == dimensions and self.is_built(METAL_BONDS if dimensions else 1)


def _is_rectangular(lattice: np.ndarray) -> bool:
    vectors = _reduced(lattice[:, :, None])[:, :, 0]
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.allclose(vectors @ vectors.T, np.eye(3), atol=RIGHT_ANGLE)


def _has_gap(atoms: Atoms, lattice: np.ndarray, width: float) -> bool:
    """Along a face of the cell. It spares most slabs the search for long contacts."""
    inverse = np.linalg.inv(lattice)[:, : atoms.pbc.sum()]
    depths = np.sort((atoms.positions @ inverse) % 1, axis=0)
    gaps = np.diff(depths, axis=0, append=depths[:1] + 1) / np.linalg.norm(inverse, axis=0)
    return bool(gaps.max() >= width)


def _may_be_chance(near: _ContactGraph, dimensions: int) -> bool:
    """Whether scattered atoms could have left this gap: they are few, and show no order."""
    atoms = near.atoms
    if len(atoms) > MOST_BY_CHANCE or not atoms.pbc.all() or _has_gap(atoms, near.lattice, WIDEST_BY_CHANCE):
        return False
    bonds_tell = dimensions == 0 or len(atoms) > MOST_WELL_BONDED_BY_CHANCE
    if bonds_tell and near.is_well_bonded(dimensions):
        return False
    group = space_group(atoms, SYMMETRY_TOLERANCE)
    if group is not None and len(group.rotations) > 1:
        return False
    return len(_ContactGraph(atoms, near.lattice, WIDEST_BY_CHANCE).directions(WIDEST_BY_CHANCE)) == 3


def _kind_across_a_gap(near: _ContactGraph, dimensions: int, was_bulk: bool) -> Kind:
    """For a structure that has NARROW_VACUUM or more."""
    atoms = near.atoms
    is_box = _is_rectangular(near.lattice)
    is_wide = _has_gap(atoms, near.lattice, WIDE_VACUUM)
    far = None if is_wide else _ContactGraph(atoms, near.lattice, WIDE_VACUUM)
    if not len(near.contacts.length):  # atoms on their own, or a crystal that is far too large
        in_vacuum = far is None or not len(far.contacts.length)
        return Kind.VACUUM if len(atoms) == 1 and is_box and in_vacuum else Kind.AMBIGUOUS
    if far is None or len(far.directions(WIDE_VACUUM)) < atoms.pbc.sum():
        return Kind.VACUUM if is_box or near.is_built(metal_bonds=1) else Kind.AMBIGUOUS
    is_bonded_body = (is_box or dimensions == 2) and near.is_one_body(dimensions, BOND)
    if was_bulk:
        return Kind.BULK
    if not near.is_built(1 if is_bonded_body else METAL_BONDS):
        overlaps = near.contacts.length.min() < CLOSEST
        is_rattled = len(atoms) <= MOST_RATTLED and not overlaps and near.is_one_body(dimensions)
        return Kind.AMBIGUOUS if is_rattled else Kind.BULK
    layered = far.directions(np.where(far.between(LAYER_FACES), WIDEST_LAYER_GAP, NARROW_VACUUM))
    return Kind.VACUUM if near.is_one_body(dimensions) and len(layered) < atoms.pbc.sum() else Kind.AMBIGUOUS


def shape_of(atoms: Atoms, lattice: np.ndarray, was_bulk: bool = False) -> Shape:
    """`lattice` is from `search_lattice`. What `was_bulk` stays so unless its vacuum is wide."""
    periodic = int(atoms.pbc.sum())
    try:
        if len(atoms) > MANY_ATOMS:
            bonded = _ContactGraph(atoms, lattice, 0).directions(0)
            if len(bonded) == periodic:
                return Shape(Kind.BULK, bonded)
        near = _ContactGraph(atoms, lattice, NARROW_VACUUM)
        in_contact = near.directions(near.contact_length())
        if len(in_contact) == periodic:
            return Shape(Kind.BULK, in_contact)
        directions = near.directions(NARROW_VACUUM)
        if len(directions) < periodic:
            kind = _kind_across_a_gap(near, len(directions), was_bulk)
            if kind is Kind.VACUUM and _may_be_chance(near, len(directions)):
                kind = Kind.AMBIGUOUS
            return Shape(kind, directions)
    except TooDense:  # it will fail as collapsed, or expand
        return Shape(Kind.BULK, np.eye(3))
    dimensions = len(in_contact)
    is_whole = near.is_one_body(dimensions) or (dimensions == 2 and near.is_well_bonded(dimensions))
    built = not was_bulk and near.is_built() and is_whole
    return Shape(Kind.AMBIGUOUS if built else Kind.BULK, in_contact)
