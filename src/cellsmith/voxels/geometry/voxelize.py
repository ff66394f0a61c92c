"""A solid that is no image: a named lattice or a closed mesh, which gives its fractions on any grid."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from cellsmith.core.errors import InputError
from cellsmith.core.keywords import known_keywords
from cellsmith.core.memory import check_fits, free_host_bytes
from cellsmith.core.options import as_positive, as_whole_number
from cellsmith.voxels import defaults
from cellsmith.voxels.files.stl import read_stl
from cellsmith.voxels.geometry.lattices import lattice_fractions, samples_for
from cellsmith.voxels.geometry.mesh import Mesh, mesh_samples

SAMPLE_BYTES = 32  # at the peak, of a lattice's or a mesh's sample
MOST_OVERHANG = 100  # a mesh's length over its box's; what lies outside is cut up too
MOST_EDGE = 2**20  # voxels; a limit only so that the size can be reckoned with


@dataclass(frozen=True)
class Voxelized:
    """A solid in a box of `shape` voxels with the edges `spacing`. `sample` gives its fractions on a grid."""

    name: str
    shape: tuple[int, ...]
    spacing: tuple[float, ...]
    periodic: bool  # whether that is known
    sample: Callable[[Sequence[int]], np.ndarray] = field(repr=False)
    smooth: bool = False  # whether its surface is known to have no creases

    @cached_property
    def fractions(self) -> np.ndarray:
        """Each voxel's share of solid, [x, y, z]."""
        return self.sample(self.shape)

    @property
    def labels(self) -> np.ndarray:
        """1 where a voxel is mostly solid, and 0 elsewhere."""
        return (self.fractions >= 0.5).astype(np.uint8)


def lattice_named(given: object) -> str | None:
    """In any letter case, and with any sign between its words. A file of that name comes first."""
    if not isinstance(given, str | Path):
        return None
    name = re.sub(r"^schwarz[\s_-]*", "schwarz-", str(given).strip().lower())
    return name if name in defaults.LATTICES and not Path(given).is_file() else None


def is_geometry(given: str | Path) -> bool:
    return lattice_named(given) is not None or Path(given).suffix.lower() == ".stl"


def as_shape(grid: int | Sequence[int] | None, lengths: np.ndarray) -> tuple[int, ...]:
    """One number is that along the longest edge, and makes the voxels as nearly cubes as fits the box."""
    given = defaults.GRID if grid is None else grid
    listed = given if isinstance(given, list | tuple | np.ndarray) else [given]
    counts = [as_whole_number("grid", count, least=1, most=MOST_EDGE) for count in listed]
    if len(counts) == 1:
        return tuple(max(round(counts[0] * share), 1) for share in (lengths / lengths.max()).tolist())
    if len(counts) != len(lengths):
        raise InputError(
            f"grid must be one number or {len(lengths)}, as the shape is {len(lengths)}D; got {grid}"
        )
    return tuple(counts)


def _as_box(given: ArrayLike | None, triangles: np.ndarray) -> np.ndarray:
    """[axis, 2]."""
    bounds = np.stack([triangles.min((0, 1)), triangles.max((0, 1))], 1)
    if given is None:
        return bounds
    spans = f"the mesh spans {' '.join(f'{end:g}' for end in bounds.ravel())}"
    try:
        box = np.array(given, float).reshape(bounds.shape)
    except (TypeError, ValueError):
        raise InputError(f"box takes six numbers, x0 x1 y0 y1 z0 z1, not {given!r}; {spans}") from None
    overlaps = (box[:, 0] < bounds[:, 1]) & (bounds[:, 0] < box[:, 1])
    if not (np.isfinite(box).all() and overlaps.all() and (np.diff(box) > 0).all()):
        raise InputError(f"box must rise along each axis, as x0 x1 y0 y1 z0 z1, and meet the mesh; {spans}")
    if (np.diff(bounds) > MOST_OVERHANG * np.diff(box)).any():
        raise InputError(f"box must be at least 1/{MOST_OVERHANG} of the mesh along each axis; {spans}")
    return box


@known_keywords
def voxelize(
    geometry: str | Path,
    *,
    grid: int | Sequence[int] | None = None,
    volume: float | None = None,
    box: ArrayLike | None = None,
) -> Voxelized:
    """One cubic cell of a named lattice with the solid fraction `volume`, or an STL file's mesh.

    `grid` is the number of voxels along the longest edge, or along each. A mesh's cell is the `box`
    (x0, x1, y0, y1, z0, z1) in its own coordinates, or else its bounding box.
    """
    is_name = isinstance(geometry, str | Path)
    if not (is_name and is_geometry(geometry)):
        what = geometry if is_name else f"this {type(geometry).__name__}"
        raise InputError(f"{what} is no .stl file, and none of {', '.join(defaults.LATTICES)}")
    lattice = lattice_named(geometry)
    sample: Callable[[Sequence[int]], np.ndarray]
    if lattice is None:
        if volume is not None:
            raise InputError(f"volume is for named lattices; the mesh in {geometry} has its own")
        triangles = read_stl(Path(geometry))
        mesh = Mesh(str(geometry), triangles, _as_box(box, triangles))
        lengths = np.ptp(mesh.box, axis=1)
        sample = mesh.fractions
    else:
        if box is not None:
            raise InputError(f"box is for meshes; the {lattice} lattice fills one cubic cell")
        if volume is None:
            raise InputError(f"the {lattice} lattice needs a volume: its solid fraction, between 0 and 1")
        lengths = np.ones(3)
        sample = partial(lattice_fractions, lattice, as_positive("volume", volume, below=1))
    shape = as_shape(grid, lengths)
    needed = SAMPLE_BYTES * math.prod(mesh_samples(shape) if lattice is None else samples_for(shape))
    check_fits(f"a grid of {' x '.join(map(str, shape))}", needed, free_host_bytes(), "give a coarser grid")
    spacing = tuple((lengths / shape).tolist())
    smooth = lattice in defaults.SHEET_LATTICES
    return Voxelized(lattice or str(geometry), shape, spacing, lattice is not None, sample, smooth)
