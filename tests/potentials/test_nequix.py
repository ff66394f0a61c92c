"""Nequix against its own package's recorded answers and finite differences, and on the GPU's path."""

import hashlib
import io
import json
import os
import re

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress
from support import data
from support.audit import audit_steps
from support.card import pretend_card
from support.gpu_path import compile_all, interpret
from support.make_nequix import ARCHITECTURES, PUBLISHED, random_nequix, recorded, structure
from support.structures import assert_identical, crystals

import cellsmith
from cellsmith.core import trust
from cellsmith.potentials.catalogue import MODELS

pytestmark = pytest.mark.filterwarnings("ignore::cellsmith.NotConverged")


@pytest.fixture
def tiny(tmp_path):
    return random_nequix(tmp_path / "tiny.nqx", "tiny")


def assert_as_recorded(path, name, tolerance):
    (result,) = cellsmith.evaluate(structure(), path, device="cpu")
    for key in ("energy", "forces", "stress"):
        theirs = np.array(recorded(name)[key])
        assert np.abs(result.calc.results[key] - theirs).max() < tolerance * np.abs(theirs).max(), key


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_random_weights_agree_with_nequix(tmp_path, name):
    assert_as_recorded(random_nequix(tmp_path / "own.nqx", name), name, 1e-4)


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_weights_agree_with_nequix(name):
    """benchmarks/models.py compares 500 crystals."""
    path = data(f"models/{name}.nqx")
    assert hashlib.sha256(path.read_bytes()).hexdigest() == MODELS[name].sha256
    assert_as_recorded(path, name, 1e-5)


def test_forces_and_stress_are_the_energys_derivatives(tiny):
    atoms = structure()
    atoms.calc = cellsmith.Calculator(tiny, device="cpu", precision="double")
    np.testing.assert_allclose(atoms.get_forces(), calculate_numerical_forces(atoms, 1e-5), atol=1e-7)
    np.testing.assert_allclose(atoms.get_stress(), calculate_numerical_stress(atoms, 1e-6), atol=1e-7)


def test_the_norm_of_an_atom_takes_nothing_from_the_batch(tiny):
    model = cellsmith.load_model(tiny, "cpu")
    structures = [Atoms("O"), structure(), *crystals(2)]
    alone = [cellsmith.evaluate(atoms, model)[0] for atoms in structures]
    assert all(np.isfinite(atoms.get_potential_energy()) for atoms in alone)
    assert_identical(cellsmith.evaluate(structures, model), alone)


def test_no_step_waits_for_the_host(tiny):
    with audit_steps() as steps:
        cellsmith.relax(crystals(2), tiny, device="cpu", steps=2, fmax=1e-9)
    assert len(steps) >= 3


def test_the_card_gives_what_the_cpu_does(tiny, monkeypatch):
    monkeypatch.setattr(trust, "_doubt", lambda *_: "")  # test_card.py runs the trials
    expected = cellsmith.relax(crystals(2), tiny, device="cpu", steps=4, fmax=1e-9)
    with pretend_card() as card:
        found = cellsmith.relax(crystals(2), tiny, device="cuda", steps=4, fmax=1e-9)
    assert card.counts["replays"] > 0
    assert_identical(found, expected)


def two_atoms():
    pair = Atoms("SiO", [(0, 0, 0), (0.7, 0.9, 1.1)])
    (result,) = cellsmith.evaluate(pair, os.environ["NEQUIX_CHECKPOINT"], device="cpu", symmetry=False)
    return [result.get_potential_energy(), *result.get_forces().flat]


@pytest.mark.slow
def test_triton_path(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("NEQUIX_CHECKPOINT", str(tiny))
    np.testing.assert_allclose(interpret(two_atoms, tmp_path), two_atoms(), rtol=1e-4)
    for source in (tmp_path / "triton").glob("*.py"):
        if not source.name.startswith("normalize"):  # the other families' tests compile those
            source.unlink()
    assert compile_all(tmp_path) == {"normalize", "normalize_back"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_irreps": "4x0e + 2x0o"}, r"the features 4x0e \+ 2x0o.*ASE calculator"),
        ({"radial_mlp_size": 9}, r"shape \(5, 7\) where its settings call for \(5, 9\)"),
        ({"cutoff": "far"}, "settings and weights do not fit together"),
    ],
)
def test_wrong_settings_are_refused_with_the_cause(tmp_path, changes, message):
    with pytest.raises(cellsmith.InputError, match=message):
        cellsmith.load_model(random_nequix(tmp_path / "own.nqx", "tiny", **changes))


def test_other_contents_are_refused_with_the_cause(tiny):
    whole = tiny.read_bytes()
    line = whole.partition(b"\n")[0] + b"\n"
    of_torch = io.BytesIO()
    torch.save({}, of_torch)
    pickled = io.BytesIO()
    np.save(pickled, np.array([{}, {}, {}]))
    causes = {
        whole[:-10]: "cut short",
        whole[:50]: "not with a whole line of JSON",
        whole[:-4] + np.float32("nan").tobytes(): "not finite",
        line + of_torch.getvalue(): r"PyTorch back end; give the \.nqx file",
        line + pickled.getvalue(): "damaged",
        json.dumps({"name": "settings"}).encode(): "lacks the entry cutoff",
    }
    for content, cause in causes.items():
        tiny.write_bytes(content)
        with pytest.raises(cellsmith.InputError, match=cause):
            cellsmith.load_model(tiny)


def test_damaged_bytes_are_refused_in_plain_words(tiny):
    whole = np.fromfile(tiny, np.uint8)
    rng = np.random.default_rng(0)
    for _ in range(50):
        damaged = whole.copy()
        damaged[rng.integers(len(whole), size=20)] ^= 255
        damaged.tofile(tiny)
        with pytest.raises(cellsmith.InputError) as error:
            cellsmith.load_model(tiny)
        assert not re.search("Error|object|codec|NoneType", str(error.value))


def test_a_damaged_file_under_a_published_name_is_refused(tmp_path):
    content = bytearray(data("models/nequix-oam-1.nqx").read_bytes())
    content[-8000:-4000] = bytes(4000)
    (tmp_path / "nequix-oam-1.nqx").write_bytes(content)
    with pytest.raises(cellsmith.InputError, match="differs from the published"):
        cellsmith.load_model(tmp_path / "nequix-oam-1.nqx")
