"""The memory of a descent on one grid, at its peak: the solvers, the Jacobian and the optimizer."""

import math

import torch

from cellsmith.core.kernels.halves import HALF
from cellsmith.topology.problem.problem import Formulation
from cellsmith.voxels.solver.cg import WorkFields
from cellsmith.voxels.solver.grid import Grid
from cellsmith.voxels.solver.solver import slots_for, solver_bytes

# Fields in float64.
USUAL_FIELDS = 6  # the variable, its filtered copy, the start, passing ones, and what coarser stages left
ELEMENT_FIELDS = 2  # more, for the interface energy of a density on voxels
NEWTON_FIELDS = 8  # more, for its vectors and its Hessian products
# Fields in the solver's precision.
KEPT_FIELDS = 3  # the model's point and last step, and the solid fraction's slope
SCRATCH_FIELDS = 15  # as far as CG has them, they cost nothing


def descent_bytes(grid: Grid, formulation: Formulation, newton: bool) -> int:
    physics = formulation.physics
    item = grid.device.dtype.itemsize
    entry = HALF.itemsize if formulation.halves_on(grid) else item
    jacobian = math.comb(physics.cases + 1, 2) * entry + item
    realization = solver_bytes(grid, physics) + jacobian * grid.size
    vector = slots_for(grid, physics) * physics.components
    doubles = USUAL_FIELDS
    singles = KEPT_FIELDS + max(SCRATCH_FIELDS - len(WorkFields._fields) * vector, 0)
    if formulation.interface and not formulation.nodal:
        doubles += ELEMENT_FIELDS
    if newton:
        doubles += NEWTON_FIELDS
        singles += 2 * vector  # the loads of a Hessian product, and their solution
    shared = doubles * torch.float64.itemsize + singles * item
    return len(formulation.realizations) * realization + shared * grid.size
