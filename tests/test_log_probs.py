"""Log-probabilities, logsumexp and entropy, and the temperature."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import torch_ext as te
from tests import fc_softmax_helpers as helpers
from tests.conftest import EMULATED
from tests.fc_softmax_helpers import DIFFERENTIABLE, OPTIONS, TOLERANCE, assert_near
from tests.head_helpers import (
    MODES,
    UNEVEN_ROWS,
    assert_same_layer_gradients,
    data_parallel_ranks,
    leaf,
    own_rows,
)
from tests.layouts import draw_strided
from tests.ranks import run_ranks
from tests.reference import fc_softmax as reference
from tests.test_fc_softmax import sampler
from tests.test_head_ranks import FEATURES, make_head, on_each_backend, use

OUTPUTS = "log_probs", "logsumexp", "entropy"
LAYERS = {
    "plain": {},
    "bias": {"bias": True, "ignore_index": 3},
    "warm": {"bias": True, "temperature": 0.7},
    "capped": {"bias": True, "softcap": 2.0, "temperature": 1.6},
}
NARROW = [torch.float32, torch.bfloat16]


def make_problem(rows, features, classes, count, options=(), dtype=torch.float32, device="cpu"):
    """`count` ids a row, or None for one without a dimension. Every fifth id is ignored."""
    problem = helpers.make_problem(rows, features, classes, options, dtype, device)
    problem["ids"] = problem.pop("target")
    if count is not None:
        problem["ids"] = torch.randint(classes, (rows, count), device=device)
        problem["ids"].view(-1)[4::5] = problem.get("ignore_index", -100)
    return {"entropy": True, **problem}


def evaluate(function, problem, wanted=DIFFERENTIABLE, used=OUTPUTS, scale=1.0):
    """The outputs, and the gradients of those that are `used`, by name."""
    leaves = {name: problem[name].detach().requires_grad_() for name in wanted if name in problem}
    outputs = dict(zip(OUTPUTS, function(**{**problem, **leaves}), strict=True))
    outputs = {name: value for name, value in outputs.items() if value is not None}

    def incoming(name):
        value = outputs[name]
        steps = torch.arange(value.numel(), device=value.device).view(value.shape)
        return (scale * (1 - (steps + 2 * OUTPUTS.index(name)) % 7 / 4)).to(value.dtype)

    used = [name for name in used if name in outputs]
    grads = torch.autograd.grad(
        [outputs[name] for name in used], list(leaves.values()), list(map(incoming, used))
    )
    results = {name: value.detach() for name, value in outputs.items()}
    return results | dict(zip(leaves, grads, strict=True))


def evaluate_exactly(problem, **keywords):
    return evaluate(reference.fc_log_probs, helpers.in_float64(problem), **keywords)


def check(problem, tolerance=None, **keywords):
    actual = evaluate(te.fc_log_probs, problem, **keywords)
    tolerance = tolerance or TOLERANCE[problem["input"].dtype]
    assert_near(actual, evaluate_exactly(problem, **keywords), tolerance)
    return actual


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_options(device, name, dtype):
    actual = check(make_problem(83, 104, 301, 3, LAYERS[name], dtype, device))
    assert {actual[name].dtype for name in OUTPUTS} == {torch.promote_types(dtype, torch.float32)}
    assert actual["input"].dtype == actual["weight"].dtype == dtype


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("workspace_mib", [0, None])
@pytest.mark.parametrize("used", OUTPUTS)
def test_each_output_alone(device, used, workspace_mib, dtype):
    """In a sum, the ids' terms would hide an error in the entropy's."""
    for features, name in (40, "capped"), (136, "warm"):
        problem = make_problem(37, features, 700, 2, LAYERS[name], dtype, device)
        problem |= {"workspace_mib": workspace_mib, "entropy": used == "entropy"}
        check(problem, used=[used])


@pytest.mark.kernels
@settings(max_examples=15 if EMULATED else 50)
@given(st.data())
def test_shapes_strides_and_dtypes(device, data):
    rows, features, classes = (
        data.draw(st.integers(*span)) for span in [(1, 150), (8, 200), (5, 400)]
    )
    count = data.draw(st.sampled_from([None, 1, 2, 33]))
    dtype = data.draw(st.sampled_from(list(TOLERANCE)))
    options = LAYERS[data.draw(st.sampled_from(list(LAYERS)))]
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    problem = make_problem(rows, features, classes, count, options, dtype, device)
    problem["ids"] = problem["ids"].to(data.draw(st.sampled_from([torch.int64, torch.int16])))
    for name, value in problem.items():
        if torch.is_tensor(value):
            problem[name] = draw_strided(data, value.shape, value.dtype, device, sampler(value))
    problem["entropy"] = data.draw(st.booleans())
    problem["workspace_mib"] = data.draw(st.sampled_from([0, 0.1, None]))
    wanted = data.draw(st.sampled_from([["input"], ["weight"], DIFFERENTIABLE]))
    before = {name: value.clone() for name, value in problem.items() if torch.is_tensor(value)}

    actual = evaluate(te.fc_log_probs, problem, wanted)
    assert_near(actual, evaluate_exactly(problem, wanted=wanted), 2 * TOLERANCE[dtype], floor=1)
    assert all(torch.equal(problem[name], value) for name, value in before.items())


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["warm", "capped"])
def test_finite_differences(device, name):
    problem = make_problem(5, 3, 6, 4, LAYERS[name], torch.float64, device)

    def outputs(*tensors):
        return tuple(te.fc_log_probs(**problem | dict(zip(DIFFERENTIABLE, tensors, strict=True))))

    leaves = [problem[name].requires_grad_() for name in DIFFERENTIABLE]
    assert torch.autograd.gradcheck(outputs, leaves, fast_mode=True)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("workspace_mib", [0, None])
@pytest.mark.parametrize("mask", [-math.inf, "lowest"])
def test_classes_masked_by_their_bias(device, mask, workspace_mib, dtype):
    for features, masked in (32, slice(290)), (160, slice(20, None)), (64, slice(1, None, 2)):
        problem = make_problem(9, features, 400, None, {"bias": True}, dtype, device)
        problem["bias"][masked] = torch.finfo(dtype).min if mask == "lowest" else mask
        problem["ids"] = problem["bias"].topk(18).indices.view(9, 2)
        problem |= {"workspace_mib": workspace_mib, "temperature": 0.8}
        for used in OUTPUTS, ["entropy"]:
            assert not check(problem, used=used)["weight"][masked].any()


@pytest.mark.kernels
def test_a_masked_id_and_a_lone_class(device):
    problem = make_problem(3, 16, 200, 2, {"bias": True}, device=device)
    problem["bias"][1:] = -math.inf
    problem["ids"] = torch.tensor([[0, 150]] * 3, device=device)
    actual, expected = evaluate(te.fc_log_probs, problem), evaluate_exactly(problem)
    assert actual["log_probs"].tolist() == [[0, -math.inf]] * 3
    assert not actual["entropy"].any()
    assert_close(actual, expected, check_dtype=False, rtol=1e-5, atol=1e-5)


@pytest.mark.kernels
@pytest.mark.parametrize("count", [None, 3])
@pytest.mark.parametrize("used", ["log_probs", "entropy"])
def test_confident_rows_keep_their_digits(device, used, count):
    weight = F.normalize(torch.randn(200, 64, device=device))
    ids = torch.arange(8, device=device)
    ids = ids if count is None else ids.unsqueeze(1).expand(8, count)
    problem = {"input": 30 * weight[:8], "weight": weight, "ids": ids, "entropy": True}
    expected = evaluate_exactly(problem)
    assert expected["log_probs"].mean() > -1e-6  # any nearer, and float64 itself runs out of digits
    check(problem, 1e-3, used=[used])


@pytest.mark.kernels
def test_a_confident_row_whose_best_class_is_not_asked_for(device):
    weight = F.normalize(torch.randn(200, 64, device=device))
    ids = torch.arange(100, 108, device=device)
    problem = {"input": 30 * weight[:8], "weight": weight, "ids": ids, "entropy": True}
    actual, expected = evaluate(te.fc_log_probs, problem), evaluate_exactly(problem)
    assert (actual["entropy"] >= 0).all()
    assert_close(actual.pop("entropy").double(), expected.pop("entropy"), rtol=1e-3, atol=3e-7)
    assert_near(actual, expected, 1e-5)


@pytest.mark.kernels
@pytest.mark.parametrize("shift", [-300.0, 300.0])
def test_logits_far_from_zero(device, shift):
    problem = make_problem(9, 64, 400, 2, {"bias": True}, device=device)
    problem["bias"] += shift
    check(problem, 1e-4, used=["entropy"])


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_repeated_ids_add_up(device, dtype):
    problem = make_problem(60, 24, 150, 40, LAYERS["capped"], dtype, device)
    problem["ids"] = problem["ids"] % 3 * 70
    check(problem, used=["log_probs"])


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("rows", "features", "classes", "count"),
    [(0, 4, 5, 2), (0, 4, 5, None), (3, 0, 5, 2), (3, 4, 1, 2), (3, 4, 5, 0), (1, 4, 5, 9)],
)
def test_degenerate_shapes(device, rows, features, classes, count):
    problem = make_problem(rows, features, classes, count, {"bias": True}, device=device)
    assert_near(evaluate(te.fc_log_probs, problem), evaluate_exactly(problem), 1e-5, floor=1)


@pytest.mark.parametrize("count", [None, 2])
@pytest.mark.parametrize("shape", [(), (2, 3), (2, 1, 3)])
def test_leading_dimensions(device, shape, count):
    problem = make_problem(math.prod(shape), 4, 11, count, device=device)
    problem["input"] = problem["input"].view(*shape, 4)
    problem["ids"] = problem["ids"].view(shape if count is None else (*shape, count))
    check(problem)


@pytest.mark.kernels
def test_nan_stays_in_its_row(device):
    problem = make_problem(3, 16, 200, None, device=device)
    problem["input"][1, 2] = math.nan
    for output in te.fc_log_probs(**problem):
        assert output.isnan().tolist() == [False, True, False]


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("dtype", "scale"), [(torch.bfloat16, 1.0), (torch.float16, 1e-6), (torch.float16, 65536.0)]
)
@pytest.mark.parametrize("used", ["log_probs", "entropy"])
def test_autocast(device, used, dtype, scale):
    problem = make_problem(20, 48, 2000, 2, LAYERS["warm"], device=device)
    problem |= {"ids": problem["ids"].clamp(max=9), "entropy": used == "entropy"}
    function = helpers.under_autocast(te.fc_log_probs, device, dtype)
    actual = evaluate(function, problem, used=[used], scale=scale)
    expected = evaluate_exactly(problem, used=[used], scale=scale)
    assert {value.dtype for value in actual.values()} == {torch.float32}
    for each in actual, expected:
        each["classes without ids"] = each["weight"][10:]
    assert_near(actual, expected, TOLERANCE[dtype])


@pytest.mark.kernels
def test_second_backward(device):
    problem = make_problem(20, 64, 300, 2, device=device)
    leaves = [problem[name].requires_grad_() for name in ("input", "weight")]
    total = sum(output.sum() for output in te.fc_log_probs(**problem))
    first = torch.autograd.grad(total, leaves, retain_graph=True)
    assert_close(torch.autograd.grad(total, leaves), first, rtol=0, atol=0)


def test_soft_labels_and_the_named_tuple():
    problem = make_problem(6, 5, 7, None)
    input, weight, labels = problem["input"], problem["weight"], torch.rand(6, 7).softmax(1)
    result = te.fc_log_probs(input, weight, torch.arange(7).expand(6, 7))
    assert result._fields == OUTPUTS
    assert result.entropy is None
    expected = F.cross_entropy(F.linear(input, weight), labels, reduction="none")
    assert_close(-(labels * result.log_probs).sum(-1), expected)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("name", ["bias", "all_linear", "arcface", "all_cosine"])
def test_the_loss_takes_a_temperature(device, name, dtype):
    for features, temperature, reduction in (40, 0.6, "mean"), (136, 2.5, "none"):
        problem = helpers.make_problem(37, features, 301, OPTIONS[name], dtype, device)
        problem |= {"temperature": temperature, "reduction": reduction}
        actual = helpers.evaluate(te.fc_softmax_loss, problem)
        assert_near(actual, helpers.evaluate_exactly(problem), TOLERANCE[dtype])


HEADS = [
    {"bias": True, "softcap": 2.0, "temperature": 0.7},
    {"bias": True, "ignore_index": 3, "temperature": 1.5},
    {"cosine_scale": 9.0, "temperature": 2.0},
    {"cosine_scale": "learned"},
]


def check_head(options, classes, counts, count, **mode):
    """With a margin and a sample rate, both of which these calls leave out."""
    is_learned = options.get("cosine_scale") == "learned"
    if is_learned:
        options = {"cosine_scale": torch.nn.Parameter(torch.tensor(5.0)), "temperature": 0.8}
    margin = 0.3 if "cosine_scale" in options else 0.0
    head, linear, options = make_head(classes, options, arc_margin=margin, sample_rate=0.5, **mode)
    if is_learned:
        options["cosine_scale"] = leaf(head.cosine_scale)
    rows, own = sum(counts), own_rows(head, counts)
    whole = torch.randn(rows, FEATURES, requires_grad=True)
    ids = torch.randint(classes, (rows,) if count is None else (rows, count))
    ids.view(-1)[::4] = head.ignore_index

    input = leaf(whole[own])
    actual = head.log_probs(input, ids[own], entropy=True)
    ignore_index = options.pop("ignore_index", -100)
    expected = reference.fc_log_probs(
        whole, linear.weight, ids, linear.bias, ignore_index, entropy=True, **options
    )
    assert_close(tuple(actual), tuple(each[own] for each in expected))
    factors = [torch.randn_like(each) for each in expected]
    torch.autograd.backward(actual, [each[own] for each in factors])
    torch.autograd.backward(expected, [each / data_parallel_ranks(head) for each in factors])
    assert_close(input.grad, data_parallel_ranks(head) * whole.grad[own])
    assert_same_layer_gradients(head, linear)
    assert head.weight.grad.is_sparse == head.sparse
    if is_learned:
        assert_close(head.cosine_scale.grad, options["cosine_scale"].grad)

    logits = reference.logits(input, linear.weight, linear.bias, **options)
    assert_close(head.logits(input), logits)
    assert_close(head.topk(input, 2)[0], logits.log_softmax(1).topk(2).values)
    assert head.log_probs(input, ids[own]).entropy is None


@pytest.mark.kernels
@pytest.mark.parametrize("options", HEADS, ids=str)
def test_the_head_in_one_process(device, options):
    with torch.device(device), helpers.default_dtype(torch.float64):
        check_head(options, 150, [7], 3)
        check_head(options, 11, [2], None, sparse=True)


def make_mistakes(rank):
    input, ids = torch.randn(3, FEATURES), torch.tensor([[0, 5]] * 3)
    for max_rows in None, 3:
        head = te.DistributedFCSoftmax(FEATURES, 9, max_rows=max_rows)
        for bad, message in [
            (ids + 4, r"ids in \[0, 9\).* but got 9"),
            (ids - 1, r"ids in \[0, 9\).* but got -1"),
            (ids[:2], "ids of shape .*on rank 1"),
            (ids.double(), "ids to hold integer.*on rank 1"),
        ]:
            with pytest.raises((RuntimeError, IndexError), match=message):
                head.log_probs(input, bad if rank == 1 else ids)
        with pytest.raises(RuntimeError, match="differ in their options"):
            head.log_probs(input, ids, entropy=rank == 1)
        with pytest.raises(RuntimeError, match="differ in their calls"):
            head(input, ids[:, 0]) if rank == 1 else head.log_probs(input, ids)
        head.log_probs(input, ids).log_probs.sum().backward()  # and the group is still in step


def use_different_outputs(rank, size):
    """Each rank passes as many ids as it likes, and differentiates another output."""
    head, linear, _ = make_head(11, {"bias": True})
    with torch.no_grad():
        linear.bias[4:8] = -math.inf  # all of rank 1's
    head.load_state_dict(linear.state_dict())
    inputs, ids = torch.randn(size, 2, FEATURES), torch.randint(4, (2, size))
    head.log_probs(inputs[rank], ids[:, : rank + 1], entropy=True)[rank].sum().backward()
    for r in range(size):
        layer = inputs[r], linear.weight, ids[:, : r + 1], linear.bias
        (reference.fc_log_probs(*layer, entropy=True)[r].sum() / size).backward()
    assert_same_layer_gradients(head, linear)


def follow_one_process(rank, size, device):
    use(device)
    counts, sparse = itertools.cycle([3, None, 1]), itertools.cycle([False] * 4 + [True])
    for options, mode, rows in itertools.product(HEADS, MODES, UNEVEN_ROWS):
        check_head(options, 11, rows, next(counts), sparse=next(sparse), **mode)
    for options in HEADS:
        check_head(options, 4, UNEVEN_ROWS[0], 2)  # the last shard is empty
    use_different_outputs(rank, size)
    if device == "cpu":
        make_mistakes(rank)


@on_each_backend
def test_three_ranks(backend, where):
    run_ranks(3, follow_one_process, where, backend=backend)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ids": torch.tensor([[0, 6]] * 3)}, r"ids in \[0, 6\).* but got 6"),
        ({"ids": torch.tensor([0, -1, 2])}, r"ids in \[0, 6\).* but got -1"),
        ({"ids": torch.zeros(3, 2)}, "ids to hold integer.* but got Float"),
        ({"ids": torch.zeros(2, 3).long()}, r"ids of shape .* but got \[2, 3\]"),
        ({"ids": torch.zeros(3, 2, 1).long()}, r"ids of shape .* but got \[3, 2, 1\]"),
        ({"ids": torch.zeros(3, device="meta").long()}, "ids on input's device"),
        ({"input": torch.ones(3, 5)}, r"input of shape \[\.\.\., 4\], but got \[3, 5\]"),
        ({"bias": torch.ones(5)}, r"bias of shape \[6\], but got \[5\]"),
        ({"temperature": 0.0}, "temperature to be positive"),
        ({"temperature": math.nan}, "temperature to be positive"),
        ({"temperature": torch.ones((), requires_grad=True)}, "requires a gradient"),
        ({"softcap": -1.0}, "softcap to be positive"),
        ({"workspace_mib": -1}, "workspace_mib to be zero or more"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises((RuntimeError, TypeError, IndexError), match="fc_log_probs: .*" + message):
        te.fc_log_probs(**make_problem(3, 4, 6, 2) | change)


def test_double_backward_is_refused():
    problem = make_problem(3, 4, 6, 2)
    input = problem["input"].requires_grad_()
    entropy = te.fc_log_probs(**problem).entropy
    (grad,) = torch.autograd.grad(entropy.sum(), input, create_graph=True)
    with pytest.raises(RuntimeError, match=r"derivative for .* is not implemented"):
        grad.sum().backward()
