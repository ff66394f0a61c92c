"""Pictures of directional stiffness or conductivity. They use no global state of Matplotlib."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from mpl_toolkits.mplot3d import Axes3D

from cellsmith.core.output import replacing
from cellsmith.voxels.files.attributes import PLOT_MARK
from cellsmith.voxels.physics.physics import AXES, Physics

SECTION_ANGLES = 721  # every half degree
SURFACE_ANGLES = (49, 97)  # polar and azimuthal, every 3.75 degrees
LEAST_COLOUR_RANGE = 0.01  # of the largest value, so that an isotropic cell's rounding gets no colours
PANEL_INCHES = (5.5, 5.2)
DOTS_AN_INCH = 130
LINE_STYLES = ("-", "--", ":")


def draw_section(
    axes: Axes, tensor: np.ndarray, physics: Physics, plane: tuple[int, int] = (0, 1), **style: Any
) -> None:
    """On polar axes: Young's modulus, or the conductivity, along the directions in the plane of two axes.

    The `style` is that of Matplotlib's lines.
    """
    angles = np.linspace(0, 2 * np.pi, SECTION_ANGLES)
    directions = np.zeros((len(angles), physics.dimension))
    directions[:, plane] = np.stack([np.cos(angles), np.sin(angles)], 1)
    axes.plot(angles, physics.directional(tensor, directions), **style)
    axes.set(rmin=0)
    axes.yaxis.set_major_locator(MaxNLocator(4))


def draw_surface(axes: Axes3D, tensor: np.ndarray, physics: Physics) -> None:
    """The surface whose radius is that value."""
    polars, azimuths = SURFACE_ANGLES
    polar, azimuth = np.meshgrid(np.linspace(0, np.pi, polars), np.linspace(0, 2 * np.pi, azimuths))
    across = np.sin(polar)
    directions = np.stack([across * np.cos(azimuth), across * np.sin(azimuth), np.cos(polar)], -1)
    radius = physics.directional(tensor, directions)
    top = radius.max() or 1.0
    bottom = min(radius.min(), (1 - LEAST_COLOUR_RANGE) * top)
    colours = ScalarMappable(Normalize(bottom, top), colormaps["viridis"])
    points = np.moveaxis(radius[..., None] * directions, -1, 0)
    faces = colours.to_rgba(radius)
    axes.plot_surface(*points, facecolors=faces, rstride=1, cstride=1, shade=False, linewidth=0)
    axes.set(xlim=(-top, top), ylim=(-top, top), zlim=(-top, top), xlabel="x", ylabel="y", zlabel="z")
    axes.set(xticklabels=[], yticklabels=[], zticklabels=[], box_aspect=(1, 1, 1))
    axes.figure.colorbar(colours, ax=axes, shrink=0.6)


def plot_directional(path: Path, tensor: np.ndarray, physics: Physics) -> None:
    """The sections, and in 3D the surface beside them."""
    panels = 2 if physics.dimension == 3 else 1
    width, height = PANEL_INCHES
    figure = Figure(figsize=(width * panels, height), layout="constrained")
    figure.suptitle(f"{physics.directional_name} by direction")
    polar = figure.add_subplot(1, panels, panels, projection="polar")
    planes = itertools.combinations(range(physics.dimension), 2)
    for (a, b), line in zip(planes, LINE_STYLES, strict=False):
        label = f"{AXES[a]} (0°) to {AXES[b]} (90°)"
        draw_section(polar, tensor, physics, (a, b), linestyle=line, label=label)
    figure.legend(loc="outside lower right", ncols=3)
    if physics.dimension == 3:
        draw_surface(figure.add_subplot(1, panels, 1, projection="3d"), tensor, physics)
    with replacing(path) as partial:
        figure.savefig(partial, dpi=DOTS_AN_INCH, metadata=PLOT_MARK)
