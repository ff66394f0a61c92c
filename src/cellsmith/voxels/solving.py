"""The solves of one cell on one grid: their memory, their preconditioner and their precision."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from cellsmith.core.device import Device
from cellsmith.core.errors import InputError
from cellsmith.core.memory import check_fits, ranks_on_host
from cellsmith.core.ranks import Ranks
from cellsmith.core.timers import Timers
from cellsmith.voxels.boundary import PERIODIC, Boundary
from cellsmith.voxels.cell import LabelledCell, as_spacing, solver_order
from cellsmith.voxels.physics.physics import Physics
from cellsmith.voxels.result import HomogenizeSettings
from cellsmith.voxels.solver.cg import Convergence
from cellsmith.voxels.solver.filling import filled_solver
from cellsmith.voxels.solver.grid import ALONE, Grid
from cellsmith.voxels.solver.multigrid import lump_bytes
from cellsmith.voxels.solver.solver import Progress, Solver, solver_bytes

MOST_VOXELS = 2**33
HOST_BYTES = 16  # a voxel of the whole image, while labels are counted and pieces found
KEPT_BYTES = 2  # and while the solver runs
THERMAL_FIELDS = 2  # the load and the solution of the solve for the expansion
LOCAL_FIELD_COPIES = 4  # the strain and the stress, in the solver's order and in the user's
SLENDER_CONTRAST = 300  # from here, the stiff phase stands as it would in void
FFT_CROSSOVER = 4  # C11 / G over the contrast, where the two preconditioners took the same time
SLOW_MULTIGRID = 550  # C11 / G from which multigrid takes about 100 iterations
RUBBER_CROSSOVER = 0.4  # from there on, the crossover; with a contrast of 1000 it lay between 0.4 and 0.6
RUBBER = 8  # C11 / G of a phase that counts as nearly incompressible: from nu = 0.43 on
SOFTER = 3  # the estimate of the error has about this much to spare
SAME_STRESS = 1e-3  # of the softest phase; a smaller difference leaves a first guess within the tolerance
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
    expands: bool = False,
    boundary: Boundary = PERIODIC,
) -> None:
    """Refuse a grid that cannot fit, from its shape alone, with or without local `fields`."""
    voxels = math.prod(shape)
    size = " x ".join(map(str, shape))
    if voxels > MOST_VOXELS:
        raise InputError(f"the image has {size} voxels, and the limit is {MOST_VOXELS:,}")
    order = solver_order(shape)
    edges = as_spacing(spacing, len(shape))
    grid = Grid.of([shape[axis] for axis in order], device, [edges[axis] for axis in order], ranks, boundary)
    host = device.on_cpu()
    needs = {device: solver_bytes(grid, physics, fft)}
    if expands:
        needs[device] += THERMAL_FIELDS * physics.components * grid.size * device.dtype.itemsize
    beside_solver = KEPT_BYTES * voxels + (0 if fft else lump_bytes(grid))
    of_one_rank = max(HOST_BYTES * voxels, needs.get(host, 0) + beside_solver)
    needs[host] = ranks_on_host(ranks.size) * of_one_rank
    if fields:
        needs[host] += LOCAL_FIELD_COPIES * physics.cases * device.dtype.itemsize * voxels
    remedy = "crop or coarsen the image, or split it with torchrun"
    for place, needed in needs.items():
        check_fits(f"{size} voxels", needed, place.free_bytes(), remedy, place.where.type)


def _prefers_fft(cell: LabelledCell) -> bool:
    """Multigrid slows down as a phase nears incompressibility, and the Green operator as the contrast grows.

    A conductor has C11 / G = 1 here, and so never does.
    """
    if cell.has_void:
        return False
    means = cell.physics.isotropic_means(cell.tensors[:-1])
    axial = means[:, 0, 0]
    shear = means[:, -1, -1]
    contrast = max(axial.max() / axial.min(), shear.max() / shear.min())
    ratio = (axial / shear).max()
    return bool(ratio >= min(FFT_CROSSOVER * contrast, max(SLOW_MULTIGRID, RUBBER_CROSSOVER * contrast)))


def _has_rubber(cell: LabelledCell) -> bool:
    solids = cell.physics.isotropic_means(cell.tensors[cell.solid])
    return bool((solids[:, 0, 0] > RUBBER * solids[:, -1, -1]).any())


def _takes_pressure_evenly(cell: LabelledCell) -> bool:
    """Whether an equal stretch along all axes causes one stress in all phases, as it does in cubic grains."""
    d = cell.physics.dimension
    if cell.has_void or cell.physics.components == 1:
        return False
    stresses = cell.tensors[:-1, :d].sum(1)
    return bool(np.ptp(stresses, axis=0).max() <= SAME_STRESS * cell.softest * cell.unit)


class Solved(NamedTuple):
    solver: Solver | None  # there is none where nothing resists any load
    convergence: Convergence  # of every case, in the solver's order
    device: Device
    preconditioner: str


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
        tensors = cell.tensors / cell.unit
        return filled_solver(
            grid,
            cell.physics,
            tensors,
            cell.boundary.padded(cell.index, len(tensors) - 1),
            hybrid=self.settings.element == "hybrid",
            reference=np.tensordot(cell.shares, tensors[:-1], 1) if self.fft else None,
            slender=cell.has_void or cell.softest * SLENDER_CONTRAST < 1,
        )

    def _solve(
        self,
        solver: Solver,
        cases: np.ndarray,
        limit: int,
        strains: np.ndarray | None = None,
        energy: float = 0.0,
    ) -> Convergence:
        return solver.solve(
            self.settings.tolerance,
            cases,
            strains=strains,
            floor=FLOOR * self.cell.softest,
            energy=energy,
            limit=limit,
            impatient=solver.grid.device.precision == "single",
            progress=self.progress if strains is None else None,
        )

    def _solve_cases(self, solver: Solver, cases: np.ndarray) -> Convergence:
        """Where a pressure causes no fluctuation, the last stretch starts from minus the sum of the others.

        That saves nothing if the cases run side by side.
        """
        cell = self.cell
        limit = self.settings.max_iterations
        if solver.operator.slots > 1 or not _takes_pressure_evenly(cell):
            return self._solve(solver, cases, limit)
        last = cell.physics.dimension - 1
        others = self._solve(solver, np.delete(cases, last), limit)
        for stretch in solver.u[:last]:
            solver.u[last] -= stretch
        voigt = cell.shares @ cell.tensors[:-1, last, last] / cell.unit
        rest = self._solve(solver, cases[[last]], limit, np.eye(len(cases)), float(voigt))
        return Convergence(*(np.insert(most, last, one) for most, one in zip(others, rest, strict=True)))

    def _solve_soft_stretches(self, solver: Solver, cases: np.ndarray, found: Convergence) -> None:
        """In rubber, an error that is small beside C11 can be large beside C11 - C12.

        So the stretches are made orthogonal in energy, and those that become much softer are solved further.
        """
        stretches = cases[cases < solver.grid.dimension]  # they come first, also in `found`
        block = np.ix_(stretches, stretches)
        normal = solver.tensor().cpu().numpy()[block] + FLOOR * self.cell.softest * np.eye(len(stretches))
        lower = np.linalg.cholesky(normal)
        energies = lower.diagonal() ** 2
        soft = np.flatnonzero(normal.diagonal() > SOFTER * energies)
        left = self.settings.max_iterations - int(found.iterations[soft].max(initial=0))
        found.converged[soft] = False
        if not (len(soft) and left):
            return
        parts = np.eye(solver.physics.cases)  # of each unit strain
        parts[block] = lower / lower.diagonal()
        strains = np.linalg.inv(parts)
        solver.combine(strains)
        further = self._solve(solver, stretches[soft], left, strains, float(energies[soft].max()))
        solver.combine(parts)
        found.iterations[soft] += further.iterations
        found.error[soft] = further.error
        found.converged[soft] = further.converged

    def _attempt(self, device: Device) -> Solved:
        """Solve the cases that something resists."""
        count = self.cell.physics.cases
        convergence = Convergence(np.zeros(count, int), np.zeros(count), np.ones(count, bool))
        cases = np.flatnonzero(self.cell.resisted.any(1))
        if not len(cases):
            return Solved(None, convergence, device, self.settings.preconditioner)
        with self.timers("set-up"):
            solver = self._build(device)
        with self.timers("solve"):
            found = self._solve_cases(solver, cases)
            if found.converged.all() and _has_rubber(self.cell):
                self._solve_soft_stretches(solver, cases, found)
        for whole, part in zip(convergence, found, strict=True):
            whole[cases] = part
        return Solved(solver, convergence, device, self.settings.preconditioner)

    def run(self, device: Device) -> Solved:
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
        check_size(
            cell.index.shape,
            cell.physics,
            double,
            self.ranks,
            spacing=cell.spacing,
            fft=self.fft,
            boundary=cell.boundary,
        )
        return self._attempt(double)


def solve_cell(
    cell: LabelledCell,
    settings: HomogenizeSettings,
    device: Device,
    ranks: Ranks,
    timers: Timers,
    progress: Progress | None,
) -> Solved:
    """Solve every case that something resists."""
    if settings.preconditioner == "auto":
        method = "fft" if ranks.size == 1 and _prefers_fft(cell) else "multigrid"
        settings = replace(settings, preconditioner=method)
    return _CellSolve(cell, settings, ranks, timers, progress).run(device)
