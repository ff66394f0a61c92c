"""Our .vti files, and the reading of .vti and .vtk, against VTK itself."""

import json
import sys

import numpy as np
import pytest
from typer.testing import CliRunner
from vtkmodules.util.numpy_support import numpy_to_vtk, vtk_to_numpy
from vtkmodules.vtkCommonDataModel import vtkImageData
from vtkmodules.vtkIOLegacy import vtkDataSetWriter
from vtkmodules.vtkIOXML import vtkXMLImageDataReader, vtkXMLImageDataWriter

from cellsmith import InputError, homogenize
from cellsmith.cli import app
from cellsmith.voxels.files.images import read_image
from cellsmith.voxels.files.vti import write_vti

SPACING = (0.5, 2.0, 1.25)
PHASES = {0: "void", 1: "E=1,nu=0.3", 2: "E=5,nu=0.1"}


def opened(path):
    reader = vtkXMLImageDataReader()
    reader.SetFileName(str(path))
    reader.Update()
    return reader.GetOutput()


def by_position(image, name, shape):
    """Each cell's value, at the voxel where VTK puts that cell in space."""
    values = vtk_to_numpy(image.GetCellData().GetArray(name))
    assert len(values) == np.prod(shape)
    found = np.zeros(shape, values.dtype)
    for number, value in enumerate(values):
        corner = np.array(image.GetCell(number).GetBounds()[::2])
        voxel = np.rint(corner / SPACING).astype(int)
        found[tuple(voxel[: len(shape)])] = value
    return found


@pytest.mark.parametrize("shape", [(5, 3, 4), (7, 4)])
def test_vtk_opens_the_local_fields_of_the_command(shape, tmp_path):
    labels = np.random.default_rng(0).choice(3, shape, p=[0.1, 0.5, 0.4])
    spacing = SPACING[: len(shape)]
    np.save(tmp_path / "cell.npy", labels)
    options = [f"--phase={label}:{material}" for label, material in PHASES.items()]
    options += ["--spacing", *spacing, "--load", "xy", "--device", "cpu", "--fields", tmp_path / "f.vti"]
    words = ["homogenize", tmp_path / "cell.npy", *options]
    assert CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).exit_code == 0

    image = opened(tmp_path / "f.vti")
    expected = homogenize(labels, PHASES, spacing=spacing, load="xy", device="cpu")
    assert image.GetSpacing()[: len(shape)] == spacing
    assert image.GetDataDimension() == len(shape)
    np.testing.assert_array_equal(by_position(image, "label", shape), labels)
    for name, field in expected.fields.items():
        for position, component in enumerate(expected.physics.names):
            np.testing.assert_array_equal(
                by_position(image, f"{name}_{component}", shape), field[..., position]
            )
    summary = json.loads(image.GetFieldData().GetAbstractArray("cellsmith").GetValue(0))
    assert summary["stiffness"] == expected.stiffness.tolist()


def test_vtk_reads_every_type_that_we_write_and_any_text(tmp_path):
    values = np.random.default_rng(0).integers(100, size=(3, 4, 2))
    kinds = ["?", "i1", "u1", "i2", ">u2", "i4", "u4", "i8", "u8", ">f4", "f8"]
    arrays = {f'<"{kind}" & Ø': values.astype(kind) for kind in kinds}
    write_vti(tmp_path / "a.vti", arrays, SPACING, about="Ø </Array>")
    image = opened(tmp_path / "a.vti")
    for name, array in arrays.items():
        np.testing.assert_array_equal(by_position(image, name, values.shape), array)
    assert image.GetFieldData().GetAbstractArray("cellsmith").GetValue(0) == "Ø </Array>"


def vtk_image(labels, on_points=False):
    """VTK numbers the points and cells itself."""
    image = vtkImageData()
    points = [count if on_points else count + 1 for count in labels.shape]
    image.SetDimensions(*points, *[1] * (3 - labels.ndim))
    image.SetSpacing(SPACING)
    number_of = image.ComputePointId if on_points else image.ComputeCellId
    values = np.zeros(labels.size, labels.dtype)
    for voxel, label in np.ndenumerate(labels):
        values[number_of([*voxel, 0][:3])] = label
    array = numpy_to_vtk(values, deep=True)
    array.SetName("phase")
    data = image.GetPointData() if on_points else image.GetCellData()
    data.AddArray(array)
    return image


def save_xml(path, image, *settings):
    """`settings` are methods of the writer."""
    writer = vtkXMLImageDataWriter()
    writer.SetFileName(str(path))
    writer.SetInputData(image)
    writer.SetBlockSize(64)  # several blocks
    for setting in settings:
        getattr(writer, setting)()
    assert writer.Write() == 1


@pytest.mark.parametrize("words", [[], ["SetHeaderTypeToUInt64", "SetByteOrderToBigEndian"]])
@pytest.mark.parametrize("compressor", ["None", "ZLib", "LZMA"])
@pytest.mark.parametrize(
    "mode", ["SetDataModeToAscii", "SetDataModeToBinary", "EncodeAppendedDataOn", "EncodeAppendedDataOff"]
)
def test_we_read_what_vtk_writes(mode, compressor, words, tmp_path):
    for shape, kind, on_points in [((5, 3, 7), "u1", False), ((4, 6, 3), "i4", True), ((9, 5), "f4", False)]:
        labels = np.random.default_rng(0).integers(200, size=shape).astype(kind)
        settings = [mode, f"SetCompressorTypeTo{compressor}", *words]
        save_xml(tmp_path / "a.vti", vtk_image(labels, on_points), *settings)
        image = read_image(tmp_path / "a.vti")
        np.testing.assert_array_equal(image.labels, labels)
        assert tuple(image.spacing) == SPACING[: len(shape)]
        assert image.axes == "zyx"[-len(shape) :]


def test_a_compressor_that_we_lack_is_named(tmp_path):
    save_xml(tmp_path / "a.vti", vtk_image(np.ones((3, 3), "u1")), "SetCompressorTypeToLZ4")
    with pytest.raises(InputError, match=r"LZ4.*zlib"):
        read_image(tmp_path / "a.vti")


def save_legacy(path, data, *settings):
    writer = vtkDataSetWriter()
    writer.SetFileName(str(path))
    writer.SetInputData(data)
    for setting in settings:
        getattr(writer, setting)()
    assert writer.Write() == 1
    return path


@pytest.mark.parametrize("mode", ["SetFileTypeToASCII", "SetFileTypeToBinary"])
@pytest.mark.parametrize("as_scalars", [False, True])
def test_we_read_the_legacy_format_unless_it_is_cut_short(mode, as_scalars, tmp_path, capfd):
    for shape, kind, on_points in [((5, 3, 7), "u1", True), ((4, 6, 3), "i4", False), ((9, 5), "f4", False)]:
        labels = np.random.default_rng(0).integers(256, size=shape).astype(kind)
        image = vtk_image(labels, on_points)
        if as_scalars:  # bytes are then stored as colours
            (image.GetPointData() if on_points else image.GetCellData()).SetActiveScalars("phase")
        found = read_image(path := save_legacy(tmp_path / "a.vtk", image, mode))
        np.testing.assert_array_equal(found.labels, labels)
        assert tuple(found.spacing) == SPACING[: len(shape)]
        path.write_bytes(path.read_bytes()[:-20])
        with pytest.raises(InputError, match="cut short"):
            read_image(path)
    assert not capfd.readouterr().err


def test_a_rectilinear_grid_must_be_even_and_a_mesh_is_refused(tmp_path):
    def save(along_x):
        planes = {"X": along_x, "Y": "0 2", "Z": "0 1.25"}
        lines = [
            "# vtk DataFile Version 3.0",
            "grains",
            "ASCII",
            "DATASET RECTILINEAR_GRID",
            "DIMENSIONS 3 2 2",
        ]
        lines += [f"{axis}_COORDINATES {len(text.split())} float\n{text}" for axis, text in planes.items()]
        path.write_text("\n".join([*lines, "CELL_DATA 2", "SCALARS a int", "LOOKUP_TABLE default", "4 7\n"]))
        return path

    path = tmp_path / "a.vtk"
    image = read_image(save("1 0.5 0"))
    assert image.labels.ravel().tolist() == [7, 4] and tuple(image.spacing) == SPACING
    with pytest.raises(InputError, match="along x are not evenly spaced"):
        read_image(save("0 1 3"))
    path.write_text("# vtk DataFile Version 3.0\n\nASCII\nDATASET POLYDATA\nPOINTS 1 float\n0 0 0\n")
    with pytest.raises(InputError, match="a mesh"):
        read_image(path)


def test_the_legacy_format_names_its_extra(tmp_path, monkeypatch):
    path = save_legacy(tmp_path / "a.vtk", vtk_image(np.ones((3, 3), "u1")))
    monkeypatch.setitem(sys.modules, "vtkmodules.vtkIOLegacy", None)
    with pytest.raises(InputError, match=r"cellsmith\[vtk\]"):
        read_image(path)


def test_voxels_lie_where_the_directions_of_vtk_put_them(tmp_path):
    labels = np.arange(60, dtype="i4").reshape(3, 4, 5)
    image = vtk_image(labels)
    image.SetDirectionMatrix(0, 0, 1, -1, 0, 0, 0, 1, 0)
    corners = np.array([image.GetCell(number).GetBounds()[::2] for number in range(labels.size)])
    in_space = labels.ravel("F")[np.lexsort(corners.T[::-1])].reshape(5, 3, 4)
    save_xml(tmp_path / "a.vti", image)
    found = read_image(tmp_path / "a.vti")
    np.testing.assert_array_equal(found.labels, in_space)
    assert found.spacing == [1.25, 0.5, 2]
