"""One step of a band: which images move to their place in the plan, and which wait. A program is a slot.

Symmetry can hold a climbing image where there is no force and yet no pass: on a ridge between two passes, or
in a dip between two humps. So when it is nearly at rest, it is kicked once: along the band, and aside in
the direction in which the moving atoms are held most loosely.
"""

from typing import NamedTuple

import torch

from cellsmith.atoms.bands.algebra import Expression, ImageVector
from cellsmith.atoms.bands.hessian import Workshop
from cellsmith.atoms.bands.image import ImageRecord, InnerImage
from cellsmith.atoms.bands.plan import CALM, Goals
from cellsmith.atoms.bands.survey import TINY, Chain, Outlook
from cellsmith.atoms.driver.method import LARGEST_NUMBER
from cellsmith.atoms.relax.springs import SpringNetwork
from cellsmith.core.kernels import matrices
from cellsmith.core.kernels.launch import kernel
from cellsmith.core.kernels.matrices import cross, load_matrix, load_vector, scaled
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.core.kernels.walks import span
from cellsmith.potentials.batch import Membership, Status

# Tuned for the fewest force calls; docs/performance-barriers.md says on what.
PATIENCE = 2.0  # An image waits while its force is under this multiple of a climbing one's that still moves
LARGEST_TOLERATED = 0.5  # eV/A. One that waited under more would leave a kink in the band
NEARLY_AT_REST = 0.15  # eV/A
KICK_ASIDE = 0.15  # A, of the atom that moves most
LONGEST_KICK = 0.3  # of the spacing
KICK_ALONG = 0.3  # of the kick aside
KICK_ANCHOR = 2.0  # eV/A^2. It lets the neighbours give way to a kick, but not the whole structure
KICK_ITERATIONS = 3  # inverse ones, toward the softest direction
NO_AXIS = (0.0053, 0.0031, 0.0079)  # A: a bend in no special direction, for a path that has none
LARGEST_SQUEEZE = 0.15  # of any bond's length, in one move
LARGEST_SWING = 0.5  # of a move, for its correction of second order


def _aim_askew(kick: ImageVector, tangent: ImageVector, positions: Pointer, free: Pointer) -> None:
    """Half in and half out of the plane in which each atom's path bends, since either may be a mirror."""
    k = kick.k
    for atom, exists in span(k, tangent.row, tangent.size):
        before, here, after = (load_vector(positions, atom + n * tangent.size, exists) for n in (-1, 0, 1))
        way = load_vector(tangent.array, atom, exists)
        normal = cross(way, before + after - here - here + NO_AXIS)
        normal = scaled(normal, 1 / (k.sqrt(normal @ normal) + TINY))
        askew = normal + scaled(cross(way, normal), 1 / (k.sqrt(way @ way) + TINY))
        matrices.store(
            kick.array, atom + (kick.row - tangent.row), load_matrix(free, atom, exists) @ askew, exists
        )


def _kick(image: InnerImage, tangent: ImageVector, positions: Pointer, free: Pointer) -> Expression:
    k = image.k
    aside = image.hessian.spare(0)
    _aim_askew(aside, tangent, positions, free)
    for _ in k.range(0, KICK_ITERATIONS):
        aside.set(image.in_place(aside.weighted(tangent)))
        image.hessian.solve(aside, tangent, KICK_ANCHOR)
        aside.set(aside * (1 / (aside.longest() + TINY)))
    return (aside + tangent * KICK_ALONG) * k.minimum(LONGEST_KICK * image.spacing, KICK_ASIDE)


def _foresee(image: InnerImage, record: ImageRecord[Pointer], gradient: ImageVector, made: Value) -> None:
    """Note what the springs and the whole model expect of the move after so many."""
    k = image.k
    move, misfit = image.lesson(record, made)
    misfit.set(gradient + image.hessian.springs(move))
    change = image.hessian.times(move)
    image.vector(record.forecasts).set(gradient + change)
    record.at_stake[k.program] = k.maximum(image.felt(change).norm(), image.felt(gradient).norm())


def _on_arcs(image: InnerImage, move: ImageVector, tangent: ImageVector) -> Expression:
    """The move, corrected so that the bonds that it turns keep their lengths."""
    swing = image.hessian.spare(0)
    image.hessian.swing(swing, move)
    image.hessian.solve(swing, tangent, 0.0)
    return move + swing * image.k.minimum(LARGEST_SWING * move.longest() / (swing.longest() + TINY), 1.0)


class _BandForces(NamedTuple):
    """Of a band."""

    residual: Value
    climbing_residual: Value  # of the images that climb in the plan
    awaits_kick: Value
    is_reeling: Value  # an image has just been kicked


def _band_forces(
    k: Trace, outlook: Outlook[Pointer], prospect: Outlook[Pointer], chain: Chain[Pointer, Value]
) -> _BandForces:
    first = k.program - chain.places[k.program] + 1
    of_any = k.variable(0, torch.float64)
    of_climbing = k.variable(0, torch.float64)
    awaits_kick = k.variable(0, torch.bool)
    is_reeling = k.variable(0, torch.bool)
    for slot in k.range(first, first + chain.images):
        is_reeling.set(is_reeling | outlook.is_reeling[slot])
        residual = outlook.residual[slot]
        of_any.set(k.maximum(of_any, residual))
        of_climbing.set(k.maximum(of_climbing, k.where(prospect.climbs[slot], residual, 0.0)))
        awaits_kick.set(awaits_kick | outlook.awaits_kick[slot])
    return _BandForces(of_any.get(), of_climbing.get(), awaits_kick.get(), is_reeling.get())


class _Decision(NamedTuple):
    """Of an image. It waits only for one that moves, so a band that has not converged never stands still."""

    kicks: Value
    moves: Value


def _decide(
    k: Trace,
    band: _BandForces,
    outlook: Outlook[Pointer],
    prospect: Outlook[Pointer],
    goals: Goals,
) -> _Decision:
    slot = k.program
    fmax = goals.fmax
    residual = outlook.residual[slot]
    is_reeling = outlook.is_reeling[slot]
    is_ready = prospect.awaits_kick[slot] & (residual < k.maximum(fmax, NEARLY_AT_REST))
    kicks = is_ready | (outlook.awaits_kick[slot] & (band.residual < fmax))
    tolerated = k.minimum(PATIENCE * band.climbing_residual, LARGEST_TOLERATED)
    follows = (residual < tolerated) & (band.climbing_residual >= fmax) & (goals.steps < CALM)
    waits = ~prospect.climbs[slot] & (band.is_reeling | follows)
    is_off = residual >= goals.force(k, prospect.climbs[slot])
    return _Decision(kicks, kicks | is_reeling | (~waits & is_off))


@kernel
def step_images(
    k: Trace,
    record: ImageRecord[Pointer],
    outlook: Outlook[Pointer],
    chain: Chain[Pointer, Value],
    members: Membership[Pointer],
    network: SpringNetwork[Pointer],
    shop: Workshop[Pointer, Value],
    prospect: Outlook[Pointer],
    plan: Chain[Pointer, Value],
    fmax: Value,
    close_fmax: Value,
    most_steps: Value,
) -> None:
    slot = k.program
    with k.when(outlook.is_live[slot]):
        image = InnerImage(k, outlook, members, network, shop)
        band = _band_forces(k, outlook, prospect, chain)
        steps = record.steps[slot]
        gradient = image.vector(chain.gradients)
        has_converged = (band.residual < fmax) & ~band.awaits_kick & ~band.is_reeling
        goals = Goals(fmax, close_fmax, steps)
        is_close = band.climbing_residual < goals.force(k, climbs=True)
        is_over = (has_converged & is_close) | (steps >= most_steps)
        is_finite = abs(chain.energies[slot]) + gradient.norm() < LARGEST_NUMBER
        decision = _decide(k, band, outlook, prospect, goals)
        moves = is_finite & ~is_over & decision.moves
        k.barrier()
        record.steps[slot] = steps + 1
        record.has_converged[slot] = has_converged
        record.is_settled[slot] = ~moves
        ending = k.where(is_over, k.constant(Status.DONE, torch.int64), Status.RUNNING)
        members.status[slot] = k.where(is_finite, ending, Status.NOT_FINITE)
        with k.when(moves):
            here = image.vector(chain.positions)
            tangent = image.vector(prospect.tangents)
            move, _ = image.lesson(record, chain.calls[slot] - 1)
            move.set(image.vector(plan.positions) - here)
            with k.when(decision.kicks):
                chain.kicked_at[slot] = chain.calls[slot]
                move.set(move + _kick(image, tangent, plan.positions, shop.free))
            move.set(move * k.minimum(LARGEST_SQUEEZE / (image.hessian.squeeze(move) + TINY), 1.0))
            _foresee(image, record, gradient, chain.calls[slot] - 1)
            here.set(here + _on_arcs(image, move, tangent))
