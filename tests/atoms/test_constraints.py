"""Constraints under the default optimizer. test_optimizers.py has them step by step against ASE."""

import ase.io
import numpy as np
import pytest
import spglib
from ase.build import bulk, fcc100, molecule
from ase.constraints import (
    FixAtoms,
    FixBondLengths,
    FixCartesian,
    FixCom,
    FixedLine,
    FixedPlane,
    FixScaled,
    FixSymmetry,
)
from ase.filters import FrechetCellFilter
from ase.optimize import BFGS
from ase.spacegroup import crystal
from support.structures import attached, awkward, crystals, distorted, lennard_jones

import cellsmith

pytestmark = pytest.mark.filterwarnings("ignore::cellsmith.NotConverged")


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


OPTIMIZERS = ["precon", "lbfgs", "fire", "fire-vv"]


def argon():
    return distorted(bulk("Ar", "fcc", a=3.6) * (2, 2, 1), 4, rattle=0.08)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_selective_dynamics_by_axis_from_a_poscar(model, tmp_path, optimizer):
    slab = fcc100("Cu", (1, 1, 3), vacuum=6, periodic=True)
    slab.rattle(0.05)
    slab.set_constraint([FixAtoms([0]), FixScaled([1, 2], (True, True, False))])
    ase.io.write(tmp_path / "POSCAR", slab)
    (ours,) = cellsmith.relax(tmp_path / "POSCAR", model, optimizer=optimizer, fmax=1e-3)
    theirs = attached(slab, cellsmith.Calculator(model))
    assert BFGS(theirs, logfile=None).run(fmax=1e-3, steps=100)
    np.testing.assert_allclose(ours.positions, theirs.positions, atol=1e-3)
    np.testing.assert_allclose(ours.positions[:, :2], slab.positions[:, :2], atol=1e-12)


@pytest.mark.parametrize("cell", ["fixed", "free"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_scaled_coordinates_are_held_in_a_skewed_cell(optimizer, cell):
    """ASE's own forces under FixScaled use the transposed cell, so the test is of the minimum itself."""
    (ours, theirs), atoms = lennard_jones(), argon()
    held = np.array([(1, 1, 1), (1, 0, 0), (0, 1, 1), (0, 0, 0)], bool)
    atoms.set_constraint([FixScaled([n], mask) for n, mask in enumerate(held)])
    (result,) = cellsmith.relax(atoms, ours, optimizer=optimizer, cell=cell, fmax=1e-4)
    assert result.info["status"] == "converged"
    moved = result.get_scaled_positions(wrap=False) - atoms.get_scaled_positions(wrap=False)
    slopes = attached(result, theirs).get_forces(apply_constraint=False) @ result.cell.T
    assert np.abs(moved[held]).max() < 1e-12 < np.abs(moved[~held]).min()
    assert np.abs(slopes[~held]).max() < 1e-3 < np.abs(slopes[held]).max()
    assert (np.abs(attached(result, theirs).get_stress()).max() < 1e-4) == (cell == "free")


@pytest.mark.parametrize("cell", ["fixed", "free"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_lines_and_planes_reach_ases_minimum(optimizer, cell):
    (ours, theirs), atoms = lennard_jones(), argon()
    atoms.set_constraint([FixAtoms([0]), FixedLine([1], (1, 2, 3)), FixedPlane([2], (1, -1, 2))])
    (result,) = cellsmith.relax(atoms, ours, optimizer=optimizer, cell=cell, fmax=1e-4)
    assert result.info["status"] == "converged"
    assert np.abs(attached(result, theirs).get_forces()).max() < 1.1e-4
    assert cell == "fixed" or np.abs(FrechetCellFilter(attached(result, theirs)).get_forces()).max() < 2e-4
    reference = attached(atoms, theirs)
    assert BFGS(FrechetCellFilter(reference) if cell == "free" else reference, logfile=None).run(1e-4, 500)
    tolerance = 5e-3 if cell == "free" else 1e-7  # in ASE, where a line ends up depends on the path
    assert result.get_potential_energy() == pytest.approx(reference.get_potential_energy(), abs=tolerance)
    moved = result.get_scaled_positions(wrap=False) @ atoms.cell - atoms.positions
    np.testing.assert_allclose([*np.cross(moved[1], (1, 2, 3)), moved[2] @ (1, -1, 2)], 0, atol=1e-10)


@pytest.mark.parametrize("optimizer", ["precon", "fire"])
def test_the_centre_of_mass_is_held_along_with_a_line(optimizer):
    atoms = argon()
    atoms.set_masses([1, 20, 40, 7])
    atoms.set_constraint([FixCom(), FixedLine([1], (1, 2, 3))])
    (result,) = cellsmith.relax(atoms, lennard_jones()[0], optimizer=optimizer, cell="fixed", fmax=1e-3)
    assert result.info["status"] == "converged"
    np.testing.assert_allclose(result.get_center_of_mass(), atoms.get_center_of_mass(), atol=1e-10)
    np.testing.assert_allclose(np.cross(result.positions[1] - atoms.positions[1], (1, 2, 3)), 0, atol=1e-10)


def test_keep_symmetry_leaves_nothing_on_the_result(model):
    fractions = [(0, 0, 0), (0.5, 0.5, 0.5), (0.5, 0.5, 0)]
    perovskite = crystal(["Ca", "Ti", "O"], fractions, spacegroup=221, cellpar=[3.9] * 3 + [90] * 3) * (
        2,
        2,
        1,
    )
    (cubic,) = cellsmith.relax(perovskite, model, keep_symmetry=True)
    assert cubic.constraints == []
    energy = cubic.get_potential_energy()
    cubic.rattle(0.03)
    assert cellsmith.relax(cubic, model)[0].get_potential_energy() < energy - 0.01 * len(cubic)
