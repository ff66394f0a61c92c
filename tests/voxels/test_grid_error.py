"""The stated grid error, `refine` and `sharp`, against shapes whose tensors are known."""

import json

import numpy as np
import pytest
import trimesh
from support import ROOT
from support.processes import forked_ranks

from cellsmith import Homogenized, InputError, homogenize, voxelize
from cellsmith.voxels.boundary import MIRROR, PERIODIC
from cellsmith.voxels.geometry import lattices, mixed
from cellsmith.voxels.geometry.levels import block_means, solid_fractions
from cellsmith.voxels.geometry.smoothing import smoothed

SAMPLES = ROOT / "tests" / "samples"
POROUS = {0: "void", 1: "E=1,nu=0.3"}
INSULATING = {0: "void", 1: "k=1"}


def radii(count):
    """From the middle of a square of edge 1."""
    x, y = np.ix_(*[(np.arange(count) + 0.5) / count - 0.5] * 2)
    return np.hypot(x, y)


def rayleigh(area, contrast):
    """The conductivity of a square array of discs in a matrix of k = 1, after Perrins et al. (1979)."""
    t = (contrast + 1) / (1 - contrast)
    rest = 0.305827 * area**4 * t / (t**2 - 1.402958 * area**8) + 0.013362 * area**8 / t
    return 1 - 2 * area / (t + area - rest)


def grains(shape, count, seed):
    """A periodic Voronoi tessellation."""
    seeds = np.random.default_rng(seed).random((count, len(shape)))
    places = (np.moveaxis(np.indices(shape), 0, -1) + 0.5) / shape
    return np.square((places[..., None, :] - seeds + 0.5) % 1 - 0.5).sum(-1).argmin(-1)


def volumes(image, count):
    shares = image.rows.shares[image.voxels]
    return np.bincount(image.rows.labels[image.voxels].ravel(), shares.ravel(), count) / image.voxels.size


@pytest.mark.parametrize("contrast", [0, 0.1, 10, 1000])
def test_discs_lie_within_the_stated_error_and_refining_nears_them(contrast):
    disc = radii(32) < 0.37
    exact = rayleigh(disc.mean(), contrast)
    results = [homogenize(disc, {0: "k=1", 1: f"k={contrast}"}, refine=refine) for refine in (1, 2)]
    plain, refined = (abs(result.tensor[0, 0] / exact - 1) for result in results)
    assert plain < results[0].grid_error < 4 * plain
    assert refined < 0.6 * plain
    assert results[1].fractions == pytest.approx(results[0].fractions, abs=1e-4)


def test_arrays_of_fractions_converge_at_second_order():
    errors = []
    for count in (16, 32, 64):
        solid = block_means(solid_fractions(-radii(512), -0.4), (count, count))
        result = homogenize({1: solid}, {1: "k=1"}, tolerance=1e-7)
        errors.append(abs(result.tensor[0, 0] / rayleigh(np.pi * 0.4**2, 0) - 1))
        assert errors[-1] < result.grid_error
    assert errors[2] < errors[1] / 3 < errors[0] / 9


def test_fractions_of_two_solids_state_the_error_of_their_mixture():
    layer = np.tile([0, 0, 0, 0.3, 1, 1, 1, 0.7], (4, 1))
    result = homogenize({1: layer}, {0: "k=1", 1: "k=10"})
    assert result.tensor[0, 0] == pytest.approx(5.5, rel=1e-6)
    assert 0.01 < (result.tensor[1, 1] - 20 / 11) / 5.5 < result.grid_error


@pytest.mark.parametrize("sharp", [False, True])
def test_obnosovs_square_is_extrapolated_with_its_corners(sharp):
    square = np.pad(np.ones((8, 8), int), 4)
    result = homogenize(square, {0: "k=1", 1: "k=10"}, refine=2, sharp=sharp, tolerance=1e-7)
    assert abs(result.tensor[0, 0] / (31 / 13) ** 0.5 - 1) < result.grid_error < 1e-3


def test_the_smooth_shape_and_the_staircase_are_told_apart():
    holes = radii(24) > 0.42
    smooth, sharp = (homogenize(holes, POROUS, refine=2, sharp=sharp) for sharp in (False, True))
    staircase = homogenize(holes.repeat(16, 0).repeat(16, 1), POROUS, sharp=True)
    assert sharp.tensor[0, 0] == pytest.approx(staircase.tensor[0, 0], rel=0.005)
    assert smooth.tensor[0, 0] > 1.05 * sharp.tensor[0, 0]
    assert "the smooth shape" in str(smooth) and "the voxels' own shape" in str(sharp)


def test_layers_stay_exact_however_thin():
    labels = np.broadcast_to(np.array([0, 1, 2, 2, 1, 0, 0, 0, 2])[:, None, None], (9, 4, 5))
    k = np.array([1, 10, 300])
    result = homogenize(labels, {label: {"k": value} for label, value in enumerate(k)}, refine=2)
    expected = [1 / np.mean(1 / k[labels]), k[labels].mean(), k[labels].mean()]
    np.testing.assert_allclose(result.tensor.diagonal(), expected, rtol=2e-5)
    assert result.grid_error < 1e-4


def test_a_plate_keeps_its_flat_faces_beside_a_round_hole():
    plate = (radii(16) > 0.3)[..., None] & (np.arange(8) < 3)
    coarse, _ = smoothed(plate, PERIODIC)
    solid = (coarse.rows.shares * coarse.rows.labels).sum(1)[coarse.voxels]
    assert not solid[..., 3:].any() and ((solid > 0.2) & (solid < 0.8)).any()
    np.testing.assert_allclose(solid[..., 0], solid[..., 1])


@pytest.mark.parametrize("shape", [(40, 31), (17, 20, 14)])
@pytest.mark.parametrize("boundary", [PERIODIC, MIRROR])
def test_smoothing_keeps_every_phase_at_its_volume(shape, boundary):
    labels = grains(shape, 7, seed=len(shape))
    expected = np.bincount(labels.ravel()) / labels.size
    for image in smoothed(labels, boundary):
        np.testing.assert_allclose(volumes(image, 7), expected, rtol=2e-4)
        assert (image.rows.shares.max(1) < 0.9).any()


def test_smoothing_turns_and_shifts_with_the_image():
    def moved(image, shift):
        return np.roll(image, shift, 0)[:, ::-1].transpose(2, 0, 1)

    labels = grains((13, 16, 11), 5, seed=0) % 2
    solids = []
    for image in (labels, moved(labels, 5)):
        _, fine = smoothed(image, PERIODIC)
        solids.append((fine.rows.shares * fine.rows.labels).sum(1)[fine.voxels])
    np.testing.assert_allclose(solids[1], moved(solids[0], 10), atol=3e-3)


def test_too_many_mixtures_are_merged_at_the_same_volume(monkeypatch):
    monkeypatch.setattr(mixed, "MOST_ROWS", 100)
    fractions = np.random.default_rng(0).dirichlet(np.ones(3), (40, 40)).transpose(2, 0, 1)
    image = mixed.from_fractions(np.array([2, 0, 1]), fractions)
    assert len(image.rows.shares) <= 100
    np.testing.assert_allclose(volumes(image, 3)[[2, 0, 1]], fractions.mean((1, 2)))


def test_a_refined_scan_is_its_refined_mirrored_image():
    scan = grains((40, 40), 30, seed=1)[:18, :21] % 4 > 0
    whole = np.pad(scan, [(0, 18), (0, 21)], "symmetric")
    mirrored = homogenize(scan, INSULATING, boundary="mirror", refine=2)
    built = homogenize(whole, INSULATING, boundary="periodic", refine=2)
    np.testing.assert_allclose(mirrored.tensor.diagonal(), built.tensor.diagonal(), rtol=1e-3)


def test_a_refined_polycrystal_lies_within_its_stated_error():
    angles = np.random.default_rng(0).uniform(0, 180, 12)
    phases = {grain: f"C11=168,C12=121,C44=75,angle={angle}" for grain, angle in enumerate(angles)}
    fine = homogenize(grains((192, 192), 12, seed=0), phases).tensor
    refined = homogenize(grains((24, 24), 12, seed=0), phases, refine=2)
    assert np.linalg.norm(refined.tensor - fine) / np.linalg.norm(fine) < refined.grid_error < 0.01


def test_refined_fields_have_the_images_shape_and_expansion_follows_levin():
    disc = radii(20)[:, 1:-1] < 0.3
    phases = {0: "E=1,nu=0.3,alpha=1e-5", 1: "E=10,nu=0.3,alpha=4e-5"}
    result = homogenize(disc, phases, refine=2, load="xx", plane="stress")
    assert result.fields["stress"].shape == (20, 18, 3)
    mean = result.fields["stress"].mean((0, 1))  # that of the finer grid
    np.testing.assert_allclose(mean[:2], result.tensor[0, :2], rtol=2 * result.grid_error)
    compliance = np.linalg.inv(result.tensor)[:2, :2].sum(1)
    levin = 1e-5 + 3e-5 * (compliance - 0.7) / (0.07 - 0.7)
    np.testing.assert_allclose(result.thermal_expansion.diagonal(), levin, rtol=1e-3)


def test_two_ranks_refine_a_mirrored_crop_as_one_does(tmp_path):
    labels = grains((40, 40), 30, seed=1) % 3
    np.save(tmp_path / "scan.npy", labels)
    phases = ["0:void", "1:E=1,nu=0.3,alpha=1e-5", "2:C11=9,C12=4,C44=3,angle=20,alpha=3e-5"]
    options = ["--refine=2", "--boundary=mirror", "--crop=:21,:34", "--json"]
    args = ["homogenize", tmp_path / "scan.npy", *(f"--phase={phase}" for phase in phases), *options]
    (status, text), _ = (rank.end() for rank in forked_ranks(2, tmp_path / "log.txt", *args))
    split = json.loads(text.splitlines()[-1])
    whole = homogenize(labels, phases, refine=2, boundary="mirror", crop=":21,:34")
    assert status == 0 and whole.tensor.any()
    assert split["grid_error"] == pytest.approx(whole.grid_error, rel=0.01)
    np.testing.assert_allclose(split["stiffness"], whole.tensor, atol=1e-4)
    np.testing.assert_allclose(
        np.array(split["thermal_expansion"], float), whole.thermal_expansion, atol=1e-7
    )


@pytest.mark.parametrize("phases", [INSULATING, POROUS, {0: "k=1", 1: "k=1000"}])
def test_contacts_that_carry_the_load_are_named(phases):
    board = np.kron([[1, 0], [0, 1]], np.ones((16, 16), int))
    result = homogenize(board, phases)
    assert "Contacts at edges or corners carry the load x" in str(result) and result.grid_error >= 0.99
    board[15:17, 15:17] = board[15:17, [0, -1]] = board[[0, -1], 15:17] = 1
    assert "Contacts" not in str(homogenize(board, phases))


def test_a_chain_of_corners_is_no_exact_conductor():
    """Its field is uniform in each voxel, so the higher modes show nothing."""
    result = homogenize(np.eye(16, dtype=int), INSULATING)
    assert "carry the load x, y" in str(result) and result.grid_error >= 0.99


def test_contacts_beside_a_firm_path_are_named():
    board = np.kron(np.indices((4, 4)).sum(0) % 2, np.ones((6, 6), int))
    board[0] = board[:, 0] = 1
    assert "Contacts at edges or corners hold" in str(homogenize(board, INSULATING))


@pytest.mark.parametrize("slit", [(0.7, 1), (0.85, 0.85)])
def test_a_gap_thinner_than_a_voxel_is_no_exact_conductor(slit):
    bar = np.outer([1, 1, 1, *slit, 1], [0, 0.5, 1, 1, 0.5, 0])
    result = homogenize({1: bar}, {1: "k=1"})
    assert "gaps thinner than a voxel, carry the load x" in str(result) and result.grid_error >= 0.99
    assert "gaps" not in str(homogenize({1: bar}, {1: "k=1"}, sharp=True))
    assert "gaps" not in str(homogenize({1: bar[:3]}, {1: "k=1"}))


def test_a_lattice_without_a_void_voxel_is_not_resolved():
    assert homogenize(voxelize("gyroid", volume=0.3, grid=2), {1: "k=1"}).grid_error >= 0.99


def test_labels_of_one_conductivity_have_a_tortuosity():
    result = homogenize(np.tile([0, 1, 2, 2], (3, 1)), {0: "void", 1: "k=3", 2: "k=3"})
    np.testing.assert_allclose(result.tortuosity, [1, np.inf], rtol=1e-5)


def test_a_soft_load_states_its_own_error():
    assert "too thin" in str(homogenize(np.pad(np.zeros((30, 30), int), 1, constant_values=1), POROUS))
    frame = np.pad(np.zeros((30, 30), int), 2, constant_values=1)
    result = homogenize(frame, POROUS)
    finer = homogenize(frame, POROUS, refine=2, sharp=True)
    stated = float(result.notes[0].removeprefix("The soft load xy").split()[-1].rstrip("%.")) / 100
    assert result.grid_error < abs(result.tensor[2, 2] / finer.tensor[2, 2] - 1) < stated


def test_a_lattice_converges_to_its_extrapolation(monkeypatch):
    monkeypatch.setattr(lattices, "LEAST_SAMPLES", 64)
    coarse = voxelize("gyroid", grid=16, volume=0.3)
    limit = homogenize(coarse, {1: "k=1"}, refine=2)
    results = [homogenize(cell, {1: "k=1"}) for cell in (coarse, voxelize("gyroid", grid=32, volume=0.3))]
    errors = [result.tensor[0, 0] / limit.tensor[0, 0] - 1 for result in results]
    assert 0 < 3 * errors[1] < errors[0] < results[0].grid_error
    assert limit.fractions[1] == pytest.approx(0.3, abs=1e-4) and limit.boundary == "periodic"
    assert limit.tensor[0, 0] == pytest.approx(2 / 3 * 0.3, rel=0.1)  # that of any thin isotropic sheet


def test_bars_in_a_mesh_conduct_by_their_section(tmp_path):
    bars = [trimesh.creation.box(bounds=[(0, y, 0), (4, y + 0.7, 2)]) for y in (0, 2.3)]
    trimesh.util.concatenate(bars).export(tmp_path / "bars.stl")
    result = homogenize(voxelize(tmp_path / "bars.stl", grid=10), {1: "k=3"})
    np.testing.assert_allclose(result.tensor.diagonal(), [1.4, 0, 1.4], atol=1e-5)
    np.testing.assert_allclose(result.tortuosity, [1, np.inf, 1], rtol=1e-5)


@pytest.mark.parametrize("refine", [1, 2])
@pytest.mark.parametrize("offset", [0.2, 0.5])
def test_crossing_bars_whose_faces_cut_voxels_lie_within_the_stated_error(tmp_path, offset, refine):
    bar = np.arange(80) < 20
    exact = homogenize(bar | bar[:, None], INSULATING, refine=2, boundary="periodic").tensor[0, 0]
    low, high = 5 + offset, 10 + offset
    corners = [[(0, low), (20, high)], [(low, 0), (high, low)], [(low, high), (high, 20)]]
    bars = [trimesh.creation.box(bounds=[(*first, 0), (*last, 2)]) for first, last in corners]
    trimesh.util.concatenate(bars).export(tmp_path / "cross.stl")
    cross = voxelize(tmp_path / "cross.stl", grid=20)
    result = homogenize(cross, {1: "k=1"}, refine=refine, boundary="periodic")
    error = abs(result.tensor[0, 0] - exact) * 2**0.5 / np.linalg.norm(result.tensor)
    assert error < result.grid_error < 4 * error


@pytest.mark.parametrize("contrast", [10, 25])
def test_a_refined_chessboard_lies_within_the_stated_error_of_dykhnes_value(contrast):
    board = (np.indices((16, 16)) // 8).sum(0) % 2
    result = homogenize(board, {0: "k=1", 1: {"k": contrast}}, refine=2, boundary="periodic")
    error = result.tensor[0, 0] / contrast**0.5 - 1
    assert 0 < error < result.grid_error < 4 * error


@pytest.mark.parametrize("crop", ["2:9, :7", "[2:9,0:7]", "2: 9 0 : 7", [(2, 9), (None, 7)], np.s_[2:9, :7]])
def test_a_crop_is_that_block(crop):
    labels = grains((12, 10), 9, seed=0) % 2
    result = homogenize(labels, {0: "k=1", 1: "k=5"}, crop=crop)
    np.testing.assert_array_equal(result.tensor, homogenize(labels[2:9, :7], {0: "k=1", 1: "k=5"}).tensor)
    assert result.settings.crop == ((2, 9), (0, 7))


@pytest.mark.parametrize(
    ("cell", "options", "cause"),
    [
        (np.tri(6) + 0.5, {"refine": 2}, "segment it first"),
        ("gyroid", {}, "voxelize"),
        (np.ones((4, 4)), {"refine": 3}, "refine must be"),
        (np.ones((4, 4)), {"refine": True}, "number of grids"),
        (np.ones((4, 4)), {"crop": "0:2"}, "as in 0:4,0:4"),
        (np.ones((4, 4)), {"crop": np.s_[::2, :]}, "START:STOP"),
        (np.ones((4, 4)), {"crop": "0:2,1:5"}, "within 0:4 along y"),
        (np.broadcast_to(np.uint8(1), (2048,) * 3), {"refine": 2}, "4096 x 4096 x 4096"),
        (np.full((4, 4), 0.5), {}, r"fractions as \{1: array\}"),
        ({1: np.full((4, 4), 1.5)}, {}, "label 1 must lie from 0 to 1"),
        ({1: np.full((4, 4), np.nan)}, {}, "label 1 must lie from 0 to 1"),
        ({1: np.ones((4, 4)), 2: np.ones((4, 4))}, {}, "add up to as much as 2"),
        ({0: np.zeros((4, 4)), 1: np.eye(4)}, {}, "must add up to 1"),
        ({1: np.ones((4, 4)), 2: np.zeros((4, 5))}, {}, "one shape"),
        ({1: np.ones((4, 4))}, {"refine": 2}, "sharp=True"),
        (voxelize("bcc", volume=0.2), {"sharp": True}, "sharp is for images"),
        (voxelize("bcc", volume=0.2), {"crop": ":,:,:"}, "crop is for images"),
    ],
)
def test_wrong_input_names_its_cause(cell, options, cause):
    with pytest.raises(InputError, match=cause):
        homogenize(cell, INSULATING, **options)


def test_stored_results_of_both_versions_open_whole(tmp_path):
    old = Homogenized.load(SAMPLES / "homogenize-1.json")
    assert (old.grid_error, old.boundary, old.settings.element) == (None, "periodic", "q1")
    assert "Grid error" not in str(old)
    stored = json.loads((SAMPLES / "homogenize-2.json").read_text())
    new = Homogenized.load(SAMPLES / "homogenize-2.json")
    assert np.isnan(new.thermal_expansion[2, 2]) and "undefined" in str(new)
    new.save(tmp_path / "again.json")
    again = json.loads((tmp_path / "again.json").read_text())
    for name in ("stiffness", "grid_error", "thermal_expansion", "boundary", "settings", "phases", "notes"):
        assert again[name] == stored[name]
