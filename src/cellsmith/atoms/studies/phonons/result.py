"""What the vibrations of a structure tell. Frequencies are in THz, and an imaginary one is negative.

A mode of energy e, with x = e / kT, has the free energy e / 2 + kT ln(1 - exp(-x)). All sums are for the
structure as it was given, so its free energy is its potential energy plus that of the vibrations.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from ase import Atoms, units

from cellsmith.atoms import defaults
from cellsmith.atoms.studies.phonons.settings import as_temperatures

if TYPE_CHECKING:
    from phonopy import Phonopy

MEASURED_KEY = "cellsmith_phonons"  # in the info of a streamed result
EV_A_THZ = units._hplanck * 1e12 / units._e
IMAGINARY_THZ = -0.1  # nearer to zero, rounding and interpolation decide a frequency's sign


class Sampling(NamedTuple):
    """The modes that sums run over, without the rigid motions."""

    frequencies: np.ndarray
    weights: np.ndarray
    lowest_exact: float  # of all modes that needed no interpolation

    @property
    def is_in_doubt(self) -> bool:
        """Whether there are imaginary modes, but only interpolated ones."""
        return bool(self.frequencies.min(initial=0.0) < IMAGINARY_THZ <= self.lowest_exact)


class Vibrations(Protocol):
    @property
    def phonopy(self) -> "Phonopy | None": ...

    def frequencies(self) -> np.ndarray: ...

    @property
    def sampling(self) -> Sampling: ...


class Thermal(NamedTuple):
    temperature_k: np.ndarray
    free_energy: np.ndarray  # eV
    entropy: np.ndarray  # eV/K
    heat_capacity: np.ndarray  # eV/K, at constant volume


@dataclass(frozen=True)
class Phonons:
    """Its numbers are computed at their first use, and are NaN unless the status is converged."""

    atoms: Atoms  # relaxed; its info holds the status and force calls of the whole calculation
    vibrations: Vibrations | None = None

    @property
    def status(self) -> str:
        return self.atoms.info["status"]

    @property
    def phonopy(self) -> "Phonopy | None":
        """With its force constants. A molecule, an adsorbate and a failure have none."""
        return self.vibrations.phonopy if self.vibrations else None

    @property
    def lo_to_splitting(self) -> bool:
        return self.phonopy is not None and self.phonopy.nac_params is not None

    @cached_property
    def frequencies_thz(self) -> np.ndarray:
        """Rising: of a crystal's primitive cell at Gamma, or of the vibrations of a molecule or adsorbate."""
        return self.vibrations.frequencies() if self.vibrations else np.zeros(0)

    @property
    def sampling(self) -> Sampling:
        if self.vibrations is None:
            return Sampling(np.full(1, np.nan), np.ones(1), math.nan)
        return self.vibrations.sampling

    @property
    def lowest_frequency_thz(self) -> float:
        """At any wave vector, so a crystal's is at most zero. A lone atom has none."""
        lowest = float(self.sampling.frequencies.min(initial=self.sampling.lowest_exact))
        return lowest if lowest < math.inf else math.nan

    @property
    def instability(self) -> str | None:
        """Its cause in words, where one was found."""
        if not self.lowest_frequency_thz < IMAGINARY_THZ:
            return None
        found = f"it has imaginary modes, down to {self.lowest_frequency_thz:.2f} THz"
        if not self.sampling.is_in_doubt:
            return found
        return f"{found}, but only where they are interpolated: try a larger supercell"

    @property
    def stable(self) -> bool:
        return self.vibrations is not None and self.instability is None

    @property
    def imaginary_share(self) -> float:
        """Of the modes, however near to zero. No sum includes them."""
        frequencies, weights, _ = self.sampling
        if self.vibrations is None:
            return math.nan
        return float(weights[frequencies <= 0].sum() / weights.sum()) if len(weights) else 0.0

    @property
    def zero_point_energy(self) -> float:
        """In eV, of the real modes. So a transition state has one too."""
        frequencies, weights, _ = self.sampling
        return float(weights @ frequencies.clip(min=0)) * EV_A_THZ / 2

    def thermal(self, temperature_k: object = defaults.TEMPERATURES_K) -> Thermal:
        """In the harmonic approximation. What is not stable has no free energy, and gets NaN."""
        temperatures = np.array(as_temperatures(temperature_k))
        rows = [self._sums(temperature) if self.stable else (math.nan,) * 3 for temperature in temperatures]
        return Thermal(temperatures, *np.array(rows).T)

    def _sums(self, temperature: float) -> tuple[float, float, float]:
        if temperature == 0:
            return self.zero_point_energy, 0.0, 0.0
        real = self.sampling.frequencies > 0
        weights = units.kB * self.sampling.weights[real]
        x = self.sampling.frequencies[real] * EV_A_THZ / (units.kB * temperature)
        ground = -np.expm1(-x)  # the chance of the ground state
        occupation = np.exp(-x) / ground
        return (
            self.zero_point_energy + temperature * weights @ np.log(ground),
            weights @ (x * occupation - np.log(ground)),
            weights @ (x * occupation * x / ground),
        )


def phonons_of(atoms: Atoms) -> Phonons:
    """Of a result of `PhononStudy.stream`."""
    return Phonons(atoms, atoms.info.pop(MEASURED_KEY, None))
