"""What the Python functions take, and what their results say of themselves."""

import warnings

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms
from support.structures import assert_identical, attached, crystals, lennard_jones

import cellsmith

FUNCTIONS = ["relax", "relax_stream", "evaluate", "elastic"]


def results_of(name, *args, **options):
    results = getattr(cellsmith, name)(*args, **options)
    if name == "relax_stream":
        return [atoms for _, atoms in results]
    return [result.atoms for result in results] if name == "elastic" else results


@pytest.mark.parametrize("name", FUNCTIONS)
def test_keywords_are_honoured_or_refused(model, tmp_path, name):
    with pytest.raises(cellsmith.InputError, match=r"unknown option dtype, fmx; .*precision"):
        getattr(cellsmith, name)(bulk("Cu"), model, fmx=1, dtype="float64")
    for wrong in ({"precision": "double"}, {"head": "PBE"}, {"device": "tpu"}, {"format": "vasp"}):
        with pytest.raises(cellsmith.InputError):
            getattr(cellsmith, name)(bulk("Cu"), model, **wrong)
    ase.io.write(tmp_path / "cell.txt", bulk("Cu", cubic=True), format="lammps-data")
    options = {"format": "lammps-data", "types": ["Ni"], "device": "cpu", "precision": "double"}
    (result,) = results_of(name, tmp_path / "cell.txt", "sevennet-0", **options)
    assert (str(result.symbols), result.info["settings"]["precision"]) == ("Ni4", "double")


def test_results_carry_this_runs_provenance_and_no_earlier_ones(model):
    atoms = bulk("Cu")
    atoms.info |= {"head": "mine", "sigma": 5}
    (first,) = cellsmith.relax(atoms, model, fmax=0.02, pressure_gpa=1)
    assert (first.info["model"], first.info["settings"]["fmax"]) == ("sevennet-0", 0.02)
    assert (len(first.info["model_sha256"]), first.info["input_head"]) == (64, "mine")
    second, failed = cellsmith.evaluate([first, first[:0]], lennard_jones()[0])
    for result in (second, failed):
        assert (result.info["model"], result.info["settings"]["sigma"]) == ("lennard-jones", 2.3)
        assert not {"model_sha256", "head", "enthalpy", "volume_change"} & result.info.keys()
        assert [key for key in result.info if key.startswith("input_")] == ["input_head"]
        assert result.info["sigma"] == 5


def test_a_users_labels_are_kept_before_and_after_a_run(model):
    atoms = bulk("Si")
    atoms.calc = SinglePointCalculator(atoms, energy=-1.0, forces=np.ones((2, 3)))
    (first,) = cellsmith.relax(atoms, model)
    assert (first.info["input_energy"], first.arrays["input_forces"].min()) == (-1, 1)
    first.calc = SinglePointCalculator(first, energy=-2.0, forces=np.full((2, 3), 2.0))
    (second,) = cellsmith.evaluate(first, model)
    assert (second.info["input_energy"], second.arrays["input_forces"].min()) == (-2, 2)
    assert "input_energy" not in atoms.info


def test_a_shared_calculators_last_results_are_no_other_structures_labels(model):
    calculator = EMT()
    copper, gold = (attached(bulk(symbol), calculator) for symbol in ("Cu", "Au"))
    energy = gold.get_potential_energy()
    labels = [atoms.info.get("input_energy") for atoms in cellsmith.evaluate([copper, gold], model)]
    assert labels == [None, energy]


def test_a_generator_may_reuse_one_atoms_object(model):
    def substituted():
        atoms = bulk("NaCl", "rocksalt", a=5.2)
        atoms.info["history"] = []
        for number in (3, 11, 19, 37):
            atoms.numbers[0] = number
            atoms.info["history"].append(number)
            atoms.set_cell(atoms.cell * 1.04, scale_atoms=True)
            yield atoms

    results = cellsmith.relax(substituted(), model)
    assert [atoms.numbers[0] for atoms in results] == [3, 11, 19, 37]
    assert [len(atoms.info["history"]) for atoms in results] == [1, 2, 3, 4]
    assert_identical(results, cellsmith.relax([atoms.copy() for atoms in substituted()], model))


def test_results_share_nothing_with_the_input_or_each_other(model):
    atoms = crystals(3)[2]
    atoms.set_constraint(FixAtoms([0]))
    atoms.set_initial_magnetic_moments(np.arange(len(atoms)))
    atoms.set_celldisp([1, 2, 3])
    untouched = atoms.copy()
    first, second = cellsmith.evaluate([atoms, atoms], model)
    assert first == atoms and (first.get_celldisp() == atoms.get_celldisp()).all()
    forces = second.get_forces()
    for array in (*first.arrays.values(), first.cell.array, first.constraints[0].index, first.pbc):
        array[...] = 0
    first.calc.results["forces"][:] = 0
    first.info["settings"].clear()
    assert atoms == untouched == second and second.info["settings"]
    np.testing.assert_array_equal(second.get_forces(), forces)
    with pytest.raises(NotImplementedError):
        first.get_potential_energy()  # it has moved


@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_warning_for_all_that_are_unfinished(name):
    potential = cellsmith.LennardJones(0.3, 2.3, device="cpu")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results_of(name, bulk("Cu"), potential)
        assert not caught
        results_of(name, [bulk("Cu"), Atoms(), Atoms()], potential)
    (warning,) = caught
    assert (warning.category, warning.filename) == (cellsmith.NotConverged, __file__)
    assert "structure 1 failed: it has 0 atoms" in str(warning.message)


def test_the_step_limit_is_warned_of(model):
    with pytest.warns(cellsmith.NotConverged, match="2 did not converge"):
        cellsmith.relax(crystals(2), model, steps=1, fmax=1e-6)


def test_a_stream_begun_under_inference_mode_goes_on_outside_it(model):
    stream = cellsmith.relax_stream(crystals(4), model)
    with torch.inference_mode():
        first = next(stream)
    assert_identical([atoms for _, atoms in sorted([first, *stream])], cellsmith.relax(crystals(4), model))
