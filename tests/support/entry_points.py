"""A small job through each entry point. It takes a device's name, and returns its results as arrays."""

import ase.build
import numpy as np
import torch
from ase.constraints import FixAtoms, FixCom

import cellsmith

from .bands import adatom, morse, vacancy
from .structures import crystals

LABELS = np.random.default_rng(0).integers(2, size=(12, 10))
PHASES = {0: "E=1,nu=0.3", 1: "E=30,nu=0.1"}
TARGET = "K=0.1,G=0.05"
SHORT = {"max_evaluations": 2, "attempts": 1}


def numbers(results):
    return [x for atoms in results for x in (atoms.positions, atoms.cell.array, *atoms.calc.results.values())]


def held():
    structures = crystals(3)
    structures[1].set_constraint(FixAtoms([0]))
    structures[2].set_constraint(FixCom())
    return structures


def relaxed_with(optimizer):
    def job(device):
        morse = cellsmith.Morse(r0=2.4, device=device)
        return numbers(cellsmith.relax(held(), morse, optimizer=optimizer, steps=4, pressure_gpa=1))

    return job


def simulated(**options):
    def job(device):
        alloy = ase.build.bulk("Cu", cubic=True) * (1, 1, 2)
        alloy.symbols[:3] = "Ni"
        alloy.rattle(0.05)
        morse = cellsmith.Morse(r0=2.4, device=device)
        runs = cellsmith.md([alloy, alloy * (1, 2, 1)], morse, steps=12, every=3, **options)
        return [*numbers(run.atoms for run in runs), *(column for run in runs for column in run.log.values())]

    return job


def searched(device):
    morse = cellsmith.Morse(r0=2.4, device=device)
    return numbers(
        cellsmith.relax([ase.build.bulk("Cu", "sc", a=2.3), *held()], morse, minimum=True, steps=20)
    )


def vibrated(device):
    structures = [ase.build.bulk("MgO", "rocksalt", a=4.25), ase.build.molecule("H2O")]
    crystal, water = cellsmith.phonons(structures, device=device)
    return [crystal.phonopy.force_constants, water.frequencies_thz]


def banded(device):
    bands = cellsmith.neb([vacancy(seed=0), adatom()], morse(device), images=3)
    return [*numbers(image for band in bands for image in band.images), [band.force_calls for band in bands]]


def calculated(device):
    calculator = cellsmith.Calculator(device=device)
    return [
        calculator.get_property(name, atoms) for atoms in crystals(3)[::-1] for name in ("forces", "energies")
    ]


class Bowl(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def forward(self, structures):
        energy = structures.cells.new_zeros(len(structures.cells))
        energy.index_add_(0, structures.structure, structures.positions.square().sum(1))
        return {"energy": energy, "forces": -2 * structures.positions}


def homogenized(**options):
    def job(device):
        result = cellsmith.homogenize(LABELS, PHASES, device=device, **options)
        return [result.tensor, *result.fields.values()]

    return job


def designed(**options):
    def job(device):
        result = cellsmith.design((16, 16), device=device, **SHORT, **options)
        return [result.tensor, result.density]

    return job


def differentiated(device):
    problem = cellsmith.DesignProblem((12, 10), TARGET, device=device)
    density = torch.from_numpy(np.random.default_rng(0).uniform(0.2, 0.8, (12, 10)))
    return [x.numpy() for x in (*problem.value_and_gradient(density), problem.hessian_product(density))]


JOBS = {
    "relax": lambda device: numbers(cellsmith.relax(crystals(3), device=device)),
    "symmetry": lambda device: numbers(cellsmith.relax(crystals(1), device=device, keep_symmetry=True)),
    **{name: relaxed_with(name) for name in ("precon", "lbfgs", "fire", "fire-vv")},
    "evaluate": lambda device: numbers(cellsmith.evaluate(crystals(3), device=device)),
    "elastic": lambda device: [cellsmith.elastic(ase.build.bulk("Cu"), device=device)[0].stiffness],
    "md": lambda device: numbers(run.atoms for run in cellsmith.md(crystals(2), steps=3, device=device)),
    "npt": simulated(ensemble="npt", thermostat="csvr", temperature_k=[300, 600]),
    "swaps": simulated(thermostat="nose-hoover", swap="Cu:Ni", swap_every=2),
    "minimum": searched,
    "phonons": vibrated,
    "neb": banded,
    "calculator": calculated,
    "outside model": lambda device: numbers(
        cellsmith.relax(crystals(2), Bowl(device), steps=2, cell="fixed")
    ),
    "multigrid": homogenized(load="xx"),
    "fft": homogenized(preconditioner="fft"),
    "mirror": homogenized(boundary="mirror", load="xy"),
    "mirror by fft": homogenized(boundary="mirror", preconditioner="fft"),
    "refine": homogenized(refine=2, load="xx"),
    "design": designed(target=TARGET, frames=2),
    "maximize": designed(maximize="bulk", volume=0.5, symmetry="mirror"),
    "objective": designed(objective=lambda c: ((c - 0.1 * torch.eye(3)) ** 2).sum(), volume=0.5),
    "phase field": designed(target=TARGET, phase_field=1),
    "newton": designed(target=TARGET, phase_field=1, optimizer="newton"),
    "problem": differentiated,
}
