"""VTK's images: XML (.vti), and the legacy format (.vtk), which VTK itself reads."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cellsmith.core.errors import InputError
from cellsmith.voxels.files.images.arrays import pick
from cellsmith.voxels.files.images.placing import directed, even_step
from cellsmith.voxels.files.images.source import OpenImage, backward
from cellsmith.voxels.files.vti import VtiFile, VtkGrid

if TYPE_CHECKING:
    from vtkmodules.vtkCommonDataModel import vtkDataSet

USUAL_ARRAYS = ("material", "FeatureIds")  # DAMASK's and DREAM.3D's, which they save beside other fields


def _as_stored(shape: tuple[int, ...], read: Callable[[], np.ndarray], grid: VtkGrid) -> OpenImage:
    """From an array along the grid's axes, of which the first changes fastest in the file."""
    return directed(OpenImage(shape[::-1], backward(shape), lambda: read().T), grid.steps[::-1])


@contextmanager
def open_vti(path: Path, variable: str | None) -> Iterator[OpenImage]:
    file = VtiFile(path)
    name = pick(file.shapes, variable, USUAL_ARRAYS)
    yield _as_stored(file.shapes[name], lambda: file.read(name), file.grid)


def _read_legacy(path: Path) -> "vtkDataSet":
    """VTK raises nothing. It reports damage to a window, and returns what it has, or zeros."""
    try:
        from vtkmodules.util.numpy_support import numpy_to_vtk
        from vtkmodules.vtkCommonCore import VTK_CHAR, vtkLogger, vtkOutputWindow, vtkStringOutputWindow
        from vtkmodules.vtkIOLegacy import vtkDataSetReader
    except ImportError:
        raise InputError("legacy .vtk needs `pip install 'cellsmith[vtk]'`; or save it as .vti") from None
    content = path.read_bytes() + b"\n"  # without which it does not notice that decimals are missing
    reader = vtkDataSetReader()
    reader.ReadFromInputStringOn()
    reader.SetInputArray(numpy_to_vtk(np.frombuffer(content, np.int8), array_type=VTK_CHAR))
    reader.ReadAllScalarsOn()
    reader.ReadAllColorScalarsOn()
    reader.ReadAllFieldsOn()
    usual_window = vtkOutputWindow.GetInstance()
    usual_verbosity = vtkLogger.GetCurrentVerbosityCutoff()
    complaints = vtkStringOutputWindow()
    vtkOutputWindow.SetInstance(complaints)
    vtkLogger.SetStderrVerbosity(vtkLogger.VERBOSITY_OFF)
    try:
        reader.Update()
    finally:
        vtkOutputWindow.SetInstance(usual_window)
        vtkLogger.SetStderrVerbosity(usual_verbosity)
    if complaints.GetOutput():
        first = complaints.GetOutput().splitlines()[1]  # after the place in VTK's source
        cause = first.rpartition("): ")[2].partition("for file:")[0].strip()
        raise InputError(f"it is damaged or cut short ({cause})")
    return reader.GetOutput()


def _legacy_grid(data: "vtkDataSet") -> VtkGrid:
    from vtkmodules.vtkCommonDataModel import vtkImageData, vtkRectilinearGrid

    if isinstance(data, vtkImageData):
        return VtkGrid.of(data.GetExtent(), data.GetSpacing(), data.GetDirectionMatrix().GetData())
    if not isinstance(data, vtkRectilinearGrid):
        raise InputError("it holds a mesh; save an image, as STRUCTURED_POINTS or RECTILINEAR_GRID")
    planes = [data.GetXCoordinates(), data.GetYCoordinates(), data.GetZCoordinates()]
    steps = [
        even_step(np.asarray(coordinates), axis) for coordinates, axis in zip(planes, "xyz", strict=True)
    ]
    return VtkGrid.of(data.GetExtent(), steps)


@contextmanager
def open_legacy_vtk(path: Path, variable: str | None) -> Iterator[OpenImage]:
    data = _read_legacy(path)
    from vtkmodules.util.numpy_support import vtk_to_numpy

    grid = _legacy_grid(data)
    arrays = {}
    for section, shape in ((data.GetPointData(), grid.points), (data.GetCellData(), grid.cells)):
        for array in map(section.GetArray, range(section.GetNumberOfArrays())):
            if array is not None and array.GetNumberOfComponents() == 1:
                arrays[array.GetName()] = vtk_to_numpy(array).reshape(shape, order="F")
    labels = arrays[pick({name: array.shape for name, array in arrays.items()}, variable, USUAL_ARRAYS)]
    yield _as_stored(labels.shape, lambda: labels.copy("K"), grid)
