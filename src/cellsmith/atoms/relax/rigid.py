"""Rigid motions, which cost no energy and so must stay out of a test of the curvature.

Of a move v, Q v = v - a - w x r is left, where r is from the centre of mass, and a and w fit v best by mass.
Of forces f, the transpose leaves f - m (a + w x r), which has no net force or torque.
"""

from typing import Generic, NamedTuple

import numpy as np
import torch
from ase import Atoms
from torch import Tensor

from cellsmith.atoms.driver.state import Values
from cellsmith.atoms.space.constraints import Constraints
from cellsmith.atoms.space.freedom import Freedom
from cellsmith.atoms.space.vacuum import Kind, shape_of
from cellsmith.atoms.space.vectors import Rows, Vectors
from cellsmith.core.kernels import matrices
from cellsmith.core.kernels.launch import Array, kernel
from cellsmith.core.kernels.matrices import IDENTITY, array, load_matrix, load_vector, scaled
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.core.kernels.walks import span

LEAST_INERTIA = 1e-6  # amu A^2, which is added to the none that a straight molecule has about its axis


class Floating(NamedTuple, Generic[Array]):
    """How a structure can move as a whole."""

    masses: Array
    offsets: Array  # of each atom, from `unwrapping`
    shifts: Array  # 1 or 0
    turns: Array  # [3, 3]: the projector on the axes about which it can


def floating(atoms: Atoms, lattice: np.ndarray, constraints: Constraints | None, freedom: Freedom) -> Values:
    """The fields of its `Floating`. A molecule turns about any axis, and a wire about its own."""
    held = {
        "masses": atoms.get_masses(),
        "offsets": np.zeros((len(atoms), 3)),
        "shifts": np.zeros(1),
        "turns": np.zeros((1, 3, 3)),
    }
    if constraints and constraints.holds_atoms:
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


def _cross(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return array(a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1)))


@kernel
def _hold_still(
    k: Trace,
    v: Pointer,
    positions: Pointer,
    free: Floating[Pointer],
    chosen: Pointer,
    rows: Rows[Pointer, Value],
    *,
    of_forces: bool,
) -> None:
    slot = k.program

    def place(atom: Value, exists: Value) -> np.ndarray:
        return load_vector(positions, atom, exists) + load_vector(free.offsets, atom, exists)

    with k.when(chosen[slot]):
        sums = [k.variable(0, torch.float64, wide=True) for _ in range(19)]
        for atom, exists in span(k, rows.starts[slot], rows.sizes[slot]):
            m = free.masses.load(atom, exists)
            r = place(atom, exists)
            push = scaled(load_vector(v, atom, exists), 1 if of_forces else m)
            terms = [m, *scaled(r, m), *push, *_cross(r, push), *scaled(np.outer(r, r), m).flat]
            for n, term in enumerate(terms):
                sums[n] += term
        (mass,), moment, net, torque, second = np.split(array(map(k.sum, sums)), [1, 4, 7, 10])
        centre = scaled(moment, 1 / mass)
        spread = second.reshape(3, 3) - np.outer(centre, moment)
        inertia = scaled(IDENTITY, np.trace(spread) + LEAST_INERTIA) - spread
        axes = load_matrix(free.turns, slot)
        about_axes = axes @ inertia @ axes + IDENTITY - axes
        spin = matrices.inverse(about_axes) @ (axes @ (torque - _cross(centre, net)))
        drift = scaled(net, free.shifts[slot] / mass)
        for atom, exists in span(k, rows.starts[slot], rows.sizes[slot]):
            rigid = drift + _cross(spin, place(atom, exists) - centre)
            taken = scaled(rigid, free.masses.load(atom, exists) if of_forces else 1)
            matrices.store(v, atom, load_vector(v, atom, exists) - taken, exists)


def hold_still(
    vectors: Vectors, v: Tensor, free: Floating[Tensor], chosen: Tensor, *, of_forces: bool
) -> Tensor:
    """Take the rigid part from the chosen slots of `v`, in place."""
    vectors.launch(_hold_still, v, vectors.batch.positions, free, chosen, of_forces=of_forces)
    return v
