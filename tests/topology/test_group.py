"""The symmetry group, against the orders of the point groups and against fields that have the symmetry."""

import numpy as np
import pytest
import torch

from cellsmith.core.device import choose_device
from cellsmith.topology.problem.group import SymmetryGroup
from cellsmith.topology.problem.symmetry import symmetrize
from cellsmith.voxels.solver.grid import Grid


@pytest.mark.parametrize("nodal", [False, True])
@pytest.mark.parametrize("edge", [8, 9])
@pytest.mark.parametrize(
    ("kind", "dimension", "order"),
    [
        ("none", 2, 1),
        ("mirror", 2, 4),
        ("square", 2, 8),
        ("mirror", 3, 8),
        ("square", 3, 16),
        ("cubic", 3, 48),
    ],
)
def test_a_symmetric_field_repeats_each_value_as_often_as_the_group_has_elements(
    kind, dimension, order, edge, nodal
):
    shape = (edge,) * dimension
    noise = torch.from_numpy(np.random.default_rng(0).random(shape))
    field = symmetrize(SymmetryGroup(kind, dimension), Grid.of(shape, choose_device("cpu")), noise, nodal)
    assert np.unique(field.numpy().round(10), return_counts=True)[1].max() == order
