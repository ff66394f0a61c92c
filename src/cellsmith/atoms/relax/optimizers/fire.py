"""FIRE (Bitzek et al., Phys. Rev. Lett. 97, 170201, 2006), with ASE's constants.

While the power F.v is positive, v <- (1 - a) v + a |v| F / |F|, and after a delay dt grows and a shrinks.
Otherwise v <- 0 and dt halves. Between tests, ASE takes an Euler step and the paper a velocity-Verlet step.
"""

import torch
from torch import Tensor

from cellsmith.atoms.space.vectors import Vectors, assign

FIRST_DT = 0.1
LONGEST_DT = 1.0
DT_GROWTH = 1.1
DT_SHRINKAGE = 0.5
FIRST_MIXING = 0.1
MIXING_DECAY = 0.99
DELAY = 5  # steps downhill, before dt grows
LONGEST_MOVE = 0.2  # A, over a group's whole vector


class Fire:
    def __init__(self, vectors: Vectors, verlet: bool) -> None:
        self.vectors = vectors
        self.verlet = verlet
        self.velocity = vectors.declare("fire.velocity")
        self.dt = vectors.state.by_slot("fire.dt")
        self.mixing = vectors.state.by_slot("fire.mixing")
        self.streak = vectors.state.by_slot("fire.streak")

    def step(self, point: Tensor, gradient: Tensor, value: Tensor, first: Tensor, moving: Tensor) -> Tensor:
        dot = self.vectors.dot
        spread = self.vectors.spread
        force = -gradient
        v = self.velocity + spread(0.5 * self.dt) * force if self.verlet else self.velocity
        downhill = (dot(force, v) > 0) & ~first
        turn = self.mixing * (dot(v, v) / dot(force, force)).sqrt()
        v = torch.where(spread(downhill), spread(1 - self.mixing) * v + spread(turn) * force, 0.0)

        faster = self.streak > DELAY
        dt = torch.where(faster, (DT_GROWTH * self.dt).clamp(max=LONGEST_DT), self.dt)
        dt = torch.where(first, FIRST_DT, torch.where(downhill, dt, DT_SHRINKAGE * self.dt))
        mixing = torch.where(faster, MIXING_DECAY * self.mixing, self.mixing)
        kick = 0.5 if self.verlet else 1.0
        v = v + spread(kick * dt) * force

        assign(self.velocity, spread(moving), v)
        assign(self.dt, moving, dt)
        assign(self.mixing, moving, torch.where(downhill, mixing, FIRST_MIXING))
        assign(self.streak, moving, torch.where(downhill, self.streak + 1, 0.0))
        return spread(torch.minimum(dt, LONGEST_MOVE / dot(v, v).sqrt())) * v
