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

from cellsmith.topology.making.shapes import Ball, keeps_topology, sound
from cellsmith.topology.optimizers.outer import read
from cellsmith.topology.problem.objectives import pair_numbers
from cellsmith.topology.problem.problem import Effort, Formulation, Law, Problem
from cellsmith.topology.problem.slabs import new_field
from cellsmith.topology.problem.symmetry import exchanges, symmetric_tensor

TOLERANCE, ROUGH = 1e-4, 1e-2
HEAVY = 1.0  # a voxel's energy under some load, over the solid's mean
NEGLIGIBLE = 0.002  # of a load's energy
MOST_MENDS = 4
MOST_CANDIDATES = 12_000
MOST_LOOKUPS = 4_000_000  # candidates times the ball's voxels
DOUBT = 0.5  # the variance of a move's effect, over its square


def binary(formulation: Formulation) -> Formulation:
    """The same problem for a design variable that is the 0/1 cell itself."""
    return replace(formulation, taps=(), laws=(Law(power=1, void=0.0),))


class Finisher:
    """`solid` is the best sound cell so far, whole on every rank's host. Unless `joined`, it is of no use."""

    def __init__(self, problem: Problem, symmetry: str, ball: Ball, cut: np.ndarray, seed: int) -> None:
        self.problem, self.symmetry, self.ball = problem, symmetry, ball
        self._x, self._random = new_field(problem.grid), np.random.default_rng(seed)
        self._tried = np.zeros(cut.shape, bool)
        self.most_moves = 2000
        self.stuck = False
        self._nodal = (ball.counts % 2 == 0).tolist()
        self.solid, self.joined = sound(cut, ball)
        mended = self._mended(cut)
        self.value = np.inf
        if self.joined:
            self.value = read(problem.evaluate(self._upload(self.solid), TOLERANCE))[0]
            problem.warn_unless_converged("the first flips follow an inexact gradient")
            self._accept()
        if mended is not None and (value := self._evaluate(mended)) < self.value:
            self.solid, self.value, self.joined = mended, value, True
            self._accept()

    def _mended(self, cut: np.ndarray) -> np.ndarray | None:
        """The cut with its hinges and thin members thickened, not removed, where they carry much load."""
        lost = np.flatnonzero(cut & ~self.solid)
        if not len(lost):
            return None
        # The cut may hang on hinges. Its solve only suggests a cell, which a converged one must then prefer.
        self.problem.evaluate(self._upload(cut), ROUGH, Effort.QUICK)
        self._accept()
        lost = self._random.permutation(lost)[: MOST_LOOKUPS // len(self.ball.offsets)]
        diagonal = pair_numbers(self.problem.physics.cases).diagonal()
        loads = self._energies(lost)[:, diagonal] / np.maximum(self.response[diagonal], 1e-12)
        heavy = loads.max(1) * (np.count_nonzero(cut) / cut.size) > HEAVY
        if not loads[heavy].sum(0).max() > NEGLIGIBLE * cut.size:
            return None
        fullness = self.ball.fullness(cut)
        lost, solid, joined = lost[heavy], self.solid, self.joined
        for _ in range(MOST_MENDS):
            if not len(left := lost[~solid.ravel()[lost]]):
                break
            centres = np.transpose(np.unravel_index(left, cut.shape))[:, None] - self.ball.offsets
            # Each gets the fullest ball around it. If that did not hold, the next fullest.
            order = fullness.ravel()[self._flat(centres)].argmax(1)
            added = np.zeros_like(cut)
            added.ravel()[self._flat(self._orbits(centres[np.arange(len(left)), order]))] = True
            fullness[added] = -1
            cut = cut | self.ball.cover(added)
            solid, joined = sound(cut, self.ball)
        return solid if joined else None

    def _upload(self, solid: np.ndarray) -> torch.Tensor:
        grid = self.problem.grid
        return self._x.copy_(grid.device.tensor(solid[grid.slab], torch.bool))

    def _evaluate(self, solid: np.ndarray) -> float:
        """The objective of a rival cell, or infinity if its solve does not converge."""
        value = read(self.problem.evaluate(self._upload(solid), TOLERANCE))[0]
        return value if self.problem.converged else np.inf

    def _accept(self) -> None:
        self.problem.linearize(self._x)
        self.response = np.array(read(self.problem.base))

    def step(self) -> bool:
        """One round. Tell whether the cell changed."""
        with self.problem.timers("finishing"):
            core = self.ball.core(self.solid)
            places = self._candidates(core)
            moves = places[self._choose(places, self._effects(core, places))] if len(places) else places
            if not len(moves):
                self.stuck = True
                return False
            core[tuple(self._orbits(moves).reshape(-1, core.ndim).T)] = np.tile(
                ~core[tuple(moves.T)], len(self._orbits(moves[:1]))
            )
            solid, joined = sound(self.ball.cover(core), self.ball)
        value = self._evaluate(solid) if joined else np.inf
        if not value < self.value:
            self._tried[tuple(moves[: max(1, len(moves) // 4)].T)] = True
            self.most_moves = max(len(moves) // 3, 1)
            return False
        self.solid, self.value, self.most_moves = solid, value, 2 * self.most_moves
        self._accept()
        return True

    def _orbits(self, places: np.ndarray) -> np.ndarray:
        """[image, place, axis]: where the symmetry takes each place of the core."""
        images, shape = places[None], self.solid.shape
        for axis in range(len(shape) * (self.symmetry != "none")):
            mirrored = images.copy()
            mirrored[..., axis] = (self._nodal[axis] - 1 - images[..., axis]) % shape[axis]
            images = np.concatenate([images, mirrored])
        swaps = exchanges(self.symmetry, len(shape))
        orders = [[a + b - i if i in (a, b) else i for i in range(len(shape))] for a, b in swaps]
        for group in (orders[:1], orders[1:]):
            images = np.concatenate([images, *(images[..., order] for order in group)])
        return images

    def _flat(self, places: np.ndarray) -> np.ndarray:
        return np.ravel_multi_index(tuple(np.moveaxis(places, -1, 0)), self.solid.shape, mode="wrap")

    def _candidates(self, core: np.ndarray) -> np.ndarray:
        """One of each orbit of the places where the core's surface has a step."""
        near = core.view(np.uint8)
        for axis in range(core.ndim):
            near = near + np.roll(near, 1, axis) + np.roll(near, -1, axis)
        others, third = near - core, 3 ** (core.ndim - 1)
        places = np.argwhere((others >= third) & (others < 2 * third) & ~self._tried)
        for axis in range(core.ndim * (self.symmetry != "none")):
            places = places[2 * places[:, axis] < core.shape[axis] + self._nodal[axis]]
        for a, b in exchanges(self.symmetry, core.ndim):
            places = places[places[:, a] <= places[:, b]]
        places = self._random.permutation(places)[
            : min(MOST_CANDIDATES, MOST_LOOKUPS // len(self.ball.offsets))
        ]
        block = np.array(list(itertools.product((-1, 0, 1), repeat=core.ndim)))
        around = core.ravel()[self._flat(places[:, None] + block)].reshape(-1, *[3] * core.ndim)
        return places[keeps_topology(around)]

    def _effects(self, core: np.ndarray, places: np.ndarray) -> np.ndarray:
        """The change of the response [move, entry] that each move and its images are expected to make."""
        solid, offsets, d = self.solid, self.ball.offsets, core.ndim
        surface = ~Ball(3, [1] * d).core(solid) & solid
        adds, reached = ~core[tuple(places.T)], self._flat(places[:, None] + offsets)
        moves, which = np.nonzero(np.where(adds[:, None], ~solid.ravel()[reached], surface.ravel()[reached]))
        voxels = places[moves] + offsets[which]
        # A voxel goes only with the last ball that covers it.
        unique, first, back = np.unique(self._flat(voxels), return_index=True, return_inverse=True)
        covers = sum(core.ravel()[self._flat(voxels[first] - offset)].astype(int) for offset in offsets)
        changed = np.broadcast_to(covers, unique.shape)[back] <= 1
        moves, voxels = moves[changed], voxels[changed]
        # Its effect is the energy at the surface: the mean of the solid among it and its face neighbours.
        cross = self._flat(voxels[:, None] + np.concatenate([np.eye(d + 1, d), -np.eye(d)]).astype(int))
        shares = solid.ravel()[cross] / np.maximum(solid.ravel()[cross].sum(1, keepdims=True), 1)
        energies = np.einsum("vn,vnp->vp", shares, self._energies(cross))
        effects = np.zeros((len(places), energies.shape[1] + 1))
        np.add.at(effects, moves, np.column_stack([energies @ self._averaging(), np.ones(len(moves))]))
        orbits = self._flat(self._orbits(places))
        images = len(orbits) / (orbits == orbits[0]).sum(0)
        return effects * (np.where(adds, 1, -1) * images / solid.size)[:, None]

    def _energies(self, voxels: np.ndarray) -> np.ndarray:
        """q [..., pair] at flat indices of the whole cell."""
        grid, q = self.problem.grid, self.problem.energies[0]
        wanted, back = np.unique(voxels, return_inverse=True)
        local = grid.device.tensor(wanted - grid.slab.start * self.solid[0].size, torch.int64)
        own = (local >= 0) & (local < self._x.numel())
        found = grid.ranks.sum_(q.index_select(1, local * own) * own)
        return np.ascontiguousarray(found.cpu().numpy().T)[back.reshape(voxels.shape)]

    def _averaging(self) -> np.ndarray:
        """The mean over the symmetry's images, as a matrix on the upper triangle."""
        physics = self.problem.physics
        numbers, upper = pair_numbers(physics.cases), np.triu_indices(physics.cases)
        return np.array(
            [symmetric_tensor(self.symmetry, physics, 1.0 * (numbers == n))[upper] for n in numbers[upper]]
        )

    def _choose(self, places: np.ndarray, effects: np.ndarray) -> list[int]:
        objective, z = self.problem.objective, self.problem.base
        slope = np.array(read(objective(z)[1]))
        units = torch.eye(len(z), dtype=z.dtype, device=z.device)
        values, vectors = np.linalg.eigh(
            np.reshape(read(*(objective.product(z, u) for u in units)), (len(z), -1))
        )
        roots = effects @ (vectors * np.sqrt(np.maximum(values, 0)))
        squares = np.square(roots).sum(1)
        costs = effects @ slope + 0.5 * (1 + DOUBT) * squares
        costs[squares == 0] = np.inf
        shape, chosen = np.array(self.solid.shape)[:, None], list[int]()
        columns, reach = np.ascontiguousarray(places.T), np.sqrt(self.ball.counts).astype(int)[:, None]
        while len(chosen) < self.most_moves and costs[best := int(costs.argmin())] < 0:
            chosen.append(best)
            costs += roots @ roots[best]
            apart = abs(columns - columns[:, best, None])
            near = ((apart <= reach) | (apart >= shape - reach)).all(0)
            costs[near] = np.inf  # effects so near do not add up
        return chosen
