"""The cell that `cellsmith homogenize` is given: an image, a polycrystal, a design, a lattice or a mesh."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Option

from cellsmith.cli.common import printable
from cellsmith.core.errors import InputError
from cellsmith.voxels import defaults

if TYPE_CHECKING:
    import numpy as np

    from cellsmith.core.claim import Claim
    from cellsmith.voxels.geometry.voxelize import Voxelized
    from cellsmith.voxels.physics.material import Material

DAMASK_MATERIALS = "material.yaml"
FOR_IMAGES = ("shape", "dtype", "variable", "axes", "orientations", "angles")
FOR_GEOMETRY = ("volume", "grid", "box")
PART_GRIDS = 2  # a design's tensor is extrapolated
CROP_HELP = "Take this block of the image, along x, y and z. The stop is left out."
DTYPE_HELP = f"Of raw bytes: {defaults.RAW_DTYPE} (default), uint16, '>u2', ..."

# `cellsmith export` has these too.
ShapeOption = Annotated[str | None, Option(metavar="NX NY [NZ]", help="Of raw bytes, with x fastest.")]
DtypeOption = Annotated[str | None, Option(help=DTYPE_HELP)]
VariableOption = Annotated[str | None, Option(help="The array to read, in a file with several.")]
AxesOption = Annotated[str | None, Option(help="The file's axes, slowest first, such as zyx.")]
SpacingOption = Annotated[str | None, Option(metavar="DX DY [DZ]", help="Voxel edges, in any unit.")]
CropOption = Annotated[str | None, Option(metavar="0:64,0:64,10:74", help=CROP_HELP)]
VolumeOption = Annotated[float | None, Option(help="Of a lattice: its solid fraction, such as 0.3.")]
Admit = Callable[[Sequence[int], int], None]  # given a shape, and the default number of its grids


class ReadCell(NamedTuple):
    whole: "np.ndarray | Voxelized"
    labels: "np.ndarray"  # within the crop
    phases: "Mapping[int, Material]"
    spacing: Sequence[float] | None
    origin: str  # for the user
    plane: str | None = None
    axes: str | None = None
    periodic: bool = False  # whether that is known, as of a whole design
    refine: int = defaults.REFINE  # unless the user gives another


def crystal_files(phases: Sequence[str]) -> list[Path]:
    """Those that the texts of --phase name."""
    from cellsmith.voxels.physics.crystals import crystal_choice
    from cellsmith.voxels.physics.phases import CRYSTAL

    crystals = [found[1] for text in phases if (found := CRYSTAL.search(text.partition(":")[2]))]
    return [Path(crystal.removesuffix(crystal_choice(crystal))) for crystal in crystals]


@dataclass(frozen=True)
class CellOptions:
    name: Path
    shape: Sequence[int] | None
    dtype: str | None
    variable: str | None
    axes: str | None
    spacing: Sequence[float] | None
    crop: str | None
    orientations: Path | None
    angles: str | None
    volume: float | None
    grid: Sequence[int] | None
    box: Sequence[float] | None
    sharp: bool

    @property
    def is_image(self) -> bool:
        """A folder of slices may have a lattice's name."""
        from cellsmith.voxels.geometry.voxelize import is_geometry

        return not is_geometry(self.name) or (self.name.is_dir() and self.volume is None)

    @property
    def _may_be_part(self) -> bool:
        """A design's file stands for its smooth part, unless an option speaks of its voxels."""
        of_voxels = self.sharp or any(getattr(self, option) is not None for option in (*FOR_IMAGES, "crop"))
        return self.name.suffix.lower() == ".nc" and not self.name.is_dir() and not of_voxels

    def checked(self, given: "Mapping[int, Material]") -> "CellOptions":
        """A .vti that is given no phases takes those of DAMASK's file beside it."""
        lattices = ", ".join(defaults.LATTICES)
        purpose = f"an .stl or a lattice ({lattices})" if self.is_image else "an image"
        for option in FOR_GEOMETRY if self.is_image else FOR_IMAGES:
            if getattr(self, option) is not None and not (option == "grid" and self._may_be_part):
                raise InputError(f"--{option} is for {purpose}, and {self.name} is none")
        beside = self.name.parent / DAMASK_MATERIALS
        if not given and self.orientations is None and self.name.suffix == ".vti" and beside.is_file():
            return replace(self, orientations=beside)
        return self

    def files(self) -> list[Path]:
        from cellsmith.voxels.files.images import files_of

        own = files_of(self.name) if self.is_image else [self.name]
        return own if self.orientations is None else [*own, self.orientations]

    def read(self, claim: "Claim", given: "Mapping[int, Material]", admit: Admit) -> ReadCell:
        """`admit` may refuse the whole cell's shape, before its voxels are read or found."""
        if not self.is_image:
            return self._geometry(claim, given, admit)
        cell = self._image(claim, given, admit)
        part = self._part(claim, cell, admit) if self._may_be_part and cell.periodic else None
        if part is None and self.grid is not None:
            raise InputError(f"--grid is for a smooth shape, and {self.name} holds only voxels")
        return part or cell

    def _part(self, claim: "Claim", cell: ReadCell, admit: Admit) -> ReadCell | None:
        """On the two grids on which the design verified it."""
        from cellsmith.voxels.files.part import read_part

        stored = read_part(claim.path_of(self.name), cell.labels.shape, cell.spacing)
        if stored is None:
            return None
        solid = stored.part.voxelized(self.grid or stored.verified_grid)
        admit(solid.shape, PART_GRIDS)
        origin = f"Read the smooth part of {printable(self.name)}"
        return ReadCell(solid, solid.labels, cell.phases, None, origin, cell.plane, refine=PART_GRIDS)

    def _geometry(self, claim: "Claim", given: "Mapping[int, Material]", admit: Admit) -> ReadCell:
        from cellsmith.voxels.geometry.voxelize import voxelize

        if 1 not in given:
            raise InputError(f"the solid of {self.name} is label 1; give it as in --phase 1:E=210,nu=0.3")
        solid = voxelize(claim.path_of(self.name), grid=self.grid, volume=self.volume, box=self.box)
        admit(solid.shape, defaults.REFINE)
        origin = f"Voxelized {printable(self.name)} with solid fractions"
        return ReadCell(solid, solid.labels, given, self.spacing, origin)

    def _image(self, claim: "Claim", given: "Mapping[int, Material]", admit: Admit) -> ReadCell:
        from cellsmith.voxels.crop import as_crop
        from cellsmith.voxels.files.images import read_image

        image = read_image(
            self.name if self.name.is_dir() else claim.path_of(self.name),
            shape=self.shape,
            dtype=self.dtype,
            variable=self.variable,
            axes=self.axes,
            spacing=self.spacing,
            orientations=self.orientations and claim.path_of(self.orientations),
            angles=self.angles,
            known=given,
            admit=lambda shape: admit(shape, defaults.REFINE),
        )
        block = image._replace(labels=image.labels[as_crop(self.crop, image.labels.shape)])
        stored = ", ".join(re.findall(r"-?\w", image.axes))
        origin = f"Read {printable(self.name)}, with its axes stored as {stored} (slowest first)"
        if image.grains is not None:
            source = printable(self.orientations or self.name)
            origin += f"\nIts labels are the grains of {source}; euler is Bunge's phi1, Phi, phi2 in degrees"
        phases = block.phases(given)
        periodic = image.material is not None and block.labels.shape == image.labels.shape
        return ReadCell(
            image.labels, block.labels, phases, image.spacing, origin, image.plane, image.axes, periodic
        )
