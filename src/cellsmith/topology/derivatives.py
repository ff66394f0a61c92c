"""The phase-field problem as a function with derivatives, for optimizers of the user's own."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cellsmith.core.defaults import PRECISION
from cellsmith.core.device import Device, choose_device
from cellsmith.core.errors import InputError
from cellsmith.core.keywords import known_keywords
from cellsmith.core.options import as_positive
from cellsmith.topology.inputs.options import DesignOptions, GivenSpacing
from cellsmith.topology.inputs.targets import GivenSolid, GivenTarget
from cellsmith.topology.problem.objectives import TensorFunction
from cellsmith.topology.problem.slabs import new_field
from cellsmith.topology.recipes.phase_field import PhaseFieldRecipe
from cellsmith.topology.trial import place_problem
from cellsmith.voxels.solver.grid import ALONE

TOLERANCES = {"single": 1e-8, "double": 1e-16}  # about the least that each precision reaches
HOST = torch.device("cpu")


class DesignProblem:
    """f(density) = misfit + phase_field x interface energy. The options mean what they do in `design`.

    Tensors give float64 tensors on their own device. Arrays, which may be flat, give arrays.
    `tolerance` is the solves' relative error in energy; derivatives are good to its square root. A solve
    that does not reach it gives a `NotConverged` warning.
    """

    @known_keywords
    def __init__(
        self,
        grid: Sequence[int],
        target: GivenTarget | None = None,
        *,
        maximize: str | None = None,
        minimize: str | None = None,
        objective: TensorFunction | None = None,
        volume: float | None = None,
        solid: GivenSolid | None = None,
        spacing: GivenSpacing | None = None,
        plane: str | None = None,
        density: str | None = None,
        phase_field: float = 1.0,
        interface_width: float | None = None,
        void: float | None = None,
        penalty: float | None = None,
        tolerance: float | None = None,
        device: str | torch.device | Device | None = None,
        precision: str = PRECISION,
    ) -> None:
        if tolerance is not None:
            tolerance = as_positive("tolerance", tolerance, below=1)
        options = DesignOptions(
            grid,
            target=target,
            maximize=maximize,
            minimize=minimize,
            objective=objective,
            volume=volume,
            solid=solid,
            spacing=spacing,
            plane=plane,
            density=density,
            phase_field=as_positive("phase_field", phase_field),
            interface_width=interface_width,
            void=void,
            penalty=penalty,
            optimizer="newton",  # it needs the same derivatives
        )
        self.settings = options.checked()
        recipe = PhaseFieldRecipe(self.settings)
        chosen = place_problem(recipe, choose_device(device, precision))
        recipe.check_memory(started=True, device=chosen, ranks=ALONE)
        self.tolerance = tolerance or TOLERANCES[chosen.precision]
        (stage,) = recipe.stages(0, started=True)
        self._problem = recipe.problem(stage, chosen)
        self._grid = self._problem.grid
        self._density: Tensor | None = None
        self._home = HOST  # of the last density, as it was given

    def _field(self, given: Tensor | ArrayLike, name: str) -> Tensor:
        grid = self._grid
        try:
            tensor = given.detach() if isinstance(given, Tensor) else grid.device.tensor(given, torch.float64)
        except (TypeError, ValueError):
            raise InputError(f"the {name} is not an array of numbers") from None
        if tensor.shape not in (grid.shape, (grid.voxels,)):
            raise InputError(f"the {name} has the shape {tuple(tensor.shape)}, and the grid is {grid.shape}")
        if not tensor.isfinite().all():
            raise InputError(f"the {name} has a value that is not a finite number")
        return new_field(grid).copy_(tensor.reshape(grid.shape))

    def _like(self, given: Tensor | ArrayLike, derivative: Tensor) -> Tensor | np.ndarray:
        """In the form that was given, and no longer multiplied by the number of voxels."""
        derivative /= self._grid.voxels
        if isinstance(given, Tensor):
            return derivative.view(given.shape).to(given.device)
        return derivative.cpu().numpy().reshape(getattr(given, "shape", derivative.shape))

    def value_and_gradient(self, density: Tensor | ArrayLike) -> tuple[Tensor | float, Tensor | np.ndarray]:
        self._density = self._field(density, "density")
        self._home = density.device if isinstance(density, Tensor) else HOST
        gradient = new_field(self._grid)
        self._problem.evaluate(self._density, self.tolerance)
        self._problem.warn_unless_converged("the value and the gradient are inexact", stacklevel=2)
        self._problem.linearize(self._density)
        value = self._problem.model(self._density, None, gradient)
        if isinstance(density, Tensor):
            return value.to(self._home), self._like(density, gradient)
        return float(value), self._like(density, gradient)

    def hessian_product(self, direction: Tensor | ArrayLike) -> Tensor | np.ndarray:
        """At the density of the last `value_and_gradient`."""
        if self._density is None:
            raise InputError("call value_and_gradient first; the Hessian is taken at its density")
        field = self._field(direction, "direction")
        product = self._problem.product(self._density, field, new_field(self._grid), self.tolerance)
        self._problem.warn_unless_converged("the Hessian product is inexact", stacklevel=2)
        return self._like(direction, product)

    @property
    def tensor(self) -> Tensor:
        """The effective stiffness or conductivity of the last density, in the solid's units."""
        if self._density is None:
            raise InputError("call value_and_gradient first; the tensor is that of its density")
        (tensor,) = self._problem.objective.tensors(self._problem.base)
        return (tensor * self.settings.unit).to(self._home)

    @property
    def seconds(self) -> dict[str, float]:
        """The time so far in the solves, and in the sensitivities around them."""
        return self._problem.timers.seconds()
