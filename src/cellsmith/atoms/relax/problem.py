"""Relaxation as a minimization: the enthalpy H = E + p V of each slot, as a function of one vector.

A point's atom rows are positions u in the first cell, r = u F^T, and its cell rows give F (see `cell`).
Constraints project gradients and moves, so an optimizer sees a free problem.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from ase.data import covalent_radii
from torch import Tensor

from cellsmith.atoms.driver.entries import Entry
from cellsmith.atoms.driver.results import volumes
from cellsmith.atoms.driver.state import Values
from cellsmith.atoms.space import cell
from cellsmith.atoms.space.constraints import Constraints
from cellsmith.atoms.space.freedom import Freedom
from cellsmith.atoms.space.projector import Projector
from cellsmith.atoms.space.vectors import Vectors, assign
from cellsmith.core.kernels.launch import blocks

NO_STRAIN = np.zeros((9, 9))


class Posed(NamedTuple):
    """One structure's problem, as the host prepares it."""

    constraints: Constraints | None
    freedom: Freedom
    filled: float  # the volume of its covalent spheres; zero unless it is periodic in three directions


class Problem:
    """`pressure` is in eV/A^3. The cell's coordinates are ASE's `frechet` ones, or else its unit ones."""

    def __init__(
        self, vectors: Vectors, *, pressure: float, frechet: bool, tests_filter_forces: bool
    ) -> None:
        self.vectors = vectors
        self.batch = vectors.batch
        self.pressure = pressure

        state = vectors.state
        self.point = vectors.declare("point")
        self._first = cell.Frame(state.by_slot("first_cell", 3, 3), state.by_slot("first_lattice", 3, 3))
        self._first_volume = state.by_slot("first_volume")
        self.radii = state.by_atom("covalent_radius")
        self.filled = state.by_slot("filled")
        self.projector = Projector(self.batch, state)

        self.cells = cell.Cells(
            coordinates=vectors.cells(self.point),
            sizes=self.batch.size,
            strains=state.by_slot("strains", 9, 9),
            deformation=vectors.scalars(3, 3),
            growth=vectors.scalars(),
            volume=vectors.scalars(),
            slots=self.batch.slots,
        )
        self.value = vectors.scalars()
        self.gradient = vectors.zeros()
        self.residual = vectors.scalars()
        self._imbalance = vectors.zeros()  # minus the forces that are left, and the virial over the atoms
        self._uphill = vectors.atoms(self._imbalance)
        self._deform = self._bind_deform(frechet)
        self._pull_back = self._bind_pull_back(frechet)
        self._carry_point = self._bind_carry(self.batch.positions, self.point, back=False)
        self._carry_uphill = self._bind_carry(self.gradient, self._uphill, back=True)
        tested = self.gradient if tests_filter_forces else self._imbalance
        self._measure_residual = vectors.bind_longest(self.residual, tested)

    def _bind_deform(self, frechet: bool) -> Callable[[], None]:
        batch = self.batch
        programs = blocks(batch.slots, batch.device.lanes)
        now = cell.Frame(batch.cell, batch.lattice)
        return cell.deform.bind(
            programs, self.cells, now, self._first, self._first_volume, frechet=frechet, threaded=None
        )

    def _bind_pull_back(self, frechet: bool) -> Callable[[], None]:
        batch = self.batch
        vectors = self.vectors
        programs = blocks(batch.slots, batch.device.lanes)
        enthalpy = cell.Enthalpy(self.value, vectors.cells(self.gradient), vectors.cells(self._imbalance))
        response = cell.Response(batch.energy, batch.virial, batch.strained)
        return cell.pull_back.bind(
            programs, enthalpy, response, self.cells, self.pressure, frechet=frechet, threaded=None
        )

    def _bind_carry(self, out: Tensor, v: Tensor, back: bool) -> Callable[[], None]:
        batch = self.batch
        programs = blocks(batch.atoms, batch.device.lanes)
        deformation = self.cells.deformation
        return cell.carry.bind(
            programs, out, v, deformation, batch.slot, batch.atoms, back=back, threaded=None
        )

    def start(self, entries: Sequence[Entry[Posed]], geometry: Values) -> Values:
        posed = [entry.preparation for entry in entries]
        strains = [each.freedom.strains for each in posed]
        return {
            "point": geometry["positions"],
            "point.cell": np.zeros_like(geometry["cell"]),
            "first_cell": geometry["cell"],
            "first_lattice": geometry["lattice"],
            "first_volume": volumes(geometry["cell"]),
            "covalent_radius": covalent_radii[geometry["numbers"]],
            "filled": np.array([each.filled for each in posed]),
            "strained": np.array([allowed is not None for allowed in strains]),
            "strains": np.array([NO_STRAIN if allowed is None else allowed for allowed in strains]),
            **self.projector.start([each.constraints for each in posed], [entry.size for entry in entries]),
        }

    def place(self) -> None:
        """Set the batch's geometry from the point."""
        self._deform()
        self._carry_point()

    def differentiate(self) -> None:
        """From the batch's results, set the value, the gradient, and the residual that fmax is tested on."""
        self._pull_back()
        self._differentiate_atoms()
        self._measure_residual()

    def _differentiate_atoms(self) -> None:
        """Set the atoms' rows of the gradient and of the imbalance.

        A constraint in Cartesian axes acts on the forces as they are. One along the cell's vectors acts only
        in the first cell, where those vectors stand still.
        """
        projector = self.projector
        uphill = torch.neg(self.batch.forces, out=self._uphill)
        if not projector.is_needed:
            self._carry_uphill()
            return
        assign(uphill, ~projector.in_cell, projector.of_forces(uphill))
        self._carry_uphill()
        gradient = self.vectors.atoms(self.gradient)
        gradient.copy_(projector.of_forces(gradient))
        assign(uphill, projector.in_cell, gradient)

    def move(self, step: Tensor, moving: Tensor) -> None:
        vectors = self.vectors
        if self.projector.is_needed:
            step = vectors.join(self.projector.of_moves(vectors.atoms(step)), vectors.cells(step))
        vectors.add(self.point, step, moving)
