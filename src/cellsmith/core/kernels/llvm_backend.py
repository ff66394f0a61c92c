"""Runs kernels on the CPU: keeps their machine code, loads it, and spreads a launch over PyTorch's threads.

The cache holds two kinds of file, each with a checksum. An object file is named after its trace. A link
leads to it from the kernel's recipe and the package's source, so that a warm start traces nothing.
Callers build one kernel at a time. Launches may come from any number of threads.
"""

import ctypes
import logging
import struct
from array import array
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import llvmlite
import torch
from llvmlite import binding

from cellsmith.core.cache import recall, store, unwritable
from cellsmith.core.kernels import links
from cellsmith.core.kernels.fingerprint import digest
from cellsmith.core.kernels.threads import run_on_threads
from cellsmith.core.kernels.trace import Trace

FOLDER = "cpu"
THREADED_COST = 40_000  # statements run; below this, waking threads (about 5 us) costs more than it saves
LOOP_PASSES = 16  # what a loop is taken to make, in a kernel's cost
LINE_WORDS = 16  # 128 bytes: the longest cache line, or the pair that a CPU fetches together

binding.initialize_native_target()
binding.initialize_native_asmprinter()
_CPU = binding.get_host_cpu_name()
_FEATURES = binding.get_host_cpu_features().flatten()
_LOWERING = [digest(Path(__file__).with_stem(stem).read_bytes()) for stem in ("llvm_lowering", "llvm_source")]
# Machines of several kinds may share a cache.
VERSION = digest(repr((_LOWERING, llvmlite.__version__, binding.get_process_triple(), _CPU, _FEATURES)))

Kinds = tuple[torch.dtype | type, ...]  # of the arguments: a tensor's dtype, int or float
FlatArguments = tuple[torch.Tensor | float, ...]
_Entry = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)


def _machine() -> binding.TargetMachine:
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(cpu=_CPU, features=_FEATURES, opt=3, jit=True)


_engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine())
_addresses: dict[str, int] = {}


@cache
def _warn_once(text: str) -> None:
    logging.getLogger("cellsmith").warning(text)


def _link(name: str, code: bytes) -> None:
    _engine.add_object_file(binding.ObjectFileRef.from_data(code))
    _addresses[name] = _engine.get_function_address(name)


def _load(name: str) -> bool:
    """Whether this function is now in memory, as it was before or from the cache."""
    if name in _addresses:
        return True
    code = recall(FOLDER, f"{name}.o")
    if code:
        _link(name, code)
    return bool(code)


def _keep(name: str, code: bytes) -> None:
    _link(name, code)
    try:
        store(FOLDER, f"{name}.o", code)
    except OSError as error:
        _warn_once(f"{unwritable(error)}. Until then, every run compiles its kernels again.")


@cache
def _worker() -> int:
    name = f"worker_{LINE_WORDS}_{VERSION}"
    if not _load(name):
        from cellsmith.core.kernels.llvm_lowering import compile_worker

        _keep(name, compile_worker(name, LINE_WORDS, _machine()))
    return _addresses[name]


def _cost(trace: Trace) -> int:
    """Statements that one program runs."""
    total = 0
    weights = [1]
    for s in trace.statements:
        total += weights[-1]
        if s.op == "loop":
            weights.append(weights[-1] * LOOP_PASSES)
        elif s.op == "when":
            weights.append(weights[-1])
        elif s.op == "end":
            weights.pop()
    return total


class CpuLauncher:
    def __init__(self, address: int, cost: int, kinds: Kinds) -> None:
        self._address = address
        self._serial = _Entry(address)
        self._worker = _worker()
        self._pack = struct.Struct("".join("d" if kind is float else "q" for kind in kinds)).pack
        self._threaded_from = max(2, THREADED_COST // cost)

    def _packed(self, args: FlatArguments) -> bytes:
        return self._pack(*[a.data_ptr() if isinstance(a, torch.Tensor) else a for a in args])

    def __call__(self, programs: int, args: FlatArguments) -> None:
        if programs < self._threaded_from:
            self._serial(self._packed(args), 0, programs)
        else:
            self._spread(programs, self._packed(args))

    def bind(self, programs: int, args: FlatArguments, threaded: bool | None) -> Callable[[], None]:
        if threaded is None:
            threaded = programs >= self._threaded_from
        packed = self._packed(args)
        if threaded:
            call = partial(self._spread, programs, packed)
        else:
            call = partial(self._serial, packed, 0, programs)
        vars(call)["arguments"] = args  # keeps the tensors alive
        return call

    def _spread(self, programs: int, packed: bytes) -> None:
        threads = torch.get_num_threads()
        if threads == 1:
            self._serial(packed, 0, programs)
            return
        job = array("q", bytes(8 * LINE_WORDS * (1 + threads)) + packed)  # as `compile_worker` lays it out
        job[:3] = array("q", (self._address, programs, threads))
        run_on_threads(threads, self._worker, job.buffer_info()[0])


def build(traced: Callable[[str], tuple[str, Trace]], kinds: Kinds, recipe: str | None) -> CpuLauncher:
    """`traced(version)` gives the kernel's name and trace. It is called only if `recipe` leads to no code."""
    target = links.follow(FOLDER, recipe, VERSION)
    if target:
        name, stored_cost = target.split()
        if _load(name):
            return CpuLauncher(_addresses[name], int(stored_cost), kinds)
    name, trace = traced(VERSION)
    cost = _cost(trace)
    if not _load(name):
        from cellsmith.core.kernels.llvm_lowering import compile_kernel  # a warm start needs no compiler

        _keep(name, compile_kernel(name, trace, _machine()))
    links.leave(FOLDER, recipe, VERSION, f"{name} {cost}")
    return CpuLauncher(_addresses[name], cost, kinds)
