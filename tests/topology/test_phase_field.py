"""The phase field's descent on hard targets, and what it does to save memory."""

import numpy as np
import pytest
import torch
from scipy.optimize import Bounds, minimize
from support import data
from support.designs import stage_problem

from cellsmith import DesignProblem, InputError, design
from cellsmith.core.device import Device
from cellsmith.topology.optimizers.linearized import Linearized
from cellsmith.topology.recipes import phase_field

AUXETIC = {"target": "K=0.02,G=0.05", "phase_field": 0.2}


def started(shape, **options):
    x = torch.from_numpy(np.random.default_rng(0).uniform(0.2, 0.8, shape))
    optimizer = Linearized(stage_problem(shape, **AUXETIC, **options), x)
    optimizer.start(1e-6)
    return optimizer


def test_a_hard_target_gets_as_low_as_mutopopt():
    result = design((64, 64), start=data("starts/64x64.npy"), **AUXETIC)
    assert result.converged and result.objective <= 0.26 and result.counts["evaluations"] <= 150


def left_to_gain(options, seed):
    """The share of f that SciPy's L-BFGS-B takes off a converged design."""
    result = design((40, 40), seed=seed, **options)
    assert result.converged
    further = minimize(
        DesignProblem((40, 40), **options).value_and_gradient,
        result.density.ravel(),
        jac=True,
        method="L-BFGS-B",
        bounds=Bounds(0, 1),
        options={"maxfun": 100},
    )
    return 1 - further.fun / result.objective


def test_scipy_finds_little_left_to_gain():
    """Rounding decides whether one run ends on a plateau, so each problem has several."""
    problems = [
        {"target": "E=0.1,nu=-0.6", "phase_field": 0.1},
        {"target": "K=0.25,G=0.02", "phase_field": 0.05, "density": "element"},
        {"target": "k=0.05", "phase_field": 0.1, "penalty": 3, "void": 1e-3},
    ]
    gains = np.array([[left_to_gain(options, seed) for seed in range(3)] for options in problems])
    assert np.median(gains) < 0.02
    assert gains.min(axis=1).max() < 0.02


def test_a_halved_jacobian_gives_nearly_the_same_step(monkeypatch):
    whole = started((7, 6, 9))
    monkeypatch.setattr(phase_field, "HALVED_VOXELS", 0)
    halved = started((7, 6, 9))
    assert 2 * halved.problem.jacobian.energies.nbytes == whole.problem.jacobian.energies.nbytes
    assert (halved.gradient - whole.gradient).norm() < 2e-3 * whole.gradient.norm()
    assert halved.step() and whole.step()
    assert halved.value == pytest.approx(whole.value, rel=1e-2)


def test_exact_derivatives_keep_the_whole_jacobian(monkeypatch):
    rho = np.random.default_rng(0).uniform(0.2, 0.8, (8, 8))
    expected = DesignProblem((8, 8), **AUXETIC).value_and_gradient(rho)[1]
    monkeypatch.setattr(phase_field, "HALVED_VOXELS", 0)
    assert (DesignProblem((8, 8), **AUXETIC).value_and_gradient(rho)[1] == expected).all()
    assert started((8, 8), precision="double").problem.jacobian.energies.dtype == torch.float64


def test_a_grid_is_refused_by_what_its_phase_field_needs(monkeypatch):
    monkeypatch.setattr(Device, "free_bytes", lambda _: 200 * 512**3)
    with pytest.raises(InputError, match=r"512 x 512 x 512 voxels would need about 3[0-4]\.\d GiB"):
        design((512, 512, 512), device="cpu", **AUXETIC)


def test_nothing_is_read_that_was_left_in_the_shared_fields(monkeypatch):
    clean, spoiled = started((12, 10)), started((12, 10))
    evaluate = spoiled.problem.evaluate

    def spoil():
        for field in spoiled.problem.solvers[0].cg.work:
            field.fill_(torch.nan)

    def between_spoils(*args):
        spoil()
        value = evaluate(*args)
        spoil()
        return value

    monkeypatch.setattr(spoiled.problem, "evaluate", between_spoils)
    for _ in range(4):
        assert clean.step() == spoiled.step()
    assert torch.equal(clean.x, spoiled.x)
