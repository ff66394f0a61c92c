"""Phonons from structure to frequencies, against peers at the same supercells. Set OMP_NUM_THREADS=1.

python phonons.py sevenn STRUCTURES PYTHON [SLICE]             phonopy with the sevenn calculator
python phonons.py turbomace STRUCTURES PYTHON MODEL [SLICE]    TurboMACE's phonons
"""

import ase.io
import numpy as np
from measuring import check, main, peer, saved
from phonons_peers import timed

import cellsmith

PEERS = "phonons_peers.py"
SOME = "300:305"
EXACT_POINTS = (np.indices((2, 2, 2)).reshape(3, -1).T / 2).tolist()  # in a supercell of 2 x 2 x 2
POINTS = [*EXACT_POINTS, *np.random.default_rng(0).random((20, 3)).tolist()]


def warm(call):
    """The second call, when kernels and tables are there, as they are for the peers."""
    call()
    return timed(call)


def compare(seconds, ours, theirs):
    """Return the speed-up, and the largest difference in THz."""
    gaps = [np.abs(a - b).max() for a, b in zip(ours, theirs["frequencies"], strict=True)]
    print(f"{len(ours)} crystals: {seconds:.3f} s, and {theirs['seconds']:.2f} s in {theirs['version']}")
    print(f"the largest differences are {np.round(gaps, 4)} THz")
    return theirs["seconds"] / seconds, max(gaps)


def sevenn(path, python, part=SOME):
    """Where we enlarge a supercell, our time includes the smaller ones, and the peer runs only the last."""
    structures = ase.io.read(path, part)
    model = cellsmith.load_model(device="cpu")

    def run():
        found = [result.phonopy for result in cellsmith.phonons(structures, model)]
        return found, [phonopy.run_qpoints(POINTS).frequencies for phonopy in found]

    seconds, (found, ours) = warm(run)
    print("atoms x displacements:", *(f"{len(p.supercell)}x{len(p.displacements)}" for p in found))
    cells = {
        "supercells": [phonopy.supercell_matrix.tolist() for phonopy in found],
        "primitives": [phonopy.primitive_matrix.tolist() for phonopy in found],
    }
    theirs = peer(python, "sevenn", PEERS, path=saved(structures), points=POINTS, **cells)
    speed_up, gap = compare(seconds, ours, theirs)
    check("frequencies, THz from phonopy with sevenn", gap, most=0.02)
    check("speed over phonopy with sevenn", speed_up, least=50)


def turbomace(path, python, name, part=SOME):
    """Only our time includes the relaxation. The two interpolate differently, so points are exact."""
    import phonopy

    structures = ase.io.read(path, part)
    model = cellsmith.load_model(name, device="cpu")

    def run():
        results = cellsmith.phonons(structures, model, supercell=(2, 2, 2))
        for result in results:
            result.phonopy.run_qpoints(EXACT_POINTS)
        return results

    def in_given_cell(reduced):
        given = phonopy.Phonopy(reduced.unitcell, reduced.supercell_matrix, "P")
        given.dataset = reduced.dataset
        given.produce_force_constants()
        given.symmetrize_force_constants()
        return given.run_qpoints(EXACT_POINTS).frequencies

    seconds, results = warm(run)
    relaxed = saved([result.atoms for result in results])
    theirs = peer(
        python, "turbomace", PEERS, path=relaxed, model=name, supercell=(2, 2, 2), points=EXACT_POINTS
    )
    speed_up, _ = compare(seconds, [in_given_cell(result.phonopy) for result in results], theirs)
    check("speed over TurboMACE", speed_up, least=5)


if __name__ == "__main__":
    main([sevenn, turbomace], __doc__)
