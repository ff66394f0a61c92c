"""Runs a trace on a CUDA or ROCm GPU, as Triton source with one line for each statement."""

import struct
from collections.abc import Callable
from typing import Any

import torch

from cellsmith.core.cache import cached_module
from cellsmith.core.trace import Statement, Trace

EXPRESSIONS = {
    "program": "tl.program_id(0).to(tl.int64)",
    "lane": "tl.arange(0, {lanes})",
    "argument": "a{detail}.to(tl.int64)",
    "splat": "tl.broadcast_to({0}, [{lanes}])",
    "cast": "{0}.to({dtype})",
    "bitcast": "{0}.to({dtype}, bitcast=True)",
    "neg": "-{0}",
    "where": "tl.where({0}, {1}, {2})",
    "sum": "tl.sum({0}, 0)",
    "max": "tl.max({0}, 0)",
    "variable": "{0}",
    "read": "{0}",
} | {name: f"tl.{name}({{0}})" for name in ("abs", "sqrt", "floor", "exp", "log")}
SIGNATURES = {torch.float32: "*fp32", torch.float64: "*fp64", torch.bool: "*i1", int: "i64", float: "i64"}


def _type(dtype: torch.dtype | None) -> str:
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch", "tl")


def _access(s: Statement, args: list[str], lanes: int) -> str:
    """The pointer and mask of a load or store."""
    argument, kind = s.detail
    index, *mask = args
    if kind == "run":
        index += f" + tl.arange(0, {lanes})"
    elif kind == "compress":
        index += f" + tl.cumsum({mask[0]}.to(tl.int32), 0) - 1"
    return f"a{argument} + ({index})" + "".join(f", mask={m}" for m in mask)


def _line(name: str, s: Statement, lanes: int) -> str:
    args = [f"v{a}" for a in s.args]
    match s.op:
        case "loop":
            return f"for {name}_ in range({args[0]}, {args[1]}, {s.detail}):"
        case "when":
            return f"if {args[0]}:"
        case "end":
            return "pass"
        case "barrier":
            return "tl.debug_barrier()"
        case "write":
            return f"{args[0]} = {args[1]}"
        case "store":
            return f"tl.store({_access(s, args[1:], lanes)}, value={args[0]})"
        case "load":
            return f"{name} = tl.load({_access(s, args, lanes)}{', other=0' * (len(args) - 1)})"
        case "constant":
            number = repr(s.detail) if abs(s.detail) < float("inf") else f"float('{s.detail}')"
            return f"{name} = tl.full([], {number}, {_type(s.dtype)})"
        case "splat" if s.dtype == torch.bool:  # the interpreter gives a comparison its operands' type
            return f"{name} = tl.broadcast_to(tl.where({args[0]}, 1, 0), [{lanes}]) != 0"
        case "shuffle":
            item = f"({s.detail[0]} + {s.detail[1]} * (tl.arange(0, {lanes}) // {s.detail[2]}))"
            a, b = (f"tl.gather({v}, {item} % {lanes}, 0)" for v in args)
            return f"{name} = tl.where({item} < {lanes}, {a}, {b})"
    template = EXPRESSIONS.get(s.op, f"{{0}} {s.op} {{1}}")
    return f"{name} = " + template.format(*args, lanes=lanes, dtype=_type(s.dtype), detail=s.detail)


def _live(statements: list[Statement]) -> set[int]:
    """Statements with an effect, and those they need."""
    live: set[int] = set()
    for position in reversed(range(len(statements))):
        s = statements[position]
        if position in live or s.dtype is None or s.op == "loop":
            live.update((position, *s.args))
    return live


def source(trace: Trace, kinds: tuple[Any, ...]) -> str:
    """A module with the kernel, and the SIGNATURE and WARPS that compile it ahead of time."""
    names = [f"a{i}" for i in range(len(kinds))]
    numbers = [name for name, kind in zip(names, kinds, strict=True) if kind in (int, float)]
    types = [SIGNATURES.get(k) or f"*{'i' if k.is_signed else 'u'}{8 * k.itemsize}" for k in kinds]
    lines = [
        "import triton\nimport triton.language as tl\n",
        f"SIGNATURE = {dict(zip(names, types, strict=True))}",
        f"WARPS = {min(max(trace.lanes // 32, 1), 8)}\n",
        f"@triton.jit(do_not_specialize={numbers})",
        f"def entry({', '.join(names)}):",
    ]
    depth = 1
    for position in sorted(_live(trace.statements)):
        s = trace.statements[position]
        lines.append("    " * depth + _line(f"v{position}", s, trace.lanes))
        depth += (s.op in ("loop", "when")) - (s.op == "end")
        if s.op == "loop":  # the interpreter counts in Python integers
            lines.append("    " * depth + f"v{position} = tl.zeros([], tl.int64) + v{position}_")
    return "\n".join(lines) + "\n"


def _bits(number: float) -> int:
    """Triton would round a Python float to float32."""
    return struct.unpack("q", struct.pack("d", number))[0]


def build(name: str, trace: Trace, kinds: tuple[Any, ...], version: str) -> Callable[[int, tuple], None]:
    module = cached_module("triton", name, source(trace, kinds))

    def launch(programs: int, args: tuple) -> None:
        values = [_bits(a) if isinstance(a, float) else a for a in args]
        with torch.cuda.device(args[0].device if args[0].is_cuda else -1):
            module.entry[(programs,)](*values, num_warps=module.WARPS)

    return launch
