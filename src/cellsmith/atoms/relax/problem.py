"""Relaxation as a minimization: the enthalpy H = E + p V of each slot, as a function of one vector.

A point's atom rows are positions u in the first cell, r = u F^T, and its cell rows give F (see `cell`).
Constraints project gradients and moves, so an optimizer sees a free problem.
"""

import numpy as np
import torch
from ase.data import covalent_radii
from ase.units import GPa
from torch import Tensor

from cellsmith.atoms.driver.entries import Entry
from cellsmith.atoms.driver.results import volumes
from cellsmith.atoms.driver.rows import row_numbers
from cellsmith.atoms.relax.settings import Settings
from cellsmith.atoms.space import cell
from cellsmith.atoms.space.constraints import unconstrained
from cellsmith.atoms.space.vectors import Vectors
from cellsmith.core.kernels.launch import blocks, kernel
from cellsmith.potentials.batch import Batch, Status

NO_STRAIN = np.zeros((9, 9))


def _product(matrices: Tensor, vectors: Tensor) -> Tensor:
    """Not bmm, whose rounding depends on the size of the batch."""
    return (matrices * vectors[:, None, :]).sum(-1)


class Problem:
    def __init__(self, batch: Batch, settings: Settings) -> None:
        self.batch, self.settings, self.vectors = batch, settings, Vectors(batch)
        numbers, f64 = self.vectors.numbers, torch.float64
        self.point, self.gradient = self.vectors.zeros(), self.vectors.zeros()
        self.first_cell, self.first_lattice, self.deformation = (numbers(3, 3) for _ in range(3))
        self.first_volume, self.volume, self.growth, self.value, self.residual = (numbers() for _ in range(5))
        self.strains = numbers(9, 9)
        self.radii = batch.device.zeros(batch.atoms, dtype=f64)  # covalent
        self.filled = numbers()  # the volume of the covalent spheres
        self.constrained = False  # until a structure has constraints, a step skips their arithmetic
        self.free = torch.diag_embed(batch.device.zeros(batch.atoms, 3, dtype=f64) + 1)
        self.basis = self.free.clone()
        self.orbit = torch.arange(batch.atoms, device=batch.device.where)
        self.shifts, self.shares = torch.zeros_like(self.free), torch.zeros_like(self.free)
        self.in_cell = batch.device.zeros(batch.atoms, 1, dtype=torch.bool)
        self._imbalance = (
            self.vectors.zeros()
        )  # minus the forces that are left, and the virial over the atoms
        self.cells = cell.Cells(
            coordinates=self.vectors.cells(self.point),
            sizes=batch.size,
            strains=self.strains,
            deformation=self.deformation,
            growth=self.growth,
            volume=self.volume,
            slots=batch.slots,
        )

    def admit(self, entries: list[Entry], slots: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> None:
        """Start structures in free slots and rows."""
        b, upload = self.batch, self.batch.device.tensor
        structures = [entry.start for entry in entries]
        cells = np.array([atoms.cell.array for atoms in structures])
        numbers = np.concatenate([atoms.arrays["numbers"] for atoms in structures])
        strains = [entry.freedom.strains for entry in entries]
        by_slot = [
            (self.filled, [entry.filled for entry in entries]),
            (b.start, starts),
            (b.size, sizes),
            (b.status, np.full(len(slots), Status.RUNNING.value)),
            (b.strained, [strain is not None for strain in strains]),
            (self.first_cell, cells),
            (self.first_volume, volumes(cells)),
            (self.first_lattice, [entry.lattice for entry in entries]),
            (self.strains, [NO_STRAIN if strain is None else strain for strain in strains]),
            (self.vectors.cells(self.point), np.zeros_like(cells)),
        ]
        by_row = [
            (b.numbers, numbers),
            (self.radii, covalent_radii[numbers]),
            (self.point, np.concatenate([atoms.arrays["positions"] for atoms in structures])),
        ]
        self.constrained |= any(entry.constraints for entry in entries)
        if self.constrained:
            held = [entry.constraints or unconstrained(entry.size) for entry in entries]
            for name in ("free", "basis", "shifts", "shares", "in_cell"):
                by_row.append((getattr(self, name), np.concatenate([getattr(c, name) for c in held])))
            by_row.append((self.orbit, np.concatenate([c.orbit for c in held]) + np.repeat(starts, sizes)))
        for places, columns in ((slots, by_slot), (row_numbers(starts, sizes), by_row)):
            index = upload(places, torch.int64)
            for target, values in columns:
                target.index_copy_(0, index, upload(np.asarray(values), target.dtype))
        b.sources.update(zip(slots.tolist(), structures, strict=True))

    def _launch(self, each_cell: kernel, *args: object) -> None:
        b = self.batch
        each_cell(blocks(b.slots, b.device.lanes), *args, frechet=self.settings.cell_filter == "frechet")

    def _carry(self, out: Tensor, v: Tensor, back: bool) -> Tensor:
        b = self.batch
        cell.carry(blocks(b.atoms, b.device.lanes), out, v, self.deformation, b.slot, b.atoms, back=back)
        return out

    def place(self) -> None:
        """Set the batch's geometry from the point."""
        b = self.batch
        first = cell.Shape(self.first_cell, self.first_lattice)
        self._launch(cell.deform, self.cells, cell.Shape(b.cell, b.lattice), first, self.first_volume)
        self._carry(b.positions, self.point, back=False)

    def differentiate(self) -> None:
        """From the batch's results, set the value, the gradient, and the residual that fmax is tested on."""
        b, vectors = self.batch, self.vectors
        enthalpy = cell.Enthalpy(self.value, vectors.cells(self.gradient), vectors.cells(self._imbalance))
        response = cell.Response(b.energy, b.virial, b.strained)
        self._launch(cell.pull_back, enthalpy, response, self.cells, float(self.settings.pressure_gpa * GPa))
        self._differentiate_atoms()
        self.residual.copy_(vectors.longest(self.gradient if self.settings.follows_ase else self._imbalance))

    def _differentiate_atoms(self) -> None:
        """Set the atoms' rows of the gradient and of the imbalance.

        A constraint in Cartesian axes acts on the forces as they are. One along the cell's vectors acts only
        in the first cell, where those vectors stand still.
        """
        gradient = self.vectors.atoms(self.gradient)
        uphill = torch.neg(self.batch.forces, out=self.vectors.atoms(self._imbalance))
        if not self.constrained:
            self._carry(gradient, uphill, back=True)
            return
        projected = torch.where(self.in_cell, uphill, self._project_forces(uphill))
        gradient.copy_(self._project_forces(self._carry(gradient, projected, back=True)))
        torch.where(self.in_cell, gradient, projected, out=uphill)

    def move(self, step: Tensor, moving: Tensor) -> None:
        vectors = self.vectors
        if self.constrained:
            atoms = self._project(vectors.atoms(step))
            drift = self._total(_product(self.shares, atoms))
            step = vectors.join(atoms - _product(self.shifts, drift), vectors.cells(step))
        vectors.add(self.point, step, moving)

    def _project(self, v: Tensor) -> Tensor:
        terms = torch.where((self.batch.slot > 0)[:, None], _product(self.basis.mT, v), 0.0)
        return _product(self.basis, torch.zeros_like(v).index_add_(0, self.orbit, terms)[self.orbit])

    def _total(self, v: Tensor) -> Tensor:
        """Each atom gets its structure's sum."""
        return self.vectors.numbers(3).index_add_(0, self.batch.slot, v)[self.batch.slot]

    def _project_forces(self, v: Tensor) -> Tensor:
        """The transpose of `move`, which holds the centre of mass by shifting the free atoms."""
        return self._project(v - _product(self.shares.mT, self._total(_product(self.shifts, v))))
