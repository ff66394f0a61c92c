"""On a real GPU: every entry point against the CPU, a failed capture, the doctor, and ranks on one card."""

import json
import os
import subprocess
import sys

import ase.io
import numpy as np
import pytest
import torch
from support import command, needs_gpu
from support.designs import true_tensor, worst_mode
from support.entry_points import JOBS, LABELS
from support.processes import LOOPBACK, free_port
from support.structures import crystals

import cellsmith
from cellsmith.core.loop import DeviceLoop, NotCaptured

pytestmark = [
    needs_gpu,
    pytest.mark.filterwarnings("ignore::cellsmith.NotConverged", "ignore::cellsmith.MissedTarget"),
    pytest.mark.filterwarnings("error::cellsmith.core.loop.NotCaptured"),
]
# A design's steps magnify rounding, so it is judged by its goal, below.
DESIGNS = ("design", "maximize", "objective", "newton")


@pytest.mark.parametrize("name", [name for name in JOBS if name not in DESIGNS])
def test_the_gpu_gives_what_the_cpu_does(name):
    for found, expected in zip(JOBS[name]("cuda"), JOBS[name]("cpu"), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-3 * max(np.abs(expected).max(), 1))


@pytest.mark.parametrize("options", [{}, {"symmetry": "mirror"}])
def test_a_design_from_the_gpu_is_on_target_on_the_cpu(options):
    cell = cellsmith.design((64, 64), target="K=0.1,G=0.05", device="cuda", **options)
    assert cell.converged and worst_mode(true_tensor(cell), cell.target) < 0.01


def test_a_failed_capture_leaves_the_card_usable():
    count = torch.zeros(1, device="cuda")
    with pytest.warns(NotCaptured):
        report = DeviceLoop(lambda: count.add_(count.item() < 5), count).run(lambda seen: seen == 5, 100)
    assert report[0] == 5
    assert 0 < torch.rand(100, device="cuda").mean() < 1


def test_the_doctor_finds_nothing():
    done = command("doctor", "--json")
    report = json.loads(done.stdout)
    assert done.returncode == 0, report["checks"]
    assert 0 < max(report["differences"].values()) < 1e-3


def on_two_ranks(*args):
    place = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    launcher = [sys.executable, "-m", "torch.distributed.run", *place]
    call = [*launcher, "-m", "cellsmith", *map(str, args), "--device", "cuda:0"]
    return subprocess.run(call, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=600)


def test_ranks_that_relax_may_share_a_card(tmp_path):
    ase.io.write(tmp_path / "in.extxyz", crystals(40))
    done = on_two_ranks("relax", tmp_path / "in.extxyz", "-o", tmp_path / "out.extxyz")
    assert done.returncode == 0, done.stderr
    alone = cellsmith.relax(tmp_path / "in.extxyz", device="cuda")
    for shared, expected in zip(ase.io.read(tmp_path / "out.extxyz", ":"), alone, strict=True):
        np.testing.assert_array_equal(shared.positions, expected.positions)


def test_ranks_that_split_a_grid_may_not(tmp_path):
    np.save(tmp_path / "cell.npy", LABELS)
    done = on_two_ranks("homogenize", tmp_path / "cell.npy", "--phase", "0:k=1", "--phase", "1:k=2")
    assert done.returncode != 0 and "need a GPU each" in done.stderr
