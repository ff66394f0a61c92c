import os

import pytest
import torch

import cellsmith

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers fill the cores between them
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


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
