"""Solves that do not converge. A 0/1 pattern at the percolation threshold, or a nearly incompressible solid,
is beyond single precision, so the solver is never replaced."""

from functools import partial

import numpy as np
import pytest
import torch
from support.designs import stage_problem

from cellsmith import DesignProblem, design
from cellsmith.topology.design import MissedTarget
from cellsmith.topology.making import verification
from cellsmith.topology.optimizers import newton
from cellsmith.topology.optimizers.linearized import Linearized
from cellsmith.topology.optimizers.newton import Newton
from cellsmith.topology.problem.problem import QUICK_ITERATIONS
from cellsmith.voxels.homogenize import NotConverged, homogenize

pytestmark = pytest.mark.filterwarnings("error::cellsmith.voxels.homogenize.NotConverged")

GRID = (48, 48)
NOISE = np.random.default_rng(0).random(GRID)
HINGED = 1.0 * (NOISE > 0.55)
OPTIONS = {"target": "K=0.1,G=0.05", "phase_field": 1e-3, "density": "element"}
RUBBER = {"target": "K=10,G=0.1", "solid": "E=1,nu=0.4999"}


def test_the_users_own_calls_warn_at_their_line():
    problem = DesignProblem(GRID, **OPTIONS)
    with pytest.warns(NotConverged, match="value and the gradient") as caught:
        problem.value_and_gradient(HINGED)
    assert caught[0].filename == __file__
    with pytest.warns(NotConverged, match="Hessian product"):
        problem.hessian_product(NOISE)
    with pytest.warns(NotConverged):
        problem.value_and_gradient(1e200 * NOISE)  # it overflows
    value = problem.value_and_gradient(NOISE)[0]
    assert value == pytest.approx(DesignProblem(GRID, **OPTIONS).value_and_gradient(NOISE)[0], rel=1e-5)


def test_a_slow_solve_is_carried_to_its_end():
    problem = DesignProblem(GRID, **OPTIONS, precision="double")
    problem.value_and_gradient(HINGED)
    phases = {0: "E=1e-6,nu=0.3", 1: "E=1,nu=0.3"}
    expected = homogenize(
        HINGED, phases, element="q1", boundary="periodic", tolerance=1e-10, precision="double"
    )
    assert expected.iterations.min() > QUICK_ITERATIONS
    np.testing.assert_allclose(problem.tensor, expected.stiffness, atol=1e-8 * expected.stiffness.max())


def test_a_product_along_the_density_converges_in_single_precision():
    """Its loads all but cancel, so that rounding leaves a net force."""
    products = []
    for precision in ("single", "double"):
        problem = DesignProblem(GRID, **OPTIONS, precision=precision)
        problem.value_and_gradient(NOISE)
        products.append(problem.hessian_product(NOISE))
    np.testing.assert_allclose(*products, atol=3e-4 * abs(products[1]).max())


@pytest.mark.parametrize("kind", [Linearized, Newton])
def test_a_trial_point_that_is_not_solved_is_rejected(kind):
    class Reckless(kind):
        def propose(self):
            super().propose()
            self.value = 1e9  # any value would seem a gain
            return torch.tensor(HINGED), 1e-12  # so small a gain asks for the tightest solve

    optimizer = Reckless(stage_problem(GRID, **OPTIONS), torch.tensor(NOISE))
    optimizer.start()
    assert not optimizer.step()
    assert optimizer.solved and (optimizer.x.numpy() == NOISE).all()


def test_newton_warns_of_a_product_that_is_not_solved(monkeypatch):
    monkeypatch.setattr(newton, "PRODUCT_TOLERANCE", 1e-14)  # beyond single precision
    optimizer = Newton(stage_problem(GRID, **OPTIONS), torch.tensor(HINGED))
    optimizer.start()
    with pytest.raises(NotConverged, match="inexact Hessian"):
        optimizer.propose()


def test_a_part_that_is_not_solved_has_missed(monkeypatch):
    monkeypatch.setattr(verification, "homogenize", partial(homogenize, max_iterations=1))
    with pytest.warns(MissedTarget, match="did not converge"):
        design((16, 16), target="k=0.3", tolerance=0.9, max_evaluations=2, attempts=1)


def test_a_phase_field_that_is_not_solved_has_missed():
    with pytest.warns((NotConverged, MissedTarget)) as caught:
        found = design(GRID, **OPTIONS | RUBBER, start=HINGED, max_evaluations=2)
    assert {warning.category for warning in caught} == {NotConverged, MissedTarget}
    assert not found.converged and "did not converge" in str(found)


def test_the_verdict_does_not_trust_the_descents_loose_solves():
    """In a solid this near incompressible they gain so little that they seem to have converged."""
    locked = {"target": "K=1e5,G=0.1", "solid": "E=1,nu=0.49999999"}
    with pytest.warns(MissedTarget, match="did not converge"):
        design(GRID, **OPTIONS | locked, start=HINGED, max_evaluations=3)


def test_a_phase_field_is_held_to_its_volume():
    options = {"target": "K=0.1,G=0.05", "phase_field": 1, "volume": 0.3}
    assert design((24, 24), **options).converged
    with pytest.warns(MissedTarget, match="misses the volume"):
        design((24, 24), **options, tolerance=1e-4)
