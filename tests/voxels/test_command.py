"""`cellsmith homogenize`, and what it stores."""

import json

import netCDF4
import numpy as np
import pytest
import trimesh
from PIL import Image
from support import ROOT, command
from typer.testing import CliRunner

from cellsmith import Homogenized, InputError, homogenize, voxelize
from cellsmith.cli import app
from cellsmith.voxels.files.images import read_image

SAMPLES = ROOT / "tests" / "samples"
CELL = (np.random.default_rng(0).random((6, 5, 4)) < 0.7).astype("u1")
PHASES = ["--phase", "0:void", "--phase", "1:E=2,nu=0.3"]
EXPECTED = {"labels": CELL, "phases": PHASES[1::2], "spacing": (1, 2, 1.5)}


def run(*args):
    return CliRunner().invoke(app, ["homogenize", *map(str, args)], catch_exceptions=False)


@pytest.fixture
def raw(tmp_path):
    CELL.T.tofile(tmp_path / "cell.raw")
    return [tmp_path / "cell.raw", "--shape", 6, 5, 4, "--spacing", 1, 2, 1.5, *PHASES]


def test_all_outputs_are_written_and_kept(raw, tmp_path):
    names = {"-o": "c.json", "--fields": "f.vti", "--plot": "p.png"}
    outputs = [word for option, name in names.items() for word in (option, tmp_path / name)]
    done = run(*raw, *outputs, "--load", 0, 0, 0, 0, 0, -1e-3, "--json")
    summary, expected = json.loads(done.stdout), homogenize(**EXPECTED, load=[0, 0, 0, 0, 0, -1e-3])
    assert done.exit_code == 0 and summary["seconds"] > 0 and "solve" in summary["stages"]
    np.testing.assert_allclose(summary["stiffness"], expected.stiffness)
    assert str(Homogenized.load(tmp_path / "c.json")) == str(expected)
    stress = read_image(tmp_path / "f.vti", variable="stress_xy")
    assert (stress.labels == expected.fields["stress"][..., 5]).all() and stress.spacing == [1, 2, 1.5]
    assert Image.open(tmp_path / "p.png").width > 500
    with pytest.raises(InputError, match="--overwrite"):
        run(*raw, *outputs)


@pytest.mark.parametrize(
    "typed",
    [
        "--shape 6 x 5 x 4 --spacing 1, 2, 1.5 --phase 0: Void --phase 1: E=2, nu=0.3",
        "--shape=6x5x4 --spacing=1,2,1.5 --phase 0:void --phase 1 : e = 2 , NU = .3 --dtype UINT8",
        "--shape 6,5,4 --spacing 1 2 15e-1 --phase=0:void --phase=1:E=2 v=0.3",
    ],
)
def test_options_as_people_type_them(raw, typed):
    assert str(homogenize(**EXPECTED)) in run(*typed.split(), raw[0]).stdout


def test_a_decimal_comma_is_not_taken_for_two_spacings(raw):
    with pytest.raises(InputError, match="decimals with a point"):
        run(*raw, "--spacing", "1,5")


def test_a_design_needs_no_options(tmp_path):
    with netCDF4.Dataset(tmp_path / "cell.nc", "w") as file:
        axes = [file.createDimension(*axis) for axis in zip("xy", CELL.shape, strict=False)]
        file.createVariable("density", float, axes)[:] = 0.5 * CELL[..., 0]
        file.createVariable("solid", "u1", axes)[:] = CELL[..., 0]
        file.setncatts({"spacing": [1.0, 2.0], "plane": "stress", "solid_material": "E=2,nu=0.3"})
    expected = homogenize(CELL[..., 0], PHASES[1::2], spacing=(1, 2), plane="stress", boundary="periodic")
    assert str(expected) in run(tmp_path / "cell.nc").stdout
    assert "Effective conductivity" in run(tmp_path / "cell.nc", "--phase", "1:k=1").stdout


def test_exit_status_tells_unconverged_from_wrong(raw):
    done = run(*raw, "--max-iterations", 1)
    assert done.exit_code == 1 and "NOT CONVERGED" in done.stdout
    done = command("homogenize", *raw[:-2])
    assert done.returncode == 2 and "labels 0 (" in done.stderr and "Traceback" not in done.stderr


def test_stored_results_of_format_1_open():
    stored = Homogenized.load(SAMPLES / "homogenize-1.json")
    labels = read_image(SAMPLES / "homogenize-1.vti", variable="label").labels
    again = homogenize(labels, stored.phases, spacing=stored.settings.spacing, element="q1")
    np.testing.assert_allclose(stored.stiffness, again.stiffness, atol=1e-4)
    assert stored.fractions == again.fractions and "Voigt order" in str(stored)


def test_a_later_format_is_refused(tmp_path):
    stored = json.loads((SAMPLES / "homogenize-1.json").read_text())
    (tmp_path / "new.json").write_text(json.dumps(stored | {"format_version": 99}))
    with pytest.raises(InputError, match="version 99"):
        Homogenized.load(tmp_path / "new.json")


@pytest.mark.parametrize("entry", [None, "NA", float("nan"), float("inf")])
def test_a_stored_tensor_with_a_gap_is_refused(entry, tmp_path):
    stored = json.loads((SAMPLES / "homogenize-1.json").read_text())
    stored["stiffness"][1][2] = entry
    (tmp_path / "gap.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match="stiffness is not 6 x 6 finite numbers"):
        Homogenized.load(tmp_path / "gap.json")


def test_a_stored_result_is_saved_again_with_its_settings(tmp_path):
    Homogenized.load(SAMPLES / "homogenize-1.json").save(tmp_path / "again.json")
    again = json.loads((tmp_path / "again.json").read_text())
    stored = json.loads((SAMPLES / "homogenize-1.json").read_text())
    assert again["settings"].items() >= stored["settings"].items()


def test_a_folder_of_slices_gives_none_of_the_plots_in_it(tmp_path):
    for z, layer in enumerate(CELL.T):
        Image.fromarray(layer).save(tmp_path / f"slice{z}.png")
    plot = ["--plot", tmp_path / "slice4.png", "--overwrite"]
    for outputs in (plot, plot, []):
        done = run(tmp_path, *PHASES, *outputs, "--json")
        assert json.loads(done.stdout)["settings"]["shape"] == list(CELL.shape)
    with pytest.raises(InputError, match="is the input"):
        run(tmp_path, *PHASES, "--plot", tmp_path / "slice3.png", "--overwrite")


@pytest.mark.parametrize(
    "typed",
    [
        "--crop 1:5,0:4,: --axes zyx --phase 1:C11=9,C12=4,C44=3,euler=10,-20,30",
        "--crop 1:5 :4 0:4 --axes z, y, x --phase 1: C11=9 C12 = 4, C44=3 euler=10 -20 30",
        "--crop=1:5, 0:4, 0: --axes z y x --phase 1:C11=9 C12=4 C44=3 euler=10,-20,30",
    ],
)
def test_a_crop_of_a_crystal_as_people_type_it(raw, typed, tmp_path):
    crystal = {"C11": 9, "C12": 4, "C44": 3, "euler": (10, -20, 30)}
    expected = homogenize(CELL[1:5, :4], {0: "void", 1: crystal}, spacing=(1, 2, 1.5))
    done = run(*typed.split(), *raw[:-2], "--fields", tmp_path / "f.vti", "--json")
    np.testing.assert_allclose(json.loads(done.stdout)["stiffness"], expected.stiffness)
    np.testing.assert_array_equal(read_image(tmp_path / "f.vti", variable="label").labels, CELL[1:5, :4])


def test_only_the_crop_of_a_huge_scan_must_fit(tmp_path):
    with (tmp_path / "huge.raw").open("wb") as file:
        file.truncate(4000**3)  # of zeros that take no room
    words = [tmp_path / "huge.raw", "--shape", 4000, 4000, 4000, "--phase", "0:k=3", "--json"]
    with pytest.raises(InputError, match="4000 x 4000 x 4000"):
        run(*words)
    summary = json.loads(run(*words, "--crop", "3996:,:4,8:12").stdout)
    np.testing.assert_allclose(summary["conductivity"], 3 * np.eye(3), atol=1e-5)


def test_a_lattice_and_a_mesh_give_what_python_gives(tmp_path):
    trimesh.creation.icosphere(1).export(tmp_path / "ball.STL")
    for name, volume in (("Schwarz_P", 0.4), (tmp_path / "ball.STL", None)):
        expected = homogenize(voxelize(name, grid=8, volume=volume), {0: "k=1", 1: "k=9"})
        words = [name, "--grid", 8, *(["--volume", volume] if volume else []), "--phase", "0:k=1"]
        done = run(*words, "--phase", "1:k=9", "--fields", tmp_path / "f.vti", "--overwrite", "--json")
        summary = json.loads(done.stdout)
        np.testing.assert_allclose(summary["conductivity"], expected.conductivity)
        assert summary["grid_error"] == expected.grid_error
        with pytest.raises(InputError, match="is label 1"):
            run(*words)


def test_the_file_of_a_phase_is_not_overwritten(raw, tmp_path):
    crystal = tmp_path / "elastic.json"
    crystal.write_bytes((SAMPLES / "elastic-2.json").read_bytes())
    with pytest.raises(InputError, match="is the input"):
        run(*raw[:-1], "1:", f"{crystal}:0", "-o", crystal, "--overwrite")
