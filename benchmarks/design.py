"""Speed, memory and quality of `design`. docs/performance-design.md holds the results.

python benchmarks/design.py peer PYTHON START.npy   against muTopOpt, estimated with that Python's muGrid
python benchmarks/design.py optimizers START.npy...  both optimizers on the phase-field problem
python benchmarks/design.py bounds                  the stiffest cells against Hashin and Shtrikman
python benchmarks/design.py sizes                   time and peak memory of the command, up to 128^3
python benchmarks/design.py ranks                   two one-thread ranks against one, at 128^3
python benchmarks/design.py commands                design, export and their functions, cold and warm
python benchmarks/design.py gpu                     a Hessian product at 320^3, and designs up to 512^3
"""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from homogenize import fastest

import cellsmith

TARGET = "K=0.1,G=0.05"
GREY = ["--target", TARGET, "--phase-field", 1]
PEER_ITERATIONS = 28_521  # of muTopOpt's L-BFGS in July 2026, from the 32^3 start


def command(*args, launcher=(), **variables):
    """The summary, with the process's wall time and peak memory."""
    call = [sys.executable, *launcher, "-m", "cellsmith", *map(str, args), "--json", "--overwrite"]
    start, process = (
        time.perf_counter(),
        subprocess.Popen(call, stdout=subprocess.PIPE, env=os.environ | variables),
    )
    summary, peak = json.loads(process.stdout.read()), os.wait4(process.pid, 0)[2].ru_maxrss * 1024
    return summary | {"peak": peak, "wall": time.perf_counter() - start}


def designed(grid, *args, **options):
    with tempfile.TemporaryDirectory() as folder:
        return command("design", "--grid", *grid, *args, "-o", f"{folder}/cell.nc", **options)


def stages(summary):
    return ", ".join(
        f"{name} {seconds:.1f}" for name, seconds in summary["stages"].items() if seconds >= 0.05
    )


def peer(python, start):
    torch.set_num_threads(1)
    call = partial(cellsmith.design, (32, 32, 32), target=TARGET, phase_field=1, start=start, device="cpu")
    seconds, result = fastest(call)
    whole = min(designed([32] * 3, *GREY, "--start", start, OMP_NUM_THREADS="1")["wall"] for _ in range(3))
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := f"{folder}/young.npy", 1e-6 + result.density**2)
        theirs = [python, Path(__file__).with_name("design_mugrid.py"), path]
        iteration = float(subprocess.check_output(theirs, env=os.environ | {"OMP_NUM_THREADS": "1"}))
    estimate = PEER_ITERATIONS * iteration
    print(f"muTopOpt, estimated: {PEER_ITERATIONS} x {1e3 * iteration:.2f} ms = {estimate:.0f} s")
    print(f"design: {seconds:.2f} s, {estimate / seconds:.0f}x, f = {result.objective:.3f}", result.counts)
    print(f"the command, with its start-up: {whole:.2f} s, {estimate / whole:.0f}x")


def optimizers(*starts):
    for start in map(np.load, starts):
        for name in ("linearized", "newton"):
            options = {"target": TARGET, "phase_field": 1, "start": start, "optimizer": name}
            seconds, result = fastest(partial(cellsmith.design, start.shape, **options), 1)
            print(
                start.shape,
                name,
                f"f = {result.objective:.3f}, {seconds:.2f} s",
                result.counts,
                result.converged,
            )


def bounds():
    cases = [((128, 128), name, 0.5) for name in ("bulk", "shear", "conductivity")]
    for grid, name, volume in [*cases, *(((64, 64, 64), name, 0.3) for _, name, _ in cases)]:
        result = cellsmith.design(
            grid, maximize=name, volume=volume, plane="stress" if len(grid) == 2 else None
        )
        print(grid, *result.headline(), result.converged, flush=True)


def sizes():
    for grid, args in [
        ([128] * 2, ["--target", TARGET]),
        ([64] * 3, ["--target", TARGET]),
        ([64] * 3, ["--target", "E=0.08,nu=-0.3"]),
        ([128] * 3, ["--target", TARGET]),
        ([128] * 3, GREY),
    ]:
        idle = designed([16] * len(grid), *args, "--attempts", 1)["peak"]  # this also warms the cache
        run, voxels = designed(grid, *args), math.prod(grid)
        print(
            f"{grid} {args}: {run['wall']:.1f} s, converged {run['converged']}, miss {run['miss']:.2%}; peak"
            f" {run['peak'] / 2**20:.0f} MiB, {run['peak'] / voxels:.0f} B a voxel, and"
            f" {(run['peak'] - idle) / voxels:.0f} over a tiny design; {stages(run)}",
            flush=True,
        )


def ranks():
    launcher = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"]
    for args in (GREY, ["--target", TARGET]):
        one, two = (designed([128] * 3, *args, launcher=how, OMP_NUM_THREADS="1") for how in ([], launcher))
        alone, split = (run["seconds"] - run["stages"]["start-up and other"] for run in (one, two))
        print(
            f"{args}: one rank {alone:.1f} s, two {split:.1f} s, {alone / split:.2f}x; with start-up"
            f" {one['wall']:.1f} and {two['wall']:.1f} s, {one['wall'] / two['wall']:.2f}x"
        )
        print(*(f"  {stages(run)}; {run['counts']}" for run in (one, two)), sep="\n", flush=True)


def commands():
    target = "E=0.2,nu=0.15"
    for grid in [(40, 30), (300, 200), (50, 45, 40), (108, 97, 86)]:
        with tempfile.TemporaryDirectory() as folder:
            call = partial(command, CELLSMITH_CACHE=folder)
            args = ["design", "--grid", *grid, "--target", target, "-o", cell := f"{folder}/cell.nc"]
            cold, warm = (call(*args)["wall"] for _ in range(2))
            seconds, result = fastest(partial(cellsmith.design, grid, target=target), 1)
            print(
                f"{grid}: design {cold:.1f} s cold, {warm:.1f} warm, function {seconds:.2f}; {result.miss:.2%}"
            )
            problem, rho = cellsmith.DesignProblem(grid, target), 0.3 + 0.4 * result.density
            turns = iter([rho, 1 - rho])  # so that a solve does not start from its answer
            gradient = fastest(lambda p=problem, t=turns: p.value_and_gradient(next(t)), 1)[0]
            product = fastest(partial(problem.hessian_product, rho), 1)[0]
            print(f"  value_and_gradient {gradient:.3f} s, hessian_product {product:.3f} s")
            for suffix in (".stl", ".vti", ".npy", ".png"):
                whole = call("export", cell, "--tile", 2, "-o", output := f"{folder}/block{suffix}")["wall"]
                seconds = fastest(partial(cellsmith.export, result, output, tile=2, overwrite=True), 1)[0]
                print(f"  export {suffix}: command {whole:.1f} s, function {seconds:.3f}", flush=True)


def gpu():
    problem = cellsmith.DesignProblem([320] * 3, TARGET, device="cuda", tolerance=1e-3)
    rho = 0.3 + 0.4 * torch.rand([320] * 3, dtype=torch.float64, device="cuda")
    problem.value_and_gradient(rho)
    problem.hessian_product(rho)
    before = problem.seconds["sensitivities"]
    problem.hessian_product(rho)
    print(
        f"Hessian product: {(problem.seconds['sensitivities'] - before) / 6e-3:.1f} ms a load case, solves apart"
    )
    del problem, rho
    for n in (256, 512):
        torch.cuda.reset_peak_memory_stats()
        start, result = time.perf_counter(), cellsmith.design([n] * 3, target=TARGET, phase_field=1)
        peak = torch.cuda.max_memory_allocated() / 2**30
        print(f"{n}^3: {time.perf_counter() - start:.0f} s, {peak:.1f} GiB", result.converged, result.seconds)


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (peer, optimizers, bounds, sizes, ranks, commands, gpu)}
    if len(sys.argv) < 2 or sys.argv[1] not in jobs:
        sys.exit(__doc__)
    jobs[sys.argv[1]](*sys.argv[2:])
