"""What a run says: means with their errors, drift, diffusion and swaps. Its first fifth is left out."""

import math
from dataclasses import dataclass, field
from numbers import Real

import numpy as np
from ase import Atoms, units

from cellsmith.atoms.dynamics.integrator import TOTALS
from cellsmith.atoms.dynamics.replicas import PRESSURE_KEY, RAMP_KEY, TEMPERATURE_KEY
from cellsmith.atoms.dynamics.settings import DynamicsSettings
from cellsmith.atoms.md import diffusion
from cellsmith.atoms.md.averages import TREND_ERRORS, Estimate, block_error, has_trend
from cellsmith.atoms.md.history import sample_of
from cellsmith.atoms.md.runs import Run

SETTLING_SHARE = 0.2  # of a run
G_A_CM3 = units._amu * 1e27  # in one amu/A^3
MEV_A_PS = 1e6  # in one eV/fs
MOST_DAMPING = 0.02  # of `_damping`, without a note. Liquid argon loses four times that share
ROUNDING = 1e-9  # of a mean, below which its error is that of the running sums alone
OFF_TARGET = 0.05  # of the temperature, beside its errors. A long time step lowers it by less
COLDEST_K = 1e-3  # that is told from 0 K
NARROW_CELL = 6.0  # A, the reach of most models


@dataclass
class RunSummary:
    structure: int  # its place in the output
    id: str
    status: str
    reason: str | None  # why it failed
    steps: int  # that it completed
    time_fs: float
    target_temperature_k: float | None  # of a ramp, at its start
    target_pressure_gpa: float | None
    means: dict[str, Estimate] = field(default_factory=dict)  # by the log's names, and density_g_cm3
    drift_mev_atom_ps: float | None = None  # of the conserved energy
    diffusion_cm2_s: dict[str, Estimate] = field(default_factory=dict)  # by element
    swap_acceptance: dict[str, float] = field(default_factory=dict)  # by pair
    notes: list[str] = field(default_factory=list)

    @property
    def title(self) -> str:
        conditions = ((self.target_temperature_k, "K"), (self.target_pressure_gpa, "GPa"))
        return ", ".join([self.id, *(f"{value:g} {unit}" for value, unit in conditions if value is not None)])


def settled(samples: np.ndarray) -> np.ndarray:
    return samples[round(SETTLING_SHARE * (len(samples) - 1)) :]


def interval_means(samples: np.ndarray) -> dict[str, np.ndarray]:
    """Over every step between one sample and the next."""
    means = np.diff(samples["totals"], axis=0) / np.diff(samples["step"])[:, None]
    return dict(zip(TOTALS, means.T, strict=True))


def _estimate(value: float, series: np.ndarray) -> Estimate:
    error = block_error(series)
    return Estimate(value, 0.0 if error and error < ROUNDING * abs(value) else error)


def _means(samples: np.ndarray, last: np.ndarray, atoms: Atoms) -> dict[str, Estimate]:
    values = (last["totals"] - samples[0]["totals"]) / (last["step"] - samples[0]["step"])
    series = interval_means(samples)
    means = {
        name: _estimate(float(value), series[name])
        for name, value in zip(TOTALS, values, strict=True)
        if np.isfinite(value)  # an outside model may give no stress
    }
    if not atoms.pbc.all():
        return {name: mean for name, mean in means.items() if name not in ("volume", "pressure_gpa")}
    volume = means["volume"]
    density = float(G_A_CM3 * atoms.get_masses().sum() / volume.value)
    error = None if volume.error is None else density * volume.error / volume.value
    return means | {"density_g_cm3": Estimate(density, error)}


def _notes_on_means(summary: RunSummary, samples: np.ndarray, settings: DynamicsSettings) -> list[str]:
    series = interval_means(samples)
    temperature = summary.means["temperature_k"]
    if settings.ramp_to_k is not None:
        return ["the means span a ramp, and belong to no one temperature"]
    if temperature.error is None:
        return ["too short for the errors of the means"]
    target = summary.target_temperature_k
    if settings.thermostat_in_use and target is not None:
        allowed = OFF_TARGET * target + TREND_ERRORS * temperature.error + COLDEST_K
        if abs(temperature.value - target) > allowed:
            return ["not in equilibrium: its temperature is not at the target"]
    changing = [name.replace("_", " ") for name in ("potential_energy", "volume") if has_trend(series[name])]
    return [f"not in equilibrium: its {name} is still changing" for name in changing[:1]]


def _notes_on_setup(summary: RunSummary, atoms: Atoms, settings: DynamicsSettings) -> list[str]:
    notes = []
    narrowest = atoms.cell.lengths()[atoms.pbc].min(initial=np.inf)
    if narrowest < NARROW_CELL:
        notes.append(f"each atom moves with its image, only {narrowest:.1f} A away; make a supercell")
    if settings.temperature_k is not None and summary.target_temperature_k is None:
        notes.append("nve kept the input's momenta, so the temperature that was given had no effect")
    if not all(settings.cell_rules.mask[:3]) and "pressure_gpa" in summary.means:
        notes.append("the pressure is the mean of three axes, and only those that the mask frees are held")
    untried = [name for name in settings.swap_names if name not in summary.swap_acceptance]
    if untried:
        notes.append(f"no swap was tried of {', '.join(untried)}")
    return notes


def _drift(samples: np.ndarray, last: np.ndarray, atoms: int) -> float:
    points = samples if last["step"] == samples[-1]["step"] else np.append(samples, last)
    slope = np.polyfit(points["time_fs"], points["conserved_energy"] - last["conserved_energy"], 1)[0]
    return float(MEV_A_PS * slope / atoms)


def has_paths(settings: DynamicsSettings, samples: np.ndarray) -> bool:
    """Whether displacements are motion. A swap carries an atom across the cell."""
    return not settings.swap_names and len(samples) > 1


def _damping(run: Run, mass: float, coefficient: Estimate, temperature_k: float) -> float:
    """The share m D / (k T tau), by which a Langevin thermostat's friction lowers D at least."""
    in_ase_units = coefficient.value / diffusion.CM2_A_SECOND / units.fs
    return mass * in_ase_units / (units.kB * temperature_k * (run.thermostat_time_fs or np.inf) * units.fs)


def _add_diffusion(
    summary: RunSummary, run: Run, samples: np.ndarray, atoms: Atoms, settings: DynamicsSettings
) -> None:
    if settings.swap_names or settings.ramp_to_k is not None:
        summary.notes.append("no diffusion coefficients from a run with swaps or a ramp")
        return
    if not has_paths(settings, samples):
        summary.notes.append("too short for diffusion coefficients")
        return
    paths = diffusion.paths_of(samples, atoms)
    found = {
        name: diffusion.coefficient(moved, paths.interval_fs) for name, moved in paths.displacements.items()
    }
    summary.diffusion_cm2_s = {name: value for name, value in found.items() if value is not None}
    missing = [name for name, value in found.items() if value is None]
    if missing:
        summary.notes.append(f"too short for a diffusion coefficient of {', '.join(missing)}")
    if settings.thermostat_in_use != "langevin":
        return
    masses = dict(zip(atoms.get_chemical_symbols(), atoms.get_masses(), strict=True))
    for name, value in summary.diffusion_cm2_s.items():
        share = _damping(run, masses[name], value, summary.means["temperature_k"].value)
        if share > MOST_DAMPING:
            advice = "use the thermostat csvr"
            summary.notes.append(f"friction lowers the diffusion of {name} by {share:.0%} or more; {advice}")


def _target(label: object) -> float | None:
    """A run that failed may have any label."""
    return float(label) if isinstance(label, Real) and math.isfinite(label) else None


def outline(run: Run, atoms: Atoms) -> RunSummary:
    """A summary without the analysis. `atoms` is the run's result."""
    return RunSummary(
        structure=run.place,
        id=str(atoms.info.get("id", run.place)),
        status=atoms.info["status"],
        reason=atoms.info.get("reason"),
        steps=run.step,
        time_fs=run.step * run.timestep_fs,
        target_temperature_k=_target(atoms.info.get(RAMP_KEY, atoms.info.get(TEMPERATURE_KEY))),
        target_pressure_gpa=_target(atoms.info.get(PRESSURE_KEY)),
    )


def summarize(run: Run, atoms: Atoms, settings: DynamicsSettings) -> RunSummary:
    """A failed run has only its outline."""
    summary = outline(run, atoms)
    samples = run.history.samples()
    if run.state is None or samples is None or not run.step:
        return summary
    samples = settled(samples)
    last = sample_of(run.state, run.timestep_fs)[0]
    summary.means = _means(samples, last, atoms)
    swaps = zip(
        settings.swap_names, last["swaps_accepted"].tolist(), last["swaps_tried"].tolist(), strict=False
    )
    summary.swap_acceptance = {name: accepted / tried for name, accepted, tried in swaps if tried}
    summary.notes = _notes_on_means(summary, samples, settings) + _notes_on_setup(summary, atoms, settings)
    if run.timestep_fs:
        summary.drift_mev_atom_ps = _drift(samples, last, len(atoms))
        if atoms.pbc.any():
            _add_diffusion(summary, run, samples, atoms, settings)
    return summary
