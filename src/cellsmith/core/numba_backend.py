"""Runs a trace on the CPU. Numba compiles, caches and threads it; wide values are explicit LLVM vectors.

The trace enters Numba as one intrinsic, which skips type inference and leaves nothing to the auto-vectorizer.
A compiled kernel is `entry(arguments, first program, last program + 1)`, with 8 bytes for each argument.
"""

import ctypes
import struct
import threading
from array import array
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, lru_cache, partial
from typing import Any

import numba
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from cellsmith.core.cache import cached_module
from cellsmith.core.trace import COMPARISONS, Statement, Trace

I1, I32, I64 = ir.IntType(1), ir.IntType(32), ir.IntType(64)
FLOAT_OPS = {"+": "fadd", "-": "fsub", "*": "fmul", "/": "fdiv"}
INTEGER_OPS = {"+": "add", "-": "sub", "*": "mul", "//": "sdiv", "%": "srem"}
INTEGER_OPS |= {"&": "and_", "|": "or_", "<<": "shl", ">>": "ashr"}
UNSIGNED = (torch.bool, torch.uint8, torch.uint16)
THREADED_COST = 40_000  # statements run; below this, waking threads (about 5 us) costs more than it saves

_KERNEL = """import numba
from cellsmith.core.numba_backend import inline

body = inline({name!r})

@numba.cfunc("void(CPointer(int64), int64, int64)", cache=True)
def entry(arguments, first, last):
    for program in range(first, last):
        body(arguments, program)
"""
# A thread starts on its own share, whose data its cache holds from the last kernel, then helps the others.
# Each share's counter has a cache line to itself, before the arguments.
_FORK = """import numba
from cellsmith.core.numba_backend import call, fetch_add

@numba.njit("void(int64, int64, int64, int64)", parallel=True, nogil=True, cache=True)
def fork(entry, arguments, programs, threads):
    chunk = max(1, programs // (16 * threads))
    for thread in numba.prange(threads):
        for step in range(min(threads, 4)):
            share = (numba.int64(thread) + step) % threads
            start, stop = programs * share // threads, programs * (share + 1) // threads
            first = start + fetch_add(arguments - 128 * (share + 1), chunk)
            while first < stop:
                call(entry, arguments, first, min(first + chunk, stop))
                first = start + fetch_add(arguments - 128 * (share + 1), chunk)
"""
_traces: dict[str, Trace] = {}
_pool = threading.Lock()  # Numba's fallback thread pool aborts when two callers enter it


def _scalar_type(dtype: torch.dtype) -> Any:
    if dtype.is_floating_point:
        return ir.FloatType() if dtype == torch.float32 else ir.DoubleType()
    return I1 if dtype == torch.bool else ir.IntType(8 * dtype.itemsize)


class _Lowering:
    """Replays a trace into an LLVM builder. Statement `op` is handled by the method `_op`."""

    def __init__(self, trace: Trace, builder: Any, arguments: Any, program: Any) -> None:
        self.trace, self.b, self.arguments, self.program = trace, builder, arguments, program
        self.values: list[Any] = []
        self.blocks: list[ExitStack] = []
        for s in trace.statements:
            handler = getattr(self, f"_{s.op}", self._arithmetic)
            self.values.append(handler(s, *(self.values[a] for a in s.args)))

    def type(self, dtype: Any, wide: bool) -> Any:
        return ir.VectorType(_scalar_type(dtype), self.trace.lanes) if wide else _scalar_type(dtype)

    def indices(self, numbers: Any) -> Any:
        items = [I32(n) for n in numbers]
        return ir.Constant(ir.VectorType(I32, len(items)), items)

    def call(self, name: str, result: Any, *args: Any) -> Any:
        kind = ir.FunctionType(result, [a.type for a in args])
        return self.b.call(cgutils.get_or_insert_function(self.b.module, kind, f"llvm.{name}"), args)

    def suffix(self, dtype: Any, wide: bool) -> str:
        return (
            f"v{self.trace.lanes}" * wide + f"{'f' if dtype.is_floating_point else 'i'}{8 * dtype.itemsize}"
        )

    def operand(self, s: Statement) -> Any:
        return self.trace.statements[s.args[0]].dtype

    def compare(self, op: str, dtype: torch.dtype, x: Any, y: Any) -> Any:
        if dtype.is_floating_point:
            return (self.b.fcmp_unordered if op == "!=" else self.b.fcmp_ordered)(op, x, y)
        return (self.b.icmp_unsigned if dtype in UNSIGNED else self.b.icmp_signed)(op, x, y)

    def _arithmetic(self, s: Statement, *args: Any) -> Any:
        dtype = self.operand(s)
        if s.op in COMPARISONS:
            return self.compare(s.op, dtype, *args)
        if len(args) == 1:
            name = "fabs" if s.op == "abs" else s.op
            return self.call(f"{name}.{self.suffix(dtype, s.wide)}", args[0].type, *args)
        if dtype.is_floating_point:  # fused multiply-add, but no reordering: NaN and sums stay as written
            return getattr(self.b, FLOAT_OPS[s.op])(*args, flags=("contract",))
        return getattr(self.b, INTEGER_OPS[s.op])(*args)

    def _program(self, s: Statement) -> Any:
        return self.program

    def _lane(self, s: Statement) -> Any:
        return self.indices(range(self.trace.lanes))

    def _argument(self, s: Statement) -> Any:
        return self.b.load(self.b.gep(self.arguments, [I64(s.detail)]))

    def _constant(self, s: Statement) -> Any:
        return self.type(s.dtype, False)(s.detail)

    def _neg(self, s: Statement, x: Any) -> Any:
        return self.b.fneg(x, flags=("contract",)) if self.operand(s).is_floating_point else self.b.neg(x)

    def _splat(self, s: Statement | None, x: Any) -> Any:
        one = self.b.insert_element(ir.VectorType(x.type, self.trace.lanes)(ir.Undefined), x, I32(0))
        return self.b.shuffle_vector(one, one, self.indices([0] * self.trace.lanes))

    def _cast(self, s: Statement, x: Any) -> Any:
        old, new = self.operand(s), s.dtype
        assert new is not None
        grows = old == torch.bool or new.itemsize > old.itemsize
        if old.is_floating_point:
            name = ("fpext" if grows else "fptrunc") if new.is_floating_point else "fptosi"
        elif new.is_floating_point:
            name = "uitofp" if old in UNSIGNED else "sitofp"
        else:
            name = ("zext" if old in UNSIGNED else "sext") if grows else "trunc"
        result = getattr(self.b, name)(x, self.type(new, s.wide))
        if name == "fptosi":  # NaN and overflow give some integer, not undefined behaviour
            frozen = ir.Instruction(self.b.block, result.type, "freeze", [result])
            self.b._insert(frozen)
            return frozen
        return result

    def _bitcast(self, s: Statement, x: Any) -> Any:
        return self.b.bitcast(x, self.type(s.dtype, s.wide))

    def _where(self, s: Statement, *args: Any) -> Any:
        return self.b.select(*args)

    def _shuffle(self, s: Statement, x: Any, y: Any) -> Any:
        first, stride, repeat = s.detail
        items = (first + stride * (i // repeat) for i in range(self.trace.lanes))
        return self.b.shuffle_vector(x, y, self.indices(items))

    def _sum(self, s: Statement, x: Any) -> Any:
        dtype = self.operand(s)
        while (half := x.type.count // 2) >= 1:
            low, high = (self.b.shuffle_vector(x, x, self.indices(range(i, i + half))) for i in (0, half))
            if s.op == "max":
                x = self.b.select(self.compare(">", dtype, low, high), low, high)
            else:
                x = self.b.fadd(low, high) if dtype.is_floating_point else self.b.add(low, high)
        return self.b.extract_element(x, I32(0))

    _max = _sum

    def address(self, s: Statement, dtype: torch.dtype, index: Any) -> Any:
        """One pointer, or for a gather or scatter one a lane."""
        argument, kind = s.detail
        item = _scalar_type(dtype).as_pointer()
        base = self.b.load(self.b.gep(self.arguments, [I64(argument)]))
        base.set_metadata("invariant.load", self.b.module.add_metadata([]))
        base = self.b.inttoptr(base, item)
        if kind == "spread":
            addresses = self.b.gep(base, [index], source_etype=item.pointee)
            addresses.type = ir.VectorType(item, self.trace.lanes)
            return addresses
        address = self.b.gep(base, [index])
        return self.b.bitcast(address, self.type(dtype, True).as_pointer()) if kind == "run" else address

    def _load(self, s: Statement, index: Any, mask: Any = None) -> Any:
        dtype: Any = torch.uint8 if s.dtype == torch.bool else s.dtype
        address, zero = self.address(s, dtype, index), self.type(dtype, s.wide)(None)
        if mask is None and s.detail[1] != "spread":
            value = self.b.load(address, align=dtype.itemsize)
        elif not s.wide:
            slot = cgutils.alloca_once_value(self.b, zero)
            with self.b.if_then(mask):
                self.b.store(self.b.load(address), slot)
            value = self.b.load(slot)
        else:
            name = "load.{}.p0" if s.detail[1] == "run" else f"gather.{{}}.v{self.trace.lanes}p0"
            mask = mask or self._splat(None, I1(1))
            name = "masked." + name.format(self.suffix(dtype, True))
            value = self.call(name, zero.type, address, I32(dtype.itemsize), mask, zero)
        return self.b.icmp_unsigned("!=", value, zero) if s.dtype == torch.bool else value

    def _store(self, s: Statement, value: Any, index: Any, mask: Any = None) -> None:
        dtype, kind = self.operand(s), s.detail[1]
        if dtype == torch.bool:
            dtype, value = torch.uint8, self.b.zext(value, self.type(torch.uint8, kind != "one"))
        address, suffix = self.address(s, dtype, index), self.suffix(dtype, True)
        if mask is None and kind != "spread":
            self.b.store(value, address, align=dtype.itemsize)
        elif kind == "one":
            with self.b.if_then(mask):
                self.b.store(value, address)
        elif kind == "compress":
            self.call(f"masked.compressstore.{suffix}", ir.VoidType(), value, address, mask)
        else:
            name = f"store.{suffix}.p0" if kind == "run" else f"scatter.{suffix}.v{self.trace.lanes}p0"
            mask = mask or self._splat(None, I1(1))
            self.call(f"masked.{name}", ir.VoidType(), value, address, I32(dtype.itemsize), mask)

    def _prefetch(self, s: Statement, offset: Any) -> None:
        self.call("prefetch.p0", ir.VoidType(), self.address(s, torch.uint8, offset), I32(0), I32(3), I32(1))

    def _barrier(self, s: Statement) -> None:
        """The lanes of a register are always in step."""

    def _variable(self, s: Statement, value: Any) -> Any:
        return cgutils.alloca_once_value(self.b, value)

    def _read(self, s: Statement, slot: Any) -> Any:
        return self.b.load(slot)

    def _write(self, s: Statement, slot: Any, value: Any) -> None:
        self.b.store(value, slot)

    def _loop(self, s: Statement, start: Any, stop: Any) -> Any:
        self.blocks.append(ExitStack())
        return self.blocks[-1].enter_context(cgutils.for_range_slice(self.b, start, stop, I64(s.detail)))[0]

    def _when(self, s: Statement, condition: Any) -> None:
        self.blocks.append(ExitStack())
        self.blocks[-1].enter_context(self.b.if_then(condition))

    def _end(self, s: Statement) -> None:
        self.blocks.pop().close()


def inline(name: str) -> Any:
    """The trace of this name, as a function that Numba code can call."""

    @intrinsic
    def body(typing: Any, arguments: Any, program: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            _Lowering(_traces[name], builder, *args)
            return context.get_dummy_value()

        return numba.void(arguments, program), lower

    return body


@intrinsic
def call(typing: Any, entry: Any, arguments: Any, first: Any, last: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.call(
            builder.inttoptr(args[0], ir.FunctionType(ir.VoidType(), [I64] * 3).as_pointer()), args[1:]
        )
        return context.get_dummy_value()

    return numba.void(*[numba.int64] * 4), lower


@intrinsic
def fetch_add(typing: Any, address: Any, amount: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(args[0], I64.as_pointer()), args[1], "monotonic")

    return numba.int64(numba.int64, numba.int64), lower


@cache
def _fork(digest: str) -> Any:
    threads = torch.get_num_threads()
    fork = cached_module("numba", f"fork_{digest}", _FORK).fork
    torch.set_num_threads(threads)  # starting Numba's pool resets the OpenMP count that PyTorch shares
    return fork


@lru_cache(maxsize=1)  # the setting is per calling thread, and slow to make
def _use_threads(threads: int, caller: int) -> None:
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]


def _cost(trace: Trace) -> int:
    """Statements that one program runs, taking a loop to make 16 passes."""
    total, weights = 0, [1]
    for s in trace.statements:
        total += weights[-1]
        if s.op in ("loop", "when"):
            weights.append(weights[-1] * (16 if s.op == "loop" else 1))
        elif s.op == "end":
            weights.pop()
    return total


def build(name: str, trace: Trace, kinds: tuple[Any, ...], version: str) -> Callable[[int, tuple], None]:
    _traces[name] = trace
    entry = cached_module("numba", name, _KERNEL.format(name=name)).entry
    del _traces[name]
    serial = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)(entry.address)
    pack = struct.Struct("".join("d" if kind is float else "q" for kind in kinds)).pack
    threaded_from = max(2, THREADED_COST // _cost(trace))

    def bind(programs: int, args: tuple, threaded: bool) -> Callable[[], None]:
        packed = pack(*[a.data_ptr() if isinstance(a, torch.Tensor) else a for a in args])
        call: Any = partial(spread, programs, packed) if threaded else partial(serial, packed, 0, programs)
        call.arguments = args  # keeps the tensors alive
        return call

    def launch(programs: int, args: tuple) -> None:
        packed = pack(*[a.data_ptr() if isinstance(a, torch.Tensor) else a for a in args])
        if programs < threaded_from:
            serial(packed, 0, programs)
        else:
            spread(programs, packed)

    def spread(programs: int, packed: bytes) -> None:
        if (threads := torch.get_num_threads()) == 1:
            serial(packed, 0, programs)
            return
        shared = array("q", bytes(128 * threads) + packed)
        with _pool:
            fork = _fork(version)
            _use_threads(threads, threading.get_ident())
            fork(entry.address, shared.buffer_info()[0] + 128 * threads, programs, threads)

    launch.bind = bind  # type: ignore[attr-defined]
    return launch
