"""Speed and memory of Langevin dynamics with MACE. docs/performance-md.md holds the results.

python benchmarks/md.py turbomace MODEL PYTHON    steps a second on 8, 64 and 512 atoms of MgO
python benchmarks/md.py torchsim MODEL PYTHON     the same, against TorchSim with mace-torch
python benchmarks/md.py overhead MODEL            the share of all but the force call, on 64 atoms
python benchmarks/md.py threads MODEL             4,096 atoms on one thread and on two
python benchmarks/md.py memory MODEL              the peak for 100,000 atoms

MODEL is mp-0-small.model, as for relax_mace.py.
"""

import torch
from ase.build import bulk
from measuring import check, command, fastest, main, peer, saved, scratch

import cellsmith

# A model with random weights crushes a crystal within 200 fs. A step costs the same at any length, except
# that a short one spares a peer the rebuilding of its list.
MOTION = {"timestep_fs": 0.02, "temperature_k": 300}
REPEATS = (1, 2, 4)  # of the cubic cell
OUR_STEPS = (1000, 200, 30)


def magnesia(repeats):
    atoms = bulk("MgO", "rocksalt", 4.21, cubic=True).repeat(repeats)
    atoms.rattle(0.03)
    return atoms


def step_seconds(atoms, model, steps):
    """Of the whole call, with its set-up, log and summary."""
    seconds, (run,) = fastest(lambda: cellsmith.md(atoms, model, steps=steps, **MOTION))
    assert run.status == "finished", run.atoms.info["reason"]
    return seconds / (steps + 1)


def contest(name, file, python, steps, targets):
    structures = [magnesia(repeats) for repeats in REPEATS]
    theirs = peer(python, name, "md_peers.py", path=saved(structures), model=file, steps=steps, **MOTION)
    model = cellsmith.load_model(file, "cpu")
    for atoms, count, seconds, target in zip(structures, OUR_STEPS, theirs["seconds"], targets, strict=True):
        ours = step_seconds(atoms, model, count)
        print(f"{len(atoms)} atoms: {1 / ours:.4g} steps/s; {name} {theirs['version']}: {1 / seconds:.4g}")
        check(f"{len(atoms)} atoms, speed over {name}", seconds / ours, least=target)


def turbomace(file, python):
    contest("turbomace", file, python, steps=(400, 60, 10), targets=(1.5, 2.2, 2.2))


def torchsim(file, python):
    contest("torchsim", file, python, steps=(40, 10, 2), targets=(50, 50, 50))


def overhead(file):
    """From the job's own table of stages. It writes a trajectory and a log."""
    model = cellsmith.load_model(file, "cpu")
    path = saved(magnesia(2))
    outputs = {"trajectory": scratch("frames.extxyz"), "log": scratch("log.csv"), "overwrite": True}

    def percent(steps, every):
        options = {"steps": steps, "every": every, **outputs, **MOTION}
        stages = cellsmith.md_files(path, scratch("out.extxyz"), model, **options).stages
        stages.pop("start-up and other", None)
        print(", ".join(f"{name} {1e6 * seconds / steps:.0f} us" for name, seconds in stages.items()))
        return 100 * (1 - (stages["model"] + stages["neighbours"]) / sum(stages.values()))

    cellsmith.md_files(path, scratch("out.extxyz"), model, steps=1, **outputs)  # loads what the others need
    check("percent of a step beside the force call", percent(2000, every=100), most=5)
    print(f"with a frame in 10 steps, {percent(1000, every=10):.1f}%")


def threads(file):
    model = cellsmith.load_model(file, "cpu")
    seconds = []
    for count in (1, 2):
        torch.set_num_threads(count)
        seconds.append(step_seconds(magnesia(8), model, steps=20))
    print(f"a step: {1000 * seconds[0]:.0f} ms on one thread, and {1000 * seconds[1]:.0f} ms on two")
    check("4,096 atoms, gain from two threads", seconds[0] / seconds[1], least=1.8)


def memory(file):
    outputs = ["-o", scratch("out.extxyz"), "--trajectory", scratch("frames.extxyz"), "--every", 1]
    path = saved(magnesia((25, 25, 20)))
    summary = command("md", path, *outputs, "--model", file, "--steps", 2, "--device", "cpu")
    assert summary["finished"] == 1, summary["problems"]
    print(", ".join(f"{name} {seconds:.2f} s" for name, seconds in summary["stages"].items()))
    check("100,000 atoms, peak GiB", summary["peak"] / 1024, most=8)


if __name__ == "__main__":
    main([turbomace, torchsim, overhead, threads, memory], __doc__)
