"""A picture of a few runs, with a row of panels for each. It uses no global state of Matplotlib."""

from collections.abc import Sequence

import numpy as np
from ase import Atoms
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from cellsmith.atoms.dynamics.settings import DynamicsSettings
from cellsmith.atoms.md import diffusion, radial
from cellsmith.atoms.md.runs import Run
from cellsmith.atoms.md.summary import has_paths, interval_means, outline, settled

ROW_INCHES = (15, 3.4)
DOTS_AN_INCH = 100
LONGEST_TITLE = 150  # letters
FS_A_PS = 1000


def _explain(axes: Axes, text: str) -> None:
    axes.text(0.5, 0.5, text, ha="center", va="center", color="grey", transform=axes.transAxes)
    axes.set(xticks=[], yticks=[])


def _draw_series(energy: Axes, temperature: Axes, samples: np.ndarray, atoms: Atoms) -> None:
    """Each point is the mean over the steps between two samples."""
    is_timed = samples["time_fs"].any()
    clock = samples["time_fs"] / FS_A_PS if is_timed else samples["step"]
    middles = (clock[1:] + clock[:-1]) / 2
    means = interval_means(samples)
    energy.plot(middles, means["potential_energy"] / len(atoms), ".-", label="potential")
    if is_timed:
        total = means["potential_energy"] + means["kinetic_energy"]
        energy.plot(middles, total / len(atoms), ".-", label="total")
        energy.plot(clock, samples["conserved_energy"] / len(atoms), "k--", linewidth=1, label="conserved")
    energy.legend()
    energy.ticklabel_format(axis="y", useOffset=False)
    temperature.plot(middles, means["temperature_k"], ".-", color="C3")
    temperature.ticklabel_format(axis="y", useOffset=False)
    for axes in (energy, temperature):
        axes.set(xlabel="Time (ps)" if is_timed else "Swap trials", xlim=(0, clock[-1]))


def _draw_displacements(axes: Axes, samples: np.ndarray, atoms: Atoms) -> None:
    paths = diffusion.paths_of(samples, atoms)
    lags = np.arange(len(samples) // 2 + 1)  # longer ones have few origins
    for element, moved in paths.displacements.items():
        axes.plot(lags * paths.interval_fs / FS_A_PS, diffusion.mean_squares(moved)[lags], label=element)
    axes.set(xlabel="Lag (ps)", xlim=0, ylim=0)
    if paths.displacements:
        axes.legend()


def _draw_distributions(axes: Axes, samples: np.ndarray, atoms: Atoms) -> None:
    curves = radial.distributions(samples, atoms)
    for name, values in curves.items():
        axes.plot(radial.RADII, values, label=name)
    axes.set(xlabel="r (Å)", xlim=(0, radial.REACH), ylim=0)
    if curves:
        axes.legend()


def _draw_run(row: SubFigure, run: Run, settings: DynamicsSettings) -> None:
    atoms = run.final()
    title = outline(run, atoms).title + (f": failed after step {run.step:,}" if run.has_failed else "")
    shown = "".join(letter if letter.isprintable() else "?" for letter in title[:LONGEST_TITLE])
    row.suptitle(shown, parse_math=False, fontweight="bold")
    energy, temperature, displacement, distribution = panels = row.subplots(1, 4)
    names = ("Energy (eV/atom)", "Temperature (K)", "Mean squared displacement (Å²)", "Radial distribution")
    for axes, name in zip(panels, names, strict=True):
        axes.set_ylabel(name)
    samples = run.history.samples()
    if samples is None or len(samples) < 2:
        for axes in panels:
            _explain(axes, "too few steps")
        return
    _draw_series(energy, temperature, samples, atoms)
    if has_paths(settings, samples):
        _draw_displacements(displacement, settled(samples), atoms)
    else:
        _explain(displacement, "not with swaps")
    _draw_distributions(distribution, settled(samples), atoms)


def draw_runs(runs: Sequence[Run], total: int, settings: DynamicsSettings) -> Figure:
    width, height = ROW_INCHES
    figure = Figure(figsize=(width, height * max(len(runs), 1)), layout="constrained")
    if len(runs) < total:
        figure.suptitle(f"{len(runs)} of {total:,} runs")
    for row, run in zip(figure.subfigures(max(len(runs), 1), squeeze=False)[:, 0], runs, strict=False):
        _draw_run(row, run, settings)
    return figure
