"""Whole designs, checked by assembled elements, by SciPy's morphology and against published bounds."""

import netCDF4
import numpy as np
import pytest
import torch
from scipy import ndimage
from support import ROOT, data
from support.assembled import Assembled, hooke
from support.designs import finishing_problem

from cellsmith import Design, DesignProblem, InputError, design, homogenize
from cellsmith.topology.design import MissedTarget
from cellsmith.topology.making.finishing import Finisher
from cellsmith.topology.making.shapes import Ball, cavities, hinges, manufacturable

TARGET = "K=0.1,G=0.05"
pytestmark = pytest.mark.filterwarnings("error::cellsmith.topology.design.MissedTarget")


def true_error(result):
    """By a direct solve in 2D, and by a tight one in double precision in 3D."""
    solid = result.solid
    material = result.settings.solid.stored()
    spacing = result.settings.spacing
    if solid.ndim == 2:
        one = hooke(2, material["E"], material["nu"]) if "E" in material else material["k"] * np.eye(2)
        tensor = Assembled(solid[..., None, None] * one, spacing, "E" in material).tensor()
    else:
        tensor = homogenize(solid, {0: "void", 1: material}, spacing=spacing, precision="double").tensor
    np.testing.assert_allclose(result.tensor, tensor, atol=1e-4 * tensor.max())
    rows = np.where(np.arange(len(tensor)) < solid.ndim, 1, 2**0.5)
    return np.linalg.norm(np.outer(rows, rows) * (tensor - result.target)) / np.linalg.norm(
        np.outer(rows, rows) * result.target
    )


def middle(tiled):
    return tiled[tuple(slice(n // 3, 2 * n // 3) for n in tiled.shape)]


def assert_can_be_made(solid, feature=2):
    """All of a cell is joined by faces to its neighbours, and a disc or ball of the feature fits anywhere."""
    tiled = np.tile(solid, [3] * solid.ndim)
    labels = ndimage.label(tiled)[0]
    (piece,) = np.unique(middle(labels)[solid])
    assert all((labels.take([0, -1], axis) == piece).any() for axis in range(solid.ndim))
    ball = ((np.indices([feature] * solid.ndim) - (feature - 1) / 2) ** 2).sum(0) <= feature**2 / 4
    assert (middle(ndimage.binary_opening(tiled, ball)) == solid).all()
    assert not hinges(solid).any()


@pytest.mark.parametrize(("name", "most"), [("64x64", 1.10), ("32x32x32", 1.03)])
def test_the_phase_field_optimum_from_the_shared_starts(name, most):
    start = data(f"starts/{name}.npy")
    result = design(np.load(start).shape, target=TARGET, phase_field=1, start=start)
    assert result.objective <= most and result.counts["evaluations"] <= 40
    rho, problem = result.density, DesignProblem(result.density.shape, TARGET, tolerance=1e-8)
    value, gradient = problem.value_and_gradient(rho)
    assert value == pytest.approx(result.objective, rel=1e-5)
    assert abs(np.clip(rho - gradient, 0, 1) - rho).max() * rho.size < 2.6


@pytest.mark.parametrize("density", ["nodal", "element"])
def test_both_optimizers_reach_a_stationary_phase_field(density):
    options = {"target": "k=0.3", "phase_field": 0.5, "density": density}
    first, second = (design((24, 20), optimizer=name, **options) for name in ("linearized", "newton"))
    assert second.objective == pytest.approx(first.objective, rel=0.2)
    for result in (first, second):
        assert result.objective < 0.7 * result.history["objective"][0]
        assert result.density.min() >= 0 and result.density.max() <= 1


def test_a_large_grid_starts_from_a_coarser_one_unless_a_start_is_given():
    lines = []
    first = design((128, 128), target="k=0.3", phase_field=1, progress=lambda _, line: lines.append(line))
    assert lines[0].startswith("64x64 ") and lines[-1].startswith("128x128 ") and "/0.3, solid" in lines[0]
    again = design((128, 128), target="k=0.3", phase_field=1, start=first)
    assert again.counts["evaluations"] <= 3 and again.objective == pytest.approx(first.objective, rel=1e-4)


@pytest.mark.parametrize(
    ("grid", "options"),
    [
        ((64, 64), {"target": TARGET}),
        ((64, 64), {"target": "E=0.08,nu=-0.3", "seed": 1}),
        ((50, 70), {"target": [[0.4, 0.08], [0.08, 0.2]], "spacing": (1.4, 1)}),
        ((64, 48), {"target": [[42, 8, 6], [8, 25, 4], [6, 4, 10]], "solid": "E=210,nu=0.25"}),
        ((48, 48), {"target": TARGET, "volume": 0.45, "optimizer": "newton"}),
        ((96, 96), {"target": TARGET, "min_feature": 0.6, "spacing": 0.1}),
        ((24, 24, 24), {"target": "k=0.25"}),
        ((32, 32, 32), {"target": TARGET}),
    ],
)
def test_the_cell_is_on_target_and_can_be_made(grid, options):
    result = design(grid, **options)
    assert result.converged and result.solid.dtype == bool and result.solid.shape == grid
    assert true_error(result) <= 0.01 and result.miss == pytest.approx(true_error(result), abs=1e-4)
    assert (
        result.solid.mean() == result.volume == pytest.approx(options.get("volume", result.volume), rel=0.01)
    )
    if "spacing" not in options or "min_feature" in options:
        assert_can_be_made(result.solid, 6 if "min_feature" in options else 2)


@pytest.mark.parametrize(
    ("grid", "symmetry"), [((64, 48), "mirror"), ((64, 64), "square"), ((24,) * 3, "cubic")]
)
def test_symmetry_is_exact_in_the_voxels(grid, symmetry):
    result = design(grid, target=TARGET if len(grid) == 2 else "k=0.25", symmetry=symmetry)
    solid = result.solid
    assert all((solid == np.flip(solid, axis)).all() for axis in range(solid.ndim))
    assert symmetry == "mirror" or all((solid == solid.swapaxes(0, a)).all() for a in range(solid.ndim))
    assert true_error(result) <= 0.01


def test_the_stiffest_cell_nears_the_published_bound():
    result = design((128, 128), maximize="bulk", volume=0.5, plane="stress")
    bulk = result.stiffness[:2, :2].mean()
    assert 0.95 <= bulk / 0.1851852 <= 1.01 and result.volume == pytest.approx(0.5, rel=0.01)
    assert result.bound_shares["K"] == pytest.approx(bulk / 0.1851852, rel=0.015)
    assert "of the Hashin-Shtrikman bound" in str(result)
    assert_can_be_made(result.solid)


def test_the_best_conductor_is_a_foam_whose_cavities_are_reported():
    result = design((24, 24, 24), maximize="conductivity", volume=0.4)
    assert result.objective >= 0.9 * 2 * 0.4 / (3 - 0.4)  # Maxwell's
    assert sum(result.cavities) == (~result.solid).sum() and "Sealed cavities" in str(result)


def test_an_isotropic_optimum():
    c = design((64, 64), maximize="shear", volume=0.5, symmetry="isotropic").stiffness
    assert c[0, 0] - c[0, 1] == pytest.approx(2 * c[2, 2], rel=0.03) and c[2, 2] > 0.08


def test_the_most_auxetic_cell():
    result = design((64, 64), minimize="poisson")
    assert result.objective < -0.6 and result.constants["nu_xy"] < -0.5 and result.constants["E_x"] > 0.005
    assert_can_be_made(result.solid)


@pytest.mark.parametrize(
    ("function", "least"),
    [
        (lambda c: -c[0, 0], 0.33),
        (lambda c: -c[0, 0] * c[1, 1] * c[2, 2], 0.0015),
        (lambda c: -c[0, 2], 0.06),
    ],
)
def test_any_function_of_the_tensor(function, least):
    """Plates along x would be best for the first, and would not hold together."""
    result = design((64, 64), objective=function, volume=0.4)
    assert result.objective == pytest.approx(float(function(torch.from_numpy(result.stiffness))))
    assert -result.objective > least
    assert_can_be_made(result.solid)


def test_a_miss_is_never_a_success():
    """This target is within the bounds, but 16 x 16 voxels cannot make it."""
    with pytest.warns(MissedTarget, match="misses its target by"):
        result = design((16, 16), target="E=0.08,nu=-0.7", attempts=2)
    assert not result.converged and result.counts["attempts"] == 2 and "MISSED" in str(result)
    assert result.miss == pytest.approx(true_error(result), rel=1e-3) and result.miss > 0.01


def test_a_seed_fixes_the_result():
    first, again, other = (design((32, 32), target="k=0.3", seed=seed).solid for seed in (3, 3, 4))
    assert (first == again).all() and (first != other).any()


@pytest.mark.parametrize("kind", ["npy", "fortran", "result", "muTopOpt"])
def test_starts_are_resampled_from_any_source(kind, tmp_path):
    def waves(nx, ny):
        x, y = np.ogrid[:nx, :ny]
        return 0.5 + 0.2 * np.sin(2 * np.pi * x / nx) + 0.2 * np.cos(4 * np.pi * y / ny)

    path, options = tmp_path / "start.npy", {"target": "k=0.3", "phase_field": 1, "frames": 1}
    np.save(path, np.asfortranarray(waves(30, 50)) if kind == "fortran" else waves(30, 50))
    if kind == "result":
        stored = vars(Design.load(ROOT / "tests/samples/design-1.nc"))
        fields = {"density": waves(30, 50), "solid": waves(30, 50) > 0.5, "frames": None}
        Design(**stored | fields).save(path := tmp_path / "start.nc")
    if kind == "muTopOpt":  # as muGrid 1.6.1 lays it out
        with netCDF4.Dataset(path := tmp_path / "start.nc", "w", format="NETCDF3_64BIT_DATA") as file:
            for name, size in {"frame": None, "nx": 30, "ny": 50}.items():
                file.createDimension(name, size)
            file.createVariable("density", "f8", ("frame", "nx", "ny"))[:] = [
                0 * waves(30, 50),
                waves(30, 50),
            ]
    np.testing.assert_allclose(design((40, 24), start=path, **options).frames[0], waves(40, 24), atol=0.015)


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (np.ones((4, 4, 4)), "2D array"),
        (np.full((4, 4), 255), "from 0 to 1"),
        (np.full((4, 4), np.nan), "from 0 to 1"),
        (np.zeros((4, 4)), "all void"),
        ("missing.npy", "cannot read"),
        (__file__, "cannot read"),
    ],
)
def test_a_bad_start_is_named(start, cause):
    with pytest.raises(InputError, match=cause):
        design((16, 16), target=TARGET, start=start)


@pytest.mark.parametrize("shape", [(40, 36), (18, 16, 20)])
@pytest.mark.parametrize("feature", [2, 3])
def test_the_manufacturable_part_of_any_cell_can_be_made(shape, feature):
    joined_ones = 0
    for seed in range(6):
        noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1.8, mode="wrap")
        cell = noise < np.quantile(noise, 0.72)
        solid, joined = manufacturable(cell, Ball(feature, [1] * len(shape)))
        assert not (solid & ~cell).any()
        if joined:
            joined_ones += 1
            assert_can_be_made(solid, feature)
    assert joined_ones >= 3


def test_thin_members_that_carry_load_are_thickened_and_others_removed():
    cut = np.zeros((24, 24), bool)
    cut[:8, :8] = cut[4] = cut[:, 4] = True  # blocks, joined by lines
    cut[8:12, 1] = cut[15:18, 15:18] = True  # a whisker and an island
    ball = Ball(3, (1, 1))
    solid = Finisher(finishing_problem(cut.shape, target=TARGET), ball, cut, 0).solid
    assert not manufacturable(cut, ball).joined and not solid[11, 1] and not solid[16, 16]
    assert_can_be_made(solid, 3)


def test_hinges_and_cavities_across_the_boundary():
    for other in [(5, 5, 0), (5, 5, 5)]:
        pair = np.zeros((6, 6, 6), bool)
        pair[0, 0, 0] = pair[other] = True
        assert hinges(pair)[other] and hinges(~pair)[other]
    pair[5, 5, 5], pair[5, 0, 0] = False, True
    assert not hinges(pair).any() and cavities(~pair) == [2]
    pair[:, 0, 0] = True
    assert cavities(~pair) == []
