"""The GPU path of a whole step: audited, interpreted and compiled anywhere, and run where there is a GPU."""

import os

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.constraints import FixAtoms
from support import needs_gpu
from support.audit import HostWait, audit_steps
from support.gpu_path import compile_all, interpret
from support.make_sevennet import random_sevennet
from support.methods import Verlet, run
from support.space_groups import computed_atoms
from support.structures import crystals

import cellsmith
from cellsmith.atoms.driver.runner import Runner
from cellsmith.atoms.driver.single_point import SinglePoint
from cellsmith.core.loop import DeviceLoop
from cellsmith.core.timers import Timers
from cellsmith.potentials.batch import Batch
from cellsmith.potentials.evaluator import Evaluator

pytestmark = pytest.mark.filterwarnings("ignore::cellsmith.NotConverged")

OPTIMIZERS = ["precon", "lbfgs", "fire", "fire-vv"]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_no_step_waits_for_the_host(model, optimizer):
    structures = crystals(3)
    structures[2].set_constraint(FixAtoms([0]))
    with audit_steps() as steps:
        cellsmith.relax(structures, model, optimizer=optimizer, steps=3, pressure_gpa=1)
        cellsmith.relax(
            structures[:2], cellsmith.Morse(r0=2.4), optimizer=optimizer, steps=3, cell_filter="unit"
        )
    assert len(steps) >= 8


@pytest.mark.parametrize("plant", [lambda b: b.energy.max().item(), lambda b: b.energy[b.active]])
def test_the_audit_catches_a_planted_wait(model, plant):
    class Waiting(SinglePoint):
        def bind(self, context):
            stepper = super().bind(context)
            stepper.place = lambda: plant(context.batch)
            return stepper

    with audit_steps(), pytest.raises(HostWait):
        run(Waiting(), crystals(1), model)


def two_steps():
    """The interpreter is slow, so the model is a tiny SevenNet, and the atoms have few neighbours."""
    crystal = Atoms("SiO", [(0, 0, 0), (0.7, 0.9, 1.1)], cell=[2.7, 6, 6], pbc=True)
    # In single precision, the springs' rough solves magnify rounding 1,000 times.
    tiny = cellsmith.load_model(os.environ["TINY_CHECKPOINT"], "cpu", "double")
    results = cellsmith.relax(crystal, tiny, steps=2, fmax=1e-6, cell="free", symmetry=False)
    bent = Atoms("SiO2", [(0, 0, 0), (0.7, 0.9, 1.1), (-0.7, -0.9, 1.1)], cell=[3.1, 6, 7], pbc=True)
    with computed_atoms() as counts:
        results += cellsmith.relax(bent * (2, 1, 1), tiny, steps=1, fmax=1e-6, cell="free")
    assert counts == [2, 2]
    results += cellsmith.relax(crystal, cellsmith.Morse(r0=1.3, device="cpu"), optimizer="fire", steps=1)
    morse = cellsmith.Morse(r0=1.3, device="cpu")
    results += cellsmith.evaluate(crystal, morse)
    chain = Atoms("O3", [(0, 0, 1.1 * n) for n in range(3)])  # squeezed, so it buckles
    results += cellsmith.relax(
        chain, cellsmith.Morse(r0=1.3, device="cpu", precision="double"), minimum=True, steps=2, fmax=1e3
    )
    ((_, group),) = Runner(morse, Verlet(0, 0.1)).stream_groups([(0, [crystal, crystal])])
    results += group
    return np.concatenate(
        [np.ravel(x) for a in results for x in (a.positions, a.cell, *a.calc.results.values())]
    )


@pytest.mark.slow
def test_triton_path(tmp_path, monkeypatch):
    path = random_sevennet(tmp_path / "tiny.pth", cutoff=3.0, num_convolution_layer=2, is_parity=False)
    monkeypatch.setenv("TINY_CHECKPOINT", str(path))
    np.testing.assert_allclose(interpret(two_steps, tmp_path), two_steps(), rtol=1e-8, atol=1e-8)
    expected = {"search", "convolve", "convolve_back", "linear", "forces", "deform", "solve", "sweep", "part"}
    expected |= {"finish", "agree", "hold_still", "find_orbits", "keep_distinct", "rotate", "share_out"}
    expected |= {"wigner", "drop_noise"}
    assert expected <= compile_all(tmp_path)


def generate_sevennet_0():
    model = cellsmith.load_model(device="cpu")
    Evaluator(model, Batch(model.device, 12, 3), 32, Timers())


@pytest.mark.slow
def test_sevennet_0_compiles(tmp_path):
    interpret(generate_sevennet_0, tmp_path)
    assert {"convolve", "convolve_back", "linear"} <= compile_all(tmp_path)


@needs_gpu
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_replayed_graphs_agree_with_the_cpu(model64, monkeypatch, optimizer):
    captures, capture = [], DeviceLoop._capture
    monkeypatch.setattr(DeviceLoop, "_capture", lambda loop: captures.append(loop) or capture(loop))
    on_gpu = cellsmith.load_model(device="cuda", precision="double")
    results = (cellsmith.relax(crystals(12), m, optimizer=optimizer, steps=8) for m in (on_gpu, model64))
    for a, b in zip(*results, strict=True):
        assert a.info["force_calls"] == b.info["force_calls"]
        np.testing.assert_allclose(a.positions, b.positions, atol=1e-5)
    assert captures


@needs_gpu
def test_cuda_sees_no_synchronizing_call(monkeypatch):
    on_gpu, advance = cellsmith.load_model(device="cuda"), DeviceLoop.advance
    cellsmith.relax(crystals(12), on_gpu)  # compiles

    def watched(loop):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return advance(loop)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(DeviceLoop, "advance", watched)
    assert all(atoms.info["status"] == "converged" for atoms in cellsmith.relax(crystals(12), on_gpu))
