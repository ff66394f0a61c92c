"""Whole designs, checked on finer grids, by SciPy's morphology and against published bounds."""

import netCDF4
import numpy as np
import pytest
import torch
from scipy import ndimage
from support import ROOT, data
from support.designs import true_tensor, worst_mode

from cellsmith import Design, DesignProblem, InputError, design, homogenize
from cellsmith.topology.design import MissedTarget
from cellsmith.topology.making import verification

TARGET = "K=0.1,G=0.05"
pytestmark = pytest.mark.filterwarnings("error::cellsmith.topology.design.MissedTarget")


def true_error(result):
    """The reported tensor must be the true one too."""
    tensor = true_tensor(result)
    assert worst_mode(result.tensor, tensor) <= result.uncertainty + 0.003  # for the ramp's own error
    return worst_mode(tensor, result.target)


def middle(tiled):
    return tiled[tuple(slice(n // 3, 2 * n // 3) for n in tiled.shape)]


def assert_can_be_made(result, feature=2):
    """All of a cell is joined to its neighbours, and still is when half the feature's width is taken off."""
    zoom = 4 if result.solid.ndim == 2 else 1
    solid = ndimage.zoom(result.part.values, zoom, order=3, mode="grid-wrap", grid_mode=True) < 0
    tiled = np.tile(solid, [3] * solid.ndim)
    core = ndimage.distance_transform_edt(tiled) > 0.4 * feature * zoom
    for cells in (tiled, core):
        labels = ndimage.label(cells, np.ones([3] * solid.ndim))[0]
        (piece,) = np.unique(middle(labels)[middle(cells)])
        assert all((labels.take([0, -1], axis) == piece).any() for axis in range(solid.ndim))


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
    ("grid", "options", "symmetry"),
    [
        ((50, 70), {"target": [[0.4, 0.08], [0.08, 0.2]], "spacing": (1.4, 1)}, "none"),
        ((48, 36), {"target": [[42, 8, 6], [8, 25, 4], [6, 4, 10]], "solid": "E=210,nu=0.25"}, "none"),
        ((41, 32), {"target": "K=0.2,G=0.08", "solid": "E=1,nu=0.49", "plane": "stress"}, "mirror"),
        ((32, 32), {"target": TARGET, "volume": 0.45, "optimizer": "newton", "max_evaluations": 6}, "square"),
        ((64, 64), {"target": TARGET, "min_feature": 0.4, "spacing": 0.1}, "square"),
        ((16, 16, 16), {"target": "k=0.3"}, "cubic"),
    ],
)
def test_the_part_is_on_target_and_can_be_made(grid, options, symmetry):
    result = design(grid, **options)
    solid = result.solid
    assert result.converged and solid.dtype == bool and solid.shape == grid
    assert true_error(result) <= 0.01 and result.miss == pytest.approx(
        worst_mode(result.tensor, result.target)
    )
    assert result.volume == pytest.approx(options.get("volume", result.part.volume), rel=0.01)
    assert result.symmetry == symmetry
    assert symmetry == "none" or all((solid == np.flip(solid, axis)).all() for axis in range(solid.ndim))
    assert symmetry in ("none", "mirror") or all(
        (solid == solid.swapaxes(0, a)).all() for a in range(solid.ndim)
    )
    assert_can_be_made(result, 4 if "min_feature" in options else 2)


def test_an_auxetic_is_light():
    result = design((64, 64), target="E=0.08,nu=-0.3")
    assert true_error(result) <= 0.01 and result.volume <= 0.45
    assert f"{result.volume_over_bound:.2f} times the least" in str(result)
    solid = result.part.samples((128, 128)) < 0
    loaded = [homogenize(solid, ["0:void", "1:E=1,nu=0.3"], load=load).fields for load in ("xx", "yy", "xy")]
    energies = sum((fields["stress"] * fields["strain"]).sum(-1)[solid] for fields in loaded)
    assert np.mean(energies < 0.01 * energies.mean()) < 0.02  # hardly any solid carries nothing


def test_material_to_spare_makes_a_simple_cell():
    result = design((48, 48), target="E=0.1,nu=0.3", volume=0.6, max_evaluations=8)
    assert result.converged and result.form.area < 5 * 48


def test_a_stiff_target_takes_a_foam_near_the_published_bound():
    result = design(
        (24, 24, 24), target="K=0.1169591,G=0.058", max_evaluations=6
    )  # the bound on K at a volume of 0.3
    assert result.converged and 0.297 < result.volume < 0.34
    assert result.volume_over_bound == pytest.approx(result.volume / 0.3)


def test_a_soft_mode_is_met_too():
    result = design((64, 64), target="K=0.06,G=0.003", plane="stress")
    assert true_error(result) <= 0.01


def test_a_part_that_cannot_be_told_to_be_on_target_has_missed(monkeypatch):
    monkeypatch.setattr(verification, "DOUBT", 1e3)
    monkeypatch.setattr(verification, "MOST_VOXELS", 0)
    with pytest.warns(MissedTarget, match="may miss its target"):
        result = design((24, 24), target="k=0.3", attempts=1)
    assert result.miss < 0.01 < result.miss + result.uncertainty


def test_the_stiffest_cell_nears_the_published_bound():
    result = design((128, 128), maximize="bulk", volume=0.5, plane="stress")
    bulk = result.stiffness[:2, :2].mean()
    assert 0.95 <= bulk / 0.1851852 <= 1.01 and result.volume == pytest.approx(0.5, rel=0.01)
    assert result.bound_shares["K"] == pytest.approx(bulk / 0.1851852, rel=0.015)
    assert "of the Hashin-Shtrikman bound" in str(result)
    assert_can_be_made(result)


def test_the_best_conductor_is_a_foam_whose_cavities_are_reported():
    result = design((20, 20, 20), maximize="conductivity", volume=0.4, max_evaluations=5)
    assert result.objective >= 0.9 * 2 * 0.4 / (3 - 0.4)  # Maxwell's
    assert sum(result.cavities) == pytest.approx(0.6 * 20**3, rel=0.05) and "Sealed cavities" in str(result)


def test_an_isotropic_optimum():
    c = design((64, 64), maximize="shear", volume=0.5, symmetry="isotropic").stiffness
    assert c[0, 0] - c[0, 1] == pytest.approx(2 * c[2, 2], rel=0.03) and c[2, 2] > 0.08


def test_the_most_auxetic_cell():
    result = design((64, 64), minimize="poisson", volume=0.35, min_feature=3)
    assert result.objective < -0.6 and result.constants["nu_xy"] < -0.5 and result.constants["E_x"] > 0.005
    angles = np.linspace(0, np.pi, 1000, endpoint=False)
    c, s = np.cos(angles), np.sin(angles)
    strains = np.linalg.solve(result.tensor, [c * c, s * s, c * s])
    ratios = -(strains * [s * s, c * c, -c * s]).sum(0) / (strains * [c * c, s * s, c * s]).sum(0)
    assert result.objective == pytest.approx(ratios.mean()) and f"{ratios.mean():.4g}" in str(result)
    assert_can_be_made(result)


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
    assert_can_be_made(result)


def test_a_miss_is_never_a_success():
    """This target is within the bounds, but 16 x 16 voxels cannot make it."""
    with pytest.warns(MissedTarget, match="misses its target by"):
        result = design((16, 16), target="E=0.08,nu=-0.7", attempts=2)
    assert not result.converged and result.counts["attempts"] == 2 and "MISSED" in str(result)
    assert result.miss == pytest.approx(true_error(result), rel=0.02) and result.miss > 0.01


def test_symmetry_is_dropped_after_a_miss_and_never_forced_on_a_start():
    quick = {"target": "k=0.3", "max_evaluations": 2}
    with pytest.warns(MissedTarget):
        frames = design((16, 16), attempts=2, frames=1, **quick | {"target": "E=0.05,nu=-0.8"}).frames
    first, last = (np.allclose(frame, frame.T, atol=1e-5) for frame in frames[[0, -1]])
    assert first and not last
    x, y = np.ogrid[0.5:16, 0.5:16]
    for shift, symmetry in [(0, "mirror"), (3, "none")]:
        start = 0.5 + 0.2 * np.cos(np.pi * (x + shift) / 8) + 0.3 * np.cos(np.pi * y / 4)
        assert design((16, 16), start=start, tolerance=0.9, **quick).symmetry == symmetry


def test_a_seed_fixes_the_result():
    first, again, other = (
        design((32, 32), target="k=0.3", seed=seed, max_evaluations=4).density for seed in (3, 3, 4)
    )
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
