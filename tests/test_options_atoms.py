"""Every option of the Python functions for atoms changes the answer, or is refused by name.

Options are found by introspection, so a new one fails here until it has a case.
"""

import inspect
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.build import bulk
from support.space_groups import computed_atoms
from support.structures import distorted

import cellsmith
from cellsmith import InputError

pytestmark = pytest.mark.filterwarnings("ignore::cellsmith.NotConverged")

SILICON = distorted(bulk("Si"), 0, strain=0.0005, rattle=0.002)  # within the tolerance of its symmetry
SILICON.set_cell(1.02 * SILICON.cell, scale_atoms=True)
SHEARED = {"structures": "sheared.extxyz", "inputs": "sheared.extxyz"}
SADDLE = {"structures": "cubic.extxyz", "inputs": "cubic.extxyz"}
HEADED = {"model": "sevennet-mf-0", "head": "PBE"}

# An option's value, and what it needs changed in the usual call.
ACTING = {
    "structures": ("sheared.extxyz", {}),
    "inputs": ("sheared.extxyz", {}),
    "atoms": (SILICON.copy(), {}),
    "model": ("sevennet-l3i5", {}),
    "head": ("R2SCAN", HEADED),
    "d3": ("pbe", {}),
    "precision": ("double", {}),
    "optimizer": ("fire", {}),
    "fmax": (10.0, {}),
    "steps": (0, {}),
    "pressure_gpa": (5.0, {}),
    "cell": ("free", {"structures": "slab.extxyz", "inputs": "slab.extxyz"}),
    "cell_filter": ("unit", {}),
    "keep_symmetry": (True, {}),
    "symmetry": (False, {}),
    "strain_mask": ((1, 0, 0, 0, 0, 0), {}),
    "hydrostatic_strain": (True, SHEARED),
    "constant_volume": (True, SHEARED),
    "minimum": (True, SADDLE),
    "seed": (1, SADDLE | {"minimum": True}),
    "strain": (0.02, {}),
    "format": ("vasp", {"structures": "cell.txt", "inputs": "cell.txt", "format": "cif"}),
    "types": (["Ge"], {"structures": "cell.data", "inputs": "cell.data", "types": ["Si"]}),
    "trajectory": ("steps.traj", {}),
    "summary": ("table.csv", {}),
    "output": ("other", {}),
    "output_format": ("db", {"output": "other.extxyz"}),
    "overwrite": (True, {"trajectory": "old.traj", "output": "old"}),
    "resume": (True, {"output": "unfinished"}),
}
REFUSED = {"device": "cuda:99"}
FUNCTIONS = ["relax", "relax_stream", "evaluate", "elastic", "Calculator", "load_model"]
FUNCTIONS += ["relax_files", "evaluate_files", "elastic_files"]


def options_of(name):
    return list(inspect.signature(getattr(cellsmith, name)).parameters)


def suffix_of(name):
    return ".json" if name == "elastic_files" else ".extxyz"


def numbers(result):
    atoms = getattr(result, "atoms", result)
    found = [atoms.positions, atoms.cell.array, atoms.get_potential_energy(), getattr(result, "stiffness", 0)]
    return [np.asarray(item).tobytes() for item in found]


def computed(name, returned):
    if name == "load_model":
        return numbers(cellsmith.evaluate(SILICON, returned)[0])
    if name == "Calculator":
        return returned.get_potential_energy(SILICON), ACTING["atoms"][0].calc is returned
    if name == "relax_stream":
        return [numbers(atoms) for _, atoms in returned]
    return returned.counts if name.endswith("_files") else list(map(numbers, returned))


def content(path):
    """What a file holds besides its settings."""
    if path.suffix == ".json":
        return path.read_text().partition('"results"')[2]
    if path.suffix == ".extxyz" and not path.read_bytes().startswith(b"SQLite"):
        return list(map(numbers, ase.io.read(path, ":")))
    return "written"


def answer(name, changes, folder, monkeypatch):
    """What a call returns and writes, or its refusal."""
    folder.mkdir()
    monkeypatch.chdir(folder)
    ase.io.write("in.extxyz", SILICON)
    ase.io.write("sheared.extxyz", distorted(SILICON, 1))
    ase.io.write("cubic.extxyz", bulk("Cu", "sc", a=2.4))
    slab = bulk("Si", cubic=True)
    slab.center(vacuum=5, axis=2)
    ase.io.write("slab.extxyz", slab)
    ase.io.write("cell.txt", SILICON, format="vasp")
    ase.io.write("cell.data", SILICON, format="lammps-data")
    for old in ("old.traj", "old.extxyz", "old.json"):
        Path(old).write_text("old")
    journal = Path(f"unfinished{suffix_of(name)}.partial")
    journal.mkdir()
    (journal / "job.json").write_text("damaged")
    (journal / "a.records").write_text("results")
    before = {path: path.read_bytes() for path in Path().glob("*.*") if path.is_file()}

    usual = {"structures": "in.extxyz", "inputs": "in.extxyz", "output": "out", "steps": 20, "fmax": 1e-3}
    options = {key: value for key, value in (usual | changes).items() if key in options_of(name)}
    if "." not in options.get("output", "."):
        options["output"] += suffix_of(name)
    try:
        with computed_atoms() as searches:  # which alone show the use of symmetry
            returned = computed(name, getattr(cellsmith, name)(**options))
    except InputError as error:
        return str(error)
    files = [path for path in Path().iterdir() if path.is_file() and path.read_bytes() != before.get(path)]
    return returned, bool(searches), {path.name: content(path) for path in files}


@pytest.mark.parametrize(
    ("name", "option"), [(name, option) for name in FUNCTIONS for option in options_of(name)]
)
def test_an_option_is_honoured_or_refused(name, option, tmp_path, monkeypatch):
    if option in REFUSED:
        assert option in answer(name, {option: REFUSED[option]}, tmp_path / "with", monkeypatch)
        return
    value, context = ACTING[option]
    given = answer(name, context | {option: value}, tmp_path / "with", monkeypatch)
    if option == "resume":  # it reads the journal
        assert "is damaged" in given
    else:
        assert not isinstance(given, str), given
    assert given != answer(name, context, tmp_path / "without", monkeypatch)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_same_call_gives_the_same_answer(name, tmp_path, monkeypatch):
    """Or else any option would seem to act."""
    first, second = (answer(name, {}, tmp_path / folder, monkeypatch) for folder in "ab")
    assert first == second and not isinstance(first, str)
