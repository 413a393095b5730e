"""The emulated card, which the library and cuda_operators.py read from the environment."""

import os

VARIABLE = "TORCH_EXT_EMULATED"
CARDS = {"T4": 75, "A100": 80, "H100": 90}


def compute_capability():
    return int(os.environ[VARIABLE])


def choose_card(monkeypatch, name):
    monkeypatch.setenv(VARIABLE, str(CARDS[name]))
