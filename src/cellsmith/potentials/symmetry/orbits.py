"""What a search finds: each structure's operations, and the orbits of its atoms under them.

An orbit's representative is its first atom. An atom's coset is the set of the operations that, with some pure
translation, take it to that representative. So a representative's coset is the point group of its site.
With x_representative = x R + t, a vector v of the representative is v R^T at the atom.
"""

from collections.abc import Iterator
from typing import Any, Generic, NamedTuple

import numpy as np
import torch

from cellsmith.core.kernels.launch import Array
from cellsmith.core.kernels.matrices import array
from cellsmith.core.kernels.trace import Pointer, Trace, Value

MOST_OPERATIONS = 48  # those of a cube, beside pure translations


class Orbits(NamedTuple, Generic[Array]):
    """In a structure without symmetry, each atom is its own original and representative, of site order 1.

    The methods are for a kernel.
    """

    is_computed: Array  # [atoms]: it is the representative of an orbit, in an active slot
    representatives: Array  # [atoms]
    originals: Array  # [atoms]: the first atom that it is a pure translation of
    cosets: Array  # [atoms]: a bit for each operation
    site_orders: Array  # [atoms]: the number of those bits
    slot: Array  # [atoms]
    orders: Array  # [slots]: the number of operations, pure translations apart; 0 without symmetry
    repeats: Array  # [slots]: there is a pure translation, if the order is not 0
    rotations: Array  # [slots, 9, MOST_OPERATIONS]: R

    def rotation(self: "Orbits[Any]", slot: Value, operation: Value, mask: Value | None = None) -> np.ndarray:
        first = slot * (9 * MOST_OPERATIONS) + operation
        return array(self.rotations.load(first + n * MOST_OPERATIONS, mask) for n in range(9)).reshape(3, 3)

    def coset(self: "Orbits[Any]", k: Trace, atom: Value, dtype: torch.dtype) -> Iterator[np.ndarray]:
        """Walk the rotations of an atom's coset, one at a time."""
        bits = self.cosets[atom]
        slot = self.slot[atom]
        for operation in k.range(0, self.orders[slot]):
            with k.when((bits >> operation) & 1):
                yield array(item.to(dtype) for item in self.rotation(slot, operation).flat).reshape(3, 3)

    def is_symmetric(self: "Orbits[Any]", atom: Value) -> Value:
        """Whether its structure is."""
        return self.orders[self.slot[atom]] > 0


def start_alone(orbits: Orbits[Pointer], atom: Value, is_active: Value) -> None:
    orbits.is_computed[atom] = is_active
    orbits.representatives[atom] = atom
    orbits.originals[atom] = atom
    orbits.site_orders[atom] = 1
