"""Dynamics from files to files: its outputs, and that a stop, a kill, ranks or more steps change no byte."""

import csv
import itertools
import json
import os
import shutil
import signal
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import ase.io
import numpy as np
import pytest
import torch
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms
from support import ROOT
from support.audit import audit_steps
from support.processes import Forked, call, forked_ranks

import cellsmith
from cellsmith import InputError
from cellsmith.atoms.driver import runner, state
from cellsmith.atoms.dynamics.stepper import Mover
from cellsmith.atoms.md import recording, working
from cellsmith.core.loop import DeviceLoop

pytestmark = pytest.mark.filterwarnings("ignore::cellsmith.NotConverged")

MORSE = cellsmith.Morse(epsilon=0.3, r0=2.55, rho0=4, rcut1=1.5, rcut2=1.8, device="cpu")
FILES = {"trajectory": "frames.extxyz", "log": "log.csv", "summary": "table.csv"}


def alloys():
    small = bulk("Cu", cubic=True)
    small.symbols[0] = "Ni"
    small.rattle(0.03)
    held = small * (1, 1, 2)
    held.set_constraint(FixAtoms([1]))
    held.info["id"] = "=007"
    return [small, held]


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Go to a new folder that holds the input."""

    def go(name, structures=None):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        ase.io.write("in.extxyz", structures or alloys())

    go("first")
    return go


def job(steps=30, model=MORSE, **options):
    usual = {"temperature_k": [300, 900], "every": 4, **FILES}
    return cellsmith.md_files("in.extxyz", "final.extxyz", model, steps=steps, **usual | options)


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def saving_often(patch):
    patch.setattr(working, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    patch.setattr(working, "SAVE_SECONDS", 7)
    patch.setattr(working, "SAVING_SHARE", 1)


@pytest.mark.parametrize("name", ["frames.extxyz", "frames.traj", "frames.xyz.gz"])
def test_ase_reads_frames_that_match_the_log_and_the_call(name, enter):
    job(steps=12, trajectory=name)
    frames = ase.io.read(name, ":")
    rows = list(csv.DictReader(Path("log.csv").read_text().splitlines()))
    runs = cellsmith.md("in.extxyz", MORSE, steps=12, every=4, temperature_k=[300, 900])
    order = [(place, step) for place in range(4) for step in (0, 4, 8, 12)]
    assert [(atoms.info["structure"], atoms.info["step"]) for atoms in frames] == order
    assert [atoms.info["target_temperature_k"] for atoms in frames[::4]] == [300, 900, 300, 900]
    for name in runs[0].log:
        assert [float(row[name]) for row in rows] == np.concatenate([run.log[name] for run in runs]).tolist()
    for atoms, row, fresh in zip(frames, rows, cellsmith.evaluate(frames, MORSE), strict=True):
        assert atoms.get_kinetic_energy() == pytest.approx(float(row["kinetic_energy"]))
        assert atoms.get_potential_energy() == float(row["potential_energy"]) == fresh.get_potential_energy()
    for last, final, run in zip(frames[3::4], ase.io.read("final.extxyz", ":"), runs, strict=True):
        assert (last.positions == final.positions).all() and (final.positions == run.atoms.positions).all()
        assert (final.get_momenta() == run.atoms.get_momenta()).all()
    assert frames[-1].info["id"] == "=007" and frames[-1].constraints[0].index.tolist() == [1]
    assert '"\'=007"' in Path("table.csv").read_text()


def test_positions_are_not_wrapped(enter):
    flying = bulk("Cu", cubic=True)
    flying.set_velocities([[0.1, 0, 0]] * 4)
    cellsmith.md(flying, MORSE, steps=400, ensemble="nve", timestep_fs=2, trajectory="frames.extxyz")
    xs = [atoms.positions[0, 0] for atoms in ase.io.read("frames.extxyz", ":")]
    np.testing.assert_allclose(xs, 0.1 * 200 * ase.units.fs * np.arange(5), atol=1e-6)
    assert xs[-1] > 2 * flying.cell[0, 0] and set(contents()) == {"in.extxyz", "frames.extxyz"}


KINDS = {
    "langevin": {},
    "npt": {"ensemble": "npt", "thermostat": "csvr", "trajectory": "frames.traj"},
    "swaps": {"thermostat": "nose-hoover", "swap": "Cu:Ni", "swap_every": 3, "trajectory": "frames.xyz.gz"},
    "swaps alone": {"swap": "Cu:Ni", "swap_only": True, "trajectory": None},
}


@pytest.mark.parametrize("kind", KINDS)
def test_more_steps_give_what_one_longer_run_gives(kind, enter):
    whole = job(**KINDS[kind])
    expected = contents()
    enter("pieces")
    for steps in (0, 9, 16, 30):
        extended = job(steps, resume=True, **KINDS[kind])
        assert not extended.finished_before
    again = job(resume=True, **KINDS[kind])
    assert contents() == expected
    assert again.finished_before and again.runs == extended.runs == whole.runs


@pytest.mark.parametrize("kind", ["langevin", "npt"])
def test_after_any_kill_the_files_are_those_of_an_undisturbed_run(kind, enter, tmp_path, monkeypatch):
    """A copy of the folder is what a kill at that moment leaves. The job is new, and then extended."""
    job(**KINDS[kind])
    expected = contents()
    enter("killed")
    copies = []
    rng = np.random.default_rng(0)

    def copying(action, chance):
        def wrapped(*args):
            if rng.random() < chance:
                copies.append(shutil.copytree(".", tmp_path / f"copy{len(copies)}"))
            return action(*args)

        return wrapped

    with monkeypatch.context() as patch:
        saving_often(patch)
        patch.setattr(recording, "_append", copying(recording._append, 0.03))
        patch.setattr(os, "replace", copying(os.replace, 0.12))
        patch.setattr(os, "rename", copying(os.rename, 1))
        job(17, **KINDS[kind])
        job(resume=True, **KINDS[kind])
    assert contents() == expected and len(copies) > 8
    for copy in copies:
        monkeypatch.chdir(copy)
        for piece in copy.glob("*.partial/runs/[0-9].[ce]*"):
            piece.write_bytes(piece.read_bytes() + b"4\ntorn")
        job(resume=True, **KINDS[kind])
        assert contents() == expected, copy


def stopping_at(step, patch):
    write = recording.RunRecorder._write

    def interrupted(recorder, run, *rest):
        write(recorder, run, *rest)
        if run.step == step:
            signal.raise_signal(signal.SIGINT)

    patch.setattr(recording.RunRecorder, "_write", interrupted)


def stopped_job(monkeypatch, **options):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stopping_at(20, patch)
        job(10**6, **options)


def test_a_signal_loses_no_step_and_the_job_may_then_end_sooner(enter, monkeypatch):
    job()
    expected = contents()
    enter("stopped")
    stopped_job(monkeypatch)
    assert len(ase.io.read("final.extxyz.partial/runs/3.extxyz", ":")) == 6
    with pytest.raises(InputError, match="unfinished work"):
        cellsmith.relax_files("in.extxyz", "final.extxyz", MORSE)
    with pytest.raises(InputError, match="give --steps 21 or more"):
        job(15, resume=True)
    with audit_steps() as steps:
        job(resume=True)
    assert len(steps) == 10 and contents() == expected


def test_an_interrupted_call_keeps_its_frames(enter, monkeypatch):
    stopping_at(20, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        cellsmith.md(alloys()[0], MORSE, steps=100, every=10, trajectory="frames.traj")
    assert len(ase.io.read("frames.traj", ":")) == 3 and len(contents()) == 2


def test_small_batches_late_reports_and_short_memory_change_nothing(enter, monkeypatch):
    job(**KINDS["swaps"], every=1)
    expected = contents()
    enter("cramped")
    advance = Mover.advance
    calls = itertools.count()

    def failing(mover):
        advance(mover)
        if next(calls) == 19:
            raise torch.OutOfMemoryError

    saving_often(monkeypatch)
    monkeypatch.setattr(Mover, "advance", failing)
    monkeypatch.setattr(runner, "THREAD_EDGES", 500 / torch.get_num_threads())
    monkeypatch.setitem(DeviceLoop.LAG, "cpu", 1)
    job(**KINDS["swaps"], every=1)
    assert contents() == expected and next(calls) > 19


def test_between_frames_nothing_is_downloaded(monkeypatch):
    downloads = []
    download = state.State.download
    monkeypatch.setattr(state.State, "download", lambda *args: downloads.append(1) or download(*args))
    with audit_steps() as steps:
        cellsmith.md(alloys(), MORSE, steps=60, every=30)
    assert len(steps) == 61 and len(downloads) == 7 + 1  # a sample every tenth step, and the results


def test_memory_does_not_grow_with_the_steps(enter, monkeypatch):
    monkeypatch.setattr("cellsmith.atoms.md.history.MOST_INTERVALS", 4)
    enter("large", [bulk("Cu", cubic=True) * (2, 2, 2)])
    peaks = []
    for steps in (1, 60, 300):
        tracemalloc.start()
        job(steps, every=1, temperature_k=300, overwrite=True)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 0.05 * Path("frames.extxyz").stat().st_size


class Brittle(EMT):
    """It fails once a structure of four atoms has moved."""

    def calculate(self, atoms, *args, **options):
        super().calculate(atoms, *args, **options)
        if len(atoms) == 4 and abs(atoms.positions - alloys()[0].positions).max() > 0.04:
            self.results["energy"] = np.nan


def test_a_run_fails_alone_keeps_its_frames_and_stays_failed(enter):
    options = {"model": Brittle(), "temperature_k": 300, "every": 1}
    with pytest.warns(cellsmith.NotConverged, match="in step"):
        failed, sound = job(16, **options).runs
    places = [atoms.info["structure"] for atoms in ase.io.read("frames.extxyz", ":")]
    assert (failed.status, sound.status) == ("failed", "finished") and 0 < failed.steps < 12
    assert failed.reason in Path("table.csv").read_text() and sound.reason is None
    assert places == [0] * (failed.steps + 1) + [1] * 17 and not failed.means
    expected = contents()
    enter("extended")
    job(12, **options)
    job(16, resume=True, **options)
    assert contents() == expected


def test_what_cannot_run_keeps_its_place_in_a_call(enter):
    overlapping = alloys()[0]
    overlapping.positions[1] = overlapping.positions[0]
    structures = [overlapping, "text", ase.Atoms(), molecule("N2")]
    Path("text").write_text("no structure")
    runs = cellsmith.md(structures, MORSE, steps=20, temperature_k=[10, 20], log="log.csv", plot="runs.png")
    assert [run.status for run in runs] == ["failed"] * 6 + ["finished"] * 2
    assert [len(run.log["time_fs"]) for run in runs] == [0] * 6 + [1] * 2
    assert "density_g_cm3" not in runs[-1].summary.means and Path("runs.png").read_bytes()[1:4] == b"PNG"


REFUSALS = {
    "seed was 0, and now is 1": {"seed": 1},
    "every was 4, and now is 5": {"every": 5},
    "the trajectory was recorded, and now is absent": {"trajectory": None},
    "a run is past step 10": {"steps": 10},
    "in.extxyz is the input": {"trajectory": "in.extxyz"},
    "two outputs are the same": {"log": "table.csv"},
    "notes.csv exists, and this job did not make it": {"log": "notes.csv"},
    "other.extxyz has lost step 0": {"trajectory": "other.extxyz"},
    "must end in .png": {"plot": "runs.pdf"},
}


def test_a_resume_that_is_refused_says_why_and_changes_nothing(enter):
    job()
    Path("notes.csv").write_text("mine")
    before = contents()
    for cause, changes in REFUSALS.items():
        with pytest.raises(InputError, match=cause):
            job(**{"steps": 40, "resume": True} | changes)
        assert contents() == before
    Path("frames.extxyz").write_bytes(before["frames.extxyz"][:-10])
    with pytest.raises(InputError, match="has lost step 28 of structure 3"):
        job(40, resume=True)
    Path("final.extxyz.resume").write_bytes(before["final.extxyz.resume"][:-10])
    with pytest.raises(InputError, match="damaged"):
        job(40, resume=True)
    Path("final.extxyz.resume").unlink()
    with pytest.raises(InputError, match=r"without final\.extxyz\.resume"):
        job(40, resume=True)
    assert job(40, resume=True, overwrite=True).counts == {"finished": 4}


def test_replacing_anothers_file_does_not_lose_the_runs(enter):
    job()
    Path("log.csv").write_text("mine")
    with audit_steps() as steps:
        job(resume=True, overwrite=True)
    assert not steps and Path("log.csv").read_text().startswith("structure,")


def test_an_input_that_changes_gives_no_output_and_loses_no_run(enter, monkeypatch):
    original = Path("in.extxyz").read_bytes()
    with monkeypatch.context() as patch, pytest.raises(InputError, match="changed while the job ran"):
        patch.setattr(working.RollCall, "wait_for_all", lambda *_: Path("in.extxyz").write_text("other"))
        job()
    assert not Path("final.extxyz").exists()
    Path("in.extxyz").write_bytes(original)
    with audit_steps() as steps:
        assert job(resume=True).counts == {"finished": 4} and not steps


def test_a_ramp_resumes_but_is_not_extended(enter):
    job(ramp_to_k=1000)
    assert job(ramp_to_k=1000, resume=True).finished_before
    with pytest.raises(InputError, match="its ramp spans 30"):
        job(40, ramp_to_k=1000, resume=True)


def test_a_log_and_a_plot_can_be_asked_for_afterwards(enter):
    job(temperature_k=300, plot="runs.png")
    expected = contents()
    enter("afterwards")
    job(temperature_k=300, log=None, summary=None)
    with audit_steps() as steps:
        job(temperature_k=300, plot="runs.png", resume=True)
    assert not steps and contents() == expected


@pytest.mark.parametrize("name", ["finished", "stopped"])
def test_a_job_in_the_first_format_goes_on(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "samples" / "md-1", tmp_path / "job"))
    options = {"ensemble": "npt", "thermostat": "nose-hoover", "swap": "Cu:Ni", "every": 4, "log": "log.csv"}
    outcome = cellsmith.md_files("in.extxyz", f"{name}.extxyz", MORSE, steps=24, resume=True, **options)
    log = np.genfromtxt("log.csv", delimiter=",", names=True)
    assert outcome.counts == {"finished": 1} and log["step"].tolist() == list(range(0, 25, 4))
    assert np.ptp(log["conserved_energy"]) < 0.05 * np.ptp(log["potential_energy"])


COMMAND = ["md", "in.extxyz", "--temperature-k", 300, 600, "--every", 10, "--device", "cpu"]
COMMAND += ["--trajectory", "frames.extxyz", "--log", "log.csv"]


def test_the_command_reports_each_run_and_what_could_not_be_read(enter):
    with Path("in.extxyz").open("a") as file:
        file.write("2\n\nCu 0 0\n")
    done = call(*COMMAND, "--steps", 60, "--swap", "Cu:Ni", "--ensemble", "npt", "--strain-mask", *"111000")
    assert done.status == 1 and "in.extxyz@2: unreadable" in done.err
    assert "=007, 600 K, 0 GPa: 60 steps, 0.12 ps" in done.out and done.out.count("swaps Cu:Ni") == 4
    again = call(
        *COMMAND,
        "--steps",
        60,
        "--swap",
        "cu:ni",
        "--ensemble",
        "npt",
        "--strain-mask",
        "1,1,1,0,0,0",
        "--resume",
        "--json",
    )
    summary = json.loads(again.out)
    assert again.status == 1 and summary["finished_before"]
    assert (summary["finished"], summary["unreadable"]) == (4, 1)
    density = summary["runs"][0]["means"]["density_g_cm3"]
    assert 8 < density["value"] < 9.5 and 0 < density["error"] < 0.5
    assert call(*COMMAND, "--steps", 60).status == 2


def test_a_pipe_and_a_folder_serve_as_for_the_other_commands(enter):
    done = call("md", "-", "-o", "-", "--steps", 2, stdin=Path("in.extxyz").read_bytes())
    assert done.status == 0 and done.out.count("status=finished") == 2 and len(contents()) == 1
    for _ in range(2):
        done = call("md", ".", *COMMAND[2:], "--steps", 2, "--overwrite", "--json")
        assert json.loads(done.out)["structures"] == 4 and not done.err


def test_ranks_and_signals_change_no_byte(enter, tmp_path):
    log = Path("final.extxyz.partial/runs/0.csv")
    alone = Forked(tmp_path / "alone.log", *COMMAND, "--steps", 10**6)
    assert alone.until(lambda: log.exists() and log.read_text().count("\n") > 2)
    status, text = alone.signal(signal.SIGTERM)
    assert status == 143 and "add --resume" in text
    steps = 10 * (log.read_text().count("\n") + 1)  # at least two more frames
    ranks = forked_ranks(2, tmp_path / "rank.log", *COMMAND, "--steps", steps, "--resume")
    assert [rank.end()[0] for rank in ranks] == [0, 0]
    expected = contents()
    enter("undisturbed")
    assert call(*COMMAND, "--steps", steps).status == 0
    assert contents() == expected


def test_a_rank_saves_its_runs_when_another_dies(enter, tmp_path):
    survivor, doomed = forked_ranks(2, tmp_path / "rank.log", *COMMAND, "--steps", 10**6)
    log = Path("final.extxyz.partial/runs/0.csv")
    assert survivor.until(lambda: log.exists() and log.stat().st_size)
    doomed.signal(signal.SIGKILL)
    status, text = survivor.end()
    assert status == 1 and "another rank died" in text and log.with_suffix(".npz").exists()
