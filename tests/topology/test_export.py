"""Exports, read back by trimesh, VTK, lib3mf, resvg and Pillow."""

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from support import ROOT
from support.meshes import closed_mesh

from cellsmith import Design, InputError, design, export, homogenize
from cellsmith.voxels.files.images import read_image

SAMPLE = ROOT / "tests" / "samples" / "design-1.nc"


@pytest.fixture(scope="module")
def cell():
    return design((20, 24, 16), target="K=0.2,G=0.12", spacing=0.25, tolerance=0.05)


def revoxelized(mesh, shape):
    """Add up the signed crossings of rays along z, which pass beside the voxels' centres."""
    corners = mesh.triangles / mesh.extents * shape
    rays = np.argwhere(np.ones(shape[:2])) + np.array([0.5013, 0.5029])
    crossings = np.zeros((len(rays), shape[2] + 1), int)
    for triangle, normal in zip(corners, mesh.face_normals[:, 2], strict=True):
        if abs(normal) > 0.5:
            sides, offsets = np.roll(triangle, -1, 0) - triangle, rays[:, None] - triangle[:, :2]
            turns = sides[:, 0] * offsets[..., 1] - sides[:, 1] * offsets[..., 0]
            crossings[(turns * normal > 0).all(1), round(triangle[0, 2])] -= round(normal)
    return crossings.cumsum(1)[:, :-1].reshape(shape)


def test_the_stl_is_the_cell_that_was_solved(cell, tmp_path):
    export(cell, tmp_path / "cell.stl")
    mesh = closed_mesh(tmp_path / "cell.stl")
    np.testing.assert_allclose(mesh.bounds, [[0, 0, 0], [5, 6, 4]])
    voxels = revoxelized(mesh, cell.solid.shape)
    assert (voxels == cell.solid).all()
    again = homogenize(voxels, {0: "void", 1: cell.settings.solid})
    np.testing.assert_allclose(again.stiffness, cell.stiffness, atol=1e-5)


def test_tiles_are_joined_capped_and_sized(cell, tmp_path):
    facts = export(cell, tmp_path / "block.stl", tile=(3, 2, 1), size=10)
    mesh = closed_mesh(tmp_path / "block.stl")
    np.testing.assert_allclose([mesh.extents, facts["extent"]], [[30, 24, 8]] * 2)
    assert mesh.volume == pytest.approx(cell.volume * 30 * 24 * 8) and len(mesh.faces) == facts["triangles"]


def test_a_2d_cell_is_extruded_in_one_piece(tmp_path):
    stored = Design.load(SAMPLE)
    export(SAMPLE, tmp_path / "sheet.stl", tile=(2, 3), thickness=1.5, one_piece=True)
    mesh, labels = closed_mesh(tmp_path / "sheet.stl"), ndimage.label(np.tile(stored.solid, (2, 3)))[0]
    voxel = np.prod(stored.settings.spacing) * 1.5
    assert mesh.body_count == 1 and mesh.volume == pytest.approx(
        np.bincount(labels[labels > 0]).max() * voxel
    )


def test_arrays_and_reports(cell, tmp_path):
    for name in ("c.npy", "c.vti", "c.png"):
        export(cell, tmp_path / name, tile=(2, 1, 1))
    tiled = np.tile(cell.solid, (2, 1, 1))
    image = read_image(tmp_path / "c.vti", variable="solid")
    assert (np.load(tmp_path / "c.npy") == tiled).all() and (image.labels == tiled).all()
    assert list(image.spacing) == [0.25] * 3
    export(SAMPLE, tmp_path / "flat.png")
    for name in ("c.png", "flat.png"):
        panels = np.array_split(np.array(Image.open(tmp_path / name).convert("L"))[60:], 3, axis=1)
        assert all((panel < 200).mean() > 0.005 for panel in panels)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("c.obj", {}, "must end in"),
        ("c.stl", {"tile": (2, 2, 2)}, "tiled by 2 whole numbers"),
        ("c.stl", {"tile": (0, 1)}, "from 1 up"),
        ("c.stl", {"tile": (10**5, 10**5)}, "the limit is"),
        ("c.stl", {"size": -1}, "size must be a number from"),
        ("c.npy", {"thickness": 1}, "option of .stl"),
        ("kept.stl", {}, "--overwrite"),
        ("c.stl", {"design": __file__}, "its kind is unknown"),
    ],
)
def test_a_wrong_export_writes_nothing(name, options, cause, tmp_path):
    (kept := tmp_path / "kept.stl").write_text("mine")
    with pytest.raises(InputError, match=cause):
        export(**{"design": SAMPLE, "path": tmp_path / name} | options)
    assert list(tmp_path.iterdir()) == [kept] and kept.read_text() == "mine"
