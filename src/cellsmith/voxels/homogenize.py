"""The effective stiffness or conductivity of a periodic, labelled image."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from cellsmith.core.defaults import PRECISION
from cellsmith.core.device import Device, choose_device
from cellsmith.core.errors import InputError, NotConverged
from cellsmith.core.keywords import known_keywords
from cellsmith.core.memory import check_fits, ranks_on_host
from cellsmith.core.options import as_choice, as_positive, as_whole_number, check_function
from cellsmith.core.ranks import Ranks
from cellsmith.core.timers import Timers
from cellsmith.voxels import defaults
from cellsmith.voxels.cell import LabelledCell, as_labels, as_spacing, solver_order
from cellsmith.voxels.fields import as_load, local_fields
from cellsmith.voxels.labels import plane_runs
from cellsmith.voxels.physics.mixture import mix_isotropic
from cellsmith.voxels.physics.phases import GivenPhases, Material, parse_phases
from cellsmith.voxels.physics.physics import Physics, physics_of
from cellsmith.voxels.result import Homogenized, HomogenizeSettings
from cellsmith.voxels.solver.cg import Convergence
from cellsmith.voxels.solver.grid import ALONE, Grid
from cellsmith.voxels.solver.solver import Progress, Solver, solver_bytes
from cellsmith.voxels.trial import place_cell

PRECONDITIONERS = ("auto", "multigrid", "fft")
PLANES = ("strain", "stress")
MOST_VOXELS = 2**33
HOST_BYTES = 16  # a voxel of the whole image, while labels are counted and pieces found
KEPT_BYTES = 2  # and while the solver runs
LOCAL_FIELD_COPIES = 4  # the strain and the stress, in the solver's order and in the user's
SLENDER_CONTRAST = 300  # from here, the stiff phase stands as it would in void
FFT_CROSSOVER = 4  # C11 / G over the contrast, where the two preconditioners took the same time
FLOOR = 1e-6  # a diagonal entry below this share of the softest phase has the tolerance of one that large


def check_size(
    shape: Sequence[int],
    physics: Physics,
    device: Device,
    ranks: Ranks = ALONE,
    *,
    spacing: Sequence[float] | None = None,
    fields: bool = False,
    fft: bool = False,
) -> None:
    """Refuse a grid that cannot fit, from its shape alone, with or without local `fields`."""
    voxels = math.prod(shape)
    size = " x ".join(map(str, shape))
    if voxels > MOST_VOXELS:
        raise InputError(f"the image has {size} voxels, and the limit is {MOST_VOXELS:,}")
    order = solver_order(shape)
    edges = as_spacing(spacing, len(shape))
    grid = Grid.of([shape[axis] for axis in order], device, [edges[axis] for axis in order], ranks)
    host = device.on_cpu()
    needs = {device: solver_bytes(grid, physics, fft)}
    of_one_rank = max(HOST_BYTES * voxels, needs.get(host, 0) + KEPT_BYTES * voxels)
    needs[host] = ranks_on_host(ranks.size) * of_one_rank
    if fields:
        needs[host] += LOCAL_FIELD_COPIES * physics.cases * device.dtype.itemsize * voxels
    remedy = "crop or coarsen the image, or split it with torchrun"
    for place, needed in needs.items():
        check_fits(f"{size} voxels", needed, place.free_bytes(), remedy, place.where.type)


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


def _prefers_fft(cell: LabelledCell) -> bool:
    """Multigrid slows down as a phase nears incompressibility, and the Green operator as the contrast grows.

    A conductor has C11 / G = 1 here, and so never does.
    """
    if cell.has_void:
        return False
    axial = cell.tensors[:-1, 0, 0]
    shear = cell.tensors[:-1, -1, -1]
    contrast = max(axial.max() / axial.min(), shear.max() / shear.min())
    return bool((axial / shear).max() >= FFT_CROSSOVER * contrast)


class _Solved(NamedTuple):
    solver: Solver | None  # there is none where nothing resists any load
    convergence: Convergence  # of every case, in the solver's order
    device: Device


@dataclass(frozen=True)
class _CellSolve:
    """How one cell is solved."""

    cell: LabelledCell
    settings: HomogenizeSettings
    ranks: Ranks
    timers: Timers
    progress: Progress | None

    @property
    def fft(self) -> bool:
        return self.settings.preconditioner == "fft"

    def _build(self, device: Device) -> Solver:
        cell = self.cell
        grid = Grid.of(cell.index.shape, device, cell.spacing, self.ranks, cell.boundary)
        field = mix_isotropic(cell.tensors, cell.unit)
        reference = None
        if self.fft:
            reference = np.tensordot(list(cell.fractions.values()), cell.tensors[:-1], 1) / cell.unit
        slender = cell.has_void or cell.softest * SLENDER_CONTRAST < 1
        solver = Solver(grid, cell.physics, field.materials, reference=reference, slender=slender)
        tables = device.tensor(field.scales)
        for run in plane_runs(grid.slab, grid.shape):
            local = slice(run.start - grid.slab.start, run.stop - grid.slab.start)
            planes = torch.from_numpy(cell.index[run])
            index = device.tensor(planes, planes.dtype).view(-1).int()  # it travels in its own, small type
            for table, scale in zip(tables, solver.scale, strict=True):
                torch.index_select(table, 0, index, out=scale[local].view(-1))
        solver.set_scale()
        return solver

    def _attempt(self, device: Device) -> _Solved:
        """Solve the cases that something resists."""
        count = self.cell.physics.cases
        convergence = Convergence(np.zeros(count, int), np.zeros(count), np.ones(count, bool))
        cases = np.flatnonzero(self.cell.resisted.any(1))
        if not len(cases):
            return _Solved(None, convergence, device)
        with self.timers("set-up"):
            solver = self._build(device)
        with self.timers("solve"):
            found = solver.solve(
                self.settings.tolerance,
                cases,
                floor=FLOOR * self.cell.softest,
                limit=self.settings.max_iterations,
                impatient=device.precision == "single",
                progress=self.progress,
            )
        for whole, part in zip(convergence, found, strict=True):
            whole[cases] = part
        return _Solved(solver, convergence, device)

    def run(self, device: Device) -> _Solved:
        """In the device's precision and, if single precision stalls, again in double."""
        solved = self._attempt(device)
        stalled = ~solved.convergence.converged & (
            solved.convergence.iterations < self.settings.max_iterations
        )
        if device.precision != "single" or not stalled.any():
            return solved
        del solved  # its memory is needed
        cell = self.cell
        cell.notes.append(
            "Single precision could not reach the tolerance, so the solve was repeated in double."
        )
        double = replace(device, dtype=torch.float64)
        check_size(cell.index.shape, cell.physics, double, self.ranks, spacing=cell.spacing, fft=self.fft)
        return self._attempt(double)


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
    image = as_labels(labels)
    materials = parse_phases(phases)
    physics = physics_of(materials.values(), image.ndim)
    chosen = choose_device(device, precision)
    check_hooks(ranks, progress=progress)
    asked = HomogenizeSettings(
        shape=image.shape,
        spacing=as_spacing(spacing, image.ndim),
        plane=as_plane(plane, physics),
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
    method = asked.preconditioner
    if method == "auto":
        method = "fft" if ranks.size == 1 and _prefers_fft(cell) else "multigrid"
    settings = replace(asked, preconditioner=method, device=str(device))
    solver, convergence, device = _CellSolve(cell, settings, ranks, timers, progress).run(device)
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
        settings=replace(settings, precision=device.precision),
        notes=cell.notes,
        seconds=timers.seconds(),
        fields=fields,
    )
