"""Constraints under the default optimizer. test_optimizers.py has them step by step against ASE."""

import numpy as np
import pytest
import spglib
from ase.build import bulk, molecule
from ase.constraints import FixAtoms, FixBondLengths, FixCartesian, FixCom, FixSymmetry
from ase.filters import FrechetCellFilter
from ase.optimize import BFGS
from ase.spacegroup import crystal
from support.structures import attached, awkward, crystals

import cellsmith


def space_group(atoms):
    return spglib.get_symmetry_dataset((atoms.cell, atoms.get_scaled_positions(), atoms.numbers), 1e-6).number


def test_each_structure_of_a_batch_keeps_its_own(model, sevenn):
    slab, partly, centred, free = awkward()["slab"], crystals(3)[2], molecule("CH3OH"), crystals(2)[1]
    slab.set_constraint(FixAtoms(range(4)))
    partly.set_constraint(FixCartesian([0, 1], (False, False, True)))
    centred.rattle(0.05)
    centred.set_constraint(FixCom())
    results = cellsmith.relax([slab, partly, centred, free], model, fmax=0.01)
    for result in results:
        assert result.info["status"] == "converged"
        assert np.linalg.norm(attached(result, sevenn).get_forces(), axis=1).max() < 0.0102
    np.testing.assert_array_equal(results[0].positions[:4], slab.positions[:4])
    np.testing.assert_array_equal(results[1].positions[:2, 2], partly.positions[:2, 2])
    np.testing.assert_allclose(results[2].get_center_of_mass(), centred.get_center_of_mass(), atol=1e-10)
    assert (results[1].positions[:2, :2] != partly.positions[:2, :2]).all()
    assert isinstance(results[0].constraints[0], FixAtoms)


@pytest.mark.parametrize("optimizer", ["precon", "fire"])
def test_symmetry_is_kept_and_the_minimum_is_ases(model, optimizer):
    rutile = crystal(
        ["Ti", "O"], [(0, 0, 0), (0.29, 0.29, 0)], spacegroup=136, cellpar=[4.8, 4.8, 2.9, 90, 90, 90]
    )
    quartz = crystal(
        ["Si", "O"],
        [(0.47, 0, 2 / 3), (0.41, 0.27, 0.79)],
        spacegroup=154,
        cellpar=[4.9, 4.9, 5.5, 90, 90, 120],
    )
    unstable = bulk("Ti", "bcc", a=3.2, cubic=True) * (1, 1, 2)
    for atoms in (rutile, quartz, unstable):
        atoms.rotate(25, (1, 2, 3), rotate_cell=True)
        noisy, theirs = atoms.copy(), attached(atoms, cellsmith.Calculator(model))
        noisy.rattle(5e-4)
        (ours,) = cellsmith.relax(noisy, model, optimizer=optimizer, keep_symmetry=True, fmax=0.002)
        assert space_group(noisy) == 1 < space_group(ours) == space_group(atoms)
        theirs.set_constraint(FixSymmetry(theirs))
        assert BFGS(FrechetCellFilter(theirs), logfile=None).run(fmax=0.002, steps=300)
        assert ours.get_potential_energy() == pytest.approx(theirs.get_potential_energy(), abs=1e-3)


def test_a_symmetry_that_the_structure_has_lost_is_refused(model):
    atoms = bulk("Si", cubic=True)
    atoms.set_constraint(FixSymmetry(atoms))
    atoms.positions[0] += 0.1
    assert "does not have the symmetry" in cellsmith.relax(atoms, model)[0].info["reason"]


def test_limits_on_the_cell(model):
    atoms = crystals(3)[2]

    def deformation(**options):
        (result,) = cellsmith.relax(atoms, model, fmax=0.01, **options)
        assert result.info["status"] == "converged"
        return np.linalg.solve(atoms.cell, result.cell)

    masked, scaled = deformation(strain_mask=(1, 1, 0, 0, 0, 1)), deformation(hydrostatic_strain=True)
    np.testing.assert_allclose([masked[2], masked[:, 2]], [(0, 0, 1)] * 2, atol=1e-12)
    np.testing.assert_allclose(scaled, scaled[0, 0] * np.eye(3), atol=1e-12)
    assert np.linalg.det(sheared := deformation(constant_volume=True)) == pytest.approx(1, abs=1e-12)
    assert min(np.abs(f - np.eye(3)).max() for f in (masked, scaled, sheared)) > 1e-3


def test_any_other_constraint_is_refused_by_name(model):
    atoms = molecule("H2O")
    atoms.set_constraint(FixBondLengths([(0, 1)]))
    (result,) = cellsmith.relax(atoms, model)
    assert result.info["status"] == "failed"
    assert "FixBondLengths is not supported" in result.info["reason"]
