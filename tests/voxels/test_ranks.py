"""Slabs under torchrun, with Gloo on the loopback interface."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.processes import LOOPBACK, Forked, forked_ranks, free_port, torchrun

from cellsmith import homogenize
from cellsmith.core.ranks import join
from cellsmith.voxels.solver import grid, multigrid

PHASES = {0: "void", 1: "E=1,nu=0.3", 2: "E=8,nu=0.1"}
OPTIONS = [f"--phase={label}:{material}" for label, material in PHASES.items()]
CONDUCTING = {0: "void", 1: "k=1", 2: "k=8"}
# Uneven slabs, odd and even coarse grids, an x that is not coarsened at first, and one-plane slabs.
CELLS = [
    ((21, 5, 22), None, PHASES, "periodic"),
    ((48, 33), None, PHASES, "periodic"),
    ((37, 32), (3, 1), CONDUCTING, "periodic"),
    ((4, 5), None, PHASES, "periodic"),
    ((12, 5, 13), None, PHASES, "mirror"),
    ((37, 32), None, PHASES, "mirror"),
    ((3, 5), (3, 1), CONDUCTING, "mirror"),
]
# So that small cells have such levels in slabs, and add their lumps' motions in the middle of a solve.
SMALL = {"REPEATED_VOXELS": 20, "LUMPED_VOXELS": range(1000, 2000), "SLOW_ERROR": 0, "SLOW_RATE": 0}


def labels(shape):
    return np.random.default_rng(0).choice(3, shape, p=[0.1, 0.5, 0.4])


def solve_all(ranks):
    options = {"ranks": ranks, "device": "cpu", "precision": "double", "load": None}
    for shape, spacing, phases, boundary in CELLS:
        options["load"] = "xy" if phases is PHASES else "x"
        result = homogenize(labels(shape), phases, spacing=spacing, boundary=boundary, **options)
        yield [result.tensor, result.iterations, *result.fields.values()]


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 3])
def test_ranks_take_the_same_steps_as_one(count, tmp_path, monkeypatch):
    for name, value in SMALL.items():
        monkeypatch.setattr(multigrid, name, value)
    alone = [array for arrays in solve_all(grid.ALONE) for array in arrays]  # first, to compile only once
    torchrun(count, __file__, tmp_path / "results.npz")
    for split, whole in zip(np.load(tmp_path / "results.npz").values(), alone, strict=True):
        np.testing.assert_allclose(split, whole, atol=1e-8)


def test_the_command_prints_and_writes_once(tmp_path):
    np.save(tmp_path / "cell.npy", labels((40, 33)))
    args = ["homogenize", tmp_path / "cell.npy", *OPTIONS, "--json", "-o", tmp_path / "c.json"]
    first, second = (rank.end() for rank in forked_ranks(2, tmp_path / "log.txt", *args))
    assert first[0] == 0 and second == (0, "")
    expected = homogenize(labels((40, 33)), PHASES).tensor
    for summary in map(json.loads, (first[1].splitlines()[-1], (tmp_path / "c.json").read_text())):
        np.testing.assert_allclose(summary["stiffness"], expected, atol=1e-6)
        assert summary["settings"]["ranks"] == 2


def test_a_dead_rank_ends_the_job_with_a_message(tmp_path):
    """Without torchrun's agent, as when the dead rank was on another node."""
    np.save(tmp_path / "cell.npy", labels((40, 33)))
    env = LOOPBACK | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    args = ["homogenize", tmp_path / "cell.npy", *OPTIONS]
    survivor = Forked(tmp_path / "log.txt", *args, env=env | {"RANK": "0", "LOCAL_RANK": "0"})
    dying = "import os, cellsmith.cli as c, cellsmith.voxels.solver.grid as g\n"
    dying += "g.Halo.finish = lambda _: os.kill(os.getpid(), 9); c.main()"
    env = os.environ | env | {"RANK": "1", "LOCAL_RANK": "1"}
    assert subprocess.run([sys.executable, "-c", dying, *args], env=env, timeout=300).returncode == -9
    status, message = survivor.end()
    assert status == 1 and "another rank died" in message


def test_slabs_cover_the_grid_and_stay_balanced():
    for planes in [*range(3, 70), 100, 512, 1000]:
        for parts in range(1, min(planes, 33) + 1):
            sizes = np.diff(grid._cut(planes, parts))
            assert sizes.sum() == planes and sizes.min() > 0 and sizes.max() <= 1.1 * planes / parts + 2


if __name__ == "__main__":
    grid.GATHERED_NODES = 20
    vars(multigrid).update(SMALL)
    ranks = join("cpu")[1]
    arrays = [array for arrays in solve_all(ranks) for array in arrays]
    if ranks.rank == 0:
        np.savez(Path(sys.argv[1]), *arrays)
