"""The phase-field problem as a function with derivatives, for optimizers of the user's own."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch

from cellsmith.core.device import choose_device
from cellsmith.core.errors import InputError
from cellsmith.core.keywords import known_keywords
from cellsmith.topology import plan
from cellsmith.topology.problem.goals import goal_of
from cellsmith.topology.problem.objectives import TensorFunction
from cellsmith.topology.problem.problem import Problem
from cellsmith.topology.problem.slabs import new_field
from cellsmith.topology.settings import Settings
from cellsmith.topology.trial import place_problem
from cellsmith.voxels.solver.grid import ALONE

TOLERANCES = {"single": 1e-8, "double": 1e-16}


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
        target: Any = None,
        *,
        maximize: str | None = None,
        minimize: str | None = None,
        objective: TensorFunction | None = None,
        volume: float | None = None,
        solid: Any = None,
        spacing: Any = None,
        plane: str | None = None,
        density: str | None = None,
        phase_field: float = 1.0,
        tolerance: float | None = None,
        device: Any = None,
        precision: str = "single",
    ) -> None:
        if phase_field is None:
            raise InputError("a DesignProblem needs a phase_field weight")
        if tolerance is not None and not (isinstance(tolerance, numbers.Real) and 0 < tolerance < 1):
            raise InputError(f"the tolerance must lie between 0 and 1; got {tolerance!r}")
        self.settings = settings = Settings.of(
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
            phase_field=phase_field,
        )
        chosen = place_problem(settings, choose_device(device, precision))
        stages = plan.stages(settings, 0, started=True)
        plan.check_memory(settings, stages, chosen, ALONE)
        self.tolerance = tolerance or TOLERANCES[chosen.precision]
        self._grid = plan.grid_of(settings, settings.grid, chosen, ALONE)
        self._problem = Problem(self._grid, plan.formulation(settings, goal_of(settings, chosen), stages[0]))
        self._density: torch.Tensor | None = None
        self._home = torch.device("cpu")  # of the last density, as it was given

    def _field(self, given: Any, name: str) -> torch.Tensor:
        tensor = (
            given.detach()
            if isinstance(given, torch.Tensor)
            else self._grid.device.tensor(given, torch.float64)
        )
        if tensor.shape not in (self._grid.shape, (self._grid.voxels,)):
            raise InputError(
                f"the {name} has the shape {tuple(tensor.shape)}, and the grid is {self._grid.shape}"
            )
        return new_field(self._grid).copy_(tensor.reshape(self._grid.shape))

    def _like(self, given: Any, field: torch.Tensor) -> Any:
        field /= self._grid.voxels
        if isinstance(given, torch.Tensor):
            return field.view(given.shape).to(given.device)
        return field.cpu().numpy().reshape(getattr(given, "shape", field.shape))

    def value_and_gradient(self, density: Any) -> tuple[Any, Any]:
        self._density, gradient = self._field(density, "density"), new_field(self._grid)
        self._problem.evaluate(self._density, self.tolerance)
        self._problem.warn_unless_converged("the value and the gradient are inexact", stacklevel=2)
        self._problem.linearize(self._density)
        value = self._problem.model(self._density, None, gradient)
        if not isinstance(density, torch.Tensor):
            self._home = torch.device("cpu")
            return float(value), self._like(density, gradient)
        self._home = density.device
        return value.to(self._home), self._like(density, gradient)

    def hessian_product(self, direction: Any) -> Any:
        """At the density of the last `value_and_gradient`."""
        if self._density is None:
            raise InputError("call value_and_gradient first; the Hessian is taken at its density")
        field = self._field(direction, "direction")
        product = self._problem.product(self._density, field, new_field(self._grid), self.tolerance)
        self._problem.warn_unless_converged("the Hessian product is inexact", stacklevel=2)
        return self._like(direction, product)

    @property
    def tensor(self) -> torch.Tensor:
        """The effective stiffness or conductivity of the last density, in the solid's units."""
        if self._density is None:
            raise InputError("call value_and_gradient first; the tensor is that of its density")
        return (self._problem.objective.tensors(self._problem.base)[0] * self.settings.unit).to(self._home)

    @property
    def seconds(self) -> dict[str, float]:
        """The time so far in the solves, and in the sensitivities around them."""
        return self._problem.timers.seconds()
