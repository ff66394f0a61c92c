"""The problems inside a design, on the CPU and outside any run, and a check of the part that it makes."""

from scipy import linalg, ndimage

from cellsmith import homogenize
from cellsmith.core.device import choose_device
from cellsmith.topology.inputs.options import DesignOptions
from cellsmith.topology.recipes import recipe_for
from cellsmith.voxels.geometry.levels import solid_fractions


def stage_problem(shape, stage=0, precision="single", **options):
    recipe = recipe_for(DesignOptions(shape, **options).checked())
    return recipe.problem(recipe.stages(0, started=True)[stage], choose_device("cpu", precision))


def true_tensor(result):
    """Of the smooth part: from SciPy's spline, sampled on grids finer than the design's, and extrapolated."""
    settings = result.settings
    tensors = []
    for zoom in (4, 8) if len(settings.grid) == 2 else (2, 4):
        field = ndimage.zoom(result.part.values, zoom, order=3, mode="grid-wrap", grid_mode=True)
        options = {"spacing": settings.spacing, "plane": settings.plane if settings.physics.planar else None}
        cell = {1: solid_fractions(field, 0)}
        tensors.append(
            homogenize(cell, {1: settings.solid}, boundary="periodic", device="cpu", **options).tensor
        )
    return (4 * tensors[1] - tensors[0]) / 3


def worst_mode(tensor, reference):
    return abs(linalg.eigvalsh(tensor, reference) - 1).max()
