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
def test_orbits_are_where_a_symmetric_field_is_equal(kind, dimension, order, edge, nodal):
    group = SymmetryGroup(kind, dimension)
    shape = (edge,) * dimension
    on_nodes = [nodal] * dimension
    noise = torch.from_numpy(np.random.default_rng(0).random(shape))
    field = symmetrize(group, Grid.of(shape, choose_device("cpu")), noise, nodal).numpy()
    places = group.representatives(np.argwhere(np.ones(shape)), shape, on_nodes)
    orbits = np.ravel_multi_index(tuple(group.orbits(places, shape, on_nodes).T), shape)
    sizes = [len(set(orbit)) for orbit in orbits]
    assert max(sizes) == order
    assert sum(sizes) == len(np.unique(orbits)) == field.size
    assert np.ptp(field.ravel()[orbits], axis=1).max() < 1e-15
