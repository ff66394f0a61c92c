"""A finished design, as an object, as NetCDF-4, as JSON and as text."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from cellsmith import __version__
from cellsmith.core.errors import InputError
from cellsmith.core.output import saving
from cellsmith.topology.problem.targets import MODULI, miss, upper_bounds
from cellsmith.voxels.physics.phases import Material, parse_material
from cellsmith.voxels.physics.physics import Physics, physics_of
from cellsmith.voxels.result import Effective, tensor_lines

FORMAT, FORMAT_VERSION = "cellsmith design", 1
FACTS = ("objective", "volume", "shortfalls", "cavities", "counts")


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
    counts: dict[str, int]  # attempts, evaluations and CG iterations
    settings: dict[str, Any]
    history: dict[str, np.ndarray] = field(repr=False)  # one entry for each accepted iterate
    frames: np.ndarray | None = field(default=None, repr=False)
    seconds: dict[str, float] = field(default_factory=dict)

    @property
    def material(self) -> Material:
        return parse_material(self.settings["solid"])

    @property
    def physics(self) -> Physics:
        return physics_of([self.material], len(self.settings["grid"]))

    @property
    def plane(self) -> str:
        return self.settings["plane"]

    @property
    def converged(self) -> bool:
        return not self.shortfalls

    @property
    def target(self) -> np.ndarray | None:
        return None if self.settings["target"] is None else np.array(self.settings["target"])

    @property
    def miss(self) -> float | None:
        """|C - C*| / |C*| in the Mandel norm."""
        return None if self.target is None else miss(self.physics, self.tensor, self.target)

    @property
    def bound_shares(self) -> dict[str, float]:
        """The mean moduli over their Hashin-Shtrikman bounds at the cell's own volume."""
        physics = self.physics
        limits = upper_bounds(physics.tensor(self.material, self.plane), physics, self.volume)
        return {name: value / (limits[name] or 1) for name, value in physics.mean_moduli(self.tensor).items()}

    def summary(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "cellsmith": __version__,
            "converged": self.converged,
            self.physics.tensor_name: self.tensor.tolist(),
            "convention": self.convention,
            "constants": self.constants,
            "miss": self.miss,
            "bound_shares": self.bound_shares,
            **{name: getattr(self, name) for name in FACTS},
            "settings": self.settings,
        }

    def save(self, path: str | Path) -> None:
        import netCDF4

        axes, settings, summary = tuple("xyz"[: self.solid.ndim]), self.settings, self.summary()
        material = ",".join(f"{name}={value!r}" for name, value in settings["solid"].items())
        variables = {"density": (axes, self.density), "solid": (axes, self.solid.view(np.uint8))}
        variables["tensor"] = (("row", "column"), self.tensor)
        variables |= {f"history_{name}": (("iterate",), values) for name, values in self.history.items()}
        variables |= {} if self.frames is None else {"frames": (("frame", *axes), self.frames)}
        try:
            with saving(Path(path)) as partial, netCDF4.Dataset(partial, "w") as file:
                file.setncatts(
                    {name: summary[name] for name in ("format", "format_version", "cellsmith", "convention")}
                )
                file.setncatts(
                    {"spacing": settings["spacing"], "plane": settings["plane"], "solid_material": material}
                )
                file.setncatts(
                    {"settings": json.dumps(settings), "result": json.dumps({n: summary[n] for n in FACTS})}
                )
                for name, (dimensions, values) in variables.items():
                    for dimension, size in zip(dimensions, values.shape, strict=True):
                        if dimension not in file.dimensions:
                            file.createDimension(dimension, size)
                    packing: Any = "zlib" if name == "solid" else None
                    file.createVariable(name, values.dtype, dimensions, packing, complevel=1)[...] = values
        except (OSError, RuntimeError) as error:  # the library reports a full disk as either
            raise OSError(f"cannot write {path}: {error}") from error

    @classmethod
    def load(cls, path: str | Path) -> "Design":
        import netCDF4

        if not Path(path).is_file():
            raise InputError(f"{path} is not a file")
        try:
            with netCDF4.Dataset(Path(path)) as file:
                about = {name: file.getncattr(name) for name in file.ncattrs()}
                if about.get("format") != FORMAT or about["format_version"] > FORMAT_VERSION:
                    raise ValueError(
                        f"its format is {about.get('format')}, version {about.get('format_version')}"
                    )
                file.set_auto_mask(False)
                arrays = {name: variable[...] for name, variable in file.variables.items()}
            history = {
                n.removeprefix("history_"): values for n, values in arrays.items() if n.startswith("history_")
            }
            return cls(
                arrays["density"], arrays["solid"] != 0, arrays["tensor"], **json.loads(about["result"]),
                settings=json.loads(about["settings"]), history=history, frames=arrays.get("frames"),
            )  # fmt: skip
        except (OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise InputError(f"{path} is not a design that this release reads: {cause}") from error

    def headline(self) -> list[str]:
        """What the cell is, and how well it meets its goal."""
        settings, grey = self.settings, bool(self.settings["phase_field"])
        size, spacing = (" x ".join(f"{v:g}" for v in settings[key]) for key in ("grid", "spacing"))
        kind = "Grey phase-field optimum" if grey else "0/1 cell"
        lines = [f"{kind} of {size} voxels of {spacing}, {self.volume:.2%} solid"]
        if self.target is not None:
            wanted = self.physics.mean_moduli(self.target)
            moduli = ", ".join(f"{name} = {value:.4g}" for name, value in wanted.items())
            lines.append(f"It is {self.miss:.2%} from the target, which has the mean {moduli}")
        elif name := MODULI.get(settings["maximize"]):
            lines.append(
                f"{name} is {self.bound_shares[name]:.1%} of the Hashin-Shtrikman bound at this volume"
            )
        if grey or settings["objective"]:
            lines.append(f"The objective is {self.objective:.6g}")
        elif settings["minimize"]:
            lines.append(f"The mean Poisson ratio is {self.objective:.4g}")
        return lines

    def __str__(self) -> str:
        title, *outcome = self.headline()
        lines = [title, *tensor_lines(self.tensor, self.physics, self.settings["plane"], "solid's")]
        lines += [f"{line}." for line in outcome]
        if self.settings["phase_field"]:
            lines.append(
                "These figures are for the grey density; `solid`, its cut at 0.5, may differ widely."
            )
        elif self.cavities:
            lines.append(
                f"Sealed cavities, which trap powder or resin: {len(self.cavities)}, with"
                f" {sum(self.cavities) / self.solid.size:.2%} of the cell."
            )
        elif self.solid.ndim == 3:
            lines.append("No sealed cavities.")
        work = "{evaluations} evaluations and {iterations} CG iterations".format(**self.counts)
        starts = f", from {self.counts['attempts']} starts" * (self.counts["attempts"] > 1)
        lines.append(f"{'Done' if self.converged else 'MISSED'} after {work}{starts}.")
        return "\n".join(lines + self.shortfalls)
