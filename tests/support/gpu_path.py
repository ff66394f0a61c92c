"""Runs the Triton path without a GPU: in the interpreter, and through the compiler for both vendors."""

import json
import os
import pickle
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

TARGETS = [("cuda", 90, 32), ("hip", "gfx942", 64)]


def interpret(function, folder):
    """Call a test file's top-level `function` in a process where all kernels run in Triton's interpreter."""
    pytest.importorskip("triton")
    env = os.environ | {"TRITON_INTERPRET": "1", "CELLSMITH_CACHE": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    env["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), env.get("PYTHONPATH", "")])
    result = folder / "result.pickle"
    target = (function.__code__.co_filename, function.__name__)
    call = [sys.executable, "-m", "support.gpu_path", *target, result]
    done = subprocess.run(call, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return pickle.loads(result.read_bytes())


def compile_all(folder):
    """Compile each kernel that `interpret` ran for sm_90 and gfx942. Return the kernels' names."""
    from triton.backends.compiler import GPUTarget

    from cellsmith.core.kernels.triton_backend import compile_sources

    sources = {path.stem: path.read_text() for path in (folder / "triton").glob("*.py")}
    for target in (GPUTarget(*card) for card in TARGETS):
        for name, stored in compile_sources(sources, target).items():
            metadata, binary = stored.split(b"\n", 1)
            lanes = int(re.search(r"LANES = (\d+)", sources[name])[1])
            assert binary.startswith(b"\x7fELF"), name
            assert json.loads(metadata)["num_warps"] <= max(lanes // target.warp_size, 1), "a lane runs twice"
    return {name.rpartition("_")[0] for name in sources}


if __name__ == "__main__":
    file, name, result = sys.argv[1:]
    Path(result).write_bytes(pickle.dumps(runpy.run_path(file)[name]()))
