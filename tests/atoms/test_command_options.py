"""Every option of `relax`, `evaluate` and `elastic` changes what the command does, or is refused."""

import json
from contextlib import chdir
from pathlib import Path

import ase.io
import pytest
import typer
from ase.build import bulk
from support.processes import call
from support.space_groups import computed_atoms

from cellsmith.cli import app

COMMANDS = typer.main.get_command(app).commands
# For each option: what both calls are given, and what only the second is. The last of two values counts.
CASES = {
    "--output": ("", "--output other.{suffix}"),
    "--model": ("", "--model sevennet-mf-0 --head PBE"),
    "--head": ("--model sevennet-mf-0 --head PBE", "--head R2SCAN"),
    "--d3": ("", "--d3 pbe"),
    "--optimizer": ("", "--optimizer fire"),
    "--fmax": ("--fmax 0.5", "--fmax 0.01"),
    "--steps": ("", "--steps 1"),
    "--pressure-gpa": ("", "--pressure-gpa 5"),
    "--cell": ("", "--cell fixed"),
    "--cell-filter": ("--optimizer fire", "--cell-filter unit"),
    "--keep-symmetry": ("", "--keep-symmetry"),
    "--no-symmetry": ("", "--no-symmetry"),
    "--strain-mask": ("", "--strain-mask 0 0 1 0 0 0"),
    "--hydrostatic-strain": ("", "--hydrostatic-strain"),
    "--constant-volume": ("", "--constant-volume"),
    "--minimum": ("--steps 3", "--minimum"),
    "--seed": ("", "--seed 1"),
    "--strain": ("", "--strain 0.02"),
    "--trajectory": ("", "--trajectory steps.traj"),
    "--format": ("", "--format vasp"),
    "--types": ("", "--types Si"),
    "--output-format": ("--output out --output-format cif", "--output-format poscar"),
    "--summary": ("", "--summary table.csv"),
    "--device": ("", "--device cuda:99"),
    "--precision": ("", "--precision double"),
    "--resume": ("--output taken.{suffix}", "--resume"),
    "--overwrite": ("--output taken.{suffix}", "--overwrite"),
    "--json": ("", "--json"),
}
OPTIONS = [
    (name, parameter.opts[0])
    for name in ("relax", "evaluate", "elastic")
    for parameter in COMMANDS[name].params
    if parameter.opts[0].startswith("--")
]


def numbers(path):
    """Without the settings, which a file records whether or not they acted."""
    if path.suffix == ".json":
        return [result["stiffness_gpa"] for result in json.loads(path.read_text())["results"]]
    if path.suffix == ".extxyz":
        atoms = ase.io.read(path)
        return atoms.get_potential_energy(), atoms.positions.tolist()
    return None


def effect(folder, name, typed):
    folder.mkdir()
    suffix = "json" if name == "elastic" else "extxyz"
    atoms = bulk("Si", a=5.5)
    atoms.set_cell(atoms.cell * [1, 1, 1.03], scale_atoms=True)
    atoms.rattle(0.001)
    with chdir(folder), computed_atoms() as searches:
        ase.io.write("in.cif", atoms)
        if "taken" in typed:
            assert call(name, "in.cif", "-o", f"taken.{suffix}").status == 0
        ended = call(name, "in.cif", *typed.format(suffix=suffix).split())
        files = {path: numbers(path) for path in Path().rglob("*")}
    assert ended.status != 2 or ended.err.startswith("error: ")
    return ended.status, ended.out.startswith("{"), bool(searches), files


@pytest.mark.parametrize(("name", "option"), OPTIONS)
def test_an_option_acts_or_is_refused(tmp_path, name, option):
    shared, given = CASES[option]
    assert effect(tmp_path / "without", name, shared) != effect(tmp_path / "with", name, f"{shared} {given}")
