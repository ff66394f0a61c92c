"""Speed and memory of `homogenize`. docs/performance-homogenize.md holds the results.

python benchmarks/homogenize.py peer PYTHON    against muGrid, which that Python imports
python benchmarks/homogenize.py iterations     iterations and true error, by cell and grid size
python benchmarks/homogenize.py mirror         its time against periodic, its solves, and oblique fibres
python benchmarks/homogenize.py faces          the periodic cells and scans that `auto` takes for the other
python benchmarks/homogenize.py against SRC    the default's time against that of another checkout's src/
python benchmarks/homogenize.py threads        two threads against one
torchrun --nproc-per-node 2 benchmarks/homogenize.py ranks    two ranks against one
python benchmarks/homogenize.py memory ARG...  time and peak memory of `cellsmith homogenize ARG...`
"""

import itertools
import json
import math
import os
import subprocess
import sys
import tempfile
from functools import partial
from importlib import import_module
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
PARTICLES = ["0:E=3,nu=0.35", "1:E=70,nu=0.2"]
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
        phases = [f"0:E={1 / contrast},nu=0.3", POROUS[1]]
        solve = partial(cellsmith.homogenize, labels, phases, element="q1", device="cpu")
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
        check("  the most iterations", result.iterations.max(), most=20 if "30%" in name else 15)
        check("  error over the tolerance", error / TOLERANCE, most=1)


def in_turns(*calls, repeats=5):
    """The least seconds of each."""
    return np.min([[fastest(call, 1)[0] for call in calls] for _ in range(repeats)], 0)


def mirror_times(cells):
    scan = cells.cropped_blobs(np.random.default_rng(0), (64, 64, 64), 3, 0.5)
    jobs = {
        "gyroid 64^3": (gyroid(64), POROUS),
        "gyroid 100^3": (gyroid(100), POROUS),
        "porous scan 64^3": (scan, POROUS),
        "its conductivity": (scan, ["0:void", "1:k=1"]),
        "two solids": (scan, PARTICLES),
        "two rubbers, by FFT": (scan, ["0:E=1,nu=0.49", "1:E=3,nu=0.49"]),
        "two solids, 900 x 700": (blobs(900, 700), PARTICLES),
    }
    for name, job in jobs.items():
        solves = [
            partial(cellsmith.homogenize, *job, boundary=b, device="cpu") for b in ("periodic", "mirror")
        ]
        steps = [solve().iterations.sum() for solve in solves]
        periodic, mirrored = in_turns(*solves, repeats=3)
        print(f"{name}: periodic {periodic:.3f} s ({steps[0]}), mirror {mirrored:.3f} s ({steps[1]})")
        check("  mirror over periodic", mirrored / periodic, most=1.5)


def mirror():
    cells = import_cells()
    torch.set_num_threads(1)
    mirror_times(cells)
    scan = cells.cropped_blobs(np.random.default_rng(0), (32, 28, 30), 2, 0.5)
    whole = np.pad(scan, [(0, n) for n in scan.shape], "symmetric")
    for phases in (POROUS, PARTICLES, ["0:void", "1:k=1"]):
        found = cellsmith.homogenize(scan, phases, boundary="mirror").tensor
        exact = cellsmith.homogenize(whole, phases, boundary="periodic", tolerance=1e-6).tensor
        kept = np.eye(len(exact), dtype=bool)
        kept[:3, :3] |= len(exact) == 6
        check(f"{phases} against the mirrored image", largest_error(found * kept, exact), most=1e-4)
    for direction, contrast in itertools.product([(0.87, 0.5), (0.87, 0.5, 0), (3, 2, 1)], (10, 100)):
        image = cells.fibres(np.random.default_rng(0), 256 if len(direction) == 2 else 64, direction)
        axis = np.linalg.eigh(cellsmith.homogenize(image, ["0:k=1", f"1:k={contrast}"]).tensor)[1][:, -1]
        angle = np.degrees(np.arccos(abs(axis @ direction) / np.linalg.norm(direction)))
        check(f"degrees off fibres along {direction}, contrast {contrast}", angle, most=5)


def import_cells():
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    return import_module("support.cells")


def faces():
    from cellsmith.voxels.faces import choose_boundary  # `against` runs this file on releases without it

    cells = import_cells()
    random = np.random.default_rng(1)

    def mirrored(make, count, dimension, edges):
        images = (make(random, tuple(random.integers(*edges, dimension))) for _ in range(count))
        return sum(choose_boundary(image)[0].name == "mirror" for image in images)

    wrong = 0
    for name, make in cells.PERIODIC_CELLS.items():
        counts = mirrored(make, 400, 2, (8, 130)), mirrored(make, 100, 3, (8, 41))
        wrong += sum(counts)
        print(f"periodic {name}: mirrored {counts[0]} of 400 in 2D, {counts[1]} of 100 in 3D", flush=True)
    for name, make in cells.SCANS.items():
        for dimension, edges in [(2, (24, 64)), (2, (128, 256)), (3, (24, 48))]:
            count = mirrored(make, 40, dimension, edges)
            print(f"scan of {name}, {dimension}D, {edges}: mirrored {count} of 40")
    check("periodic cells mirrored", wrong, most=0)


def default_times():
    """For `against`: the seconds of each job, as JSON."""
    torch.set_num_threads(1)
    jobs = {
        "gyroid 16^3": (gyroid(16), POROUS),
        "particles 30 x 20": (blobs(30, 20, solid=0.3), PARTICLES),
        "gyroid 64^3": (gyroid(64), POROUS),
        "foam 64^3": (foam(64, 0.3), POROUS),
        "its conductivity": (foam(64, 0.3), ["0:void", "1:k=1"]),
        "particles 90 x 80 x 70": (blobs(90, 80, 70, solid=0.3), PARTICLES),
        "particles 900 x 700": (blobs(900, 700, solid=0.3), PARTICLES),
    }
    solves = {name: partial(cellsmith.homogenize, *job, device="cpu") for name, job in jobs.items()}
    print(json.dumps({name: fastest(solve)[0] for name, solve in solves.items()}))


def against(source):
    def times(folder):
        call = [sys.executable, __file__, "default_times"]
        return json.loads(subprocess.check_output(call, env=os.environ | {"PYTHONPATH": str(folder)}))

    rounds = [(times(source), times(Path(cellsmith.__file__).parents[1])) for _ in range(2)]
    for name in rounds[0][0]:
        theirs, ours = (min(found[name] for found in side) for side in zip(*rounds, strict=True))
        print(f"{name}: {ours:.3g} s, against {theirs:.3g} s")
        check("  this over that", ours / theirs, most=1.15)


def porous(n, **options):
    return partial(cellsmith.homogenize, gyroid(n), POROUS, tolerance=TOLERANCE, **options)


def on_threads(count, call):
    torch.set_num_threads(count)
    call()


def threads():
    for n in (64, 97, 128):
        solve = porous(n, device="cpu")
        one, two = in_turns(
            partial(on_threads, 1, solve), partial(on_threads, 2, solve), repeats=8 if n == 64 else 3
        )
        print(f"gyroid {n}^3: one thread {one:.3f} s, two {two:.3f} s")
        check("  two over one", one / two, least=1.7)


def ranks():
    device, job = join()
    for n in (128, 160):
        split = fastest(porous(n, device=device.where, ranks=job), 3)[0]
        if job.rank == 0:
            one = fastest(porous(n, device=device.where), 3)[0]
            print(f"gyroid {n}^3: one rank {one:.2f} s, {job.size} {split:.2f} s, {one / split:.2f}x")


def memory(*args):
    summary = command("homogenize", *args)
    peak, voxels = summary["peak"] * 2**20, math.prod(summary["settings"]["shape"])
    print(f"{summary['wall']:.1f} s, peak {peak / 2**30:.2f} GiB")
    check("bytes a voxel", peak / voxels, most=200)
    print(f"iterations {summary['iterations']}, converged {summary['converged']}", *summary["notes"])


if __name__ == "__main__":
    main([peer, iterations, mirror, faces, default_times, against, threads, ranks, memory], __doc__)
