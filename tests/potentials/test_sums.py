"""Potentials that add, against ASE's SumCalculator."""

import pickle

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones
from ase.calculators.mixing import SumCalculator
from ase.calculators.morse import MorsePotential
from ase.filters import FrechetCellFilter
from ase.optimize import FIRE
from support.audit import audit_steps
from support.card import pretend_card
from support.structures import (
    LENNARD_JONES,
    assert_agree,
    assert_identical,
    attached,
    awkward,
    crystals,
    distorted,
    residual,
)

import cellsmith
from cellsmith import InputError
from cellsmith.core import trust
from cellsmith.core.loop import DeviceLoop
from cellsmith.potentials import evaluator

pytestmark = pytest.mark.filterwarnings("ignore::cellsmith.NotConverged")

MORSE = {"epsilon": 0.2, "r0": 2.4, "rho0": 4.0, "rcut1": 1.3, "rcut2": 1.7}
WEAK = {"epsilon": 0.01, "sigma": 2.2}  # its cutoff is 6.6 A
EXACT = {"energy": 1e-10, "forces": 1e-9, "stress": 1e-10}


def pairs(device="cpu"):
    return cellsmith.LennardJones(**LENNARD_JONES, device=device) + cellsmith.Morse(**MORSE, device=device)


def their_pairs():
    return SumCalculator([LennardJones(**LENNARD_JONES), MorsePotential(**MORSE)])


def weak(device="cpu"):
    return cellsmith.LennardJones(**WEAK, device=device)


def metals():
    return [distorted(bulk("Cu") * (2, 1, 1), 0), distorted(bulk("NiAl", "cesiumchloride", a=2.9), 1)]


class Bowl(torch.nn.Module):
    def __init__(self, device="cpu", dtype=torch.float64):
        super().__init__()
        self.device = device
        self.dtype = dtype

    def forward(self, structures):
        energies = structures.positions.square().sum(1)
        energy = energies.new_zeros(len(structures.cells)).index_add(0, structures.structure, energies)
        return {"energy": energy, "energies": energies, "forces": -2 * structures.positions}


@pytest.fixture
def card(monkeypatch):
    """Its verdicts never reach the real cache."""
    verdicts = {}
    monkeypatch.setattr(trust, "store", lambda _, name, content: verdicts.update({name: content}))
    monkeypatch.setattr(trust, "recall", lambda _, name: verdicts.get(name))
    return pretend_card


def test_two_cutoffs_on_awkward_cells():
    structures = [atoms for name, atoms in awkward().items() if name not in ("tiny", "large")]
    for result in cellsmith.evaluate(structures, pairs()):
        assert_agree(result, their_pairs(), **EXACT)


def test_a_relaxation_follows_ase_step_for_step():
    atoms = crystals(3)[2]
    (result,) = cellsmith.relax(atoms, pairs(), optimizer="fire", steps=8, fmax=1e-6)
    expected = attached(atoms, their_pairs())
    FIRE(FrechetCellFilter(expected), logfile=None).run(fmax=1e-6, steps=8)
    np.testing.assert_allclose(result.positions, expected.positions, atol=1e-7)
    np.testing.assert_allclose(result.cell, expected.cell, atol=1e-7)


@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize(("short", "edge", "widened"), [(1.6, 30.0, 9.0), (3.5, 12.5, 3.5)])
def test_only_the_list_that_overflows_is_widened(monkeypatch, lag, short, edge, widened):
    """The mean density of a cluster in vacuum hides how many neighbours its atoms have."""
    made = []
    plain = evaluator.Neighbours

    def recording(batch, cutoff, *rest):
        made.append(cutoff)
        return plain(batch, cutoff, *rest)

    monkeypatch.setattr(evaluator, "Neighbours", recording)
    monkeypatch.setitem(DeviceLoop.LAG, "cpu", lag)
    cluster = distorted(Atoms("H64", np.mgrid[:4, :4, :4].reshape(3, -1).T, cell=[edge] * 3, pbc=True), 0)
    dimer = Atoms("H2", [(0, 0, 0), (0, 0, 1.1)])
    ours = [cellsmith.LennardJones(sigma=0.9, cutoff=cutoff, device="cpu") for cutoff in (short, 9.0)]
    theirs = SumCalculator([LennardJones(sigma=0.9, rc=cutoff) for cutoff in (short, 9.0)])
    for result in cellsmith.evaluate([dimer, cluster], ours[0] + ours[1]):
        assert result.info["force_calls"] == 1
        assert_agree(result, theirs, **EXACT)
    assert made == [short, 9.0, widened]


def test_terms_with_one_cutoff_share_a_list():
    twice = weak() + weak()
    assert twice.cutoffs == [weak().cutoff]
    for result in cellsmith.evaluate(crystals(2), twice):
        assert_agree(result, LennardJones(epsilon=2 * WEAK["epsilon"], sigma=WEAK["sigma"]), **EXACT)


def test_the_engine_and_a_pair_potential(model):
    """Each term keeps its own precision, so the sum is exactly that of the two apart."""
    total = model + weak()
    theirs = SumCalculator([cellsmith.Calculator(model), LennardJones(**WEAK)])
    for result in cellsmith.evaluate(crystals(4), total):
        assert_agree(result, theirs, **EXACT)
    with audit_steps():
        relaxed = cellsmith.relax(crystals(4), total, fmax=0.01)
    for result in relaxed:
        assert result.info["status"] == "converged"
        assert residual(attached(result, theirs)) < 0.01
    assert_identical(relaxed, cellsmith.relax(crystals(4), weak() + model, fmax=0.01))
    atoms = crystals(3)[2]
    shares = cellsmith.Calculator(total).get_property("energies", atoms)
    np.testing.assert_allclose(shares, theirs.get_property("energies", atoms), atol=1e-10)


@pytest.mark.parametrize(
    "make",
    [lambda: EMT() + weak(), lambda: weak() + EMT(), lambda: cellsmith.Sum(EMT(), LennardJones(**WEAK))],
)
def test_an_ase_calculator_and_a_pair_potential(make):
    theirs = SumCalculator([EMT(), LennardJones(**WEAK)])
    for result in cellsmith.evaluate(metals(), make()):
        assert_agree(result, theirs, **EXACT)
        for name in ("free_energy", "energies"):
            np.testing.assert_allclose(
                result.calc.results[name], theirs.get_property(name, result), atol=1e-10
            )
        assert "stresses" not in result.calc.results
    for result in cellsmith.relax(metals(), make(), fmax=0.005):
        assert residual(attached(result, theirs)) < 0.005


def test_a_structure_that_one_term_refuses_fails_alone(model):
    copper = metals()[0]
    refused, good = cellsmith.evaluate([bulk("Si"), copper], weak() + EMT())
    assert "EMT raised NotImplementedError" in refused.info["reason"]
    assert_agree(good, SumCalculator([EMT(), LennardJones(**WEAK)]), **EXACT)
    (unknown,) = cellsmith.evaluate(Atoms("Cf"), weak() + model)
    assert "lacks the element Cf" in unknown.info["reason"]


def test_a_batch_that_is_halved_after_an_error_adds_once():
    class Picky(Bowl):
        def forward(self, structures):
            if (structures.numbers == 14).any():
                raise ValueError("no silicon")
            return super().forward(structures)

    failed, *others = cellsmith.evaluate(crystals(4), weak() + Picky())
    assert "no silicon" in failed.info["reason"]
    for result in others:
        expected = attached(result, LennardJones(**WEAK)).get_forces() - 2 * result.positions
        np.testing.assert_allclose(result.get_forces(), expected, atol=1e-10)


def test_results_say_what_was_added(model, tmp_path):
    (result,) = cellsmith.evaluate(bulk("Si"), model + weak())
    ase.io.write(tmp_path / "out.extxyz", result)
    info = ase.io.read(tmp_path / "out.extxyz").info
    assert info["model"] == "sevennet-0 + lennard-jones"
    assert info["model_sha256"] == model.describe()["model_sha256"]
    assert info["settings"]["precision"] == "single"
    assert info["settings"]["terms"][1] == {
        "model": "lennard-jones",
        "cutoff": pytest.approx(6.6),
        "precision": "double",
        **WEAK,
    }


@pytest.mark.parametrize(
    ("outside", "precision"), [(Bowl(dtype=torch.float32), "single"), (Bowl(), "double"), (EMT(), None)]
)
def test_results_give_an_outside_models_own_precision(outside, precision):
    for potential in (outside, outside + weak()):
        (result,) = cellsmith.evaluate(metals()[0], potential)
        assert result.info["settings"].get("precision") == precision


def test_a_sum_pickles(model):
    total = model + weak() + EMT()
    copy = pickle.loads(pickle.dumps(total))
    assert_identical(cellsmith.evaluate(metals(), copy), cellsmith.evaluate(metals(), total))


def test_what_cannot_be_added_or_honoured_is_refused(model):
    with pytest.raises(InputError, match=r"add load_model\('sevennet-0'\)"):
        "sevennet-0" + weak()
    with pytest.raises(InputError, match="is not a model"):
        weak() + 1.5
    with pytest.raises(InputError, match=r"cannot be honoured.*computes in single"):
        cellsmith.evaluate(bulk("Si"), weak() + model, precision="double")


def test_on_the_pretend_card(card, model):
    def job(potential):
        return cellsmith.evaluate(crystals(3), potential) + cellsmith.relax(crystals(3), potential, steps=4)

    expected = job(model + weak())
    with card() as pretend:
        total = cellsmith.load_model(device="cuda") + weak("cuda")
        assert_identical(job(total), expected)
        assert pretend.graphs[-1].count("kernel search") == 2
        assert_identical(job(total.on_cpu()), expected)


def test_a_torch_model_and_a_pair_potential_on_the_pretend_card(card):
    expected = cellsmith.relax(crystals(2), Bowl() + weak(), cell="fixed", steps=3)
    with card():
        assert_identical(
            cellsmith.relax(crystals(2), Bowl("cuda") + weak("cuda"), cell="fixed", steps=3), expected
        )


def test_terms_on_two_devices(card):
    with card():
        with pytest.raises(InputError, match="one device, but EMT is on cpu, lennard-jones is on cuda:0"):
            EMT() + weak("cuda")
        assert weak(None).device.where.type == "cuda"
        assert (EMT() + weak(None)).device.where.type == "cpu"
