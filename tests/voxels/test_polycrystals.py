"""Polycrystals from DAMASK's and DREAM.3D's files and from tables, against the damask package."""

import itertools
import json

import damask
import h5py
import numpy as np
import pytest
from typer.testing import CliRunner

from cellsmith import InputError, homogenize, read_image
from cellsmith.cli import app

GRAINS = np.random.default_rng(0).integers(1, 7, size=(4, 3, 2)).repeat(2, 0)
GRAINS.flat[:6] = range(1, 7)
SPACING = (1.0, 2.0, 1.5)
TURNS = damask.Rotation.from_random(7, rng_seed=0)  # of grains 0 to 6
PHASE_OF = np.array([0, 1, 1, 2, 1, 2, 1])
COPPER = {"C_11": 168.4e9, "C_12": 121.4e9, "C_44": 75.4e9}
ZINC = {"C_11": 165e9, "C_12": 31e9, "C_13": 50e9, "C_33": 62e9, "C_44": 40e9}
CRYSTALS = {1: COPPER, 2: ZINC}
PAIRS = [(0, 0), (1, 1), (2, 2), (1, 2), (0, 2), (0, 1)]  # Voigt's


def in_sample(constants, turn):
    """A grain's Voigt stiffness, as DAMASK turns it. Its rotations lead from the sample to the crystal."""
    c11, c12, c44 = (constants[name] for name in COPPER)
    c13 = constants.get("C_13", c12)
    c66 = (c11 - c12) / 2 if "C_33" in constants else c44
    voigt = np.diag([0, 0, 0, c44, c44, c66])
    voigt[:3, :3] = [[c11, c12, c13], [c12, c11, c13], [c13, c13, constants.get("C_33", c11)]]
    place = np.array([[0, 5, 4], [5, 1, 3], [4, 3, 2]])
    turned = ~turn @ voigt[place[:, :, None, None], place]
    return np.array([[turned[*row, *column] for column in PAIRS] for row in PAIRS])


@pytest.fixture(scope="module")
def expected():
    phases = {grain: {"C": in_sample(CRYSTALS[PHASE_OF[grain]], TURNS[grain])} for grain in range(1, 7)}
    return homogenize(GRAINS, phases, spacing=SPACING).stiffness


def assert_gives(image, phases, expected):
    found = homogenize(image.labels, image.phases(phases), spacing=image.spacing)
    np.testing.assert_allclose(found.stiffness, expected, atol=1e-4 * expected.max())


def save_damask(folder, edit=lambda text: text):
    lattices = {"Cu": ("cF", COPPER), "Zn": ("hP", ZINC)}
    phases = {
        name: {"lattice": lattice, "mechanical": {"elastic": {"type": "Hooke", **constants}}}
        for name, (lattice, constants) in lattices.items()
    }
    config = damask.ConfigMaterial(phase=phases, homogenization={"direct": {"N_constituents": 1}})
    names = np.array(list(lattices))[PHASE_OF[1:] - 1]
    config = config.material_add(phase=names, O=TURNS[1:], homogenization="direct")
    (folder / "material.yaml").write_text(edit(str(config)))
    temperature = {"T": np.full(GRAINS.shape, 300.0)}
    grid = damask.GeomGrid(GRAINS - 1, np.multiply(GRAINS.shape, SPACING), initial_conditions=temperature)
    grid.save(folder / "grid.vti")
    return folder / "grid.vti", folder / "material.yaml"


def save_dream3d(path, version="8.0", leave_out=(), grains=GRAINS):
    radians = TURNS.as_Euler_angles().astype("f4")
    arrays = {
        "Cell Data/FeatureIds": grains.T[..., None],
        "Cell Data/Phases": PHASE_OF[grains.T, None],
        "Cell Data/EulerAngles": radians[grains.T],
        "Grain Data/Phases": PHASE_OF[:, None],
        "Grain Data/EulerAngles": radians,
        "CellEnsembleData/CrystalStructures": [[999], [1], [0]],
    }
    geometry = {"DIMENSIONS": grains.shape, "SPACING": np.float32(SPACING), "ORIGIN": np.zeros(3)}
    with h5py.File(path, "w") as file:
        file.attrs["FileVersion"] = np.bytes_(version)
        image = file.create_group("DataContainers/Volume" if version == "7.0" else "DataStructure/Image")
        image.update({name: values for name, values in arrays.items() if not name.startswith(leave_out)})
        if version == "7.0":
            image.create_group("_SIMPL_GEOMETRY").update(geometry)
        else:
            image.attrs.update({f"_{name}": values for name, values in geometry.items()})
    return path


def from_table(folder, text, **options):
    np.save(folder / "grains.npy", GRAINS)
    (folder / "angles.csv").write_text(text, encoding="utf-8")
    return read_image(folder / "grains.npy", spacing=SPACING, orientations=folder / "angles.csv", **options)


def table(header, row, degrees=True):
    angles = TURNS.as_Euler_angles(degrees=degrees)
    return "\n".join([header, *(row.format(*angles[n], n=n, phase=PHASE_OF[n]) for n in range(1, 7))])


def test_the_files_of_damask_need_no_options(expected, tmp_path):
    grid, materials = save_damask(tmp_path)
    assert_gives(read_image(grid, orientations=materials), {}, expected)
    done = CliRunner().invoke(app, ["homogenize", str(grid), "--json"], catch_exceptions=False)
    np.testing.assert_allclose(json.loads(done.stdout)["stiffness"], expected, atol=1e-4 * expected.max())


def test_a_phase_of_damask_may_be_replaced_or_expand(tmp_path):
    def expanding(text):
        eigen = "eigen: [{type: thermalexpansion, Alpha_11: 2e-5, Alpha_33: 6e-5}]"
        return text.replace("      elastic:", f"      {eigen}\n      elastic:")

    grid, materials = save_damask(tmp_path, expanding)
    image = read_image(grid, orientations=materials)
    assert np.diag(image.phases()[0].expansion).tolist() == [2e-5] * 3  # cubic
    assert np.diag(image.phases()[2].expansion).tolist() == [2e-5, 2e-5, 6e-5]
    assert [label for label, material in image.phases({2: "void"}).items() if material.void] == [2, 4]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("O:", "Q:", "material 0 has no orientation O"),
        ("O: [", "O: [1, ", "material 0 is no unit quaternion"),
        ("C_33", "C_22", "C_33 of phase Zn is missing"),
        ("lattice: hP", "lattice: hex", "lattice of phase Zn"),
        ("phase: Zn", "phase: Mg", "phase of material 2 is none of Cu, Zn"),
        ("C_12: 121", "C_12: 921", r"phase 1 \(Cu\).*positive definite"),
        ("elastic:", "plastic:", r"phase 1 \(Cu\) need a material; give --phase 1"),
        ("material:", "materials:", "lacks DAMASK's sections"),
        ("phase:", "phase: [", "line"),
    ],
)
def test_a_wrong_material_file_names_the_cause(old, new, cause, tmp_path):
    grid, materials = save_damask(tmp_path, lambda text: text.replace(old, new))
    with pytest.raises(InputError, match=cause):
        read_image(grid, orientations=materials).phases()


@pytest.mark.parametrize("version", ["7.0", "8.0"])
def test_damask_reads_the_same_polycrystal_from_dream3d(version, tmp_path):
    path = save_dream3d(tmp_path / "a.dream3d", version)
    grid = damask.GeomGrid.load_DREAM3D(path, feature_IDs="FeatureIds")
    theirs = damask.ConfigMaterial.load_DREAM3D(path, grain_data="Grain Data")["material"]
    image = read_image(path)
    np.testing.assert_array_equal(image.labels, grid.material)
    np.testing.assert_allclose(image.spacing, grid.size / grid.cells)
    for label, material in image.phases(CRYSTALS).items():
        turn = damask.Rotation.from_Euler_angles(material.euler, degrees=True)
        assert turn.allclose(damask.Rotation(theirs[label]["constituents"][0]["O"]), atol=1e-6)


@pytest.mark.parametrize(
    "leave_out",
    [(), "Grain", "Grain Data/Phases", "Cell Data/FeatureIds", ("Cell Data/Eul", "Cell Data/Pha")],
)
def test_dream3d_may_describe_the_grains_or_the_voxels(leave_out, expected, tmp_path):
    assert_gives(read_image(save_dream3d(tmp_path / "a.dream3d", leave_out=leave_out)), CRYSTALS, expected)


@pytest.mark.parametrize("leave_out", [(), "Grain"])
def test_grain_0_of_dream3d_needs_a_phase_of_its_own(leave_out, tmp_path):
    porous = np.where(GRAINS == 4, 0, GRAINS)
    image = read_image(save_dream3d(tmp_path / "a.dream3d", leave_out=leave_out, grains=porous))
    with pytest.raises(InputError, match=r"no orientation is given for grain 0.*--phase 0:void"):
        image.phases(CRYSTALS)
    assert image.phases(CRYSTALS | {0: "void"})[0].void
    np.testing.assert_array_equal(image.labels == 0, porous == 0)


def test_dream3d_without_angles_takes_isotropic_phases_or_a_table(expected, tmp_path):
    path = save_dream3d(tmp_path / "a.dream3d", leave_out=("Cell Data/Eul", "Grain Data/Eul"))
    phases = read_image(path).phases({1: "k=1", 2: "k=2"})
    assert [phases[grain].conductivity for grain in range(1, 7)] == PHASE_OF[1:].tolist()
    with pytest.raises(InputError, match="no orientation is given for grain 3, 5"):
        read_image(path).phases({1: "k=1", 2: "k=1,2,3"})
    np.testing.assert_array_equal(read_image(path, variable="Phases").labels, PHASE_OF[GRAINS])
    (tmp_path / "a.txt").write_text(table("phi1 Phi phi2 phase", "{} {} {} {phase}"))
    assert_gives(read_image(path, orientations=tmp_path / "a.txt"), CRYSTALS, expected)


def test_a_table_turns_crystals_as_damask_does(expected, tmp_path):
    image = from_table(tmp_path, table("grain,phi1,Phi,phi2,phase", "{n},{},{},{},{phase}"))
    assert_gives(image, CRYSTALS, expected)


@pytest.mark.parametrize(
    "text",
    [
        table("", "{} {}  {}"),
        table("# from a scan", "{n}.0\t{}\t{}\t{}\r"),
        table("\ufeffScan 7\n\nPhi;φ₂ (°);Grain ID;phi_1 [deg];;", "{1};{2};{n};{0};;\n;;;").replace(
            ".", ","
        ),
        table('"id", "phi1", "PHI", "phi2", radius', '"{n}", "{}", "{}", "{}", "1,5"'),
        table("% phi1 (rad) Phi (rad) phi2 (rad)", "{} {} {}", degrees=False),
        table("6\nFeature_ID,AvgEulerAngles_0,AvgEulerAngles_1,AvgEulerAngles_2", "{n},{},{},{}", False),
        table(",phi1,Phi,phi2", "{n},{},{},{}"),
    ],
    ids=["bare", "tabs", "spreadsheet", "quoted", "radians", "dream3d", "index"],
)
def test_a_table_as_people_save_it(text, tmp_path):
    phases = from_table(tmp_path, text).phases({1: ZINC})
    angles = [phases[grain].euler for grain in range(1, 7)]
    np.testing.assert_allclose(angles, TURNS[1:].as_Euler_angles(degrees=True))


PLAIN = table("grain,phi1,Phi,phi2", "{n},{:.1f},{:.1f},{:.1f}")


@pytest.mark.parametrize(
    ("text", "angles", "cause"),
    [
        (PLAIN.replace("\n3,", "\n9,"), None, "no orientation is given for grain 3"),
        (PLAIN.replace("\n1,", "\n9,"), None, "no orientation is given for grain 1"),
        (PLAIN.rpartition(",")[0] + ",", None, "no orientation is given for grain 6"),
        (PLAIN.rpartition(",")[0], None, "line 7: it has 3 fields"),
        (PLAIN.replace("\n3,", "\n2,"), None, "line 4: grain 2 is listed twice"),
        (PLAIN.replace("\n3,", "\n3,x"), None, "line 4: phi1 is 'x"),
        (PLAIN.replace(".", ","), None, "line 2: it has 7 fields"),
        (PLAIN.replace("phi1,Phi,phi2", "psi,theta,phi"), None, "needs the columns"),
        (table("", "{n},{},{},"), None, "no orientation is given for grain 1, 2, 3, 4, 5 and 1 more"),
        (table("0 0 0", "{} {} {}"), None, "7 rows, and the image no grain 7"),
        (PLAIN.replace("grain", "crystal").replace("\n1,", "\n9,"), None, "first column may hold the grains"),
        (PLAIN, "radians", "too large for radians"),
        (PLAIN.replace("phi1", "phi1_deg"), "radians", "header says degrees"),
        (table("", "{} {} {}", degrees=False), None, "give --angles radians or degrees"),
    ],
    ids=itertools.count(),
)
def test_a_wrong_table_names_the_cause(text, angles, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        from_table(tmp_path, text, angles=angles).phases({1: ZINC})


def test_phases_that_would_not_act_are_refused(tmp_path):
    image = from_table(tmp_path, PLAIN)
    with pytest.raises(InputError, match="no grain belongs to phase 2"):
        image.phases(CRYSTALS)
    with pytest.raises(InputError, match="phase 1 takes no orientation"):
        image.phases({1: ZINC | {"euler": (10, 0, 0)}})
