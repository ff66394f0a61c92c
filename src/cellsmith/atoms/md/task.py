"""Dynamics as a task: its replicas, its provenance, its runner, and the trial that a GPU must pass."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from ase.data import atomic_numbers

from cellsmith.atoms import files
from cellsmith.atoms.calls import Item
from cellsmith.atoms.driver.recorder import Recorder
from cellsmith.atoms.driver.results import provenance
from cellsmith.atoms.driver.runner import Runner
from cellsmith.atoms.dynamics.method import Dynamics
from cellsmith.atoms.dynamics.preparation import Prepared
from cellsmith.atoms.dynamics.replicas import Replicator
from cellsmith.atoms.dynamics.settings import MOST_STEPS, DynamicsSettings
from cellsmith.atoms.jobs.tasks import Task
from cellsmith.atoms.placement import trial_crystals, trial_potential
from cellsmith.core.device import Device
from cellsmith.core.options import as_whole_number
from cellsmith.core.timers import Timers
from cellsmith.core.trust import Trial
from cellsmith.potentials.potential import Potential

TRIAL_STEPS = 4  # with a swap trial before every second


def _try_dynamics(settings: DynamicsSettings, device: Device) -> list[np.ndarray]:
    """Displacements are compared, since those of a few steps are lost beside the positions."""
    crystals = trial_crystals([atomic_numbers["Cu"], atomic_numbers["Ni"]])
    finished = dict(Runner(trial_potential(device), Dynamics(settings)).stream(enumerate(crystals)))
    return [
        numbers
        for n, start in enumerate(crystals)
        for numbers in (
            finished[n].positions - start.positions,
            finished[n].get_momenta(),
            finished[n].cell.array - start.cell.array,
            np.array(finished[n].get_potential_energy()),
        )
    ]


def trial_of(settings: DynamicsSettings) -> Trial:
    """One for each ensemble and thermostat, with and without swaps. A barostat frees the cell's shape."""
    swaps = bool(settings.swap_names)
    tiny = DynamicsSettings(
        steps=TRIAL_STEPS,
        ensemble=settings.ensemble,
        thermostat=settings.thermostat_in_use,
        barostat="anisotropic" if settings.ensemble == "npt" else None,
        swap="Cu:Ni" if swaps else None,
        swap_every=2 if swaps and not settings.swap_only else None,
        swap_only=settings.swap_only,
    )
    parts = (settings.ensemble, settings.thermostat_in_use, "swaps" if swaps else None)
    return Trial(f"dynamics with {', '.join(filter(None, parts))}", partial(_try_dynamics, tiny))


@dataclass(frozen=True)
class Simulating(Task):
    name = "md"
    success = "finished"
    settings = None
    dynamics: DynamicsSettings
    every: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "every", as_whole_number("every", self.every, least=1, most=MOST_STEPS))

    @property
    def expected_calls(self) -> int:
        return self.dynamics.replicas * (self.dynamics.steps + 1)

    @property
    def trials(self) -> list[Trial]:
        return [trial_of(self.dynamics)]

    def streamer(self, potential: Potential, timers: Timers, recorder: Recorder | None) -> Runner[Prepared]:
        """The number of steps is no setting of a run that more steps would only continue."""
        stored = self.dynamics.stored() | {"every": self.every}
        if self.dynamics.ramp_to_k is None:
            del stored["steps"]
        origin = provenance(potential, stored)
        return Runner(potential, Dynamics(self.dynamics), timers=timers, recorder=recorder, origin=origin)

    def replicas(self, items: Iterable[Item]) -> Iterator[Item]:
        """Of each structure in turn. What could not be read stands once."""
        replicate = Replicator(self.dynamics)
        for item in items:
            if isinstance(item, files.Unreadable):
                yield item
            else:
                yield from replicate(item)
