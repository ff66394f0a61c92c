"""Turns a trace into machine code through LLVM. Wide values are explicit vectors, not left to a vectorizer.

A compiled kernel is `name(arguments, first program, last program + 1)`, with 8 bytes for each argument.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from llvmlite import binding, ir

from cellsmith.core.kernels.trace import COMPARISONS, Statement, Trace

I1 = ir.IntType(1)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
KERNEL_TYPE = ir.FunctionType(ir.VoidType(), [I64.as_pointer(), I64, I64])
FLOAT_OPS = {"+": "fadd", "-": "fsub", "*": "fmul", "/": "fdiv"}
INTEGER_OPS = {"+": "add", "-": "sub", "*": "mul", "//": "sdiv", "%": "srem"}
INTEGER_OPS |= {"&": "and_", "|": "or_", "^": "xor", "<<": "shl", ">>": "ashr"}
UNSIGNED = (torch.bool, torch.uint8, torch.uint16)
PREFETCH_FLAGS = (I32(0), I32(3), I32(1))  # for reading, into the nearest cache, of data
CHUNKS = 16  # in a thread's share of the programs
SHARES_VISITED = 4  # by one thread: its own, and then those that it helps with


def _new_variable(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """A stack slot, in the entry block so that LLVM makes it a register."""
    with builder.goto_entry_block():
        slot = builder.alloca(value.type)
    builder.store(value, slot)
    return slot


@contextmanager
def _range(builder: ir.IRBuilder, start: ir.Value, stop: ir.Value, step: int = 1) -> Iterator[ir.Value]:
    before = builder.block
    test, body, after = (builder.append_basic_block(name) for name in ("test", "body", "after"))
    builder.branch(test)
    builder.position_at_end(test)
    index = builder.phi(I64)
    index.add_incoming(start, before)
    builder.cbranch(builder.icmp_signed("<", index, stop), body, after)
    builder.position_at_end(body)
    yield index
    index.add_incoming(builder.add(index, I64(step)), builder.block)
    builder.branch(test)
    builder.position_at_end(after)


def _minimum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.icmp_signed("<", a, b), a, b)


def _scalar_type(dtype: torch.dtype) -> ir.Type:
    if dtype.is_floating_point:
        return ir.FloatType() if dtype == torch.float32 else ir.DoubleType()
    return I1 if dtype == torch.bool else ir.IntType(8 * dtype.itemsize)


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
    """Replays a trace into an LLVM builder. Statement `op` is handled by the method `_op`."""

    def __init__(self, trace: Trace, builder: ir.IRBuilder, arguments: ir.Value, program: ir.Value) -> None:
        self.trace = trace
        self.b = builder
        self.arguments = arguments
        self.program = program
        self.values: list[ir.Value] = []
        self.blocks: list[ExitStack] = []
        for s in trace.statements:
            handler = getattr(self, f"_{s.op}", self._arithmetic)
            self.values.append(handler(s, *(self.values[a] for a in s.args)))

    def type(self, dtype: torch.dtype, wide: bool) -> ir.Type:
        return ir.VectorType(_scalar_type(dtype), self.trace.lanes) if wide else _scalar_type(dtype)

    def indices(self, numbers: Iterable[int]) -> ir.Value:
        items = [I32(n) for n in numbers]
        return ir.Constant(ir.VectorType(I32, len(items)), items)

    def call(self, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
        kind = ir.FunctionType(result, [a.type for a in args])
        return self.b.call(self.b.module.declare_intrinsic(f"llvm.{name}", fnty=kind), args)

    def suffix(self, dtype: torch.dtype, wide: bool) -> str:
        """A type as the names of intrinsics spell it, such as i64 or v8f32."""
        kind = "f" if dtype.is_floating_point else "i"
        scalar = f"{kind}{8 * dtype.itemsize}"
        return f"v{self.trace.lanes}{scalar}" if wide else scalar

    def operand(self, s: Statement) -> torch.dtype:
        """The type of the first operand."""
        return self.trace.statements[s.args[0]].result_type

    def every_lane(self) -> ir.Value:
        return self._splat(None, I1(1))

    def compare(self, op: str, dtype: torch.dtype, x: ir.Value, y: ir.Value) -> ir.Value:
        if dtype.is_floating_point:
            comparison = self.b.fcmp_unordered if op == "!=" else self.b.fcmp_ordered
        else:
            comparison = self.b.icmp_unsigned if dtype in UNSIGNED else self.b.icmp_signed
        return comparison(op, x, y)

    def _arithmetic(self, s: Statement, *args: ir.Value) -> ir.Value:
        dtype = self.operand(s)
        if s.op in COMPARISONS:
            return self.compare(s.op, dtype, *args)
        if len(args) == 1:
            name = "fabs" if s.op == "abs" else s.op
            return self.call(f"{name}.{self.suffix(dtype, s.wide)}", args[0].type, *args)
        if dtype.is_floating_point:  # fused multiply-add, but no reordering: NaN and sums stay as written
            return getattr(self.b, FLOAT_OPS[s.op])(*args, flags=("contract",))
        return getattr(self.b, INTEGER_OPS[s.op])(*args)

    def _program(self, s: Statement) -> ir.Value:
        return self.program

    def _lane(self, s: Statement) -> ir.Value:
        return self.indices(range(self.trace.lanes))

    def _argument(self, s: Statement) -> ir.Value:
        return self.b.load(self.b.gep(self.arguments, [I64(s.detail)]))

    def _constant(self, s: Statement) -> ir.Value:
        return self.type(s.result_type, False)(s.detail)

    def _neg(self, s: Statement, x: ir.Value) -> ir.Value:
        return self.b.fneg(x, flags=("contract",)) if self.operand(s).is_floating_point else self.b.neg(x)

    def _splat(self, s: Statement | None, x: ir.Value) -> ir.Value:
        one = self.b.insert_element(ir.VectorType(x.type, self.trace.lanes)(ir.Undefined), x, I32(0))
        return self.b.shuffle_vector(one, one, self.indices([0] * self.trace.lanes))

    def _cast(self, s: Statement, x: ir.Value) -> ir.Value:
        name = _conversion(self.operand(s), s.result_type)
        result = getattr(self.b, name)(x, self.type(s.result_type, s.wide))
        if name == "fptosi":  # NaN and overflow give some integer, not undefined behaviour
            frozen = ir.Instruction(self.b.block, result.type, "freeze", [result])
            self.b._insert(frozen)
            return frozen
        return result

    def _bitcast(self, s: Statement, x: ir.Value) -> ir.Value:
        return self.b.bitcast(x, self.type(s.result_type, s.wide))

    def _where(self, s: Statement, *args: ir.Value) -> ir.Value:
        return self.b.select(*args)

    def _shuffle(self, s: Statement, x: ir.Value, y: ir.Value) -> ir.Value:
        first, stride, repeat = s.detail
        items = (first + stride * (i // repeat) for i in range(self.trace.lanes))
        return self.b.shuffle_vector(x, y, self.indices(items))

    def _sum(self, s: Statement, x: ir.Value) -> ir.Value:
        dtype = self.operand(s)
        while x.type.count > 1:
            half = x.type.count // 2
            low = self.b.shuffle_vector(x, x, self.indices(range(half)))
            high = self.b.shuffle_vector(x, x, self.indices(range(half, 2 * half)))
            if s.op == "max":
                x = self.b.select(self.compare(">", dtype, low, high), low, high)
            else:
                x = self.b.fadd(low, high) if dtype.is_floating_point else self.b.add(low, high)
        return self.b.extract_element(x, I32(0))

    _max = _sum

    def address(self, s: Statement, dtype: torch.dtype, index: ir.Value) -> ir.Value:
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

    def _load(self, s: Statement, index: ir.Value, mask: ir.Value = None) -> ir.Value:
        _, kind = s.detail
        dtype = torch.uint8 if s.dtype == torch.bool else s.result_type
        address = self.address(s, dtype, index)
        zero = self.type(dtype, s.wide)(None)
        if mask is None and kind != "spread":
            value = self.b.load(address, align=dtype.itemsize)
        elif not s.wide:
            slot = _new_variable(self.b, zero)
            with self.b.if_then(mask):
                self.b.store(self.b.load(address), slot)
            value = self.b.load(slot)
        else:
            suffix = self.suffix(dtype, True)
            name = f"load.{suffix}.p0" if kind == "run" else f"gather.{suffix}.v{self.trace.lanes}p0"
            mask = mask or self.every_lane()
            value = self.call(f"masked.{name}", zero.type, address, I32(dtype.itemsize), mask, zero)
        return self.b.icmp_unsigned("!=", value, zero) if s.dtype == torch.bool else value

    def _store(self, s: Statement, value: ir.Value, index: ir.Value, mask: ir.Value = None) -> None:
        _, kind = s.detail
        dtype = self.operand(s)
        if dtype == torch.bool:
            dtype = torch.uint8
            value = self.b.zext(value, self.type(dtype, kind != "one"))
        address = self.address(s, dtype, index)
        suffix = self.suffix(dtype, True)
        if mask is None and kind != "spread":
            self.b.store(value, address, align=dtype.itemsize)
        elif kind == "one":
            with self.b.if_then(mask):
                self.b.store(value, address)
        elif kind == "compress":
            self.call(f"masked.compressstore.{suffix}", ir.VoidType(), value, address, mask)
        else:
            name = f"store.{suffix}.p0" if kind == "run" else f"scatter.{suffix}.v{self.trace.lanes}p0"
            mask = mask or self.every_lane()
            self.call(f"masked.{name}", ir.VoidType(), value, address, I32(dtype.itemsize), mask)

    def _prefetch(self, s: Statement, offset: ir.Value) -> None:
        self.call("prefetch.p0", ir.VoidType(), self.address(s, torch.uint8, offset), *PREFETCH_FLAGS)

    def _barrier(self, s: Statement) -> None:
        """The lanes of a register are always in step."""

    def _variable(self, s: Statement, value: ir.Value) -> ir.Value:
        return _new_variable(self.b, value)

    def _read(self, s: Statement, slot: ir.Value) -> ir.Value:
        return self.b.load(slot)

    def _write(self, s: Statement, slot: ir.Value, value: ir.Value) -> None:
        self.b.store(value, slot)

    def _loop(self, s: Statement, start: ir.Value, stop: ir.Value) -> ir.Value:
        self.blocks.append(ExitStack())
        return self.blocks[-1].enter_context(_range(self.b, start, stop, s.detail))

    def _when(self, s: Statement, condition: ir.Value) -> None:
        self.blocks.append(ExitStack())
        self.blocks[-1].enter_context(self.b.if_then(condition))

    def _end(self, s: Statement) -> None:
        self.blocks.pop().close()


def _begin(name: str, kind: ir.FunctionType) -> ir.IRBuilder:
    """A builder in a new function, in a module of its own."""
    function = ir.Function(ir.Module(), kind, name)
    function.attributes.add("nounwind")
    return ir.IRBuilder(function.append_basic_block("entry"))


def _finish(builder: ir.IRBuilder, machine: binding.TargetMachine) -> bytes:
    """Optimize the function, and return its object file."""
    builder.ret_void()
    with binding.create_context() as context, binding.parse_assembly(str(builder.module), context) as module:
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
    builder = _begin(name, KERNEL_TYPE)
    arguments, first, stop = builder.function.args
    with _range(builder, first, stop) as program:
        _Lowering(trace, builder, arguments, program)
    return _finish(builder, machine)


def compile_worker(name: str, line: int, machine: binding.TargetMachine) -> bytes:
    """`name(first thread, last thread + 1, job)` runs those threads' part of a launch.

    A thread starts on its own share of the programs, whose data its cache holds from the last kernel, then
    helps the next ones. `job` is in lines of `line` words, so that no two counters share a cache line: one
    with the kernel, the programs and the threads; one for each share's counter; then the kernel's arguments.
    """
    b = _begin(name, ir.FunctionType(ir.VoidType(), [I64, I64, I64.as_pointer()]))
    first_thread, stop_thread, job = b.function.args
    address, programs, threads = (b.load(b.gep(job, [I64(word)])) for word in range(3))

    def after_header(lines: ir.Value) -> ir.Value:
        return b.gep(job, [b.mul(b.add(lines, I64(1)), I64(line))])

    kernel = b.inttoptr(address, KERNEL_TYPE.as_pointer())
    chunk = b.sdiv(programs, b.mul(threads, I64(CHUNKS)))
    chunk = b.select(b.icmp_signed(">", chunk, I64(1)), chunk, I64(1))
    visits = _minimum(b, threads, I64(SHARES_VISITED))
    with _range(b, first_thread, stop_thread) as thread, _range(b, I64(0), visits) as visit:
        share = b.srem(b.add(thread, visit), threads)
        start = b.sdiv(b.mul(programs, share), threads)
        stop = b.sdiv(b.mul(programs, b.add(share, I64(1))), threads)
        claim = b.append_basic_block("claim")
        b.branch(claim)
        b.position_at_end(claim)
        first = b.add(start, b.atomic_rmw("add", after_header(share), chunk, "monotonic"))
        with b.if_then(b.icmp_signed("<", first, stop)):
            b.call(kernel, [after_header(threads), first, _minimum(b, b.add(first, chunk), stop)])
            b.branch(claim)
    return _finish(b, machine)
