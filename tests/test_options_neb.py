"""Every option of `neb` and `neb_files` changes the answer or is refused by name, and the command has each.

Options are found by introspection, so a new one fails here until it has a case.
"""

import inspect
from pathlib import Path

import ase.io
import pytest
from support.bands import morse, vacancy
from support.processes import call

import cellsmith
from cellsmith import InputError
from cellsmith.atoms.bands.job import BandJob

MORSE = morse()
NAMED = {"model": "sevennet-0", "steps": 0}


def reading(*names, **options):
    return {"pairs": list(names), "inputs": list(names), **options}


# An option's value, and what it needs changed in the usual call.
ACTING = {
    "pairs": (["other.extxyz"], {}),
    "inputs": (["other.extxyz"], {}),
    "output": ("elsewhere.extxyz", {}),
    "model": ("sevennet-0", {}),
    "head": ("R2SCAN", NAMED | {"model": "sevennet-mf-0", "head": "PBE"}),
    "d3": ("pbe", NAMED),
    "precision": ("double", NAMED),
    "symmetry": (False, reading("exact.extxyz", **NAMED)),
    "images": (2, {}),
    "fmax": (2.0, {}),
    "steps": (1, {}),
    "as_given": (True, reading("reversed.extxyz")),
    "plot": ("bands.png", {}),
    "output_format": ("db", {}),
    "overwrite": (True, {"plot": "old.png"}),
    "resume": (True, {"output": "done.extxyz"}),
    "format": ("vasp", reading("0.txt", "1.txt", format="cif")),
    "types": (["Ni"], reading("0.data", "1.data", types=["Cu"], **NAMED)),
}
REFUSED = {"device": "cuda:99"}
BAD = [("images", 0), ("images", 2.5), ("fmax", 0), ("steps", -1), ("plot", "b.pdf"), ("overwrite", True)]
USUAL = reading("in.extxyz", output="out.extxyz", images=1, steps=3, model=MORSE)

pytestmark = pytest.mark.filterwarnings("ignore::cellsmith.NotConverged")


def options_of(name):
    return list(inspect.signature(getattr(cellsmith, name)).parameters)


def answer(name, changes, folder, monkeypatch):
    """The barriers and the kinds of the files that were written, or the refusal."""
    folder.mkdir()
    monkeypatch.chdir(folder)
    ends = vacancy((2, 1, 1), seed=0)
    ase.io.write("in.extxyz", ends)
    ase.io.write("reversed.extxyz", [ends[0], ends[1][::-1]])
    ase.io.write("exact.extxyz", vacancy((2, 1, 1)))
    ase.io.write("other.extxyz", vacancy((2, 1, 1), seed=1))
    for n, atoms in enumerate(ends):
        atoms.write(f"{n}.txt", format="vasp")
        atoms.write(f"{n}.data", format="lammps-data")
    Path("old.png").write_text("old")
    options = {key: value for key, value in (USUAL | changes).items() if key in options_of(name)}
    if options.get("output") == "done.extxyz":
        cellsmith.neb_files(**options)
    try:
        returned = getattr(cellsmith, name)(**options)
    except InputError as error:
        return str(error)
    bands = returned if name == "neb" else returned.bands
    kinds = {path.name: path.read_bytes()[:4] for path in Path().iterdir()}
    return [repr(band.barrier) for band in bands], kinds


@pytest.mark.parametrize(
    ("name", "option"), [(name, option) for name in ("neb", "neb_files") for option in options_of(name)]
)
def test_an_option_is_honoured_or_refused(name, option, tmp_path, monkeypatch):
    if option in REFUSED:
        assert option in answer(name, NAMED | {option: REFUSED[option]}, tmp_path / "with", monkeypatch)
        return
    value, context = ACTING[option]
    given = answer(name, context | {option: value}, tmp_path / "with", monkeypatch)
    assert not isinstance(given, str), given
    assert given != answer(name, context, tmp_path / "without", monkeypatch)


@pytest.mark.parametrize("name", ["neb", "neb_files"])
def test_the_same_call_gives_the_same_answer(name, tmp_path, monkeypatch):
    """Or else any option would seem to act."""
    first, second = (answer(name, {}, tmp_path / folder, monkeypatch) for folder in "ab")
    assert first == second and not isinstance(first, str)


@pytest.mark.parametrize(("option", "value"), BAD)
def test_a_bad_or_idle_option_is_refused_by_name(option, value):
    with pytest.raises(InputError, match=option):
        cellsmith.neb([vacancy()], MORSE, **{option: value})


@pytest.mark.parametrize("option", options_of("neb_files"))
def test_the_command_asks_for_the_same_job(option, monkeypatch):
    jobs = []

    def noting(self, task, request):
        jobs.append((task, vars(request)))
        raise InputError("noted")

    monkeypatch.setattr(BandJob, "__init__", noting)
    value = ACTING[option][0] if option in ACTING else REFUSED[option]
    usual = {"inputs": ["in.extxyz"], "output": "out.extxyz", "device": "cpu", "precision": "single"}
    options = usual | {option: value}
    with pytest.raises(InputError, match="noted"):
        cellsmith.neb_files(**options)
    words = list(options.pop("inputs"))
    for key, given in options.items():
        values = given if isinstance(given, list) else [given]
        flag = f"--{'no-' if given is False else ''}{key.replace('_', '-')}"
        words += [flag, *(item for item in values if not isinstance(item, bool))]
    assert "noted" in call("neb", *words).err
    assert jobs[0] == jobs[1]
