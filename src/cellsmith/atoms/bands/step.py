"""One step of each inner image: a quasi-Newton move on its own model, inside its own trust radius.

Across the tangent it goes to the model's minimum. Along it, a climbing image goes to the model's maximum,
and the others to even spacing between the climbing ones and the ends. A program is a slot.

Symmetry can hold a climbing image where there is no force and yet no pass: on a ridge between two passes, or
in a dip between two humps. So when it is nearly at rest, it is kicked once, aside and along the band.
"""

from typing import Generic, NamedTuple

import torch

from cellsmith.atoms.bands.algebra import Expression, ImageVector
from cellsmith.atoms.bands.hessian import MEMORY, SPARE_VECTORS, ImageHessian, Workshop
from cellsmith.atoms.bands.survey import SPRING, TINY, Chain, Outlook
from cellsmith.atoms.driver.method import LARGEST_NUMBER
from cellsmith.atoms.relax.springs import SpringNetwork
from cellsmith.core.kernels.launch import Array, kernel
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.potentials.batch import Membership, Status

# Tuned for the fewest force calls; docs/neb.md says on what.
FIRST_RADIUS = 0.2  # A, of an atom's move
RADIUS_LIMITS = (0.01, 0.3)
RADIUS_GROWTH = 1.5
RADIUS_SHRINKAGE = 0.6
GOOD_FORECAST = 0.6  # the error of the gradient that the model foresaw, over the size of what was at stake
BAD_FORECAST = 1.0
NEGLIGIBLE_FORCE = 0.1  # eV/A, which is added to what was at stake
PATIENCE = 2.0  # An image waits while its force is under this multiple of a climbing one's that still moves
LARGEST_TOLERATED = 0.4  # eV/A. One that waited under more would leave a kink in the band
LONGEST_SLIDE = 0.4  # of the way to a neighbour
EVEN_ENOUGH = 0.05  # of the spacing. A slide disturbs stiff bonds, so one of less is not made
SLACK_FORCE = 0.15  # of fmax, at most. An image feels up to four times that, with its neighbours' slack
LONGEST_MOVE = 0.4  # of the spacing. A longer one puts a kink in the band
LONGEST_NORM = 0.7  # the same, for all atoms' moves together
LEAST_BEND = 0.3  # of the band's own curvature, for that of a climbing image's model
FLATTEST_TOP = -0.05  # eV/A^2
NEARLY_AT_REST = 0.15  # eV/A
KICK_ASIDE = 0.15  # A, of the atom that moves most
LONGEST_KICK = 0.3  # of the spacing
KICK_ALONG = 0.3  # of the kick aside
CALM = 25  # steps. After so many the band is likely to swing: no image waits, and the largest radius falls
KICK_ANCHOR = 2.0  # eV/A^2. It lets the neighbours give way to a kick, but not the whole structure
LARGEST_SQUEEZE = 0.15  # of any bond's length, in one move


class Record(NamedTuple, Generic[Array]):
    """What an image carries from step to step."""

    moves: Array  # [MEMORY, atoms, 3]: a ring, whose latest item follows from the image's force calls
    changes: Array  # of the gradient. Until it is known, the latest holds the gradient before the move
    forecasts: Array  # of that change
    radius: Array
    is_settled: Array  # it did not move
    steps: Array  # of its band
    has_converged: Array  # its band


class _MovingImage:
    def __init__(
        self,
        k: Trace,
        record: Record[Pointer],
        outlook: Outlook[Pointer],
        chain: Chain[Pointer, Value],
        members: Membership[Pointer],
        atoms: Value,
    ) -> None:
        self.k = k
        self._record = record
        self._outlook = outlook
        self._chain = chain
        self._atoms = atoms
        self._size = members.size[k.program]
        self._row = members.start[k.program]
        self._calls = chain.calls[k.program]
        self._climbs = outlook.climbs[k.program]
        self.tangent = self._vector(outlook.tangents)
        self.gradient = self._vector(chain.gradients)
        self._forecast = self._vector(record.forecasts)

    def _vector(self, array: Pointer, number: Value | int = 0) -> ImageVector:
        return ImageVector(self.k, self._size, array, self._row + number * self._atoms)

    def _pair(self, number: Value) -> tuple[ImageVector, ImageVector]:
        """The move after so many earlier ones, and its change of the gradient."""
        place = number % MEMORY
        return self._vector(self._record.moves, place), self._vector(self._record.changes, place)

    def review(self) -> None:
        """Complete the last pair, and trust the model as far as it foresaw the new gradient."""
        k = self.k
        move, change = self._pair(self._calls - 2)

        def size(v: Expression) -> Value:
            return (v - self.tangent * k.where(self._climbs, 0.0, v @ self.tangent)).norm()

        at_stake = k.maximum(size(self._forecast), size(change)) + NEGLIGIBLE_FORCE
        change.set(self.gradient - change)
        error = size(change - self._forecast) / at_stake
        radius = self._record.radius[k.program]
        smallest, largest = RADIUS_LIMITS
        calming = k.minimum(CALM / self._record.steps[k.program].to(torch.float64), 1.0)
        ceiling = k.maximum(calming * largest, smallest)
        shrunk = k.maximum(RADIUS_SHRINKAGE * k.minimum(radius, 2 * move.longest()), smallest)
        grown = k.minimum(RADIUS_GROWTH * radius, ceiling)
        k.barrier()
        kept = k.where(error < GOOD_FORECAST, grown, k.minimum(radius, ceiling))
        self._record.radius[k.program] = k.where(error > BAD_FORECAST, shrunk, kept)
        k.barrier()

    def _side(self, sign: int) -> tuple[Value, Value]:
        """The length and the number of the segments to the next end or climbing image, ahead or behind."""
        k = self.k
        place = self._chain.places[k.program]
        lengths = self._outlook.ahead if sign > 0 else self._outlook.behind
        total = k.variable(0, torch.float64)
        count = k.variable(0, torch.int64)
        for n in k.range(0, self._chain.images + 1 - place if sign > 0 else place):
            slot = k.program + sign * n
            with k.when((count == n) & ~self._outlook.climbs[slot]):
                total += lengths[slot]
                count += 1
        return total.get(), count.to(torch.float64)

    def _to_even_spacing(self, fmax: Value) -> Value:
        behind, before = self._side(-1)
        ahead, after = self._side(1)
        slide = (behind + ahead) * before / (before + after) - behind
        spacing = (behind + ahead) / (before + after)
        slack = self.k.minimum(EVEN_ENOUGH * spacing, SLACK_FORCE * fmax / SPRING)
        return slide - self.k.maximum(self.k.minimum(slide, slack), -slack)

    def _solve(self, hessian: ImageHessian, kicks: Value) -> list[ImageVector]:
        """The model's answers to the gradient, to the pull B t of a slide and to a kick, and then that pull.

        The solves share a loop, since each copy of one takes a GPU's compiler seconds.
        """
        k = self.k
        vectors = [hessian.spare(number) for number in range(SPARE_VECTORS)]
        uphill, dragged, kicked, pull = vectors
        uphill.set(self.gradient)
        pull.set(hessian.times(self.tangent))
        dragged.set(pull)
        kicked.set(self._vector(self._outlook.kicks))
        count = k.where(kicks, 3, k.where(self._climbs, 2, 1))
        for number in k.range(0, count):
            shift = k.where(number == 2, KICK_ANCHOR, self._outlook.turning[k.program])
            hessian.solve(hessian.spare(number), shift)
        return vectors

    def _to_the_top(self, valley: ImageVector, pull: ImageVector) -> Value:
        """As the image follows the valley, it stays at its minimum across the band."""
        k = self.k
        flattest = LEAST_BEND * k.minimum(self._outlook.curvature[k.program], FLATTEST_TOP)
        slide = -(self.gradient @ valley) / k.minimum(valley @ pull, flattest)
        return k.where(self._outlook.may_climb[k.program], slide, 0.0)

    def move(self, hessian: ImageHessian, kicks: Value, fmax: Value) -> None:
        k = self.k
        slot = k.program
        outlook = self._outlook
        made = self._calls - 1
        for number in k.range(k.maximum(made - MEMORY, 0), made):
            hessian.learn(*self._pair(number))
        uphill, valley, kicked, pull = self._solve(hessian, kicks)
        valley.set(self.tangent - valley * k.where(self._climbs, 1.0, 0.0))
        slide = k.variable(0, torch.float64)
        with k.when(self._climbs):
            slide.set(self._to_the_top(valley, pull))
        with k.when(~self._climbs):
            slide.set(self._to_even_spacing(fmax))
        slide.set(k.minimum(slide, LONGEST_SLIDE * outlook.ahead[slot]))
        slide.set(k.maximum(slide, -LONGEST_SLIDE * outlook.behind[slot]))

        move, change = self._pair(made)
        move.set(valley * slide.get() - uphill)
        spacing = (outlook.behind[slot] + outlook.ahead[slot]) / 2
        radius = k.minimum(self._record.radius[slot], LONGEST_MOVE * spacing)
        excess = k.maximum(move.longest() / radius, move.norm() / (LONGEST_NORM * spacing))
        move.set(move * (1 / k.maximum(excess, 1.0)))
        with k.when(kicks):
            kick = kicked * (1 / (kicked.longest() + TINY)) + self.tangent * KICK_ALONG
            move.set(move + kick * k.minimum(LONGEST_KICK * spacing, KICK_ASIDE))
        move.set(move * k.minimum(LARGEST_SQUEEZE / (hessian.squeeze(move) + TINY), 1.0))
        change.set(self.gradient)
        self._forecast.set(hessian.times(move))
        positions = self._vector(self._chain.positions)
        positions.set(positions + move)


class _BandForces(NamedTuple):
    """Of a band."""

    residual: Value
    climbing_residual: Value
    awaits_kick: Value
    is_reeling: Value  # an image has just been kicked


def _band_forces(k: Trace, outlook: Outlook[Pointer], chain: Chain[Pointer, Value]) -> _BandForces:
    first = k.program - chain.places[k.program] + 1
    of_any = k.variable(0, torch.float64)
    of_climbing = k.variable(0, torch.float64)
    awaits_kick = k.variable(0, torch.bool)
    is_reeling = k.variable(0, torch.bool)
    for slot in k.range(first, first + chain.images):
        is_reeling.set(is_reeling | outlook.is_reeling[slot])
        residual = outlook.residual[slot]
        of_any.set(k.maximum(of_any, residual))
        of_climbing.set(k.maximum(of_climbing, k.where(outlook.climbs[slot], residual, 0.0)))
        awaits_kick.set(awaits_kick | outlook.awaits_kick[slot])
    return _BandForces(of_any.get(), of_climbing.get(), awaits_kick.get(), is_reeling.get())


@kernel
def step_images(
    k: Trace,
    record: Record[Pointer],
    outlook: Outlook[Pointer],
    chain: Chain[Pointer, Value],
    members: Membership[Pointer],
    network: SpringNetwork[Pointer],
    shop: Workshop[Pointer, Value],
    most_steps: Value,
    fmax: Value,
) -> None:
    slot = k.program
    with k.when(outlook.is_live[slot]):
        image = _MovingImage(k, record, outlook, chain, members, shop.atoms)
        band = _band_forces(k, outlook, chain)
        residual = outlook.residual[slot]
        steps = record.steps[slot]
        has_converged = (band.residual < fmax) & ~band.awaits_kick & ~band.is_reeling
        is_over = has_converged | (steps >= most_steps)
        is_finite = abs(chain.energies[slot]) + image.gradient.norm() < LARGEST_NUMBER
        kicks = outlook.awaits_kick[slot] & (residual < k.maximum(fmax, NEARLY_AT_REST))
        leads = outlook.climbs[slot] | outlook.is_reeling[slot]
        tolerated = k.minimum(PATIENCE * band.climbing_residual, LARGEST_TOLERATED)
        follows = (residual < tolerated) & (band.climbing_residual >= fmax) & (steps < CALM)
        waits = ~leads & (band.is_reeling | follows)
        moves = is_finite & ~is_over & ~waits & (kicks | outlook.is_reeling[slot] | (residual >= fmax))
        k.barrier()
        record.steps[slot] = steps + 1
        record.has_converged[slot] = has_converged
        record.is_settled[slot] = ~moves
        with k.when(kicks):
            chain.kicked_at[slot] = chain.calls[slot]
        ending = k.where(is_over, k.constant(Status.DONE, torch.int64), Status.RUNNING)
        members.status[slot] = k.where(is_finite, ending, Status.NOT_FINITE)
        with k.when(members.active[slot] & (chain.calls[slot] > 1)):
            image.review()
        with k.when(moves):
            image.move(ImageHessian(network, shop, image.tangent, outlook.curvature[slot]), kicks, fmax)
