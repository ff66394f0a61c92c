"""PyTorch's pool of CPU threads, which kernels share with PyTorch's own operations."""

import ctypes
import os

import torch

OMP_PAUSE_SOFT = 1  # in OpenMP 5

_library = ctypes.CDLL("torch_cpu.dll" if os.name == "nt" else torch._C.__file__)
_parallel_for = _library.torch_parallel_for  # in PyTorch's stable C interface
_parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2


def run_on_threads(threads: int, function: int, argument: int) -> None:
    """Call the C `function(first thread, last thread + 1, argument)` so that it covers each thread once."""
    if _parallel_for(0, threads, 1, function, argument):
        raise RuntimeError("PyTorch could not run a kernel on its threads")


# A forked process, as `multiprocessing` makes by default, would wait for ever for GNU OpenMP's threads, which
# it does not inherit. So they end before a fork, and both processes start new ones when they need them.
if hasattr(os, "register_at_fork") and hasattr(_library, "omp_pause_resource_all"):
    os.register_at_fork(before=lambda: _library.omp_pause_resource_all(OMP_PAUSE_SOFT))
