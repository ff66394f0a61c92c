"""The bilinear or trilinear element, in the Hadamard basis of its corners.

Along each axis, the two corner values become their sum and their difference. That gives the modes X_m, with
one bit of m for each axis (the last axis is bit 0), and u(t) = 2^-d sum_m X_m prod_a t_a^(m_a) on [-1, 1]^d.
Powers of t are orthogonal, so twice the mean energy density is X^T H X with

    H = sum_n 3^-|n| B_n^T C B_n,    B_n[v, (n + bit a, i)] = G[v, i, a] 2^(1 - d) / h_a,

where G takes the gradient d_a u_i to component v of the Voigt strain, or of the temperature gradient. For
isotropic elasticity in 3D, 45 of H's 576 entries are not zero. A mode's components are adjacent.
"""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

VOIGT = {2: ((0, 0), (1, 1), (0, 1)), 3: ((0, 0), (1, 1), (2, 2), (1, 2), (0, 2), (0, 1))}
Entries = tuple[tuple[int, int], ...]


def isotropic(dimension: int, young: float, poisson: float, plane: str = "strain") -> np.ndarray:
    """The Voigt stiffness, with engineering shear."""
    shear = young / (2 * (1 + poisson))
    lame = 2 * shear * poisson / (1 - poisson if dimension == 2 and plane == "stress" else 1 - 2 * poisson)
    normal = np.array([i == j for i, j in VOIGT[dimension]], float)
    return lame * np.outer(normal, normal) + shear * np.diag(1 + normal)


@dataclass(frozen=True)
class Element:
    """What kernels are compiled for. Materials and spacing reach them as tables, at run time."""

    dimension: int
    elastic: bool

    @property
    def components(self) -> int:
        return self.dimension if self.elastic else 1

    @property
    def cases(self) -> int:
        return len(VOIGT[self.dimension]) if self.elastic else self.dimension

    @property
    def names(self) -> list[str]:
        """Of the load cases, which are the tensor's rows."""
        return (
            ["xyz"[i] + "xyz"[j] for i, j in VOIGT[self.dimension]]
            if self.elastic
            else [*"xyz"][: self.cases]
        )

    @property
    def unknowns(self) -> int:
        return self.components << self.dimension

    def bit(self, axis: int) -> int:
        return 1 << (self.dimension - 1 - axis)

    @cached_property
    def gradient(self) -> np.ndarray:
        """G [case, component, axis]."""
        table = np.zeros((self.cases, self.components, self.dimension))
        for v in range(self.cases):
            i, a = VOIGT[self.dimension][v] if self.elastic else (0, v)
            table[v, i, a] = 1
            if self.elastic:
                table[v, a, i] = 1
        return table

    @property
    def unit_loads(self) -> np.ndarray:
        """The symmetric gradient [case, component, axis] of each unit macroscopic strain."""
        return self.gradient / self.gradient.sum((1, 2), keepdims=True)

    def strain(self, spacing: tuple[float, ...], power: int = 0) -> np.ndarray:
        """B_n [case, unknown]. B_0 gives the element's mean strain."""
        table = np.zeros((self.cases, 1 << self.dimension, self.components))
        for axis, edge in enumerate(spacing):
            if not power & self.bit(axis):
                table[:, power | self.bit(axis)] = (
                    self.gradient[..., axis] * 2.0 ** (1 - self.dimension) / edge
                )
        return table.reshape(self.cases, -1)

    def matrix(self, material: np.ndarray, spacing: tuple[float, ...]) -> np.ndarray:
        strains = [self.strain(spacing, power) for power in range(1 << self.dimension)]
        return np.sum([b.T @ material @ b / 3 ** n.bit_count() for n, b in enumerate(strains)], axis=0)

    def affine(self, spacing: tuple[float, ...]) -> np.ndarray:
        """The modes [case, unknown] of the unit macroscopic strains."""
        table = np.zeros((self.cases, 1 << self.dimension, self.components))
        for axis, edge in enumerate(spacing):
            table[:, self.bit(axis)] = self.unit_loads[..., axis] * 2.0 ** (self.dimension - 1) * edge
        return table.reshape(self.cases, -1)

    def factor(self, material: np.ndarray, spacing: tuple[float, ...]) -> np.ndarray:
        """The upper triangle R with H = R^T R. Through it, rounding gives a rotation no energy."""
        rest = self.matrix(material, spacing)
        noise, upper = 1e-13 * rest.diagonal(), np.zeros_like(rest)
        for row in range(len(rest)):
            if rest[row, row] > noise[row]:
                upper[row, row:] = rest[row, row:] / np.sqrt(rest[row, row])
                rest = rest - np.outer(upper[row], upper[row])
        return upper

    @cache  # noqa: B019  there are four elements
    def entries(self, table: str) -> Entries:
        """Where `matrix`, `factor` or `affine` can differ from zero, for isotropic materials."""
        material = isotropic(self.dimension, 1.0, 0.3) if self.elastic else np.eye(self.dimension)
        spacing = (1.0, 1.3, 1.7)[: self.dimension]
        values = self.affine(spacing) if table == "affine" else getattr(self, table)(material, spacing)
        return tuple((int(row), int(column)) for row, column in np.argwhere(abs(values) > 1e-12))

    def corner_matrix(self, matrix: np.ndarray) -> np.ndarray:
        """From the Hadamard basis to the corners."""
        transform: np.ndarray = np.ones((1, 1))
        for _ in range(self.dimension):
            transform = np.kron(transform, [[1, 1], [-1, 1]])
        transform = np.kron(transform, np.eye(self.components))
        return transform.T @ matrix @ transform
