"""Lattices and meshes as solid fractions, against areas and volumes that are known."""

import numpy as np
import pytest
import trimesh

from cellsmith import InputError, design
from cellsmith.voxels.connectivity import find_pieces
from cellsmith.voxels.defaults import LATTICES
from cellsmith.voxels.geometry import lattices, levels, mesh
from cellsmith.voxels.geometry.voxelize import voxelize


@pytest.fixture
def few_samples(monkeypatch):
    monkeypatch.setattr(lattices, "LEAST_SAMPLES", 48)


def saved(shape, path, kind="stl"):
    shape.export(path, file_type=kind)
    return path


@pytest.mark.parametrize("name", LATTICES)
def test_a_lattice_has_its_volume_and_runs_on_every_way(name, few_samples):
    solid = voxelize(name, grid=24, volume=0.27)
    assert solid.fractions.mean(dtype=float) == pytest.approx(0.27, abs=1e-6)
    np.testing.assert_allclose(solid.fractions, solid.fractions.transpose(1, 2, 0), atol=1e-4)
    pieces = find_pieces(solid.labels > 0, faces=True)
    assert pieces.count == 1 and len(pieces.periods[1]) == 3


@pytest.mark.parametrize(
    ("name", "length"), [("bcc", 4 * 3**0.5), ("octet", 12 * 2**0.5), ("kelvin", 6 * 2**0.5)]
)
def test_thin_struts_have_the_length_of_their_truss(name, length):
    radius = 0.02
    places = np.random.default_rng(0).random((3, 400_000))
    volume = np.mean(lattices.FIELDS[name](*places) < radius)
    assert 0.87 < volume / (np.pi * radius**2 * length) < 1.01  # less what overlaps at the nodes


@pytest.mark.parametrize(("name", "area"), [("gyroid", 3.0919), ("diamond", 3.8378), ("schwarz-p", 2.3451)])
def test_a_sheet_has_the_area_of_its_minimal_surface(name, area):
    places = np.random.default_rng(0).random((3, 400_000))
    field = lattices.FIELDS[name]
    values = field(*places)
    slope = np.linalg.norm([field(*(places + 1e-7 * step[:, None])) - values for step in np.eye(3)], axis=0)
    assert np.mean(slope / 1e-7 * (values < 0.1)) / 0.2 == pytest.approx(area, rel=0.015)


@pytest.mark.filterwarnings("ignore::cellsmith.MissedTarget")
def test_a_design_starts_from_a_lattice_at_its_volume(few_samples):
    goal = {"maximize": "conductivity", "volume": 0.4, "max_evaluations": 2, "attempts": 1}
    named = design((12, 12, 12), start="Gyroid", **goal)
    given = design((12, 12, 12), start=voxelize("gyroid", grid=12, volume=0.4).fractions, **goal)
    np.testing.assert_array_equal(named.density, given.density)
    with pytest.raises(InputError, match="gyroid is a 3D lattice"):
        design((12, 12), start="gyroid", **goal)


def test_the_fractions_of_a_disc_give_its_area_at_second_order():
    errors = []
    for count in (16, 128):
        x, y = np.ix_(*[(np.arange(count) + 0.5) / count - 0.5] * 2)
        radii = np.linspace(0.2, 0.35, 20)
        areas = [levels.solid_fractions(x**2 + y**2, radius**2).mean() for radius in radii]
        errors.append(np.abs(areas - np.pi * radii**2).mean())
    assert errors[1] < errors[0] / 8**1.8


def test_a_tetrahedron_is_cut_exactly():
    corners = np.array([[0, 0, 0], [2, 0, 0], [0, 2, 0], [0, 0, 2]], float)
    triangles = corners[[[0, 2, 1], [0, 1, 3], [0, 3, 2], [1, 2, 3]]]
    fractions = mesh.Mesh("corner", triangles, np.array([[0, 2]] * 3)).fractions((2, 2, 2))
    expected = np.array([5 / 6, 1 / 6, 0, 0])[np.indices((2, 2, 2)).sum(0)]
    np.testing.assert_allclose(fractions, expected, atol=1e-7)


@pytest.mark.parametrize("seed", range(4))
def test_a_turned_mesh_keeps_its_volume_and_nests_in_a_finer_grid(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(mesh, "PIECES_AT_ONCE", 500)
    monkeypatch.setattr(mesh, "LEAST_SAMPLES", 1)
    rng = np.random.default_rng(seed)
    shape = [trimesh.creation.torus(1, 0.3, 12, 7), trimesh.creation.box((1, 2, 3))][seed % 2]
    shape.apply_transform(trimesh.transformations.random_rotation_matrix(rng.random(3)))
    shape.apply_scale(10.0 ** rng.integers(-3, 4))
    if seed > 1:
        shape.invert()
    solid = voxelize(saved(shape, tmp_path / "part.STL", ["stl", "stl_ascii"][seed // 2]), grid=(7, 9, 5))
    assert solid.fractions.sum() * np.prod(solid.spacing) == pytest.approx(abs(shape.volume), rel=1e-5)
    np.testing.assert_allclose(
        levels.block_means(solid.sample((21, 18, 10)), (7, 9, 5)), solid.fractions, atol=1e-6
    )


def test_shells_that_overlap_are_their_union(tmp_path):
    bars = trimesh.util.concatenate([trimesh.creation.box(size) for size in [(8, 2, 2), (2, 8, 2)]])
    solid = voxelize(saved(bars, tmp_path / "cross.stl"), grid=8)
    assert solid.shape == (8, 8, 2) and solid.fractions.sum() == pytest.approx(56)
    uneven = voxelize(tmp_path / "cross.stl", grid=(5, 5, 1), box=(-4, 4, -4, 4, -1, 2))
    assert uneven.fractions.mean() == pytest.approx(56 / 192, rel=0.005)


@pytest.mark.parametrize("seed", range(3))
def test_a_box_cuts_its_cell_from_a_mesh(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(mesh, "LEAST_SAMPLES", 1)
    rng = np.random.default_rng(seed)
    ring = trimesh.creation.torus(1, 0.6, 12, 7)
    path = saved(
        ring.apply_transform(trimesh.transformations.random_rotation_matrix(rng.random(3))),
        tmp_path / "a.stl",
    )
    whole = voxelize(path, grid=12, box=(-2, 2) * 3)
    assert whole.fractions.mean() * 4**3 == pytest.approx(ring.volume, rel=1e-5)
    ends = np.column_stack([rng.integers(3, 6, 3), rng.integers(7, 10, 3)])
    part = voxelize(path, grid=np.ptp(ends, axis=1), box=ends / 3 - 2)
    np.testing.assert_allclose(
        part.fractions, whole.fractions[tuple(slice(*pair) for pair in ends)], atol=1e-6
    )


@pytest.mark.parametrize(
    ("box", "cause"),
    [
        ((0, 1), "six numbers"),
        ((0, 1, 0, 1, 1, 0), "must rise"),
        ((1, 2) * 3, "spans -0.5 0.5"),
        ((0, 1e-3) * 3, "1/100"),
    ],
)
def test_a_wrong_box_names_its_cause(box, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        voxelize(saved(trimesh.creation.box(), tmp_path / "cube.stl"), box=box)


def test_one_shell_that_is_inside_out_is_refused(tmp_path):
    bars = [trimesh.creation.box(size) for size in [(8, 2, 2), (2, 6, 2)]]
    bars[1].invert()
    with pytest.raises(InputError, match=r"cross\.stl has a shell that is inside out"):
        _ = voxelize(saved(trimesh.util.concatenate(bars), tmp_path / "cross.stl"), grid=8).fractions


def test_a_mesh_without_an_inside_is_named(tmp_path):
    box = trimesh.creation.box()
    path = tmp_path / "box.stl"
    saved(trimesh.Trimesh(box.vertices, box.faces[1:]), path)
    with pytest.raises(InputError, match=r"box\.stl is an open mesh: 3 edges"):
        voxelize(path)
    saved(trimesh.Trimesh(box.vertices, [box.faces[0][::-1], *box.faces[1:]]), path)
    with pytest.raises(InputError, match="face the wrong way: 3 edges"):
        voxelize(path)


@pytest.mark.parametrize("kind", ["stl", "stl_ascii"])
@pytest.mark.parametrize("share", [0, 0.05, 0.6])
def test_a_mesh_that_is_cut_short_is_refused(kind, share, tmp_path):
    path = saved(trimesh.creation.icosphere(1), tmp_path / "ball.stl", kind)
    whole = path.read_bytes()
    path.write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(InputError, match=r"ball\.stl .*cut short"):
        voxelize(path)


@pytest.mark.parametrize(
    ("geometry", "options", "cause"),
    [
        ("gyroid", {}, "needs a volume"),
        ("Schwarz P", {"volume": 30}, "volume must be a positive number below 1"),
        ("gyroid", {"volume": 0.3, "grid": (8, 8)}, "one number or 3"),
        ("gyroid", {"volume": 0.3, "grid": 8.5}, "grid must be a whole number"),
        ("gyroid", {"volume": 0.3, "grid": 100_000}, "GiB"),
        ("gyroid", {"volume": 0.3, "box": (0, 1) * 3}, "box is for meshes"),
        (np.eye(3), {}, "^this ndarray is no .stl"),
        ("giroid", {"volume": 0.3}, "none of gyroid, diamond"),
        ("absent.stl", {}, "cannot read absent.stl: No such file"),
        ("absent.stl", {"volume": 0.3}, "volume is for named lattices"),
    ],
)
def test_wrong_geometry_names_its_cause(geometry, options, cause):
    with pytest.raises(InputError, match=cause):
        voxelize(geometry, **options)
