"""A picture of a design: the tiled cell, the convergence, and directional stiffness against the target."""

import itertools
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch, Rectangle
from matplotlib.path import Path as Outline
from matplotlib.projections.polar import PolarAxes
from matplotlib.ticker import MaxNLocator

from cellsmith.core.errors import InputError
from cellsmith.core.output import replacing
from cellsmith.topology.files.block import CellBlock
from cellsmith.topology.files.rendering import SOLID, rendered
from cellsmith.topology.measures import MODULI
from cellsmith.topology.result import Design
from cellsmith.topology.surfaces.surface import ClosedMesh
from cellsmith.voxels.files.attributes import PLOT_MARK
from cellsmith.voxels.physics.physics import AXES
from cellsmith.voxels.plots import draw_section

TARGET = "#d9541e"
PLANE_COLOURS = (SOLID, "#3f9b6b", "#8a5aa8")
REPORT_INCHES = (13, 5.4)
PICTURE_INCHES = (7, 7)
# Left, bottom, width and height, as shares of the report. An automatic layout cuts off the polar legend.
CELLS_PLACE = (0.01, 0.04, 0.33, 0.78)
CONVERGENCE_PLACE = (0.395, 0.11, 0.265, 0.71)
DIRECTIONS_PLACE = (0.7, 0.15, 0.27, 0.62)


def _draw_plate(axes: Axes, surface: ClosedMesh, block: CellBlock) -> None:
    loops = [Outline(np.vstack([loop, loop[0]]), closed=True) for loop in surface.outlines()]
    axes.add_artist(PathPatch(Outline.make_compound_path(*loops), facecolor=SOLID, linewidth=0))
    width, height = block.extent
    if max(block.counts) > 1:
        axes.add_artist(
            Rectangle((0, 0), *block.extent / block.counts, fill=False, color=TARGET, clip_on=False)
        )
    axes.set(xlim=(0, width), ylim=(0, height), aspect="equal")
    axes.yaxis.set_inverted(block.subject.y_down)


def draw_cells(axes: Axes, block: CellBlock) -> None:
    axes.set_axis_off()
    if not block.subject.voxels().any():
        return
    meshed = block.meshed()
    if block.dimension == 3:
        axes.imshow(rendered(meshed.surface, block.extent, meshed.smooth))
    else:
        _draw_plate(axes, meshed.surface, block)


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
    changes = np.flatnonzero((np.diff(history["stage"]) != 0) | (np.diff(history["attempt"]) != 0)) + 1
    for evaluations, stage in zip(
        np.split(history["evaluations"], changes), np.split(values, changes), strict=True
    ):
        axes.plot(evaluations, stage, ".-", color=SOLID, linewidth=1, markersize=3)
    scale = "log" if design.target is not None and values.min() > 0 else "linear"
    axes.set(title=f"{label}, by stage", xlabel="Evaluations", yscale=scale)


def _draw_directions(axes: PolarAxes, design: Design) -> None:
    physics = design.physics
    planes = list(itertools.combinations(range(physics.dimension), 2))
    for plane, colour in zip(planes, PLANE_COLOURS, strict=False):
        name = "".join(AXES[axis] for axis in plane)
        draw_section(axes, design.tensor, physics, plane, color=colour, label=name, linewidth=2.5)
        if design.target is not None:
            label = "target" if plane == planes[-1] else None
            draw_section(
                axes, design.target, physics, plane, color=TARGET, linestyle="--", label=label, zorder=3
            )
    greatest = max(np.max(line.get_ydata()) for line in axes.lines)
    axes.set_rmax(1.1 * greatest or 1)
    axes.set_yticks(MaxNLocator(4).tick_values(0, axes.get_rmax())[1:-1])
    axes.set_title(f"{physics.directional_name} by direction")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.1), ncols=4, frameon=False, columnspacing=1)


def _report(path: Path, block: CellBlock, design: Design) -> Figure:
    figure = Figure(figsize=REPORT_INCHES)
    first, *rest = design.headline()
    figure.suptitle(f"{first}\n{'. '.join(rest)}")
    cells = figure.add_axes(CELLS_PLACE)
    draw_cells(cells, block)
    title = f"{' x '.join(map(str, block.counts))} cells"
    cells.set_title(title if design.settings.binary else f"{title}, cut at 0.5")
    try:
        _draw_convergence(figure.add_axes(CONVERGENCE_PLACE), design)
    except KeyError as error:
        raise InputError(f"cannot draw {path}: the design's history lacks the column {error}") from error
    directions = figure.add_axes(DIRECTIONS_PLACE, projection="polar")
    assert isinstance(directions, PolarAxes)
    _draw_directions(directions, design)
    return figure


def write_report(path: Path, block: CellBlock) -> None:
    """Of an image or a lattice there is only the block to show."""
    design = block.subject.design
    if design is None:
        figure = Figure(figsize=PICTURE_INCHES, layout="constrained")
        draw_cells(figure.add_subplot(), block)
    else:
        figure = _report(path, block, design)
    with replacing(path) as partial:
        figure.savefig(partial, dpi=100, metadata=PLOT_MARK)
