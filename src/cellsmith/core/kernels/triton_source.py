"""Writes a trace as Triton source, with one line for each statement."""

import torch

from cellsmith.core.kernels.trace import Statement, Trace

Kinds = tuple[torch.dtype | type, ...]  # of a launch's arguments: a tensor's type of item, int or float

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
    "exchange": "tl.gather({0}, tl.arange(0, {lanes}) ^ {detail}, 0)",
    "variable": "{0}",
    "read": "{0}",
} | {name: f"tl.{name}({{0}})" for name in ("abs", "sqrt", "floor", "exp", "log")}
POINTERS = {torch.float32: "*fp32", torch.float64: "*fp64", torch.bool: "*i1"}
UNMOVABLE = ("loop", "load", "read", "variable")  # no compiler lifts these out of their block


def _type(dtype: torch.dtype | None) -> str:
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch", "tl")


def _argument_type(kind: torch.dtype | type) -> str:
    if not isinstance(kind, torch.dtype):
        return "i64"
    return POINTERS.get(kind) or f"*{'i' if kind.is_signed else 'u'}{8 * kind.itemsize}"


def _depths(statements: list[Statement]) -> list[int]:
    """For each statement, the depth of the innermost block that its value changes with."""
    depths: list[int] = []
    block = 0
    for s in statements:
        if s.op in ("loop", "when"):
            block += 1
        elif s.op == "end":
            block -= 1
        depths.append(block if s.op in UNMOVABLE else max((depths[a] for a in s.args), default=0))
    return depths


class _SourceWriter:
    """An address is a pointer plus the terms of its index: first those that change least, the constant last.

    The compiler then keeps one pointer for all that a loop leaves alone, and the constant costs nothing.
    """

    def __init__(self, trace: Trace) -> None:
        self.lanes = trace.lanes
        self.statements = trace.statements
        self.lane = trace.lane.position
        self.depths = _depths(trace.statements)
        self.lines: list[str] = []
        self.pointers: list[dict[tuple[int, ...], str]] = [{}]  # those that have a name, for each open block

    def _terms(self, position: int) -> tuple[list[int], int]:
        """A 64-bit index as a sum of statements and a constant."""
        s = self.statements[position]
        if s.op == "constant":
            return [], s.detail
        if s.op == "splat" and s.dtype == torch.int64:
            return self._terms(s.args[0])
        if s.op == "+" and s.dtype == torch.int64:
            (left, a), (right, b) = map(self._terms, s.args)
            return left + right, a + b
        return [position], 0

    def _address(self, s: Statement) -> tuple[list[int], int]:
        kind = s.detail[1]
        index = s.args[1] if s.op == "store" else s.args[0]
        terms, constant = self._terms(index)
        if kind == "run":
            terms.append(self.lane)
        if kind == "spread" and not any(self.statements[term].wide for term in terms):
            return [index], 0
        return sorted(terms, key=lambda term: (self.depths[term], term)), constant

    def _live(self) -> list[int]:
        """Statements with an effect, and those they need."""
        live: set[int] = set()
        for position in reversed(range(len(self.statements))):
            s = self.statements[position]
            if position in live or s.dtype is None or s.op == "loop":
                needed = list(s.args)
                if s.op in ("load", "store"):
                    index = 1 if s.op == "store" else 0
                    needed[index : index + 1] = self._address(s)[0]
                live.update((position, *needed))
        return sorted(live)

    def _emit(self, line: str) -> None:
        self.lines.append("    " * len(self.pointers) + line)

    def _pointer(self, argument: int, terms: list[int]) -> str:
        if not terms:
            return f"a{argument}"
        key = (argument, *terms)
        for block in self.pointers:
            if key in block:
                return block[key]
        base = self._pointer(argument, terms[:-1])
        name = self.pointers[-1][key] = f"p{len(self.lines)}"
        self._emit(f"{name} = {base} + v{terms[-1]}")
        return name

    def _access(self, s: Statement, masks: list[str]) -> str:
        """The pointer and mask of a load or store."""
        argument, kind = s.detail
        terms, constant = self._address(s)
        address = self._pointer(argument, terms)
        if kind == "compress":
            address += f" + (tl.cumsum({masks[0]}.to(tl.int32), 0) - 1)"
        if constant:
            address += f" + {constant}"
        return address + "".join(f", mask={mask}" for mask in masks)

    def _line(self, name: str, s: Statement) -> str:
        args = [f"v{a}" for a in s.args]
        lanes = self.lanes
        match s.op:
            case "loop":
                step, overlap = s.detail
                if overlap == 1:
                    return f"for {name}_ in range({args[0]}, {args[1]}, {step}):"
                return f"for {name}_ in tl.range({args[0]}, {args[1]}, {step}, loop_unroll_factor={overlap}):"
            case "when":
                return f"if {args[0]}:"
            case "end":
                return "pass"
            case "barrier":
                return "tl.debug_barrier()"
            case "write":
                return f"{args[0]} = {args[1]}"
            case "store":
                return f"tl.store({self._access(s, args[2:])}, value={args[0]})"
            case "load":
                return f"{name} = tl.load({self._access(s, args[1:])}{', other=0' if args[1:] else ''})"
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

    def body(self) -> list[str]:
        for position in self._live():
            s = self.statements[position]
            self._emit(self._line(f"v{position}", s))
            if s.op in ("loop", "when"):
                self.pointers.append({})
            elif s.op == "end":
                self.pointers.pop()
            if s.op == "loop":  # the interpreter counts in Python integers
                self._emit(f"v{position} = tl.zeros([], tl.int64) + v{position}_")
        return self.lines


def source(name: str, trace: Trace, kinds: Kinds) -> str:
    """A module with the kernel `name`, also called `entry`, and the SIGNATURE and LANES that compile it."""
    arguments = [f"a{i}" for i in range(len(kinds))]
    types = map(_argument_type, kinds)
    lines = [
        "import triton\nimport triton.language as tl\n",
        f"SIGNATURE = {dict(zip(arguments, types, strict=True))}",
        f"LANES = {trace.lanes}\n",
        "@triton.jit",
        f"def {name}({', '.join(arguments)}):",
        *(_SourceWriter(trace).body() or ["    pass"]),
        f"\nentry = {name}",
    ]
    return "\n".join(lines) + "\n"
