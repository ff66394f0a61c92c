"""Bands against ASE's, and against surfaces whose passes are known."""

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms, FixCom, FixedPlane
from ase.mep import NEB
from ase.neighborlist import neighbor_list
from ase.optimize import BFGS
from support import data
from support.bands import Landscape, across, adatom, morse, vacancy

import cellsmith
from cellsmith import InputError, NotConverged
from cellsmith.atoms.bands import idpp
from cellsmith.atoms.bands.band import intermediate_minima
from cellsmith.atoms.bands.ends import matched_end
from cellsmith.atoms.driver import runner
from cellsmith.potentials.neighbours import search_lattice

MORSE = morse()


def in_ase(images, calculator):
    copies = [image.copy() for image in images]
    for image in copies:
        image.calc = calculator()
    return NEB(copies, climb=True, method="improvedtangent")


def positions(band):
    return np.array([image.positions for image in band.images])


def test_the_barrier_is_ases_in_far_fewer_calls():
    (band,) = cellsmith.neb([adatom()], EMT(), images=3, fmax=0.01)
    theirs = in_ase([band.images[0]] * 4 + [band.images[-1]], EMT)
    theirs.interpolate(apply_constraint=True)
    optimizer = BFGS(theirs, logfile=None)
    assert optimizer.run(fmax=0.01, steps=100) and band.status == "converged"
    energies = [image.get_potential_energy() for image in theirs.images]
    assert band.barrier == pytest.approx(max(energies) - energies[0], abs=1e-3)
    (again,) = cellsmith.neb([band.images[::4]], EMT(), images=3, fmax=0.01)
    assert again.force_calls < 3 * optimizer.nsteps / 1.5


@pytest.mark.parametrize("ends", [adatom(), vacancy(seed=0)], ids=["slab", "bulk"])
def test_ase_finds_the_band_converged_and_its_energies_true(ends):
    (band,) = cellsmith.neb([ends], MORSE, fmax=0.02)
    theirs = in_ase(band.images, lambda: cellsmith.Calculator(MORSE))
    assert np.linalg.norm(theirs.get_forces(), axis=1).max() < 0.02
    for ours, image in zip(band.images, theirs.images, strict=True):
        assert ours.get_potential_energy() == pytest.approx(image.get_potential_energy(), abs=1e-4)
        np.testing.assert_allclose(ours.get_forces(), image.get_forces(), atol=1e-4)
    assert len(band.images) == 7 and band.barrier == band.energies.max() > 0.1


def test_mueller_browns_path_has_its_published_pass_and_minimum():
    terms = [(-200, -1, 0, -10, 1, 0), (-100, -1, 0, -10, 0, 0.5), (-170, -6.5, 11, -6.5, -0.5, 1.5)]
    terms.append((15, 0.7, 0.6, 0.7, -1, 1))

    def height(x, y):
        """In units of 2 A and 100 eV^-1."""
        moved = [(*term[:4], x / 2 - term[4], y / 2 - term[5]) for term in terms]
        return sum(size * np.exp(a * u * u + b * u * v + c * v * v) for size, a, b, c, u, v in moved) / 100

    field = Landscape(height)
    (band,) = cellsmith.neb([across((-1.1, 2.9), (1.2, 0.1))], field, images=9, fmax=0.002)
    assert band.status == "converged" and band.force_calls == field.calls
    assert (band.barrier, band.reverse_barrier) == pytest.approx((1.0603, 0.6750), abs=2e-4)
    np.testing.assert_allclose(band.saddle.positions[0, :2] / 2, (-0.822, 0.624), atol=2e-3)
    (minimum,) = band.intermediate_minima
    np.testing.assert_allclose(band.images[minimum].positions[0, :2] / 2, (-0.050, 0.467), atol=0.2)
    assert band.energies[minimum:].max() == pytest.approx(0.7445, abs=2e-4)  # the second pass climbs too


def test_a_band_leaves_the_ridge_between_two_passes(monkeypatch):
    monkeypatch.setattr(idpp, "BOW", 0.0)
    field = Landscape(lambda x, y: (x * x - 1) ** 2 + (2 * x * x - 1) * y * y + y**4)
    (band,) = cellsmith.neb([across((-1, 0), (1, 0))], field)
    assert band.status == "converged" and band.barrier == pytest.approx(0.75, abs=2e-3)


def test_a_band_leaves_a_ridge_whose_forces_are_under_fmax(model):
    start = bulk("MgO", "rocksalt", a=4.25, cubic=True) * 2
    end = start.copy()
    end.positions[3] = start.positions[1]
    del start[1], end[1]
    (band,) = cellsmith.neb([(start, end)], model)
    (modes,) = cellsmith.phonons(Atoms(band.saddle, constraint=FixAtoms([30])), model, fmax=0.05)
    assert (modes.frequencies_thz < -0.1).sum() == 1  # the ridge has two, and lies 14 meV higher


def test_a_soft_end_whose_force_is_under_fmax_does_not_lower_the_barrier():
    field = Landscape(lambda x, y: (x * x - 1) ** 2 + (0.04 + (x * x - 1) ** 2) * y * y)
    (band,) = cellsmith.neb([across((-1, 0.5), (1, 0.5))], field)
    assert (band.barrier, band.reverse_barrier) == pytest.approx((1, 1), abs=1e-3)


def test_forces_that_are_too_rough_for_the_closer_goal_still_converge():
    field = Landscape(lambda x, y: (x * x - 1) ** 2 + y * y + 0.03 * y * np.sign(y.real))
    (band,) = cellsmith.neb([across((-1, 0.1), (1, 0.1))], field, images=3, steps=60)
    assert band.status == "converged" and band.barrier == pytest.approx(1, abs=1e-3)


def test_the_highest_image_leaves_a_dip_between_two_humps():
    field = Landscape(lambda x, y: (x * x - 1) ** 2 * (1 + 4 * x * x) + y * y)
    (band,) = cellsmith.neb([across((-1, 0), (1, 0))], field, images=3)
    assert band.status == "converged" and band.barrier == pytest.approx(125 / 108, abs=1e-3)


def test_settled_images_and_ends_cost_no_calls():
    field = Landscape(lambda x, y: (x * x - 1) ** 2 + y * y)
    with pytest.warns(NotConverged):  # the first path is right, so only the climbing image moves
        (band,) = cellsmith.neb([across((-1, 0), (1, 0))], field, images=9, steps=2)
    assert field.calls == band.force_calls == 2 + 9 + 2


def test_the_curved_path_in_zno_is_found(model):
    ends = [atoms for atoms in ase.io.read(data("hops.extxyz"), ":") if atoms.info["id"] == "ZnO"]
    (band,) = cellsmith.neb([ends], model)
    assert band.status == "converged" and band.barrier == pytest.approx(1.470, abs=0.005)  # ASE's L-BFGS


def test_a_carbon_vacancy_in_tic_ends_on_passes_and_not_on_the_ridge_between_them(model):
    start = bulk("TiC", "rocksalt", a=4.34, cubic=True) * 2
    end = start.copy()
    end.positions[3] = start.positions[1]
    del start[1], end[1]
    (band,) = cellsmith.neb([(start, end)], model)
    assert band.status == "converged" and band.barrier < 2.7  # ASE's band stays on the ridge, at 2.99 eV
    assert band.intermediate_minima == [3]
    centres = positions(band)[1:-1].mean(axis=1)
    assert np.ptp(centres, axis=0).max() < 1e-4


def test_a_band_does_not_depend_on_its_company(monkeypatch):
    pairs = [vacancy(seed=1), adatom(), vacancy((2, 2, 3), seed=2), vacancy(seed=3)]
    together = cellsmith.neb(pairs, MORSE, images=3)
    monkeypatch.setattr(runner, "THREAD_EDGES", 1)
    monkeypatch.setattr(runner, "WIDTH_MARGIN", 0.1)  # so that the lists overflow
    for band, alone in zip(together, cellsmith.neb(pairs, MORSE, images=3), strict=True):
        np.testing.assert_array_equal(positions(band), positions(alone))
        assert band.force_calls == alone.force_calls


@pytest.mark.parametrize("seed", range(3))
def test_periodic_images_and_the_direction_change_nothing(seed):
    start, end = vacancy(seed=seed)
    scattered = end.copy()
    scattered.positions += np.random.default_rng(seed).integers(-2, 3, (len(end), 3)) @ end.cell.array
    given = scattered.positions.copy()
    plain, wrapped, back = cellsmith.neb([(start, end), (start, scattered), (end, start)], MORSE, fmax=0.01)
    assert [wrapped.barrier, back.reverse_barrier] == pytest.approx([plain.barrier] * 2, abs=1e-3)
    np.testing.assert_allclose(wrapped.images[-1].positions, plain.images[-1].positions, atol=0.01)
    np.testing.assert_array_equal(scattered.positions, given)


def test_a_molecules_barrier_does_not_depend_on_how_its_end_lies(model):
    start = molecule("NH3")
    end = start.copy()
    end.positions[:, 2] *= -1
    turned = end.copy()
    turned.rotate(130, (1, 2, 3))
    turned.translate((4, 0, 1))
    boxed = [Atoms(atoms, cell=(9, 10, 11), pbc=True) for atoms in (start, turned)]
    for atoms in boxed:
        atoms.wrap()
    bands = cellsmith.neb([(start, end), (start, turned), boxed], model, images=3, fmax=0.02)
    assert [band.barrier for band in bands] == pytest.approx([bands[0].barrier] * 3, abs=1e-3)
    flat = bands[1].saddle.positions
    assert abs(np.linalg.det(flat[1:] - flat[0])) < 0.05


def test_a_short_and_steep_band_converges(model):
    start = molecule("NF3")
    end = start.copy()
    end.positions[:, 2] *= -1
    (band,) = cellsmith.neb([(start, end)], model, fmax=0.03, steps=30)
    assert band.status == "converged" and band.barrier == pytest.approx(2.402, abs=0.005)  # ASE's


@pytest.mark.parametrize("ends", [adatom(), vacancy(seed=0)], ids=["slab", "bulk"])
def test_the_order_of_like_atoms_changes_nothing(ends):
    start, end = ends
    order = np.arange(len(end))
    order[6:] = np.random.default_rng(0).permutation(order[6:])
    end = end.copy()
    end.set_tags(range(len(end)))
    plain, shuffled = cellsmith.neb([ends, (start, end[order])], MORSE, images=3)
    np.testing.assert_allclose(positions(shuffled), positions(plain), atol=0.01)
    assert shuffled.images[-1].get_tags().tolist() == list(range(len(end)))
    assert plain.remark is None and "renumbered" in shuffled.remark


def test_a_vacancy_may_be_made_by_deleting_either_atom():
    host = bulk("Cu", cubic=True) * 2
    sites = np.arange(len(host))
    for site in sites[np.isclose(host.get_distances(0, sites, mic=True), 2.55, atol=0.01)]:
        end, _ = matched_end(host[1:], host[sites != site], as_given=False)
        ways = np.sort(np.linalg.norm(end.positions - host.positions[1:], axis=1))
        assert ways[-2:] == pytest.approx([0, 2.55], abs=0.01)


def test_a_cluster_in_another_order_is_not_turned_by_that():
    start, end = (Atoms(atoms, pbc=False) for atoms in vacancy())
    shuffled, _ = matched_end(start, end[::-1], as_given=False)
    np.testing.assert_allclose(shuffled.positions, matched_end(start, end, False)[0].positions, atol=1e-9)


def test_atoms_that_are_meant_to_take_anothers_place_keep_their_numbers():
    start, exchanged = adatom()
    below = 6 + start.get_distances(-1, range(6, 12), mic=True).argmin()
    dive = start.get_distance(-1, below, mic=True, vector=True)
    exchanged.positions = start.positions
    exchanged.positions[[-1, below]] += [dive, dive * (1, 1, -1)]
    butane = molecule("trans-butane")
    gauche = butane.copy()
    gauche.rotate_dihedral(0, 1, 2, 3, 115, indices=[3, 5, 8, 9, 12, 13])
    host = bulk("Cu", cubic=True) * 2
    for ends in [(start, exchanged), (butane, gauche), (host, host[[1, 0, *range(2, 32)]])]:
        assert matched_end(*ends, as_given=False)[1] == 0


@pytest.mark.parametrize("shift", [(0.5, 0, 0), (3.6, 3.61, -1)])
def test_a_shift_of_the_whole_end_changes_nothing(shift):
    start, end = vacancy(seed=0)
    shifted = end.copy()
    shifted.translate(shift)
    shifted.wrap()
    np.testing.assert_allclose(matched_end(start, shifted, False)[0].positions, end.positions, atol=0.03)
    assert (
        np.abs(matched_end(start, shifted, as_given=True)[0].positions - end.positions).min(axis=0)[0] > 0.4
    )


def test_a_band_without_a_hump_says_so():
    field = Landscape(lambda x, y: (x * x - 1) ** 2 + y * y)
    up, down = cellsmith.neb([across((-1, 0), (0, 0)), across((0, 0), (1, 0))], field, images=3)
    assert "the end may be no minimum" in up.remark and "the start may" in down.remark


def test_atoms_that_meet_head_on_in_a_crystal_land_on_no_other():
    start = bulk("Al", a=4.04, cubic=True) * 2
    way = start.positions[[1, 0, *range(2, 32)]] - start.positions
    for places in idpp.interpolate(start, way, 5, np.tile(np.eye(3), (32, 1, 1))):
        assert not len(neighbor_list("d", Atoms(start.numbers, places, cell=start.cell, pbc=True), 1.5))


def test_constraints_hold_in_every_image():
    ends = adatom()
    for atoms in ends:
        atoms.constraints.append(FixedPlane(len(atoms) - 1, (0, 0, 1)))
    held, free = cellsmith.neb([ends, adatom()], MORSE, images=3)
    fixed = ends[0].constraints[0].index
    assert (positions(held)[:, fixed] == ends[0].positions[fixed]).all()
    np.testing.assert_allclose(positions(held)[:, -1, 2], ends[0].positions[-1, 2], atol=1e-12)
    assert held.status == "converged" and abs(held.barrier - free.barrier) > 0.01


def test_atoms_that_swap_places_pass_each_other():
    start = Atoms("Cu2", [(0, 0, 0), (2.5, 0, 0)])
    way = start.positions[::-1] - start.positions
    path = idpp.interpolate(start, way, 5, np.tile(np.eye(3), (2, 1, 1)))
    assert np.linalg.norm(path[:, 0] - path[:, 1], axis=1).min() > 1.5


@pytest.mark.parametrize("seed", range(6))
def test_the_first_path_has_ases_pairs(seed):
    rng = np.random.default_rng(seed)
    cell = np.diag(rng.uniform(2.5, 9, 3)) + rng.normal(size=(3, 3))
    atoms = Atoms("H6", rng.normal(0, 3, (6, 3)), cell=cell, pbc=rng.random(3) < 0.7)
    pairs = idpp.near_pairs(atoms.positions, search_lattice(cell, atoms.pbc))
    first, second, distances = neighbor_list("ijd", atoms, idpp.REACH)
    np.testing.assert_allclose(np.sort(pairs.distances(atoms.positions)), np.sort(distances[first < second]))


def changed(change):
    start, end = vacancy()
    change(start, end)
    return start, end


def both(constraint):
    return lambda start, end: [atoms.set_constraint(constraint) for atoms in (start, end)]


MISMATCHES = {
    "other atoms: Cu31 and Cu30": changed(lambda start, end: end.pop()),
    "another order: atom 0 is Ni": (Atoms("NiCu"), Atoms("CuNi")),
    "other cells, which differ by 0.0722 A": changed(lambda start, end: end.set_cell(1.01 * end.cell)),
    "not periodic in the same": changed(lambda start, end: end.set_pbc(False)),
    "other constraints, first on atom 4": changed(lambda start, end: end.set_constraint(FixAtoms([4]))),
    "atom 0 is held by a constraint": changed(both(FixAtoms([0]))),
    "a band takes no FixCom, only FixAtoms": changed(both(FixCom())),
    "not finite": changed(lambda start, end: end.translate(np.nan)),
    "the same structure": (bulk("Cu"), bulk("Cu")),
    "at its end, two atoms overlap": changed(
        lambda start, end: np.copyto(end.positions[0], end.positions[5])
    ),
    "no atoms": (Atoms(), Atoms()),
    "its end, int, cannot be read": (bulk("Cu"), 3),
}


def test_ends_that_do_not_match_fail_alone_with_the_cause():
    with pytest.warns(NotConverged, match=f"band 0 failed: the ends.*{len(MISMATCHES)} failed"):
        *failed, good = cellsmith.neb([*MISMATCHES.values(), vacancy()], MORSE, images=3)
    for cause, band in zip(MISMATCHES, failed, strict=True):
        assert band.status == "failed" and cause in band.reason and np.isnan(band.barrier)
    assert good.status == "converged"


def test_a_fault_of_one_image_fails_its_band():
    field = Landscape(lambda x, y: (x * x - 1) ** 2 + y * y + (np.nan if abs(x) < 0.1 else 0))
    with pytest.warns(NotConverged, match="in image 2, .* not finite"):
        (band,) = cellsmith.neb([across((-1, 0), (1, 0))], field, images=3)
    assert band.status == "failed"


def test_a_band_out_of_steps_says_so():
    (done,) = cellsmith.neb([vacancy()], MORSE)
    with pytest.warns(NotConverged, match="band 0 did not converge"):
        band, unrelaxed = cellsmith.neb([done.images[::6], vacancy(seed=0)], MORSE, steps=0)
    assert (band.status, band.reason, band.force_calls) == ("step_limit", None, 7)
    assert band.barrier > done.barrier and unrelaxed.reason == "its start did not relax"


def test_labels_stay_with_the_structure_that_they_describe():
    start, end = vacancy()
    start.info = {"id": "hop", "barrier": 0.7, "note": "the start"}
    (band,) = cellsmith.neb((start, end), MORSE, images=1)
    assert band.id == band.images[1].info["id"] == "hop" and "note" not in band.images[1].info
    (again,) = cellsmith.neb([band.images[::2]], MORSE, images=1)
    assert [key for key in again.images[0].info if key.startswith("input")] == ["input_barrier"]
    assert again.images[0].info["input_barrier"] == 0.7


def test_a_later_run_keeps_an_images_place_but_not_the_barrier_of_another_model():
    (band,) = cellsmith.neb(vacancy(), MORSE, images=1)
    (image,) = cellsmith.evaluate(band.saddle, EMT())
    assert image.info["image"] == 1 and not {"barrier", "reverse_barrier"} & image.info.keys()


@pytest.mark.parametrize(
    ("pairs", "cause"), [([bulk("Cu")] * 3, "odd number: 3"), ([[bulk("Cu")] * 3], "pair 0 must be a start")]
)
def test_structures_that_do_not_pair_up_are_refused(pairs, cause):
    with pytest.raises(InputError, match=cause):
        cellsmith.neb(pairs, MORSE)


@pytest.mark.parametrize(
    ("energies", "minima"),
    [
        ([0, 1, 0.5, 0.5, 2, 0], [2]),
        ([0, 1, 0.999, 1, 0], []),
        ([0, -0.2, 1, 0.3, 0.4], [1, 3]),
        ([0, 1, 2], []),
    ],
)
def test_a_dip_counts_once_if_it_is_deep_enough(energies, minima):
    assert intermediate_minima(np.array(energies, float)) == minima
