"""Neighbour lists against ASE's, and the pair potentials against ASE's calculators."""

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from ase.calculators.morse import MorsePotential
from ase.neighborlist import neighbor_list
from support.structures import assert_agree, awkward, crystals, lennard_jones

import cellsmith
from cellsmith.atoms.driver.runner import Runner
from cellsmith.atoms.driver.single_point import SinglePoint


def listed(structures, cutoff):
    """Run the structures in one batch. Return each one's edges as rows of i, j and the vector."""
    runner = Runner(cellsmith.LennardJones(cutoff=cutoff, device="cpu"), SinglePoint(), batch_edges=1e9)
    assert all(atoms.info["status"] == "evaluated" for _, atoms in runner.stream(enumerate(structures)))
    lists, start = runner.batch.evaluator.neighbours, 0
    for atoms in structures:
        rows = [
            (i, lists.index[start + i, e] - start, *lists.vectors[start + i, :, e])
            for i in range(len(atoms))
            for e in range(lists.counts[start + i])
        ]
        yield np.array(rows, float).reshape(-1, 5)
        start += len(atoms)


def assert_as_ase(structures, cutoff):
    def ordered(rows):
        return rows[np.argsort(rows @ [1e4, 1e2, 1, np.e, np.pi])]

    for atoms, ours in zip(structures, listed(structures, cutoff), strict=True):
        theirs = np.column_stack(neighbor_list("ijD", atoms, cutoff))
        np.testing.assert_allclose(ordered(ours), ordered(theirs), atol=1e-9)


def test_awkward_cells_in_one_batch():
    assert_as_ase(list(awkward().values()), 4.1)


@pytest.mark.parametrize("seed", range(3))
def test_random_cells(seed):
    rng, structures = np.random.default_rng(seed), []
    while len(structures) < 12:
        cell = np.diag(rng.uniform(2, 18, 3)) + rng.normal(size=(3, 3))
        fractions, pbc = rng.uniform(-2, 2, (rng.integers(1, 12), 3)), rng.random(3) < 0.7
        atoms = Atoms(numbers=[1] * len(fractions), scaled_positions=fractions, cell=cell, pbc=pbc)
        if atoms.cell.volume > 8 * len(atoms) and not len(neighbor_list("i", atoms, 0.5)):
            structures.append(atoms)
    assert_as_ase(structures, rng.uniform(2, 6))


def test_a_dense_cluster_in_vacuum_outgrows_the_estimate_and_loses_nothing():
    grid = np.mgrid[:4, :4, :4].reshape(3, -1).T * 1.5
    assert_as_ase([Atoms("H64", grid, cell=[30, 30, 30], pbc=True)], 5.0)


def test_pair_potentials_match_ase():
    morse = {"epsilon": 0.4, "r0": 2.2, "rho0": 4.0}
    structures = crystals(6) + [awkward()[name] for name in ("slab", "wire", "atom")]
    for ours, theirs in (lennard_jones(), (cellsmith.Morse(**morse, device="cpu"), MorsePotential(**morse))):
        for result in cellsmith.evaluate(structures, ours):
            assert_agree(result, theirs, 1e-10, 1e-9, 1e-10)


@pytest.mark.filterwarnings("ignore::cellsmith.NotConverged")
def test_a_long_cutoff_is_no_collapse():
    """The lattice sums of an fcc crystal are 12.13188 and 14.45392."""
    copper = bulk("Cu", a=3.6)
    near, far = (
        cellsmith.evaluate(copper, cellsmith.LennardJones(1, 2.3, cutoff))[0] for cutoff in (40, 500)
    )
    x = (2.3 / (3.6 / 2**0.5)) ** 6
    assert near.get_potential_energy() == pytest.approx(2 * (12.13188 * x * x - 14.45392 * x), rel=1e-3)
    assert "shorten the cutoff" in far.info["reason"]
