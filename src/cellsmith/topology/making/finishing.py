"""Brings a 0/1 cell onto its goal by flipping boundary voxels, chosen by the Jacobian.

A move adds a voxel to the cell's core, or takes one away, at a step in its surface. So the solid stays
smooth, and as thick as the ball. Each round picks moves greedily on the objective's quadratic model, solves
once, and keeps the result if it is better. Only the energies of the boundary voxels in question go to the
host.
"""

import itertools
from dataclasses import replace

import numpy as np
import torch

from cellsmith.topology.making.shapes import Ball, keeps_topology, manufacturable
from cellsmith.topology.optimizers.outer import read
from cellsmith.topology.problem.interpolation import Interpolation
from cellsmith.topology.problem.objectives import pair_numbers
from cellsmith.topology.problem.problem import Effort, Formulation, GridProblem
from cellsmith.topology.problem.slabs import new_field

TOLERANCE = 1e-4  # of the solves: a hundredth of a design's usual one
ROUGH_TOLERANCE = 1e-2  # of the solve that only shows where the load goes
HEAVY = 1.0  # a voxel's energy under some load, over the solid's mean, from which it is worth keeping
NEGLIGIBLE = 0.002  # of a load's energy; thin parts that carry less in all are just removed
LEAST_MODULUS = 1e-12  # keeps a quotient finite for a cut that carries nothing
MOST_THICKENINGS = 4  # each tries another ball for the voxels that are still lost
# These bound the host's time and memory in a round, on any grid.
MOST_CANDIDATES = 12_000
MOST_LOOKUPS = 4_000_000  # candidates times the ball's voxels
DOUBT = 0.5  # the variance of a move's effect, over its square
# The number of moves in a round acts as a trust region.
FIRST_MOVES = 2000
GROWTH = 2
SHRINKING = 3
BARRED_PART = 4  # of a failed round's moves, one in so many is never tried again: those that promised most


def binary(formulation: Formulation) -> Formulation:
    """The same problem for a design variable that is the 0/1 cell itself."""
    return replace(formulation, taps=(), realizations=(Interpolation(power=1, void=0.0),))


class Finisher:
    """`solid` is the best manufacturable cell so far, whole on every rank's host.

    Unless `joined`, it is of no use.
    """

    def __init__(self, problem: GridProblem, ball: Ball, cut: np.ndarray, seed: int) -> None:
        self.problem = problem
        self.ball = ball
        self.group = problem.symmetry.group
        self.stuck = False  # no move is left that promises a gain
        self.value = np.inf
        self._x = new_field(problem.grid)
        self._random = np.random.default_rng(seed)
        self._barred = np.zeros(cut.shape, bool)
        self._most_moves = FIRST_MOVES
        self.solid, self.joined = manufacturable(cut, ball)
        thickened = self._thickened(cut, self._load_bearing_losses(cut))
        if self.joined:
            (self.value,) = read(problem.evaluate(self._upload(self.solid), TOLERANCE))
            problem.warn_unless_converged("the first flips follow an inexact gradient")
            self._linearize()
        if thickened is not None and self._take_if_better(thickened):
            self.joined = True

    def _load_bearing_losses(self, cut: np.ndarray) -> np.ndarray:
        """Flat indices of the voxels in hinges and thin members that carry load, if together it is much."""
        lost = np.flatnonzero(cut & ~self.solid)
        if not len(lost):
            return lost
        # The cut may hang on hinges. Its solve only suggests a cell, which a converged one must then prefer.
        self.problem.evaluate(self._upload(cut), ROUGH_TOLERANCE, Effort.QUICK)
        self._linearize()
        lost = self._random.permutation(lost)[: MOST_LOOKUPS // len(self.ball.offsets)]
        diagonal = pair_numbers(self.problem.physics.cases).diagonal()
        loads = self._energies(lost)[:, diagonal] / np.maximum(self.response[diagonal], LEAST_MODULUS)
        volume = np.count_nonzero(cut) / cut.size
        heavy = loads.max(1) * volume > HEAVY
        if loads[heavy].sum(0).max() > NEGLIGIBLE * cut.size:
            return lost[heavy]
        return lost[:0]

    def _thickened(self, cut: np.ndarray, lost: np.ndarray) -> np.ndarray | None:
        """The cell with a ball around each of these voxels of the cut, if there are any and it is joined."""
        if not len(lost):
            return None
        fullness = self.ball.fullness(cut)
        solid = self.solid
        joined = self.joined
        for _ in range(MOST_THICKENINGS):
            left = lost[~solid.ravel()[lost]]
            if not len(left):
                break
            centres = np.transpose(np.unravel_index(left, cut.shape))[:, None] - self.ball.offsets
            # Each gets the fullest ball around it. If that did not hold, the next fullest.
            fullest = fullness.ravel()[self._flat(centres)].argmax(1)
            added = np.zeros_like(cut)
            added.ravel()[self._flat(self._orbits(centres[np.arange(len(left)), fullest]))] = True
            fullness[added] = -1
            cut = cut | self.ball.cover(added)
            solid, joined = manufacturable(cut, self.ball)
        return solid if joined else None

    def _upload(self, solid: np.ndarray) -> torch.Tensor:
        grid = self.problem.grid
        return self._x.copy_(grid.device.tensor(solid[grid.slab], torch.bool))

    def _linearize(self) -> None:
        self.problem.linearize(self._x)
        self.response = np.array(read(self.problem.base))

    def _take_if_better(self, rival: np.ndarray) -> bool:
        """One whose solve does not converge is not."""
        (value,) = read(self.problem.evaluate(self._upload(rival), TOLERANCE))
        if not (self.problem.converged and value < self.value):
            return False
        self.solid = rival
        self.value = value
        self._linearize()
        return True

    def step(self) -> bool:
        """One round. Tell whether the cell changed."""
        with self.problem.timers("finishing"):
            core = self.ball.core(self.solid)
            moves = self._candidates(core)
            if len(moves):
                moves = moves[self._choose(moves, self._effects(core, moves))]
            if not len(moves):
                self.stuck = True
                return False
            core[*np.moveaxis(self._orbits(moves), -1, 0)] = ~core[*moves.T]
            rival = manufacturable(self.ball.cover(core), self.ball)
        if rival.joined and self._take_if_better(rival.solid):
            self._most_moves *= GROWTH
            return True
        barred = moves[: max(len(moves) // BARRED_PART, 1)]
        self._barred[*barred.T] = True
        self._most_moves = max(len(moves) // SHRINKING, 1)
        return False

    def _orbits(self, places: np.ndarray) -> np.ndarray:
        return self.group.orbits(places, self.solid.shape, self.ball.on_nodes)

    def _flat(self, places: np.ndarray) -> np.ndarray:
        return np.ravel_multi_index(tuple(np.moveaxis(places, -1, 0)), self.solid.shape, mode="wrap")

    def _candidates(self, core: np.ndarray) -> np.ndarray:
        """One of each orbit of the places where the core's surface has a step."""
        in_block = core.view(np.uint8)
        for axis in range(core.ndim):
            in_block = in_block + np.roll(in_block, 1, axis) + np.roll(in_block, -1, axis)
        neighbours = in_block - core
        layer = 3 ** (core.ndim - 1)  # a third of the block
        places = np.argwhere((neighbours >= layer) & (neighbours < 2 * layer) & ~self._barred)
        places = self.group.representatives(places, core.shape, self.ball.on_nodes)
        most = min(MOST_CANDIDATES, MOST_LOOKUPS // len(self.ball.offsets))
        places = self._random.permutation(places)[:most]
        block = np.array(list(itertools.product((-1, 0, 1), repeat=core.ndim)))
        around = core.ravel()[self._flat(places[:, None] + block)].reshape(-1, *[3] * core.ndim)
        return places[keeps_topology(around)]

    def _effects(self, core: np.ndarray, places: np.ndarray) -> np.ndarray:
        """The change of the response [move, entry] that each move and its images are expected to make."""
        adds = ~core[*places.T]
        moves, voxels = self._flipped_voxels(core, places, adds)
        tensors = self._surface_energies(voxels) @ self._averaging()
        effects = np.zeros((len(places), tensors.shape[1] + 1))
        np.add.at(effects, moves, np.column_stack([tensors, np.ones(len(moves))]))
        orbits = self._flat(self._orbits(places))
        images = len(orbits) / np.count_nonzero(orbits == orbits[0], axis=0)
        return effects * (np.where(adds, 1, -1) * images / self.solid.size)[:, None]

    def _flipped_voxels(
        self, core: np.ndarray, places: np.ndarray, adds: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """For every voxel of the solid that a move flips: the move's number, and the voxel's place."""
        offsets = self.ball.offsets
        interior = Ball(3, [1] * core.ndim).core(self.solid)
        surface = self.solid & ~interior
        reached = self._flat(places[:, None] + offsets)
        may_flip = np.where(adds[:, None], ~self.solid.ravel()[reached], surface.ravel()[reached])
        moves, offset_numbers = np.nonzero(may_flip)
        voxels = places[moves] + offsets[offset_numbers]
        # A voxel goes only with the last ball that covers it.
        _, first, back = np.unique(self._flat(voxels), return_index=True, return_inverse=True)
        distinct = voxels[first]
        covers = np.zeros(len(distinct), int)
        for offset in offsets:
            covers += core.ravel()[self._flat(distinct - offset)]
        flips = covers[back] <= 1
        return moves[flips], voxels[flips]

    def _surface_energies(self, voxels: np.ndarray) -> np.ndarray:
        """[voxel, pair]: the mean energy of the solid among each voxel and its face neighbours."""
        units = np.eye(self.solid.ndim, dtype=int)
        cross = self._flat(voxels[:, None] + np.vstack([units, np.zeros_like(units[0]), -units]))
        filled = self.solid.ravel()[cross]
        shares = filled / np.maximum(np.count_nonzero(filled, axis=1, keepdims=True), 1)
        return np.einsum("vn,vnp->vp", shares, self._energies(cross))

    def _energies(self, voxels: np.ndarray) -> np.ndarray:
        """q [..., pair] at flat indices of the whole cell."""
        grid = self.problem.grid
        (energies,) = self.problem.jacobian.energies
        wanted, back = np.unique(voxels, return_inverse=True)
        local = grid.device.tensor(wanted - grid.slab.start * self.solid[0].size, torch.int64)
        own = (local >= 0) & (local < self._x.numel())
        found = energies.index_select(1, local.where(own, 0)).where(own, 0)
        grid.ranks.sum_(found)
        return np.ascontiguousarray(found.cpu().numpy().T)[back.reshape(voxels.shape)]

    def _averaging(self) -> np.ndarray:
        """The mean over the symmetry's images, as a matrix on the upper triangle."""
        physics = self.problem.physics
        numbers = pair_numbers(physics.cases)
        upper = np.triu_indices(physics.cases)
        units = [np.where(numbers == pair, 1.0, 0.0) for pair in numbers[upper]]
        return np.array([self.group.nearest_tensor(physics, unit)[upper] for unit in units])

    def _quadratic_model(self) -> tuple[np.ndarray, np.ndarray]:
        """The objective's gradient by the response, and R with R R^T the convex part of its Hessian."""
        objective = self.problem.objective
        z = self.problem.base
        _, slope = objective(z)
        columns = [objective.product(z, unit) for unit in torch.eye(len(z), dtype=z.dtype, device=z.device)]
        values, vectors = np.linalg.eigh(np.reshape(read(*columns), (len(z), -1)))
        return np.array(read(slope)), vectors * np.sqrt(np.maximum(values, 0))

    def _choose(self, places: np.ndarray, effects: np.ndarray) -> list[int]:
        """Greedily, the moves that lower the quadratic model."""
        slope, factor = self._quadratic_model()
        roots = effects @ factor
        squares = np.square(roots).sum(1)
        costs = effects @ slope + 0.5 * (1 + DOUBT) * squares
        costs[squares == 0] = np.inf
        coordinates = np.ascontiguousarray(places.T)
        periods = np.array(self.solid.shape)[:, None]
        reach = np.sqrt(self.ball.counts).astype(int)[:, None]
        chosen: list[int] = []
        while len(chosen) < self._most_moves:
            best = int(costs.argmin())
            if not costs[best] < 0:
                break
            chosen.append(best)
            costs += roots @ roots[best]
            apart = abs(coordinates - coordinates[:, best, None])
            near = ((apart <= reach) | (apart >= periods - reach)).all(0)
            costs[near] = np.inf  # effects so near do not add up
        return chosen
