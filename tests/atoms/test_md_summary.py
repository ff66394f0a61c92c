"""Means, errors, diffusion and radial distributions, on series whose answers are known and on whole runs."""

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk
from scipy.signal import lfilter

import cellsmith
from cellsmith.atoms.md import diffusion, history, radial
from cellsmith.atoms.md.averages import Estimate, block_error, has_trend
from cellsmith.cli.md import estimate_text

SAMPLES = 101
INTERVAL_FS = 100.0


def correlated(rng, memory):
    """Of variance 1, whose mean over n has the variance (1 + memory) / (1 - memory) / n."""
    return lfilter([np.sqrt(1 - memory**2)], [1, -memory], rng.normal(size=300))[-100:]


@pytest.mark.parametrize("memory", [0, 0.7])
def test_the_error_of_a_mean_allows_for_correlation(memory):
    rng = np.random.default_rng(0)
    series = [correlated(rng, memory) for _ in range(100)]
    exact = np.sqrt((1 + memory) / (1 - memory) / 100)
    assert np.mean([block_error(each) for each in series]) == pytest.approx(exact, rel=0.15)
    assert sum(map(has_trend, series)) <= 4
    assert sum(has_trend(each + np.linspace(0, 25 * exact, 100)) for each in series) >= 90


def test_a_constant_has_no_trend_and_three_values_have_no_error():
    assert not has_trend(np.full(50, 428.7)) and block_error(np.arange(3.0)) is None


def samples_of(positions, cells=None):
    kind = [("time_fs", float), ("cell", float, (3, 3)), ("positions", np.float32, positions.shape[1:])]
    samples = np.zeros(len(positions), kind)
    samples["time_fs"] = INTERVAL_FS * np.arange(len(positions))
    samples["cell"] = 20 * np.eye(3) if cells is None else cells
    samples["positions"] = positions
    return samples


def walks(rng, atoms, cm2_s):
    return rng.normal(0, np.sqrt(2 * 10 * cm2_s * INTERVAL_FS), (SAMPLES, atoms, 3)).cumsum(axis=0)


def coefficients(positions, symbols, cells=None):
    paths = diffusion.paths_of(samples_of(positions, cells), Atoms(symbols))
    return {name: diffusion.coefficient(moved, INTERVAL_FS) for name, moved in paths.displacements.items()}


def test_ions_in_a_recoiling_lattice_give_their_coefficient_within_its_error():
    rng = np.random.default_rng(0)
    found = []
    for _ in range(40):
        positions = np.concatenate([walks(rng, 16, 1e-3), np.zeros((SAMPLES, 16, 3))], axis=1)
        positions += rng.normal(0, 0.2, positions.shape)
        positions -= positions.mean(axis=1, keepdims=True)
        each = coefficients(positions, "Na16Mg16")
        assert each["Mg"] is None
        found += filter(None, [each["Na"]])
    values = np.array([each.value for each in found])
    assert len(found) >= 36 and values.mean() == pytest.approx(1e-3, rel=0.04)
    assert 0.7 < np.mean([each.error for each in found]) / values.std() < 1.6


def test_drift_and_a_barostats_scaling_are_no_diffusion():
    rng = np.random.default_rng(1)
    positions = walks(rng, 200, 5e-5) + rng.uniform(0, 500, (200, 3))
    plain = coefficients(positions, "Ar200")["Ar"]
    scales = 1 + 0.02 * np.sin(np.arange(SAMPLES) * 0.3)[:, None, None]
    drifting = positions + np.arange(SAMPLES)[:, None, None]
    disturbed = coefficients(drifting * scales, "Ar200", 20 * np.eye(3) * scales)["Ar"]
    assert disturbed.value == pytest.approx(plain.value, rel=0.01)
    assert plain.value == pytest.approx(5e-5, abs=3 * plain.error)


def test_fixed_atoms_are_left_out():
    positions = walks(np.random.default_rng(2), 200, 5e-5)
    positions[:, :100] = 0
    assert coefficients(positions, "Ar200")["Ar"].value == pytest.approx(5e-5, rel=0.1)


def test_free_flight_a_cage_and_a_few_hops_give_no_coefficient():
    rng = np.random.default_rng(3)
    flight = np.arange(SAMPLES)[:, None, None] * rng.normal(size=(100, 3))
    cage = lfilter([0.6], [1, -0.9], rng.normal(size=(SAMPLES, 100, 3)), axis=0)
    hops = rng.normal(0, 0.1, flight.shape)
    hops[50:, :3] += 1.5
    assert [coefficients(each, "Ar100")["Ar"] for each in (flight, cage, hops)] == [None] * 3


def test_mean_squares_are_those_of_the_definition():
    moved = walks(np.random.default_rng(4), 5, 1e-4)
    expected = [np.square(moved[lag:] - moved[: SAMPLES - lag]).sum(axis=2).mean() for lag in range(SAMPLES)]
    np.testing.assert_allclose(diffusion.mean_squares(moved), expected, atol=1e-10)


def test_a_radial_distribution_is_one_in_a_gas_and_counts_a_crystals_neighbours():
    rng = np.random.default_rng(5)
    gas = Atoms("Ne200Ar100", cell=[20] * 3, pbc=True)
    for curve in radial.distributions(samples_of(rng.uniform(-40, 40, (20, 300, 3))), gas).values():
        assert curve[radial.RADII > 3].mean() == pytest.approx(1, abs=0.04)
    salt = bulk("NaCl", "rocksalt", a=5.6) * (2, 2, 3)
    curves = radial.distributions(samples_of(salt.positions[None], salt.cell.array), salt)
    within = (radial.RADII < 4.2) * radial.SHELLS * 12 / salt.get_volume()
    assert {name: round(curve @ within, 6) for name, curve in curves.items()} == {
        "Na-Na": 12,
        "Na-Cl": 6,
        "Cl-Cl": 12,
    }


def test_an_atoms_own_images_are_its_neighbours():
    metal = bulk("Cu")
    curve = radial.distributions(samples_of(metal.positions[None], metal.cell.array), metal)["Cu-Cu"]
    neighbours = curve * radial.SHELLS / metal.get_volume()
    assert neighbours[neighbours > 0][:3] == pytest.approx([12, 6, 24])


ARGON = cellsmith.LennardJones(epsilon=0.0103, sigma=3.4, device="cpu")


def test_the_summary_is_of_every_step_after_the_first_fifth_whatever_is_logged(monkeypatch):
    monkeypatch.setattr(history, "MOST_INTERVALS", 8)
    crystal = bulk("Ar", cubic=True) * (2, 1, 1)
    options = {"steps": 203, "temperature_k": 30, "ensemble": "npt", "timestep_fs": 10}
    (run,) = cellsmith.md(crystal, ARGON, every=1, **options)
    means = run.summary.means
    for name in ("potential_energy", "kinetic_energy", "temperature_k", "volume", "pressure_gpa"):
        assert means[name].value == pytest.approx(run.log[name][41:].mean())
    assert means["density_g_cm3"].value == pytest.approx(8 * 39.948 * 1.66054 / means["volume"].value)
    steps = [40, 80, 120, 160, 200, 203]
    slope = np.polyfit(run.log["time_fs"][steps] / 1000, 1000 * run.log["conserved_energy"][steps] / 8, 1)[0]
    assert run.summary.drift_mev_atom_ps == pytest.approx(slope)
    assert "too short for a diffusion coefficient of Ar" in run.summary.notes
    assert cellsmith.md(crystal, ARGON, every=77, **options)[0].summary == run.summary


CUBE = bulk("Ar", cubic=True)
DRIFTING = Atoms(CUBE * 2, momenta=[(1, 0, 0)] * 32)


@pytest.mark.parametrize(
    ("words", "doubtful", "options"),
    [
        ("only 5.3 A away; make a supercell", CUBE * (1, 2, 2), {}),
        ("its temperature is not at the target", DRIFTING, {"thermostat": "nose-hoover"}),
        ("the temperature that was given had no effect", DRIFTING, {"ensemble": "nve"}),
        ("only those that the mask frees", CUBE * 2, {"ensemble": "npt", "strain_mask": (0, 0, 1, 0, 0, 0)}),
        (
            "no swap was tried of Ar:Xe",
            Atoms("KrAr31", DRIFTING.positions, cell=DRIFTING.cell, pbc=True),
            {"swap": ["Ar:Kr", "Ar:Xe"]},
        ),
    ],
)
def test_what_would_mislead_is_noted(words, doubtful, options):
    def notes(atoms, **given):
        return " ".join(cellsmith.md(atoms, ARGON, steps=300, temperature_k=30, **given)[0].summary.notes)

    assert words in notes(doubtful, **options) and words not in notes(CUBE * 2)


def test_what_is_constant_has_no_error():
    means = cellsmith.md(bulk("Ar", a=5.3), ARGON, steps=200)[0].summary.means
    assert means["volume"].error == means["density_g_cm3"].error == 0 < means["temperature_k"].error


def test_an_ideal_gas_diffuses_as_einstein_says_and_the_friction_is_named():
    gas = Atoms("Ar200", np.random.default_rng(6).uniform(0, 900, (200, 3)), cell=[900] * 3, pbc=True)
    ideal = cellsmith.LennardJones(epsilon=1e-12, sigma=0.5, device="cpu")
    (run,) = cellsmith.md(gas, ideal, steps=1200, timestep_fs=20, thermostat_time_fs=200)
    exact = 0.1 * units.kB * 300 * 200 * units.fs**2 / 39.948
    found = run.summary.diffusion_cm2_s["Ar"]
    assert found.value == pytest.approx(exact, abs=3 * found.error) and found.error < 0.05 * exact
    assert "friction lowers the diffusion of Ar" in run.summary.notes[-1]


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        (299.537, 1.234, "299.5 +- 1.2"),
        (-223.59, 0.0996, "-223.59 +- 0.10"),
        (8.433e-5, 1.21e-5, "(8.4 +- 1.2)e-5"),
        (12345.6, 432.1, "12346 +- 432"),
        (428.6875, 0.0, "428.688"),
        (0.0, 0.0, "0"),
        (1.5, None, "1.5"),
    ],
)
def test_a_value_is_printed_to_the_place_of_its_error(value, error, text):
    assert estimate_text(Estimate(value, error)) == text
