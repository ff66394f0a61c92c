"""The solver takes its materials, its loads and its boundary from the caller."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from support.assembled import Assembled

from cellsmith.core.device import choose_device
from cellsmith.core.kernels.launch import kernel
from cellsmith.voxels.boundary import PERIODIC, Periodic
from cellsmith.voxels.connectivity import find_pieces
from cellsmith.voxels.physics.element import Element
from cellsmith.voxels.physics.phases import Material
from cellsmith.voxels.physics.physics import Conduction, LinearElasticity, isotropic
from cellsmith.voxels.solver.grid import Grid
from cellsmith.voxels.solver.solver import Solver
from cellsmith.voxels.solver.stencil import Box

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
    solver = Solver(Grid.of(shape, DOUBLE, spacing), physics, [material], reference=material if fft else None)
    solver.set_scale(torch.tensor(scale))
    assert solver.solve(1e-11, limit=100).converged.all()
    expected = Assembled(scale[..., None, None] * material, spacing, isinstance(physics, LinearElasticity))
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


@dataclass(frozen=True)
class Clamped(Periodic):
    """Beyond a face lies that face again."""

    def before_first(self, count):
        return 0

    def after_last(self, count):
        return count - 1

    def image(self, index, count):
        return np.clip(index, 0, count - 1)

    def cell_of(self, index, count):
        return np.zeros_like(index)


@kernel
def _diagonal_neighbours(k, above, below, field, tiling, *, indexing):
    box = Box(k, tiling, k.program, indexing)
    for row in box.rows():
        for run in box.runs():
            run.store(above, row.starts[0], run.load(field, row.starts[-1], 1))
    for row in box.rows(below=1, above=-1):
        for run in box.runs():
            run.store(below, row.starts[-1], run.load(field, row.starts[0], -1))


@pytest.mark.parametrize(("boundary", "mode"), [(PERIODIC, "wrap"), (Clamped(), "edge")])
def test_a_stencil_asks_the_boundary(boundary, mode):
    grid = Grid.of((3, 4, 19), DOUBLE, boundary=boundary)
    field = torch.arange(grid.voxels, dtype=torch.float64).view(grid.shape)
    above = grid.field()
    below = grid.field()
    tiling = grid.tiling()
    _diagonal_neighbours(tiling.tiles, above, below, field, tiling, indexing=grid.indexing)
    padded = np.pad(field, 1, mode)
    np.testing.assert_array_equal(above, padded[2:, 2:, 2:])
    np.testing.assert_array_equal(below, padded[:-2, :-2, :-2])
    assert grid.coarser().boundary == boundary


def test_pieces_join_only_where_the_boundary_joins_them():
    solid = np.zeros((5, 6), bool)
    solid[[0, -1]] = True
    joined = find_pieces(solid)
    assert joined.count == 1
    assert abs(joined.periods[1]).tolist() == [[0, 1]]
    apart = find_pieces(solid, boundary=Clamped())
    assert apart.count == 2
    assert not apart.periods
