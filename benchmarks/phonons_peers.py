"""The peers' side of phonons.py. It runs in the peer's own environment, without cellsmith.

python phonons_peers.py FUNCTION JSON    calls a function below, and prints its JSON result
"""

import json
import os
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms, units

THZ_AN_EV = 1e-12 * units._e / units._hplanck


def timed(call):
    """In the processor's seconds, which count any thread that phonopy starts."""
    start = time.process_time()
    result = call()
    return time.process_time() - start, result


def sevenn(path, supercells, primitives, points):
    """ASE relaxes with symmetry, and phonopy does the rest, with its own displacements and settings."""
    from ase.constraints import FixSymmetry
    from ase.filters import FrechetCellFilter
    from ase.optimize import BFGS
    from phonopy import Phonopy
    from phonopy.structure.atoms import PhonopyAtoms
    from sevenn.calculator import SevenNetCalculator

    calculator = SevenNetCalculator("7net-0", device="cpu")

    def forces(cell):
        return calculator.get_forces(Atoms(cell.numbers, cell.positions, cell=cell.cell, pbc=True))

    def frequencies(atoms, supercell, primitive):
        atoms.calc = calculator
        for _ in range(2):  # the second time, with any symmetry that it has gained
            atoms.set_constraint()
            atoms.set_constraint(FixSymmetry(atoms))
            BFGS(FrechetCellFilter(atoms), logfile=None).run(fmax=1e-4, steps=500)
        cell = PhonopyAtoms(
            numbers=atoms.numbers, cell=atoms.cell.array, positions=atoms.positions, masses=atoms.get_masses()
        )
        phonopy = Phonopy(cell, supercell, primitive)
        phonopy.generate_displacements(distance=0.01)
        origins = [phonopy.supercell.u2u_map[first] for first in phonopy.supercell.s2u_map]
        at_rest = atoms.get_forces(apply_constraint=False)[origins]  # as --fz, without its supercell's cost
        phonopy.forces = [forces(copy) - at_rest for copy in phonopy.supercells_with_displacements]
        phonopy.produce_force_constants(calculate_full_force_constants=False)
        phonopy.symmetrize_force_constants()
        return phonopy.run_qpoints(points).frequencies.tolist()

    structures = ase.io.read(path, ":")
    for atoms in structures[:3]:  # TorchScript tunes itself in the first calls
        calculator.get_forces(atoms.copy())
    seconds, found = timed(lambda: list(map(frequencies, structures, supercells, primitives)))
    return {"seconds": seconds, "frequencies": found, "version": version("sevenn")}


def turbomace(path, model, supercell, points):
    """It does not relax, so it gets relaxed crystals. Building its tables is not timed."""
    import turbomace as tm

    structures = ase.io.read(path, ":")
    elements = sorted({int(z) for atoms in structures for z in atoms.numbers})
    if not (exported := Path(model).with_suffix(".tmace")).exists():  # this takes minutes, so it is kept
        export = [Path(sys.executable).with_name("turbomace-export"), model, "-o", exported]
        os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
        subprocess.run(export, check=True, capture_output=True)
    engine = tm.load(exported, precision="fp32", elements=elements, spline_tol=1e-4, spline_mem_budget=2**33)
    tm.Phonons(engine, supercell=(1, 1, 1)).run(structures)

    def frequencies():
        results = tm.Phonons(engine, supercell=supercell).run(structures)
        return [(THZ_AN_EV * result.band_structure(np.array(points))).tolist() for result in results]

    seconds, found = timed(frequencies)
    return {"seconds": seconds, "frequencies": found, "version": version("turbomace")}


if __name__ == "__main__":
    print("\n" + json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
