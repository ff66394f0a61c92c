"""Outside models through the same `relax`."""

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones
from support.structures import LENNARD_JONES, attached, crystals, distorted, lennard_jones, residual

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
