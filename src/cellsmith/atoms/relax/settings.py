"""The options of a relaxation, checked once."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np

from cellsmith.core.errors import InputError

CHOICES = {
    "optimizer": ("precon", "lbfgs", "fire", "fire-vv"),
    "cell": ("auto", "free", "fixed"),
    "cell_filter": ("frechet", "unit"),
}
MOST_STEPS = 10**9
EVERY_STRAIN = (1, 1, 1, 1, 1, 1)


@dataclass(frozen=True)
class Settings:
    optimizer: str = "precon"
    fmax: float = 0.05  # eV/A
    steps: int = 500
    pressure_gpa: float = 0.0
    cell: str = "auto"
    cell_filter: str = "frechet"
    keep_symmetry: bool = False
    strain_mask: Sequence[int] | None = None  # xx yy zz yz xz xy
    hydrostatic_strain: bool = False
    constant_volume: bool = False

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            object.__setattr__(self, name, choice := str(getattr(self, name)).strip().lower())
            if choice not in choices:
                raise InputError(f"unknown {name} {choice!r}; choose from {', '.join(choices)}")
        if not (isinstance(self.fmax, Real) and 0 < self.fmax < math.inf):
            raise InputError(f"fmax must be a positive number, not {self.fmax!r}")
        if not (isinstance(self.steps, Integral) and 0 <= self.steps <= MOST_STEPS):
            raise InputError(f"steps must be a whole number from 0 to {MOST_STEPS:,}, not {self.steps!r}")
        if not (isinstance(self.pressure_gpa, Real) and math.isfinite(self.pressure_gpa)):
            raise InputError(f"the pressure must be a number, not {self.pressure_gpa!r}")
        for name in ("keep_symmetry", "hydrostatic_strain", "constant_volume"):
            if not isinstance(flag := getattr(self, name), Integral | np.bool_) or flag not in (0, 1):
                raise InputError(f"{name} must be True or False, not {flag!r}")
        if self.strain_mask is not None:
            mask = np.array(self.strain_mask, object)
            if mask.shape != (6,) or not all(np.isscalar(flag) and flag in (0, 1) for flag in mask):
                raise InputError("the strain mask must be six times 0 or 1, for xx yy zz yz xz xy")
            object.__setattr__(self, "strain_mask", tuple(map(int, mask)))
        self._check_cell_options()

    def _check_cell_options(self) -> None:
        if self.cell == "fixed" and self.cell_option:
            raise InputError(f"{self.cell_option} has no effect on a fixed cell")
        if self.cell == "fixed" and self.cell_filter != "frechet":
            raise InputError("a cell filter has no effect on a fixed cell")
        if not any(self.mask):
            raise InputError("the strain mask leaves the cell no freedom; fix the cell")
        if self.hydrostatic_strain and not any(self.mask[:3]):
            raise InputError("hydrostatic strain needs a strain mask that frees xx, yy or zz")
        if self.constant_volume and self.hydrostatic_strain:
            raise InputError("hydrostatic strain at constant volume leaves the cell no freedom; fix the cell")
        if self.constant_volume and self.cell_filter == "unit":
            raise InputError("the unit-cell filter lets the volume drift; constant volume needs frechet")
        if self.constant_volume and self.pressure_gpa:
            raise InputError("a pressure has no effect at constant volume")

    @property
    def mask(self) -> Sequence[int]:
        return self.strain_mask or EVERY_STRAIN

    @cached_property
    def cell_option(self) -> str | None:
        """In words, an option that was given and means that the cell moves."""
        given = {
            "a pressure": self.pressure_gpa,
            "a strain mask": self.strain_mask,
            "hydrostatic strain": self.hydrostatic_strain,
            "constant volume": self.constant_volume,
        }
        return next((words for words, value in given.items() if value), None)

    @property
    def follows_ase(self) -> bool:
        """Then the cell may rotate, and convergence is tested on the cell filter's forces."""
        return self.optimizer in ("fire", "lbfgs")

    def stored(self) -> dict[str, Any]:
        """As results and journals record them."""
        if self is SINGLE_POINT:
            return {}
        stored = asdict(self) | {"strain_mask": self.mask}
        return stored | {"cell_moves": True} if self.cell_option else stored


SINGLE_POINT = Settings(steps=0, cell="fixed")
