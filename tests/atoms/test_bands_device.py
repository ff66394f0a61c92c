"""The GPU path of bands: audited, tried on the pretend card, interpreted and compiled."""

from unittest import mock

import numpy as np
import pytest
from ase import Atoms
from ase.constraints import FixAtoms
from support.audit import audit_steps
from support.bands import adatom, morse, vacancy
from support.card import pretend_card
from support.gpu_path import TARGETS, compile_all, interpret

import cellsmith
from cellsmith.atoms.bands import method
from cellsmith.atoms.driver import runner
from cellsmith.core import trust

pytestmark = pytest.mark.filterwarnings("ignore::cellsmith.NotConverged")


def flat(bands):
    return np.concatenate([image.positions.ravel() for band in bands for image in band.images])


def test_no_step_waits():
    with audit_steps() as steps:
        (band,) = cellsmith.neb([adatom()], morse(), images=3)
    assert band.status == "converged" and len(steps) > 5


def test_bands_that_move_to_a_smaller_batch_keep_their_bits(monkeypatch):
    pairs = [vacancy(seed=0), adatom(), vacancy(seed=1)]
    expected = flat(cellsmith.neb(pairs, morse(), images=3))
    monkeypatch.setattr(trust, "recall", lambda *_: None)
    monkeypatch.setattr(trust, "store", lambda *_: None)
    monkeypatch.setattr(runner.Runner, "_is_sparse", lambda *_: True)
    monkeypatch.setattr(runner, "SPARSE_STEPS", 2)
    with pretend_card() as card:
        found = flat(cellsmith.neb(pairs, morse("cuda"), images=3))
    assert card.counts["replays"]
    np.testing.assert_array_equal(found, expected)


def every_kernel():
    """The interpreter is slow, so one atom rolls over another, for a kick and a step that learns from it."""
    start = Atoms("Cu4", [(0, 0, 0), (2.6, 0, 0), (0, 4.6, 0), (1.3, 1.2, 2)], constraint=FixAtoms([0, 1, 2]))
    end = start.copy()
    end.positions[3] = (1.2, 3, 1.9)
    with mock.patch.object(method, "PASSES", 1):
        return flat(cellsmith.neb([(start, end)], morse(precision="double"), images=1, fmax=9, steps=2))


def check_that_our_shortcut_keeps_tritons_binary(source):
    import triton

    from cellsmith.core.kernels.triton_compiler import GPUTarget, compile_file

    for target in (GPUTarget(*card) for card in TARGETS):
        ours = compile_file(source, target)
        names = ("num_warps", "enable_fp_fusion", "sanitize_overflow")
        options = {name: getattr(ours.metadata, name) for name in names}
        assert ours.kernel == triton.compile(ours.src, target, options).kernel


@pytest.mark.slow
def test_triton_path(tmp_path, monkeypatch):
    np.testing.assert_allclose(interpret(every_kernel, tmp_path), every_kernel(), rtol=1e-8, atol=1e-8)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "compiled"))
    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    check_that_our_shortcut_keeps_tritons_binary(next(tmp_path.glob("triton/dot_*.py")))
    kernels = {"survey", "update_models", "improve_plan", "step_images"}
    for source in (tmp_path / "triton").glob("*.py"):
        if source.stem.rpartition("_")[0] not in kernels:  # other tests compile those
            source.unlink()
    assert compile_all(tmp_path) == kernels
