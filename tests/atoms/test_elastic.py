"""Relaxed-ion stiffness, against serial finite differences through ASE and sevenn."""

import json

import ase.io
import numpy as np
import pytest
from ase.build import bulk, molecule
from ase.optimize import BFGS
from ase.units import GPa
from pymatgen.analysis.elasticity import ElasticTensor
from support import ROOT, command
from support.structures import attached

import cellsmith

PAIRS = [(0, 0), (1, 1), (2, 2), (1, 2), (0, 2), (0, 1)]


def serial_stiffness(relaxed, calculator, size=0.005):
    def stress(pair, amount):
        strain, atoms = np.zeros((3, 3)), attached(relaxed, calculator)
        strain[pair] = amount
        atoms.set_cell(atoms.cell @ (np.eye(3) + (strain + strain.T) / 2), scale_atoms=True)
        assert BFGS(atoms, logfile=None).run(fmax=5e-4, steps=100)
        return atoms.get_stress()

    return np.array([stress(pair, size) - stress(pair, -size) for pair in PAIRS]) / (2 * size * GPa)


def test_against_ase_sevenn_and_pymatgen(model, sevenn):
    silicon = bulk("Si")
    silicon.rotate(20, (1, 2, 3), rotate_cell=True)  # so that every component counts
    for result in cellsmith.elastic([silicon, bulk("GaN", "wurtzite", a=3.2, c=5.2)], model):
        theirs = serial_stiffness(result.atoms, sevenn)
        assert np.abs(result.stiffness - theirs).max() < 0.02 * np.abs(np.diag(theirs)).min()
        tensor = ElasticTensor.from_voigt(result.stiffness)
        assert list(result.bulk_modulus.values()) == pytest.approx(
            [tensor.k_voigt, tensor.k_reuss, tensor.k_vrh]
        )
        assert list(result.shear_modulus.values()) == pytest.approx(
            [tensor.g_voigt, tensor.g_reuss, tensor.g_vrh]
        )
        assert result.stable


def test_unstable_unconverged_and_unsuitable_structures_say_so(model):
    lennard_jones = cellsmith.LennardJones(0.3, 2.3)
    simple, water = cellsmith.elastic([bulk("Ar", "sc", a=2.5), molecule("H2O")], lennard_jones)
    assert (simple.status, simple.stable) == ("converged", False)
    assert np.isnan(simple.shear_modulus["hill"])
    assert "no bulk crystal" in water.atoms.info["reason"]
    (hurried,) = cellsmith.elastic(bulk("Si", a=5.2), model, steps=1)
    assert hurried.status == "step_limit"
    assert np.isnan(hurried.stiffness).all()


def test_the_command_writes_what_the_stored_sample_holds(tmp_path):
    source = ROOT / "examples/silicon.extxyz"
    ase.io.write(tmp_path / "water.xyz", molecule("H2O"))
    done = command("elastic", source, tmp_path / "water.xyz", "-o", tmp_path / "elastic.json")
    assert done.returncode == 1
    assert "Voigt order" in done.stdout and "water.xyz: failed" in done.stderr
    new, old = (
        json.loads(path.read_text())
        for path in (tmp_path / "elastic.json", ROOT / "tests/samples/elastic-1.json")
    )
    assert new.keys() >= old.keys() >= {"format_version", "model", "model_sha256", "settings"}
    assert new["results"][0].keys() >= old["results"][0].keys()
    np.testing.assert_allclose(new["results"][0]["stiffness_gpa"], old["results"][0]["stiffness_gpa"], atol=1)
    assert new["results"][1]["stiffness_gpa"] is None
