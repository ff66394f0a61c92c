"""What each inner image sees of its band: the tangent, its neighbours' distances, and the force that is left.

The tangent is the improved one of Henkelman and Jonsson (2000). The force is the true one across it, and a
spring's along it. A climbing image has the whole true force. A program is a slot, which holds an image.
"""

from typing import Generic, NamedTuple

import torch

from cellsmith.atoms.bands.algebra import ImageVector
from cellsmith.core.kernels.launch import Array, Count, kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.potentials.batch import Membership, Status

SPRING = 0.1  # eV/A^2, as in ASE. It only says how uneven the images' spacing may stay
PROMINENCE = 0.01  # eV. An image that is so far above both neighbours climbs too, on a second hump
ON_PATH = 0.3  # eV/A across the band. Under a larger force, such an image may be only a kink
FOLDED = -0.3  # the cosine of a turn. At a sharper one the tangent is the chord, or the image would run off
LONGEST_SEARCH = 15  # calls. An image that is then still below an end is not the barrier, and stops climbing
TINY = 1e-12  # keeps level or coincident images from dividing by zero


class Chain(NamedTuple, Generic[Array, Count]):
    """The bands of a batch. The ends are members too, and always rest."""

    positions: Array
    gradients: Array  # that the constraints leave
    energies: Array
    places: Array  # of each slot in its band, from 0 at the start
    calls: Array
    kicked_at: Array  # an image's calls before its kick, or 0
    images: Count  # between the ends


class Outlook(NamedTuple, Generic[Array]):
    """Of each inner image, at this step."""

    is_live: Array  # its band has new forces
    climbs: Array
    may_climb: Array  # on a slope, it first has to reach the path
    residual: Array  # the largest force on an atom
    behind: Array  # the distance to the image before
    ahead: Array
    curvature: Array  # of the energy along the band
    turning: Array  # the stiffness that the tangent adds, as it turns when the image moves across it
    awaits_kick: Array
    is_reeling: Array  # it has not moved since its kick
    tangents: Array  # by atom
    courses: Array  # by atom: the direction of the parabola through it and its neighbours


@kernel
def survey(
    k: Trace, outlook: Outlook[Pointer], chain: Chain[Pointer, Value], members: Membership[Pointer]
) -> None:
    slot = k.program
    place = chain.places[slot]
    is_inner = (members.status[slot] == Status.RUNNING) & (place > 0) & (place <= chain.images)
    is_live = k.variable(0, torch.bool)
    is_highest = k.variable(1, torch.bool)
    energy = chain.energies[slot]
    with k.when(is_inner):
        for other in k.range(slot - place + 1, slot - place + chain.images + 1):
            is_live.set(is_live | members.active[other])
            rival = chain.energies[other]
            is_highest.set(is_highest & ((energy > rival) | ((energy == rival) & (slot <= other))))
    outlook.is_live[slot] = is_live
    with k.when(is_live):
        _look_around(k, outlook, chain, members, is_highest.get())


def _tangent_weights(k: Trace, rise_behind: Value, rise_ahead: Value) -> tuple[Value, Value]:
    """Of the segments behind and ahead. On a slope only the one that leads uphill counts."""
    larger = k.maximum(abs(rise_behind), abs(rise_ahead)) + TINY
    smaller = k.minimum(abs(rise_behind), abs(rise_ahead)) + TINY
    downhill = k.where(rise_behind * rise_ahead < 0, 0.0, smaller)
    leads_up = rise_ahead > rise_behind
    return k.where(leads_up, downhill, larger), k.where(leads_up, larger, downhill)


def _nearest_stranger(here: ImageVector, chain: Chain[Pointer, Value]) -> Value:
    """The distance to the nearest image of the band, but for the two beside it."""
    k = here.k
    place = chain.places[k.program]
    nearest = k.variable(1 / TINY, torch.float64)
    for other in k.range(0, chain.images + 2):
        with k.when(abs(other - place) > 1):
            there = ImageVector(k, here.size, chain.positions, here.row + (other - place) * here.size)
            nearest.set(k.minimum(nearest, (there - here).norm()))
    return nearest.get()


def _look_around(
    k: Trace,
    outlook: Outlook[Pointer],
    chain: Chain[Pointer, Value],
    members: Membership[Pointer],
    is_highest: Value,
) -> None:
    slot = k.program
    size = members.size[slot]
    row = members.start[slot]
    before, here, after = (ImageVector(k, size, chain.positions, row + n * size) for n in (-1, 0, 1))
    gradient = ImageVector(k, size, chain.gradients, row)
    tangent = ImageVector(k, size, outlook.tangents, row)
    behind = (here - before).norm() + TINY
    ahead = (after - here).norm() + TINY
    rise_behind = chain.energies[slot - 1] - chain.energies[slot]
    rise_ahead = chain.energies[slot + 1] - chain.energies[slot]

    weight_behind, weight_ahead = _tangent_weights(k, rise_behind, rise_ahead)
    is_folded = (here - before) @ (after - here) < FOLDED * behind * ahead
    weight_behind = k.where(is_folded, 1.0, weight_behind)
    weight_ahead = k.where(is_folded, 1.0, weight_ahead)
    direction = (here - before) * weight_behind + (after - here) * weight_ahead
    length = direction.norm() + TINY**2
    tangent.set(direction * (1 / length))
    course = (here - before) * (ahead / behind) + (after - here) * (behind / ahead)
    ImageVector(k, size, outlook.courses, row).set(course * (1 / (course.norm() + TINY)))
    slope = gradient @ tangent
    is_on_path = (gradient - tangent * slope).longest() < ON_PATH
    rise = k.maximum(rise_behind, rise_ahead)
    is_hump = k.variable((rise < -PROMINENCE) & (is_on_path | (chain.kicked_at[slot] > 0)), torch.bool)
    with k.when(is_hump):  # or two images could climb to the same pass
        is_hump.set(_nearest_stranger(here, chain) > (behind + ahead) / 2)
    first = slot - chain.places[slot]
    higher_end = k.maximum(chain.energies[first], chain.energies[first + chain.images + 1])
    may_be_barrier = (chain.energies[slot] >= higher_end) | (chain.calls[slot] < LONGEST_SEARCH)
    climbs = (is_highest | is_hump) & may_be_barrier
    along = k.where(climbs, 0.0, slope + SPRING * (ahead - behind))

    outlook.climbs[slot] = climbs
    outlook.may_climb[slot] = is_on_path | (rise < 0)
    outlook.residual[slot] = (gradient - tangent * along).longest()
    outlook.behind[slot] = behind
    outlook.ahead[slot] = ahead
    outlook.curvature[slot] = 2 * (rise_ahead / ahead + rise_behind / behind) / (ahead + behind)
    turning = k.maximum(slope * (weight_ahead - weight_behind) / length, 0.0)
    outlook.turning[slot] = k.where(climbs, 0.0, turning)
    kicked_at = chain.kicked_at[slot]
    outlook.is_reeling[slot] = (kicked_at > 0) & (chain.calls[slot] == kicked_at + 1)
    outlook.awaits_kick[slot] = climbs & (kicked_at == 0)
