"""A picture of a design: the tiled cell, the convergence, and directional stiffness against the target."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.projections.polar import PolarAxes
from matplotlib.ticker import MaxNLocator

from cellsmith.core.errors import InputError
from cellsmith.core.output import replacing
from cellsmith.topology.files.rendering import SOLID, rendered
from cellsmith.topology.measures import MODULI
from cellsmith.topology.result import Design
from cellsmith.voxels.files.attributes import PLOT_MARK
from cellsmith.voxels.physics.physics import AXES
from cellsmith.voxels.plots import draw_section

TARGET = "#d9541e"
PLANE_COLOURS = (SOLID, "#3f9b6b", "#8a5aa8")


def draw_cells(axes: Axes, design: Design, tile: Sequence[int]) -> None:
    block = np.tile(design.solid, tile)
    if block.ndim == 3:
        axes.imshow(rendered(block, design.settings.spacing))
    else:
        width, height = np.multiply(block.shape, design.settings.spacing)
        colours = ListedColormap(["white", SOLID])
        axes.imshow(block.T, colours, vmin=0, vmax=1, origin="lower", extent=(0, width, 0, height))
        axes.add_patch(Rectangle((0, 0), width / tile[0], height / tile[1], fill=False, color=TARGET))
    axes.set_axis_off()


def _draw_convergence(axes: Axes, design: Design) -> None:
    history = design.history
    settings = design.settings
    if settings.binding_target is not None:
        label = "Relative error"
        values = history["miss"]
        axes.axhline(settings.tolerance, color=TARGET, linestyle="--")
    elif settings.maximize:
        label = MODULI[settings.maximize]
        values = history[label]
    else:
        label = "Objective"
        values = history["objective"]
    for attempt in np.unique(history["attempt"]):
        rows = history["attempt"] == attempt
        axes.plot(history["evaluations"][rows], values[rows], ".-", color=SOLID)
    for row in np.flatnonzero(np.diff(history["stage"])):
        axes.axvline(history["evaluations"][row] + 0.5, color="0.85", zorder=0)
    scale = "log" if design.target is not None and values.min() > 0 else "linear"
    axes.set(title=f"{label}, by stage", xlabel="Evaluations", yscale=scale)


def _draw_directions(axes: PolarAxes, design: Design) -> None:
    physics = design.physics
    planes = list(itertools.combinations(range(physics.dimension), 2))
    for plane, colour in zip(planes, PLANE_COLOURS, strict=False):
        name = "".join(AXES[axis] for axis in plane)
        draw_section(axes, design.tensor, physics, plane, color=colour, label=f"{name} plane", linewidth=2.5)
        if design.target is not None:
            label = "target" if plane == planes[-1] else None
            draw_section(
                axes, design.target, physics, plane, color=TARGET, linestyle="--", label=label, zorder=3
            )
    greatest = max(np.max(line.get_ydata()) for line in axes.lines)
    axes.set_rmax(1.1 * greatest or 1)
    axes.set_yticks(MaxNLocator(4).tick_values(0, axes.get_rmax())[1:-1])
    axes.set_title(f"{physics.directional_name} by direction")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.07), ncols=4, frameon=False, columnspacing=1)


def write_report(path: Path, design: Design, tile: Sequence[int]) -> None:
    figure = Figure(figsize=(13, 4.7), layout="constrained")
    figure.suptitle(". ".join(design.headline()))
    cells = figure.add_subplot(1, 3, 1)
    draw_cells(cells, design, tile)
    title = f"{' x '.join(map(str, tile))} cells"
    cells.set_title(title if design.settings.binary else f"{title}, cut at 0.5")
    try:
        _draw_convergence(figure.add_subplot(1, 3, 2), design)
    except KeyError as error:
        raise InputError(f"cannot draw {path}: the design's history lacks the column {error}") from error
    directions = figure.add_subplot(1, 3, 3, projection="polar")
    assert isinstance(directions, PolarAxes)
    _draw_directions(directions, design)
    with replacing(path) as partial:
        figure.savefig(partial, dpi=100, metadata=PLOT_MARK)
