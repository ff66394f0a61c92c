"""The GPU path of dynamics: audited, replayed on the pretend card, interpreted and compiled."""

import numpy as np
import pytest
from ase import Atoms
from ase.constraints import FixedPlane
from support.audit import audit_steps
from support.card import pretend_card
from support.dynamics import copper, morse, sample
from support.gpu_path import compile_all, interpret

FIELDS = ("positions", "momenta", "cell", "conserved_energy", "pressure_gpa", "swaps_accepted")
SWAPS = {"swap": "Cu:Au", "swap_every": 2}
METHODS = {
    "nve": {"ensemble": "nve"},
    "npt": {"ensemble": "npt", "strain_mask": (1, 1, 1, 0, 0, 1), **SWAPS},
    "csvr": {"thermostat": "csvr"},
    "chain": {"thermostat": "nose-hoover", "ramp_to_k": 900},
    "swaps": {"swap": "Cu:Au", "swap_only": True},
}


def flat(runs):
    assert all(run.atoms.info["status"] == "finished" for run in runs)
    return np.concatenate([series.ravel() for run in runs for series in run.series.values()])


def numbers(potential, method):
    structures = [copper(gold=2), copper((2, 1, 1), gold=3)]
    structures[1].set_constraint(FixedPlane(0, (0, 0, 1)))
    return flat(sample(structures, potential, FIELDS, every=4, steps=8, **METHODS[method]))


@pytest.mark.parametrize("method", METHODS)
def test_no_step_waits_and_a_replayed_one_gives_the_same_bits(method):
    with audit_steps() as steps:
        expected = numbers(morse(), method)
    assert len(steps) >= 9
    with pretend_card() as card:
        found = numbers(morse("cuda"), method)
    assert card.counts["replays"] >= 8
    np.testing.assert_array_equal(found, expected)


def every_kernel():
    """The interpreter is slow, so one small structure takes one step. Langevin's default has csvr in it."""
    atoms = Atoms("CuAu", [(0, 0, 0), (2.4, 0.3, 0.2)], cell=[5, 5, 5], pbc=True)
    options = METHODS["npt"] | {"steps": 1, "swap_every": 1, "cell": "free"}
    runs = sample([atoms], morse(), FIELDS, **options)
    runs += sample([atoms], morse(), FIELDS, steps=1, thermostat="nose-hoover")
    return flat(runs)


@pytest.mark.slow
def test_triton_path(tmp_path):
    np.testing.assert_allclose(interpret(every_kernel, tmp_path), every_kernel(), rtol=1e-9, atol=1e-9)
    kernels = {f"{end}_{move}" for end in ("begin", "end") for move in ("step", "swap", "probe")} | {
        "draw_strain"
    }
    for source in (tmp_path / "triton").glob("*.py"):
        if source.stem.rpartition("_")[0] not in kernels:  # other tests compile those
            source.unlink()
    assert compile_all(tmp_path) == kernels
