import bz2
import csv
import gzip
import json
import lzma
import sqlite3
import subprocess
import sys
import tracemalloc

import ase.db
import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms, FixCartesian, FixScaled
from support import data

from cellsmith import InputError
from cellsmith.atoms.files import (
    Unreadable,
    convert,
    count_structures,
    input_files,
    read_structures,
    streams,
)

FRAME = '2\nLattice="4 0 0 0 4 0 0 0 4" Properties=species:S:1:pos:R:3 n={}\nCs 0 0 0\nCl 2 2 2\n'
POSCAR = "{}\n4.0\n1 0 0\n0 1 0\n0 0 1\n{}\nDirect\n0 0 0{}\n0.5 0.5 0\n0.5 0 0.5\n"
CELL = "".join(f"_cell_length_{x} 5.43(2)\n" for x in "abc") + "".join(
    f"_cell_angle_{x} 90\n" for x in ("alpha", "beta", "gamma")
)
SITES = "loop_\n_atom_site_label\n_atom_site_fract_x\n_atom_site_fract_y\n_atom_site_fract_z\n"
LAMMPS = "title\n\n2 atoms\n2 atom types\n0 4 xlo xhi\n0 4 ylo yhi\n0 4 zlo zhi\n\n{}\n\nAtoms{}\n\n{}\n"
ROWS = "1 1 0 0 0\n2 2 2 2 2"
PW = "&control\n outdir='./tmp/' /\n&SYSTEM\n {} nat=2 ntyp=1\n/\nATOMIC_SPECIES\nSi 28 si.upf\n{}\n"
PW_ATOMS = "ATOMIC_POSITIONS alat\nSi 0 0 0\nSi1 1/4 0.25 2.5d-1\n"


def cif(group, sites, more=""):
    return f"data_x\n{CELL}_symmetry_space_group_name_H-M '{group}'\n{more}\n{SITES}{sites}\n"


@pytest.fixture
def read(tmp_path):
    def read(name, text, format=None):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return list(read_structures([tmp_path / name], format))

    return read


def outcome(item):
    return item.reason if isinstance(item, Unreadable) else item.get_chemical_formula()


def free(atoms):
    """What the constraints leave of a push along every axis."""
    push = np.ones((len(atoms), 3))
    for constraint in atoms.constraints:
        constraint.adjust_forces(atoms, push)
    return push


def test_real_files_give_what_is_expected():
    folder = data("files")
    with (folder / "expected.tsv").open() as table:
        rows = list(csv.DictReader(table, delimiter="\t"))
    assert {folder / row["file"] for row in rows} == set(input_files([folder]))
    for row in rows:
        items = list(read_structures([folder / row["file"]]))
        if row["formula"].startswith("refuse: "):
            assert row["formula"].removeprefix("refuse: ") in items[0].reason
            continue
        assert ";".join(map(outcome, items)) == row["formula"]
        assert ";".join(f"{a.cell.volume:.3f}" if a.pbc.any() else "-" for a in items) == row["volume_A3"]
        if row["plain_ase_read"] == "right":
            ours, theirs = items[0], ase.io.read(folder / row["file"])
            distances = [np.sort(a.get_all_distances(mic=True), axis=None) for a in (ours, theirs)]
            assert distances[0] == pytest.approx(distances[1], abs=2e-3), row["file"]
            assert free(ours) == pytest.approx(free(theirs)), row["file"]


@pytest.mark.parametrize(
    "name",
    ["a.extxyz", "a.xyz.gz", "a.cif.bz2", "POSCAR.xz", "a.traj", "a.traj.gz", "a.db", "a.db.gz", "a.json"],
)
def test_reads_what_ase_writes_whatever_the_name(tmp_path, read, name):
    atoms = bulk("NaCl", "rocksalt", 5.6, cubic=True)
    atoms.rattle(0.01)
    atoms.wrap()
    squeeze = {"gz": gzip, "bz2": bz2, "xz": lzma}.get(name.rpartition(".")[2])
    plain = tmp_path / (name.rpartition(".")[0] if squeeze else name)
    ase.io.write(plain, atoms)
    content = plain.read_bytes()
    for (found,) in read(name, squeeze.compress(content) if squeeze else content), read("unnamed", content):
        assert list(found.symbols) == list(atoms.symbols)
        assert found.positions == pytest.approx(atoms.positions, abs=1e-6)
        assert found.pbc.all()


def test_extxyz_matches_ase(tmp_path):
    rng = np.random.default_rng(0)
    atoms = bulk("GaAs", "zincblende", 5.6) * (2, 1, 1)
    atoms.pbc = True, False, True
    atoms.info = {"a": 1, "b": 2.5, "c": 'say "hi"', "d": np.arange(3), "e": {"f": [1, 2]}, "g h": True}
    atoms.info["virial"] = rng.random((3, 3))
    atoms.arrays |= {"tags": np.arange(4), "v": rng.random((4, 2)), "s": np.array(list("wxyz"))}
    atoms.constraints = [FixAtoms([0]), FixCartesian(2, (True, False, True))]
    atoms.calc = SinglePointCalculator(atoms, energy=-1.5, forces=rng.random((4, 3)), stress=rng.random(6))
    ase.io.write(tmp_path / "a.xyz", atoms)
    (ours,), theirs = read_structures([tmp_path / "a.xyz"]), ase.io.read(tmp_path / "a.xyz")
    assert ours == theirs
    np.testing.assert_equal({key: ours.info[key] for key in theirs.info}, theirs.info)
    np.testing.assert_equal({key: ours.arrays[key] for key in theirs.arrays}, theirs.arrays)
    np.testing.assert_equal(ours.calc.results, theirs.calc.results)
    np.testing.assert_equal(free(ours), free(theirs))
    assert ours.info["input_energy"] == -1.5
    np.testing.assert_equal(ours.arrays["input_forces"], theirs.calc.results["forces"])


@pytest.mark.parametrize(
    ("line", "info"),
    [
        ("id=007 code=007 x=1e5 sha=12e4567", {"id": "007", "code": "007", "x": 1e5, "sha": "12e4567"}),
        ("id=1e5 name=T mp_id=1.10 label=12", {"id": "1e5", "name": "T", "mp_id": "1.10", "label": 12}),
        (r"source=C:\data\x.cif note=it's", {"source": r"C:\data\x.cif", "note": "it's"}),
        ("i = 0, E = -17.5", {"i": 0, "E": -17.5}),
        ("stress test, 5' end", {"comment": "stress test, 5' end"}),
        ("12", {"comment": "12"}),
    ],
)
def test_text_in_a_comment_line_stays_text(read, line, info):
    (atoms,) = read("a.xyz", f"1\n{line}\nH 0 0 0\n")
    assert {key: atoms.info[key] for key in info} == info


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + FRAME.replace("\n", "\r\n"),
        "\n\n" + FRAME.replace("Cs", "CS\t").replace("Cl", "\n17") + "\n\n",
        FRAME.replace("Lattice", "lattice").replace("Properties", "properties").rstrip(),
        FRAME.replace('"4 0 0 0 4 0 0 0 4"', "[[4, 0, 0], [0, 4, 0], [0, 0, 4]] pbc=[T, T, T]"),
        "2\n\nCs1 0 0 0 9\nCl1 2 2 2 9\nVEC1 4 0 0\nVEC2 0 4 0\nVEC3 0 0 4\n",
    ],
)
def test_xyz_as_other_programs_write_it(read, text):
    assert read("a.xyz", text) == [Atoms("CsCl", [(0, 0, 0), (2, 2, 2)], cell=[4, 4, 4], pbc=True)]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("Cl 2 2 2\n", "", "announces 2 atoms and has 1"),
        ("Cl 2 2 2\n", "Cl 2 2 2\nH 1 1 1\n", "announces 2 atoms and has 3"),
        ("2\nLat", "two\nLat", "line 5: expected a number of atoms"),
        ("2\nLat", "2000000\nLat", "the limit is 1,000,000"),
        ("Cl 2 2 2", "Cl 2 2,5 2", "'2,5'"),
        ("Cl 2 2 2", "Cl 2 nan 2", "not finite"),
        ("Cl", "Qq", "'Qq' is not an element"),
        (' 4"', '"', "Lattice must be 9 numbers"),
    ],
)
def test_a_bad_frame_fails_alone(tmp_path, read, old, new, cause):
    first, bad, last = read("a.xyz", FRAME.format(0) + FRAME.replace(old, new) + FRAME.format(2))
    assert cause in bad.reason
    assert bad.source == f"{tmp_path / 'a.xyz'}@1"
    assert [(a.info["n"], a.info["id"]) for a in (first, last)] == [(0, "a-0"), (2, "a-2")]


READABLE = [
    ("POSCAR", POSCAR.format("TiO2 rutile", "1 2", ""), "O2Ti"),
    ("POSCAR", POSCAR.format("Fe", "Ti_sv/1a2b O\n1 2 ! counts", ""), "O2Ti"),
    ("POSCAR", POSCAR.format("", "Ti O\n1 2", "").replace("4.0", "4.0D+00 ! scale") + "\n\n0 0 0\n", "O2Ti"),
    ("a.cif", cif("F m -3 m", "Na1 0 0 0\nCl1 .5 .5 .5"), "Cl4Na4"),
    ("a.cif", cif("F d -3 m :2", "Si .125 .125 .125"), "Si8"),
    ("a.cif", cif("Fd-3m", "Si .125 .125 .125", "_chemical_formula_sum Si\n_cell_formula_units_Z 8"), "Si8"),
    ("a.cif", cif("P 1", "Cs 0 0 0\nCs2 1 0 0\nOw .5 .5 .5", "_publ_author_name Müller"), "CsO"),
    ("a.cif", cif("P 1", "CA1 0 0 0", "_chemical_formula_sum Ca").replace("_cell_l", "_CELL.L"), "Ca"),
    ("a.cif", "data_global\n_journal_year 2001\n" + cif("P 1", "Fe 0 0 0"), "Fe"),
    ("a.lmp", LAMMPS.format("Masses\n\n1 28.1\n2 16", "", ROWS), "OSi"),
    ("a.lmp", LAMMPS.format("Masses\n\n1 1.0 # Ga\n2 1.0 # N", " # atomic/kk", ROWS), "GaN"),
    ("a.lmp", LAMMPS.format("Masses\n\n1 12.011 # Ca\n2 1.008", "", "1 1 -.2 0 0 0\n2 2 .2 1 0 0"), "CH"),
    ("a.lmp", LAMMPS.format("Atom Type Labels\n\n1 Ni\n2 Al", "", "1 Ni 0 0 0\n2 Al 2 2 2"), "AlNi"),
    ("si.scf.in", PW.format("ibrav=2, celldm(1)=10.2", PW_ATOMS), "Si2"),
]
REFUSED = [
    ("POSCAR", POSCAR.format("my run", "1 2", ""), "elements are unknown"),
    ("POSCAR", POSCAR.format("O2Ti", "1 2", ""), "elements are unknown"),
    ("POSCAR", POSCAR.format("", "Ti O\n1 1", ""), "announces 2 atoms and the file has more"),
    ("POSCAR", POSCAR.format("", "Ti O\n1 3", ""), "announces 4 atoms and the file has 3"),
    ("POSCAR", POSCAR.format("", "Ti O N\n1 2", ""), "3 element names but 2 counts"),
    ("POSCAR", POSCAR.format("", "Ti O\n1 2\nSelective", " T T"), "three flags"),
    ("POSCAR", POSCAR.format("", "Ti O\n1 99999999999", ""), "the limit is 1,000,000"),
    ("CONTCAR", "", "empty"),
    ("a.cif", cif("F d -3 m", "Si .125 .125 .125"), "two origin choices"),
    ("a.cif", cif("P 1", "Fe 0 0 0\nNi 0 0 0"), "Fe and Ni lie 0.00 A apart"),
    ("a.cif", cif("P 1", "_atom_site_occupancy\nFe 0 0 0 0.95(1)"), "partial occupancies (min 0.95)"),
    ("a.cif", cif("P -1", "O .2 0 0", "_chemical_formula_sum 'H2 O'"), "4 hydrogens per cell are implicit"),
    ("a.cif", cif("P 1", "Wat1 0 0 0"), "hydrogens are implicit"),
    ("a.cif", cif("P 1", "Ti 0 0 0\nO .5 0 0", "_chemical_formula_sum 'Ti O2'"), "the sites make OTi"),
    ("a.cif", cif("P 1", "CO1 0 0 0"), "could be Co or C"),
    ("a.cif", cif("Q 7", "Fe 0 0 0"), "unknown space group"),
    ("a.cif", cif("P 1", "Fe 0 0"), "bad CIF syntax"),
    ("a.cif", cif("P 1", "Fe 0 0 0").encode("utf-16"), "UTF-16"),
    ("a.cif.gz", gzip.compress(cif("P 1", "Fe 0 0 0").encode())[:-20], "cut short"),
    ("a.xyz", FRAME.replace("n={}", r'occupancy="_JSON {\"0\": {\"Cs\": 0.5}}"'), "partial occupancies"),
    ("a.lmp", LAMMPS.format("", "", ROWS), "type 1 has no mass"),
    ("a.lmp", LAMMPS.format("Masses\n\n1 14.027\n2 1.008", "", ROWS), "mass 14.027"),
    ("a.lmp", LAMMPS.format("Masses\n\n1 12\n2 16", "", "1 1 1 0 0 0\n2 2 2 1 0 0"), "style is unclear"),
    ("a.lmp", LAMMPS.format("Masses\n\n1 12\n2 16", "", "1 1 0 0 0"), "announces 2 atoms"),
    ("a.in", PW.format("ibrav=0", PW_ATOMS), "no CELL_PARAMETERS"),
    ("a.in", PW.format("ibrav=1 A=5", PW_ATOMS + "Si 1 1 1"), "nat is 2 and ATOMIC_POSITIONS has 3"),
    ("a.in", PW.format("space_group=227 A=5", PW_ATOMS), "space_group"),
    ("a.json", '{"name": 1}', "holds no structure"),
    ("a.traj", "junk", "not a valid traj file"),
    ("notes.txt", "hello", "give --format"),
]


@pytest.mark.parametrize(("name", "text", "formula"), READABLE, ids=range(len(READABLE)))
def test_files_as_people_type_them(read, name, text, formula):
    for typed in text, "\ufeff" + text.replace("\n", "  \r\n"):
        assert list(map(outcome, read(name, typed))) == [formula]


@pytest.mark.parametrize(("name", "text", "cause"), REFUSED, ids=[cause for _, _, cause in REFUSED])
def test_doubtful_files_are_refused_with_the_cause(read, name, text, cause):
    (item,) = read(name, text)
    assert cause in item.reason


def test_damaged_files_never_raise(read):
    rng = np.random.default_rng(0)
    for name, text, _ in [*READABLE, ("a.xyz", FRAME * 2, "")]:
        for start, length in rng.integers(1, (len(text), 30), (10, 2)):
            items = read(name, text[:start] + text[start + length :])
            assert items
            assert all(item.reason if isinstance(item, Unreadable) else len(item) for item in items)


@pytest.mark.parametrize("number", [14, 62, 148, 166, 194, 205, 225, 230])
def test_cif_symmetry_matches_ase(read, number):
    from ase.spacegroup import crystal

    shape = {14: (7, 8, 9, 90, 99, 90), 62: (7, 8, 9, 90, 90, 90)}.get(number, (19, 19, 19, 90, 90, 90))
    shape = (12, 12, 19, 90, 90, 120) if 140 < number < 195 else shape
    theirs = crystal("FeO", [(0, 0, 0), (0.05, 0.17, 0.31)], spacegroup=number, cellpar=shape)
    tags = [line.split()[0] for line in CELL.splitlines()]
    text = cif(theirs.info["spacegroup"].symbol, "Fe 0 0 0\nO .05 .17 .31")
    (ours,) = read("a.cif", text.replace(CELL, "".join(map("{} {}\n".format, tags, shape))))
    ours, theirs = (
        sorted(np.column_stack([a.numbers, np.rint(a.get_scaled_positions() * 1200) % 1200]).tolist())
        for a in (ours, theirs)
    )
    assert ours == theirs


def test_vasp_4_takes_its_elements_from_the_potcar(tmp_path, read):
    (tmp_path / "POTCAR").write_text("VRHFIN =Zr: 4s4p\nVRHFIN =S : s2p4\n")
    assert outcome(*read("POSCAR", POSCAR.format("TiO2", "1 2", ""))) == "S2Zr"


def test_selective_dynamics_in_any_spelling(read):
    text = "\n1\n4 0 0\n0 4 0\n0 0 4\nH\n2\nselective\ncart\n0 0 0 f .FALSE. F\n1 1 1 t .True. F H\n"
    (atoms,) = read("POSCAR", text)
    assert [type(constraint) for constraint in atoms.constraints] == [FixScaled, FixAtoms]
    assert free(atoms) == pytest.approx(np.array([[0, 0, 0], [1, 1, 0]]))


@pytest.mark.parametrize(
    ("system", "cards", "lattice"),
    [
        ("ibrav=2 A=4", "", [(-2, 0, 2), (0, 2, 2), (-2, 2, 0)]),
        ("ibrav = 4, A = 4, C = 6,", "", [(4, 0, 0), (-2, 12**0.5, 0), (0, 0, 6)]),
        (
            "ibrav=12 celldm(1)=7.558905 celldm(2)=1.25 celldm(3)=2 celldm(4)=.6",
            "",
            [(4, 0, 0), (3, 4, 0), (0, 0, 8)],
        ),
        ("ibrav=0", "cell_parameters {angstrom} ! not bohr\n4 0 0\n0 5 0\n0 0 6\n", np.diag([4, 5, 6])),
        ("ibrav=0 A=4", "CELL_PARAMETERS\n1 0 0\n0 1 0\n0 0 2\n", np.diag([4, 4, 8])),
    ],
)
def test_espresso_lattices(read, system, cards, lattice):
    (atoms,) = read("scf.in", PW.format(system, cards + PW_ATOMS.replace("Si 0 0 0", "Si 0 0 0 1 1 0")))
    assert atoms.cell.array == pytest.approx(np.array(lattice), abs=1e-5)
    assert atoms.positions[1] == pytest.approx([1, 1, 1], abs=1e-5)
    assert free(atoms).tolist() == [[1, 1, 0], [1, 1, 1]]


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("espresso-in", {"pseudopotentials": {"Ga": "a", "As": "b"}}),
        *(("lammps-data", {"masses": True, "atom_style": style}) for style in ("atomic", "charge", "full")),
    ],
)
def test_inputs_that_ase_writes(tmp_path, format, options):
    atoms = bulk("GaAs", "zincblende", 5.6) * (1, 2, 1)
    ase.io.write(tmp_path / "input", atoms, format, **options)
    for (found,) in read_structures([tmp_path / "input"]), read_structures([tmp_path], format):
        assert list(found.symbols) == list(atoms.symbols)
        assert found.get_all_distances(mic=True) == pytest.approx(atoms.get_all_distances(mic=True))


def test_a_database_is_read_in_pages_with_its_keys(tmp_path):
    with ase.db.connect(tmp_path / "a.db") as database:
        for index in range(300):
            database.write(Atoms("H"), n=index, data={"note": "007"})
    found = list(read_structures([tmp_path]))
    assert [(a.info["n"], a.info["note"]) for a in found] == [(index, "007") for index in range(300)]
    assert count_structures([tmp_path]) == 300


def test_another_database_is_left_untouched(tmp_path):
    connection = sqlite3.connect(tmp_path / "a.db")
    connection.execute("CREATE TABLE mine (x)")
    connection.close()
    before = (tmp_path / "a.db").read_bytes()
    assert outcome(*read_structures([tmp_path / "a.db"])) == "not an ASE database"
    assert (tmp_path / "a.db").read_bytes() == before


def test_a_project_folder_gives_its_structures_alone(tmp_path):
    poscar = POSCAR.format("", "Ti O\n1 2", "")
    others = ["INCAR", "OUTCAR", "vasprun.xml", "fit.json", "ph.in", "data.csv", "Thumbs.db", "to_poscar.py"]
    files = {f"run/{name}": "x = 1\n" for name in others} | {"run/POSCAR": poscar, "run/CONTCAR": ""}
    files |= dict.fromkeys(["run/POSCAR~", "run/POSCAR.orig", ".git/POSCAR", "._a.cif", "POSCAR_2"], poscar)
    files |= {"bad.cif": "", "z.XYZ": FRAME * 2}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "run" / "loop").symlink_to(tmp_path)
    items = list(read_structures([tmp_path]))
    assert items.pop(1) == Unreadable(str(tmp_path / "bad.cif"), "the file is empty")
    assert [atoms.info["id"] for atoms in items] == ["POSCAR_2", "run/POSCAR", "z-0", "z-1"]
    assert count_structures([tmp_path]) == 5
    assert input_files([tmp_path], "POSCAR") == [tmp_path / "POSCAR_2", tmp_path / "run/POSCAR"]


def test_wrong_calls_raise_at_once(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        read_structures([tmp_path / "absent"])
    with pytest.raises(InputError, match="unknown format"):
        read_structures([tmp_path], "doc")
    with pytest.raises(InputError, match="holds no structure files"):
        read_structures([tmp_path])


def test_memory_does_not_grow_with_the_frames(tmp_path):
    (tmp_path / "a.xyz").write_text(FRAME * 12_000)
    frames = read_structures([tmp_path / "a.xyz"])
    next(frames)
    tracemalloc.start()
    count = sum(1 for _ in frames)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 11_999
    assert peak < 600_000  # the file has 1,040,000 bytes


@pytest.mark.parametrize("name", ["a.cif.gz", "POSCAR.gz", "a.json.gz", "a.traj.gz"])
def test_the_limit_on_decompressed_size(read, monkeypatch, name):
    monkeypatch.setattr(streams, "MAX_BYTES", 1 << 20)
    assert "over 1 MiB" in outcome(*read(name, gzip.compress(b" " * (2 << 20))))


def test_extxyz_needs_no_heavy_import(tmp_path):
    (tmp_path / "a.xyz").write_text(FRAME)
    code = (
        "import sys; from cellsmith.atoms.files import *; writer = StructureWriter('b.xyz', None, False); "
        "writer.write(map(writer.encode, read_structures(['a.xyz']))); "
        "assert not {'torch', 'scipy', 'gemmi', 'pymatgen', 'ase.io'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_a_small_cif_needs_neither_scipy_nor_ase_io(tmp_path):
    (tmp_path / "a.cif").write_text(cif("F m -3 m", "Na1 0 0 0\nCl1 .5 .5 .5"))
    (tmp_path / "README.md").write_text("# Salt")
    code = (
        "import sys; from cellsmith.atoms.files import *; "
        "writer = StructureWriter('b.cif', None, False, 'b.csv'); "
        "writer.write([writer.encode(atoms) for atoms in read_structures(['.'])]); "
        "assert not {'torch', 'scipy', 'ase.io'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_pymatgen_objects_and_json(read):
    core = pytest.importorskip("pymatgen.core")
    sites = {
        "selective_dynamics": [[False] * 3, [True, True, False]],
        "magmom": [1.0, 0.0],
        "kind": ["a", "b"],
    }
    structure = core.Structure(
        np.eye(3) * 4,
        ["Fe2+", "O2-"],
        [(0, 0, 0), (0.5, 0.5, 0.5)],
        site_properties=sites,
        properties={"x": "007"},
    )
    entries = {"entries": [{"entry_id": "mp-1", "structure": structure.as_dict()}]}
    found = [
        convert(structure),
        *read("a.json", structure.to_json()),
        *read("a.jsonl", f"{json.dumps(entries)}\n" * 2),
    ]
    assert [atoms.info.get("id") for atoms in found] == [None, "a", "mp-1", "mp-1"]
    for atoms in found:
        assert atoms == Atoms("FeO", structure.cart_coords, cell=[4, 4, 4], pbc=True)
        assert free(atoms) == pytest.approx(np.array([[0, 0, 0], [1, 1, 0]]))
        assert atoms.get_initial_magnetic_moments().tolist() == [1, 0]
        assert (atoms.info["x"], atoms.arrays["kind"].tolist()) == ("007", ["a", "b"])
    molecule = convert(core.Molecule(["O", "H"], [(0, 0, 0), (1, 0, 0)], charge=-1))
    assert molecule == Atoms("OH", [(0, 0, 0), (1, 0, 0)])
    assert molecule.info["charge"] == -1
    structure.replace(0, {"Fe": 0.5, "Ni": 0.5})
    with pytest.raises(InputError, match="partial occupancies"):
        convert(structure)


def test_other_objects():
    atoms = bulk("Cu")
    assert convert(atoms) is atoms
    with pytest.raises(InputError, match="not dict"):
        convert({})
    phonopy = pytest.importorskip("phonopy.structure.atoms")
    assert (
        convert(phonopy.PhonopyAtoms(symbols=["Cu"], cell=atoms.cell.array, scaled_positions=[(0, 0, 0)]))
        == atoms
    )
