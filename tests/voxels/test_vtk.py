"""Our .vti files against VTK itself, which is what ParaView opens them with."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner
from vtkmodules.util.numpy_support import numpy_to_vtk, vtk_to_numpy
from vtkmodules.vtkCommonDataModel import vtkImageData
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


def save_with_vtk(path, labels, *settings, on_points=False):
    """VTK numbers the points and cells itself. `settings` are methods of its writer."""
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
        save_with_vtk(tmp_path / "a.vti", labels, *settings, on_points=on_points)
        image = read_image(tmp_path / "a.vti")
        np.testing.assert_array_equal(image.labels, labels)
        assert tuple(image.spacing) == SPACING[: len(shape)]


def test_a_compressor_that_we_lack_is_named(tmp_path):
    save_with_vtk(tmp_path / "a.vti", np.ones((3, 3), "u1"), "SetCompressorTypeToLZ4")
    with pytest.raises(InputError, match=r"LZ4.*zlib"):
        read_image(tmp_path / "a.vti")
