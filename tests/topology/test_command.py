"""`cellsmith design` and `cellsmith export`, and what they store."""

import json
import runpy
import shutil
from dataclasses import replace

import h5netcdf
import numpy as np
import pytest
import trimesh
from support import ROOT
from support.designs import true_tensor, worst_mode
from typer.testing import CliRunner

from cellsmith import Design, InputError, homogenize
from cellsmith.cli import app
from cellsmith.voxels.physics.phases import parse_material

SAMPLES = ROOT / "tests" / "samples"
PLATE = "design --grid 32 24 --spacing 0.5 0.5 --solid E=70,nu=0.33 --plane stress"
FIRST_CALL = f"{PLATE} --target E=20,nu=0.1"  # made the samples of format 1
SAMPLE_CALL = f"{PLATE} --target E=20,nu=0.3 --max-evaluations 6"


def run(text, *args):
    return CliRunner().invoke(app, [*text.split(), *map(str, args)], catch_exceptions=False)


def test_design_homogenize_and_export_agree(tmp_path):
    path = tmp_path / "cell.nc"
    done = run(f"{SAMPLE_CALL} --frames 20 --json -o", path)
    summary = json.loads(done.stdout)
    assert done.exit_code == 0 and summary["converged"] and summary["miss"] <= 0.01
    assert (
        sum(summary["stages"].values()) == pytest.approx(summary["seconds"]) and "solve" in summary["stages"]
    )
    assert list(tmp_path.iterdir()) == [path]
    again = json.loads(run("homogenize --json", path).stdout)
    np.testing.assert_allclose(again["stiffness"], summary["stiffness"], atol=2e-4 * 20)
    finer = json.loads(run("homogenize --json --grid 160 --refine 1", path).stdout)
    assert finer["settings"]["shape"] == [160, 120] and finer["settings"]["refine"] == 1
    np.testing.assert_allclose(finer["stiffness"], summary["stiffness"], atol=0.01 * 20)
    assert json.loads(run("homogenize --json --sharp", path).stdout)["settings"]["shape"] == [32, 24]
    with pytest.raises(InputError, match="holds only voxels"):
        run("homogenize --grid 64", SAMPLES / "design-1.nc")
    with h5netcdf.File(path) as file:
        assert file["solid"].dimensions == file["density"].dimensions == ("x", "y")
        assert (file["solid"][...] == (file["level_set"][...] < 0)).all()
        assert file.attrs["format_version"] == 2
        assert len(file["frames"]) == len(file["history_miss"][::20]) > 1
        assert json.loads(file.attrs["settings"]) == summary["settings"]
    exported = run("export --tile 3 3 --thickness 2 -o", tmp_path / "c.stl", path).stdout
    assert "48 x 36 x 2 mm in all" in exported and f"member {summary['form']['feature']:.3g} mm" in exported
    before = path.read_bytes()
    with pytest.raises(InputError, match="--overwrite"):
        run(f"{SAMPLE_CALL} -o", path)
    with pytest.raises(InputError, match="frames was 20"):
        run(f"{SAMPLE_CALL} --resume -o", path)
    assert run(f"{SAMPLE_CALL} --frames 20 --resume -o", path).exit_code == 0 and path.read_bytes() == before


def test_the_report_names_the_cell_and_advises_after_a_miss():
    stored = Design.load(SAMPLES / "design-2.nc")
    settings = replace(stored.settings, spacing=(0.25, 2), solid=parse_material("E=3500,nu=0.36"))
    width, height = settings.grid
    size = f"The cell is {width / 4:g} x {2 * height}, and its solid has E = 3500, nu = 0.36."
    assert size in str(replace(stored, settings=settings)) and "finer --grid" not in str(stored)
    assert "finer --grid" in str(replace(stored, tensor=2 * stored.tensor))


@pytest.mark.parametrize(
    "typed",
    [
        "--grid 12 x 10 --target K = 0.1, G = 0.05 --symmetry Mirror",
        "--grid=12x10 --target k=0.1 g=5e-2 --symmetry=MIRROR",
        "--grid 12,10 --target G=.05;K=.1 --symmetry mirror",
    ],
)
def test_options_as_people_type_them(typed, tmp_path):
    run(f"design {typed} --phase-field 1 --max-evaluations 2 -o", tmp_path / "c.nc")
    settings = Design.load(tmp_path / "c.nc").settings
    assert (settings.grid, settings.symmetry) == ((12, 10), "mirror")
    np.testing.assert_allclose(settings.target[0], [0.15, 0.05, 0])


def test_a_miss_is_written_and_exits_with_1(tmp_path):
    done = run("design --grid 8 8 --target E=0.05,nu=-0.8 --attempts 1 -o", tmp_path / "c.nc")
    assert done.exit_code == 1 and f"by {Design.load(tmp_path / 'c.nc').miss:.2%}" in done.stdout
    assert "misses its target" in run("export -o", tmp_path / "c.npy", tmp_path / "c.nc").stdout


def test_a_stored_design_of_format_1_opens():
    stored = Design.load(SAMPLES / "design-1.nc")
    again = homogenize(stored.solid, {0: "void", 1: stored.settings.solid}, plane="stress", element="q1")
    np.testing.assert_allclose(stored.stiffness, again.stiffness, atol=1e-3)
    assert stored.converged and stored.constants["E_x"] == pytest.approx(20, rel=0.01)


def test_a_stored_design_of_format_2_opens():
    stored = Design.load(SAMPLES / "design-2.nc")
    assert stored.converged and stored.symmetry == "mirror" and stored.form.feature >= 1
    assert worst_mode(true_tensor(stored), stored.target) <= stored.miss + stored.uncertainty + 0.003


@pytest.mark.parametrize(("sample", "call"), [("design-1", FIRST_CALL), ("design-2", SAMPLE_CALL)])
def test_a_stored_checkpoint_resumes(sample, call, tmp_path):
    shutil.copy(SAMPLES / f"{sample}.nc.resume", tmp_path / "c.nc.resume")
    assert run(f"{call} --resume -o", tmp_path / "c.nc").exit_code == 0
    earlier = json.loads(np.load(SAMPLES / f"{sample}.nc.resume")["about"].tobytes())["state"]["history"]
    result = Design.load(tmp_path / "c.nc")
    objectives = result.history["objective"]
    assert len(earlier) > 10 and objectives[: len(earlier)].tolist() == [row["objective"] for row in earlier]
    assert result.part is not None


def test_a_finished_job_of_format_1_keeps_its_staircase(tmp_path):
    saved = shutil.copy(SAMPLES / "design-1-finished.nc.resume", tmp_path / "c.nc.resume")
    held = np.load(saved)["best_solid"]
    for _ in ("from the checkpoint", "from the result"):
        done = run(f"{FIRST_CALL} --resume -o", tmp_path / "c.nc")
        result = Design.load(tmp_path / "c.nc")
        assert done.exit_code == 0 and "a finer solve finds it softer" in done.stdout
        assert result.part is None and (result.solid == held).all()
    shutil.copy(SAMPLES / "design-1.nc", tmp_path / "c.nc")
    with pytest.raises(InputError, match="symmetry was none"):
        run(f"{FIRST_CALL} --resume --symmetry mirror -o", tmp_path / "c.nc")


def test_a_later_format_is_refused(tmp_path):
    with h5netcdf.File(tmp_path / "c.nc", "w") as file:
        file.attrs.update(format="cellsmith design", format_version=99)
    with pytest.raises(InputError, match="version 99"):
        Design.load(tmp_path / "c.nc")


def test_the_example_goes_from_a_crystal_to_an_stl(tmp_path):
    runpy.run_path(ROOT / "examples" / "design_from_crystal.py")["main"](
        ROOT / "examples" / "silicon.extxyz", tmp_path / "silicon.stl", voxels=24
    )
    mesh = trimesh.load(tmp_path / "silicon.stl")
    assert mesh.is_watertight and mesh.extents.tolist() == [20, 20, 20]
