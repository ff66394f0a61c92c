"""The default optimizer. A step minimizes the model in which the tensor is linearized, and takes no solve."""

import math

from torch import Tensor

from cellsmith.topology.optimizers.model import ProximalModel
from cellsmith.topology.optimizers.outer import TINY, DesignOptimizer, read
from cellsmith.topology.problem.problem import GridProblem

MODEL_STEPS = 8  # more gained nothing
REGULARIZED_MODEL_STEPS = 15  # the interface energy slows the descent
LEAST_FIRST_WEIGHT = 1e-12  # for a start that is stationary
# The least and greatest factors by which one step changes the proximal weight. A loss must raise it.
AFTER_A_GAIN = (1 / 3, 4)
AFTER_A_LOSS = (2, 10)


class Linearized(DesignOptimizer):
    def __init__(self, problem: GridProblem, x: Tensor) -> None:
        super().__init__(problem, x)
        self.model = ProximalModel(problem, x)
        self.gradient = self.model.gradient
        self._distance = 0.0  # the last step's mean square

    def propose(self) -> tuple[Tensor, float]:
        self.proximal_weight = self.proximal_weight or max(self.gradient_rms, LEAST_FIRST_WEIGHT)
        self.model.begin(self.proximal_weight)
        self.model.run(REGULARIZED_MODEL_STEPS if self.problem.regularization else MODEL_STEPS)
        least, self._distance = read(self.model.state.value, self.model.state.distance)
        return self.model.point, self.value - least + 0.5 * self.proximal_weight * self._distance

    def adapt(self, gain: float) -> None:
        """Move the proximal weight toward the curvature that the model lacked along this step."""
        assert self.proximal_weight is not None
        lacking = math.inf
        if gain > -math.inf:
            lacking = 2 * (self.predicted - gain) / max(self._distance, TINY)
        low, high = AFTER_A_GAIN if gain > 0 else AFTER_A_LOSS
        self.proximal_weight = min(max(lacking, low * self.proximal_weight), high * self.proximal_weight)
