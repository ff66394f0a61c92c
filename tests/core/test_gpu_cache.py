"""The GPU's back end up to the driver, which here only counts what it is asked to load."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from cellsmith.core.kernels.trace import Pointer, Trace

triton = pytest.importorskip("triton")


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Launches a kernel as a new process would. Returns whether it was compiled."""
    from cellsmith.core.kernels import triton_backend

    driver = mock.Mock(launcher_cls=lambda *_: mock.Mock())
    driver.get_current_target.return_value = triton_backend.GPUTarget("cuda", 90, 32)
    driver.utils.get_device_properties.return_value = {"max_shared_mem": 2**16}
    driver.utils.load_binary.return_value = (None, 1, 1, 0, 1024)
    for user in (triton.runtime, triton.compiler.compiler):
        monkeypatch.setattr(user, "driver", SimpleNamespace(active=driver))
    monkeypatch.setenv("CELLSMITH_CACHE", str(tmp_path))

    def traced(version):
        k = Trace(32, triton=True)
        Pointer(k, 0, torch.float32)[k.lane] = 2.0
        return f"fill_{version}", k

    def run():
        with mock.patch.object(
            triton_backend, "compile_sources", wraps=triton_backend.compile_sources
        ) as built:
            triton_backend.GpuLauncher(traced, (torch.float32,), "recipe", -1)(1, (torch.zeros(32),))
        name, binary = driver.utils.load_binary.call_args.args[:2]
        assert name == "fill" and binary.startswith(b"\x7fELF")
        return built.called

    return run


def test_a_binary_is_kept_and_a_damaged_one_is_built_again(launch, tmp_path):
    assert launch()
    assert not launch()
    (binary,) = (tmp_path / "gpu").glob("fill_*")
    binary.write_bytes(binary.read_bytes()[:-100])
    assert launch()
    assert not launch()
