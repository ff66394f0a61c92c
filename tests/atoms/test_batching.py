"""What `relax` promises of every structure, whatever else is in the batch."""

import itertools

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, fcc111, graphene, molecule
from ase.constraints import FixAtoms
from support import ROOT
from support.methods import ShortOfMemory, relax_in_batches, run
from support.structures import assert_agree, assert_identical, attached, awkward, crystals, lennard_jones

import cellsmith
from cellsmith.atoms.relax.settings import Settings
from cellsmith.core.device import Device
from cellsmith.core.loop import DeviceLoop

pytestmark = pytest.mark.filterwarnings("ignore::cellsmith.NotConverged")


@pytest.mark.parametrize("optimizer", ["precon", "fire", "lbfgs"])
def test_batch_mates_order_and_threads_change_no_bit(model, optimizer):
    structures = crystals(8) + [awkward()[name] for name in ("molecule", "slab")]
    structures[-1].set_constraint(FixAtoms([0, 1]))
    options = {"optimizer": optimizer, "steps": 12}
    together = cellsmith.relax(structures, model, **options)
    assert_identical(together, [cellsmith.relax(atoms, model, **options)[0] for atoms in structures])
    threads = torch.get_num_threads()
    torch.set_num_threads(1 + (threads == 1))
    try:
        assert_identical(together, relax_in_batches(structures[::-1], model, 300, **options)[::-1])
    finally:
        torch.set_num_threads(threads)


def test_reports_that_come_a_step_late_change_nothing(model, monkeypatch):
    """That is a GPU's schedule. On the way, the lists overflow and constraints appear."""
    structures = [*crystals(7), bulk("C", cubic=True), *crystals(3, seed=1)]
    structures[-2].set_constraint(FixAtoms([0]))
    expected = cellsmith.relax(structures, model)
    monkeypatch.setitem(DeviceLoop.LAG, "cpu", 1)
    assert_identical(relax_in_batches(structures, model, 400), expected)


def test_lists_follow_a_cell_that_shrinks_by_half():
    ours, theirs = lennard_jones()
    (result,) = cellsmith.relax(bulk("Ar", "fcc", a=4.8) * (2, 1, 1), ours, pressure_gpa=30)
    assert result.info["status"] == "converged"
    assert result.get_volume() < 0.4 * 4.8**3 / 2
    assert_agree(result, theirs, 1e-10, 1e-9, 1e-10)


def test_bad_structures_fail_alone_with_a_reason(model):
    good, bad = crystals(2), {}
    bad["overlap"] = Atoms("Si2", [(0, 0, 0), (4.99, 0, 0)], cell=[5, 5, 5], pbc=True)
    bad["collapsed"] = Atoms("H", cell=[0.6, 0.6, 0.6], pbc=True)
    bad["not finite"] = Atoms("Si", [(np.nan, 0, 0)], cell=[3, 3, 3], pbc=True)
    bad["lacks the element Cf"] = bulk("Cf", "fcc", a=5)
    bad["zero or lie in one plane"] = Atoms("Si", pbc=True)
    bad["0 atoms"] = Atoms()
    first, *failed, last = cellsmith.relax([good[0], *bad.values(), good[1]], model)
    assert_identical([first, last], cellsmith.relax(good, model))
    for reason, atoms in zip(bad, failed, strict=True):
        assert atoms.info["status"] == "failed"
        assert reason in atoms.info["reason"]
        assert np.isnan(atoms.get_potential_energy())


def test_a_cell_under_too_much_tension_explodes(model):
    (result,) = cellsmith.relax(crystals(1), model, pressure_gpa=-100)
    assert "exploded" in result.info["reason"]


def test_nan_from_the_model_fails_one_structure_and_spoils_no_later_tenant():
    class Holed(cellsmith.LennardJones):
        def pair(self, r):
            energy, slope = super().pair(r)
            return energy, torch.where(r < 1, torch.nan, slope)

    holed, good = Holed(0.3, 2.3, device="cpu"), crystals(4)
    failed, *rest = relax_in_batches([molecule("H2O"), *good], holed, 300)
    assert "not finite" in failed.info["reason"]
    assert_identical(rest, cellsmith.relax(good, holed))


def test_the_step_limit_is_not_convergence_and_results_fit_the_geometry(model, sevenn):
    for steps in (0, 3):
        (result,) = cellsmith.relax(crystals(3)[2], model, steps=steps, fmax=1e-6)
        assert (result.info["status"], result.info["force_calls"]) == ("step_limit", steps + 1)
        assert_agree(result, sevenn, 1e-5, 2e-4, 2e-5)


def test_results_are_copies_that_keep_what_came_in(model):
    atoms = attached(crystals(1)[0], None)
    atoms.info["note"], before = "=1+1", atoms.positions.copy()
    atoms.set_tags([4, 5])
    (result,) = cellsmith.relax(atoms, model)
    assert (result.info["note"], list(result.get_tags())) == ("=1+1", [4, 5])
    assert "status" not in atoms.info and atoms.calc is None and (atoms.positions == before).all()


def test_auto_frees_only_the_cells_of_bulk_crystals(model):
    held, graphite = crystals(1)[0], graphene(vacuum=1.7)
    held.set_constraint(FixAtoms([0]))
    graphite.pbc = True
    slab, boxed = fcc111("Al", (1, 1, 3), vacuum=5, periodic=True), molecule("CO", vacuum=5, pbc=True)
    structures = [crystals(1)[0], graphite, held, slab, boxed, graphene(vacuum=8), molecule("CO")]
    results = cellsmith.relax(structures, model, steps=2, fmax=1e-4)
    assert [atoms.info["cell_relaxed"] for atoms in results] == [True] * 2 + [False] * 5
    assert [(a.cell != b.cell).any() for a, b in zip(results, structures, strict=True)] == [1] * 2 + [0] * 5


def test_an_endless_input_is_read_only_as_needed(model):
    taken = itertools.count()
    stream = cellsmith.relax_stream((crystals(1)[0] for _ in taken), model)
    places = [place for place, _ in itertools.islice(stream, 20)]
    assert len(set(places)) == 20
    assert next(taken) < 600 * torch.get_num_threads()


def test_other_packages_objects_and_paths(model, tmp_path):
    from phonopy.structure.atoms import PhonopyAtoms
    from pymatgen.io.ase import AseAtomsAdaptor

    atoms = crystals(2)[1]
    phonopy = PhonopyAtoms(symbols=list(atoms.symbols), cell=atoms.cell.array, positions=atoms.positions)
    (tmp_path / "bad.cif").write_text("data_x\n")
    sources = [atoms, AseAtomsAdaptor.get_structure(atoms), phonopy, tmp_path / "bad.cif"]
    *same, bad, example = cellsmith.evaluate([*sources, str(ROOT / "examples/silicon.extxyz")], model)
    assert np.ptp([result.get_potential_energy() for result in same]) < 1e-5
    assert (bad.info["status"], set(example.symbols)) == ("failed", {"Si"})


def test_running_out_of_memory_shrinks_the_batch(model):
    structures = crystals(12)
    structures.insert(5, bulk("Si", cubic=True) * (2, 2, 1))
    expected = cellsmith.relax(structures, model)
    results = run(ShortOfMemory(Settings(), rows=24), structures, model)
    assert "32 atoms, with their neighbours, do not fit" in results.pop(5).info["reason"]
    assert_identical(results, expected[:5] + expected[6:])


def test_an_input_that_runs_out_of_memory_is_not_taken_for_ended(model):
    def source():
        yield from crystals(100)
        raise MemoryError

    with pytest.raises(cellsmith.InputError, match="memory ran out"):
        cellsmith.evaluate(source(), model)


@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize("megabytes", [200, 2_000])
def test_a_dense_cell_does_not_make_its_batch_mates_fail_for_memory(monkeypatch, megabytes, lag):
    """Its lists fit in the larger memory if it is nearly alone, and not in the smaller."""
    potential, good = lennard_jones()[0], crystals(12)
    dense = Atoms("H8", np.mgrid[:2, :2, :2].reshape(3, -1).T * 0.9, cell=[1.8] * 3, pbc=True)
    structures = [*good[:1], dense, *good[1:]]
    expected = cellsmith.evaluate(structures, potential)
    potential.bytes_per_edge = 30_000
    monkeypatch.setattr(Device, "free_bytes", lambda _: megabytes * 2**20)
    monkeypatch.setitem(DeviceLoop.LAG, "cpu", lag)
    results = cellsmith.evaluate(structures, potential)
    if megabytes == 200:
        assert "do not fit" in results.pop(1).info["reason"]
        del expected[1]
    assert_identical(results, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "bfgs"}, "choose from precon"),
        ({"fmax": 0}, "positive"),
        ({"steps": 2.5}, "whole number"),
        ({"pressure": 1}, "unknown option pressure.*pressure_gpa"),
        ({"pressure_gpa": 1, "cell": "fixed"}, "no effect"),
        ({"strain_mask": (1, 1, 1, 1, 1, 1), "cell": "fixed"}, "no effect"),
        ({"hydrostatic_strain": True, "cell": "fixed"}, "no effect"),
        ({"constant_volume": True, "cell": "fixed"}, "no effect"),
        ({"cell_filter": "unit", "cell": "fixed"}, "no effect"),
        ({"constant_volume": True, "pressure_gpa": 1}, "no effect"),
        ({"strain_mask": (0, 0, 0, 0, 0, 0)}, "no freedom"),
        ({"strain_mask": (0, 0, 0, 1, 1, 1), "hydrostatic_strain": True}, "frees xx"),
        ({"strain_mask": (0, 0, 1, 0, 0, 0), "constant_volume": True}, "no freedom"),
        ({"keep_symmetry": "no"}, "True or False"),
        ({"overwrite": True}, "none was asked for"),
        ({"steps": 10**30}, "whole number"),
        ({"strain_mask": (1, 1, 1)}, "six times"),
        ({"trajectory": "steps.xyz"}, "must end in .traj"),
    ],
)
def test_wrong_options_are_named(model, options, message):
    with pytest.raises(cellsmith.InputError, match=message):
        cellsmith.relax(crystals(1), model, **options)
