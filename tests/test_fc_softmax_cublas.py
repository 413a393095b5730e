"""How the loss uses cuBLAS: on older cards, under PyTorch's flags, and within its workspace."""

import pytest
import torch

import torch_ext as te
from tests import test_log_probs
from tests.conftest import EMULATED
from tests.cuda_helpers import shapes_of_products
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
    under_autocast,
)

pytestmark = needs_cuda_kernels
FLAGS = torch.backends.cuda.matmul


@pytest.fixture(autouse=True)
def restore_flags():
    before = FLAGS.allow_fp16_accumulation, FLAGS.fp32_precision
    yield
    FLAGS.allow_fp16_accumulation, FLAGS.fp32_precision = before


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=str)
def refused_dtype(request, monkeypatch):
    """A dtype whose products with float32 results PyTorch refuses."""
    if request.param == torch.float16:
        FLAGS.allow_fp16_accumulation = True
    elif EMULATED:
        choose_card(monkeypatch, "T4")
    elif torch.cuda.get_device_capability() >= (8, 0):
        pytest.skip("needs an older GPU")
    return request.param


def test_float32_results_are_refused(refused_dtype):
    factor = torch.ones(8, 8, dtype=refused_dtype, device=CUDA_DEVICE)
    out = torch.zeros(8, 8, device=CUDA_DEVICE)
    with pytest.raises(RuntimeError, match=r"capability 8\.0|(?i:fp16_?accumulation)"):
        torch.addmm(out, factor, factor, torch.float32, out=out)


@pytest.mark.parametrize("name", ["bias", "arcface"])
def test_loss_works_all_the_same(refused_dtype, name):
    problem = make_problem(20, 136, 700, OPTIONS[name], device=CUDA_DEVICE) | {"workspace_mib": 0.1}
    actual = evaluate(under_autocast(te.fc_softmax_loss, CUDA_DEVICE, refused_dtype), problem)
    assert_near(actual, evaluate_exactly(problem), TOLERANCE[refused_dtype])


def test_topk_works_all_the_same(refused_dtype):
    head = te.DistributedFCSoftmax(24, 300, device=CUDA_DEVICE, dtype=refused_dtype)
    input = torch.randn(9, 24, device=CUDA_DEVICE, dtype=refused_dtype)
    log_probs, _ = head.topk(input, 5)
    expected = head.to_linear().double()(input.double()).log_softmax(1).topk(5).values
    torch.testing.assert_close(log_probs.double(), expected, rtol=0, atol=1e-5)


def test_float32_copies_keep_to_the_workspace(refused_dtype):
    rows, features = 16, 8
    problem = make_problem(rows, features, 8192, OPTIONS["softcap"], refused_dtype, CUDA_DEVICE)
    problem["workspace_mib"] = 0.25
    shapes = shapes_of_products(lambda: evaluate(te.fc_softmax_loss, problem, ["input", "bias"]))
    widest = max(depth for _, depth, _ in shapes)  # of the products for the input's gradient
    tile_and_copies = widest * (rows * (2 + 4) + features * 4)
    assert 32 << 10 < tile_and_copies <= 64 << 10  # a quarter of the workspace is scratch


@pytest.mark.parametrize(("precision", "low", "high"), [("ieee", 0, 1e-5), ("tf32", 1e-4, 3e-3)])
def test_float32_products_follow_the_tf32_flag(monkeypatch, precision, low, high):
    if EMULATED:
        choose_card(monkeypatch, "A100")
    elif torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs a GPU with TF32")
    FLAGS.fp32_precision = precision
    problem = make_problem(64, 128, 512, device=CUDA_DEVICE)
    problem["target"] %= 8
    actual, expected = evaluate(te.fc_softmax_loss, problem), evaluate_exactly(problem)
    assert_near(actual, expected, high)
    assert low < relative_error(actual["weight"][8:], expected["weight"][8:]) < high


# A row's logits take 1 KiB, the weight's 16-bit copy 520 KiB, and scratch a quarter of it all.
@pytest.mark.parametrize(("rows", "workspace_mib"), [(320, 1.05), (16, 1.05), (16, 0.1)])
def test_logits_are_kept_before_the_copy_of_a_wide_weight(rows, workspace_mib):
    features, classes = 520, 512
    problem = make_problem(rows, features, classes, device=CUDA_DEVICE)
    problem["workspace_mib"] = workspace_mib
    actual = {}
    loss = under_autocast(te.fc_softmax_loss, CUDA_DEVICE, torch.bfloat16)
    shapes = shapes_of_products(lambda: actual.update(evaluate(loss, problem)))
    assert sum(a * b * c for a, b, c in shapes) == 3 * rows * features * classes
    assert_near(actual, evaluate_exactly(problem), TOLERANCE[torch.bfloat16])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["warm", "capped"])
def test_long_lists_across_kept_and_recomputed_slabs(name, dtype):
    options = test_log_probs.LAYERS[name] | {"workspace_mib": 0.03}
    test_log_probs.check(
        test_log_probs.make_problem(3, 136, 9001, 2000, options, dtype, CUDA_DEVICE)
    )


# The first 4,096 classes give a row's kept exponentials their reference.
@pytest.mark.parametrize("first_bias", [0.0, -20.0, -60.0, -1e30, -torch.inf])
def test_exponentials_of_logits_far_above_the_first(first_bias):
    problem = make_problem(6, 520, 13_001, OPTIONS["bias"], torch.bfloat16, CUDA_DEVICE)
    problem["bias"][:8200] += first_bias
    problem["target"].fill_(9000)
    actual, expected = {}, evaluate_exactly(problem)
    shapes = shapes_of_products(lambda: actual.update(evaluate(te.fc_softmax_loss, problem)))
    assert sum(a * b * c for a, b, c in shapes if a == 6 and b == 520) == 6 * 520 * 13_001
    for each in actual, expected:
        each["last"] = each["weight"][9001:]
        if first_bias > -100:
            each["first"] = each["weight"][:8200]
    assert_near(actual, expected, TOLERANCE[torch.bfloat16])


def test_what_is_kept_puts_no_bound_on_an_exported_batch():
    head = te.DistributedFCSoftmax(520, 512, device=CUDA_DEVICE, workspace_mib=3, bias=False)
    head.weight = torch.nn.Parameter(head.weight.detach().T.contiguous().T)  # it needs a copy
    problem = make_problem(4, 520, 512, device=CUDA_DEVICE)
    input, target = problem["input"], problem["target"]
    unbounded = {0: torch.export.Dim("rows")}
    program = torch.export.export(head, (input, target), dynamic_shapes=(unbounded, unbounded))
    torch.testing.assert_close(program.module()(input[:3], target[:3]), head(input[:3], target[:3]))
