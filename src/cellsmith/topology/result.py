"""A finished design, as an object, as NetCDF-4, as JSON and as text."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np

from cellsmith import __version__
from cellsmith.core.errors import InputError
from cellsmith.core.output import saving
from cellsmith.core.stored import DAMAGE, DESIGN, cause_of
from cellsmith.topology.making.form import Form
from cellsmith.topology.measures import MODULI, mean_poisson, mode_error, upper_bounds
from cellsmith.topology.settings import DesignSettings
from cellsmith.voxels.files.attributes import (
    LEVEL_SET_VARIABLE,
    PLANE,
    SOLID_MATERIAL,
    SOLID_VARIABLE,
    SPACING,
    VERIFIED_GRID,
)
from cellsmith.voxels.files.netcdf import netcdf_file
from cellsmith.voxels.geometry.level_set import LevelSet
from cellsmith.voxels.physics.physics import AXES, Physics
from cellsmith.voxels.result import Effective, tensor_lines

HISTORY = "history_"  # before the name of each column, in a file
OWN_GRID_NOTE = "The design's figures are for its own grid; a finer solve finds it softer."
ADVICE = "A finer --grid helps most, and so does less of any --min-feature or --min-gap."


class Counts(TypedDict):
    attempts: int
    evaluations: int
    iterations: int  # of CG


class _StoredArray(NamedTuple):
    dimensions: tuple[str, ...]
    values: np.ndarray
    compressed: bool = False


@dataclass(frozen=True)
class Design(Effective):
    """`tensor`, `volume` and `objective` are those of the smooth `part`, whose voxels are `solid`.

    With `phase_field` they are those of `density`. A file of the first format has no `part`, and they are
    those of `solid` on its own grid.
    """

    density: np.ndarray = field(repr=False)
    solid: np.ndarray = field(repr=False)
    tensor: np.ndarray
    objective: float
    volume: float
    shortfalls: list[str]  # how it falls short of what was asked
    cavities: list[int]  # voxels in each sealed void
    counts: Counts
    settings: DesignSettings
    history: dict[str, np.ndarray] = field(repr=False)  # one entry for each accepted iterate
    frames: np.ndarray | None = field(default=None, repr=False)
    seconds: dict[str, float] = field(default_factory=dict)
    part: LevelSet | None = field(default=None, repr=False)
    uncertainty: float | None = None  # of the part's tensor: relative, and in the worst mode
    form: Form | None = None
    symmetry: str | None = None  # that the part has
    verified_grid: list[int] | None = None  # the coarser of the two that gave its tensor

    @property
    def physics(self) -> Physics:
        return self.settings.physics

    @property
    def plane(self) -> str:
        return self.settings.plane

    @property
    def converged(self) -> bool:
        return not self.shortfalls

    @property
    def target(self) -> np.ndarray | None:
        return self.settings.target

    @property
    def miss(self) -> float | None:
        """The worst relative error of any mode: the largest |eigenvalue of C*^-1 C, less 1|."""
        return None if self.target is None else mode_error(self.tensor, self.target)

    @property
    def volume_over_bound(self) -> float | None:
        """The solid fraction, over the least that the bounds allow for the target."""
        least = self.settings.least_volume
        return None if least is None else self.volume / least

    @property
    def bound_shares(self) -> dict[str, float]:
        """The mean moduli over their Hashin-Shtrikman bounds at the cell's own volume."""
        limits = upper_bounds(self.physics, self.settings.solid_tensor, self.volume)
        moduli = self.physics.mean_moduli(self.tensor)
        return {name: value / (limits[name] or 1) for name, value in moduli.items()}

    def _facts(self) -> dict[str, object]:
        return {
            "objective": self.objective,
            "volume": self.volume,
            "shortfalls": self.shortfalls,
            "cavities": self.cavities,
            "counts": self.counts,
            "uncertainty": self.uncertainty,
            "form": None if self.form is None else asdict(self.form),
            "symmetry": self.symmetry,
            VERIFIED_GRID: self.verified_grid,
        }

    def summary(self) -> dict[str, object]:
        return {
            **DESIGN.written(),
            "cellsmith": __version__,
            "converged": self.converged,
            self.physics.tensor_name: self.tensor.tolist(),
            "convention": self.convention,
            "constants": self.constants,
            "miss": self.miss,
            "volume_over_bound": self.volume_over_bound,
            "bound_shares": self.bound_shares,
            **self._facts(),
            "settings": self.settings.stored(),
        }

    def _attributes(self) -> dict[str, object]:
        constants = self.settings.solid.stored()
        assert isinstance(constants, dict)  # it is not void
        return {
            **DESIGN.written(),
            "cellsmith": __version__,
            "convention": self.convention,
            SPACING: list(self.settings.spacing),
            PLANE: self.plane,
            **({VERIFIED_GRID: self.verified_grid} if self.verified_grid else {}),
            SOLID_MATERIAL: ",".join(f"{name}={value!r}" for name, value in constants.items()),
            "settings": json.dumps(self.settings.stored()),
            "result": json.dumps(self._facts()),
        }

    def _arrays(self) -> dict[str, _StoredArray]:
        axes = tuple(AXES[: self.solid.ndim])
        arrays = {
            "density": _StoredArray(axes, self.density),
            SOLID_VARIABLE: _StoredArray(axes, self.solid.view(np.uint8), compressed=True),
            "tensor": _StoredArray(("row", "column"), self.tensor),
        }
        if self.part is not None:
            arrays[LEVEL_SET_VARIABLE] = _StoredArray(axes, self.part.values)
        for name, column in self.history.items():
            arrays[HISTORY + name] = _StoredArray(("iterate",), column)
        if self.frames is not None:
            arrays["frames"] = _StoredArray(("frame", *axes), self.frames)
        return arrays

    def save(self, path: str | Path) -> None:
        try:
            with saving(Path(path)) as partial, netcdf_file(partial, "w") as file:
                file.setncatts(self._attributes())
                for name, (dimensions, values, compressed) in self._arrays().items():
                    for dimension, size in zip(dimensions, values.shape, strict=True):
                        if dimension not in file.dimensions:
                            file.createDimension(dimension, size)
                    variable = file.createVariable(
                        name, values.dtype, dimensions, zlib=compressed, complevel=1
                    )
                    variable[...] = values
        except (OSError, RuntimeError) as error:  # the library reports a full disk as either
            raise OSError(f"cannot write {path}: {error}") from error

    @classmethod
    def load(cls, path: str | Path) -> "Design":
        if not Path(path).is_file():
            raise InputError(f"{path} is not a file")
        try:
            with netcdf_file(Path(path)) as file:
                attributes = {name: file.getncattr(name) for name in file.ncattrs()}
                DESIGN.check(attributes)
                file.set_auto_mask(False)
                arrays = {name: variable[...] for name, variable in file.variables.items()}
            columns = [name for name in arrays if name.startswith(HISTORY)]
            settings = DesignSettings.from_stored(json.loads(attributes["settings"]))
            facts = json.loads(attributes["result"])
            if facts.get("form") is not None:
                facts["form"] = Form(**facts["form"])
                facts["part"] = LevelSet(arrays[LEVEL_SET_VARIABLE], settings.spacing)
            design = cls(
                density=arrays["density"],
                solid=arrays[SOLID_VARIABLE] != 0,
                tensor=arrays["tensor"],
                settings=settings,
                history={name.removeprefix(HISTORY): arrays[name] for name in columns},
                frames=arrays.get("frames"),
                **facts,
            )
            design._check_whole()
        except DAMAGE as error:
            raise InputError(f"{path} is not a design that this release reads: {cause_of(error)}") from error
        return design

    def _check_whole(self) -> None:
        """What was read must fit together, so that no later use of it fails."""
        grid = self.settings.grid
        arrays = {
            "density": (self.density, grid),
            SOLID_VARIABLE: (self.solid, grid),
            "tensor": (self.tensor, (self.physics.cases,) * 2),
        }
        if self.part is not None:
            arrays[LEVEL_SET_VARIABLE] = (self.part.values, grid)
            if not np.isfinite(self.part.values).all():
                raise InputError(f"its {LEVEL_SET_VARIABLE} has values that are not finite")
        for name, (values, shape) in arrays.items():
            if values.shape != shape:
                raise InputError(f"its {name} has the shape {values.shape}, and its settings need {shape}")
        spacing = self.settings.spacing
        if len(spacing) != len(grid) or not all(0 < edge < np.inf for edge in spacing):
            raise InputError(f"its spacing {spacing} is not {len(grid)} positive numbers")
        str(self)  # it reads every fact, and fails on one of the wrong type

    def headline(self) -> list[str]:
        """What the cell is, and how well it meets its goal."""
        settings = self.settings
        kind = "Part on a grid"
        if self.part is None:
            kind = "0/1 cell" if settings.binary else "Phase-field optimum"
        size = " x ".join(f"{count:g}" for count in settings.grid)
        spacing = " x ".join(f"{edge:g}" for edge in settings.spacing)
        lines = [f"{kind} of {size} voxels of {spacing}, {self.volume:.2%} solid"]
        if self.target is not None:
            wanted = self.physics.mean_moduli(self.target)
            moduli = ", ".join(f"{name} = {value:.4g}" for name, value in wanted.items())
            lines.append(f"It is {self.miss:.2%} from the target in its worst mode; the target has {moduli}")
        elif settings.maximize:
            name = MODULI[settings.maximize]
            lines.append(
                f"{name} is {self.bound_shares[name]:.1%} of the Hashin-Shtrikman bound at this volume"
            )
        if settings.objective or not settings.binary:
            lines.append(f"The objective is {self.objective:.6g}")
        elif settings.minimize:
            ratio = mean_poisson(self.physics, self.tensor)
            lines.append(f"The mean Poisson ratio over all directions is {ratio:.4g}")
        return lines

    def _remarks(self) -> list[str]:
        """What someone who makes the cell should know."""
        if not self.settings.binary:
            return ["These figures are for the density; `solid`, its cut at 0.5, may differ widely."]
        if self.form is not None:
            return [*self._part_remarks(), *self.form.lines()]
        return [OWN_GRID_NOTE, *self._cavity_remarks()]

    def _part_remarks(self) -> list[str]:
        remarks = [f"These figures are the smooth part's, to about {self.uncertainty:.2%} in any mode."]
        if self.volume_over_bound is not None:
            remarks.append(f"Its volume is {self.volume_over_bound:.2f} times the least that bounds allow.")
        return [*remarks, f"Symmetry: {self.symmetry}."]

    def _cavity_remarks(self) -> list[str]:
        if self.cavities:
            count = len(self.cavities)
            share = sum(self.cavities) / self.solid.size
            return [f"Sealed cavities, which trap powder or resin: {count}, with {share:.2%} of the cell."]
        return ["No sealed cavities."] if self.solid.ndim == 3 else []

    def _size_and_solid(self) -> str:
        """Both have defaults, which someone who works in real units may have forgotten."""
        lengths = " x ".join(f"{length:g}" for length in self.settings.lengths)
        return f"The cell is {lengths}, and its solid has {self.settings.solid_constants}."

    def _advice(self) -> list[str]:
        is_off = self.form is not None and (self.miss or 0) > self.settings.tolerance
        return [ADVICE] if is_off else []

    def __str__(self) -> str:
        title, *outcome = self.headline()
        work = f"{self.counts['evaluations']} evaluations and {self.counts['iterations']} CG iterations"
        if self.counts["attempts"] > 1:
            work += f", in {self.counts['attempts']} attempts"
        lines = [
            title,
            self._size_and_solid(),
            *tensor_lines(self.tensor, self.physics, self.plane, "solid's"),
            *(f"{line}." for line in outcome),
            *self._remarks(),
            f"{'Done' if self.converged else 'MISSED'} after {work}.",
            *self.shortfalls,
            *self._advice(),
        ]
        return "\n".join(lines)
