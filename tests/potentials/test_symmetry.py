"""With symmetry fewer atoms are computed, and nothing else changes."""

import json

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, fcc111, molecule
from ase.calculators.harmonic import SpringCalculator
from ase.constraints import FixAtoms, FixedLine
from support import data
from support.audit import audit_steps
from support.bands import vacancy
from support.make_nequix import random_nequix
from support.make_sevennet import random_sevennet
from support.processes import call
from support.space_groups import (
    OF_EACH_POINT_GROUP,
    computed_atoms,
    crystal_of,
    differences,
    disguised,
    spglib_orbits,
)
from support.structures import assert_agree, assert_identical, crystals

import cellsmith
from cellsmith.atoms.driver.runner import Runner
from cellsmith.atoms.relax.method import Relaxation
from cellsmith.atoms.relax.settings import Settings
from cellsmith.potentials.symmetry import edges

pytestmark = pytest.mark.filterwarnings("ignore::cellsmith.NotConverged")

SINGLE = (1e-5, 2e-4, 2e-5)  # the tolerances of energy an atom, forces and stress


def every_point_group():
    return [disguised(crystal_of(group), group) for group in OF_EACH_POINT_GROUP]


def rutile():
    u = 0.32
    sites = [
        (0, 0, 0),
        (0.5, 0.5, 0.5),
        (u, u, 0),
        (-u, -u, 0),
        (0.5 + u, 0.5 - u, 0.5),
        (0.5 - u, 0.5 + u, 0.5),
    ]
    return Atoms("Si2O4", scaled_positions=sites, cell=[4.3, 4.3, 2.6], pbc=True)


@pytest.fixture(scope="module")
def with_parity(tmp_path_factory):
    """Its features have both parities, so there are pseudoscalars and pseudovectors."""
    path = random_sevennet(
        tmp_path_factory.mktemp("parity") / "model.pth", num_convolution_layer=4, channel=4
    )
    return cellsmith.load_model(path, "cpu")


def computed(structures, model, **options):
    with computed_atoms() as counts:
        cellsmith.evaluate(structures, model, **options)
    return sum(counts)


def test_the_orbits_are_spglibs(model, with_parity):
    structures = every_point_group()
    assert computed(structures, with_parity) == sum(map(spglib_orbits, structures))
    assert computed(structures, model) == sum(spglib_orbits(atoms, mirrors=False) for atoms in structures)


def test_all_point_groups_agree(model, with_parity, tmp_path):
    nequix = cellsmith.load_model(random_nequix(tmp_path / "model.nqx", "normed"), "cpu")
    for each in (model, with_parity, nequix):
        difference, size = differences(every_point_group(), each)
        assert (difference < 3e-5 * size).all()


def test_wbm_agrees(model):
    difference, _ = differences(ase.io.read(data("wbm-500.extxyz"), ":"), model)
    assert (difference < SINGLE).all()


def test_double_precision_agrees(model64):
    """The file's Clebsch-Gordan coefficients are rounded to single precision, so rotations keep 8 digits."""
    structures = [disguised(crystal_of(group), group) for group in (92, 148, 178, 198)]
    assert computed(structures, model64) < sum(map(len, structures)) / 2
    difference, size = differences(structures, model64)
    assert (difference < 1e-7 * size).all()


def test_a_model_without_parity_keeps_the_forces_that_break_a_mirror(model, sevenn):
    centred = crystal_of(2)
    (result,) = cellsmith.evaluate(centred, model)
    assert np.abs(result.get_forces()[:2].sum(axis=0)).max() > 10 * SINGLE[1]
    assert_agree(result, sevenn, *SINGLE)


def test_molecules_sheets_supercells_and_defects(with_parity):
    cluster = molecule("CH4")
    cluster.symbols = "SiO4"
    slab = fcc111("Si", (2, 2, 3), a=3.6, vacuum=5)
    salt = bulk("MgO", "rocksalt", a=4.2) * (5, 4, 3)
    hole = (bulk("Si", cubic=True) * 2)[1:]
    cases = [(cluster, 2), (slab, 2), (salt, 2), (hole, spglib_orbits(hole)), (Atoms("O"), 1)]
    for atoms, orbits in cases:
        assert computed(atoms, with_parity) == orbits
    difference, size = differences([atoms for atoms, _ in cases], with_parity)
    assert (difference < 1e-5 * size).all()


def test_a_large_supercell_needs_few_trials(with_parity):
    """Half of its atoms look like the first, but are no translation of it."""
    assert computed(bulk("Si", cubic=True) * 16, with_parity) == 1


def test_an_edge_that_ties_with_its_image_is_counted_once(with_parity):
    """The cell's twofold axis is turned so that no edge in the plane of the other two vectors leads."""
    atoms = Atoms("SiO", [(0, 0, 0), (0, 0, 1.6)], cell=[(2.9, 0, 0), (0.6, 3.3, 0), (0, 0, 3.6)], pbc=True)
    atoms.rotate("z", edges.DIRECTION, rotate_cell=True)
    difference, size = differences([atoms], with_parity)
    assert (difference < 1e-5 * size).all()


@pytest.mark.parametrize("seed", range(3))
def test_noise_near_the_tolerance_does_no_harm(with_parity, seed):
    """There, the operations that pass are often no group."""
    rng = np.random.default_rng(seed)
    structures = [rutile() * (1, 1, rng.integers(1, 5)) for _ in range(60)]
    for atoms in structures:
        atoms.rattle(rng.uniform(3e-7, 1.5e-6), rng=rng)
    assert 2 * len(structures) < computed(structures, with_parity) < sum(map(len, structures))
    difference, size = differences(structures, with_parity)
    assert (difference < 1e-4 * size).all()


@pytest.mark.parametrize(("name", "step"), [("model", 1e-5), ("model64", 1e-9)])
def test_a_small_displacement_is_not_averaged_away(request, name, step):
    model = request.getfixturevalue(name)
    moved = [bulk("Si", cubic=True) for _ in range(2)]
    for atoms, length in zip(moved, (step, 0.001), strict=True):
        atoms.positions[3] += length * np.array([0.0, 0.6, 0.8])
    slightly, clearly = cellsmith.evaluate(moved, model)
    np.testing.assert_array_equal(slightly.positions, moved[0].positions)
    assert_identical([slightly], cellsmith.evaluate(moved[0], model, symmetry=False))
    if name == "model":
        np.testing.assert_allclose(slightly.get_forces()[3] / step, clearly.get_forces()[3] / 0.001, atol=1)


def constrained(constraint):
    atoms = rutile()
    atoms.set_constraint(constraint)
    return atoms


@pytest.mark.parametrize(
    ("atoms", "options", "orbits"),
    [
        (rutile(), {}, 2),
        (rutile(), {"optimizer": "lbfgs", "pressure_gpa": 5}, 2),
        (rutile(), {"d3": "pbe"}, 2),
        (rutile(), {"strain_mask": (1, 0, 0, 0, 0, 0)}, 2),
        (constrained(FixAtoms([2, 3])), {}, 4),
        (constrained(FixedLine([2], (1, 0, 0.3))), {}, 6),
    ],
)
def test_a_relaxation_takes_the_same_path_and_uses_the_symmetry_that_is_left(model, atoms, options, orbits):
    with computed_atoms() as counts:
        (reduced,) = cellsmith.relax(atoms, model, steps=6, **options)
    (whole,) = cellsmith.relax(atoms, model, steps=6, symmetry=False, **options)
    assert (counts[0], counts[-1]) == (2, orbits)
    assert reduced.info["force_calls"] == whole.info["force_calls"]
    np.testing.assert_allclose(reduced.positions, whole.positions, atol=1e-4)
    np.testing.assert_allclose(reduced.cell, whole.cell, atol=1e-4)


def test_the_optimizers_rounding_does_not_break_it(model):
    hole = (bulk("Si", a=5.46, cubic=True) * 4)[1:]
    with computed_atoms() as counts:
        cellsmith.relax(hole, model, fmax=0.001)
    assert len(counts) > 3 and set(counts) == {spglib_orbits(hole, mirrors=False)}


def test_a_weak_outside_load_does_break_it(model):
    """Its first moves are a thousandth of the others."""
    atoms = rutile()
    anchors = atoms.positions + np.array([0.3, 0.1, 0.2]) * (np.arange(6) == 2)[:, None]
    loaded = model + SpringCalculator(anchors, 0.01)
    reduced, whole = (
        cellsmith.relax(atoms, loaded, cell="fixed", fmax=1e-4, symmetry=symmetry)[0]
        for symmetry in (True, False)
    )
    assert reduced.info["status"] == "converged" and computed(reduced, model) == len(atoms)
    np.testing.assert_allclose(
        reduced.positions - reduced.positions[0], whole.positions - whole.positions[0], atol=5e-5
    )


def test_the_studies_use_it_and_agree(model):
    def studied(**options):
        (stiff,) = cellsmith.elastic(bulk("Si"), model, **options)
        (vibrating,) = cellsmith.phonons(bulk("Si"), model, supercell=(2, 2, 2), **options)
        (band,) = cellsmith.neb([vacancy((2, 2, 1))], model, images=1, **options)
        return stiff.stiffness, vibrating.frequencies_thz, band.barrier

    with computed_atoms() as counts:
        whole = studied(symmetry=False)
        assert not counts
        reduced = studied()
    assert counts
    for ours, exact, tolerance in zip(reduced, whole, (0.2, 0.01, 1e-3), strict=True):
        np.testing.assert_allclose(ours, exact, atol=tolerance)


def test_what_may_leave_a_symmetry_never_searches(model):
    with computed_atoms() as counts:
        cellsmith.relax(bulk("Si"), model, minimum=True, steps=2)
        cellsmith.md(bulk("Si"), model, steps=1)
        cellsmith.Calculator(model).get_forces(bulk("Si"))
    assert not counts


def test_the_same_bits_in_any_batch_and_after_a_pause(model):
    structures = [rutile(), *crystals(2), bulk("Si", a=5.6) * 2, crystal_of(148)]
    with audit_steps():
        together = cellsmith.relax(structures, model, steps=3)
    assert_identical(together, [cellsmith.relax(atoms, model, steps=3)[0] for atoms in structures])
    assert_identical(together[1:3], cellsmith.relax(structures[1:3], model, steps=3, symmetry=False))

    method = Relaxation(Settings(steps=3))
    groups = [(n, [atoms]) for n, atoms in enumerate(structures)]
    paused = Runner(model, method)
    paused.feed(groups)
    paused.turn()
    resumed = dict(Runner(model, method).stream_groups(groups[::-1], paused.checkpoint()))
    assert_identical(together, [resumed[n][0] for n in range(len(groups))])


def test_results_record_that_it_was_off_and_a_job_does_not_mix_the_two(tmp_path):
    ase.io.write(tmp_path / "in.extxyz", bulk("Si"))
    job = ("evaluate", tmp_path / "in.extxyz", "-o", tmp_path / "out.extxyz", "--json")
    assert call(*job, "--no-symmetry").status == 0
    assert ase.io.read(tmp_path / "out.extxyz").info["settings"]["symmetry"] is False
    assert json.loads(call(*job, "--no-symmetry", "--resume").out)["finished_before"]
    assert "symmetry" in call(*job, "--resume").err
    with pytest.raises(cellsmith.InputError, match="symmetry"):
        cellsmith.evaluate(bulk("Si"), symmetry="no")
