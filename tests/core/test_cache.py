"""The kernel cache, as new processes find it: warm, damaged and read-only."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass

import ase.io
import numpy as np
import pytest
import torch
from support.make_sevennet import random_sevennet
from support.processes import Forked
from support.structures import crystals

from cellsmith.core.cache import cached_module
from cellsmith.core.kernels.fingerprint import fingerprint

pytestmark = pytest.mark.xdist_group("cache")  # one worker fills the cache

# Runs the command, and then lists the modules that it loaded and the kernels that it traced.
WATCHED = """
import atexit, sys
from cellsmith import cli
from cellsmith.core.kernels import launch as kernel
from cellsmith.core.kernels import trace

def traced(*args):
    print("traced-a-kernel")
    return trace.Trace(*args)

kernel.Trace = traced
atexit.register(lambda: print(*sys.modules))
cli.main()
"""


def arguments(origin, folder):
    options = ("--model", origin / "tiny.pth", "--device", "cpu", "-o", folder / "out.extxyz")
    return ["evaluate", origin / "in.extxyz", *options]


def forces(folder):
    return ase.io.read(folder / "out.extxyz").get_forces()


def evaluate(origin, folder):
    env = {"CELLSMITH_CACHE": str(folder / "cache")}
    status, text = Forked(folder / "log", *arguments(origin, folder), env=env).end()
    assert status == 0, text
    return forces(folder)


def contents(cache):
    return {path.name: path.read_bytes() for path in (cache / "cpu").iterdir()}


@pytest.fixture(scope="module")
def warm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("warm")
    random_sevennet(folder / "tiny.pth", num_convolution_layer=1)
    ase.io.write(folder / "in.extxyz", crystals(1))
    assert evaluate(folder, folder).any()
    return folder


def test_damaged_files_are_made_again(warm, tmp_path):
    cache = shutil.copytree(warm / "cache", tmp_path / "cache")
    rng = np.random.default_rng(0)
    for suffix in (".o", ".link"):
        paths = sorted(cache.glob(f"cpu/*{suffix}"))
        assert len(paths) > 8
        for number, path in enumerate(paths):
            whole = path.read_bytes()
            flipped = bytearray(whole)
            flipped[rng.integers(len(whole))] ^= 1
            another = (warm / "cache/cpu" / paths[number - 1].name).read_bytes()
            damages = [b"", whole[: len(whole) // 2], flipped, rng.bytes(len(whole)), another]
            if suffix == ".o" or number % 2:  # a sound link may lead to damaged code
                path.write_bytes(damages[number % len(damages)])
    np.testing.assert_array_equal(evaluate(warm, tmp_path), forces(warm))
    assert contents(cache) == contents(warm / "cache")


def run_read_only(warm, folder):
    """Root ignores permissions, so it first gives up that power."""
    cache = folder / "cache"
    prefix = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all"] if os.geteuid() == 0 else []
    for path in (cache, *cache.rglob("*")):
        path.chmod(0o555)
    if prefix and not (shutil.which("setpriv") and subprocess.run([*prefix, "true"]).returncode == 0):
        pytest.skip("root cannot be held to permissions here")
    assert subprocess.run([*prefix, "touch", cache / "cpu/new"], capture_output=True).returncode != 0
    call = [*prefix, sys.executable, "-c", WATCHED, *arguments(warm, folder)]
    done = subprocess.run(
        call, env=os.environ | {"CELLSMITH_CACHE": str(cache)}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    np.testing.assert_array_equal(forces(folder), forces(warm))
    return set(done.stdout.split()), done.stderr


def test_a_warm_cache_may_be_read_only_and_spares_all_slow_work(warm, tmp_path):
    shutil.copytree(warm / "cache", tmp_path / "cache")
    printed, remarks = run_read_only(warm, tmp_path)
    assert "cellsmith.core.kernels.llvm_backend" in printed
    assert not printed & {"traced-a-kernel", "cellsmith.core.kernels.llvm_lowering", "scipy", "ase.io"}
    assert "cache" not in remarks


def test_a_read_only_cache_that_lacks_kernels_only_costs_time(warm, tmp_path):
    shutil.copytree(warm / "cache", tmp_path / "cache", ignore=shutil.ignore_patterns("linear_*"))
    printed, remarks = run_read_only(warm, tmp_path)
    assert "traced-a-kernel" in printed
    assert remarks.count("set CELLSMITH_CACHE") == 1


@pytest.mark.parametrize("damage", [b"", b"VALUE = 1", b"\xff\0"])
def test_damaged_source_for_the_gpu_is_written_again(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("CELLSMITH_CACHE", str(tmp_path))
    cached_module("triton", "sample", "VALUE = 12")
    (tmp_path / "triton/sample.py").write_bytes(damage)
    assert cached_module("triton", "sample", "VALUE = 12").VALUE == 12
    assert (tmp_path / "triton/sample.py").read_text() == "VALUE = 12"


def test_constants_that_differ_have_different_fingerprints():
    @dataclass
    class Record:
        value: object

    long = torch.zeros(10_000)  # whose middle a repr would leave out
    values = [1, 1.0, True, "1", (1,), [1], {1: 1}, ((1,), 1), (1, (1,)), 0.1, np.nextafter(0.1, 1).item()]
    values += [None, Record(1), Record(2), long, long.double(), long.view(2, -1)]
    values.append(long.index_fill(0, torch.tensor(5000), 1))
    assert len({fingerprint(value) for value in values}) == len(values)
    assert fingerprint(Record(long)) == fingerprint(Record(long.clone()))
    with pytest.raises(TypeError, match="not plain data"):
        fingerprint((1, len))
