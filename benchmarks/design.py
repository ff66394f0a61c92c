"""Speed, memory and quality of `design`. docs/performance-design.md holds the results.

python benchmarks/design.py peer PYTHON START.npy   against muTopOpt, estimated with that Python's muGrid
python benchmarks/design.py optimizers START.npy...  both optimizers on the phase-field problem
python benchmarks/design.py hard 2D.npy 3D.npy      the phase field on hard targets
python benchmarks/design.py bounds                  stiff and light cells against Hashin and Shtrikman
python benchmarks/design.py sizes                   time and peak memory of the command, up to 128^3
torchrun --nproc-per-node 2 benchmarks/design.py ranks    two ranks against one, at 128^3
"""

import os
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import torch
from measuring import check, command, fastest, main, scratch

import cellsmith
from cellsmith.core.ranks import join
from cellsmith.topology.measures import MODULI

TARGET = "K=0.1,G=0.05"
GREY = ["--target", TARGET, "--phase-field", 1]
PEER_ITERATIONS = 28_521  # of muTopOpt's L-BFGS in July 2026, from the 32^3 start
HARD_PEER_SECONDS = 79  # that it took to f = 0.256, from the 64^2 start to the first hard target
HARD = [
    ((48, 48), {"target": "E=0.1,nu=-0.6", "phase_field": 0.1, "seed": 1}),
    ((128, 128), {"target": "K=0.25,G=0.02", "phase_field": 0.2, "seed": 3}),
    ((64, 64), {"target": "E=0.05,nu=-0.4", "phase_field": 0.3, "density": "element", "seed": 4}),
    ((64, 64), {"target": "k=0.05", "phase_field": 0.1, "volume": 0.3, "seed": 5}),
    ((64, 64), {"minimize": "poisson", "phase_field": 0.1}),
    ((24, 24, 24), {"target": "K=0.15,G=0.01", "phase_field": 0.2, "seed": 6}),
    ((24, 24, 24), {"target": "E=0.06,nu=-0.35", "phase_field": 0.1, "seed": 7}),
]


def designed(grid, *args, **options):
    return command("design", "--grid", *grid, *args, "-o", scratch("cell.nc"), "--overwrite", **options)


def stages(times):
    return ", ".join(f"{name} {seconds:.1f}" for name, seconds in times.items() if seconds >= 0.05)


def peer(python, start):
    torch.set_num_threads(1)
    call = partial(cellsmith.design, (32, 32, 32), target=TARGET, phase_field=1, start=start, device="cpu")
    seconds, result = fastest(call)
    whole = min(designed([32] * 3, *GREY, "--start", start, OMP_NUM_THREADS="1")["wall"] for _ in range(3))
    np.save(path := scratch("young.npy"), 1e-6 + result.density**2)
    theirs = [python, Path(__file__).with_name("design_mugrid.py"), path]
    iteration = float(subprocess.check_output(theirs, env=os.environ | {"OMP_NUM_THREADS": "1"}))
    estimate = PEER_ITERATIONS * iteration
    print(f"muTopOpt, estimated: {PEER_ITERATIONS} x {1e3 * iteration:.2f} ms = {estimate:.0f} s")
    print(f"design: {seconds:.2f} s, {estimate / seconds:.0f}x, f = {result.objective:.3f}", result.counts)
    print(f"the command, with its start-up: {whole:.2f} s, {estimate / whole:.0f}x")
    check("times sooner", estimate / seconds, least=100)


def optimizers(*starts):
    for start in map(np.load, starts):
        for name in ("linearized", "newton"):
            options = {"target": TARGET, "phase_field": 1, "start": start, "optimizer": name}
            seconds, result = fastest(partial(cellsmith.design, start.shape, **options), 2)
            print(
                start.shape,
                name,
                f"f = {result.objective:.3f}, {seconds:.2f} s",
                result.counts,
                result.converged,
            )


def descended(grid, repeats=1, **options):
    seconds, result = fastest(partial(cellsmith.design, grid, device="cpu", **options), repeats)
    print(grid, options, f"f = {result.objective:.3f}, {seconds:.2f} s", result.counts, flush=True)
    return seconds, result


def hard(flat, solid):
    torch.set_num_threads(1)
    seconds, result = descended((64, 64), 3, target="K=0.02,G=0.05", phase_field=0.2, start=flat)
    check("f", result.objective, most=0.26)
    check("times sooner than muTopOpt's recorded run", HARD_PEER_SECONDS / seconds, least=100)
    cases = [((32, 32, 32), {"target": "E=0.05,nu=-0.5", "phase_field": 0.2, "start": solid}), *HARD]
    results = [descended(grid, **options)[1] for grid, options in cases]
    check("hard targets that did not converge", sum(not result.converged for result in results), most=0)


def bounds():
    cases = [((128, 128), name, 0.5) for name in ("bulk", "shear", "conductivity")]
    for grid, name, volume in [*cases, *(((64, 64, 64), name, 0.3) for _, name, _ in cases)]:
        is_plate = len(grid) == 2 and name != "conductivity"
        result = cellsmith.design(grid, maximize=name, volume=volume, plane="stress" if is_plate else None)
        print(grid, *result.headline(), result.converged, flush=True)
        check("share of the bound", result.bound_shares[MODULI[name]], least=0.9)
    for grid, target, most in [((64, 64), "E=0.08,nu=-0.3", 0.45), ((64, 64, 64), TARGET, 0.31)]:
        result = cellsmith.design(grid, target=target)
        print(grid, *result.headline(), f"{result.volume_over_bound:.2f} times the bound", flush=True)
        check("solid fraction", result.volume if result.converged else 1, most=most)


def sizes():
    for grid, args, most in [
        ([128] * 2, ["--target", TARGET], 6),
        ([64] * 3, ["--target", TARGET], 30),
        ([64] * 3, ["--target", "E=0.08,nu=-0.3"], 30),
        ([128] * 3, ["--target", TARGET], 180),
        ([128] * 3, GREY, 600),
    ]:
        idle = designed([32] * len(grid), *args, "--max-evaluations", 2, "--attempts", 1)  # warms the cache
        run = designed(grid, *args)
        print(grid, *args, f"converged {run['converged']}, miss {run['miss']:.2%};", stages(run["stages"]))
        print(f"  peak {run['peak']:.0f} MiB, and {idle['peak']:.0f} for a small design")
        check("seconds", run["wall"], most=most)
        check("peak MiB", run["peak"], most=4096)
        if args is GREY:
            added = (run["peak"] - idle["peak"]) * 2**20 / (128**3 - 32**3)
            whole = run["peak"] * 2**20 / 128**3
            check(f"bytes a voxel ({whole:.0f} with the libraries)", added, most=250)


def ranks():
    device, job = join()
    for options in ({"phase_field": 1}, {}):
        call = partial(cellsmith.design, target=TARGET, device=device.where, **options)
        call([32] * 3)  # loads the kernels
        job.gather("ready")
        split, two = fastest(partial(call, [128] * 3, ranks=job), 2)
        if job.rank == 0:
            alone, one = fastest(partial(call, [128] * 3), 2)
            print(options, *(f"\n  {stages(run.seconds)}; {run.counts}" for run in (one, two)))
            check(f"{job.size} ranks, {split:.1f} s against {alone:.1f}", alone / split, least=1.5)


if __name__ == "__main__":
    main([peer, optimizers, hard, bounds, sizes, ranks], __doc__)
