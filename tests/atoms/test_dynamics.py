"""Dynamics, run by run: against ASE's integrator, in any batch, and where it fails."""

import numpy as np
import pytest
import torch
from ase import Atoms, constraints, units
from ase.build import bulk, fcc100, molecule
from ase.calculators.emt import EMT
from ase.calculators.morse import MorsePotential
from ase.md.verlet import VelocityVerlet
from scipy import stats
from support.dynamics import MORSE, IdealGas, copper, morse, sample

import cellsmith
from cellsmith import InputError
from cellsmith.atoms.driver.runner import Runner
from cellsmith.atoms.dynamics.method import Dynamics
from cellsmith.atoms.dynamics.noise import Noise, Purpose, philox
from cellsmith.atoms.dynamics.settings import DynamicsSettings
from cellsmith.core.kernels import matrices
from cellsmith.core.kernels.launch import kernel
from cellsmith.potentials.adapters import adapt

EVERYTHING = {"ensemble": "npt", "barostat": "anisotropic", "swap": "Cu:Au", "swap_every": 3}


def warm(atoms, seed=0):
    """With momenta of about 600 K, whose sum is not zero."""
    rng = np.random.default_rng(seed)
    atoms.rattle(0.03, rng=rng)
    spread = np.sqrt(atoms.get_masses() * units.kB * 600)[:, None]
    atoms.set_momenta(spread * rng.standard_normal((len(atoms), 3)))
    return atoms


def assert_same(a, b):
    assert a.info["status"] == b.info["status"] == "finished"
    for ours, theirs in ((a.positions, b.positions), (a.get_momenta(), b.get_momenta()), (a.cell, b.cell)):
        np.testing.assert_array_equal(ours, theirs)


@kernel
def _words(k, out, inputs):
    words = matrices.load_vector(inputs, k.program, length=6)
    matrices.store(out, k.program, matrices.array(philox(list(words[:4]), list(words[4:]))))


def test_the_generator_gives_the_published_words():
    """The known answers of Random123."""
    of_pi = [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344, 0xA4093822, 0x299F31D0]
    out = torch.zeros(3, 4, dtype=torch.int64)
    _words(3, out, torch.tensor([[0] * 6, [0xFFFFFFFF] * 6, of_pi]))
    assert out.tolist() == [
        [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8],
        [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ]


@kernel
def _normals(k, out, keys, step):
    noise = Noise(k, keys, step, Purpose.FRICTION)
    matrices.store(out, k.program * k.lanes + k.lane, noise.normals(k.lane))


def test_normal_numbers_are_independent_between_axes_steps_and_keys():
    keys = torch.arange(4000)
    drawn = torch.zeros(2, 2000, 8, 3, dtype=torch.float64)
    for step in range(2):
        _normals(2000, drawn[step], keys, step, lanes=8)
    assert stats.kstest(drawn.ravel(), "norm").pvalue > 0.01
    streams = drawn.reshape(2, 1000, 2, 8, 3).permute(0, 2, 4, 1, 3).reshape(12, -1).numpy()
    for moments in (streams, streams**2):
        assert np.abs(np.corrcoef(moments) - np.eye(12)).max() < 4 / np.sqrt(streams.shape[1])


HELD = {
    "free": lambda: [],
    "atoms": lambda: [constraints.FixAtoms([0, 3])],
    "plane and line": lambda: [constraints.FixedPlane(1, (1, 1, 0)), constraints.FixedLine(2, (1, 2, 3))],
    "axes": lambda: [constraints.FixCartesian([0, 1], (True, False, True))],
    "centre": lambda: [constraints.FixCom()],
}


def assert_follows_ase(atoms, potential, calculator, steps, tolerance):
    fields = ("positions", "momenta", "energy", "kinetic_energy", "pressure_gpa")
    (run,) = sample([atoms], potential, fields, steps=steps, ensemble="nve", timestep_fs=2)
    atoms.calc = calculator
    verlet = VelocityVerlet(atoms, 2 * units.fs)
    for step in range(steps + 1):
        pressure = -atoms.get_stress(include_ideal_gas=True)[:3].mean() / units.GPa
        expected = (atoms.positions, atoms.get_momenta(), atoms.get_potential_energy())
        for name, value in zip(fields, (*expected, atoms.get_kinetic_energy(), pressure), strict=True):
            np.testing.assert_allclose(run.series[name][step], value, rtol=0, atol=tolerance, err_msg=name)
        verlet.run(1)
    np.testing.assert_array_equal(run.atoms.get_momenta(), run.series["momenta"][-1])
    assert run.atoms.info["force_calls"] == steps + 1


@pytest.mark.parametrize("held", HELD)
def test_nve_follows_ase_step_for_step(held):
    atoms = copper((2, 1, 1), gold=2)
    atoms.set_masses([*atoms.get_masses()[:-1], 11.0])
    atoms.set_constraint(HELD[held]())
    assert_follows_ase(warm(atoms), morse(), MorsePotential(**MORSE), steps=25, tolerance=1e-10)


def test_nve_follows_ase_with_an_outside_model():
    assert_follows_ase(warm(copper(gold=1)), adapt(EMT()), EMT(), steps=10, tolerance=1e-10)


def test_nve_follows_ase_with_sevennet(model64, sevenn):
    assert_follows_ase(warm(bulk("MgO", "rocksalt", 4.2)), model64, sevenn, steps=4, tolerance=2e-4)


def test_the_energy_error_falls_with_the_square_of_the_step():
    spreads = []
    for timestep in (4, 2, 1):
        options = {"ensemble": "nve", "timestep_fs": timestep, "steps": 200 // timestep}
        (run,) = sample([warm(copper((2, 1, 1)))], morse(), ["conserved_energy"], 4 // timestep, **options)
        spreads.append(run.series["conserved_energy"].std())
    np.testing.assert_allclose(np.divide(spreads[:-1], spreads[1:]), 4, rtol=0.03)


@pytest.mark.parametrize("thermostat", ["langevin", "csvr", "nose-hoover"])
def test_the_conserved_energy_allows_for_thermostat_barostat_and_swaps(thermostat):
    fields = ("conserved_energy", "energy", "kinetic_energy")
    atoms = warm(copper((2, 1, 1), gold=3))
    options = EVERYTHING | {"thermostat": thermostat, "pressure_gpa": 10, "temperature_k": 1500}
    (run,) = sample([atoms], morse(), fields, steps=200, timestep_fs=1, **options)
    total = run.series["energy"] + run.series["kinetic_energy"]
    assert np.ptp(run.series["conserved_energy"]) < 0.02 * np.ptp(total)


def test_an_outside_model_runs_as_the_same_potential_on_the_device():
    atoms = copper(gold=1)
    ours, theirs = (
        sample([atoms], potential, steps=12, **EVERYTHING)[0].atoms
        for potential in (morse(), adapt(MorsePotential(**MORSE)))
    )
    np.testing.assert_allclose(ours.positions, theirs.positions, atol=1e-9)
    np.testing.assert_allclose(ours.cell, theirs.cell, atol=1e-9)


@pytest.mark.parametrize("thermostat", ["langevin", "csvr", "nose-hoover"])
def test_a_run_is_the_same_alone_and_in_any_batch(thermostat):
    structures = [copper((3, 2, 1), gold=5), copper(gold=1), copper((2, 1, 1), gold=4)]
    structures[2].set_constraint(constraints.FixAtoms([0]))
    options = EVERYTHING | {"thermostat": thermostat, "steps": 20}
    together = sample(structures, morse(), temperature_k=[300, 900], **options)
    in_turns = sample(structures[::-1], morse(), batch_edges=900, temperature_k=[900, 300], **options)
    for ours, theirs in zip(together, in_turns[::-1], strict=True):
        assert_same(ours.atoms, theirs.atoms)
    assert_same(together[3].atoms, sample(structures[1:2], morse(), temperature_k=900, **options)[0].atoms)


def test_repeats_and_seeds_differ_but_a_file_s_rounding_does_not():
    atoms = warm(copper())
    runs = sample([atoms, atoms], morse(), steps=10, temperature_k=[300, 300])
    runs += sample([atoms], morse(), steps=10, seed=1)
    assert len({run.atoms.positions.tobytes() for run in runs}) == 5
    assert_same(runs[0].atoms, sample([atoms], morse(), steps=10)[0].atoms)
    atoms.positions = atoms.positions.round(8)
    (rounded,) = sample([atoms], morse(), steps=10)
    np.testing.assert_allclose(rounded.atoms.positions, runs[0].atoms.positions, atol=1e-7)


def test_a_step_that_is_sat_out_is_taken_once():
    """The slab's mean density makes its list too narrow at first. Alone, the crystal's is wide enough."""
    potential = cellsmith.Morse(**MORSE | {"rcut2": 2.2}, device="cpu")
    crystal = copper(gold=1)
    options = {"steps": 120, "pressure_gpa": 80, **EVERYTHING}
    (alone,) = sample([crystal], potential, **options)
    slab = fcc100("Cu", (1, 1, 2), a=2.9, vacuum=30)
    slab.numbers[0] = 79
    assert_same(alone.atoms, sample([slab, crystal], potential, **options)[1].atoms)


@pytest.mark.parametrize("turns", range(1, 8))
def test_a_run_goes_on_from_its_state_after_any_force_call(turns):
    method = Dynamics(DynamicsSettings(steps=8, thermostat="nose-hoover", ramp_to_k=900, **EVERYTHING))
    groups = [(0, [copper(gold=2)])]
    first = Runner(morse(), method)
    first.feed(groups)
    for _ in range(turns):
        first.turn()
    ((_, [resumed]),) = Runner(morse(), method).stream_groups(groups, first.checkpoint())
    ((_, [whole]),) = Runner(morse(), method).stream_groups(groups)
    assert_same(resumed, whole)


def test_momenta_are_kept_or_else_drawn_at_the_temperature():
    given = warm(copper(2))
    zeros = copper(2)
    zeros.set_momenta(np.zeros((32, 3)))
    kept, *drawn = sample([given, copper(2), zeros], morse(), steps=0, temperature_k=450)
    np.testing.assert_array_equal(kept.atoms.get_momenta(), given.get_momenta())
    for run in drawn:
        assert run.atoms.get_kinetic_energy() == pytest.approx(93 / 2 * units.kB * 450)
        assert np.abs(run.atoms.get_momenta().sum(axis=0)).max() < 1e-12
    (at_rest,) = sample([zeros], morse(), steps=0, ensemble="nve")
    assert not at_rest.atoms.get_momenta().any()


@pytest.mark.parametrize("thermostat", ["langevin", "csvr", "nose-hoover"])
def test_a_thermostat_brings_the_centre_to_rest(thermostat):
    atoms = warm(copper())
    (run,) = sample([atoms], morse(), steps=100, thermostat=thermostat, thermostat_time_fs=40)
    expected = np.exp(-200 / 40) * atoms.get_momenta().sum(axis=0)
    np.testing.assert_allclose(run.atoms.get_momenta().sum(axis=0), expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("options", "degrees"),
    [
        ({}, [6, 6, 6, 6, 3, 3]),
        ({"thermostat": "csvr"}, [3, 3, 6, 4, 1, 3]),
        ({"ensemble": "nve"}, [3, 3, 6, 6, 1, 3]),
    ],
)
def test_a_rotation_that_is_conserved_is_no_degree_of_freedom(options, degrees):
    boxed = molecule("H2O", vacuum=5, pbc=True)
    cramped = molecule("H2O", vacuum=1.5, pbc=True)
    gas = Atoms("Ar2", [(0, 0, 0), (4, 4, 4)], cell=[20] * 3, pbc=True)
    structures = [molecule("H2O"), boxed, cramped, warm(molecule("H2O")), molecule("N2"), gas]
    runs = sample(structures, IdealGas(), steps=0, **options)
    assert [run.atoms.info["degrees_of_freedom"] for run in runs] == degrees


def test_the_default_time_step_suits_the_lightest_atom_that_moves():
    held = molecule("HCl")
    held.set_constraint(constraints.FixAtoms(mask=held.numbers == 1))
    heavy = molecule("HCl", masses=[35, 35])
    structures = [molecule("H2O"), bulk("Li"), copper(), held, heavy]
    runs = sample(structures, IdealGas(), steps=4)
    assert [run.atoms.info["time_fs"] for run in runs] == [2, 4, 8, 8, 8]


def test_a_time_step_that_is_too_long_fails_alone_and_is_named():
    light = copper(2)
    light.set_masses([1.0] * 32)
    options = {"steps": 60, "timestep_fs": 8}
    failed, other = sample([light, copper()], morse(), ["conserved_energy"], **options)
    assert failed.atoms.info["status"] == "failed"
    assert "conserved energy jumped" in failed.atoms.info["reason"]
    assert "time step of 8 fs is likely too long; try 0.5 fs" in failed.atoms.info["reason"]
    assert np.isfinite(failed.series["conserved_energy"]).all()
    assert_same(other.atoms, sample([copper()], morse(), **options)[0].atoms)


class Faulty(MorsePotential):
    """From its 30th call on, it gives `fault(results)`."""

    def __init__(self, fault):
        super().__init__(**MORSE)
        self.fault = fault
        self.calls = 0

    def calculate(self, *args, **options):
        super().calculate(*args, **options)
        self.calls += 1
        if self.calls >= 30:
            self.results |= self.fault(self.results, self.calls - 29)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda own, _: {"energy": own["energy"] + 0.5}, "in step 29, the conserved energy jumped by 0.5 eV"),
        (lambda own, calls: {"energy": own["energy"] + 0.02 * calls}, "the conserved energy had drifted by"),
        (lambda own, _: {"forces": own["forces"] * np.nan}, "in step 29, the model gave an energy, force"),
    ],
)
def test_a_faulty_model_is_named(fault, words):
    (run,) = sample([copper()], adapt(Faulty(fault)), steps=60, ensemble="nve")
    assert words in run.atoms.info["reason"]
    assert "the model is likely unsound" in run.atoms.info["reason"]


def test_a_start_far_from_equilibrium_is_named():
    atoms = bulk("Ar", cubic=True)
    atoms.positions[1] = (1.2, 0, 0)
    overlapping = Atoms("Ar2", [(0, 0, 0), (0.1, 0, 0)])
    crowded, refused = sample(
        [atoms, overlapping], cellsmith.LennardJones(0.0104, 3.4, device="cpu"), steps=9
    )
    assert "relax it first" in crowded.atoms.info["reason"]
    assert refused.atoms.info["reason"].startswith("two atoms overlap")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "only a pressure above zero"),
        ({"pressure_gpa": 0.007, "barostat": "anisotropic"}, "use an isotropic barostat"),
    ],
)
def test_a_barostat_that_cannot_hold_a_gas_is_named(options, words):
    gas = Atoms("Ar2", [(0, 0, 0), (6, 6, 6)], cell=[12] * 3, pbc=True)
    (run,) = sample([gas], IdealGas(), steps=3000, ensemble="npt", barostat_time_fs=40, **options)
    assert words in run.atoms.info["reason"]


def held(atoms, constraint):
    atoms.set_constraint(constraint)
    return atoms


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (lambda: held(copper(), constraints.FixAtoms(range(4))), {}, "no atom free to move"),
        (lambda: held(copper(), constraints.FixSymmetry(copper())), {}, "FixSymmetry cannot hold"),
        (lambda: held(copper(), constraints.FixBondLength(0, 1)), {}, "is not supported"),
        (lambda: Atoms(copper(), masses=[1, 1, 0, 1]), {}, "masses must be positive"),
        (lambda: Atoms(copper(), momenta=np.full((4, 3), np.nan)), {}, "momenta must be three finite"),
        (lambda: warm(copper()), {"ensemble": "nve", "temperature_k": [300, 600]}, "nve keeps its momenta"),
        (lambda: molecule("N2"), {"ensemble": "npt"}, "periodic in no direction"),
        (lambda: molecule("N2", vacuum=6, pbc=True), {"ensemble": "npt"}, "give --cell free"),
        (lambda: held(copper(gold=1), constraints.FixedLine(0, (0, 0, 1))), EVERYTHING, "would turn"),
        (lambda: held(copper(gold=1), constraints.FixAtoms([0])), EVERYTHING, "nothing to swap"),
        (lambda: held(copper(gold=1), constraints.FixCom()), EVERYTHING, "FixCom cannot hold"),
        (lambda: copper(), {"ensemble": "npt", "barostat_time_fs": 30}, "must be at least 40"),
    ],
)
def test_a_structure_that_cannot_run_fails_with_the_cause(make, options, words):
    first, *_ = sample([make()], morse(), steps=3, **options)
    assert words in first.atoms.info["reason"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"pressure_gpa": 0}, "pressure_gpa has no effect in the ensemble nvt"),
        ({"ensemble": "nve", "ramp_to_k": 0}, "ramp_to_k has no effect"),
        ({"ensemble": "nve", "swap": "Li:Na"}, "swaps change the energy"),
        ({"swap": "Li:Na", "swap_only": True, "timestep_fs": 1}, "no effect with swaps alone"),
        ({"swap_only": True}, "needs a swap"),
        ({"swap_every": 2}, "without a swap"),
        ({"swap": "Li:Na", "swap_every": 21}, "no swap would be tried"),
        ({"swap": "Li:Li"}, "two different elements"),
        ({"swap": ["Li:Na", "Li-Na"]}, "not 'Li-Na'"),
        ({"temperature_k": [300, -1]}, "temperature_k must be a number from 0"),
        ({"temperature_k": []}, "at least one number"),
        ({"thermostat": "nose-hoover", "ramp_to_k": 0}, "cannot hold 0 K"),
        ({"thermostat": "nose-hoover", "thermostat_time_fs": 0.1, "timestep_fs": 2}, "at least 20"),
        ({"ensemble": "npt", "strain_mask": [0] * 6}, "no freedom"),
        ({"ensemble": "npt", "strain_mask": [0, 0, 0, 1, 1, 1], "barostat": "isotropic"}, "xx, yy or zz"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(options, words):
    with pytest.raises(InputError, match=words):
        DynamicsSettings(steps=20, **options)
