"""The thermostats that scale all momenta of a structure by one factor. These are parts of a kernel.

With K the kinetic energy of d degrees of freedom, and tau the coupling's time:

    csvr          dK = (d kT / 2 - K) dt / tau + sqrt(2 K kT / tau) dW     Bussi, Donadio and Parrinello, 2007
    nose-hoover   dp = -v1 p dt,  dv1 = ((2 K / (d kT) - 1) / tau^2 - v1 v2) dt, and so on along the chain
                                                                           Martyna, Klein and Tuckerman, 1992
"""

from typing import Any, Generic, NamedTuple

import torch
from ase.units import fs

from cellsmith.atoms.dynamics.defaults import SETTLING_FS
from cellsmith.atoms.dynamics.fields import Clock
from cellsmith.atoms.dynamics.noise import Noise
from cellsmith.core.kernels.launch import Array
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.core.kernels.walks import span

CHAIN_LENGTH = 6  # with 3, the variance of K in 32 atoms of copper was 16% too high after 6 ps
CHAIN_SUBSTEPS = 4


class Thermostat(NamedTuple, Generic[Array]):
    """Of each slot."""

    settling_time: Array  # tau, at first
    thermostat_time: Array
    chain: Array  # [CHAIN_LENGTH]: the velocities v

    def time(self: "Thermostat[Any]", k: Trace, clock: Clock[Pointer]) -> Value:
        slot = k.program
        settles = clock.step[slot] * clock.timestep[slot] < SETTLING_FS * fs
        return k.where(settles, self.settling_time[slot], self.thermostat_time[slot])


class Bath(NamedTuple):
    """What a thermostat does in one step."""

    kt: Value
    timestep: Value
    time: Value  # tau
    decay: Value  # exp(-timestep / tau)
    noise: Noise


def rescaling_factor(k: Trace, bath: Bath, kinetic: Value, degrees: Value) -> Value:
    """The equation's exact solution, from one normal number for each degree of freedom."""
    squares = k.variable(0, torch.float64, wide=True)
    for item, exists in span(k, 1, degrees - 1):
        squares += k.where(exists, bath.noise.normals(item)[0] ** 2, 0.0)
    fresh = (1 - bath.decay) * bath.kt / 2
    along = k.sqrt(bath.decay * kinetic) + k.sqrt(fresh) * bath.noise.normals(0)[0]
    factor = k.sqrt((along**2 + fresh * k.sum(squares)) / kinetic)
    return k.where(kinetic > 0, k.where(along < 0, -factor, factor), 1.0)


def chain_factor(k: Trace, bath: Bath, kinetic: Value, degrees: Value, chain: Pointer) -> Value:
    """Advance the chain by a symmetric splitting: down it, the momenta, and up again."""
    places = [CHAIN_LENGTH * k.program + link for link in range(CHAIN_LENGTH)]
    velocities = [k.variable(chain[place], torch.float64) for place in places]
    factor = k.variable(1, torch.float64)
    substep = bath.timestep / CHAIN_SUBSTEPS

    def push(link: int) -> None:
        if link == 0:
            drive = 2 * kinetic * factor**2 / (degrees * bath.kt * bath.time**2)
        else:
            drive = velocities[link - 1] ** 2 * (degrees if link == 1 else 1)
        drag = k.exp(-velocities[link + 1] * substep / 4) if link + 1 < CHAIN_LENGTH else 1.0
        velocities[link].set((velocities[link] * drag + (drive - 1 / bath.time**2) * substep / 2) * drag)

    for _ in k.range(0, CHAIN_SUBSTEPS):
        for link in reversed(range(CHAIN_LENGTH)):
            push(link)
        factor.set(factor * k.exp(-velocities[0] * substep))
        for link in range(CHAIN_LENGTH):
            push(link)
    k.barrier()
    for place, velocity in zip(places, velocities, strict=True):
        chain[place] = velocity
    return factor.get()
