"""Runs kernels on a CUDA or ROCm GPU: compiles them with Triton, keeps their binaries, and launches them.

A kernel that the cache lacks waits for its first launch. Then all that are waiting compile side by side.
Triton would return a damaged binary from its own cache unchecked, so ours holds them, with a checksum.
"""

import os
import struct
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

import torch
import triton

from cellsmith.core.cache import cache_folder, cached_module, recall, store
from cellsmith.core.device import INTERPRETED
from cellsmith.core.kernels import links
from cellsmith.core.kernels.fingerprint import digest
from cellsmith.core.kernels.trace import Trace
from cellsmith.core.kernels.triton_source import source

FOLDER = "gpu"
MOST_WARPS = 8
MOST_COMPILERS = 8  # threads. Triton's front end holds Python's lock, so more gain nothing
BINARY_SUFFIXES = {"cuda": "cubin", "hip": "hsaco"}
_WRITER = digest(b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("triton_*.py"))))

Traced = Callable[[str], tuple[str, Trace]]  # from a version to a kernel's name and trace

_waiting: list["Launcher"] = []
_compiling = threading.RLock()

if "CELLSMITH_CACHE" in os.environ:  # Triton builds its own launchers, by default under the home folder
    os.environ.setdefault("TRITON_CACHE_DIR", str(cache_folder("launchers")))


def compile_for(module: ModuleType, target: Any) -> Any:
    """Compile a module that `source` wrote, for a Triton `GPUTarget`."""
    options = {
        # More threads than lanes would run each lane twice, and the twins would race.
        "num_warps": min(max(module.LANES // target.warp_size, 1), MOST_WARPS),
        "enable_fp_fusion": True,
        "sanitize_overflow": False,  # its checks are only compiled, to be dropped again
    }
    return triton.compile(triton.compiler.ASTSource(module.entry, module.SIGNATURE), target, options)


def _module(name: str, trace: Trace, kinds: tuple[Any, ...]) -> ModuleType:
    return cached_module("triton", name, source(name.rpartition("_")[0], trace, kinds))


def _values(args: tuple) -> list[Any]:
    """A float travels as its bits, since Triton would round it to float32."""
    return [struct.unpack("q", struct.pack("d", a))[0] if isinstance(a, float) else a for a in args]


def _compile_waiting() -> None:
    launchers = _waiting.copy()
    _waiting.clear()
    with TemporaryDirectory() as folder, triton.knobs.cache.scope():
        triton.knobs.cache.dir = folder
        with ThreadPoolExecutor(min(MOST_COMPILERS, os.cpu_count() or 1)) as threads:
            list(threads.map(Launcher.compile, {launcher.name: launcher for launcher in launchers}.values()))


class Launcher:
    """Of one kernel on one card."""

    def __init__(
        self, traced: Traced, kinds: tuple[Any, ...], recipe: str | None, where: torch.device
    ) -> None:
        self._kinds, self._where = kinds, where
        self._loaded: Any = None
        with torch.cuda.device(where):
            self._target = triton.runtime.driver.active.get_current_target()
        version = digest(repr((_WRITER, triton.__version__, self._target)))
        self.name = links.follow(FOLDER, recipe, version) or ""
        self._stored = recall(FOLDER, self.name) if self.name else None
        if self._stored is None:
            self.name, trace = traced(version)
            links.leave(FOLDER, recipe, version, self.name)
            self._stored = recall(FOLDER, self.name)
        if self._stored is None:
            self._module = _module(self.name, trace, kinds)
            with _compiling:
                _waiting.append(self)

    def compile(self) -> None:
        """What is stored is one line of Triton's metadata, and then the binary."""
        compiled = compile_for(self._module, self._target)
        metadata = Path(compiled.metadata_group[f"{compiled.name}.json"]).read_bytes()
        store(FOLDER, self.name, metadata + b"\n" + compiled.kernel)

    def _load(self) -> Any:
        with _compiling:
            if (stored := self._stored or recall(FOLDER, self.name)) is None:
                _waiting.append(self)  # again, in case an earlier round failed
                _compile_waiting()
                stored = recall(FOLDER, self.name)
        assert stored is not None
        # Triton builds a launcher from a function's signature, so an empty one stands in for the kernel.
        empty = _module(f"empty_{digest(repr(self._kinds))}", Trace(1, triton=True), self._kinds)
        with TemporaryDirectory() as folder:
            names = ("kernel.json", f"kernel.{BINARY_SUFFIXES[self._target.backend]}")
            files = {name: os.path.join(folder, name) for name in names}
            for path, content in zip(files.values(), stored.split(b"\n", 1), strict=True):
                Path(path).write_bytes(content)
            signature = triton.compiler.ASTSource(empty.entry, empty.SIGNATURE)
            return triton.compiler.CompiledKernel(signature, files, self.name)

    def __call__(self, programs: int, args: tuple) -> None:
        with torch.cuda.device(self._where):
            if self._loaded is None:
                self._loaded = self._load()
            self._loaded[programs, 1, 1](*_values(args))


def build(
    traced: Traced, kinds: tuple[Any, ...], recipe: str | None, where: torch.device
) -> Callable[[int, tuple], None]:
    if not INTERPRETED:
        return Launcher(traced, kinds, recipe, where)
    module = _module(*traced(_WRITER), kinds)
    return lambda programs, args: module.entry[(programs,)](*_values(args))
