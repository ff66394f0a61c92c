"""Images and lattices are exported too, and the files are read back by trimesh, lib3mf and resvg."""

import io
import json
import zipfile
from xml.etree import ElementTree

import lib3mf
import numpy as np
import pytest
import resvg_py
import tifffile
import trimesh
from PIL import Image
from scipy import ndimage
from support.meshes import closed_mesh
from typer.testing import CliRunner

from cellsmith import InputError, export, read_image, voxelize
from cellsmith.cli import app
from cellsmith.topology.surfaces import smooth

BALL = np.linalg.norm(np.indices((20, 20, 20)).T - (9.3, 9.6, 9.9), axis=-1) < 7
WEDGE = np.tril(np.ones((12, 12), np.uint8))  # where y <= x


def noise(seed, shape, width):
    return ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), width) > 0


@pytest.mark.parametrize("most_fine_faces", [smooth.MOST_FINE_FACES, 0])
def test_a_ball_of_voxels_becomes_a_ball(most_fine_faces, tmp_path, monkeypatch):
    monkeypatch.setattr(smooth, "MOST_FINE_FACES", most_fine_faces)
    facts = export(BALL, tmp_path / "ball.stl", spacing=0.5)
    mesh = closed_mesh(tmp_path / "ball.stl")
    assert facts["smooth"] and mesh.volume == pytest.approx(BALL.sum() / 8, rel=2e-3)
    assert mesh.area == pytest.approx(4 * np.pi * 3.5**2, rel=0.02)  # the staircase has half as much again
    np.testing.assert_allclose(mesh.center_mass, (5.2, 5.05, 4.9), atol=0.03)


def test_flat_faces_keep_their_edges(tmp_path):
    labels = np.zeros((9, 8, 7), int)
    labels[2:6, 1:4, 3:5] = 255
    assert not export(labels, tmp_path / "box.stl", spacing=(1, 2, 3))["smooth"]
    mesh = closed_mesh(tmp_path / "box.stl")
    assert mesh.bounds.tolist() == [[2, 2, 9], [6, 8, 15]] and mesh.volume == pytest.approx(4 * 6 * 6)


@pytest.mark.parametrize("boundary", ["periodic", "mirror"])
@pytest.mark.parametrize(
    ("shape", "width"), [((9, 8, 7), 0), ((12, 9, 10), 1.5), ((14, 11), 0), ((9, 8, 1), 1)]
)
def test_any_image_gives_a_manifold(shape, width, boundary, tmp_path):
    solid = noise(len(shape) + int(width), shape, width)
    counts = (3, 2, 2)[: solid.ndim]
    for voxels in (False, True):
        facts = export(solid, tmp_path / f"{voxels}.stl", tile=counts, boundary=boundary, voxels=voxels)
        mesh = closed_mesh(tmp_path / f"{voxels}.stl")
        assert mesh.volume == pytest.approx(facts["volume"] * np.prod(facts["extent"]), rel=1e-5)
        assert facts["volume"] == pytest.approx(solid.mean(), rel=4e-3 if voxels else 0.02)


@pytest.mark.parametrize("shape", [(4, 6), (4, 4, 2)])
def test_a_checkerboard_is_not_filled_in(shape, tmp_path):
    solid = np.indices(shape).sum(0) % 2
    facts = export(solid, tmp_path / "c.stl")
    mesh = closed_mesh(tmp_path / "c.stl")
    assert mesh.body_count == facts["pieces"] == solid.sum() and "not joined" in " ".join(facts["notes"])
    assert mesh.volume == pytest.approx(np.prod(facts["extent"]) / 2, rel=5e-3)


def test_a_scan_is_tiled_with_its_reflections(tmp_path):
    scan = noise(0, (24, 24, 24), 2)
    facts = export(scan, tmp_path / "scan.stl", tile=(2, 1, 1))
    assert "mirrored" in facts["notes"][1]
    assert closed_mesh(tmp_path / "scan.stl").center_mass[0] == pytest.approx(24, abs=1e-3)
    export(scan, tmp_path / "scan.npy", tile=(2, 1, 1))
    assert (np.load(tmp_path / "scan.npy") == np.concatenate([scan, scan[::-1]])).all()


def test_one_piece_keeps_the_largest_with_its_cavity(tmp_path):
    radii = np.linalg.norm(np.indices((24, 18, 18)).T - (9, 8.5, 8.5), axis=-1).T
    solid = (radii > 3) & (radii < 7)
    solid[20:23, 2:5, 2:5] = True
    assert export(solid, tmp_path / "all.stl")["pieces"] == 2
    export(solid, tmp_path / "one.stl", one_piece=True)
    mesh = closed_mesh(tmp_path / "one.stl")
    assert mesh.body_count == 2 and mesh.volume == pytest.approx(solid.sum() - 27, rel=0.01)


def test_the_command_takes_labels_and_the_files_spacing(tmp_path):
    pages = np.zeros((6, 4, 8), "uint8")  # [z, y, x]
    pages[1:3], pages[3] = 85, 170
    tifffile.imwrite(
        tmp_path / "s.tif", pages, imagej=True, metadata={"axes": "ZYX", "unit": "um", "spacing": 2}
    )
    call = ["export", f"{tmp_path}/s.tif", "--solid", "85", "170", "--json", "-o", f"{tmp_path}/s.stl"]
    facts = json.loads(CliRunner().invoke(app, call, catch_exceptions=False).stdout)
    assert facts["extent"] == [8, 4, 12] and facts["volume"] == pytest.approx(0.5)
    assert closed_mesh(tmp_path / "s.stl").bounds.tolist() == [[0, 0, 2], [8, 4, 8]]
    export(tmp_path / "s.tif", tmp_path / "s.vti", solid=170, size=4)
    image = read_image(tmp_path / "s.vti")
    assert (image.labels == (pages.T == 170)).all() and list(image.spacing) == [0.5, 0.5, 1]


@pytest.mark.parametrize(("name", "volume"), [("gyroid", 0.3), ("bcc", 0.15)])
def test_a_lattice_is_the_one_that_is_homogenized(name, volume, tmp_path):
    facts = export(name, tmp_path / "cell.stl", volume=volume, grid=32, size=5)
    assert facts["extent"] == [5, 5, 5]
    assert closed_mesh(tmp_path / "cell.stl").volume == pytest.approx(125 * volume, rel=5e-3)
    fractions = voxelize(tmp_path / "cell.stl", grid=16).fractions
    assert abs(fractions - voxelize(name, volume=volume, grid=16).fractions).max() < 0.02


def test_a_3mf_is_the_same_mesh_and_its_name_stays_text(tmp_path):
    name = '<a b="c">&amp;\'\N{GREEK SMALL LETTER NU}'
    np.save(tmp_path / f"{name}\x01.npy", WEDGE)
    for suffix in ("3mf", "stl", "svg"):
        export(tmp_path / f"{name}\x01.npy", tmp_path / f"w.{suffix}", tile=(2, 3), size=0.7)
    wrapper = lib3mf.get_wrapper()
    model = wrapper.CreateModel()
    reader = model.QueryReader("3mf")
    reader.SetStrictModeActive(True)
    reader.ReadFromFile(str(tmp_path / "w.3mf"))
    objects = model.GetMeshObjects()
    assert objects.MoveNext() and not reader.GetWarningCount()
    found = objects.GetCurrentMeshObject()
    assert found.IsManifoldAndOriented() and model.GetUnit() == lib3mf.ModelUnit.MilliMeter
    vertices = np.array([list(vertex.Coordinates) for vertex in found.GetVertices()])
    triangles = np.array([list(triangle.Indices) for triangle in found.GetTriangleIndices()])
    np.testing.assert_allclose(vertices[triangles], trimesh.load(tmp_path / "w.stl").triangles, rtol=2e-7)
    texts = [zipfile.ZipFile(tmp_path / "w.3mf").read("3D/3dmodel.model"), (tmp_path / "w.svg").read_bytes()]
    titles = [found.GetName(), *(ElementTree.fromstring(text)[0].text for text in texts)]
    assert titles == [f"{name}\N{REPLACEMENT CHARACTER}"] * 3


@pytest.mark.parametrize("voxels", [False, True])
def test_an_svg_has_true_lengths_and_y_upwards(voxels, tmp_path):
    solid = noise(1, (32, 24), 3)
    facts = export(solid, tmp_path / "c.svg", size=25.4, tile=(2, 1), boundary="periodic", voxels=voxels)
    drawn = resvg_py.svg_to_bytes(svg_path=str(tmp_path / "c.svg"), dpi=160)
    ink = np.array(Image.open(io.BytesIO(bytes(drawn))))[::-1, :, 3].T / 255
    assert ink.shape == (320, 120) and ink.mean() == pytest.approx(facts["volume"], abs=2e-3)
    assert np.mean((ink[2::5, 2::5] > 0.5) == np.tile(solid, (2, 1))) > 0.99


@pytest.mark.parametrize("axes", [None, "-yx"])
def test_a_picture_is_drawn_the_way_up_that_it_was(axes, tmp_path):
    Image.fromarray(255 * WEDGE).save(tmp_path / "wedge.png")  # its lower left half
    for name in ("c.svg", "c.png"):
        export(tmp_path / "wedge.png", tmp_path / name, axes=axes)
    drawn = resvg_py.svg_to_bytes(svg_path=str(tmp_path / "c.svg"), dpi=96, background="white")
    for source in (io.BytesIO(bytes(drawn)), tmp_path / "c.png"):
        ink = np.array(Image.open(source).convert("L")) < 128
        assert np.tril(ink).sum() > 0.8 * ink.sum() > 0


def test_a_picture_shows_the_shape(tmp_path):
    export(BALL, tmp_path / "ball.png")
    picture = np.array(Image.open(tmp_path / "ball.png").convert("L"))
    disc = picture < 250
    width = np.ptp(np.flatnonzero(disc.any(0)))
    assert disc.sum() == pytest.approx(np.pi * width**2 / 4, rel=0.03) and np.ptp(picture[disc]) > 60


@pytest.mark.parametrize(
    ("cell", "name", "options", "cause"),
    [
        (np.arange(16).reshape(4, 4) % 3, "c.stl", {}, "labels 0, 1, 2; say which are solid"),
        (WEDGE, "c.stl", {"solid": [1, 7]}, "label 7 is not in the image, which has 0, 1"),
        (WEDGE, "c.stl", {"solid": []}, "names no label"),
        (WEDGE / 2, "c.stl", {}, "not labels"),
        (0 * WEDGE, "c.stl", {}, "no solid"),
        (WEDGE, "c.stl", {"tile": (3000, 1)}, "single precision"),
        (WEDGE, "c.stl", {"axes": "yx"}, "axes is for an image's file, and this is an array"),
        (WEDGE, "c.svg", {"thickness": 1}, "thickness is an option of .stl, .3mf, and not of .svg"),
        (BALL, "c.svg", {}, "holds a 2D cell"),
        ("gyroid", "c.stl", {}, "needs a volume"),
        ("gyroid", "c.stl", {"volume": 0.1, "grid": 16}, "would leave holes"),
        ("gyroid", "c.stl", {"volume": 0.001}, "too thin to export"),
        ("gyroid", "c.stl", {"volume": 0.3, "solid": 1}, "solid is for an image"),
        ("missing.tif", "c.stl", {}, "missing.tif does not exist"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_export_writes_nothing(cell, name, options, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        export(cell, tmp_path / name, **options)
    assert not list(tmp_path.iterdir())
