"""All that a design depends on, and what follows from it. A result holds this, so it needs no PyTorch."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cellsmith.core.stored import check_resumable
from cellsmith.topology.inputs import defaults
from cellsmith.topology.making.form import Limits
from cellsmith.topology.measures import least_volume, mode_error
from cellsmith.topology.problem.group import SymmetryGroup
from cellsmith.voxels.physics.phases import Material, parse_material
from cellsmith.voxels.physics.physics import Physics, physics_of

if TYPE_CHECKING:
    from cellsmith.topology.problem.objectives import TensorFunction

LEAST_FEATURE = 2  # voxels; one element across a member cannot show its bending
OPEN_GAP = 1 / 16  # of the shortest edge: the default gap in an open cell, or its drains would be pinholes
FREE_VOLUME = 0.5  # where a design without a volume starts
KINDS = ("cubic", "square", "mirror", "none")  # of symmetry, from the most
NEARLY_SYMMETRIC = 0.25  # of the tolerance: how far a target may be from a symmetry that `auto` takes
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
    min_gap: float | None = None
    open: bool = False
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
    def solid_constants(self) -> str:
        """For a message."""
        solid = self.solid
        return (
            f"E = {solid.young:g}, nu = {solid.poisson:g}" if solid.young else f"k = {solid.conductivity:g}"
        )

    @property
    def unit(self) -> float:
        """The solver works in multiples of this."""
        return self.solid.young or self.solid.conductivity

    @property
    def lengths(self) -> np.ndarray:
        return np.multiply(self.grid, self.spacing)

    @property
    def binary(self) -> bool:
        """Whether the result's figures are those of a part of solid and void, and not of a density."""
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

    @cached_property
    def least_volume(self) -> float | None:
        """That which the bounds allow for the target."""
        return None if self.target is None else least_volume(self.physics, self.solid_tensor, self.target)

    def limits_on(self, shape: tuple[int, ...]) -> Limits:
        """Those of a part that is optimized on this grid."""
        least = LEAST_FEATURE * float(min(self.lengths / shape))
        gap = self.min_gap
        if self.open and gap is None:
            gap = max(OPEN_GAP * float(self.lengths.min()), least)
        return Limits(max(self.min_feature or 0, least), gap, self.open)

    @property
    def limits(self) -> Limits:
        return self.limits_on(self.grid)

    @property
    def symmetries(self) -> list[str]:
        """Those that the grid and the goal allow, from the most. Of a user's objective, nothing is known.

        The least Poisson ratio takes a chiral cell, and no miss would come to drop the mirrors.
        """
        if self.objective is not None or self.minimize:
            return ["none"]
        dimension = len(self.grid)
        groups = [SymmetryGroup(kind, dimension) for kind in KINDS if kind != "cubic" or dimension == 3]
        return [group.kind for group in groups if group.fits(self.grid, self.spacing) and self._suits(group)]

    def _suits(self, group: SymmetryGroup) -> bool:
        if self.target is None or not group.mirrors:
            return True
        nearest = group.nearest_tensor(self.physics, self.target)
        return mode_error(nearest, self.target) <= NEARLY_SYMMETRIC * self.tolerance

    @cached_property
    def group(self) -> SymmetryGroup:
        """That of the first attempt. Isotropy is sought among cubic cells, where the grid allows them."""
        dimension = len(self.grid)
        if self.symmetry == "auto":
            return SymmetryGroup(self.symmetries[0], dimension)
        if self.symmetry not in ("cubic", "isotropic"):
            return SymmetryGroup(self.symmetry, dimension)
        most = SymmetryGroup("cubic" if dimension == 3 else "square", dimension)
        if self.symmetry == "cubic" or most.fits(self.grid, self.spacing):
            return most
        return SymmetryGroup("mirror", dimension)

    @property
    def reads_tolerance(self) -> bool:
        """Whether there is a target, a volume or a symmetry to miss."""
        if self.volume or self.binding_target is not None:
            return True
        return self.symmetry == "isotropic" or (self.target is not None and self.symmetry != "none")

    def check_resumes(self, path: Path, stored: Mapping[str, object], first_format: bool) -> None:
        """Refuse to go on from a file whose `stored` settings differ in one that has an effect.

        A file of the first format has no `open`, and was made when the default symmetry was none.
        """
        if first_format:
            stored = {"open": False, **stored}
            if stored.get("symmetry") == "none" and self.symmetry == "auto":
                stored["symmetry"] = "auto"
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
