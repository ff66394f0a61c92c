"""Every entry point through the `cuda` branches and replayed graphs, on a pretend card."""

import json

import ase.build
import ase.io
import numpy as np
import pytest
import torch
from support.card import NAME, pretend_card
from support.entry_points import JOBS, LABELS
from support.processes import call
from support.structures import crystals

import cellsmith
from cellsmith import InputError, UntrustedGPU, doctor
from cellsmith.atoms.bands.image import ImageRecord
from cellsmith.atoms.bands.survey import Outlook
from cellsmith.core import loop, trust
from cellsmith.core.kernels.launch import kernel
from cellsmith.core.loop import DeviceLoop, NotCaptured

pytestmark = [
    pytest.mark.filterwarnings("ignore::cellsmith.NotConverged", "ignore::cellsmith.MissedTarget"),
    pytest.mark.filterwarnings("error::cellsmith.UntrustedGPU", "error::cellsmith.core.loop.NotCaptured"),
]


@pytest.fixture(scope="module")
def remembered():
    return {}


@pytest.fixture
def verdicts(monkeypatch):
    """The pretend card's, which must never reach the real cache."""
    stored = {}
    monkeypatch.setattr(trust, "store", lambda _, name, content: stored.update({name: content}))
    monkeypatch.setattr(trust, "recall", lambda _, name: stored.get(name))
    return stored


@pytest.fixture
def trusted(verdicts, remembered):
    """Each trial runs in the first test that needs it."""
    verdicts.update(remembered)
    yield
    remembered.update(verdicts)


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(trust, "START_SECONDS", 0.0)


UNREPLAYED = ("evaluate", "outside model")


@pytest.mark.parametrize("name", JOBS)
def test_the_card_gives_what_the_cpu_does(name, trusted, monkeypatch):
    expected = JOBS[name]("cpu")
    with pretend_card() as card:
        difference = trust.difference
        monkeypatch.setattr(trust, "difference", lambda *args: (difference(*args), card.counts.clear())[0])
        found = JOBS[name]("cuda")
    assert (card.counts["replays"] == 0) == (name in UNREPLAYED)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_the_commands_run_on_the_card(trusted, tmp_path):
    ase.io.write(tmp_path / "in.extxyz", crystals(2))
    np.save(tmp_path / "in.npy", LABELS)
    commands = [
        ("relax", tmp_path / "in.extxyz", "-o", tmp_path / "out.extxyz"),
        ("md", tmp_path / "in.extxyz", "-o", tmp_path / "final.extxyz", "--steps", 4),
        ("homogenize", tmp_path / "in.npy", "--phase", "0:k=1", "--phase", "1:k=5"),
        ("design", "--grid", 12, 12, "--target", "k=0.3", "--phase-field", 1, "-o", tmp_path / "out.nc"),
    ]
    with pretend_card() as card:
        for command in commands:
            card.counts.clear()
            done = call(*command, "--device", "cuda", "--json")
            assert done.status == 0 and card.counts["replays"], done.err
            if command[0] == "relax":
                summary = json.loads(done.out)
    assert summary["device"] == NAME
    assert "waiting for the GPU" in summary["stages"] and "model" not in summary["stages"]


def test_a_step_of_a_relaxation_has_few_pytorch_operations(trusted):
    with pretend_card() as card:
        cellsmith.relax(crystals(2), device="cuda")
    assert 0 < sum(not name.startswith("kernel") for name in card.graphs[-1]) <= 50


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(2),
        lambda x: x.numpy(),
        lambda x: torch.ones(2).add_(x),
    ],
)
def test_the_card_refuses_to_mix_devices(mistake):
    with pretend_card(), pytest.raises((RuntimeError, TypeError), match=r"same device|cuda tensor"):
        mistake(torch.ones(2, device="cuda"))


def test_a_graph_keeps_the_numbers_that_it_was_captured_with():
    steps = iter([1, 10, 100, 1000])
    with pretend_card():
        total = torch.zeros(1, device="cuda")
        assert DeviceLoop(lambda: total.add_(next(steps)), total).run(lambda _: False, 4)[0] == 31


def test_a_step_that_cannot_be_captured_is_launched_plainly():
    with pretend_card() as card, pytest.warns(NotCaptured, match="not permitted"):
        count = torch.zeros(1, device="cuda")
        report = DeviceLoop(lambda: count.add_(count.item() < 5), count).run(lambda seen: seen == 5, 100)
    assert report[0] == 5 and not card.counts["replays"]


def test_among_ranks_a_wait_has_a_deadline(monkeypatch):
    monkeypatch.setattr(loop, "_among_ranks", lambda: True)
    monkeypatch.setattr(loop, "PATIENCE_SECONDS", 0.01)
    with pretend_card():
        download = loop.Download(torch.zeros(1, device="cuda"))
        download._done.query = lambda: False
        with pytest.raises(ConnectionError, match="not answered"):
            download.arrays()


def test_graphs_are_released_though_something_holds_them():
    with pretend_card():
        count = torch.zeros(1, device="cuda")
        held = DeviceLoop(lambda: count.add_(1), count)
        held.run(lambda _: False, 3)
        loop.release_graphs()
    assert held._graph.calls is None


RESULT_PLACES = {"step_images": len(ImageRecord._fields) + len(Outlook._fields)}  # others' come first


def corrupt(kernel_name):
    def fault(name, args):
        if name == f"kernel {kernel_name}":
            args[RESULT_PLACES.get(kernel_name, 0)].mul_(1.02)

    return fault


FAULTS = {
    "relax": "convolve_back",
    "calculator": "linear",
    "precon": "solve",
    "npt": "end_step",
    "neb": "step_images",
    "fft": "interpolate",
    "design": "pull",
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_card_that_computes_wrongly_gets_no_job(name, verdicts, any_size):
    expected = JOBS[name]("cpu")
    with pretend_card() as card:
        card.fault = corrupt(FAULTS[name])
        with pytest.warns(UntrustedGPU, match="differs from the CPU's"):
            found = JOBS[name]("auto")
        card.counts.clear()
        with pytest.raises(InputError, match="differs from the CPU's"):
            JOBS[name]("cuda")
    assert not card.counts, "the verdict was not remembered"
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_the_search_for_a_minimum_has_its_own_trial(verdicts):
    def fault(name, args):
        if name == "kernel hold_still":
            args[0][::2].mul_(1.1)  # the length of a direction does not matter

    with pretend_card() as card, pytest.raises(InputError, match="search for a minimum differs"):
        card.fault = fault
        JOBS["minimum"]("cuda")


def test_other_libraries_need_a_new_verdict(verdicts, monkeypatch):
    with pretend_card():
        for setting in ("Triton 1", "Triton 1", "Triton 2"):
            with monkeypatch.context() as patch:
                patch.setattr(trust, "setting", lambda _, text=setting: text)
                JOBS["fft"]("cuda")
    assert list(verdicts.values()) == [b"", b""]


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (ModuleNotFoundError("No module named 'triton'", name="triton"), "triton is not installed"),
        (RuntimeError("Failed to find C compiler."), "Failed to find C compiler"),
    ],
)
@pytest.mark.parametrize("name", ["evaluate", "multigrid"])
def test_without_a_working_triton_the_cpu_takes_over(error, cause, name, verdicts, any_size, monkeypatch):
    with pretend_card(), monkeypatch.context() as patch:
        build = kernel._build

        def broken(self, where, *rest):
            if where.type == "cuda":
                raise error
            return build(self, where, *rest)

        patch.setattr(kernel, "_build", broken)
        with pytest.warns(UntrustedGPU, match=cause) as caught:
            JOBS[name]("auto")
        with pytest.raises(InputError, match=cause):
            JOBS[name]("cuda")
    assert len(caught) == 1 and not verdicts


@pytest.mark.parametrize("name", ["relax", "evaluate", "elastic", "md", "multigrid", "design", "problem"])
def test_only_a_large_job_goes_to_the_card_unasked(name, trusted, monkeypatch):
    with pretend_card() as card:
        launched = []
        card.fault = lambda kernel_name, _: launched.append(kernel_name)
        monkeypatch.setattr(trust, "START_SECONDS", 3.0)
        JOBS[name]("auto")
        assert not launched
        monkeypatch.setattr(trust, "START_SECONDS", 1e-6)
        JOBS[name]("auto")
        assert len(set(launched)) > 5


def test_the_doctor_runs_the_trials_anew_and_finds_a_fault(verdicts, monkeypatch):
    monkeypatch.setattr(doctor, "CHECKS", {name: doctor.CHECKS[name] for name in ("fire", "2D conductivity")})
    monkeypatch.setattr(doctor, "BENCHMARKS", {"tiny": doctor.CHECKS["2D conductivity"]})
    with pretend_card() as card:
        healthy = call("doctor", "--json")
        card.fault = corrupt("interpolate")
        ill = call("doctor")
    report = json.loads(healthy.out)
    assert healthy.status == 0 and report["cards"] == [f"{NAME}, 78 GiB"]
    assert report["checks"] == {"fire": "", "2D conductivity": ""} and len(report["differences"]) == 3
    assert report["benchmarks"]["tiny"].keys() == {"cpu", "cuda:0"}
    assert ill.status == 1 and "2D conductivity differs from the CPU's" in ill.out


def test_the_doctor_runs_every_check_without_a_gpu():
    done = call("doctor", "--device", "cpu", "--json")
    report = json.loads(done.out)
    assert done.status == 0 and report["checks"] == dict.fromkeys(doctor.CHECKS, "")
    assert report["versions"]["torch"] == torch.__version__
    assert all(times["cpu"] > 0 for times in report["benchmarks"].values())


@pytest.mark.parametrize("option", ["--model", "--head"])
def test_the_doctor_refuses_a_wrong_model_or_head(option):
    done = call("doctor", "--device", "cpu", option, "nonesuch")
    assert done.status == 2 and not done.out


def test_the_doctor_reports_a_default_model_that_does_not_load(monkeypatch):
    def missing(*_):
        raise cellsmith.InputError("it is not installed")

    monkeypatch.setattr(doctor, "CHECKS", {"fire": doctor.CHECKS["fire"]})
    monkeypatch.setattr(doctor, "BENCHMARKS", {})
    monkeypatch.setattr(cellsmith, "load_model", missing)
    done = call("doctor", "--device", "cpu")
    assert done.status == 1 and "FAILED: it is not installed" in done.out


def test_reading_ahead_for_the_size_loses_no_structure(trusted, monkeypatch):
    monkeypatch.setattr(trust, "START_SECONDS", 1e-4)
    structures = crystals(5)
    with pretend_card():
        results = cellsmith.evaluate(iter(structures))
    assert [atoms.get_chemical_formula() for atoms in results] == [
        a.get_chemical_formula() for a in structures
    ]
