"""What the kernels of dynamics share. Each has one program for each slot, and works in ASE's units.

A slot rests between force calls with its positions, momenta and forces all of one instant. `place` starts a
move only from that rest, so it is harmless to repeat, and `advance` ends the move. A trial, which is a swap
or a probe of the cell's stiffness, takes a force call of its own, and can be taken back.
"""

from collections.abc import Iterator
from enum import IntEnum
from typing import Any, Generic, NamedTuple

from cellsmith.core.kernels import matrices
from cellsmith.core.kernels.launch import Array
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.core.kernels.walks import span
from cellsmith.potentials.batch import Membership, Status


class Move(IntEnum):
    """What a slot's next force call is for."""

    AT_REST = 0
    STEP = 1
    SWAP = 2
    PROBE = 3


class Configuration(NamedTuple, Generic[Array]):
    """A geometry with its results: the batch's, or a copy from before a trial."""

    positions: Array
    forces: Array
    cell: Array
    lattice: Array
    energy: Array
    virial: Array

    def volume(self: "Configuration[Any]", k: Trace) -> Value:
        return abs(matrices.determinant(matrices.load_matrix(self.cell, k.program)))


class Clock(NamedTuple, Generic[Array]):
    """Of each slot. The methods are for a kernel."""

    move: Array
    step: Array  # the last that is complete; -1 before the first force call
    timestep: Array
    random_key: Array
    first_kt: Array  # the bath's, at step 0
    kt_slope: Array  # with each step

    def rests(self: "Clock[Any]", k: Trace, members: Membership[Pointer]) -> Value:
        return (members.status[k.program] == Status.RUNNING) & (self.move[k.program] == Move.AT_REST)

    def has_forces(self: "Clock[Any]", k: Trace, members: Membership[Pointer], move: Move) -> Value:
        return members.active[k.program] & (self.move[k.program] == move)

    def coming_step(self: "Clock[Any]", k: Trace) -> Value:
        return self.step[k.program] + 1

    def kt(self: "Clock[Any]", k: Trace) -> Value:
        """The bath's, in the coming step."""
        return k.maximum(self.first_kt[k.program] + self.kt_slope[k.program] * self.coming_step(k), 0.0)


def own_atoms(k: Trace, members: Membership[Pointer]) -> Iterator[tuple[Value, Value]]:
    return span(k, members.start[k.program], members.size[k.program])


def copy_configuration(
    k: Trace, target: Configuration[Pointer], source: Configuration[Pointer], members: Membership[Pointer]
) -> None:
    slot = k.program
    k.barrier()
    for item, exists in span(k, 3 * members.start[slot], 3 * members.size[slot]):
        target.positions.store(item, source.positions.load(item, exists), exists)
        target.forces.store(item, source.forces.load(item, exists), exists)
    for item, exists in span(k, 9 * slot, 9):
        target.cell.store(item, source.cell.load(item, exists), exists)
        target.lattice.store(item, source.lattice.load(item, exists), exists)
        target.virial.store(item, source.virial.load(item, exists), exists)
    target.energy[slot] = source.energy[slot]
    k.barrier()
