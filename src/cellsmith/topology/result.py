"""A finished design, as an object, as NetCDF-4, as JSON and as text."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np

from cellsmith import __version__
from cellsmith.core.errors import InputError
from cellsmith.core.output import saving
from cellsmith.core.stored import DAMAGE, DESIGN, cause_of
from cellsmith.topology.measures import MODULI, relative_error, upper_bounds
from cellsmith.topology.settings import DesignSettings
from cellsmith.voxels.files.attributes import PLANE, SOLID_MATERIAL, SOLID_VARIABLE, SPACING
from cellsmith.voxels.physics.physics import AXES, Physics
from cellsmith.voxels.result import Effective, tensor_lines

HISTORY = "history_"  # before the name of each column, in a file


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
    """`tensor`, `volume` and `objective` are of the 0/1 cell `solid`; with `phase_field`, of `density`."""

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
        """The relative error |C - C*| / |C*|, in the Mandel norm."""
        return None if self.target is None else relative_error(self.physics, self.tensor, self.target)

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
        for name, column in self.history.items():
            arrays[HISTORY + name] = _StoredArray(("iterate",), column)
        if self.frames is not None:
            arrays["frames"] = _StoredArray(("frame", *axes), self.frames)
        return arrays

    def save(self, path: str | Path) -> None:
        import netCDF4

        try:
            with saving(Path(path)) as partial, netCDF4.Dataset(partial, "w") as file:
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
        import netCDF4

        if not Path(path).is_file():
            raise InputError(f"{path} is not a file")
        try:
            with netCDF4.Dataset(Path(path)) as file:
                attributes = {name: file.getncattr(name) for name in file.ncattrs()}
                DESIGN.check(attributes)
                file.set_auto_mask(False)
                arrays = {name: variable[...] for name, variable in file.variables.items()}
            columns = [name for name in arrays if name.startswith(HISTORY)]
            design = cls(
                density=arrays["density"],
                solid=arrays[SOLID_VARIABLE] != 0,
                tensor=arrays["tensor"],
                settings=DesignSettings.from_stored(json.loads(attributes["settings"])),
                history={name.removeprefix(HISTORY): arrays[name] for name in columns},
                frames=arrays.get("frames"),
                **json.loads(attributes["result"]),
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
        kind = "0/1 cell" if settings.binary else "Phase-field optimum"
        size = " x ".join(f"{count:g}" for count in settings.grid)
        spacing = " x ".join(f"{edge:g}" for edge in settings.spacing)
        lines = [f"{kind} of {size} voxels of {spacing}, {self.volume:.2%} solid"]
        if self.target is not None:
            wanted = self.physics.mean_moduli(self.target)
            moduli = ", ".join(f"{name} = {value:.4g}" for name, value in wanted.items())
            lines.append(f"It is {self.miss:.2%} from the target, which has the mean {moduli}")
        elif settings.maximize:
            name = MODULI[settings.maximize]
            lines.append(
                f"{name} is {self.bound_shares[name]:.1%} of the Hashin-Shtrikman bound at this volume"
            )
        if settings.objective or not settings.binary:
            lines.append(f"The objective is {self.objective:.6g}")
        elif settings.minimize:
            lines.append(f"The mean Poisson ratio is {self.objective:.4g}")
        return lines

    def _remarks(self) -> list[str]:
        """What someone who makes the cell should know."""
        if not self.settings.binary:
            return ["These figures are for the density; `solid`, its cut at 0.5, may differ widely."]
        if self.cavities:
            count = len(self.cavities)
            share = sum(self.cavities) / self.solid.size
            return [f"Sealed cavities, which trap powder or resin: {count}, with {share:.2%} of the cell."]
        return ["No sealed cavities."] if self.solid.ndim == 3 else []

    def __str__(self) -> str:
        title, *outcome = self.headline()
        work = f"{self.counts['evaluations']} evaluations and {self.counts['iterations']} CG iterations"
        if self.counts["attempts"] > 1:
            work += f", from {self.counts['attempts']} starts"
        lines = [
            title,
            *tensor_lines(self.tensor, self.physics, self.plane, "solid's"),
            *(f"{line}." for line in outcome),
            *self._remarks(),
            f"{'Done' if self.converged else 'MISSED'} after {work}.",
            *self.shortfalls,
        ]
        return "\n".join(lines)
