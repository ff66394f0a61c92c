"""The formats beyond xyz, CIF and POSCAR; archives and pipes; and the checks on elements and frames."""

import gzip
import io
import os
import pickle
import re
import subprocess
import sys
import tarfile
import threading
import zipfile
from pathlib import Path

import ase.db
import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, molecule
from ase.calculators.singlepoint import SinglePointCalculator
from ase.io.formats import ioformats
from ase.units import Bohr, Rydberg
from support import data
from support.processes import call

import cellsmith
from cellsmith import InputError
from cellsmith.atoms.files import (
    Unreadable,
    count_structures,
    list_inputs,
    read_frames,
    read_structures,
    streams,
    xyz,
)
from cellsmith.atoms.files.fields import attach_results, new_atoms

ASE_DATA = Path(ase.__file__).parent / "test" / "testdata"
XYZ = '2\nLattice="4 0 0 0 4 0 0 0 4" Properties=species:S:1:pos:R:3\nCs 0 0 0\nCl 2 2 2\n'
VASP = "{}\n1.0\n4 0 0\n0 4 0\n0 0 4\n{}\nDirect\n{}"
DUMP = (
    "ITEM: TIMESTEP\n0\nITEM: NUMBER OF ATOMS\n2\nITEM: BOX BOUNDS pp pp pp\n0 4\n0 4\n0 4\n"
    "ITEM: ATOMS id {} xs ys zs fx fy fz\n2 {} .5 .5 .5 1 0 0\n1 {} 0 0 0 -1 0 0\n"
)
DATA = (
    "t\n\n2 atoms\n2 atom types\n0 4 xlo xhi\n0 4 ylo yhi\n0 4 zlo zhi\n\n{}\nAtoms\n\n1 1 0 0 0\n2 2 2 2 2\n"
)
CUBE = "data_x\n" + "".join(f"_cell_length_{axis} 5.64\n" for axis in "abc")
SITES = "loop_\n" + "".join(f"_atom_site_{tag}\n" for tag in ("label", "fract_x", "fract_y", "fract_z"))
TYPED = SITES.replace("label", "type_symbol")
SALT = "Na1 0 0 0\nCl1 .5 .5 .5\n"
RES = "TITL x\nCELL 1 5.6 5.6 5.6 90 90 90\nLATT {}\nSFAC Na Cl\nNa1 1 0 0 0 1\nCl1 2 5e-1 .5 .5 {}\nEND\n"
PW = "&system\nibrav=1 A=4 nat=1\n/\nATOMIC_SPECIES\n{0} {1}\nATOMIC_POSITIONS angstrom\n{0} {2}\n"
CASTEP = (
    "%block lattice_abc\n{}\n4 4 4\n90 90 90\n%endblock lattice_abc\nkpoints_mp_grid 2 2 2\n"
    "%block positions_frac\nCs 0 0 0\nCl .5 .5 .5 {}\n%endblock positions_frac\n"
)
BOX = "CRYST1    4.000    4.000    4.000  90.00  90.00  90.00 {}\n"
PW_STEP = """
     Forces acting on atoms (cartesian axes, Ry/au):

     atom    1 type  1   force =     0.00000000    0.00000000    0.01000000
     atom    2 type  1   force =     0.00000000    0.00000000   -0.01000000

!    total energy              =     {} Ry
"""
PW_OUT = f"""
     Program PWSCF v.7.2 starts on  1Jan2024

     bravais-lattice index     =            1
     lattice parameter (alat)  =      10.0000  a.u.
     number of atoms/cell      =            2
     number of atomic types    =            1
     celldm(1)=  10.000000  celldm(2)=   0.000000  celldm(3)=   0.000000

     crystal axes: (cart. coord. in units of alat)
               a(1) = (   1.000000   0.000000   0.000000 )
               a(2) = (   0.000000   1.000000   0.000000 )
               a(3) = (   0.000000   0.000000   1.000000 )

     site n.     atom                  positions (alat units)
         1           Si  tau(   1) = (   0.0000000   0.0000000   0.0000000  )
         2           Si  tau(   2) = (   0.2500000   0.2500000   0.2500000  )
{PW_STEP.format(-15.0)}
ATOMIC_POSITIONS (crystal)
Si 0.0 0.0 0.0
Si 0.26 0.25 0.25
{PW_STEP.format(-15.5)}"""


def pdb_atom(name, x, element="", occupancy=1.0):
    return f"ATOM      1 {name:4} MOL     1    {x:8.3f}   0.000   0.000{occupancy:6.2f}  0.00{element:>12}\n"


def salt():
    atoms = bulk("NaCl", "rocksalt", 5.64, cubic=True)
    atoms.positions[1] += 0.125
    return atoms


def outcomes(items):
    return [item.reason if isinstance(item, Unreadable) else item.get_chemical_formula() for item in items]


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_structures([tmp_path / name], **options))

    return read


WRITTEN_BY_ASE = {
    "geometry.in": "aims",
    "a.pdb": "proteindatabank",
    "a.res": "res",
    "XDATCAR": "vasp-xdatcar",
    "a.xsf": "xsf",
    "a.gen": "gen",
    "a.cfg": "cfg",
    "a.gro": "gromacs",
    "a.con": "eon",
    "a.magres": "magres",
    "CONFIG": "dlp4",
    "a.xsd": "xsd",
    "a.car": "dmol-car",
    "a.gjf": "gaussian-in",
    "a.geom": "castep-geom",
    "a.struct": "struct",
    "a.bundle": "bundletrajectory",
}


@pytest.mark.parametrize(("name", "format"), WRITTEN_BY_ASE.items())
def test_a_folder_gives_what_ase_wrote(tmp_path, name, format):
    atoms = salt()
    ase.io.write(tmp_path / name, atoms, format)
    (found,) = read_structures([tmp_path])
    assert found.get_chemical_formula() == "Cl4Na4"
    assert found.pbc.all()
    ours, theirs = (np.sort(a.get_all_distances(mic=True), axis=None) for a in (found, atoms))
    assert ours == pytest.approx(theirs, abs=0.02)


@pytest.mark.parametrize(("name", "format"), [("a.cube", None), ("a.ascii", None), ("a.txt", "abinit-in")])
def test_a_named_file_may_be_of_any_format_of_ase(tmp_path, name, format):
    ase.io.write(tmp_path / name, salt(), format)
    assert outcomes(read_structures([tmp_path / name], format)) == ["Cl4Na4"]


@pytest.mark.parametrize(("name", "format"), [*WRITTEN_BY_ASE.items(), ("POSCAR", "vasp"), ("a.sdf", "sdf")])
def test_later_frames_are_never_dropped(tmp_path, name, format):
    structures = [salt(), salt(), salt()]
    for index, atoms in enumerate(structures):
        atoms.positions[0] += 0.25 * index
    path = tmp_path / name
    if ioformats[format].single or format == "res":
        texts = []
        for atoms in structures:
            ase.io.write(path, atoms, format)
            texts.append(path.read_text().rstrip("\n") + "\n")
        path.write_text("".join(texts))
    else:
        ase.io.write(path, structures, format)
    found = list(read_structures([path]))
    if isinstance(found[0], Unreadable):
        assert "holds 3 structures" in found[0].reason or format in ("dlp4", "xsd", "gaussian-in")
    else:
        distances = [np.sort(a.get_all_distances(), axis=None) for a in [*found, *structures]]
        assert np.array(distances[:-3]) == pytest.approx(np.array(distances[-3:]), abs=0.02)


@pytest.mark.parametrize("name", ["vasp/OUTCAR_example_1", "vasp/vasprun_pstress.xml", "castep/md.castep"])
def test_outputs_of_calculations_keep_their_labels(read, name):
    if not (ASE_DATA / name).exists():
        pytest.skip("ASE is installed without its test data")
    theirs = ase.io.read(ASE_DATA / name, ":")
    ours = read(f"{Path(name).name}.gz", gzip.compress((ASE_DATA / name).read_bytes()))
    assert ours == theirs
    assert [a.info["input_energy"] for a in ours] == [a.get_potential_energy() for a in theirs]


def test_every_step_of_a_pw_output(read):
    first, last = read("relax.out", PW_OUT)
    assert [first.info["input_energy"], last.info["input_energy"]] == pytest.approx(
        [-15 * Rydberg, -15.5 * Rydberg]
    )
    assert last.positions[1] == pytest.approx(np.array([2.6, 2.5, 2.5]) * Bohr)


def test_a_castep_cell_starts_no_program(read, monkeypatch):
    started = []
    monkeypatch.setattr(subprocess, "Popen", lambda *command, **_: started.append(command))
    (atoms,) = read("a.cell", CASTEP.format("ANG", "! no mixture: ordered"))
    assert atoms == Atoms("CsCl", [(0, 0, 0), (2, 2, 2)], cell=[4, 4, 4], pbc=True)
    assert atoms.calc is None
    assert not started


def test_an_lmdb_database(tmp_path, read):
    pytest.importorskip("ase_db_backends")
    database = ase.db.connect(tmp_path / "a.aselmdb")
    for index in range(12):
        atoms = salt()
        atoms.calc = SinglePointCalculator(atoms, energy=-index)
        database.write(atoms, n=index, data={"sid": "007"})
    database.delete([2])
    database.close()
    found = list(read_structures([tmp_path]))
    assert [(a.info["n"], -a.info["input_energy"]) for a in found] == [(n, n) for n in (0, *range(2, 12))]
    assert (found[0], found[0].info["sid"]) == (salt(), "007")
    content = (tmp_path / "a.aselmdb").read_bytes()
    assert outcomes(read("b.aselmdb", content[: len(content) // 2])) == ["the database is cut short"]


def test_nothing_is_unpickled_or_connected_to(tmp_path, read):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    payload = pickle.dumps(Marker())
    for name, content in [("a.pkl", payload), ("a.traj", b"PickleTrajectory" + payload), ("a.gpw", payload)]:
        assert "pickle" in outcomes(read(name, content))[0]
    assert not (tmp_path / "ran").exists()
    with pytest.raises(InputError, match="opens no connection"):
        read("a.db", "", format="postgresql")
    assert outcomes(read("postgres_notes", "hello"))[0].startswith("the format is not recognized")


READ = [
    ("a.xyz", "2\n\nCA 0 0 0\nO 2.3 0 0\n", "CaO"),
    ("a.xyz", "2\n\nNA 0 0 0\nCL 2.8 0 0\n", "ClNa"),
    ("a.xyz", "2\n\n6 0 0 0\n8 1.1d0 0 0\n", "CO"),
    ("POSCAR", VASP.format("Pt CO", "2 1 1", "0 0 0\n" * 4), "COPt2"),
    ("POSCAR", VASP.format("fcc Cu, relaxed", "1", "0 0 0\n"), "Cu"),
    ("a.cif", f"{CUBE}_space_group.name_H-M_full 'F 4/m -3 2/m'\n{SITES}{SALT}", "Cl4Na4"),
    ("a.cif", f"{CUBE}_chemical_formula_sum 'Na Cl'\n_cell_formula_units_Z 1\n{SITES}{SALT}", "ClNa"),
    ("a.cif", f"{CUBE}{TYPED}CO2+ 0 0 0\nO2- .5 .5 .5\n", "CoO"),
    ("a.data", DATA.format("Masses\n\n1 208.9804\n2 127.6\n"), "BiTe"),
    ("a.dump", DUMP.format("element", "Te", "Bi"), "BiTe"),
    ("a.dump", DUMP.format("mass", "127.6", "208.98"), "BiTe"),
    ("geometry.in", "atom 0 0 0 H\n# Müller\natom 1 0 0 F\n", "HF"),
    ("a.nwi", "start a\ngeometry\n" + " H 0.00000000 0.00000000 0.00000000\n" * 9 + "END\ntask scf\n", "H9"),
    ("a.res", RES.format(4, 11.0), "Cl4Na4"),
    ("a.res", RES.format("-1\nSYMM -X+1/2, Y, Z", 1.0), "Cl2Na2"),
    ("a.pdb", pdb_atom("CA", 0, "C") + pdb_atom("HG", 1, "H", 0), "CH"),
    ("a.pdb", pdb_atom("C1", 0) + pdb_atom("O1", 1.2), "CO"),
    ("a.pwi", PW.format("Os", "15.999 oxygen.upf", "0 0 0"), "O"),
    ("a.pwi", PW.format("CO", "1.0 Co.pbe.upf", "0 0 0"), "Co"),
]
REFUSED = [
    ("a.xyz", "2\nAtoms. Timestep: 0\n1 0 0 0\n3 2 0 0\n", "--types"),
    ("a.xyz", "2\n\n1 0 0 0\n2 2 0 0\n", "--types"),
    ("a.xyz", "2\n\nN 0 0 0\nCA 1.45 0 0\n", "'CA' lies 1.45 A"),
    ("a.xyz", "2\n\nC 0 0 0\nHE 1.1 0 0\n", "an atom's name"),
    ("a.xyz", "1\n\nH2O 0 0 0\n", "a group of atoms"),
    ("a.xyz", "1\n\nNH4 0 0 0\n", "a group of atoms"),
    ("POSCAR", VASP.format("CO on Pt", "1 1 1", "0 0 0\n" * 3), "elements are unknown"),
    ("POSCAR", VASP.format("CO Pt", "2 1 1", "0 0 0\n" * 4), "elements are unknown"),
    ("POSCAR", VASP.format("As prepared", "1", "0 0 0\n"), "elements are unknown"),
    ("a.cif", f"{CUBE}{TYPED}CO3 0 0 0\nCa .5 .5 .5\n", "'CO3' names a group"),
    ("a.cif", f"{CUBE}{SITES}T1 0 0 0\nO1 .5 .5 .5\n", "'T1' is not an element"),
    ("a.cif", f"{CUBE}{SITES}Ph1 0 0 0\n", "'Ph1' is not an element"),
    ("a.cif", f"{CUBE}{SITES}OH1 0 0 0\n", "an atom or a group"),
    ("a.cif", f"{CUBE}_chemical_formula_sum 'Na Cl'\n_cell_formula_units_Z 4\n{SITES}{SALT}", "times Z is 8"),
    ("a.cif", f"{CUBE}_space_group_name_H-M_alt 'P 63/m m c'\n{SITES}{SALT}", "do not fit its space group"),
    ("a.cif", f"{CUBE}{SITES}_atom_site_symmetry_multiplicity\nCu 0 0 0 4\n", "no space group"),
    ("a.data", DATA.format(""), "--types"),
    ("a.data", DATA.format("Masses\n\n1 12\n2 16\n") * 2, "several Atoms sections"),
    ("a.dump", DUMP.format("type", 2, 1), "--types"),
    ("a.dump", DUMP.format("type element", "2 C", "1 C"), "LAMMPS's default"),
    ("a.dump", "ITEM: UNITS\nlj\n" + DUMP.format("element", "Te", "Bi"), "lj units"),
    ("a.dump", DUMP.format("element", "Te", "Bi").rsplit("\n", 2)[0], "announces 2 atoms and has 1"),
    ("a.dump", DUMP.format("element", "Te", "Bi").replace(" pp", ""), "which axes are periodic"),
    ("a.pdb", pdb_atom("C", 0, "C") + " " + pdb_atom("O", 1.2, "O"), "does not start in column 1"),
    ("a.nwi", "geometry units au\n H 0 0 0\nend\n\n", "in angstroms"),
    ("a.cell", CASTEP.format("a0", ""), "the unit a0"),
    ("a.cell", CASTEP.format("ang", "MIXTURE=( 1 0.5 )"), "partial occupancies"),
    ("a.out", PW_OUT + "        Os     6.00    15.99940     O ( 1.00)\n", "the species Os is O"),
    ("coord", "$coord\n0 0 0 h\n", "may be cut short"),
    ("a.nwi", "geometry units angstrom\n" + " H 0.00000000 0.00000000 0.00000000\n" * 9, "does not end"),
    ("a.res", RES.format(-1, 0.5), "partial occupancies"),
    ("a.pdb", pdb_atom("N", 0) + pdb_atom("CA", 1.45), "columns 77 and 78 give no element"),
    ("a.pdb", BOX.format("F m -3 m") + pdb_atom("Cu", 0, "Cu"), "asymmetric unit"),
    ("a.pdb", pdb_atom("Cu", 0, "Cu", 0.5), "partial occupancies"),
    ("a.gro", "t\n1\n    1SOL     OW    1   0.100   0.100   0.100\n 1 1 1\n", "'OW' is not an element"),
    (
        "a.gro",
        "t\n2\n    1MOL      C    1   0.100   0.100   0.100\n 1 1 1\n",
        "announces 2 atoms and the file",
    ),
    ("a.pwi", PW.format("CO", "1.0 x.upf", "0 0 0"), "could be Co or C"),
    ("a.pwi", PW.format("Si", "28 x.upf", "0 0 1/0"), "'1/0' is neither a number"),
    ("a.json", '{"sites": [', "line 1, column 12"),
]


@pytest.mark.parametrize(("name", "text", "formula"), READ, ids=range(len(READ)))
def test_elements_that_a_file_settles(read, name, text, formula):
    for typed in text, "\ufeff" + text.replace("\n", "\r\n"), text.replace("\n", "\r"):
        assert outcomes(read(name, typed)) == [formula]


@pytest.mark.parametrize(("name", "text", "cause"), REFUSED, ids=[cause for _, _, cause in REFUSED])
def test_nothing_is_guessed(read, name, text, cause):
    (item,) = read(name, text)
    assert cause in item.reason


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.data", DATA.format("")),
        ("a.dump", DUMP.format("type", 2, 1)),
        ("a.xyz", XYZ.replace("Cs", "1").replace("Cl", "2")),
        ("a.xyz", XYZ.replace("Cs", "1").replace("Cl", "2").replace("species:S", "type:I")),
    ],
)
def test_types_name_the_elements(read, name, text):
    (atoms,) = read(name, text, types=["Bi", "Te"])
    assert atoms == Atoms("BiTe", [(0, 0, 0), (2, 2, 2)], cell=[4, 4, 4], pbc=True)
    assert "input_energy" not in atoms.info
    assert "atom of type 2" in outcomes(read(name, text, types=["Bi"]))[0]
    with pytest.raises(InputError, match="'Xy' is none"):
        read(name, text, types=["Bi", "Xy"])
    with pytest.raises(InputError, match="no element is given"):
        read(name, text, types=[])
    with pytest.raises(InputError, match="no input has any"):
        read("named.xyz", XYZ, types=["Bi", "Te"])


def test_arithmetic_in_a_pw_input(read):
    (atoms,) = read("a.pwi", PW.format("Si", "28 x.upf", "1/2/2 1-1/2-1/4 -(1+1)^2*1d-1"))
    assert atoms.positions[0] == pytest.approx([0.25, 0.25, -0.4])


def test_each_model_of_a_pdb_file_has_the_cell(read):
    model = "MODEL        1\n" + pdb_atom("Cu", 0, "Cu") + "ENDMDL\n"
    assert [a.cell.volume for a in read("a.pdb", BOX.format("P 1") + 2 * model + "END\n")] == pytest.approx(
        [64, 64]
    )
    assert not read("a.pdb", BOX.format("P 1").replace("4.000", "1.000") + model)[0].pbc.any()


def test_frames_of_an_xdatcar_fail_alone(read):
    header = VASP.format("t", "Si\n1", "").removesuffix("Direct\n")
    steps = [f"Direct configuration= {n}\n{x} 0 0\n" for n, x in enumerate(["0.1", "***", "0.3"])]
    first, bad, third, grown = read(
        "XDATCAR", header + "".join(steps) + header.replace("1.0", "2.0") + steps[0]
    )
    assert "not three numbers" in bad.reason
    assert [a.positions[0, 0] for a in (first, third, grown)] == pytest.approx([0.4, 1.2, 0.8])


def test_frames_of_old_xdatcars_and_of_joined_poscars(read):
    old = VASP.format("t", "Si\n1", "0.1 0.0 0.0\n \n0.2 0.0 0.0\n \n0.3 0.0 0.0\n")
    assert [atoms.positions[0, 0] for atoms in read("XDATCAR", old)] == pytest.approx([0.4, 0.8, 1.2])
    poscar = VASP.format("t", "Si\n1 ! count", "0 0 0\n").replace("1.0", "1.0 ! scale")
    assert outcomes(read("POSCAR", poscar + poscar.replace("Si", "Ge"))) == ["Si", "Ge"]


def test_damage_gives_a_reason_in_plain_words(tmp_path, read, capsys):
    rng = np.random.default_rng(0)
    samples = [(name, text) for name, text, _ in READ] + [("a.out", PW_OUT)]
    for name, format in WRITTEN_BY_ASE.items():
        if format != "bundletrajectory":
            ase.io.write(tmp_path / name, salt(), format)
            samples.append((name, (tmp_path / name).read_text()))
    for name, text in samples:
        for start, length in rng.integers(1, (len(text), 200), (4, 2)):
            for outcome in outcomes(read(name, text[:start] + text[start + length :])):
                assert not any(word in outcome for word in ("Error", "could not convert", "index", "literal"))
    assert not capsys.readouterr().out


FAULTS = {
    "XDATCAR": ["Si2"] * 3,
    "lammps_dump.xyz": ["--types"],
    "pdbnames.xyz": ["an atom's name"],
    "v4_title.vasp": ["elements are unknown"],
    "caco3_group.cif": ["names a group"],
    "unknown_group_z4.cif": ["times Z is 8"],
    "name_hm_full.cif": ["Cl4Na4"],
    "no_angles.cif": ["Cl4Na4"],
    "bi_te.data": ["BiTe"],
    "expression.pwi": ["Si2"],
    "mixed_folder": ["Cl4Na4"] * 4,
}


@pytest.mark.parametrize(
    "format", ["proteindatabank", "dlp4", "gaussian-in", "rmc6f", "gromos", "gromacs", "gen", "res", "vasp"]
)
def test_a_file_cut_at_a_line_gives_no_fewer_atoms(tmp_path, read, format):
    ase.io.write(tmp_path / "whole", salt(), format)
    lines = (tmp_path / "whole").read_text().splitlines(keepends=True)
    assert outcomes(read("cut", "".join(lines), format=format)) == ["Cl4Na4"]
    for count in range(1, len(lines)):
        (item,) = read("cut", "".join(lines[:count]), format=format)
        assert isinstance(item, Unreadable) or len(item) == 8, count


def test_only_the_frame_that_is_cut_fails_in_a_pdb_file(read):
    frame = pdb_atom("C", 0, "C") + pdb_atom("O", 1.2, "O")
    first, second = outcomes(read("a.pdb", frame + "END\n" + pdb_atom("C", 0, "C")))
    assert first == "CO" and "cut short" in second
    assert outcomes(read("a.pdb", frame)) == ["CO"]


def test_a_qbox_output_that_ends_within_a_step_says_so(read):
    text = (ASE_DATA / "qbox_test.xml").read_text()
    whole = read("a.r", text, format="qbox")
    *steps, last = read("a.r", text[: text.rindex("</atomset>")], format="qbox")
    assert steps and steps == whole[:-1] and "cut short" in last.reason


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz"])
def test_an_archive_says_how_many_members_it_skipped(tmp_path, name):
    members = {"a.xyz": XYZ.encode(), "notes.txt": b"", "run/INCAR": b"ISIF = 3", ".hidden": b""}
    (tmp_path / name).write_bytes(archive(name, members))
    ase.io.write(tmp_path / "b.cif", salt())
    (tmp_path / "damaged.zip").write_bytes(b"PK\x03\x04")
    assert list_inputs(list(tmp_path.iterdir())).skipped == {tmp_path / name: 2}
    ended = call("evaluate", tmp_path / name, "-o", tmp_path / "out.extxyz")
    assert ended.status == 0 and f"{name}: skipped 2 files" in ended.err


def test_a_tar_follows_links_and_says_where_it_is_cut(read):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=tarfile.USTAR_FORMAT) as tar:
        entry = tarfile.TarInfo("a/x.xyz")
        entry.size = len(XYZ)
        tar.addfile(entry, io.BytesIO(XYZ.encode()))
        for name, target in {"b/x.xyz": "../a/x.xyz", "gone.xyz": "absent", "loop.xyz": "loop.xyz"}.items():
            entry = tarfile.TarInfo(name)
            entry.type = tarfile.SYMTYPE
            entry.linkname = target
            tar.addfile(entry)
    file, link, gone, loop = outcomes(read("a.tar", stream.getvalue()))
    assert file == link == "ClCs" and "link to absent" in gone and "link to loop.xyz" in loop
    for size in (1024, 1100):
        (reason,) = outcomes(read("a.tar", stream.getvalue()[:size]))
        assert "cut short" in reason


SELECTIVE = XYZ.replace("R:3", "R:3:selective_dynamics:{}:3").replace("Cs 0 0 0", "Cs 0 0 0 F F F")
SELECTIVE = SELECTIVE.replace("2 2 2", "2 2 2 T T F")


@pytest.mark.parametrize(
    ("name", "text", "moves"),
    [
        ("a.xyz", SELECTIVE.format("L"), [[0, 0, 0], [1, 1, 0]]),
        ("a.xyz", SELECTIVE.format("S"), [[0, 0, 0], [1, 1, 0]]),
        ("a.cell", CASTEP.format("", "") + "FIX_ALL_IONS : true\n", [[0, 0, 0], [0, 0, 0]]),
        ("a.cell", CASTEP.format("", "") + "FIX_ALL_IONS false\n", [[1, 1, 1], [1, 1, 1]]),
    ],
)
def test_the_atoms_that_a_file_fixes_stay(read, name, text, moves):
    (atoms,) = read(name, text)
    start = atoms.get_positions()
    atoms.set_positions(start + 1)
    assert atoms.positions - start == pytest.approx(np.array(moves))


@pytest.mark.parametrize(
    ("format", "text", "addition"),
    [
        ("turbomole", "$coord\n0 0 0 cs\n{}$end\n", "$periodic 3\n$cell\n7 7 7 90 90 90\n"),
        ("turbomole", "$coord{}\n0 0 0 cs\n$end\n", " angs"),
        ("castep-cell", CASTEP.format("", "") + "{}", "%block nonlinear_constraints\n%endblock\n"),
        ("gaussian-in", "#p\n\nt\n\n0 1\nH 0.0 0.0 0.0\nH 0.0 0.0 1.0\n\n{}", "B 1 2 F\n\n"),
        ("gaussian-in", "#p\n\nt\n\n0 1\nH {} 0.0 0.0 0.0\n\n", "-1"),
        ("gaussian-in", "#p {}\n\nt\n\n0 1\nH 0.0 0.0 0.0\n\n", "Units=Bohr"),
        ("nwchem-in", "geometry\nH 0 0 0\nend\n{}", "constraints\n fix atom 1\nend\n"),
        ("espresso-in", PW.format("Si", "28 Si.upf", "0 0 0") + "{}", "CONSTRAINTS\n1\n"),
    ],
)
def test_no_cell_or_constraint_is_dropped(read, format, text, addition):
    assert isinstance(read("a", text.format(""), format=format)[0], Atoms)
    assert re.search("cannot be read(;| from)", read("a", text.format(addition), format=format)[0].reason)


def test_inputs_that_once_went_wrong():
    found = {name: list(read_structures([data("faults") / name])) for name in FAULTS}
    for name, expected in FAULTS.items():
        assert all(part in outcome for part, outcome in zip(expected, outcomes(found[name]), strict=True)), (
            name
        )
    volumes = [found[name][0].cell.volume for name in ("name_hm_full.cif", "no_angles.cif", "bi_te.data")]
    assert volumes == pytest.approx([179.41, 179.41, 27], abs=0.01)
    assert found["expression.pwi"][0].positions[1] == pytest.approx([1.3494] * 3, abs=1e-4)


def test_the_command_takes_types_and_says_what_its_output_cannot_hold(tmp_path):
    (tmp_path / "a.dump").write_text(DUMP.format("type", 2, 1))
    (tmp_path / "POSCAR").write_text(VASP.format("t", "Si\n1\nSelective dynamics", "0 0 0 F F T\n"))
    done = call(
        "evaluate", tmp_path / "a.dump", tmp_path / "POSCAR", "--types", "Bi", "Te", "-o", tmp_path / "o.cif"
    )
    assert done.status == 0
    assert "cannot hold these constraints" in done.err
    assert outcomes(ase.io.read(tmp_path / "o.cif", ":")) == ["BiTe", "Si"]


def archive(name, members):
    packed = io.BytesIO()
    if name.endswith(".zip"):
        with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as file:
            for member, content in members.items():
                file.writestr(member, content)
    else:
        with tarfile.open(name, "w:gz" if name.endswith("gz") else "w", packed) as file:
            for member, content in members.items():
                entry = tarfile.TarInfo(member)
                entry.size = len(content)
                file.addfile(entry, io.BytesIO(content))
    return packed.getvalue()


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tgz"])
def test_an_archive_is_read_like_a_folder(tmp_path, read, monkeypatch, name):
    members = {
        "set/README.md": b"# notes\n",
        "__MACOSX/set/._x.cif": b"\0",
        "set/run/POSCAR": VASP.format("t", "Si\n1", "0 0 0\n").encode(),
        "set/bad.cif": b"",
        "../md.xyz.gz": gzip.compress(2 * XYZ.encode()),
    }
    first, bad, *frames = read(name, archive(name, members))
    assert bad == Unreadable(f"{tmp_path / name}/set/bad.cif", "the file is empty")
    assert [atoms.info["id"] for atoms in (first, *frames)] == ["run/POSCAR", "md-0", "md-1"]
    assert outcomes(read_structures([tmp_path / name], "vasp")) == ["Si"]
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert "within an archive" in outcomes(read(name, archive(name, {"a.cif": archive(name, members)})))[0]
    monkeypatch.setattr(streams, "MAX_BYTES", 1 << 20)
    if name != "a.tar":
        assert "the limit for its size" in outcomes(read(name, archive(name, {"a.bin": bytes(4 << 20)})))[0]


@pytest.mark.parametrize(
    "name", ["a.xyz.gz", "a.cif.gz", "POSCAR.gz", "a.pdb.gz", "a.json.gz", "geometry.in.gz"]
)
def test_endless_blank_lines_are_refused_early(read, name):
    member = gzip.compress(b"\n" * (8 << 20))
    (item,) = read(name, member + b"the damage after 8 MiB is never reached")
    assert "nothing but blanks" in item.reason


@pytest.mark.parametrize("format", ["extxyz", "cif", "vasp", "traj", "aims", "zip"])
def test_a_named_pipe_is_read_once(tmp_path, format):
    ase.io.write(tmp_path / "a.xyz", salt(), "extxyz" if format == "zip" else format)
    content = (tmp_path / "a.xyz").read_bytes()
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    assert count_structures([pipe]) is None
    items = read_structures([pipe])
    content = archive("a.zip", {"a.xyz": content}) if format == "zip" else content
    threading.Thread(target=pipe.write_bytes, args=[content], daemon=True).start()
    assert outcomes(items) == ["Cl4Na4"]


def test_standard_input(monkeypatch):
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(gzip.compress(XYZ.encode()))))
    )
    (atoms,) = read_structures(["-"])
    assert (atoms.get_chemical_formula(), atoms.info["id"]) == ("ClCs", "stdin")


def test_a_folder_counts_what_it_skips(tmp_path):
    poscar = VASP.format("t", "Si\n1", "0 0 0\n")
    files = {"POSCAR": poscar, "XDATCAR": poscar, "md/XDATCAR": poscar, "README.md": "# a\n", "a.xyz": XYZ}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "gone.cif").symlink_to("nowhere")
    listing = list_inputs([tmp_path])
    assert listing.files == [tmp_path / name for name in ("POSCAR", "a.xyz", "gone.cif", "md/XDATCAR")]
    assert listing.skipped == {tmp_path: 2}
    (tmp_path / "loop.xyz").symlink_to("loop.xyz")
    assert sum(isinstance(item, Unreadable) for item in read_structures([tmp_path])) == 2
    assert list_inputs([tmp_path], "xdatcar").files == [tmp_path / "XDATCAR", tmp_path / "md/XDATCAR"]
    assert outcomes(read_structures([tmp_path / "gone.cif"])) == [
        "it is a link to nowhere, which leads to no file"
    ]


def test_frames_that_are_not_wanted_are_not_parsed(tmp_path, monkeypatch):
    (tmp_path / "a.xyz").write_text(XYZ * 6)
    parsed = []
    parse = xyz.parse_frame
    monkeypatch.setattr(xyz, "parse_frame", lambda *frame: parsed.append(frame) or parse(*frame))
    found = read_frames(tmp_path / "a.xyz", wanted=lambda frame: frame % 3 == 0, shown_as=Path("b.xyz"))
    assert [(frame, atoms.info["source"]) for frame, atoms in found] == [(0, "b.xyz@0"), (3, "b.xyz@3")]
    assert len(parsed) == 2


def test_frames_are_the_same_wherever_the_blocks_end(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    structures = [molecule(name) for name in rng.choice(["H", "H2O", "C6H6", "C60"], 40)]
    ase.io.write(tmp_path / "a.xyz", structures)
    for size in 1, 7, 100, 1000:
        monkeypatch.setattr(streams, "BLOCK", size)
        assert list(read_structures([tmp_path / "a.xyz"])) == ase.io.read(tmp_path / "a.xyz", ":")


def test_quickly_made_atoms_are_what_ase_makes():
    theirs = salt()
    theirs.calc = SinglePointCalculator(theirs, energy=-1.0)
    made = []
    for _ in range(2):
        made.append(
            new_atoms(theirs.numbers, theirs.get_positions(), theirs.cell[:].copy(), theirs.get_pbc(), {})
        )
        attach_results(made[-1], {"energy": -1.0})
    ours, other = made
    assert ours == theirs == pickle.loads(pickle.dumps(ours))
    assert (vars(ours).keys(), vars(ours.calc).keys()) == (vars(theirs).keys(), vars(theirs.calc).keys())
    assert not [name for name, value in vars(ours).items() if value is vars(other)[name]]
    assert ours.get_potential_energy() == -1
    ours.positions += 0.1
    with pytest.raises(NotImplementedError):
        ours.get_potential_energy()


def test_a_pw_input_hides_its_own_output_alone(tmp_path):
    (tmp_path / "a.scf.in").write_text(PW.format("Si", "28.086 Si.upf", "0 0 0"))
    for name in ("a.scf.out", "a.relax.out", "b.pwo"):
        (tmp_path / name).write_text(PW_OUT)
    assert [path.name for path in list_inputs([tmp_path]).files] == ["a.relax.out", "a.scf.in", "b.pwo"]
    pairs = cellsmith.Morse(device="cpu")
    with pytest.warns(UserWarning, match="skipped 1 file "):
        cellsmith.evaluate(tmp_path, pairs)
    with pytest.warns(UserWarning, match="skipped 1 file "):
        cellsmith.evaluate_files(tmp_path, tmp_path / "out.extxyz", pairs)


def test_a_format_takes_no_file_whose_name_shows_another(tmp_path):
    ase.io.write(tmp_path / "x.cif", salt())
    with pytest.raises(InputError, match="holds no vasp files"):
        list_inputs([tmp_path], "vasp")
    ase.io.write(tmp_path / "y.txt", salt(), "vasp")
    listing = list_inputs([tmp_path], "vasp")
    assert (listing.files, listing.skipped) == ([tmp_path / "y.txt"], {tmp_path: 1})


def test_every_step_of_a_pw_output_has_its_fixed_atoms(read):
    steps = read("relax.out", PW_OUT.replace("Si 0.0 0.0 0.0", "Si 0.0 0.0 0.0 0 0 0"))
    assert [[c.index.tolist() for c in atoms.constraints] for atoms in steps] == [[[0]], [[0]]]
