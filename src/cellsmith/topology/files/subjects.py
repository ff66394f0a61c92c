"""What is exported: a design, the solid of an image, or a named lattice."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from cellsmith.core.claim import Claim
from cellsmith.core.errors import InputError
from cellsmith.core.options import as_choice
from cellsmith.core.stored import DAMAGE, DESIGN
from cellsmith.topology.files.plates import plate_note
from cellsmith.topology.result import OWN_GRID_NOTE, Design
from cellsmith.topology.surfaces.contour import Contour
from cellsmith.topology.surfaces.smooth import image_contour, lattice_contour, part_contour
from cellsmith.voxels import defaults
from cellsmith.voxels.boundary import MIRROR, PERIODIC, Boundary
from cellsmith.voxels.cell import SHOWN_LABELS, as_array, as_spacing, check_values
from cellsmith.voxels.crop import GivenCrop, as_crop, cuts_pattern
from cellsmith.voxels.faces import choose_boundary
from cellsmith.voxels.files.netcdf import netcdf_file
from cellsmith.voxels.geometry.level_set import LevelSet
from cellsmith.voxels.geometry.voxelize import lattice_named, voxelize
from cellsmith.voxels.labels import count_labels
from cellsmith.voxels.physics.phases import label_name, parse_label

GivenSubject = Design | str | Path | ArrayLike
GivenLabels = int | str | Sequence[int | str]

DENSITY_NOTE = "This is the cut at 0.5 of a phase-field optimum, whose properties it need not have."
STAIRCASE_NOTE = "These are the part's voxels. The design's figures are those of its smooth surface."
OTHER_HDF5 = (".h5", ".hdf5", ".hdf", ".mat", ".dream3d")  # which NetCDF's library need not be able to open
FOR_ARRAYS = ("solid", "spacing", "crop", "boundary")
FOR_FILES = (*FOR_ARRAYS, "shape", "dtype", "variable", "axes")
FOR_LATTICES = ("volume", "grid", "spacing")
PURPOSES = {"an image": FOR_ARRAYS, "an image's file": FOR_FILES, "a named lattice": FOR_LATTICES}


@dataclass(frozen=True)
class Subject:
    """One cell. `smooth` gives its contour, or None if its voxels are its shape."""

    name: str
    voxels: Callable[[], np.ndarray]  # which are solid
    smooth: Callable[[], Contour | None]
    shape: tuple[int, ...]
    spacing: tuple[float, ...]
    boundary: Boundary
    notes: list[str]  # for the user
    design: Design | None = None
    repeats: bool = True  # whether it is known to be a cell of a pattern
    y_down: bool = False  # whether y runs down the page when it is drawn, as in the picture that it came from

    def remarks(self, extruded: bool, smooth: bool) -> list[str]:
        """How what is written differs from what the design's figures describe."""
        design = self.design
        if design is None:
            return []
        remarks = [] if smooth or design.part is None else [STAIRCASE_NOTE]
        if extruded and design.settings.binary and design.physics.planar and design.plane == "strain":
            remarks.append(plate_note(design))
        return remarks


@dataclass(frozen=True)
class Reading:
    """The options of `export` that say what is read."""

    solid: GivenLabels | None
    spacing: float | Sequence[float] | None
    crop: GivenCrop | None
    boundary: str | None
    shape: Sequence[int] | None
    dtype: str | None
    variable: str | None
    axes: str | None
    volume: float | None
    grid: int | Sequence[int] | None

    def check_only(self, allowed: Sequence[str], what: str) -> None:
        for option in fields(self):
            if option.name not in allowed and getattr(self, option.name) is not None:
                purpose = next(purpose for purpose, names in PURPOSES.items() if option.name in names)
                raise InputError(f"{option.name} is for {purpose}, and this is {what}")

    def labels(self) -> list[int]:
        """Those that were named as solid."""
        given = self.solid
        if given is None:
            return []
        if isinstance(given, str):
            given = re.findall(r"[^\s,;]+", given)
        labels = [parse_label(label) for label in (given if np.iterable(given) else [given])]
        if not labels:
            raise InputError("solid names no label")
        return labels

    def lattice(self, given: GivenSubject) -> str | None:
        """Its name, if one is given. A folder of slices may have that name too."""
        name = lattice_named(given)
        return None if name and self.volume is None and Path(str(given)).is_dir() else name

    def files(self, given: GivenSubject) -> list[Path]:
        if not isinstance(given, str | Path) or self.lattice(given):
            return []
        if not Path(given).is_dir():
            return [Path(given)]
        from cellsmith.voxels.files.images import files_of

        return files_of(Path(given))


def read_subject(given: GivenSubject, options: Reading, claim: Claim) -> Subject:
    if isinstance(given, Design):
        options.check_only((), "a design")
        return of_design("cell", given)
    if isinstance(given, LevelSet):
        raise InputError("export takes the whole design, and not its part alone")
    if not isinstance(given, str | Path):
        options.check_only(FOR_ARRAYS, "an array")
        return _of_labels("cell", as_array("the labels", given, "whole numbers"), options.spacing, options)
    lattice = options.lattice(given)
    if lattice:
        return _of_lattice(lattice, options)
    named = Path(given)
    path = named if named.is_dir() else claim.path_of(named)
    if options.variable is None and _is_design(path):
        options.check_only((), "a design")
        return of_design(named.stem, Design.load(path))
    return _of_file(named.stem, path, options)


def _is_design(path: Path) -> bool:
    """A damaged NetCDF file counts as one, and so gets that reader's refusal."""
    if path.suffix.lower() in OTHER_HDF5:
        return False
    try:
        with netcdf_file(path) as file:
            return str(file.__dict__.get("format")) == DESIGN.name
    except DAMAGE:
        return path.suffix.lower() == ".nc"


def of_design(name: str, design: Design) -> Subject:
    part = design.part
    notes = []
    if part is None:
        notes.append(OWN_GRID_NOTE if design.settings.binary else DENSITY_NOTE)
    return Subject(
        name=name,
        voxels=lambda: design.solid,
        smooth=lambda: None if part is None else part_contour(part),
        shape=design.solid.shape,
        spacing=design.settings.spacing,
        boundary=PERIODIC,
        notes=notes + design.shortfalls,
        design=design,
    )


def _of_lattice(name: str, options: Reading) -> Subject:
    options.check_only(FOR_LATTICES, f"the {name} lattice")
    cell = voxelize(name, grid=options.grid, volume=options.volume)
    assert options.volume is not None  # as `voxelize` checked
    return Subject(
        name=name,
        voxels=lambda: cell.labels.view(bool),
        smooth=partial(lattice_contour, name, options.volume, cell.shape, may_refine=options.grid is None),
        shape=cell.shape,
        spacing=as_spacing(cell.spacing if options.spacing is None else options.spacing, 3),
        boundary=PERIODIC,
        notes=[],
    )


def _of_file(name: str, path: Path, options: Reading) -> Subject:
    from cellsmith.voxels.files.images import read_image
    from cellsmith.voxels.files.images.pictures import PICTURES, TIFFS

    if path.suffix.lower() in (".stl", ".3mf", ".svg"):
        raise InputError(
            f"{path.name} is a shape already; export takes a design, an image or a lattice's name"
        )
    options.check_only(FOR_FILES, "an image")
    image = read_image(
        path,
        shape=options.shape,
        dtype=options.dtype,
        variable=options.variable,
        axes=options.axes,
        spacing=None if options.spacing is None else np.atleast_1d(options.spacing).tolist(),
        known=options.labels(),
    )
    subject = _of_labels(name, image.labels, image.spacing, options)
    return replace(subject, y_down=options.axes is None and path.suffix.lower() in PICTURES + TIFFS)


def _solid_labels(labels: np.ndarray, named: list[int]) -> list[int]:
    """Unless some are named, the one label that there is besides 0."""
    values, _ = count_labels(labels)
    check_values(values)
    present = [int(value) for value in values]
    listed = ", ".join(map(label_name, present[:SHOWN_LABELS])) + (", ..." if present[SHOWN_LABELS:] else "")
    missing = [label for label in named if label not in present]
    if missing:
        raise InputError(f"the solid label {label_name(missing[0])} is not in the image, which has {listed}")
    others = [label for label in present if label]
    if not named and len(others) > 1:
        example = label_name(others[-1])
        raise InputError(f"the image has the labels {listed}; say which are solid, as in --solid {example}")
    if not (named or others):
        raise InputError("the image has no solid: all of it is label 0")
    return named or others


def _of_labels(name: str, labels: np.ndarray, spacing: object, options: Reading) -> Subject:
    edges = as_spacing(spacing, labels.ndim)
    chosen = as_choice("boundary", options.boundary or defaults.BOUNDARY, defaults.BOUNDARIES)
    block = as_crop(options.crop, labels.shape)
    solids = _solid_labels(labels[block], options.labels())
    solid = np.ascontiguousarray(np.isin(labels[block], solids))
    notes = [f"The solid is label {', '.join(map(label_name, solids))}: {solid.mean():.1%} of the image."]
    boundary: Boundary = MIRROR if chosen == MIRROR.name else PERIODIC
    if chosen == defaults.BOUNDARY:
        boundary, reason = choose_boundary(solid, cuts_pattern(labels, block))
        notes += [reason] if reason else []
    return Subject(
        name=name,
        voxels=lambda: solid,
        smooth=partial(image_contour, solid, boundary),
        shape=solid.shape,
        spacing=edges,
        boundary=boundary,
        notes=notes,
        repeats=False,
    )
