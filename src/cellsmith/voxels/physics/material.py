"""What a phase is made of: its constants, its thermal expansion and its orientation."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.voxels.physics import anisotropy
from cellsmith.voxels.physics.anisotropy import Euler

Rows = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Material:
    """Elastic, conducting, or with neither, void. Tensors are in the crystal's own axes.

    The constants are those of the material in 3D, unless a tensor was given with the size of a 2D one.
    """

    young: float = 0.0
    poisson: float = 0.0
    conductivity: float = 0.0
    stiffness: Rows | None = None  # in place of E and nu
    conductivities: Rows | None = None  # in place of k
    expansion: Rows | None = None
    euler: Euler | None = None

    @property
    def elastic(self) -> bool:
        return bool(self.young or self.stiffness)

    @property
    def conducts(self) -> bool:
        return bool(self.conductivity or self.conductivities)

    @property
    def void(self) -> bool:
        return not (self.elastic or self.conducts)

    @property
    def expands(self) -> bool:
        return self.expansion is not None

    @property
    def anisotropic(self) -> bool:
        """Whether it is given by a tensor, so that its orientation may matter."""
        return bool(self.stiffness or self.conductivities) or isinstance(self._stored_expansion(), list)

    @property
    def planar(self) -> bool:
        """Whether its tensor is that of a 2D material."""
        return len(self.stiffness or ()) == 3 or len(self.conductivities or ()) == 2

    def oriented(self, euler: Iterable[float]) -> "Material":
        """With Bunge's angles, in degrees, in place of any that it has."""
        angles = tuple(map(float, euler))
        if len(angles) != 3 or not all(map(math.isfinite, angles)):
            raise InputError(f"euler is three finite angles, in degrees; got {list(angles)}")
        if self.planar and angles[1] % 180:
            raise InputError("a 2D tensor can be turned only about z; give angle, or the tensor in 3D")
        return self if self.void else replace(self, euler=angles)

    def _stored_expansion(self) -> float | list[list[float]] | None:
        if self.expansion is None:
            return None
        alpha = self.expansion[0][0]
        isotropic = self.expansion == ((alpha, 0, 0), (0, alpha, 0), (0, 0, alpha))
        return alpha if isotropic else _listed(self.expansion)

    def _stored_constants(self) -> Mapping[str, object]:
        if self.stiffness:
            return {"C": _listed(self.stiffness)} if self.planar else _named_entries(self.stiffness)
        if self.conductivities:
            return {"k": _listed(self.conductivities)}
        return {"E": self.young, "nu": self.poisson} if self.young else {"k": self.conductivity}

    def _entries(self) -> dict[str, object]:
        others = {"alpha": self._stored_expansion(), "euler": self.euler and list(self.euler)}
        return {**self._stored_constants(), **{name: v for name, v in others.items() if v is not None}}

    def stored(self) -> str | dict[str, object]:
        """A form that `parse_material` reads."""
        return "void" if self.void else self._entries()

    def __str__(self) -> str:
        if self.void:
            return "void"
        return ", ".join(f"{name} = {_shown(np.array(value))}" for name, value in self._entries().items())


def _listed(rows: Rows) -> list[list[float]]:
    return [list(row) for row in rows]


def as_rows(tensor: np.ndarray) -> Rows:
    return tuple(map(tuple, tensor.tolist()))


@lru_cache
def _named_entries(stiffness: Rows) -> Mapping[str, float]:
    """Thousands of grains share them."""
    return {name.upper(): value for name, value in anisotropy.fewest_constants(np.array(stiffness)).items()}


def _shown(numbers: np.ndarray) -> str:
    if numbers.ndim == 2 and np.array_equal(numbers, np.diag(numbers.diagonal())):
        numbers = numbers.diagonal()
    return " ".join(f"{number:g}" for number in numbers.flat)
