"""The runner serves any method: its state, groups of slots, checkpoints, lack of memory, and frames."""

import gc
import pickle
import tracemalloc
import weakref
from functools import partial

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, molecule
from ase.cluster import Icosahedron
from ase.constraints import FixCom
from ase.md.verlet import VelocityVerlet
from ase.optimize import FIRE, LBFGS
from ase.units import fs
from support.audit import audit_steps
from support.card import pretend_card
from support.methods import Jointly, ShortOfMemory, Verlet, run
from support.structures import assert_identical, attached, crystals, distorted, lennard_jones

import cellsmith
from cellsmith.atoms.driver.runner import Runner
from cellsmith.atoms.relax.method import Relaxation
from cellsmith.atoms.relax.optimizers.fire import Fire
from cellsmith.atoms.relax.optimizers.lbfgs import Lbfgs
from cellsmith.atoms.relax.settings import Settings
from cellsmith.core.loop import DeviceLoop

pytestmark = pytest.mark.filterwarnings("ignore::cellsmith.NotConverged")

OPTIMIZERS = {"fire": (partial(Fire, verlet=False), FIRE), "lbfgs": (Lbfgs, LBFGS)}


@pytest.fixture(params=[0, 1], ids=["at once", "a step late"])
def schedule(request, monkeypatch):
    """The CPU's reports, and a GPU's."""
    monkeypatch.setitem(DeviceLoop.LAG, "cpu", request.param)


def warm(count):
    structures = crystals(count)
    for seed, atoms in enumerate(structures):
        atoms.set_momenta(np.random.default_rng(seed).normal(size=(len(atoms), 3)))
    return structures


def cluster(shells, seed):
    """Three shells have 55 atoms, more than a new batch's lists have room for."""
    atoms = Icosahedron("Ar", shells, latticeconstant=3.7)
    atoms.rattle(0.05, seed=seed)
    return Atoms(atoms.numbers, atoms.positions)


def groups():
    """The list of one member overflows in the second, while the first is running."""
    return [
        [cluster(2, 0), cluster(1, 0)],
        [cluster(2, 1), cluster(3, 2), cluster(2, 3)],
        [cluster(2, 4)],
    ] * 2


def flat(results):
    return [atoms for key in sorted(results) for atoms in results[key]]


def test_a_method_with_a_state_of_its_own_follows_ase(schedule):
    ours, theirs = lennard_jones()
    with audit_steps():
        results = run(Verlet(10, 2 * fs), warm(7), ours, batch_edges=900)
    for atoms, result in zip(warm(7), results, strict=True):
        atoms.calc = theirs
        VelocityVerlet(atoms, 2 * fs).run(10)
        assert (result.info["status"], result.info["force_calls"]) == ("finished", 11)
        np.testing.assert_allclose(result.positions, atoms.positions, atol=1e-9)
        np.testing.assert_allclose(result.get_momenta(), atoms.get_momenta(), atol=1e-9)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_group_moves_as_one_system_does_in_ase(name, schedule):
    ours, theirs = lennard_jones()
    our_optimizer, their_optimizer = OPTIMIZERS[name]
    runner = Runner(ours, Jointly(8, our_optimizer), batch_edges=4000)
    with audit_steps():
        results = dict(runner.stream_groups(enumerate(groups())))
    assert runner.batch.evaluator.width > 32
    for key, members in enumerate(groups()):
        shifts = np.concatenate([np.full((len(atoms), 3), 50.0 * n) for n, atoms in enumerate(members)])
        system = attached(sum(members, Atoms()), theirs)
        system.positions += shifts
        their_optimizer(system, logfile=None).run(fmax=1e-9, steps=8)
        assert [atoms.info["force_calls"] for atoms in results[key]] == [9] * len(members)
        found = np.concatenate([atoms.positions for atoms in results[key]])
        np.testing.assert_allclose(found, system.positions - shifts, atol=1e-8)


@pytest.mark.parametrize(
    ("bad", "reason"), [(Atoms("Ar2"), "two atoms overlap"), (Atoms("Ar", [(np.nan, 0, 0)]), "its positions")]
)
def test_a_group_fails_together_and_alone(bad, reason, schedule):
    def results(given):
        runner = Runner(lennard_jones()[0], Jointly(5, Lbfgs), batch_edges=2000)
        return dict(runner.stream_groups(given))

    found = results([(-1, [cluster(2, 0), bad, cluster(2, 1)]), *enumerate(groups())])
    for atoms in found.pop(-1):
        assert atoms.info["reason"].startswith(f"in its structure 1, {reason}")
    assert_identical(flat(found), flat(results(enumerate(groups()))))


def _awkward_relaxations():
    structures = [*crystals(5), molecule("H2O"), distorted(bulk("Si", a=3.4), 0)]  # the last is crowded
    structures[2].set_constraint(FixCom())
    return [[atoms] for atoms in structures]


CASES = {
    "verlet": (lambda: Verlet(12, 2 * fs), lambda: [[atoms] for atoms in warm(7)]),
    "groups": (lambda: Jointly(12, Lbfgs), groups),
    "symmetry": (
        lambda: Relaxation(Settings(keep_symmetry=True, fmax=1e-5, steps=8)),
        lambda: [[bulk("GaN", "wurtzite", a=a, c=5.0)] for a in (3.0, 3.1, 3.3)],
    ),
    **{
        name: (
            lambda name=name: Relaxation(Settings(optimizer=name, fmax=1e-3, steps=12)),
            _awkward_relaxations,
        )
        for name in ("precon", "lbfgs", "fire", "fire-vv")
    },
}


@pytest.mark.parametrize("turns", [1, 5])
@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_goes_on_bit_for_bit_in_another_batch(case, turns, model, schedule):
    make_method, make_groups = CASES[case]
    potential = lennard_jones()[0] if case == "groups" else model
    given = list(enumerate(make_groups()))
    expected = flat(dict(Runner(potential, make_method()).stream_groups(given)))

    first = Runner(potential, make_method())
    first.feed(given)
    for _ in range(turns):
        first.turn()
    saved = pickle.loads(pickle.dumps(first.checkpoint()))
    results = dict(first.finished)
    assert max(state["calls"].max() for state in saved.values()) > turns - 3

    # Other places, and inputs that only the saved state can make right.
    rest = [(key, [atoms.copy() for atoms in members]) for key, members in given[::-1] if key not in results]
    for key, members in rest:
        members[0].positions += 1.0 if key in saved else 0.0
    results.update(Runner(potential, make_method(), batch_edges=700).stream_groups(rest, saved))
    assert_identical(flat(results), expected)

    while first.turn():
        pass
    assert_identical(flat(dict(first.finished)), expected)


@pytest.mark.parametrize(("stage", "repeats"), [("place", False), ("advance", True)])
def test_without_memory_a_run_goes_on_from_its_state_if_that_is_whole(
    stage, repeats, model, schedule, tmp_path
):
    settings = Settings(optimizer="fire", steps=8)
    expected = run(Relaxation(settings), crystals(12), model, trajectory=tmp_path / "a.traj")
    method = ShortOfMemory(settings, stage, rows=24, calls=4)
    assert_identical(run(method, crystals(12), model, trajectory=tmp_path / "b.traj"), expected)
    assert (method.calls_made > sum(atoms.info["force_calls"] for atoms in expected)) == repeats

    def frames(name):
        read = ase.io.read(tmp_path / name, ":")
        return sorted((a.info["structure"], a.info["step"], a.positions.tobytes()) for a in read)

    assert frames("b.traj") == frames("a.traj")


def test_a_batch_that_is_given_up_frees_its_memory_without_the_collector(model):
    runner = Runner(model, Relaxation(Settings()))
    dict(runner.stream(enumerate(crystals(2))))
    evaluator = weakref.ref(runner.batch.evaluator)
    gc.disable()
    try:
        runner.batch = None
        assert evaluator() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("optimizer", ["precon", "lbfgs"])
def test_on_a_card_the_last_structures_move_to_a_batch_of_their_size(optimizer):
    """A lone atom is converged at once."""
    structures = [*crystals(3), *[Atoms("Ar")] * 100]
    method = Relaxation(Settings(optimizer=optimizer, fmax=1e-12, steps=20))
    expected = run(method, structures, cellsmith.Morse(r0=2.4, device="cpu"))
    with pretend_card():
        runner = Runner(cellsmith.Morse(r0=2.4, device="cuda"), method)
        results = dict(runner.stream(enumerate(structures)))
    assert runner.batch.rows < 24
    assert_identical([results[n] for n in range(len(structures))], expected)


@pytest.mark.parametrize("entry", ["relax", "relax_files"])
def test_memory_is_flat_over_the_steps_of_a_trajectory(entry, tmp_path):
    potential = cellsmith.LennardJones(0.3, 2.3, cutoff=3.0, device="cpu")
    ase.io.write(tmp_path / "in.extxyz", distorted(bulk("Ar", "fcc", a=3.6) * (9, 9, 9), 0))
    output = [tmp_path / "out.extxyz"] if entry == "relax_files" else []

    def peak(steps):
        options = {"optimizer": "fire", "fmax": 1e-12, "steps": steps, "cell": "fixed", "overwrite": True}
        tracemalloc.start()
        try:
            call = getattr(cellsmith, entry)
            call(tmp_path / "in.extxyz", *output, potential, trajectory=tmp_path / "steps.traj", **options)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # imports
    frame_bytes = 729 * 48
    assert peak(200) - peak(40) < 16 * frame_bytes
    frames = ase.io.read(tmp_path / "steps.traj", ":")
    (last,) = cellsmith.evaluate(frames[-1], potential)
    assert [atoms.info["step"] for atoms in frames] == list(range(41))
    np.testing.assert_array_equal(last.get_forces(), frames[-1].get_forces())
    assert {path.name for path in tmp_path.iterdir()} <= {"in.extxyz", "out.extxyz", "steps.traj"}
