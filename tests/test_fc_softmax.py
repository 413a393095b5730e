"""Values and gradients of the loss in one process."""

import math
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import torch_ext as te
from tests.conftest import EMULATED
from tests.fc_softmax_helpers import (
    ARCFACE,
    OPTIONS,
    TOLERANCE,
    assert_near,
    evaluate,
    evaluate_exactly,
    make_problem,
    relative_error,
    under_autocast,
)
from tests.layouts import draw_strided
from tests.reference import fc_softmax as reference

pytestmark = pytest.mark.kernels
SIXTEEN_BIT = [torch.bfloat16, torch.float16]


def check(problem, **keywords):
    actual = evaluate(te.fc_softmax_loss, problem, **keywords)
    assert_near(actual, evaluate_exactly(problem, **keywords), TOLERANCE[problem["input"].dtype])
    return actual


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("name", OPTIONS)
def test_options(device, name, dtype):
    problem = make_problem(83, 104, 301, OPTIONS[name], dtype, device)
    actual = check({**problem, "reduction": "none"})
    assert actual["loss"].dtype == torch.promote_types(dtype, torch.float32)
    assert actual["input"].dtype == actual["weight"].dtype == dtype


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("name", ["all_linear", "all_cosine"])
def test_reductions(device, name, reduction):
    check({**make_problem(21, 9, 50, OPTIONS[name], device=device), "reduction": reduction})


def test_defaults_equal_cross_entropy(device):
    problem = make_problem(12, 7, 40, OPTIONS["bias"], device=device)
    logits = F.linear(problem["input"], problem["weight"], problem["bias"])
    expected = F.cross_entropy(logits, problem["target"])
    torch.testing.assert_close(te.fc_softmax_loss(**problem), expected)


@pytest.mark.parametrize("workspace_mib", [0, 0.3, 2048])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["bias", "all_linear", "arcface"])
def test_any_workspace(device, name, dtype, workspace_mib):
    problem = make_problem(90, 136, 1500, OPTIONS[name], dtype, device)
    check({**problem, "workspace_mib": workspace_mib})


def sampler(values):
    """Fills a tensor of any shape with values like these."""
    return lambda shape, *_: values.flatten()[torch.randint(values.numel(), shape)]


@given(st.data())
def test_shapes_strides_and_dtypes(device, data):
    rows, features, classes = (
        data.draw(st.integers(*span)) for span in [(1, 150), (8, 200), (5, 400)]
    )
    dtype = data.draw(st.sampled_from(list(TOLERANCE)))
    options = OPTIONS[data.draw(st.sampled_from(list(OPTIONS)))]
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    problem = make_problem(rows, features, classes, options, dtype, device)
    for name, value in problem.items():
        if torch.is_tensor(value):
            problem[name] = draw_strided(data, value.shape, value.dtype, device, sampler(value))
    problem |= {"reduction": "none", "workspace_mib": data.draw(st.sampled_from([0, 0.1, 64]))}
    wanted = data.draw(st.sampled_from([["input"], ["weight"], ["input", "weight", "bias"]]))
    before = {name: value.clone() for name, value in problem.items() if torch.is_tensor(value)}

    actual = evaluate(te.fc_softmax_loss, problem, wanted)
    assert_near(actual, evaluate_exactly(problem, wanted=wanted), 2 * TOLERANCE[dtype], floor=1)
    assert all(torch.equal(problem[name], value) for name, value in before.items())


@pytest.mark.parametrize("name", ["all_linear", "all_cosine"])
def test_finite_differences(device, name):
    problem = make_problem(5, 3, 6, OPTIONS[name], torch.float64, device)
    names = [name for name in ("input", "weight", "bias") if name in problem]

    def loss(*tensors):
        changed = dict(zip(names, tensors, strict=True))
        return te.fc_softmax_loss(**{**problem, **changed}, reduction="none")

    leaves = [problem[name].requires_grad_() for name in names]
    assert torch.autograd.gradcheck(loss, leaves, fast_mode=True)


def test_only_a_bias_gradient(device):
    check(make_problem(9, 16, 200, OPTIONS["bias"], torch.bfloat16, device), wanted=["bias"])


def test_broadcast_inputs(device):
    problem = make_problem(6, 8, 20, OPTIONS["bias"], device=device)
    for name in "input", "bias", "target":
        problem[name] = problem[name][:1].expand_as(problem[name])
    problem["weight"] = problem["weight"][:, :1].expand(20, 8)
    check(problem)


@pytest.mark.parametrize("shape", [(), (2, 3), (2, 1, 3)])
def test_leading_dimensions(device, shape):
    problem = make_problem(math.prod(shape), 4, 11, device=device)
    problem["input"] = problem["input"].view(*shape, 4)
    problem["target"] = problem["target"].view(shape)
    check({**problem, "reduction": "none"})


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32, torch.uint32], ids=str)
def test_target_dtypes(device, dtype):
    problem = make_problem(4, 4, 200, device=device)
    check({**problem, "target": problem["target"].to(dtype)})


@pytest.mark.parametrize(("rows", "features", "classes"), [(0, 4, 5), (3, 0, 5), (3, 4, 1)])
def test_degenerate_shapes(device, rows, features, classes):
    problem = make_problem(rows, features, classes, OPTIONS["bias"], device=device)
    check({**problem, "reduction": "sum"})


def test_all_rows_ignored(device):
    problem = make_problem(4, 64, 200, OPTIONS["bias"], device=device)
    problem["target"].fill_(-100)
    problem["input"][0] = math.nan
    actual = evaluate(te.fc_softmax_loss, problem)
    assert actual.pop("loss").isnan()
    assert all(not grad.any() for grad in actual.values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("features", [64, 256])
def test_second_backward(device, dtype, features):
    problem = make_problem(20, features, 300, dtype=dtype, device=device)
    leaves = [problem[name].requires_grad_() for name in ("input", "weight")]
    loss = te.fc_softmax_loss(**problem)
    first = torch.autograd.grad(loss, leaves, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, leaves), first, rtol=0, atol=0)


def test_each_row_gets_its_own_incoming_gradient(device):
    problem = make_problem(2, 4, 5, device=device)
    input = problem["input"].requires_grad_()
    te.fc_softmax_loss(**problem, reduction="none").backward(input.new_tensor([0, 1]))
    assert not input.grad[0].any()
    assert input.grad[1].all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["bias", "softcap", "arcface"])
@pytest.mark.parametrize("poisoned", ["input", "weight"])
def test_nan_reaches_the_loss(device, poisoned, name, dtype):
    problem = make_problem(3, 16, 200, OPTIONS[name], dtype, device)
    problem["target"].fill_(150)
    problem[poisoned][1, 2] = math.nan
    loss = te.fc_softmax_loss(**problem, reduction="none")
    assert loss.isnan().tolist() == [poisoned == "weight", True, poisoned == "weight"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("features", [32, 160])
def test_classes_masked_by_their_bias(device, dtype, features):
    problem = make_problem(9, features, 400, OPTIONS["bias"], dtype, device)
    problem["bias"][:290] = -math.inf
    problem["target"] = torch.arange(300, 309, device=device)
    check(problem)


@pytest.mark.parametrize("shift", [-300.0, 300.0])
def test_logits_far_from_zero(device, shift):
    problem = make_problem(9, 64, 400, OPTIONS["bias"], torch.float32, device)
    problem["bias"] += shift
    assert_near(evaluate(te.fc_softmax_loss, problem), evaluate_exactly(problem), 1e-4)


def test_confident_rows_keep_their_digits(device):
    weight = F.normalize(torch.randn(200, 64, device=device))
    problem = {"input": 30 * weight[:8], "weight": weight, "target": torch.arange(8, device=device)}
    expected = evaluate_exactly(problem)
    assert expected["loss"] < 1e-6  # any smaller, and float64 itself runs out of digits
    assert_near(evaluate(te.fc_softmax_loss, problem), expected, 1e-4)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("length", [3.0, -3.0, 0.0])
def test_margin_is_finite_at_the_poles(device, dtype, length):
    problem = make_problem(4, 16, 30, ARCFACE, dtype, device)
    problem["input"] = length * problem["weight"][problem["target"]]
    actual = evaluate(te.fc_softmax_loss, problem)
    assert actual["loss"].item() == pytest.approx(
        evaluate_exactly(problem)["loss"].item(), 0.02, 1e-3
    )
    assert actual["weight"].abs().max() < 64
    assert length == 0 or actual["input"].abs().max() < 64


def test_a_larger_angle_never_scores_higher(device):
    angles = torch.linspace(0, math.pi, 200, dtype=torch.float64, device=device)
    input = torch.stack([angles.cos(), angles.sin(), 0 * angles], 1)
    weight = input.new_tensor([[1, 0, 0], [0, 0, 1]])
    problem = {"input": input, "weight": weight, "target": torch.zeros_like(angles).long()}
    problem |= {"cosine_scale": 4.0, "arc_margin": 0.5, "reduction": "none"}
    assert (te.fc_softmax_loss(**problem).diff() > 0).all()
    check({**problem, "input": input[1:-1], "target": problem["target"][1:-1]})


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", SIXTEEN_BIT, ids=str)
@pytest.mark.parametrize("name", ["bias", "arcface"])
@pytest.mark.parametrize("shape", [(60, 64, 900), (60, 192, 900), (700, 16, 12)], ids=str)
def test_errors_are_no_larger_than_eager(device, shape, name, dtype, autocast):
    functions = [te.fc_softmax_loss, reference.fc_softmax_loss]
    if autocast:
        functions = [under_autocast(function, device, dtype) for function in functions]
    ours, eager = Counter(), Counter()
    for _ in range(2 if EMULATED else 8):
        problem = make_problem(*shape, OPTIONS[name], torch.float32 if autocast else dtype, device)
        problem["input"] += 1  # so that a class's many terms cancel
        problem["reduction"] = "none"
        exact = evaluate_exactly(problem)
        for function, errors in zip(functions, (ours, eager), strict=True):
            for key, value in evaluate(function, problem).items():
                assert key == "loss" or value.dtype == problem[key].dtype
                errors[key] += relative_error(value, exact[key])
    # Where one and the same rounding dominates both errors, they differ by chance.
    assert all(ours[key] <= 1.1 * eager[key] for key in eager), (ours, eager)


@pytest.mark.parametrize("workspace_mib", [0, 2048])
@pytest.mark.parametrize("dtype", SIXTEEN_BIT, ids=str)
@pytest.mark.parametrize("name", ["bias", "softcap", "cosine"])
@pytest.mark.parametrize("features", [72, 200])
def test_softmax_term_apart_from_the_targets(device, features, name, dtype, workspace_mib):
    """The targets' terms dominate a gradient's norm, so here they are kept out of what is compared.

    The targets' vectors lie along feature 0, which no row has. Logits are small, so that every
    class counts and their own rounding does not.
    """
    rows, classes, targets = 133, 301, 5
    problem = make_problem(rows, features, classes, OPTIONS[name], dtype, device)
    problem["weight"] /= 4
    problem["weight"][:targets] = torch.eye(1, features, device=device)
    problem["input"][:, 0] = 0
    problem["target"] = torch.arange(rows, device=device) % targets
    problem |= {"reduction": "sum", "workspace_mib": workspace_mib}
    problem |= {"cosine_scale": 4.0} if name == "cosine" else {}

    def softmax_terms(grads):
        terms = [grads["input"][:, 1:], grads["weight"][targets:]]
        return [*terms, grads["bias"][targets:, None]] if "bias" in grads else terms

    actual, expected = evaluate(te.fc_softmax_loss, problem), evaluate_exactly(problem)
    for ours, exact in zip(softmax_terms(actual), softmax_terms(expected), strict=True):
        errors = (ours - exact).norm(dim=1) / exact.norm(dim=1)  # for each row or class
        assert errors.max() < torch.finfo(dtype).eps


def test_autocast_takes_mixed_dtypes(device):
    problem = make_problem(10, 16, 100, OPTIONS["bias"], device=device)
    problem["input"] = problem["input"].bfloat16()
    actual = evaluate(under_autocast(te.fc_softmax_loss, device, torch.bfloat16), problem)
    assert [value.dtype.itemsize for value in actual.values()] == [4, 2, 4, 4]
    assert_near(actual, evaluate_exactly(problem), TOLERANCE[torch.bfloat16])


@pytest.mark.skipif(EMULATED, reason="too many rows for host threads")
def test_float16_loss_sum_does_not_overflow(device):
    problem = make_problem(7000, 8, 20, OPTIONS["bias"], torch.float16, device)
    problem["bias"][0] = 16
    actual = te.fc_softmax_loss(**problem, reduction="sum")
    expected = evaluate_exactly({**problem, "reduction": "sum"})["loss"]
    assert expected > torch.finfo(torch.float16).max
    assert relative_error(actual, expected) < 1e-3


@pytest.mark.parametrize("scale", [1e-6, 1.0, 65536.0])
@pytest.mark.parametrize("features", [16, 144])
def test_float16_gradients_stay_in_range(device, features, scale):
    problem = make_problem(40, features, 5000, device=device)
    problem["target"].clamp_(max=9)
    actual = evaluate(
        under_autocast(te.fc_softmax_loss, device, torch.float16), problem, scale=scale
    )
    expected = evaluate_exactly(problem, scale=scale)
    # No row's target is among these classes, so their gradient consists of tiny probabilities.
    assert relative_error(actual["weight"][10:], expected["weight"][10:]) < 3e-3
    assert_near(actual, expected, 3e-3)
