"""A spring network on the current bonds, as a model of the Hessian.

A bond D, of length d and direction n, that stretches by x stores k (n.x)^2 / 2 + s |x|^2 / 2, with

    k = STIFFNESS (2.5 A / d)^3 exp(-6 (d / c - 1)),    s = SIDEWAYS (2.5 A / d)^5 exp(-0.5 (d / c - 1)),

where c is the sum of the covalent radii. Each is multiplied by the geometric mean of a factor of the two
elements, which follows their groups in the periodic table. A lane is an atom.
"""

from collections.abc import Iterator
from typing import Generic, NamedTuple

import numpy as np
import torch
from ase.data import chemical_symbols
from torch import Tensor

from cellsmith.core.kernels import matrices
from cellsmith.core.kernels.launch import Array, blocks, kernel
from cellsmith.core.kernels.matrices import IDENTITY, array, scaled
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.potentials.batch import Batch, Membership
from cellsmith.potentials.neighbours import EdgeLists, Neighbours

# Fitted to the changes of the forces along relaxations; docs/performance-relax.md says of what.
STIFFNESS = 1.75  # eV/A^2, along a bond
SIDEWAYS = 0.09  # eV/A^2, in any direction
ANCHOR = 0.1  # eV/A^2, to the rest frame
USUAL_LENGTH = 2.5  # A
USUAL_GROUP = 10  # of the elements for which those hold
DECAY = 6.0  # of k with d / c
SIDEWAYS_DECAY = 0.5
GROUP_SLOPE = 0.14  # of log k and log s. Cations bind inside their covalent radii, and anions outside
GROUP_CURVATURE = 0.035  # of log s. Bonds in the middle of the table are metallic, and have no direction
ALKALI_FACTOR = 0.18  # of k, for their single electron
RATIO_LIMITS = (0.7, 1.3)  # of the nearest neighbours' distance to c. Beyond, c follows that distance
COVALENT_SHARE = 0.35  # of an atom's size. The rest is half the distance to its nearest neighbour
REACH = 1.8  # of the two atoms' sizes; longer bonds get no spring
FRICTION = 0.08  # the share of s that still resists when all of an atom's bonds turn together

PERIOD_ENDS = np.array([0, 2, 10, 18, 36, 54, 86, 118])
HYDROGEN_GROUP = 9  # it is a cation as often as an anion
TINY = 1e-10  # keeps an atom without springs from dividing by zero
SPRING_ITEMS = 5  # D, k / d^2 and s


def _groups() -> np.ndarray:
    """For each atomic number. The f block counts as group 3."""
    numbers = np.arange(len(chemical_symbols))
    periods = np.searchsorted(PERIOD_ENDS, numbers).clip(min=1)
    from_start = numbers - PERIOD_ENDS[periods - 1]
    from_end = PERIOD_ENDS[periods] - numbers
    groups = np.where(from_start <= 2, from_start, np.maximum(18 - from_end, 3))
    groups[:3] = USUAL_GROUP, HYDROGEN_GROUP, 18  # ASE's dummy atom, hydrogen and helium
    return groups


def _element_factors() -> np.ndarray:
    """[element, 2]: the square roots of those of k and of s."""
    groups = _groups()
    offsets = groups - USUAL_GROUP
    along = np.exp(GROUP_SLOPE * offsets) * np.where(groups == 1, ALKALI_FACTOR, 1)
    side = np.exp(GROUP_SLOPE * offsets + GROUP_CURVATURE * offsets**2)
    return np.sqrt(np.column_stack([along, side]))


class SpringNetwork(NamedTuple, Generic[Array]):
    bonds: Array  # [atoms]: how many each has
    partners: Array  # [bond, atoms]
    springs: Array  # [bond, SPRING_ITEMS, atoms]
    diagonal: Array  # [2, atoms]: of the Hessian, for the atom, and its share of that for the cell
    turning: Array  # [atoms, 3, 3]: the turn of all its bonds, for a torque on them
    swelling: Array  # [atoms]: the strain of all its bonds, for the trace of their virial


class _Atoms(NamedTuple, Generic[Array]):
    numbers: Array
    radii: Array
    nearest: Array
    factors: Array  # of each element


class _End(NamedTuple):
    """Of a bond, in a kernel."""

    radius: Value
    half_way: Value  # to its nearest neighbour
    along: Value
    side: Value

    @property
    def size(self) -> Value:
        return COVALENT_SHARE * self.radius + (1 - COVALENT_SHARE) * self.half_way


def _end(known: _Atoms[Pointer], atom: Value, exists: Value) -> _End:
    dtype = known.factors.dtype
    radius = known.radii.load(atom, exists).to(dtype)
    half_way = 0.5 * known.nearest.load(atom, exists).to(dtype)
    return _End(
        radius, half_way, *matrices.load_vector(known.factors, known.numbers.load(atom, exists), length=2)
    )


def _stiffnesses(k: Trace, d: Value, own: _End, other: _End) -> tuple[Value, Value]:
    """k and s."""
    shortness = USUAL_LENGTH / d
    nearest = own.half_way + other.half_way
    slack = d / nearest * k.clamp(nearest / (own.radius + other.radius), *RATIO_LIMITS) - 1
    along = STIFFNESS * own.along * other.along * shortness**3 * k.exp(-DECAY * slack)
    side = SIDEWAYS * own.side * other.side * shortness**5 * k.exp(-SIDEWAYS_DECAY * slack)
    return along, side


@kernel
def _connect(
    k: Trace,
    network: SpringNetwork[Pointer],
    edges: EdgeLists[Pointer, Value],
    known: _Atoms[Pointer],
    members: Membership[Pointer],
    atoms: Value,
) -> None:
    atom = k.program * k.lanes + k.lane
    inside = atom < atoms
    count = k.where(members.active[members.slot.load(atom, inside)], edges.counts.load(atom, inside), 0)
    own = _end(known, atom, inside)
    made = k.variable(0, torch.int32, wide=True)
    on_atom, on_cell, on_volume, *moments = (
        k.variable(0, network.springs.dtype, wide=True) for _ in range(12)
    )
    for n in k.range(0, k.max(count)):
        exists = n < count
        edge = atom * edges.width + n
        partner = edges.partners.load(edge, exists)
        other = _end(known, partner, exists)
        bond = array(edges.vector(atom, edge, exists))
        square = bond @ bond
        d = k.sqrt(square)
        keep = exists & (d < REACH * (own.size + other.size))
        along, side = (k.where(keep, item, 0.0) for item in _stiffnesses(k, d, own, other))
        network.partners.store(made * atoms + atom, partner, keep)
        for place, item in enumerate([*bond, along / square, side]):
            network.springs.store((SPRING_ITEMS * made + place) * atoms + atom, item, keep)
        made += keep
        on_atom += along / 3 + side
        on_cell += (along / 12 + side / 6) * square
        on_volume += (along + side) * square
        for moment, product in zip(moments, np.outer(bond, bond).flat, strict=True):
            moment += side * product
    second = array(moments).reshape(3, 3)
    inertia = scaled(IDENTITY, (1 + FRICTION) * np.trace(second) + TINY) - second
    network.bonds.store(atom, made, inside)
    network.diagonal.store(atom, on_atom + ANCHOR, inside)
    network.diagonal.store(atom + atoms, on_cell, inside)
    matrices.store(network.turning, atom, matrices.inverse(inertia), inside)
    network.swelling.store(atom, 1 / (on_volume + TINY), inside)


class Spring(NamedTuple):
    """One of each lane's atom, in a kernel."""

    number: Value
    exists: Value
    partner: Value
    bond: np.ndarray
    along: Value
    side: Value

    def pull(self, stretch: np.ndarray) -> np.ndarray:
        return scaled(self.bond, self.along * (self.bond @ stretch)) + scaled(stretch, self.side)


def springs_of(
    k: Trace, network: SpringNetwork[Pointer], atoms: Value, atom: Value, exists: Value
) -> Iterator[Spring]:
    """`atoms` is the batch's number of rows."""
    count = network.bonds.load(atom, exists)
    for n in k.range(0, k.max(count)):
        real = n.to(torch.int32) < count
        places = [atom + (SPRING_ITEMS * n + item) * atoms for item in range(SPRING_ITEMS)]
        *bond, along, side = [network.springs.load(place, real) for place in places]
        yield Spring(n, real, network.partners.load(atom + n * atoms, real), array(bond), along, side)


class Bonds:
    """The network of a batch. `radii` are its atoms' covalent ones."""

    def __init__(self, batch: Batch, neighbours: Neighbours, radii: Tensor) -> None:
        self._batch = batch
        self._edges = neighbours.edges
        self._known = _Atoms(
            batch.numbers, radii, neighbours.nearest, batch.device.tensor(_element_factors())
        )
        zeros = batch.device.zeros
        self.network = SpringNetwork(
            bonds=zeros(batch.atoms, dtype=torch.int32),
            partners=zeros(neighbours.width, batch.atoms, dtype=torch.int32),
            springs=zeros(neighbours.width, SPRING_ITEMS, batch.atoms),
            diagonal=zeros(2, batch.atoms),
            turning=zeros(batch.atoms, 3, 3),
            swelling=zeros(batch.atoms),
        )

    def update(self, chosen: Tensor) -> None:
        """Other slots than the chosen get no springs."""
        batch = self._batch
        programs = blocks(batch.atoms, batch.device.lanes)
        members = batch.members._replace(active=chosen)
        _connect(programs, self.network, self._edges, self._known, members, batch.atoms)
