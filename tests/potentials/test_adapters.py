"""Outside models through the same `relax`."""

import sys
from dataclasses import dataclass
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, fcc111, molecule
from ase.calculators.calculator import Calculator
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones
from support.structures import (
    LENNARD_JONES,
    assert_agree,
    attached,
    awkward,
    crystals,
    distorted,
    lennard_jones,
    residual,
)

import cellsmith


def assert_as_built_in(outside, structures):
    ours = cellsmith.relax(structures, lennard_jones()[0], optimizer="fire", steps=15)
    for a, b in zip(cellsmith.relax(structures, outside, optimizer="fire", steps=15), ours, strict=True):
        np.testing.assert_allclose(a.positions, b.positions, atol=1e-7)
        np.testing.assert_allclose(a.cell, b.cell, atol=1e-7)
        assert a.info["force_calls"] == b.info["force_calls"]


def batched(structures):
    """The documented protocol, around ASE's calculator."""
    results = []
    for n, (cell, pbc) in enumerate(zip(structures.cells, structures.pbc, strict=True)):
        own = structures.structure == n
        atoms = Atoms(structures.numbers[own], structures.positions[own], cell=cell.numpy(), pbc=pbc.numpy())
        atoms.calc = LennardJones(**LENNARD_JONES)
        results.append(([atoms.get_potential_energy()], atoms.get_forces(), [atoms.get_stress(voigt=False)]))
    columns = (torch.tensor(np.concatenate(column)) for column in zip(*results, strict=True))
    return dict(zip(("energy", "forces", "stress"), columns, strict=True))


def test_an_ase_calculator():
    assert_as_built_in(lennard_jones()[1], crystals(4)[::3])


def test_a_batched_model():
    assert_as_built_in(batched, crystals(4)[::3])


@pytest.mark.slow
@pytest.mark.torchsim
def test_a_torchsim_model():
    pytest.importorskip("torch_sim")
    from sevenn.torchsim import SevenNetModel

    structures = crystals(3)
    structures[1].pbc = (True, True, False)
    theirs = cellsmith.relax(structures, SevenNetModel("7net-0", device="cpu"), optimizer="fire", steps=5)
    for a, b in zip(theirs, cellsmith.relax(structures, optimizer="fire", steps=5), strict=True):
        np.testing.assert_allclose(a.positions, b.positions, atol=1e-4)
        np.testing.assert_allclose(a.cell, b.cell, atol=1e-4)


def test_a_structure_that_the_calculator_refuses_fails_alone():
    copper = distorted(bulk("Cu", cubic=True), 0)
    bad, good = cellsmith.relax([bulk("Si"), copper], EMT(), fmax=0.01)
    assert bad.info["status"] == "failed"
    assert "EMT raised" in bad.info["reason"] and "Si" in bad.info["reason"]
    assert good.info["status"] == "converged"
    assert residual(attached(good, EMT())) < 0.01


def test_a_model_without_stress_can_only_keep_the_cell():
    def model(structures):
        return {key: value for key, value in batched(structures).items() if key != "stress"}

    assert cellsmith.relax(crystals(1), model, cell="fixed")[0].info["status"] == "converged"
    with pytest.raises(cellsmith.InputError, match="'stress' is a tensor of shape"):
        cellsmith.relax(crystals(1), model)


def test_what_is_no_model_is_refused():
    with pytest.raises(cellsmith.InputError, match="is not a model"):
        cellsmith.relax(crystals(1), 3)


@dataclass
class StandInState:
    """TorchSim's SimState, as far as models read it."""

    positions: torch.Tensor
    masses: torch.Tensor
    cell: torch.Tensor
    pbc: torch.Tensor
    atomic_numbers: torch.Tensor
    system_idx: torch.Tensor
    _system_extras: dict
    _atom_extras: dict

    def __getattr__(self, name):
        extras = self._system_extras | self._atom_extras
        if name not in extras:
            raise AttributeError(name)
        return extras[name]


@pytest.fixture
def reader(monkeypatch):
    """A TorchSim model whose energy spells out what it was given. TorchSim itself needs Python 3.12."""
    if find_spec("torch_sim"):
        from torch_sim.models.interface import ModelInterface
    else:
        monkeypatch.setitem(sys.modules, "torch_sim", SimpleNamespace(SimState=StandInState))
        ModelInterface = type("ModelInterface", (torch.nn.Module,), {"__module__": "torch_sim.models"})

    class Reader(ModelInterface):
        device = torch.device("cpu")
        dtype = torch.float64

        def forward(self, state):
            energy = torch.zeros(len(state.cell), dtype=self.dtype)
            energy += getattr(state, "total_charge", 0) + 10 * getattr(state, "spin", 7)
            shares = 100 * getattr(state, "magnetic_moments", 0) + 1000 * getattr(state, "own", 0)
            energy.index_add_(0, state.system_idx, shares + 0 * state.masses)
            stress = torch.eye(3) / state.cell.det()[:, None, None]
            return {"energy": energy, "forces": 0 * state.positions, "stress": stress}

    return Reader()


def test_a_torchsim_model_gets_each_structures_own_extras(reader):
    structures = [bulk("Cu"), bulk("Cu"), bulk("Cu"), bulk("Si"), bulk("Si")]
    structures[0].info = {"charge": 1, "spin": 2}
    structures[1].info = {"charge": -1, "spin": 3}
    structures[2].info = {"volume": 1.0, "cell": 2, "name": "x", "ragged": [[1], [1, 2]]}
    structures[3].set_initial_magnetic_moments([1, 2])
    structures[4].new_array("own", np.array([1, 3]))
    structures[4].new_array("total_charge", np.array([0.1, 0.2]))
    results = cellsmith.evaluate(structures, reader)
    assert [atoms.get_potential_energy() for atoms in results] == [21, 29, 70, 370, 4070]


def test_d3_adds_to_a_model_of_sim_states(reader):
    structures = [bulk("Cu"), molecule("H2O")]
    plain, alone = (cellsmith.evaluate(structures, model) for model in (reader, cellsmith.D3("pbe")))
    for both, a, b in zip(cellsmith.evaluate(structures, reader, d3="pbe"), plain, alone, strict=True):
        assert both.get_potential_energy() == pytest.approx(
            a.get_potential_energy() + b.get_potential_energy(), abs=1e-5
        )
        np.testing.assert_allclose(both.get_stress(), a.get_stress() + b.get_stress(), atol=1e-6)


def test_a_calculator_sees_a_change_of_charge(reader):
    atoms = attached(bulk("Cu"), cellsmith.Calculator(reader))
    assert atoms.get_potential_energy() == 70
    atoms.info["charge"] = 2
    assert atoms.get_potential_energy() == 72


def test_a_torchsim_model_gets_a_right_handed_cell(reader):
    atoms = awkward()["left-handed"]
    (result,) = cellsmith.evaluate(atoms, reader)
    np.testing.assert_allclose(result.get_stress(voigt=False), np.eye(3) / atoms.get_volume(), atol=1e-12)
    np.testing.assert_array_equal(result.cell, atoms.cell)


@pytest.mark.slow
@pytest.mark.torchsim
def test_torchsims_own_models_on_awkward_cells():
    pytest.importorskip("torch_sim")
    from sevenn.calculator import SevenNetCalculator
    from sevenn.torchsim import SevenNetModel

    cases = [awkward()[name] for name in ("left-handed", "sheet", "wire", "molecule")]
    theirs = SevenNetCalculator("7net-0", device="cpu")
    for result in cellsmith.evaluate(cases, SevenNetModel("7net-0", device="cpu")):
        assert_agree(result, theirs, 1e-5, 2e-4, 2e-5)


class Costly(Calculator):
    """Like a DFT code, it gives stress only if asked, and some results unasked."""

    implemented_properties = ("energy", "forces", "stress", "magmoms", "charges", "dipole")

    def __init__(self):
        super().__init__()
        self.asked = []

    def calculate(self, atoms, properties, system_changes):
        super().calculate(atoms, properties, system_changes)
        self.asked += properties
        exact = attached(atoms, EMT())
        self.results = {
            "energy": exact.get_potential_energy() + atoms.info.get("charge", 0),
            "forces": exact.get_forces(),
            "magmoms": atoms.positions[:, 2].copy(),
            "charges": 0.1 * atoms.numbers,
            "dipole": atoms.positions.sum(0),
        }
        if "stress" in properties:
            self.results["stress"] = exact.get_stress()


def test_a_calculators_other_results_are_those_of_the_last_geometry():
    structures = [distorted(bulk(element, cubic=True), 0) for element in ("Cu", "Al")]
    for result in cellsmith.relax(structures, Costly()):
        np.testing.assert_array_equal(result.get_magnetic_moments(), result.positions[:, 2])
        np.testing.assert_array_equal(result.get_charges(), 0.1 * result.numbers)
        np.testing.assert_array_equal(result.get_dipole_moment(), result.positions.sum(0))


def test_stress_is_asked_for_only_where_it_is_needed():
    slab = distorted(fcc111("Cu", (1, 1, 3), vacuum=6, periodic=True), 0)
    calculator = Costly()
    (result,) = cellsmith.relax(slab, calculator)
    cellsmith.evaluate(molecule("H2O", vacuum=4), calculator)
    assert calculator.asked == ["forces"] * (result.info["force_calls"] + 1)
    assert_agree(cellsmith.evaluate(slab, calculator)[0], EMT(), 1e-12, 1e-12, 1e-12)
    assert_agree(cellsmith.relax(slab, EMT())[0], EMT(), 1e-12, 1e-12, 1e-12)  # EMT gives it unasked
    moduli = [cellsmith.elastic(bulk("Cu"), model)[0] for model in (calculator, EMT())]
    np.testing.assert_allclose(moduli[0].stiffness, moduli[1].stiffness, atol=1e-6)


def test_structures_that_differ_in_charge_alone_are_both_computed():
    neutral, ion = molecule("H2O"), molecule("H2O")
    ion.info["charge"] = 1
    energies = [atoms.get_potential_energy() for atoms in cellsmith.evaluate([neutral, ion], Costly())]
    assert energies[1] - energies[0] == pytest.approx(1)


def test_a_model_may_use_autograd_under_inference_mode():
    def trap(batch):
        positions = batch.positions.requires_grad_()
        energy = 0.5 * positions.square().sum()
        return {"energy": energy[None], "forces": -torch.autograd.grad(energy, positions)[0]}

    with torch.inference_mode():
        (result,) = cellsmith.evaluate(Atoms("Ar", [(1, 2, 0)]), trap)
    np.testing.assert_array_equal(result.get_forces(), [(-1, -2, 0)])


@pytest.mark.parametrize("kind", ["ase", "batched"])
def test_a_sheet_without_a_third_vector_relaxes_in_its_plane(kind):
    sheet = distorted(fcc111("Cu", (1, 1, 2)), 0)
    assert sheet.cell.rank == 2
    ours, theirs = lennard_jones()
    options = {"cell": "free", "optimizer": "fire", "steps": 10}
    (result,) = cellsmith.relax(sheet, theirs if kind == "ase" else batched, **options)
    assert np.abs(result.cell - sheet.cell).max() > 0.01
    np.testing.assert_allclose(result.cell, cellsmith.relax(sheet, ours, **options)[0].cell, atol=1e-7)
