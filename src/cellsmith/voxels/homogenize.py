"""The effective stiffness or conductivity of an image, a lattice or a mesh: the call and its options."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from numpy.typing import ArrayLike

from cellsmith.core.defaults import PRECISION
from cellsmith.core.device import Device, choose_device
from cellsmith.core.errors import InputError, NotConverged
from cellsmith.core.keywords import known_keywords
from cellsmith.core.options import as_choice, as_flag, as_positive, as_whole_number, check_function
from cellsmith.core.ranks import Ranks
from cellsmith.core.timers import Timers
from cellsmith.voxels import defaults
from cellsmith.voxels.accuracy import Assessed, on_one_grid, on_two_grids
from cellsmith.voxels.answer import Question
from cellsmith.voxels.boundary import MIRROR, PERIODIC
from cellsmith.voxels.cell import as_spacing
from cellsmith.voxels.crop import GivenCrop
from cellsmith.voxels.faces import choose_boundary
from cellsmith.voxels.fields import as_load
from cellsmith.voxels.physics.material import Material
from cellsmith.voxels.physics.phases import GivenPhases, parse_phases
from cellsmith.voxels.physics.physics import Physics, physics_of
from cellsmith.voxels.result import Homogenized, HomogenizeSettings
from cellsmith.voxels.solver.grid import ALONE
from cellsmith.voxels.solver.solver import Progress
from cellsmith.voxels.solving import check_size
from cellsmith.voxels.specimens import GivenCell, Specimen, as_specimen
from cellsmith.voxels.trial import place_cell

PRECONDITIONERS = ("auto", "multigrid", "fft")
ELEMENTS = ("hybrid", "q1")
PLANES = ("strain", "stress")


def as_plane(given: object, physics: Physics) -> str:
    if given is None:
        return defaults.PLANE
    plane = as_choice("plane", given, PLANES)
    if physics.dimension == 3:
        raise InputError(f"plane {plane} is for 2D cells, and this one is 3D")
    if not physics.planar:
        raise InputError(f"plane {plane} is for a stiffness, and this is a {physics.tensor_name}")
    return plane


def as_refine(given: object) -> int:
    if isinstance(given, bool):
        raise InputError(f"refine is the number of grids, 1 or 2, not {given}")
    return as_whole_number("refine", given, least=1, most=2)


def check_hooks(ranks: Ranks, **functions: Callable[..., object] | None) -> None:
    """Refuse now what would otherwise fail in mid-run."""
    if not isinstance(ranks, Ranks):
        raise InputError(f"ranks must be those that `join` returns; got {ranks!r}")
    for name, function in functions.items():
        check_function(name, function)


@known_keywords
def homogenize(
    labels: GivenCell,
    phases: GivenPhases,
    *,
    spacing: float | Sequence[float] | None = None,
    plane: str | None = None,
    boundary: str = defaults.BOUNDARY,
    crop: GivenCrop | None = None,
    element: str = defaults.ELEMENT,
    refine: int = defaults.REFINE,
    sharp: bool = False,
    tolerance: float = defaults.TOLERANCE,
    max_iterations: int = defaults.MOST_ITERATIONS,
    preconditioner: str = defaults.PRECONDITIONER,
    load: str | ArrayLike | None = None,
    device: str | torch.device | Device | None = None,
    precision: str = PRECISION,
    ranks: Ranks = ALONE,
    progress: Progress | None = None,
) -> Homogenized:
    """Homogenize `labels` [x, y(, z)], whose `phases` are "void", {"E": ..., "nu": ...} or {"k": ...}.

    In place of labels, give what `voxelize` returns, or {label: its fraction of each voxel}. `refine=2`
    extrapolates from two grids: to the smooth shape that the voxels sample or, if `sharp`, to their own.

    `tolerance` is the solver's relative error allowed in the tensor. With a `load`, which is a case such as
    "xx" or a macroscopic strain or gradient, the result holds the local `fields`. A solve that stalls in
    single precision is repeated in double. One that does not converge gives a `NotConverged` warning.
    """
    refine = as_refine(refine)
    sharp = as_flag("sharp", sharp)
    specimen = as_specimen(labels, crop, refine, sharp)
    dimension = len(specimen.shape)
    materials = parse_phases(phases)
    if specimen.fills_with_void:
        materials = {0: Material()} | materials
    physics = physics_of(materials.values(), dimension)
    chosen = choose_device(device, precision)
    check_hooks(ranks, progress=progress)
    asked = HomogenizeSettings(
        shape=specimen.shape,
        spacing=as_spacing(specimen.spacing if spacing is None else spacing, dimension),
        plane=as_plane(plane, physics),
        boundary=as_choice("boundary", boundary, defaults.BOUNDARIES),
        crop=specimen.crop,
        element=as_choice("element", element, ELEMENTS),
        refine=refine,
        sharp=sharp,
        tolerance=as_positive("tolerance", tolerance, below=1),
        max_iterations=as_whole_number("max_iterations", max_iterations, least=1),
        preconditioner=as_choice("preconditioner", preconditioner, PRECONDITIONERS),
        precision=chosen.precision,
        device=chosen.where.type,
        ranks=ranks.size,
        load=None if load is None else tuple(as_load(load, physics).tolist()),
    )
    result = _homogenize(specimen, _admitted(specimen, materials, asked, chosen, ranks), progress)
    if not result.converged:
        warnings.warn(result.notes[-1], NotConverged, stacklevel=3)
    return result


def _admitted(
    specimen: Specimen, phases: dict[int, Material], asked: HomogenizeSettings, device: Device, ranks: Ranks
) -> Question:
    """Choose the device and the boundary. What is too large is refused before any pass over its voxels."""
    fft = asked.preconditioner == "fft"
    if fft and ranks.size > 1:
        raise InputError("the fft preconditioner runs on one rank; choose auto or multigrid")
    finest = [asked.refine * count for count in asked.shape]
    device = place_cell(finest, phases, device, ranks, asked.element, specimen.mixes)
    physics = physics_of(phases.values(), len(finest))
    fields = asked.load is not None
    expands = any(material.expansion is not None for material in phases.values())
    check = partial(
        check_size,
        finest,
        physics,
        device,
        ranks,
        spacing=asked.spacing,
        fields=fields,
        fft=fft,
        expands=expands,
    )
    check()
    timers = Timers(device.where)
    with timers("geometry"):
        if asked.boundary == "auto" and not specimen.periodic:
            boundary, reason = choose_boundary(specimen.labels(), specimen.is_cut)
        else:
            boundary = MIRROR if asked.boundary == MIRROR.name else PERIODIC
            reason = None
    if boundary != PERIODIC:
        check(boundary=boundary)
    return Question(phases, physics, asked, boundary, [reason] if reason else [], device, ranks, timers)


def _solve(specimen: Specimen, question: Question, progress: Progress | None) -> Assessed:
    """On one grid, or on two."""
    asked = question.settings
    physics = question.physics
    if asked.refine == 1:
        with question.timers("geometry"):
            image = specimen.image()
        return on_one_grid(
            question.answer(image, asked.load, progress), physics, asked.sharp, specimen.outline
        )
    with question.timers("geometry"):
        grids = specimen.refined(question.boundary)
    coarse = question.answer(grids.coarse, None, progress)
    fine = question.answer(grids.fine, asked.load, progress)
    return on_two_grids(coarse, fine, physics, asked.sharp, grids.outline)


def _homogenize(specimen: Specimen, question: Question, progress: Progress | None) -> Homogenized:
    """The result's settings are those asked, with the boundary, preconditioner and device that served."""
    asked = question.settings
    answer, grid_error = _solve(specimen, question, progress)
    notes = [*question.notes, *answer.notes]
    converged = bool(answer.convergence.converged.all())
    if not converged:
        at_limit = answer.convergence.iterations.max() >= asked.max_iterations
        remedy = "allow more iterations" if at_limit else "loosen the tolerance"
        notes.append(f"The solve did not converge, so the diagonal is only an upper bound; {remedy}.")
    served = replace(
        asked,
        boundary=question.boundary.name,
        preconditioner=answer.preconditioner,
        device=str(question.device),
        precision=answer.device.precision,
    )
    return Homogenized(
        tensor=answer.tensor,
        converged=converged,
        iterations=answer.convergence.iterations,
        error=answer.convergence.error,
        grid_error=grid_error,
        thermal_expansion=answer.expansion,
        phases=question.phases,
        fractions=answer.fractions,
        settings=served,
        notes=notes,
        seconds=question.timers.seconds(),
        fields=answer.fields,
    )
