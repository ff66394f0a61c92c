"""Where features lie in memory, and what the engine's kernels share.

An atom's features are one row: irrep after irrep, each as [2 l + 1, channels]. Every run of channels is
padded with zeros to whole lanes, so that no kernel needs a mask.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from cellsmith.core.device import Device
from cellsmith.core.kernels.fingerprint import fingerprint
from cellsmith.core.kernels.launch import blocks
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.potentials.engine.network import Irrep, Space
from cellsmith.potentials.neighbours import Neighbours

NEGLIGIBLE = 1e-20  # smaller weights are set to zero: their products would be subnormal, and slow


class Layout:
    def __init__(self, space: Space, lanes: int) -> None:
        self.space = space
        padded = {irrep: [blocks(run, lanes) * lanes for run in runs] for irrep, runs in space.items()}
        self.runs = {irrep: [0, *accumulate(sizes)] for irrep, sizes in padded.items()}  # first channels
        self.width = {irrep: starts[-1] for irrep, starts in self.runs.items()}
        *offsets, self.size = accumulate(((2 * l + 1) * self.width[l, p] for l, p in space), initial=0)
        self.offset = dict(zip(space, offsets, strict=True))

    def channels(self, irrep: Irrep) -> torch.Tensor:
        """The padded position of each true channel."""
        runs = zip(self.runs[irrep], self.space[irrep], strict=False)
        return torch.cat([start + torch.arange(count) for start, count in runs])

    def components(self, irrep: Irrep, run: int = 0) -> tuple[int, ...]:
        """Where a run of channels starts in a row, for each m."""
        first = self.offset[irrep] + self.runs[irrep][run]
        return tuple(first + m * self.width[irrep] for m in range(2 * irrep[0] + 1))


class Plan:
    """A kernel's constants. Equal plans share a kernel, so a model that is loaded again compiles nothing."""

    def __init__(self, **items: Any) -> None:
        self.__dict__.update(items)
        self.fingerprint = fingerprint(items)  # taken once, so that a launch hashes no tables

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and other.fingerprint == self.fingerprint

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)


@dataclass
class Graph:
    """The atoms and edges of a batch, as the engine's kernels read them."""

    neighbours: Neighbours
    nodes: torch.Tensor  # [1 + atoms]: the number of active atoms, then their rows, then the other rows
    elements: torch.Tensor  # [atoms]
    knots: torch.Tensor  # [atoms, width]: each edge's first row in the radial tables
    records: torch.Tensor  # [atoms, width / lanes, field, lanes]: spline weights and harmonics
    adjoints: torch.Tensor  # [atoms, width, harmonics]: dE/dr, then dE/dY for l > 0

    @property
    def atoms(self) -> int:
        return len(self.elements)


def node(k: Trace, nodes: Pointer) -> Iterator[Value]:
    """Yield this program's atom, if there are that many active ones."""
    with k.when(k.program < nodes[0]):
        yield nodes[k.program + 1]


def upload(device: Device, weights: torch.Tensor) -> torch.Tensor:
    return device.tensor(torch.nn.functional.hardshrink(weights.to(device.dtype), NEGLIGIBLE))


def combine(terms: Iterable[tuple[float, Any]]) -> Any:
    """The sum of coefficient x value. Signs go into the additions, so that equal products are shared."""
    total: Any = 0
    for coefficient, value in terms:
        product = abs(coefficient) * value
        total = total + product if coefficient > 0 else total - product
    return total
