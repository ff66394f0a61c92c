"""The distributions that dynamics samples, against exact ones. benchmarks/md_ensembles.py has longer runs.

Each check pools independent runs, and allows four standard errors, which are taken from their scatter.
"""

import itertools

import numpy as np
import pytest
import torch
from ase import Atoms, constraints
from ase.build import fcc100
from ase.units import GPa, kB
from scipy import stats
from support.dynamics import MORSE, IdealGas, copper, morse, pooled, sample

import cellsmith
from cellsmith.potentials.adapters import adapt

THERMOSTATS = ["langevin", "csvr", "nose-hoover"]


def assert_mean(samples, expected, resolves, bias=0.0):
    """Of [runs, frames]. The check must be sharp enough to see a relative error of `resolves`."""
    means = samples.mean(axis=1)
    allowed = 4 * stats.sem(means) + bias * abs(expected)
    assert abs(means.mean() - expected) < allowed < resolves * abs(expected)


def small_systems():
    """With their degrees of freedom. So few show a miscount of one."""
    pinned = copper()
    pinned.set_constraint([constraints.FixAtoms([0]), constraints.FixedLine(1, (1, 2, 3))])
    flat = copper()
    flat.set_constraint(constraints.FixedPlane(range(4), (0, 0, 1)))
    centred = copper()
    centred.set_constraint([constraints.FixAtoms([0]), constraints.FixCom()])
    systems = [(copper(), 9), (pinned, 7), (flat, 6), (centred, 6)]
    for atoms, _ in systems:
        atoms.set_masses([40, 55, 70, 90])
    return systems


@pytest.mark.parametrize("thermostat", THERMOSTATS)
def test_the_kinetic_energy_has_the_canonical_mean_and_variance(thermostat):
    copies = 24
    systems = small_systems()
    structures = [atoms for atoms, _ in systems for _ in range(copies)]
    fields = ("kinetic_energy", "temperature_k")
    options = {"thermostat": thermostat, "thermostat_time_fs": 40, "timestep_fs": 4, "temperature_k": 500}
    runs = sample(structures, morse(), fields, every=10, steps=1200, **options)
    for n, (atoms, degrees) in enumerate(systems):
        own = runs[n * copies : (n + 1) * copies]
        kinetic = pooled(own, "kinetic_energy", 10) / (kB * 500)
        assert_mean(kinetic, degrees / 2, resolves=0.1, bias=0.01)  # Langevin's is (omega dt / 2)^2
        assert_mean((kinetic - degrees / 2) ** 2, degrees / 2, resolves=0.3)
        assert_mean(pooled(own, "temperature_k", 10), 500, resolves=0.1, bias=0.01)
        moved = own[0].atoms.positions.copy()
        for constraint in atoms.constraints[:1]:
            constraint.adjust_positions(atoms, moved)
        np.testing.assert_allclose(own[0].atoms.positions, moved, atol=1e-12)
    np.testing.assert_allclose(own[0].atoms.get_center_of_mass(), atoms.get_center_of_mass(), atol=1e-11)


@pytest.mark.parametrize("thermostat", THERMOSTATS)
def test_each_mode_of_a_cold_solid_or_molecule_holds_half_kt(thermostat):
    """A thermostat forces the kinetic energy on any count of degrees of freedom. This shows the count."""
    side = MORSE["r0"]
    triangle = Atoms("Cu3", [(0, 0, 0), (side, 0, 0), (side / 2, side * 0.75**0.5, 0)], masses=[40, 60, 90])
    systems = [*small_systems()[:2], (triangle, 3)]
    copies = 24
    structures = [atoms for atoms, _ in systems for _ in range(copies)]
    options = {"thermostat": thermostat, "thermostat_time_fs": 40, "timestep_fs": 4, "temperature_k": 5}
    runs = sample(structures, morse(), ["energy"], every=10, steps=1000, **options)
    for n, (_, modes) in enumerate(systems):
        energies = pooled(runs[n * copies : (n + 1) * copies], "energy", 0)
        assert_mean((energies[:, 20:] - energies[:, :1]) / (kB * 5), modes / 2, resolves=0.17, bias=0.01)


@pytest.mark.parametrize(("given", "time_fs"), [(None, 10_000), (500, 500)])
def test_langevin_s_friction_is_as_given_or_else_too_weak_to_slow_diffusion(given, time_fs):
    """In a gas, a momentum forgets its direction by friction alone."""
    options = {"timestep_fs": 10, "thermostat_time_fs": given, "steps": 160}
    (run,) = sample([copper(6)], IdealGas(), ["momenta"], every=20, **options)
    settled, last = run.series["momenta"][[6, 8]].reshape(2, -1)
    assert np.log(np.corrcoef(settled, last)[0, 1]) == pytest.approx(-400 / time_fs, rel=0.12)


def test_each_replica_follows_its_own_linear_ramp():
    options = {"temperature_k": [200, 1000], "ramp_to_k": 600, "thermostat_time_fs": 4, "steps": 100}
    runs = sample([copper(2)] * 20, IdealGas(), ["temperature_k"], every=25, **options)
    for replica, first in enumerate((200, 1000)):
        means = pooled(runs[replica::2], "temperature_k", 0).mean(axis=0)
        np.testing.assert_allclose(means, np.linspace(first, 600, 5), rtol=0.1)


@pytest.mark.parametrize(
    "options",
    [{}, {"thermostat": "csvr"}, {"strain_mask": (0, 0, 1, 0, 0, 0)}],
)
def test_the_volume_of_an_ideal_gas_has_its_gamma_distribution(options):
    """The weight is V^N exp(-P V / kT), so P V / kT has the mean and the variance N + 1."""
    gas = Atoms("Ar3", [(0, 0, 0), (6, 6, 6), (12, 12, 12)], cell=[18] * 3, pbc=True)
    copies = 100
    couplings = {"thermostat_time_fs": 20, "barostat_time_fs": 40, "timestep_fs": 1}
    options = options | couplings | {"ensemble": "npt", "pressure_gpa": [0.002, 0.005], "steps": 600}
    runs = sample([gas] * copies, IdealGas(), ("cell", "pressure_gpa"), every=40, **options)
    for replica, pressure in enumerate(options["pressure_gpa"]):
        reduced = np.linalg.det(pooled(runs[replica::2], "cell", 5)) * pressure * GPa / (kB * 300)
        assert_mean(reduced, 4, resolves=0.15)
        assert_mean((reduced - 4) ** 2, 4, resolves=0.35)
        assert_mean(pooled(runs[replica::2], "pressure_gpa", 5), pressure, resolves=0.2)


@pytest.mark.parametrize("mask", [None, (1, 1, 1, 1, 1, 1), (1, 0, 1, 0, 1, 0)])
def test_a_crystal_at_0_k_comes_to_the_cell_that_relax_finds(mask):
    atoms = copper()
    atoms.set_cell(atoms.cell @ [[1.02, 0.01, 0.02], [0.01, 0.99, 0], [0.02, 0, 1]], scale_atoms=True)
    options = {"pressure_gpa": 5, "strain_mask": mask}
    (relaxed,) = cellsmith.relax(atoms, morse(), fmax=1e-7, hydrostatic_strain=mask is None, **options)
    (run,) = sample(
        [atoms], morse(), steps=700, ensemble="npt", temperature_k=0, barostat_time_fs=40, **options
    )
    np.testing.assert_allclose(run.atoms.cell.cellpar(), relaxed.cell.cellpar(), atol=2e-3)


def test_the_fluctuations_of_a_small_crystal_give_its_elastic_constants():
    """With the default couplings. Springs between nearest neighbours make C11 = 2 C12 = 2 C44."""
    spring = 2 * MORSE["epsilon"] * (MORSE["rho0"] / MORSE["r0"]) ** 2
    atoms = copper()
    c44 = spring / atoms.cell[0, 0]
    options = {"ensemble": "npt", "barostat": "anisotropic", "temperature_k": 5, "timestep_fs": 5}
    runs = sample([atoms] * 100, morse(), ["cell"], every=100, steps=1500, **options)
    strains = pooled(runs, "cell", 5) / atoms.cell[0, 0] - np.eye(3)
    unit = kB * 5 / atoms.get_volume()
    assert_mean(np.trace(strains, axis1=2, axis2=3) ** 2, unit / (4 * c44 / 3), resolves=0.3)
    shears = (strains + strains.mT)[..., [0, 0, 1], [1, 2, 2]].reshape(len(runs), -1)
    assert_mean(shears**2, unit / c44, resolves=0.2)


def test_a_slab_is_strained_only_in_its_plane():
    slab = fcc100("Cu", (2, 2, 3), a=MORSE["r0"] * 2**0.5, vacuum=8, periodic=True)
    (run,) = sample([slab], morse(), steps=20, ensemble="npt")
    growth = run.atoms.cell.lengths() / slab.cell.lengths()
    assert growth[0] == pytest.approx(growth[1], abs=1e-12) != growth[2] == pytest.approx(1, abs=1e-12)


def ring_energies(numbers):
    """Of arrangements [..., sites]. Each site has a field of its own, and neighbours interact."""
    spins = (numbers - 11) / 8  # of lithium, sodium and potassium
    fields = 0.01 * np.arange(numbers.shape[-1])
    return (fields * spins + 0.02 * spins * np.roll(spins, 1, axis=-1)).sum(axis=-1)


def ring_model(structures):
    sizes = torch.bincount(structures.structure).tolist()
    each = zip(structures.positions[:, 0].split(sizes), structures.numbers.split(sizes), strict=True)
    energies = [ring_energies(numbers.numpy()[x.numpy().argsort()]) for x, numbers in each]
    return {"energy": torch.tensor(energies), "forces": torch.zeros_like(structures.positions)}


def ring(symbols):
    atoms = Atoms(symbols)
    atoms.positions[:, 0] = 3.0 * np.arange(len(atoms))
    return atoms


def test_swaps_visit_each_arrangement_by_its_boltzmann_weight():
    pinned = ring("NaLi2Na3")
    pinned.set_constraint(constraints.FixAtoms([0]))
    rings = [ring("LiNa2"), ring("Li2NaK"), pinned]
    copies = 10
    options = {"swap": ["Li:Na", "Na:K"], "swap_only": True, "temperature_k": 500, "steps": 600}
    runs = sample(rings * copies, adapt(ring_model), ("positions", "energy"), every=10, **options)
    for n, atoms in enumerate(rings):
        held = len(atoms.constraints)
        states = np.unique(
            [(*atoms.numbers[:held], *p) for p in itertools.permutations(atoms.numbers[held:])], axis=0
        )
        weights = np.exp(-ring_energies(states) / (kB * 500))
        own = runs[n :: len(rings)]
        visited = atoms.numbers[pooled(own, "positions", 1)[..., 0].argsort(axis=-1)]
        np.testing.assert_allclose(pooled(own, "energy", 1), ring_energies(visited), atol=1e-12)
        counts = (visited[:, :, None] == states).all(axis=-1).sum(axis=(0, 1))
        assert stats.chisquare(counts, counts.sum() * weights / weights.sum()).pvalue > 0.001
        assert counts.sum() == copies * 60


def test_the_acceptance_is_that_of_the_two_arrangements():
    """Each trial proposes the other one, so in the long run the rarer is left as often as it is reached."""
    pair = ring("LiNa")
    gap = abs(ring_energies(pair.numbers) - ring_energies(pair.numbers[::-1]))
    runs = sample([pair] * 20, adapt(ring_model), swap="Li:Na", swap_only=True, temperature_k=100, steps=200)
    accepted = np.array([[run.atoms.info["swap_acceptance"]] for run in runs])
    assert_mean(accepted, 2 / (1 + np.exp(gap / (kB * 100))), resolves=0.12)


def test_a_rejected_swap_leaves_the_dynamics_as_it_was():
    """At 0 K, with the heavy atom where it likes to be. Momenta are given, so the runs share their start."""
    atoms = ring("NaLi2")
    atoms.set_momenta([(0.1, 0.2, 0), (0, -0.2, 0.1), (-0.1, 0, -0.1)])
    options = {"temperature_k": 0, "steps": 10}
    (plain,) = sample([atoms], adapt(ring_model), **options)
    (tried,) = sample([atoms], adapt(ring_model), swap="Li:Na", swap_every=2, **options)
    assert tried.atoms.info["swap_acceptance"] == 0
    assert tried.atoms.info["force_calls"] == plain.atoms.info["force_calls"] + 5
    np.testing.assert_array_equal(tried.atoms.positions, plain.atoms.positions)
