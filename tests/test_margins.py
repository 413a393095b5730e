"""Margins and scales that are tensors, are negative, or change from call to call."""

import copy
import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import torch_ext as te
from tests.conftest import EMULATED
from tests.fc_softmax_helpers import (
    TOLERANCE,
    assert_near,
    default_dtype,
    evaluate,
    evaluate_exactly,
    make_problem,
    under_autocast,
)
from tests.head_helpers import (
    MODES,
    UNEVEN_ROWS,
    assert_same_layer_gradients,
    data_parallel_ranks,
    leaf,
    own_rows,
    whole_sample,
)
from tests.layouts import draw_strided
from tests.ranks import run_ranks
from tests.reference import fc_softmax as reference
from tests.test_fc_softmax import sampler
from tests.test_head_ranks import FEATURES, make_head, on_each_backend, use

COSINE_OPTIONS = "cosine_scale", "arc_margin", "cos_margin"
# The forms of those three.
FORMS = [
    ("scalar", "rows", "rows"),
    ("number", "scalar", "scalar"),
    ("scalar", "number", "number"),
    ("number", "rows", "number"),
    ("one", "one", "rows"),
]
OTHERS = {"class_weight": True, "label_smoothing": 0.1, "z_loss": 0.01, "temperature": 1.3}


def draw_options(forms, rows, device=None):
    """The margins of rows have both signs."""

    def draw(form, number):
        if form == "rows":
            return number * (3 * torch.rand(rows, device=device) - 1)
        shape = {"scalar": (), "one": (1,)}.get(form)
        return number if shape is None else torch.full(shape, number, device=device)

    values = map(draw, forms, [12.0, 0.4, 0.2])
    return dict(zip(COSINE_OPTIONS, values, strict=True))


def tensors_of(problem):
    return [name for name in COSINE_OPTIONS if torch.is_tensor(problem.get(name))]


def check(problem, tolerance=None, function=te.fc_softmax_loss, wanted=None, **keywords):
    wanted = wanted or ["input", "weight", *tensors_of(problem)]
    actual, expected = evaluate(function, problem, wanted), evaluate_exactly(problem, wanted=wanted)
    assert_near(actual, expected, tolerance or TOLERANCE[problem["input"].dtype], **keywords)
    assert all(actual[name].dtype == problem[name].dtype for name in wanted)
    return actual


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("forms", FORMS, ids="-".join)
def test_forms(device, forms, dtype):
    for features, others, reduction in (40, {}, "mean"), (136, {}, "sum"), (24, OTHERS, "none"):
        problem = make_problem(37, features, 301, others, dtype, device)
        with default_dtype(torch.promote_types(dtype, torch.float32)):
            check(problem | draw_options(forms, 37, device) | {"reduction": reduction})


@pytest.mark.kernels
@settings(max_examples=15 if EMULATED else 50)
@given(st.data())
def test_shapes_strides_and_dtypes(device, data):
    rows, features, classes = (
        data.draw(st.integers(*span)) for span in [(1, 150), (8, 200), (5, 400)]
    )
    dtype, option_dtype = (data.draw(st.sampled_from(list(TOLERANCE))) for _ in range(2))
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    others = data.draw(st.sampled_from([{}, OTHERS]))
    problem = make_problem(rows, features, classes, others, dtype, device)
    problem["target"][0] = 0
    problem |= draw_options(data.draw(st.sampled_from(FORMS)), rows, device)
    for name in tensors_of(problem):
        problem[name] = problem[name].to(option_dtype)
    for name in "input", "weight", *tensors_of(problem):
        value = problem[name]
        problem[name] = draw_strided(data, value.shape, value.dtype, device, sampler(value))
    problem["reduction"] = data.draw(st.sampled_from(["mean", "sum", "none"]))
    problem["workspace_mib"] = data.draw(st.sampled_from([0, 0.1, None]))
    names = st.sampled_from(["input", "weight", *tensors_of(problem)])
    wanted = data.draw(st.lists(names, min_size=1, unique=True))
    check(problem, 2 * max(TOLERANCE[dtype], TOLERANCE[option_dtype]), wanted=wanted, floor=1)


@pytest.mark.kernels
@pytest.mark.parametrize("forms", FORMS[:2], ids="-".join)
def test_finite_differences(device, forms):
    problem = make_problem(6, 3, 7, OTHERS, torch.float64, device)
    with default_dtype(torch.float64):
        problem |= draw_options(forms, 6, device)
    names = ["input", "weight", *tensors_of(problem)]

    def loss(*tensors):
        changed = dict(zip(names, tensors, strict=True))
        return te.fc_softmax_loss(**problem | changed, reduction="none")

    leaves = [problem[name].requires_grad_() for name in names]
    assert torch.autograd.gradcheck(loss, leaves, fast_mode=True)


@pytest.mark.kernels
@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize("margin", [-1.5, -0.5, 0.0, 0.5, 1.5])
def test_every_angle(device, margin, as_tensor):
    """The sum of angle and margin stops at 0, and past pi the logit keeps falling."""
    angles = torch.linspace(0.01, math.pi - 0.01, 90, dtype=torch.float64, device=device)
    problem = {
        "input": torch.stack([angles.cos(), angles.sin(), 0 * angles], 1),
        "weight": angles.new_tensor([[1, 0, 0], [0, 0, 1]]),
        "target": torch.zeros_like(angles).long(),
        "cosine_scale": 4.0,
        "arc_margin": torch.full_like(angles, margin) if as_tensor else margin,
        "reduction": "none",
    }
    turned = (angles + margin).clamp_min(0)
    cosines = torch.where(turned < math.pi, turned.cos(), angles.cos() - margin * math.sin(margin))
    assert_close(check(problem)["loss"], (-4 * cosines).exp().log1p())


@pytest.mark.kernels
@pytest.mark.parametrize("length", [3.0, -3.0, 0.0])
def test_gradients_are_finite_at_the_poles(device, length):
    problem = make_problem(3, 16, 30, device=device) | draw_options(FORMS[0], 3, device)
    problem["arc_margin"] = torch.tensor([-0.4, 0, 0.4], device=device)
    problem["input"] = length * problem["weight"][problem["target"]]
    wanted = ["input", "weight", *COSINE_OPTIONS]
    actual = evaluate(te.fc_softmax_loss, problem, wanted)
    expected = evaluate_exactly(problem, wanted=wanted)
    assert all(value.isfinite().all() for value in actual.values())
    for name in "loss", "cosine_scale", "cos_margin":
        assert_close(actual[name].double(), expected[name], rtol=1e-4, atol=1e-5)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("scale", [0.05, 1.0, 100.0])
def test_any_scale_and_only_its_gradient(device, scale, dtype):
    problem = make_problem(20, 64, 300, dtype=dtype, device=device)
    problem |= {"cosine_scale": torch.tensor(scale, device=device), "arc_margin": 0.5}
    check(problem)
    check(problem, wanted=["cosine_scale"])


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(device, dtype):
    problem = make_problem(30, 64, 300, device=device) | draw_options(FORMS[0], 30, device)
    check(problem, TOLERANCE[dtype], under_autocast(te.fc_softmax_loss, device, dtype))


@pytest.mark.kernels
def test_an_ignored_row_may_hold_anything(device):
    problem = make_problem(10, 8, 30, device=device) | draw_options(FORMS[0], 10, device)
    expected = check(problem)
    for name in "input", "arc_margin", "cos_margin":
        problem[name][problem["target"] < 0] = math.nan
    assert_close(evaluate(te.fc_softmax_loss, problem, list(expected)[1:]), expected)


@pytest.mark.kernels
@pytest.mark.parametrize("shape", [(), (0,), (2, 3), (1, 1)])
def test_leading_dimensions(device, shape):
    problem = make_problem(math.prod(shape), 4, 11, device=device)
    problem["input"] = problem["input"].view(*shape, 4)
    problem["target"] = problem["target"].view(shape)
    check(problem | draw_options(FORMS[0], shape, device) | {"reduction": "sum"})


def test_scalars_may_stay_on_the_cpu(device):
    problem = make_problem(10, 8, 30, device=device)
    problem |= draw_options(["scalar"] * 3, 10)
    actual = evaluate(te.fc_softmax_loss, problem, COSINE_OPTIONS)
    moved = problem | {name: problem[name].to(device) for name in COSINE_OPTIONS}
    assert_close(actual, evaluate(te.fc_softmax_loss, moved, COSINE_OPTIONS), check_device=False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"arc_margin": torch.zeros(4)}, r"arc_margin .*\[3\].* but got .*\[4\]"),
        ({"cos_margin": torch.zeros(3, 1)}, r"cos_margin .*\[3\].* but got .*\[3, 1\]"),
        ({"cosine_scale": torch.ones(3)}, r"cosine_scale .* but got .*\[3\]"),
        ({"arc_margin": torch.zeros(3).long()}, "arc_margin .* but got Long"),
        ({"arc_margin": torch.zeros(3, device="meta")}, "arc_margin on input's device"),
        ({"arc_margin": torch.tensor([0, 28.6, 0])}, "arc_margin.* but got .*28.6"),
        ({"arc_margin": torch.tensor(-1.6)}, "arc_margin.* but got .*-1.6"),
        ({"arc_margin": -1.6}, "arc_margin.* but got -1.6"),
        ({"cos_margin": torch.tensor(math.inf)}, "cos_margin.* but got .*inf"),
        ({"cosine_scale": torch.tensor(0.0)}, "cosine_scale.* but got 0"),
        ({"cosine_scale": torch.tensor(-2.0)}, "cosine_scale.* but got -2"),
        ({"cosine_scale": None, "arc_margin": torch.zeros(3)}, "need cosine_scale"),
        ({"cosine_scale": torch.ones(()), "bias": torch.ones(6)}, "cannot be used with a bias"),
        ({"cosine_scale": torch.ones(()), "softcap": 5.0}, "cannot be used with a softcap"),
        ({"z_loss": torch.ones((), requires_grad=True)}, "requires a gradient"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match="loss: .*" + message):
        te.fc_softmax_loss(**make_problem(3, 4, 6, {"cosine_scale": 8.0}) | change)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cosine_scale": 8, "arc_margin": torch.zeros(6)}, r"one element.*margins\[target\]"),
        ({"cosine_scale": nn.Parameter(torch.zeros(()))}, "cosine_scale to be positive"),
        ({"cosine_scale": torch.ones(()), "bias": True}, "cannot be used with a bias"),
        ({"temperature": nn.Parameter(torch.ones(()))}, "requires a gradient"),
    ],
)
def test_the_head_refuses_bad_tensors_at_once(options, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        te.DistributedFCSoftmax(4, 6, **options)


def test_a_call_overrides_the_head_once():
    own = {"cosine_scale": 8, "arc_margin": 0.3, "cos_margin": 0.1}
    head = te.DistributedFCSoftmax(4, 6, **own)
    input, target = torch.randn(5, 4), torch.randint(6, (5,))
    for change in {"arc_margin": 0}, {"cos_margin": torch.rand(5)}, {"cosine_scale": 3}, {}:
        expected = reference.fc_softmax_loss(input, head.weight, target, **own | change)
        assert_close(head(input, target, **change), expected)
        assert_close(head.loss_and_correct(input, target, **change)[0], expected)
    expected = reference.fc_softmax_loss(
        input, head.weight, target, None, None, "sum", arc_margin=0.2, cosine_scale=5
    )
    assert_close(head(input, target, "sum", 0.2, 0.0, 5.0), expected)


def test_a_parameter_is_registered_and_trained(device):
    scale = nn.Parameter(torch.tensor(8.0))
    head = te.DistributedFCSoftmax(4, 6, cosine_scale=scale, device=device)
    assert head.get_parameter("cosine_scale") is scale
    assert list(head.state_dict()) == ["weight", "cosine_scale"]
    input, target = torch.randn(5, 4, device=device), torch.randint(6, (5,), device=device)
    expected = reference.fc_softmax_loss(input, head.weight, target, cosine_scale=scale)
    (grad,) = torch.autograd.grad(expected, scale)
    head(input, target).backward()
    torch.optim.SGD(head.parameters(), lr=1).step()
    assert_close(scale.detach(), 8 - grad)
    assert_close(copy.deepcopy(head)(input, target), head(input, target))


def test_a_plain_tensor_follows_the_head_and_its_own_updates(device):
    margin = torch.tensor(0.0)
    head = te.DistributedFCSoftmax(4, 6, cosine_scale=8, arc_margin=margin)
    head.bfloat16().to(device, torch.float64)
    assert head.arc_margin is margin
    assert margin.device == head.weight.device
    assert list(head.state_dict()) == ["weight"]
    input, target = head.weight.detach() + 0.1, torch.arange(6, device=device)
    margin.fill_(0.35)
    assert_close(head(input, target), head(input, target, arc_margin=0.35))


def check_head(forms, others, counts, reduction, **keywords):
    """Scalars are the head's own Parameters. The rows' margins come with the call."""
    rows = sum(counts)
    cosine = draw_options(forms, rows)
    per_row = [name for name, form in zip(COSINE_OPTIONS, forms, strict=True) if form == "rows"]
    held = {
        name: nn.Parameter(value.clone()) if torch.is_tensor(value) else value
        for name, value in cosine.items()
        if name not in per_row
    }
    head, linear, others = make_head(23, others, **held, **keywords)
    own, ranks = own_rows(head, counts), data_parallel_ranks(head)
    whole = {"input": torch.randn(rows, FEATURES), **cosine}
    whole = {name: leaf(x) if torch.is_tensor(x) else x for name, x in whole.items()}
    given = {name: leaf(whole[name][own]) for name in ["input", *per_row]}
    target, factors = torch.randint(23, (rows,)), torch.randn(rows)
    target[-1] = -100

    loss = head(target=target[own], reduction=reduction, **given)
    (loss @ factors[own] if reduction == "none" else loss).backward()
    sample = whole_sample(head)
    if "class_weight" in others:
        others["class_weight"] = others["class_weight"][sample]
    columns = torch.searchsorted(sample, target).where(target >= 0, target)
    expected = reference.fc_softmax_loss(
        weight=linear.weight[sample], target=columns, reduction=reduction, **whole, **others
    )
    (expected @ factors / ranks if reduction == "none" else expected).backward()

    assert_close(loss, expected[own] if reduction == "none" else expected)
    assert_same_layer_gradients(head, linear)
    for name, value in given.items():
        assert_close(value.grad, ranks * whole[name].grad[own])
    for name in tensors_of(held):
        assert_close(held[name].grad, whole[name].grad)


@pytest.mark.kernels
@pytest.mark.parametrize("sample_rate", [0.5, 1])
def test_the_head_in_one_process(device, sample_rate):
    with torch.device(device), default_dtype(torch.float64):
        for forms, reduction in zip(FORMS[::2], ["mean", "none", "sum"], strict=True):
            check_head(forms, OTHERS, [6], reduction, sample_rate=sample_rate)


class LearnedScale(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.backbone, self.head = nn.Linear(FEATURES, FEATURES), head

    def forward(self, input, target):
        return self.head(self.backbone(input), target)


def train_under_ddp(rank, size):
    head, linear, _ = make_head(11, {"cosine_scale": nn.Parameter(torch.tensor(5.0))})
    model = LearnedScale(head)
    backbone, scale = copy.deepcopy(model.backbone), leaf(head.cosine_scale)
    te.exclude_from_ddp(model)
    inputs, targets = torch.randn(size, 2, FEATURES), torch.randint(11, (size, 2))
    wrapper = DistributedDataParallel(model)
    wrapper(inputs[rank], targets[rank]).backward()
    layer = backbone(inputs), linear.weight, targets
    reference.fc_softmax_loss(*layer, cosine_scale=scale).backward()
    assert_close(head.cosine_scale.grad, scale.grad)
    alone = [*backbone.parameters(), linear.weight, scale]
    assert_close(te.clip_grad_norm_(model, 0.1), nn.utils.clip_grad_norm_(alone, 0.1))


def learn_under_autocast(rank, size):
    problem = make_problem(2 * size, 32, 50) | draw_options(FORMS[0], 2 * size)
    problem = {name: x.float() if x.is_floating_point() else x for name, x in problem.items()}
    head = te.DistributedFCSoftmax(32, 50, cosine_scale=1.0, dtype=torch.float32)
    head.load_state_dict({"weight": problem["weight"]})
    own = {name: problem[name][rank::size] for name in ("input", "target", *COSINE_OPTIONS[1:])}
    own["cosine_scale"] = problem["cosine_scale"]
    function = under_autocast(head, head.weight.device.type, torch.bfloat16)
    actual = evaluate(function, own, COSINE_OPTIONS)
    expected = evaluate_exactly(problem, wanted=COSINE_OPTIONS)
    expected |= {name: size * expected[name][rank::size] for name in COSINE_OPTIONS[1:]}
    assert_near(actual, expected, TOLERANCE[torch.bfloat16])


def make_mistakes(rank):
    input, target = torch.randn(3, FEATURES), torch.tensor([0, 5, 8])
    rows, scalar = torch.full((3,), 0.2), torch.tensor(0.2)
    for max_rows in None, 3:
        head = te.DistributedFCSoftmax(FEATURES, 9, cosine_scale=8.0, max_rows=max_rows)
        for name, good, bad, message in [
            ("arc_margin", rows, rows[:2], r"arc_margin .* but got .*\[2\].*on rank 1"),
            ("arc_margin", rows, rows * 10, "arc_margin.* but got (8, )?2"),
            ("cosine_scale", scalar, -scalar, "cosine_scale to be positive"),
            ("cosine_scale", scalar, 2 * scalar, "same cosine_scale on all ranks"),
            ("cos_margin", scalar, None, "differ"),
            ("cosine_scale", scalar, leaf(scalar), "differ"),
        ]:
            with pytest.raises((RuntimeError, ValueError), match=message):
                head(input, target, **{name: bad if rank == 1 else good})
        own = slice(1 + rank)  # rank 0 takes the scalar for its only row's margin
        with pytest.raises(RuntimeError, match="a learned margin is a scalar"):
            head(input[own], target[own], arc_margin=leaf(rows[:1]).clamp(0, 1))
        head(input, target, arc_margin=rows).backward()  # and the group is still in step


def follow_one_process(rank, size, device):
    use(device)
    reductions = itertools.cycle(["mean", "none", "sum"])
    variants = itertools.cycle([({}, 1), (OTHERS, 1), ({}, 0.5), (OTHERS, 0.5), ({}, 1)])
    for mode, forms, counts in itertools.product(MODES, FORMS, UNEVEN_ROWS):
        others, rate = next(variants)
        check_head(forms, others, counts, next(reductions), sample_rate=rate, **mode)
    train_under_ddp(rank, size)
    learn_under_autocast(rank, size)
    if device == "cpu":
        make_mistakes(rank)


@on_each_backend
def test_three_ranks(backend, where):
    run_ranks(3, follow_one_process, where, backend=backend)
