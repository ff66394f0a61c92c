"""Rotates features: an atom gets M x of its representative, where M is the mean of Wigner's D over its coset.

For another atom of the orbit, that gives its features. For the representative itself M is a projector, which
makes a sum over its distinct edges into that over all of them. D is found from harmonics at sample points p,
a lane each, since Y(R p) = D(R) Y(p). An irrep whose parity is not that of its harmonic gains a factor det R.
"""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import cache
from typing import Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cellsmith.core.device import Device
from cellsmith.core.kernels.launch import Array, blocks, kernel
from cellsmith.core.kernels.matrices import array, determinant, dot
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.potentials.engine.harmonics import harmonics
from cellsmith.potentials.engine.layout import Layout
from cellsmith.potentials.engine.network import Irrep
from cellsmith.potentials.engine.stage import Call
from cellsmith.potentials.neighbours import EdgeLists
from cellsmith.potentials.symmetry.orbits import Orbits

FEWEST_SAMPLES = 16  # they tell the harmonics apart up to degree 7
GOLDEN_ANGLE = np.pi * (3 - 5**0.5)


class Role(IntEnum):
    """Of an atom."""

    NONE = 0
    IMAGE = 1  # its features are not computed, and a representative may read them
    SPECIAL = 2  # a representative on a site with symmetry


class _Matrices(NamedTuple, Generic[Array]):
    roles: Array  # [atoms]
    means: Array  # [atoms, items]: M of each irrep, where the atom has a role


class _Samples(NamedTuple, Generic[Array]):
    points: Array  # [3, lanes]
    duals: Array  # [harmonic, lanes]: within a degree, sum_p Y_m(p) dual_n(p) is 1 if m = n, and else 0


@cache
def _samples(degree: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """A spiral over half the sphere, as a harmonic at -p says no more than at p."""
    height = (np.arange(count) + 0.5) / count
    angle = GOLDEN_ANGLE * np.arange(count)
    radius = np.sqrt(1 - height**2)
    points = np.array([radius * np.cos(angle), height, radius * np.sin(angle)])
    values = np.column_stack([np.full(count, value) for value in harmonics(degree, list(points)).values])
    duals = [np.linalg.pinv(values[:, l * l : (l + 1) ** 2]) for l in range(degree + 1)]
    return points, np.concatenate(duals)


def _matrix_items(irreps: Sequence[Irrep]) -> int:
    return sum((2 * l + 1) ** 2 for l, _ in irreps)


def _role(k: Trace, orbits: Orbits[Pointer], edges: EdgeLists[Pointer, Value], atom: Value) -> Value:
    """An original stands for its translations too, so where there are any, its own edges do not tell."""
    readers = k.variable(0, torch.int32, wide=True)
    with k.when((orbits.representatives[atom] != atom) & (orbits.originals[atom] == atom)):
        readers += orbits.repeats[orbits.slot[atom]]
        for edge, exists in edges.of(k, atom):
            partner = edges.partners.load(edge, exists)
            readers += exists & (orbits.representatives.load(partner, exists) == partner)
    is_special = orbits.is_computed[atom] & (orbits.site_orders[atom] > 1)
    return k.where(k.sum(readers) > 0, Role.IMAGE, k.where(is_special, Role.SPECIAL, Role.NONE))


def _mean_harmonics(
    k: Trace, orbits: Orbits[Pointer], samples: _Samples[Pointer], irreps: Sequence[Irrep]
) -> Iterator[tuple[int, Value]]:
    """Yield the degree of each m of each irrep, and the mean of its Y(R p) over the coset."""
    atom = k.program
    dtype = samples.points.dtype
    point = array(samples.points[axis * k.lanes + k.lane] for axis in range(3))
    sums = {irrep: [k.variable(0, dtype, wide=True) for _ in range(2 * irrep[0] + 1)] for irrep in irreps}
    for rotation in orbits.coset(k, atom, dtype):
        values = harmonics(max(l for l, _ in irreps), list(rotation @ point)).values
        for (l, parity), own in sums.items():
            sign = 1 if parity == (-1) ** l else k.floor(determinant(rotation) + 0.5)
            for total, value in zip(own, values[l * l : (l + 1) ** 2], strict=True):
                total += sign * value
    share = 1 / orbits.site_orders[atom].to(dtype)
    for (l, _), own in sums.items():
        for total in own:
            yield l, share * total


@kernel
def _wigner(
    k: Trace,
    matrices: _Matrices[Pointer],
    samples: _Samples[Pointer],
    orbits: Orbits[Pointer],
    edges: EdgeLists[Pointer, Value],
    *,
    irreps: tuple[Irrep, ...],
) -> None:
    atom = k.program
    role = _role(k, orbits, edges, atom)
    matrices.roles[atom] = role
    with k.when(role != Role.NONE):
        terms = []
        for l, mean in _mean_harmonics(k, orbits, samples, irreps):
            terms += [mean * samples.duals[n * k.lanes + k.lane] for n in range(l * l, (l + 1) ** 2)]
        for first in range(0, len(terms), k.lanes):
            items = k.lane_sums(terms[first : first + k.lanes])
            matrices.means.store(atom * len(terms) + first + k.lane, items, k.lane < len(terms) - first)


@kernel
def _rotate(
    k: Trace,
    features: Pointer,
    layout: Pointer,
    matrices: _Matrices[Pointer],
    orbits: Orbits[Pointer],
    role: Value,
    *,
    irreps: tuple[Irrep, ...],
) -> None:
    """`layout` has the size of a row, then each irrep's offset and width. So one kernel serves all layers."""
    atom = k.program
    with k.when(matrices.roles[atom] == role):
        source = orbits.representatives[atom] * layout[0]
        target = atom * layout[0]
        for number, (l, _) in enumerate(irreps):
            size = 2 * l + 1
            first = atom * _matrix_items(irreps) + _matrix_items(irreps[:number])
            matrix = [[matrices.means[first + (m * size + n)] for n in range(size)] for m in range(size)]
            offset = layout[1 + 2 * number]
            width = layout[2 + 2 * number]
            for block in k.range(offset, offset + width, k.lanes):
                x = [features[source + block + n * width + k.lane] for n in range(size)]
                for m, row in enumerate(matrix):
                    features[target + block + m * width + k.lane] = dot(row, x)


class Rotations:
    """Of features with these irreps, in one batch. A call makes the matrices, from the `orbits`."""

    def __init__(
        self, device: Device, orbits: Orbits[Tensor], edges: EdgeLists[Tensor, int], irreps: tuple[Irrep, ...]
    ) -> None:
        self._device = device
        self._orbits = orbits
        self._irreps = irreps
        self._atoms = len(orbits.slot)
        roles = device.zeros(self._atoms, dtype=torch.int32)
        self._matrices = _Matrices(roles, device.zeros(self._atoms, _matrix_items(irreps)))
        lanes = blocks(FEWEST_SAMPLES, device.lanes) * device.lanes
        samples = _Samples(*map(device.tensor, _samples(max(l for l, _ in irreps), lanes)))
        self._make = _wigner.bind(
            self._atoms, self._matrices, samples, orbits, edges, irreps=irreps, lanes=lanes, threaded=None
        )

    def __call__(self) -> None:
        self._make()

    def bind(self, features: Tensor, layout: Layout, spreads: bool) -> Call:
        """The call that spreads the representatives' features over their orbits, or else projects them."""
        numbers = [layout.size]
        for irrep in self._irreps:
            numbers += [layout.offset.get(irrep, 0), layout.width.get(irrep, 0)]
        return _rotate.bind(
            self._atoms,
            features,
            self._device.tensor(numbers, torch.int64),
            self._matrices,
            self._orbits,
            int(Role.IMAGE if spreads else Role.SPECIAL),
            irreps=self._irreps,
            threaded=None,
        )
