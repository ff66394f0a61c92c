"""Designs that are split among ranks, killed, starved of disk, and resumed."""

import json
import signal
import sys
import time
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from support.processes import Forked, forked_ranks, torchrun

from cellsmith import Design, InputError, design
from cellsmith.core.ranks import join
from cellsmith.topology.design import MissedTarget
from cellsmith.topology.files.checkpoint import Interrupted
from cellsmith.topology.running import run as design_run
from cellsmith.voxels.solver import grid

TARGET = "K=0.1,G=0.05"
# Uneven slabs, a coarser start, mirrors and exchanges across slabs, filters wider than a slab, and surfaces.
CALLS = [
    {"grid": (13, 6, 7), "target": TARGET, "phase_field": 1},
    {"grid": (17, 12), "target": "k=0.3", "phase_field": 1, "density": "element", "optimizer": "newton"},
    {"grid": (100, 40), "target": TARGET, "phase_field": 1},
    {"grid": (10, 10, 10), "target": "k=0.3", "symmetry": "cubic"},
    {"grid": (32, 32), "maximize": "bulk", "volume": 0.6, "symmetry": "square"},
]


def short_designs(ranks):
    options = {"ranks": ranks, "device": "cpu", "precision": "double", "max_evaluations": 2, "attempts": 1}
    with warnings.catch_warnings(action="ignore", category=MissedTarget):
        results = [design(**call, **options) for call in CALLS]
    return [array for r in results for array in (r.density, 1.0 * r.solid, r.tensor, r.history["objective"])]


@pytest.fixture(scope="module")
def alone():
    return short_designs(grid.ALONE)


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 3])
def test_ranks_take_the_same_steps_as_one(count, alone, tmp_path):
    torchrun(count, __file__, tmp_path / "results.npz")
    for split, whole in zip(np.load(tmp_path / "results.npz").values(), alone, strict=True):
        np.testing.assert_allclose(split, whole, atol=1e-6)


class Job:
    def __init__(self, folder):
        self.output, self.saved, self.log = folder / "cell.nc", folder / "cell.nc.resume", folder / "log"
        self.args = ["design", "--grid", 48, 48, "--target", TARGET, "-o", self.output, "--device", "cpu"]

    def start(self, *args, **options):
        return Forked(self.log, *self.args, *args, **options)

    def history(self):
        with suppress(FileNotFoundError), np.load(self.saved) as file:
            return json.loads(file["about"].tobytes())["state"]["history"]
        return []

    def version(self):
        return self.saved.exists() and self.saved.stat().st_mtime_ns

    def interrupt(self, number):
        run = self.start()
        assert run.until(self.saved.exists)
        return run.signal(number)

    def assert_finished(self, earlier):
        """On target, with the iterates that were saved `earlier` kept, and nothing left lying about."""
        result = Design.load(self.output)
        assert result.converged and (np.diff(result.history["evaluations"]) > 0).all()
        assert earlier and result.history["objective"][: len(earlier)].tolist() == [
            row["objective"] for row in earlier
        ]
        assert [path.name for path in self.output.parent.glob("*cell.nc*")] == ["cell.nc"]

    def assert_resumes(self, *args):
        earlier = self.history()
        assert self.start("--resume", *args).end()[0] == 0
        self.assert_finished(earlier)


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.mark.slow
def test_twenty_kills(job):
    rng, counts = np.random.default_rng(0), [0]
    job.args[2:4] = 26, 26, 26
    job.output.write_text("an earlier output")
    for kill in range(20):
        before = job.version()
        run = job.start("--resume", "--overwrite")
        if kill % 4:  # the others fall in the start-up
            run.until(lambda before=before: job.version() != before)
        time.sleep(rng.uniform(0, 0.05 if kill % 4 else 0.2))
        assert run.signal(signal.SIGKILL)[0] == -signal.SIGKILL
        assert job.output.read_text() == "an earlier output"
        counts.append(len(job.history()))
    assert counts == sorted(counts) and counts[-1] >= 10
    job.assert_resumes("--overwrite")


@pytest.mark.parametrize(
    "options", [{"phase_field": 1, "optimizer": "newton"}, {"symmetry": "square", "max_evaluations": 6}]
)
def test_a_run_can_stop_after_every_step(options, tmp_path):
    """This reaches every stage, and the corrections."""
    call = {"grid": (48, 48) if "symmetry" in options else (16, 16), "target": TARGET} | options
    for stops in range(1000):  # noqa: B007
        with suppress(Interrupted):
            result = design(**call, checkpoint=tmp_path / "saved", resume=True, stop=lambda: True)
            break
    first_stage = 0 if "phase_field" in options else 3  # a scout stops only at its end
    assert result.converged
    assert stops >= np.count_nonzero(result.history["stage"] >= first_stage) > 5


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_stops(job, number):
    status, text = job.interrupt(number)
    assert status == 128 + number and "--resume" in text and not job.output.exists()
    job.assert_resumes()


def test_a_disk_too_full_for_the_checkpoint(job):
    job.interrupt(signal.SIGTERM)
    before = job.saved.read_bytes()
    status, text = job.start("--resume", largest_file=len(before) // 2).end()
    assert status == 1 and "make room" in text and job.saved.read_bytes() == before
    job.assert_resumes()


def test_a_disk_too_full_for_the_result(job, monkeypatch):
    """A checkpoint holds the finished design, so resuming only writes it."""
    result = design((48, 48), target=TARGET, device="cpu", checkpoint=job.saved)
    assert len(job.history()) == len(result.history["stage"])
    status, text = job.start("--resume", largest_file=8000).end()
    assert status == 1 and "make room" in text and not job.output.exists()
    job.assert_resumes()
    assert Design.load(job.output).counts == result.counts


def test_a_torn_checkpoint_starts_anew(tmp_path):
    call = {"grid": (16, 16), "target": TARGET, "phase_field": 1, "checkpoint": tmp_path / "saved"}
    whole = design(**call)
    call["checkpoint"].write_bytes(call["checkpoint"].read_bytes()[:-50])
    with pytest.warns(UserWarning, match="damaged"):
        assert design(**call, resume=True).objective == whole.objective


def test_other_settings_neither_resume_nor_discard_a_run(job):
    job.interrupt(signal.SIGTERM)
    before = job.saved.read_bytes()
    np.save(start := job.log.with_name("start.npy"), np.full((4, 4), 0.5))
    refusals = {
        (): "holds an unfinished run",
        ("--resume", "--seed", 1): "seed was 0, and now is 1",
        ("--resume", "--target", "K=0.1,G=0.04"): "target is another",
        ("--resume", "--start", start): "start is another",
        ("--resume", "--precision", "double"): "precision was single",
    }
    for args, message in refusals.items():
        status, text = job.start(*args).end()
        assert status == 2 and message in text
    job.output.write_text("not ours")
    assert job.start("--resume").end()[0] == 2
    assert job.saved.read_bytes() == before and job.output.read_text() == "not ours"


def test_another_function_does_not_resume(tmp_path):
    call = {"grid": (16, 16), "volume": 0.5, "checkpoint": tmp_path / "saved", "resume": True}
    with pytest.raises(Interrupted):
        design(**call, objective=lambda c: -c[0, 0], stop=lambda: True)
    with pytest.raises(InputError, match="objective"):
        design(**call, objective=lambda c: -c[1, 1])


def test_a_dead_rank_ends_the_job_and_three_ranks_resume_it(job):
    job.args += "--max-evaluations", 4, "--tolerance", 0.05
    survivor, victim = forked_ranks(2, job.log, *job.args)
    assert victim.until(lambda: len(job.history()) > 1)
    victim.signal(signal.SIGKILL)
    status, text = survivor.end()
    assert status == 1 and "another rank died" in text and not job.output.exists()
    earlier = job.history()
    ends = [rank.end() for rank in forked_ranks(3, job.log, *job.args, "--resume")]
    assert [(status, "Part on" in text) for status, text in ends] == [(0, True), (0, False), (0, False)]
    job.assert_finished(earlier)


def test_a_signal_to_one_rank_stops_all_and_one_resumes(job):
    first, second = forked_ranks(2, job.log, *job.args)
    assert second.until(job.saved.exists)
    assert second.signal(signal.SIGTERM)[0] == first.end()[0] == 128 + signal.SIGTERM
    job.assert_resumes()


if __name__ == "__main__":
    design_run.GATHERED_NODES = 20  # so that the coarser start is in slabs too
    ranks = join("cpu")[1]
    arrays = short_designs(ranks)
    if ranks.rank == 0:
        np.savez(Path(sys.argv[1]), *arrays)
