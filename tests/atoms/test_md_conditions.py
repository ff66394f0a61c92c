"""What a structure brings to its run: its own temperature and pressure, and its velocities."""

import ase.io
import numpy as np
import pytest
from support.dynamics import copper, morse

import cellsmith

pytestmark = pytest.mark.filterwarnings("ignore::cellsmith.NotConverged")


def md(structures, steps=4, **options):
    return cellsmith.md(structures, morse(), steps=steps, **options)


def labelled(**info):
    atoms = copper()
    atoms.info |= info
    return atoms


def targets(runs):
    return [(run.summary.target_temperature_k, run.summary.target_pressure_gpa) for run in runs]


def test_a_structures_own_conditions_give_the_run_that_the_options_would(tmp_path):
    structures = [labelled(target_temperature_k=900, target_pressure_gpa=2), copper()]
    ase.io.write(tmp_path / "in.extxyz", structures)
    own = md(tmp_path / "in.extxyz", ensemble="npt")
    assert targets(own) == [(900, 2), (300, 0)]
    alone = md(copper(), ensemble="npt", temperature_k=900, pressure_gpa=2) + md(copper(), ensemble="npt")
    for ours, theirs in zip(own, alone, strict=True):
        np.testing.assert_allclose(ours.atoms.positions, theirs.atoms.positions, atol=1e-7)
    assert targets(md(structures, ensemble="npt", temperature_k=50)) == [(50, 2), (50, 0)]
    assert targets(md(structures, ensemble="npt", pressure_gpa=1)) == [(900, 1), (300, 1)]


def test_results_go_on_at_their_own_conditions():
    runs = md(copper(), ensemble="npt", temperature_k=[600, 900], pressure_gpa=3)
    for ensemble, pressure in (("npt", 3), ("nve", None), ("nvt", None)):
        runs = md([run.atoms for run in runs], ensemble=ensemble)
        assert targets(runs) == [(600, pressure), (900, pressure)]


def test_a_later_command_drops_what_described_the_run_and_not_the_users_values():
    (run,) = md(copper(), ramp_to_k=900)
    again, plain = cellsmith.evaluate([run.atoms, labelled(steps=7)], morse())
    assert not {"steps", "time_fs", "ramp_from_k", "md_copy"} & again.info.keys()
    assert plain.info["steps"] == 7 and run.atoms.info["steps"] == 4


def test_a_ramp_and_its_frames_go_on_from_the_temperature_reached(tmp_path):
    (ramp,) = md(copper(), temperature_k=100, ramp_to_k=900, every=2, trajectory=tmp_path / "frames.extxyz")
    assert ramp.summary.target_temperature_k == ramp.atoms.info["ramp_from_k"] == 100
    runs = md([ramp.atoms, tmp_path / "frames.extxyz"])
    assert targets(runs) == [(900, None), (100, None), (500, None), (900, None)]


@pytest.mark.parametrize("temperature_k", [None, 900])
def test_nve_from_given_momenta_claims_no_temperature(temperature_k):
    atoms = copper()
    atoms.set_momenta(np.eye(4, 3))
    assert targets(md(atoms, ensemble="nve", temperature_k=temperature_k)) == [(None, None)]


@pytest.mark.parametrize("label", ["hot", -5, np.nan, [300, 600], 0])
def test_a_temperature_that_cannot_be_held_fails_alone(label):
    failed, sound = md([labelled(target_temperature_k=label), copper()], thermostat="nose-hoover")
    words = "cannot hold 0 K" if label == 0 else "its target_temperature_k must be a number"
    assert words in failed.summary.reason and failed.summary.title and sound.status == "finished"


def test_velocities_without_a_unit_are_neither_guessed_nor_passed_off_as_the_runs(tmp_path):
    atoms = copper()
    atoms.arrays["velo"] = np.eye(4, 3)
    assert "unit of its velocities is unknown" in md(atoms, ensemble="nve")[0].summary.reason
    (run,) = md(atoms, ensemble="nve", temperature_k=50, trajectory=tmp_path / "frames.extxyz")
    assert not run.atoms.has("velo") and not ase.io.read(tmp_path / "frames.extxyz").has("velo")
    np.testing.assert_array_equal(run.atoms.arrays["input_velo"], np.eye(4, 3))
