"""The CPU's memory use, and sizes past 2^31."""

import math

import pytest
import torch

import torch_ext as te
from benchmarks.memory import peak_bytes
from tests.fc_softmax_helpers import ARCFACE, assert_near, evaluate, evaluate_exactly, make_problem


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("features", "classes", "options"), [(32, 400_000, {}), (128, 100_000, ARCFACE)]
)
def test_workspace_cap(features, classes, options):
    problem = {**make_problem(1024, features, classes, options), "workspace_mib": 32}
    peak = peak_bytes(lambda: evaluate(te.fc_softmax_loss, problem), "cpu")
    assert peak - problem["weight"].nbytes < 64 << 20


@pytest.mark.parametrize(
    ("shape", "dtype", "workspace_mib", "threads"),
    [
        ((2048, 256, 4096), torch.float32, 2048, 96),
        ((4096, 256, 2048), torch.float32, 8, 128),
        ((2048, 256, 4096), torch.bfloat16, 0, 128),
        ((64, 4096, 4096), torch.float32, 2048, 128),
    ],
    ids=str,
)
def test_scratch_on_many_threads(shape, dtype, workspace_mib, threads):
    """The bound is the one in docs/fc_softmax.md."""
    torch.set_num_threads(threads)
    rows, features, classes = shape
    problem = {**make_problem(*shape, dtype=dtype), "workspace_mib": workspace_mib}
    problem["target"].clamp_min_(0)

    def loss(**arguments):
        result = te.fc_softmax_loss(**arguments)
        te.empty_cache()  # what the cache keeps has a limit of its own
        return result

    evaluate(loss, problem)  # starts the threads
    peak = peak_bytes(lambda: evaluate(loss, problem), "cpu")

    logits = rows * classes * dtype.itemsize
    gradients = problem["input"].nbytes + problem["weight"].nbytes
    kept = min(workspace_mib << 20, logits * 17 // 16)
    copies = 4 * min(rows, classes) * features * 4
    assert peak - gradients < kept + copies + max(16 << 20, logits + gradients // 4)


def test_nothing_is_kept_without_gradients():
    problem = make_problem(1024, 128, 50_000)
    assert peak_bytes(lambda: te.fc_softmax_loss(**problem), "cpu") < 32 << 20


def test_topk_needs_no_logits():
    head = te.DistributedFCSoftmax(32, 200_000)
    assert peak_bytes(lambda: head.topk(torch.randn(512, 32), 5), "cpu") < 32 << 20


def test_topk_of_many_classes_on_many_threads_keeps_to_the_workspace():
    torch.set_num_threads(16)
    head = te.DistributedFCSoftmax(16, 20_000, workspace_mib=16)
    input = torch.randn(1024, 16)
    assert peak_bytes(lambda: head.topk(input, 1000), "cpu") < (12 + 32) << 20  # with its results


def test_rows_times_classes_past_32_bits():
    rows, classes = 2200, 1_000_000
    input = torch.ones(rows, 1, requires_grad=True)
    weight = torch.zeros(classes, 1, requires_grad=True)
    loss = te.fc_softmax_loss(input, weight, torch.full((rows,), classes - 1))
    loss.backward()
    assert loss.item() == pytest.approx(math.log(classes))
    expected = torch.full_like(weight, 1 / classes)
    expected[-1] -= 1
    torch.testing.assert_close(weight.grad, expected, rtol=1e-4, atol=0)


def test_weight_offsets_past_32_bits():
    problem = make_problem(8, 16, 300, dtype=torch.bfloat16)
    stride = 2**31 // 200
    # Only the pages that hold a class vector are ever touched.
    spread = torch.empty_strided((300, 16), (stride, 1), dtype=torch.bfloat16)
    actual = evaluate(te.fc_softmax_loss, {**problem, "weight": spread.copy_(problem["weight"])})
    assert_near(actual, evaluate_exactly(problem), 2e-2)


@pytest.mark.parametrize("options", [{}, ARCFACE])
def test_the_default_takes_the_logits_of_one_block_of_rows(options):
    problem = make_problem(4000, 64, 60_000, options)
    peak = peak_bytes(lambda: evaluate(te.fc_softmax_loss, problem, scale=0.5), "cpu")
    assert peak - problem["weight"].nbytes - problem["input"].nbytes < (8 << 20) + 256 * 60_000 * 4


def test_backward_scales_the_finished_gradients_in_place():
    problem = make_problem(600, 1024, 20_000)
    weight = problem["weight"].requires_grad_()
    loss = te.fc_softmax_loss(**problem)
    assert peak_bytes(lambda: (loss / 3).backward(), "cpu") < weight.nbytes // 4


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_frozen_weight_takes_nothing_that_grows_with_the_classes(reduction):
    problem = make_problem(1500, 64, 300_000, {"reduction": reduction})
    assert peak_bytes(lambda: evaluate(te.fc_softmax_loss, problem, ["input"]), "cpu") < 20 << 20
