"""The hybrid element, anisotropic phases and thermal expansion, from the call to the physical answer."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from support import ROOT, data
from support.assembled import Assembled, hooke

from cellsmith import Homogenized, homogenize
from cellsmith.core.device import choose_device
from cellsmith.voxels.physics.physics import LinearElasticity
from cellsmith.voxels.solver.filling import filled_solver
from cellsmith.voxels.solver.grid import Grid

PAIRS = [(0, 0), (1, 1), (2, 2), (1, 2), (0, 2), (0, 1)]
PLACES = np.array([[0, 5, 4], [5, 1, 3], [4, 3, 2]])
IN_PLANE = np.ix_([0, 1, 5], [0, 1, 5])
COPPER = {"C11": 168.4, "C12": 121.4, "C44": 75.4}


def as_strain(alpha):
    return np.array([alpha[i, j] * (1 if i == j else 2) for i, j in PAIRS])


def turned(tensor, euler):
    """By way of the full tensor, and SciPy's rotation."""
    r = Rotation.from_euler("ZXZ", euler, degrees=True).as_matrix()
    if len(tensor) == 3:
        return r @ tensor @ r.T
    full = np.einsum("ia,jb,kc,ld,abcd->ijkl", r, r, r, r, tensor[PLACES[..., None, None], PLACES])
    return np.array([[full[*a, *b] for b in PAIRS] for a in PAIRS])


def crystals(count, rows, random):
    """Phases without any symmetry, and their tensors and expansions in the image's axes."""
    phases = {}
    tensors = []
    alphas = []
    for label in range(count):
        root = np.eye(rows) + random.uniform(-0.3, 0.3, (rows, rows))
        tensor = random.uniform(1, 5) * root @ root.T
        alpha = np.diag(random.uniform(-1, 3, 3))
        euler = random.uniform(0, 360, 3)
        phases[label] = (
            {"C": tensor, "alpha": alpha, "euler": euler} if rows == 6 else {"k": tensor, "euler": euler}
        )
        tensors.append(turned(tensor, euler))
        alphas.append(as_strain(turned(alpha, euler)))
    return phases, np.array(tensors), np.array(alphas)


def laminate(tensors, shares, across):
    """The responses `across` the layers and the other strains are uniform, so their hybrid form is a mean."""

    def exchanged(tensor):
        strains = np.eye(len(tensor))
        responses = tensor.copy()
        strains[across] = tensor[across]
        responses[across] = np.eye(len(tensor))[across]
        return responses @ np.linalg.inv(strains)

    return exchanged(np.tensordot(shares, [exchanged(tensor) for tensor in tensors], 1))


def layers(axis, count):
    """Of unequal thickness, on a grid whose axes the solver permutes."""
    labels = np.repeat(range(count), range(1, count + 1))
    shape = [2, 4, 3]
    shape[axis] = len(labels)
    return np.broadcast_to(labels.reshape(-1, *[1] * (2 - axis)), shape), np.bincount(labels) / len(labels)


@pytest.mark.parametrize("axis", range(3))
def test_a_laminate_of_turned_crystals_is_exact(axis):
    phases, tensors, alphas = crystals(4, 6, np.random.default_rng(axis))
    labels, shares = layers(axis, 4)
    result = homogenize(labels, phases, boundary="periodic", tolerance=1e-6)
    exact = laminate(tensors, shares, PLACES[axis])
    np.testing.assert_allclose(result.tensor, exact, atol=2e-6 * exact.max())
    # The temperature is one more strain that all layers share.
    stresses = np.einsum("pvw,pw->pv", tensors, alphas)[..., None]
    bordered = np.block([[tensors, stresses], [stresses.mT, np.ones((4, 1, 1))]])
    alpha = np.linalg.solve(exact, laminate(bordered, shares, PLACES[axis])[:6, 6])
    np.testing.assert_allclose(as_strain(result.thermal_expansion), alpha, atol=2e-4 * abs(alpha).max())


def test_a_laminate_of_turned_conductors_is_exact():
    phases, tensors, _ = crystals(3, 3, np.random.default_rng(0))
    labels, shares = layers(1, 3)
    result = homogenize(labels, phases, boundary="periodic")
    np.testing.assert_allclose(result.tensor, laminate(tensors, shares, [1]), atol=1e-5 * tensors.max())


@pytest.mark.parametrize("poisson", [0.3, 0.4999999])
def test_a_uniform_cell_gives_its_shear_modulus_back(poisson):
    tensor = homogenize(np.ones((4, 4, 4), int), {1: {"E": 3, "nu": poisson}}).tensor
    assert (tensor[0, 0] - tensor[0, 1]) / 2 == pytest.approx(1.5 / (1 + poisson), rel=1e-5)


@pytest.mark.parametrize(("plane", "element"), [("strain", "hybrid"), ("stress", "hybrid"), ("strain", "q1")])
def test_many_crystals_and_void_in_2d_match_assembled_elements(plane, element):
    random = np.random.default_rng(1)
    phases, tensors, _ = crystals(300, 6, random)
    flat = tensors[:, *IN_PLANE] if plane == "strain" else np.linalg.inv(np.linalg.inv(tensors)[:, *IN_PLANE])
    labels = random.integers(300, size=(37, 6)).repeat(2, 0)
    labels[::5, 2] = 300
    materials = np.concatenate([flat, np.zeros((1, 3, 3))])[labels]
    options = {"plane": plane, "element": element, "boundary": "periodic", "spacing": (1, 2)}
    result = homogenize(labels, phases | {300: "void"}, load="xy", **options)
    expected = Assembled(materials, (1, 2), elastic=True, hybrid=element == "hybrid").tensor()
    np.testing.assert_allclose(result.tensor, expected, atol=1e-5 * expected.max())
    stress = np.einsum("xyvw,xyw->xyv", materials, result.fields["strain"])
    np.testing.assert_allclose(result.fields["stress"], stress, atol=1e-5 * abs(stress).max())


def test_any_number_of_poisson_ratios_matches_assembled_elements():
    random = np.random.default_rng(2)
    constants = list(zip(random.uniform(1, 9, 5), [-0.5, 0.0, 0.3, 0.45, 0.499], strict=True))
    labels = random.integers(5, size=(4, 3, 19))
    phases = {label: {"E": young, "nu": nu} for label, (young, nu) in enumerate(constants)}
    materials = np.array([hooke(3, *pair) for pair in constants])[labels]
    expected = Assembled(materials, (1, 1, 1), elastic=True).tensor()
    result = homogenize(labels, phases, boundary="periodic")
    np.testing.assert_allclose(result.tensor, expected, atol=1e-5 * expected.max())


def test_the_higher_modes_hold_the_energy_that_the_mean_strains_lack():
    random = np.random.default_rng(3)
    _, tensors, _ = crystals(3, 6, random)
    rows = random.integers(3, size=(3, 4, 5)).astype(np.uint8)
    grid = Grid.of(rows.shape, choose_device("cpu"))
    solver = filled_solver(grid, LinearElasticity(3), tensors, rows, hybrid=True)
    solver.u.copy_(torch.tensor(random.normal(size=solver.u.shape)))
    strains = Assembled(tensors[rows], (1, 1, 1), elastic=True).gauss_strains(solver.u.numpy()).mean(1)
    of_means = (strains.mT @ tensors[rows.ravel()] @ strains).mean(0)
    whole = solver.tensor()
    np.testing.assert_allclose(whole - solver.energies.higher_part(), of_means, atol=1e-5 * whole.max())


def test_a_beam_one_voxel_thick_bends_as_beam_theory_says():
    """A square lattice is sheared by bending its bars, which q1 makes half as stiff again."""
    labels = np.zeros((60, 60), int)
    labels[0] = labels[:, 0] = 1
    options = {"plane": "stress", "boundary": "periodic", "tolerance": 1e-4}
    hybrid, plain = (
        homogenize(labels, ["0:void", "1:E=1,nu=0.3"], element=e, **options).tensor[2, 2]
        for e in ("hybrid", "q1")
    )
    assert hybrid == pytest.approx(0.5 / 59**3, rel=0.04)
    assert plain > 1.4 * hybrid


@pytest.mark.parametrize(("poisson", "b_bar"), [(0.49, 3.26), (0.499, 3.37), (0.4995, 3.375), (0.4999, 3.38)])
def test_rubber_around_a_sphere_agrees_with_fans(poisson, b_bar):
    labels = np.load(data("faults/sphere32.npy"))
    result = homogenize(labels, {0: {"E": 3, "nu": poisson}, 1: "E=3000,nu=0.2"})
    assert (result.tensor[0, 0] - result.tensor[0, 1]) / 2 == pytest.approx(b_bar, rel=0.03)
    assert result.iterations.max() <= 100


@pytest.mark.parametrize("boundary", ["periodic", "mirror"])
def test_in_rubber_the_tolerance_holds_for_every_stretch(boundary):
    x, y = np.indices((24, 24))
    labels = np.hypot(x - 11.5, y - 11.5) < 8
    phases = {0: "E=3,nu=0.4999", 1: "E=3000,nu=0.2"}
    found = homogenize(labels, phases, boundary=boundary).tensor
    exact = homogenize(labels, phases, boundary=boundary, precision="double", tolerance=1e-11).tensor
    np.testing.assert_allclose(np.linalg.eigvalsh(found), np.linalg.eigvalsh(exact), rtol=1e-5)


def test_in_a_rubber_net_that_carries_only_some_loads_the_tolerance_holds():
    x, y, z = np.indices((24, 24, 3))
    net = (((x + y) % 24 < 2) | ((x - y) % 24 < 2)) & (z > 0)
    phases = {0: "void", 1: "E=1,nu=0.49"}
    found = homogenize(net, phases, boundary="periodic").tensor
    exact = homogenize(net, phases, boundary="periodic", precision="double", tolerance=1e-11).tensor
    np.testing.assert_allclose(np.linalg.eigvalsh(found)[3:], np.linalg.eigvalsh(exact)[3:], rtol=1e-5)


@pytest.mark.parametrize("poisson", [0.35, 0.499])
def test_two_phases_expand_as_levin_says(poisson):
    labels = np.random.default_rng(4).random((8, 7, 9)) < 0.3
    phases = {0: {"E": 3, "nu": poisson, "alpha": 6e-5}, 1: {"E": 70, "nu": 0.2, "alpha": 5e-6}}
    result = homogenize(labels, phases, boundary="periodic")
    soft, stiff = (1 - 2 * poisson) / 3, 0.6 / 70  # the linear strain under a unit tension from all sides
    identity = as_strain(np.eye(3))
    under_tension = np.linalg.solve(result.tensor, identity)
    levin = 6e-5 * identity + (5e-6 - 6e-5) / (stiff - soft) * (under_tension - soft * identity)
    np.testing.assert_allclose(as_strain(result.thermal_expansion), levin, atol=1e-5 * abs(levin).max())


@pytest.mark.parametrize("boundary", ["periodic", "mirror"])
def test_the_expansion_of_many_phases_meets_the_tolerance(boundary):
    random = np.random.default_rng(0)
    labels = random.integers(20, size=(8, 8)).repeat(3, 0).repeat(3, 1)
    phases = {i: {"E": 1 + i, "nu": 0.02 * i, "alpha": random.normal()} for i in range(20)}
    found = homogenize(labels, phases, boundary=boundary).thermal_expansion.diagonal()
    exact = homogenize(labels, phases, boundary=boundary, precision="double", tolerance=1e-11)
    np.testing.assert_allclose(found, exact.thermal_expansion.diagonal(), atol=1e-5 * abs(found).max())


def test_a_mirrored_cell_expands_as_its_mirrored_image():
    labels = np.random.default_rng(5).integers(3, size=(7, 9))
    phases = ["0:E=1,nu=0.3,alpha=5", "1:E=9,nu=0.3,alpha=1", "2:E=3,nu=0.3,alpha=-1"]
    image = np.pad(labels, [(0, 7), (0, 9)], "symmetric")
    whole = homogenize(image, phases, boundary="periodic", tolerance=1e-9, precision="double")
    found = homogenize(labels, phases, boundary="mirror").thermal_expansion
    np.testing.assert_allclose(found.diagonal(), whole.thermal_expansion.diagonal(), rtol=1e-5)


@pytest.mark.parametrize("boundary", ["periodic", "mirror"])
@pytest.mark.parametrize(("plane", "lateral"), [("stress", 0), ("strain", 0.25 * 4)])
def test_one_porous_solid_expands_freely(plane, lateral, boundary):
    """Held along z, it expands more in the plane."""
    labels = np.random.default_rng(6).random((9, 11)) < 0.85
    solid = "E=2,nu=0.25,alpha=1 2 4,angle=30"
    result = homogenize(labels, {0: "void", 1: solid}, plane=plane, boundary=boundary)
    expected = turned(np.diag([1.0, 2, 4]), (30, 0, 0))[:2, :2] + lateral * np.eye(2)
    np.testing.assert_allclose(result.thermal_expansion, expected, atol=1e-9)


def test_nothing_is_said_of_the_expansion_across_a_gap():
    result = homogenize([[0, 0, 0], [1, 1, 1]], ["0:void", "1:E=1,nu=0.3,alpha=2"], plane="stress")
    assert result.thermal_expansion[1, 1] == pytest.approx(2)
    assert np.isnan(result.thermal_expansion[0]).all()


@pytest.mark.parametrize("boundary", ["periodic", "mirror"])
def test_the_last_stretch_of_cubic_grains_follows_from_the_others(boundary):
    random = np.random.default_rng(0)
    labels = np.arange(36).reshape(6, 6).repeat(25, 0).repeat(25, 1)
    phases = {grain: COPPER | {"angle": random.uniform(0, 90)} for grain in range(36)}
    found = homogenize(labels, phases, boundary=boundary)
    exact = homogenize(labels, phases, boundary=boundary, precision="double", tolerance=1e-11)
    assert found.converged and found.iterations.min() <= 2 < np.median(found.iterations)
    np.testing.assert_allclose(found.tensor.diagonal(), exact.tensor.diagonal(), rtol=1e-5)
    np.testing.assert_allclose(found.tensor[:2, :2].sum(), 2 * (168.4 + 121.4), rtol=1e-5)


def test_cubic_grains_have_the_bounds_of_hashin_and_shtrikman():
    """Their closed form for a polycrystal without texture, which the icosahedral group averages to."""
    eulers = (Rotation.create_group("I") * Rotation.random(rng=0)).as_euler("ZXZ", degrees=True)
    phases = {label: COPPER | {"euler": euler, "alpha": 1.7e-5} for label, euler in enumerate(eulers)}
    result = homogenize(np.arange(60).reshape(3, 4, 5), phases, boundary="periodic")
    bulk = (168.4 + 2 * 121.4) / 3
    low, high = (168.4 - 121.4) / 2, 75.4
    low_beta, high_beta = (-3 * (bulk + 2 * g) / (5 * g * (3 * bulk + 4 * g)) for g in (low, high))
    expected = {
        "reuss": 5 / (2 / low + 3 / high),
        "hashin_shtrikman_lower": low + 3 / (5 / (high - low) - 4 * low_beta),
        "hashin_shtrikman_upper": high + 2 / (5 / (low - high) - 6 * high_beta),
        "voigt": (2 * low + 3 * high) / 5,
    }
    assert result.bounds["G"] == pytest.approx(expected)
    assert result.constants["K"] == pytest.approx(bulk, rel=1e-5)
    np.testing.assert_allclose(result.thermal_expansion, 1.7e-5 * np.eye(3), atol=1e-12)


def test_a_computed_crystal_is_turned_and_its_result_stands_alone(tmp_path):
    source = tmp_path / "my elastic.json"
    source.write_bytes((ROOT / "tests/samples/elastic-1.json").read_bytes())
    labels = np.arange(3).reshape(1, 1, 3)
    phases = [f"{label}:{source}:silicon,euler={45 + 90 * label},0,0" for label in range(3)]
    homogenize(labels, phases, boundary="periodic").save(tmp_path / "result.json")
    source.unlink()
    stored = Homogenized.load(tmp_path / "result.json")
    own = np.array(stored.phases[0].stiffness)
    assert own[0, 0] == pytest.approx(154.4726)
    np.testing.assert_allclose(stored.tensor, turned(own, (45, 0, 0)), atol=0.01)
