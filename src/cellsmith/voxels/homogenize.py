"""The effective stiffness or conductivity of a periodic, labelled image."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import ArrayLike

from cellsmith.core.defaults import PRECISION
from cellsmith.core.device import Device, choose_device
from cellsmith.core.errors import InputError, NotConverged
from cellsmith.core.keywords import known_keywords
from cellsmith.core.options import as_choice, as_positive, as_whole_number, check_function
from cellsmith.core.ranks import Ranks
from cellsmith.core.timers import Timers
from cellsmith.voxels import defaults
from cellsmith.voxels.cell import LabelledCell, as_array, as_spacing
from cellsmith.voxels.fields import as_load, local_fields
from cellsmith.voxels.physics.phases import GivenPhases, Material, parse_phases
from cellsmith.voxels.physics.physics import Physics, physics_of
from cellsmith.voxels.result import Homogenized, HomogenizeSettings
from cellsmith.voxels.solver.grid import ALONE
from cellsmith.voxels.solver.solver import Progress, Solver
from cellsmith.voxels.solving import MOST_VOXELS, check_size, solve_cell  # noqa: F401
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


def check_hooks(ranks: Ranks, **functions: Callable[..., object] | None) -> None:
    """Refuse now what would otherwise fail in mid-run."""
    if not isinstance(ranks, Ranks):
        raise InputError(f"ranks must be those that `join` returns; got {ranks!r}")
    for name, function in functions.items():
        check_function(name, function)


def _effective_tensor(cell: LabelledCell, solver: Solver | None) -> np.ndarray:
    """In the user's order of axes, and the phases' units."""
    tensor = 0 * cell.resisted if solver is None else solver.tensor().cpu().numpy() * cell.unit
    tensor = (cell.resisted @ tensor @ cell.resisted)[np.ix_(cell.cases, cell.cases)]
    return (tensor + tensor.T) / 2


@known_keywords
def homogenize(
    labels: ArrayLike,
    phases: GivenPhases,
    *,
    spacing: float | Sequence[float] | None = None,
    plane: str | None = None,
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

    `tolerance` is the relative error allowed in the tensor. With a `load`, which is a case such as "xx" or a
    macroscopic strain or gradient, the result holds the local `fields`. A solve that stalls in single
    precision is repeated in double. One that does not converge gives a `NotConverged` warning.
    """
    image = as_array("the labels", labels, "whole numbers")
    materials = parse_phases(phases)
    physics = physics_of(materials.values(), image.ndim)
    chosen = choose_device(device, precision)
    check_hooks(ranks, progress=progress)
    asked = HomogenizeSettings(
        shape=image.shape,
        spacing=as_spacing(spacing, image.ndim),
        plane=as_plane(plane, physics),
        element=as_choice("element", defaults.ELEMENT, ELEMENTS),
        tolerance=as_positive("tolerance", tolerance, below=1),
        max_iterations=as_whole_number("max_iterations", max_iterations, least=1),
        preconditioner=as_choice("preconditioner", preconditioner, PRECONDITIONERS),
        precision=chosen.precision,
        device=chosen.where.type,
        ranks=ranks.size,
        load=None if load is None else tuple(as_load(load, physics).tolist()),
    )
    fft = asked.preconditioner == "fft"
    if fft and ranks.size > 1:
        raise InputError("the fft preconditioner runs on one rank; choose auto or multigrid")
    chosen = place_cell(image.shape, materials, chosen, ranks)
    check_size(image.shape, physics, chosen, ranks, spacing=asked.spacing, fields=load is not None, fft=fft)
    result = _homogenize(image, materials, asked, chosen, ranks, progress)
    if not result.converged:
        warnings.warn(result.notes[-1], NotConverged, stacklevel=3)
    return result


def _homogenize(
    labels: np.ndarray,
    phases: dict[int, Material],
    asked: HomogenizeSettings,
    device: Device,
    ranks: Ranks,
    progress: Progress | None,
) -> Homogenized:
    """The result's settings are those `asked`, with the preconditioner, precision and device that served."""
    timers = Timers(device.where)
    with timers("phases and paths"):
        cell = LabelledCell(labels, phases, asked.spacing, asked.plane)
        cell.drop_islands()
    solver, convergence, device, method = solve_cell(cell, asked, device, ranks, timers, progress)
    with timers("tensor"):
        tensor = _effective_tensor(cell, solver)
    fields = {}
    if asked.load is not None:
        with timers("local fields"):
            fields = local_fields(cell, solver, np.array(asked.load))
    converged = bool(convergence.converged.all())
    if not converged:
        at_limit = asked.max_iterations in convergence.iterations
        remedy = "allow more iterations" if at_limit else "loosen the tolerance"
        cell.notes.append(f"The solve did not converge, so the diagonal is only an upper bound; {remedy}.")
    return Homogenized(
        tensor=tensor,
        converged=converged,
        iterations=convergence.iterations[cell.cases],
        error=convergence.error[cell.cases],
        phases=phases,
        fractions=cell.fractions,
        settings=replace(asked, preconditioner=method, device=str(device), precision=device.precision),
        notes=cell.notes,
        seconds=timers.seconds(),
        fields=fields,
    )
