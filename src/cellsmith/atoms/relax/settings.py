"""The options of a relaxation, checked once."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

from cellsmith.atoms import defaults
from cellsmith.atoms.space.strains import EVERY_STRAIN, CellRules, as_strain_mask, strain_projector
from cellsmith.core.errors import InputError
from cellsmith.core.options import as_choice, as_flag, as_number, as_positive, as_whole_number

MOST_STEPS = 10**9


class Conventions(NamedTuple):
    """Where the problem that ASE poses differs from ours. To follow ASE step by step, one needs ASE's."""

    cell_may_rotate: bool  # or else the strain is symmetric
    projects_centre: bool  # FixCom projects a move; or else it translates it, which stretches no spring
    tests_filter_forces: bool  # for convergence; or else the true forces and stress


ASE_CONVENTIONS = Conventions(cell_may_rotate=True, projects_centre=True, tests_filter_forces=True)
OWN_CONVENTIONS = Conventions(cell_may_rotate=False, projects_centre=False, tests_filter_forces=False)
CONVENTIONS = {
    "precon": OWN_CONVENTIONS,
    "lbfgs": ASE_CONVENTIONS,
    "fire": ASE_CONVENTIONS,
    "fire-vv": OWN_CONVENTIONS,
}
CHOICES = {
    "optimizer": tuple(CONVENTIONS),
    "cell": ("auto", "free", "fixed"),
    "cell_filter": ("frechet", "unit"),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    optimizer: str = defaults.OPTIMIZER
    fmax: float = defaults.FMAX
    steps: int = defaults.STEPS
    pressure_gpa: float = defaults.PRESSURE_GPA
    cell: str = defaults.CELL
    cell_filter: str = defaults.CELL_FILTER
    keep_symmetry: bool = False
    strain_mask: Sequence[int] | None = None  # xx yy zz yz xz xy
    hydrostatic_strain: bool = False
    constant_volume: bool = False
    minimum: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        plain: dict[str, object] = {
            name: as_choice(name, getattr(self, name), choices) for name, choices in CHOICES.items()
        }
        plain["fmax"] = as_positive("fmax", self.fmax)
        plain["steps"] = as_whole_number("steps", self.steps, 0, MOST_STEPS)
        plain["seed"] = as_whole_number("seed", self.seed, 0)
        plain["pressure_gpa"] = as_number("pressure_gpa", self.pressure_gpa) + 0.0  # never -0.0
        for name in ("keep_symmetry", "hydrostatic_strain", "constant_volume", "minimum"):
            plain[name] = as_flag(name, getattr(self, name))
        if self.strain_mask is not None:
            plain["strain_mask"] = as_strain_mask(self.strain_mask)
        for name, value in plain.items():
            object.__setattr__(self, name, value)
        self._check_cell_options()
        self._check_minimum()

    def _check_minimum(self) -> None:
        if self.seed and not self.minimum:
            raise InputError("a seed has no effect without the search for a minimum")
        if self.minimum and self.optimizer != "precon":
            raise InputError(f"the search for a minimum needs the optimizer precon, not {self.optimizer}")
        if self.minimum and self.keep_symmetry:
            raise InputError("a minimum may have a lower symmetry, so the symmetry cannot be kept as well")
        if self.minimum and not self.steps:
            raise InputError("the search for a minimum needs more than 0 steps")

    def _check_cell_options(self) -> None:
        if self.cell == "fixed" and self.cell_option:
            raise InputError(f"{self.cell_option} has no effect on a fixed cell")
        if self.cell == "fixed" and self.cell_filter != defaults.CELL_FILTER:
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
        if not strain_projector(self.cell_rules, rotations=None).any():
            raise InputError("this strain mask at constant volume leaves the cell no freedom; fix the cell")

    @property
    def mask(self) -> tuple[int, ...]:
        return tuple(self.strain_mask or EVERY_STRAIN)

    @property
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
    def conventions(self) -> Conventions:
        return CONVENTIONS[self.optimizer]

    @property
    def cell_rules(self) -> CellRules:
        return CellRules(
            choice=self.cell,
            option=self.cell_option,
            mask=self.mask,
            hydrostatic=self.hydrostatic_strain,
            constant_volume=self.constant_volume,
            under_pressure=self.pressure_gpa != 0,
            may_rotate=self.conventions.cell_may_rotate,
        )

    def stored(self) -> dict[str, object]:
        """As results and journals record them."""
        stored = asdict(self) | {"strain_mask": self.mask}
        if not self.minimum:
            del stored["minimum"], stored["seed"]
        return stored | {"cell_moves": True} if self.cell_option else stored
