"""The emulated card, which the library and cuda_operators.py read from the environment.

As a pytest plugin, this runs the tests of the loss and the head on an H100 as well as on a T4.
"""

import os

import pytest
import torch

VARIABLE = "TORCH_EXT_EMULATED"
CARDS = {"T4": 75, "A100": 80, "H100": 90}
TESTED_ON_HOPPER = ("tests.test_fc_softmax", "tests.test_head")  # and modules that begin so


def compute_capability():
    return int(os.environ[VARIABLE])


def choose_card(monkeypatch, name):
    monkeypatch.setenv(VARIABLE, str(CARDS[name]))


@pytest.fixture(autouse=True)
def card(request, monkeypatch):
    choose_card(monkeypatch, getattr(request, "param", "T4"))


def pytest_generate_tests(metafunc):
    if metafunc.module.__name__.startswith(TESTED_ON_HOPPER) and "device" in metafunc.fixturenames:
        metafunc.parametrize("card", ["T4", "H100"], indirect=True)


def pytest_collection_modifyitems(items):
    def repeats_the_t4(item):
        """Only 16-bit products have kernels of their own on Hopper."""
        params = item.callspec.params if hasattr(item, "callspec") else {}
        return params.get("card") == "H100" and params.get("dtype") in (torch.float, torch.double)

    items[:] = [item for item in items if not repeats_the_t4(item)]
