"""What a GPU would run: no host waits, reports a step late, and the Triton kernels."""

import numpy as np
import pytest
import torch
from support import needs_gpu
from support.audit import no_host_wait
from support.gpu_path import compile_all, interpret

from cellsmith import homogenize
from cellsmith.core.device import choose_device
from cellsmith.core.loop import DeviceLoop
from cellsmith.voxels.physics.physics import Conduction, LinearElasticity, isotropic
from cellsmith.voxels.solver import multigrid
from cellsmith.voxels.solver.filling import filled_solver
from cellsmith.voxels.solver.grid import Grid
from cellsmith.voxels.solver.solver import Solver

LABELS = np.random.default_rng(0).integers(2, size=(9, 8, 7))
PHASES = {0: "E=1,nu=0.3", 1: "E=30,nu=0.1"}


@pytest.mark.parametrize("reference", [None, isotropic(3, 0.5, 0.3)])
def test_set_up_iterations_and_the_tensor_never_wait(reference, monkeypatch):
    monkeypatch.setattr(multigrid, "REPEATED_VOXELS", 1)
    grid, scale = Grid.of(LABELS.shape, choose_device("cpu")), torch.tensor(LABELS + 0.1)
    solver = Solver(grid, LinearElasticity(3), [isotropic(3, 1, 0.3)], reference=reference, slender=True)
    solver.set_scale(scale)
    solver.solve(1e-6, limit=1)
    step, before = solver.loop.step, solver.tensor()
    with no_host_wait():
        solver.set_scale(scale)
        step()
        solver.loads(grid.field(), solver.operator.field(2))
        after = solver.tensor()
    assert (after.diagonal() < before.diagonal()).all()


def test_a_late_report_changes_nothing(monkeypatch):
    prompt = homogenize(LABELS, PHASES, device="cpu")
    monkeypatch.setitem(DeviceLoop.LAG, "cpu", 1)
    late = homogenize(LABELS, PHASES, device="cpu")
    assert (late.tensor == prompt.tensor).all() and (late.iterations == prompt.iterations).all()


def two_steps():
    """The interpreter is slow, so the cells are tiny and the solves cut short."""
    random = np.random.default_rng(0)
    roots = np.eye(3) + random.uniform(0, 0.3, (4, 3, 3))
    cells = [
        ((1, 2, 2), LinearElasticity(3), isotropic(3, 1, 0.3), None),
        ((3, 1, 67), Conduction(3), np.eye(3), None),
        ((2, 3), LinearElasticity(2), roots @ roots.mT, isotropic(2, 1, 0.3)),  # which are indexed
    ]
    results = []
    for shape, physics, materials, reference in cells:
        grid = Grid.of(shape, choose_device("cpu"))
        tensors = random.uniform(0.1, 1, (4, 1, 1)) * materials
        rows = random.permutation(grid.voxels).reshape(shape) % len(tensors)
        solver = filled_solver(grid, physics, tensors, rows, hybrid=True, reference=reference)
        solver.solve(1e-6, [1], limit=1 if physics.cases == 6 else 2)
        results += [solver.u.numpy(), solver.tensor().numpy(), solver.energies.higher_part().numpy()]
    return results


@pytest.mark.slow
def test_triton_takes_the_same_steps_and_compiles(tmp_path):
    for triton, native in zip(interpret(two_steps, tmp_path), two_steps(), strict=True):
        np.testing.assert_allclose(triton, native, atol=1e-5 * abs(native).max())
    assert compile_all(tmp_path) >= {
        "operator",
        "restrict",
        "interpolate",
        "weights",
        "decide",
        "update",
        "divide",
    }


@needs_gpu
@pytest.mark.parametrize("preconditioner", ["multigrid", "fft"])
def test_a_gpu_agrees_with_the_cpu(preconditioner):
    labels = LABELS.repeat(5, 0).repeat(4, 1).repeat(21, 2)
    cpu, gpu = (homogenize(labels, PHASES, device=d, preconditioner=preconditioner) for d in ("cpu", "cuda"))
    np.testing.assert_allclose(gpu.tensor, cpu.tensor, atol=1e-5 * cpu.tensor.max())
