"""CI's switch, by which a test cannot skip unnoticed."""

import os
import shutil
import subprocess
import sys

from support import ROOT

TESTS = """
import pytest
from support import NO_GPU, data

@pytest.mark.skip(reason=NO_GPU)
def test_gpu(): pass

def test_data(): data("absent")

def test_package(): pytest.importorskip("an_absent_package")

@pytest.mark.xfail
def test_expected(): assert False
"""


def test_only_a_missing_gpu_or_missing_data_excuses_a_skip(tmp_path):
    shutil.copy(ROOT / "tests" / "conftest.py", tmp_path)
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_whole.py").write_text("import pytest; pytest.importorskip('an_absent_package')")
    call = [sys.executable, "-m", "pytest", "--continue-on-collection-errors"]
    call += ["-o", f"pythonpath='{ROOT / 'tests'}'"]
    env = os.environ | {"CELLSMITH_TEST_STRICT": "1", "PYTEST_ADDOPTS": ""}
    done = subprocess.run(call, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert "2 failed, 2 skipped, 1 error" in done.stdout, done.stdout
