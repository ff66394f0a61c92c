"""A picture of a design: the tiled cell, the convergence, and directional stiffness against the target."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import ListedColormap, to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator
from scipy import ndimage

from cellsmith.core.output import replacing
from cellsmith.topology.problem.targets import MODULI
from cellsmith.topology.result import Design
from cellsmith.voxels.plots import draw_section

SOLID, CUT, TARGET = "#2b5d8a", "#b9d3e8", "#d9541e"
PIXELS = 560
MOST_VOXELS = 192  # along an edge of a drawn block; a larger one is thinned out
EYE, LIGHT = np.array([0.74, 0.47, 0.48]), np.array([0.35, 0.45, 0.82])


def rendered(block: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
    """An RGB view from beyond the highest corner. Points on the faces toward the eye fill a depth buffer."""
    step = -(-max(block.shape) // MOST_VOXELS)
    block, edges = (
        np.pad(block[::step, ::step, ::step], 1),
        np.divide(spacing, max(np.multiply(block.shape, spacing))),
    )
    edges *= step * PIXELS / 1.5
    right = np.cross([0, 0, 1], EYE) / np.hypot(*EYE[:2])
    view = np.stack([np.cross(right, EYE), right, EYE], 1) * edges[:, None]
    smooth, hollow = (
        ndimage.gaussian_filter(block.astype("f4"), width, mode="nearest") for width in (1.3, 5)
    )
    points, colours = [], []
    for axis, unit in enumerate(np.eye(3, dtype=int)):
        voxels = np.argwhere(block & ~np.roll(block, -1, axis))
        rise = [smooth[tuple((voxels - d).T)] - smooth[tuple((voxels + d).T)] for d in np.eye(3, dtype=int)]
        normals = np.stack(rise, 1) / edges + 1e-3 * unit
        lit = np.clip(normals @ LIGHT / np.linalg.norm(normals, axis=1), 0, 1)
        depth = (np.subtract(block.shape, 2) - voxels).min(1) / max(block.shape)
        shade = (0.55 + 1.1 * lit) * (1.25 - 0.6 * hollow[tuple(voxels.T)]) * np.exp(-3.5 * depth)
        cut = voxels[:, axis, None] == block.shape[axis] - 2
        colour = np.where(
            cut, np.multiply(to_rgb(CUT), 0.72 + 0.33 * LIGHT[axis]), shade[:, None] * to_rgb(SOLID)
        )
        ticks = [[1.0] if a == axis else np.linspace(0, 1, int(1.5 * edges[a]) + 2) for a in range(3)]
        offsets = np.array(list(itertools.product(*ticks))) - np.divide(block.shape, 2)
        points.append(((voxels @ view).astype("f4")[:, None] + (offsets @ view).astype("f4")).reshape(-1, 3))
        colours.append((255 * colour.clip(0, 1)).astype("u1").repeat(len(offsets), 0))
    places, picture = np.concatenate(points), np.full((PIXELS**2, 3), 255, "u1")
    pixels = np.ravel_multi_index(
        tuple((places[:, :2].T + PIXELS / 2).astype(int)), (PIXELS,) * 2, mode="clip"
    )
    nearest = np.full(PIXELS**2, -np.inf, "f4")
    np.maximum.at(nearest, pixels, places[:, 2])
    seen = places[:, 2] == nearest[pixels]
    picture[pixels[seen]] = np.concatenate(colours)[seen]
    return picture.reshape(PIXELS, PIXELS, 3)


def draw_cells(axes: Any, design: Design, tile: Sequence[int]) -> None:
    block, spacing = np.tile(design.solid, tile), design.settings["spacing"]
    if block.ndim == 3:
        axes.imshow(rendered(block, spacing))
    else:
        width, height = np.multiply(block.shape, spacing)
        colours = ListedColormap(["white", SOLID])
        axes.imshow(block.T, colours, vmin=0, vmax=1, origin="lower", extent=(0, width, 0, height))
        axes.add_patch(Rectangle((0, 0), width / tile[0], height / tile[1], fill=False, color=TARGET))
    axes.set_axis_off()


def _draw_convergence(axes: Any, design: Design) -> None:
    history, settings = design.history, design.settings
    name, label = "objective", "Objective"
    if design.target is not None and not settings["phase_field"]:
        name, label = "miss", "Miss of the target"
        axes.axhline(settings["tolerance"], color=TARGET, linestyle="--")
    elif settings["maximize"]:
        name = label = MODULI[settings["maximize"]]
    for attempt in np.unique(history["attempt"]):
        rows = history["attempt"] == attempt
        axes.plot(history["evaluations"][rows], history[name][rows], ".-", color=SOLID)
    for row in np.flatnonzero(np.diff(history["stage"])):
        axes.axvline(history["evaluations"][row] + 0.5, color="0.85", zorder=0)
    scale = "log" if design.target is not None and history[name].min() > 0 else "linear"
    axes.set(title=f"{label}, by stage", xlabel="Evaluations", yscale=scale)


def _draw_directions(axes: Any, design: Design) -> None:
    physics, d = design.physics, design.physics.dimension
    for plane, colour in zip(
        itertools.combinations(range(d), 2), (SOLID, "#3f9b6b", "#8a5aa8"), strict=False
    ):
        name = "".join("xyz"[axis] for axis in plane)
        draw_section(axes, design.tensor, physics, plane, color=colour, label=f"{name} plane", linewidth=2.5)
        if design.target is not None:
            label = "target" if plane == (d - 2, d - 1) else None
            draw_section(
                axes, design.target, physics, plane, color=TARGET, linestyle="--", label=label, zorder=3
            )
    axes.set_rmax(1.1 * max(line.get_ydata().max() for line in axes.lines) or 1)
    axes.set_yticks(MaxNLocator(4).tick_values(0, axes.get_rmax())[1:-1])
    axes.set_title(f"{physics.directional_name} by direction")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.07), ncols=4, frameon=False, columnspacing=1)


def write_report(path: Path, design: Design, tile: Sequence[int]) -> None:
    figure = Figure(figsize=(13, 4.7), layout="constrained")
    figure.suptitle(". ".join(design.headline()))
    cells, convergence = figure.add_subplot(1, 3, 1), figure.add_subplot(1, 3, 2)
    draw_cells(cells, design, tile)
    cells.set_title(
        f"{' x '.join(map(str, tile))} cells" + ", cut at 0.5" * bool(design.settings["phase_field"])
    )
    _draw_convergence(convergence, design)
    _draw_directions(figure.add_subplot(1, 3, 3, projection="polar"), design)
    with replacing(path) as partial:
        figure.savefig(partial, dpi=100)
