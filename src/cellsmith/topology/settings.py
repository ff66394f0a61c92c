"""What a design is asked to be, checked before any work."""

import math
import numbers
from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.topology.problem.objectives import TensorFunction
from cellsmith.topology.problem.symmetry import exchanges, symmetric_tensor
from cellsmith.topology.problem.targets import (
    MODULI,
    check_target,
    from_moduli,
    miss,
    parse_solid,
    parse_target,
)
from cellsmith.voxels.cell import as_spacing
from cellsmith.voxels.homogenize import MOST_VOXELS, as_plane
from cellsmith.voxels.physics.phases import Material
from cellsmith.voxels.physics.physics import Physics, physics_of

CHOICES = {
    "maximize": tuple(MODULI),
    "minimize": ("poisson",),
    "symmetry": ("none", "mirror", "square", "cubic", "isotropic"),
    "density": ("nodal", "element"),
    "optimizer": ("linearized", "newton"),
    "plane": ("strain", "stress"),
}
RANGES = {
    "volume": (0, 1),
    "min_feature": (0, math.inf),
    "phase_field": (0, math.inf),
    "tolerance": (0, 1),
}
LEAST_FEATURE = 2  # voxels
LEAST = {"seed": 0, "attempts": 1, "max_evaluations": 2, "frames": 0}


@dataclass(frozen=True)
class Settings:
    """The keywords of `design`, with their defaults. Make one with `Settings.of`."""

    grid: tuple[int, ...]
    solid: Material
    spacing: tuple[float, ...]
    target: np.ndarray | None = None
    maximize: str | None = None
    minimize: str | None = None
    objective: TensorFunction | None = None
    volume: float | None = None
    symmetry: str = "none"
    min_feature: float | None = None
    plane: str = "strain"
    phase_field: float | None = None
    density: str | None = None
    optimizer: str = "linearized"
    seed: int = 0
    tolerance: float = 0.01
    attempts: int = 4
    max_evaluations: int = 500
    frames: int = 0

    @classmethod
    def of(cls, grid: Any, *, start: Any = None, **options: Any) -> "Settings":
        """An option that is None takes its default. Of the `start`, it matters only whether there is one."""
        given = {name: _checked(name, value) for name, value in options.items() if value is not None}
        if start is not None and {"seed", "phase_field"} <= given.keys():
            raise InputError("seed has no effect on a phase field that is given its start")
        aims = [name for name in ("target", "maximize", "minimize", "objective") if name in given]
        if len(aims) != 1:
            cause = f"not {' and '.join(aims)}" if aims else "as in --target K=0.1,G=0.05"
            raise InputError(
                f"give one of target, maximize and minimize (or from Python, objective), {cause}"
            )
        shape, solid = _shape(grid), parse_solid(given["solid"]) if "solid" in given else None
        elastic = given.get("maximize") != "conductivity"
        if "target" in given:
            given["target"], elastic = parse_target(
                given["target"], len(shape), solid, given.get("plane", "strain")
            )
        if solid and "objective" not in given and bool(solid.young) != elastic:
            needed = (
                "a stiffness, so the solid needs E and nu" if elastic else "a conductivity, so it needs k"
            )
            raise InputError(f"the solid is {solid.stored()}, but the design is for {needed}")
        given["solid"] = solid or (Material(1.0, 0.3) if elastic else Material(conductivity=1.0))
        given["spacing"] = as_spacing(given.get("spacing"), len(shape))
        settings = cls(shape, **given)
        settings._check_combinations()
        settings._check_effects(given.keys())
        settings._check_symmetry()
        if settings.target is not None:
            check_target(settings.target, settings.solid_tensor, settings.physics, settings.volume)
        return settings

    @property
    def physics(self) -> Physics:
        return physics_of([self.solid], len(self.grid))

    @property
    def solid_tensor(self) -> np.ndarray:
        return self.physics.tensor(self.solid, self.plane)

    @property
    def unit(self) -> float:
        """The solver works in multiples of this."""
        return self.solid.young or self.solid.conductivity

    @property
    def nodal(self) -> bool:
        return bool(self.phase_field) and self.density != "element"

    @property
    def lengths(self) -> np.ndarray:
        return np.multiply(self.grid, self.spacing)

    @property
    def least_feature(self) -> float:
        return max(self.min_feature or 0, LEAST_FEATURE * min(self.spacing))

    @property
    def shape_symmetry(self) -> str:
        """That of the voxels. Isotropy is sought among cubic cells, where the grid allows them."""
        if self.symmetry != "isotropic":
            return self.symmetry
        return "cubic" if self._allows("cubic") else "mirror"

    def _allows(self, symmetry: str) -> bool:
        axes = list(zip(self.grid, self.spacing, strict=True))
        return all(axes[a] == axes[b] for a, b in exchanges(symmetry, len(axes)))

    def _check_combinations(self) -> None:
        if self.maximize and not self.volume:
            raise InputError("maximize needs a volume, or the answer is a solid block")
        if self.phase_field and self.min_feature:
            raise InputError("min_feature is for 0/1 cells; the phase-field optimum is grey and has none")
        if self.density and not self.phase_field:
            raise InputError("density is an option of the phase-field problem; give phase_field too")
        if self.min_feature and self.min_feature > (most := self.lengths.max() / 4):
            raise InputError(
                f"min_feature can be a quarter of the cell at most: {most:g} in the spacing's units"
            )
        if self.min_feature and self.min_feature < 0.999 * min(self.spacing):
            raise InputError(
                f"min_feature {self.min_feature:g} is less than a voxel ({min(self.spacing):g}); it is in the"
                " units of the spacing"
            )

    def _check_effects(self, given: Collection[str]) -> None:
        """Refuse the options with a default that were given where nothing reads them."""
        if "plane" in given:
            as_plane(self.plane, self.physics)
        if "attempts" in given and self.phase_field and self.attempts > 1:
            raise InputError("attempts is for 0/1 cells; the phase-field problem has one start")
        on_target = self.target is not None and (not self.phase_field or self.symmetry != "none")
        if "tolerance" in given and not (on_target or self.volume or self.symmetry == "isotropic"):
            raise InputError(
                "tolerance is the miss allowed in a 0/1 cell's target, in a volume or in a symmetry,"
                " and this design has none of them"
            )

    def _check_symmetry(self) -> None:
        if not self._allows(self.shape_symmetry):
            axes = "all axes" if self.symmetry == "cubic" else "x and y"
            raise InputError(f"{self.symmetry} symmetry needs the same voxel count and spacing along {axes}")
        if self.target is None:
            return
        nearest = symmetric_tensor(self.shape_symmetry, self.physics, self.target)
        if self.symmetry == "isotropic":
            moduli, d = list(self.physics.mean_moduli(self.target).values()), len(self.grid)
            nearest = from_moduli(d, *moduli) if self.solid.young else moduli[0] * np.eye(d)
        if (gap := miss(self.physics, nearest, self.target)) > self.tolerance / 2:
            raise InputError(
                f"the target lacks {self.symmetry} symmetry: the nearest with it is {gap:.1%} away"
            )

    def stored(self) -> dict[str, Any]:
        """As JSON holds them."""
        plain = {field.name: getattr(self, field.name) for field in fields(self)}
        plain |= {"grid": list(self.grid), "spacing": list(self.spacing), "solid": self.solid.stored()}
        if self.objective is not None:
            plain["objective"] = getattr(self.objective, "__qualname__", type(self.objective).__name__)
        return plain | {"target": None if self.target is None else self.target.tolist()}


def _shape(grid: Any) -> tuple[int, ...]:
    sizes = list(grid) if np.iterable(grid) else [grid]
    if len(sizes) not in (2, 3) or not all(isinstance(n, numbers.Integral) and int(n) >= 2 for n in sizes):
        raise InputError(f"the grid must be 2 or 3 whole numbers, each at least 2; got {grid}")
    if math.prod(map(int, sizes)) > MOST_VOXELS:
        raise InputError(
            f"the grid has {' x '.join(map(str, sizes))} voxels, and the limit is {MOST_VOXELS:,}"
        )
    return tuple(map(int, sizes))


def _checked(name: str, value: Any) -> Any:
    if name in CHOICES:
        if (text := str(value).strip().lower()) not in CHOICES[name]:
            raise InputError(f"{name} cannot be {value!r}; choose {' or '.join(CHOICES[name])}")
        return text
    if name in RANGES:
        low, high = RANGES[name]
        if not (isinstance(value, numbers.Real) and low < float(value) < high):
            raise InputError(
                f"{name} must be a number above {low}{f' and below {high}' * (high == 1)}; got {value}"
            )
        return float(value)
    if name in LEAST:
        if not (isinstance(value, numbers.Integral) and int(value) >= LEAST[name]):
            raise InputError(f"{name} must be a whole number, at least {LEAST[name]}; got {value}")
        return int(value)
    if name == "objective" and not callable(value):
        raise InputError("objective must be a function that takes the tensor and returns one number")
    return value
