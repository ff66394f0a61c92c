"""Options, stamps, resuming, signals and Voigt order, which every command shares."""

import math
import signal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from ase.stress import full_3x3_to_voigt_6_stress

from cellsmith import InputError
from cellsmith.core import options, stored, voigt
from cellsmith.core.memory import check_fits
from cellsmith.core.signals import StopRequest


def test_options_come_back_in_their_plain_types():
    checked = [
        options.as_choice("cell", " Free ", ("free", "fixed")),
        options.as_number("pressure", np.int64(-3)),
        options.as_positive("volume", Fraction(1, 4), below=1),
        options.as_in_range("strain", np.float32(0.5), 0.5, 0.5),
        options.as_whole_number("steps", np.uint8(0), 0, 0),
        options.as_flag("resume", np.True_),
    ]
    assert checked == ["free", -3, 0.25, 0.5, 0, True]
    assert [type(value) for value in checked] == [str, float, float, float, int, bool]


@pytest.mark.parametrize("given", [None, "1", [1], math.nan, math.inf, 10**400, 1j, np.ones(2)], ids=type)
def test_what_is_no_number_is_refused_by_name(given):
    for check in (
        lambda: options.as_choice("size", given, ("small",)),
        lambda: options.as_number("size", given),
        lambda: options.as_positive("size", given),
        lambda: options.as_in_range("size", given, 0, 2),
        lambda: options.as_whole_number("size", given, 0, 2),
        lambda: options.as_flag("size", given),
    ):
        with pytest.raises(InputError, match="size"):
            check()


@pytest.mark.parametrize("given", [0, 1, -0.5])
def test_the_ends_of_an_open_range_are_refused(given):
    with pytest.raises(InputError, match="volume must be a positive number below 1"):
        options.as_positive("volume", given, below=1)


def test_a_stamp_opens_earlier_versions_only():
    stamp = stored.Stamp("a format", 2)
    assert stamp.check(stamp.written()) == 2
    assert stamp.check({"format": "a format", "format_version": np.int64(1)}) == 1
    with pytest.raises(stored.LaterFormat, match="version 3"):
        stamp.check({"format": "a format", "format_version": 3})
    for entries in ([1], {}, stored.DESIGN.written(), {"format": "a format", "format_version": "1"}):
        with pytest.raises(InputError, match="format"):
            stamp.check(entries)


def test_the_first_changed_setting_is_named():
    old = {"grid": [4, 4], "settings": {"fmax": 0.05}, "start": "a hash"}
    assert stored.difference(old, old | {"grid": (4, 4), "newer": None}) is None
    assert stored.difference(old, old | {"settings": {"fmax": 0.1}}) == "fmax was 0.05, and now is 0.1"
    assert stored.difference(old | {"input 2": "b"}, old) == "input 2 was b, and now is absent"
    with pytest.raises(InputError, match="from saved: start is another"):
        stored.check_resumable(Path("saved"), old, old | {"start": None}, unquoted=["start"])


def test_a_refusal_for_memory_gives_both_figures():
    check_fits("it", 2**30, 2**30, "crop it")
    with pytest.raises(InputError, match=r"about 3\.0 GiB on the CUDA, and 0\.5 GiB are free; crop it"):
        check_fits("it", 3 * 2**30, 2**29, "crop it", "cuda")


def test_a_signal_is_held_back_while_a_job_listens():
    before = signal.getsignal(signal.SIGINT)
    request = StopRequest()
    with request.listening() as asked:
        assert not asked()
        signal.raise_signal(signal.SIGINT)
        assert asked()
    assert request.exit_status == 130
    assert signal.getsignal(signal.SIGINT) is before


def test_voigt_order_is_that_of_ase():
    tensors = np.random.default_rng(0).normal(size=(4, 3, 3))
    tensors += tensors.swapaxes(1, 2)
    assert np.array_equal(voigt.components(tensors), full_3x3_to_voigt_6_stress(tensors))
    assert np.array_equal(voigt.components(tensors)[:, voigt.PLACES], tensors)
