"""The models side by side, and against their own packages. docs/models.md holds the results.

python benchmarks/models.py table WBM MODULI MODEL[:HEAD]...   speed on one core, and moduli against DFT
python benchmarks/models.py nequix WBM MODEL PYTHON ANSWERS    accuracy and speed against Nequix's calculator
python benchmarks/models.py sevennets WBM                      MF-ompa, OMat and Omni with random weights

PYTHON has `nequix`. Its answers take minutes, so they are kept in ANSWERS (.npz), and read from there.
"""

import os
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import ase.io
import numpy as np
import torch
from measuring import check, fastest, main, scratch

import cellsmith

TOLERANCES = {"energy": 1e-5, "forces": 2e-4, "stress": 2e-5}  # eV/atom, eV/A, eV/A^3
TIMED = 8  # crystals for Nequix's calculator, which compiles for 10 s for each


def on_one_core():
    """Child processes too: JAX has no setting for its threads."""
    torch.set_num_threads(1)
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def microseconds(model, structures):
    """An atom, through `evaluate`."""
    seconds, _ = fastest(lambda: cellsmith.evaluate(structures, model))
    return 1e6 * seconds / sum(map(len, structures))


def table(wbm, moduli, *models):
    on_one_core()
    crystals = ase.io.read(wbm, ":")
    binaries = ase.io.read(moduli, ":")
    dft = np.array([[atoms.info["dft_K_vrh_GPa"], atoms.info["dft_G_vrh_GPa"]] for atoms in binaries])
    print("| Model | µs an atom | Error of K | Error of G |\n|---|--:|--:|--:|")
    for given in models:
        name, _, head = given.partition(":")
        model = cellsmith.load_model(name, "cpu", head=head or None)
        results = cellsmith.elastic(binaries, model)
        found = np.array([[result.bulk_modulus["hill"], result.shear_modulus["hill"]] for result in results])
        bulk, shear = np.abs(found / dft - 1).mean(axis=0)
        print(f"| {Path(given).name} | {microseconds(model, crystals):.0f} | {bulk:.1%} | {shear:.1%} |")


def compare(title, results, theirs):
    """`theirs` has each property of all structures in one flat array."""
    for key, most in TOLERANCES.items():
        errors = np.abs(
            np.concatenate([np.ravel(atoms.calc.results[key]) for atoms in results]) - theirs[key]
        )
        if key == "energy":
            errors /= [len(atoms) for atoms in results]
        check(f"{title}, largest error of {key}", errors.max(), most=most)


def nequix(wbm, file, python, answers):
    peer = [python, Path(__file__).with_name("models_nequix.py")]
    if not os.path.exists(answers):
        subprocess.run([*peer, "answers", file, wbm, answers], check=True)
    model = cellsmith.load_model(file, "cpu")
    crystals = ase.io.read(wbm, ":")
    compare(model.name, cellsmith.evaluate(crystals, model), np.load(answers))
    on_one_core()
    few = crystals[:TIMED]
    count = sum(map(len, few))
    theirs = 1e6 * float(subprocess.check_output([*peer, "speed", file, wbm, str(TIMED)])) / count
    calculator = cellsmith.Calculator(model)
    singly = 1e6 * sum(fastest(partial(calculator.calculate, atoms), 5)[0] for atoms in few) / count
    batched = microseconds(model, few)
    print(f"us an atom: Nequix's calculator {theirs:.0f}, ours {singly:.0f}, and in a batch {batched:.0f}")
    check("speed of our calculator over Nequix's", theirs / singly, least=40)
    check("speed of a batch over Nequix's calculator", theirs / batched, least=40)


def sevennets(wbm):
    sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
    warnings.simplefilter("ignore")  # sevenn warns that it has no GPU
    from make_sevennet import newer_sevennet
    from sevenn.calculator import SevenNetCalculator

    on_one_core()
    crystals = ase.io.read(wbm, ":100")
    few = crystals[:10]
    for name, head in {"sevennet-mf-ompa": "mpa", "sevennet-omat": None, "sevennet-omni": "odac23"}.items():
        path = newer_sevennet(scratch(f"{name}.pth"), name)
        calculator = SevenNetCalculator(str(path), device="cpu", modal=head)
        theirs = {key: [] for key in TOLERANCES}
        for atoms in few:
            for key, values in theirs.items():
                values.extend(np.ravel(calculator.get_property(key, atoms)))
        model = cellsmith.load_model(path, "cpu", head=head)
        compare(name, cellsmith.evaluate(few, model), theirs)
        print(
            f"  a file of {path.stat().st_size / 1e6:.1f} MB, {microseconds(model, crystals):.0f} us an atom"
        )


if __name__ == "__main__":
    main([table, nequix, sevennets], __doc__)
