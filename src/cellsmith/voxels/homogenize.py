"""The effective stiffness or conductivity of a periodic, labelled image."""

import math
import numbers
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from cellsmith.core.device import Device, choose_device
from cellsmith.core.errors import InputError, NotConverged
from cellsmith.core.keywords import known_keywords
from cellsmith.core.ranks import Ranks
from cellsmith.core.timers import Timers
from cellsmith.voxels.cell import Cell, as_labels, as_spacing, solver_order
from cellsmith.voxels.fields import as_load, local_fields
from cellsmith.voxels.labels import plane_runs
from cellsmith.voxels.physics.element import Element
from cellsmith.voxels.physics.phases import are_elastic, parse_phases
from cellsmith.voxels.result import Homogenized
from cellsmith.voxels.solver.cg import Outcome
from cellsmith.voxels.solver.grid import ALONE, Grid
from cellsmith.voxels.solver.solver import Progress, Solver, solver_bytes
from cellsmith.voxels.trial import place_cell

MOST_VOXELS = 2**33
MOST_ITERATIONS = 5000  # of one load case, unless the user says otherwise
HOST_BYTES = 16  # a voxel of the whole image, while labels are counted and pieces found
SLENDER_CONTRAST = 300  # from here, the stiff phase stands as it would in void
FLOOR = 1e-6  # a diagonal entry below this share of the softest phase has the tolerance of one that large


def check_size(
    shape: Sequence[int], elastic: bool, device: Device, ranks: Ranks = ALONE, spacing: Any = None,
    extra: int = 0, fft: bool = False,
) -> None:  # fmt: skip
    """Refuse a grid that cannot fit, from its shape alone. `extra` counts more bytes a voxel on the host."""
    voxels, size = math.prod(shape), " x ".join(map(str, shape))
    if voxels > MOST_VOXELS:
        raise InputError(f"the image has {size} voxels, and the limit is {MOST_VOXELS:,}")
    order, edges = solver_order(shape), as_spacing(spacing, len(shape))
    grid = Grid.of([shape[axis] for axis in order], device, [edges[axis] for axis in order], ranks)
    host = device.on_cpu()
    sharing = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if ranks.size > 1 else 1
    needs = {device: solver_bytes(grid, Element(len(shape), elastic), fft)}
    needs[host] = sharing * max(HOST_BYTES * voxels, needs.get(host, 0) + 2 * voxels) + extra * voxels
    for place, needed in needs.items():
        if needed > (free := place.free_bytes()):
            raise InputError(
                f"{size} voxels need about {needed / 2**30:.1f} GiB on the {place.where.type.upper()}, and"
                f" {free / 2**30:.1f} GiB are free; crop or coarsen the image, or split it with torchrun"
            )


def _choice(name: str, given: Any, choices: Sequence[str]) -> str:
    if (text := str(given).strip().lower()) not in choices:
        raise InputError(f"unknown {name} {given!r}; choose {' or '.join(choices)}")
    return text


def as_plane(given: Any, element: Element) -> str:
    if given is None:
        return "strain"
    plane = _choice("plane", given, ("strain", "stress"))
    if element.dimension == 3:
        raise InputError(f"plane {plane} is for 2D cells, and this one is 3D")
    if not element.elastic:
        raise InputError(f"plane {plane} is for a stiffness, and this is a conductivity")
    return plane


def check_hooks(ranks: Ranks, **functions: Callable[..., object] | None) -> None:
    """Refuse now what would otherwise fail in mid-run."""
    if not isinstance(ranks, Ranks):
        raise InputError(f"ranks must be those that `join` returns; got {ranks!r}")
    for name, function in functions.items():
        if function is not None and not callable(function):
            raise InputError(f"{name} must be a function; got {function!r}")


def _check_options(tolerance: float, limit: int, method: str, ranks: Ranks) -> None:
    if not (isinstance(tolerance, numbers.Real) and 0 < tolerance < 1):
        raise InputError(f"the tolerance must lie between 0 and 1; got {tolerance!r}")
    if not (isinstance(limit, numbers.Integral) and limit >= 1):
        raise InputError(f"max_iterations must be a whole number, at least 1; got {limit!r}")
    if method == "fft" and ranks.size > 1:
        raise InputError("the fft preconditioner runs on one rank; choose auto or multigrid")


def _prefers_fft(cell: Cell) -> bool:
    """Multigrid slows down as a phase nears incompressibility, and the Green operator as the contrast grows.

    An FFT iteration costs about 1.5 of multigrid's, and the factor 4 is where their times crossed.
    """
    tensors = cell.tensors[:-1]
    if not (cell.element.elastic and cell.solid[:-1].all()):
        return False
    axial, shear = tensors[:, 0, 0], tensors[:, -1, -1]
    return bool((axial / shear).max() >= 4 * max(moduli.max() / moduli.min() for moduli in (axial, shear)))


def _build(cell: Cell, device: Device, ranks: Ranks, fft: bool) -> Solver:
    grid = Grid.of(cell.index.shape, device, cell.spacing, ranks)
    materials, scales = cell.mixture()
    reference = np.tensordot(list(cell.fractions.values()), cell.tensors[:-1], 1) / cell.unit if fft else None
    slender = not cell.solid[:-1].all() or cell.softest * SLENDER_CONTRAST < 1
    solver = Solver(grid, *materials, elastic=cell.element.elastic, reference=reference, slender=slender)
    tables = device.tensor(scales)
    for run in plane_runs(grid.slab, grid.shape):
        local = slice(run.start - grid.slab.start, run.stop - grid.slab.start)
        planes = torch.from_numpy(cell.index[run])
        index = device.tensor(planes, planes.dtype).view(-1).int()  # it travels in its own, small type
        for table, scale in zip(tables, solver.scale, strict=True):
            torch.index_select(table, 0, index, out=scale[local].view(-1))
    solver.set_scale()
    return solver


@known_keywords
def homogenize(
    labels: Any,
    phases: Mapping[Any, Any] | Iterable[str],
    *,
    spacing: Any = None,
    plane: str | None = None,
    tolerance: float = 1e-5,
    max_iterations: int = MOST_ITERATIONS,
    preconditioner: str = "auto",
    load: Any = None,
    device: Any = None,
    precision: str = "single",
    ranks: Ranks = ALONE,
    progress: Progress | None = None,
) -> Homogenized:
    """Homogenize `labels` [x, y(, z)], whose `phases` are "void", {"E": ..., "nu": ...} or {"k": ...}.

    `tolerance` is the relative error allowed in the tensor. With a `load`, which is a case such as "xx" or a
    macroscopic strain or gradient, the result holds the local `fields`. A solve that stalls in single
    precision is repeated in double. One that does not converge gives a `NotConverged` warning.
    """
    labels, materials, chosen = as_labels(labels), parse_phases(phases), choose_device(device, precision)
    edges = as_spacing(spacing, labels.ndim)
    method = _choice("preconditioner", preconditioner, ("auto", "multigrid", "fft"))
    element = Element(labels.ndim, are_elastic(materials))
    plane = as_plane(plane, element)
    macroscopic = None if load is None else as_load(load, element)
    check_hooks(ranks, progress=progress)
    _check_options(tolerance, max_iterations, method, ranks)
    extra = 0 if load is None else 4 * element.cases * chosen.dtype.itemsize
    chosen = place_cell(labels.shape, materials, chosen, ranks)
    check_size(labels.shape, element.elastic, chosen, ranks, edges, extra, method == "fft")
    timers = Timers(chosen.where)
    with timers("phases and paths"):
        cell = Cell(labels, materials, edges, plane)
        cell.drop_islands()
    fft = method == "fft" or (method == "auto" and ranks.size == 1 and _prefers_fft(cell))
    solver, outcome = _solve(cell, chosen, ranks, fft, (tolerance, max_iterations), timers, progress)
    with timers("tensor"):
        tensor = 0 * cell.resisted if solver is None else solver.tensor().cpu().numpy() * cell.unit
        tensor = (cell.resisted @ tensor @ cell.resisted)[np.ix_(cell.cases, cell.cases)]
    fields = {}
    if macroscopic is not None:
        with timers("local fields"):
            fields = local_fields(cell, solver, macroscopic)
    if not (converged := bool(outcome.converged.all())):
        cause = "allow more iterations" if max_iterations in outcome.iterations else "loosen the tolerance"
        cell.notes.append(f"The solve did not converge, so the diagonal is only an upper bound; {cause}.")
        warnings.warn(cell.notes[-1], NotConverged, stacklevel=3)
    settings = {
        "shape": list(labels.shape), "spacing": list(edges), "plane": plane, "tolerance": float(tolerance),
        "max_iterations": int(max_iterations), "preconditioner": "fft" if fft else "multigrid",
        "precision": (solver.grid.device if solver else chosen).precision, "device": str(chosen),
        "ranks": ranks.size, "load": None if macroscopic is None else macroscopic.tolist(),
    }  # fmt: skip
    return Homogenized(
        (tensor + tensor.T) / 2, converged, outcome.iterations[cell.cases], outcome.error[cell.cases],
        materials, cell.fractions, settings, cell.notes, timers.seconds(), fields,
    )  # fmt: skip


def _solve(
    cell: Cell, device: Device, ranks: Ranks, fft: bool, stop: tuple[float, int], timers: Timers,
    progress: Progress | None,
) -> tuple[Solver | None, Outcome]:  # fmt: skip
    """Solve the cases that something resists. Without any, there is no solver."""
    cases, (tolerance, limit), count = np.flatnonzero(cell.resisted.any(1)), stop, cell.element.cases
    outcome = Outcome(np.zeros(count, int), np.zeros(count), np.ones(count, bool))
    if not len(cases):
        return None, outcome
    with timers("set-up"):
        solver = _build(cell, device, ranks, fft)
    with timers("solve"):
        floor, single = FLOOR * cell.softest, device.precision == "single"
        found = solver.solve(tolerance, cases, floor=floor, limit=limit, impatient=single, progress=progress)
    for whole, part in zip(outcome, found, strict=True):
        whole[cases] = part
    if not single or (found.converged | (found.iterations >= limit)).all():
        return solver, outcome
    del solver
    cell.notes.append("Single precision could not reach the tolerance, so the solve was repeated in double.")
    double = replace(device, dtype=torch.float64)
    check_size(cell.index.shape, cell.element.elastic, double, ranks, cell.spacing, fft=fft)
    return _solve(cell, double, ranks, fft, stop, timers, progress)
