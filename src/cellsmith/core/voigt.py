"""Voigt's order of a symmetric tensor's components: xx yy zz yz xz xy, and in 2D xx yy xy."""

import numpy as np

PAIRS = {2: ((0, 0), (1, 1), (0, 1)), 3: ((0, 0), (1, 1), (2, 2), (1, 2), (0, 2), (0, 1))}
NAMES = {dimension: tuple("xyz"[i] + "xyz"[j] for i, j in pairs) for dimension, pairs in PAIRS.items()}

_ROWS, _COLUMNS = np.array(PAIRS[3]).T

# The component at each place of a 3 x 3 tensor, so that `components[..., PLACES]` is that tensor.
PLACES = np.empty((3, 3), int)
PLACES[_ROWS, _COLUMNS] = PLACES[_COLUMNS, _ROWS] = range(6)


def components(tensors: np.ndarray) -> np.ndarray:
    """[..., 6] from the upper triangles of [..., 3, 3]. Shears are not doubled."""
    return tensors[..., _ROWS, _COLUMNS]
