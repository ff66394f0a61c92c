"""The host's passes over whole images, against NumPy, SciPy and their plain definitions."""

import itertools

import numpy as np
import pytest
from scipy import ndimage

from cellsmith.topology.making.shapes import hinges
from cellsmith.voxels import labels as passes
from cellsmith.voxels.connectivity import find_parts, find_pieces


def random_cells(seed, count, longest=12):
    random = np.random.default_rng(seed)
    for _ in range(count):
        shape = random.integers(1, longest, random.integers(2, 4))
        yield random.random(shape) < random.random()


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", ">u2", "i8", "f4"])
@pytest.mark.parametrize("kinds", [2, passes.FEW_LABELS, 300])
def test_counts_and_index_are_numpys_in_any_layout(dtype, kinds, monkeypatch):
    monkeypatch.setattr(passes, "CACHED_VOXELS", 40)
    random = np.random.default_rng(kinds)
    for shape in [(9, 7, 11), (30, 17)]:
        image = random.integers(-1, kinds - 1, shape).astype(dtype)
        late = np.sort(image, None).reshape(shape)  # labels that the first runs lack
        for view in (image, late, image.T, image[::-1, ::2], np.moveaxis(late, 0, -1)):
            values, index, counts = np.unique(view, return_inverse=True, return_counts=True)
            np.testing.assert_equal(passes.count_labels(view), (values, counts))
            found = passes.index_labels(view, values)
            assert found.flags.c_contiguous and (found == index).all()
            assert (passes.look_up(values, found) == view).all()


@pytest.mark.parametrize("faces", [False, True])
def test_parts_are_scipys(faces):
    for solid in random_cells(0, 300):
        structure = ndimage.generate_binary_structure(solid.ndim, 1 if faces else 3)
        expected, count = ndimage.label(solid, structure)
        parts, found = find_parts(solid, faces)
        assert found == count == parts.max() and ((parts > 0) == solid).all()
        assert len(set(zip(parts[solid], expected[solid], strict=True))) == count


def test_a_winding_strand_has_its_period():
    solid = np.zeros((30, 30, 3), bool)
    steps = np.arange(90)
    solid[steps * 2 // 3 % 30, -steps % 30, 1] = True
    (basis,) = find_pieces(solid).periods.values()
    assert basis.tolist() in ([[2, -3, 0]], [[-2, 3, 0]])


def plain_hinges(solid):
    found = np.zeros_like(solid)
    extents = [e for e in itertools.product((1, 2), repeat=solid.ndim) if e.count(2) > 1]
    for corner, extent in itertools.product(np.ndindex(solid.shape), extents):
        block = np.ix_(*((c + np.arange(e)) % n for c, e, n in zip(corner, extent, solid.shape, strict=True)))
        values = solid[block].ravel()
        if (values == values[::-1]).all() and values.sum() in (2, len(values) - 2):
            found[block] = True
    return found


def test_hinges_are_as_defined():
    for solid in random_cells(1, 25, longest=11):
        assert (hinges(solid) == plain_hinges(solid)).all()
