"""Stored files as inputs: from an earlier release, cut short, damaged, and through pipes."""

import io
import json
import os
import shutil

import netCDF4
import numpy as np
import pytest
from support import ROOT
from typer.testing import CliRunner

from cellsmith import Design, InputError, design, export, homogenize
from cellsmith.cli import app
from cellsmith.core.errors import NotConverged
from cellsmith.topology.files.checkpoint import Interrupted
from cellsmith.topology.inputs.starts import as_start

QUICK = {"phase_field": 1, "max_evaluations": 2}
COMMAND = "design --grid 8 8 --phase-field 1 --max-evaluations 2"
DENSITY = np.random.default_rng(0).uniform(0.2, 0.8, (7, 9))
pytestmark = pytest.mark.filterwarnings("ignore::cellsmith.topology.design.MissedTarget")


def run(text, *args):
    return CliRunner().invoke(app, [*text.split(), *map(str, args)], catch_exceptions=False)


def change_checkpoint(path, changes):
    with np.load(path) as file:
        arrays = dict(file)
    about = json.loads(arrays["about"].tobytes())
    about["settings"] |= changes
    arrays["about"] = np.frombuffer(json.dumps(about).encode(), np.uint8)
    with path.open("wb") as file:
        np.savez(file, **arrays)


def change_design(path, attribute, changes):
    with netCDF4.Dataset(path, "a") as file:
        file.setncattr(attribute, json.dumps(json.loads(file.getncattr(attribute)) | changes))


def test_stored_settings_without_effect_are_no_difference(tmp_path):
    idle = {"plane": "stress", "attempts": 2, "seed": 3, "tolerance": 0.05}
    output = tmp_path / "c.nc"
    checkpoint = tmp_path / "c.nc.resume"
    np.save(tmp_path / "start.npy", DENSITY)
    with pytest.raises(Interrupted):
        design((8, 8), target="k=0.3", start=DENSITY, checkpoint=checkpoint, stop=lambda: True, **QUICK)
    change_checkpoint(checkpoint, idle)
    arguments = [f"{COMMAND} --target k=0.3 --resume -o", output, "--start", tmp_path / "start.npy"]
    run(*arguments)
    assert not checkpoint.exists()
    change_design(output, "settings", idle)
    before = output.read_bytes()
    assert "Phase-field optimum" in run(*arguments).stdout and output.read_bytes() == before


@pytest.mark.parametrize("change", [{"plane": "stress"}, {"attempts": 2}, {"seed": 3}, {"tolerance": 0.05}])
def test_the_same_settings_count_where_they_have_an_effect(change, tmp_path):
    options = {"target": "K=0.1,G=0.05", "checkpoint": tmp_path / "c.resume", "stop": lambda: True}
    with pytest.raises(Interrupted):
        design((8, 8), **options, **change)
    with pytest.raises(InputError, match=f"{next(iter(change))} was"):
        design((8, 8), **options, resume=True)


@pytest.mark.parametrize("frames", [0, 3])
@pytest.mark.parametrize("kind", ["CLASSIC", "64BIT_OFFSET", "64BIT_DATA"])
def test_a_classic_netcdf_file_that_is_cut_short_is_refused(kind, frames, tmp_path):
    path = tmp_path / "start.nc"
    with netCDF4.Dataset(path, "w", format=f"NETCDF3_{kind}") as file:
        file.setncatts({"title": "a start", "lengths": np.ones(3, "i2")})
        for name, size in {"frame": None, "nx": 7, "ny": 9}.items():
            file.createDimension(name, size)
        axes = ("frame", "nx", "ny") if frames else ("nx", "ny")
        file.createVariable("odd", "i1", axes[:-1])
        density = file.createVariable("density", "f8", axes)
        density.units = "1"
        density[:] = [DENSITY] * frames or DENSITY
    assert (as_start(path, DENSITY.shape, 0.5) == DENSITY).all()
    whole = path.read_bytes()
    for size in (len(whole) - 1, len(whole) // 2, 30):
        path.write_bytes(whole[:size])
        with pytest.raises(InputError, match="cut short"):
            design((8, 8), target="k=0.3", start=path)
        with pytest.raises(InputError, match="cut short"):
            run("homogenize", path)


def test_a_result_that_did_not_converge_is_no_target(tmp_path):
    with pytest.warns(NotConverged):
        result = homogenize(DENSITY > 0.4, {0: "k=0.01", 1: "k=1"}, max_iterations=1, preconditioner="fft")
    result.save(tmp_path / "k.json")
    with pytest.raises(InputError, match="did not converge"):
        design((8, 8), target=tmp_path / "k.json")


@pytest.fixture
def stored(tmp_path):
    return shutil.copyfile(ROOT / "tests/samples/design-1.nc", tmp_path / "c.nc")


@pytest.mark.parametrize(
    ("attribute", "changes", "cause"),
    [
        ("result", {"other": 1}, "damaged, cut short or of another kind$"),
        ("result", {"volume": "half"}, "damaged, cut short or of another kind$"),
        ("result", {"counts": {}}, "lacks the entry 'evaluations'"),
        ("settings", {"grid": [4, 4]}, "its density has the shape"),
        ("settings", {"spacing": [1, -1]}, "spacing"),
    ],
)
def test_a_design_with_wrong_entries_is_refused(attribute, changes, cause, stored, tmp_path):
    change_design(stored, attribute, changes)
    with pytest.raises(InputError, match=cause):
        export(stored, tmp_path / "c.npy")


def test_a_design_whose_attributes_cannot_be_read_is_refused(stored, tmp_path):
    whole = stored.read_bytes()
    stored.write_bytes(whole.replace(b"solid_material", b"solid_materiel"))  # against its checksum
    with pytest.raises(InputError, match="it is damaged"):
        export(stored, tmp_path / "c.npy")


def test_a_report_needs_the_history(stored, tmp_path):
    with netCDF4.Dataset(stored, "a") as file:
        file.renameVariable("history_miss", "other")
    with pytest.raises(InputError, match="lacks the column 'miss'"):
        export(stored, tmp_path / "c.png")


def test_a_design_of_a_later_format_is_not_homogenized(stored):
    with netCDF4.Dataset(stored, "a") as file:
        file.format_version = 99
    with pytest.raises(InputError, match="version 99"):
        run("homogenize", stored)


def npy_bytes(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "target",
    [b'{"conductivity": [[0.3, 0], [0, 0.2]]}', b"[[0.3, 0], [0, 0.2]]", npy_bytes(np.diag([0.3, 0.2]))],
    ids=["result", "rows", "npy"],
)
def test_targets_and_starts_come_from_pipes(target, tmp_path):
    pipes = []
    for content in (target, npy_bytes(DENSITY)):
        source, sink = os.pipe()
        os.write(sink, content)
        os.close(sink)
        pipes.append(source)
    run(f"{COMMAND} --target /dev/fd/{pipes[0]} --start /dev/fd/{pipes[1]} -o", tmp_path / "c.nc")
    for source in pipes:
        os.close(source)
    settings = Design.load(tmp_path / "c.nc").settings
    assert settings.target.tolist() == [[0.3, 0], [0, 0.2]] and settings.start.startswith("(7, 9)")
