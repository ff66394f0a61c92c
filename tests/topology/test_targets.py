"""Targets, solids and options as people save and type them."""

import json

import numpy as np
import pytest
from support import ROOT
from support.assembled import hooke

from cellsmith import InputError, design
from cellsmith.topology.inputs.options import DesignOptions

TENSOR = np.array([[0.3, 0.05, -0.01], [0.05, 0.1, 0], [-0.01, 0, 0.04]])
CSV = "0.3,0.05,-0.01\n0.05,0.1,0\n-0.01,0,0.04\n"
ELASTIC = ROOT / "tests" / "samples" / "elastic-1.json"


def target_of(given, grid=(8, 8), **options):
    return DesignOptions(grid, target=given, **options).checked().target


@pytest.mark.parametrize(
    "given",
    ["E=0.08,nu=-0.3", " e = 8e-2 ; NU = \N{MINUS SIGN}.3 ", "nu=-0.3 E=0.08", {"E": 0.08, "nu": -0.3}],
)
@pytest.mark.parametrize("dimension", [2, 3])
def test_typed_targets(given, dimension):
    np.testing.assert_allclose(target_of(given, [8] * dimension), hooke(dimension, 0.08, -0.3))


def test_moduli_and_conductivities():
    np.testing.assert_allclose(target_of("k=0.1, g=0.05"), [[0.15, 0.05, 0], [0.05, 0.15, 0], [0, 0, 0.05]])
    np.testing.assert_allclose(target_of("K=0.1,G=0.06", (8, 8, 8)), hooke(3, 0.15, 0.25))
    np.testing.assert_allclose(target_of("k=30", solid="k=400"), 30 * np.eye(2))
    compliance = np.linalg.inv(target_of("E=0.1,nu=0.6", plane="stress"))
    np.testing.assert_allclose(compliance[0], [10, -6, 0], atol=1e-12)


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace(",", "\t"),
        CSV.replace(",", ";").replace(".", ","),
        CSV.replace(",", "\t").replace(".", ","),
        '"0,3","0,05","-0,01"\n"0,05","0,1",0\n"-0,01",0,"0,04"\n',
        "Trial 2, 2024\n\n,xx,yy,xy,\nxx,0.3,0.05,-0.01,\nyy,0.05,0.1,0,\nxy,-0.01,0,0.04,\n,,,,\n",
        ",0,1,2\n0,0.3,0.05,-0.01\n1,0.05,0.1,0\n2,-0.01,0,0.04\n",
        "0,1,2\n" + CSV,
        "# in GPa\n" + CSV.replace(",", "   ").replace("-", "\N{MINUS SIGN}"),
        CSV.replace("-0.01", "(0.01)"),
        CSV.replace("-0.01", "(0.01)").replace(",", ";").replace(".", ","),
        CSV.replace(",", ",\t"),
        '"row 1" "0,3" "0,05" "-0,01"\n"row 2" "0,05" "0,1" 0\n"row 3" "-0,01" 0 "0,04"\n',
        '"' + CSV.replace("\n", '"\n"').removesuffix('"'),
        "(" + CSV.replace("\n", ")\n(").removesuffix("("),
        "C = [" + CSV.replace("\n", ";\n") + "]",
        "| | xx | yy | xy |\n|-|-|-|-|\n" + CSV.replace(",", " | "),
        str(TENSOR),
        repr(TENSOR),
    ],
)
def test_a_tensor_as_people_save_it(text, tmp_path):
    (path := tmp_path / "C=1.csv").write_bytes(text.encode())
    assert (target_of(str(path)) == TENSOR).all()


def test_a_row_in_parentheses_is_not_a_negative_number(tmp_path):
    (path := tmp_path / "k.txt").write_text("(3,0)\n(0,2)\n")
    assert target_of(path, solid="k=10").tolist() == [[3, 0], [0, 2]]


def test_a_tensor_from_numpy_or_from_homogenize(tmp_path):
    np.save(tmp_path / "c.npy", np.asfortranarray(TENSOR))
    (tmp_path / "c.json").write_text(json.dumps({"stiffness": TENSOR.tolist()}))
    assert all((target_of(given) == TENSOR).all() for given in (TENSOR, *tmp_path.iterdir()))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CSV.replace("0.3,0.05", "0.3,0.06").encode(), "not symmetric: entry 1,2 is 0.06"),
        (CSV.replace("0.04", "-0.04").encode(), "not positive definite"),
        (CSV.replace("0.1,0", "0.1,n/a").encode(), "line 2 has 'n/a'"),
        (CSV.replace("0.1,0", "0.1,nan").encode(), "not a finite number"),
        (CSV.replace(",0\n", "\n").encode(), "rows have 3, 2, 3 numbers"),
        (CSV.encode("utf-16"), "not UTF-8"),
        (b"1,0,0,0\n0,1,0,0\n0,0,1,0\n0,0,0,1", "is 4 x 4; a 2D target is a 3 x 3"),
        (b"xx,xy,yy\n" + CSV.encode(), "in the order xx xy yy; put it in the order xx yy xy"),
        (b"y,0.1,0\nx,0,0.2", "in the order y x"),
        (CSV.replace("0.3,0.05", "0.3,#DIV/0!").encode(), "line 1 has '#DIV/0!'"),
        (b"Trial 2\n" + CSV.replace("0.3", "N/A").encode(), "line 2 is no whole row of numbers: 'N/A,0.05"),
        (b"xx,3,,0\nyy,1,2,0\nxy,0,0,1", "line 1 is no whole row"),
        (b"x,3,0,measured\ny,0,2,guessed", "line 1 is no whole row"),
        (b"", "no numbers"),
        (b"1 " * 2**20, "larger than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_tensor_file_is_named(content, cause, tmp_path):
    (path := tmp_path / "c.csv").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        target_of(path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"grid": (8, 8, 8), "target": "K=0.2,G=0.05", "volume": 0.3}, "Hashin-Shtrikman .* K = 0.116959"),
        ({"target": "K=0.19,G=0.05", "volume": 0.5, "plane": "stress"}, "K = 0.185185"),
        ({"target": "E=2,nu=0.3"}, "above the solid's own.* E = 1, nu = 0.3; give yours with --solid"),
        ({"target": "E=2,nu=0.3", "solid": "E=1.5,nu=0.3"}, "above the solid's own, K = [0-9.]+$"),
        ({"target": "E=0.1,G=0.04"}, "no tensor follows from the target 'E=0.1,G=0.04'"),
        ({"target": "k=0.1", "start": __file__}, "of another kind"),
        ({"target": np.diag([0.7, 0.01]), "volume": 0.6}, "Voigt bound is 0.6"),
        ({"target": "E=0.1,nu=0.3", "solid": "E=2e11,nu=0.3"}, "same units"),
        ({"target": "E=0.1,nu=0.5"}, "-1 < nu < 0.5"),
        ({"target": "K=0.1"}, "needs G too"),
        ({"target": "K=0,1,G=0,05"}, "decimals with a point"),
        ({"target": "E=70GPa,nu=0.3"}, "without units"),
        ({"target": "absent.csv"}, "not a file"),
        ({"target": "k=0.1", "solid": "E=1,nu=0.3"}, "so it needs k"),
        ({"target": TENSOR, "symmetry": "mirror"}, "lacks mirror symmetry"),
        ({"grid": (8, 9), "target": "k=0.1", "symmetry": "square"}, "same voxel count"),
        ({}, "give one of"),
        ({"target": "k=0.1", "minimize": "poisson"}, "not target and minimize"),
        ({"maximize": "bulk"}, "needs a volume"),
        ({"maximize": "bulk", "volume": 30}, "below 1"),
        ({"maximize": "strength", "volume": 0.3}, "choose from bulk"),
        ({"target": "k=0.1", "min_feature": 3}, "quarter of the cell"),
        ({"target": "k=0.1", "min_feature": 0.1}, "less than a voxel"),
        ({"grid": (8,), "target": "k=0.1"}, "2 or 3 whole numbers"),
        ({"grid": (10**6,) * 3, "target": "k=0.1"}, "the limit is"),
        ({"grid": (2000,) * 3, "target": "k=0.1"}, "GiB are free"),
        ({"objective": lambda c: 1.0}, "computed from the tensor"),
    ],
)
def test_a_wrong_call_is_refused_with_its_cause(options, cause):
    with pytest.raises(InputError, match=cause):
        design(**{"grid": (8, 8), "device": "cpu"} | options)


@pytest.mark.parametrize("symmetry", ["cubic", "isotropic"])
def test_no_2d_cell_is_called_cubic(symmetry):
    assert DesignOptions((8, 8), target="k=0.1", symmetry=symmetry).checked().group.kind == "square"


@pytest.mark.parametrize("choice", ["", ":silicon", ":Si2", ":0"])
def test_the_solid_has_a_crystals_hill_moduli(choice):
    (crystal,) = json.loads(ELASTIC.read_text())["results"]
    solid = DesignOptions((8, 8, 8), target="E=10,nu=0.2", solid=f"{ELASTIC}{choice}").checked().solid_tensor
    assert solid[:3, :3].mean() == pytest.approx(crystal["bulk_modulus_gpa"]["hill"])
    assert solid[3, 3] == pytest.approx(crystal["shear_modulus_gpa"]["hill"])


@pytest.mark.parametrize(
    ("choice", "cause"),
    [("", "3 results; choose one"), (":b", "unstable"), (":c", "failed"), (":d", "0 results")],
)
def test_no_crystal_is_guessed_at(choice, cause, tmp_path):
    stored = json.loads(ELASTIC.read_text())
    (good,) = stored["results"]
    stored["results"] += [good | {"id": "b", "stable": False}, good | {"id": "c", "status": "failed"}]
    (path := tmp_path / "elastic.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match=cause):
        target_of("E=10,nu=0.2", solid=f"{path}{choice}")
