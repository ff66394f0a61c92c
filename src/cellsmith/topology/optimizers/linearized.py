"""The default optimizer. A step minimizes the model in which the tensor is linearized, and takes no solve."""

import math
from typing import NamedTuple

from torch import Tensor

from cellsmith.topology.optimizers.model import ProximalModel
from cellsmith.topology.optimizers.outer import TINY, DesignOptimizer, read
from cellsmith.topology.problem.problem import GridProblem

LEAST_FIRST_WEIGHT = 1e-12  # for a start that is stationary
GREATEST_RISE = 4  # of the proximal weight after a gain
AFTER_A_LOSS = (2, 10)  # the least and greatest factors by which it then rises
MOMENTUM_DELAY = 3  # after n gains in a row, n / (n + 3) of the momentum acts, as in Nesterov's method


class Tuning(NamedTuple):
    model_steps: int
    by_energy: bool  # whether the proximal term follows the strain energy
    momentum: float
    margin: float  # the proximal weight, over the curvature that the model lacked
    greatest_fall: float  # of that weight in one step


# A filter spreads each change over many voxels, and a stage ends before its valley does.
FILTERED = Tuning(model_steps=8, by_energy=False, momentum=0.0, margin=1, greatest_fall=3)
# A phase field must come to rest, and so must a correction. Without a margin their stiffest modes go on
# swinging, and without momentum their interfaces creep.
TO_REST = Tuning(model_steps=10, by_energy=True, momentum=0.9, margin=2, greatest_fall=2)


class Linearized(DesignOptimizer):
    def __init__(self, problem: GridProblem, x: Tensor, to_rest: bool = False) -> None:
        super().__init__(problem, x)
        self.tuning = TO_REST if to_rest or problem.regularization else FILTERED
        self.model = ProximalModel(problem, x, self.tuning.by_energy)
        self.gradient = self.model.gradient
        self._distance = 0.0  # the last step's mean square, in the model's metric
        self._gains = 0  # in a row

    def propose(self) -> tuple[Tensor, float]:
        self.proximal_weight = self.proximal_weight or max(self.gradient_rms, LEAST_FIRST_WEIGHT)
        momentum = self.tuning.momentum * self._gains / (self._gains + MOMENTUM_DELAY)
        self.model.begin(self.proximal_weight, momentum)
        self.model.run(self.tuning.model_steps)
        state = self.model.state
        least, proximal, self._distance = read(state.value, state.proximal, state.distance)
        return self.model.point, self.value - (least - proximal)

    def adapt(self, gain: float) -> None:
        """Move the proximal weight toward the curvature that the model lacked along this step."""
        assert self.proximal_weight is not None
        lacking = math.inf
        if gain > -math.inf:
            lacking = 2 * (self.predicted - gain) / max(self._distance, TINY)
        if gain > 0:
            self.model.remember_step()
            self._gains += 1
            lacking *= self.tuning.margin
            low, high = 1 / self.tuning.greatest_fall, GREATEST_RISE
        else:
            self._gains = 0
            low, high = AFTER_A_LOSS
        self.proximal_weight = min(max(lacking, low * self.proximal_weight), high * self.proximal_weight)
