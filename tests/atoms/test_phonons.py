"""Phonons against phonopy and ASE on ASE's own calculators, and the command's folder."""

import csv
import inspect
import json
import warnings
from pathlib import Path
from unittest import mock

import ase.io
import numpy as np
import phonopy
import pytest
import spglib
import typer
from ase import Atoms, units
from ase.build import add_adsorbate, bulk, fcc111, molecule, mx2, nanotube
from ase.constraints import FixAtoms
from ase.spacegroup import crystal
from ase.thermochemistry import HarmonicThermo
from ase.vibrations import Vibrations
from phonopy.structure.atoms import PhonopyAtoms
from PIL import Image
from support import data
from support.processes import call, forked_ranks
from support.structures import attached

import cellsmith
from cellsmith import InputError
from cellsmith.atoms.studies.phonons import task
from cellsmith.atoms.studies.phonons.plot import draw_phonons
from cellsmith.atoms.studies.phonons.supercell import size_of, supercell_by_length
from cellsmith.cli import app

pytestmark = pytest.mark.filterwarnings("ignore::cellsmith.NotConverged")

EV_A_THZ = 4.135667e-3
SMALL = {"supercell": (2, 2, 2)}


def salt(**options):
    return bulk("MgO", "rocksalt", a=4.25, **options)


def polar(atoms):
    atoms.arrays["born_effective_charges"] = np.where(atoms.numbers == 12, 2.0, -2.0)[:, None, None] * np.eye(
        3
    )
    atoms.info["dielectric_tensor"] = 3.0 * np.eye(3)
    return atoms


def rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_crystal_agrees_with_phonopy_on_the_models_own_calculator(model, sevenn):
    (ours,) = cellsmith.phonons(salt(), model, **SMALL)
    cell = PhonopyAtoms(numbers=ours.atoms.numbers, cell=ours.atoms.cell[:], positions=ours.atoms.positions)
    theirs = phonopy.Phonopy(cell, [2, 2, 2], "P")
    theirs.generate_displacements(distance=0.01)
    theirs.forces = [
        Atoms(copy.numbers, copy.positions, cell=copy.cell, pbc=True, calculator=sevenn).get_forces()
        for copy in theirs.supercells_with_displacements
    ]
    theirs.produce_force_constants()
    theirs.symmetrize_force_constants()
    points = np.random.default_rng(0).random((10, 3))
    found = ours.phonopy.run_qpoints(points @ ours.phonopy.primitive_matrix).frequencies
    np.testing.assert_allclose(found, theirs.run_qpoints(points).frequencies, atol=0.005)
    theirs.run_mesh([24] * 3, is_gamma_center=True)
    expected = theirs.run_thermal_properties(temperatures=[0, 300, 900], cutoff_frequency=0.01)
    thermal = ours.thermal([0, 300, 900])
    molar = units.kJ / units.mol
    assert ours.stable and ours.imaginary_share == ours.lowest_frequency_thz == 0
    np.testing.assert_allclose(thermal.free_energy, expected.free_energy * molar, atol=2e-4)
    np.testing.assert_allclose(thermal.entropy, expected.entropy * molar / 1000, rtol=2e-3)
    np.testing.assert_allclose(thermal.heat_capacity, expected.heat_capacity * molar / 1000, rtol=2e-3)


def operations(symmetry):
    rotations, translations = symmetry.symmetry_operations.values()
    table = [rotations.reshape(-1, 9), (1000 * translations + 0.1) // 1 % 1000, symmetry.atomic_permutations]
    return sorted(np.hstack(table).tolist())


def test_the_symmetry_and_the_fit_are_phonopys_own(model):
    magnet = bulk("Cr", cubic=True)
    magnet.set_initial_magnetic_moments([1, -1])
    structures = [bulk("ZnO", "wurtzite", a=3.27, c=5.28), bulk("Si", cubic=True), bulk("Bi"), magnet]
    for result in cellsmith.phonons(structures, model, supercell=(3, 2, 1)):
        ours = result.phonopy
        with warnings.catch_warnings(action="ignore"):  # that the supercell has a lower symmetry
            theirs = phonopy.Phonopy(ours.unitcell, ours.supercell_matrix, ours.primitive_matrix)
        theirs.generate_displacements(distance=0.01)
        assert operations(ours.symmetry) == operations(theirs.symmetry)
        assert ours.symmetry.get_international_table() == theirs.symmetry.get_international_table()
        np.testing.assert_array_equal(ours.displacements, theirs.displacements)
        theirs.forces = ours.forces
        theirs.produce_force_constants(calculate_full_force_constants=False)
        theirs.symmetrize_force_constants()
        np.testing.assert_allclose(ours.force_constants, theirs.force_constants, atol=1e-9)


def test_a_model_without_parity_gives_the_modes_of_its_full_hessian(model, tmp_path):
    """In dolomite, SevenNet-0 leaves forces at rest that break the inversion."""
    sites = [(0, 0, 0), (0, 0, 0.5), (0, 0, 0.243), (0.248, -0.035, 0.244)]
    cell = [4.85, 4.85, 16.1, 90, 90, 120]
    dolomite = crystal(["Ca", "Mg", "C", "O"], sites, spacegroup=148, cellpar=cell, primitive_cell=True)
    (result,) = cellsmith.phonons(dolomite, model, supercell=(1, 1, 1))
    assert np.abs(result.atoms.get_forces()).max() > 5e-4
    theirs = Vibrations(attached(result.atoms, cellsmith.Calculator(model)), name=str(tmp_path))
    theirs.run()
    np.testing.assert_allclose(
        result.frequencies_thz[3:], theirs.get_energies().real[3:] / EV_A_THZ, atol=0.03
    )


def test_a_magnetic_supercell_is_not_searched_for_its_symmetry(model, tmp_path):
    magnet = bulk("Cr", cubic=True)
    magnet.set_initial_magnetic_moments([1, -1])
    ase.io.write(tmp_path / "in.extxyz", magnet)
    with mock.patch(
        "spglib.get_magnetic_symmetry_dataset", wraps=spglib.get_magnetic_symmetry_dataset
    ) as spy:
        cellsmith.phonons_files(tmp_path / "in.extxyz", tmp_path / "out", model, **SMALL)
    assert {len(each.args[0][1]) for each in spy.call_args_list} == {2}
    assert "magnetic_space_group" in (tmp_path / "out" / "0-in.yaml").read_text()


def test_the_choice_of_cell_does_not_matter(model):
    skewed = salt()
    skewed.set_cell(np.array([[1, 0, 0], [3, 1, 0], [-2, 1, -1]]) @ skewed.cell)
    skewed.rattle(0.001)
    results = cellsmith.phonons([salt(), skewed, salt(cubic=True)], model, supercell_length=8)
    for result in results:
        assert len(result.phonopy.primitive) == 2 and result.phonopy.primitive_symmetry.dataset.number == 225
        np.testing.assert_allclose(result.frequencies_thz, results[0].frequencies_thz, atol=0.03)
        each_atom = result.thermal(500).free_energy / len(result.atoms)
        assert each_atom == pytest.approx(results[0].thermal(500).free_energy / 2, abs=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_a_supercell_is_long_enough_and_no_larger_than_need_be(seed):
    rng = np.random.default_rng(seed)
    for atoms in (bulk("Fe"), bulk("Mg"), bulk("Bi"), bulk("In"), bulk("Cu") * (1, 2, 3)):
        change = np.eye(3) + np.triu(rng.integers(-3, 4, (3, 3)), 1)
        atoms.set_cell(change @ atoms.cell)
        matrix = supercell_by_length(atoms, atoms.pbc, 10.0)
        reduced, _ = ase.geometry.minkowski_reduce(matrix @ atoms.cell)
        assert np.linalg.norm(reduced, axis=1).min() >= 10 and np.linalg.det(matrix) > 0
        assert size_of(matrix) * atoms.get_volume() < 15**3


def test_symmetry_that_the_relaxation_gains_is_used(model):
    stretched = salt(cubic=True)
    stretched.set_cell(stretched.cell * [1, 1, 1.02], scale_atoms=True)
    (result,) = cellsmith.phonons(stretched, model, supercell=(1, 1, 1), fmax=0.01)
    assert result.phonopy.symmetry.dataset.international == "Fm-3m"


def test_crystals_that_are_nearly_symmetric_are_snapped(model):
    structures = [ase.io.read(data("wbm-500.extxyz"), index) for index in (94, 275)]
    results = cellsmith.phonons(structures, model, supercell=(1, 1, 1))
    assert [len(result.phonopy.symmetry.pointgroup_operations) >= 4 for result in results] == [True, True]


def test_born_charges_split_the_optical_modes_as_theory_says(model):
    plain, split = cellsmith.phonons([salt(), polar(salt(cubic=True))], model, supercell_length=5)
    assert split.lo_to_splitting and not plain.lo_to_splitting
    *_, transverse, longitudinal = split.phonopy.run_qpoints([(1e-4, 0, 0)]).frequencies[0]
    masses = plain.atoms.get_masses()
    stiffness = 4 * np.pi * units.Ha * units.Bohr * 2.0**2 / (3.0 * plain.atoms.get_volume())
    assert longitudinal**2 - transverse**2 == pytest.approx(15.6333**2 * stiffness * (1 / masses).sum(), 1e-3)


def test_born_charges_may_stand_in_info(model):
    crystal = polar(salt())
    crystal.info["born_effective_charges"] = crystal.arrays.pop("born_effective_charges")
    assert cellsmith.phonons(crystal, model, supercell=(1, 1, 1))[0].lo_to_splitting


def test_a_supercell_of_one_atom_is_not_called_stable(model):
    (result,) = cellsmith.phonons(bulk("Cu", "sc", a=2.4), model, supercell=(1, 1, 1))
    assert not result.stable and "one atom" in result.atoms.info["reason"]


def test_an_isotope_shifts_its_own_modes(model):
    heavy = salt(cubic=True)
    heavy.set_masses([100, *heavy.get_masses()[1:]])
    light, mixed = cellsmith.phonons([salt(cubic=True), heavy], model, supercell=(1, 1, 1))
    assert len(mixed.frequencies_thz) == 24 and mixed.zero_point_energy < 0.97 * light.zero_point_energy


def test_only_moments_that_differ_within_an_element_keep_the_cell(model):
    parallel = bulk("Fe", cubic=True)
    opposed = parallel.copy()
    opposed.set_initial_magnetic_moments([2, -2])
    results = cellsmith.phonons([parallel, opposed], model, supercell=(1, 1, 1))
    assert [len(result.phonopy.primitive) for result in results] == [1, 2]
    assert results[0].atoms.get_initial_magnetic_moments().all()


def test_an_unstable_crystal_is_flagged_and_has_no_free_energy(model):
    (result,) = cellsmith.phonons(bulk("Cu", "sc", a=2.4), model, **SMALL)
    assert result.status == "converged" and not result.stable and "imaginary" in result.instability
    assert result.lowest_frequency_thz < -1 and 0 < result.imaginary_share < 1
    assert np.isnan(result.thermal(300).free_energy).all()


def test_molecules_and_adsorbates_agree_with_ase(model, tmp_path):
    slab = fcc111("Pt", (2, 2, 2), vacuum=7)
    add_adsorbate(slab, "O", 1.2, "fcc")
    slab.set_constraint(FixAtoms(range(8)))
    cut = molecule("H2O", cell=[12, 12, 12], pbc=True)
    cut.wrap()
    results = cellsmith.phonons([molecule("H2O"), cut, molecule("CO2"), slab], model)
    for n, (result, count) in enumerate(zip(results, (3, 3, 4, 3), strict=True)):
        theirs = Vibrations(attached(result.atoms, cellsmith.Calculator(model)), name=str(tmp_path / str(n)))
        theirs.run()
        energies = theirs.get_energies().real[-count:]
        assert result.stable and result.phonopy is None
        np.testing.assert_allclose(result.frequencies_thz, energies / EV_A_THZ, atol=0.02)
        assert result.zero_point_energy == pytest.approx(energies.sum() / 2, abs=1e-4)
        expected = HarmonicThermo(energies).get_helmholtz_energy(600, verbose=False)
        assert result.thermal(600).free_energy == pytest.approx(expected, abs=1e-4)


def test_a_transition_state_has_one_imaginary_mode(model):
    flat = Atoms("NH3", [(0, 0, 0), (1, 0, 0), (-0.5, 0.75**0.5, 0), (-0.5, -(0.75**0.5), 0)])
    (result,) = cellsmith.phonons(flat, model)
    assert not result.stable and result.imaginary_share == pytest.approx(1 / 6)
    assert result.zero_point_energy == pytest.approx(result.frequencies_thz[1:].sum() * EV_A_THZ / 2)


def test_a_sheet_or_wire_repeats_along_itself_only(model):
    boxed = mx2("MoS2", vacuum=7)
    boxed.pbc = True
    bare, in_box, wire = cellsmith.phonons([mx2("MoS2"), boxed, nanotube(4, 0)], model, supercell_length=6)
    assert [len(result.phonopy.supercell) for result in (bare, in_box, wire)] == [12, 12, 32]
    np.testing.assert_allclose(bare.frequencies_thz, in_box.frequencies_thz, atol=0.01)


def test_each_failure_is_alone_and_names_its_cause(model):
    held = salt()
    held.set_constraint(FixAtoms([0, 1]))
    weightless = salt()
    weightless.set_masses([0, 16])
    half_polar = polar(salt())
    del half_polar.info["dielectric_tensor"]
    charged = polar(salt())
    charged.arrays["born_effective_charges"][1] *= -1
    causes = {
        "lacks the element": bulk("Po", "sc", a=3.3),
        "nothing to act on": molecule("H2"),
        "has held atoms": held,
        "not periodic": mx2("MoS2"),
        "masses": weightless,
        "dielectric_tensor": half_polar,
        "sum to zero": charged,
    }
    *failed, good = cellsmith.phonons([*causes.values(), salt()], model, **SMALL)
    for cause, result in zip(causes, failed, strict=True):
        assert result.status == "failed" and cause in result.atoms.info["reason"]
        assert not result.stable and np.isnan(result.zero_point_energy)
    assert good.stable
    assert "is the most" in cellsmith.phonons(salt(), model, supercell=(99, 99, 99))[0].atoms.info["reason"]


@pytest.mark.parametrize(
    "options",
    [{"supercell": 3}, {"supercell": (2, 2, 0)}, {"supercell_length": 8, **SMALL}, {"displacement": 0}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(InputError, match=r"supercell|displacement"):
        cellsmith.phonons(salt(), **options)


def test_gold_is_stable_though_a_small_supercell_interpolates_imaginary_modes(model):
    (small,) = cellsmith.phonons(bulk("Au"), model, supercell_length=12)
    gold, _, twin = cellsmith.phonons([bulk("Au"), molecule("H2"), bulk("Au")], model)
    assert "interpolated" in small.instability
    assert gold.atoms.info["force_calls"] > small.atoms.info["force_calls"]
    np.testing.assert_array_equal(gold.phonopy.force_constants, twin.phonopy.force_constants)
    assert gold.stable and np.isfinite(gold.thermal(300).free_energy).all()


def test_a_molecule_with_one_held_atom_keeps_only_its_vibrations(model):
    """They are those of a free molecule in which that atom is very heavy."""
    held, heavy = molecule("H2O"), molecule("H2O")
    held.set_constraint(FixAtoms([0]))
    heavy.set_masses([3000, 1.008, 1.008])
    first, second = cellsmith.phonons([held, heavy], model)
    assert first.stable
    np.testing.assert_allclose(first.frequencies_thz, second.frequencies_thz, rtol=1e-3)


def test_the_command_writes_a_folder_and_resumes(model, tmp_path):
    structures = [polar(salt()), bulk("RaO", "rocksalt", a=5), molecule("H2O"), bulk("Cu", "sc", a=2.4)]
    structures[0].arrays["born_effective_charges"].shape = (2, 9)
    structures[0].info["id"] = "=$a/b^$"
    ase.io.write(tmp_path / "in.extxyz", structures)
    folder = tmp_path / "out"
    command = ("phonons", tmp_path / "in.extxyz", "-o", folder, "--temperature-k", 0, "--temperature-k", 300)
    done = call(*command)
    assert done.status == 1 and "2 stable, 1 unstable" in done.out
    assert "LO-TO splitting is included for the 1 with" in done.out
    expected = cellsmith.phonons(structures, model)
    table = rows(folder / "phonons.csv")
    assert [row["index"] + row["stable"] for row in table[::2]] == ["0True", "1", "2True", "3False"]
    assert table[0]["id"] == "'=$a/b^$" and table[0]["lo_to_splitting"] == "True"
    assert float(table[1]["free_energy_eV"]) == pytest.approx(expected[0].thermal(300).free_energy[0], 1e-4)
    assert table[2]["formula"] == "RaO"
    assert table[7]["free_energy_eV"] == "" and "imaginary" in table[7]["reason"]
    listed = [float(row["frequency_THz"]) for row in rows(folder / "frequencies.csv") if row["index"] == "2"]
    np.testing.assert_allclose(listed, expected[2].frequencies_thz, atol=1e-3)
    loaded = phonopy.load(folder / "0-=$a_b^$.yaml")
    found, wanted = (each.run_qpoints([(0.1, 0.2, 0)]).frequencies for each in (loaded, expected[0].phonopy))
    np.testing.assert_allclose(found, wanted, atol=1e-3)
    assert [Image.open(path).size for path in folder.glob("*.png")] == [(900, 500)] * 3
    assert len(ase.io.read(folder / "relaxed.extxyz", ":")) == 4

    assert call(*command).status == 2
    again = json.loads(call(*command, "--resume", "--json").out)
    assert again["finished_before"] and (again["stable"], again["unstable"], again["failed"]) == (2, 1, 1)
    assert "temperature_k" in call(*command, 600, "--resume").err
    assert call(*command, "--steps", 0, "--overwrite").status == 1 and not list(folder.glob("*.yaml"))
    assert "written as a folder" in call("phonons", tmp_path / "in.extxyz", "-o", "-").err


def test_overwriting_removes_the_earlier_runs_files_and_no_others(model, tmp_path, monkeypatch):
    monkeypatch.setattr("cellsmith.atoms.studies.phonons.folder.draw_phonons", lambda *_: NoPicture())
    ase.io.write(tmp_path / "old.extxyz", [salt(), salt()])
    ase.io.write(tmp_path / "new.extxyz", molecule("H2"))
    folder = tmp_path / "out"
    cellsmith.phonons_files(tmp_path / "old.extxyz", folder, model, supercell=(1, 1, 1))
    (folder / "0-new.yaml").write_bytes((folder / "0-old-0.yaml").read_bytes())
    (folder / "1-old-1.yaml").write_text("edited")
    cellsmith.phonons_files(tmp_path / "new.extxyz", folder, model, overwrite=True)
    assert {path.name for path in folder.glob("?-*")} == {"0-new.png", "0-new.yaml", "1-old-1.yaml"}


def test_the_picture_of_a_molecule_stacks_its_degenerate_modes(model):
    (methane,) = cellsmith.phonons(molecule("CH4"), model)
    (lines,) = draw_phonons(methane, "methane").axes[0].collections
    assert [top for _, (_, top) in lines.get_segments()] == [1, 2, 3, 1, 2, 1, 1, 2, 3]


def test_two_ranks_write_what_one_does(tmp_path):
    ase.io.write(tmp_path / "in.extxyz", [salt(), molecule("H2O"), bulk("Po", "sc", a=3.3), molecule("N2")])
    command = ("phonons", tmp_path / "in.extxyz", "--steps", 50, "-o")
    ends = [rank.end() for rank in forked_ranks(2, tmp_path / "log", *command, tmp_path / "two")]
    assert call(*command, tmp_path / "one").status == ends[0][0] == 1
    assert ["3 stable" in text for _, text in ends] == [True, False]
    one, two = ({path.name: path.read_bytes() for path in (tmp_path / n).iterdir()} for n in ("one", "two"))
    assert one == two and len(one) == 8


def test_a_stopped_job_goes_on(model, tmp_path, monkeypatch):
    ase.io.write(tmp_path / "in.extxyz", [molecule("H2"), molecule("N2")])
    encode = task.PhononWriter.encode
    encoded = []

    def stopping(writer, atoms):
        encoded.append(atoms.get_chemical_formula())
        if len(encoded) == 2:
            raise OSError("the disk is full")
        return encode(writer, atoms)

    monkeypatch.setattr(task.PhononWriter, "encode", stopping)
    with pytest.raises(OSError, match="full"):
        cellsmith.phonons_files(tmp_path / "in.extxyz", tmp_path / "out", model)
    cellsmith.phonons_files(tmp_path / "in.extxyz", tmp_path / "out", model, resume=True)
    assert len(encoded) == 3
    assert [row["formula"] for row in rows(tmp_path / "out" / "frequencies.csv")] == ["H2", "N2"]


# An option's value, and what it needs changed in the usual call.
ACTING = {
    "output": ("other", {}),
    "model": ("sevennet-l3i5", {}),
    "head": ("R2SCAN", {"model": "sevennet-mf-0", "head": "PBE"}),
    "d3": ("pbe", {}),
    "precision": ("double", {}),
    "symmetry": (False, {}),
    "no_symmetry": (True, {}),
    "supercell": ((2, 1, 1), {}),
    "supercell_length": (4.0, {"supercell": None, "supercell_length": 2.0}),
    "displacement": (0.1, {}),
    "temperature_k": ((50, 70), {}),
    "fmax": (10.0, {}),
    "steps": (0, {}),
    "cell": ("fixed", {}),
    "pressure_gpa": (5.0, {}),
    "format": ("lammps-data", {"input": "cell.txt", "format": "vasp"}),
    "types": (["Ge"], {"input": "cell.data", "types": ["Si"]}),
    "device": ("cuda:99", {}),
    "overwrite": (True, {"output": "taken"}),
    "resume": (True, {"output": "taken"}),
}


def keywords_of(name):
    if name != "command":
        return list(inspect.signature(getattr(cellsmith, name)).parameters)[1:]
    return [each.name for each in typer.main.get_command(app).commands["phonons"].params[1:-1]]


def answer(name, changes):
    options = {"input": "in.extxyz", "output": "out", "supercell": (1, 1, 1), "overwrite": None} | changes
    path = options.pop("input")
    options = {key: value for key, value in options.items() if value is not None and key in keywords_of(name)}
    try:
        if name == "phonons":
            return [result.frequencies_thz.tolist() for result in cellsmith.phonons(path, **options)]
        if name == "phonons_files":
            cellsmith.phonons_files(path, **options)
        else:
            typed = [[f"--{key.replace('_', '-')}", *np.ravel(value)] for key, value in options.items()]
            done = call("phonons", path, *(word for words in typed for word in words if word is not np.True_))
            if done.status == 2:
                return done.err
    except InputError as error:
        return str(error)
    table = Path(options["output"], "phonons.csv")
    written = table.read_text()
    for file in table.parent.iterdir():
        file.unlink()
    return table, written


@pytest.mark.parametrize("name", ["phonons", "phonons_files", "command"])
def test_every_option_is_honoured_or_refused(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("cellsmith.atoms.studies.phonons.folder.draw_phonons", lambda *_: NoPicture())
    silicon = bulk("Si", a=5.55)
    ase.io.write("in.extxyz", silicon)
    ase.io.write("cell.txt", silicon, format="vasp")
    ase.io.write("cell.data", silicon, format="lammps-data")
    Path("taken").mkdir()
    usual = answer(name, {})
    assert usual == answer(name, {}) and not isinstance(usual, str)
    for option in keywords_of(name):
        Path("taken/old").write_text("old")
        value, context = ACTING[option]
        without = answer(name, context) if context else usual
        given = answer(name, context | {option: value})
        assert given != without, option
        assert not isinstance(given, str) or option in ("device", "format", "resume"), given


class NoPicture:
    def savefig(self, *_, **__):
        """Drawing would take most of the time."""
