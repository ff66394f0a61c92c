"""A short command's time goes to imports, so none may load a library that it does not use."""

import os

import pytest
from support import ROOT, command

SLOW = {"scipy.optimize", "sympy", "matplotlib", "h5py", "ase"}


def imported(*args):
    done = command(*args, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode in (0, 1) and "Traceback" not in done.stderr, done.stderr[-2000:]
    modules = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "cellsmith.cli" in modules
    return modules


@pytest.mark.parametrize("suffix", ["stl", "png"])
def test_export_needs_no_pytorch(suffix, tmp_path):
    output = tmp_path / f"cell.{suffix}"
    assert "torch" not in imported("export", ROOT / "tests" / "samples" / "design-1.nc", "-o", output)
    assert output.exists()


def test_a_design_loads_nothing_slow_besides_pytorch_and_splines(tmp_path):
    """It ends in a homogenization, so this covers both."""
    goal = ["--maximize", "bulk", "--volume", 0.5, "--max-evaluations", 2, "--attempts", 1]
    output = tmp_path / "cell.nc"
    assert not SLOW & imported("design", "--grid", 16, 16, *goal, "--device", "cpu", "-o", output)
    assert output.exists()
