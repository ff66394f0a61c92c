"""`homogenize` against exact, published and assembled values."""

import itertools

import numpy as np
import pytest
from support import data
from support.assembled import Assembled, hooke

from cellsmith import InputError, homogenize, read_image
from cellsmith.voxels.homogenize import NotConverged

TWO = {0: {"E": 1.0, "nu": 0.3}, 1: {"E": 10.0, "nu": 0.3}}
POROUS = {0: "void", 1: {"E": 1.0, "nu": 0.3}}
CONDUCTING = {0: {"k": 1.0}, 1: {"k": 10.0}}


def laminate(axis, shape=(6, 10, 8)):
    return (np.indices(shape)[axis] >= shape[axis] // 2).astype(int)


def gyroid(n):
    x, y, z = np.meshgrid(*[(np.arange(n) + 0.5) * 2 * np.pi / n] * 3, indexing="ij", sparse=True)
    return abs(np.sin(x) * np.cos(y) + np.sin(y) * np.cos(z) + np.sin(z) * np.cos(x)) < 0.45


@pytest.mark.parametrize("axis", range(3))
def test_laminates_are_exact(axis):
    along, (a, b) = 6.4935064935, np.delete(range(3), axis)
    expected = np.diag([along] * 3 + [0.6993006993] * 3)
    expected[axis, :3] = expected[:3, axis] = 1.0489510490
    expected[a, b] = expected[b, a] = 2.2627372627
    expected[axis, axis], expected[3 + axis, 3 + axis] = 2.4475524476, 2.1153846154
    result = homogenize(laminate(axis), TWO, precision="double", tolerance=1e-11)
    np.testing.assert_allclose(result.stiffness, expected, atol=1e-9)
    result = homogenize(laminate(axis), CONDUCTING)
    np.testing.assert_allclose(
        result.conductivity, np.diag(np.where(np.eye(3)[axis], 20 / 11, 5.5)), atol=1e-5
    )
    assert result.stiffness is None and result.fractions == {0: 0.5, 1: 0.5}


def test_chfem_in_2d():
    labels = np.fromfile(data("voxels/chfem_2d_100x100_u8.raw"), "u1").reshape(100, 100).T
    stiffness = homogenize(labels, ["0:E=1,nu=0.3", "255:E=10,nu=0.1"], element="q1").stiffness
    np.testing.assert_allclose(stiffness[[0, 0, 2], [0, 1, 2]], [1.510875, 0.634290, 0.444851], rtol=1e-4)
    assert homogenize(labels, ["0:k=1", "255:k=10"]).tensor[0, 0] == pytest.approx(1.175475, rel=1e-4)


def test_chfem_in_3d():
    labels = np.fromfile(data("voxels/chfem_ggg40_100x100x100_u8.raw"), "u1").reshape(100, 100, 100).T
    theirs = {"element": "q1", "boundary": "periodic"}
    stiffness = homogenize(labels, ["87:E=39.7,nu=0.2225", "182:E=210,nu=0.3"], **theirs).stiffness
    np.testing.assert_allclose(stiffness[:3, 1], [94.19602, 233.16137, 92.87914], rtol=1e-5)
    conductivity = homogenize(labels, ["87:k=129", "182:k=80.4"], **theirs).conductivity
    assert conductivity[0, 0] == pytest.approx(85.249267, rel=1e-5)


def test_obnosovs_square_is_approached_from_above():
    cells = [np.pad(np.ones((n, n), int), (0, n)) for n in (16, 32, 64)]
    errors = [homogenize(cell, CONDUCTING, tolerance=1e-7).tensor[0, 0] - (31 / 13) ** 0.5 for cell in cells]
    assert 0 < 2.5 * errors[2] < errors[1] < errors[0] / 2.5 and errors[2] < 1e-3


@pytest.mark.parametrize("shape", [(7, 5, 3), (2, 9, 1), (1, 4, 19), (13, 11), (37, 2), (1, 1), (33, 34)])
@pytest.mark.parametrize("preconditioner", ["multigrid", "fft"])
def test_random_cells_match_an_assembled_solve(shape, preconditioner):
    rng = np.random.default_rng(sum(shape))
    labels, spacing = rng.integers(4, size=shape), rng.uniform(0.5, 2, len(shape)) * 1e-6
    constants = [(1, 0.3), (20, -0.4), (0.3, 0.45), (5, 0.1)]
    materials = np.array([hooke(len(shape), *pair) for pair in constants])
    phases = {label: {"E": young * 1e9, "nu": poisson} for label, (young, poisson) in enumerate(constants)}
    result = homogenize(labels, phases, spacing=spacing, preconditioner=preconditioner, tolerance=1e-7)
    expected = Assembled(materials[labels], spacing * 1e6, elastic=True).tensor()
    np.testing.assert_allclose(result.stiffness / 1e9, expected, atol=2e-6 * expected.max())
    assert result.converged and result.settings.precision == "single"


def test_three_shear_moduli_pin_the_order():
    """Solid walls normal to x, y and z, of thickness 1, 2 and 4: a wall resists the shear in its plane."""
    labels = np.zeros((12, 12, 12), int)
    labels[:1] = labels[:, :2] = labels[:, :, :4] = 1
    result = homogenize(labels, POROUS)
    c = result.constants
    assert c["G_yz"] < 0.9 * c["G_xz"] < 0.8 * c["G_xy"]
    assert list(result.stiffness.diagonal()[3:]) == pytest.approx([c["G_yz"], c["G_xz"], c["G_xy"]])
    expected = Assembled(labels[..., None, None] * hooke(3, 1, 0.3), (1, 1, 1), elastic=True).tensor()
    np.testing.assert_allclose(result.stiffness, expected, atol=1e-5)


def test_iterations_do_not_grow_with_the_grid():
    counts = [homogenize(gyroid(n), POROUS, tolerance=1e-4).iterations.max() for n in (32, 47, 64)]
    assert max(counts) <= min(counts[0], 15)


def test_slender_struts_take_few_iterations():
    x, y, z = np.indices((32, 32, 32)) < 4
    struts = (x & y) | (y & z) | (x & z)
    result = homogenize(struts, POROUS, tolerance=1e-4)
    exact = homogenize(struts, POROUS, tolerance=1e-9, precision="double").stiffness
    np.testing.assert_allclose(result.stiffness.diagonal(), exact.diagonal(), rtol=1e-4)
    assert result.iterations.max() <= 12  # a plain V-cycle takes 17


@pytest.mark.parametrize("plane", ["strain", "stress"])
def test_a_uniform_cell_gives_its_material(plane):
    result = homogenize(np.ones((5, 8), bool), {True: "E=2, nu=0.25"}, plane=plane)
    assert result.constants["E_x"] == pytest.approx(2 if plane == "stress" else 2 / (1 - 0.25**2), rel=1e-6)
    assert result.constants["G_xy"] == pytest.approx(0.8, rel=1e-6) and result.iterations.max() == 1
    assert f"plane {plane}" in str(result)


def test_a_direction_without_a_path_is_zero_and_named():
    labels = np.zeros((8, 9, 10), int)
    labels[2:4, :, 3:5] = labels[6, 4, 8] = 1  # a bar along y, and an island
    result = homogenize(labels, POROUS)
    assert result.stiffness[1, 1] == pytest.approx(4 / 80, rel=1e-5)
    assert np.count_nonzero(result.stiffness) == 1 and result.converged
    assert "xx, zz, yz, xz, xy" in result.notes[1] and "islands" in result.notes[0]
    assert result.constants["E_x"] == 0 and result.constants["nu_xy"] is None
    labels[:, 0] = 0
    assert not homogenize(labels, {0: "void", 1: "k=1"}).conductivity.any()
    assert not homogenize(0 * labels, POROUS).stiffness.any()


def test_an_oblique_bar_has_a_singular_tensor():
    labels = (np.subtract(*np.indices((16, 16))) % 16 < 5).astype(int)
    result = homogenize(labels, POROUS, spacing=(1, 2))
    expected = Assembled(labels[..., None, None] * hooke(2, 1, 0.3), (1, 2), elastic=True).tensor()
    np.testing.assert_allclose(result.stiffness, expected, atol=1e-5)
    assert np.linalg.matrix_rank(result.stiffness) == 1 and "oblique" in result.notes[0]


def test_hinged_squares_converge_to_their_mechanism():
    labels = np.kron([[1, 0], [0, 1]], np.ones((6, 6), int))
    expected = Assembled(labels[..., None, None] * hooke(2, 1, 0.3), (1, 1), elastic=True).tensor()
    np.testing.assert_allclose(homogenize(labels, POROUS).stiffness, expected, atol=1e-5)


def test_extreme_contrast_moves_to_double_precision():
    labels = np.pad(np.ones((5, 5), int), (0, 7))  # a stiff square in a soft matrix
    result = homogenize(labels, {0: "E=1,nu=0.3", 1: "E=1e11,nu=0.3"})
    expected = Assembled(np.where(labels, 1e7, 1)[..., None, None] * hooke(2, 1, 0.3), (1, 1), elastic=True)
    np.testing.assert_allclose(result.tensor, expected.tensor(), atol=3e-5)
    assert result.converged and result.settings.precision == "double"


def test_fft_is_chosen_for_nearly_incompressible_phases():
    for poisson, chosen in [(0.3, "multigrid"), (0.499, "fft")]:
        result = homogenize(laminate(0, (8, 8)), {0: {"E": 1, "nu": poisson}, 1: {"E": 2, "nu": poisson}})
        assert result.settings.preconditioner == chosen


def test_a_solve_cut_short_says_so():
    with pytest.warns(NotConverged):
        result = homogenize(gyroid(16), POROUS, max_iterations=2)
    assert not result.converged and "NOT CONVERGED" in str(result)


@pytest.mark.parametrize("shape", [(9, 3, 5), (8, 5)])
def test_local_fields_match_and_average_to_the_tensor(shape):
    rng, d = np.random.default_rng(0), len(shape)
    labels, load, spacing = rng.integers(2, size=shape), rng.normal(size=3 * d - 3), (1, 2, 1.5)[:d]
    result = homogenize(labels, TWO, load=load, spacing=spacing, precision="double", tolerance=1e-14)
    materials = np.array([hooke(d, 1, 0.3), hooke(d, 10, 0.3)])[labels]
    reference = Assembled(materials, spacing, elastic=True)
    strain = (reference.gauss_strains(reference.solve()).mean(1) @ load).reshape(*shape, -1)
    np.testing.assert_allclose(result.fields["strain"], strain, atol=1e-5)
    np.testing.assert_allclose(result.fields["stress"], (materials @ strain[..., None])[..., 0], atol=1e-4)
    result = homogenize(labels, CONDUCTING, load="y", tolerance=1e-9)
    np.testing.assert_allclose(result.fields["flux"].reshape(-1, d).mean(0), -result.tensor[1], atol=1e-3)


def test_bounds_have_their_published_values_and_their_order():
    solid = np.arange(1000).reshape(10, 10, 10) < 300
    assert homogenize(solid, POROUS).bounds["K"]["hashin_shtrikman_upper"] == pytest.approx(0.1169591)
    planar = homogenize(laminate(0, (4, 4)), POROUS, plane="stress")
    assert planar.bounds["K"]["hashin_shtrikman_upper"] == pytest.approx(0.1851852)
    k = homogenize(laminate(0), CONDUCTING).bounds["k"]  # Maxwell's formula, with either phase as the matrix
    assert list(k.values()) == pytest.approx(
        [20 / 11, 1 + 0.5 / (1 / 9 + 0.5 / 3), 10 + 0.5 / (0.5 / 30 - 1 / 9), 5.5]
    )
    for d, phases in itertools.product((2, 3), (TWO, CONDUCTING)):
        result = homogenize(np.random.default_rng(0).integers(2, size=(30 - 6 * d,) * d).repeat(3, 0), phases)
        for name, bounds in result.bounds.items():
            assert sorted(bounds.values()) == list(bounds.values())
            assert bounds["reuss"] < result.constants[name] < bounds["voigt"]


@pytest.mark.parametrize(("d", "factor"), [(2, 4 * 0.7), (3, 15 * 0.7 / 5.5)])
def test_the_shear_bound_has_the_dilute_limit_of_round_holes(d, factor):
    labels = np.arange(10_000).reshape(100, 100, *[1] * (d - 2)) > 0
    shear = homogenize(labels, POROUS).bounds["G"]["hashin_shtrikman_upper"]
    assert (1 - 2.6 * shear) / 1e-4 == pytest.approx(factor, rel=1e-3)


@pytest.mark.parametrize(
    ("labels", "options", "cause"),
    [
        (np.arange(4).reshape(2, 2), {}, r"label 2, 3\. The image has the labels 0 \(25"),
        (np.full((2, 2), 0.5), {}, "segment"),
        (np.full((2, 2), np.nan), {}, "nan"),
        (np.zeros(4), {}, "2D or 3D"),
        ([["a"]], {}, "whole numbers"),
        (np.zeros((2, 2)), {"spacing": (1, 1, 1)}, "2 spacings"),
        (np.zeros((2, 2)), {"spacing": (1, 0)}, "positive"),
        (np.zeros((2, 2, 2)), {"plane": "stress"}, "2D"),
        (np.zeros((2, 2)), {"load": "zz"}, "xx, yy, xy"),
        (np.zeros((2, 2)), {"tolerance": 0}, "tolerance"),
        (np.broadcast_to(np.uint8(0), (2048,) * 3), {}, "GiB"),
        (np.broadcast_to(np.uint8(0), (4096,) * 3), {}, "limit"),
    ],
)
def test_wrong_input_names_its_cause(labels, options, cause):
    with pytest.raises(InputError, match=cause):
        homogenize(labels, TWO, **options)


def test_a_file_or_its_image_is_refused_with_what_to_give(tmp_path):
    np.save(path := tmp_path / "cell.npy", laminate(0))
    with pytest.raises(InputError, match=r"give read_image\(.*cell.npy'\).labels"):
        homogenize(path, TWO)
    with pytest.raises(InputError, match="give its labels"):
        homogenize(read_image(path), TWO)
