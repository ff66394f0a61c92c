"""Stochastic cell rescaling (Bernetti and Bussi, 2020; Del Tatto, Raiteri, Bernetti and Bussi, 2022).

In a step, positions and the cell take the strain exp(e), and momenta its inverse:

    e = A [b (sum p p^T / m - virial + kT (I + C) - P V I) + sqrt(2 kT b) R],    b = dt / (3 tau S)

A projects on the strains allowed, and R is a matrix of normal numbers. C projects on the directions in which
the centre of mass is held, and gives back their share of the pressure. The volume then has the weight
V^N exp(-(U + P V) / kT), for any S.

S = d^2 E / d(ln V)^2 is the cell's stiffness, so tau means the same for a gas as for diamond. A probe
measures it with one force call: at the start, ever more seldom after that, and where the cell has shrunk.
"""

from typing import Generic, NamedTuple

import numpy as np
import torch

from cellsmith.atoms.dynamics.fields import Clock, Configuration, Move, copy_configuration
from cellsmith.atoms.dynamics.noise import Noise, Purpose
from cellsmith.core.kernels import matrices
from cellsmith.core.kernels.launch import Array, kernel
from cellsmith.core.kernels.matrices import IDENTITY, load_matrix, scaled
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.core.kernels.walks import span
from cellsmith.potentials.batch import Membership

PROBE_STRAIN = 1e-3
FIRST_PROBE_GAP = 16  # steps
PROBE_GAP_GROWTH = 4  # S ends up constant, as the exact distribution needs
PROBED_SHRINKAGE = 0.95  # of the volume at the last probe; a solid is then a quarter stiffer
LEAST_STIFFNESS = 1e-4  # eV an atom, for a gas at 0 K
FASTEST_RATE = 5.0  # of ln V, in 1 / tau. It binds only far from equilibrium
STRAIN_LANES = 32  # of `draw_strain`, which needs nine; this is a warp
SERIES_ORDER = 4  # of exp(e), where e is at most a few percent


class Barostat(NamedTuple, Generic[Array]):
    """Of each slot."""

    target_pressure: Array
    barostat_time: Array  # tau
    allowed_strains: Array  # A, as [9, 9]
    held_directions: Array  # C
    stiffness: Array  # S
    probed_volume: Array
    next_probe: Array  # a step
    first_volume: Array
    last_strain: Array  # e


@kernel
def draw_strain(
    k: Trace,
    now: Configuration[Pointer],
    barostat: Barostat[Pointer],
    clock: Clock[Pointer],
    members: Membership[Pointer],
    flux: Pointer,
) -> None:
    """Set e for the coming step. A lane is one of its nine components, and `flux` is the sum of p p^T / m."""
    slot = k.program
    with k.when(clock.rests(k, members)):
        exists = k.lane < 9
        own = 9 * slot + k.lane

        def allowed(strain: Value, component: Value) -> Value:
            return k.sum(barostat.allowed_strains.load(9 * (9 * slot + component) + k.lane, exists) * strain)

        kt = clock.kt(k)
        pace = clock.timestep[slot] / barostat.barostat_time[slot]
        mobility = pace / (3 * barostat.stiffness[slot])
        on_diagonal = k.where(k.lane % 4 == 0, kt - barostat.target_pressure[slot] * now.volume(k), 0.0)
        outward = flux.load(own, exists) - now.virial.load(own, exists)
        drift = mobility * (outward + kt * barostat.held_directions.load(own, exists) + on_diagonal)
        square = k.variable(0, torch.float64)
        for component in k.range(0, 9):
            square += allowed(drift, component) ** 2
        brake = k.minimum(FASTEST_RATE * pace / k.sqrt(3 * square), 1.0)
        normal = Noise(k, clock.random_key, clock.coming_step(k), Purpose.BAROSTAT).normals(k.lane)[0]
        strain = brake * drift + k.sqrt(2 * kt * mobility) * normal
        for component in k.range(0, 9):
            barostat.last_strain[9 * slot + component] = allowed(strain, component)


def deformation_of(strain: np.ndarray) -> np.ndarray:
    deformation = IDENTITY
    for order in range(SERIES_ORDER, 0, -1):
        deformation = IDENTITY + scaled(strain @ deformation, 1 / order)
    return deformation


def deform_cell(k: Trace, now: Configuration[Pointer], deformation: np.ndarray) -> None:
    cell = load_matrix(now.cell, k.program) @ deformation.T
    lattice = load_matrix(now.lattice, k.program) @ deformation.T
    k.barrier()
    matrices.store(now.cell, k.program, cell)
    matrices.store(now.lattice, k.program, lattice)


def half_work(k: Trace, now: Configuration[Pointer], strain: np.ndarray) -> Value:
    """The strain's work on the potential is the sum of this before and after it, by the trapezoid rule."""
    return 0.5 * matrices.dot(load_matrix(now.virial, k.program).flat, strain.flat)


@kernel
def begin_probe(
    k: Trace,
    now: Configuration[Pointer],
    before: Configuration[Pointer],
    barostat: Barostat[Pointer],
    clock: Clock[Pointer],
    members: Membership[Pointer],
) -> None:
    slot = k.program
    has_shrunk = now.volume(k) < PROBED_SHRINKAGE * barostat.probed_volume[slot]
    with k.when(clock.rests(k, members) & (has_shrunk | (clock.step[slot] >= barostat.next_probe[slot]))):
        copy_configuration(k, before, now, members)
        for item, exists in span(k, 3 * members.start[slot], 3 * members.size[slot]):
            now.positions.store(item, (1 + PROBE_STRAIN) * before.positions.load(item, exists), exists)
        deform_cell(k, now, (1 + PROBE_STRAIN) * IDENTITY)
        clock.move[slot] = Move.PROBE


@kernel
def end_probe(
    k: Trace,
    now: Configuration[Pointer],
    before: Configuration[Pointer],
    barostat: Barostat[Pointer],
    clock: Clock[Pointer],
    members: Membership[Pointer],
) -> None:
    slot = k.program
    with k.when(clock.has_forces(k, members, Move.PROBE)):
        change = (load_matrix(now.virial, slot) - load_matrix(before.virial, slot)).trace()
        of_gas = (members.size[slot] + 1) * (clock.kt(k) + LEAST_STIFFNESS)
        copy_configuration(k, now, before, members)
        barostat.stiffness[slot] = abs(change) / (9 * PROBE_STRAIN) + of_gas
        barostat.probed_volume[slot] = before.volume(k)
        barostat.next_probe[slot] = PROBE_GAP_GROWTH * clock.step[slot] + FIRST_PROBE_GAP
        clock.move[slot] = Move.AT_REST
