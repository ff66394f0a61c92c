"""A labelled image and its phases, checked and arranged for the solver."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from cellsmith.core.errors import InputError
from cellsmith.voxels.boundary import PERIODIC, Boundary
from cellsmith.voxels.connectivity import Pieces, find_pieces, resisted
from cellsmith.voxels.geometry.mixed import MixedImage, Mixtures
from cellsmith.voxels.labels import count_labels, index_labels, look_up
from cellsmith.voxels.physics.material import Material
from cellsmith.voxels.physics.phases import label_name
from cellsmith.voxels.physics.physics import AXES, physics_of

MOST_PHASES = 65_535  # with void, their index fits two bytes
MOST_STRETCH = 1_000  # between a voxel's longest and shortest edge
MOST_CONTRAST = 1e12  # between the phases' moduli; beyond it, double precision resolves too little
LEAST_SHEAR = 0.1  # G over C11 for which that contrast is allowed
SHORT_AXIS = 32  # voxels; fewer waste lanes, or make thin slabs
SHOWN_LABELS = 20  # in a message
SHOWN_MISSING = 5


def as_array(name: str, given: ArrayLike, kind: str = "numbers") -> np.ndarray:
    """One value for each voxel. A tensor is known by its method, so that exporting needs no PyTorch."""
    try:
        array = given.detach().cpu().numpy() if hasattr(given, "detach") else np.asarray(given)
    except ValueError as error:
        raise InputError(f"{name} are not an array: {error}") from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must be an array of {kind}, not of type {array.dtype}")
    if array.ndim not in (2, 3) or not array.size:
        raise InputError(f"{name} must be a 2D or 3D array with voxels in it; its shape is {array.shape}")
    return array


def as_spacing(spacing: object, dimension: int) -> tuple[float, ...]:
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
    return (*reversed(rest), longest)


def check_values(values: np.ndarray) -> None:
    if values.dtype.kind == "f":
        odd = values[~np.isfinite(values) | (values != np.floor(values))]
        if odd.size:
            raise InputError(
                f"the image holds values such as {odd[0]:g}, which are not labels; segment it first"
                " (in Python, give solid fractions as {1: array})"
            )
    if len(values) > MOST_PHASES:
        raise InputError(
            f"the image has {len(values)} labels, and the limit is {MOST_PHASES}; segment it first"
        )


def _some_names(labels: Sequence[int]) -> str:
    names = ", ".join(map(label_name, labels[:SHOWN_MISSING]))
    return f"{names}, ..." if len(labels) > SHOWN_MISSING else names


def _unused_notes(unused: Sequence[int]) -> list[str]:
    if len(unused) > SHOWN_MISSING:
        return [f"{len(unused):,} labels are not in the image: {_some_names(unused)}"]
    return [f"Label {label_name(label)} is not in the image." for label in unused]


def _check_phases(fractions: Mapping[int, float], phases: Mapping[int, Material]) -> None:
    missing = [label for label in fractions if label not in phases]
    if missing:
        absent = _some_names(missing)
        shown = list(fractions)[:SHOWN_LABELS]
        found = ", ".join(f"{label_name(label)} ({fractions[label]:.2%})" for label in shown)
        if len(fractions) > SHOWN_LABELS:
            found += f" and {len(fractions) - SHOWN_LABELS} more; is the image segmented?"
        raise InputError(f"no phase is given for label {absent}. The image has the labels {found}")
    if all(material.void for material in phases.values()):
        raise InputError("every phase is void; give at least one a stiffness or a conductivity")


def _indexed(image: np.ndarray | MixedImage, order: Sequence[int]) -> tuple[MixedImage, np.ndarray]:
    """With its axes in this order, and only the rows that occur. And the number of voxels in each row."""
    voxels = image.voxels if isinstance(image, MixedImage) else image
    values, counts = count_labels(voxels)
    if isinstance(image, MixedImage):
        rows = Mixtures(*(part[values] for part in image.rows))
    else:
        check_values(values)
        rows = Mixtures(values[:, None], np.ones((len(values), 1)))
    return MixedImage(index_labels(voxels.transpose(order), values), rows), counts


class LabelledCell:
    """`index` gives each voxel's row of `tensors`: a phase or a mixture of phases. The last row is void.

    The index and the tensors have the solver's order of axes. `shares` are the other rows' of the volume, and
    `fractions` the labels'. A mixture of two solids is too stiff across the boundary that it stands for:
    `blur` is the mean over the cell of 1 - Reuss / Voigt in such voxels.
    """

    def __init__(
        self,
        image: np.ndarray | MixedImage,
        phases: Mapping[int, Material],
        spacing: Sequence[float],
        plane: str,
        boundary: Boundary = PERIODIC,
    ) -> None:
        self.order = solver_order(image.shape)
        self.spacing = [spacing[axis] for axis in self.order]
        self.boundary = boundary
        self.physics = physics_of(phases.values(), len(self.order))
        self.cases = self._solver_cases()
        (self.index, rows), counts = _indexed(image, self.order)
        self.shares = counts / self.index.size
        labels, slots = np.unique(rows.labels, return_inverse=True)
        self._mixtures = Mixtures(slots.reshape(rows.shares.shape), rows.shares)
        volumes = np.bincount(slots.ravel(), (self.shares[:, None] * rows.shares).ravel())
        self.fractions = dict(zip(map(int, labels), volumes.tolist(), strict=True))
        _check_phases(self.fractions, phases)
        materials = [phases[label] for label in self.fractions]
        back = np.argsort(self.cases)
        pure = self.physics.tensors(materials, plane)[:, back][..., back]
        self.tensors = self._of_rows(pure)
        self.solid = self.tensors[:, 0, 0] > 0
        self.solid_shares = self._of_rows(pure[:, 0, 0] > 0).clip(0, 1)
        self.unit = pure.max() or 1.0
        self.softest = np.linalg.eigvalsh(pure[pure[:, 0, 0] > 0])[:, 0].min(initial=self.unit) / self.unit
        if not self.softest * MOST_CONTRAST >= LEAST_SHEAR:
            raise InputError(f"the phases differ by more than {MOST_CONTRAST:g} times; make the softest void")
        self.expands = any(material.expands for material in phases.values())
        self.thermal = np.zeros(self.tensors.shape[:2])  # the stress is tensors strain - thermal dT
        if self.expands:
            self.thermal = self._of_rows(self.physics.thermal_stresses(materials, plane)[:, back])
        self.blur = self._blur(pure.trace(0, 1, 2))
        self.is_mixed = bool((rows.shares.max(1) < 1).any())
        self.has_void = any(material.void for material in materials)
        self.notes = _unused_notes([label for label in phases if label not in self.fractions])
        self.resisted = np.eye(self.physics.cases)

    def _of_rows(self, of_phases: np.ndarray) -> np.ndarray:
        """A property that mixes linearly, from [phase, ...] to [row, ...]."""
        mixed = np.einsum("rs,rs...->r...", self._mixtures.shares, of_phases[self._mixtures.labels])
        return np.concatenate([mixed, np.zeros_like(mixed[:1])])

    def _blur(self, moduli: np.ndarray) -> float:
        shares = np.where(moduli[self._mixtures.labels] > 0, self._mixtures.shares, 0)
        of_slots = np.where(moduli > 0, moduli, 1)[self._mixtures.labels]
        mixed = np.count_nonzero(shares, axis=1) > 1
        voigt_over_reuss = (shares * of_slots).sum(1) * (shares / of_slots).sum(1)
        return float(self.shares[mixed] @ (1 - shares.sum(1)[mixed] ** 2 / voigt_over_reuss[mixed]))

    def _solver_cases(self) -> list[int]:
        """The solver's load case for each of the user's."""
        users_axis = {AXES[position]: AXES[axis] for position, axis in enumerate(self.order)}
        renamed = []
        for name in self.physics.names:
            letters = sorted(users_axis[letter] for letter in name)
            renamed.append("".join(letters))
        return [renamed.index(name) for name in self.physics.names]

    def drop_islands(self) -> None:
        """Make void what carries no load, and find the loads that nothing resists."""
        if not self.has_void:
            return
        pieces = find_pieces(look_up(self.solid, self.index), boundary=self.boundary)
        islands = pieces.count - len(pieces.periods)
        if islands:
            floating = pieces.floating()
            self.index[floating] = len(self.solid) - 1
            share = np.count_nonzero(floating) / floating.size
            self.notes.append(f"Floating islands carry no load: {islands}, with {share:.3%} of the volume.")
        self.resisted = self.resisted_by(pieces)
        free = self.load_names(self.resisted.diagonal() == 0)
        if free:
            loads = ", ".join(free)
            self.notes.append(f"No connected path carries the load {loads}: those rows and columns are zero.")
        if self.physics.cases - round(np.trace(self.resisted)) > len(free):
            self.notes.append("No connected path runs in some oblique direction: the tensor is singular.")

    def resisted_by(self, pieces: Pieces) -> np.ndarray:
        lengths = np.multiply(self.index.shape, self.spacing)
        return resisted(self.physics, list(pieces.periods.values()), lengths)

    def load_names(self, chosen: np.ndarray) -> list[str]:
        """The user's, for a mask of the solver's cases."""
        return [name for name, case in zip(self.physics.names, self.cases, strict=True) if chosen[case]]
