"""The options of dynamics, checked once. None stands for an option that was not given."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
from ase.data import atomic_numbers

from cellsmith.atoms.defaults import CELL, PRESSURE_GPA
from cellsmith.atoms.dynamics import defaults
from cellsmith.atoms.space.strains import EVERY_STRAIN, CellRules, as_strain_mask
from cellsmith.core.errors import InputError
from cellsmith.core.options import as_choice, as_flag, as_in_range, as_number, as_positive, as_whole_number

MOST_STEPS = 10**9  # a random number's counter has 32 bits for the step
HOTTEST_K = 1e7
LONGEST_STEP_FS = 1000.0
# A coupling's time, in steps. Chains are unstable below the first. The second keeps the barostat's error in
# the variance of the volume under 3%.
FEWEST_CHAIN_STEPS = 10
FEWEST_BAROSTAT_STEPS = 20
DEFAULT_MARGIN = 4  # by which a default stays above these

BAROSTAT_OPTIONS = ("pressure_gpa", "barostat", "barostat_time_fs", "strain_mask", "cell")
THERMOSTAT_OPTIONS = ("thermostat", "thermostat_time_fs")


class Conditions(NamedTuple):
    """Of one replica."""

    temperature_k: float
    pressure_gpa: float


class Couplings(NamedTuple):
    """Times, in fs."""

    thermostat: float
    friction: float  # Langevin's, once the run has settled
    barostat: float


def as_temperature(name: str, given: object) -> float:
    return as_in_range(name, given, 0, HOTTEST_K)


def _listed(given: object) -> list[object]:
    return np.atleast_1d(np.array(given, object)).tolist()


def _as_several(name: str, given: object, check: Callable[[str, object], float]) -> tuple[float, ...]:
    """One number, or several."""
    values = tuple(check(name, value) + 0.0 for value in _listed(given))  # never -0.0
    if not values:
        raise InputError(f"{name} needs at least one number")
    return values


def _as_swaps(name: str, given: object) -> tuple[str, ...]:
    pairs: dict[frozenset[str], str] = {}
    for text in _listed(given):
        symbols = [part.strip().capitalize() for part in str(text).split(":")]
        if len(set(symbols)) != 2 or len(symbols) != 2 or not set(symbols) <= atomic_numbers.keys():
            raise InputError(f"{name} must name two different elements, as in Li:Na, not {text!r}")
        pairs.setdefault(frozenset(symbols), ":".join(symbols))
    return tuple(pairs.values())


def _coupling_time(name: str, given: float | None, default: float, shortest: float) -> float:
    if given is None:
        return max(default, DEFAULT_MARGIN * shortest)
    if given < shortest:
        raise InputError(f"{name} must be at least {shortest:g} with this time step, not {given:g}")
    return given


CHECKS: dict[str, Callable[[str, object], object]] = {
    "steps": partial(as_whole_number, least=0, most=MOST_STEPS),
    "ensemble": partial(as_choice, choices=defaults.ENSEMBLES),
    "swap_only": as_flag,
    "seed": partial(as_whole_number, least=0),
}
CHECKS_IF_GIVEN: dict[str, Callable[[str, object], object]] = {
    "temperature_k": partial(_as_several, check=as_temperature),
    "ramp_to_k": as_temperature,
    "timestep_fs": partial(as_positive, below=LONGEST_STEP_FS),
    "thermostat": partial(as_choice, choices=defaults.THERMOSTATS),
    "thermostat_time_fs": as_positive,
    "pressure_gpa": partial(_as_several, check=as_number),
    "barostat": partial(as_choice, choices=defaults.BAROSTATS),
    "barostat_time_fs": as_positive,
    "strain_mask": lambda _, given: as_strain_mask(given),
    "cell": partial(as_choice, choices=defaults.CELLS),
    "swap": _as_swaps,
    "swap_every": partial(as_whole_number, least=1, most=MOST_STEPS),
}


@dataclass(frozen=True, kw_only=True)
class DynamicsSettings:
    steps: int
    ensemble: str = defaults.ENSEMBLE
    temperature_k: float | Sequence[float] | None = None
    ramp_to_k: float | None = None
    timestep_fs: float | None = None
    thermostat: str | None = None
    thermostat_time_fs: float | None = None
    pressure_gpa: float | Sequence[float] | None = None
    barostat: str | None = None
    barostat_time_fs: float | None = None
    strain_mask: Sequence[int] | None = None  # xx yy zz yz xz xy
    cell: str | None = None
    swap: str | Sequence[str] | None = None
    swap_every: int | None = None
    swap_only: bool = False
    seed: int = defaults.SEED

    def __post_init__(self) -> None:
        for name, check in (CHECKS | CHECKS_IF_GIVEN).items():
            given = getattr(self, name)
            if given is not None or name in CHECKS:
                object.__setattr__(self, name, check(name, given))
        self._refuse_idle_options()
        self._check_combinations()

    def _refuse(self, names: Sequence[str], where: str) -> None:
        for name in names:
            if getattr(self, name) not in (None, ()):
                raise InputError(f"{name} has no effect {where}")

    def _refuse_idle_options(self) -> None:
        if self.ensemble != "npt":
            self._refuse(BAROSTAT_OPTIONS, f"in the ensemble {self.ensemble}, whose cell is fixed; use npt")
        if self.ensemble == "nve":
            self._refuse((*THERMOSTAT_OPTIONS, "ramp_to_k"), "in the ensemble nve, which has no thermostat")
        if self.swap_only:
            self._refuse((*THERMOSTAT_OPTIONS, "timestep_fs", "swap_every"), "with swaps alone")
        if not self.swap:
            self._refuse(["swap_every"], "without a swap, such as Li:Na")

    def _check_combinations(self) -> None:
        if self.swap_only and not self.swap:
            raise InputError("swap_only needs a swap, such as Li:Na")
        if self.swap_only and self.ensemble != "nvt":
            raise InputError(f"swaps alone sample the ensemble nvt, not {self.ensemble}")
        if self.swap and self.ensemble == "nve":
            raise InputError("swaps change the energy, so they need the ensemble nvt or npt")
        self.check_holds(*self.temperatures, self.ramp_to_k)
        rules = self.cell_rules
        if not any(rules.mask):
            raise InputError("the strain mask leaves the cell no freedom; use the ensemble nvt")
        if rules.hydrostatic and not any(rules.mask[:3]):
            raise InputError("an isotropic barostat needs a strain mask that frees xx, yy or zz")
        if self.swap and 0 < self.steps < self.steps_a_swap:
            raise InputError(f"no swap would be tried in {self.steps} steps; lower swap_every")
        if self.timestep_fs is not None:
            self.couplings(self.timestep_fs)

    def check_holds(self, *temperatures_k: float | None) -> None:
        if self.thermostat == "nose-hoover" and 0 in temperatures_k:
            raise InputError("a Nose-Hoover chain cannot hold 0 K; use the thermostat langevin or csvr")

    def target_k(self, first_k: float, step: int) -> float:
        if self.ramp_to_k is None:
            return first_k
        return float(np.interp(step / max(self.steps, 1), (0, 1), (first_k, self.ramp_to_k)))

    @property
    def temperatures(self) -> list[float]:
        given = defaults.TEMPERATURE_K if self.temperature_k is None else self.temperature_k
        return np.atleast_1d(given).tolist()

    @property
    def conditions(self) -> list[Conditions]:
        """Of each replica of a structure."""
        pressures = np.atleast_1d(PRESSURE_GPA if self.pressure_gpa is None else self.pressure_gpa).tolist()
        return [Conditions(*pair) for pair in product(self.temperatures, pressures)]

    @property
    def replicas(self) -> int:
        return len(self.conditions)

    @property
    def thermostat_in_use(self) -> str | None:
        return None if self.ensemble == "nve" or self.swap_only else self.thermostat or defaults.THERMOSTAT

    @property
    def scaling(self) -> str | None:
        """The thermostat that scales all momenta. Langevin's default friction is weak, and needs one."""
        if self.thermostat_in_use != "langevin":
            return self.thermostat_in_use
        return "csvr" if self.thermostat_time_fs is None else None

    @property
    def swap_names(self) -> tuple[str, ...]:
        return tuple(self.swap or ())

    @property
    def swap_pairs(self) -> list[list[int]]:
        """Atomic numbers."""
        return [[atomic_numbers[symbol] for symbol in name.split(":")] for name in self.swap_names]

    @property
    def steps_a_swap(self) -> int:
        return 1 if self.swap_only else self.swap_every or defaults.SWAP_EVERY

    @property
    def cell_rules(self) -> CellRules:
        """For the ensemble npt. A liquid's shape would wander, so it is free only if that is asked for."""
        return CellRules(
            choice=self.cell or CELL,
            option="the barostat",
            mask=tuple(self.strain_mask or EVERY_STRAIN),
            hydrostatic=self.barostat == "isotropic" if self.barostat else self.strain_mask is None,
            constant_volume=False,
            under_pressure=True,
            may_rotate=False,
        )

    def couplings(self, timestep_fs: float) -> Couplings:
        shortest = FEWEST_CHAIN_STEPS * timestep_fs if self.thermostat == "nose-hoover" else 0
        given = self.thermostat_time_fs
        thermostat = _coupling_time("thermostat_time_fs", given, defaults.THERMOSTAT_TIME_FS, shortest)
        shortest = FEWEST_BAROSTAT_STEPS * timestep_fs
        barostat = _coupling_time(
            "barostat_time_fs", self.barostat_time_fs, defaults.BAROSTAT_TIME_FS, shortest
        )
        return Couplings(thermostat, given or defaults.LANGEVIN_TIME_FS, barostat)

    def stored(self) -> dict[str, object]:
        """As results and journals record them. What is left out was not given."""
        stored = asdict(self) | {"thermostat": self.thermostat_in_use}
        return {name: value for name, value in stored.items() if value is not None}
