"""Every option of `md` and `md_files` changes the answer or is refused by name, and the command has each.

Options are found by introspection, so a new one fails here until it has a case.
"""

import inspect
from pathlib import Path

import ase.io
import pytest
import typer
from ase.build import bulk
from support.processes import call
from support.structures import distorted
from torch.distributed.run import get_args_parser

import cellsmith
from cellsmith import InputError, cli
from cellsmith.atoms.md import job

ALLOY = distorted(bulk("CuNi", "rocksalt", a=4.6), 0, strain=0.01, rattle=0.05) * (2, 1, 1)
MORSE = cellsmith.Morse(r0=2.4, epsilon=0.2, device="cpu")
NPT = {"ensemble": "npt"}
SWAPS = {"swap": "Cu:Ni", "swap_every": 1}
NAMED = {"model": "sevennet-0"}


def reading(name, **options):
    return {"structures": name, "inputs": name, **options}


# An option's value, and what it needs changed in the usual call.
ACTING = {
    "structures": ("slab.extxyz", {}),
    "inputs": ("slab.extxyz", {}),
    "output": ("other.extxyz", {}),
    "model": ("sevennet-0", {}),
    "head": ("R2SCAN", {"model": "sevennet-mf-0", "head": "PBE"}),
    "d3": ("pbe", NAMED),
    "precision": ("double", NAMED),
    "steps": (2, {}),
    "ensemble": ("nve", {}),
    "temperature_k": ([300.0, 600.0], {}),
    "ramp_to_k": (900.0, {}),
    "timestep_fs": (0.7, {}),
    "thermostat": ("csvr", {}),
    "thermostat_time_fs": (30.0, {}),
    "pressure_gpa": ([5.0], NPT),
    "barostat": ("anisotropic", NPT),
    "barostat_time_fs": (200.0, NPT),
    "strain_mask": ([1, 0, 0, 0, 0, 0], NPT),
    "cell": ("free", NPT | reading("slab.extxyz", barostat="anisotropic")),
    "swap": ("Cu:Ni", {"steps": 10}),
    "swap_every": (2, SWAPS),
    "swap_only": (True, {"swap": "Cu:Ni", "steps": 10}),
    "seed": (1, {}),
    "every": (2, {"log": "log.csv"}),
    "trajectory": ("frames.traj", {}),
    "log": ("log.csv", {}),
    "plot": ("runs.png", {"steps": 0}),
    "summary": ("table.csv", {}),
    "output_format": ("db", {}),
    "overwrite": (True, {"log": "old.csv"}),
    "resume": (True, {"output": "unfinished.extxyz"}),
    "format": ("vasp", reading("cell.txt", format="cif")),
    "types": (["Ni", "Cu"], reading("cell.data", types=["Cu", "Ni"])),
}
REFUSED = {"device": "cuda:99"}
IDLE = [
    ("pressure_gpa", {}),
    ("barostat", {}),
    ("barostat_time_fs", {}),
    ("strain_mask", {}),
    ("cell", {}),
    ("swap_every", {}),
    ("swap_only", {}),
    ("thermostat", {"ensemble": "nve"}),
    ("thermostat_time_fs", {"ensemble": "nve"}),
    ("ramp_to_k", {"ensemble": "nve"}),
    ("swap", {"ensemble": "nve"}),
    ("timestep_fs", {"swap": "Cu:Ni", "swap_only": True}),
    ("overwrite", {}),
]


def options_of(name):
    return list(inspect.signature(getattr(cellsmith, name)).parameters)


def numbers(atoms):
    return [array.tobytes() for array in (atoms.positions, atoms.cell.array, atoms.numbers)]


def content(path):
    """What a file holds besides its settings."""
    if path.suffix == ".extxyz" and not path.read_bytes().startswith(b"SQLite"):
        return list(map(numbers, ase.io.read(path, ":")))
    return path.read_bytes().count(b"\n") if path.suffix == ".csv" else "written"


def answer(name, changes, folder, monkeypatch):
    """What a call returns and writes, or its refusal."""
    folder.mkdir()
    monkeypatch.chdir(folder)
    slab = bulk("Cu", cubic=True)
    slab.center(vacuum=5, axis=2)
    ase.io.write("in.extxyz", ALLOY)
    ase.io.write("slab.extxyz", slab)
    ase.io.write("cell.txt", ALLOY, format="vasp")
    ase.io.write("cell.data", ALLOY, format="lammps-data")
    Path("old.csv").write_text("old")
    Path("unfinished.extxyz.partial/runs").mkdir(parents=True)
    for file in ("job.json", "runs/0.npz"):
        Path("unfinished.extxyz.partial", file).write_text("damaged")
    before = {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}

    usual = reading("in.extxyz", output="out.extxyz", steps=3, model=MORSE)
    options = {key: value for key, value in (usual | changes).items() if key in options_of(name)}
    try:
        returned = getattr(cellsmith, name)(**options)
    except InputError as error:
        return str(error)
    files = [path for path in Path().iterdir() if path.is_file() and path.read_bytes() != before.get(path)]
    computed = [numbers(run.atoms) for run in returned] if name == "md" else returned.counts
    return computed, {path.name: content(path) for path in files}


@pytest.mark.filterwarnings("ignore::cellsmith.NotConverged")
@pytest.mark.parametrize(
    ("name", "option"), [(name, option) for name in ("md", "md_files") for option in options_of(name)]
)
def test_an_option_is_honoured_or_refused(name, option, tmp_path, monkeypatch):
    if option in REFUSED:
        assert option in answer(name, NAMED | {option: REFUSED[option]}, tmp_path / "with", monkeypatch)
        return
    value, context = ACTING[option]
    given = answer(name, context | {option: value}, tmp_path / "with", monkeypatch)
    if option == "resume":  # it reads the journal
        assert "is damaged" in given
    else:
        assert not isinstance(given, str), given
    assert given != answer(name, context, tmp_path / "without", monkeypatch)


@pytest.mark.parametrize(("option", "context"), IDLE)
def test_an_option_that_would_do_nothing_is_refused(option, context, tmp_path, monkeypatch):
    refusal = answer("md", context | {option: ACTING[option][0]}, tmp_path / "with", monkeypatch)
    assert isinstance(refusal, str) and option in refusal


@pytest.mark.parametrize("name", ["md", "md_files"])
def test_the_same_call_gives_the_same_answer(name, tmp_path, monkeypatch):
    """Or else any option would seem to act."""
    first, second = (answer(name, {}, tmp_path / folder, monkeypatch) for folder in "ab")
    assert first == second and not isinstance(first, str)


def words_of(option, value):
    flag = f"--{option.replace('_', '-')}"
    if option == "inputs":
        return [value]
    return [flag] if value is True else [flag, *(value if isinstance(value, list) else [value])]


@pytest.mark.parametrize("option", options_of("md_files"))
def test_the_command_asks_for_the_same_job(option, monkeypatch):
    jobs = []

    def noting(self, task, request):
        jobs.append((task, vars(request)))
        raise InputError("noted")

    monkeypatch.setattr(job.DynamicsJob, "__init__", noting)
    value, context = ACTING.get(option) or (REFUSED[option], {})
    usual = {
        "inputs": "in.extxyz",
        "output": "out.extxyz",
        "steps": 3,
        "device": "cpu",
        "precision": "single",
    }
    options = {
        key: given for key, given in (usual | context | {option: value}).items() if key != "structures"
    }
    with pytest.raises(InputError, match="noted"):
        cellsmith.md_files(**options)
    assert "noted" in call("md", *(word for item in options.items() for word in words_of(*item))).err
    assert jobs[0] == jobs[1]


def test_torchrun_passes_each_option_on():
    """It looks for abbreviations of its own options even among the program's."""
    parser = get_args_parser()
    options = typer.main.get_command(cli.app).commands["md"].params
    words = ["md", *(option.opts[-1] for option in options)]
    assert parser.parse_args(["-m", "cellsmith", *words]).training_script_args == words


def test_the_command_has_no_other_option():
    command = typer.main.get_command(cli.app).commands["md"]
    assert {parameter.name for parameter in command.params} == {*options_of("md_files"), "as_json"}
