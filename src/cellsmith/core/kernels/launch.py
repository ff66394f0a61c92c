"""One body, two back ends: LLVM on the CPU and Triton on a GPU.

    @kernel
    def scale(k: Trace, y: Pointer, x: Pointer, n: Value, *, factor: float) -> None:
        i = k.program * k.lanes + k.lane
        y.store(i, factor * x.load(i, i < n), i < n)

    scale(blocks(n, device.lanes), y, x, n, factor=2.0)

A launch gives the number of programs, then tensors (the first argument is one), ints and floats.
They may be grouped in named tuples, which the body gets with a symbol in each field.
Keywords are hashable constants of the compiled kernel. `lanes=` sets another width, a power of two.
A body may depend on nothing but its arguments and the package's source, since a cached one is not run again.
A kernel sees a tensor's memory from its first item on, and knows nothing of shapes or strides.
"""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from importlib import import_module
from itertools import islice
from typing import TypeVar

import torch

from cellsmith.core.device import native_lanes, uses_triton
from cellsmith.core.kernels import threads  # noqa: F401  it makes a fork safe, also before the first launch
from cellsmith.core.kernels.fingerprint import digest, fingerprint
from cellsmith.core.kernels.trace import Pointer, Trace, Value

# A record of arguments is generic in these: `Pair[Tensor]` in a launch is `Pair[Pointer]` in the body.
Array = TypeVar("Array", torch.Tensor, Pointer)
Count = TypeVar("Count", int, Value)

Constants = dict[str, Hashable]
Launcher = Callable[[int, tuple], None]  # takes the number of programs, and the flattened arguments

_building = threading.Lock()  # the compilers and the cache serve one thread at a time
_rehearsing = ContextVar("rehearsing", default=False)


def blocks(items: Count, size: Count | int) -> Count:
    """How many blocks of `size` cover `items`."""
    return (items + (size - 1)) // size


@contextmanager
def rehearsal() -> Iterator[None]:
    """In this block kernels are prepared and not run, so that a GPU's compile side by side."""
    token = _rehearsing.set(True)
    try:
        yield
    finally:
        _rehearsing.reset(token)


def _run(launch: Launcher, programs: int, values: tuple) -> None:
    if programs > 0 and not _rehearsing.get():
        launch(programs, values)


def _symbol(k: Trace, position: int, kind: torch.dtype | type) -> Pointer | Value:
    if isinstance(kind, torch.dtype):
        return Pointer(k, position, kind)
    if kind not in (int, float):
        raise TypeError(f"kernel argument {position} is a {kind.__name__}, not a tensor, int or float")
    bits = k.emit("argument", (), torch.int64, detail=position)
    return bits if kind is int else k.bitcast(bits, torch.float64)


def _flatten(args: tuple) -> tuple[tuple, tuple]:
    """The arguments with those of records in their place, and the type of each record or other argument."""
    values: list[object] = []
    for argument in args:
        if isinstance(argument, tuple):
            values += argument
        else:
            values.append(argument)
    return tuple(values), tuple(map(type, args))


def _symbols(k: Trace, kinds: tuple, groups: tuple) -> Iterator[object]:
    symbols = (_symbol(k, position, kind) for position, kind in enumerate(kinds))
    for group in groups:
        yield group(*islice(symbols, len(group._fields))) if hasattr(group, "_fields") else next(symbols)


class kernel:
    """Decorates a kernel body. It is traced and compiled for each set of types and constants it meets."""

    def __init__(self, body: Callable[..., None]) -> None:
        self.body = body
        self.launchers: dict[tuple, Launcher] = {}

    def _launcher(self, args: tuple, lanes: int | None, constants: Constants) -> tuple[Launcher, tuple]:
        values, groups = _flatten(args)
        kinds = tuple([a.dtype if isinstance(a, torch.Tensor) else type(a) for a in values])
        key = (kinds, groups, values[0].device, lanes, *constants.items())
        launch = self.launchers.get(key)
        if launch is None:
            launch = self._build(values[0].device, kinds, groups, lanes, constants)
            self.launchers[key] = launch
        return launch, values

    def __call__(self, programs: int, *args: object, lanes: int | None = None, **constants: Hashable) -> None:
        launch, values = self._launcher(args, lanes, constants)
        _run(launch, programs, values)

    def bind(
        self,
        programs: int,
        *args: object,
        threaded: bool | None = True,
        lanes: int | None = None,
        **constants: Hashable,
    ) -> Callable[[], None]:
        """A launch with its arguments fixed, which is cheap to repeat.

        Small ones pass `threaded=False`. With None, the kernel's cost decides, as in a plain launch.
        """
        launch, values = self._launcher(args, lanes, constants)
        if hasattr(launch, "bind"):
            return launch.bind(programs, values, threaded if programs > 1 else False)
        return partial(_run, launch, programs, values)

    def _build(
        self, where: torch.device, kinds: tuple, groups: tuple, lanes: int | None, constants: Constants
    ) -> Launcher:
        lanes = lanes or native_lanes(where)
        triton = uses_triton(where)

        def traced(version: str) -> tuple[str, Trace]:
            """The trace, and a name that changes with it."""
            k = Trace(lanes, triton)
            self.body(k, *_symbols(k, kinds, groups), **constants)
            content = digest(repr((version, k.lanes, kinds, [tuple(s) for s in k.statements])))
            return f"{self.body.__name__.strip('_')}_{content}", k

        recipe = self._recipe((kinds, groups), lanes, constants)
        with _building:  # a job imports only the back end that it uses
            if triton:
                return import_module(f"{__package__}.triton_backend").build(traced, kinds, recipe, where)
            return import_module(f"{__package__}.llvm_backend").build(traced, kinds, recipe)

    def _recipe(self, kinds: tuple, lanes: int, constants: Constants) -> str | None:
        """All that decides the trace beside the package's source, or None where that cannot be said."""
        body = self.body
        if body.__closure__ or not body.__module__.startswith("cellsmith."):
            return None
        try:
            return fingerprint((body.__module__, body.__qualname__, repr(kinds), lanes, constants))
        except TypeError:
            return None
