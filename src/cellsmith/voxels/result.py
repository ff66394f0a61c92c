"""The result of a homogenization, as an object, as JSON and as text."""

import json
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from cellsmith import __version__
from cellsmith.core.errors import InputError
from cellsmith.core.output import saving
from cellsmith.core.stored import DAMAGE, HOMOGENIZED, cause_of
from cellsmith.voxels.crop import Crop
from cellsmith.voxels.physics.material import Material
from cellsmith.voxels.physics.phases import label_name, parse_label, parse_phases
from cellsmith.voxels.physics.physics import AXES, Conduction, LinearElasticity, Moduli, Physics, physics_of

SHOWN_PHASES = 20
LEAST_SHOWN_ERROR = 1e-5
SHOWN_AS_ZERO = 1e-7  # an entry below this share of its two diagonal entries is rounding


class Effective(ABC):
    """What follows from a cell's effective tensor, whether the cell was given or designed."""

    tensor: np.ndarray

    @property
    @abstractmethod
    def physics(self) -> Physics: ...

    @property
    @abstractmethod
    def plane(self) -> str: ...

    @property
    def stiffness(self) -> np.ndarray | None:
        return self.tensor if isinstance(self.physics, LinearElasticity) else None

    @property
    def conductivity(self) -> np.ndarray | None:
        return self.tensor if isinstance(self.physics, Conduction) else None

    @property
    def constants(self) -> dict[str, float | None]:
        return self.physics.constants(self.tensor)

    @property
    def convention(self) -> str:
        return self.physics.convention(self.plane)


@dataclass(frozen=True)
class HomogenizeSettings:
    shape: tuple[int, ...]
    spacing: tuple[float, ...]
    plane: str
    boundary: str
    crop: Crop | None
    element: str
    refine: int
    sharp: bool
    tolerance: float
    max_iterations: int
    preconditioner: str
    precision: str
    device: str
    ranks: int
    load: tuple[float, ...] | None
    image: str | None = None  # the file that the command read
    axes: str | None = None  # as that file stored them

    def stored(self) -> dict[str, object]:
        """As JSON holds them."""
        entries = json.loads(json.dumps(asdict(self)))
        if self.image is None:
            del entries["image"], entries["axes"]
        return entries

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "HomogenizeSettings":
        return cls(**{name: _frozen(value) for name, value in stored.items()})


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _without_gaps(numbers: np.ndarray | None) -> object:
    """As lists, with JSON's null for what is not finite."""
    return None if numbers is None else np.where(np.isfinite(numbers), numbers, np.array(None)).tolist()


def _migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """The entries of any version, as the present one has them."""
    if HOMOGENIZED.check(stored) > 1:
        return stored
    settings = {"boundary": "periodic", "crop": None, "element": "q1", "refine": 1, "sharp": False}
    added = {"grid_error": None, "thermal_expansion": None}
    return added | stored | {"settings": settings | stored["settings"]}


@dataclass(frozen=True)
class Homogenized(Effective):
    """`iterations` and `error`, the solver's relative error in the diagonal, have an entry for each case.

    `grid_error` is relative, in the Mandel norm; a file of the first format has none. `thermal_expansion` is
    NaN along what no path holds together.
    """

    tensor: np.ndarray
    converged: bool
    iterations: np.ndarray
    error: np.ndarray
    grid_error: float | None
    thermal_expansion: np.ndarray | None
    phases: dict[int, Material]
    fractions: dict[int, float]
    settings: HomogenizeSettings
    notes: list[str]
    seconds: dict[str, float] = field(default_factory=dict)
    fields: dict[str, np.ndarray] = field(default_factory=dict, repr=False)

    @property
    def physics(self) -> Physics:
        return physics_of(self.phases.values(), len(self.settings.shape))

    @property
    def plane(self) -> str:
        return self.settings.plane

    @property
    def boundary(self) -> str:
        return self.settings.boundary

    @property
    def tortuosity(self) -> np.ndarray | None:
        """Along each axis, where all that conducts has one conductivity, alike in all directions."""
        solids = [label for label, share in self.fractions.items() if share and not self.phases[label].void]
        conductivities = {self.phases[label].conductivity for label in solids}
        if len(conductivities) != 1 or not (conductivity := conductivities.pop()):
            return None
        straight = conductivity * sum(self.fractions[label] for label in solids)
        with np.errstate(divide="ignore"):
            return straight / abs(self.tensor.diagonal())

    @property
    def bounds(self) -> dict[str, Moduli]:
        physics = self.physics
        tensors = physics.tensors([self.phases[label] for label in self.fractions], self.plane)
        return physics.bounds(list(tensors), list(self.fractions.values()))

    def summary(self) -> dict[str, object]:
        return {
            **HOMOGENIZED.written(),
            "cellsmith": __version__,
            self.physics.tensor_name: self.tensor.tolist(),
            "convention": self.convention,
            "converged": self.converged,
            "iterations": self.iterations.tolist(),
            "error": self.error.tolist(),
            "grid_error": self.grid_error,
            "boundary": self.boundary,
            "thermal_expansion": _without_gaps(self.thermal_expansion),
            "tortuosity": _without_gaps(self.tortuosity),
            "constants": self.constants,
            "bounds": self.bounds,
            "phases": {label_name(label): material.stored() for label, material in self.phases.items()},
            "fractions": {label_name(label): share for label, share in self.fractions.items()},
            "settings": self.settings.stored(),
            "notes": self.notes,
        }

    def save(self, path: str | Path) -> None:
        with saving(Path(path)) as partial:
            partial.write_text(json.dumps(self.summary(), indent=1) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: str | Path) -> "Homogenized":
        try:
            stored = _migrated(json.loads(Path(path).read_bytes()))
            expansion = stored["thermal_expansion"]
            phases = parse_phases(stored["phases"])
            settings = HomogenizeSettings.from_stored(stored["settings"])
            physics = physics_of(phases.values(), len(settings.shape))
            return cls(
                tensor=_stored_tensor(stored.get(physics.tensor_name), physics),
                converged=stored["converged"],
                iterations=np.array(stored["iterations"]),
                error=np.array(stored["error"]),
                grid_error=None if stored["grid_error"] is None else float(stored["grid_error"]),
                thermal_expansion=None if expansion is None else np.array(expansion, float),
                phases=phases,
                fractions={parse_label(name): share for name, share in stored["fractions"].items()},
                settings=settings,
                notes=stored["notes"],
            )
        except DAMAGE as error:
            cause = cause_of(error)
            raise InputError(f"{path} is not a homogenize result that this release reads: {cause}") from error

    def __str__(self) -> str:
        tensor = tensor_lines(self.tensor, self.physics, self.plane, "phases'")
        cell = [*self._derived_lines(), *self._bound_lines(), *self._phase_lines()]
        return "\n".join([*tensor, *cell, self._verdict(), *self._grid_lines(), *self.notes])

    def _derived_lines(self) -> list[str]:
        lines = []
        if self.tortuosity is not None:
            values = (f"{axis} {value:.6g}" for axis, value in zip(AXES, self.tortuosity, strict=False))
            lines.append(f"Tortuosity: {', '.join(values)}")
        if self.thermal_expansion is not None:
            axes = AXES[: len(self.thermal_expansion)]
            noise = SHOWN_AS_ZERO * abs(np.nan_to_num(self.thermal_expansion)).max()
            shown = np.where(abs(self.thermal_expansion) <= noise, 0, self.thermal_expansion)
            lines += ["Thermal expansion", _row("", axes)]
            for axis, row in zip(axes, shown, strict=True):
                lines.append(_row(axis, ["undefined" if np.isnan(value) else value for value in row]))
        return lines

    def _bound_lines(self) -> list[str]:
        title = "Bounds (those of Hashin and Shtrikman hold for an isotropic cell)"
        heads = _row("", ["Reuss", "H-S lower", "H-S upper", "Voigt"])
        return [title, heads, *(_row(name, kinds.values()) for name, kinds in self.bounds.items())]

    def _phase_lines(self) -> list[str]:
        size = " x ".join(f"{count:g}" for count in self.settings.shape)
        spacing = " x ".join(f"{edge:g}" for edge in self.settings.spacing)
        lines = [f"Volume fractions ({size} voxels of {spacing}; {self.boundary} boundary)"]
        shares = list(self.fractions.items())
        for label, share in shares[:SHOWN_PHASES]:
            lines.append(f"  {label_name(label):>8}  {share:9.4%}  {self.phases[label]}")
        if len(shares) > SHOWN_PHASES:
            rest = [share for _, share in shares[SHOWN_PHASES:]]
            lines.append(f"  {'':>8}  {sum(rest):9.4%}  in {len(rest):,} more labels")
        return lines

    def _grid_lines(self) -> list[str]:
        if self.grid_error is None:
            return []
        shape = "the voxels' own shape" if self.settings.sharp else "the smooth shape"
        method = "extrapolated from two grids" if self.settings.refine > 1 else "one grid"
        details = f"{self.settings.element} elements, {method}"
        return [f"Grid error: {in_percent(self.grid_error)} from {shape} ({details})"]

    def _verdict(self) -> str:
        status = "Converged" if self.converged else "NOT CONVERGED"
        iterations = " + ".join(map(str, self.iterations))
        method = f"{self.settings.preconditioner}, {self.settings.precision} precision"
        error = f"estimated solver error {self.error.max():.1e}"
        return f"{status}: {error} after {iterations} iterations ({method})"


def in_percent(error: float) -> str:
    """An estimate of a relative error, with no more digits than it deserves."""
    if error < LEAST_SHOWN_ERROR:
        return f"under {100 * LEAST_SHOWN_ERROR:g}%"
    return f"up to about {float(f'{100 * error:.2g}'):g}%"


def _stored_tensor(rows: object, physics: Physics) -> np.ndarray:
    tensor = np.array(rows)
    cases = physics.cases
    if tensor.shape != (cases, cases) or tensor.dtype.kind not in "if" or not np.isfinite(tensor).all():
        raise InputError(f"its {physics.tensor_name} is not {cases} x {cases} finite numbers")
    return tensor


def tensor_lines(tensor: np.ndarray, physics: Physics, plane: str, whose: str) -> list[str]:
    """The labelled tensor and its constants."""
    title = f"Effective {physics.tensor_name}, in the {whose} units ({physics.convention(plane)})"
    noise = SHOWN_AS_ZERO * np.sqrt(abs(np.outer(tensor.diagonal(), tensor.diagonal())))
    shown = np.where(abs(tensor) > noise, tensor, 0)
    rows = [_row(name, row) for name, row in zip(physics.names, shown, strict=True)]
    return [title, _row("", physics.names), *rows, physics.constants_name, *_constant_lines(tensor, physics)]


def _constant_lines(tensor: np.ndarray, physics: Physics) -> list[str]:
    """One for each kind of constant with a direction, and one for the means."""
    by_kind = defaultdict(list)
    means = []
    for name, value in physics.constants(tensor).items():
        text = f"{name} = undefined" if value is None else f"{name} = {value:.6g}"
        kind, _, direction = name.partition("_")
        if direction:
            by_kind[kind].append(text)
        else:
            means.append(text)
    lines = [f"  {', '.join(texts)}" for texts in by_kind.values()]
    return [*lines, f"  {', '.join(means)} (mean over directions)"]


def _row(name: str, cells: Iterable[str | float]) -> str:
    texts = [f"{cell:>14}" if isinstance(cell, str) else f"{cell:14.7g}" for cell in cells]
    return f"  {name:<3}{''.join(texts)}"
