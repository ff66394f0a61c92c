import numpy as np
import pytest
from scipy import ndimage

from cellsmith import InputError
from cellsmith.voxels.connectivity import find_pieces
from cellsmith.voxels.physics.phases import Material, parse_phases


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
