"""The bilinear or trilinear element, in the Hadamard basis of its corners.

Along each axis, the two corner values become their sum and their difference. That gives the modes X_m, with
one bit of m for each axis (the last axis is bit 0), and u(t) = 2^-d sum_m X_m prod_a t_a^(m_a) on [-1, 1]^d.
Powers of t are orthogonal, so twice the mean energy density is X^T H X with

    H = sum_n 3^-|n| B_n^T C_n B_n,    B_n[v, (n + bit a, i)] = G[v, i, a] 2^(1 - d) / h_a,

where G is the physics' gradient table. A mode's components are adjacent.

The plain element, q1, has C_n = C, and for isotropic elasticity in 3D, 45 of H's 576 entries are not zero. It
locks: its higher modes (n > 0) cannot bend without shear or a change of volume. In Pian's hybrid element, a
stress varies only along axes that it does not involve, so C_n is C with all other components left free.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from cellsmith.voxels.physics.physics import AXES, Physics, relaxed

Spacing = tuple[float, ...]
Materials = Sequence[np.ndarray] | np.ndarray
Entries = tuple[tuple[int, int], ...]
GENERIC_SPACING = (1.0, 1.3, 1.7)  # unequal, so that no entry vanishes by chance
ROUNDING = 1e-12  # of an entry of a table made from numbers near 1
KEPT_SPACINGS = 32  # more than a multigrid has levels
ZERO_PIVOT = 1e-13  # a pivot that has fallen to this share of its first value belongs to a rigid motion
PACKED_AT_ONCE = 256  # materials, whose whole matrices then stay in the cache


class Sparsity(NamedTuple):
    """Where each of an element's tables can differ from zero. Kernels get only those entries."""

    matrix: Entries
    factor: Entries
    affine: Entries


@dataclass(frozen=True)
class Element:
    """What kernels are compiled for. Materials and spacing reach them as tables, at run time."""

    physics: Physics
    isotropic: bool = False  # it serves only isotropic materials, and leaves out the couplings of others
    hybrid: bool = False

    @classmethod
    def for_materials(cls, physics: Physics, materials: Materials, hybrid: bool = False) -> "Element":
        """The cheapest one that keeps every coupling."""
        return cls(physics, physics.is_isotropic(np.asarray(materials)), hybrid)

    @property
    def corners(self) -> int:
        return 1 << self.physics.dimension

    @property
    def unknowns(self) -> int:
        return self.corners * self.physics.components

    @property
    def sparsity(self) -> Sparsity:
        return _sparsity(self)

    def bit(self, axis: int) -> int:
        return 1 << (self.physics.dimension - 1 - axis)

    def shear_unknowns(self) -> list[list[int]]:
        """The two that each mean shear is the sum of. Their columns of H are multiples of each other."""
        n = self.physics.components
        terms = [[self.bit(a) * n + i for i, a in np.argwhere(g).tolist()] for g in self.physics.gradient]
        return [unknowns for unknowns in terms if len(unknowns) == 2]

    def strain(self, spacing: Spacing, power: int = 0) -> np.ndarray:
        """B_n [case, unknown]. B_0 gives the element's mean strain."""
        physics = self.physics
        table = np.zeros((physics.cases, self.corners, physics.components))
        for axis, edge in enumerate(spacing):
            if not power & self.bit(axis):
                mode = power | self.bit(axis)
                table[:, mode] = physics.gradient[..., axis] * 2.0 ** (1 - physics.dimension) / edge
        return table.reshape(physics.cases, -1)

    def corner_strain(self, spacing: Spacing) -> np.ndarray:
        """The mean strain [case, corner and component]."""
        return self.strain(spacing) @ _hadamard(self)

    def matrix(self, material: np.ndarray, spacing: Spacing) -> np.ndarray:
        """H, for a material or an array of them."""
        by_power = material[..., None, :, :]
        if self.hybrid:
            by_power = relaxed(by_power, _stressed_cases(self))
        strains = _strains(self, spacing)
        stresses = (by_power @ strains).reshape(*material.shape[:-2], -1, self.unknowns)
        return strains.reshape(-1, self.unknowns).T @ stresses

    def affine(self, spacing: Spacing) -> np.ndarray:
        """The modes [case, unknown] of the unit macroscopic strains."""
        physics = self.physics
        table = np.zeros((physics.cases, self.corners, physics.components))
        for axis, edge in enumerate(spacing):
            table[:, self.bit(axis)] = physics.unit_loads[..., axis] * 2.0 ** (physics.dimension - 1) * edge
        return table.reshape(physics.cases, -1)

    def factor(self, material: np.ndarray, spacing: Spacing) -> np.ndarray:
        """The upper triangle R with H = R^T R. Through it, rounding gives a rotation no energy."""
        rest = self.matrix(material, spacing)
        noise = ZERO_PIVOT * rest.diagonal(0, -2, -1).copy()
        upper = np.zeros_like(rest)
        for row in range(self.unknowns):
            pivot = rest[..., row, row, None]
            is_elastic = pivot > noise[..., row, None]
            line = np.where(is_elastic, rest[..., row, row:], 0) / np.sqrt(np.where(is_elastic, pivot, 1))
            upper[..., row, row:] = line
            rest[..., row:, row:] -= line[..., None] * line[..., None, :]
        return upper

    def packed_matrices(self, materials: Materials, spacing: Spacing) -> np.ndarray:
        """H [material, entry of `sparsity.matrix`]."""
        return self._packed(self.matrix, self.sparsity.matrix, materials, spacing)

    def packed_factors(self, materials: Materials, spacing: Spacing) -> np.ndarray:
        """R [material, entry of `sparsity.factor`]."""
        return self._packed(self.factor, self.sparsity.factor, materials, spacing)

    def _packed(
        self,
        table: Callable[[np.ndarray, Spacing], np.ndarray],
        entries: Entries,
        materials: Materials,
        spacing: Spacing,
    ) -> np.ndarray:
        tensors = np.asarray(materials)
        if self.isotropic and not self.physics.is_isotropic(tensors):
            raise ValueError("an isotropic element would lose the couplings of an anisotropic material")
        rows, columns = np.transpose(entries)
        batches = np.split(tensors, range(PACKED_AT_ONCE, len(tensors), PACKED_AT_ONCE))
        return np.concatenate([table(batch, spacing)[:, rows, columns] for batch in batches])

    def corner_matrix(self, matrix: np.ndarray) -> np.ndarray:
        """From the Hadamard basis to the corners."""
        transform = _hadamard(self)
        return transform.T @ matrix @ transform


@lru_cache(KEPT_SPACINGS)
def _strains(element: Element, spacing: Spacing) -> np.ndarray:
    """Every B_n, times the root of its weight. On a small cell, such tables take longer than the solve."""
    return np.array([element.strain(spacing, n) / 3 ** (n.bit_count() / 2) for n in range(element.corners)])


@cache
def _stressed_cases(element: Element) -> np.ndarray:
    """[n, case]: whether a component of the hybrid element's stress has a term with this power."""
    involved = [sum({element.bit(AXES.index(axis)) for axis in name}) for name in element.physics.names]
    return (np.arange(element.corners)[:, None] & involved) == 0


@cache
def _hadamard(element: Element) -> np.ndarray:
    """From the corners' unknowns to the modes'."""
    transform: np.ndarray = np.ones((1, 1))
    for _ in range(element.physics.dimension):
        transform = np.kron(transform, [[1, 1], [-1, 1]])
    return np.kron(transform, np.eye(element.physics.components))


def _generic_material(element: Element) -> np.ndarray:
    """One with every coupling that the element serves, and with no relation between them."""
    random = np.random.default_rng(0)
    if element.isotropic:
        parts = element.physics.isotropic_parts().values()
        return np.sum([random.uniform(1, 2) * part for part in parts], axis=0)
    cases = element.physics.cases
    root = np.eye(cases) + random.uniform(0, 1, (cases, cases))
    return root @ root.T


def _nonzero(table: np.ndarray) -> Entries:
    return tuple((int(row), int(column)) for row, column in np.argwhere(abs(table) > ROUNDING))


def _by_blocks(matrix: np.ndarray) -> Entries:
    """Column by column, and coupled columns in a row, so that few of a kernel's values are live at once."""
    coupled = np.linalg.matrix_power(abs(matrix) > ROUNDING, len(matrix))
    block = coupled.argmax(0)
    return tuple(sorted(_nonzero(matrix), key=lambda entry: (block[entry[1]], entry[1])))


@cache
def _sparsity(element: Element) -> Sparsity:
    material = _generic_material(element)
    spacing = GENERIC_SPACING[: element.physics.dimension]
    return Sparsity(
        matrix=_by_blocks(element.matrix(material, spacing)),
        factor=_nonzero(element.factor(material, spacing)),
        affine=_nonzero(element.affine(spacing)),
    )
