"""D3's path on a GPU: audited, on the pretend card, interpreted, and compiled for both vendors."""

import shutil

import numpy as np
import pytest
from ase import Atoms
from ase.build import molecule
from support.audit import audit_steps
from support.card import pretend_card
from support.dispersion import graphite
from support.entry_points import numbers
from support.gpu_path import compile_all, interpret

import cellsmith
from cellsmith.core import trust
from cellsmith.core.cache import cache_folder
from cellsmith.core.device import INTERPRETED
from cellsmith.potentials.dispersion import tables, walk

pytestmark = pytest.mark.filterwarnings("ignore::cellsmith.NotConverged", "error::cellsmith.UntrustedGPU")


def relaxed(device):
    structures = [graphite(), graphite() * (3, 3, 2), molecule("H2O")]
    morse = cellsmith.Morse(r0=1.4, device=device)
    return numbers(cellsmith.relax(structures, morse + cellsmith.D3("pbe", device=device), steps=3))


def test_no_step_waits_for_the_host():
    with audit_steps() as steps:
        relaxed("cpu")
    assert len(steps) >= 3


def test_the_card_passes_its_trial_and_gives_what_the_cpu_does():
    expected = relaxed("cpu")
    with pretend_card() as card, trust.examination() as trials:
        found = relaxed("cuda")
    assert card.counts["replays"] and trials["the term d3-pbe-bj"] == 0
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def both_walks():
    """The interpreter is slow, so there a structure of three atoms counts as large."""
    if INTERPRETED:
        walk.SMALL_STRUCTURE = 2
    wire = Atoms("CO", [(0, 0, 0), (0.7, 0.9, 0.5)], cell=[2.7, 0, 0], pbc=(True, False, False))
    boxed = molecule("H2O", cell=[24, 40, 45], pbc=True)
    results = cellsmith.evaluate([wire, boxed], cellsmith.D3("pbe", device="cpu"))
    return np.concatenate([np.ravel(part) for part in numbers(results)])


@pytest.mark.slow
def test_triton_path(tmp_path):
    expected = both_walks()
    shutil.copytree(cache_folder(tables.CACHE_FOLDER), tmp_path / tables.CACHE_FOLDER)
    np.testing.assert_allclose(interpret(both_walks, tmp_path), expected, rtol=2e-5, atol=1e-8)
    for shared in ("bin", "search", "judge", "begin", "totals"):  # other tests compile them
        for path in (tmp_path / "triton").glob(f"{shared}_*.py"):
            path.unlink()
    assert {"lay_out", "assign", "classify", "coordinate", "attract", "respond"} <= compile_all(tmp_path)
