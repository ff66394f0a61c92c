"""Indexed materials and thermal expansion, on the paths of a GPU and of several ranks."""

import sys

import numpy as np
import pytest
from support.audit import no_host_wait
from support.card import pretend_card
from support.processes import torchrun

from cellsmith import InputError, homogenize
from cellsmith.core import trust
from cellsmith.core.device import choose_device
from cellsmith.core.ranks import join
from cellsmith.voxels.physics.phases import parse_phases
from cellsmith.voxels.physics.physics import LinearElasticity
from cellsmith.voxels.solver.filling import filled_solver
from cellsmith.voxels.solver.grid import Grid

GRAINS = {n: f"C11=168,C12=121,C44=75,euler={40 * n},{25 * n},10,alpha={n}" for n in range(4)} | {4: "void"}
LABELS = np.random.default_rng(0).integers(5, size=(9, 37), dtype=np.uint8)


def numbers(**options):
    result = homogenize(LABELS, GRAINS, **options)
    return np.concatenate([result.tensor.ravel(), result.thermal_expansion.ravel()])


def test_a_step_never_waits():
    physics = LinearElasticity(2)
    tensors = physics.tensors(list(parse_phases(GRAINS).values())) / 200
    solver = filled_solver(Grid.of(LABELS.shape, choose_device("cpu")), physics, tensors, LABELS, hybrid=True)
    solver.solve(1e-6, limit=1)
    before = solver.tensor()
    with no_host_wait():
        solver.loop.step()
        after = solver.tensor()
    assert (after.diagonal() < before.diagonal()).all()


@pytest.mark.filterwarnings("error::cellsmith.UntrustedGPU", "error::cellsmith.core.loop.NotCaptured")
def test_the_card_passes_its_trial_and_gives_what_the_cpu_does(monkeypatch):
    verdicts = {}
    monkeypatch.setattr(trust, "store", lambda _, name, content: verdicts.update({name: content}))
    monkeypatch.setattr(trust, "recall", lambda _, name: verdicts.get(name))
    expected = numbers(device="cpu")
    with pretend_card() as card:
        found = numbers(device="cuda")
    assert verdicts and card.counts["replays"]
    np.testing.assert_array_equal(found, expected)


def test_the_trial_finds_a_fault_in_the_faces_of_a_mirrored_grid(monkeypatch):
    def fault(name, args):
        if name == "kernel zero":
            args[0].mul_(1.02)

    monkeypatch.setattr(trust, "store", lambda *_: None)
    monkeypatch.setattr(trust, "recall", lambda *_: None)
    with pretend_card() as card, pytest.raises(InputError, match="differs from the CPU's"):
        card.fault = fault
        numbers(device="cuda", boundary="periodic")


def test_two_ranks_give_what_one_does(tmp_path):
    expected = numbers(device="cpu")
    torchrun(2, __file__, tmp_path / "numbers.npy")
    np.testing.assert_allclose(np.load(tmp_path / "numbers.npy"), expected, rtol=1e-4, atol=1e-5)


if __name__ == "__main__":
    ranks = join("cpu")[1]
    result = numbers(device="cpu", ranks=ranks)
    if ranks.rank == 0:
        np.save(sys.argv[1], result)
