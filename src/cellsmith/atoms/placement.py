"""Where a job of atoms runs, and the tiny cases that a GPU must first compute as the CPU does."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from ase import Atoms
from ase.data import atomic_numbers

from cellsmith.atoms.driver.entries import Preparation
from cellsmith.atoms.driver.runner import Runner
from cellsmith.atoms.driver.single_point import SinglePoint
from cellsmith.atoms.relax.method import Relaxation
from cellsmith.atoms.relax.settings import Settings
from cellsmith.core.device import Device, choose_device
from cellsmith.core.options import as_flag
from cellsmith.core.trust import Trial, place, too_small
from cellsmith.potentials.choosing import as_potential
from cellsmith.potentials.dispersion.d3 import D3
from cellsmith.potentials.engine.model import Model
from cellsmith.potentials.pairs import Morse
from cellsmith.potentials.potential import Potential, Term

CALL_SECONDS = 8e-5  # of one core for one atom, with the default model
PRECON_CALLS = 6  # of a typical relaxation
OTHER_CALLS = 25  # and of one with another optimizer
MINIMUM_CALLS = 24  # and of a search for a minimum
BOND = 2.5  # A, in the trials' crystals
CHAIN_BOND = 2.0  # A
RATTLE = 0.05  # A
DISPERSIVE_NUMBERS = [6, 14, 29]  # elements whose C6 changes with the coordination there
NAME_LETTERS = 24  # of each part of a model's description, in a trial's name
STEPS = 3  # one is launched plainly, and the others are replayed

Item = TypeVar("Item")


def trial_crystals(numbers: list[int]) -> list[Atoms]:
    """Of 4 and of 48 atoms, which is more than a warp has lanes."""
    rng = np.random.default_rng(0)
    corners = [(0, 0, 0), (0, 0.5, 0.5), (0.5, 0, 0.5), (0.5, 0.5, 0)]
    small = Atoms(np.resize(numbers, 4), scaled_positions=corners, cell=[BOND * 2**0.5] * 3, pbc=True)
    crystals = [small, small * (3, 2, 2)]
    for crystal in crystals:
        crystal.rattle(RATTLE, rng=rng)
    return crystals


def _symmetric_crystal(numbers: list[int]) -> Atoms:
    """Eight cells with a threefold axis, so that it has translations, orbits and special sites."""
    x = 0.53
    sites = [(0, 0, 0), (0, x, x), (x, 0, x), (x, x, 0)]
    first, last = numbers[0], numbers[-1]
    cell = Atoms([first, last, last, last], scaled_positions=sites, cell=[BOND * 2**0.5] * 3, pbc=True)
    return cell * 2


def _results(runner: Runner[Preparation], crystals: list[Atoms]) -> list[np.ndarray]:
    finished = dict(runner.stream(enumerate(crystals)))
    properties = ("energy", "forces", "stress")
    return [np.array(finished[n].calc.results[name]) for n in range(len(crystals)) for name in properties]


def _evaluate(term: Term, crystals: list[Atoms], device: Device) -> list[np.ndarray]:
    """Twice, since the first step of a batch is no graph."""
    runner = Runner(term.on_cpu() if device.where.type == "cpu" else term, SinglePoint())
    return _results(runner, crystals) + _results(runner, crystals)


def trial_potential(device: Device) -> Morse:
    return Morse(r0=BOND, rcut1=1.5, rcut2=1.8, device=device, precision=device.precision)


def _relax(optimizer: str, device: Device) -> list[np.ndarray]:
    settings = Settings(optimizer=optimizer, steps=STEPS, fmax=1e-9, cell="free")
    return _results(
        Runner(trial_potential(device), Relaxation(settings)), trial_crystals([atomic_numbers["Cu"]])
    )


def _search(device: Device) -> list[np.ndarray]:
    """All rest at once. The squeezed chain is pushed off its saddle, and the crystals are probed."""
    settings = Settings(minimum=True, steps=STEPS, fmax=1e3)
    chain = Atoms("Cu3", [(0, 0, CHAIN_BOND * n) for n in range(3)])
    structures = [chain, *trial_crystals([atomic_numbers["Cu"]])]
    return _results(Runner(trial_potential(device), Relaxation(settings)), structures)


def trials(potential: Potential, settings: Settings | None) -> list[Trial]:
    """An optimizer is tried on a pair potential. On a model's surface, rounding could lead it astray.

    Where nothing is relaxed, `settings` is None, and the default optimizer tries the lists and pair kernels.
    """
    optimizer = (settings or Settings()).optimizer
    found = [Trial(f"relaxing with {optimizer}", partial(_relax, optimizer))]
    if settings and settings.minimum:
        found.append(Trial("the search for a minimum", _search))
    for term in potential.terms:
        if isinstance(term, Model):
            name = " ".join(str(value)[:NAME_LETTERS] for value in term.describe().values())
            numbers = term.numbers[:: max(len(term.numbers) // 3, 1)]
            crystals = [*trial_crystals(numbers), _symmetric_crystal(numbers)]
            found.append(Trial(f"the model {name}", partial(_evaluate, term, crystals)))
        elif isinstance(term, D3):
            small, large = trial_crystals(DISPERSIVE_NUMBERS)
            crystals = [small, large * (1, 2, 1)]  # one for each way to walk the pairs
            found.append(Trial(f"the term {term.name}", partial(_evaluate, term, crystals)))
    return found


def expected_calls(settings: Settings) -> int:
    usual = PRECON_CALLS if settings.optimizer == "precon" else OTHER_CALLS
    return min(MINIMUM_CALLS if settings.minimum else usual, settings.steps + 1)


def sized(
    items: Iterable[Item], calls: int, model: object, device: str | torch.device | Device | None
) -> tuple[float, Iterator[Item]]:
    """One core's seconds for a job, as far as they decide its device, and the same items again.

    A model that is already loaded stays where it is, so then nothing is read ahead.
    """
    rest = iter(items)
    if not (isinstance(model, str | Path) and choose_device(device).automatic):
        return math.inf, rest
    seconds = 0.0
    seen = []
    for item in rest:
        seen.append(item)
        if isinstance(item, Atoms):
            seconds += CALL_SECONDS * calls * len(item)
        if not too_small(seconds):
            break
    return seconds, chain(seen, rest)


def placed(
    model: object,
    device: str | torch.device | Device | None,
    precision: str | None,
    head: str | None,
    settings: Settings | None,
    core_seconds: float = math.inf,
    *,
    d3: str | None = None,
    symmetry: bool = True,
    more_trials: Sequence[Trial] = (),
) -> Potential:
    """Whatever `relax` takes as a model, on a device that suits the job and is trusted with it."""
    as_flag("symmetry", symmetry)
    asked = choose_device(device)
    if asked.automatic and too_small(core_seconds):
        device = "cpu"
    potential = as_potential(model, device, precision, head, d3)
    if potential.device.where.type != "cpu":
        may_move = asked.automatic and potential.device.automatic
        own_trials = [*trials(potential, settings), *more_trials]
        if place(replace(potential.device, automatic=may_move), own_trials) != potential.device:
            potential = potential.on_cpu()
    return potential if symmetry else potential.without_symmetry()
