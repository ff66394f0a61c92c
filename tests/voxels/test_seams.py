"""The solver takes its materials and its loads from the caller."""

import numpy as np
import pytest
import torch
from support.assembled import Assembled

from cellsmith.core.device import choose_device
from cellsmith.voxels.physics.element import Element
from cellsmith.voxels.physics.phases import Material
from cellsmith.voxels.physics.physics import Conduction, LinearElasticity, isotropic
from cellsmith.voxels.solver.grid import Grid
from cellsmith.voxels.solver.solver import Solver

DOUBLE = choose_device("cpu", "double")
PHYSICS = [LinearElasticity(2), LinearElasticity(3), Conduction(2), Conduction(3)]


def anisotropic(cases, random):
    """With eigenvalues from 0.05 to 1, and every coupling."""
    axes = np.linalg.qr(random.normal(size=(cases, cases)))[0]
    return axes * np.geomspace(0.05, 1, cases) @ axes.T


@pytest.mark.parametrize(
    ("physics", "shape", "fft"),
    [
        (LinearElasticity(2), (9, 20), False),
        (LinearElasticity(2), (9, 20), True),
        (LinearElasticity(3), (4, 5, 6), False),
        (Conduction(3), (4, 5, 6), False),
    ],
)
def test_an_anisotropic_material_keeps_its_couplings(physics, shape, fft):
    random = np.random.default_rng(0)
    material = anisotropic(physics.cases, random)
    scale = random.uniform(0.01, 1, shape)
    spacing = (1, 1.5, 1.2)[: len(shape)]
    solver = Solver(
        Grid.of(shape, DOUBLE, spacing), physics, [material], hybrid=True, reference=material if fft else None
    )
    solver.set_scale(torch.tensor(scale))
    assert solver.solve(1e-11, limit=100).converged.all()
    expected = Assembled(
        scale[..., None, None] * material, spacing, isinstance(physics, LinearElasticity), hybrid=True
    )
    np.testing.assert_allclose(solver.tensor(), expected.tensor(), atol=1e-10)


@pytest.mark.parametrize("physics", PHYSICS)
def test_an_element_holds_every_entry_of_the_materials_that_it_takes(physics):
    random = np.random.default_rng(1)
    for _ in range(10):
        spacing = tuple(random.uniform(1, 5, physics.dimension))
        plain = physics.tensor(Material(1.0, random.uniform(-0.99, 0.4999), conductivity=1.0))
        coupled = plain + 1e-6 * plain.max() * anisotropic(physics.cases, random)
        assert Element.for_materials(physics, [plain]).isotropic
        for material in (plain, coupled):
            element = Element.for_materials(physics, [plain, material])
            (matrix,) = element.packed_matrices([material], spacing)
            whole = element.matrix(material, spacing)
            assert abs(matrix).sum() == pytest.approx(abs(whole).sum(), rel=1e-12)
            (factor,) = element.packed_factors([material], spacing)
            assert (factor**2).sum() == pytest.approx(whole.trace(), rel=1e-10)
        with pytest.raises(ValueError, match="couplings"):
            Element(physics, isotropic=True).packed_matrices([coupled], spacing)


def test_isotropic_materials_keep_the_sparse_element():
    element = Element.for_materials(LinearElasticity(3), [isotropic(3, 1, 0.49999), isotropic(3, 1, -0.9)])
    assert len(element.sparsity.matrix) == 45


def test_a_solve_answers_the_strains_that_it_is_given_and_forgets_them():
    random = np.random.default_rng(2)
    solver = Solver(Grid.of((7, 18), DOUBLE, (2, 1)), LinearElasticity(2), [isotropic(2, 1, 0.3)])
    solver.set_scale(torch.tensor(random.uniform(0.1, 1, (7, 18))))

    def solution(**options):
        assert solver.solve(1e-16, **options).converged.all()
        u = solver.u.numpy()
        return u - u.mean((2, 3), keepdims=True)

    unit = solution()
    strains = random.normal(size=(3, 3))
    np.testing.assert_allclose(solution(strains=strains), np.tensordot(strains, unit, 1), atol=1e-6)
    np.testing.assert_allclose(solution(), unit, atol=1e-6)
