"""What symmetry saves, with its search included. docs/symmetry.md holds the results. Run it on one thread.

python benchmarks/symmetry.py crystals WBM [MODEL]    the default relaxation, with and without
python benchmarks/symmetry.py vacancy [MODEL]         the same for a vacancy in 511 atoms of silicon
python benchmarks/symmetry.py none WBM [MODEL]        what the search costs where it finds nothing
python benchmarks/symmetry.py agreement WBM [MODEL]   the largest differences that it makes
"""

import time

import ase.io
import numpy as np
from ase.build import bulk
from measuring import atom_calls, campaign, check, compare_energies, energies, main

import cellsmith
from cellsmith.core.defaults import MODEL

BLOCK = 100  # crystals in one call, so that both sides see the same drift of a shared machine


def speedup(blocks, name, rounds, **options):
    """Relax each block with and without symmetry, in turns. The processor's least time for each counts."""
    model = cellsmith.load_model(name, "cpu")
    seconds = np.zeros((rounds, len(blocks), 2))
    results = {}
    for turn, block, off in np.ndindex(seconds.shape):
        start = time.process_time()
        results[block, off] = cellsmith.relax(blocks[block], model, symmetry=not off, **options)
        seconds[turn, block, off] = time.process_time() - start
    on, off = ([atoms for n in range(len(blocks)) for atoms in results[n, side]] for side in range(2))
    with_it, without = seconds.min(axis=0).sum(axis=0)
    print(f"with symmetry {with_it:.4f} s and {atom_calls(on)} calls of an atom;", end=" ")
    print(f"without {without:.4f} s and {atom_calls(off)};", compare_energies(energies(on), energies(off)))
    return without / with_it


def in_blocks(structures):
    return [structures[first : first + BLOCK] for first in range(0, len(structures), BLOCK)]


def crystals(wbm, name=MODEL, rounds=5):
    check("speed over that without", speedup(in_blocks(ase.io.read(wbm, ":")), name, int(rounds)), least=1.6)


def vacancy(name=MODEL, rounds=10):
    cell = (bulk("Si", a=5.46, cubic=True) * 4)[1:]
    check("speed over that without", speedup([[cell]], name, int(rounds), fmax=0.01), least=8)


def none(wbm, name=MODEL, rounds=10):
    """A cubic cell gives the search the most to try."""
    salt = bulk("MgO", "rocksalt", a=4.25, cubic=True)
    cases = {"rattled WBM crystals": list(campaign(wbm, BLOCK))}
    for repeat, count in ((1, BLOCK), (4, 1)):
        cases[f"rattled cubes of {8 * repeat**3} atoms"] = cubes = [salt * repeat for _ in range(count)]
        for seed, cube in enumerate(cubes):
            cube.rattle(0.03, seed=seed)
    for case, structures in cases.items():
        loss = 1 / speedup([structures], name, int(rounds), cell="fixed") - 1
        check(f"share of time lost on {case}", loss, most=0.05)


def agreement(wbm, name=MODEL):
    model = cellsmith.load_model(name, "cpu")
    pairs = list(zip(*(cellsmith.evaluate(wbm, model, symmetry=on) for on in (True, False)), strict=True))
    for key, most in (("energy", 1e-5), ("forces", 2e-4), ("stress", 2e-5)):
        gaps = [np.abs(a.calc.results[key] - b.calc.results[key]).max() for a, b in pairs]
        sizes = [len(a) if key == "energy" else 1 for a, _ in pairs]
        check(f"largest difference of the {key}", np.divide(gaps, sizes).max(), most=most)


if __name__ == "__main__":
    main([crystals, vacancy, none, agreement], __doc__)
