"""The symmetry group of a cell: mirror planes normal to every axis, and axes that can be exchanged.

Every element is a product of some of the mirrors and of at most one swap from each of `swap_rounds`. So a
mean over the group is built up one mirror and one round at a time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cellsmith.voxels.physics.physics import AXES, Physics


class Swap(NamedTuple):
    """The exchange of two axes."""

    low: int
    high: int

    def image(self, axis: int) -> int:
        return {self.low: self.high, self.high: self.low}.get(axis, axis)

    def cases(self, physics: Physics) -> list[int]:
        """What each load case becomes."""
        letters = str.maketrans(AXES, "".join(AXES[self.image(axis)] for axis in range(len(AXES))))
        images = ["".join(sorted(name.translate(letters))) for name in physics.names]
        return [physics.names.index(image) for image in images]


def parities(physics: Physics, axis: int) -> np.ndarray:
    """The sign that each load case takes in the mirror normal to an axis."""
    return np.array([(-1) ** name.count(AXES[axis]) for name in physics.names])


@dataclass(frozen=True)
class SymmetryGroup:
    kind: str  # none, mirror, square or cubic
    dimension: int

    @property
    def mirrors(self) -> range:
        """The axes that have a mirror plane normal to them."""
        return range(0 if self.kind == "none" else self.dimension)

    @property
    def swap_rounds(self) -> list[list[Swap]]:
        """The second round, with the identity, stands for the cosets of the first."""
        if self.kind in ("none", "mirror"):
            return []
        if self.kind == "square" or self.dimension == 2:
            return [[Swap(0, 1)]]
        return [[Swap(0, 1)], [Swap(0, 2), Swap(1, 2)]]

    @property
    def swaps(self) -> list[Swap]:
        return [swap for swaps in self.swap_rounds for swap in swaps]

    def fits(self, shape: Sequence[int], spacing: Sequence[float]) -> bool:
        """Whether the axes that it exchanges have the same voxels."""
        axes = list(zip(shape, spacing, strict=True))
        return all(axes[swap.low] == axes[swap.high] for swap in self.swaps)

    def nearest_tensor(self, physics: Physics, tensor: np.ndarray) -> np.ndarray:
        """The mean of a tensor's images, which is the nearest that a cell of this symmetry can have."""
        for axis in self.mirrors:
            signs = parities(physics, axis)
            tensor = (tensor + tensor * np.outer(signs, signs)) / 2
        for swaps in self.swap_rounds:
            orders = [swap.cases(physics) for swap in swaps]
            images = [tensor[np.ix_(order, order)] for order in orders]
            tensor = np.mean([tensor, *images], axis=0)
        return tensor
