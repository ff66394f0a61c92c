"""Runs a trace on a CUDA or ROCm GPU, through Triton."""

import os
import struct
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from cellsmith.core.cache import cache_folder, cached_module
from cellsmith.core.device import INTERPRETED
from cellsmith.core.trace import Trace
from cellsmith.core.triton_source import source

MOST_WARPS = 8


def compile_for(module: ModuleType, target: Any) -> Any:
    """The binary of a module that `source` wrote, for a Triton `GPUTarget`."""
    import triton

    options = {
        # More threads than lanes would run each lane twice, and the twins would race.
        "num_warps": min(max(module.LANES // target.warp_size, 1), MOST_WARPS),
        "enable_fp_fusion": True,
        "sanitize_overflow": False,  # its checks are only compiled, to be dropped again
    }
    return triton.compile(triton.compiler.ASTSource(module.entry, module.SIGNATURE), target, options)


def _bits(number: float) -> int:
    """Triton would round a Python float to float32."""
    return struct.unpack("q", struct.pack("d", number))[0]


def build(name: str, trace: Trace, kinds: tuple[Any, ...], version: str) -> Callable[[int, tuple], None]:
    os.environ.setdefault("TRITON_CACHE_DIR", str(cache_folder("gpu")))
    module = cached_module("triton", name, source(name.rpartition("_")[0], trace, kinds))
    binaries: dict[torch.device, Any] = {}

    def launch(programs: int, args: tuple) -> None:
        values = [_bits(a) if isinstance(a, float) else a for a in args]
        if INTERPRETED:
            module.entry[(programs,)](*values)
            return
        where = args[0].device
        with torch.cuda.device(where):
            if where not in binaries:
                from triton.runtime import driver

                binaries[where] = compile_for(module, driver.active.get_current_target())
            binaries[where][programs, 1, 1](*values)

    return launch
