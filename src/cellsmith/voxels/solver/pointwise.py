"""Kernels that treat every item of a field alike. A program takes one chunk: whole runs of lanes in a row."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from cellsmith.core.device import Device
from cellsmith.core.kernels.launch import Count, blocks
from cellsmith.core.kernels.trace import Trace, Value

CPU_RUNS = 64  # in a chunk
GPU_LANES = 128
GPU_PROGRAMS = 8_448  # the most for a field: four times what an H100 holds at once


class FieldItem(NamedTuple):
    component: Value
    node: Value
    offset: Value  # in the slot's field
    inside: Value  # the lanes that exist


def lanes(device: Device) -> int:
    return GPU_LANES if device.triton else device.lanes


def chunk_runs(runs: Count, triton: bool) -> Count | int:
    """How many of these runs go to one program. On a GPU each waits for the one before, so few do."""
    return blocks(runs, GPU_PROGRAMS) if triton else CPU_RUNS


def programs(device: Device, size: int) -> int:
    """For one field of `size` items."""
    runs = blocks(size, lanes(device))
    return blocks(runs, chunk_runs(runs, device.triton))


def _chunk(k: Trace, size: Value) -> Value:
    """Items in a program."""
    return k.convert(k.lanes * chunk_runs(blocks(size, k.lanes), k.triton), torch.int64, wide=False)


def _chunks(k: Trace, size: Value) -> Value:
    """Programs for a field."""
    chunk = _chunk(k, size)
    return (size + (chunk - 1)) // chunk


def slot_of(k: Trace, size: Value) -> Value:
    """In a launch with `programs` for each slot."""
    return k.program // _chunks(k, size)


def walk(k: Trace, size: Value, components: int) -> Iterator[FieldItem]:
    """Loop over a program's chunk of the nodes, for each component."""
    chunk = _chunk(k, size)
    first = k.program % _chunks(k, size) * chunk
    for i in k.range(0, components):
        for start in k.range(first, k.minimum(first + chunk, size), k.lanes):
            inside = k.lane < k.minimum(size - start, k.lanes).to(torch.int32)
            yield FieldItem(i, start + k.lane, i * size + start + k.lane, inside)
