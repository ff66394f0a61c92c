"""3 x 3 algebra in closed form, for kernels. A matrix is a NumPy object array of traced values."""

from collections.abc import Iterable

import numpy as np

from cellsmith.core.kernels.trace import Number, Pointer, Value

IDENTITY = np.eye(3, dtype=int).astype(object)


def array(items: Iterable[object]) -> np.ndarray:
    return np.array(list(items), dtype=object)


def dot(a: Iterable[Number], b: Iterable[Number]) -> Value:
    """The products are added in order. At least one factor is traced."""
    total = sum(x * y for x, y in zip(a, b, strict=True))
    assert isinstance(total, Value)
    return total


def load_vector(source: Pointer, row: Value, mask: Value | None = None, length: int = 3) -> np.ndarray:
    return array(source.load(length * row + i, mask) for i in range(length))


def load_matrix(source: Pointer, row: Value, mask: Value | None = None) -> np.ndarray:
    return load_vector(source, row, mask, 9).reshape(3, 3)


def store(target: Pointer, row: Value, items: np.ndarray, mask: Value | None = None) -> None:
    for i, item in enumerate(items.flat):
        target.store(items.size * row + i, item, mask)


def scaled(items: np.ndarray, factor: Number) -> np.ndarray:
    return array(item * factor for item in items.flat).reshape(items.shape)


def cross(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return array(a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1)))


def cofactors(m: np.ndarray) -> np.ndarray:
    """Row i is the cross product of the other two rows."""
    return array([cross(m[1], m[2]), cross(m[2], m[0]), cross(m[0], m[1])])


def determinant(m: np.ndarray) -> Value:
    return m[0] @ cofactors(m)[0]


def inverse(m: np.ndarray) -> np.ndarray:
    return scaled(cofactors(m).T, 1 / determinant(m))
