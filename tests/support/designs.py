"""The problems inside a design, on the CPU and outside any run."""

from cellsmith.core.device import choose_device
from cellsmith.topology.inputs.options import DesignOptions
from cellsmith.topology.making.finishing import binary
from cellsmith.topology.problem.problem import GridProblem
from cellsmith.topology.recipes import recipe_for
from cellsmith.voxels.solver.grid import Grid


def stage_problem(shape, stage=0, precision="single", **options):
    recipe = recipe_for(DesignOptions(shape, **options).checked())
    return recipe.problem(recipe.stages(0, started=True)[stage], choose_device("cpu", precision))


def finishing_problem(shape, **options):
    """Its design variable is the 0/1 cell."""
    device = choose_device("cpu")
    recipe = recipe_for(DesignOptions(shape, **options).checked())
    formulation = recipe.formulation(recipe.goal(device), recipe.stages(0, started=True)[-1])
    return GridProblem(Grid.of(shape, device), binary(formulation))
