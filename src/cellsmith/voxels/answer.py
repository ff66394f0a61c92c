"""What the solves on one grid say of the material, in the user's order of axes and the phases' units."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cellsmith.core.device import Device
from cellsmith.core.ranks import Ranks
from cellsmith.core.timers import Timers
from cellsmith.voxels.boundary import Boundary
from cellsmith.voxels.cell import LabelledCell
from cellsmith.voxels.contacts import find_paths
from cellsmith.voxels.effective import effective_tensor
from cellsmith.voxels.expansion import thermal_expansion
from cellsmith.voxels.fields import local_fields
from cellsmith.voxels.physics.material import Material
from cellsmith.voxels.physics.physics import Physics
from cellsmith.voxels.result import HomogenizeSettings
from cellsmith.voxels.solver.cg import Convergence
from cellsmith.voxels.solver.solver import Progress, Solver
from cellsmith.voxels.solving import solve_cell
from cellsmith.voxels.specimens import VoxelImage


class Answer(NamedTuple):
    tensor: np.ndarray
    higher: np.ndarray  # the part of each diagonal entry that is in the elements' higher modes
    blur: float  # see `LabelledCell`
    has_void: bool
    on_contacts: np.ndarray  # the part of the tensor that may rest on contacts at edges or corners
    expansion: np.ndarray | None  # [axis, axis], with NaN where nothing holds the cell together
    convergence: Convergence
    fields: dict[str, np.ndarray]
    fractions: dict[int, float]
    notes: list[str]
    preconditioner: str
    device: Device


def _higher_energies(cell: LabelledCell, solver: Solver | None) -> np.ndarray:
    """Of the tensor that the solver made last."""
    if solver is None:
        return np.zeros(cell.physics.cases)
    higher = solver.energies.higher_part().cpu().numpy()
    return np.diag(cell.resisted @ higher @ cell.resisted).clip(0) * cell.unit


@dataclass(frozen=True)
class Question:
    """All that stays the same from grid to grid."""

    phases: dict[int, Material]
    physics: Physics
    settings: HomogenizeSettings
    boundary: Boundary
    notes: list[str]  # on how it was chosen
    device: Device
    ranks: Ranks
    timers: Timers

    def answer(self, image: VoxelImage, load: tuple[float, ...] | None, progress: Progress | None) -> Answer:
        """With the local fields under a `load`. The solver's memory is free again afterwards."""
        settings = self.settings
        with self.timers("phases and paths"):
            cell = LabelledCell(image, self.phases, settings.spacing, settings.plane, self.boundary)
            contacts = find_paths(cell, settings.sharp)
        solved = solve_cell(cell, settings, self.device, self.ranks, self.timers, progress)
        with self.timers("tensor"):
            tensor = effective_tensor(cell, solved.solver)
            higher = _higher_energies(cell, solved.solver)
        expansion = None
        if cell.expands:
            with self.timers("expansion"):
                strain = thermal_expansion(cell, solved.solver, settings)
                expansion = cell.physics.as_matrix(strain[cell.cases])
        fields = {}
        if load is not None:
            with self.timers("local fields"):
                fields = local_fields(cell, solved.solver, np.array(load))
        users = np.ix_(cell.cases, cell.cases)
        return Answer(
            tensor=tensor[users],
            higher=higher[cell.cases],
            blur=cell.blur,
            has_void=cell.has_void,
            on_contacts=contacts.carried(tensor)[users],
            expansion=expansion,
            convergence=Convergence(*(part[cell.cases] for part in solved.convergence)),
            fields=fields,
            fractions=cell.fractions,
            notes=cell.notes,
            preconditioner=solved.preconditioner,
            device=solved.device,
        )
