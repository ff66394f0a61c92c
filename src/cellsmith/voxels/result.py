"""The result of a homogenization, as an object, as JSON and as text."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from cellsmith import __version__
from cellsmith.core.errors import InputError
from cellsmith.core.output import saving
from cellsmith.voxels.physics import properties
from cellsmith.voxels.physics.element import Element
from cellsmith.voxels.physics.phases import Material, are_elastic, label_name, parse_label, parse_phases

FORMAT, FORMAT_VERSION = "cellsmith homogenize", 1


class Effective(ABC):
    """What follows from a cell's effective tensor, whether the cell was given or designed."""

    tensor: np.ndarray
    settings: dict[str, Any]

    @property
    @abstractmethod
    def element(self) -> Element: ...

    @property
    def stiffness(self) -> np.ndarray | None:
        return self.tensor if self.element.elastic else None

    @property
    def conductivity(self) -> np.ndarray | None:
        return None if self.element.elastic else self.tensor

    @property
    def constants(self) -> dict[str, float | None]:
        return properties.constants(self.tensor, self.element.elastic)

    @property
    def convention(self) -> str:
        return convention(self.element, self.settings["plane"])


@dataclass(frozen=True)
class Homogenized(Effective):
    """`iterations` and `error`, the diagonal's estimated relative error, have an entry for each case."""

    tensor: np.ndarray
    converged: bool
    iterations: np.ndarray
    error: np.ndarray
    phases: dict[int, Material]
    fractions: dict[int, float]
    settings: dict[str, Any]
    notes: list[str]
    seconds: dict[str, float] = field(default_factory=dict)
    fields: dict[str, np.ndarray] = field(default_factory=dict, repr=False)

    @property
    def element(self) -> Element:
        return Element(len(self.settings["shape"]), are_elastic(self.phases))

    @property
    def bounds(self) -> dict[str, dict[str, float]]:
        kind = (self.element.dimension, self.element.elastic, self.settings["plane"])
        tensors = [self.phases[label].tensor(*kind) for label in self.fractions]
        return properties.bounds(tensors, list(self.fractions.values()), self.element.elastic)

    def summary(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "cellsmith": __version__,
            "stiffness" if self.element.elastic else "conductivity": self.tensor.tolist(),
            "convention": self.convention,
            "converged": self.converged,
            "iterations": self.iterations.tolist(),
            "error": self.error.tolist(),
            "constants": self.constants,
            "bounds": self.bounds,
            "phases": {label_name(label): material.stored() for label, material in self.phases.items()},
            "fractions": {label_name(label): share for label, share in self.fractions.items()},
            "settings": self.settings,
            "notes": self.notes,
        }

    def save(self, path: str | Path) -> None:
        with saving(Path(path)) as partial:
            partial.write_text(json.dumps(self.summary(), indent=1) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: str | Path) -> "Homogenized":
        try:
            stored = json.loads(Path(path).read_bytes())
            if stored["format"] != FORMAT or stored["format_version"] > FORMAT_VERSION:
                raise ValueError(f"it is {stored['format']!r}, format version {stored['format_version']}")
            return cls(
                np.array(stored.get("stiffness") or stored["conductivity"]), stored["converged"],
                np.array(stored["iterations"]), np.array(stored["error"]), parse_phases(stored["phases"]),
                {parse_label(name): share for name, share in stored["fractions"].items()}, stored["settings"],
                stored["notes"],
            )  # fmt: skip
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is not a homogenize result that this release reads: {error}") from error

    def __str__(self) -> str:
        settings = self.settings
        lines = tensor_lines(self.tensor, self.element, settings["plane"], "phases'")
        lines += ["Bounds (those of Hashin and Shtrikman hold for an isotropic cell)"]
        lines += [_row("", ["Reuss", "H-S lower", "H-S upper", "Voigt"])]
        lines += [_row(name, kinds.values()) for name, kinds in self.bounds.items()]
        size, spacing = (" x ".join(f"{v:g}" for v in settings[key]) for key in ("shape", "spacing"))
        lines += [f"Volume fractions ({size} voxels of {spacing})"]
        for label, share in self.fractions.items():
            given = self.phases[label].stored()
            text = given if isinstance(given, str) else ", ".join(f"{k} = {v:g}" for k, v in given.items())
            lines.append(f"  {label_name(label):>8}  {share:9.4%}  {text}")
        lines.append(
            f"{'Converged' if self.converged else 'NOT CONVERGED'}: estimated error {self.error.max():.1e}"
            f" after {' + '.join(map(str, self.iterations))} iterations ({settings['preconditioner']},"
            f" {settings['precision']} precision)"
        )
        return "\n".join(lines + self.notes)


def convention(element: Element, plane: str) -> str:
    order = " ".join(element.names)
    if not element.elastic:
        return f"axes {order}"
    planar = f"; plane {plane}, K = (C11 + 2 C12 + C22) / 4" * (element.dimension == 2)
    return f"Voigt order {order}, engineering shear{planar}"


def tensor_lines(tensor: np.ndarray, element: Element, plane: str, whose: str) -> list[str]:
    """The labelled tensor and its constants."""
    names = element.names
    title = "stiffness" if element.elastic else "conductivity"
    lines = [f"Effective {title}, in the {whose} units ({convention(element, plane)})", _row("", names)]
    noise = 1e-7 * np.sqrt(abs(np.outer(tensor.diagonal(), tensor.diagonal())))
    lines += [_row(n, row) for n, row in zip(names, np.where(abs(tensor) > noise, tensor, 0), strict=True)]
    groups: dict[str, list[str]] = {}
    for name, value in properties.constants(tensor, element.elastic).items():
        kind = name.partition("_")[0] if "_" in name else "mean"
        groups.setdefault(kind, []).append(f"{name} = {'undefined' if value is None else f'{value:.6g}'}")
    lines += ["Engineering constants" if element.elastic else "Principal values"]
    lines += [
        "  " + ", ".join(group) + " (mean over directions)" * (kind == "mean")
        for kind, group in groups.items()
    ]
    return lines


def _row(name: str, cells: Any) -> str:
    return f"  {name:<3}" + "".join(
        f"{cell:>14}" if isinstance(cell, str) else f"{cell:14.7g}" for cell in cells
    )
