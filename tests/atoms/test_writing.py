import csv
import datetime
import json
from unittest.mock import ANY

import ase.db
import ase.io
import numpy as np
import pytest
from ase.build import bulk, molecule
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import (
    FixAtoms,
    FixBondLengths,
    FixCartesian,
    FixConstraint,
    FixedLine,
    FixedPlane,
    FixScaled,
    FixSymmetry,
    Hookean,
)
from ase.units import GPa
from support import ROOT

from cellsmith import InputError
from cellsmith.atoms.files import StructureWriter, read_structures

RUN = {
    "status": "converged",
    "force_calls": 7,
    "cell_relaxed": True,
    "model": "sevennet-0",
    "model_sha256": "1" * 64,
    "settings": {"optimizer": "precon", "fmax": 0.05, "strain_mask": None},
}
STAMP = {"cellsmith_format_version": 2, "cellsmith_checksums": ANY}
TEXTS = [
    "007",
    "1e5",
    "T",
    "=1+1",
    'a "b"',
    "it's",
    "two\nlines",
    "é-Fe₂O₃",
    "",
    " ",
    "1 2",
    "nan",
    "a\\",
    "[x]",
]
TEXTS += [
    "_JSON 1",
    "../up",
    ".hidden",
    "a@1",
    "A",
    "a",
    "x" * 300,
    "run/POSCAR",
    "CON",
    ";\ndata_x",
    "\udcff",
    "'q",
]
OUTPUTS = [("out.extxyz", None), ("out.xyz.gz", None), ("out.db", None), ("out.cif", None)]
OUTPUTS += [("out", "cif"), ("out", "poscar")]
WHOLE = OUTPUTS[:3]  # these hold everything


def result(atoms=None, **info):
    atoms = bulk("NaCl", "rocksalt", 5.6) * (2, 1, 1) if atoms is None else atoms
    rng = np.random.default_rng(0)
    atoms.positions += rng.normal(0, 0.05, (len(atoms), 3))
    atoms.info = {"id": "salt", "source": "salt.cif"} | RUN | info
    scale = np.nan if atoms.info["status"] == "failed" else 1
    forces, stress = scale * rng.random((len(atoms), 3)), scale * rng.random(6)
    atoms.calc = SinglePointCalculator(atoms, energy=scale * -1 / 3, forces=forces, stress=stress)
    return atoms


def write(path, format, structures, overwrite=False, summary=None):
    """What both readers make of the output: ours, then ASE's."""
    writer = StructureWriter(path, format, overwrite, summary)
    writer.write(writer.encode(atoms) for atoms in structures)
    files = sorted(set(path.iterdir()) - {summary}) if path.is_dir() else [path]
    return list(read_structures([path])), [atoms for file in files for atoms in ase.io.read(file, ":")]


def free(atoms):
    push = np.arange(3.0 * len(atoms)).reshape(-1, 3) + 1
    for constraint in atoms.constraints:
        constraint.adjust_forces(atoms, push)
    return push


@pytest.mark.parametrize(("name", "format"), OUTPUTS)
@pytest.mark.parametrize("status", ["converged", "failed"])
def test_results_read_back(tmp_path, name, format, status):
    atoms = result(status=status, reason="why")
    (ours,), (theirs,) = write(tmp_path / name, format, [atoms])
    assert ours.info == atoms.info | STAMP
    np.testing.assert_equal(ours.get_potential_energy(), atoms.get_potential_energy())
    for found in ours, theirs:
        assert list(found.symbols) == list(atoms.symbols)
        assert found.get_all_distances(mic=True) == pytest.approx(
            atoms.get_all_distances(mic=True), abs=1e-12
        )
        if (name, format) in WHOLE:
            assert found == atoms
            np.testing.assert_equal(found.get_forces(), atoms.get_forces())
            np.testing.assert_equal(found.get_stress(), atoms.get_stress())
    if "xyz" in name:
        assert theirs.info == ours.info


@pytest.mark.parametrize(("name", "format"), OUTPUTS)
def test_text_stays_text(tmp_path, name, format):
    structures = [result(id=text, note=text, n=n) for n, text in enumerate(TEXTS)]
    ours, theirs = write(tmp_path / name, format, structures, summary=tmp_path / "summary.csv")
    assert len(theirs) == len(TEXTS)
    for found in (ours, theirs) if "xyz" in name else (ours,):
        assert sorted((a.info["n"], a.info["id"], a.info["note"]) for a in found) == [
            (n, text, text) for n, text in enumerate(TEXTS)
        ]
    assert {path.name for path in tmp_path.iterdir()} == {name, "summary.csv"}
    with (tmp_path / "summary.csv").open(encoding="utf-8-sig", newline="") as file:
        ids = [row["id"] for row in csv.DictReader(file)]
    assert ids == [{"=1+1": "'=1+1", "'q": "''q", "\udcff": "\\udcff"}.get(text, text) for text in TEXTS]


def test_random_text_reads_back_through_both_readers(tmp_path):
    rng = np.random.default_rng(1)
    pieces = [*"\"'\\ =,{}[]#\t\n\r.-eTF01_é\x85\u2028", "_JSON ", "inf", "id", "uid"]
    texts = ["".join(rng.choice(pieces, rng.integers(5))) for _ in range(600)]
    structures = [
        result(bulk("Cu"), note=text, **{f"k{text}": 1, "nested": {text: [text]}}) for text in texts
    ]
    ours, theirs = write(tmp_path / "out.xyz", None, structures)
    for atoms, our, their in zip(structures, ours, theirs, strict=True):
        assert our.info == atoms.info | STAMP
        assert (their.info["note"], their.info["nested"]) == (atoms.info["note"], atoms.info["nested"])


@pytest.mark.parametrize(("name", "format"), WHOLE)
def test_users_energies_and_odd_arrays_are_kept(tmp_path, name, format):
    atoms = result(energy=-5.0, input_energy=-6.0, stress="high", forces="weak", virial=2, pbc="mine", uid=7)
    arrays = {
        "tensor": np.ones((4, 3, 3)),
        "words": np.array(["a b", "", "007", "é"]),
        "codes": np.array(["007", "1", "T", "#"]),
        "big": np.arange(4) << 40,
        "pos": np.ones(4),
        "pos0": np.ones(4),
        "a:b c": np.ones((4, 1)),
        "flags": np.eye(4, 2, dtype=bool),
        "initial_magmoms": np.arange(4.0),
    }
    atoms.arrays |= arrays | {"forces": np.full((4, 3), 9.0)}
    (ours,), (theirs,) = write(tmp_path / name, format, [atoms])
    assert {key: ours.arrays[key].tolist() for key in arrays} == {k: v.tolist() for k, v in arrays.items()}
    assert (ours.arrays["input_forces"] == 9).all()
    keys = ["input_input_energy", "input_energy", "input_stress", "forces", "virial", "input_pbc", "uid"]
    assert [ours.info[key] for key in keys] == [-5, -6, "high", "weak", 2, "mine", 7]
    assert ours.get_potential_energy() == theirs.get_potential_energy() == -1 / 3
    assert "input_forces" not in atoms.arrays


class Mine(FixConstraint):
    pass


@pytest.mark.parametrize(("name", "format"), OUTPUTS)
def test_nothing_that_a_format_cannot_hold_stops_the_run(tmp_path, name, format):
    loop = []
    loop.append(loop)
    odd = [
        {(1, 2): 3},
        loop,
        object(),
        1j,
        b"\xff",
        {1},
        10**400,
        np.inf,
        datetime.date(2020, 1, 2),
        bulk("Cu"),
    ]
    odd += [np.ones(2, np.longdouble), np.array(1.5), [], np.array(["a"])]
    atoms = result(
        ragged=[[1], [2, 3]], none=None, Fe=1, natoms="x", **{f"k{n}": v for n, v in enumerate(odd)}
    )
    atoms.info[3] = "three"
    atoms.arrays |= {"objects": np.array([None, {}, 1, "a"]), "complex": np.ones(4, complex)}
    atoms.constraints = [Mine(), FixSymmetry(atoms.copy()), FixBondLengths([(0, 1)]), Hookean(0, 1, 1.0, 2.0)]
    broken = result(status="failed", reason="not finite")
    broken.positions[0] = broken.cell[0] = np.nan
    flat = result(status="failed", reason="no volume", id="t")
    flat.cell[2] = flat.cell[1]
    structures = [atoms, broken, flat, result(molecule("H2O"), id="water")]
    ours, theirs = write(tmp_path / name, format, structures, summary=tmp_path / "summary.csv")
    assert len(ours) == len(theirs) == 4
    assert (ours[0].info["ragged"], ours[0].info["none"], ours[0].info["3"]) == ([[1], [2, 3]], None, "three")
    assert "Mine" in ours[0].info["unsaved_constraints"]
    assert not ours[3].pbc.any()
    assert ours[3].get_all_distances() == pytest.approx(structures[3].get_all_distances())


@pytest.mark.parametrize(("name", "format"), [*WHOLE, ("out", "poscar")])
def test_constraints_survive(tmp_path, name, format):
    atoms = result(bulk("Cu", cubic=True))
    atoms.constraints = [FixAtoms([0]), FixCartesian([1, 2], (True, False, True))]
    for (found,) in write(tmp_path / name, format, [atoms]):
        assert free(found) == pytest.approx(free(atoms))
    atoms = result()
    atoms.constraints = [FixScaled([0], (True, False, False))] + [FixedLine(1, (1, 2, 3))] * (format is None)
    (found,), _ = write(tmp_path / name, format, [atoms], overwrite=True)
    assert free(found) == pytest.approx(free(atoms))


@pytest.mark.parametrize(("name", "format"), OUTPUTS)
def test_an_output_holds_a_constraint_or_says_that_it_cannot(tmp_path, name, format):
    a, b, c = result().cell
    along_cell = [
        FixAtoms([0]),
        FixScaled([1], (False, True, False)),
        FixedLine(2, c),
        FixedPlane(3, np.cross(a, b)),
    ]
    structures = [result(id="0"), result(id="1")]
    structures[0].constraints = along_cell
    structures[1].constraints = [FixedLine(0, (1, 2, 3))]
    writer = StructureWriter(tmp_path / name, format, False)
    writer.write(map(writer.encode, structures))
    found = list(read_structures([tmp_path / name]))
    lost = [atoms.info.get("unsaved_constraints") for atoms in found]
    remarks = " ".join(writer.remarks)
    if "cif" in (format, name[-3:]):
        assert lost == [["FixAtoms", "FixScaled", "FixedLine", "FixedPlane"], ["FixedLine"]]
        assert "cannot hold" in remarks and "FixedLine in 2 structures" in remarks
    elif format == "poscar":
        assert lost == [None, ["FixedLine"]]
        assert remarks.endswith(": FixedLine in 1 structure.")
        found[0].set_positions(structures[0].positions + np.array([1, 2, 4]))
        moves = found[0].positions - structures[0].positions
        assert np.linalg.norm(moves[1:], axis=1).min() > 0.1
        assert np.cross(moves[2], c) == pytest.approx(0, abs=1e-9)
        assert moves[3] @ np.cross(a, b) == pytest.approx(0, abs=1e-9)
    else:
        assert np.array(list(map(free, found))) == pytest.approx(np.array(list(map(free, structures))))
        assert ("only cellsmith reads" in remarks) if "xyz" in name else not remarks


@pytest.mark.parametrize("name", ["b.extxyz", "b.traj"])
def test_later_labels_on_a_result_are_the_users(tmp_path, name):
    _, (atoms,) = write(tmp_path / "a.xyz", None, [result(input_energy=-5.0, head="PBE")])
    ase.io.write(tmp_path / name, atoms)
    (unchanged,) = read_structures([tmp_path / name])
    assert [key for key in [*unchanged.info, *unchanged.arrays] if key.startswith("input")] == [
        "input_energy"
    ]
    atoms.calc = SinglePointCalculator(atoms, energy=-7.0, forces=np.ones((4, 3)), stress=np.arange(6.0))
    atoms.info["head"] = "mine"
    ase.io.write(tmp_path / name, atoms)
    (found,) = read_structures([tmp_path / name])
    kept = {key: np.array(value).tolist() for key, value in found.info.items() if key.startswith("input")}
    assert kept == {
        "input_energy": -7,
        "input_input_energy": -5,
        "input_stress": [*range(6)],
        "input_head": "mine",
    }
    assert (found.arrays["input_forces"] == 1).all()
    assert found.info["cell_relaxed"] is True


def test_numbers_of_any_size_read_back_exactly(tmp_path):
    rng = np.random.default_rng(0)
    atoms = result(bulk("Cu") * (5, 5, 5))
    atoms.arrays["any"] = np.nan_to_num(np.frombuffer(rng.bytes(125 * 64), float).reshape(125, 8))
    atoms.arrays["single"] = rng.random(125, np.float32)
    atoms.arrays["edges"] = np.resize([np.inf, -np.inf, np.nan, -0.0, 1e16, 5e-324], 125)
    atoms.info["odd"] = {"missing": None, "undefined": np.nan, "text": "é"}
    for (found,) in write(tmp_path / "a.xyz", None, [atoms]):
        np.testing.assert_equal({name: found.arrays[name] for name in atoms.arrays}, atoms.arrays)
        np.testing.assert_equal(found.info["odd"], atoms.info["odd"])


def test_cif_does_not_mirror_a_left_handed_cell(tmp_path):
    atoms = result(molecule("CH3CHO", vacuum=4))
    atoms.cell = atoms.cell[[1, 0, 2]]
    atoms.pbc = True
    for (found,) in write(tmp_path / "out.cif", None, [atoms]):
        assert found.get_dihedral(0, 1, 3, 5, mic=True) == pytest.approx(atoms.get_dihedral(0, 1, 3, 5))


@pytest.mark.parametrize("format", ["cif", "poscar"])
def test_pymatgen_reads_the_folder(tmp_path, format):
    core = pytest.importorskip("pymatgen.core")
    write(tmp_path / "out", format, [atoms := result()])
    found = core.Structure.from_file(*(tmp_path / "out").iterdir())
    assert (found.formula, found.volume) == ("Na2 Cl2", pytest.approx(atoms.get_volume()))


def test_the_database_can_be_queried(tmp_path):
    write(tmp_path / "out.db", None, [result(), result(id="other", status="step_limit")])
    assert ase.db.connect(tmp_path / "out.db").get(status="step_limit").structure_id == "other"


def test_the_summary_has_the_numbers(tmp_path):
    atoms = result(enthalpy=1.5, volume_change=-0.25)
    atoms.constraints = [FixAtoms([0, 1, 2])]
    summary = tmp_path / "out" / "summary.csv"
    write(tmp_path / "out", "cif", [atoms, result(status="failed", reason="why")], summary=summary)
    good, bad = csv.DictReader(summary.read_text("utf-8-sig").splitlines())
    assert float(good["energy_per_atom_eV"]) == -1 / 12
    assert float(good["max_force_eV_A"]) == pytest.approx(np.linalg.norm(atoms.get_forces()[3]))
    stress = [float(good[f"stress_{axes}_GPa"]) for axes in ("xx", "yy", "zz", "yz", "xz", "xy")]
    assert stress == pytest.approx(atoms.get_stress() / GPa)
    assert (good["enthalpy_eV"], good["volume_change"], bad["stress_xx_GPa"]) == ("1.5", "-0.25", "")
    assert json.loads(good["settings"]) == RUN["settings"]
    assert (bad["energy_eV"], bad["reason"], bad["formula"]) == ("", "why", "Na2Cl2")


def test_a_second_run_replaces_the_first_runs_results(tmp_path):
    (atoms,), _ = write(tmp_path / "a.xyz", None, [result(status="failed", reason="why", energy=-5.0)])
    atoms.info["status"] = "converged"
    (again,), _ = write(tmp_path / "b.xyz", None, [atoms])
    assert set(again.info) == {"id", "source", "input_energy", *STAMP, *RUN}


@pytest.mark.parametrize(("name", "format"), OUTPUTS)
def test_a_failed_write_damages_nothing(tmp_path, name, format):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def interrupted():
        yield result(id="new")
        raise KeyboardInterrupt

    for _ in "without an earlier output", "with one":
        before = contents()
        with pytest.raises(KeyboardInterrupt):
            write(tmp_path / name, format, interrupted(), True, tmp_path / "summary.csv")
        assert contents() == before
        write(tmp_path / name, format, [result()], True, tmp_path / "summary.csv")
    with pytest.raises(InputError, match="--overwrite"):
        StructureWriter(tmp_path / name, format, False)


def test_overwriting_a_folder_replaces_only_our_files(tmp_path):
    ase.io.write(tmp_path / "salt.cif", bulk("Cu"))
    mine = (tmp_path / "salt.cif").read_bytes()
    for calls in 1, 2:
        ours, _ = write(tmp_path, "cif", [result(force_calls=calls)], overwrite=True)
    assert [atoms.info.get("force_calls") for atoms in ours] == [None, 2]
    assert (tmp_path / "salt.cif").read_bytes() == mine


@pytest.mark.parametrize(
    ("name", "format", "summary", "cause"),
    [
        ("out.txt", None, None, "--output-format"),
        ("out", "pdb", None, "unknown output format"),
        ("out.db.gz", None, None, "cannot be compressed"),
        ("absent/out", "cif", None, "does not exist"),
        ("file", "poscar", None, "is a file"),
        ("out.xyz", None, "out.xyz", "both"),
        ("out.xyz", None, "file", "--overwrite"),
    ],
)
def test_wrong_outputs_are_refused_up_front(tmp_path, name, format, summary, cause):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=cause):
        StructureWriter(tmp_path / name, format, False, summary and tmp_path / summary)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize("suffix", ["extxyz", "db", "cif", "vasp"])
@pytest.mark.parametrize(("stem", "version"), [("relaxed", 1), ("relaxed-2", 2)])
def test_results_of_every_format_version_open(stem, version, suffix):
    name = f"{stem}.{suffix}"
    atoms, *others = read_structures([ROOT / "tests" / "samples" / name])
    assert atoms.info["cellsmith_format_version"] == version
    assert atoms.info.get("input_energy") != atoms.get_potential_energy()
    assert (atoms.info["id"], atoms.info["status"], atoms.info["model"]) == ("007", "converged", "emt")
    assert (atoms.info["model_sha256"], atoms.info["settings"]["fmax"]) == ("0" * 64, 0.05)
    assert atoms.get_chemical_formula() == "AuCu3"
    assert atoms.get_potential_energy() == pytest.approx(-0.054991408314980283)
    assert len(atoms.constraints) == (0 if name.endswith("cif") else 2)
    assert [other.info["status"] for other in others] == ([] if name.endswith("vasp") else ["failed"])
