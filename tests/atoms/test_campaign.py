"""Jobs that are split among ranks, killed, starved of disk, and resumed."""

import json
import shutil
import signal
import time
from contextlib import suppress

import ase.io
import numpy as np
import pytest
from support import ROOT
from support.processes import Forked, forked_ranks, torchrun
from support.structures import crystals

COUNT = 240

pytestmark = pytest.mark.xdist_group("campaign")  # one worker runs the undisturbed job


class Job:
    def __init__(self, source, folder):
        self.output, self.journal, self.log = (
            folder / "out.extxyz",
            folder / "out.extxyz.partial",
            folder / "log",
        )
        self.args = ["relax", source, "-o", self.output, "--optimizer", "fire", "--device", "cpu"]

    def start(self, *args, **options):
        return Forked(self.log, *self.args, *args, **options)

    def saved(self):
        """Bytes of results so far."""
        with suppress(FileNotFoundError):
            return sum(path.stat().st_size for path in self.journal.glob("*.records"))
        return 0

    def interrupt(self, number=signal.SIGKILL):
        run = self.start()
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
    assert job.start().end()[0] == 0
    assert [atoms.info["id"] for atoms in ase.io.read(job.output, ":")] == [f"c{n}" for n in range(COUNT)]
    return job.output.read_bytes()


@pytest.fixture
def job(source, expected, tmp_path):
    return Job(source, tmp_path)


def assert_resumes(job, expected):
    assert job.start("--resume").end()[0] == 0
    assert job.output.read_bytes() == expected and not job.journal.exists()


def test_twenty_kills(job, expected):
    rng = np.random.default_rng(0)
    job.output.write_text("an earlier output")
    for kill, share in enumerate(np.sort(rng.uniform(0, 0.7, 20))):
        run = job.start("--resume", "--overwrite")
        if kill % 4:  # the others fall in the start-up
            run.until(lambda share=share: job.saved() > share * len(expected))
        time.sleep(rng.uniform(0, 0.01 if kill % 4 else 0.3))
        assert run.signal(signal.SIGKILL)[0] == -signal.SIGKILL
        assert job.output.read_text() == "an earlier output"
    sizes = {path: path.stat().st_size for path in job.journal.glob("*.records")}
    assert sum(size > 0 for size in sizes.values()) > 3
    (scratch := job.output.with_name(".0123abcd.out.extxyz")).write_text("left by a kill in the last write")
    assert job.start("--resume", "--overwrite").end()[0] == 0
    assert job.output.read_bytes() == expected and not scratch.exists()


def test_a_torn_record_is_done_again_and_no_other(job, expected):
    job.interrupt()
    (records,) = job.journal.glob("*.records")
    records.write_bytes(records.read_bytes()[:-7] + bytes(3))
    status, _ = job.start("--resume", "--trajectory", steps := job.log.with_name("steps.traj")).end()
    assert status == 0
    redone = {atoms.info["id"] for atoms in ase.io.read(steps, ":") if atoms.info["step"] == 0}
    assert job.output.read_bytes() == expected
    assert 0 < COUNT - len(redone) < COUNT // 2


@pytest.mark.parametrize("full", ["in the journal", "in the output"])
def test_a_full_disk(job, expected, full):
    limit = len(expected) * (1 if full == "in the journal" else 5) // 6
    if full == "in the output":
        run = job.start()
        run.until(lambda: job.saved() > limit // 2)
        run.signal(signal.SIGKILL)
    status, text = job.start("--resume", largest_file=limit).end()
    assert status == 1 and "add --resume" in text and not job.output.exists()
    assert (job.journal / "complete").exists() == (full == "in the output")
    assert_resumes(job, expected)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_stops(job, expected, number):
    status, text = job.interrupt(number)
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


def test_a_dead_rank_ends_the_job_and_three_ranks_resume_it(job, expected):
    survivor, victim = forked_ranks(2, job.log, *job.args)
    victim.until(lambda: sum(path.stat().st_size > 0 for path in job.journal.glob("*.records")) == 2)
    victim.signal(signal.SIGKILL)
    status, text = survivor.end()
    assert status == 1 and "another rank died" in text and not job.output.exists()
    assert [rank.end()[0] for rank in forked_ranks(3, job.log, *job.args, "--resume")] == [0, 0, 0]
    assert job.output.read_bytes() == expected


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


def test_the_stored_journal_resumes(tmp_path, monkeypatch):
    """It holds the first two of three results, as format version 1 wrote them."""
    shutil.copytree(ROOT / "tests" / "samples" / "journal-1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    args = ("relax", "in.extxyz", "-o", "out.extxyz", "--resume", "--trajectory", "steps.traj")
    assert Forked(tmp_path / "log", *args).end()[0] == 0
    results = [(atoms.info["id"], atoms.info["status"]) for atoms in ase.io.read("out.extxyz", ":")]
    assert results == [(f"c{n}", "converged") for n in range(3)]
    assert {atoms.info["id"] for atoms in ase.io.read("steps.traj", ":")} == {"c2"}
