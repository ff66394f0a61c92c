"""Velocities and isotopes, from files that ASE wrote to the start of a run."""

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from support.dynamics import copper, morse

import cellsmith

VELOCITIES = np.random.default_rng(0).normal(0, 0.02, (4, 3))


def start(path, **options):
    return cellsmith.md(path, morse(), steps=0, **options)[0].atoms


def moving():
    return Atoms(copper(), velocities=VELOCITIES)


def replace(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("mode", ["Cartesian", "", "Lattice velocities and vectors\n1\n" + "1 2 3\n" * 6])
def test_a_poscars_velocities_are_kept(mode, tmp_path):
    path = tmp_path / "CONTCAR"
    ase.io.write(path, moving(), direct=True)
    replace(path, "Cartesian", mode)
    np.testing.assert_allclose(start(path).get_velocities(), VELOCITIES, rtol=1e-6)


@pytest.mark.parametrize("system", ["metal", "real"])
def test_the_velocities_of_lammps_data_are_kept_if_it_states_their_unit(system, tmp_path):
    path = tmp_path / "in.data"
    ase.io.write(path, moving(), format="lammps-data", velocities=True, masses=True, units=system)
    assert start(path).has("input_velocities")
    _, *lines = path.read_text().strip().splitlines()
    path.write_text("\n".join([f"via write_data, units = {system}", *lines[:-4], *lines[:-5:-1]]))
    np.testing.assert_allclose(start(path).get_velocities(), VELOCITIES, rtol=1e-6)


def test_a_dump_states_its_unit_once(tmp_path):
    frame = "ITEM: TIMESTEP\n0\nITEM: NUMBER OF ATOMS\n1\nITEM: BOX BOUNDS pp pp pp\n" + "0 9\n" * 3
    frame += "ITEM: ATOMS id element x y z vx vy vz\n1 Cu 0 0 0 1 2 3\n"
    (tmp_path / "in.dump").write_text("ITEM: UNITS\nmetal\n" + 2 * frame)
    runs = cellsmith.md(tmp_path / "in.dump", morse(), steps=0)
    np.testing.assert_allclose(runs[1].atoms.get_velocities() * 1000 * units.fs, [[1, 2, 3]])


@pytest.mark.parametrize(
    ("name", "options", "old", "new"),
    [
        ("in.xyz", {}, "\nH ", "\nD "),
        ("POSCAR", {}, " H ", " D "),
        ("in.data", {"format": "lammps-data", "masses": True}, " 1.00", " 2.014 # H 1.00"),
    ],
)
def test_deuterium_keeps_its_mass(name, options, old, new, tmp_path):
    path = tmp_path / name
    ase.io.write(path, Atoms("HCl", [(0, 0, 0), (0, 0, 2.6)], cell=[9] * 3, pbc=True), **options)
    assert not start(path).has("masses")
    replace(path, old, new)
    np.testing.assert_allclose(start(path).get_masses(), [2.014, 35.45])
