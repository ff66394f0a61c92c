"""Where features lie in memory, and what the engine's kernels share.

An atom's features are one row: irrep after irrep, each as [2 l + 1, channels]. Every run of channels is
padded with zeros to whole lanes, so that no kernel needs a mask.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch

from cellsmith.core.device import Device
from cellsmith.core.kernels.fingerprint import fingerprint
from cellsmith.core.kernels.launch import blocks
from cellsmith.core.kernels.trace import Number
from cellsmith.potentials.engine.network import Irrep, Space

NEGLIGIBLE = 1e-20  # smaller weights are set to zero: their products would be subnormal, and slow


class Layout:
    def __init__(self, space: Space, lanes: int) -> None:
        self.space = space
        self.runs: dict[Irrep, list[int]] = {}  # their first channels
        self.width: dict[Irrep, int] = {}
        self.offset: dict[Irrep, int] = {}
        self.size = 0
        for irrep, runs in space.items():
            self.runs[irrep] = [0, *accumulate(blocks(run, lanes) * lanes for run in runs)]
            self.width[irrep] = self.runs[irrep][-1]
            self.offset[irrep] = self.size
            self.size += (2 * irrep[0] + 1) * self.width[irrep]

    def channels(self, irrep: Irrep) -> torch.Tensor:
        """The padded position of each true channel."""
        runs = zip(self.runs[irrep], self.space[irrep], strict=False)
        return torch.cat([start + torch.arange(count) for start, count in runs])

    def components(self, irrep: Irrep, run: int = 0) -> tuple[int, ...]:
        """Where a run of channels starts in a row, for each m."""
        first = self.offset[irrep] + self.runs[irrep][run]
        return tuple(first + m * self.width[irrep] for m in range(2 * irrep[0] + 1))


@dataclass(frozen=True, eq=False)
class Plan:
    """The base of a kernel's constants, which are plain data. A subclass passes `eq=False` too.

    Equal plans share a kernel, so a model that is loaded again compiles nothing.
    """

    @cached_property
    def fingerprint(self) -> str:
        """Taken once, so that a launch hashes no tables."""
        return fingerprint(self)

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and other.fingerprint == self.fingerprint


def upload(device: Device, weights: torch.Tensor) -> torch.Tensor:
    return device.tensor(torch.nn.functional.hardshrink(weights.to(device.dtype), NEGLIGIBLE))


def combine(terms: Iterable[tuple[float, Number]]) -> Number:
    """The sum of coefficient x value. Signs go into the additions, so that equal products are shared."""
    total: Number = 0
    for coefficient, value in terms:
        product = abs(coefficient) * value
        total = total + product if coefficient > 0 else total - product
    return total
