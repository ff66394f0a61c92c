"""Numbers stored in 16 bits: the upper half of a float32, which keeps its range and errs by 0.4% at most."""

import torch

from cellsmith.core.kernels.trace import Pointer, Trace, Value

HALF = torch.int16  # the type of a tensor that holds them
BITS = 16


def packed(k: Trace, value: Value, target: Pointer) -> Value:
    """What to store in `target`, which may hold halves. They are rounded to the nearest."""
    if target.dtype != HALF:
        return value
    return (k.bitcast(value.to(torch.float32), torch.int32) + 2 ** (BITS - 1)) >> BITS


def unpacked(k: Trace, stored: Value) -> Value:
    """The number that was loaded, which may be a half."""
    if stored.dtype != HALF:
        return stored
    return k.bitcast(stored.to(torch.int32) << BITS, torch.float32)
