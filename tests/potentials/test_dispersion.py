"""D3 against its makers' library and against finite differences, and as an option of the calls."""

import copy
import json
import pickle
from dataclasses import replace

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, fcc111, molecule
from ase.calculators.emt import EMT
from ase.calculators.mixing import SumCalculator
from ase.calculators.vasp import Vasp
from ase.cluster import Octahedron
from dftd3.ase import DFTD3
from support import data
from support.dispersion import Reference, graphite, uneven
from support.processes import call
from support.structures import assert_agree, assert_identical, attached, awkward, crystals, distorted

import cellsmith
from cellsmith import InputError
from cellsmith.potentials import catalogue
from cellsmith.potentials.dispersion import tables

pytestmark = pytest.mark.filterwarnings("ignore::cellsmith.NotConverged")

PERIODIC = {"energy": 3e-4, "forces": 1e-3, "stress": 2e-5}
MOLECULAR = {"energy": 1e-6, "forces": 2e-5, "stress": 0}


@pytest.fixture(scope="module")
def d3():
    return cellsmith.D3("pbe", device="cpu")


def energies(structures, potential):
    return np.array([atoms.get_potential_energy() for atoms in cellsmith.evaluate(structures, potential)])


def test_crystals_agree_with_ewald_sums(d3):
    heavy = distorted(bulk("UO2", "fluorite", a=5.47), 0)
    for result in cellsmith.evaluate([*crystals(6), heavy, bulk("Si") * (5, 4, 2)], d3):
        assert_agree(result, Reference(), **PERIODIC | {"energy": 5e-5})


@pytest.mark.parametrize("name", uneven())
def test_the_tail_follows_uneven_matter(d3, name):
    (result,) = cellsmith.evaluate(distorted(uneven()[name], 0, strain=0), d3)
    assert_agree(result, Reference(), **PERIODIC)


@pytest.mark.parametrize(("name", "frames"), [("wbm-500.extxyz", "::20"), ("hard.extxyz", "3::10")])
def test_public_structures_agree(d3, name, frames):
    for result in cellsmith.evaluate(ase.io.read(data(name), frames), d3):
        assert_agree(result, Reference(), **PERIODIC)


def test_molecules_of_every_element_agree(d3):
    dimers = [Atoms([z, 1 + 7 * z % 103], [(0, 0, 0), (0, 0, 2.2 + z % 3)]) for z in range(1, 104)]
    dimers = [pair for pair in dimers if "Md" not in pair.symbols]  # the two packages' tables differ there
    named = [molecule(name) for name in ("H2O", "C6H6", "SiCl4", "C60")]
    chain = Atoms("C30H50", [(0.3 * n + n % 2, 0.4 * n, 0.5 * n - n % 2) for n in range(80)])
    for result in cellsmith.evaluate([*dimers, *named, Octahedron("Cu", 5), chain, Atoms("Ar")], d3):
        assert_agree(result, Reference(), **MOLECULAR)


@pytest.mark.parametrize(
    ("given", "functional", "damping"),
    [
        ("PBE-D3(0)", "pbe", "zero"),
        ("r2SCAN-D3", "r2scan", "bj"),
        ("PBE-D3M(BJ)", "pbe", "bjm"),
        (" B97-D ", "b97d", "bj"),
        ("bp86:bjm", "bp", "bjm"),
        ("CF22D", "cf22d", "zero"),
        ("M06-L", "m06l", "zero"),
        ("B2PLYP-D3(BJ)", "b2plyp", "bj"),
        ("ωB97X-zero", "wb97x", "zero"),
    ],
)
def test_other_functionals_and_dampings_agree(given, functional, damping):
    structures = [molecule("CH3CH2OH"), Octahedron("Ag", 5), crystals(2)[1]]
    *finite, crystal = cellsmith.evaluate(structures, cellsmith.D3(given, device="cpu"))
    assert crystal.info["model"] == f"d3-{functional}-{damping}"
    assert_agree(crystal, Reference(functional, damping), **PERIODIC)
    for result in finite:
        assert_agree(result, Reference(functional, damping), **MOLECULAR)


@pytest.mark.parametrize("given", ["wB97X-D3", "PBE-D3"])
def test_a_name_that_leaves_the_damping_open_is_refused(given):
    with pytest.raises(cellsmith.InputError, match=r"add \(0\) or \(BJ\)"):
        cellsmith.D3(given)


def test_dispersion_alone_holds_no_crystal_together(model):
    with pytest.warns(cellsmith.NotConverged, match="no neighbour"):
        cellsmith.relax(bulk("Cu", "sc", a=8), model, d3="pbe", cell="free")


def test_forces_and_stress_are_the_derivatives_of_the_energy():
    """Along a random line through positions and strain, on which many pairs cross each cutoff."""
    precise = cellsmith.D3("pbe", device="cpu", precision="double")
    rng = np.random.default_rng(0)
    shapes = uneven()
    step = 1e-5
    for atoms in (graphite(), graphite() * (3, 3, 2), shapes["slab"], shapes["tube"], molecule("CH3SH")):
        atoms = distorted(atoms, 1)
        atoms.cell = atoms.cell.complete()
        direction = rng.normal(size=(len(atoms), 3))
        strain = rng.normal(size=(3, 3))
        moved = []
        for t in (step, -step):
            deformation = np.eye(3) + t * strain
            positions = (atoms.positions + t * direction) @ deformation
            moved.append(Atoms(atoms.numbers, positions, cell=atoms.cell @ deformation, pbc=atoms.pbc))
        (result,) = cellsmith.evaluate(atoms, precise)
        work = result.cell.volume * (result.get_stress(voigt=False) * strain).sum()
        ahead, behind = energies(moved, precise)
        slope = work - (result.get_forces() * direction).sum()
        assert (ahead - behind) / (2 * step) == pytest.approx(slope, rel=2e-6, abs=1e-7)


@pytest.mark.parametrize("seed", range(8))
def test_a_supercell_in_any_basis_has_the_same_energy_and_forces(d3, seed):
    """A small cell is walked by images, and a large one by columns."""
    rng = np.random.default_rng(seed)
    small = distorted(bulk("GaAs", "zincblende", a=5.75) * (1, 2, 1), seed, strain=0.15, rattle=0.1)
    small.pbc = [True, seed % 4 > 0, seed % 4 > 1]
    small.cell[2] *= 1 + 5 * (seed > 4)
    repeats = rng.permutation([2, 3, 7]) if small.pbc.all() else np.where(small.pbc, [19, 3, 1], 1)
    large = small * repeats
    large.positions += rng.normal(0, 30, 3) + (rng.integers(-3, 3, (len(large), 3)) * small.pbc) @ large.cell
    order = rng.permutation(len(large))
    one, many = cellsmith.evaluate([small, large[order]], d3)
    copies = repeats.prod()
    assert many.get_potential_energy() / copies == pytest.approx(one.get_potential_energy(), abs=5e-6)
    np.testing.assert_allclose(many.get_forces(), np.tile(one.get_forces(), (copies, 1))[order], atol=2e-5)
    np.testing.assert_allclose(many.get_stress(), one.get_stress(), atol=1e-6)


def test_a_structure_does_not_depend_on_its_batch(d3):
    structures = [*awkward().values(), Atoms("H2"), bulk("Cu", a=0.5), Octahedron("Cu", 5)]
    together = cellsmith.evaluate(structures, d3)
    assert [atoms.info["status"] for atoms in together].count("failed") == 2
    assert_identical(together, [cellsmith.evaluate(atoms, d3)[0] for atoms in structures])
    same_crystal = [atoms.get_potential_energy() for atoms in together[:3]]
    assert np.ptp(same_crystal) < 1e-5


def test_clusters_far_apart_do_not_interact(d3):
    cluster = Octahedron("Cu", 5)
    other = cluster.copy()
    other.translate([300, -200, 100])
    alone, pair = energies([cluster, cluster + other], d3)
    assert pair == pytest.approx(2 * alone, rel=2e-6)


def test_graphite_holds_together():
    (result,) = cellsmith.relax(graphite(c=7.2), d3="pbe", fmax=0.002)
    assert result.info["status"] == "converged"
    assert result.cell.lengths()[2] == pytest.approx(6.7, rel=0.05)


def test_every_way_to_add_it_gives_the_sum(model, d3):
    structures = crystals(2)
    expected = energies(structures, model) + energies(structures, d3)
    loaded = cellsmith.load_model(device="cpu", d3="pbe")
    for potential in (model + d3, d3 + model, loaded, pickle.loads(pickle.dumps(loaded))):
        np.testing.assert_allclose(energies(structures, potential), expected, atol=1e-10)
    calculator = cellsmith.Calculator(model)
    calculator.set(d3="pbe")
    atoms = attached(structures[0], copy.deepcopy(calculator))
    assert atoms.get_potential_energy() == pytest.approx(expected[0], abs=1e-10)
    assert atoms.get_potential_energies().sum() == pytest.approx(expected[0], abs=1e-8)


def test_it_adds_to_outside_models(d3):
    slab = distorted(fcc111("Cu", (2, 1, 3), vacuum=6, periodic=True), 0)
    (result,) = cellsmith.relax(slab, EMT(), d3="pbe", steps=3)
    assert_agree(result, SumCalculator([EMT(), Reference()]), **PERIODIC)

    def nothing(structures):
        return {"energy": structures.cells[:, 0, 0] * 0, "forces": torch.zeros_like(structures.positions)}

    (result,) = cellsmith.evaluate(slab, nothing, d3="pbe")
    assert result.get_potential_energy() == pytest.approx(energies(slab, d3)[0], abs=1e-5)
    assert result.info["settings"]["terms"][1]["precision"] == "double"


def test_a_command_records_it_and_resumes_only_with_it(tmp_path):
    ase.io.write(tmp_path / "in.extxyz", crystals(1))
    job = ["evaluate", tmp_path / "in.extxyz", "-o", tmp_path / "out.extxyz", "--json"]
    assert call(*job, "--d3", "PBE").status == 0
    info = ase.io.read(tmp_path / "out.extxyz").info
    assert info["model"] == "sevennet-0 + d3-pbe-bj"
    assert info["settings"]["terms"][1]["a2"] == 4.4407
    assert json.loads(call(*job, "--d3", "pbe-bj", "--resume").out)["finished_before"]
    for other in ([], ["--d3", "pbe-zero"]):
        refused = call(*job, *other, "--resume")
        assert refused.status == 2 and "d3-pbe-bj" in refused.err


class D3DispersionModel(torch.nn.Module):
    pass


class TorchSum(torch.nn.Module):
    """As TorchSim adds its models."""

    def __init__(self):
        super().__init__()
        self.models = torch.nn.ModuleList([torch.nn.Identity(), D3DispersionModel()])


class Headed(EMT):
    head = "omol"


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda d3: d3, "it is a D3 term"),
        (lambda d3: cellsmith.Calculator(EMT(), d3="pbe"), "it is a D3 term"),
        (lambda d3: DFTD3(method="PBE", damping="d3bj"), "DFTD3 computes it"),
        (lambda d3: SumCalculator([EMT(), DFTD3(method="PBE", damping="d3bj")]), "DFTD3 computes it"),
        (lambda d3: SumCalculator([EMT(), cellsmith.Calculator(d3)]), "it is a D3 term"),
        (lambda d3: TorchSum(), "D3DispersionModel computes it"),
        (lambda d3: Headed(), "omol"),
        (lambda d3: Vasp(ivdw=12), "ivdw is set"),
    ],
)
def test_dispersion_is_not_counted_twice(d3, make, cause):
    with pytest.raises(InputError, match=f"has dispersion already .*{cause}"):
        cellsmith.evaluate(bulk("Cu"), make(d3), d3="pbe")
    with pytest.raises(InputError, match="has dispersion already"):
        cellsmith.Sum(d3, make(d3))


def test_a_checkpoint_that_was_trained_with_it_is_refused(model, d3, monkeypatch, tmp_path):
    published = catalogue.MODELS["sevennet-0"]
    renamed = tmp_path / "tuned_on_SPICE.pth"
    renamed.write_bytes(catalogue.locate("sevennet-0")[1].read_bytes())
    with pytest.raises(InputError, match=r"tuned_on_SPICE\.pth has dispersion already"):
        cellsmith.load_model(renamed, "cpu", d3="pbe")
    for name in ("width_d32.pth", "pbe_no_d3.pth"):
        renamed = renamed.rename(tmp_path / name)
        assert cellsmith.load_model(renamed, "cpu", d3="pbe").name == f"{name} + d3-pbe-bj"
    monkeypatch.setitem(catalogue.MODELS, "sevennet-0", replace(published, with_dispersion=(None,)))
    with pytest.raises(InputError, match="sevennet-0 has dispersion already"):
        model + d3


def test_an_element_without_data_fails_alone(d3):
    structures = [Atoms("RfX", [(0, 0, 0), (0, 0, 2)]), bulk("Cu")]
    failed, fine = cellsmith.evaluate(structures, d3)
    assert "no data for the element X, Rf" in failed.info["reason"]
    assert fine.info["status"] == "evaluated"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["r2scam"], "no parameters for the functional 'r2scam'.* r2scan"),
        ([True], "must be the name of a functional"),
        ([""], "must be the name of a functional"),
        (["r2scan", "zero"], "r2scan with zero damping, only with bj"),
        (["pbe", "fermi"], "unknown damping"),
        (["pbe-zero", "bj"], "cannot be honoured"),
    ],
)
def test_a_wrong_functional_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        cellsmith.D3(*arguments)


def test_the_tables_come_from_the_cache_unless_it_is_damaged(monkeypatch, tmp_path):
    expected = tables.element_data()
    made = []
    monkeypatch.setenv("CELLSMITH_CACHE", str(tmp_path))
    monkeypatch.setattr(tables, "_from_package", lambda: made.append(True) or expected)
    load = tables.element_data.__wrapped__
    load()
    np.testing.assert_array_equal(load().factors, expected.factors)
    assert len(made) == 1
    (stored,) = (tmp_path / tables.CACHE_FOLDER).iterdir()
    stored.write_bytes(stored.read_bytes()[:-1])
    load()
    assert len(made) == 2


def test_without_its_package_the_error_names_it(monkeypatch):
    monkeypatch.setattr(tables, "find_spec", lambda name: None)
    with pytest.raises(InputError, match="pip install tad-dftd3"):
        tables.package_folder()
