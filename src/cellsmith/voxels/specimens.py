"""What a user hands over to be homogenized, and the images that it gives on its own grid and a finer one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cellsmith.core.errors import InputError
from cellsmith.voxels.boundary import Boundary
from cellsmith.voxels.cell import as_array, check_values
from cellsmith.voxels.crop import Crop, GivenCrop, as_crop, cuts_pattern
from cellsmith.voxels.geometry.mixed import MixedImage, from_fractions, split
from cellsmith.voxels.geometry.smoothing import smoothed
from cellsmith.voxels.geometry.voxelize import Voxelized
from cellsmith.voxels.labels import count_labels
from cellsmith.voxels.physics.phases import label_name, parse_label

GivenCell = ArrayLike | Voxelized | Mapping[int, ArrayLike]
VoxelImage = np.ndarray | MixedImage
FRACTION_ROUNDING = 1e-5  # by which fractions may pass 0 and 1


class Outline(Enum):
    """What is known of the boundaries between the phases."""

    STEPS = auto()  # the voxels' own, or labels that only sample a shape
    REBUILT = auto()  # fractions that were inferred from labels
    CREASED = auto()  # the true fractions of a shape that may have creases
    SMOOTH = auto()  # and of one that has none


class TwoGrids(NamedTuple):
    coarse: VoxelImage
    fine: VoxelImage
    outline: Outline


class Specimen(ABC):
    outline = Outline.STEPS  # in `image`
    spacing: tuple[float, ...] | None = None  # its own, if it has one
    crop: Crop | None = None  # that was taken
    is_cut: bool = False  # whether that left something out, which was no repeat of it
    mixes: bool = True  # whether a voxel may hold several phases
    periodic: bool = False  # whether that is known
    fills_with_void: bool = False  # whether label 0 is just what is left, and so void unless it has a phase

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @abstractmethod
    def labels(self) -> np.ndarray:
        """Of the phase that fills most of each voxel."""

    @abstractmethod
    def image(self) -> VoxelImage: ...

    @abstractmethod
    def refined(self, boundary: Boundary) -> TwoGrids:
        """The shape on its own grid, and on one twice as fine."""


@dataclass
class _Segmented(Specimen):
    """Labels, which sample a smooth shape or, if `sharp`, are the shape."""

    voxels: np.ndarray
    sharp: bool
    crop: Crop | None
    is_cut: bool
    mixes: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.voxels.shape

    def labels(self) -> np.ndarray:
        return self.voxels

    def image(self) -> VoxelImage:
        return self.voxels

    def refined(self, boundary: Boundary) -> TwoGrids:
        check_values(count_labels(self.voxels)[0])
        smooth = None if self.sharp else smoothed(self.voxels, boundary)
        if smooth is None:
            return TwoGrids(self.voxels, split(self.voxels), Outline.STEPS)
        return TwoGrids(*smooth, Outline.REBUILT)


@dataclass
class _Graded(Specimen):
    """Arrays of fractions. Each voxel is taken to be a uniform mixture."""

    outline = Outline.CREASED

    names: np.ndarray  # the labels
    fractions: np.ndarray  # [label, x, ...]
    fills_with_void: bool
    crop: Crop | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.fractions.shape[1:]

    def labels(self) -> np.ndarray:
        return self.names[self.fractions.argmax(0)]

    def image(self) -> MixedImage:
        return from_fractions(self.names, self.fractions)

    def refined(self, boundary: Boundary) -> TwoGrids:
        image = self.image()
        return TwoGrids(image, image._replace(voxels=split(image.voxels)), Outline.STEPS)


class _Sampled(Specimen):
    """A lattice, a mesh or a level set. Its solid is label 1."""

    fills_with_void = True

    def __init__(self, solid: Voxelized) -> None:
        self.solid = solid
        self.spacing = solid.spacing
        self.periodic = solid.periodic
        self.outline = Outline.SMOOTH if solid.smooth else Outline.CREASED

    @property
    def shape(self) -> tuple[int, ...]:
        return self.solid.shape

    def labels(self) -> np.ndarray:
        return self.solid.labels

    def image(self) -> VoxelImage:
        return _graded({1: self.solid.fractions}).image()

    def refined(self, boundary: Boundary) -> TwoGrids:
        finer = self.solid.sample([2 * count for count in self.shape])
        return TwoGrids(self.image(), _graded({1: finer}).image(), self.outline)


def _ends(given: GivenCrop | None, block: tuple[slice, ...]) -> Crop | None:
    return None if given is None else tuple((part.start, part.stop) for part in block)


def _as_fractions(label: int, given: ArrayLike) -> np.ndarray:
    name = f"the fractions of label {label_name(label)}"
    fractions = as_array(name, given)
    low = float(fractions.min())
    high = float(fractions.max())
    if not -FRACTION_ROUNDING <= low <= high <= 1 + FRACTION_ROUNDING:
        raise InputError(f"{name} must lie from 0 to 1; they go from {low:g} to {high:g}")
    return fractions


def _graded(given: Mapping[int, ArrayLike], crop: GivenCrop | None = None) -> _Graded:
    """What the given labels leave of a voxel is label 0."""
    arrays = {parse_label(label): _as_fractions(parse_label(label), array) for label, array in given.items()}
    shapes = {array.shape for array in arrays.values()}
    if len(shapes) != 1:
        raise InputError(f"give arrays of fractions of one shape; got {sorted(shapes) or 'none'}")
    block = as_crop(crop, *shapes)
    arrays = {
        label: array[block].astype(np.result_type(array, np.float32)) for label, array in arrays.items()
    }
    total = np.sum(list(arrays.values()), 0)
    if total.max() > 1 + FRACTION_ROUNDING:
        raise InputError(f"the fractions in a voxel add up to as much as {total.max():g}, which is over 1")
    has_rest = total.min() < 1 - FRACTION_ROUNDING
    if has_rest and 0 in arrays:
        raise InputError(
            f"the fractions in a voxel add up to as little as {total.min():g}; they must add up to 1,"
            " or leave label 0 out, which then takes the rest"
        )
    if has_rest:
        arrays[0] = 1 - total
    fractions = np.stack(list(arrays.values())).clip(0, 1)
    return _Graded(np.array(list(arrays)), fractions, has_rest, _ends(crop, block))


def as_specimen(given: GivenCell, crop: GivenCrop | None, refine: int, sharp: bool) -> Specimen:
    if isinstance(given, Voxelized):
        if sharp or crop is not None:
            option = "sharp" if sharp else "crop"
            raise InputError(f"{option} is for images, and the shape of {given.name} is known")
        return _Sampled(given)
    if isinstance(given, Mapping):
        if refine > 1 and not sharp:
            raise InputError(
                "refine rebuilds no boundary from arrays of fractions; give them on a finer grid,"
                " or add sharp=True to split their voxels as they are"
            )
        return _graded(given, crop)
    if isinstance(given, str | Path):
        name = repr(str(given))
        raise InputError(f"give read_image({name}).labels or voxelize({name}), and not its name")
    if isinstance(given, tuple) and hasattr(given, "labels"):
        raise InputError("of what read_image returns, give its labels, and its spacing as spacing=")
    labels = as_array("the labels", given, "whole numbers")
    block = as_crop(crop, labels.shape)
    mixes = refine > 1 and not sharp
    return _Segmented(labels[block], sharp, _ends(crop, block), cuts_pattern(labels, block), mixes)
