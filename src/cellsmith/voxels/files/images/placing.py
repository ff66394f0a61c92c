"""Where a file puts its voxels in space: their edges, in any units, and the directions of the grid."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from cellsmith.core.errors import InputError
from cellsmith.voxels.files.images.source import OpenImage, forward

UNIT_NAMES = {
    1e-12: ("pm", "picometer"),
    1e-10: ("å", "a", "angstrom", "ångström"),
    1e-9: ("nm", "nanometer"),
    1e-6: ("um", "\N{GREEK SMALL LETTER MU}m", "\\u00b5m", "micron", "micrometer"),  # ImageJ escapes its mu
    1e-3: ("mm", "millimeter"),
    1e-2: ("cm", "centimeter"),
    0.0254: ("in", "inch", "inche"),
    1.0: ("m", "meter"),
    1e3: ("km", "kilometer"),
}
METRES = {name: metres for metres, names in UNIT_NAMES.items() for name in names}
ALIGNED = 1e-3  # the cosine between two directions that count as square; headers keep few digits
EVEN = 1e-2  # steps between coordinates may differ by this share, as they do in single precision or in text
REMEDY = "give --spacing"


def _metres(unit: str) -> float:
    name = unit.strip().casefold().replace("metre", "meter").removesuffix("s")
    if name not in METRES:
        raise InputError(f"its axes have different units, of which {unit!r} is no known length; {REMEDY}")
    return METRES[name]


def stated_spacing(edges: Sequence[float], units: Sequence[str] = ()) -> list[float] | None:
    """The edges along x, y and z, in the unit of the first. NaN stands for one that the file leaves out.

    Where some are left out, and the others agree, the voxels are taken for cubes.
    """
    stated = [axis for axis, edge in enumerate(edges) if not math.isnan(edge)]
    lengths = [float(edges[axis]) for axis in stated]
    used = [units[axis] for axis in stated] if units else []
    if len(set(used)) > 1:
        scales = [_metres(unit) for unit in used]
        lengths = [length * (scale / scales[0]) for length, scale in zip(lengths, scales, strict=True)]
    if not all(0 < length < math.inf for length in lengths):
        raise InputError(f"it states voxel edges of {', '.join(f'{n:g}' for n in lengths)}; {REMEDY}")
    if len(stated) == len(edges):
        return lengths
    if not np.allclose(lengths, lengths[:1], rtol=ALIGNED, atol=0):
        missing = forward(edges)[min(set(range(len(edges))) - set(stated))]
        raise InputError(f"its pixels are not square, and it states no edge along {missing}; {REMEDY}")
    return None


def listed_spacing(stated: ArrayLike) -> list[float]:
    """An entry that a file calls its spacing: one edge, or those along x, y and z."""
    edges = np.ravel(stated)
    if edges.dtype.kind not in "iuf" or not 1 <= edges.size <= 3:
        raise InputError(f"its spacing is not a list of the voxel's edges; {REMEDY}")
    return edges.tolist()


def pixel_spacing(resolution: Sequence[float], dimension: int) -> list[float] | None:
    """From the pixels to a length along x and y. Every program writes some, so only a difference tells."""
    along_x, along_y = resolution
    if not (along_x and along_y) or math.isclose(along_x, along_y, rel_tol=ALIGNED):
        return None
    return stated_spacing([1 / along_x, 1 / along_y, math.nan][:dimension])


def even_step(coordinates: np.ndarray, axis: str) -> float:
    """The step between coordinates, or NaN if there is only one."""
    steps = np.diff(coordinates.astype(float))
    if not steps.size:
        return math.nan
    if not np.allclose(steps, steps.mean(), rtol=EVEN, atol=0):
        raise InputError(f"its coordinates along {axis} are not evenly spaced; resample it on an even grid")
    return float(steps.mean())


def signed(image: OpenImage, steps: Sequence[float], units: Sequence[str] = ()) -> OpenImage:
    """With a step, and perhaps a unit, for each stored axis. A negative one runs against its axis."""
    order = [image.axes.index(letter) for letter in forward(image.shape)]
    edges = [abs(steps[axis]) for axis in order]
    own_units = [units[axis] for axis in order] if units else []
    flipped = "".join(letter for letter, step in zip(image.axes, steps, strict=True) if step < 0)
    return replace(image, flipped=flipped, spacing=lambda: stated_spacing(edges, own_units))


def directed(image: OpenImage, steps: ArrayLike, units: Sequence[str] = ()) -> OpenImage:
    """`steps` [stored axis, axis of space] lead from a voxel to the next. `units` are those of space.

    A picture in a plane of 3D space has that plane's two axes, in their order, for x and y.
    """
    vectors = np.array(steps, float)
    lengths = np.linalg.norm(vectors, axis=1)
    if not (np.isfinite(lengths).all() and lengths.all()):
        return signed(image, lengths.tolist())
    directions = vectors / lengths[:, None]
    if not np.allclose(directions @ directions.T, np.eye(len(vectors)), atol=ALIGNED):
        raise InputError("its axes are not square to each other; resample it on a rectangular grid")
    if (abs(directions) > ALIGNED).sum() > len(vectors):
        return replace(signed(image, lengths.tolist()), oblique=True)
    along = abs(directions).argmax(axis=1).tolist()
    axes = "".join(forward(along)[sorted(along).index(axis)] for axis in along)
    own_steps = np.copysign(lengths, directions.sum(axis=1)).tolist()
    return signed(replace(image, axes=axes), own_steps, [units[axis] for axis in along] if units else [])
