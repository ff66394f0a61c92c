"""What a GPU would run: no host waits, a few scalars read, reports a step late, and the Triton kernels."""

import gc
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from support import needs_gpu
from support.audit import no_host_wait
from support.designs import stage_problem
from support.gpu_path import compile_all, interpret
from torch.utils._python_dispatch import _disable_current_modes

from cellsmith import DesignProblem, design
from cellsmith.core.loop import DeviceLoop, Download
from cellsmith.topology.optimizers.linearized import Linearized
from cellsmith.topology.optimizers.newton import Newton
from cellsmith.topology.recipes import phase_field
from cellsmith.voxels.solver.solver import Solver

TARGET = "K=0.1,G=0.05"


def started(kind, shape, **options):
    """An optimizer in a design's first stage."""
    x = torch.from_numpy(np.random.default_rng(0).uniform(0.2, 0.8, shape))
    return kind(stage_problem(shape, **options), x)


@pytest.fixture
def downloads(monkeypatch):
    """Lets the audit pass over `Download`, the one way to the host, and lists the numbers in each."""
    sizes, plain = [], Download.arrays

    def arrays(download):
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            found = plain(download)
        sizes.append(sum(array.size for array in found))
        return found

    monkeypatch.setattr(Download, "arrays", arrays)
    return sizes


@pytest.mark.parametrize("kind", [Linearized, Newton])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((12, 11, 10), {"target": TARGET, "phase_field": 1}),
        ((24, 20), {"target": "k=0.3", "phase_field": 1, "density": "element"}),
        ((24, 24), {"maximize": "bulk", "volume": 0.5, "symmetry": "isotropic"}),
        ((24, 20), {"minimize": "poisson"}),
    ],
)
def test_whole_iterations_read_only_a_few_scalars(kind, shape, options, downloads):
    """They hold evaluations, and model steps or Hessian products."""
    optimizer = started(kind, shape, **options)
    optimizer.start()
    before = optimizer.value
    optimizer.step()
    with no_host_wait():
        moved = [optimizer.step() for _ in range(4)]
    assert any(moved) and optimizer.value < before
    assert 0 < max(downloads) <= 26  # the tensor, the solid fraction and four figures


def test_a_model_step_reads_nothing(downloads):
    optimizer = started(Linearized, (24, 20), target=TARGET, phase_field=1)
    optimizer.start()
    downloads.clear()
    with no_host_wait():
        optimizer.model.begin(10.0)
        for _ in range(3):
            optimizer.model.step()
    assert not downloads and optimizer.model.state.value < optimizer.value


def test_a_late_report_changes_nothing(monkeypatch):
    prompt = design((20, 20), target=TARGET, phase_field=1, device="cpu")
    monkeypatch.setitem(DeviceLoop.LAG, "cpu", 1)
    late = design((20, 20), target=TARGET, phase_field=1, device="cpu")
    assert (late.density == prompt.density).all() and late.counts == prompt.counts


def test_a_stage_frees_its_memory_before_the_next_takes_any(monkeypatch):
    earlier, plain = [], Solver.__init__

    def watched(solver, grid, *args, **options):
        assert sum(u() is not None for u in earlier) <= 1  # shaping has two, and so has verifying
        plain(solver, grid, *args, **options)
        earlier.append(weakref.ref(solver.u))

    monkeypatch.setattr(Solver, "__init__", watched)
    gc.disable()
    try:
        assert design((48, 48), target=TARGET, max_evaluations=5).converged and len(earlier) > 5
    finally:
        gc.enable()


def every_kernel():
    """The interpreter is slow, so the cell is tiny, and the solves are stood in for by given fields."""
    results = []
    for shape, target in [((2, 3), TARGET), ((2, 2, 2), "k=0.3")]:
        with mock.patch.object(phase_field, "HALVED_VOXELS", 8):  # so the second has a halved Jacobian
            optimizer = started(Linearized, shape, target=target, phase_field=1)
        problem, x, model = optimizer.problem, optimizer.x, optimizer.model
        solver = problem.solvers[0]
        solver.u.copy_(torch.from_numpy(np.random.default_rng(1).normal(0, 0.1, solver.u.shape)))
        problem.linearize(x)
        model.begin(10.0)
        model.run(2)
        product = solver.energies.contract(torch.eye(len(solver.u), dtype=x.dtype), 0 * x, 2 * solver.u)
        problem.regularization.add_product(x, model.point, product)
        figures = torch.cat([model.state.value, model.state.distance])
        results += [field.numpy() for field in (problem.jacobian.energies, model.point, figures, product)]
    return results


@pytest.mark.slow
def test_triton_gives_the_same_and_compiles(tmp_path):
    for triton, native in zip(interpret(every_kernel, tmp_path), every_kernel(), strict=True):
        np.testing.assert_allclose(triton, native, atol=1e-5 * abs(native).max())
    ours = {"convolve", "push", "pull", "nodal", "propose", "record", "recur", "contract", "products"}
    assert compile_all(tmp_path) >= ours


@needs_gpu
def test_a_gpu_agrees_with_the_cpu():
    rho, direction = np.random.default_rng(0).uniform(0.1, 0.9, (2, 20, 18, 140))
    cpu, gpu = (
        [*problem.value_and_gradient(rho), problem.hessian_product(direction)]
        for problem in (DesignProblem(rho.shape, TARGET, device=name) for name in ("cpu", "cuda"))
    )
    for found, expected in zip(gpu, cpu, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-3 * np.max(np.abs(expected)))
    assert design((32, 32, 32), target=TARGET, device="cuda").converged
