"""All that a design depends on, and what follows from it. A result holds this, so it needs no PyTorch."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cellsmith.core.stored import check_resumable
from cellsmith.topology.inputs import defaults
from cellsmith.topology.problem.group import SymmetryGroup
from cellsmith.voxels.physics.phases import Material, parse_material
from cellsmith.voxels.physics.physics import Physics, physics_of

if TYPE_CHECKING:
    from cellsmith.topology.problem.objectives import TensorFunction

LEAST_FEATURE = 2  # voxels; one element across a member cannot show its bending
FREE_VOLUME = 0.5  # where a design without a volume starts
UNQUOTED = ("target", "start")  # settings whose values would tell the reader of a message nothing


@dataclass(frozen=True, kw_only=True)
class DesignSettings:
    """The checked keywords of `design`. `DesignOptions.checked` makes them."""

    grid: tuple[int, ...]
    solid: Material
    spacing: tuple[float, ...]
    target: np.ndarray | None
    maximize: str | None
    minimize: str | None
    objective: "TensorFunction | str | None"  # in a result or a checkpoint, only its description
    volume: float | None
    symmetry: str
    min_feature: float | None
    plane: str
    phase_field: float | None
    density: str | None
    optimizer: str
    seed: int
    tolerance: float
    attempts: int
    max_evaluations: int
    frames: int
    # Of a phase field. None stands for the default, as it does in a file that lacks them.
    interface_width: float | None = None
    void: float | None = None
    penalty: float | None = None
    # Known once a run begins.
    start: str | None = None  # its shape and hash
    precision: str | None = None

    @property
    def physics(self) -> Physics:
        return physics_of([self.solid], len(self.grid))

    @property
    def solid_tensor(self) -> np.ndarray:
        return self.physics.tensor(self.solid, self.plane)

    @property
    def unit(self) -> float:
        """The solver works in multiples of this."""
        return self.solid.young or self.solid.conductivity

    @property
    def lengths(self) -> np.ndarray:
        return np.multiply(self.grid, self.spacing)

    @property
    def binary(self) -> bool:
        """Whether the result's figures are those of a 0/1 cell, and not of a density."""
        return self.phase_field is None

    @property
    def nodal(self) -> bool:
        """Whether the design variable is on nodes, and not on voxels."""
        return not self.binary and (self.density or defaults.DENSITY) == "nodal"

    @property
    def binding_target(self) -> np.ndarray | None:
        """The target, if it must be met within the tolerance. A phase field trades it against interface."""
        return self.target if self.binary else None

    @property
    def starting_volume(self) -> float:
        return self.volume or FREE_VOLUME

    @property
    def least_feature(self) -> float:
        return max(self.min_feature or 0, LEAST_FEATURE * min(self.spacing))

    @property
    def group(self) -> SymmetryGroup:
        """That of the voxels. Isotropy is sought among cubic cells, where the grid allows them."""
        dimension = len(self.grid)
        if self.symmetry != "isotropic":
            return SymmetryGroup(self.symmetry, dimension)
        cubic = SymmetryGroup("cubic", dimension)
        return cubic if cubic.fits(self.grid, self.spacing) else SymmetryGroup("mirror", dimension)

    @property
    def reads_tolerance(self) -> bool:
        """Whether there is a target, a volume or a symmetry to miss."""
        if self.volume or self.binding_target is not None:
            return True
        return self.symmetry == "isotropic" or (self.target is not None and self.symmetry != "none")

    def check_resumes(self, path: Path, stored: Mapping[str, object]) -> None:
        """Refuse to go on from a file whose `stored` settings differ in one that has an effect."""
        has_effect = {
            "plane": self.physics.planar,
            "attempts": self.binary,
            "seed": self.binary or self.start is None,
            "tolerance": self.reads_tolerance,
        }
        idle = {name: stored.get(name) for name in has_effect if not has_effect[name]}
        check_resumable(path, stored, self.stored() | idle, UNQUOTED)

    def stored(self) -> dict[str, object]:
        """As JSON holds them."""
        entries = {field.name: getattr(self, field.name) for field in fields(self)}
        return entries | {
            "grid": list(self.grid),
            "solid": self.solid.stored(),
            "spacing": list(self.spacing),
            "target": None if self.target is None else self.target.tolist(),
        }

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "DesignSettings":
        entries = dict(stored)
        entries["grid"] = tuple(stored["grid"])
        entries["solid"] = parse_material(stored["solid"])
        entries["spacing"] = tuple(stored["spacing"])
        if stored["target"] is not None:
            entries["target"] = np.array(stored["target"])
        return cls(**entries)
