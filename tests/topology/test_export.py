"""Exported designs, read back by trimesh, VTK and Pillow."""

import os
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from support import ROOT
from support.meshes import closed_mesh
from vtkmodules.vtkFiltersCore import vtkFeatureEdges
from vtkmodules.vtkIOGeometry import vtkSTLReader

from cellsmith import Design, InputError, design, export, homogenize, read_image, voxelize
from cellsmith.topology.files.plates import in_plane_stress
from cellsmith.topology.measures import mode_error
from cellsmith.voxels.geometry.level_set import LevelSet
from cellsmith.voxels.geometry.levels import block_means
from cellsmith.voxels.geometry.mesh import Mesh

SAMPLE = ROOT / "tests" / "samples" / "design-1.nc"


@pytest.fixture(scope="module")
def cell():
    """In 3D, with members of two voxels and more."""
    stored = with_part(waves(0, (20, 24, 16), 2), (0.25,) * 3)
    return replace(stored, density=stored.solid.astype(float))


def with_part(values, spacing=None):
    """A design that holds this level set."""
    stored = Design.load(SAMPLE)
    part = LevelSet(values, spacing or (1.0,) * values.ndim)
    settings = replace(stored.settings, grid=values.shape, spacing=part.spacing, target=None, plane="stress")
    tensor = settings.solid_tensor
    return replace(stored, part=part, solid=part.solid, volume=part.volume, tensor=tensor, settings=settings)


def waves(seed, shape, width):
    return ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), width, mode="wrap")


def test_a_designed_plate_is_on_target_when_it_is_made(tmp_path):
    plate = design((32, 32), target="K=0.1,G=0.05", plane="stress")
    assert plate.converged and not export(plate, tmp_path / "plate.stl", size=10, thickness=2)["notes"]
    fine, coarse = (
        homogenize({1: fractions}, {1: plate.settings.solid}, plane="stress", boundary="periodic").tensor
        for fractions in plate_fractions(tmp_path / "plate.stl", 10, 256)
    )
    assert mode_error(fine + (fine - coarse) / 3, plate.target) < 0.01


def plate_fractions(path, size, count):
    """On a grid of `count` squares an edge, and on one half as fine."""
    upright = closed_mesh(path).triangles[..., [0, 2, 1]]  # its caps then need not be cut up
    fine = Mesh("plate", upright, np.array([[0, size], [0, 1], [0, size]])).fractions((count, 1, count))[:, 0]
    return fine, block_means(fine, (count // 2,) * 2)


def test_the_stl_has_the_stiffness_of_the_part(cell, tmp_path):
    export(cell, tmp_path / "cell.stl")
    mesh = voxelize(tmp_path / "cell.stl", grid=cell.solid.shape, box=(0, 5, 0, 6, 0, 4))
    exported, part = (
        homogenize(shape, {1: cell.settings.solid}, boundary="periodic").tensor
        for shape in (mesh, cell.part.voxelized())
    )
    assert mode_error(exported, part) < 2e-3
    assert closed_mesh(tmp_path / "cell.stl").volume == pytest.approx(120 * cell.volume, rel=1e-3)


@pytest.mark.parametrize("centre", [(7, 7), (7.13, 6.8), (6.5, 6.5)])
def test_a_rod_two_voxels_thick_keeps_its_section(centre, tmp_path):
    x, y, _ = np.indices((14, 14, 4)) + 0.5
    export(with_part((x - centre[0]) ** 2 + (y - centre[1]) ** 2 - 1), tmp_path / "rod.stl")
    mesh = closed_mesh(tmp_path / "rod.stl")
    assert mesh.volume == pytest.approx(4 * np.pi, rel=1e-3)
    assert mesh.moment_inertia[2, 2] == pytest.approx(2 * np.pi, rel=2.5e-3)


def test_a_slit_between_the_voxels_corners_stays_open(tmp_path):
    x = np.indices((8, 4, 4))[0] + 0.5
    assert export(with_part(np.cos(np.pi * (x - 3.5) / 4) - 0.95), tmp_path / "slit.stl")["pieces"] == 2


@pytest.mark.parametrize(
    ("shape", "width", "tile"),
    [((7, 6, 5), 0, (2, 1, 2)), ((10, 8, 9), 1.5, (1, 3, 2)), ((14, 11), 0, (3, 2)), ((24, 18), 2, (40, 1))],
)
def test_any_level_set_gives_a_manifold_that_tiles(shape, width, tile, tmp_path):
    rough = with_part(waves(len(shape), shape, width), (0.3, 0.7, 0.2)[: len(shape)])
    facts = export(rough, tmp_path / "block.stl", tile=tile)
    mesh = closed_mesh(tmp_path / "block.stl")
    assert len(mesh.faces) == facts["triangles"]
    np.testing.assert_allclose(mesh.bounds, [[0, 0, 0], facts["extent"]], rtol=1e-6)
    assert mesh.volume == pytest.approx(rough.part.volume * np.prod(facts["extent"]), rel=2e-3)
    at_seam = np.isclose(mesh.triangles[..., 1], rough.part.lengths[1]).all(1)
    assert at_seam.any() == (tile[1] == 1)  # a wall there is the block's cap


def test_a_surface_through_the_nodes_stays_a_manifold_for_vtk(tmp_path):
    x, y, z = np.pi / 4 * (np.indices((8, 8, 8)) + 0.5)
    export(with_part(np.sin(x) * np.sin(y) + np.sin(z)), tmp_path / "c.stl", tile=(12, 1, 1), size=1e-3)
    reader = vtkSTLReader()
    reader.SetFileName(str(tmp_path / "c.stl"))
    faults = vtkFeatureEdges()
    faults.SetInputConnection(reader.GetOutputPort())
    faults.FeatureEdgesOff()  # which leaves the open and the non-manifold ones
    faults.Update()
    written = ((tmp_path / "c.stl").stat().st_size - 84) // 50
    assert reader.GetOutput().GetNumberOfCells() == written and not faults.GetOutput().GetNumberOfCells()


def test_opposite_faces_of_one_cell_match(tmp_path):
    export(with_part(waves(0, (9, 8, 10), 1)), tmp_path / "cell.stl")
    vertices = closed_mesh(tmp_path / "cell.stl").vertices
    for axis, length in enumerate((9, 8, 10)):
        low, high = (np.delete(vertices[vertices[:, axis] == end], axis, 1) for end in (0, length))
        assert len(low) and sorted(low.tolist()) == sorted(high.tolist())


def test_voxels_give_the_staircase(cell, tmp_path):
    facts = export(cell, tmp_path / "block.stl", tile=(3, 2, 1), size=10, voxels=True)
    mesh = closed_mesh(tmp_path / "block.stl")
    assert facts["extent"] == [30, 24, 8] and "smooth surface" in facts["notes"][0]
    assert (np.count_nonzero(mesh.face_normals, axis=1) == 1).all()
    assert mesh.volume == pytest.approx(cell.solid.mean() * 30 * 24 * 8, rel=2e-3)


def test_a_first_version_gives_the_voxels_that_it_held(tmp_path):
    stored = Design.load(SAMPLE)
    facts = export(SAMPLE, tmp_path / "sheet.stl", tile=(2, 3), thickness=1.5, one_piece=True)
    assert "a finer solve finds it softer" in facts["notes"][0]
    mesh = closed_mesh(tmp_path / "sheet.stl")
    labels = ndimage.label(np.tile(stored.solid, (2, 3)))[0]
    voxel = np.prod(stored.settings.spacing) * 1.5
    assert mesh.body_count == 1
    assert mesh.volume == pytest.approx(np.bincount(labels[labels > 0]).max() * voxel)


def test_a_cell_in_plane_strain_tells_what_it_does_as_a_plate(tmp_path):
    solid = Design.load(SAMPLE).solid
    phases = {0: "void", 1: "E=7,nu=0.4"}
    strain, stress = (homogenize(solid, phases, plane=plane) for plane in ("strain", "stress"))
    np.testing.assert_allclose(7 * in_plane_stress(strain.tensor / 7, 0.4), stress.tensor, atol=5e-3)
    stored = Design.load(SAMPLE)
    settings = replace(stored.settings, solid=strain.phases[1], plane="strain")
    _, note = export(replace(stored, tensor=strain.tensor, settings=settings), tmp_path / "c.svg")["notes"]
    bulk = float(note.partition("plate it has the mean K = ")[2].partition(",")[0])
    assert bulk == pytest.approx(stress.tensor[:2, :2].mean(), rel=3e-3)
    plate = replace(stored, settings=replace(settings, plane="stress"))
    assert "plate" not in " ".join(export(plate, tmp_path / "d.svg")["notes"])


def test_widths_are_given_at_the_size_that_is_written(tmp_path):
    stored = Design.load(SAMPLE.with_name("design-2.nc"))
    facts = export(stored, tmp_path / "c.stl", size=stored.settings.lengths[0] / 4, tile=3)
    assert (facts["feature"], facts["gap"]) == pytest.approx((stored.form.feature / 4, stored.form.gap / 4))
    assert "feature" not in export(stored, tmp_path / "d.stl", voxels=True)


def test_sealed_cavities_are_not_printed_unawares(cell, tmp_path):
    for cavities in ([], [12]):
        facts = export(replace(cell, cavities=cavities), tmp_path / "c.stl", voxels=True, overwrite=True)
        assert ("sealed cavities" in " ".join(facts["notes"])) == bool(cavities)


def test_a_files_name_need_not_be_utf_8(tmp_path):
    path = tmp_path / os.fsdecode(b"pi\xe8ce.nc")
    stored = Design.load(SAMPLE.with_name("design-2.nc"))
    stored.save(path)
    assert os.listdir(bytes(tmp_path)) == [b"pi\xe8ce.nc"] and (read_image(path).labels == stored.solid).all()
    assert export(path, tmp_path / "c.svg")["volume"] == pytest.approx(stored.volume, rel=1e-3)


def test_arrays_and_reports(cell, tmp_path):
    for name in ("c.npy", "c.vti", "c.png"):
        export(cell, tmp_path / name, tile=(2, 1, 1))
    tiled = np.tile(cell.solid, (2, 1, 1))
    image = read_image(tmp_path / "c.vti", variable="solid")
    assert (np.load(tmp_path / "c.npy") == tiled).all() and (image.labels == tiled).all()
    assert list(image.spacing) == [0.25] * 3
    assert ((read_image(tmp_path / "c.vti", variable="level_set").labels < 0) == tiled).all()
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
        ("c.stl", {"design": LevelSet(np.ones((4, 4)), (1, 1))}, "the whole design"),
    ],
)
def test_a_wrong_export_writes_nothing(name, options, cause, tmp_path):
    (kept := tmp_path / "kept.stl").write_text("mine")
    with pytest.raises(InputError, match=cause):
        export(**{"design": SAMPLE, "path": tmp_path / name} | options)
    assert list(tmp_path.iterdir()) == [kept] and kept.read_text() == "mine"
