"""Structures made for the tests, and comparisons of results."""

import numpy as np
from ase import Atoms
from ase.build import bulk, fcc111, molecule

import cellsmith

COMPOUNDS = [
    ("Si", "diamond", 5.43),
    ("MgO", "rocksalt", 4.25),
    ("GaAs", "zincblende", 5.75),
    ("Cu", "fcc", 3.6),
    ("CaF2", "fluorite", 5.5),
    ("NiAl", "cesiumchloride", 2.9),
]
LENNARD_JONES = {"epsilon": 0.3, "sigma": 2.3}


def distorted(atoms, seed, strain=0.03, rattle=0.05):
    rng, atoms = np.random.default_rng(seed), atoms.copy()
    atoms.set_cell(atoms.cell @ (np.eye(3) + rng.uniform(-strain, strain, (3, 3))), scale_atoms=True)
    atoms.rattle(rattle, rng=rng)
    return atoms


def crystals(count, seed=0):
    """Strained and rattled compounds of 1 to 9 atoms, each with an id."""
    made = []
    for n in range(count):
        formula, lattice, a = COMPOUNDS[n % len(COMPOUNDS)]
        made.append(distorted(bulk(formula, lattice, a=a) * (1, 1, 1 + n // 2 % 3), (seed, n)))
        made[-1].info["id"] = f"c{n}"
    return made


def scattered(count, volume, closest, seed=0):
    """Random binary cells of 6 to 12 atoms, with this volume an atom, and none closer than `closest`."""
    rng, made = np.random.default_rng(seed), []
    while len(made) < count:
        size, cell = rng.integers(6, 13), np.diag(rng.uniform(0.7, 1.4, 3)) + rng.uniform(-0.2, 0.2, (3, 3))
        cell *= (size * volume / np.linalg.det(cell)) ** (1 / 3)
        numbers = rng.choice(rng.choice([3, 8, 12, 13, 22, 25, 29], 2), size)
        atoms = Atoms(numbers, scaled_positions=rng.random((size, 3)), cell=cell, pbc=True)
        fractions = atoms.get_scaled_positions()
        offsets = (fractions[:, None] - fractions + 0.5) % 1 - 0.5
        if np.linalg.norm(offsets @ cell, axis=2)[np.triu_indices(size, 1)].min() > closest:
            made.append(atoms)
    return made


def awkward():
    """The cells that neighbour searches get wrong, by name."""
    salt = distorted(bulk("MgO", "rocksalt", a=4.25) * (2, 1, 1), 1)
    cases = {name: salt.copy() for name in ("skewed", "left-handed", "unwrapped", "sheet", "wire")}
    cases["skewed"].set_cell(np.array([[1, 0, 0], [9, 1, 0], [-14, 6, 1]]) @ salt.cell)
    cases["left-handed"].set_cell(salt.cell[[1, 0, 2]])
    cases["unwrapped"].positions += np.random.default_rng(0).integers(-40, 40, (4, 3)) @ salt.cell
    cases["sheet"].pbc, cases["wire"].pbc = (True, False, True), (False, True, False)
    cases["sheet"].cell[1] = 0
    dummy = molecule("CH3CH2OH", cell=[1, 1, 1])
    slab = distorted(fcc111("Pt", (2, 2, 3), vacuum=6), 2)
    large = distorted(bulk("Si", cubic=True) * (3, 3, 2), 3)
    tiny = Atoms("H", cell=[1.1, 1.3, 1.7], pbc=True)
    lone = {"molecule": molecule("C6H6"), "dummy cell": dummy, "atom": Atoms("O")}
    return cases | lone | {"slab": slab, "large": large, "tiny": tiny}


def lennard_jones():
    """Ours, and ASE's with the same parameters."""
    from ase.calculators.lj import LennardJones

    return cellsmith.LennardJones(**LENNARD_JONES, device="cpu"), LennardJones(**LENNARD_JONES)


def attached(atoms, calculator):
    copy = atoms.copy()
    copy.calc = calculator
    return copy


def assert_agree(result, calculator, energy, forces, stress):
    """Compare with what `calculator` gives for the same geometry. The energy's tolerance is for each atom."""
    other = attached(result, calculator)
    other.set_constraint()
    assert abs(result.get_potential_energy() - other.get_potential_energy()) <= energy * len(result)
    assert np.abs(result.get_forces(apply_constraint=False) - other.get_forces()).max() <= forces
    if result.pbc.all():
        assert np.abs(result.get_stress(apply_constraint=False) - other.get_stress()).max() <= stress


def assert_identical(results, others):
    assert len(results) == len(others)
    for a, b in zip(results, others, strict=True):
        assert (a.info["status"], a.info["force_calls"]) == (b.info["status"], b.info["force_calls"])
        np.testing.assert_array_equal(a.positions, b.positions)
        np.testing.assert_array_equal(a.cell, b.cell)
        np.testing.assert_array_equal(a.get_potential_energy(), b.get_potential_energy())


def residual(atoms, pressure=0.0):
    """What fmax bounds: the largest force and, if the cell moved, row of stress x volume / atoms."""
    rows = atoms.get_forces()
    if atoms.info["cell_relaxed"]:
        stress = atoms.get_stress(voigt=False) + pressure * np.eye(3)
        rows = np.vstack([rows, stress * atoms.get_volume() / len(atoms)])
    return np.linalg.norm(rows, axis=1).max()
