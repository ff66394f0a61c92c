"""Widths, pores and cavities of shapes where they are known, and parts that are brought within limits."""

import numpy as np
import pytest
from scipy import ndimage

import cellsmith
from cellsmith.topology.making.conforming import conformed, room
from cellsmith.topology.making.fairing import faired
from cellsmith.topology.making.form import Limits, breaches
from cellsmith.topology.making.measuring import measure
from cellsmith.topology.problem.group import SymmetryGroup
from cellsmith.topology.problem.surface import rough_fractions
from cellsmith.voxels.connectivity import find_pieces
from cellsmith.voxels.geometry.level_set import LevelSet

ANY_2D = SymmetryGroup("none", 2)
ANY_3D = SymmetryGroup("none", 3)
MIRRORED = SymmetryGroup("mirror", 3)
CUBIC = SymmetryGroup("cubic", 3)


def part_of(field, lengths, spacing=1.0):
    """`field` takes the places along each axis, measured from the cell's middle."""
    edges = np.broadcast_to(spacing, len(lengths)).tolist()
    places = [
        np.arange(edge / 2, length, edge) - length / 2 for length, edge in zip(lengths, edges, strict=True)
    ]
    return LevelSet(field(*np.meshgrid(*places, indexing="ij")), tuple(edges))


def lumps_on_a_cross(neck):
    """A disc of radius 9 in each cell of 32, and bars between them that taper to this width."""

    def field(x, y):
        bars = [abs(a) - neck / 2 - 1.5 * (1 + np.cos(np.pi * b / 16)) for a, b in ((x, y), (y, x))]
        return np.minimum.reduce([np.hypot(x, y) - 9, *bars])

    return part_of(field, (32, 32))


def closed_cubes(wall):
    return part_of(lambda *places: 10 - wall / 2 - np.abs(places).max(0), (20, 20, 20))


def passes(part, side, diameter):
    """The directions in which a ball gets through the solid (-1) or the void (1), by SciPy's distances."""
    fine = 8 if len(part.shape) == 2 else 3
    inside = side * part.samples(np.multiply(fine, part.shape)) > 0
    margin = int(fine * diameter / 2) + 2
    depths = ndimage.distance_transform_edt(np.pad(inside, margin, "wrap"))
    core = depths[(slice(margin, -margin),) * inside.ndim] > fine * diameter / 2
    return max(map(len, find_pieces(core).periods.values()), default=0)


@pytest.mark.parametrize("spacing", [0.5, (0.5, 1.0, 0.25)])
def test_a_hollow_sphere_is_measured_in_the_spacings_unit(spacing):
    form = measure(part_of(lambda x, y, z: 16 - x**2 - y**2 - z**2, (10, 14, 10), spacing), MIRRORED)
    assert form.area == pytest.approx(4 * np.pi * 16, rel=5e-3)
    assert form.specific_area == pytest.approx(form.area / 1400)
    assert form.feature == pytest.approx(2, abs=0.1)
    assert form.pore == pytest.approx(8, abs=0.1)
    assert form.throat == 0
    assert form.cavities == pytest.approx([4 / 3 * np.pi * 64 / 1400], rel=0.02)
    assert form.joined
    assert breaches(form, Limits(1.8, 7.5)) == []
    assert len(breaches(form, Limits(2.2, 8.5, open=True))) == 3


def test_rods_two_voxels_thick_leave_known_gaps():
    form = measure(part_of(lambda x, y, z: (x - 0.2) ** 2 + (y + 0.1) ** 2 - 1, (20, 20, 2)))
    assert form.feature == pytest.approx(2, abs=0.01)
    assert form.gap == pytest.approx(18, rel=0.02)
    assert [form.pore, form.throat] == pytest.approx([20 * 2**0.5 - 2] * 2, abs=0.5)
    assert form.area == pytest.approx(4 * np.pi, rel=0.03)
    assert not form.joined


def test_minimal_surfaces_have_their_published_areas():
    """Those of the nodal surfaces are within 0.4% of Schoen's, which are 3.0915 and 2.3451."""

    def gyroid(*places):
        x, y, z = 2 * np.pi * np.array(places)
        return np.sin(x) * np.cos(y) + np.sin(y) * np.cos(z) + np.sin(z) * np.cos(x)

    assert measure(part_of(gyroid, (1, 1, 1), 1 / 16)).area == pytest.approx(3.0915, rel=5e-3)
    primitive = measure(
        part_of(lambda *at: np.cos(2 * np.pi * np.array(at)).sum(0), (1, 1, 1), 1 / 24), CUBIC
    )
    assert primitive.area == pytest.approx(2.3451, rel=5e-3)
    # Its necks are cos x + cos y = 1, which is not round, and its pores reach to (1/4, 1/4, 1/4).
    narrowest = [primitive.feature, primitive.gap, primitive.throat]
    assert narrowest == pytest.approx([2**0.5 / 3] * 3, rel=0.02)
    assert primitive.pore == pytest.approx(3**0.5 / 2, rel=0.02)


@pytest.mark.parametrize("shape", [(12, 12, 12), (13, 9, 10)])
def test_symmetry_changes_no_measure(shape):
    values = ndimage.gaussian_filter(np.random.default_rng(3).normal(size=shape), 1.5, mode="wrap")
    for axis in range(3):
        values = values + np.flip(values, axis)
    part = LevelSet(values - np.median(values), (1.0, 1.0, 1.0))
    whole, corner = (vars(measure(part, group)) for group in (ANY_3D, MIRRORED))
    assert corner.pop("cavities") == whole.pop("cavities")
    assert corner == pytest.approx(whole, rel=0.01)


@pytest.mark.parametrize("group", [ANY_3D, CUBIC])
@pytest.mark.parametrize("value", [-1.0, 1.0])
def test_a_cell_without_a_surface_stays_as_it_is(group, value):
    limits = Limits(2, 2, open=True)
    made = conformed(LevelSet(np.full((6, 6, 6), value), (1.0, 1.0, 1.0)), limits, group)
    assert made.volume == (value < 0)
    assert np.isinf(room(made, limits, group)).all()
    assert measure(made, group).joined == (value < 0)


def test_a_triangular_hole_is_as_wide_as_its_inscribed_circle():
    angles = 0.3 + 2 * np.pi * np.arange(3) / 3
    part = part_of(lambda x, y: 5 - np.max([np.cos(a) * x + np.sin(a) * y for a in angles], 0), (40, 40))
    assert measure(part).gap == pytest.approx(10, abs=0.1)


@pytest.mark.parametrize("neck", [1.2, 3, 6])
def test_a_neck_between_lumps_is_measured_and_then_thickened(neck):
    part = lumps_on_a_cross(neck)
    assert measure(part).feature == pytest.approx(neck, abs=0.4)
    made = conformed(part, Limits(8), ANY_2D)
    assert 8 <= measure(made).feature < 9
    assert (passes(part, -1, 7.9), passes(made, -1, 7.9)) == (0, 2)


def test_a_dumbbell_keeps_its_neck_in_three_dimensions():
    def field(x, y, z):
        return np.hypot(x, y) - 3.5 - 2 * np.cos(np.pi * z / 8)

    part = part_of(field, (16, 16, 16))
    assert measure(part, MIRRORED).feature == pytest.approx(3, abs=0.05)
    made = conformed(part, Limits(5), MIRRORED)
    assert (passes(part, -1, 4.9), passes(made, -1, 4.9)) == (0, 1)


def test_a_part_within_its_limits_keeps_its_surface():
    part = part_of(lambda x, y: np.tanh((9 - np.hypot(x, y)) / 2), (24, 24))
    made = conformed(part, Limits(4, 4), ANY_2D)
    angles = np.linspace(0, 2 * np.pi, 50)
    outward = np.column_stack([np.cos(angles), np.sin(angles)])
    for height, error in [(0, 0.02), (1.5, 0.1), (-1.5, 0.1)]:
        assert made.at(12 + (9 - height) * outward) == pytest.approx(height, abs=error)


def test_a_member_that_keeps_its_limit_is_not_thickened_with_one_that_does_not():
    part = part_of(lambda x, y: np.minimum(abs(x) - 2.06, abs(y) - 1.5), (32, 32))
    made = conformed(part, Limits(4), ANY_2D)
    assert made.at(np.array([[16 + 2.06, 2.0]])) == pytest.approx(0, abs=0.03)
    assert measure(made).feature >= 4


def test_the_solver_sees_every_slit():
    """No node may belong to partly filled voxels on both of its sides."""

    def field(x, y):
        along, across = (x + y) / 2**0.5, (x - y - 0.3) / 2**0.5
        return 0.9 - np.hypot(np.maximum(abs(along) - 10, 0), across)

    filled = rough_fractions(conformed(part_of(field, (32, 32)), Limits(2), ANY_2D))[11:21, 11:21] > 0
    assert ndimage.label(filled, np.ones((3, 3)))[1] == 2


def test_fairing_takes_out_ripples_and_keeps_a_radius():
    def field(x, y):
        return 16 + 0.2 * np.cos(12 * np.arctan2(y, x)) - np.hypot(x, y)

    angles = np.linspace(0, 2 * np.pi, 200, endpoint=False)
    heights = faired(part_of(field, (48, 48))).at(24 + 16 * np.column_stack([np.cos(angles), np.sin(angles)]))
    assert abs(heights.mean()) < 0.02 and np.ptp(heights) < 0.25  # from 0.4


@pytest.mark.parametrize("gap", [0.5, 2])
def test_a_joint_that_has_just_parted_is_mended_and_an_island_goes(gap):
    def field(x, y):
        bars = np.maximum(np.minimum(abs(x), abs(y)) - 2, abs(x) - 16 + gap / 2)
        return np.minimum(bars, np.hypot(x - 9, y - 9) - 3)

    part = part_of(field, (32, 32))
    assert not measure(part).joined
    made = conformed(part, Limits(3), ANY_2D)
    assert breaches(measure(made), Limits(3)) == []
    assert made.volume == pytest.approx((2 * 32 * 4 - 16) / 32**2, rel=0.05)


@pytest.mark.parametrize("group", [ANY_3D, CUBIC])
def test_closed_cells_are_drained_through_the_gap_that_was_asked(group):
    part = closed_cubes(wall=3)
    limits = Limits(2, 5, open=True)
    closed = measure(part, CUBIC)
    assert len(closed.cavities) == 1
    assert closed.gap == pytest.approx(17, abs=0.1)  # its sharp corners are no gaps
    made = conformed(part, limits, group)
    assert breaches(measure(made, group), limits) == []
    assert passes(made, 1, 4.6) == (3 if group is CUBIC else 1)
    assert 0.88 * part.volume < made.volume < part.volume


@pytest.mark.parametrize("seed", range(6))
def test_random_parts_keep_their_limits_and_still_do_when_they_move(seed):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(48, 40)), 3, mode="wrap")
    walls = abs(noise) < np.quantile(abs(noise), 0.5)
    bars = np.zeros_like(walls)
    bars[:3] = bars[:, :3] = True
    part = LevelSet(0.5 - ndimage.gaussian_filter(1.0 * (walls | bars), 1.5, mode="wrap"), (1.0, 1.0))
    limits = Limits(3, 3)
    made = conformed(part, limits, ANY_2D)
    assert breaches(measure(made), limits) == []
    assert passes(made, -1, 2.9) == 2
    lowest, highest = room(made, limits, ANY_2D)
    eroded = LevelSet(np.clip(made.values + 1.5, lowest, highest), made.spacing)
    assert passes(eroded, -1, 2.8) == 2
    assert eroded.volume < 0.9 * made.volume


def test_a_design_keeps_its_members_and_gaps():
    cell = cellsmith.design((32, 32), target="K=0.2,G=0.09", min_feature=4, min_gap=5)
    assert cell.converged
    assert cell.form.feature >= 4 and cell.form.gap >= 5
    assert passes(cell.part, -1, 3.9) == 2


def test_the_stiffest_open_cell_drains_and_is_still_nearly_as_stiff_as_can_be():
    options = {"maximize": "bulk", "volume": 0.35, "max_evaluations": 6, "attempts": 1}
    cell = cellsmith.design((20, 20, 20), open=True, min_gap=3, **options)
    assert cell.converged and "No sealed cavities." in str(cell)
    assert passes(cell.part, 1, 2.7) == 3
    assert not find_pieces(cell.part.samples((40, 40, 40)) > 0, faces=True).floating().any()
    assert cell.bound_shares["K"] > 0.8


@pytest.mark.parametrize("seed", [0, 4, 5])
def test_a_gap_that_has_no_room_does_not_sever_the_part(seed):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(32, 32)), 2, mode="wrap")
    walls = abs(noise) < np.quantile(abs(noise), 0.5)
    part = LevelSet(0.5 - ndimage.gaussian_filter(1.0 * walls, 0.8, mode="wrap"), (1.0, 1.0))
    assert measure(part).joined
    assert measure(conformed(part, Limits(2, 12), ANY_2D)).joined
