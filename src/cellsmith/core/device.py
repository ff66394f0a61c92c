"""Where the work runs, and in which precision."""

import math
import os
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from cellsmith.core.defaults import DEVICE, PRECISION
from cellsmith.core.errors import InputError
from cellsmith.core.memory import free_host_bytes
from cellsmith.core.options import as_choice

PRECISIONS = {"single": torch.float32, "double": torch.float64}
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"  # run the GPU path on the CPU, for tests
CPU_LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
GPU_LANES = 32
HUGE_BYTES = 2**22  # from here NumPy asks for huge pages
LINE_BYTES = 64  # of a cache


def uses_triton(where: torch.device) -> bool:
    return where.type == "cuda" or INTERPRETED


def native_lanes(where: torch.device) -> int:
    """Lanes in a float32 register of the CPU, or in a warp."""
    return GPU_LANES if uses_triton(where) else CPU_LANES


@dataclass(frozen=True)
class Device:
    where: torch.device
    dtype: torch.dtype  # of features and fields; sums and optimizer state are float64 regardless
    automatic: bool = field(default=False, compare=False)  # nobody asked for it, so a job may leave it

    def on_cpu(self) -> "Device":
        return replace(self, where=torch.device("cpu"))

    @property
    def triton(self) -> bool:
        return uses_triton(self.where)

    @property
    def lanes(self) -> int:
        return native_lanes(self.where)

    @property
    def precision(self) -> str:
        return "single" if self.dtype == torch.float32 else "double"

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype or self.dtype, device=self.where)

    def large_zeros(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        """On a CPU, NumPy allocates them. Its huge pages fault far less often, and only once used."""
        dtype = dtype or self.dtype
        size = math.prod(shape) * dtype.itemsize
        if self.where.type == "cuda" or size < HUGE_BYTES:
            return self.zeros(*shape, dtype=dtype)
        memory = torch.from_numpy(np.zeros(size + LINE_BYTES, np.uint8))
        first = -memory.data_ptr() % LINE_BYTES
        return memory[first : first + size].view(dtype).view(shape)

    def tensor(self, values: object, dtype: torch.dtype | None = None) -> torch.Tensor:
        """A contiguous copy of host data. To a GPU it goes through pinned memory, without a wait."""
        host = torch.asarray(values, dtype=dtype or self.dtype, copy=True).contiguous()
        return host if self.where.type == "cpu" else host.pin_memory().to(self.where, non_blocking=True)

    def free_bytes(self) -> int:
        if self.where.type == "cuda":
            idle = torch.cuda.memory_reserved(self.where) - torch.cuda.memory_allocated(self.where)
            return torch.cuda.mem_get_info(self.where)[0] + idle
        return free_host_bytes()

    def __str__(self) -> str:
        if self.where.type == "cuda":
            return torch.cuda.get_device_name(self.where)
        threads = torch.get_num_threads()
        return "CPU, 1 thread" if threads == 1 else f"CPU, {threads} threads"


def choose_device(name: str | torch.device | Device | None = None, precision: str = PRECISION) -> Device:
    """`name` is cpu, cuda (ROCm too) or cuda:N. None and auto take a GPU where there is one.

    This does not start the GPU, which `trust.place` may yet pass over.
    """
    dtype = PRECISIONS[as_choice("precision", precision, PRECISIONS)]
    if isinstance(name, Device):
        return replace(name, dtype=dtype)
    text = str(DEVICE if name is None else name).strip().lower()
    automatic = text == "auto"
    if text == "cpu" or (automatic and not torch.cuda.device_count()):
        return Device(torch.device("cpu"), dtype)
    kind, _, number = text.partition(":")
    if not automatic and (kind != "cuda" or not (number or "0").isdigit()):
        raise InputError(f"unknown device {name!r}; choose auto, cpu, cuda (also for ROCm) or cuda:N")
    if int(number or 0) >= torch.cuda.device_count():
        raise InputError(f"device {text} was asked for, but PyTorch sees {torch.cuda.device_count()} GPUs")
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return Device(torch.device("cuda", int(number or current)), dtype, automatic)
