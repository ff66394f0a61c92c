"""Pictures of directional stiffness or conductivity. They use no global state of Matplotlib."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cellsmith.core.output import replacing
from cellsmith.voxels.physics.properties import directional


def draw_section(
    axes: Any, tensor: np.ndarray, elastic: bool, plane: tuple[int, int] = (0, 1), **style: Any
) -> None:
    """On polar axes: Young's modulus, or the conductivity, along the directions in the plane of two axes."""
    angles = np.linspace(0, 2 * np.pi, 721)
    directions = np.zeros((len(angles), len(tensor) if not elastic else 2 + (len(tensor) == 6)))
    directions[:, plane] = np.stack([np.cos(angles), np.sin(angles)], 1)
    axes.plot(angles, directional(tensor, directions, elastic), **style)
    axes.set_rmin(0)
    axes.yaxis.set_major_locator(MaxNLocator(4))


def draw_surface(axes: Any, tensor: np.ndarray, elastic: bool) -> None:
    """On 3D axes: the surface whose radius is that value."""
    polar, azimuth = np.meshgrid(np.linspace(0, np.pi, 49), np.linspace(0, 2 * np.pi, 97))
    directions = np.stack(
        [np.sin(polar) * np.cos(azimuth), np.sin(polar) * np.sin(azimuth), np.cos(polar)], -1
    )
    radius = directional(tensor, directions, elastic)
    top = radius.max() or 1.0
    colours = ScalarMappable(Normalize(min(radius.min(), 0.99 * top), top), colormaps["viridis"])
    points = np.moveaxis(radius[..., None] * directions, -1, 0)
    axes.plot_surface(
        *points, facecolors=colours.to_rgba(radius), rstride=1, cstride=1, shade=False, linewidth=0
    )
    axes.set(xlim=(-top, top), ylim=(-top, top), zlim=(-top, top), xlabel="x", ylabel="y", zlabel="z")
    axes.set(xticklabels=[], yticklabels=[], zticklabels=[], box_aspect=(1, 1, 1))
    axes.figure.colorbar(colours, ax=axes, shrink=0.6)


def plot_directional(path: Path, tensor: np.ndarray, elastic: bool, dimension: int) -> None:
    figure = Figure(figsize=(5.5 * (dimension - 1), 5.2), layout="constrained")
    figure.suptitle(f"""{"Young's modulus" if elastic else "Conductivity"} by direction""")
    polar = figure.add_subplot(1, dimension - 1, dimension - 1, projection="polar")
    for (a, b), line in zip([(0, 1), (0, 2), (1, 2)][: 2 * dimension - 3], ["-", "--", ":"], strict=False):
        draw_section(
            polar, tensor, elastic, (a, b), linestyle=line, label=f"{'xyz'[a]} (0°) to {'xyz'[b]} (90°)"
        )
    figure.legend(loc="outside lower right", ncols=3)
    if dimension == 3:
        draw_surface(figure.add_subplot(1, 2, 1, projection="3d"), tensor, elastic)
    with replacing(path) as partial:
        figure.savefig(partial, dpi=130)
