"""The solids that a design takes."""

import pytest

from cellsmith import InputError, design


@pytest.mark.parametrize("solid", ["C11=3,C12=1,C44=2", "E=1,nu=0.3,alpha=1e-5", "k=1,2,3"])
def test_a_solid_that_a_design_cannot_honour_is_refused(solid):
    with pytest.raises(InputError, match="solid is isotropic"):
        design((24, 24), target="K=0.15,G=0.07", solid=solid)
