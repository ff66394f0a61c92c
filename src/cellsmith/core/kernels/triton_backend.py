"""Runs kernels on a CUDA or ROCm GPU: has Triton compile them, keeps their binaries, and launches them.

A kernel that the cache lacks waits for its first launch. Then all that are waiting compile side by side.
Triton would return a damaged binary from its own cache unchecked, so ours holds them, with a checksum.
"""

import os
import runpy
import struct
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from cellsmith.core.cache import cache_folder, cached_module, recall, store
from cellsmith.core.device import INTERPRETED
from cellsmith.core.kernels import links, triton_compiler
from cellsmith.core.kernels.fingerprint import digest
from cellsmith.core.kernels.trace import Trace
from cellsmith.core.kernels.triton_source import Kinds, source

FOLDER = "gpu"
MOST_COMPILERS = 12  # processes. A job's largest kernel takes about this share of the time
BINARY_SUFFIXES = {"cuda": "cubin", "hip": "hsaco"}
_WRITER = digest(b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("triton_*.py"))))

Traced = Callable[[str], tuple[str, Trace]]  # from a version to a kernel's name and trace

_waiting: list["GpuLauncher"] = []
_compiling = threading.Lock()

if "CELLSMITH_CACHE" in os.environ:  # Triton builds its own launchers, by default under the home folder
    os.environ.setdefault("TRITON_CACHE_DIR", str(cache_folder("launchers")))


def _source(name: str, trace: Trace, kinds: Kinds) -> str:
    """Profilers show a kernel's name, so that loses its digest."""
    return source(name.rpartition("_")[0], trace, kinds)


@cache
def _signature(kinds: Kinds) -> ASTSource:
    """Triton builds a launcher from a function's signature, so an empty function stands in for the kernel."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "empty.py")
        path.write_text(source("empty", Trace(1, triton=True), kinds))
        empty = runpy.run_path(str(path))
    return ASTSource(empty["entry"], empty["SIGNATURE"])


def _values(args: tuple) -> list[object]:
    """A float travels as its bits, since Triton would round it to float32."""
    return [struct.unpack("q", struct.pack("d", a))[0] if isinstance(a, float) else a for a in args]


def _run_compiler(target: GPUTarget, folder: str, modules: list[Path]) -> None:
    card = [target.backend, str(target.arch), str(target.warp_size)]
    call = [sys.executable, "-P", triton_compiler.__file__, *card, folder, *map(str, modules)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(call, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise ChildProcessError(f"Triton could not compile a kernel:\n{done.stderr[-2000:]}")


def compile_sources(sources: dict[str, str], target: GPUTarget) -> dict[str, bytes]:
    """What `triton_compiler` makes of each."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    shares: list[list[str]] = [[] for _ in range(min(len(sources), cores, MOST_COMPILERS))]
    for name in sorted(sources, key=lambda name: -len(sources[name])):
        min(shares, key=lambda share: sum(len(sources[other]) for other in share)).append(name)
    with TemporaryDirectory() as folder, ThreadPoolExecutor(len(shares)) as threads:
        for name, text in sources.items():
            Path(folder, f"{name}.py").write_text(text)
        modules = [[Path(folder, f"{name}.py") for name in share] for share in shares]
        list(threads.map(partial(_run_compiler, target, folder), modules))
        return {name: Path(folder, name).read_bytes() for name in sources}


def _compile_waiting(target: GPUTarget) -> None:
    launchers = [launcher for launcher in _waiting if launcher.target == target]
    _waiting[:] = [launcher for launcher in _waiting if launcher.target != target]
    binaries = compile_sources({launcher.name: launcher.source for launcher in launchers}, target)
    for name, binary in binaries.items():
        with suppress(OSError):  # with a read-only cache, each process compiles for itself
            store(FOLDER, name, binary)
    for launcher in launchers:
        launcher.binary = binaries[launcher.name]
    with ThreadPoolExecutor(MOST_COMPILERS) as threads:  # up to 3.6, Triton calls a C compiler for each
        list(threads.map(GpuLauncher.load, launchers))


class GpuLauncher:
    """Of one kernel on one card."""

    def __init__(self, traced: Traced, kinds: Kinds, recipe: str | None, where: torch.device) -> None:
        self._signature = _signature(kinds)
        self._where = where
        self._loaded: CompiledKernel | None = None
        with torch.cuda.device(where):
            self.target = triton.runtime.driver.active.get_current_target()
        version = digest(repr((_WRITER, triton.__version__, self.target)))
        self.name = links.follow(FOLDER, recipe, version) or ""
        self.binary = recall(FOLDER, self.name) if self.name else None
        if self.binary is None:
            self.name, trace = traced(version)
            links.leave(FOLDER, recipe, version, self.name)
            self.binary = recall(FOLDER, self.name)
        if self.binary is None:
            self.source = _source(self.name, trace, kinds)
            with _compiling:
                _waiting.append(self)

    def load(self) -> None:
        assert self.binary is not None
        with TemporaryDirectory() as folder, torch.cuda.device(self._where):
            names = ("kernel.json", f"kernel.{BINARY_SUFFIXES[self.target.backend]}")
            files = {name: os.path.join(folder, name) for name in names}
            for path, content in zip(files.values(), self.binary.split(b"\n", 1), strict=True):
                Path(path).write_bytes(content)
            loaded = CompiledKernel(self._signature, files, self.name)
            loaded[1, 1, 1]  # this puts it on the card, and launches nothing
        self._loaded = loaded

    def _ready(self) -> CompiledKernel:
        with _compiling:
            if self.binary is None:
                if self not in _waiting:  # an earlier round failed
                    _waiting.append(self)
                _compile_waiting(self.target)
            if self._loaded is None:
                self.load()
        return self._loaded

    def __call__(self, programs: int, args: tuple) -> None:
        loaded = self._loaded or self._ready()
        with torch.cuda.device(self._where):
            loaded[programs, 1, 1](*_values(args))


def build(
    traced: Traced, kinds: Kinds, recipe: str | None, where: torch.device
) -> Callable[[int, tuple], None]:
    if not INTERPRETED:
        return GpuLauncher(traced, kinds, recipe, where)
    name, trace = traced(_WRITER)
    module = cached_module("triton", name, _source(name, trace, kinds))
    return lambda programs, args: module.entry[(programs,)](*_values(args))
