"""The solver's parts against an assembled matrix."""

import numpy as np
import pytest
import torch
from support.assembled import Assembled, hooke

from cellsmith.core.device import choose_device
from cellsmith.voxels.physics.physics import Conduction, LinearElasticity
from cellsmith.voxels.solver.grid import Grid
from cellsmith.voxels.solver.solver import Solver

CELLS = [((5, 3, 18), (1, 1.5, 1.2), True), ((7, 35), (2, 1), True), ((4, 6, 5), (1, 1, 3), False)]


def random_cell(shape, spacing, elastic):
    solid = hooke(len(shape), 1.0, 0.3) if elastic else np.eye(len(shape))
    scale = np.random.default_rng(0).uniform(0.01, 1, shape)
    physics = LinearElasticity(len(shape)) if elastic else Conduction(len(shape))
    solver = Solver(Grid.of(shape, choose_device("cpu", "double"), spacing), physics, [solid])
    solver.set_scale(torch.tensor(scale))
    return solver, lambda s=scale: Assembled(s[..., None, None] * solid, spacing, elastic, hybrid=False)


@pytest.mark.parametrize("cell", CELLS)
def test_the_tensor_and_its_derivatives_match(cell):
    solver, assemble = random_cell(*cell)
    assert solver.solve(1e-11).converged.all()
    np.testing.assert_allclose(solver.tensor(), assemble().tensor(), atol=1e-10)
    u, cases, rng = solver.u.numpy(), len(solver.u), np.random.default_rng(1)
    unit, out = assemble(np.ones(cell[0])), torch.zeros(cell[0], dtype=torch.float64)
    q, upper = unit.products(u), np.triu_indices(cases)
    np.testing.assert_allclose(solver.energies.per_voxel(torch.zeros_like(torch.tensor(q[upper]))), q[upper])
    weights, v = rng.normal(size=(cases, cases)), rng.normal(size=u[:2].shape)
    expected = np.tensordot(weights, unit.products(u, u))
    np.testing.assert_allclose(solver.energies.contract(torch.tensor(weights), out, solver.u), expected)
    solver.energies.contract(torch.tensor(weights[:, :2]), out, torch.tensor(v), add=True)
    np.testing.assert_allclose(out, expected + np.tensordot(weights[:, :2], unit.products(u, v)))


@pytest.mark.parametrize("cell", CELLS[:2])
def test_a_change_of_scale_gives_its_loads_and_their_solution(cell):
    solver, assemble = random_cell(*cell)
    solver.solve(1e-3)
    change = np.random.default_rng(2).normal(size=cell[0])
    b, du = solver.operator.field(2), solver.operator.field(2)
    solver.loads(torch.tensor(change), b, first=1)
    changed = assemble(change)
    expected = (changed.loads - changed.matrix @ solver.u.flatten(1).numpy().T)[:, 1:3]
    np.testing.assert_allclose(b.flatten(1).T, expected, atol=1e-12)
    assert solver.solve_forced(du, b, 1e-14).converged.all()
    np.testing.assert_allclose(assemble().matrix @ du.flatten(1).numpy().T, expected, atol=1e-6)


def test_a_warm_start_is_short_and_other_cases_are_left_alone():
    solver, _ = random_cell(*CELLS[1])
    assert solver.solve(1e-8, [2, 0]).iterations.min() > 5
    assert solver.u[0].any() and solver.u[2].any() and not solver.u[1].any()
    assert list(solver.solve(1e-8, [0, 2]).iterations) == [1, 1]


def test_an_unfinished_solve_says_so():
    solver, assemble = random_cell(*CELLS[1])
    assert not solver.solve(1e-8, limit=2).converged.any()
    outcome = solver.solve(1e-40)
    assert not outcome.converged.any() and outcome.iterations.max() < 300
    np.testing.assert_allclose(solver.tensor(), assemble().tensor(), atol=1e-10)  # and is not spoilt
