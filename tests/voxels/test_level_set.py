"""A level set's part, against shapes whose volumes and tensors are known."""

import numpy as np
import pytest

import cellsmith
from cellsmith.voxels.geometry.level_set import LevelSet


def centres(shape, spacing):
    return np.ix_(*((np.arange(count) + 0.5) * edge for count, edge in zip(shape, spacing, strict=True)))


@pytest.mark.parametrize(("shape", "spacing"), [((7, 10), (1.0, 0.4)), ((5, 8, 6), (0.5, 1.0, 2.0))])
def test_the_spline_is_periodic_and_passes_through_the_values(shape, spacing):
    random = np.random.default_rng(0)
    part = LevelSet(random.normal(size=shape), spacing)
    assert part.samples(shape) == pytest.approx(part.values, abs=1e-5)
    places = [random.uniform(-length, 2 * length, 4) for length in part.lengths]
    points = np.stack(np.meshgrid(*places, indexing="ij"), -1).reshape(-1, len(shape))
    assert part.on_grid(places).ravel() == pytest.approx(part.at(points + part.lengths), abs=1e-5)
    values, gradients = part.tangents(points)
    assert values == pytest.approx(part.at(points), abs=1e-5)
    differences = [part.at(points + step) - part.at(points - step) for step in 0.002 * np.eye(len(shape))]
    assert gradients == pytest.approx(np.transpose(differences) / 0.004, abs=2e-3)


@pytest.mark.parametrize("dimension", [2, 3])
@pytest.mark.parametrize("shift", [0, 0.17, 0.5])
def test_a_rod_two_voxels_thick_has_its_volume_on_every_grid(dimension, shift):
    shape = (24, 20, 3)[:dimension]
    spacing = (0.8, 1.0, 1.5)[:dimension]
    x, y, *_ = centres(shape, spacing)
    part = LevelSet(np.broadcast_to((x - 10 - shift) ** 2 + (y - 10 + shift) ** 2 - 1, shape), spacing)
    for grid in [shape, np.multiply(2, shape), (37, 11, 2)[:dimension]]:
        assert part.fractions(grid).mean() * 19.2 * 20 == pytest.approx(np.pi, rel=1.5e-3)


def test_fractions_are_those_of_counted_points():
    part = LevelSet(np.random.default_rng(1).normal(size=(4, 3, 5)), (1.0, 2.0, 1.0)).resampled((12, 9, 15))
    inside = part.samples((6 * 30, 4 * 30, 5 * 30)) < 0
    counted = inside.reshape(6, 30, 4, 30, 5, 30).mean((1, 3, 5))
    assert part.fractions((6, 4, 5)) == pytest.approx(counted, abs=3e-3)
    block = (slice(2, 5), slice(0, 2), slice(1, 5))
    assert part.fractions((6, 4, 5), block) == pytest.approx(part.fractions((6, 4, 5))[block])


def test_round_holes_conduct_as_rayleigh_found():
    x, y = centres((24, 24), (1, 1))
    share = 0.3
    part = LevelSet(24 * np.sqrt(share / np.pi) - np.hypot(x - 12, y - 12), (1.0, 1.0))
    found = cellsmith.homogenize(part.voxelized(), {1: {"k": 1}}, refine=2)
    exact = 1 - 2 * share / (1 + share - 0.305827 * share**4)
    assert found.tensor == pytest.approx(exact * np.eye(2), abs=5e-4)


@pytest.mark.parametrize("diagonal", [0, 1])
@pytest.mark.parametrize("thickness", [2, 2.06, 2.13, 2.2])
def test_a_flat_wall_has_its_thickness_wherever_it_lies(diagonal, thickness):
    x, y, _ = centres((32, 32, 2), (1, 1, 1))
    period = 32 / np.hypot(1, diagonal)
    apart = ((x + diagonal * y) % 32 / 32 - 0.5) * period
    part = LevelSet(np.broadcast_to(apart**2 - thickness**2 / 4, (32, 32, 2)), (1.0, 1.0, 1.0))
    assert part.volume * period == pytest.approx(thickness, rel=1e-3)
