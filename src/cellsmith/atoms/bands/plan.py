"""Where the images would go, by their models alone. It costs no force call.

An image's tangent and spacing depend on its neighbours, which move too. So the plan is a band of its own,
with the models' energies and gradients, which is surveyed and improved a few times.

Across the tangent an image goes to its model's minimum. Along it, a climbing image goes to the model's
maximum, and the others to even spacing between the climbing ones and the ends.
Each stays inside its trust radius.
"""

from typing import NamedTuple

import torch

from cellsmith.atoms.bands.algebra import Expression, ImageVector
from cellsmith.atoms.bands.hessian import MEMORY, Workshop
from cellsmith.atoms.bands.image import ImageRecord, InnerImage
from cellsmith.atoms.bands.survey import SPRING, Chain, Outlook
from cellsmith.atoms.relax.springs import SpringNetwork
from cellsmith.core.kernels.launch import kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.potentials.batch import Membership

# Tuned for the fewest force calls; docs/performance-barriers.md says on what.
PASSES = 3  # The top's move reaches one more image in each
FIRST_RADIUS = 0.25  # A, of an atom's move
SMALLEST_RADIUS = 0.01
LARGEST_RADIUS = 0.3
RADIUS_GROWTH = 1.5
RADIUS_SHRINKAGE = 0.45
GOOD_FORECAST = 0.6  # the error of the gradient that the model foresaw, over the size of what was at stake
BAD_FORECAST = 1.0
NEGLIGIBLE_FORCE = 0.1  # eV/A, which is added to what was at stake
CALM = 25  # steps. After so many the band is likely to swing: no image waits, and the largest radius falls
LONGEST_SLIDE = 0.4  # of the way to a neighbour
EVEN_ENOUGH = 0.08  # of the spacing. A slide disturbs stiff bonds, so one of less is not made
SLACK_FORCE = 0.15  # of fmax, at most. An image feels up to four times that, with its neighbours' slack
LONGEST_MOVE = 0.5  # of the spacing. A longer one puts a kink in the band
LONGEST_NORM = 0.7  # the same, for all atoms' moves together
LEAST_BEND = 0.6  # of the band's own curvature, for that of a climbing image's model
FLATTEST_TOP = -0.2  # eV/A^2. On a flatter one an image would slide far for nothing, and disturb its bonds


class Goals(NamedTuple):
    """Of a band after so many steps."""

    fmax: Value
    close_fmax: Value
    steps: Value

    def force(self, k: Trace, climbs: Value | bool) -> Value:
        """At which an image rests. Where forces are too rough for the closer goal, that is given up."""
        return k.where((self.steps < CALM) & climbs, self.close_fmax, self.fmax)


def _adjust_radius(k: Trace, record: ImageRecord[Pointer], error: Value, moved: Value) -> None:
    radius = record.radius[k.program]
    calming = k.minimum(CALM / record.steps[k.program].to(torch.float64), 1.0)
    ceiling = k.maximum(calming * LARGEST_RADIUS, SMALLEST_RADIUS)
    shrunk = k.maximum(RADIUS_SHRINKAGE * k.minimum(radius, 2 * moved), SMALLEST_RADIUS)
    kept = k.minimum(k.where(error < GOOD_FORECAST, RADIUS_GROWTH * radius, radius), ceiling)
    k.barrier()
    record.radius[k.program] = k.where(error > BAD_FORECAST, shrunk, kept)


@kernel
def update_models(
    k: Trace,
    record: ImageRecord[Pointer],
    outlook: Outlook[Pointer],
    chain: Chain[Pointer, Value],
    members: Membership[Pointer],
    network: SpringNetwork[Pointer],
    shop: Workshop[Pointer, Value],
) -> None:
    """An image trusts its model as far as that foresaw the new gradient. Then it learns from its moves."""
    slot = k.program
    with k.when(outlook.is_live[slot]):
        image = InnerImage(k, outlook, members, network, shop)
        made = chain.calls[slot] - 1
        with k.when(members.active[slot] & (made > 0)):
            gradient = image.vector(chain.gradients)
            move, misfit = image.lesson(record, made - 1)
            misfit.set(gradient - misfit)
            miss = image.felt(gradient - image.vector(record.forecasts))
            error = miss.norm() / (record.at_stake[slot] + NEGLIGIBLE_FORCE)
            _adjust_radius(k, record, error, move.longest())
        image.hessian.learn(lambda age: image.lesson(record, made - 1 - age), k.minimum(made, MEMORY))


def _side(
    k: Trace, prospect: Outlook[Pointer], plan: Chain[Pointer, Value], sign: int
) -> tuple[Value, Value]:
    """The length and the number of the segments to the next end or climbing image, ahead or behind."""
    place = plan.places[k.program]
    lengths = prospect.ahead if sign > 0 else prospect.behind
    total = k.variable(0, torch.float64)
    count = k.variable(0, torch.int64)
    for n in k.range(0, plan.images + 1 - place if sign > 0 else place):
        slot = k.program + sign * n
        with k.when((count == n) & ~prospect.climbs[slot]):
            total += lengths[slot]
            count += 1
    return total.get(), count.to(torch.float64)


def _to_even_spacing(k: Trace, prospect: Outlook[Pointer], plan: Chain[Pointer, Value], fmax: Value) -> Value:
    behind, before = _side(k, prospect, plan, -1)
    ahead, after = _side(k, prospect, plan, 1)
    slide = (behind + ahead) * before / (before + after) - behind
    spacing = (behind + ahead) / (before + after)
    slack = k.minimum(EVEN_ENOUGH * spacing, SLACK_FORCE * fmax / SPRING)
    return slide - k.clamp(slide, -slack, slack)


def _to_the_top(k: Trace, prospect: Outlook[Pointer], slope: Value, curvature: Value, slid: Value) -> Value:
    """A model that is too flat is bent more, from where the image is: it has `slid` from there already."""
    bend = k.minimum(curvature, k.minimum(LEAST_BEND * prospect.curvature[k.program], FLATTEST_TOP))
    return k.where(prospect.may_climb[k.program], -(slope + (bend - curvature) * slid) / bend, 0.0)


def _newton_move(
    image: InnerImage,
    prospect: Outlook[Pointer],
    plan: Chain[Pointer, Value],
    planned: Expression,
    fmax: Value,
) -> ImageVector:
    """As the image slides, it follows the valley in which it stays at its minimum across the band.

    The two solves share a loop, since each copy of one takes a GPU's compiler seconds.
    """
    k = image.k
    slot = k.program
    hessian = image.hessian
    tangent = image.vector(prospect.tangents)
    gradient = image.vector(plan.gradients)
    uphill, valley, pull = map(hessian.spare, range(3))
    uphill.set(gradient)
    pull.set(hessian.times(tangent))
    valley.set(pull)
    for number in k.range(0, 2):
        hessian.solve(hessian.spare(number), tangent, prospect.turning[slot])
    valley.set(tangent - valley)
    slide = k.variable(
        _to_the_top(k, prospect, gradient @ valley, valley @ pull, planned @ tangent), torch.float64
    )
    with k.when(~prospect.climbs[slot]):
        slide.set(_to_even_spacing(k, prospect, plan, fmax))
    allowed = k.clamp(
        slide.get(), -LONGEST_SLIDE * prospect.behind[slot], LONGEST_SLIDE * prospect.ahead[slot]
    )
    valley.set(valley * allowed - uphill)
    return valley


@kernel
def improve_plan(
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
) -> None:
    """`prospect` is the survey of the plan. An image that has no need to move plans to stay."""
    slot = k.program
    with k.when(outlook.is_live[slot]):
        image = InnerImage(k, outlook, members, network, shop)
        here = image.vector(chain.positions)
        target = image.vector(plan.positions)
        goals = Goals(fmax, close_fmax, record.steps[slot])
        is_off = prospect.residual[slot] >= goals.force(k, prospect.climbs[slot])
        must_move = is_off | prospect.awaits_kick[slot] | prospect.is_reeling[slot]
        with k.when(must_move | ((target - here).norm() > 0)):
            move = _newton_move(image, prospect, plan, target - here, fmax)
            move.set(image.in_place(move + target - here))
            radius = k.minimum(record.radius[slot], LONGEST_MOVE * image.spacing)
            excess = k.maximum(move.longest() / radius, move.norm() / (LONGEST_NORM * image.spacing))
            move.set(move * (1 / k.maximum(excess, 1.0)))
            target.set(here + move)
            gradient = image.vector(chain.gradients)
            foreseen = image.vector(plan.gradients)
            foreseen.set(gradient + image.hessian.times(move))
            plan.energies[slot] = chain.energies[slot] + (gradient + foreseen) @ move / 2
