"""Models and Calculators as Python objects: keywords, copies, pickles, threads and memory."""

import copy
import gc
import multiprocessing
import pickle
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import add_adsorbate, fcc100
from ase.calculators.emt import EMT
from ase.calculators.morse import MorsePotential
from ase.mep import NEB
from sevenn.calculator import SevenNetCalculator
from support.make_sevennet import random_sevennet
from support.structures import assert_identical, attached, crystals, distorted, lennard_jones

import cellsmith
from cellsmith.core.loop import DeviceLoop

COPIES = {"copy": copy.copy, "deep": copy.deepcopy, "pickle": lambda x: pickle.loads(pickle.dumps(x))}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return random_sevennet(tmp_path_factory.mktemp("model") / "tiny.pth", num_convolution_layer=1)


def test_the_head_and_the_precision_are_honoured():
    (atoms,) = crystals(1)
    atoms.calc = cellsmith.Calculator("7net-mf-0", device="cpu", head="PBE")
    for head in ("PBE", "R2SCAN"):
        atoms.calc.set(head=head)
        theirs = SevenNetCalculator("7net-mf-0", device="cpu", modal=head)
        assert atoms.get_potential_energy() == pytest.approx(theirs.get_potential_energy(atoms), abs=1e-4)
    assert atoms.calc.set(head="R2SCAN") == {}


def test_the_precision_is_honoured(model, model64):
    (atoms,) = crystals(1)
    calculator = cellsmith.Calculator("sevennet-0", device="cpu", precision="double", atoms=atoms)
    energies = [cellsmith.evaluate(atoms, m)[0].get_potential_energy() for m in (model64, model)]
    assert atoms.get_potential_energy() == energies[0] != energies[1]
    assert calculator.set(precision="single") == {"precision": "single"}
    assert atoms.get_potential_energy() == energies[1]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"dtype": "float64"}, "unknown option"),
        ({"label": "run"}, "unknown option"),
        ({"precision": "double"}, "computes in single"),
        ({"precision": "half"}, "unknown precision"),
        ({"device": "cuda:99"}, "cuda:99"),
        ({"head": "PBE"}, "has no heads"),
    ],
)
def test_what_cannot_be_honoured_is_refused(model, option, message):
    with pytest.raises(cellsmith.InputError, match=message):
        cellsmith.Calculator(model, **option)
    calculator = cellsmith.Calculator(model, device="cpu", precision="single")
    with pytest.raises(cellsmith.InputError, match=message):
        calculator.set(**option)
    assert calculator.parameters == {"device": "cpu", "precision": "single"}


@pytest.mark.parametrize("option", [{"device": "cpu"}, {"precision": "double"}, {"head": "a"}])
def test_an_ase_calculator_takes_no_option(option):
    with pytest.raises(cellsmith.InputError, match="cannot be honoured"):
        cellsmith.Calculator(EMT(), **option)


@pytest.mark.parametrize("lag", [0, 1])  # on a GPU, a step more runs before the result is read
def test_the_energies_of_atoms(model, sevenn, monkeypatch, lag):
    monkeypatch.setitem(DeviceLoop.LAG, "cpu", lag)
    for ours, theirs in [(model, sevenn), lennard_jones(), (EMT(), EMT())]:
        calculator = cellsmith.Calculator(ours)
        for seed, repeats in enumerate([2, 7, 1]):
            atoms = distorted(crystals(6)[5] * (repeats, 1, 1), seed)
            energies = attached(atoms, calculator).get_potential_energies()
            np.testing.assert_allclose(energies, attached(atoms, theirs).get_potential_energies(), atol=1e-4)
            assert energies.sum() == pytest.approx(calculator.get_potential_energy(), abs=1e-9)


def test_a_trajectory_takes_the_results(tiny, tmp_path):
    (atoms,) = crystals(1)
    atoms.calc = cellsmith.Calculator(tiny, device=torch.device("cpu"))
    energies = atoms.get_potential_energies()
    ase.io.write(tmp_path / "a.traj", atoms)
    np.testing.assert_array_equal(ase.io.read(tmp_path / "a.traj").get_potential_energies(), energies)


@pytest.mark.parametrize("used", [False, True])
@pytest.mark.parametrize("kind", ["engine", "pair", "adapter"])
@pytest.mark.parametrize("duplicate", COPIES.values(), ids=COPIES)
def test_a_copy_stands_alone(tiny, duplicate, kind, used):
    make = {
        "engine": lambda: cellsmith.load_model(tiny, "cpu"),
        "pair": lambda: cellsmith.Morse(r0=2.3, device="cpu"),
        "adapter": lambda: MorsePotential(r0=2.3),
    }[kind]
    first, second = crystals(2)  # the second has elements whose tables are still to be filled
    exact = [result.get_forces() for result in cellsmith.evaluate([first, second], make(), symmetry=False)]
    original = cellsmith.Calculator(make())
    if used:
        original.get_forces(first)
    other = duplicate(original)
    for calculator, atoms, forces in [(other, second, 1), (original, first, 0), (other, first, 0)]:
        np.testing.assert_array_equal(calculator.get_forces(atoms), exact[forces])
    (result,) = cellsmith.evaluate(second, duplicate(original.potential), symmetry=False)
    np.testing.assert_array_equal(result.get_forces(), exact[1])


def test_a_spawned_process_needs_nothing_but_the_pickle(tiny, tmp_path):
    path = tmp_path / "gone.pth"
    path.write_bytes(tiny.read_bytes())
    structures = crystals(2)
    calculator = cellsmith.Calculator(path, device="cpu")
    path.unlink()
    exact = [calculator.get_forces(atoms) for atoms in structures]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        results = pool.map_async(Atoms.get_forces, [attached(a, calculator) for a in structures]).get(300)
    for forces, expected in zip(results, exact, strict=True):
        np.testing.assert_array_equal(forces, expected)


def test_a_fork_after_work_on_several_threads(model):
    atoms = crystals(1)[0] * 3
    calculator = cellsmith.Calculator(model)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        exact = calculator.get_forces(atoms)
        calculator.reset()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            forces = pool.apply_async(Atoms.get_forces, [attached(atoms, calculator)]).get(60)
        np.testing.assert_array_equal(calculator.get_forces(atoms), exact)
    finally:
        torch.set_num_threads(before)
    np.testing.assert_allclose(forces, exact, atol=1e-6)


def test_a_band_of_copied_calculators():
    start = fcc100("Al", (2, 2, 1), vacuum=5)
    add_adsorbate(start, "Al", 1.8, "hollow")
    end = start.copy()
    end.positions[-1, 0] += 2.8
    ours, theirs = lennard_jones()
    used = cellsmith.Calculator(ours)
    used.get_forces(start)
    forces = []
    for calculator in (used, theirs):
        images = [attached(atoms, copy.deepcopy(calculator)) for atoms in (start, start, start, end)]
        band = NEB(images, method="improvedtangent")
        band.interpolate()
        forces.append(band.get_forces())
    assert np.abs(forces[1]).max() > 0.1
    np.testing.assert_allclose(*forces, atol=1e-9)


def test_threads_share_a_model_from_its_first_call(tmp_path, monkeypatch):
    """No other test has a model of this cutoff, so its kernels are compiled while the threads meet."""
    monkeypatch.setenv("CELLSMITH_CACHE", str(tmp_path))
    path = random_sevennet(tmp_path / "own.pth", num_convolution_layer=1, cutoff=4.321)
    shared = cellsmith.load_model(path, "cpu")
    jobs = [crystals(2, seed) for seed in range(4)]
    together = Barrier(len(jobs))

    def work(structures):
        torch.set_num_threads(2)
        together.wait()
        return cellsmith.evaluate(structures * 20, shared)

    before = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(len(jobs)) as pool:
            results = list(pool.map(work, jobs))
    finally:
        torch.set_num_threads(before)
    alone = cellsmith.load_model(path, "cpu")
    for structures, result in zip(jobs, results, strict=True):
        assert_identical(result, cellsmith.evaluate(structures, alone) * 20)


@pytest.mark.parametrize("inside_first", [True, False])
def test_inference_mode_leaves_no_mark(tiny, inside_first):
    structures = crystals(2)
    exact = [result.get_forces() for result in cellsmith.evaluate(structures, tiny, symmetry=False)]
    with torch.inference_mode(inside_first):
        calculator = cellsmith.Calculator(tiny)
        if not inside_first:
            calculator.get_forces(structures[0])
    with torch.inference_mode():
        np.testing.assert_array_equal(calculator.get_forces(structures[1]), exact[1])
    np.testing.assert_array_equal(calculator.get_forces(structures[0]), exact[0])
    (result,) = cellsmith.evaluate(structures[1], calculator.potential, symmetry=False)
    np.testing.assert_array_equal(result.get_forces(), exact[1])


def test_a_model_loaded_in_inference_mode_fills_its_tables_outside(tiny):
    with torch.inference_mode():
        model = cellsmith.load_model(tiny)
    assert_identical(cellsmith.evaluate(crystals(1), model), cellsmith.evaluate(crystals(1), tiny))


def test_a_dropped_calculator_leaves_nothing_behind(tiny):
    def use():
        calculator = cellsmith.Calculator(tiny)
        calculator.get_forces(crystals(1)[0])
        return weakref.ref(calculator.potential)

    use()
    gc.disable()
    try:
        assert use()() is None  # at once, since the collector does not know how large a model is
    finally:
        gc.enable()
    tracemalloc.start()
    try:
        sizes = []
        for _ in range(3):
            use()
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert sizes[2] - sizes[1] < 20_000
