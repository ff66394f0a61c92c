"""Speed and memory of `homogenize`. docs/performance-homogenize.md holds the results.

python benchmarks/homogenize.py peer PYTHON    against muGrid, which that Python imports
python benchmarks/homogenize.py iterations     iterations and true error, by cell and grid size
python benchmarks/homogenize.py threads        two threads against one
torchrun --nproc-per-node 2 benchmarks/homogenize.py ranks    two ranks against one
python benchmarks/homogenize.py commands       the command and the function, cold and warm
python benchmarks/homogenize.py memory ARG...  time and peak memory of `cellsmith homogenize ARG...`
"""

import itertools
import json
import math
import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from measuring import check, command, fastest, main
from scipy import ndimage

import cellsmith
from cellsmith.core.device import choose_device
from cellsmith.core.ranks import join
from cellsmith.voxels.physics.element import Element
from cellsmith.voxels.physics.physics import LinearElasticity, isotropic
from cellsmith.voxels.solver.grid import Grid
from cellsmith.voxels.solver.operator import Fused, Operands, Operator

POROUS = ["0:void", "1:E=1,nu=0.3"]
TOLERANCE = 1e-4


def gyroid(n):
    """A sheet that fills 29% of the cell."""
    x, y, z = np.meshgrid(*[(np.arange(n) + 0.5) * 2 * np.pi / n] * 3, indexing="ij", sparse=True)
    return (abs(np.sin(x) * np.cos(y) + np.sin(y) * np.cos(z) + np.sin(z) * np.cos(x)) < 0.45).astype("u1")


def blobs(*shape, solid=0.5):
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=shape), 3, mode="wrap")
    return (noise < np.quantile(noise, solid)).astype("u1")


def struts(n):
    """Square bars along the axes, an eighth of the cell wide."""
    x, y, z = np.indices((n, n, n), sparse=True)
    return ((x < n // 8) * 1 + (y < n // 8) + (z < n // 8) > 1).astype("u1")


def foam(n, solid):
    """The same random shape at any resolution."""
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(32, 32, 32)), 2, mode="wrap")
    noise = ndimage.zoom(noise, n / 32, order=1, mode="grid-wrap", grid_mode=True)
    return (noise < np.quantile(noise, solid)).astype("u1")


def operator_seconds(n, device, materials):
    """Of r = b - K u, which moves 9 numbers a voxel, and a scale for each material."""
    solids = [isotropic(3, 1, poisson) for poisson in (0.3, 0.1)[:materials]]
    operator = Operator(
        Grid.of((n,) * 3, choose_device(device)), Element(LinearElasticity(3), isotropic=True), solids, 1
    )
    operator.scale.fill_(1)
    fields = [operator.field().normal_() for _ in range(3)]
    (launch,) = operator.bind(
        Fused.RESIDUAL, Operands(*fields), torch.zeros(1, dtype=torch.int64, device=device)
    )
    return fastest(launch, 10)[0]


def largest_error(tensor, exact):
    return (abs(tensor - exact) / np.sqrt(np.outer(exact.diagonal(), exact.diagonal()))).max()


def mugrid(python, young, exact, tolerances):
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder) / "cell.npz", young=young, exact=exact, tolerances=tolerances)
        call = [python, Path(__file__).with_name("homogenize_mugrid.py"), path]
        return json.loads(subprocess.check_output(call, env=os.environ | {"OMP_NUM_THREADS": "1"}))


def peer(python, size="64"):
    """The peer is timed up to the error that we reach, and up to the one that we were asked for."""
    torch.set_num_threads(1)
    n, operators = int(size), []
    cells = {"gyroid": gyroid(n), "random": blobs(n, n, n)}
    for (name, labels), contrast in itertools.product(cells.items(), (5, 1e4)):
        solve = partial(cellsmith.homogenize, labels, [f"0:E={1 / contrast},nu=0.3", POROUS[1]], device="cpu")
        exact = solve(precision="double", tolerance=1e-9).tensor
        seconds, ours = fastest(partial(solve, tolerance=TOLERANCE))
        errors = [largest_error(ours.tensor, exact), TOLERANCE]
        theirs = mugrid(python, np.where(labels, 1, 1 / contrast), exact.diagonal(), errors)
        operators.append(theirs["operator"])
        print(f"{name} {n}^3, contrast {contrast:g}: {seconds:.3f} s, {ours.iterations.sum()} iterations")
        for error, (spent, steps, inverse) in zip(errors, theirs["jobs"], strict=True):
            print(f"  muGrid ({inverse}) to {error:.0e}: {spent:.2f} s, {steps}, {spent / seconds:.1f}x")
        check(
            "  times sooner at the same error",
            theirs["jobs"][0][0] / seconds,
            least=5 if contrast < 10 else 20,
        )
    for materials in (1, 2):
        mine, theirs = (
            seconds / n**3 * 1e9 for seconds in (operator_seconds(n, "cpu", materials), min(operators))
        )
        print(f"operator, {materials} materials: {mine:.1f} ns; muGrid {theirs:.0f}")
        check("  times faster", theirs / mine, least=12)


def iterations():
    cells = {"gyroid": gyroid, "struts": struts}
    cells |= {f"foam, {solid:.0%} solid": partial(foam, solid=solid) for solid in (0.5, 0.3)}
    for (name, cell), n in itertools.product(cells.items(), (32, 64, 128)):
        result, exact = (cellsmith.homogenize(cell(n), POROUS, tolerance=t) for t in (TOLERANCE, 1e-6))
        error = largest_error(result.tensor, exact.tensor)
        print(f"{name}, {n}^3: iterations {result.iterations}, error {error:.0e}", flush=True)
        check("  the most iterations", result.iterations.max(), most=15)


def porous(n, **options):
    return partial(cellsmith.homogenize, gyroid(n), POROUS, tolerance=TOLERANCE, **options)


def threads():
    for n in (64, 97, 128):
        seconds = []
        for count in (1, 2):
            torch.set_num_threads(count)
            seconds.append(fastest(porous(n, device="cpu"))[0])
        one, two = seconds
        print(f"gyroid {n}^3: one thread {one:.3f} s, two {two:.3f} s")
        check("  two over one", one / two, least=1.6)


def ranks():
    device, job = join()
    for n in (128, 160):
        split = fastest(porous(n, device=device.where, ranks=job), 3)[0]
        if job.rank == 0:
            one = fastest(porous(n, device=device.where), 3)[0]
            print(f"gyroid {n}^3: one rank {one:.2f} s, {job.size} {split:.2f} s, {one / split:.2f}x")


def commands():
    phases = ["0:E=3,nu=0.35", "1:E=70,nu=0.2"]
    for shape in [(30, 20), (900, 700), (90, 80, 70), (190, 170, 155)]:
        labels = blobs(*shape, solid=0.3)
        with tempfile.TemporaryDirectory() as folder:
            np.save(path := f"{folder}/cell.npy", labels)
            args = [path, *(f"--phase={phase}" for phase in phases)]
            cold, warm = (command("homogenize", *args, CELLSMITH_CACHE=folder)["wall"] for _ in range(2))
        seconds, result = fastest(lambda x=labels: cellsmith.homogenize(x, phases), 2)
        print(
            f"{shape}: command {cold:.1f} s cold, {warm:.1f} s warm; function {seconds:.3f} s,"
            f" {result.iterations.sum()} iterations",
            flush=True,
        )


def memory(*args):
    summary = command("homogenize", *args)
    peak, voxels = summary["peak"] * 2**20, math.prod(summary["settings"]["shape"])
    print(f"{summary['wall']:.1f} s, peak {peak / 2**30:.2f} GiB")
    check("bytes a voxel", peak / voxels, most=200)
    print(f"iterations {summary['iterations']}, converged {summary['converged']}", *summary["notes"])


if __name__ == "__main__":
    main([peer, iterations, threads, ranks, commands, memory], __doc__)
