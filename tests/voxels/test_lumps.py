"""The rigid motions of a foam's lumps, as a second coarse space."""

import numpy as np
import pytest
import torch
from support import cells

from cellsmith import InputError, homogenize
from cellsmith.core.device import choose_device
from cellsmith.voxels.boundary import MIRROR, PERIODIC
from cellsmith.voxels.physics.element import Element
from cellsmith.voxels.physics.physics import Conduction, LinearElasticity, isotropic
from cellsmith.voxels.solver import multigrid, rigid
from cellsmith.voxels.solver.fixed import FixedValues
from cellsmith.voxels.solver.grid import Grid
from cellsmith.voxels.solver.operator import Fused, Operands, Operator
from cellsmith.voxels.solver.solver import solver_bytes
from cellsmith.voxels.solving import check_size

POROUS = {0: "void", 1: "E=1,nu=0.3"}


@pytest.mark.parametrize("boundary", [PERIODIC, MIRROR])
@pytest.mark.parametrize(
    ("physics", "shape"),
    [(LinearElasticity(2), (24, 19)), (LinearElasticity(3), (9, 12, 10)), (Conduction(2), (9, 40))],
)
def test_the_correction_restores_a_motion_of_the_lumps(physics, shape, boundary):
    """Z (Z^T K Z)^-1 Z^T K projects on them, if the host's K is the operator's."""
    random = np.random.default_rng(0)
    grid = Grid.of(shape, choose_device("cpu", "double"), (1, 1.5, 1.2)[: len(shape)], boundary=boundary)
    material = np.eye(2) if physics.components == 1 else isotropic(len(shape), 1, 0.3)
    operator = Operator(grid, Element(physics, isotropic=True), [material], physics.cases)
    operator.scale.copy_(torch.tensor(boundary.padded(cells.blobs(random, shape, 1, 0.7), 0)))
    u = operator.field()
    r = operator.field()
    cases = torch.arange(physics.cases)
    fixed = FixedValues(grid, physics)
    multiply = operator.bind(Fused.PRODUCT, Operands(r, u, u), cases)
    correct = [*fixed.zero(r, cases), u.zero_, *rigid.rigid_correction(operator, u, r, cases)]
    u.copy_(torch.tensor(random.normal(size=u.shape)))
    projections = []
    for _ in range(2):
        for launch in [*fixed.zero(u, cases), *multiply, *correct, *fixed.zero(u, cases), *multiply]:
            launch()
        projections.append(r.clone())
    once, twice = projections
    assert once.abs().max() > 0.1
    np.testing.assert_allclose(twice, once, atol=0.01 * once.abs().max())


@pytest.mark.parametrize("boundary", ["periodic", "mirror"])
def test_a_barely_connected_foam_takes_fewer_steps_and_meets_its_tolerance(boundary, monkeypatch):
    foam = cells.blobs(np.random.default_rng(0), (32, 32, 32), 2, 0.3)
    result = homogenize(foam, POROUS, boundary=boundary, tolerance=1e-4)
    monkeypatch.setattr(multigrid, "LUMPED_VOXELS", range(0))
    plain = homogenize(foam, POROUS, boundary=boundary, tolerance=1e-4)
    exact = homogenize(foam, POROUS, boundary=boundary, tolerance=1e-7)
    assert result.iterations.sum() < 0.7 * plain.iterations.sum()
    np.testing.assert_allclose(result.tensor.diagonal(), exact.tensor.diagonal(), rtol=1e-4)


def test_a_solid_of_too_many_lumps_is_solved_without_them(monkeypatch):
    foam = cells.blobs(np.random.default_rng(0), (32, 32, 32), 2, 0.3)
    monkeypatch.setattr(rigid, "MOST_MOTIONS", 6)
    crowded = homogenize(foam, POROUS, tolerance=1e-2)
    monkeypatch.setattr(multigrid, "LUMPED_VOXELS", range(0))
    assert (crowded.tensor == homogenize(foam, POROUS, tolerance=1e-2).tensor).all()


def test_the_size_check_allows_for_the_lumps(monkeypatch):
    device = choose_device("cpu")
    physics = Conduction(3)
    shape = (64, 64, 64)
    free = solver_bytes(Grid.of(shape, device), physics) + 50 * 64**3
    monkeypatch.setattr(type(device), "free_bytes", lambda _: free)
    check_size(shape, physics, device, fft=True)
    with pytest.raises(InputError, match="would need"):
        check_size(shape, physics, device)
