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
from cellsmith.atoms.dynamics.noise import Noise, Purpose
from cellsmith.core.kernels.launch import Array, blocks
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.core.kernels.walks import span

CHAIN_LENGTH = 6  # with 3, the variance of K in 32 atoms of copper was 16% too high after 6 ps
CHAIN_SUBSTEPS = 4


class Bath(NamedTuple):
    """What a thermostat does in one step."""

    kt: Value
    timestep: Value
    time: Value  # tau
    decay: Value  # exp(-timestep / tau)
    noise: Noise


def _bath(k: Trace, clock: Clock[Pointer], time: Value, purpose: Purpose) -> Bath:
    timestep = clock.timestep[k.program]
    noise = Noise(k, clock.random_key, clock.coming_step(k), purpose)
    return Bath(clock.kt(k), timestep, time, k.exp(-timestep / time), noise)


class Thermostat(NamedTuple, Generic[Array]):
    """Of each slot. The methods are for a kernel."""

    thermostat_time: Array  # tau
    friction_time: Array  # Langevin's tau, once the run has settled
    chain: Array  # [CHAIN_LENGTH]: the velocities v

    def for_scaling(self: "Thermostat[Any]", k: Trace, clock: Clock[Pointer]) -> Bath:
        return _bath(k, clock, self.thermostat_time[k.program], Purpose.RESCALING)

    def for_friction(self: "Thermostat[Any]", k: Trace, clock: Clock[Pointer]) -> Bath:
        slot = k.program
        settles = clock.step[slot] * clock.timestep[slot] < SETTLING_FS * fs
        time = k.where(settles, self.thermostat_time[slot], self.friction_time[slot])
        return _bath(k, clock, time, Purpose.FRICTION)


def _rescaling_factor(k: Trace, bath: Bath, kinetic: Value, degrees: Value) -> Value:
    """The equation's exact solution, from one normal number for each degree of freedom."""
    first = k.variable(0, torch.float64, wide=True)
    squares = k.variable(0, torch.float64, wide=True)  # of the others
    for item, _ in span(k, 0, blocks(degrees, 3)):
        for axis, normal in enumerate(bath.noise.normals(item)):
            degree = 3 * item + axis
            first += k.where(degree == 0, normal, 0.0)
            squares += k.where((degree > 0) & (degree < degrees), normal**2, 0.0)
    fresh = (1 - bath.decay) * bath.kt / 2
    along = k.sqrt(bath.decay * kinetic) + k.sqrt(fresh) * k.sum(first)
    factor = k.sqrt((along**2 + fresh * k.sum(squares)) / kinetic)
    return k.where(kinetic > 0, k.where(along < 0, -factor, factor), 1.0)


def _chain_factor(k: Trace, bath: Bath, kinetic: Value, degrees: Value, chain: Pointer) -> Value:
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


def scaling_factor(k: Trace, kind: str, bath: Bath, kinetic: Value, degrees: Value, chain: Pointer) -> Value:
    if kind == "csvr":
        return _rescaling_factor(k, bath, kinetic, degrees)
    return _chain_factor(k, bath, kinetic, degrees, chain)
