"""A picture of the energy along a few bands. Matplotlib is slow to import, so it loads only to draw."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cellsmith.atoms.bands.band import Band, profile_of
from cellsmith.atoms.jobs.outputs import JOB_KEY
from cellsmith.core.errors import InputError
from cellsmith.core.output import check_output, replacing

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_DRAWN = 24  # bands
MOST_COLUMNS = 4
PANEL_INCHES = (4.2, 3.2)
DOTS_AN_INCH = 120
LINE_LETTERS = 40
CURVE_POINTS = 200


def check_picture(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() != ".png":
        raise InputError(f"the plot {path} must end in .png")
    check_output(path, overwrite)


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def _draw_profile(axes: "Axes", band: Band) -> None:
    """The curve is the cubic through the images' energies, with the slopes that their forces give."""
    from scipy.interpolate import CubicHermiteSpline

    lengths, energies, slopes = profile_of(band.images)
    fine = np.linspace(0, lengths[-1], CURVE_POINTS)
    axes.axhline(0, color="lightgrey", linewidth=1)
    axes.plot(fine, CubicHermiteSpline(lengths, energies, slopes)(fine), color="C0")
    axes.plot(lengths, energies, "o", color="C0")
    top = energies.argmax()
    barriers = f"{band.barrier:.3f} eV forward, {band.reverse_barrier:.3f} eV back"
    axes.plot(lengths[top], energies[top], "^", color="C3", markersize=9, label=barriers)
    if minima := band.intermediate_minima:
        axes.plot(
            lengths[minima], energies[minima], "v", color="C2", markersize=9, label="intermediate minimum"
        )
    bottom, ceiling = axes.get_ylim()
    axes.set(xlabel="Path (Å)", ylabel="Energy (eV)", ylim=(bottom, ceiling + (ceiling - bottom) / 4))
    axes.legend(loc="upper center", frameon=False, fontsize="small")


def _draw_band(axes: "Axes", band: Band) -> None:
    ending = {"converged": "", "step_limit": " (not converged)", "failed": " (failed)"}[band.status]
    axes.set_title(_printable(band.id[:LINE_LETTERS]) + ending, parse_math=False)
    if band.status != "failed":
        _draw_profile(axes, band)
        return
    reason = textwrap.fill(_printable(band.reason or ""), LINE_LETTERS, max_lines=8)
    axes.text(0.5, 0.5, reason, ha="center", va="center", color="grey", parse_math=False)
    axes.set(xticks=[], yticks=[])


def write_picture(path: Path, bands: Sequence[Band], total: int, job: str | None) -> None:
    """`bands` are the first of `total`."""
    from matplotlib.figure import Figure

    columns = min(max(len(bands), 1), MOST_COLUMNS)
    rows = max(math.ceil(len(bands) / columns), 1)
    width, height = PANEL_INCHES
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    if len(bands) < total:
        figure.suptitle(f"The first {len(bands)} of {total:,} bands")
    for number, band in enumerate(bands, 1):
        _draw_band(figure.add_subplot(rows, columns, number), band)
    with replacing(path) as partial:
        figure.savefig(partial, dpi=DOTS_AN_INCH, format="png", metadata={JOB_KEY: job or ""})
