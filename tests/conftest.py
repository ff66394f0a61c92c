import os

import pytest
import torch
from support import NO_DATA, NO_GPU

import cellsmith
from cellsmith.core import trust

if torch.cuda.is_available():  # or the tests' small jobs would all stay on the CPU
    trust.START_SECONDS = 0.0

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers fill the cores between them
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def fail_if_skipped(report):
    """With CELLSMITH_TEST_STRICT=1, as in CI, only a missing GPU or missing data excuses a skip."""
    if report.skipped and os.environ.get("CELLSMITH_TEST_STRICT") == "1":
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected to fail"
        if not reason.removeprefix("Skipped: ").startswith((NO_GPU, NO_DATA)):
            report.outcome = "failed"
            report.longrepr = f"{reason} (CELLSMITH_TEST_STRICT makes this a failure)"
            vars(report).pop("wasxfail", None)
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_if_skipped((yield))


@pytest.fixture(scope="session")
def model():
    return cellsmith.load_model("sevennet-0", device="cpu")


@pytest.fixture(scope="session")
def model64():
    return cellsmith.load_model("sevennet-0", device="cpu", precision="double")


@pytest.fixture(scope="session")
def sevenn():
    from sevenn.calculator import SevenNetCalculator

    return SevenNetCalculator("7net-0", device="cpu")
