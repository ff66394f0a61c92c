"""Compiles the modules that `triton_source` writes. Triton's front end is Python, so this runs as processes.

    python -P triton_compiler.py BACKEND ARCHITECTURE WARP_SIZE FOLDER MODULE.py...

For each module the folder gets a file with its name: one line of Triton's metadata, and then the binary.
This imports neither PyTorch nor cellsmith, which would take longer than most kernels do.
"""

import os
import runpy
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import triton
from triton._C.libtriton import passes
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

MOST_WARPS = 8


def compile_file(path: Path, target: GPUTarget) -> CompiledKernel:
    module = runpy.run_path(str(path))
    options = {
        # More threads than lanes would run each lane twice, and the twins would race.
        "num_warps": min(max(module["LANES"] // target.warp_size, 1), MOST_WARPS),
        "enable_fp_fusion": True,
        "sanitize_overflow": False,  # its checks are only compiled, to be dropped again
    }
    # With one lane to a thread there is one layout. The pass that seeks a better one changes nothing then,
    # and takes most of a long kernel's time.
    has_one_layout = module["LANES"] <= MOST_WARPS * target.warp_size
    without_pass = mock.patch.object(passes.ttgpuir, "add_coalesce", create=True)  # the name is private
    with without_pass if has_one_layout else nullcontext():
        return triton.compile(ASTSource(module["entry"], module["SIGNATURE"]), target, options)


def main(backend: str, architecture: str, warp_size: str, folder: str, *modules: str) -> None:
    os.environ["TRITON_CACHE_DIR"] = os.path.join(folder, "triton")
    target = GPUTarget(backend, int(architecture) if architecture.isdigit() else architecture, int(warp_size))
    for path in map(Path, modules):
        compiled = compile_file(path, target)
        metadata = Path(compiled.metadata_group[f"{compiled.name}.json"]).read_bytes()
        Path(folder, path.stem).write_bytes(metadata + b"\n" + compiled.kernel)


if __name__ == "__main__":
    main(*sys.argv[1:])
