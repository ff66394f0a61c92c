"""What a design is asked to be, as it was given, and the checks that come before any work."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.core.options import (
    as_choice,
    as_flag,
    as_in_range,
    as_positive,
    as_whole_number,
    check_function,
)
from cellsmith.core.output import is_stream
from cellsmith.topology.inputs import defaults
from cellsmith.topology.inputs.starts import GivenStart
from cellsmith.topology.inputs.targets import GivenSolid, GivenTarget, obstacle_to, parse_solid, parse_target
from cellsmith.topology.making.verification import SURFACE_ERROR
from cellsmith.topology.measures import MODULI, mode_error, nearest_isotropic
from cellsmith.topology.problem.objectives import TensorFunction
from cellsmith.topology.settings import DesignSettings
from cellsmith.voxels.cell import as_spacing
from cellsmith.voxels.homogenize import as_plane
from cellsmith.voxels.physics.anisotropy import check_definite
from cellsmith.voxels.physics.crystals import crystal_choice
from cellsmith.voxels.physics.phases import Material
from cellsmith.voxels.physics.physics import LinearElasticity, physics_of
from cellsmith.voxels.solving import MOST_VOXELS

GOALS = ("target", "maximize", "minimize", "objective")
FILE_OPTIONS = ("start", "target", "solid")
SYMMETRIES = ("auto", "none", "mirror", "square", "cubic", "isotropic")
OPTIMIZERS = ("linearized", "newton")
DENSITIES = ("nodal", "element")
PHASE_FIELD_OPTIONS = ("density", "interface_width", "void", "penalty")
PART_OPTIONS = ("min_feature", "min_gap", "open")
LEAST_TOLERANCE = 2 * SURFACE_ERROR
VOIDS = (1e-9, 0.5)
PENALTIES = (1, 10)
NARROWEST_INTERFACE = 0.25  # voxels; a narrower one sticks to the grid, and is likely in the wrong unit
NEARLY_ONE = 0.999  # so that a voxel's edge may be typed with fewer digits

GivenSpacing = float | Sequence[float]


@dataclass(frozen=True)
class DesignOptions:
    """The keywords of `design` that say what to design. One that is None takes its default."""

    grid: Sequence[int]
    target: GivenTarget | None = None
    maximize: str | None = None
    minimize: str | None = None
    objective: TensorFunction | None = None
    volume: float | None = None
    solid: GivenSolid | None = None
    spacing: GivenSpacing | None = None
    plane: str | None = None
    symmetry: str | None = None
    min_feature: float | None = None
    min_gap: float | None = None
    open: bool = False
    tolerance: float | None = None
    attempts: int | None = None
    seed: int | None = None
    phase_field: float | None = None
    density: str | None = None
    interface_width: float | None = None
    void: float | None = None
    penalty: float | None = None
    optimizer: str | None = None
    max_evaluations: int | None = None
    frames: int | None = None
    start: GivenStart | None = None

    def files(self) -> dict[str, Path]:
        """Those that options name."""
        files = {}
        for option in FILE_OPTIONS:
            given = getattr(self, option)
            if isinstance(given, str | Path):
                path = Path(str(given).removesuffix(crystal_choice(given)).strip())
                if os.path.isfile(path) or is_stream(path):
                    files[option] = path
        return files

    def checked(self) -> DesignSettings:
        """Of the start, it matters here only whether there is one."""
        self._check_goal()
        shape = _shape(self.grid)
        solid, target = self._solid_and_target(len(shape))
        settings = DesignSettings(
            grid=shape,
            solid=solid,
            spacing=as_spacing(self.spacing, len(shape)),
            target=target,
            maximize=self._choice("maximize", tuple(MODULI)),
            minimize=self._choice("minimize", ("poisson",)),
            objective=self.objective,
            volume=self._positive("volume", below=1),
            symmetry=self._symmetry(),
            min_feature=self._positive("min_feature"),
            min_gap=self._positive("min_gap"),
            open=as_flag("open", self.open),
            plane=as_plane(self.plane, physics_of([solid], len(shape))),
            phase_field=self._positive("phase_field"),
            density=self._choice("density", DENSITIES),
            interface_width=self._positive("interface_width"),
            void=self._in_range("void", *VOIDS),
            penalty=self._in_range("penalty", *PENALTIES),
            optimizer=self._choice("optimizer", OPTIMIZERS) or defaults.OPTIMIZER,
            seed=self._whole_number("seed", defaults.SEED, least=0),
            tolerance=self._positive("tolerance", below=1) or defaults.TOLERANCE,
            attempts=self._whole_number("attempts", defaults.ATTEMPTS, least=1),
            max_evaluations=self._whole_number("max_evaluations", defaults.MAX_EVALUATIONS, least=2),
            frames=self._whole_number("frames", 0, least=0),
        )
        if settings.binary:
            self._check_made_cell(settings)
        else:
            self._check_phase_field(settings)
        self._check_tolerance(settings)
        if target is not None:
            self._check_target(settings, target)
        _check_symmetry(settings)
        return settings

    def _choice(self, name: str, choices: Sequence[str]) -> str | None:
        given = getattr(self, name)
        return None if given is None else as_choice(name, given, choices)

    def _positive(self, name: str, below: float = math.inf) -> float | None:
        given = getattr(self, name)
        return None if given is None else as_positive(name, given, below)

    def _in_range(self, name: str, least: float, most: float) -> float | None:
        given = getattr(self, name)
        return None if given is None else as_in_range(name, given, least, most)

    def _whole_number(self, name: str, default: int, least: int) -> int:
        given = getattr(self, name)
        return default if given is None else as_whole_number(name, given, least)

    def _symmetry(self) -> str:
        """The phase-field problem has none of its own."""
        symmetry = self._choice("symmetry", SYMMETRIES) or defaults.SYMMETRY
        return "none" if symmetry == "auto" and self.phase_field is not None else symmetry

    def _check_goal(self) -> None:
        check_function("objective", self.objective)
        goals = [name for name in GOALS if getattr(self, name) is not None]
        if len(goals) != 1:
            cause = f"not {' and '.join(goals)}" if goals else "as in --target K=0.1,G=0.05"
            raise InputError(
                f"give one of target, maximize and minimize (or from Python, objective), {cause}"
            )
        if self._choice("maximize", tuple(MODULI)) and self.volume is None:
            raise InputError("maximize needs a volume, or the answer is a solid block")

    def _solid_and_target(self, dimension: int) -> tuple[Material, np.ndarray | None]:
        """Both are elastic, or both conduct. With an objective, the solid decides."""
        solid = None if self.solid is None else parse_solid(self.solid)
        target = None
        elastic = self._choice("maximize", tuple(MODULI)) != "conductivity"
        if self.target is not None:
            plane = as_plane(self.plane, LinearElasticity(2))
            target = parse_target(self.target, dimension, solid, plane)
            elastic = len(target) > dimension
        if solid is None and elastic:
            return Material(defaults.YOUNG, defaults.POISSON), target
        if solid is None:
            return Material(conductivity=defaults.CONDUCTIVITY), target
        if self.objective is None and bool(solid.young) != elastic:
            needed = (
                "a stiffness, so the solid needs E and nu" if elastic else "a conductivity, so it needs k"
            )
            raise InputError(f"the solid is {solid.stored()}, but the design is for {needed}")
        return solid, target

    def _check_target(self, settings: DesignSettings, target: np.ndarray) -> None:
        check_definite(target, "the target tensor")
        # The bounds at a volume are for solid and void. A stiff void or a low penalty can exceed them.
        volume = None if settings.void or settings.penalty else settings.volume
        obstacle = obstacle_to(settings.physics, target, settings.solid_tensor, volume)
        if obstacle and self.solid is None:
            obstacle += f" (the default solid has {settings.solid_constants}; give yours with --solid)"
        if obstacle:
            raise InputError(obstacle)

    def _check_made_cell(self, settings: DesignSettings) -> None:
        for name in PHASE_FIELD_OPTIONS:
            if getattr(self, name) is not None:
                raise InputError(f"{name} is an option of the phase-field problem; give phase_field too")
        if settings.open and len(settings.grid) == 2:
            raise InputError(
                "open is for 3D cells; a 2D cell is extruded, so its holes are open at both ends"
            )
        _check_width("min_feature", settings.min_feature, settings)
        _check_width("min_gap", settings.min_gap, settings)

    def _check_phase_field(self, settings: DesignSettings) -> None:
        for name in PART_OPTIONS:
            if getattr(settings, name):
                raise InputError(f"{name} is for parts; the phase-field optimum is a density, and has none")
        if self.attempts is not None and settings.attempts > 1:
            raise InputError("attempts is for parts; the phase-field problem has one start")
        if self.seed is not None and self.start is not None:
            raise InputError("seed has no effect on a phase field that is given its start")
        narrowest = NARROWEST_INTERFACE * min(settings.spacing)
        widest = settings.lengths.max()
        if settings.interface_width and not narrowest <= settings.interface_width <= widest:
            raise InputError(
                f"interface_width is in the units of the spacing, and must be from a quarter of a voxel"
                f" ({narrowest:g}) to the cell's length ({widest:g}), not {settings.interface_width:g}"
            )

    def _check_tolerance(self, settings: DesignSettings) -> None:
        """Refuse one that nothing reads, or that no part could be shown to keep."""
        if settings.binding_target is not None and settings.tolerance < LEAST_TOLERANCE:
            raise InputError(
                f"tolerance must be at least {LEAST_TOLERANCE:g} for a part's target, as its surface alone is"
                f" uncertain by {SURFACE_ERROR:g}"
            )
        if self.tolerance is None or settings.reads_tolerance:
            return
        raise InputError(
            "tolerance is the relative error allowed in a part's target, in a volume or in a symmetry,"
            " and this design has none of them"
        )


def _shape(grid: Sequence[int]) -> tuple[int, ...]:
    sizes = list(grid) if np.iterable(grid) else [grid]
    if len(sizes) not in (2, 3) or not all(isinstance(n, Integral) and int(n) >= 2 for n in sizes):
        raise InputError(f"the grid must be 2 or 3 whole numbers, each at least 2; got {grid}")
    shape = tuple(int(n) for n in grid)
    if math.prod(shape) > MOST_VOXELS:
        raise InputError(
            f"the grid has {' x '.join(map(str, shape))} voxels, and the limit is {MOST_VOXELS:,}"
        )
    return shape


def _check_width(name: str, width: float | None, settings: DesignSettings) -> None:
    if width is None:
        return
    most = settings.lengths.max() / 4
    if width > most:
        raise InputError(f"{name} can be a quarter of the cell at most: {most:g} in the spacing's units")
    voxel = min(settings.spacing)
    if width < NEARLY_ONE * voxel:
        raise InputError(
            f"{name} {width:g} is less than a voxel ({voxel:g}); it is in the units of the spacing"
        )


def _check_symmetry(settings: DesignSettings) -> None:
    """The grid and the target must allow it."""
    symmetry = settings.symmetry
    if not settings.group.fits(settings.grid, settings.spacing):
        axes = "all axes" if symmetry == "cubic" else "x and y"
        raise InputError(f"{symmetry} symmetry needs the same voxel count and spacing along {axes}")
    if settings.target is None:
        return
    if symmetry == "isotropic":
        nearest = nearest_isotropic(settings.physics, settings.target)
    else:
        nearest = settings.group.nearest_tensor(settings.physics, settings.target)
    gap = mode_error(nearest, settings.target)
    if gap > settings.tolerance / 2:  # the other half is left for the design
        raise InputError(f"the target lacks {symmetry} symmetry: the nearest with it is {gap:.1%} away")
