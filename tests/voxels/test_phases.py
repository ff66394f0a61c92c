import json

import numpy as np
import pytest
from scipy import ndimage
from support.assembled import hooke

from cellsmith import InputError
from cellsmith.voxels.connectivity import find_pieces
from cellsmith.voxels.physics.material import Material
from cellsmith.voxels.physics.phases import parse_material, parse_phases
from cellsmith.voxels.physics.physics import LinearElasticity, physics_of


@pytest.mark.parametrize(
    "text",
    ["1:E=2.6,nu=0.3", " 1 : e = 2.6 ; NU = .3 ", "1.0:Poisson=0.3 Young=26e-1", "true:K=2.16666666667,G=1"],
)
def test_spellings_of_a_phase(text):
    material = parse_phases([text, "0: VOID"])[1]
    assert (material.young, material.poisson) == pytest.approx((2.6, 0.3))


def test_void_conductors_and_colours():
    phases = parse_phases({"#FFFFFF": {"K": 2}, np.uint8(3): "k=0", -1: "E=0"})
    assert phases == {255: Material(conductivity=2), 3: Material(), -1: Material()}


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        (["1:E=1,nu=0,3"], "decimals with a point"),
        (["1:E=210 GPa,nu=0.3"], "without units"),
        (["1:E=210GPa,nu=0.3"], "without units"),
        (["1:E=1"], "give void"),
        (["1:E=1,nu=0.5"], "between -1 and 0.5"),
        (["1:E=nan,nu=0.3"], "finite"),
        (["1:k=-1"], "negative"),
        (["1:k=1e308"], "outside"),
        (["0:void,1:k=1"], "its own --phase"),
        (["E=1,nu=0.3"], "needs its label"),
        (["a:void"], "whole number"),
        (["1:k=1", "1:k=2"], "more than one"),
        (["1:k=1", "2:E=1,nu=0"], "some phases"),
        (["7:C11=100,C12=120,C44=50"], "phase 7: the stiffness is not positive definite"),
        (["1:k=1,1,-1"], "k is not positive definite"),
        (["1:E1=1,E2=9,nu12=0.5,nu23=0.3,G12=1"], "Poisson ratios give is not positive definite"),
        (["1:k=2,1,0,0,2,0,0,0,2"], "not symmetric: entry 1,2"),
        (["1:k=1,5"], "decimals with a point, and a list with its entries for z"),
        (["1:C11=168,C12=121"], "lacks C44;"),
        (["1:E1=230,E2=15,nu12=0.2,G12=15"], "lacks nu23;"),
        (["1:C=1,2,3,4,5"], "C has 5 numbers"),
        (["1:C11=3,C12=1"], r"C11,C12,C44 \(cubic\)"),
        (["1:C11=87,C12=7,C13=12,C14=-18,C33=107,C44=58"], "all nine"),
        (["1:C11=3,C12=1,C44=2,euler=10"], "three finite angles"),
        (["1:C11=3,C12=1,C44=2,euler=1,2,3,angle=4"], "one orientation"),
        (["1:C11=3,C12=1,C44=2,axis=1,1,1"], "only a material that is transversely isotropic"),
        (["1:k=1,1,2,axis=0,0,0"], "not all zero"),
        (["1:k=2,0,0,1,euler=0,30,0"], "only about z"),
        (["1:k=1,alpha=1"], "for elastic phases"),
        (["0:void", "1:E=1,nu=0,alpha=1", "2:E=2,nu=0"], "phase 2 has no alpha"),
        (["1:absent.json,euler=1,2,3"], "absent.json: No such file"),
    ],
)
def test_a_wrong_phase_names_its_cause(texts, cause):
    with pytest.raises(InputError, match=cause):
        parse_phases(texts)


@pytest.mark.parametrize(
    ("shape", "faces", "share"), [((7, 6), True, 0.6), ((6, 7), False, 0.4), ((4, 3, 5), False, 0.12)]
)
def test_pieces_match_those_of_a_tiled_cell(shape, faces, share):
    structure = ndimage.generate_binary_structure(len(shape), 1 if faces else 3)
    for seed in range(30):
        solid = np.random.default_rng(seed).random(shape) < share
        tiled = ndimage.label(np.tile(solid, [9] * len(shape)), structure)[0]
        copies = tiled.reshape([m for n in shape for m in (9, n)])
        copies = np.moveaxis(copies, range(0, copies.ndim, 2), range(len(shape))).reshape(-1, *shape)
        middle = copies[len(copies) // 2]
        pieces = find_pieces(solid, faces)
        assert (solid & ~pieces.floating() == solid & ((copies == middle).sum(0) > 1)).all()
        assert set(pieces.piece_of[pieces.parts[solid]]) == set(range(1, pieces.count + 1))
        assert pieces.sizes()[1:].tolist() == [pieces.voxels([n + 1]).sum() for n in range(pieces.count)]


def tensor_of(given, dimension=3):
    material = parse_material(given)
    return physics_of([material], dimension).tensor(material)


@pytest.mark.parametrize(
    "given",
    [
        "C11=3,C12=1,C44=1,euler=10,20,30",
        " c_11 = 3; c_12 = 1; c_13 = 1; c_33 = 3; c_44 = 1; Euler = (10, \N{MINUS SIGN}20, 3e1)",
        "C11=3 C12=1 C13=1 C33=3 C44=1 C66=1 axis=[1 -1 0]",
        "C=3,1,1,0,0,0, 3,1,0,0,0, 3,0,0,0, 1,0,0, 1,0, 1, angle=-5",
        "E1=2.5,E2=2.5,nu12=0.25,nu23=0.25,G12=1",
        {"C": hooke(3, 2.5, 0.25), "euler": np.array([1, 2, 3])},
    ],
)
def test_spellings_of_an_anisotropic_phase(given):
    np.testing.assert_allclose(tensor_of(given), hooke(3, 2.5, 0.25), atol=1e-14)
    material = parse_material(given)
    assert parse_material(json.loads(json.dumps(material.stored()))) == material
    np.testing.assert_allclose(tensor_of(str(material)), tensor_of(given), atol=1e-5)


def test_engineering_constants_come_back():
    given = {"E1": 12, "E2": 0.9, "E3": 0.5, "nu12": 0.4, "nu13": 0.45, "nu23": 0.5}
    given |= {"G12": 0.7, "G13": 0.6, "G23": 0.05}
    found = LinearElasticity(3).constants(tensor_of(given))
    names = ["E_x", "E_y", "E_z", "nu_xy", "nu_xz", "nu_yz", "G_xy", "G_xz", "G_yz"]
    assert [found[name] for name in names] == pytest.approx(list(given.values()))


def test_an_axis_lays_the_fibre_along_it():
    physics = LinearElasticity(3)
    zinc = "C11=165,C12=31,C13=50,C33=62,C44=40"
    for direction in [*np.random.default_rng(0).normal(size=(10, 3)), *np.eye(3), *-np.eye(3)]:
        unit = direction / np.linalg.norm(direction)
        axis = f",axis={direction.tolist()}"
        assert physics.directional(
            tensor_of("E1=230,E2=15,nu12=.2,nu23=.3,G12=9" + axis), unit
        ) == pytest.approx(230)
        assert physics.directional(tensor_of(zinc + axis), unit) == pytest.approx(62 - 2 * 50**2 / 196)
        np.testing.assert_allclose(
            tensor_of("k=1,1,8" + axis), np.eye(3) + 7 * np.outer(unit, unit), atol=1e-12
        )


def test_an_angle_turns_a_2d_tensor_from_x_towards_y():
    np.testing.assert_allclose(tensor_of({"k": [[3, 0], [0, 1]], "angle": 45}, 2), [[2, 1], [1, 2]])
    turned = tensor_of({"C": [[5, 1, 0], [1, 2, 0], [0, 0, 3]], "angle": 90}, 2)
    np.testing.assert_allclose(turned, [[2, 1, 0], [1, 5, 0], [0, 0, 3]], atol=1e-14)
    with pytest.raises(InputError, match="3D cell needs 6 x 6"):
        tensor_of({"C": np.eye(3)})
