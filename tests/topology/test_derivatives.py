"""The objective against assembled elements, and its derivatives against finite differences."""

import itertools

import numpy as np
import pytest
import torch
from support import needs_gpu
from support.assembled import Assembled, hooke
from support.designs import stage_problem

from cellsmith import DesignProblem, InputError, design
from cellsmith.topology.problem.slabs import new_field
from cellsmith.topology.problem.surface import MovedSurface, Room
from cellsmith.voxels.geometry.level_set import LevelSet

GRIDS = {2: ((7, 19), (1.0, 0.7)), 3: ((4, 3, 5), (1.0, 1.5, 0.8))}
TARGETS = {"stiffness": "K=0.1,G=0.05", "conductivity": "k=0.3"}
WEIGHT = 0.7
# Between them, the kinds of problem have the defaults, whole powers, and fractions below and above 2.
CONSTANTS = {
    ("nodal", "stiffness"): {},
    ("nodal", "conductivity"): {"interface_width": 2.5, "void": 1e-2, "penalty": 1.5},
    ("element", "stiffness"): {"interface_width": 0.6, "void": 1e-3, "penalty": 3.5},
    ("element", "conductivity"): {"void": 0.1, "penalty": 1},
}
every_kind = pytest.mark.parametrize(
    ("dimension", "density", "physics"), list(itertools.product(GRIDS, ["nodal", "element"], TARGETS))
)


def problem_of(dimension, density, physics, precision="double"):
    shape, spacing = GRIDS[dimension]
    options = {"spacing": spacing, "density": density, "precision": precision, "device": "cpu"}
    return DesignProblem(
        shape, TARGETS[physics], phase_field=WEIGHT, **options, **CONSTANTS[density, physics]
    )


def fields(shape):
    """A density and two directions."""
    rng = np.random.default_rng(0)
    return rng.uniform(0.1, 0.9, shape), *rng.normal(size=(2, *shape))


def assert_near(found, expected, share):
    np.testing.assert_allclose(found, expected, rtol=0, atol=share * abs(np.asarray(expected)).max())


def corners(rho):
    return np.array([np.roll(rho, np.negative(at), range(rho.ndim)) for at in np.ndindex(*[2] * rho.ndim)])


def interface_energy(rho, spacing, nodal, width):
    """By Gauss quadrature of the interpolant, or by differences, on a cell of unit volume."""
    d = rho.ndim
    length = (rho.size * np.prod(spacing)) ** (1 / d)
    edges = np.array(spacing) / length
    eta = width / length

    def energy(value, slopes):
        steep = sum((slope / edge) ** 2 for slope, edge in zip(slopes, edges, strict=True))
        return np.mean(eta * steep + (value * (1 - value)) ** 2 / eta)

    if not nodal:
        return energy(rho, [np.roll(rho, -1, axis) - rho for axis in range(d)])
    points, weights = np.polynomial.legendre.leggauss(4)
    high, result = np.array(list(np.ndindex(*[2] * d))), 0
    for at in map(list, np.ndindex(*[4] * d)):
        hats = np.where(high, 1 + points[at], 1 - points[at]) / 2
        shapes = [hats.prod(1), *((2 * high[:, a] - 1) * np.delete(hats, a, 1).prod(1) for a in range(d))]
        value, *slopes = np.tensordot(shapes, corners(rho), 1)
        result += np.prod(weights[at] / 2) * energy(value, slopes)
    return result


@every_kind
def test_the_objective_is_that_of_assembled_elements(dimension, density, physics):
    (shape, spacing), elastic = GRIDS[dimension], physics == "stiffness"
    problem, rho = problem_of(dimension, density, physics), fields(shape)[0]
    given = {"interface_width": max(spacing), "void": 1e-6, "penalty": 2} | CONSTANTS[density, physics]
    width, void, penalty = given.values()
    scale = void + (1 - void) * (corners(rho).mean(0) if density == "nodal" else rho) ** penalty
    solid = hooke(dimension, 1, 0.3) if elastic else np.eye(dimension)
    tensor = Assembled(scale[..., None, None] * solid, spacing, elastic, hybrid=False).tensor()
    normal = np.arange(len(solid)) < dimension
    target = 0.3 * np.eye(dimension)
    if elastic:
        target = (0.1 - 0.1 / dimension) * np.outer(normal, normal) + 0.05 * np.diag(1 + normal)
    twice = (2 - normal)[:, None]  # a shear stress stands twice in its tensor
    misfit = ((twice * (tensor - target) ** 2).sum(0) / (twice * target**2).sum(0)).sum()
    expected = misfit + WEIGHT * interface_energy(rho, spacing, density == "nodal", width)
    assert problem.value_and_gradient(rho)[0] == pytest.approx(expected, rel=1e-8)
    assert_near(problem.tensor, tensor, 1e-8)


@every_kind
def test_derivatives_match_finite_differences(dimension, density, physics):
    problem, (rho, v, w), h = problem_of(dimension, density, physics), fields(GRIDS[dimension][0]), 1e-4
    (above, steeper), (below, flatter) = (problem.value_and_gradient(rho + s * h * v) for s in (1, -1))
    gradient = problem.value_and_gradient(rho)[1]
    assert (gradient * v).sum() == pytest.approx((above - below) / (2 * h), rel=1e-5)
    product = problem.hessian_product(v)
    assert_near(product, (steeper - flatter) / (2 * h), 1e-4)
    assert (product * w).sum() == pytest.approx((problem.hessian_product(w) * v).sum(), rel=1e-6)


@every_kind
def test_single_precision_agrees_with_double(dimension, density, physics):
    rho, v, _ = map(torch.from_numpy, fields(GRIDS[dimension][0]))
    single, double = (
        [*problem.value_and_gradient(rho), problem.hessian_product(v)]
        for problem in (problem_of(dimension, density, physics, name) for name in ("single", "double"))
    )
    for found, expected, share in zip(single, double, (1e-6, 1e-3, 1e-3), strict=True):
        assert found.dtype == torch.float64
        assert_near(found, expected, share)


@pytest.mark.parametrize(
    "goal",
    [
        {"target": "E=0.1,nu=-0.2", "volume": 0.5},
        {"target": [[0.3, 0.1], [0.1, 0.2]]},
        {"maximize": "shear", "volume": 0.4, "symmetry": "isotropic"},
        {"minimize": "poisson"},
        {"objective": lambda c: c[0, 1] / c[2, 2] - c[0, 0].log(), "volume": 0.4},
    ],
)
def test_derivatives_through_the_filter_and_both_projections(goal):
    problem = stage_problem((12, 10), stage=1, precision="double", **goal)
    problem.objective.set_price(0.0 if "maximize" in goal else 0.1)
    grid = problem.grid
    x, v = (problem.symmetry.average(torch.from_numpy(field)) for field in fields(grid.shape)[:2])

    def at(point):
        value, gradient = problem.evaluate(point, 1e-16), new_field(grid)
        problem.linearize(point)
        problem.model(point, None, gradient)
        return value, gradient

    (above, steeper), (below, flatter), (_, gradient) = (at(x + h * v) for h in (1e-4, -1e-4, 0))
    assert float(problem.mean(gradient, v)) == pytest.approx(float(above - below) / 2e-4, rel=1e-5)
    if "target" not in goal:  # a target's Hessian is Gauss and Newton's
        assert_near(problem.product(x, v, new_field(grid), 1e-16), (steeper - flatter) / 2e-4, 1e-4)


def test_derivatives_of_a_surface_that_rests_on_a_guard():
    problem = stage_problem((14, 12), stage=-1, precision="double", target="K=0.2,G=0.1", symmetry="none")
    grid = problem.grid
    hole = 4.1 - np.hypot(*np.indices(grid.shape) - 5.7)
    highest = np.where(np.arange(12) < 6, hole - 0.2, np.inf)
    problem.realizations = [MovedSurface(grid, Room(LevelSet(hole, (1, 1)), hole - np.inf, highest))]
    x, v = (torch.from_numpy(field) for field in fields(grid.shape)[:2])
    above, below, _ = (float(problem.evaluate(x + h * v, 1e-16)) for h in (1e-5, -1e-5, 0))
    problem.linearize(x)
    problem.model(x, None, gradient := new_field(grid))
    assert float(problem.mean(gradient, v)) == pytest.approx((above - below) / 2e-5, rel=1e-4)


@pytest.mark.parametrize(
    ("shape", "physics", "symmetry", "solves"),
    [
        ((8, 6), "stiffness", "mirror", 2),
        ((7, 7), "stiffness", "square", 1),
        ((4, 5, 6), "stiffness", "mirror", 3),
        ((6, 6, 4), "stiffness", "square", 2),
        ((6, 6, 6), "stiffness", "cubic", 1),
        ((4, 5, 6), "conductivity", "mirror", 1),
        ((5, 5, 5), "conductivity", "cubic", 1),
    ],
)
@pytest.mark.parametrize("density", ["nodal", "element"])
def test_symmetry_gives_the_same_with_fewer_solves(shape, physics, symmetry, solves, density):
    options = {"target": TARGETS[physics], "phase_field": 1, "density": density, "precision": "double"}
    x = torch.from_numpy(fields(shape)[0])
    results = []
    for kind in (symmetry, "none"):
        problem = stage_problem(shape, symmetry=kind, **options)
        problem.evaluate(problem.symmetry.average(x), 1e-16)
        problem.linearize(x)
        results.append((len(problem.symmetry.solved), problem.base, problem.jacobian.energies))
    (few, *saving), (many, *plain) = results
    assert (few, many) == (solves, problem.physics.cases)
    for found, expected in zip(saving, plain, strict=True):
        assert_near(found, expected, 1e-6)


def test_a_flat_interface_costs_a_third_of_its_area():
    """Its profile is the logistic curve of the given width (Modica and Mortola)."""
    slab = 1 / (1 + np.exp((abs(np.arange(96.0) - 48) - 24) / 3))
    rho = np.tile(slab[:, None], (1, 6))
    problems = [DesignProblem(rho.shape, "k=0.3", phase_field=w, interface_width=3) for w in (1, 2)]
    once, twice = (problem.value_and_gradient(rho)[0] for problem in problems)
    area = 2 * 6 / np.sqrt(rho.size)
    assert twice - once == pytest.approx(area / 3, rel=0.01)


@pytest.mark.parametrize("penalty", [1, 1.5, 2.5])
def test_derivatives_are_finite_in_void_and_just_beyond(penalty):
    rho, direction, _ = fields((8, 8))
    rho[:3, :3] = -1e-6
    rho[4:7, 4:7] = 0
    problem = DesignProblem((8, 8), "k=0.3", penalty=penalty, void=1e-3)
    value, gradient = problem.value_and_gradient(rho)
    assert np.isfinite(value + gradient + problem.hessian_product(direction)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"void": 1e-3}, "void is an option of the phase-field problem"),
        ({"penalty": 3}, "penalty is an option of the phase-field problem"),
        ({"interface_width": 2}, "interface_width is an option of the phase-field problem"),
        ({"phase_field": 1, "interface_width": 1 / 8}, "in the units of the spacing"),
        ({"phase_field": 1, "interface_width": 9}, r"the cell's length \(8\)"),
        ({"phase_field": 1, "void": 0}, "void must be a number from 1e-09 to 0.5"),
        ({"phase_field": 1, "penalty": 0.5}, "penalty must be a number from 1 to 10"),
    ],
)
def test_constants_that_cannot_act_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        design((8, 8), target="k=0.3", **options)


def test_flat_arrays_are_taken_and_misuse_is_named():
    problem, rho = problem_of(2, "nodal", "stiffness"), fields(GRIDS[2][0])[0]
    with pytest.raises(InputError, match="value_and_gradient first"):
        problem.hessian_product(rho)
    with pytest.raises(InputError, match=r"shape \(19, 7\)"):
        problem.value_and_gradient(rho.T)
    assert_near(problem.value_and_gradient(rho.ravel())[1], problem.value_and_gradient(rho)[1].ravel(), 1e-7)


def test_the_precision_may_have_any_letter_case():
    upper, lower = (DesignProblem((8, 8), {"k": 0.3}, precision=name) for name in ("DOUBLE", "double"))
    assert upper.tolerance == lower.tolerance


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_host_constants_work_and_answers_come_back_where_the_density_is(device):
    def objective(tensor):
        return ((tensor - 0.1 * torch.eye(3)) ** 2).sum()

    host = torch.from_numpy(np.random.default_rng(0).uniform(0.2, 0.8, (8, 8)))
    reference = DesignProblem((8, 8), objective=objective, device="cpu")
    problem = DesignProblem((8, 8), objective=objective, device=device)
    expected = (*reference.value_and_gradient(host), reference.hessian_product(host), reference.tensor)
    for density in (host, host.to(device)):
        found = (*problem.value_and_gradient(density), problem.hessian_product(density), problem.tensor)
        for answer, right in zip(found, expected, strict=True):
            assert answer.device == density.device
            torch.testing.assert_close(answer.cpu(), right, rtol=0, atol=1e-3 * float(right.abs().max()))


@pytest.mark.parametrize("density", ["x", [[1, 1], [1]], np.full((4, 4), np.nan)])
def test_a_density_must_be_finite_numbers(density):
    with pytest.raises(InputError, match=r"the density .* number"):
        DesignProblem((4, 4), target="k=0.3").value_and_gradient(density)
