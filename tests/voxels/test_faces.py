"""Which boundary `auto` takes."""

import numpy as np
import pytest
from support import cells

from cellsmith import homogenize, voxelize
from cellsmith.voxels.faces import choose_boundary
from cellsmith.voxels.specimens import as_specimen


def taken(image):
    return choose_boundary(image)[0].name


def bent_channel():
    image = np.zeros((20, 20, 20), "u1")
    image[2:6, 2:6, :12] = image[2:16, 2:6, 8:12] = image[12:16, 2:6, 8:] = 1
    return image


@pytest.mark.parametrize("kind", cells.PERIODIC_CELLS)
def test_a_periodic_cell_stays_periodic(kind):
    random = np.random.default_rng(0)
    shapes = [*random.integers(8, 70, (25, 2)), *random.integers(8, 24, (5, 3))]
    assert {taken(cells.PERIODIC_CELLS[kind](random, tuple(shape))) for shape in shapes} == {"periodic"}


@pytest.mark.parametrize("name", ["gyroid", "diamond", "octet", "bcc", "kelvin"])
def test_a_lattice_stays_periodic_wherever_its_faces_cut_it(name):
    image = as_specimen(voxelize(name, grid=24, volume=0.25), None, 1, False).labels()
    for shift in range(24):
        assert taken(np.roll(image, (shift, 5 * shift, 0), (0, 1, 2))) == "periodic"


def test_flat_faces_and_thin_strands_at_the_faces_stay_periodic():
    x, y = np.indices((32, 32))
    drawn = [
        x < 1,
        x // 3,
        (x < 16) ^ (y < 16),
        (x < 16) & (y < 16),
        x < y,
        x == y,
        (x < 8) & (y < 8) | (x >= 24) & (y // 8 == 2),
        np.zeros((1, 1)),
    ]
    assert {taken(image.astype("u1")) for image in drawn} == {"periodic"}


@pytest.mark.parametrize("kind", cells.SCANS)
@pytest.mark.parametrize("shape", [(160, 140), (32, 28, 30)])
def test_a_scan_is_mirrored(kind, shape):
    assert taken(cells.SCANS[kind](np.random.default_rng(0), shape)) == "mirror"


def test_a_core_in_air_is_mirrored_for_its_ends_and_a_slab_for_its_edges():
    scan = cells.cropped_blobs(np.random.default_rng(0), (32, 32, 32), 2)
    x, y, _ = np.indices(scan.shape) - 15.5
    assert "across z, so" in choose_boundary(scan * (x**2 + y**2 < 200))[1]
    assert taken(cells.cropped_blobs(np.random.default_rng(0), (80, 80, 3), 2, 0.5)) == "mirror"
    assert taken(scan.repeat(2, 0).repeat(2, 1).astype(float)) == "mirror"


def test_an_open_channel_conducts_by_default_and_the_choice_is_told():
    phases = {0: "void", 1: "k=1"}
    result = homogenize(bent_channel(), phases)
    assert result.boundary == "mirror"
    assert "across z, so the image is mirrored" in str(result)
    whole = homogenize(np.pad(bent_channel(), (0, 20), "symmetric"), phases)
    assert whole.boundary == "periodic"
    np.testing.assert_allclose(result.tensor, whole.tensor, rtol=1e-4, atol=1e-8)
    assert result.tensor[2, 2] > 0.02
    assert not homogenize(bent_channel(), phases, boundary="periodic").tensor.any()


def test_a_small_crop_is_mirrored_unless_the_image_repeats_it():
    phases = {0: "k=1", 1: "k=10"}
    scan = cells.cropped_blobs(np.random.default_rng(1), (40, 40), 3, 0.5)
    alone = homogenize(scan[:20, :20], phases)
    assert alone.boundary == "periodic" and "match poorly" in str(alone)
    assert homogenize(scan, phases, crop=":20,:20").boundary == "mirror"
    assert homogenize(np.tile(scan[:20, :20], (2, 3)), phases, crop=":20,20:40").boundary == "periodic"
