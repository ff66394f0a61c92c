"""A picture of the bands and the density of states, or of a molecule's lines. It uses no global state."""

from itertools import pairwise

import numpy as np
from ase.cell import Cell
from ase.dft.kpoints import parse_path_string
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cellsmith.atoms.studies.phonons.crystal import CrystalVibrations
from cellsmith.atoms.studies.phonons.result import Phonons

INCHES = (9, 5)
POINTS = 300  # along the whole path
LINE_WIDTH = 0.008  # of the spectrum's span: the deviation of the Gaussian that each mode gets
BINS = 600
LINE_SPACING = 0.004  # of the highest frequency: three pixels
STACK_GAP = 0.05  # of a line, to the one below it
LONGEST_TITLE = 60  # letters of an id
FREQUENCY = "Frequency (THz)"


def _path(cell: Cell, axes: np.ndarray) -> tuple[list[list[str]], dict[str, np.ndarray]]:
    """Its connected parts, and their points. Where ASE cannot name the lattice, it follows the axes."""
    try:
        path = cell.bandpath(npoints=0, pbc=axes.tolist())
    except (RuntimeError, ValueError, AssertionError):
        ends = {name: axis / 2 for name, axis, real in zip("XYZ", np.eye(3), axes, strict=True) if real}
        return [["G", name] for name in ends], {"G": np.zeros(3), **ends}
    return parse_path_string(path.path), path.special_points


def _draw_bands(axes: Axes, crystal: CrystalVibrations) -> None:
    cell = Cell(crystal.phonopy.primitive.cell)
    parts, points = _path(cell, crystal.axes)
    legs = [leg for part in parts for leg in pairwise(part)]
    lengths = np.array([np.linalg.norm((points[b] - points[a]) @ cell.reciprocal()) for a, b in legs])
    counts = 2 + (POINTS * lengths / lengths.sum()).astype(int)
    paths = [np.linspace(points[a], points[b], n) for (a, b), n in zip(legs, counts, strict=True)]
    ticks = np.append(0, lengths.cumsum())
    bands = crystal.phonopy.run_band_structure(paths).frequencies
    for ends, frequencies in zip(pairwise(ticks), bands, strict=True):
        axes.plot(np.linspace(*ends, len(frequencies)), frequencies, color="C0", linewidth=1)
    between = [a if a == b else f"{a}|{b}" for (_, a), (b, _) in pairwise(legs)]
    labels = [label.replace("G", "Γ") for label in (legs[0][0], *between, legs[-1][1])]
    axes.set_xticks(ticks, labels, fontsize="small")
    axes.set(xlim=(0, ticks[-1]), ylabel=FREQUENCY)
    axes.grid(axis="x")


def _draw_density(axes: Axes, result: Phonons) -> None:
    from scipy.ndimage import gaussian_filter1d

    frequencies, weights, _ = result.sampling
    low, high = axes.get_ylim()
    counts, edges = np.histogram(frequencies, BINS, (low, high), weights=weights / len(result.atoms))
    density = gaussian_filter1d(counts, LINE_WIDTH * BINS) * BINS / (high - low)
    axes.fill_betweenx((edges[1:] + edges[:-1]) / 2, density, color="C0", alpha=0.6)
    axes.set(xlabel="States / THz / atom", xlim=(0, None), ylim=(low, high))


def _draw_lines(axes: Axes, frequencies: np.ndarray) -> None:
    """One for each of these rising frequencies. Those that would hide each other are stacked."""
    resolution = LINE_SPACING * np.abs(frequencies).max(initial=0)
    modes = np.arange(len(frequencies))
    is_apart = np.diff(frequencies, prepend=-np.inf) > resolution
    levels = modes - np.maximum.accumulate(np.where(is_apart, modes, 0))
    colours = np.where(frequencies < 0, "C3", "C0").tolist()
    axes.vlines(frequencies, levels + STACK_GAP, levels + 1, colors=colours)
    axes.update_datalim([(0, 0)])
    axes.set(xlabel=FREQUENCY, ylabel="Modes", ylim=(0, 1.1 * (levels.max(initial=0) + 1)))
    axes.locator_params("y", integer=True)


def draw_phonons(result: Phonons, name: str) -> Figure:
    figure = Figure(figsize=INCHES)
    remarks = ["stable" if result.stable else f"unstable: {result.instability}"]
    if isinstance(result.vibrations, CrystalVibrations):
        spacing = {"left": 0.08, "right": 0.98, "top": 0.88, "wspace": 0.08}
        bands, density = figure.subplots(1, 2, sharey=True, width_ratios=(4, 1), gridspec_kw=spacing)
        _draw_bands(bands, result.vibrations)
        _draw_density(density, result)
        for axes in (bands, density):
            axes.axhspan(axes.get_ylim()[0], 0, color="C3", alpha=0.1, linewidth=0)
        remarks.append("with LO-TO splitting" if result.lo_to_splitting else "no LO-TO splitting")
    else:
        _draw_lines(figure.subplots(), result.frequencies_thz)
    title = f"{name[:LONGEST_TITLE]} ({result.atoms.get_chemical_formula('metal')})\n{'; '.join(remarks)}"
    figure.suptitle(title, parse_math=False, fontsize="medium")
    return figure
