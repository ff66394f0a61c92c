"""One image, saved in the ways that people save it."""

import base64
import zlib
from functools import partial

import h5py
import hdf5storage
import imagecodecs
import netCDF4
import nrrd
import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy.io import netcdf_file, savemat

from cellsmith import InputError
from cellsmith.voxels.files.images import read_image
from cellsmith.voxels.files.vti import write_vti
from cellsmith.voxels.physics.phases import parse_label

CELL = np.random.default_rng(0).choice(np.array([0, 85, 255], "u1"), (5, 6, 11))
PAGES = np.ascontiguousarray(CELL.T)
GREY = Image.fromarray(PAGES[0])


def hdf5(path, array, labels=""):
    with h5py.File(path, "w") as file:
        file["times"], file["scan/labels"] = np.arange(3), array
        for axis, label in zip(file["scan/labels"].dims, labels, strict=False):
            axis.label = label


def netcdf(path, opener, kind):
    with opener(path, "w") as file:
        for name, size in zip(("nz", "ny", "nx"), PAGES.shape, strict=True):
            file.createDimension(name, size)
        file.createVariable("phase", kind, ("nz", "ny", "nx"))[:] = PAGES


def vti(path, form, compressed):
    payload = zlib.compress(PAGES.tobytes()) if compressed else PAGES.tobytes()
    header = np.array([1, PAGES.size, 0, len(payload)] if compressed else [len(payload)], "<u4").tobytes()
    packed = (
        base64.b64encode(header) + base64.b64encode(payload)
        if compressed
        else base64.b64encode(header + payload)
    )
    text = " ".join(map(str, PAGES.ravel())) if form == "ascii" else packed.decode()
    path.write_text(
        f"""<VTKFile type="ImageData" {'compressor="vtkZLibDataCompressor"' * compressed}><ImageData>
        <Piece Extent="1 5 0 5 0 10"><PointData><DataArray type="UInt8" Name="a" format="{form}">
        {text}</DataArray></PointData></Piece></ImageData></VTKFile>"""
    )


def slices(path, name="slice {}.PNG"):
    path.mkdir()
    for z, page in enumerate(PAGES):
        Image.fromarray(page).save(path / name.format(z))
    (path / "notes.txt").write_text("scan 7")
    (path / "._slice 0.PNG").write_text("")


def page_by_page(path):
    for page in PAGES:
        tifffile.imwrite(path, page, append=True)


def pillow_stack(path, **options):
    GREY.save(path, save_all=True, append_images=[*map(Image.fromarray, PAGES[1:])], **options)


def matlab_hdf5(path):
    hdf5storage.savemat(str(path), {"cell": CELL, "title": "scan", "size": np.array([[5.0, 6, 11]])})


def metaimage(path, pack=bytes):
    header = f"DimSize = 5 6 11\nElementType = MET_UCHAR\nCompressedData = {pack is not bytes}\n"
    path.write_bytes(f"{header}ElementDataFile = LOCAL\n".encode() + pack(PAGES.tobytes()))


WHOLE = {
    "c.npy": lambda p: np.save(p, CELL),
    "fortran.npy": lambda p: np.save(p, np.asfortranarray(CELL, ">f4")),
    "batch.npy": lambda p: np.save(p, CELL[None]),
    "timed.h5": lambda p: hdf5(p, PAGES[None], "tzyx"),
    "one.npz": lambda p: np.savez_compressed(p, labels=CELL, spacing=[1, 1, 1]),
    "stack.TIF": lambda p: tifffile.imwrite(p, PAGES),
    "lzw.tiff": lambda p: tifffile.imwrite(p, PAGES.astype(">u2"), compression="lzw"),
    "rgb.tif": lambda p: tifffile.imwrite(p, PAGES[..., None].repeat(3, -1), photometric="rgb"),
    "imagej.tif": lambda p: tifffile.imwrite(p, PAGES, imagej=True),
    "appended.tif": page_by_page,
    "pillow.tif": pillow_stack,
    "pillow_lzw.tif": partial(pillow_stack, compression="tiff_lzw"),
    "imagej_zlib.tif": lambda p: tifffile.imwrite(p, PAGES, imagej=True, compression="zlib"),
    "stack.ome.tif": lambda p: tifffile.imwrite(p, PAGES, metadata={"axes": "ZYX"}),
    "frames.gif": pillow_stack,
    "frames.png": pillow_stack,
    "five.mat": lambda p: savemat(p, {"cell": CELL, "title": "scan", "voxel": 0.5, "size": CELL.shape}),
    "seven.mat": lambda p: savemat(p, {"cell": CELL.astype(float)}, do_compression=True),
    "hdf5.mat": matlab_hdf5,
    "raw.nrrd": lambda p: nrrd.write(str(p), CELL.astype(">u2"), {"encoding": "raw"}),
    "gzip.nrrd": lambda p: nrrd.write(str(p), CELL.astype(float)),
    "bzip2.nrrd": lambda p: nrrd.write(str(p), CELL[None], {"encoding": "bzip2"}),
    "text.nrrd": lambda p: nrrd.write(str(p), CELL, {"encoding": "ascii"}),
    "detached.nhdr": lambda p: nrrd.write(str(p), CELL),
    "raw.mha": metaimage,
    "zlib.mha": partial(metaimage, pack=zlib.compress),
    "plain.h5": lambda p: hdf5(p, CELL),
    "labelled.hdf5": lambda p: hdf5(p, PAGES, "zyx"),
    "four.nc": lambda p: netcdf(p, netCDF4.Dataset, "u1"),
    "classic.nc": lambda p: netcdf(p, netcdf_file, "h"),
    "cdf5.nc": lambda p: netcdf(p, partial(netCDF4.Dataset, format="NETCDF3_64BIT_DATA"), "u1"),
    "ours.vti": lambda p: write_vti(p, {"label": CELL}, (1, 1, 1)),
    "text.vti": lambda p: vti(p, "ascii", False),
    "base64.vti": lambda p: vti(p, "binary", False),
    "zlib.vti": lambda p: vti(p, "binary", True),
    "pictures": slices,
    "tiffs": lambda p: slices(p, "s{:04}_seg.tif"),
}


@pytest.mark.parametrize("name", WHOLE)
def test_each_format_gives_the_same_cell(name, tmp_path):
    WHOLE[name](tmp_path / name)
    np.testing.assert_array_equal(read_image(tmp_path / name).labels, CELL)


@pytest.mark.parametrize("name", [name for name in WHOLE if "." in name])
@pytest.mark.parametrize("kept", [0, 0.1, 0.5, 0.9])
def test_a_file_cut_short_is_refused_unless_whole(name, kept, tmp_path):
    WHOLE[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    try:
        np.testing.assert_array_equal(read_image(path).labels, CELL)  # ImageJ puts all pixels first
    except InputError as error:
        assert name in str(error)
        assert kept or "it is empty" in str(error)


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA", "LA", "I;16"])
def test_picture_modes_give_the_same_labels(mode, tmp_path):
    (GREY.quantize(3) if mode == "P" else GREY.convert(mode)).save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_image(tmp_path / "a.png").labels, CELL[..., 0])


@pytest.mark.parametrize("channels", [2, 3])
def test_a_png_with_16_bit_channels_keeps_its_lower_bytes(channels, tmp_path):
    pixels = np.stack([PAGES[0], np.full_like(PAGES[0], 255)] if channels == 2 else [PAGES[0]] * 3, -1)
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(pixels.astype("u2")))
    np.testing.assert_array_equal(read_image(tmp_path / "a.png").labels, CELL[..., 0])


def test_a_palette_gives_what_the_phases_name(tmp_path):
    picture, path = Image.fromarray((PAGES[0] > 0).astype("u1")), tmp_path / "a.png"
    solid, red = CELL[..., 0] > 0, parse_label("#ff0000")
    picture.putpalette([0, 0, 0, 255, 0, 0])
    picture.save(path)
    np.testing.assert_array_equal(read_image(path, known={0, 1}).labels, solid)
    np.testing.assert_array_equal(read_image(path, known={0, red}).labels, red * solid)
    picture.putpalette([255, 0, 0, 0, 0, 0])  # label 0 could be black or the first index
    picture.save(path)
    np.testing.assert_array_equal(read_image(path, known={0, 1}).labels, red * ~solid)


def test_bits_colours_and_transparency(tmp_path):
    solid, path = PAGES[0] > 0, tmp_path / "a.png"
    Image.fromarray(solid).save(path)
    np.testing.assert_array_equal(read_image(path).labels, solid.T)
    Image.fromarray(np.where(solid[..., None], [255, 0, 16], 255).astype("u1")).save(path)
    np.testing.assert_array_equal(read_image(path).labels, np.where(solid.T, parse_label("#ff0010"), 255))
    Image.fromarray((solid[..., None] * [0, 0, 0, 255]).astype("u1")).save(path)
    with pytest.raises(InputError, match="transparent"):
        read_image(path)


@pytest.mark.parametrize("software", ["tifffile.py", "a paint program"])
def test_a_tiff_of_bits_gives_the_array_or_what_is_shown(software, tmp_path):
    solid = PAGES[0] > 0
    tifffile.imwrite(path := tmp_path / "a.tif", solid, photometric="miniswhite", software=software)
    expected = solid if software == "tifffile.py" else np.asarray(Image.open(path))
    np.testing.assert_array_equal(read_image(path).labels, expected.T)


def test_raw_bytes_have_x_fastest_and_the_right_size(tmp_path):
    PAGES.astype(">u2").tofile(path := tmp_path / "a.raw")
    np.testing.assert_array_equal(read_image(path, shape=CELL.shape, dtype=">u2").labels, CELL)
    for shape, cause in [(CELL.shape, "try --dtype uint16"), ((5, 6, 7), "660 bytes"), (None, "--shape")]:
        with pytest.raises(InputError, match=cause):
            read_image(path, shape=shape)


def test_spacing_comes_from_the_file_and_follows_the_axes(tmp_path):
    about = {"axes": "ZYX", "spacing": 2.0, "unit": "um"}
    tifffile.imwrite(path := tmp_path / "a.tif", PAGES, imagej=True, resolution=(2, 4), metadata=about)
    assert read_image(path).spacing == [0.5, 0.25, 2]
    turned = read_image(path, axes="xyz")
    assert turned.spacing == [2, 0.25, 0.5] and (turned.labels == PAGES).all()
    sizes = {"axes": "ZYX", "PhysicalSizeX": 1, "PhysicalSizeY": 2, "PhysicalSizeZ": 0.5}
    tifffile.imwrite(path := tmp_path / "a.ome.tif", PAGES, metadata=sizes)
    assert read_image(path).spacing == [1, 2, 0.5]


def test_ambiguous_files_name_the_cause(tmp_path):
    np.savez(tmp_path / "two.npz", a=CELL, b=CELL + 1)
    with pytest.raises(InputError, match=r"--variable.*a, b"):
        read_image(tmp_path / "two.npz")
    assert (read_image(tmp_path / "two.npz", variable="b").labels == CELL + 1).all()
    tifffile.imwrite(tmp_path / "two.tif", PAGES[:2], imagej=True, metadata={"axes": "CYX"})
    with pytest.raises(InputError, match=r"channels.*axes ZYX"):
        read_image(tmp_path / "two.tif")
    slices(folder := tmp_path / "slices")
    (folder / "slice 4.PNG").rename(folder / "preview.png")
    with pytest.raises(InputError, match=r"preview\.png"):
        read_image(folder)
    (folder / "preview.png").unlink()
    with pytest.raises(InputError, match=r"missing.*slice 3"):
        read_image(folder)


def test_a_huge_image_is_refused_by_its_header(tmp_path):
    def admit(shape):
        raise InputError(f"{shape} is too large")

    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", (10**5,) * 3, "u1", chunks=(64,) * 3)
    with pytest.raises(InputError, match="100000"):
        read_image(tmp_path / "a.h5", admit=admit)
    with pytest.raises(InputError, match="100000 voxels would need"):
        read_image(tmp_path / "a.h5")
