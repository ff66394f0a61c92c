"""Bands against ASE's and TorchSim's, with SevenNet-0, 5 images and 0.03 eV/A. Run it on one thread.

python neb.py calls HOPS FOLDER [OPTIMIZER...]   force calls and barriers; FOLDER keeps ASE's, which are slow
python neb.py torchsim HOPS PYTHON [BAND...]     time, against `run_neb` in that environment
python neb.py scaling                            time for an atom and a force call, as the cell grows
"""

import json
import time
import warnings
from pathlib import Path

import ase.io
import neb_cases
import numpy as np
from ase.geometry import find_mic
from measuring import check, fastest, main, peer, saved
from neb_ase import ase_band

import cellsmith

IMAGES = 5
FMAX = 0.03  # eV/A
TIGHT_FMAX = 0.006  # ASE runs on to this where its barrier differs, since a soft saddle is far from rest
MOST_GAP = 0.005  # eV
ENDS_FMAX = 0.005  # both sides get the same relaxed ends
SAME_SADDLE = 0.1  # A, between the distances of any two atoms, which no symmetry of the path changes
USUAL_OPTIMIZERS = ("FIRE", "LBFGS", "ODE")  # BFGS may be named too; its dense matrix takes long
MODEL = cellsmith.load_model("sevennet-0", device="cpu")
warnings.simplefilter("ignore", cellsmith.NotConverged)


def pairs_in(path):
    structures = ase.io.read(path, ":")
    return {pair[0].info["id"]: pair for pair in zip(structures[::2], structures[1::2], strict=True)}


def relaxed_pairs(cases, folder):
    path = folder / f"{cases.__name__}.traj"
    if not path.exists():
        ends = []
        for name, pair in cases().items():
            for atoms in cellsmith.relax(pair, MODEL, cell="fixed", fmax=ENDS_FMAX):
                atoms.info = {"id": name}
                ends.append(atoms.copy())
        ase.io.write(path, ends)
    return pairs_in(path)


def ase_bands(pairs, optimizer, folder):
    path = folder / f"{optimizer}.json"
    runs = json.loads(path.read_text()) if path.exists() else {}
    calculator = cellsmith.Calculator(MODEL)
    for name, pair in pairs.items():
        if name not in runs:
            runs[name] = ase_band(*pair, calculator, optimizer, IMAGES, FMAX)
            path.write_text(json.dumps(runs))
    return runs


def has_same_saddle(band, run):
    def distances(positions):
        vectors = (positions[:, None] - positions).reshape(-1, 3)
        return np.sort(find_mic(vectors, band.saddle.cell, band.saddle.pbc)[1])

    return np.abs(distances(band.saddle.positions) - distances(np.array(run["saddle"]))).max() < SAME_SADDLE


def barrier(run):
    return max(run["energies"]) - run["energies"][0]


def gap(band, run, pair, optimizer):
    """Between two barriers at the same saddle."""
    loose = abs(band.barrier - barrier(run))
    if loose <= MOST_GAP:
        return loose
    tight = ase_band(*pair, cellsmith.Calculator(MODEL), optimizer, IMAGES, TIGHT_FMAX)
    if not tight["converged"]:
        return loose
    print(f"  {optimizer} at {TIGHT_FMAX} eV/A: {barrier(tight):.4f} eV, and ours is {band.barrier:.4f}")
    return abs(band.barrier - barrier(tight))


def compare(title, pairs, bands, theirs):
    """Calls are compared on the bands that an optimizer converged, so its failures cost it nothing."""
    print(f"\n{title:30} barrier  calls " + "".join(f"{optimizer:>14}" for optimizer in theirs))
    gaps = []
    lacking = 0
    for name, band in bands.items():
        runs = [runs[name] for runs in theirs.values()]
        cells = []
        for optimizer, run in zip(theirs, runs, strict=True):
            is_same = run["converged"] and band.status == "converged" and has_same_saddle(band, run)
            gaps += [gap(band, run, pairs[name], optimizer)] if is_same else []
            cells.append(
                f"{barrier(run):.3f}{' ' if is_same else '*'}{run['calls']:4}" if run["converged"] else "-"
            )
        lacking += band.status != "converged" and any(run["converged"] for run in runs)
        remark = "" if band.status == "converged" else f"  {band.status}"
        print(
            f"{name:30} {band.barrier:7.3f} {band.force_calls:6} "
            + "".join(f"{c:>14}" for c in cells)
            + remark
        )
    print("* another saddle; - not converged")
    ratios = {}
    for optimizer, runs in theirs.items():
        done = [name for name in bands if runs[name]["converged"]]
        calls = np.array([(runs[name]["calls"], bands[name].force_calls) for name in done])
        ratios[optimizer] = calls[:, 0].sum() / calls[:, 1].sum()
        median = np.median(calls[:, 0] / calls[:, 1])
        print(f"{optimizer}: {len(done)} converged; calls {calls.sum(axis=0)}, median ratio {median:.2f}")
    check("bands that ASE converges and we do not", lacking, most=0)
    check("largest gap between barriers at the same saddle, meV", 1000 * max(gaps), most=1000 * MOST_GAP)
    check("calls of ASE's best optimizer over ours", min(ratios.values()), least=2.5)
    check("calls of FIRE over ours", ratios["FIRE"], least=4)


def references(hops, folder, *optimizers):
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    sets = {"hops": pairs_in(hops), "unseen": relaxed_pairs(neb_cases.unseen, folder)}
    every = sets["hops"] | sets["unseen"]
    return sets, {
        optimizer: ase_bands(every, optimizer, folder) for optimizer in optimizers or USUAL_OPTIMIZERS
    }


def calls(hops, folder, *optimizers):
    sets, theirs = references(hops, folder, *optimizers)
    for title, pairs in sets.items():
        bands = cellsmith.neb(pairs.values(), MODEL, images=IMAGES, fmax=FMAX)
        compare(title, pairs, dict(zip(pairs, bands, strict=True)), theirs)


def torchsim(hops, python, *names):
    """TorchSim keeps no FixAtoms here, so by default the bands are those in bulk that its FIRE converges."""
    pairs = [pairs_in(hops)[name] for name in names or ("Al", "Li2O", "HEA")]
    seconds, bands = fastest(lambda: cellsmith.neb(pairs, MODEL, images=IMAGES, fmax=FMAX))
    path = saved([atoms for pair in pairs for atoms in pair])
    theirs = peer(python, "torchsim", script="neb_torchsim.py", path=path, images=IMAGES, fmax=FMAX)
    count = sum(band.force_calls for band in bands)
    print(f"cellsmith: {seconds:.3f} s, {count} calls, barriers {np.round([b.barrier for b in bands], 3)}")
    print(f"TorchSim {theirs['version']}: {theirs['seconds']:.1f} s, {theirs['calls']} calls, ", end="")
    print(f"barriers {np.round(theirs['barriers'], 3)}")
    check("speed against run_neb", theirs["seconds"] / seconds, least=200)


def scaling():
    costs = []
    for repeat in (2, 3, 6):
        pair = cellsmith.relax(neb_cases.vacancy(neb_cases.cubic("Al", repeat=repeat)), MODEL, cell="fixed")
        if not costs:
            cellsmith.neb([pair], MODEL)  # compiles
        began = time.process_time()
        (band,) = cellsmith.neb([pair], MODEL)
        costs.append(1e6 * (time.process_time() - began) / (band.force_calls * len(pair[0])))
        print(f"{len(pair[0]):5} atoms: {band.barrier:.3f} eV, {band.force_calls} calls, {costs[-1]:.0f} us")
    check("time for an atom and a call, largest cell over smallest", costs[-1] / costs[0], most=1.5)


if __name__ == "__main__":
    main([calls, torchsim, scaling], __doc__)
