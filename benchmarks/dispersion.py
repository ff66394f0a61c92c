"""D3's accuracy and speed. docs/dispersion.md holds the results.

python benchmarks/dispersion.py accuracy WBM HARD    against dftd3
python benchmarks/dispersion.py speed WBM PYTHON     on one core, and against turbomace
python benchmarks/dispersion.py solids               graphite and adamantane, with and without it
"""

import itertools
import sys
from pathlib import Path

import ase.io
import numpy as np
import torch
from ase import Atoms
from ase.build import bcc110, bulk, fcc111
from ase.collections import g2, s22
from measuring import check, fastest, main, peer, saved

import cellsmith
from cellsmith.atoms.driver.runner import Runner
from cellsmith.atoms.driver.single_point import SinglePoint
from cellsmith.core.timers import Timers

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.dispersion import Reference, graphite, uneven

UNITS = ("eV/atom", "eV/A", "eV/A^3")
PERIODIC_TARGETS = (3e-4, 1e-3, 2e-5)


def largest_errors(structures):
    errors = []
    for ours in cellsmith.evaluate(structures, cellsmith.D3("pbe", device="cpu")):
        theirs = Reference()
        theirs.calculate(ours)
        gaps = [np.abs(ours.calc.results[name] - value).max() for name, value in theirs.results.items()]
        errors.append(np.array(gaps) / [len(ours), 1, 1])
    return np.max(errors, axis=0)


def heavy_slabs():
    """The hardest for the tail: the densest and most polarizable metals."""
    makers = [(fcc111, "Pt"), (fcc111, "Ir"), (bcc110, "W")]
    cases = itertools.product(makers, (3, 5, 12), (15, 25, 45))
    return [make(metal, (1, 1, n), vacuum=gap / 2, periodic=True) for (make, metal), n, gap in cases]


def accuracy(wbm, hard):
    for path in (wbm, hard):
        errors = largest_errors(ase.io.read(path, ":"))
        for unit, error, target in zip(UNITS, errors, PERIODIC_TARGETS, strict=True):
            check(f"{Path(path).name}, {unit}", error, most=target)
    errors = largest_errors([*g2, *s22])
    check(f"molecules (forces {errors[1]:.1e}), eV/atom", errors[0], most=1e-6)
    for name, structures in (("uneven", list(uneven().values())), ("heavy slabs", heavy_slabs())):
        pairs = zip(largest_errors(structures), UNITS, strict=True)
        print(f"{name}:", ", ".join(f"{error:.1e} {unit}" for error, unit in pairs))


def cost(structures, name):
    """Microseconds an atom that the term adds to a force call, and the forces."""
    d3 = cellsmith.D3("pbe", device="cpu")
    scale = 1e6 / sum(map(len, structures))
    whole, results = fastest(lambda: cellsmith.evaluate(structures, d3))
    seconds = []
    for _ in range(3):
        timers = Timers()
        list(Runner(d3, SinglePoint(), timers=timers).stream(enumerate(structures)))
        seconds.append(timers.seconds()["model"])
    check(f"{name} ({scale * whole:.1f} through evaluate), us an atom", scale * min(seconds), most=20)
    return scale * min(seconds), np.concatenate([result.get_forces() for result in results])


def speed(wbm, python):
    torch.set_num_threads(1)
    crystals = ase.io.read(wbm, ":")
    ours, forces = cost(crystals, "WBM")
    run = peer(python, "turbomace_d3", path=saved(crystals))
    theirs = 1e6 * run["seconds"] / len(forces)
    gap = np.abs(run["forces"] - forces).max()
    print(f"turbomace {run['version']}: {theirs:.1f} us an atom; forces differ by {gap:.0e} eV/A")
    check("speed over turbomace", theirs / ours, least=5)
    for repeats in ((6, 6, 7), (14, 14, 13)):
        magnesia = bulk("MgO", "rocksalt", a=4.21, cubic=True) * repeats
        magnesia.rattle(0.05)
        cost([magnesia], f"{len(magnesia):,} atoms of MgO")


def adamantane():
    """Its ordered tetragonal phase, with ideal molecules."""
    corners = np.array([(1, 1, 1), (1, -1, -1), (-1, 1, -1), (-1, -1, 1)]) / 3**0.5
    bridgeheads = 1.54 * corners
    pairs = list(itertools.combinations(range(4), 2))
    bridges = [bridgeheads[i] + bridgeheads[j] for i, j in pairs]
    hydrogens = list(bridgeheads + 1.1 * corners)
    for bridge, pair in zip(bridges, pairs, strict=True):
        hydrogens += [bridge - 1.1 * corners[n] for n in range(4) if n not in pair]
    first = Atoms("C10H16", [*bridgeheads, *bridges, *hydrogens], cell=[6.60, 6.60, 8.81], pbc=True)
    first.rotate(45 + 9, "z")
    second = first.copy()
    second.positions = first.positions * [1, -1, -1] + first.cell.lengths() / 2
    return first + second


def solids():
    for d3, fmax in itertools.product((None, "pbe"), (0.05, 0.002)):
        layers, cages = cellsmith.relax([graphite(), adamantane()], d3=d3, fmax=fmax)
        c = layers.cell.lengths()[2]
        print(f"d3={d3}, fmax={fmax}: graphite's c {c:.2f} A, adamantane {cages.get_volume() / 2:.0f} A^3")
        for atoms in (layers, cages):
            print("   ", *(atoms.info[key] for key in ("status", "force_calls", "cell_relaxed")))
        if d3:
            check("graphite's c, from 6.7 A", abs(c / 6.7 - 1), most=0.05)


if __name__ == "__main__":
    main([accuracy, speed, solids], __doc__)
