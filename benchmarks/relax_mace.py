"""Speed of MACE models. docs/performance-relax.md holds the results.

python benchmarks/relax_mace.py engines WBM FOLDER PYTHON     against turbomace and symmetrix-xl
python benchmarks/relax_mace.py torchsim WBM FOLDER PYTHON    30 FIRE steps, against TorchSim with mace-torch
python benchmarks/relax_mace.py start WBM FOLDER              time and memory to the first result

FOLDER holds mp-0-small.model and mpa-0.model. They are published files under these names, or come from
`python tests/support/make_mace.py FOLDER 128 all - mp-0-small mpa-0`.
"""

import ase.io
import numpy as np
from ase import Atoms
from measuring import atom_calls, check, command, fastest, main, peer, saved, scratch

import cellsmith

MODELS = ("mp-0-small", "mpa-0")
FEW = 3  # crystals for symmetrix, which takes seconds to prepare each set of elements


def titanate():
    """1,000 atoms of one compound."""
    sites = [(0, 0, 0), (0.5, 0.5, 0.5), (0.5, 0.5, 0), (0.5, 0, 0.5), (0, 0.5, 0.5)]
    cell = Atoms("SrTiO3", scaled_positions=sites, cell=[3.905] * 3, pbc=True) * (5, 5, 8)
    cell.rattle(0.05)
    return [cell]


def contest(python, file, structures, radials):
    """Print the microseconds an atom of each engine. Return turbomace's over ours."""
    model, atoms = cellsmith.load_model(file, "cpu"), sum(map(len, structures))
    few = saved(structures[:FEW], "few.extxyz")
    theirs = {
        "symmetrix-xl": peer(python, "symmetrix", path=few, model=file),
        "turbomace": peer(python, "turbomace", path=saved(structures), model=file, radials=radials),
    }
    seconds, results = fastest(lambda: cellsmith.evaluate(structures, model), 5)
    forces, once = np.concatenate([result.get_forces() for result in results]), 1e6 * seconds / atoms
    options = {"optimizer": "fire", "cell": "fixed", "fmax": 1e-9, "steps": 9}
    seconds, results = fastest(lambda: cellsmith.relax(structures, model, **options))
    step = 1e6 * seconds / atom_calls(results)
    print(f"  cellsmith: {step:.1f} us as one of 10 relaxation steps, {once:.1f} us through evaluate")
    for package, run in theirs.items():
        count = len(run["forces"])
        cost, gap = 1e6 * run["seconds"] / count, np.linalg.norm(run["forces"] - forces[:count])
        print(
            f"  {package} {run['version']} ({run['how']}): {cost:.1f} us, {cost / step:.2f} and"
            f" {cost / once:.2f} times ours; forces differ by {gap / np.linalg.norm(forces[:count]):.0e}"
        )
    return cost / step


def engines(wbm, folder, python, *names):
    for name in names or MODELS:
        file = f"{folder}/{name}.model"
        print(f"{name}, 100 crystals")
        # MPA-0 has a table for each pair of elements. For 80 elements, tight ones do not fit in 8 GiB.
        ratio = contest(python, file, ase.io.read(wbm, ":100"), [1e-4, "exact" if name == "mpa-0" else 1e-7])
        check("speed of a step over turbomace's call", ratio, least=3.5)
        print(f"{name}, 1,000 atoms")
        contest(python, file, titanate(), [1e-4, 1e-7])


def torchsim(wbm, folder, python):
    structures, file = ase.io.read(wbm, ":100"), f"{folder}/mp-0-small.model"
    model, options = cellsmith.load_model(file), {"fmax": 1e-9, "steps": 30}
    where = model.device.where.type
    theirs = peer(
        python, "torchsim", path=saved(structures), model=file, device=where, optimizers=["fire"], **options
    )
    run = theirs["runs"]["fire"]
    seconds, results = fastest(
        lambda: cellsmith.relax(structures, model, optimizer="fire", cell="free", **options)
    )
    print(f"TorchSim {theirs['version']}: {run['seconds']:.1f} s, {run['atom_calls']} atom calls")
    print(f"cellsmith: {seconds:.2f} s, {atom_calls(results)} atom calls")
    # Random weights can crush a structure. We then stop it, so only the calls that were made count.
    check(
        "speed over TorchSim", run["seconds"] / run["atom_calls"] / (seconds / atom_calls(results)), least=30
    )


def start(wbm, folder):
    structures = ase.io.read(wbm, ":100")
    print(len({z for atoms in structures for z in atoms.numbers}), "elements")
    for name in MODELS:
        args = ["evaluate", saved(structures), "-o", scratch("out.extxyz"), "--overwrite"]
        summary = [command(*args, "--model", f"{folder}/{name}.model") for _ in range(2)][-1]
        check(f"{name}, seconds for the whole command", summary["wall"], most=5)
        check(f"{name}, peak MB", summary["peak"], most=1000)


if __name__ == "__main__":
    main([engines, torchsim, start], __doc__)
