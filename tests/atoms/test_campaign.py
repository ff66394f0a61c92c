"""Jobs that are split among ranks, killed, starved of disk, and resumed."""

import errno
import itertools
import json
import os
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

import ase.io
import numpy as np
import pytest
from support import ROOT
from support.processes import Forked, call, forked_ranks, torchrun
from support.structures import crystals

from cellsmith.atoms.files import StructureWriter
from cellsmith.atoms.jobs.campaign import Turns
from cellsmith.atoms.jobs.journal import Journal

COUNT = 240

pytestmark = pytest.mark.xdist_group("campaign")  # one worker runs the undisturbed job


class Job:
    def __init__(self, source, folder):
        self.output, self.journal, self.log = (
            folder / "out.extxyz",
            folder / "out.extxyz.partial",
            folder / "log",
        )
        self.steps = folder / "steps.traj"
        self.args = ["relax", source, "-o", self.output, "--optimizer", "fire", "--device", "cpu"]

    def start(self, *args, **options):
        return Forked(self.log, *self.args, *args, **options)

    def saved(self):
        """Bytes of results so far."""
        with suppress(FileNotFoundError):
            return sum(path.stat().st_size for path in self.journal.glob("*.records"))
        return 0

    def interrupt(self, *args, number=signal.SIGKILL):
        run = self.start(*args)
        assert run.until(lambda: self.saved() > 20_000)
        return run.signal(number)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    ase.io.write(path := tmp_path_factory.mktemp("campaign") / "in.extxyz", crystals(COUNT))
    return path


@pytest.fixture(scope="module")
def expected(source):
    """The output of a job that nothing disturbed."""
    job = Job(source, source.parent)
    assert job.start("--trajectory", job.steps).end()[0] == 0
    assert [atoms.info["id"] for atoms in ase.io.read(job.output, ":")] == [f"c{n}" for n in range(COUNT)]
    return job.output.read_bytes()


@pytest.fixture(scope="module")
def expected_steps(source, expected):
    return Job(source, source.parent).steps.read_bytes()


@pytest.fixture
def job(source, expected, tmp_path):
    return Job(source, tmp_path)


def assert_resumes(job, expected):
    assert job.start("--resume").end()[0] == 0
    assert job.output.read_bytes() == expected and not job.journal.exists()


@pytest.mark.slow
def test_twenty_kills(job, expected, expected_steps):
    rng = np.random.default_rng(0)
    job.args += "--trajectory", job.steps, "--resume", "--overwrite"
    job.output.write_text("an earlier output")
    for kill, share in enumerate(np.sort(rng.uniform(0, 0.6, 20))):
        run = job.start()
        if kill % 4:  # the others fall in the start-up
            run.until(lambda share=share: job.saved() > share * len(expected_steps) / 3)
        time.sleep(rng.uniform(0, 0.01 if kill % 4 else 0.3))
        assert run.signal(signal.SIGKILL)[0] == -signal.SIGKILL
        assert job.output.read_text() == "an earlier output" and not job.steps.exists()
    assert sum(path.stat().st_size > 0 for path in job.journal.glob("*.records")) > 3
    run = job.start()
    assert run.until(lambda: any(job.output.parent.glob(".????????.steps.traj")))
    run.signal(signal.SIGKILL)  # in the last write
    assert job.start().end()[0] == 0
    assert job.output.read_bytes() == expected and job.steps.read_bytes() == expected_steps
    assert sorted(path.name for path in job.output.parent.iterdir()) == ["log", "out.extxyz", "steps.traj"]


def test_a_torn_record_is_done_again_and_no_other(job, expected):
    job.interrupt()
    (records,) = job.journal.glob("*.records")
    whole = len(Journal(job.output, steps=False).keys())
    records.write_bytes(records.read_bytes()[:-7] + bytes(3))
    with mock.patch.object(
        StructureWriter, "encode", autospec=True, side_effect=StructureWriter.encode
    ) as encode:
        assert call(*job.args, "--resume").status == 0
    assert job.output.read_bytes() == expected and encode.call_count == COUNT - whole + 1


def test_a_trajectory_that_is_first_asked_for_on_resuming_is_whole(job, expected_steps):
    job.interrupt()
    assert job.start("--resume", "--trajectory", job.steps).end()[0] == 0
    assert job.steps.read_bytes() == expected_steps


def test_a_second_job_is_refused_and_the_first_goes_on(job, expected):
    ase.io.write(other := job.log.with_name("other.extxyz"), crystals(1))
    (link := job.log.with_name("link")).symlink_to(job.output.parent)
    run = job.start("--summary", link / "table.csv")
    assert run.until(job.saved)
    for outputs in (
        ["-o", job.output],
        ["-o", link / "out.extxyz", "--resume"],
        ["--summary", link / "table.csv"],
    ):
        with run.paused():
            ended = call("evaluate", other, "-o", link / "free.extxyz", *outputs, "--overwrite")
        assert ended.status == 2 and "another job is writing" in ended.err
    assert run.end()[0] == 0 and job.output.read_bytes() == expected


def test_without_locks_a_job_still_publishes_no_other_job(job):
    ase.io.write(other := job.log.with_name("other.extxyz"), crystals(1))
    run = job.start()
    assert run.until(job.saved)
    with (
        run.paused(),
        mock.patch("fcntl.flock", side_effect=OSError(errno.ENOSYS, "Function not implemented")),
    ):
        ended = call("relax", other, "-o", job.output, "--overwrite")
    assert ended.status == 0 and "has no locks" in ended.err
    status, text = run.end()
    assert status == 2 and "another process changed" in text and len(ase.io.read(job.output, ":")) == 1


def test_an_input_that_changes_stops_the_job_and_leaves_no_result_of_its_own(source, tmp_path):
    job = Job(copy := Path(shutil.copy(source, tmp_path)), tmp_path)
    run = job.start()
    assert run.until(job.saved)
    copy.touch()
    before = job.saved()
    assert run.until(lambda: job.saved() > before + 10_000)
    with run.paused():
        copy.write_text(source.read_text().replace("id=c", "id=X"))
    status, text = run.end()
    assert status == 2 and "changed while the job ran" in text and not job.output.exists()
    shutil.copy(source, copy)
    assert job.start("--resume").end()[0] == 0
    assert [atoms.info["id"] for atoms in ase.io.read(job.output, ":")] == [f"c{n}" for n in range(COUNT)]


@pytest.mark.parametrize("full", ["in the journal", "in the output"])
def test_a_full_disk(job, expected, full):
    limit = len(expected) * (1 if full == "in the journal" else 5) // 6
    if full == "in the output":
        run = job.start()
        run.until(lambda: job.saved() > limit // 2)
        run.signal(signal.SIGKILL)
    status, text = job.start("--resume", largest_file=limit).end()
    assert status == 1 and "add --resume" in text and not job.output.exists()
    assert (len(Journal(job.output, steps=False).keys()) == COUNT) == (full == "in the output")
    assert_resumes(job, expected)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_stops(job, expected, number):
    status, text = job.interrupt(number=number)
    assert status == 128 + number and "add --resume" in text
    assert_resumes(job, expected)


def test_another_job_does_not_resume_or_discard_this_one(source, expected, tmp_path):
    job = Job(shutil.copy(source, tmp_path), tmp_path)
    job.interrupt()
    saved = job.saved()
    refusals = {
        (): "holds unfinished work",
        ("--resume", "--fmax", 0.1): "fmax was 0.05, and now is 0.1",
        ("--resume", "--precision", "double"): "precision was single",
        ("--resume", "--model", "sevennet-mf-0", "--head", "PBE"): "model was sevennet-0",
    }
    for args, message in refusals.items():
        status, text = job.start(*args).end()
        assert status == 2 and message in text
    ase.io.write(tmp_path / source.name, crystals(1), append=True)
    status, text = job.start("--resume").end()
    assert status == 2 and "input 1 was" in text
    assert job.saved() == saved


def test_torchrun_writes_and_prints_once(job, expected):
    summary = json.loads(torchrun(2, "-m", "cellsmith", *job.args, "--json"))
    assert (summary["ranks"], summary["converged"]) == (2, COUNT)
    assert job.output.read_bytes() == expected


def test_a_dead_rank_ends_the_job_and_three_ranks_resume_it(job, expected, expected_steps):
    job.args += "--trajectory", job.steps
    survivor, victim = forked_ranks(2, job.log, *job.args)
    victim.until(lambda: sum(path.stat().st_size > 0 for path in job.journal.glob("*.records")) == 2)
    victim.signal(signal.SIGKILL)
    status, text = survivor.end()
    assert status == 1 and "another rank died" in text and not job.output.exists()
    assert [rank.end()[0] for rank in forked_ranks(3, job.log, *job.args, "--resume")] == [0, 0, 0]
    assert job.output.read_bytes() == expected and job.steps.read_bytes() == expected_steps
    ends = [rank.end() for rank in forked_ranks(2, job.log, *job.args, "--resume")]
    assert [(status, "Already finished" in text) for status, text in ends] == [(0, True), (0, False)]
    ends = [rank.end() for rank in forked_ranks(2, job.log, *job.args)]
    assert [(status, "--overwrite" in text) for status, text in ends] == [(2, True)] * 2


def test_ranks_share_a_named_pipe_and_outlive_a_dangling_link(tmp_path):
    (folder := tmp_path / "in").mkdir()
    for atoms in crystals(8):
        ase.io.write(folder / f"{atoms.info['id']}.extxyz", atoms)
    (folder / "x.cif").symlink_to("nowhere")
    os.mkfifo(pipe := tmp_path / "pipe")
    ranks = forked_ranks(2, tmp_path / "log", "evaluate", folder, pipe, "-o", tmp_path / "out.extxyz")
    with pipe.open("w") as stream:
        ase.io.write(stream, crystals(20), format="extxyz")
    (status, text), (other_status, _) = (rank.end() for rank in ranks)
    assert (status, other_status) == (1, 0) and "28 evaluated, 1 unreadable" in text and "x.cif" in text
    sources = [atoms.info["source"] for atoms in ase.io.read(tmp_path / "out.extxyz", "8:")]
    assert sources == [f"{pipe}@{frame}" for frame in range(20)]


@pytest.mark.parametrize("seed", range(5))
def test_every_frame_is_one_rank_s_however_they_take_turns(seed):
    rng = np.random.default_rng(seed)
    counter = itertools.count()
    ranks = [Turns(lambda _: next(counter), "file", lambda frame: 1 + frame // 10) for _ in range(3)]
    answers = [[], [], []]
    for rank in rng.permutation(np.repeat(range(3), 500)):
        answers[rank].append(ranks[rank].is_mine())
    assert (np.sum(answers, axis=0) == 1).all()


@pytest.mark.parametrize(
    ("name", "output", "count"), [("evaluate", "out.extxyz", 30), ("elastic", "out.json", 2)]
)
def test_three_ranks_share_a_folder(tmp_path, name, output, count):
    (folder := tmp_path / "in").mkdir()
    for atoms in crystals(count):
        ase.io.write(folder / f"{atoms.info['id']}.cif", atoms)
    written = []
    for ranks in (1, 3):
        args = (name, folder, "-o", tmp_path / output, "--overwrite", "--device", "cpu")
        assert {rank.end()[0] for rank in forked_ranks(ranks, tmp_path / "log", *args)} == {0}
        written.append((tmp_path / output).read_bytes())
    assert written[0] == written[1]


@pytest.mark.parametrize(("version", "options"), [(1, []), (2, ["--trajectory", "steps.traj"])])
def test_a_stored_journal_resumes(tmp_path, monkeypatch, version, options):
    """Each holds the first two of three results."""
    shutil.copytree(ROOT / "tests" / "samples" / f"journal-{version}", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    with mock.patch.object(
        StructureWriter, "encode", autospec=True, side_effect=StructureWriter.encode
    ) as encode:
        assert call("relax", "in.extxyz", "-o", "out.extxyz", "--resume", *options).status == 0
    results = ase.io.read("out.extxyz", ":")
    assert [(atoms.info["id"], atoms.info["status"]) for atoms in results] == [
        (f"c{n}", "converged") for n in range(3)
    ]
    assert encode.call_count == 1
    if options:
        steps = [(atoms.info["id"], atoms.info["step"]) for atoms in ase.io.read("steps.traj", ":")]
        assert steps == [(atoms.info["id"], n) for atoms in results for n in range(atoms.info["force_calls"])]
