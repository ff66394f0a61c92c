"""MACE checkpoints with random weights, against the mace-torch release that made them.

mace-torch cannot share an environment with sevenn. CELLSMITH_TEST_MACE names a folder in which `current` and
`0.3.4` each hold a release, installed with `pip install --target`, as .ci/run does.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms
from support import ROOT, command
from support.audit import audit_steps
from support.gpu_path import compile_all, interpret
from support.space_groups import OF_EACH_POINT_GROUP, crystal_of, differences, disguised
from support.structures import distorted

import cellsmith

NUMBERS = [1, 8, 14, 26, 55, 92]
CURRENT = ["mp-0-small", "mp-0b-small", "mp-0b2-large", "mpa-0", "heads", "off23", "unscaled", "late-cutoff"]
OLD = ["mp-0-small", "mp-0-medium", "off23"]
BUILT = {"current": [*CURRENT, "attention", "mh-1", "gaussian"], "0.3.4": OLD}

pytestmark = pytest.mark.xdist_group("mace")  # one worker builds the checkpoints


def structures():
    """Mixed crystals, and crystals with one pair of atoms 0.5 to 0.9 A apart."""
    rng, made = np.random.default_rng(0), []
    for n, close in enumerate([None, None, None, 0.5, 0.7, 0.9]):
        sites = np.mgrid[:2, :2, :1].reshape(3, -1).T * 2.7
        atoms = distorted(
            Atoms(rng.permutation(NUMBERS)[:4], sites, cell=[5.4, 5.4, 2.9], pbc=True), n, 0.1, 0.2
        )
        if close:
            atoms.set_distance(0, 1, close)
        made.append(atoms)
    return made


def environment(release):
    if "CELLSMITH_TEST_MACE" not in os.environ:
        pytest.skip("CELLSMITH_TEST_MACE is not set")
    return os.environ | {"PYTHONPATH": str(Path(os.environ["CELLSMITH_TEST_MACE"], release).absolute())}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mace")
    ase.io.write(folder / "structures.traj", structures())
    for release, names in BUILT.items():
        (folder / release).mkdir()
        options = [folder / release, "8", ",".join(map(str, NUMBERS)), folder / "structures.traj", *names]
        call = [sys.executable, ROOT / "tests/support/make_mace.py", *options]
        done = subprocess.run(call, env=environment(release), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
    return folder


@pytest.mark.parametrize(("precision", "tolerance"), [("single", 1e-4), ("double", 1e-7)])
@pytest.mark.parametrize("name", [f"current/{name}" for name in CURRENT] + [f"0.3.4/{name}" for name in OLD])
def test_agrees_with_mace_torch(built, name, precision, tolerance):
    model = cellsmith.load_model(
        built / f"{name}.model", "cpu", precision, "r2scan" if "heads" in name else None
    )
    results, stored = cellsmith.evaluate(structures(), model), np.load(built / f"{name}.npz")
    for key in ("energy", "forces", "stress"):
        for atoms, exact in zip(results, stored[key].reshape(len(results), -1), strict=True):
            ours = atoms.get_stress(voigt=False) if key == "stress" else atoms.calc.results[key]
            assert np.abs(np.ravel(ours) - exact).max() < tolerance * np.abs(exact).max(), key


@pytest.mark.parametrize(
    ("name", "head", "message"),
    [
        ("attention", None, "RealAgnosticAttResidualInteractionBlock.*ASE calculator"),
        ("mh-1", None, "RealAgnosticResidualNonLinearInteractionBlock.*ASE calculator"),
        ("gaussian", None, "GaussianBasis.*ASE calculator"),
        ("heads", None, "--head: pbe, r2scan, spice"),
        ("heads", "hse", "no head 'hse'.*pbe, r2scan, spice"),
    ],
)
def test_refusals_name_the_cause(built, name, head, message):
    with pytest.raises(cellsmith.InputError, match=message):
        cellsmith.load_model(built / f"current/{name}.model", head=head)


@pytest.mark.parametrize("name", ["mp-0b2-large", "mpa-0"])
def test_symmetry_changes_nothing(built, name):
    model = cellsmith.load_model(built / f"current/{name}.model", "cpu")
    for group in OF_EACH_POINT_GROUP:  # one at a time, as random weights give energies of any size
        difference, size = differences([disguised(crystal_of(group, (8, 26, 14)), group)], model)
        assert (difference < 1e-4 * size).all(), group


def test_loading_imports_no_model_package(built):
    script = "import sys, cellsmith as c; c.load_model(sys.argv[1]); c.load_model(); print(*sys.modules)"
    modules = subprocess.check_output(
        [sys.executable, "-c", script, built / "current/mpa-0.model"], text=True
    )
    assert "torch" in modules.split()
    assert not {"mace", "e3nn", "sevenn"} & set(modules.split())


def test_models_check(built):
    options = ("--head", "spice", "--precision", "double", "--json")
    done = command("models", "check", built / "current/heads.model", *options, env=environment("current"))
    assert done.returncode == 0, done.stdout + done.stderr
    summary = json.loads(done.stdout)
    assert summary["package"] == "mace-torch in float64"
    assert 0 < summary["errors"]["forces"] < 1e-7


def test_no_step_waits_for_the_host(built):
    model = cellsmith.load_model(built / "current/mpa-0.model", "cpu")
    with audit_steps() as steps:
        cellsmith.relax(structures()[:2], model, steps=2)
    assert len(steps) >= 3


def two_atoms():
    model = cellsmith.load_model(os.environ["MACE_CHECKPOINT"], "cpu")
    (result,) = cellsmith.evaluate(Atoms("FeO", [(0, 0, 0), (0.7, 0.9, 1.1)]), model, symmetry=False)
    return [result.get_potential_energy(), *result.get_forces().flat]


@pytest.mark.slow
def test_triton_path(built, tmp_path, monkeypatch):
    monkeypatch.setenv("MACE_CHECKPOINT", str(built / "current/mpa-0.model"))
    np.testing.assert_allclose(interpret(two_atoms, tmp_path), two_atoms(), rtol=1e-4)
    assert {"contract", "contract_back", "convolve", "convolve_back", "close_edges"} <= compile_all(tmp_path)
