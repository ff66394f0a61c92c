"""Dynamics as a method: its results, and the likely cause of a failure."""

import numpy as np
from ase import Atoms

from cellsmith.atoms.driver.entries import Entry, EntryMaker, Intake
from cellsmith.atoms.driver.method import Context, Ended, Method, Stepper
from cellsmith.atoms.driver.state import Values
from cellsmith.atoms.dynamics.integrator import RunEnd
from cellsmith.atoms.dynamics.preparation import VELOCITY_NAMES, Prepared, default_timestep_fs, prepare_run
from cellsmith.atoms.dynamics.replicas import RAMP_KEY, TEMPERATURE_KEY
from cellsmith.atoms.dynamics.settings import DynamicsSettings
from cellsmith.atoms.dynamics.stepper import Mover
from cellsmith.atoms.files.fields import input_name
from cellsmith.potentials.evaluator import LARGEST_GROWTH

EARLY_STEPS = 20  # within which a failure comes from the start, more likely than from the dynamics
FLOWED_STRETCH = 5.0  # of one axis of a cell over another, which no solid takes
HOT_K = 5000.0  # above which the default time step may be too long, and few models were trained


def _likely_cause(run: Prepared, step: int, temperature_k: float) -> str:
    """Of a failure in the step after `step`, at which the structure had this temperature."""
    usual_fs = default_timestep_fs(run.mechanics)
    if run.timestep_fs > usual_fs:
        return f"the time step of {run.timestep_fs:g} fs is likely too long; try {usual_fs:g} fs"
    shorter = f"a time step under {run.timestep_fs:g} fs"
    if step < EARLY_STEPS and run.conditions.temperature_k < HOT_K:
        return f"the start is likely far from equilibrium; relax it first, or use {shorter}"
    if temperature_k > HOT_K:
        return f"at {temperature_k:,.0f} K it likely needs {shorter}, or is beyond what the model knows"
    return f"the model is likely unsound for this structure, or its energy is not smooth; or try {shorter}"


def _has_flowed(first_cell: np.ndarray, cell: np.ndarray) -> bool:
    deformation = np.linalg.solve(first_cell, cell)
    return bool(np.isfinite(deformation).all() and np.linalg.cond(deformation) > FLOWED_STRETCH)


class Dynamics(Method[Prepared]):
    stage = "integrator"
    reported = ("step", "momenta", "temperature_k", "outcome", "jump", "swaps_tried", "swaps_accepted")
    needs_stress = True  # for the pressure
    bytes_per_atom = 700

    def __init__(self, settings: DynamicsSettings) -> None:
        self.settings = settings
        if not (settings.swap or settings.ensemble == "npt"):
            self.most_calls = settings.steps + 1

    def stored(self) -> dict[str, object]:
        return self.settings.stored()

    def entry_maker(self, intake: Intake) -> EntryMaker[Prepared]:
        return lambda n: intake.entry(n, prepare_run(intake.structures[n], intake.lattices[n], self.settings))

    def bind(self, context: Context) -> Stepper[Prepared]:
        return Mover(context, self.settings)

    def explain(self, reason: str, entry: Entry[Prepared], values: Values) -> str:
        step = values["step"].item()
        if step < 0:  # the input itself is at fault
            return reason
        if self.settings.swap_only:
            return f"in step {step + 1:,}, {reason}"
        cause = _likely_cause(entry.preparation, step, values["temperature_k"].item())
        is_shape_free = self.settings.ensemble == "npt" and not self.settings.cell_rules.hydrostatic
        if is_shape_free and _has_flowed(entry.atoms.cell.array, values["cell"].reshape(3, 3)):
            cause = "its cell has lost its shape, as a fluid's does; use an isotropic barostat"
        return f"in step {step + 1:,}, {reason}: {cause}"

    def results(self, ended: Ended[Prepared]) -> list[Atoms]:
        structures = ended.structures(["finished"] * len(ended.entries))
        for n, outcome in enumerate(ended.by_slot("outcome").tolist()):
            if outcome == RunEnd.FINISHED:
                self._complete(structures[n], ended, n)
            else:
                structures[n] = ended.failure(n, self._reason(RunEnd(outcome), ended, n))
        return structures

    def _complete(self, atoms: Atoms, ended: Ended[Prepared], n: int) -> None:
        run = ended.entries[n].preparation
        slot = ended.slots[n]
        steps = int(ended.values["step"][slot])
        atoms.info["steps"] = steps
        atoms.info["time_fs"] = steps * run.timestep_fs
        atoms.info["timestep_fs"] = run.timestep_fs
        atoms.info["degrees_of_freedom"] = run.degrees_of_freedom
        if self.settings.ramp_to_k is not None:
            atoms.info[RAMP_KEY] = run.conditions.temperature_k
            atoms.info[TEMPERATURE_KEY] = self.settings.target_k(run.conditions.temperature_k, steps)
        tried = ended.values["swaps_tried"][slot].sum()
        if tried:
            atoms.info["swap_acceptance"] = float(ended.values["swaps_accepted"][slot].sum() / tried)
        if self.settings.swap_only:  # an outside model's other results may be those of a rejected swap
            atoms.calc.results = {name: atoms.calc.results[name] for name in ("energy", "forces", "stress")}
        else:
            atoms.arrays["momenta"] = ended.values["momenta"][ended.rows[n]].copy()
            for name in filter(atoms.has, VELOCITY_NAMES):  # or a reader would take them for this run's
                atoms.arrays[input_name(name, atoms.arrays)] = atoms.arrays.pop(name)

    def _reason(self, outcome: RunEnd, ended: Ended[Prepared], n: int) -> str:
        entry = ended.entries[n]
        values = {
            name: np.asarray(ended.by_slot(name)[n]) for name in ("step", "temperature_k", "jump", "cell")
        }
        if outcome == RunEnd.EVAPORATED:
            return (
                f"in step {values['step'] + 1:,}, its volume had grown {LARGEST_GROWTH:.0f} times: "
                "it has likely boiled or torn, and then only a pressure above zero can hold it"
            )
        verb = "jumped" if outcome == RunEnd.JUMPED else "had drifted"
        return self.explain(f"the conserved energy {verb} by {values['jump']:.3g} eV", entry, values)
