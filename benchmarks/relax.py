"""Speed and memory of relaxation. docs/performance-relax.md holds the results. WBM is a file of crystals.

python benchmarks/relax.py torchsim WBM PYTHON [COUNT]  against TorchSim with sevenn, in that Python
python benchmarks/relax.py scaling WBM                  two threads, and two ranks, against one
python benchmarks/relax.py overhead WBM                 the command against the function
python benchmarks/relax.py memory WBM                   at 5,000 and 50,000 structures
python benchmarks/relax.py start WBM                    time to the first result
python benchmarks/relax.py vacancy                      the optimizer's share in a large cell
python benchmarks/relax.py calculator                   one small structure, against sevenn's calculator
"""

import itertools
from functools import partial

import ase.io
import numpy as np
from ase.build import bulk
from measuring import (
    atom_calls,
    campaign,
    check,
    command,
    compare_energies,
    converged,
    energies,
    fastest,
    main,
    peer,
    saved,
    scratch,
    working,
)

import cellsmith

OUTPUT = ("-o", scratch("out.extxyz"), "--overwrite")


def torchsim(wbm, python, count=100):
    """With a `count` above the file's, its structures are repeated."""
    structures = list(itertools.islice(itertools.cycle(ase.io.read(wbm, ":")), int(count)))
    model = cellsmith.load_model()
    on_gpu = model.device.where.type == "cuda"
    sizes, options = np.array([len(atoms) for atoms in structures]), {"fmax": 0.05, "steps": 500}
    setting = {"path": saved(structures), "model": "sevennet-0", "device": model.device.where.type}
    optimizers = ["fire", "lbfgs"] if on_gpu else ["fire", "lbfgs", "bfgs"]
    theirs = peer(python, "torchsim", optimizers=optimizers, **setting, **options)
    runs, seconds = theirs["runs"], {}
    print(f"{model.device}; TorchSim {theirs['version']} with batches of {theirs['batch']} atoms")
    for name, run in runs.items():
        print(
            f"TorchSim {name}: {60 * len(sizes) / run['seconds']:.1f} a minute, {run['converged']} converged,"
            f" {1e6 * run['seconds'] / run['atom_calls']:.0f} us an atom a call;"
            f" {run['seconds']:.1f} s, {run['list_seconds']:.1f} of them for neighbour lists"
        )
    for name in ("fire", "lbfgs", "precon"):
        relax = partial(cellsmith.relax, structures, model, optimizer=name, cell="free", **options)
        seconds[name], results = fastest(relax)
        print(
            f"cellsmith {name}: {60 * len(sizes) / seconds[name]:.0f} a minute,"
            f" {1e6 * seconds[name] / atom_calls(results):.0f} us an atom a call,"
            f" {converged(results)} converged; against TorchSim's FIRE,",
            compare_energies(energies(results), 1000 * np.array(runs["fire"]["energies"]) / sizes),
        )
    check("FIRE over TorchSim's", runs["fire"]["seconds"] / seconds["fire"], least=2 if on_gpu else 15)
    best = min(run["seconds"] for run in runs.values())
    check("the default over TorchSim's fastest", best / seconds["precon"], least=2 if on_gpu else 250)


def scaling(wbm):
    args = ("relax", saved(campaign(wbm, 5000)), *OUTPUT, "--device", "cpu")
    ranks = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")
    one = command(*args, OMP_NUM_THREADS="1")
    threads, both = command(*args, OMP_NUM_THREADS="2"), command(*args, launcher=ranks, OMP_NUM_THREADS="1")
    print(
        "whole commands on one thread, two, and two ranks:",
        *(f"{s['wall']:.1f} s" for s in (one, threads, both)),
    )
    check("two threads over one, without the start", working(one) / working(threads), least=1.7)
    check("two ranks over one, without the start", working(one) / working(both), least=1.8)
    fire = [
        command("relax", wbm, *OUTPUT, "--optimizer=fire", "--device=cpu", OMP_NUM_THREADS=n) for n in "12"
    ]
    check("two threads over one with FIRE, without the start", working(fire[0]) / working(fire[1]), least=1.7)


def overhead(wbm):
    path, model = saved(campaign(wbm, 5000)), cellsmith.load_model()
    structures = ase.io.read(path, ":")
    cellsmith.relax(structures[:50], model)
    function, whole = [], []
    for _ in range(2):  # in turns, since a shared machine drifts
        function.append(fastest(lambda: cellsmith.relax(structures, model), 1)[0])
        whole.append((summary := command("relax", path, *OUTPUT))["wall"])
    print("5,000 structures: the function", np.round(function, 1), "s, the command", np.round(whole, 1), "s")
    print({stage: round(seconds, 1) for stage, seconds in summary["stages"].items()})
    check("the whole command over the warm function", sum(whole) / sum(function), most=1.15)


def memory(wbm):
    small, large = (command("relax", saved(campaign(wbm, n)), *OUTPUT)["peak"] for n in (5_000, 50_000))
    print(f"peak: {small:.0f} MB at 5,000 structures, and {large:.0f} MB at 50,000")
    check("the second over the first", large / small, most=1.2)


def start(wbm):
    for state, most in (("cold", 60), ("warm", 5)):
        summary = command("relax", wbm, *OUTPUT, CELLSMITH_CACHE=str(scratch("cache")))
        check(f"seconds to the first result, {state}", summary["first_result_seconds"], most=most)
    print(f"the whole command, warm: {summary['wall']:.1f} s")


def vacancy():
    cell = (bulk("Si", a=5.46, cubic=True) * (8, 8, 10))[1:]
    summary = command("relax", saved(cell), *OUTPUT, "--fmax", 0.01)
    stages = summary["stages"]
    print(f"{len(cell)} atoms: {summary['force_calls']} calls, {summary['converged']} converged", stages)
    steps = stages["neighbours"] + stages["model"] + stages["optimizer"]
    check("the optimizer's share of the steps", stages["optimizer"] / steps, most=0.2)


def calculator():
    from sevenn.calculator import SevenNetCalculator

    atoms, seconds = bulk("MgO", "rocksalt", a=4.25, cubic=True), {}

    def call():
        atoms.rattle(0.001, rng=np.random.default_rng())
        return atoms.get_forces(), atoms.get_stress()

    ours = cellsmith.Calculator(cellsmith.load_model(device="cpu"))
    for name, atoms.calc in (("cellsmith", ours), ("sevenn", SevenNetCalculator("7net-0", device="cpu"))):
        seconds[name] = fastest(call, 30)[0]
        print(f"{name}: {1000 * seconds[name]:.2f} ms")
    check("speed over sevenn", seconds["sevenn"] / seconds["cellsmith"], least=8)


if __name__ == "__main__":
    main([torchsim, scaling, overhead, memory, start, vacancy, calculator], __doc__)
