import time

import numpy as np
import pytest
import torch
from support import needs_gpu
from support.audit import HostWait, no_host_wait

from cellsmith import InputError
from cellsmith.core.device import choose_device
from cellsmith.core.loop import DeviceLoop
from cellsmith.core.output import check_output, replacing
from cellsmith.core.timers import Timers


def count_to_five(where):
    count = torch.zeros(1, device=where)
    loop = DeviceLoop(lambda: count.add_(count < 5), count)
    return loop.run(lambda seen: seen[0] == 5, limit=100)[0][0], loop.steps


@pytest.mark.parametrize("lag", [0, 1])
def test_the_loop_stops_lag_steps_after_its_work(lag, monkeypatch):
    monkeypatch.setitem(DeviceLoop.LAG, "cpu", lag)
    assert count_to_five("cpu") == (5, 5 + lag)


@needs_gpu
def test_a_replayed_graph_counts_alike():
    assert count_to_five("cuda") == (5, 6)


@pytest.mark.parametrize(
    "planted",
    [
        lambda x: x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x.__setitem__(x > 0, x[:1]),
        lambda x: 1 if x[0, 0] > 0 else 0,
        lambda x: x.nonzero(),
        lambda x: x.unique(),
        lambda x: x.tolist(),
        lambda x: np.asarray(x),
        lambda x: x + torch.tensor([1.0, 2.0]),
        lambda x: torch.linalg.inv(x),
        lambda x: torch.linalg.eigh(x),
        lambda x: torch.matrix_exp(x),
        lambda x: x[0].repeat_interleave(x[0].long()),
    ],
)
def test_the_audit_catches_a_planted_wait(planted):
    x = torch.eye(2)
    with pytest.raises(HostWait), no_host_wait():
        planted(x)


def test_nested_stages_add_up(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", iter([0.0, 1.0, 4.0, 6.0]).__next__)
    timers = Timers()
    with timers("outer"), timers("inner"):
        pass
    monkeypatch.undo()
    assert timers.seconds() == {"outer": 3.0, "inner": 3.0}


@pytest.mark.parametrize(("name", "precision"), [("tpu", "single"), ("cuda:99", "single"), ("cpu", "half")])
def test_a_wrong_device_is_named(name, precision):
    with pytest.raises(InputError, match=name if precision == "single" else precision):
        choose_device(name, precision)


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "result"
    path.write_text("old")
    with pytest.raises(InputError, match="--overwrite"):
        check_output(path, overwrite=False)
    with pytest.raises(OSError, match="full"), replacing(path) as partial:
        partial.write_text("ne")
        raise OSError("full")
    assert [p.read_text() for p in tmp_path.iterdir()] == ["old"]
