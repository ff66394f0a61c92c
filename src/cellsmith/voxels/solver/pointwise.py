"""Kernels that treat every item of a field alike. A program takes one chunk: whole runs of lanes in a row."""

from collections.abc import Iterator
from typing import Any

import torch

from cellsmith.core.device import Device
from cellsmith.core.kernels.launch import Count, blocks
from cellsmith.core.kernels.trace import Trace, Value

CPU_RUNS = 64  # in a chunk
GPU_LANES = 128
GPU_PROGRAMS = 8_448  # the most for a field: four times what an H100 holds at once


def lanes(device: Device) -> int:
    return GPU_LANES if device.triton else device.lanes


def chunk_runs(runs: Count, triton: bool) -> Count | int:
    """How many of these runs go to one program. On a GPU each waits for the one before, so few do."""
    return blocks(runs, GPU_PROGRAMS) if triton else CPU_RUNS


def programs(device: Device, size: int) -> int:
    """For one field of `size` items."""
    runs = blocks(size, lanes(device))
    return blocks(runs, chunk_runs(runs, device.triton))


def _chunk(k: Trace, size: Value) -> Any:
    """Items in a program: a Python number on a CPU."""
    return k.lanes * chunk_runs(blocks(size, k.lanes), k.triton)


def slot_of(k: Trace, size: Value) -> Value:
    """In a launch with `programs` for each slot."""
    return k.program // blocks(size, _chunk(k, size))


def walk(k: Trace, size: Value, components: int) -> Iterator[tuple[Value, Value, Value, Value]]:
    """Loop over a program's chunk of the nodes: component, node, index in the slot's field, and mask."""
    chunk = _chunk(k, size)
    first = k.program % blocks(size, chunk) * chunk
    for i in k.range(0, components):
        for start in k.range(first, k.minimum(first + chunk, size), k.lanes):
            inside = k.lane < k.minimum(size - start, k.lanes).to(torch.int32)
            yield i, start + k.lane, i * size + start + k.lane, inside
