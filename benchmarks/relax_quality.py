"""Accuracy and force calls, with SevenNet-0. docs/performance-relax.md holds the results.

python benchmarks/relax_quality.py accuracy FILE...   energy, forces and stress against sevenn's calculator
python benchmarks/relax_quality.py untuned WBM [NAME] force calls on the half that tuning did not see
python benchmarks/relax_quality.py holes WBM          failures among 5,000 slightly rattled copies
python benchmarks/relax_quality.py crystals WBM       force calls against ASE's optimizers, plain and rattled
python benchmarks/relax_quality.py kinds FILE         the same for each `kind` of a file of hard structures
python benchmarks/relax_quality.py moduli FILE        elastic moduli against ASE with sevenn, and DFT

ASE's optimizers get their forces from cellsmith's calculator, which `accuracy` holds to sevenn's.
"""

import warnings
from functools import cache

import ase.io
import numpy as np
from ase.filters import FrechetCellFilter
from ase.optimize import FIRE, LBFGS
from ase.units import GPa
from measuring import campaign, check, compare_energies, converged, energies, main

import cellsmith

MODEL = cellsmith.load_model()
warnings.filterwarnings("ignore", "logm result may be inaccurate")  # by 1e-12, at every step of ASE's filter


@cache
def sevenn():
    from sevenn.calculator import SevenNetCalculator

    return SevenNetCalculator("7net-0", device="cpu")


def attached(atoms, calculator):
    copy = atoms.copy()
    copy.calc = calculator
    return copy


def accuracy(*paths):
    for path in paths:
        errors = []
        for ours in (results := cellsmith.evaluate(path, MODEL)):
            theirs = attached(ours, sevenn())
            gaps = [
                ours.calc.results[key] - theirs.calc.get_property(key, theirs)
                for key in ("energy", "forces", "stress")
            ]
            errors.append([abs(gaps[0]) / len(ours), abs(gaps[1]).max(), abs(gaps[2]).max()])
        for name, column, most in zip(
            ("energy", "forces", "stress"), np.transpose(errors), (1e-5, 2e-4, 2e-5), strict=True
        ):
            check(f"{path}, largest error of {name}", column.max(), most=most)
            for n in np.flatnonzero(column > most):
                force = abs(results[n].get_forces()).max()
                print(f"  {results[n].info['id']}, forces of {force:.0f}; next: {np.sort(column)[-2]:.1e}")


def with_ase(optimizer, structures, ours, fmax):
    """Relax with the freedom that our results had."""
    calculator, results = cellsmith.Calculator(MODEL), []
    for start, result in zip(structures, ours, strict=True):
        atoms = attached(start, calculator)
        run = optimizer(FrechetCellFilter(atoms) if result.info["cell_relaxed"] else atoms, logfile=None)
        try:
            status = "converged" if run.run(fmax, 500) else "step_limit"
        except RuntimeError:  # the structure collapsed or flew apart
            status, atoms = "failed", start.copy()
        atoms.info |= {"status": status, "force_calls": run.nsteps + 1}
        results.append(atoms)
    return cellsmith.evaluate(results, MODEL), results


def calls(results):
    return np.array([atoms.info["force_calls"] for atoms in results])


def largest_force(atoms):
    rows = atoms.get_forces()
    if atoms.info["cell_relaxed"]:
        rows = np.vstack([rows, atoms.get_stress(voigt=False) * atoms.get_volume() / len(atoms)])
    return np.linalg.norm(rows, axis=1).max()


def compare(title, structures, fmax, targets, confirm=False):
    ours = cellsmith.relax(structures, MODEL, fmax=fmax)
    print(f"{title}: {calls(ours).mean():.2f} calls, {converged(ours)} of {len(ours)} converged")
    if confirm:
        done = [atoms for atoms in ours if atoms.info["status"] == "converged"]
        forces = np.array([largest_force(attached(atoms, sevenn())) for atoms in done])
        print(f"  sevenn confirms {(forces < fmax).sum()}; its largest force is {forces.max():.5f}")
    for optimizer, least in targets.items():
        ends, theirs = with_ase(optimizer, structures, ours, fmax)
        both = np.array(
            [a.info["status"] == b.info["status"] == "converged" for a, b in zip(ours, theirs, strict=True)]
        )
        print(
            f"  ASE {optimizer.__name__}: {calls(theirs).mean():.2f} calls, {converged(theirs)} converged.",
            "Ours end at",
            compare_energies(energies(ours)[both], energies(ends)[both]),
        )
        check(
            "  times fewer calls, where both converged",
            calls(theirs)[both].sum() / calls(ours)[both].sum(),
            least,
        )


def untuned(wbm, model=MODEL):
    structures = ase.io.read(wbm, ":")
    results = cellsmith.relax(structures[: len(structures) // 2], model)
    check("not converged", len(results) - converged(results), most=0)
    check("mean calls", calls(results).mean(), most=4.7)


def holes(wbm):
    results = cellsmith.relax(campaign(wbm, 5000), MODEL, cell="free")
    print(f"{calls(results).mean():.2f} calls, and {calls(results).max()} at most")
    print(f"the lowest energy is {np.nanmin(energies(results)) / 1000:.2f} eV/atom")
    check("not converged", len(results) - converged(results), most=0)


def crystals(wbm):
    structures, rng = ase.io.read(wbm, ":"), np.random.default_rng(1)
    compare("as given", structures, 0.05, {LBFGS: 2.5, FIRE: 4}, confirm=True)
    for atoms in structures:
        atoms.rattle(0.05, rng=rng)
    compare("rattled by 0.05 A, fmax 0.02", structures, 0.02, {LBFGS: 2})


def kinds(path):
    structures = ase.io.read(path, ":")
    for kind in dict.fromkeys(atoms.info["kind"] for atoms in structures):
        compare(
            kind,
            [atoms for atoms in structures if atoms.info["kind"] == kind],
            0.05,
            {LBFGS: 1.5},
            confirm=True,
        )


def serial_stiffness(relaxed, step=0.005):
    def stress(i, j, size):
        strain, atoms = np.eye(3), attached(relaxed, sevenn())
        strain[i, j] += size / 2
        strain[j, i] += size / 2
        atoms.set_cell(atoms.cell @ strain, scale_atoms=True)
        LBFGS(atoms, logfile=None).run(0.001, 200)
        return atoms.get_stress()

    pairs = [(0, 0), (1, 1), (2, 2), (1, 2), (0, 2), (0, 1)]
    slopes = np.array([stress(*pair, step) - stress(*pair, -step) for pair in pairs]) / (2 * step * GPa)
    return (slopes + slopes.T) / 2


def moduli(path):
    print(
        "| Crystal | K | K, DFT | G | G, DFT | Tensor against ASE with `sevenn` |\n|---|--:|--:|--:|--:|--:|"
    )
    gaps, structures = [], ase.io.read(path, ":")
    for start, result in zip(structures, cellsmith.elastic(structures, MODEL), strict=True):
        LBFGS(FrechetCellFilter(relaxed := attached(start, sevenn())), logfile=None).run(0.001, 500)
        serial, dft = serial_stiffness(relaxed), start.info
        gaps.append(np.linalg.norm(result.stiffness - serial) / np.linalg.norm(serial))
        print(
            f"| {start.get_chemical_formula('metal', empirical=True)}"
            f" | {result.bulk_modulus['hill']:.0f} | {dft['dft_K_vrh_GPa']:.0f}"
            f" | {result.shear_modulus['hill']:.0f} | {dft['dft_G_vrh_GPa']:.0f} | {gaps[-1]:.2%} |"
        )
    check("largest difference from ASE with sevenn", max(gaps), most=0.02)


if __name__ == "__main__":
    main([accuracy, untuned, holes, crystals, kinds, moduli], __doc__)
