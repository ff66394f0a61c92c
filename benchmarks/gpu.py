"""Speed on a GPU. docs/performance-gpu.md holds the results. WBM is a file of crystals.

python benchmarks/gpu.py relax WBM             20,000 crystals, through the function and the command
python benchmarks/gpu.py steps WBM [MODEL...]  a step of a small and of a full batch
python benchmarks/gpu.py homogenize            a CG iteration, and a 256^3 cell
python benchmarks/gpu.py design                a Hessian product at 320^3, and designs up to 512^3
python benchmarks/gpu.py start WBM             cold and warm commands, beside the CPU's

`relax.py torchsim` compares with TorchSim on the GPU, where there is one. The targets are for an H100.
"""

import warnings
from functools import partial

import ase.io
import numpy as np
import torch
from homogenize import POROUS, gyroid, porous
from measuring import atom_calls, check, command, converged, fastest, main, saved, scratch, working

import cellsmith
from cellsmith.core.device import choose_device
from cellsmith.voxels.physics.physics import LinearElasticity, isotropic
from cellsmith.voxels.solver.grid import Grid
from cellsmith.voxels.solver.solver import Solver

TARGET = "K=0.1,G=0.05"


def rounded(stages):
    return {name: round(seconds, 3) for name, seconds in stages.items()}


def relax(wbm):
    structures = ase.io.read(wbm, ":")
    structures *= 20_000 // len(structures)
    model = cellsmith.load_model(device="cuda")
    cellsmith.relax(structures[:500], model)
    seconds, results = fastest(lambda: cellsmith.relax(structures, model), 2)
    print(f"{model.device}: {converged(results)} of {len(results)} converged")
    check("structures a minute, by the function", 60 * len(structures) / seconds, least=400_000)
    path = scratch("many.extxyz")
    path.write_text(scratch(saved(structures[:500])).read_text() * 200)
    summary = command("relax", path, "-o", scratch("out.extxyz"), "--device", "cuda")
    print(f"the command on {summary['structures']:,}: {summary['wall']:.1f} s", rounded(summary["stages"]))
    check(
        "structures a minute, from file to file", 60 * summary["structures"] / working(summary), least=400_000
    )


def _step(structures, model, steps):
    """Seconds and atoms of a step, from the difference of two runs that cannot converge."""
    run = partial(cellsmith.relax, structures, model, fmax=1e-12)
    short, few = fastest(partial(run, steps=steps), 2)
    long, many = fastest(partial(run, steps=3 * steps), 2)
    return (long - short) / (2 * steps), (atom_calls(many) - atom_calls(few)) / (2 * steps)


def steps(wbm, *models):
    warnings.simplefilter("ignore", cellsmith.NotConverged)
    structures = ase.io.read(wbm, ":")
    for name in ("sevennet-0", *models):
        model = cellsmith.load_model(name, "cuda")
        seconds, atoms = _step(structures[:8], model, 50)
        check(f"{name}, ms a step of {atoms:.0f} atoms", 1e3 * seconds, most=1)
        seconds, atoms = _step(15 * structures, model, 4)
        check(f"{name}, us an atom in a step of {atoms:.0f}", 1e6 * seconds / atoms, most=0.7)


def _iteration_seconds(n):
    """Of one load case at 256^3, and of all six on a small grid, where they run together."""
    device = choose_device("cuda")
    solver = Solver(Grid.of((n,) * 3, device), LinearElasticity(3), [isotropic(3, 1, 0.3)], slender=n > 32)
    solver.set_scale(device.tensor(gyroid(n)))

    def run(limit):
        solver.u.zero_()
        solver.solve(1e-12, range(solver.operator.slots), limit=limit)

    return (fastest(partial(run, 8), 5)[0] - fastest(partial(run, 2), 5)[0]) / 6


def homogenize():
    for n, most in ((256, 3), (32, 0.3)):
        check(f"ms a CG iteration at {n}^3", 1e3 * _iteration_seconds(n), most=most)
    seconds, result = fastest(porous(256, device="cuda"), 4)
    print(result.settings.device, f"{result.iterations.sum()} iterations", rounded(result.seconds))
    check("seconds for the 256^3 gyroid", seconds, most=0.5)
    check(
        "seconds of that in the host's passes over the image", result.seconds["phases and paths"], most=0.15
    )


def design():
    problem = cellsmith.DesignProblem([320] * 3, TARGET, device="cuda", tolerance=1e-3)
    density = 0.3 + 0.4 * torch.rand([320] * 3, dtype=torch.float64, device="cuda")
    direction = torch.randn_like(density)
    problem.value_and_gradient(density)
    problem.hessian_product(direction)
    before = problem.seconds["sensitivities"]
    problem.hessian_product(direction)
    check("ms a load case, solves apart", 1e3 * (problem.seconds["sensitivities"] - before) / 6, most=5)
    del problem, density, direction
    cellsmith.design([32] * 3, target=TARGET, device="cuda")  # compiles
    for n, weight, most in ((64, None, 120), (256, None, 120), (256, 1, 120), (512, 1, 200)):
        torch.cuda.reset_peak_memory_stats()
        run = partial(cellsmith.design, [n] * 3, target=TARGET, phase_field=weight, device="cuda")
        seconds, result = fastest(run, 1)
        peak = torch.cuda.max_memory_allocated() / 2**30
        print(
            f"converged {result.converged}, f {result.objective:.4g}, {peak:.1f} GiB",
            result.counts,
            rounded(result.seconds),
        )
        check(f"seconds at {n}^3, with phase_field={weight}", seconds, most=most)


def start(wbm):
    np.save(scratch("cell.npy"), gyroid(128))
    phases = [f"--phase={phase}" for phase in POROUS]
    jobs = {
        "relax": ("relax", wbm, "-o", scratch("out.extxyz"), "--overwrite"),
        "homogenize": ("homogenize", scratch("cell.npy"), *phases),
        "design": (
            "design",
            "--grid",
            64,
            64,
            64,
            "--target",
            TARGET,
            "-o",
            scratch("cell.nc"),
            "--overwrite",
        ),
    }
    for name, job in jobs.items():
        run = partial(command, *job, CELLSMITH_CACHE=str(scratch(name)))
        cold, warm = (run("--device", "cuda")["wall"] for _ in range(2))
        print(
            f"{name}: {cold:.1f} s cold, {warm:.1f} s warm; on the CPU {run('--device', 'cpu')['wall']:.1f} s"
        )
        check("seconds for compiling and the trials", cold - warm, most=20)


if __name__ == "__main__":
    main([relax, steps, homogenize, design, start], __doc__)
