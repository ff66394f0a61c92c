"""Helpers that tests share."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
DATA = Path(os.environ.get("CELLSMITH_TEST_DATA", ROOT.parent / "shared" / "data"))

NO_GPU = "needs a GPU"
NO_DATA = "needs public data"

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason=NO_GPU)


def data(name):
    """A public data file that the repository does not hold. The test is skipped without it."""
    if not (DATA / name).exists():
        pytest.skip(f"{NO_DATA}: {name} is not in {DATA}")
    return DATA / name


def command(*args, **options):
    """Run `cellsmith` in a new process."""
    call = [sys.executable, "-m", "cellsmith", *map(str, args)]
    return subprocess.run(call, capture_output=True, text=True, **options)
