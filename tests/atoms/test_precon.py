"""The default optimizer: few force calls, and no trouble from bad starts."""

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import add_adsorbate, bulk, fcc111, molecule, mx2
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms
from ase.lattice.hexagonal import Graphite
from ase.neighborlist import neighbor_list
from ase.spacegroup import crystal
from support import data
from support.structures import attached, crystals, distorted, residual, scattered

import cellsmith
from cellsmith.atoms.space.space_group import space_group
from cellsmith.potentials.pairs import PairPotential


def calls(results):
    assert all(atoms.info["status"] == "converged" for atoms in results)
    return np.mean([atoms.info["force_calls"] for atoms in results])


def energies(results):
    return np.array([atoms.get_potential_energy() / len(atoms) for atoms in results])


def test_public_crystals_that_it_was_not_tuned_on(model, sevenn):
    stored = np.genfromtxt(data("wbm-100-reference.tsv"), names=True, dtype=None)
    results = cellsmith.relax(ase.io.read(data("wbm-500.extxyz"), ":100"), model)
    assert calls(results) <= min(5, stored["fire_calls"].mean() / 4, stored["lbfgs_calls"].mean() / 2.5)
    assert abs(np.median(energies(results) - stored["fire_eV_per_atom"])) < 5e-4
    assert max(residual(attached(atoms, sevenn)) for atoms in results[::5]) < 0.0502


def test_it_takes_under_half_the_calls_of_plain_lbfgs(model):
    ours, plain = (cellsmith.relax(crystals(12), model, optimizer=o, fmax=0.01) for o in ("precon", "lbfgs"))
    assert calls(ours) < calls(plain) / 2
    np.testing.assert_allclose(energies(ours), energies(plain), atol=5e-4)


@pytest.mark.parametrize("factor", [0.6, 0.6 ** (1 / 3), 1.4 ** (1 / 3), 1.4])
def test_cells_40_percent_off_in_volume_or_length(model, factor):
    structures = [distorted(atoms, 0, 0, 0) for atoms in crystals(6)]
    best = energies(cellsmith.relax(structures, model))
    for atoms in structures:
        atoms.set_cell(atoms.cell * factor, scale_atoms=True)
    results = cellsmith.relax(structures, model, cell="free")
    assert calls(results) < 40
    if abs(factor - 1) < 0.3:  # further out, other phases lie on the way
        np.testing.assert_allclose(energies(results), best, atol=3e-3)


def test_short_bonds_soft_crystals_and_lone_atoms(model, sevenn):
    squeezed, water = crystals(6), molecule("H2O")
    for atoms in [*squeezed, water]:
        atoms.set_distance(0, 1, 0.55 * atoms.get_distance(0, 1))
    graphite = Graphite("C", latticeconstant={"a": 2.46, "c": 7.6})
    layers, dry_ice = mx2("MoS2", vacuum=1.9), molecule("CO2", vacuum=1.9, pbc=True)
    layers.pbc = True
    soft = [distorted(atoms * (1, 1, 2), 1) for atoms in (graphite, layers, dry_ice)]
    adatom = bulk("Cu", cubic=True) + Atoms("Ar", [(2, 2, 14)])
    adatom.cell[2, 2] = 25
    lone = [Atoms("Fe"), Atoms("Ne2", [(0, 0, 0), (9, 0, 0)]), Atoms("He", cell=[9, 9, 9], pbc=True), adatom]
    starts = cellsmith.evaluate([*squeezed, water, *soft, *lone], model)
    results = cellsmith.relax(starts, model)
    assert calls(results) < 30
    assert (energies(results) <= energies(starts)).all()
    assert max(residual(attached(atoms, sevenn)) for atoms in results[:10]) < 0.0502


def test_calls_do_not_grow_with_the_cell(model):
    def vacancy(repeat):
        return (bulk("Al", a=4.05, cubic=True) * repeat)[1:]

    small, large = (calls(cellsmith.relax(vacancy(n), model, fmax=0.005, cell="fixed")) for n in (2, 6))
    assert large <= small + 2


def test_atoms_that_start_closer_than_any_bond_are_parted(model):
    starts = crystals(6)[:3] + scattered(8, volume=14, closest=0.1) + [molecule("H2")]
    for atoms, distance in zip(starts, np.linspace(0.06, 0.39, len(starts)), strict=True):
        atoms.set_distance(0, 1, distance, fix=0)
    results = cellsmith.relax(starts, model)
    assert calls(results) < 60
    assert all(len(neighbor_list("i", atoms, 0.7)) == 0 for atoms in results)
    assert energies(results).min() > -10 and energies(results).max() < -1
    assert results[-1].get_distance(0, 1) == pytest.approx(0.75, abs=0.02)


def test_hydrogens_that_start_too_close_in_a_metal_are_parted(model):
    starts = scattered(12, volume=10, closest=0.9)[6:]
    for atoms in starts:
        atoms.numbers = np.resize([1, 1, 25, 1, 25], len(atoms))
        atoms.set_distance(0, 1, 0.45, fix=0)
    results = cellsmith.relax(starts, model)
    assert calls(results) < 80
    assert all(len(neighbor_list("i", atoms, 0.7)) == 0 for atoms in results)


def test_dense_random_cells_are_opened_up_under_pressure_too(model):
    results = cellsmith.relax(scattered(6, volume=5, closest=0.6, seed=1), model, pressure_gpa=1)
    assert calls(results) < 80
    assert energies(results).min() > -11


@pytest.mark.parametrize("options", [{"steps": 0}, {"optimizer": "fire"}, {"constraint": FixAtoms([0, 1])}])
def test_an_overlap_that_is_not_opened_up_fails(model, options):
    atoms = Atoms("O2", [(0, 0, 0), (0, 0, 0.2)], constraint=options.pop("constraint", None))
    with pytest.warns(cellsmith.NotConverged, match="overlap"):
        cellsmith.relax(atoms, model, **options)


@pytest.mark.parametrize("symbol", ["X", "H", "K"])
@pytest.mark.parametrize("sigma", [1.0, 2.3])
def test_a_pair_potential_need_not_suit_the_elements(symbol, sigma):
    atoms = distorted(bulk(symbol, "fcc", a=1.55 * sigma, cubic=True) * 2, 0, rattle=0.03 * sigma)
    potential = cellsmith.LennardJones(epsilon=0.5, sigma=sigma, device="cpu")
    assert calls(cellsmith.relax(atoms, potential, fmax=0.001, cell="free")) < 30


def test_a_molecule_turns_on_a_slab_in_few_calls(model):
    slab = fcc111("Pt", (2, 2, 3), vacuum=7, periodic=True)
    ammonia = molecule("NH3")
    ammonia.rotate(140, "x")
    add_adsorbate(slab, ammonia, 2.3)
    slab.set_constraint(FixAtoms(range(8)))
    ours, plain = (cellsmith.relax(slab, model, optimizer=o, fmax=0.02) for o in ("precon", "lbfgs"))
    assert calls(ours) < calls(plain) / 2
    np.testing.assert_allclose(energies(ours), energies(plain), atol=1e-3)


def test_steps_keep_symmetry_and_turn_with_the_structure(model):
    """Without the engine's use of symmetry, which would hide a fault."""
    sites = [(0.47, 0, 2 / 3), (0.40, 0.28, 0.78)]
    quartz = crystal(["Si", "O"], sites, spacegroup=154, cellpar=[4.8, 4.8, 5.6, 90, 90, 120])
    turned = quartz[::-1]
    turned.rotate(50, (1, 2, 3), rotate_cell=True)
    ours, other = cellsmith.relax([quartz, turned], model, symmetry=False)
    assert ours.info["force_calls"] == other.info["force_calls"] > 3
    assert space_group(ours, 1e-3).number == space_group(other, 1e-3).number == 154
    np.testing.assert_allclose(
        ours.get_scaled_positions(False), other.get_scaled_positions(False)[::-1], atol=1e-4
    )


class NoisyEnergy(EMT):
    def calculate(self, *args, **keywords):
        super().calculate(*args, **keywords)
        self.results["energy"] += 0.02 * np.sin(1e6 * self.results["energy"])


def test_an_energy_that_does_not_fit_the_forces_costs_few_calls():
    atoms = distorted(bulk("Al", cubic=True) * (1, 1, 2), 0, rattle=0.1)
    exact, noisy = (calls(cellsmith.relax(atoms, model, fmax=0.001)) for model in (EMT(), NoisyEnergy()))
    assert noisy < 1.5 * exact


class Holed(PairPotential):
    """A soft bond of 3 A. Inside 2.9 A the energy falls without end, if the bond pulls that far."""

    name = "holed"
    learned = True

    def pair(self, r):
        stretch = r - self.parameters["length"]
        depth = (abs(2.9 - r) + (2.9 - r)) / 2
        return 10 * stretch**2 - 2000 * depth**3, 20 * stretch + 6000 * depth**2


def holed_dimer(length):
    potential = Holed(cutoff=5.0, device="cpu", precision="double", parameters={"length": length})
    return Atoms("Cu2", [(0, 0, 0), (0, 0, 3.4)]), potential


def test_a_step_into_a_hole_is_taken_back(tmp_path):
    (result,) = cellsmith.relax(*holed_dimer(3.0), trajectory=tmp_path / "steps.traj")
    lengths = [atoms.get_distance(0, 1) for atoms in ase.io.read(tmp_path / "steps.traj", ":")]
    assert lengths[1] < 2.8 and lengths[2] == pytest.approx(3.4)
    assert result.info["status"] == "converged" and lengths[-1] == pytest.approx(3.0, abs=0.01)


def test_a_slope_that_leads_into_a_hole_fails_and_says_so():
    with pytest.warns(cellsmith.NotConverged, match="hole of the model"):
        (result,) = cellsmith.relax(*holed_dimer(2.5))
    assert result.info["status"] == "failed"
