"""Long checks that dynamics is right. docs/performance-md.md holds the results.

python benchmarks/md_ensembles.py drift      Li2O at 1,400 K with SevenNet-0, in single precision
python benchmarks/md_ensembles.py kinetic    the kinetic energy, with and without constraints
python benchmarks/md_ensembles.py gas        the volume of an ideal gas
python benchmarks/md_ensembles.py density    liquid argon's, against ASE's barostat
python benchmarks/md_ensembles.py diffusion  liquid argon's, against ASE's velocity Verlet

Couplings are the defaults. An error is the standard one, from independent runs or from blocks.
"""

import numpy as np
import torch
from ase import Atoms, units
from ase.build import bulk
from ase.constraints import FixAtoms, FixedPlane
from ase.md.nose_hoover_chain import IsotropicMTKNPT
from ase.md.verlet import VelocityVerlet
from measuring import check, main
from scipy import stats

import cellsmith
from cellsmith.potentials.pairs import PairPotential

THERMOSTATS = ("langevin", "csvr", "nose-hoover")
MOST_ERRORS = 3.5  # standard errors, from what is expected
LIQUID_K = 94.4
LIQUID_GPA = 0.04
LIQUID_STEP_FS = 10
LIQUID_STEPS = 15_000
BLOCKS = 10


def estimate(values):
    return np.mean(values), stats.sem(values)


def compare(name, found, expected, expected_error=0.0):
    mean, error = found
    print(f"{name}: {mean:.4f} +- {error:.4f}, against {expected:.4f} +- {expected_error:.4f}")
    check("  errors apart", abs(mean - expected) / np.hypot(error, expected_error), most=MOST_ERRORS)


def at_mean_energy(run):
    """Its last structure, with momenta that give it the run's mean energy, and so its temperature."""
    means = run.summary.means
    kinetic = (
        means["kinetic_energy"].value + means["potential_energy"].value - run.atoms.get_potential_energy()
    )
    atoms = run.atoms.copy()
    atoms.set_momenta(atoms.get_momenta() * np.sqrt(kinetic / atoms.get_kinetic_energy()))
    return atoms


def drift():
    model = cellsmith.load_model("sevennet-0", "cpu", "single")
    crystal = bulk("OLi2", "fluorite", 4.7, cubic=True).repeat(2)
    (heated,) = cellsmith.md(crystal, model, steps=600, temperature_k=1400, thermostat="csvr", timestep_fs=2)
    hot = at_mean_energy(heated)
    (run,) = cellsmith.md(hot, model, steps=3000, ensemble="nve", every=1)
    energies = 1000 * run.log["conserved_energy"] / len(crystal)
    slope = np.polyfit(run.log["time_fs"] / 1000, energies, 1)[0]
    print(f"{run.log['time_fs'][-1]:.0f} fs at {run.log['temperature_k'].mean():.0f} K")
    check("drift, meV/atom/ps", abs(slope), most=0.02)
    spreads = []
    for timestep in (2, 1, 0.5):
        options = {"steps": round(100 / timestep), "every": round(2 / timestep), "timestep_fs": timestep}
        (run,) = cellsmith.md(hot, model, ensemble="nve", **options)
        spreads.append(1000 * run.log["conserved_energy"].std() / len(crystal))
    print("the energy's spread at 2, 1 and 0.5 fs:", *(f"{spread:.4f}" for spread in spreads), "meV/atom")
    check(
        "its order's distance from 2",
        np.abs(np.log2(np.divide(spreads[:-1], spreads[1:])) - 2).max(),
        most=0.1,
    )


def kinetic():
    free = bulk("Cu", a=3.6, cubic=True).repeat(2)
    held = free.copy()
    held.set_constraint([FixAtoms(range(8)), FixedPlane(range(8, 16), (1, 1, 0))])
    potential = cellsmith.Morse(0.34, 2.55, 4, 1.2, 1.38, device="cpu")
    for thermostat in THERMOSTATS:
        for atoms, degrees in ((free, 93), (held, 64)):
            options = {"thermostat": thermostat, "temperature_k": 600, "every": 25}
            runs = cellsmith.md([atoms] * 32, potential, steps=8000, **options)
            reduced = np.array([run.log["kinetic_energy"][40:] for run in runs]) / (units.kB * 600)
            half = degrees / 2
            name = f"{thermostat}, {degrees} degrees of freedom"
            compare(f"{name}, mean over the exact one", estimate(reduced.mean(axis=1) / half), 1)
            compare(f"{name}, variance", estimate(((reduced - half) ** 2).mean(axis=1) / half), 1)


class IdealGas(PairPotential):
    name = "ideal-gas"

    def pair(self, r):
        return torch.zeros_like(r), torch.zeros_like(r)


def gas():
    """P V / kT has the gamma distribution of shape N + 1."""
    potential = IdealGas(1.0, "cpu", "double", {})
    atoms = Atoms("Ar4", 6 * np.arange(12).reshape(4, 3), cell=[30] * 3, pbc=True)
    options = {"ensemble": "npt", "pressure_gpa": 0.001, "temperature_k": 300, "every": 1000}
    for name in THERMOSTATS:
        runs = cellsmith.md([atoms] * 200, potential, steps=12_000, thermostat=name, **options)
        reduced = np.array([run.log["volume"][3:] for run in runs]) * 0.001 * units.GPa / (units.kB * 300)
        compare(f"{name}, mean", estimate(reduced.mean(axis=1)), 5)
        compare(f"{name}, variance", estimate(((reduced - 5) ** 2).mean(axis=1)), 5)
        check("  Kolmogorov-Smirnov p", stats.kstest(reduced.ravel(), stats.gamma(5).cdf).pvalue, least=0.001)


def ase_series(dynamics, observe, every):
    """[blocks, frames, ...]"""
    frames = []
    dynamics.attach(lambda: frames.append(observe()), every)
    dynamics.run(LIQUID_STEPS)
    return np.array(np.split(np.array(frames[1:]), BLOCKS))


def liquid_argon():
    """108 atoms with their potential, and the options of a run. ASE's integrators get the same forces."""
    potential = cellsmith.LennardJones(120 * units.kB, 3.4, 8.5, device="cpu")
    crystal = bulk("Ar", a=5.78, cubic=True).repeat(3)
    options = {"temperature_k": LIQUID_K, "timestep_fs": LIQUID_STEP_FS, "steps": 1000}
    (melt,) = cellsmith.md(crystal, potential, **options | {"temperature_k": 300})
    (cooled,) = cellsmith.md(melt.atoms, potential, **options)
    return cooled.atoms, potential, options | {"steps": LIQUID_STEPS}


def density():
    start, potential, options = liquid_argon()
    atoms = start.copy()
    atoms.calc = cellsmith.Calculator(potential)
    couplings = {"tdamp": 400 * units.fs, "pdamp": 2000 * units.fs}
    piston = IsotropicMTKNPT(atoms, LIQUID_STEP_FS * units.fs, LIQUID_K, LIQUID_GPA * units.GPa, **couplings)
    mass = atoms.get_masses().sum() * units._amu * 1e27
    theirs = estimate(mass / ase_series(piston, atoms.get_volume, 5).mean(axis=1))
    options |= {"ensemble": "npt", "pressure_gpa": LIQUID_GPA}
    for thermostat in THERMOSTATS:
        (run,) = cellsmith.md(start, potential, thermostat=thermostat, **options)
        ours = run.summary.means["density_g_cm3"]
        compare(f"{thermostat}, g/cm3", (ours.value, ours.error), *theirs)


def diffusion():
    """ASE's is that of Newton's equations, at the canonical mean of the energy."""
    start, potential, options = liquid_argon()
    (canonical,) = cellsmith.md(start, potential, thermostat="csvr", **options)
    atoms = at_mean_energy(canonical)
    atoms.calc = cellsmith.Calculator(potential)
    paths = ase_series(VelocityVerlet(atoms, LIQUID_STEP_FS * units.fs), atoms.get_positions, 50)
    near, far = (np.square(paths[:, lag:] - paths[:, :-lag]).mean(axis=(1, 2, 3)) for lag in (4, 12))
    theirs = estimate(1e4 * (far - near) / (2 * 8 * 50 * LIQUID_STEP_FS))
    starts = [run.atoms for run in cellsmith.md([start] * 6, potential, **options | {"steps": 200})]
    for thermostat in THERMOSTATS:
        runs = cellsmith.md(starts, potential, thermostat=thermostat, **options | {"steps": 3000})
        found = [run.summary.diffusion_cm2_s["Ar"] for run in runs if run.summary.diffusion_cm2_s]
        values, errors = 1e5 * np.array([(each.value, each.error) for each in found]).T
        compare(f"{thermostat}, 1e-5 cm2/s", estimate(values), *theirs)
        print(
            f"  {len(found)} runs scatter by {values.std(ddof=1):.2f}, and each reports {errors.mean():.2f}"
        )


if __name__ == "__main__":
    main([drift, kinetic, gas, density, diffusion], __doc__)
