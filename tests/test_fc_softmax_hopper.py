"""The shapes and values at which Hopper's kernels change course. Other GPUs run them too."""

import pytest
import torch

import torch_ext as te
from tests.conftest import EMULATED
from tests.emulation.cards import choose_card
from tests.fc_softmax_helpers import (
    CUDA_DEVICE,
    OPTIONS,
    TOLERANCE,
    assert_near,
    evaluate,
    evaluate_exactly,
    make_problem,
    needs_cuda_kernels,
    relative_error,
)

pytestmark = needs_cuda_kernels


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    if EMULATED:
        choose_card(monkeypatch, "H100")


@pytest.mark.parametrize("keeps_all", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["weighted", "arcface"])
@pytest.mark.parametrize("features", [24, 64, 101, 128, 200, 384, 512, 520])
def test_every_width(features, name, dtype, keeps_all):
    rows, classes, small_workspace = (133, 651, 0.15) if EMULATED else (333, 20011, 6)
    problem = make_problem(rows, features, classes, OPTIONS[name], dtype, CUDA_DEVICE)
    problem |= {"reduction": "none", "workspace_mib": 2048 if keeps_all else small_workspace}
    actual, expected = evaluate(te.fc_softmax_loss, problem), evaluate_exactly(problem)
    assert_near(actual, expected, TOLERANCE[dtype])
    # The targets' terms would hide an error in the other classes'.
    others = ~torch.isin(torch.arange(classes, device=CUDA_DEVICE), problem["target"])
    assert relative_error(actual["weight"][others], expected["weight"][others]) < TOLERANCE[dtype]


# A block's ring in shared memory goes round several times, whichever vectors it streams.
@pytest.mark.parametrize("features", [64, 128, 256])
@pytest.mark.parametrize("many", ["rows", "classes"])
def test_more_tiles_than_multiprocessors(many, features):
    more, fewer = (2500, 140) if EMULATED else (40000, 700)
    rows, classes = (more, fewer) if many == "rows" else (fewer, more)
    problem = make_problem(rows, features, classes, OPTIONS["bias"], torch.bfloat16, CUDA_DEVICE)
    assert_near(evaluate(te.fc_softmax_loss, problem), evaluate_exactly(problem), 2e-2)


@pytest.mark.parametrize("shift", [-200.0, 200.0])
@pytest.mark.parametrize("features", [128, 512])
def test_some_rows_far_from_zero(features, shift):
    if not EMULATED and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("elsewhere such logits are rounded to bfloat16, as in eager PyTorch")
    rows, classes = (260, 400) if EMULATED else (500, 3000)
    problem = make_problem(rows, features, classes, OPTIONS["bias"], torch.bfloat16, CUDA_DEVICE)
    problem["weight"][:, 0] = 1
    problem["input"][130:140, 0] = shift
    assert_near(evaluate(te.fc_softmax_loss, problem), evaluate_exactly(problem), 1e-2)
