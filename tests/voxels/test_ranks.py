"""Slabs under torchrun, with Gloo on the loopback interface."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import ROOT

from cellsmith import homogenize
from cellsmith.core.ranks import join
from cellsmith.voxels import grid, multigrid

PHASES = {0: "void", 1: "E=1,nu=0.3", 2: "E=8,nu=0.1"}
CONDUCTING = {0: "void", 1: "k=1", 2: "k=8"}
# Uneven slabs, odd and even coarse grids, an x that is not coarsened at first, and one-plane slabs.
CELLS = [
    ((21, 5, 22), None, PHASES),
    ((48, 33), None, PHASES),
    ((37, 32), (3, 1), CONDUCTING),
    ((4, 5), None, PHASES),
]
LOOPBACK = {
    "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
}


def labels(shape):
    return np.random.default_rng(0).choice(3, shape, p=[0.1, 0.5, 0.4])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def torchrun(count, *args):
    place = ["--master-addr", "127.0.0.1", "--master-port", free_port(), "--nproc-per-node", str(count)]
    call = [sys.executable, "-m", "torch.distributed.run", *place, *map(str, args)]
    env = os.environ | LOOPBACK | {"PYTHONPATH": str(ROOT / "tests")}
    done = subprocess.run(call, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def solve_all(ranks):
    options = {"ranks": ranks, "device": "cpu", "precision": "double", "load": None}
    for shape, spacing, phases in CELLS:
        options["load"] = "xy" if phases is PHASES else "x"
        result = homogenize(labels(shape), phases, spacing=spacing, **options)
        yield [result.tensor, result.iterations, *result.fields.values()]


@pytest.mark.parametrize("count", [2, 3])
def test_ranks_take_the_same_steps_as_one(count, tmp_path, monkeypatch):
    monkeypatch.setattr(multigrid, "REPEATED_VOXELS", 20)
    torchrun(count, __file__, tmp_path / "results.npz")
    alone = [array for arrays in solve_all(grid.ALONE) for array in arrays]
    for split, whole in zip(np.load(tmp_path / "results.npz").values(), alone, strict=True):
        np.testing.assert_allclose(split, whole, atol=1e-8)


def test_the_command_prints_and_writes_once(tmp_path):
    np.save(tmp_path / "cell.npy", cell := labels((40, 33)))
    options = [f"--phase={label}:{material}" for label, material in PHASES.items()]
    output = torchrun(
        2,
        "-m",
        "cellsmith",
        "homogenize",
        tmp_path / "cell.npy",
        *options,
        "--json",
        "-o",
        tmp_path / "c.json",
    )
    for summary in map(json.loads, (output, (tmp_path / "c.json").read_text())):
        np.testing.assert_allclose(summary["stiffness"], homogenize(cell, PHASES).tensor, atol=1e-6)
        assert summary["settings"]["ranks"] == 2


def test_a_dead_rank_ends_the_job_with_a_message(tmp_path):
    """Without torchrun's agent, as when the dead rank was on another node."""
    np.save(tmp_path / "cell.npy", labels((40, 33)))
    env = os.environ | LOOPBACK | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    args = [
        "homogenize",
        tmp_path / "cell.npy",
        *(f"--phase={label}:{text}" for label, text in PHASES.items()),
    ]
    dying = "import os, cellsmith.cli as c, cellsmith.voxels.grid as g\n"
    dying += "g.Halo.finish = lambda _: os.kill(os.getpid(), 9); c.main()"
    survivor, victim = (
        subprocess.Popen(
            [sys.executable, *start, *args],
            env=env | {"RANK": rank, "LOCAL_RANK": rank},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, start in [("0", ["-m", "cellsmith"]), ("1", ["-c", dying])]
    )
    try:
        message = survivor.communicate(timeout=300)[1]
    finally:
        survivor.kill(), victim.kill(), victim.communicate()
    assert survivor.returncode == 1 and "another rank died" in message and "Traceback" not in message


def test_slabs_cover_the_grid_and_stay_balanced():
    for planes in [*range(3, 70), 100, 512, 1000]:
        for parts in range(1, min(planes, 33) + 1):
            sizes = np.diff(grid._cut(planes, parts))
            assert sizes.sum() == planes and sizes.min() > 0 and sizes.max() <= 1.1 * planes / parts + 2


if __name__ == "__main__":
    grid.GATHERED_NODES = multigrid.REPEATED_VOXELS = 20  # so that small cells have such levels in slabs
    ranks = join("cpu")[1]
    arrays = [array for arrays in solve_all(ranks) for array in arrays]
    if ranks.rank == 0:
        np.savez(Path(sys.argv[1]), *arrays)
