"""A made cell's tensor is what `homogenize` gives under its defaults, also after an upgrade."""

import json

import numpy as np
import pytest

from cellsmith import InputError, design, homogenize

SOLID = {"E": 1.0, "nu": 0.45}
PHASES = {0: "void", 1: SOLID}


def test_a_best_cell_that_was_judged_with_plain_elements_is_judged_again(tmp_path):
    path = tmp_path / "cell.resume"
    options = {"solid": SOLID, "plane": "strain", "tolerance": 0.05, "checkpoint": path}
    first = design((24, 24), target="K=0.15,G=0.07", **options)
    np.testing.assert_allclose(first.tensor, homogenize(first.solid, PHASES).tensor, atol=1e-6)
    plain = homogenize(first.solid, PHASES, element="q1").tensor
    assert abs(plain - first.tensor).max() > 1e-3
    arrays = dict(np.load(path))
    about = json.loads(arrays["about"].tobytes())
    about["state"]["best"]["tensor"] = plain.tolist()
    with path.open("wb") as file:
        np.savez(file, **arrays | {"about": np.frombuffer(json.dumps(about).encode(), np.uint8)})
    resumed = design((24, 24), target="K=0.15,G=0.07", resume=True, **options)
    assert resumed.counts == first.counts
    np.testing.assert_array_equal(resumed.tensor, first.tensor)


@pytest.mark.parametrize("solid", ["C11=3,C12=1,C44=2", "E=1,nu=0.3,alpha=1e-5", "k=1,2,3"])
def test_a_solid_that_a_design_cannot_honour_is_refused(solid):
    with pytest.raises(InputError, match="solid is isotropic"):
        design((24, 24), target="K=0.15,G=0.07", solid=solid)
