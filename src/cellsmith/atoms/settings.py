"""The options of a relaxation, checked once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from cellsmith.core.errors import InputError

CHOICES = {
    "optimizer": ("precon", "lbfgs", "fire", "fire-vv"),
    "cell": ("auto", "free", "fixed"),
    "cell_filter": ("frechet", "unit"),
}


@dataclass(frozen=True)
class Settings:
    optimizer: str = "precon"
    fmax: float = 0.05  # eV/A
    steps: int = 500
    pressure_gpa: float = 0.0
    cell: str = "auto"
    cell_filter: str = "frechet"
    keep_symmetry: bool = False
    strain_mask: Sequence[int] = (1, 1, 1, 1, 1, 1)  # xx yy zz yz xz xy
    hydrostatic_strain: bool = False
    constant_volume: bool = False

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            object.__setattr__(self, name, choice := str(getattr(self, name)).strip().lower())
            if choice not in choices:
                raise InputError(f"unknown {name} {choice!r}; choose from {', '.join(choices)}")
        if not (isinstance(self.fmax, Real) and 0 < self.fmax < math.inf):
            raise InputError(f"fmax must be a positive number, not {self.fmax!r}")
        if not (isinstance(self.steps, Integral) and self.steps >= 0):
            raise InputError(f"steps must be a whole number, 0 or more, not {self.steps!r}")
        if not (isinstance(self.pressure_gpa, Real) and math.isfinite(self.pressure_gpa)):
            raise InputError(f"the pressure must be a number, not {self.pressure_gpa!r}")
        if np.shape(self.strain_mask) != (6,) or not set(self.strain_mask) <= {0, 1}:
            raise InputError("the strain mask must be six times 0 or 1, for xx yy zz yz xz xy")
        object.__setattr__(self, "strain_mask", tuple(map(int, self.strain_mask)))
        if self.constant_volume and self.hydrostatic_strain:
            raise InputError("hydrostatic strain at constant volume leaves the cell no freedom; fix the cell")
        if self.constant_volume and self.cell_filter == "unit":
            raise InputError("the unit-cell filter lets the volume drift; constant volume needs frechet")
        if self.cell == "fixed" and self.pressure_gpa:
            raise InputError("a pressure has no effect on a fixed cell")

    @property
    def follows_ase(self) -> bool:
        """Then the cell may rotate, and convergence is tested on the cell filter's forces."""
        return self.optimizer in ("fire", "lbfgs")


SINGLE_POINT = Settings(steps=0, cell="fixed")
