"""The loss at the edges of the number range, against float64."""

import ctypes
import math
import os

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_ext as te
from tests.conftest import EMULATED
from tests.fc_softmax_helpers import (
    TOLERANCE,
    assert_near,
    evaluate,
    evaluate_exactly,
    make_problem,
)
from tests.ranks import run_ranks

kernels = pytest.mark.kernels
MARGINS = {"cosine_scale": 4.0, "arc_margin": 0.5, "cos_margin": 0.1}
# F.normalize divides by 1e-12 at least.
LENGTHS = [0, 1e-20, 3e-13, 9e-13, 1.1e-12, 1e-6, 1]


@kernels
def test_a_row_below_the_least_norm(device):
    input = torch.tensor([[9e-13, 0]], device=device)
    weight = torch.eye(2, device=device)
    problem = {"input": input, "weight": weight, "target": torch.tensor([0], device=device)}
    actual = evaluate(te.fc_softmax_loss, {**problem, "cosine_scale": 1.0})
    slope = 1e12 / (1 + math.exp(0.9))
    assert actual["input"].tolist() == [pytest.approx([-slope, slope], rel=1e-5)]


@kernels
@pytest.mark.parametrize(
    ("dtype", "products"),
    [(dtype, None) for dtype in (torch.float64, torch.float32, torch.bfloat16)]
    + [(torch.float32, torch.bfloat16), (torch.float32, torch.float16)],
    ids=str,
)
@pytest.mark.parametrize(
    ("shape", "workspace_mib"), [((49, 16, 70), 2048), ((49, 136, 14), 0)], ids=str
)
def test_short_vectors_of_every_length(device, workspace_mib, shape, dtype, products):
    """Each length of a row meets each length of its class vector, at a small angle."""
    rows, _, classes = shape
    problem = make_problem(*shape, MARGINS, torch.float64, device)
    lengths = problem["input"].new_tensor(LENGTHS)[:, None]
    target = torch.arange(rows, device=device) % 14
    weight = F.normalize(problem["weight"])
    input = F.normalize(weight[target] + 0.6 * F.normalize(problem["input"]))
    problem |= {
        "input": (input * lengths.repeat_interleave(rows // 7, 0)).to(dtype),
        "weight": (weight * lengths.repeat(classes // 7, 1)).to(dtype),
        "target": target,
        "reduction": "none",
        "workspace_mib": workspace_mib,
    }

    def loss(**arguments):
        with torch.autocast(device, products or torch.bfloat16, enabled=products is not None):
            return te.fc_softmax_loss(**arguments)

    def by_length(results):  # the shortest vectors' gradients would hide all others
        groups = {
            "input": results["input"].chunk(7),
            "weight": results["weight"].view(-1, 7, shape[1]).unbind(1),
        }
        return {"loss": results["loss"]} | {
            (name, length): part
            for name, parts in groups.items()
            for length, part in zip(LENGTHS, parts, strict=True)
        }

    actual, expected = evaluate(loss, problem), evaluate_exactly(problem)
    assert_near(by_length(actual), by_length(expected), TOLERANCE[products or dtype])


def smoothed_problem(rows, classes, weighted, dtype=torch.float32, device="cpu"):
    """Its logits are small whole numbers, which stay exact when an offset is added."""
    options = {"label_smoothing": 0.1, "class_weight": weighted or None, "reduction": "none"}
    problem = make_problem(rows, 4, classes, options, dtype, device)
    bias = torch.randn(classes, device=device).to(dtype).round()
    return problem | {name: problem[name].round() for name in ("input", "weight")} | {"bias": bias}


@kernels
@settings(max_examples=4 if EMULATED else 50)
@given(
    shape=st.sampled_from([(2, 900), (9, 5000), (40, 30)]),
    offset=st.sampled_from([-1e7, -1e6, 1e4, 1e6]),
    weighted=st.booleans(),
    workspace_mib=st.sampled_from([0, 2048]),
)
def test_smoothing_ignores_an_offset(device, shape, offset, weighted, workspace_mib):
    problem = smoothed_problem(*shape, weighted, device=device) | {"workspace_mib": workspace_mib}
    actual = evaluate(te.fc_softmax_loss, {**problem, "bias": problem["bias"] + offset})
    assert_near(actual, evaluate_exactly(problem), 2e-6)


@kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("end", ["min", "max"])
def test_smoothing_with_all_biases_at_the_end_of_the_range(device, end, dtype):
    problem = smoothed_problem(4, 900, True, dtype, device)
    problem["bias"].fill_(getattr(torch.finfo(dtype), end))
    actual = evaluate(te.fc_softmax_loss, problem)
    assert_near(actual, evaluate_exactly(problem), TOLERANCE[dtype])


@kernels
@pytest.mark.parametrize("masked", [slice(0, 600), slice(300, 900), slice(0, 900, 2)], ids=str)
def test_smoothing_with_masked_classes(device, masked):
    problem = smoothed_problem(4, 900, weighted=True, device=device)
    problem["bias"][masked] = torch.finfo(torch.float32).min
    problem["target"].fill_(problem["bias"].argmax())
    assert_near(evaluate(te.fc_softmax_loss, problem), evaluate_exactly(problem), 1e-5)

    problem["bias"][masked] = -math.inf
    actual, expected = evaluate(te.fc_softmax_loss, problem), evaluate_exactly(problem)
    assert actual.pop("loss").tolist() == expected.pop("loss").tolist() == [math.inf] * 4
    assert_near(actual, expected, 1e-5)


def head_of(problem, **options):
    classes, features = problem["weight"].shape
    head = te.DistributedFCSoftmax(features, classes, **options)
    with torch.no_grad():
        for name in "weight", "bias":
            getattr(head, name).copy_(problem[name][head.class_start : head.class_end])
    return head


def smooth_across_ranks(rank, size):
    problem = smoothed_problem(9, 901, weighted=True)
    options = {name: problem[name] for name in ("label_smoothing", "class_weight", "reduction")}
    for offset in 1e6, torch.finfo(torch.float32).min:
        shifted = {**problem, "bias": problem["bias"] + offset}
        loss = head_of(shifted, **options)(problem["input"], problem["target"])
        torch.testing.assert_close(
            loss.double(), evaluate_exactly(shifted)["loss"], rtol=2e-6, atol=0
        )


def test_smoothing_ignores_an_offset_on_ranks():
    run_ranks(2, smooth_across_ranks)


def run_under_the_nan_check(rank, size):
    os.environ["TORCH_DIST_NAN_CHECK"] = "1"
    group = dist.new_group(backend="shm")  # to Gloo we send bytes, which the check passes
    with pytest.raises(RuntimeError, match="NaN"):
        dist.all_reduce(torch.tensor([math.nan]), group=group)
    m_perturb, fill_with_ones = -6, 0x100  # fresh memory then reads as NaN
    ctypes.CDLL(None).mallopt(m_perturb, fill_with_ones)

    problem = make_problem(5, 8, 4, {"bias": True})
    problem["bias"][2:] = -math.inf  # all of rank 1's shard. Rank 2 has no classes.
    problem["target"].clamp_(max=1)
    problem["input"][4] = math.nan  # an ignored row
    cases = [
        {},
        {"label_smoothing": 0.1},
        {"reduction": "none"},
        {"sample_rate": 0.5},
        {"max_rows": 7},
    ]
    for options in cases:
        head = head_of(problem, group=group, **options)
        for rows in (5, 2, 0)[rank], 0:
            input = problem["input"][:rows].requires_grad_()
            head(input, problem["target"][:rows]).sum().backward()
            assert input.grad.isfinite().all()
            assert not head.topk(input[:4], 3)[0].isnan().any()


@pytest.mark.skipif(not hasattr(torch._C._distributed_c10d, "NanCheckHook"), reason="no such check")
def test_a_healthy_job_sends_no_nan():
    run_ranks(3, run_under_the_nan_check)
