"""The state of dynamics in one batch, and the kernels that a step launches."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from ase.units import GPa, fs, kB
from torch import Tensor

from cellsmith.atoms.driver.entries import Entry
from cellsmith.atoms.driver.method import Context, Stepper
from cellsmith.atoms.driver.results import volumes
from cellsmith.atoms.driver.state import State, Values
from cellsmith.atoms.dynamics.barostat import STRAIN_LANES, Barostat, begin_probe, draw_strain, end_probe
from cellsmith.atoms.dynamics.fields import Clock, Configuration, Move
from cellsmith.atoms.dynamics.integrator import TOTALS, Measures, Particles, begin_step, end_step
from cellsmith.atoms.dynamics.preparation import Prepared
from cellsmith.atoms.dynamics.settings import DynamicsSettings
from cellsmith.atoms.dynamics.swaps import Swaps, begin_swap, end_swap
from cellsmith.atoms.dynamics.thermostats import CHAIN_LENGTH, Thermostat
from cellsmith.atoms.space.vectors import GPU_LANES
from cellsmith.core.kernels.launch import kernel

Launch = Callable[[], None]

# The fields that are not one float64 for each slot.
BY_ATOM = ("momenta", "masses", "free", "swap_order")
VECTORS = ("momenta", "centre_velocity")
MATRICES = ("free", "inverse_mass", "flux", "held_directions", "last_strain")
OTHER_SHAPES = {
    "random_key": (2,),
    "totals": (len(TOTALS),),
    "chain": (CHAIN_LENGTH,),
    "allowed_strains": (9, 9),
}
SWAP_FIELDS = Swaps._fields[:-2]
INTEGERS = ("move", "step", "random_key", "holds_centre", "degrees_of_freedom", "outcome", "next_probe")


def _declare(state: State, pairs: int) -> dict[str, Tensor]:
    shapes = dict.fromkeys(VECTORS, (3,)) | dict.fromkeys(MATRICES, (3, 3)) | OTHER_SHAPES
    shapes |= dict.fromkeys(("swap_choices", "swaps_tried", "swaps_accepted"), (pairs,))
    shapes["swap_ranges"] = (pairs, 2, 2)
    records = (Clock, Particles, Measures, Thermostat, Barostat)
    fields = {}
    for name in [name for record in records for name in record._fields] + list(SWAP_FIELDS):
        declare = state.by_atom if name in BY_ATOM else state.by_slot
        dtype = torch.int64 if name in INTEGERS + SWAP_FIELDS else torch.float64
        fields[name] = declare(name, *shapes.get(name, ()), dtype=dtype)
    return fields


def _given_values(run: Prepared, settings: DynamicsSettings) -> dict[str, object]:
    """Of one structure. Any other field starts at zero."""
    first_k = run.conditions.temperature_k
    rise_k = 0.0 if settings.ramp_to_k is None else settings.ramp_to_k - first_k
    mechanics = run.mechanics
    values = {
        "move": Move.STEP,
        "step": -1,
        "timestep": run.timestep_fs * fs,
        "random_key": run.random_key,
        "first_kt": kB * first_k,
        "kt_slope": kB * rise_k / max(settings.steps, 1),
        "momenta": run.momenta,
        "masses": mechanics.masses,
        "free": mechanics.free,
        "inverse_mass": mechanics.inverse_mass,
        "holds_centre": mechanics.has_fixed_centre or settings.ensemble != "nve",
        "degrees_of_freedom": run.degrees_of_freedom,
        "thermostat_time": run.couplings.thermostat * fs,
        "friction_time": run.couplings.friction * fs,
    }
    if run.strains is not None:
        values["target_pressure"] = run.conditions.pressure_gpa * GPa
        values["barostat_time"] = run.couplings.barostat * fs
        values["allowed_strains"] = run.strains
        values["held_directions"] = mechanics.held_directions
    if run.candidates is not None:
        values.update(zip(SWAP_FIELDS, run.candidates, strict=False))
    return values


class Mover(Stepper[Prepared]):
    """A step without a barostat or swaps is two launches."""

    def __init__(self, context: Context, settings: DynamicsSettings) -> None:
        self._batch = context.batch
        self._settings = settings
        self._pairs = max(len(settings.swap_pairs), 1)
        self._fields = _declare(context.state, self._pairs)
        context.state.declare("ghostly", self._batch.ghostly, by_atom=False)
        self._now = Configuration(*[getattr(self._batch, name) for name in Configuration._fields])
        self._clock = Clock(*self._tensors(Clock._fields))
        self._barostat = Barostat(*self._tensors(Barostat._fields))
        self._beginnings: list[Launch] = []
        self._endings: list[Launch] = []
        if settings.swap or settings.ensemble == "npt":
            self._bind_trials(context.state)
        self._bind_step(may_meet=not context.evaluator.potential.learned)

    def _tensors(self, names: Sequence[str]) -> list[Tensor]:
        return [self._fields[name] for name in names]

    def _bind(self, body: kernel, *args: object, lanes: int | None = None, **constants: Hashable) -> Launch:
        batch = self._batch
        lanes = lanes or (GPU_LANES if batch.device.triton else None)
        return body.bind(batch.slots, self._now, *args, threaded=None, lanes=lanes, **constants)

    def _bind_trials(self, state: State) -> None:
        """They go first, so that a slot with a trial due does not begin its step."""
        settings = self._settings
        before = Configuration(*map(torch.zeros_like, self._now))
        for name, tensor in before._asdict().items():
            state.declare(f"before.{name}", tensor, by_atom=name in ("positions", "forces"))
            self._fields[f"before.{name}"] = tensor
        shared = (self._clock, self._batch.members)
        if settings.ensemble == "npt":
            self._beginnings.append(self._bind(begin_probe, before, self._barostat, *shared))
            self._endings.append(self._bind(end_probe, before, self._barostat, *shared))
        if settings.swap:
            swaps = Swaps._make([*self._tensors(SWAP_FIELDS), self._pairs, settings.steps_a_swap])
            then = Move.STEP if settings.swap_only else Move.AT_REST
            supplied = self._fields["supplied"]
            self._beginnings.append(self._bind(begin_swap, before, swaps, *shared))
            self._endings.append(self._bind(end_swap, before, swaps, *shared, supplied, then=int(then)))

    def _bind_step(self, may_meet: bool) -> None:
        settings = self._settings
        particles = Particles(*self._tensors(Particles._fields))
        measures = Measures(*self._tensors(Measures._fields))
        shared = (particles, measures, self._clock, self._batch.members, self._barostat)
        strained = settings.ensemble == "npt"
        if strained:
            args = (self._barostat, self._clock, self._batch.members, measures.flux)
            self._beginnings.append(self._bind(draw_strain, *args, lanes=STRAIN_LANES))
        if not settings.swap_only:
            thermostat = Thermostat(*self._tensors(Thermostat._fields))
            has_friction = settings.thermostat_in_use == "langevin"
            parts = {"scaling": settings.scaling, "has_friction": has_friction, "strained": strained}
            self._beginnings.append(self._bind(begin_step, *shared, thermostat, lanes=None, **parts))
        last = (self._batch.ghostly, settings.steps)
        self._endings.append(
            self._bind(end_step, *shared, *last, ensemble=settings.ensemble, may_meet=may_meet)
        )

    def start(self, entries: Sequence[Entry[Prepared]], geometry: Values) -> Values:
        """Every field is set, so that a saved state holds nothing of the last tenant."""
        given = [_given_values(entry.preparation, self._settings) for entry in entries]
        values = {}
        for name, tensor in self._fields.items():
            is_by_atom = name in (*BY_ATOM, "before.positions", "before.forces")
            if name in given[0]:
                each = [np.asarray(own[name]) for own in given]
                values[name] = np.concatenate(each) if is_by_atom else np.stack(each)
            else:
                count = len(geometry["numbers"]) if is_by_atom else len(entries)
                values[name] = np.zeros((count, *tensor.shape[1:]))
        return values | {
            "first_volume": volumes(geometry["cell"]),
            "strained": np.full(len(entries), self._settings.ensemble == "npt"),
            "opening": np.zeros(len(entries), bool),
            "ghostly": np.zeros(len(entries), bool),
        }

    def place(self) -> None:
        for launch in self._beginnings:
            launch()

    def advance(self) -> None:
        for launch in self._endings:
            launch()
