"""A solver for an image whose voxels each name a row of a table of tensors."""

import numpy as np
import torch
from torch import Tensor

from cellsmith.voxels.labels import plane_runs
from cellsmith.voxels.physics.mixture import material_field, mix_isotropic
from cellsmith.voxels.physics.physics import Physics
from cellsmith.voxels.solver.grid import Grid
from cellsmith.voxels.solver.solver import Solver


def _fill(grid: Grid, rows: np.ndarray, fields: list[Tensor], tables: list[np.ndarray]) -> None:
    """Give each field its table's value for the row of each of this rank's voxels."""
    device = grid.device
    values = [device.tensor(table, field.dtype) for table, field in zip(tables, fields, strict=True)]
    for run in plane_runs(grid.slab, grid.shape):
        local = slice(run.start - grid.slab.start, run.stop - grid.slab.start)
        planes = torch.from_numpy(rows[run])
        index = device.tensor(planes, planes.dtype).view(-1).int()  # it travels in its own, small type
        for table, field in zip(values, fields, strict=True):
            torch.index_select(table, 0, index, out=field[local].view(-1))


def filled_solver(
    grid: Grid,
    physics: Physics,
    tensors: np.ndarray,
    rows: np.ndarray,
    *,
    hybrid: bool,
    reference: np.ndarray | None = None,
    slender: bool = False,
) -> Solver:
    """`rows` covers the whole grid. Indexed materials are preconditioned as if they were isotropic."""
    field = material_field(physics, tensors, hybrid)
    stand_in = None if field.picks is None else mix_isotropic(physics.isotropic_means(tensors))
    solver = Solver(
        grid,
        physics,
        field.materials,
        hybrid=hybrid,
        stand_ins=None if stand_in is None else stand_in.materials,
        reference=reference,
        slender=slender,
    )
    fields = [*solver.scale]
    tables = [*field.scales]
    if stand_in is not None:
        fields += [solver.operator.material, *solver.mixed.scale]
        tables += [field.picks, *stand_in.scales]
    _fill(grid, rows, fields, tables)
    solver.set_scale()
    return solver
