"""The search for a minimum, against Hessians from ASE and structures whose minima are known."""

import csv
import json

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import add_adsorbate, bulk, fcc111, molecule
from ase.constraints import FixAtoms, FixCom, FixedLine, FixedPlane, FixSymmetry
from ase.vibrations import Vibrations
from support.audit import audit_steps
from support.processes import call
from support.structures import assert_identical, attached, crystals, lennard_jones, residual

import cellsmith
from cellsmith import InputError


def flat_ammonia():
    return Atoms("NH3", [(0, 0, 0), (1, 0, 0), (-0.5, 0.75**0.5, 0), (-0.5, -(0.75**0.5), 0)])


def perovskite(formula="CaTiO3", length=3.9):
    places = [(0, 0, 0), (0.5, 0.5, 0.5), (0.5, 0.5, 0), (0.5, 0, 0.5), (0, 0.5, 0.5)]
    return Atoms(formula, scaled_positions=places, cell=[length] * 3, pbc=True)


def lowest_wavenumber(atoms, calculator, folder):
    vibrations = Vibrations(attached(atoms, calculator), name=str(folder), delta=0.003)
    vibrations.run()
    found = vibrations.get_frequencies()
    return (found.real - found.imag).min()


def test_it_leaves_the_saddle_that_a_plain_relaxation_ends_on(model, tmp_path):
    (plain,) = cellsmith.relax(perovskite(), model)
    (found,) = cellsmith.relax(perovskite(), model, minimum=True)
    assert lowest_wavenumber(plain, cellsmith.Calculator(model), tmp_path / "plain") < -50
    assert lowest_wavenumber(found, cellsmith.Calculator(model), tmp_path / "found") > -5
    assert found.info["is_minimum"] and found.info["saddles_escaped"] and residual(found) < 0.05
    assert found.info["energy_gain"] == pytest.approx(
        plain.info["enthalpy"] - found.info["enthalpy"], abs=1e-5
    )
    assert found.info["space_group_before"] == "Pm-3m" != found.info["space_group_after"]
    assert "is_minimum" not in cellsmith.relax(found, model)[0].info


def test_the_cell_counts_where_it_is_free(model):
    """With one atom, only a strain can lead downhill."""
    copper = bulk("Cu", "bcc", a=2.88)
    (free,) = cellsmith.relax(copper, model, minimum=True)
    assert (free.info["space_group_before"], free.info["space_group_after"]) == ("Im-3m", "Fm-3m")
    for options in ({"cell": "fixed"}, {"hydrostatic_strain": True}):
        (held,) = cellsmith.relax(copper, model, minimum=True, **options)
        assert held.info["is_minimum"] and held.info["space_group_after"] == "Im-3m"


def test_a_minimum_is_only_brought_nearer_to_its_place(model):
    structures = [*crystals(4), molecule("CO2"), molecule("C6H6"), Atoms("H")]
    tight = cellsmith.relax(structures, model, fmax=3e-4)
    for ours, best in zip(cellsmith.relax(structures, model, minimum=True), tight, strict=True):
        assert ours.info["is_minimum"] and ours.info["saddles_escaped"] == ours.info["energy_gain"] == 0
        assert ours.info["enthalpy"] == pytest.approx(best.info["enthalpy"], abs=1e-3)
    for ours, best in zip(cellsmith.relax(structures, model, minimum=True, fmax=3e-4), tight, strict=True):
        np.testing.assert_allclose(ours.positions, best.positions, atol=1e-5)
        np.testing.assert_allclose(ours.get_forces(), best.get_forces(), atol=2e-4)


@pytest.mark.parametrize("seed", range(3))
def test_the_space_group_is_that_of_the_minimum(model, seed):
    """The direction of these crystals' polarization is a soft mode."""
    structures = [perovskite("BaTiO3", 4.0), perovskite("KNbO3", 4.02), perovskite("BaTiO3", 4.0)]
    structures[-1].rattle(0.03, seed=seed)
    results = cellsmith.relax(structures, model, minimum=True, seed=seed)
    assert [found.info["space_group_after"] for found in results] == ["Amm2"] * 3


@pytest.mark.parametrize("seed", range(3))
def test_a_rigid_motion_that_constraints_allow_is_no_saddle(model, seed):
    tilted = flat_ammonia()
    tilted.rotate(40, "x")
    normal = np.cross(*tilted.positions[1:3])
    structures = [tilted.copy(), molecule("NH3"), molecule("NH3"), molecule("NH3"), molecule("CO2")]
    held = [
        FixedPlane(range(4), normal),
        FixedPlane([0], normal),
        FixedPlane([1, 2], (0, 0, 1)),
        FixAtoms([1]),
        FixedLine([0, 1], (0, 0, 1)),
    ]
    for atoms, constraint in zip(structures, held, strict=True):
        atoms.set_constraint(constraint)
    results = cellsmith.relax(structures, model, minimum=True, seed=seed)
    assert [(found.info["is_minimum"], found.info["saddles_escaped"]) for found in results] == [(True, 0)] * 5
    np.testing.assert_allclose(results[0].positions @ normal, 0, atol=1e-9)


def test_a_molecule_buckles_also_where_its_box_cuts_it(model):
    boxed = flat_ammonia()
    boxed.set_cell([12, 12, 12])
    boxed.pbc = True
    boxed.wrap()
    centred = flat_ammonia()
    centred.set_constraint(FixCom())
    results = cellsmith.relax([flat_ammonia(), boxed, centred], model, minimum=True)
    for found in results:
        assert found.info["saddles_escaped"] == 1 and found.info["is_minimum"]
        assert found.get_angle(1, 0, 2, mic=True) == pytest.approx(107, abs=2)
    np.testing.assert_allclose(results[2].get_center_of_mass(), centred.get_center_of_mass(), atol=1e-9)


def test_a_free_rotor_does_not_stall_the_test(model):
    for seed in range(3):
        (found,) = cellsmith.relax(molecule("2-butyne"), model, minimum=True, seed=seed, steps=200)
        assert found.info["is_minimum"]


def test_constraints_hold(model):
    slab = fcc111("Pt", (2, 2, 2), vacuum=7)
    add_adsorbate(slab, "O", 1.9, "ontop")
    slab.set_constraint(FixAtoms(range(8)))
    cubic = perovskite()
    cubic.set_constraint(FixSymmetry(cubic))
    adsorbed, symmetric = cellsmith.relax([slab, cubic], model, minimum=True)
    np.testing.assert_array_equal(adsorbed.positions[:8], slab.positions[:8])
    assert (adsorbed.get_distances(8, range(8), mic=True) < 2.2).sum() == 3
    assert symmetric.info["is_minimum"] and symmetric.info["space_group_after"] == "Pm-3m"


def test_a_structure_with_one_degree_of_freedom_comes_to_its_minimum(model):
    """Its history then explains a whole gradient, and leaves only rounding in forbidden directions."""
    structures = []
    for n in range(8):
        iron = bulk("Fe", a=2.76 + 0.03 * n)
        iron.set_constraint(FixSymmetry(iron))
        nitrogen = molecule("N2")
        nitrogen.rotate(7 * n + 3, (1, 2, 3))
        nitrogen.set_constraint([FixAtoms([0]), FixedLine(1, nitrogen.get_distance(0, 1, vector=True))])
        structures += [iron, nitrogen]
    assert all(atoms.info["is_minimum"] for atoms in cellsmith.relax(structures, model, minimum=True))


@pytest.mark.parametrize("seed", range(3))
def test_a_square_of_four_atoms_folds_into_the_tetrahedron(seed):
    ours, theirs = lennard_jones()
    square = Atoms("Ar4", 2.6 * np.array([(0, 0, 0), (1, 0, 0), (1, 1, 0), (0, 1, 0)]))
    (found,) = cellsmith.relax(square, ours, minimum=True, seed=seed)
    assert found.info["is_minimum"]
    np.testing.assert_allclose(
        found.get_all_distances()[np.triu_indices(4, 1)], 2 ** (1 / 6) * theirs.parameters.sigma, atol=0.02
    )


def test_it_repeats_whatever_its_batch_mates(model):
    together = cellsmith.relax([*crystals(2), perovskite(), flat_ammonia()], model, minimum=True)
    assert_identical(together[2:3], cellsmith.relax(perovskite(), model, minimum=True))


def test_what_runs_out_of_steps_is_no_minimum(model):
    with pytest.warns(cellsmith.NotConverged):
        (found,) = cellsmith.relax(bulk("Si", a=5.46), model, minimum=True, steps=2)
    assert residual(found) < 0.05 and not found.info["is_minimum"]


@pytest.mark.filterwarnings("ignore::cellsmith.NotConverged")
def test_at_the_step_limit_it_is_at_its_lowest_point(model):
    (plain,) = cellsmith.relax(perovskite(), model)
    limits = plain.info["force_calls"] + np.arange(9)
    results = [cellsmith.relax(perovskite(), model, minimum=True, steps=limit)[0] for limit in limits]
    gains = [found.info["energy_gain"] for found in results]
    assert gains == sorted(gains) and gains[0] == 0 < gains[-1]
    falls = [plain.info["enthalpy"] - found.info["enthalpy"] for found in results]
    assert gains == pytest.approx(falls, abs=1e-5)
    assert not any(found.info["is_minimum"] for found in results)


@pytest.mark.parametrize("options", [{"optimizer": "fire"}, {"keep_symmetry": True}, {"steps": 0}])
def test_what_contradicts_it_is_refused(options):
    with pytest.raises(InputError, match="minimum"):
        cellsmith.relax(bulk("Cu"), minimum=True, **options)


def test_the_command_names_what_left_a_saddle(tmp_path):
    ase.io.write(tmp_path / "in.extxyz", [bulk("Cu"), bulk("Cu", "bcc", a=2.88)])
    command = ("relax", tmp_path / "in.extxyz", "-o", tmp_path / "out.extxyz", "--minimum", "--resume")
    assert "eV gained, Im-3m to Fm-3m)" in call(*command).out
    again = json.loads(call(*command, "--json").out)
    assert again["finished_before"] and again["saddles"]["structures"][0]["id"] == "in-1"
    assert [atoms.info["saddles_escaped"] for atoms in ase.io.read(tmp_path / "out.extxyz", ":")] == [0, 1]


def test_the_table_says_what_the_search_found(model, tmp_path):
    ase.io.write(tmp_path / "in.extxyz", bulk("Cu", "bcc", a=2.88))
    table = tmp_path / "out.csv"
    cellsmith.relax_files(tmp_path / "in.extxyz", tmp_path / "out.extxyz", model, minimum=True, summary=table)
    (row,) = csv.DictReader(table.read_text("utf-8-sig").splitlines())
    assert (row["is_minimum"], row["saddles_escaped"]) == ("True", "1")
    assert (row["space_group_before"], row["space_group_after"]) == ("Im-3m", "Fm-3m")
    assert float(row["energy_gain_eV"]) == ase.io.read(tmp_path / "out.extxyz").info["energy_gain"]


@pytest.mark.filterwarnings("ignore::cellsmith.NotConverged")
def test_no_step_waits_for_the_host(model):
    held = flat_ammonia()
    held.set_constraint(FixAtoms([0]))
    with audit_steps() as steps:
        cellsmith.relax([perovskite(), held], model, minimum=True, steps=8)
    assert len(steps) >= 8
