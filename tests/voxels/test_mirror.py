"""`boundary="mirror"` against the mirrored image itself, and its estimate of the couplings."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from support import cells
from support.assembled import SHEARS, Assembled
from support.audit import no_host_wait
from support.gpu_path import compile_all, interpret

from cellsmith import homogenize
from cellsmith.core.device import choose_device
from cellsmith.voxels import effective
from cellsmith.voxels.boundary import MIRROR
from cellsmith.voxels.physics.element import Element
from cellsmith.voxels.physics.physics import LinearElasticity, isotropic
from cellsmith.voxels.solver import waves
from cellsmith.voxels.solver.fixed import FixedValues
from cellsmith.voxels.solver.grid import Grid
from cellsmith.voxels.solver.operator import Operator
from cellsmith.voxels.solver.rigid import rigid_correction
from cellsmith.voxels.solver.solver import Solver

POROUS = {0: "void", 1: "E=1,nu=0.3", 2: "E=8,nu=0.1"}
DENSE = {0: "E=0.5,nu=0.45", 1: "E=1,nu=0.3", 2: "E=8,nu=0.3"}
CONDUCTING = {0: "void", 1: "k=1", 2: "k=8"}
EXACT = {"precision": "double", "tolerance": 1e-12}


def mirrored(image):
    return np.pad(image, [(0, count) for count in image.shape], "symmetric")


def orthotropic(tensor, dimension):
    """The entries that mirroring keeps."""
    kept = np.eye(len(tensor), dtype=bool)
    if len(tensor) > dimension:
        kept[:dimension, :dimension] = True
    return np.where(kept, tensor, 0)


@pytest.mark.parametrize(
    ("shape", "phases", "preconditioner"),
    [
        ((9, 32), POROUS, "multigrid"),
        ((31, 6), CONDUCTING, "multigrid"),
        ((6, 5, 16), POROUS, "multigrid"),
        ((4, 1, 17), CONDUCTING, "multigrid"),
        ((7, 16), DENSE, "fft"),
        ((4, 5, 3), DENSE, "fft"),
    ],
)
def test_the_tensor_and_the_fields_are_the_mirrored_images(shape, phases, preconditioner):
    random = np.random.default_rng(0)
    image = random.choice(3, shape, p=[0.15, 0.45, 0.4])
    dimension = len(shape)
    cases = dimension if phases is CONDUCTING else dimension + len(SHEARS[dimension])
    options = EXACT | {"spacing": (1, 1.5, 1.2)[:dimension], "load": random.normal(size=cases)}
    result = homogenize(image, phases, boundary="mirror", preconditioner=preconditioner, **options)
    whole = homogenize(mirrored(image), phases, boundary="periodic", **options)
    np.testing.assert_allclose(orthotropic(result.tensor, dimension), whole.tensor, atol=1e-9)
    for name, field in result.fields.items():
        np.testing.assert_allclose(field, whole.fields[name][tuple(map(slice, shape))], atol=1e-3)
    assert np.linalg.eigvalsh(result.tensor).min() > 0
    assert any("couplings" in note for note in result.notes)


@pytest.mark.parametrize("phases", [POROUS, CONDUCTING])
def test_islands_and_open_directions_are_the_mirrored_images(phases):
    random = np.random.default_rng(1)
    singular = 0
    for _ in range(12):
        image = cells.cropped_blobs(random, (14, 18), 1.5, random.uniform(0.35, 0.65))
        result = homogenize(image, phases, boundary="mirror", **EXACT)
        whole = homogenize(mirrored(image), phases, boundary="periodic", **EXACT)
        np.testing.assert_allclose(orthotropic(result.tensor, 2), whole.tensor, atol=1e-8)
        assert np.linalg.eigvalsh(result.tensor).min() > -1e-10
        singular += not result.tensor.diagonal().all()
    assert 0 < singular < 12


def test_a_mirrored_grain_is_another_grain(monkeypatch):
    """The solves against an assembled matrix, in which each copy of a phase has its reflected tensor."""
    monkeypatch.setattr(effective, "OBLIQUE", 1)
    random = np.random.default_rng(2)
    image = random.integers(3, size=(3, 4, 2))
    roots = np.eye(6) + random.uniform(-0.15, 0.15, (3, 6, 6))
    tensors = roots @ roots.mT
    materials = tensors[image]
    for axis in range(3):
        signs = np.array([1, 1, 1, *(-1 if axis in pair else 1 for pair in SHEARS[3])])
        materials = np.concatenate([materials, np.flip(materials, axis) * np.outer(signs, signs)], axis)
    phases = {label: {"C": tensor} for label, tensor in enumerate(tensors)}
    result = homogenize(image, phases, boundary="mirror", **EXACT)
    expected = Assembled(materials, (1, 1, 1), elastic=True).tensor()
    np.testing.assert_allclose(orthotropic(result.tensor, 3), expected, atol=1e-8)


def test_a_uniform_crystal_is_exact():
    turn = Rotation.from_rotvec([0.3, -0.5, 0.4]).as_matrix()
    root = np.eye(6) + np.random.default_rng(3).uniform(-0.15, 0.15, (6, 6))
    for name, tensor in {"k": turn * [1, 2, 4] @ turn.T, "C": root @ root.T}.items():
        uniform = np.zeros((4, 6, 5), int)
        found = homogenize(
            uniform, {0: {name: tensor}}, boundary="mirror", spacing=(1, 2, 1.5), **EXACT
        ).tensor
        np.testing.assert_allclose(found, tensor, atol=1e-5)


@pytest.mark.parametrize("pores", [0, 0.1])
def test_a_textured_polycrystal_is_not_taken_for_its_twins(pores):
    """Zinc, whose twinned C44 is a fifth below the Reuss bound. The same cell, joined, is the reference."""
    random = np.random.default_rng(0)
    grains = np.where(random.random((12, 12, 12)) < pores, 0, random.integers(1, 4, (12, 12, 12)))
    phases = {0: "void"} if pores else {}
    phases |= {i: f"C11=165,C12=31,C13=50,C33=62,C44=40,euler={30 + i},45,0" for i in (1, 2, 3)}
    scan, cell = (homogenize(grains, phases, boundary=boundary) for boundary in ("mirror", "periodic"))
    assert "twins" in str(scan)
    np.testing.assert_allclose(scan.tensor, cell.tensor, atol=1.5 if pores else 0.05)


@pytest.mark.parametrize("direction", [(0.87, 0.5), (3, 2, 1)])
@pytest.mark.parametrize("phases", [["0:k=1", "1:k=10"], ["0:k=1", "1:k=100"], ["0:k=1", "1:void"]])
def test_a_crop_of_oblique_fibres_keeps_its_axis(direction, phases):
    if len(direction) == 2 and "1:void" in phases:
        phases = ["0:k=1", "1:k=0.1"]  # empty stripes would cut the crop apart
    image = cells.fibres(np.random.default_rng(1), 128 if len(direction) == 2 else 40, direction)
    result = homogenize(image, phases)
    values, axes = np.linalg.eigh(result.tensor)
    assert result.boundary == "mirror"
    assert values[0] > 0
    assert abs(axes[:, -1] @ direction) / np.linalg.norm(direction) > np.cos(np.radians(5))


def test_stiff_oblique_fibres_are_no_softer_than_their_matrix():
    """The mirrored image's entries would be, with the couplings."""
    image = cells.fibres(np.random.default_rng(1), 128, (0.87, 0.5))
    result = homogenize(image, ["0:E=1,nu=0.3", "1:E=100,nu=0.3"])
    assert "the whole tensor is the mean fields' estimate" in str(result)
    assert min(result.constants["E_x"], result.constants["E_y"]) > 1


def uniform_solver(shape, precision="double"):
    """With its own Green operator."""
    material = isotropic(len(shape), 1, 0.3)
    grid = Grid.of(shape, choose_device("cpu", precision), boundary=MIRROR)
    solver = Solver(grid, LinearElasticity(len(shape)), [material], reference=material)
    solver.set_scale(torch.tensor(MIRROR.padded(np.ones(shape), 0)))
    return solver


@pytest.mark.parametrize("shape", [(5, 8), (3, 4, 6)])
@pytest.mark.parametrize("dense_nodes", [0, 100])
def test_the_green_operator_inverts_a_uniform_material(shape, dense_nodes, monkeypatch):
    monkeypatch.setattr(waves, "DENSE_NODES", dense_nodes)
    solver = uniform_solver(shape)
    solver.u.copy_(torch.tensor(np.random.default_rng(4).normal(size=solver.u.shape)))
    for launch in solver.cg.level.fixed.zero(solver.u, torch.arange(len(solver.u))):
        launch()
    solver.solve(1e-20, limit=1)
    np.testing.assert_allclose(solver.tensor(), isotropic(len(shape), 1, 0.3), atol=1e-8)


@pytest.mark.parametrize("dense_nodes", [0, 100])
def test_a_mirrored_step_never_waits(dense_nodes, monkeypatch):
    monkeypatch.setattr(waves, "DENSE_NODES", dense_nodes)
    solver = uniform_solver((5, 8))
    solver.set_scale(torch.tensor(MIRROR.padded(np.random.default_rng(0).uniform(0.1, 1, (5, 8)), 0)))
    solver.solve(1e-9, limit=1)
    before = solver.tensor()
    with no_host_wait():
        solver.loop.step()
    assert (solver.tensor().diagonal() < before.diagonal()).all()


def face_and_lump_kernels():
    grid = Grid.of((6, 19), choose_device("cpu"), boundary=MIRROR)
    physics = LinearElasticity(2)
    operator = Operator(grid, Element(physics, isotropic=True), [isotropic(2, 1, 0.3)], physics.cases)
    random = np.random.default_rng(0)
    operator.scale.copy_(torch.tensor(MIRROR.padded(cells.blobs(random, (6, 19), 2, 0.7), 0)))
    u = operator.field()
    r = operator.field().copy_(torch.tensor(random.normal(size=u.shape)))
    cases = torch.tensor([2, -1, 0])
    for launch in [*FixedValues(grid, physics).zero(r, cases), *rigid_correction(operator, u, r, cases)]:
        launch()
    return [r.numpy(), u.numpy()]


@pytest.mark.slow
def test_triton_gives_the_same_and_compiles(tmp_path):
    for triton, native in zip(
        interpret(face_and_lump_kernels, tmp_path), face_and_lump_kernels(), strict=True
    ):
        np.testing.assert_allclose(triton, native, atol=1e-5 * abs(native).max())
    assert compile_all(tmp_path) == {"zero", "resultants", "move"}
