"""Pair potentials, the same for every element. Both agree with ASE's calculators of the same name."""

import copy
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cellsmith.core.device import Device, choose_device
from cellsmith.core.errors import InputError
from cellsmith.core.trust import place
from cellsmith.potentials.assembly import Assembly
from cellsmith.potentials.batch import Batch, Potential
from cellsmith.potentials.neighbours import Neighbours


class PairPotential(Potential):
    bytes_per_edge = 120

    def __init__(
        self, cutoff: float, device: str | torch.device | Device | None, precision: str, **parameters: float
    ) -> None:
        self.device = place(choose_device(device, precision), [])
        self.cutoff = cutoff
        self.parameters = parameters
        for name, value in (parameters | {"cutoff": cutoff}).items():
            if not 0 < value < float("inf"):
                raise InputError(f"{name} must be positive, not {value}")

    @abstractmethod
    def pair(self, r: Tensor) -> tuple[Tensor, Tensor]:
        """A pair's energy and its slope."""

    def on_cpu(self) -> Potential:
        twin = copy.copy(self)
        twin.device = self.device.on_cpu()
        return twin

    def describe(self) -> dict[str, Any]:
        return {"model": self.name, "cutoff": self.cutoff, **self.parameters}

    def bind(self, batch: Batch, neighbours: Neighbours) -> Callable[[], None]:
        assembly = Assembly(batch, neighbours)
        column = torch.arange(neighbours.width, device=self.device.where)

        def call() -> None:
            exists = column < neighbours.counts[:, None]
            r = torch.where(exists, neighbours.vectors.square().sum(1).sqrt(), self.cutoff)
            energy, slope = self.pair(r)
            shares = torch.sum(0.5 * energy * exists, dim=1, dtype=torch.float64)
            torch.where(batch.active[batch.slot], shares, assembly.energies, out=assembly.energies)
            torch.mul(neighbours.vectors, (0.5 * slope / r)[:, None], out=assembly.gradients)
            assembly()

        return call


class LennardJones(PairPotential):
    """4 epsilon ((sigma / r)^12 - (sigma / r)^6), shifted to zero at the cutoff, by default 3 sigma."""

    name = "lennard-jones"

    def __init__(
        self,
        epsilon: float = 1.0,
        sigma: float = 1.0,
        cutoff: float | None = None,
        device: str | torch.device | Device | None = None,
        precision: str = "double",
    ) -> None:
        super().__init__(
            3 * sigma if cutoff is None else cutoff, device, precision, epsilon=epsilon, sigma=sigma
        )
        self.epsilon, self.sigma = epsilon, sigma

    def pair(self, r: Tensor) -> tuple[Tensor, Tensor]:
        x, end = (self.sigma / r) ** 6, (self.sigma / self.cutoff) ** 6
        return 4 * self.epsilon * (x * (x - 1) - end * (end - 1)), -24 * self.epsilon * x * (2 * x - 1) / r


class Morse(PairPotential):
    """epsilon x (x - 2) with x = exp(rho0 (1 - r / r0)), switched off from rcut1 r0 to rcut2 r0."""

    name = "morse"

    def __init__(
        self,
        epsilon: float = 1.0,
        r0: float = 1.0,
        rho0: float = 6.0,
        rcut1: float = 1.9,
        rcut2: float = 2.7,
        device: str | torch.device | Device | None = None,
        precision: str = "double",
    ) -> None:
        super().__init__(rcut2 * r0, device, precision, epsilon=epsilon, r0=r0, rho0=rho0, rcut1=rcut1)
        if rcut2 <= rcut1:
            raise InputError(f"rcut2 must be above rcut1, but they are {rcut2} and {rcut1}")
        self.epsilon, self.r0, self.rho0, self.fade = epsilon, r0, rho0, (rcut2 - rcut1) * r0

    def pair(self, r: Tensor) -> tuple[Tensor, Tensor]:
        x, s = torch.exp(self.rho0 * (1 - r / self.r0)), ((self.cutoff - r) / self.fade).clamp(0, 1)
        energy, slope = self.epsilon * x * (x - 2), -2 * self.epsilon * self.rho0 / self.r0 * x * (x - 1)
        switch, switch_slope = s**3 * (10 - 15 * s + 6 * s * s), -30 * (s * (1 - s)) ** 2 / self.fade
        return energy * switch, slope * switch + energy * switch_slope
