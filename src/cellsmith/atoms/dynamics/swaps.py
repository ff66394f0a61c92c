"""Metropolis swaps: two atoms of different elements exchange places, with the chance min(1, exp(-dU / kT)).

Each atom keeps its element, mass, momentum and labels, so the kinetic energy does not change. A trial picks
one of the pairs of elements that the structure has, and then an atom of each. Its reverse is as likely.
"""

from typing import Generic, NamedTuple

import numpy as np
import torch

from cellsmith.atoms.dynamics.fields import Clock, Configuration, Move, copy_configuration
from cellsmith.atoms.dynamics.noise import Noise, Purpose
from cellsmith.core.errors import InputError
from cellsmith.core.kernels import matrices
from cellsmith.core.kernels.launch import Array, Count, kernel
from cellsmith.core.kernels.matrices import load_vector
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.potentials.batch import Membership, Status


class Candidates(NamedTuple):
    """Of one structure, on the host."""

    order: np.ndarray  # its atoms' numbers, with those that may swap sorted by element
    ranges: np.ndarray  # [pairs, 2 elements, 2]: where in `order` an element starts, and its count
    choices: np.ndarray  # [pairs]: first the pairs that it has both elements of
    choice_count: int


class Swaps(NamedTuple, Generic[Array, Count]):
    """The `Candidates` of each slot, and its tally for each pair."""

    swap_order: Array
    swap_ranges: Array
    swap_choices: Array
    swap_choice_count: Array
    swaps_tried: Array
    swaps_accepted: Array
    pairs: Count
    every: Count  # steps


def find_candidates(numbers: np.ndarray, is_free: np.ndarray, pairs: list[list[int]]) -> Candidates:
    """An atom that a constraint holds, even in one direction, keeps its place."""
    elements = np.where(is_free, numbers, -1)
    order = np.argsort(elements, kind="stable")
    starts = np.searchsorted(elements[order], pairs)
    counts = np.searchsorted(elements[order], pairs, side="right") - starts
    possible = counts.all(axis=1)
    if not possible.any():
        raise InputError("it has nothing to swap: no pair has free atoms of both its elements")
    ranges = np.stack([starts, counts], axis=-1)
    return Candidates(order, ranges, np.argsort(~possible, kind="stable"), int(possible.sum()))


class _Exchange(NamedTuple):
    pair: Value  # its place in the tallies
    rows: list[Value]
    uniform: Value  # for its acceptance


def _trial(k: Trace, swaps: Swaps[Pointer, Value], clock: Clock[Pointer], start: Value) -> _Exchange:
    slot = k.program
    uniforms = Noise(k, clock.random_key, clock.coming_step(k), Purpose.SWAP).uniforms(0)
    choice = (uniforms[2] * swaps.swap_choice_count[slot]).to(torch.int64)
    pair = swaps.pairs * slot + swaps.swap_choices[swaps.pairs * slot + choice]
    rows = []
    for side in range(2):
        first, count = load_vector(swaps.swap_ranges, 2 * pair + side, length=2)
        rows.append(start + swaps.swap_order[start + first + (uniforms[side] * count).to(torch.int64)])
    return _Exchange(pair, rows, uniforms[3])


@kernel
def begin_swap(
    k: Trace,
    now: Configuration[Pointer],
    before: Configuration[Pointer],
    swaps: Swaps[Pointer, Value],
    clock: Clock[Pointer],
    members: Membership[Pointer],
) -> None:
    slot = k.program
    tried = k.variable(0, torch.int64)
    for pair in k.range(0, swaps.pairs):
        tried += swaps.swaps_tried[swaps.pairs * slot + pair]
    with k.when(clock.rests(k, members) & (tried < clock.coming_step(k) // swaps.every)):
        rows = _trial(k, swaps, clock, members.start[slot]).rows
        copy_configuration(k, before, now, members)
        for target, source in (rows, rows[::-1]):
            matrices.store(now.positions, target, load_vector(before.positions, source))
        clock.move[slot] = Move.SWAP


@kernel
def end_swap(
    k: Trace,
    now: Configuration[Pointer],
    before: Configuration[Pointer],
    swaps: Swaps[Pointer, Value],
    clock: Clock[Pointer],
    members: Membership[Pointer],
    supplied: Pointer,
    *,
    then: int,
) -> None:
    """`then` is the move that follows. With swaps alone it is a step of no length, which ends at once."""
    slot = k.program
    with k.when(clock.has_forces(k, members, Move.SWAP)):
        trial = _trial(k, swaps, clock, members.start[slot])
        rise = now.energy[slot] - before.energy[slot]
        accepted = rise <= -clock.kt(k) * k.log(trial.uniform)
        total = supplied[slot] + k.where(accepted, rise, 0.0)
        tried = swaps.swaps_tried[trial.pair] + 1
        taken = swaps.swaps_accepted[trial.pair] + accepted.to(torch.int64)
        k.barrier()
        with k.when(~accepted):
            copy_configuration(k, now, before, members)
        with k.when(rise != rise):  # NaN
            members.status[slot] = Status.NOT_FINITE
            members.active[slot] = False
        supplied[slot] = total
        swaps.swaps_tried[trial.pair] = tried
        swaps.swaps_accepted[trial.pair] = taken
        clock.move[slot] = then
