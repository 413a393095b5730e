"""The ways in which the CPU cuts up the loss and topk, each at a shape that takes it."""

import contextlib
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_ext as te
from tests.conftest import EMULATED
from tests.fc_softmax_helpers import (
    OPTIONS,
    TOLERANCE,
    assert_near,
    evaluate,
    evaluate_exactly,
    make_problem,
    relative_error,
)

pytestmark = [pytest.mark.kernels, pytest.mark.skipif(EMULATED, reason="these are no CUDA kernels")]

SHAPES = {
    "thin, read in place": (3, 64, 700),
    "thin, with odd features": (2, 37, 1001),
    "thin, in small tiles": (4, 1100, 90),
    "thin on both sides": (4, 48, 3),
    "a few rows": (7, 33, 500),
    "many classes": (250, 128, 1000),
    "many rows": (900, 50, 230),
    "few classes": (700, 129, 9),
    "deep products": (20, 1100, 210),
}


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_cut(shape, dtype):
    variants = [
        ("bias", [], 2048, 1),
        ("all_linear", ["input"], 2048, 5),
        ("softcap", ["weight"], 0.2, 2),
        ("smoothed", ["input", "weight"], 0, 2),
        ("all_cosine", [], 0.2, 5),
        ("arcface", ["input", "weight"], 0, 1),
        ("weighted", ["weight"], 2048, 2),
    ]
    for name, transposed, workspace_mib, count in variants:
        problem = make_problem(*SHAPES[shape], OPTIONS[name], dtype)
        problem |= {key: problem[key].T.contiguous().T for key in transposed}
        problem |= {"workspace_mib": workspace_mib, "reduction": "none"}
        expected = evaluate_exactly(problem)
        for wanted in ["input"], ["weight"], ["input", "weight", "bias"]:
            with threads(count):
                actual = evaluate(te.fc_softmax_loss, problem, wanted)
            assert_near(actual, {key: expected[key] for key in actual}, TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "shape", [(630, 320, 1300), (1300, 320, 490), (90, 2100, 700), (900, 2100, 90)], ids=str
)
def test_threads_that_share_their_sums(shape, dtype):
    """On so many threads, the limit on scratch memory shortens the pieces and makes teams."""
    for name, workspace_mib, count in ("weighted", 2048, 29), ("all_cosine", 1, 64):
        problem = {**make_problem(*shape, OPTIONS[name], dtype), "workspace_mib": workspace_mib}
        with threads(count):
            actual, again = (evaluate(te.fc_softmax_loss, problem) for _ in range(2))
        assert_near(actual, evaluate_exactly(problem), TOLERANCE[dtype])
        torch.testing.assert_close(again, actual, rtol=0, atol=0)


@pytest.mark.parametrize("rows", [3, 60])
@pytest.mark.parametrize("change", ["threads", "strides", "products"])
def test_backward_under_other_conditions_than_forward(change, rows):
    problem = make_problem(rows, 400, 1300, dtype=torch.bfloat16)
    problem["weight"] = problem["weight"].T.contiguous().T
    conditions = {
        "threads": lambda: threads(7),
        "strides": lambda: torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: tensor.detach().contiguous(), lambda tensor: tensor
        ),
        "products": lambda: torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
    }

    def loss(**arguments):
        with conditions[change]():
            return te.fc_softmax_loss(**arguments)

    assert_near(evaluate(loss, problem), evaluate_exactly(problem), TOLERANCE[torch.bfloat16])


def test_what_lies_beside_a_cropped_vector_is_not_read():
    for rows, dtype in (2, torch.float32), (2, torch.bfloat16), (30, torch.bfloat16):
        problem = make_problem(rows, 21, 100, dtype=dtype)
        for name in "input", "weight":
            padded = torch.nn.functional.pad(problem[name], (0, 11, 0, 16), value=math.nan)
            problem[name] = padded[:-16, :-11]
        actual = evaluate(te.fc_softmax_loss, problem)
        assert_near(actual, evaluate_exactly(problem), TOLERANCE[dtype])


def test_a_long_sweep_costs_the_input_gradient_no_digits():
    problem = make_problem(6, 16, 400_000)
    problem["target"].fill_(0)
    actual = evaluate(te.fc_softmax_loss, problem, ["input"])
    assert_near(actual, evaluate_exactly(problem, wanted=["input"]), 5e-7)


def test_many_rows_of_a_class_cost_its_gradients_no_digits():
    problem = make_problem(300_000, 16, 2, OPTIONS["bias"])
    with threads(1):
        actual = evaluate(te.fc_softmax_loss, problem)
    expected = evaluate_exactly(problem)
    assert relative_error(actual["bias"], expected["bias"]) < 2e-6
    assert relative_error(actual["weight"], expected["weight"]) < 2e-6


ORDERS = {
    "random": lambda bias: bias,
    "rising": lambda bias: bias.sort().values,
    "falling": lambda bias: bias.sort(descending=True).values,
    "equal": torch.zeros_like,
    "few values": torch.round,
    "mostly masked": lambda bias: bias.where(bias >= bias.quantile(0.99), -math.inf),
}


@given(
    rows=st.sampled_from([1, 9, 400]),
    classes=st.sampled_from([7, 50, 390, 5000]),
    k=st.sampled_from([1, 3, 16, 40, 300, 2000]),
    order=st.sampled_from(list(ORDERS)),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    count=st.sampled_from([1, 3]),
)
def test_topk_of_logits_in_any_order(rows, classes, k, order, dtype, count):
    head = te.DistributedFCSoftmax(64, classes, dtype=dtype).requires_grad_(False)
    head.bias.copy_(ORDERS[order](torch.randn(classes)))
    with threads(count):
        log_probs, ids = head.topk(torch.zeros(rows, 64, dtype=dtype), min(k, classes))
    expected = head.bias.log_softmax(0)
    torch.testing.assert_close(log_probs, expected.topk(min(k, classes)).values.expand(rows, -1))
    torch.testing.assert_close(log_probs, expected[ids])
    assert (ids.sort().values.diff() > 0).all()


def test_topk_of_a_row_with_nan_names_real_classes():
    head = te.DistributedFCSoftmax(8, 500)
    input = torch.randn(3, 8)
    input[1, 0] = math.nan
    log_probs, ids = head.topk(input, 20)
    assert log_probs.isnan().all(1).tolist() == [False, True, False]
    assert len(set(ids[1].tolist()) & set(range(500))) == 20
