"""Rigid motions, which cost no energy and so must stay out of a test of the curvature.

Of a move v, Q v = v - a - w x r is left, where the shift a and the turn w fit v best by mass. Of forces f,
the transpose leaves f - m (a + w x r), which has no net force or torque. An atom counts as very heavy in the
directions in which it is held, so the fit finds only the rigid motions that the constraints allow.
"""

from typing import Generic, NamedTuple

import numpy as np
import torch
from ase import Atoms
from torch import Tensor

from cellsmith.atoms.driver.state import Values
from cellsmith.atoms.relax.problem import Problem
from cellsmith.atoms.space.constraints import Constraints
from cellsmith.atoms.space.freedom import Freedom
from cellsmith.atoms.space.vacuum import Kind, shape_of
from cellsmith.atoms.space.vectors import Rows
from cellsmith.core.kernels import matrices
from cellsmith.core.kernels.launch import Array, kernel
from cellsmith.core.kernels.matrices import IDENTITY, array, cross, load_matrix, load_vector, scaled
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.core.kernels.walks import span

LEAST_INERTIA = 1e-6  # amu A^2, which is added to the none that a straight molecule has about its axis
HELD_WEIGHT = 1e7  # of an atom's mass. A larger one would drown that in rounding


class Floating(NamedTuple, Generic[Array]):
    """How a structure can move as a whole."""

    masses: Array
    offsets: Array  # of each atom, from `unwrapping`
    shifts: Array  # 1 or 0
    turns: Array  # [3, 3]: the projector on the axes about which it can


def _couples_atoms(constraints: Constraints) -> bool:
    """By a symmetry or by their centre of mass, which the fit does not see."""
    return constraints.rotations is not None or bool(constraints.shares.any())


def floating(atoms: Atoms, lattice: np.ndarray, constraints: Constraints | None, freedom: Freedom) -> Values:
    """The fields of its `Floating`. A molecule turns about any axis, and a wire about its own."""
    held = {
        "masses": atoms.get_masses(),
        "offsets": np.zeros((len(atoms), 3)),
        "shifts": np.zeros(1),
        "turns": np.zeros((1, 3, 3)),
    }
    if constraints and constraints.holds_atoms and _couples_atoms(constraints):
        return held
    directions = np.eye(3) if freedom.kind is Kind.BULK else periodic_directions(atoms, lattice)
    if len(directions) > 1:
        return held | {"shifts": np.ones(1)}
    axes = directions.T @ directions if len(directions) else np.eye(3)
    return held | {"offsets": unwrapping(atoms), "shifts": np.ones(1), "turns": axes[None]}


def periodic_directions(atoms: Atoms, lattice: np.ndarray) -> np.ndarray:
    """Orthonormal rows. A direction with vacuum is none."""
    if not atoms.pbc.any():
        return np.zeros((0, 3))
    shape = shape_of(atoms, lattice)
    return np.eye(3) if shape.kind is Kind.BULK and atoms.pbc.all() else shape.directions


def unwrapping(atoms: Atoms) -> np.ndarray:
    """The lattice vectors that join a molecule which its box cuts: it then starts after the widest gaps."""
    fractions = atoms.get_scaled_positions(wrap=False)
    ordered = np.sort(fractions % 1, axis=0)
    gaps = np.diff(ordered, axis=0, append=ordered[:1] + 1)
    middles = (ordered + gaps / 2)[gaps.argmax(axis=0), range(3)]
    return (-np.floor(fractions - middles) * atoms.pbc) @ atoms.cell.array


def _solution(system: np.ndarray) -> np.ndarray:
    """Of a positive definite matrix, with the right side as its last column. Cofactors would lose digits."""
    for n in range(len(system)):
        system[n] = scaled(system[n], 1 / system[n, n])
        for other in range(len(system)):
            if other != n:
                system[other] -= scaled(system[n], system[other, n])
    return system[:, -1]


@kernel
def _hold_still(
    k: Trace,
    v: Pointer,
    positions: Pointer,
    directions: Pointer,
    free: Floating[Pointer],
    chosen: Pointer,
    rows: Rows[Pointer, Value],
    *,
    of_forces: bool,
) -> None:
    """`directions` has the projector on those in which each atom may move."""
    slot = k.program
    first = rows.starts[slot]

    def place(atom: Value, exists: Value | None = None) -> np.ndarray:
        return load_vector(positions, atom, exists) + load_vector(free.offsets, atom, exists)

    with k.when(chosen[slot]):
        origin = place(first)
        shifts = scaled(IDENTITY, free.shifts[slot])
        axes = load_matrix(free.turns, slot)

        def motions(atom: Value, exists: Value) -> np.ndarray:
            """[6, 3]: the atom's move in each shift and turn."""
            arm = place(atom, exists) - origin
            return np.vstack([shifts, *(cross(axis, arm) for axis in axes)])

        upper = np.triu_indices(6, m=7)
        sums = [k.variable(0, torch.float64, wide=True) for _ in upper[0]]
        for atom, exists in span(k, first, rows.sizes[slot]):
            mass = free.masses.load(atom, exists)
            held = IDENTITY - load_matrix(directions, atom, exists)
            own = motions(atom, exists)
            momenta = scaled(IDENTITY + scaled(held, HELD_WEIGHT), mass) @ own.T
            push = scaled(load_vector(v, atom, exists), 1 if of_forces else mass)
            columns = np.column_stack([momenta, push])
            for n, (row, column) in enumerate(zip(*upper, strict=True)):
                sums[n] += own[row] @ columns[:, column]
        system = np.zeros((6, 7), object)
        system[upper] = array(map(k.sum, sums))
        system[:, :6] += np.triu(system[:, :6], 1).T
        system[:3, :3] += IDENTITY - shifts
        system[3:, 3:6] += scaled(IDENTITY, 1 + LEAST_INERTIA) - axes
        amounts = _solution(system)
        for atom, exists in span(k, first, rows.sizes[slot]):
            rigid = load_matrix(directions, atom, exists) @ (amounts @ motions(atom, exists))
            taken = scaled(rigid, free.masses.load(atom, exists) if of_forces else 1)
            matrices.store(v, atom, load_vector(v, atom, exists) - taken, exists)


def hold_still(
    problem: Problem, v: Tensor, free: Floating[Tensor], chosen: Tensor, *, of_forces: bool
) -> Tensor:
    """Take the rigid part from the chosen slots of `v`, in place."""
    geometry = (problem.batch.positions, problem.projector.free)
    problem.vectors.launch(_hold_still, v, *geometry, free, chosen, of_forces=of_forces)
    return v
