"""The order of the axes and the spacing that a file states, and headers that must not be trusted."""

import gzip
import itertools
import json
import zlib

import h5py
import hdf5storage
import netCDF4
import nrrd
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps
from scipy.io import savemat
from support import data
from vtkmodules.util.numpy_support import numpy_to_vtk
from vtkmodules.vtkCommonDataModel import vtkImageData
from vtkmodules.vtkIOImage import vtkMetaImageWriter

from cellsmith import InputError, homogenize, read_image

CELL = np.random.default_rng(0).integers(200, size=(5, 6, 7), dtype="u1")
PAGES = np.ascontiguousarray(CELL.T)
SPACING = (0.5, 2.0, 1.25)
TURNS = list(itertools.product(itertools.permutations(range(3)), [(1, 1, 1), (-1, 1, -1), (1, -1, 1)]))


def assert_is_the_cell(image, spacing=SPACING):
    np.testing.assert_array_equal(image.labels, CELL)
    np.testing.assert_allclose(image.spacing, spacing, rtol=1e-6)


def as_stored(order, signs):
    """The cell with its axes in another order and sense, and the step in space along each of them."""
    steps = np.diag(SPACING)[list(order)] * np.array(signs)[:, None]
    return CELL.transpose(order)[tuple(slice(None, None, sign) for sign in signs)], steps


def metaimage(path, array, **entries):
    array.T.tofile(path.with_suffix(".raw"))
    header = {"NDims": array.ndim, "DimSize": array.shape, "ElementType": "MET_UCHAR"} | entries
    header.setdefault("ElementDataFile", path.with_suffix(".raw").name)
    path.write_text("".join(f"{name} = {' '.join(map(str, np.ravel(v)))}\n" for name, v in header.items()))
    return path


def hdf5(path, array, **attributes):
    with h5py.File(path, "w") as file:
        file.create_dataset("scan/ms", data=array).attrs.update(attributes)
    return path


def netcdf(path, array, coordinates, kind="NETCDF3_CLASSIC", **attributes):
    with netCDF4.Dataset(path, "w", format=kind) as file:
        file.setncatts(attributes)
        for (name, (values, unit)), size in zip(coordinates.items(), array.shape, strict=True):
            file.createDimension(name, size)
            if values is not None:
                file.createVariable(name, "f4", name)[:] = values
                file[name].units = unit
        stored = "u1" if kind == "NETCDF4" else "i1"
        file.createVariable("phase", stored, tuple(coordinates))[:] = array.view(stored)
        file["phase"]._Unsigned = "true"
    return path


@pytest.mark.parametrize("name", ["fans_zyx.h5", "layers.dream3d", "layers.mhd", "layers.nrrd"])
def test_layers_conduct_along_the_right_axes(name):
    image = read_image(data(f"faults/{name}"))
    found = homogenize(image.labels, image.phases(["0:k=1", "1:k=10"]), spacing=image.spacing)
    assert image.labels.shape == (8, 6, 4)
    np.testing.assert_allclose(found.tensor.diagonal(), [5.5, 5.5, 20 / 11], rtol=1e-5)


@pytest.mark.parametrize(("order", "signs"), TURNS)
def test_any_stored_order_and_sense_gives_the_same_cell(order, signs, tmp_path):
    array, steps = as_stored(order, signs)
    edges = np.linalg.norm(steps, axis=1)
    nrrd.write(str(tmp_path / "a.nrrd"), array, {"space": "LPS", "space directions": steps})
    metaimage(tmp_path / "a.mhd", array, ElementSpacing=edges, TransformMatrix=steps / edges[:, None])
    coordinates = {
        "xyz"[axis]: (3 + step.sum() * np.arange(size), "mm")
        for axis, step, size in zip(order, steps, array.shape, strict=True)
    }
    netcdf(tmp_path / "a.nc", array, coordinates)
    netcdf(tmp_path / "a.h5", array, coordinates, "NETCDF4")
    for name in ("a.nrrd", "a.mhd", "a.nc", "a.h5"):
        image = read_image(tmp_path / name)
        assert_is_the_cell(image)
        assert_is_the_cell(read_image(tmp_path / name, axes=image.axes))  # as the command prints them


def test_an_oblique_grid_needs_its_axes_named(tmp_path):
    turned = np.array([[0.6, 0.8, 0], [-0.8, 0.6, 0], [0, 0, 1]])
    path = metaimage(tmp_path / "a.mhd", CELL, ElementSpacing=SPACING, TransformMatrix=turned)
    with pytest.raises(InputError, match="--axes zyx"):
        read_image(path)
    assert_is_the_cell(read_image(path, axes="zyx"))
    metaimage(path, CELL, TransformMatrix=[[1, 0, 0], [0.6, 0.8, 0], [0, 0, 1]])
    with pytest.raises(InputError, match="not square"):
        read_image(path, axes="zyx")


def test_attributes_of_hdf5_give_the_order_and_spacing(tmp_path):
    path = tmp_path / "a.h5"
    for order in ("zyx", np.bytes_("ZYX"), [b"zyx"]):
        assert_is_the_cell(read_image(hdf5(path, PAGES, permute_order=order, spacing=SPACING)))
    assert_is_the_cell(read_image(hdf5(path, PAGES, element_size_um=SPACING[::-1]), variable="ms"))
    for named in ({"axes": "ZYX"}, {"axes": "z:y:x"}, {"_ARRAY_DIMENSIONS": ["z", "y", "x"]}):
        assert_is_the_cell(read_image(hdf5(path, PAGES, spacing=SPACING, **named)))
    tags = json.dumps({"axes": [{"key": key} for key in "yzxc"]})
    stored = CELL.transpose(1, 2, 0)[..., None]
    assert_is_the_cell(read_image(hdf5(path, stored, axistags=tags, spacing=SPACING)))
    with pytest.raises(InputError, match="permute_order is 'zzx'"):
        read_image(hdf5(path, PAGES, permute_order="zzx"))


@pytest.mark.parametrize("kind", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA", "NETCDF4"])
def test_every_netcdf_gives_its_spacing(kind, tmp_path):
    path = tmp_path / "a.nc"
    bare = dict.fromkeys("zyx", (None, ""))
    assert_is_the_cell(read_image(netcdf(path, PAGES, bare, kind, spacing=SPACING)))
    mixed = {"z": (np.arange(7) * 1250, "um"), "y": (np.arange(6) / 5, "cm"), "x": (np.arange(5) / 2, "mm")}
    assert_is_the_cell(read_image(netcdf(path, PAGES, mixed, kind)))
    uneven = mixed | {"z": (np.arange(7) ** 2, "mm")}
    with pytest.raises(InputError, match="along z are not evenly spaced"):
        read_image(netcdf(path, PAGES, uneven, kind))


def test_coordinates_that_cannot_fit_are_not_read(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        axes = [file.createDimension(name, 10**12) for name in "xy"]
        file.createVariable("x", "f4", "x", chunksizes=[64])
        file.createVariable("phase", "u1", axes, chunksizes=[64, 64])
    with pytest.raises(InputError, match="coordinates would need"):
        read_image(tmp_path / "a.nc")


def test_a_variable_named_spacing_is_the_spacing(tmp_path):
    variables = {"cell": CELL, "spacing": np.array(SPACING)}
    np.savez(tmp_path / "a.npz", **variables)
    savemat(tmp_path / "five.mat", variables)
    hdf5storage.savemat(str(tmp_path / "hdf5.mat"), variables)
    for name in ("a.npz", "five.mat", "hdf5.mat"):
        assert_is_the_cell(read_image(tmp_path / name))


def test_a_tiff_may_mix_its_units(tmp_path):
    path = tmp_path / "a.tif"
    imagej = {"axes": "ZYX", "unit": "micron", "yunit": "\\u00B5m", "zunit": "nm", "spacing": 1250}
    tifffile.imwrite(path, PAGES, imagej=True, resolution=(2, 0.5), metadata=imagej)
    assert_is_the_cell(read_image(path))
    ome = {"axes": "ZYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.002, "PhysicalSizeYUnit": "mm"}
    tifffile.imwrite(path, PAGES, ome=True, metadata=ome | {"PhysicalSizeZ": 12500, "PhysicalSizeZUnit": "Å"})
    assert_is_the_cell(read_image(path))
    tifffile.imwrite(path, PAGES, imagej=True, metadata=imagej | {"zunit": "pixel"})
    with pytest.raises(InputError, match=r"'pixel' is no known length; give --spacing"):
        read_image(path)
    assert_is_the_cell(read_image(path, spacing=SPACING))


@pytest.mark.parametrize("suffix", [".tif", ".png", ".bmp"])
def test_oblong_pixels_are_kept_and_a_stack_of_them_needs_its_depth(suffix, tmp_path):
    for z in range(2):
        Image.fromarray(PAGES[z]).save(tmp_path / f"{z}{suffix}", dpi=(254, 127))
    along_x, along_y = read_image(tmp_path / f"0{suffix}").spacing
    assert along_y / along_x == pytest.approx(2)
    with pytest.raises(InputError, match="no edge along z; give --spacing"):
        read_image(tmp_path)


def test_a_tiff_names_its_axes_or_how_it_is_shown(tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, CELL, metadata={"axes": "XYZ", "spacing": SPACING})
    assert_is_the_cell(read_image(path))
    for orientation in range(1, 9):
        tifffile.imwrite(path, PAGES[0], extratags=[(274, "H", 1, orientation)])
        picture = Image.fromarray(PAGES[0])
        picture.getexif()[274] = orientation
        np.testing.assert_array_equal(read_image(path).labels.T, ImageOps.exif_transpose(picture))


@pytest.mark.parametrize("kind", [{}, {"ome": True}, {"imagej": True}])
def test_a_stack_whose_writer_was_stopped_is_refused(kind, tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", PAGES, metadata={"axes": "ZYX"}, **kind)
    with tifffile.TiffWriter(tmp_path / "short.tif") as short:
        for z in range(5):
            about = None if z else tifffile.tiffcomment(path)
            short.write(PAGES[z], description=about, metadata=None)
    with pytest.raises(InputError, match="cut short: it has 5 of the 7 pages"):
        read_image(tmp_path / "short.tif")


def test_a_large_stack_of_imagej_lists_only_its_first_page(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PAGES, imagej=True, truncate=True, metadata={"axes": "ZYX"})
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif").labels, CELL)


@pytest.mark.parametrize("name", ["a.mhd", "a.mha"])
@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("kind", ["u1", "i2", "u4", "f8"])
def test_we_read_the_metaimages_of_vtk(name, compressed, kind, tmp_path):
    for labels in (CELL, CELL[..., :1]):
        image = vtkImageData()
        image.SetDimensions(labels.shape)
        image.SetSpacing(SPACING)
        image.GetPointData().SetScalars(numpy_to_vtk(labels.astype(kind).ravel("F"), deep=True))
        writer = vtkMetaImageWriter()
        writer.SetFileName(str(tmp_path / name))
        writer.SetCompression(compressed)
        writer.SetInputData(image)
        writer.Write()
        found = read_image(tmp_path / name)
        np.testing.assert_array_equal(found.labels, labels.squeeze())
        assert tuple(found.spacing) == SPACING[: found.labels.ndim]


def test_a_metaimage_may_skip_bytes_and_be_big_endian(tmp_path):
    for skipped in (3, -1):
        entries = {"ElementSize": SPACING, "ElementByteOrderMSB": True, "HeaderSize": skipped}
        path = metaimage(tmp_path / "a.mhd", CELL, ElementType="MET_USHORT", **entries)
        (tmp_path / "a.raw").write_bytes(b"abc" + PAGES.astype(">u2").tobytes())
        assert_is_the_cell(read_image(path))


def test_channels_are_not_taken_for_an_axis(tmp_path):
    nrrd.write(str(tmp_path / "a.nrrd"), CELL[:3], {"kinds": ["RGB-color", "domain", "domain"]})
    metaimage(tmp_path / "a.mhd", CELL, ElementNumberOfChannels=3)
    for name in ("a.nrrd", "a.mhd"):
        with pytest.raises(InputError, match="several channels"):
            read_image(tmp_path / name)


def test_an_nrrd_may_have_spaces_in_its_vectors(tmp_path):
    header = "NRRD0004\ntype: uint8\ndimension: 3\nsizes: 5 6 7\nencoding: raw\nspace: RAS\n"
    directions = "space directions: (0.5, 0, 0) (0, 2, 0) ( 0, 0, 1.25e0 )\n\n"
    (tmp_path / "a.nrrd").write_bytes((header + directions).encode() + PAGES.tobytes())
    assert_is_the_cell(read_image(tmp_path / "a.nrrd"))


def test_labels_inside_a_struct_of_matlab_are_asked_for_as_an_array(tmp_path):
    savemat(tmp_path / "a.mat", {"scan": {"labels": CELL}})
    with pytest.raises(InputError, match="no plain 2D or 3D array"):
        read_image(tmp_path / "a.mat")


def detached(path, name, sizes="5 6 7", packed=False):
    if path.suffix == ".mhd":
        text = f"DimSize = {sizes}\nElementType = MET_UCHAR\nCompressedData = {packed}\nElementDataFile = "
    else:
        encoding = "gzip" if packed else "raw"
        text = f"NRRD0004\ntype: uint8\ndimension: 3\nsizes: {sizes}\nencoding: {encoding}\ndata file: "
    path.write_text(f"{text}{name}\n", encoding="utf-8")
    return path


@pytest.mark.parametrize("suffix", [".mhd", ".nhdr"])
def test_a_header_reads_only_files_in_its_own_folder(suffix, tmp_path):
    folder = tmp_path / "scan"
    (folder / "data").mkdir(parents=True)
    header = folder / f"a{suffix}"
    PAGES.tofile(tmp_path / "other.raw")
    PAGES.tofile(folder / "data" / "prüf 50%.raw")
    (folder / "link.raw").symlink_to(tmp_path / "other.raw")
    for name in ("data/prüf 50%.raw", folder / "data" / "prüf 50%.raw"):
        np.testing.assert_array_equal(read_image(detached(header, name)).labels, CELL)
    causes = dict.fromkeys(["../other.raw", tmp_path / "other.raw", "link.raw"], "outside its folder")
    causes |= {
        "gone.raw": "gone.raw is not beside it",
        "data": "not beside it",
        "s%02d 1 7 1": "several files",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            read_image(detached(header, name))


@pytest.mark.parametrize(("suffix", "pack"), [(".mhd", zlib.compress), (".nhdr", gzip.compress)])
def test_a_header_that_misstates_the_size_is_refused(suffix, pack, tmp_path):
    header = tmp_path / f"a{suffix}"
    (tmp_path / "a.z").write_bytes(pack(bytes(10**6)))
    with pytest.raises(InputError, match="1000000 x 1000000 x 1000000 voxels would need"):
        read_image(detached(header, "a.z", "1000000 1000000 1000000", packed=True))
    with pytest.raises(InputError, match="more voxels than its header describes"):
        read_image(detached(header, "a.z", packed=True))
