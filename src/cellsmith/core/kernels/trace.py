"""The kernel language. A kernel body is a Python function, run once on symbols to record its arithmetic.

A kernel is a grid of independent programs. A value is one number, or *wide*: one number for each lane,
that is, a SIMD register on the CPU and a block in Triton. Python's own loops and branches are resolved while
tracing, so a sum over a table becomes straight-line code; `Trace.range` and `Trace.when` remain at run time.

Python numbers take the type of the value they meet. Mixed values promote as in PyTorch. `//` and `%` are for
operands that are not negative. Products with 0 and 1 and repeated expressions cost nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")


class Statement(NamedTuple):
    op: str
    args: tuple[int, ...]  # earlier statements, by position
    dtype: torch.dtype | None = None
    wide: bool = False
    detail: Any = None


def _operator(op: str, reflected: bool = False) -> Any:
    def method(self: Value, other: Number) -> Value:
        return self.k.binary(op, other, self) if reflected else self.k.binary(op, self, other)

    return method


class Value:
    """A number, or a lane of numbers, known only when the kernel runs."""

    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to us

    def __init__(self, k: Trace, position: int) -> None:
        self.k, self.position = k, position
        dtype, self.wide = k.statements[position][2:4]
        self.dtype: torch.dtype = dtype  # type: ignore[assignment]
        self.start: Value | None = None  # where the value is start + lane, which makes accesses contiguous
        self.literal: float | None = None

    __add__, __radd__ = _operator("+"), _operator("+", True)
    __sub__, __rsub__ = _operator("-"), _operator("-", True)
    __mul__, __rmul__ = _operator("*"), _operator("*", True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", True)
    __floordiv__, __mod__ = _operator("//"), _operator("%")
    __and__, __rand__ = _operator("&"), _operator("&", True)
    __or__, __ror__ = _operator("|"), _operator("|", True)
    __lshift__, __rshift__ = _operator("<<"), _operator(">>")
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_operator, COMPARISONS)

    def get(self) -> Value:
        return self

    def __neg__(self) -> Value:
        return self.k.unary("neg", self)

    def __abs__(self) -> Value:
        return self.k.unary("abs", self) if self.dtype.is_floating_point else self.k.maximum(self, -self)

    def __invert__(self) -> Value:
        return self == 0

    def __pow__(self, power: int) -> Value:
        assert power >= 1
        return self if power == 1 else self ** (power // 2) * self ** (power - power // 2)

    def __bool__(self) -> bool:
        raise TypeError("a kernel cannot branch in Python on a run-time value; use when() or where()")

    def to(self, dtype: torch.dtype) -> Value:
        """Convert; floats are cut toward zero."""
        return self.k.convert(self, dtype, self.wide)


Number = Value | float


class Variable(Value):
    """A value that loops and branches may change, with `set` or `+=`. `get` takes a snapshot."""

    def get(self) -> Value:
        return self.k.emit("read", (self,), self.dtype, self.wide)

    def set(self, value: Number) -> None:
        self.k.emit("write", (self, self.k.convert(value, self.dtype, self.wide)))

    def __iadd__(self, other: Number) -> Variable:  # type: ignore[misc]
        self.set(self + other)
        return self


class Pointer:
    """A tensor's memory, indexed flat. The index `i + k.lane` is contiguous; other wide ones gather."""

    def __init__(self, k: Trace, argument: int, dtype: torch.dtype) -> None:
        self.k, self.argument, self.dtype = k, argument, dtype

    def _address(self, index: Number, mask: Value | None) -> tuple[str, list[Value]]:
        index = index.get() if isinstance(index, Value) else self.k.constant(index, torch.int64)
        assert not index.dtype.is_floating_point
        masks = [] if mask is None else [self.k.convert(mask, torch.bool, index.wide)]
        if index.start is not None:
            return "run", [index.start, *masks]
        return ("spread" if index.wide else "one"), [index, *masks]

    def load(self, index: Number, mask: Value | None = None) -> Value:
        """Zero where `mask` is false, and no memory is touched there. A single integer comes as int64."""
        kind, args = self._address(index, mask)
        value = self.k.emit("load", tuple(args), self.dtype, kind != "one", (self.argument, kind))
        small_integer = not (value.wide or self.dtype.is_floating_point or self.dtype == torch.bool)
        return value.to(torch.int64) if small_integer else value

    def store(self, index: Number, value: Number, mask: Value | None = None) -> None:
        kind, args = self._address(index, mask)
        value = self.k.convert(value, self.dtype, kind != "one")
        self.k.emit("store", (value, *args), detail=(self.argument, kind))

    def prefetch(self, index: Value) -> None:
        """Ask a CPU for the cache line of this item, which need not exist. A GPU hides latency by itself."""
        if not self.k.triton:
            self.k.emit("prefetch", (index * self.dtype.itemsize,), detail=(self.argument, "one"))

    __getitem__ = load
    __setitem__ = store


class Trace:
    """The record of one kernel, and the operations that Python has no syntax for."""

    def __init__(self, lanes: int, triton: bool) -> None:
        self.lanes, self.triton = lanes, triton
        self.statements: list[Statement] = []
        self._known: list[dict[Statement, Value]] = [{}]  # pure results, for each open block
        self.program = self.emit("program", (), torch.int64)
        self.lane = self.emit("lane", (), torch.int32, wide=True)
        self.lane.start = self.constant(0, torch.int64)

    def emit(
        self, op: str, args: tuple[Value, ...], dtype: Any = None, wide: bool = False, detail: Any = None
    ) -> Value:
        self.statements.append(Statement(op, tuple(a.position for a in args), dtype, wide, detail))
        return Value(self, len(self.statements) - 1)

    def _pure(self, op: str, args: tuple[Value, ...], dtype: Any, wide: bool, detail: Any = None) -> Value:
        key = Statement(op, tuple(a.position for a in args), dtype, wide, detail)
        for block in self._known:
            if key in block:
                return block[key]
        self._known[-1][key] = value = self.emit(op, args, dtype, wide, detail)
        return value

    def constant(self, number: float, dtype: torch.dtype) -> Value:
        number = float(number) if dtype.is_floating_point else int(number)
        value = self._pure("constant", (), dtype, False, number)
        value.literal = number
        return value

    def convert(self, value: Number, dtype: torch.dtype, wide: bool) -> Value:
        value = value.get() if isinstance(value, Value) else self.constant(value, dtype)
        assert wide or not value.wide, "a wide value cannot become a single one; reduce it first"
        if value.dtype != dtype:
            value = value != 0 if dtype == torch.bool else self._pure("cast", (value,), dtype, value.wide)
        return self._pure("splat", (value,), dtype, True) if wide and not value.wide else value

    def _alike(self, *numbers: Number, wide: bool = False) -> list[Value]:
        values = [n for n in numbers if isinstance(n, Value)]
        dtype = torch.promote_types(values[0].dtype, values[-1].dtype) if values else torch.int64
        if not dtype.is_floating_point and any(isinstance(n, float) for n in numbers):
            dtype = torch.float64
        return [self.convert(n, dtype, wide or any(v.wide for v in values)) for n in numbers]

    def binary(self, op: str, a: Number, b: Number) -> Value:
        a, b = (n.get() if isinstance(n, Value) else n for n in (a, b))
        if (simple := self._simplify(op, a, b)) is not None:
            return simple
        x, y = self._alike(a, b)
        assert op != "/" or x.dtype.is_floating_point, "convert integers before dividing, or use //"
        result = self._pure(op, (x, y), torch.bool if op in COMPARISONS else x.dtype, x.wide)
        if op in ("+", "-") and not x.dtype.is_floating_point:
            run, step = (b, a) if op == "+" and getattr(b, "start", None) is not None else (a, b)
            if isinstance(run, Value) and run.start is not None and not getattr(step, "wide", False):
                result.start = self.binary(op, run.start, step)
        return result

    def _simplify(self, op: str, a: Number, b: Number) -> Value | None:
        for x, y, right in ((a, b, True), (b, a, False)):
            number = y.literal if isinstance(y, Value) else y
            if not isinstance(x, Value) or number is None:
                continue
            if not x.dtype.is_floating_point and (isinstance(number, float) or x.dtype == torch.bool):
                continue  # the result has another type than x
            if number == 0 and op in ("+", "-"):
                return x if right or op == "+" else -x
            if op == "*" and number in (0, 1, -1):
                return self.constant(0, x.dtype) if number == 0 else x if number == 1 else -x
        return None

    def unary(self, op: str, value: Value) -> Value:
        return self._pure(op, (value.get(),), value.dtype, value.wide)

    def sqrt(self, value: Value) -> Value:
        return self.unary("sqrt", value)

    def floor(self, value: Value) -> Value:
        return self.unary("floor", value)

    def log(self, value: Value) -> Value:
        return self.unary("log", value)

    def exp(self, value: Value) -> Value:
        if self.triton or value.dtype != torch.float32:
            return self.unary("exp", value)
        # LLVM would call libm once a lane. Here exp(x) = 2^n exp(r) with |r| <= ln(2) / 2, to about 1 ulp.
        x = self.where(value < -87.0, -87.0, self.where(value > 88.0, 88.0, value))
        n = self.floor(x * (1 / math.log(2)) + 0.5)
        r = (x - n * 0.693359375) - n * (math.log(2) - 0.693359375)
        series: Any = 0.0
        for order in range(7, -1, -1):
            series = series * r + 1 / math.factorial(order)
        return series * self.bitcast((n.to(torch.int32) + 127) << 23, torch.float32)

    def bitcast(self, value: Value, dtype: torch.dtype) -> Value:
        return self._pure("bitcast", (value.get(),), dtype, value.wide)

    def where(self, condition: Value, a: Number, b: Number) -> Value:
        x, y = self._alike(a, b, wide=condition.wide)
        return self._pure("where", (self.convert(condition, torch.bool, x.wide), x, y), x.dtype, x.wide)

    def minimum(self, a: Number, b: Number) -> Value:
        """`b` where either is NaN."""
        return self.where(self.binary("<", a, b), a, b)

    def maximum(self, a: Number, b: Number) -> Value:
        """`b` where either is NaN."""
        return self.where(self.binary(">", a, b), a, b)

    def sum(self, value: Value) -> Value:
        """Add the lanes, in a fixed order."""
        return self._pure("sum", (self.convert(value, value.dtype, True),), value.dtype, False)

    def max(self, value: Value) -> Value:
        """The largest lane. NaN may be passed over."""
        return self._pure("max", (self.convert(value, value.dtype, True),), value.dtype, False)

    def shuffle(self, a: Value, b: Value, first: int, stride: int = 1, repeat: int = 1) -> Value:
        """Lane i takes item first + stride * (i // repeat) of `a` followed by `b`: shifts, evens, odds."""
        x, y = self._alike(a, b, wide=True)
        return self._pure("shuffle", (x, y), x.dtype, True, (first, stride, repeat))

    def lane_sums(self, values: list[Value]) -> Value:
        """Lane i gets the sum over the lanes of values[i]: about three operations a value, not eight."""
        for level in range(self.lanes.bit_length() - 1):
            pairs = zip(values[::2], [*values[1::2], values[-1]], strict=False)
            values = [self._fold(a, b, 1 << level) for a, b in pairs]
        return values[0]

    def _fold(self, a: Value, b: Value, distance: int) -> Value:
        """Add the lanes of each in pairs, and put both halves into one value."""
        if not self.triton:
            return self.shuffle(a, b, 0, 2) + self.shuffle(a, b, 1, 2)
        upper = (self.lane & distance) != 0  # a warp moves one register at a time, so it chooses first
        sent = self.where(upper, a, b)
        return self.where(upper, b, a) + self._pure("exchange", (sent,), sent.dtype, True, distance)

    def compress(self, target: Pointer, start: Value, value: Value, mask: Value) -> None:
        """Store the lanes that `mask` keeps one after another from `start`."""
        args = (self.convert(value, target.dtype, True), start.get(), mask.get())
        self.emit("store", args, detail=(target.argument, "compress"))

    def barrier(self) -> None:
        """Needed on a GPU between a store and another lane's load of the same item, in either order."""
        self.emit("barrier", ())

    def variable(self, value: Number, dtype: torch.dtype, wide: bool = False) -> Variable:
        return Variable(
            self, self.emit("variable", (self.convert(value, dtype, wide),), dtype, wide).position
        )

    @contextmanager
    def _block(self) -> Iterator[None]:
        self._known.append({})
        yield
        self._known.pop()
        self.emit("end", ())

    def range(self, start: Number, stop: Number, step: int = 1, overlap: int = 1) -> Iterator[Value]:
        """A run-time loop with a positive step. Only variables carry values out of it.

        A GPU unrolls it so that the loads of `overlap` turns travel together. A CPU looks ahead by itself.
        """
        bounds = tuple(self.convert(n, torch.int64, False) for n in (start, stop))
        index = self.emit("loop", bounds, torch.int64, detail=(step, overlap) if self.triton else step)
        with self._block():
            yield index

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """A run-time branch on a single value."""
        self.emit("when", (self.convert(condition, torch.bool, False),))
        with self._block():
            yield
