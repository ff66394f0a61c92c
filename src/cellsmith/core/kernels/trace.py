"""The kernel language. A kernel body is a Python function, run once on symbols to record its arithmetic.

A kernel is a grid of independent programs. A value is one number, or *wide*: one number for each lane,
that is, a SIMD register on the CPU and a block in Triton. Python's own loops and branches are resolved while
tracing, so a sum over a table becomes straight-line code; `Trace.range` and `Trace.when` remain at run time.

Python numbers take the type of the value they meet. Mixed values promote as in PyTorch. `//` and `%` are for
operands that are not negative. Products with 0 and 1 and repeated expressions cost nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
EXP_RANGE = (-87.0, 88.0)  # in which exp is a normal float32
LN2_HIGH = 0.693359375  # ln(2) to 9 bits, so that its products with exponents are exact
EXP_ORDER = 7  # of the series that is exact to float32 up to ln(2) / 2
EXPONENT_BIAS = 127  # of float32
MANTISSA_BITS = 23


class Statement(NamedTuple):
    op: str
    args: tuple[int, ...]  # earlier statements, by position
    dtype: torch.dtype | None = None
    wide: bool = False
    detail: Any = None  # constants, whose number and meaning depend on `op`

    @property
    def result_type(self) -> torch.dtype:
        assert self.dtype is not None, f"{self.op} has no result"
        return self.dtype


def _operator(op: str, reflected: bool = False) -> Callable[[Value, Number], Value]:
    def method(self: Value, other: Number) -> Value:
        return self.k.binary(op, other, self) if reflected else self.k.binary(op, self, other)

    return method


class Value:
    """A number, or a lane of numbers, known only when the kernel runs."""

    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to us

    def __init__(self, k: Trace, position: int) -> None:
        self.k = k
        self.position = position
        self.dtype = k.statements[position].result_type
        self.wide = k.statements[position].wide
        self.start: Value | None = None  # where the value is start + lane, which makes accesses contiguous
        self.literal: float | None = None

    __add__ = _operator("+")
    __radd__ = _operator("+", reflected=True)
    __sub__ = _operator("-")
    __rsub__ = _operator("-", reflected=True)
    __mul__ = _operator("*")
    __rmul__ = _operator("*", reflected=True)
    __truediv__ = _operator("/")
    __rtruediv__ = _operator("/", reflected=True)
    __floordiv__ = _operator("//")
    __mod__ = _operator("%")
    __and__ = _operator("&")
    __rand__ = _operator("&", reflected=True)
    __or__ = _operator("|")
    __ror__ = _operator("|", reflected=True)
    __xor__ = _operator("^")
    __lshift__ = _operator("<<")
    __rshift__ = _operator(">>")
    __lt__ = _operator("<")
    __le__ = _operator("<=")
    __gt__ = _operator(">")
    __ge__ = _operator(">=")
    __eq__ = _operator("==")  # type: ignore[assignment]
    __ne__ = _operator("!=")  # type: ignore[assignment]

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
        self.k.effect("write", (self, self.k.convert(value, self.dtype, self.wide)))

    def __iadd__(self, other: Number) -> Variable:
        self.set(self + other)
        return self


class Pointer:
    """A tensor's memory, indexed flat. The index `i + k.lane` is contiguous; other wide ones gather."""

    def __init__(self, k: Trace, argument: int, dtype: torch.dtype) -> None:
        self.k = k
        self.argument = argument
        self.dtype = dtype

    def _address(self, index: Number, mask: Value | None) -> tuple[str, list[Value]]:
        index = index.get() if isinstance(index, Value) else self.k.constant(index, torch.int64)
        assert not index.dtype.is_floating_point
        masks = [] if mask is None else [self.k.convert(mask, torch.bool, index.wide)]
        if index.start is not None:
            return "run", [index.start, *masks]
        kind = "spread" if index.wide else "one"
        return kind, [index, *masks]

    def load(self, index: Number, mask: Value | None = None) -> Value:
        """Zero where `mask` is false, and no memory is touched there. A single integer comes as int64."""
        kind, args = self._address(index, mask)
        value = self.k.emit("load", tuple(args), self.dtype, kind != "one", (self.argument, kind))
        small_integer = not (value.wide or self.dtype.is_floating_point or self.dtype == torch.bool)
        return value.to(torch.int64) if small_integer else value

    def store(self, index: Number, value: Number, mask: Value | None = None) -> None:
        kind, args = self._address(index, mask)
        value = self.k.convert(value, self.dtype, kind != "one")
        self.k.effect("store", (value, *args), detail=(self.argument, kind))

    def prefetch(self, index: Value) -> None:
        """Ask a CPU for the cache line of this item, which need not exist. A GPU hides latency by itself."""
        if not self.k.triton:
            self.k.effect("prefetch", (index * self.dtype.itemsize,), detail=(self.argument, "one"))

    __getitem__ = load
    __setitem__ = store


class Trace:
    """The record of one kernel, and the operations that Python has no syntax for."""

    def __init__(self, lanes: int, triton: bool) -> None:
        self.lanes = lanes
        self.triton = triton
        self.statements: list[Statement] = []
        self._known: list[dict[Statement, Value]] = [{}]  # pure results, for each open block
        self.program = self.emit("program", (), torch.int64)
        self.lane = self.emit("lane", (), torch.int32, wide=True)
        self.lane.start = self.constant(0, torch.int64)

    def emit(
        self, op: str, args: tuple[Value, ...], dtype: torch.dtype, wide: bool = False, detail: object = None
    ) -> Value:
        self.statements.append(Statement(op, tuple(a.position for a in args), dtype, wide, detail))
        return Value(self, len(self.statements) - 1)

    def effect(self, op: str, args: tuple[Value, ...] = (), detail: object = None) -> None:
        """Record a statement that has no result."""
        self.statements.append(Statement(op, tuple(a.position for a in args), detail=detail))

    def _pure(
        self, op: str, args: tuple[Value, ...], dtype: torch.dtype, wide: bool, detail: object = None
    ) -> Value:
        key = Statement(op, tuple(a.position for a in args), dtype, wide, detail)
        for block in self._known:
            if key in block:
                return block[key]
        value = self.emit(op, args, dtype, wide, detail)
        self._known[-1][key] = value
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
        wide = wide or any(value.wide for value in values)
        return [self.convert(n, dtype, wide) for n in numbers]

    def binary(self, op: str, a: Number, b: Number) -> Value:
        a, b = (n.get() if isinstance(n, Value) else n for n in (a, b))
        simple = self._simplify(op, a, b)
        if simple is not None:
            return simple
        x, y = self._alike(a, b)
        assert op != "/" or x.dtype.is_floating_point, "convert integers before dividing, or use //"
        result = self._pure(op, (x, y), torch.bool if op in COMPARISONS else x.dtype, x.wide)
        if op in ("+", "-") and not x.dtype.is_floating_point:
            self._keep_contiguous(result, op, a, b)
        return result

    def _keep_contiguous(self, result: Value, op: str, a: Number, b: Number) -> None:
        """A contiguous index stays so when a single number is added or subtracted."""
        if op == "+" and isinstance(b, Value) and b.start is not None:
            a, b = b, a
        is_single = not (isinstance(b, Value) and b.wide)
        if isinstance(a, Value) and a.start is not None and is_single:
            result.start = self.binary(op, a.start, b)

    def _simplify(self, op: str, a: Number, b: Number) -> Value | None:
        for x, y, right in ((a, b, True), (b, a, False)):
            number = y.literal if isinstance(y, Value) else y
            if not isinstance(x, Value) or number is None:
                continue
            if not x.dtype.is_floating_point and (isinstance(number, float) or x.dtype == torch.bool):
                continue  # the result has another type than x
            if number == 0 and op in ("+", "-"):
                return x if right or op == "+" else -x
            if op == "*" and number == 0:
                return self.constant(0, x.dtype)
            if op == "*" and number in (1, -1):
                return x if number == 1 else -x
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
        least, most = EXP_RANGE
        x = self.where(value < least, least, self.where(value > most, most, value))
        n = self.floor(x * (1 / math.log(2)) + 0.5)
        r = (x - n * LN2_HIGH) - n * (math.log(2) - LN2_HIGH)
        series: Number = 0.0
        for order in range(EXP_ORDER, -1, -1):
            series = series * r + 1 / math.factorial(order)
        power_bits = (n.to(torch.int32) + EXPONENT_BIAS) << MANTISSA_BITS
        return series * self.bitcast(power_bits, torch.float32)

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

    def clamp(self, value: Number, low: Number, high: Number) -> Value:
        """`low` where the value is NaN."""
        return self.minimum(self.maximum(value, low), high)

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
        self.effect("store", args, detail=(target.argument, "compress"))

    def barrier(self) -> None:
        """Needed on a GPU between a store and another lane's load of the same item, in either order."""
        self.effect("barrier")

    def variable(self, value: Number, dtype: torch.dtype, wide: bool = False) -> Variable:
        first = self.convert(value, dtype, wide)
        return Variable(self, self.emit("variable", (first,), dtype, wide).position)

    @contextmanager
    def _block(self) -> Iterator[None]:
        self._known.append({})
        yield
        self._known.pop()
        self.effect("end")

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
        self.effect("when", (self.convert(condition, torch.bool, False),))
        with self._block():
            yield
