"""Turns a trace into machine code through LLVM. Wide values are explicit vectors, not left to a vectorizer.

A compiled kernel is `name(arguments, first program, last program + 1)`, with 8 bytes for each argument.
"""

import struct
from collections.abc import Iterable
from contextlib import ExitStack

import torch
from llvmlite import binding

from cellsmith.core.kernels.llvm_source import Function, Operand, i32, i64
from cellsmith.core.kernels.trace import COMPARISONS, Statement, Trace

FLOAT_OPS = {"+": "fadd", "-": "fsub", "*": "fmul", "/": "fdiv"}
INTEGER_OPS = {"+": "add", "-": "sub", "*": "mul", "//": "sdiv", "%": "srem"}
INTEGER_OPS |= {"&": "and", "|": "or", "^": "xor", "<<": "shl", ">>": "ashr"}
PREDICATES = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
UNSIGNED = (torch.bool, torch.uint8, torch.uint16)
PREFETCH_FLAGS = (i32(0), i32(3), i32(1))  # for reading, into the nearest cache, of data
CHUNKS = 16  # in a thread's share of the programs
SHARES_VISITED = 4  # by one thread: its own, and then those that it helps with


def _scalar_type(dtype: torch.dtype) -> str:
    if dtype.is_floating_point:
        return "float" if dtype == torch.float32 else "double"
    return "i1" if dtype == torch.bool else f"i{8 * dtype.itemsize}"


def _literal(number: float, dtype: torch.dtype) -> str:
    """A float of either width is written as the bits of a double, which must fit that width exactly."""
    if not dtype.is_floating_point:
        return str(number)
    if dtype == torch.float32:
        (number,) = struct.unpack("f", struct.pack("f", number))
    return f"0x{struct.pack('>d', number).hex()}"


def _indices(numbers: Iterable[int]) -> Operand:
    items = [f"i32 {number}" for number in numbers]
    return Operand(f"<{len(items)} x i32>", f"<{', '.join(items)}>")


def _comparison(op: str, dtype: torch.dtype) -> str:
    """The instruction. Only != holds for NaN."""
    if dtype.is_floating_point:
        return "fcmp une" if op == "!=" else f"fcmp o{PREDICATES[op]}"
    if op in ("==", "!="):
        return f"icmp {PREDICATES[op]}"
    return f"icmp {'u' if dtype in UNSIGNED else 's'}{PREDICATES[op]}"


def _conversion(old: torch.dtype, new: torch.dtype) -> str:
    """The instruction that converts one to the other."""
    grows = old == torch.bool or new.itemsize > old.itemsize
    if old.is_floating_point and new.is_floating_point:
        return "fpext" if grows else "fptrunc"
    if old.is_floating_point:
        return "fptosi"
    if new.is_floating_point:
        return "uitofp" if old in UNSIGNED else "sitofp"
    if grows:
        return "zext" if old in UNSIGNED else "sext"
    return "trunc"


class _Lowering:
    """Replays a trace into a function. Statement `op` is handled by the method `_op`."""

    def __init__(self, trace: Trace, function: Function, arguments: Operand, program: Operand) -> None:
        self.trace = trace
        self.f = function
        self.arguments = arguments
        self.program = program
        self.values: list[Operand] = []
        self.blocks: list[ExitStack] = []
        for s in trace.statements:
            handler = getattr(self, f"_{s.op}", self._arithmetic)
            self.values.append(handler(s, *(self.values[a] for a in s.args)))

    def vector(self, item: str) -> str:
        return f"<{self.trace.lanes} x {item}>"

    def type(self, dtype: torch.dtype, wide: bool) -> str:
        return self.vector(_scalar_type(dtype)) if wide else _scalar_type(dtype)

    def result(self, s: Statement) -> str:
        return self.type(s.result_type, s.wide)

    def suffix(self, dtype: torch.dtype, wide: bool) -> str:
        """A type as the names of intrinsics spell it, such as i64 or v8f32."""
        kind = "f" if dtype.is_floating_point else "i"
        scalar = f"{kind}{8 * dtype.itemsize}"
        return f"v{self.trace.lanes}{scalar}" if wide else scalar

    def operand(self, s: Statement) -> torch.dtype:
        """The type of the first operand."""
        return self.trace.statements[s.args[0]].result_type

    def every_lane(self) -> Operand:
        return self._splat(None, Operand("i1", "1"))

    def _arithmetic(self, s: Statement, *args: Operand) -> Operand:
        dtype = self.operand(s)
        if s.op in COMPARISONS:
            return self.f.binary(_comparison(s.op, dtype), args[0], args[1], self.result(s))
        if len(args) == 1:
            name = "fabs" if s.op == "abs" else s.op
            return self.f.intrinsic(f"{name}.{self.suffix(dtype, s.wide)}", args[0].type, *args)
        if dtype.is_floating_point:  # fused multiply-add, but no reordering: NaN and sums stay as written
            return self.f.binary(f"{FLOAT_OPS[s.op]} contract", args[0], args[1])
        return self.f.binary(INTEGER_OPS[s.op], args[0], args[1])

    def _program(self, s: Statement) -> Operand:
        return self.program

    def _lane(self, s: Statement) -> Operand:
        return _indices(range(self.trace.lanes))

    def _argument(self, s: Statement) -> Operand:
        return self.f.load("i64", self.f.item("i64", self.arguments, i64(s.detail)))

    def _constant(self, s: Statement) -> Operand:
        return Operand(self.result(s), _literal(s.detail, s.result_type))

    def _neg(self, s: Statement, x: Operand) -> Operand:
        if self.operand(s).is_floating_point:
            return self.f.value(x.type, f"fneg contract {x}")
        return self.f.binary("sub", Operand(x.type, "zeroinitializer"), x)

    def _splat(self, s: Statement | None, x: Operand) -> Operand:
        kind = self.vector(x.type)
        one = self.f.value(kind, f"insertelement {kind} undef, {x}, i32 0")
        return self.f.value(kind, f"shufflevector {one}, {one}, {self.vector('i32')} zeroinitializer")

    def _cast(self, s: Statement, x: Operand) -> Operand:
        name = _conversion(self.operand(s), s.result_type)
        result = self.f.convert(name, x, self.result(s))
        if name == "fptosi":  # NaN and overflow give some integer, not undefined behaviour
            return self.f.value(result.type, f"freeze {result}")
        return result

    def _bitcast(self, s: Statement, x: Operand) -> Operand:
        return self.f.convert("bitcast", x, self.result(s))

    def _where(self, s: Statement, *args: Operand) -> Operand:
        return self.f.select(*args)

    def _shuffle(self, s: Statement, x: Operand, y: Operand) -> Operand:
        first, stride, repeat = s.detail
        items = (first + stride * (i // repeat) for i in range(self.trace.lanes))
        return self.f.value(x.type, f"shufflevector {x}, {y}, {_indices(items)}")

    def _sum(self, s: Statement, x: Operand) -> Operand:
        dtype = self.operand(s)
        half = self.trace.lanes // 2
        while half:
            kind = f"<{half} x {_scalar_type(dtype)}>"
            low = self.f.value(kind, f"shufflevector {x}, {x}, {_indices(range(half))}")
            high = self.f.value(kind, f"shufflevector {x}, {x}, {_indices(range(half, 2 * half))}")
            if s.op == "max":
                x = self.f.select(
                    self.f.binary(_comparison(">", dtype), low, high, f"<{half} x i1>"), low, high
                )
            else:
                x = self.f.binary("fadd" if dtype.is_floating_point else "add", low, high)
            half //= 2
        return self.f.value(_scalar_type(dtype), f"extractelement {x}, i32 0")

    _max = _sum

    def address(self, s: Statement, dtype: torch.dtype, index: Operand) -> Operand:
        """One pointer, or for a gather or scatter one a lane."""
        argument, kind = s.detail
        bits = self.f.load("i64", self.f.item("i64", self.arguments, i64(argument)), "!invariant.load !{}")
        base = self.f.convert("inttoptr", bits, "ptr")
        return self.f.item(
            _scalar_type(dtype), base, index, self.vector("ptr") if kind == "spread" else "ptr"
        )

    def _load(self, s: Statement, index: Operand, mask: Operand | None = None) -> Operand:
        _, kind = s.detail
        dtype = torch.uint8 if s.dtype == torch.bool else s.result_type
        address = self.address(s, dtype, index)
        zero = Operand(self.type(dtype, s.wide), "zeroinitializer")
        if mask is None and kind != "spread":
            value = self.f.load(zero.type, address, f"align {dtype.itemsize}")
        elif mask is not None and not s.wide:
            slot = self.f.variable(zero)
            with self.f.when(mask):
                self.f.store(self.f.load(zero.type, address), slot)
            value = self.f.load(zero.type, slot)
        else:
            suffix = self.suffix(dtype, True)
            name = f"load.{suffix}.p0" if kind == "run" else f"gather.{suffix}.v{self.trace.lanes}p0"
            mask = mask or self.every_lane()
            value = self.f.intrinsic(f"masked.{name}", zero.type, address, i32(dtype.itemsize), mask, zero)
        return self.f.binary("icmp ne", value, zero, self.result(s)) if s.dtype == torch.bool else value

    def _store(self, s: Statement, value: Operand, index: Operand, mask: Operand | None = None) -> None:
        _, kind = s.detail
        dtype = self.operand(s)
        if dtype == torch.bool:
            dtype = torch.uint8
            value = self.f.convert("zext", value, self.type(dtype, kind != "one"))
        address = self.address(s, dtype, index)
        suffix = self.suffix(dtype, True)
        if mask is None and kind != "spread":
            self.f.store(value, address, f"align {dtype.itemsize}")
            return
        mask = mask or self.every_lane()
        if kind == "one":
            with self.f.when(mask):
                self.f.store(value, address)
        elif kind == "compress":
            self.f.do_intrinsic(f"masked.compressstore.{suffix}", value, address, mask)
        else:
            name = f"store.{suffix}.p0" if kind == "run" else f"scatter.{suffix}.v{self.trace.lanes}p0"
            self.f.do_intrinsic(f"masked.{name}", value, address, i32(dtype.itemsize), mask)

    def _prefetch(self, s: Statement, offset: Operand) -> None:
        self.f.do_intrinsic("prefetch.p0", self.address(s, torch.uint8, offset), *PREFETCH_FLAGS)

    def _barrier(self, s: Statement) -> None:
        """The lanes of a register are always in step."""

    def _variable(self, s: Statement, value: Operand) -> Operand:
        return self.f.variable(value)

    def _read(self, s: Statement, slot: Operand) -> Operand:
        return self.f.load(self.result(s), slot)

    def _write(self, s: Statement, slot: Operand, value: Operand) -> None:
        self.f.store(value, slot)

    def _loop(self, s: Statement, start: Operand, stop: Operand) -> Operand:
        self.blocks.append(ExitStack())
        return self.blocks[-1].enter_context(self.f.range(start, stop, s.detail))

    def _when(self, s: Statement, condition: Operand) -> None:
        self.blocks.append(ExitStack())
        self.blocks[-1].enter_context(self.f.when(condition))

    def _end(self, s: Statement) -> None:
        self.blocks.pop().close()


def _compiled(function: Function, machine: binding.TargetMachine) -> bytes:
    """Optimize the function, and return its object file."""
    with binding.create_context() as context, binding.parse_assembly(function.module(), context) as module:
        module.triple = machine.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        options = binding.create_pipeline_tuning_options(speed_level=3)
        options.slp_vectorization = False
        with (
            binding.create_pass_builder(machine, options) as passes,
            passes.getModulePassManager() as manager,
        ):
            manager.run(module, passes)
        return machine.emit_object(module)


def compile_kernel(name: str, trace: Trace, machine: binding.TargetMachine) -> bytes:
    function = Function(name, "ptr", "i64", "i64")
    arguments, first, stop = function.arguments
    with function.range(first, stop) as program:
        _Lowering(trace, function, arguments, program)
    return _compiled(function, machine)


def compile_worker(name: str, line: int, machine: binding.TargetMachine) -> bytes:
    """`name(first thread, last thread + 1, job)` runs those threads' part of a launch.

    A thread starts on its own share of the programs, whose data its cache holds from the last kernel, then
    helps the next ones. `job` is in lines of `line` words, so that no two counters share a cache line: one
    with the kernel, the programs and the threads; one for each share's counter; then the kernel's arguments.
    """
    f = Function(name, "i64", "i64", "ptr")
    first_thread, stop_thread, job = f.arguments
    address, programs, threads = (f.load("i64", f.item("i64", job, i64(word))) for word in range(3))

    def after_header(lines: Operand) -> Operand:
        return f.item("i64", job, f.binary("mul", f.binary("add", lines, i64(1)), i64(line)))

    def minimum(a: Operand, b: Operand) -> Operand:
        return f.select(f.binary("icmp slt", a, b, "i1"), a, b)

    def first_program(share: Operand) -> Operand:
        return f.binary("sdiv", f.binary("mul", programs, share), threads)

    kernel = f.convert("inttoptr", address, "ptr")
    chunk = f.binary("sdiv", programs, f.binary("mul", threads, i64(CHUNKS)))
    chunk = f.select(f.binary("icmp sgt", chunk, i64(1), "i1"), chunk, i64(1))
    visits = minimum(threads, i64(SHARES_VISITED))
    with f.range(first_thread, stop_thread) as thread, f.range(i64(0), visits) as visit:
        share = f.binary("srem", f.binary("add", thread, visit), threads)
        start = first_program(share)
        stop = first_program(f.binary("add", share, i64(1)))
        claim = f.new_block()
        f.jump(claim)
        f.block = claim
        claimed = f.value("i64", f"atomicrmw add {after_header(share)}, {chunk} monotonic")
        first = f.binary("add", start, claimed)
        with f.when(f.binary("icmp slt", first, stop, "i1"), then=claim):
            arguments = after_header(threads)
            last = minimum(f.binary("add", first, chunk), stop)
            f.do(f"call void {kernel.name}({arguments}, {first}, {last})")
    return _compiled(f, machine)
