"""The options of a phonon calculation, checked once."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np

from cellsmith.atoms.relax.settings import Settings
from cellsmith.core.errors import InputError
from cellsmith.core.options import as_in_range, as_whole_number

MOST_ATOMS = 4_000  # in a supercell. phonopy's tables of its symmetry grow as the square, to gigabytes
DISPLACEMENT_LIMITS = (1e-4, 0.3)  # A. Below, rounding decides; above, nothing is harmonic
LENGTH_LIMITS = (1.0, 100.0)  # A
HOTTEST_K = 1e5


@dataclass(frozen=True, kw_only=True)
class PhononSettings:
    supercell: Sequence[int] | None
    supercell_length: float | None
    displacement: float
    fmax: float
    steps: int
    cell: str
    pressure_gpa: float

    def __post_init__(self) -> None:
        relaxation = self.relaxation
        plain = {name: getattr(relaxation, name) for name in ("fmax", "steps", "cell", "pressure_gpa")}
        plain["displacement"] = as_in_range("displacement", self.displacement, *DISPLACEMENT_LIMITS)
        if self.supercell is not None and self.supercell_length is not None:
            raise InputError("give either a supercell or a supercell length")
        if self.supercell is not None:
            plain["supercell"] = _as_repeats(self.supercell)
        if self.supercell_length is not None:
            plain["supercell_length"] = as_in_range("supercell_length", self.supercell_length, *LENGTH_LIMITS)
        for name, value in plain.items():
            object.__setattr__(self, name, value)

    @property
    def relaxation(self) -> Settings:
        return Settings(fmax=self.fmax, steps=self.steps, cell=self.cell, pressure_gpa=self.pressure_gpa)

    def stored(self) -> dict[str, object]:
        return asdict(self)


def _as_repeats(given: object) -> tuple[int, ...]:
    repeats = np.array(given, object)
    if repeats.shape != (3,):
        raise InputError(f"supercell must be three whole numbers, the repeats of the cell, not {given!r}")
    return tuple(as_whole_number("each repeat of supercell", count, 1, MOST_ATOMS) for count in repeats)


def as_temperatures(given: object) -> list[float]:
    """One or several."""
    each = np.array(given, object).ravel()
    if not each.size:
        raise InputError("temperature_k names no temperature")
    return [as_in_range("temperature_k", temperature, 0, HOTTEST_K) for temperature in each]
