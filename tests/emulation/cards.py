"""The emulated card, which the library and cuda_operators.py read from the environment.

As a pytest plugin, this runs the tests of the loss and the head on an H100 as well as on a T4.
"""

import os

import pytest
import torch

VARIABLE = "TORCH_EXT_EMULATED"
# While this is set, kernels and products do nothing. So a call of any size makes its allocations
# and launches at once, and touches none of that memory.
DRY_RUN = "TORCH_EXT_DRY_RUN"
CARDS = {"T4": 75, "A100": 80, "H100": 90}
# The beginnings of modules' names.
TESTED_ON_HOPPER = tuple(
    f"tests.test_{name}"
    for name in ("fc_softmax", "head", "log_probs", "margins", "sampling", "exclude")
)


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
