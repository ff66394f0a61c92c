"""Relaxed-ion stiffness, against serial finite differences through ASE and sevenn."""

import json

import ase.io
import numpy as np
import pytest
from ase.build import bulk, make_supercell, molecule
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms
from ase.optimize import BFGS
from ase.spacegroup import crystal
from ase.units import GPa
from pymatgen.analysis.elasticity import ElasticTensor
from support import ROOT, command, data
from support.structures import attached

import cellsmith
from cellsmith.topology.inputs.targets import parse_solid
from cellsmith.voxels.physics.phases import parse_material

pytestmark = pytest.mark.filterwarnings("ignore::cellsmith.NotConverged")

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
        assert result.youngs_modulus["hill"] == pytest.approx(tensor.y_mod / 1e9)
        assert result.poissons_ratio["hill"] == pytest.approx(tensor.homogeneous_poisson)
        assert result.stable and result.ions_stable and result.asymmetry < 0.01


@pytest.mark.parametrize("options", [{"fmax": 0.05}, {"strain": 1e-4}])
def test_ions_relax_under_a_strain_whose_forces_are_below_fmax(options, model, sevenn):
    """Clamped ions would make silicon's C44 a third too large."""
    (result,) = cellsmith.elastic(bulk("Si"), model, **options)
    assert result.stiffness[3, 3] == pytest.approx(serial_stiffness(result.atoms, sevenn)[3, 3], rel=0.02)


def test_held_ions_give_no_relaxed_ion_tensor(model):
    silicon = bulk("Si")
    silicon.set_constraint(FixAtoms([0, 1]))
    (result,) = cellsmith.elastic(silicon, model, cell="free")
    assert result.status == "failed" and "FixAtoms holds atoms" in result.atoms.info["reason"]


def test_unstable_unconverged_and_unsuitable_structures_say_so(model):
    lennard_jones = cellsmith.LennardJones(0.3, 2.3)
    simple, water = cellsmith.elastic([bulk("Ar", "sc", a=2.5), molecule("H2O")], lennard_jones)
    assert (simple.status, simple.stable) == ("converged", False)
    assert np.isnan(simple.shear_modulus["hill"])
    assert "no bulk crystal" in water.atoms.info["reason"]
    (hurried,) = cellsmith.elastic(bulk("Si", a=5.2), model, steps=1)
    assert hurried.status == "step_limit"
    assert np.isnan(hurried.stiffness).all()


def test_a_crystal_whose_ions_are_on_a_saddle_is_not_stable(model):
    """Cubic CaTiO3 passes Born's test, and its octahedra want to tilt."""
    fractions = [(0, 0, 0), (0.5, 0.5, 0.5), (0.5, 0.5, 0)]
    cubic = crystal(["Ca", "Ti", "O"], fractions, spacegroup=221, cellpar=[3.9] * 3 + [90] * 3)
    (result,) = cellsmith.elastic(make_supercell(cubic, [(1, 1, 0), (-1, 1, 0), (0, 0, 1)]), model)
    assert result.status == "converged" and np.linalg.eigvalsh(result.stiffness).min() > 0
    assert not result.stable and "ions" in result.instability
    assert np.isnan(result.youngs_modulus["hill"])


def test_public_crystals_that_are_unstable(model):
    jumping, saddle = cellsmith.elastic(
        [data(f"faults/{name}.extxyz") for name in ("Ni2Ti6", "Ag2U2O4")], model
    )
    assert jumping.status == "failed" and "ions are on a saddle" in jumping.atoms.info["reason"]
    assert np.isnan(jumping.stiffness).all() and jumping.asymmetry > 0.05
    assert not saddle.stable


def test_stress_that_no_energy_gives_is_no_stiffness():
    class Lopsided(EMT):
        def calculate(self, *args):
            super().calculate(*args)
            self.results["stress"][0] += 0.5 * self.results["stress"][1]

    (result,) = cellsmith.elastic(bulk("Cu"), Lopsided())
    assert result.status == "failed" and "asymmetric" in result.atoms.info["reason"]
    assert cellsmith.elastic(bulk("Cu"), EMT())[0].stable


def test_a_fixed_cell_is_refused(model):
    with pytest.raises(cellsmith.InputError, match="cannot be fixed"):
        cellsmith.elastic(bulk("Si"), model, cell="fixed")


@pytest.mark.parametrize("version", [1, 2])
def test_each_stored_version_gives_a_design_its_solid(version):
    path = ROOT / f"tests/samples/elastic-{version}.json"
    (stored,) = json.loads(path.read_text())["results"]
    moduli = {"K": stored["bulk_modulus_gpa"]["hill"], "G": stored["shear_modulus_gpa"]["hill"]}
    assert parse_solid(path) == parse_material(moduli)


def test_the_command_writes_what_the_stored_sample_holds(tmp_path):
    source = ROOT / "examples/silicon.extxyz"
    ase.io.write(tmp_path / "water.xyz", molecule("H2O"))
    done = command("elastic", source, tmp_path / "water.xyz", "-o", tmp_path / "elastic.json")
    assert done.returncode == 1
    assert "Voigt order" in done.stdout and "nu = 0." in done.stdout
    assert "water.xyz: failed" in done.stderr
    new, old = (
        json.loads(path.read_text())
        for path in (tmp_path / "elastic.json", ROOT / "tests/samples/elastic-2.json")
    )
    assert new.keys() >= old.keys() >= {"format_version", "model", "model_sha256", "settings"}
    assert new["results"][0].keys() >= old["results"][0].keys()
    np.testing.assert_allclose(new["results"][0]["stiffness_gpa"], old["results"][0]["stiffness_gpa"], atol=1)
    assert new["results"][1]["stiffness_gpa"] is None
