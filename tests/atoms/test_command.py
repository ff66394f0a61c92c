"""`cellsmith relax` and `cellsmith evaluate`, as users call them."""

import csv
import gzip
import json
import subprocess
import sys

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from support import command
from support.processes import call
from support.structures import assert_identical, crystals

import cellsmith


@pytest.fixture
def run(tmp_path):
    ase.io.write(tmp_path / "in.extxyz", crystals(4))

    def run(name, *args, inputs=("in.extxyz",), output="out.extxyz"):
        paths = [*(tmp_path / file for file in inputs), "-o", tmp_path / output]
        ended = call(name, *paths, "--device", "cpu", *args)
        return ended.status, ended.out + ended.err

    return run


def test_the_command_writes_what_the_function_returns(tmp_path, model):
    ase.io.write(source := tmp_path / "in.extxyz", crystals(4))
    options = ["--optimizer", "fire", "--fmax", "0.1", "--pressure-gpa", "2", "--cell-filter", "unit"]
    done = command("relax", source, "-o", tmp_path / "out.extxyz", *options, "--device", "cpu", "--json")
    summary, results = json.loads(done.stdout), ase.io.read(tmp_path / "out.extxyz", ":")
    same = cellsmith.relax(source, model, optimizer="fire", fmax=0.1, pressure_gpa=2, cell_filter="unit")
    assert_identical(results, same)
    assert (done.returncode, summary["structures"], summary["converged"]) == (0, 4, 4)
    assert summary["force_calls"] == sum(atoms.info["force_calls"] for atoms in same)
    assert sum(summary["stages"].values()) == pytest.approx(summary["seconds"])
    assert [atoms.info["id"] for atoms in results] == ["c0", "c1", "c2", "c3"]
    assert results[0].info["model_sha256"] == model.describe()["model_sha256"]
    assert results[0].info["settings"]["pressure_gpa"] == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.extxyz", "out.extxyz"]


def test_evaluate_moves_nothing(run, tmp_path, model):
    assert run("evaluate")[0] == 0
    starts, results = (ase.io.read(tmp_path / name, ":") for name in ("in.extxyz", "out.extxyz"))
    for start, result, same in zip(starts, results, cellsmith.evaluate(starts, model), strict=True):
        np.testing.assert_array_equal(result.positions, start.positions)
        np.testing.assert_array_equal(result.get_forces(), same.get_forces())


def test_bad_files_and_structures_are_reported_and_the_rest_are_written(run, tmp_path):
    (tmp_path / "broken.cif").write_text("data_nothing\n_cell_length_a 3\n")
    ase.io.write(tmp_path / "odd.extxyz", [Atoms("H2", [(0, 0, 0), (0, 0, 0.01)]), Atoms("Rn")])
    status, text = run("relax", inputs=["broken.cif", "odd.extxyz", "in.extxyz"])
    assert status == 1
    assert all(words in text for words in ("broken.cif", "overlap", "lacks the element Rn", "4 converged"))
    results = ase.io.read(tmp_path / "out.extxyz", ":")
    assert [atoms.info["status"] for atoms in results] == ["failed"] * 2 + ["converged"] * 4


def test_the_step_limit_exits_with_1(run):
    status, text = run("relax", "--steps", 1)
    assert status == 1 and "4 step limit" in text


def test_nothing_is_overwritten_unasked(run, tmp_path):
    (output := tmp_path / "out.extxyz").write_text("mine")
    for options in ([], ["--resume"]):
        status, text = run("relax", *options)
        assert (status, output.read_text()) == (2, "mine") and "--overwrite" in text
    assert run("relax", "--overwrite")[0] == 0
    assert len(ase.io.read(output, ":")) == 4


@pytest.mark.parametrize(
    ("args", "changes", "message"),
    [
        (["--optimizer", "bfgs"], {}, "choose from precon"),
        (["--fmax", "-1"], {}, "fmax must be a positive number"),
        (["--model", "sevenet"], {}, "neither a file nor one of"),
        (["--precision", "half"], {}, "single, double"),
        (["--trajectory", "steps.txt"], {}, "must end in .traj"),
        ([], {"inputs": ["absent.cif"]}, "absent.cif"),
        ([], {"output": "nowhere/out.extxyz"}, "does not exist"),
    ],
)
def test_a_wrong_call_exits_with_2_and_leaves_nothing(run, tmp_path, args, changes, message):
    status, text = run("relax", *args, **changes)
    assert status == 2 and message in text
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.extxyz"]


def test_the_trajectory_has_every_step(run, tmp_path):
    assert run("relax", "--trajectory", tmp_path / "steps.traj")[0] == 0
    frames = ase.io.read(tmp_path / "steps.traj", ":")
    for result in ase.io.read(tmp_path / "out.extxyz", ":"):
        own = [frame for frame in frames if frame.info["source"] == result.info["source"]]
        assert [frame.info["step"] for frame in own] == list(range(result.info["force_calls"]))
        np.testing.assert_array_equal(own[-1].positions, result.positions)


def test_help_loads_no_numerical_library():
    code = "import sys, cellsmith.cli; print({'numpy', 'torch', 'ase'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_summary_is_compressed_if_its_name_says_so(model, tmp_path):
    bulk("Cu").write(tmp_path / "in.extxyz")
    cellsmith.evaluate_files(
        tmp_path / "in.extxyz", tmp_path / "out.extxyz", model, summary=tmp_path / "s.csv.gz"
    )
    with gzip.open(tmp_path / "s.csv.gz", "rt", encoding="utf-8-sig") as table:
        assert [row["formula"] for row in csv.DictReader(table)] == ["Cu"]
