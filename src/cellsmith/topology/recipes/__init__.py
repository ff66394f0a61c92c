"""The two kinds of design: a part that is to be made, and the optimum of a phase field."""

from cellsmith.topology.recipes.phase_field import PhaseFieldRecipe
from cellsmith.topology.recipes.recipe import Recipe
from cellsmith.topology.settings import DesignSettings


def recipe_for(settings: DesignSettings) -> Recipe:
    if not settings.binary:
        return PhaseFieldRecipe(settings)
    from cellsmith.topology.recipes.made_cell import MadeCellRecipe  # its geometry is slow to import

    return MadeCellRecipe(settings)
