"""One body, two back ends: LLVM on the CPU and Triton on a GPU.

    @kernel
    def scale(k: Trace, y: Pointer, x: Pointer, n: Value, *, factor: float) -> None:
        i = k.program * k.lanes + k.lane
        y.store(i, factor * x.load(i, i < n), i < n)

    scale(blocks(n, device.lanes), y, x, n, factor=2.0)

A launch gives the number of programs, then tensors (the first argument is one), ints and floats.
Keywords are hashable constants of the compiled kernel. `lanes=` sets another width, a power of two.
A body may depend on nothing but its arguments and the package's source, since a cached one is not run again.
A kernel sees a tensor's memory from its first item on, and knows nothing of shapes or strides.
"""

import threading
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from cellsmith.core.device import native_lanes, uses_triton
from cellsmith.core.fingerprint import digest, fingerprint
from cellsmith.core.trace import Pointer, Trace

_building = threading.Lock()  # the compilers and the cache serve one thread at a time


def blocks(items: Any, size: int) -> Any:
    """How many blocks of `size` cover `items`."""
    return (items + (size - 1)) // size


@cache
def _backend(name: str) -> tuple[Any, str]:
    """A back end, and a version that retires cached kernels when it changes."""
    module: Any = import_module(f"cellsmith.core.{name}_backend")
    return module, digest(Path(module.__file__).read_text(encoding="utf-8"))


def _symbol(k: Trace, position: int, kind: Any) -> Any:
    if isinstance(kind, torch.dtype):
        return Pointer(k, position, kind)
    if kind not in (int, float):
        raise TypeError(f"kernel argument {position} is a {kind.__name__}, not a tensor, int or float")
    bits = k.emit("argument", (), torch.int64, detail=position)
    return bits if kind is int else k.bitcast(bits, torch.float64)


class kernel:
    """Decorates a kernel body. It is traced and compiled for each set of types and constants it meets."""

    def __init__(self, body: Callable[..., None]) -> None:
        self.body = body
        self.launchers: dict[tuple, Callable[[int, tuple], None]] = {}

    def __call__(self, programs: int, *args: Any, lanes: int | None = None, **constants: Any) -> None:
        kinds = tuple([a.dtype if isinstance(a, torch.Tensor) else type(a) for a in args])
        key = (kinds, args[0].is_cuda, lanes, *constants.items())
        if (launch := self.launchers.get(key)) is None:
            launch = self.launchers[key] = self._build(args[0].device, kinds, lanes, constants)
        if programs > 0:
            launch(programs, args)

    def bind(
        self, programs: int, *args: Any, threaded: bool = True, lanes: int | None = None, **constants: Any
    ) -> Callable[[], None]:
        """A launch with its arguments fixed, which is cheap to repeat. Small ones pass `threaded=False`."""
        self(0, *args, lanes=lanes, **constants)
        kinds = tuple([a.dtype if isinstance(a, torch.Tensor) else type(a) for a in args])
        launch = self.launchers[(kinds, args[0].is_cuda, lanes, *constants.items())]
        if hasattr(launch, "bind"):
            return launch.bind(programs, args, threaded and programs > 1)
        return partial(launch, programs, args) if programs > 0 else lambda: None

    def _build(self, where: torch.device, kinds: tuple, lanes: int | None, constants: dict[str, Any]) -> Any:
        lanes = lanes or native_lanes(where)
        triton = uses_triton(where)

        def traced(version: str) -> tuple[str, Trace]:
            """The trace, and a name that changes with it."""
            k = Trace(lanes, triton)
            self.body(k, *(_symbol(k, i, kind) for i, kind in enumerate(kinds)), **constants)
            content = digest(repr((version, k.lanes, kinds, [tuple(s) for s in k.statements])))
            return f"{self.body.__name__.strip('_')}_{content}", k

        with _building:
            if triton:
                backend, version = _backend("triton")
                return backend.build(*traced(version), kinds, version)
            from cellsmith.core import llvm_backend  # which a job on a GPU need not load

            return llvm_backend.build(traced, kinds, self._recipe(kinds, lanes, constants))

    def _recipe(self, kinds: tuple, lanes: int, constants: dict[str, Any]) -> str | None:
        """All that decides the trace beside the package's source, or None where that cannot be said."""
        body = self.body
        if body.__closure__ or not body.__module__.startswith("cellsmith."):
            return None
        try:
            return fingerprint((body.__module__, body.__qualname__, repr(kinds), lanes, constants))
        except TypeError:
            return None
