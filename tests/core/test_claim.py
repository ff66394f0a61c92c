"""Locks, and the files of `homogenize`, `design` and `export`."""

import json
import shutil
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from support import ROOT
from support.processes import Forked, call

import cellsmith
from cellsmith.core.output import locking
from cellsmith.topology import job
from cellsmith.voxels import homogenize

CELL = (np.random.default_rng(0).random((6, 5)) < 0.8).astype("u1")
PHASES = "--phase 0:k=1 --phase 1:k=3"
DESIGN = "design --grid 8 8 --phase-field 1 --max-evaluations 2"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("cell.npy", CELL)
    np.savetxt("target.txt", 0.3 * np.eye(2))
    shutil.copy(ROOT / "tests" / "samples" / "design-1.nc", "cell.nc")


def stored():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "typed",
    [
        f"homogenize cell.npy {PHASES} -o link.json",
        f"homogenize slices {PHASES} --plot slices/1.png",
        f"{DESIGN} --target k=0.3 --start cell.nc -o ./cell.nc",
        f"{DESIGN} --target k=0.3 --start new.nc.resume -o new.nc",
        f"{DESIGN} --target target.txt -o target.nc",
        f"{DESIGN} --target K=1,G=1 --solid solid.json:0 -o solid.nc",
        "export cell.nc -o cell.stl",
    ],
)
def test_no_output_is_an_input(typed):
    Path("slices").mkdir()
    for number in range(2):
        Image.fromarray(CELL).save(f"slices/{number}.png")
    shutil.copy(ROOT / "tests" / "samples" / "elastic-1.json", "solid.json")
    shutil.copy("cell.nc", "new.nc.resume")
    Path("link.json").symlink_to("cell.npy")
    for link, file in {"target.nc": "target.txt", "solid.nc": "solid.json", "cell.stl": "cell.nc"}.items():
        Path(link).hardlink_to(file)
    before = stored()
    ended = call(*typed.split(), "--overwrite")
    assert ended.status == 2 and "is the input" in ended.err and stored() == before


def test_a_checkpoint_is_no_input():
    with pytest.raises(cellsmith.InputError, match="is the input"):
        cellsmith.design((6, 5), target="k=0.3", start="cell.npy", checkpoint="./cell.npy")
    np.testing.assert_array_equal(np.load("cell.npy"), CELL)


@pytest.mark.parametrize(
    "typed",
    [
        f"homogenize cell.npy {PHASES} -o a.json",
        f"{DESIGN} --target k=0.3 -o a.nc",
        "export cell.nc -o a.npy",
    ],
)
def test_a_locked_output_is_refused_and_a_lock_leaves_nothing(typed):
    output = Path(typed.split()[-1])
    before = stored()
    with locking([output]):
        ended = call(*typed.split())
    assert ended.status == 2 and "another job is writing" in ended.err and stored() == before
    assert "error" not in call(*typed.split()).err and stored().keys() - before.keys() == {output}


def test_python_leaves_a_running_job_s_files_alone_until_it_is_killed(tmp_path):
    cell = cellsmith.Design.load("cell.nc")
    run = Forked(tmp_path / "log", "design", "--grid", 48, 48, "--target", "K=0.1,G=0.05", "-o", "new.nc")
    assert run.until(Path("new.nc.resume").exists)
    with run.paused():
        with pytest.raises(cellsmith.InputError, match="another job"):
            cell.save("new.nc")
        with pytest.raises(cellsmith.InputError, match="another job"):
            cellsmith.design((8, 8), target="k=0.3", checkpoint="new.nc.resume")
    run.signal(signal.SIGKILL)
    cell.save("new.nc")
    assert cellsmith.Design.load("new.nc").objective == cell.objective


def test_pipes_are_read():
    ended = call("homogenize", "-", "--shape", 6, 5, *PHASES.split(), "--json", stdin=CELL.T.tobytes())
    expected = cellsmith.homogenize(CELL, PHASES.split()[1::2])
    np.testing.assert_allclose(json.loads(ended.out)["conductivity"], expected.conductivity)
    assert "cannot read -: it has 3 bytes" in call("homogenize", "-", "--shape", 6, 5, stdin=b"abc").err
    call(*DESIGN.split(), "--target", "-", "-o", "new.nc", stdin=b"0.25 0\n0 0.5\n")
    assert cellsmith.Design.load("new.nc").target.tolist() == [[0.25, 0], [0, 0.5]]
    assert call("export", "-", "-o", "new.npy", stdin=Path("cell.nc").read_bytes()).status == 0
    np.testing.assert_array_equal(np.load("new.npy"), cellsmith.Design.load("cell.nc").solid)


@pytest.mark.parametrize(
    ("module", "function", "typed", "changed"),
    [
        (homogenize, "homogenize", f"homogenize cell.npy {PHASES} -o a.json", "cell.npy"),
        (job, "run_design", f"{DESIGN} --target target.txt -o a.nc", "target.txt"),
    ],
)
def test_an_input_that_changes_is_an_error(module, function, typed, changed):
    compute = getattr(module, function)

    def meddling(*args, **options):
        result = compute(*args, **options)
        with open(changed, "a") as file:
            file.write("\n")
        return result

    with mock.patch.object(module, function, meddling):
        ended = call(*typed.split())
    assert ended.status == 2 and f"{changed} changed" in ended.err and not Path(typed.split()[-1]).exists()
