"""A job's files: what it reads, what it may replace, and what `--resume` makes of an output."""

import json
import os
import threading
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms
from support import command
from support.processes import call
from support.structures import crystals

import cellsmith


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ase.io.write("in.extxyz", crystals(2))


def stored():
    """Every file here, hidden ones too."""
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "typed",
    [
        "relax in.traj --trajectory in.traj",
        "relax . --trajectory in.traj",
        "relax . -o in.extxyz",
        "relax in.extxyz -o ./in.extxyz",
        "relax in.extxyz -o soft.extxyz",
        "relax soft.extxyz -o in.extxyz",
        "evaluate in.extxyz -o hard.extxyz",
        "evaluate in.extxyz -o here/in.extxyz",
        "evaluate in.extxyz --summary in.extxyz",
        "evaluate in.extxyz -o new.extxyz --summary here/new.extxyz",
        "relax in.extxyz --summary new.traj --trajectory new.traj",
        "evaluate in.extxyz --model in.traj --summary in.traj",
        "evaluate in.extxyz -o new.extxyz --summary new.extxyz.partial",
        "evaluate . -o . --output-format cif",
        "elastic in.extxyz -o in.extxyz",
    ],
)
def test_no_output_is_an_input_or_another_output(typed):
    ase.io.write("in.traj", crystals(1))
    Path("soft.extxyz").symlink_to("in.extxyz")
    Path("hard.extxyz").hardlink_to("in.extxyz")
    Path("here").symlink_to(".")
    before = stored()
    ended = call(*typed.split(), "--overwrite")
    assert ended.status == 2 and ("is the input" in ended.err or "the same file" in ended.err)
    assert stored() == before


@pytest.mark.parametrize(
    "typed",
    [
        "relax . --trajectory steps.traj --summary table.csv",
        "evaluate . -o out.extxyz.gz",
        "evaluate . -o out.db",
        "evaluate . -o out --output-format poscar --summary out/table.csv",
        "elastic . --fmax 0.05",
    ],
)
def test_a_folder_gives_none_of_the_job_s_own_outputs(typed):
    for options in ([], ["--overwrite"], ["--resume"]):
        ended = call(*typed.split(), *options, "--json")
        summary = json.loads(ended.out)
        assert (summary["structures"], summary["skipped_files"]) == (2, {})
        assert summary["finished_before"] == (options == ["--resume"])


def test_an_earlier_result_in_the_output_folder_is_not_replaced_while_it_is_an_input():
    assert call("evaluate", "in.extxyz", "-o", "out", "--output-format", "cif").status == 0
    ended = call("relax", "out/c0.cif", "-o", "out", "--output-format", "cif", "--overwrite")
    assert ended.status == 2 and "could replace the input" in ended.err


@pytest.mark.parametrize("option", ["--trajectory", "--summary"])
def test_resuming_touches_no_file_of_another_job(option):
    assert call("relax", "in.extxyz", "-o", "other.extxyz", "--steps", 1, option, "other.traj").status == 1
    ase.io.write("users.traj", crystals(1))
    before = stored()
    for name in ("other.traj", "users.traj"):
        ended = call("relax", "in.extxyz", option, name, "--resume")
        assert ended.status == 2 and "this job did not make it" in ended.err and stored() == before


@pytest.mark.parametrize(
    "outputs",
    [
        "relax -o out.extxyz --trajectory steps.traj --summary table.csv",
        "relax -o out.cif",
        "relax -o out --output-format cif",
        "evaluate -o out.db",
        "elastic -o out.json --fmax 0.05",
    ],
)
def test_resuming_a_finished_job_reports_it_with_its_exit_status(outputs):
    Path("broken.cif").write_text("data_nothing\n_cell_length_a 3\n")
    ase.io.write("odd.extxyz", Atoms("Rn", cell=[3, 3, 3], pbc=True))
    for inputs, status in (["in.extxyz"], 0), (["broken.cif", "odd.extxyz", "in.extxyz"], 1):
        first = call(*outputs.split(), *inputs, "--resume", "--overwrite", "--json")
        before = {path: path.stat().st_mtime_ns for path in stored()}
        again = call(*outputs.split(), *inputs, "--resume", "--json")
        assert (first.status, again.status, first.err) == (status, status, again.err)
        counts = ("structures", "failed", "unreadable", "problems", "force_calls", "cells_relaxed")
        assert [json.loads(again.out)[key] for key in counts] == [
            json.loads(first.out)[key] for key in counts
        ]
        assert {path: path.stat().st_mtime_ns for path in stored()} == before


def test_resuming_reports_no_output_that_is_not_this_job_s_whole():
    def refusal(*words):
        ended = call(*words, "-o", "out.extxyz", "--resume")
        assert ended.status == 2 and "--overwrite" in ended.err
        return ended.err

    assert call("relax", "in.extxyz", "-o", "out.extxyz").status == 0
    ase.io.write("other.extxyz", crystals(1))
    assert "fmax was 0.05, and now is 0.1" in refusal("relax", "in.extxyz", "--fmax", 0.1)
    assert "did not make it" in refusal("evaluate", "in.extxyz")
    assert "its input was another" in refusal("relax", "other.extxyz")
    assert "steps.traj is missing" in refusal("relax", "in.extxyz", "--trajectory", "steps.traj")
    ase.io.write("out.extxyz", ase.io.read("out.extxyz", 0))
    assert "1 of this job's 2 results" in refusal("relax", "in.extxyz")


def test_standard_input_and_output():
    text = Path("in.extxyz").read_text()
    done = command("evaluate", "-", "-o", "-", input=text)
    assert done.returncode == 0 and "2 evaluated" in done.stderr and list(stored()) == [Path("in.extxyz")]
    Path("piped.extxyz").write_text(done.stdout)
    assert call("evaluate", "in.extxyz").status == 0
    for piped, read in zip(
        ase.io.read("piped.extxyz", ":"), ase.io.read("energies.extxyz", ":"), strict=True
    ):
        np.testing.assert_array_equal(piped.get_forces(), read.get_forces())


def test_a_job_from_a_pipe_is_known_by_what_came_through_it():
    data = Path("in.extxyz").read_bytes()
    assert call("evaluate", "-", stdin=data).status == 0
    assert "Already finished" in call("evaluate", "-", "--resume", stdin=data).out
    assert call("evaluate", "-", "--resume", stdin=data * 2).status == 2


def test_named_pipes_in_and_out():
    os.mkfifo("from")
    os.mkfifo("to.cif")
    data = Path("in.extxyz").read_bytes()
    threads = [
        threading.Thread(target=lambda: Path("from").write_bytes(data), daemon=True),
        threading.Thread(
            target=lambda: Path("got.cif").write_bytes(Path("to.cif").read_bytes()), daemon=True
        ),
    ]
    for thread in threads:
        thread.start()
    assert call("evaluate", "from", "-o", "to.cif").status == 0
    threads[1].join()
    assert Path("to.cif").is_fifo()
    assert [atoms.symbols.formula for atoms in ase.io.read("got.cif", ":")] == [
        atoms.symbols.formula for atoms in crystals(2)
    ]


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("- -", "given twice"),
        ("-", "no structure could be read. -: "),
        ("/dev/zero", "is a device"),
        ("in.extxyz -o - --resume", "need an output that is a file"),
        ("in.extxyz -o - --output-format poscar", "written as a folder"),
        ("in.extxyz --summary -", "is a pipe"),
        (f"in.extxyz -o {'n' * 240}.extxyz", "its name has over"),
        (f"in.extxyz -o {'n' * 300}.extxyz", "its name has over"),
        ("in.extxyz -o in.extxyz/out.extxyz", "does not exist"),
        ("in.extxyz --types Bi Te", "types"),
    ],
)
def test_wrong_files_are_refused_by_name(typed, cause):
    ended = call("evaluate", *typed.split())
    assert ended.status == 2 and cause in ended.err and "Errno" not in ended.err
    assert os.listdir() == ["in.extxyz"]


@pytest.mark.parametrize("damage", ["", "[1]", '{"format_version": "x"}'])
def test_a_damaged_journal_is_named(damage):
    Path("energies.extxyz.partial").mkdir()
    Path("energies.extxyz.partial/job.json").write_text(damage)
    Path("energies.extxyz.partial/a.records").write_text("results")
    assert "is damaged" in call("evaluate", "in.extxyz", "--resume").err
    assert call("evaluate", "in.extxyz", "--overwrite").status == 0


@pytest.mark.parametrize("name", ["relax", "elastic"])
def test_control_characters_reach_no_terminal(name):
    odd = "a\x1b]0;title\x07\x9b2J\u202e\nb"
    structures = [bulk("Si"), molecule("H2O"), Atoms("Rn")]
    for atoms in structures:
        atoms.info["id"] = odd
    ase.io.write(f"{odd}.traj", structures)
    ended = call(name, f"{odd}.traj", "-o", f"{odd}.{'json' if name == 'elastic' else 'extxyz'}")
    refused = call(name, odd)
    for text in (ended.out, ended.err, refused.err):
        assert text.replace("\n", "").isprintable() and "title" in text and "\nb" not in text


def test_a_folder_obeys_format_and_says_what_it_skipped():
    Path("cells").mkdir()
    ase.io.write("cells/a.txt", bulk("Si"), format="vasp")
    assert call("evaluate", "cells", "--format", "vasp", "-o", "a.extxyz").status == 0
    ase.io.write("cells/b.vasp", bulk("Cu"))
    ase.io.write("cells/c.cif", bulk("Al"))
    ended = call("evaluate", "cells", "--format", "cif", "-o", "c.extxyz")
    assert ended.status == 0 and "cells: skipped 2 files" in ended.err
    assert [str(ase.io.read(name).symbols) for name in ("a.extxyz", "c.extxyz")] == ["Si2", "Al"]


@pytest.mark.parametrize("typed", ["--types Bi Te", "--types Bi,Te", "--types=Bi, Te", "--types Bi , Te"])
def test_types_name_the_elements(typed):
    ase.io.write("cell.data", bulk("BiTe", "rocksalt", a=6.5), format="lammps-data")
    assert call("evaluate", *typed.split(), "cell.data").status == 0
    assert str(ase.io.read("energies.extxyz").symbols) == "BiTe"


def test_an_output_that_cannot_hold_a_constraint_says_so():
    atoms = bulk("Si")
    atoms.set_constraint(FixAtoms([0]))
    ase.io.write("held.extxyz", atoms)
    ended = call("evaluate", "held.extxyz", "-o", "out.cif", "--json")
    assert "FixAtoms" in ended.err and "FixAtoms" in json.loads(ended.out)["remarks"][0]
    assert "FixAtoms" not in call("evaluate", "held.extxyz").err


def test_the_summary_names_the_fewer_kind_of_cell_and_large_changes_of_volume():
    structures = {"water": molecule("H2O"), "swollen": bulk("Al", a=5.3), "silicon": bulk("Si")}
    for name, atoms in structures.items():
        atoms.info["id"] = name
    ase.io.write("mixed.extxyz", structures.values())
    text = call("relax", "mixed.extxyz").out
    change = ase.io.read("relaxed.extxyz", 1).get_volume() / structures["swollen"].get_volume() - 1
    assert "fixed: water\n" in text and f"over half in 1: swollen ({change:+.0%})" in text
    summary = json.loads(call("relax", "mixed.extxyz", "--resume", "--json").out)
    assert summary["fewer_cells"]["structures"] == [{"id": "water", "source": "mixed.extxyz@0"}]
    assert summary["large_volume_changes"]["structures"][0]["volume_change"] == pytest.approx(change)


def test_python_writes_no_trajectory_over_its_input_or_another_run_s(model):
    ase.io.write("in.traj", crystals(2))
    before = stored()
    for source in ("in.traj", ".", Path().glob("in.*")):
        with pytest.raises(cellsmith.InputError, match="is the input"):
            cellsmith.relax(source, model, trajectory="./in.traj", overwrite=True)
        assert stored() == before
    first = cellsmith.relax_stream("in.extxyz", model, trajectory="steps.traj")
    index, result = next(first)
    with pytest.raises(cellsmith.InputError, match="another job"):
        cellsmith.relax("in.extxyz", model, trajectory="steps.traj", overwrite=True)
    first.close()
    steps = [atoms for atoms in ase.io.read("steps.traj", ":") if atoms.info["structure"] == index]
    np.testing.assert_array_equal(steps[-1].positions, result.positions)
    assert len(cellsmith.relax(".", model, trajectory="steps.traj", overwrite=True)) == 4


@pytest.mark.parametrize(
    ("name", "suffix"), [("relax", "extxyz"), ("evaluate", "extxyz"), ("elastic", "json")]
)
def test_python_runs_the_command_s_job_and_finds_it_finished(name, suffix):
    assert call(name, "in.extxyz", "-o", f"command.{suffix}").status == 0
    job = getattr(cellsmith, f"{name}_files")
    first, again = (job("in.extxyz", f"python.{suffix}", resume=True) for _ in range(2))
    assert Path(f"python.{suffix}").read_bytes() == Path(f"command.{suffix}").read_bytes()
    assert (first.finished_before, again.finished_before) == (False, True)
    assert first.counts == again.counts and sum(first.counts.values()) == 2


def test_python_resumes_a_job_with_a_model_of_its_own():
    class Interrupting(EMT):
        calls_left = np.inf

        def calculate(self, *args):
            Interrupting.calls_left -= 1
            if Interrupting.calls_left < 0:
                raise KeyboardInterrupt
            super().calculate(*args)

    def job(output, calls):
        Interrupting.calls_left = calls
        cellsmith.relax_files(
            "copper.extxyz", f"{output}.extxyz", Interrupting(), trajectory=f"{output}.traj", resume=True
        )
        return calls - Interrupting.calls_left

    ase.io.write("copper.extxyz", [bulk("Cu", a=a) for a in (3.59, 3.3, 3.9, 3.59)])
    all_calls = job("whole", 1000)
    with pytest.raises(KeyboardInterrupt):
        job("parts", all_calls - 1)
    assert job("parts", 1000) < all_calls
    for suffix in ("extxyz", "traj"):
        assert Path(f"parts.{suffix}").read_bytes() == Path(f"whole.{suffix}").read_bytes()


def test_python_warns_of_what_makes_the_command_exit_with_1():
    with pytest.warns(cellsmith.NotConverged, match="in.extxyz@0: not converged. In all, 2") as caught:
        outcome = cellsmith.relax_files([Path("in.extxyz")], "out.extxyz", steps=0)
    assert outcome.counts == {"step_limit": 2} and caught[0].filename == __file__
    with pytest.raises(cellsmith.InputError, match="must be a path, not of type Atoms"):
        cellsmith.relax_files([bulk("Si")], "other.extxyz")


class Magnetic(EMT):
    """It has results that EMT lacks, counts the structures that it has met, and stops at one of them."""

    def __init__(self, stop_at=None):
        super().__init__()
        self.stop_at = stop_at
        self.met = set()

    def calculate(self, atoms, *args, **keywords):
        self.met.add(atoms.info["id"])
        if len(self.met) == self.stop_at:
            raise KeyboardInterrupt
        super().calculate(atoms, *args, **keywords)
        each = np.arange(len(atoms)) / 7
        self.results |= {"magmoms": each, "charges": -each, "dipole": np.arange(3) / 3, "magmom": 1 / 3}


@pytest.mark.parametrize("job", [cellsmith.evaluate_files, cellsmith.relax_files])
def test_a_stop_loses_no_structure_that_a_calculator_has_finished(job):
    sizes = [3, 1, 1, 1, 2, 1]  # the small ones would fit together in the first one's batch
    ase.io.write("cu.extxyz", [bulk("Cu", a=3.7 + n / 100) * (size, 1, 1) for n, size in enumerate(sizes)])
    with pytest.raises(KeyboardInterrupt):
        job("cu.extxyz", "out.extxyz", Magnetic(stop_at=4))
    calculator = Magnetic()
    job("cu.extxyz", "out.extxyz", calculator, resume=True)
    assert calculator.met == {"cu-3", "cu-4", "cu-5"}
    assert len(ase.io.read("out.extxyz", ":")) == len(sizes)


@pytest.mark.parametrize("output", ["out.extxyz", "out.db"])
def test_outputs_hold_a_calculators_other_results(output):
    ase.io.write("cu.extxyz", bulk("Cu", cubic=True))
    (expected,) = cellsmith.evaluate("cu.extxyz", Magnetic())
    cellsmith.evaluate_files("cu.extxyz", output, Magnetic())
    for name in ("magmoms", "charges", "dipole", "magmom", "free_energy"):
        np.testing.assert_array_equal(ase.io.read(output).calc.results[name], expected.calc.results[name])
    (again,) = cellsmith.evaluate(output, EMT())
    np.testing.assert_array_equal(again.arrays["input_energies"], expected.get_potential_energies())


def test_a_number_makes_the_same_job_in_any_type():
    ase.io.write("cu.extxyz", bulk("Cu"))
    cellsmith.relax_files("cu.extxyz", "out.extxyz", EMT(), pressure_gpa=1, fmax=np.float32(0.5))
    done = cellsmith.relax_files("cu.extxyz", "out.extxyz", EMT(), pressure_gpa=1.0, fmax=0.5, resume=True)
    assert done.finished_before
