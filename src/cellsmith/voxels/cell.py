"""A labelled image and its phases, checked and arranged for the solver."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from cellsmith.core.errors import InputError
from cellsmith.voxels.connectivity import find_pieces, resisted
from cellsmith.voxels.labels import count_labels, index_labels, look_up
from cellsmith.voxels.physics.element import Element
from cellsmith.voxels.physics.phases import Material, are_elastic, label_name

MOST_PHASES = 65_535
MOST_STRETCH = 1_000  # between a voxel's longest and shortest edge
MOST_CONTRAST = 1e12
SHORT_AXIS = 32


def as_labels(labels: Any) -> np.ndarray:
    try:
        array = labels.detach().cpu().numpy() if isinstance(labels, torch.Tensor) else np.asarray(labels)
    except ValueError as error:
        raise InputError(f"the labels are not an array: {error}") from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"labels must be an array of whole numbers, not of type {array.dtype}")
    if array.ndim not in (2, 3) or not array.size:
        raise InputError(f"labels must be a 2D or 3D array with voxels in it; its shape is {array.shape}")
    return array


def as_spacing(spacing: Any, dimension: int) -> tuple[float, ...]:
    try:
        edges = np.broadcast_to(np.asarray(1 if spacing is None else spacing, float), dimension)
    except (TypeError, ValueError):
        raise InputError(f"a {dimension}D image needs {dimension} spacings, or one; got {spacing}") from None
    if not (np.isfinite(edges).all() and edges.min() > 0 and edges.max() <= MOST_STRETCH * edges.min()):
        raise InputError(f"spacings must be positive, and within a factor of {MOST_STRETCH}; got {spacing}")
    return tuple(edges.tolist())


def solver_order(shape: Sequence[int]) -> tuple[int, ...]:
    """The solver's axes. Lanes run along its last and slabs cut its first, so a short axis goes between."""
    if min(shape) >= SHORT_AXIS:
        return tuple(range(len(shape)))
    *rest, longest = sorted(range(len(shape)), key=lambda axis: shape[axis])
    return (*rest[::-1], longest)


def _labels_found(labels: np.ndarray, phases: dict[int, Material]) -> tuple[np.ndarray, np.ndarray]:
    values, counts = count_labels(labels)
    if values.dtype.kind == "f" and (odd := values[~np.isfinite(values) | (values != np.floor(values))]).size:
        raise InputError(f"the image holds values such as {odd[0]:g}, which are not labels; segment it first")
    if len(values) > MOST_PHASES:
        raise InputError(
            f"the image has {len(values)} labels, and the limit is {MOST_PHASES}; segment it first"
        )
    if missing := [int(v) for v in values if int(v) not in phases]:
        shown = [
            f"{label_name(int(v))} ({n / labels.size:.2%})" for v, n in zip(values[:20], counts, strict=False)
        ]
        more = f" and {len(values) - 20} more; is the image segmented?" if len(values) > 20 else ""
        absent = ", ".join(map(label_name, missing[:5])) + ", ..." * (len(missing) > 5)
        raise InputError(
            f"no phase is given for label {absent}. The image has the labels {', '.join(shown)}{more}"
        )
    return values, counts


class Cell:
    """`index`, in the solver's order of axes, gives each voxel's row of `tensors`. The last row is void."""

    def __init__(
        self, labels: np.ndarray, phases: dict[int, Material], spacing: Sequence[float], plane: str
    ) -> None:
        values, counts = _labels_found(labels, phases)
        if all(material.void for material in phases.values()):
            raise InputError("every phase is void; give at least one a stiffness or a conductivity")
        self.element = Element(labels.ndim, are_elastic(phases))
        self.fractions = {int(v): n / labels.size for v, n in zip(values, counts.tolist(), strict=True)}
        materials = [*(phases[label] for label in self.fractions), Material()]
        self.tensors = np.array([m.tensor(labels.ndim, self.element.elastic, plane) for m in materials])
        self.solid = self.tensors[:, 0, 0] > 0
        self.unit = self.tensors.max() or 1.0
        self.softest = self.tensors[self.solid, -1, -1].min(initial=self.unit) / self.unit
        if not self.softest * MOST_CONTRAST >= 0.1:
            raise InputError(f"the phases differ by more than {MOST_CONTRAST:g} times; make the softest void")
        self.order = solver_order(labels.shape)
        self.spacing = [spacing[axis] for axis in self.order]
        self.index = index_labels(labels.transpose(self.order), values)
        names = [
            "".join(sorted("xyz"[self.order["xyz".index(c)]] for c in name)) for name in self.element.names
        ]
        self.cases = [names.index(name) for name in self.element.names]  # the solver's, in the user's order
        self.notes = [
            f"Label {label_name(label)} is not in the image."
            for label in phases
            if label not in self.fractions
        ]
        self.resisted = np.eye(self.element.cases)

    def drop_islands(self) -> None:
        """Make void what carries no load, and find the loads that nothing resists."""
        if self.solid[:-1].all():
            return
        pieces = find_pieces(look_up(self.solid, self.index))
        if islands := pieces.count - len(pieces.periods):
            floating = pieces.floating()
            self.index[floating] = len(self.solid) - 1
            share = np.count_nonzero(floating) / floating.size
            self.notes.append(f"Floating islands carry no load: {islands}, with {share:.3%} of the volume.")
        lengths = np.multiply(self.index.shape, self.spacing)
        self.resisted = resisted(self.element, list(pieces.periods.values()), lengths)
        free = [
            name
            for name, case in zip(self.element.names, self.cases, strict=True)
            if not self.resisted[case].any()
        ]
        if free:
            self.notes.append(
                f"No connected path carries the load {', '.join(free)}: those rows and columns are zero."
            )
        if self.element.cases - round(np.trace(self.resisted)) > len(free):
            self.notes.append("No connected path runs in some oblique direction: the tensor is singular.")

    def mixture(self) -> tuple[list[np.ndarray], np.ndarray]:
        """One or two materials, and the scales [material, phase] that mix each phase from them, over `unit`.

        The two have the extreme Poisson ratios, so that no scale is negative.
        """
        shear = self.tensors[:, -1, -1]
        ratio = self.tensors[:, 0, 1] / np.where(self.solid, shear, 1)
        solids = np.flatnonzero(self.solid)
        low, high = solids[ratio[solids].argmin()], solids[ratio[solids].argmax()]
        ends, shares = [low], [np.ones_like(shear)]
        if ratio[high] - ratio[low] > 1e-12:
            upper = np.clip((ratio - ratio[low]) / (ratio[high] - ratio[low]), 0, 1)
            ends, shares = [low, high], [1 - upper, upper]
        materials = [self.tensors[end] / self.tensors[end].max() for end in ends]
        scales = [share * shear / m[-1, -1] for share, m in zip(shares, materials, strict=True)]
        return materials, np.array(scales) / self.unit
