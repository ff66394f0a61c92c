"""Loops that many kernels share."""

from collections.abc import Iterator

import torch

from cellsmith.core.kernels.trace import Number, Trace, Value


def span(k: Trace, start: Number, count: Number) -> Iterator[tuple[Value, Value]]:
    """Walk `count` items from `start`, a lane each. Yield their index, and which lanes exist."""
    for first in k.range(0, count, k.lanes):
        yield first + start + k.lane, k.lane < k.convert(count - first, torch.int32, False)
