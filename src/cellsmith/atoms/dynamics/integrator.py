"""A step of velocity Verlet, as one kernel before the force call and one after it.

    begin_step:  scale (csvr, nose-hoover), kick, strain (npt), drift, friction and noise (langevin), drift
    end_step:    kick, measure, and judge the step

Langevin's is the splitting BAOAB (Leimkuhler and Matthews, 2013). An atom moves within the directions of its
projector Q. Where the centre of mass is held, each atom loses the share m Q W of the net force and noise; W
is the inverse of the total mass in those directions. K + U, less what thermostat, barostat and swaps have
`supplied`, is the conserved energy.
"""

from enum import IntEnum
from typing import Generic, NamedTuple

import numpy as np
import torch
from ase.units import GPa, kB

from cellsmith.atoms.driver.method import LARGEST_NUMBER
from cellsmith.atoms.dynamics.barostat import Barostat, deform_cell, deformation_of, half_work
from cellsmith.atoms.dynamics.fields import Clock, Configuration, Move, own_atoms
from cellsmith.atoms.dynamics.thermostats import Bath, Thermostat, scaling_factor
from cellsmith.core.kernels import matrices
from cellsmith.core.kernels.launch import Array, kernel
from cellsmith.core.kernels.matrices import array, load_matrix, load_vector, scaled
from cellsmith.core.kernels.trace import Number, Pointer, Trace, Value
from cellsmith.potentials.batch import Membership, Status
from cellsmith.potentials.evaluator import LARGEST_GROWTH

# In a step, the conserved energy may change by the sum of these, and of the thermal spread of K.
JUMP_FLOOR = 0.05  # eV
JUMP_ROUNDING = 1e-6  # of U, which an outside model may add up in single precision
JUMP_SHARE = 0.3  # of the change in U. A mode's share is (omega dt / 2)^2, so this is 6 steps a period
DRIFT_SHARE = 0.5  # of the largest K: the most that a run without a thermostat may gain or lose in all
TOTALS = ("potential_energy", "kinetic_energy", "temperature_k", "volume", "pressure_gpa")


class RunEnd(IntEnum):
    """Of a slot that is DONE."""

    FINISHED = 0
    JUMPED = 1
    DRIFTED = 2
    EVAPORATED = 3


class Particles(NamedTuple, Generic[Array]):
    momenta: Array
    masses: Array
    free: Array  # Q
    # Of each slot.
    inverse_mass: Array  # W
    holds_centre: Array  # or else W serves only to tell the centre's motion from heat
    degrees_of_freedom: Array


class Measures(NamedTuple, Generic[Array]):
    """Of each slot, at its last step."""

    kinetic_energy: Array
    temperature_k: Array
    pressure_gpa: Array
    conserved_energy: Array
    totals: Array  # the sums of TOTALS, over the steps from 1
    flux: Array  # the sum of p p^T / m
    centre_velocity: Array
    supplied: Array
    last_energy: Array  # U, as the step began
    first_conserved: Array
    largest_kinetic: Array
    outcome: Array
    jump: Array  # of the conserved energy, where that ended the run


class _AtomLanes:
    """Atoms of a slot, one in each lane. A lane beyond them has no freedom and no momentum."""

    def __init__(self, k: Trace, particles: Particles[Pointer], row: Value, exists: Value) -> None:
        self._row = row
        self._exists = exists
        self.mass = k.where(exists, particles.masses.load(row, exists), 1.0)
        self.free = load_matrix(particles.free, row, exists)

    def load(self, source: Pointer) -> np.ndarray:
        return load_vector(source, self._row, self._exists)

    def store(self, target: Pointer, vector: np.ndarray) -> None:
        matrices.store(target, self._row, vector, self._exists)

    def share(self, per_mass: np.ndarray) -> np.ndarray:
        """Its momentum at a velocity of the centre, or its force at an acceleration."""
        return scaled(self.free @ per_mass, self.mass)

    def kicked(self, momentum: np.ndarray, forces: Pointer, of_centre: np.ndarray, time: Value) -> np.ndarray:
        return momentum + scaled(self.free @ self.load(forces) - self.share(of_centre), time)

    def kinetic(self, momentum: np.ndarray) -> Value:
        return 0.5 * matrices.dot(momentum, momentum) / self.mass

    def drifted(self, position: np.ndarray, momentum: np.ndarray, time: Value) -> np.ndarray:
        return position + scaled(momentum, time / self.mass)


class _VectorSum:
    """Of a vector, over the atoms."""

    def __init__(self, k: Trace, length: int) -> None:
        self._k = k
        self._parts = [k.variable(0, torch.float64, wide=True) for _ in range(length)]

    def add(self, vector: np.ndarray) -> None:
        for part, item in zip(self._parts, vector.flat, strict=True):
            part.set(part + item)

    def total(self) -> np.ndarray:
        return array(self._k.sum(part.get()) for part in self._parts)


def _centre_acceleration(
    k: Trace, forces: Pointer, particles: Particles[Pointer], members: Membership[Pointer]
) -> np.ndarray:
    """What is taken from the atoms to hold their centre, or zero."""
    net = _VectorSum(k, 3)
    for row, exists in own_atoms(k, members):
        atoms = _AtomLanes(k, particles, row, exists)
        net.add(atoms.free @ atoms.load(forces))
    acceleration = load_matrix(particles.inverse_mass, k.program) @ net.total()
    return array(k.where(particles.holds_centre[k.program], item, 0.0) for item in acceleration)


def _finish_langevin(
    k: Trace,
    positions: Pointer,
    particles: Particles[Pointer],
    members: Membership[Pointer],
    bath: Bath,
) -> Value:
    """Friction and noise, and the second half of the drift. Return the heat."""
    heat = k.variable(0, torch.float64, wide=True)
    net = _VectorSum(k, 3)
    for row, exists in own_atoms(k, members):
        atoms = _AtomLanes(k, particles, row, exists)
        momentum = atoms.load(particles.momenta)
        normals = atoms.free @ bath.noise.normals(row - members.start[k.program])
        noise = scaled(normals, k.sqrt((1 - bath.decay**2) * bath.kt * atoms.mass))
        net.add(noise)
        heat += -atoms.kinetic(momentum)
        atoms.store(particles.momenta, scaled(momentum, bath.decay) + noise)
    of_centre = load_matrix(particles.inverse_mass, k.program) @ net.total()
    k.barrier()
    for row, exists in own_atoms(k, members):
        atoms = _AtomLanes(k, particles, row, exists)
        momentum = atoms.load(particles.momenta) - atoms.share(of_centre)
        heat += atoms.kinetic(momentum)
        atoms.store(particles.momenta, momentum)
        atoms.store(positions, atoms.drifted(atoms.load(positions), momentum, bath.timestep / 2))
    return k.sum(heat)


@kernel
def begin_step(
    k: Trace,
    now: Configuration[Pointer],
    particles: Particles[Pointer],
    measures: Measures[Pointer],
    clock: Clock[Pointer],
    members: Membership[Pointer],
    barostat: Barostat[Pointer],
    thermostat: Thermostat[Pointer],
    *,
    scaling: str | None,
    has_friction: bool,
    strained: bool,
) -> None:
    """Under any thermostat, the centre's own motion dies away."""
    slot = k.program
    with k.when(clock.rests(k, members)):
        half_step = clock.timestep[slot] / 2
        if scaling:
            bath = thermostat.for_scaling(k, clock)
            degrees = particles.degrees_of_freedom[slot]
            thermal = 0.5 * kB * measures.temperature_k[slot] * degrees
            factor = scaling_factor(k, scaling, bath, thermal, degrees, thermostat.chain)
            centre_velocity = load_vector(measures.centre_velocity, slot)
        if strained:
            strain = load_matrix(barostat.last_strain, slot)
            deformation = deformation_of(strain)
            inverse = matrices.inverse(deformation)
        of_centre = _centre_acceleration(k, now.forces, particles, members)
        drift_time = half_step if has_friction else 2 * half_step
        gained = k.variable(0, torch.float64, wide=True)
        for row, exists in own_atoms(k, members):
            atoms = _AtomLanes(k, particles, row, exists)
            position = atoms.load(now.positions)
            momentum = atoms.load(particles.momenta)
            if scaling:
                along = atoms.share(centre_velocity)
                rescaled = scaled(momentum - along, factor) + scaled(along, bath.decay)
                gained += atoms.kinetic(rescaled) - atoms.kinetic(momentum)
                momentum = rescaled
            momentum = atoms.kicked(momentum, now.forces, of_centre, half_step)
            if strained:
                position = deformation @ position
                gained += atoms.kinetic(momentum @ inverse) - atoms.kinetic(momentum)
                momentum = momentum @ inverse
            atoms.store(particles.momenta, momentum)
            atoms.store(now.positions, atoms.drifted(position, momentum, drift_time))
        supplied = measures.supplied[slot] + k.sum(gained)
        k.barrier()
        if has_friction:
            friction = thermostat.for_friction(k, clock)
            supplied += _finish_langevin(k, now.positions, particles, members, friction)
        if strained:
            supplied += half_work(k, now, strain)
            deform_cell(k, now, deformation)
        measures.supplied[slot] = supplied
        measures.last_energy[slot] = now.energy[slot]
        clock.move[slot] = Move.STEP


def _last_kick(
    k: Trace, forces: Pointer, particles: Particles[Pointer], members: Membership[Pointer], time: Value
) -> tuple[np.ndarray, np.ndarray]:
    """Return the total momentum, and the sum of p p^T / m."""
    of_centre = _centre_acceleration(k, forces, particles, members)
    total = _VectorSum(k, 3)
    flux = _VectorSum(k, 9)
    for row, exists in own_atoms(k, members):
        atoms = _AtomLanes(k, particles, row, exists)
        momentum = atoms.kicked(atoms.load(particles.momenta), forces, of_centre, time)
        atoms.store(particles.momenta, momentum)
        total.add(momentum)
        flux.add(np.outer(momentum, scaled(momentum, 1 / atoms.mass)))
    return total.total(), flux.total().reshape(3, 3)


class _StepReading(NamedTuple):
    """What a step is judged by."""

    energy: Value
    volume: Value
    degrees: Value
    jump: Value  # of the conserved energy, in this step
    drift: Value  # of the same, since the start
    largest_kinetic: Value


def _outcome(
    k: Trace, reading: _StepReading, measures: Measures[Pointer], barostat: Barostat[Pointer], ensemble: str
) -> Value:
    slot = k.program
    spread = kB * measures.temperature_k[slot] * k.sqrt(reading.degrees * 0.5)
    of_modes = JUMP_SHARE * abs(reading.energy - measures.last_energy[slot])
    largest_jump = JUMP_FLOOR + JUMP_ROUNDING * abs(reading.energy) + of_modes + spread
    outcome: Number = RunEnd.FINISHED
    if ensemble == "nve":
        has_drifted = abs(reading.drift) > largest_jump + DRIFT_SHARE * reading.largest_kinetic
        outcome = k.where(has_drifted, RunEnd.DRIFTED, outcome)
    if ensemble == "npt":
        has_grown = reading.volume > LARGEST_GROWTH * barostat.first_volume[slot]
        outcome = k.where(has_grown & (barostat.target_pressure[slot] <= 0), RunEnd.EVAPORATED, outcome)
    return k.where(abs(reading.jump) > largest_jump, RunEnd.JUMPED, outcome)


@kernel
def end_step(
    k: Trace,
    now: Configuration[Pointer],
    particles: Particles[Pointer],
    measures: Measures[Pointer],
    clock: Clock[Pointer],
    members: Membership[Pointer],
    barostat: Barostat[Pointer],
    ghostly: Pointer,
    steps: Value,
    *,
    ensemble: str,
    may_meet: bool,
) -> None:
    """The first force call only measures. Once it has passed, atoms that `may_meet` are no overlap."""
    slot = k.program
    with k.when(clock.has_forces(k, members, Move.STEP)):
        step = clock.coming_step(k)
        is_first = step == 0
        momentum, flux = _last_kick(
            k, now.forces, particles, members, k.where(is_first, 0.0, clock.timestep[slot] / 2)
        )
        centre_velocity = load_matrix(particles.inverse_mass, slot) @ momentum
        kinetic = 0.5 * flux.trace()
        degrees = particles.degrees_of_freedom[slot]
        twice_thermal = k.maximum(2 * kinetic - momentum @ centre_velocity, 0.0)
        temperature = k.where(degrees > 0, twice_thermal / degrees, clock.kt(k)) / kB
        energy = now.energy[slot]
        volume = now.volume(k)
        outward = 2 * kinetic - load_matrix(now.virial, slot).trace()
        supplied = measures.supplied[slot]
        if ensemble == "npt":
            outward += clock.kt(k) * load_matrix(barostat.held_directions, slot).trace()
            supplied += half_work(k, now, load_matrix(barostat.last_strain, slot))
        pressure = k.where(volume > 0, outward / (3 * GPa * volume), 0.0)
        conserved = kinetic + energy - supplied

        first_conserved = k.where(is_first, conserved, measures.first_conserved[slot])
        largest_kinetic = k.maximum(kinetic, measures.largest_kinetic[slot])
        jump = k.where(is_first, 0.0, conserved - measures.conserved_energy[slot])
        reading = _StepReading(energy, volume, degrees, jump, conserved - first_conserved, largest_kinetic)
        outcome = _outcome(k, reading, measures, barostat, ensemble)
        is_finite = abs(conserved) < LARGEST_NUMBER
        is_good = is_finite & (outcome == RunEnd.FINISHED)
        status = k.where(is_good & (step < steps), Status.RUNNING, Status.DONE)
        terms = array([energy, kinetic, temperature, volume, pressure])
        totals = load_vector(measures.totals, slot, length=len(TOTALS)) + terms

        k.barrier()
        members.status[slot] = k.where(is_finite, status, Status.NOT_FINITE)
        measures.outcome[slot] = outcome
        measures.jump[slot] = k.where(outcome == RunEnd.DRIFTED, reading.drift, jump)
        with k.when(is_good):
            matrices.store(measures.totals, slot, totals, ~is_first)
            matrices.store(measures.flux, slot, flux)
            matrices.store(measures.centre_velocity, slot, centre_velocity)
            measures.kinetic_energy[slot] = kinetic
            measures.temperature_k[slot] = temperature
            measures.pressure_gpa[slot] = pressure
            measures.conserved_energy[slot] = conserved
            measures.supplied[slot] = supplied
            measures.first_conserved[slot] = first_conserved
            measures.largest_kinetic[slot] = largest_kinetic
            ghostly[slot] = may_meet
            clock.step[slot] = step
            clock.move[slot] = Move.AT_REST
