"""Pair potentials, the same for every element. Both agree with ASE's calculators of the same name."""

import copy
from abc import abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from cellsmith.core.device import Device, choose_device
from cellsmith.core.errors import InputError
from cellsmith.core.keywords import known_keywords
from cellsmith.core.options import as_positive
from cellsmith.core.trust import place
from cellsmith.potentials.assembly import Assembly
from cellsmith.potentials.batch import Batch
from cellsmith.potentials.neighbours import Neighbours
from cellsmith.potentials.potential import Description, Term
from cellsmith.potentials.sums import Additive


class PairPotential(Additive, Term):
    cutoff: float
    bytes_per_edge = 120

    def __init__(
        self,
        cutoff: float,
        device: str | torch.device | Device | None,
        precision: str,
        parameters: dict[str, float],
    ) -> None:
        self.device = place(choose_device(device, precision), [])
        self.parameters = {name: as_positive(name, value) for name, value in parameters.items()}
        self.cutoff = as_positive("cutoff", cutoff)

    @abstractmethod
    def pair(self, r: Tensor) -> tuple[Tensor, Tensor]:
        """A pair's energy and its slope."""

    def on_cpu(self) -> "PairPotential":
        twin = copy.copy(self)
        twin.device = self.device.on_cpu()
        return twin

    def describe(self) -> Description:
        return {"model": self.name, "cutoff": self.cutoff, **self.parameters}

    def bind(self, batch: Batch, neighbours: Neighbours) -> Callable[[], None]:
        assembly = Assembly(batch, neighbours)
        column = torch.arange(neighbours.width, device=self.device.where)

        def call() -> None:
            exists = column < neighbours.counts[:, None]
            r = torch.where(exists, neighbours.vectors.square().sum(1).sqrt(), self.cutoff)
            energy, slope = self.pair(r)
            torch.sum(0.5 * energy * exists, dim=1, dtype=torch.float64, out=assembly.term.energies)
            torch.mul(neighbours.vectors, (0.5 * slope / r)[:, None], out=assembly.term.gradients)
            assembly()

        return call


class LennardJones(PairPotential):
    """4 epsilon ((sigma / r)^12 - (sigma / r)^6), shifted to zero at the cutoff, by default 3 sigma."""

    name = "lennard-jones"

    @known_keywords
    def __init__(
        self,
        epsilon: float = 1.0,
        sigma: float = 1.0,
        cutoff: float | None = None,
        device: str | torch.device | Device | None = None,
        precision: str = "double",
    ) -> None:
        if cutoff is None:
            cutoff = 3 * as_positive("sigma", sigma)
        super().__init__(cutoff, device, precision, {"epsilon": epsilon, "sigma": sigma})
        self.epsilon = epsilon
        self.sigma = sigma

    def pair(self, r: Tensor) -> tuple[Tensor, Tensor]:
        x = (self.sigma / r) ** 6
        end = (self.sigma / self.cutoff) ** 6
        energy = 4 * self.epsilon * (x * (x - 1) - end * (end - 1))
        slope = -24 * self.epsilon * x * (2 * x - 1) / r
        return energy, slope


class Morse(PairPotential):
    """epsilon x (x - 2) with x = exp(rho0 (1 - r / r0)), switched off from rcut1 r0 to rcut2 r0."""

    name = "morse"

    @known_keywords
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
        cutoff = as_positive("rcut2", rcut2) * as_positive("r0", r0)
        super().__init__(
            cutoff, device, precision, {"epsilon": epsilon, "r0": r0, "rho0": rho0, "rcut1": rcut1}
        )
        if rcut2 <= rcut1:
            raise InputError(f"rcut2 must be above rcut1, but they are {rcut2} and {rcut1}")
        self.epsilon = epsilon
        self.r0 = r0
        self.rho0 = rho0
        self.fade = (rcut2 - rcut1) * r0

    def pair(self, r: Tensor) -> tuple[Tensor, Tensor]:
        x = torch.exp(self.rho0 * (1 - r / self.r0))
        energy = self.epsilon * x * (x - 2)
        slope = -2 * self.epsilon * self.rho0 / self.r0 * x * (x - 1)
        s = ((self.cutoff - r) / self.fade).clamp(0, 1)
        switch = s**3 * (10 - 15 * s + 6 * s * s)
        switch_slope = -30 * (s * (1 - s)) ** 2 / self.fade
        return energy * switch, slope * switch + energy * switch_slope
