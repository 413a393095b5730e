"""Whatever the stand-in for the logits accepts gives the loss and gradients of real logits."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from torch_ext._lm_head import loss
from torch_ext._lm_head.call import Call
from torch_ext._lm_head.logits import LazyLogits

CLASSES = 270
# Each takes the logits, and a learned scalar and bias.
STEPS = [
    lambda logits, *_: logits * 0.7,
    lambda logits, *_: -2 * logits,
    lambda logits, *_: logits / 3,
    lambda logits, scalar, _: scalar * logits,
    lambda logits, scalar, _: logits / scalar,
    lambda logits, _, bias: logits + bias[: logits.size(-1)],
    lambda logits, _, bias: bias[None, : logits.size(-1)] + logits,
    lambda logits, _, bias: logits * bias[: logits.size(-1)],
    lambda logits, _, bias: logits / bias[: logits.size(-1)].exp(),
    lambda logits, *_: logits + logits * 0.5,
    lambda logits, *_: torch.tanh(logits),
    lambda logits, *_: F.tanh(logits / 2) * 2,
    lambda logits, *_: logits.to("cpu", torch.float64).contiguous(),
    lambda logits, *_: logits[..., :-1, :],
    lambda logits, *_: logits[1:],
    lambda logits, *_: logits[:, 1:],
    lambda logits, *_: logits[..., :-9],
    lambda logits, *_: logits[torch.tensor([0, 0, -1])],
    lambda logits, *_: logits[torch.rand(logits.shape[:-1]) < 0.9],
    lambda logits, *_: logits.flatten(0, -2),
    lambda logits, *_: logits.reshape((1, -1, logits.shape[-1])),
]


def real_linear(input, weight, bias):
    return F.linear(input, weight, bias)


def lazy_linear():
    call = Call("Model", checks=True)
    return lambda input, weight, bias: LazyLogits.linear(call, input, weight, bias)


def results(linear, steps, products, weighted=False, masked=0, **options):
    torch.manual_seed(0)
    shapes = [(6, 7, 5), (CLASSES, 5), (CLASSES,), (6, 7, 2), (CLASSES, 2), (), (CLASSES,)]
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    input, weight, bias, low_rank_input, low_rank_weight, *learned = leaves
    bias = bias.masked_fill(torch.arange(CLASSES) >= CLASSES - masked, -torch.inf)
    logits = linear(input, weight, bias)
    if products == 2:
        logits = logits + linear(low_rank_input, low_rank_weight, None) * 0.5
    for step in steps:
        logits = step(logits, *learned)
    z_loss = torch.logsumexp(logits, -1, keepdim=True).square().mean()
    logits = logits.reshape(-1, logits.size(-1))
    target = torch.randint(logits.size(1) - masked, logits.shape[:1])
    target[1::3] = options.get("ignore_index", -100)
    class_weight = torch.rand(logits.size(1), dtype=torch.float64) if weighted else None
    value = F.cross_entropy(logits, target, class_weight, **options) + z_loss
    return value, torch.autograd.grad(value, leaves, torch.rand_like(value), allow_unused=True)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(loss, "BLOCK_LOGITS", 2000)


@settings(max_examples=200)
@given(
    steps=st.lists(st.sampled_from(STEPS), max_size=5),
    products=st.sampled_from([1, 2]),
    weighted=st.booleans(),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    ignore_index=st.sampled_from([-100, 3]),
    label_smoothing=st.sampled_from([0.0, 0.2]),
)
def test_any_steps_are_right_or_refused(steps, products, **options):
    try:
        expected = results(real_linear, steps, products, **options)
    except (IndexError, RuntimeError):  # the steps left no rows
        return
    try:
        actual = results(lazy_linear(), steps, products, **options)
    except NotImplementedError:
        return
    assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("products", [1, 2])
def test_each_step_alone_is_accepted(step, products):
    assert_close(results(lazy_linear(), [step], products), results(real_linear, [step], products))


@pytest.mark.parametrize("products", [1, 2])
def test_whole_blocks_of_masked_classes(products):
    ours, own = (results(each, [], products, masked=150) for each in (lazy_linear(), real_linear))
    assert_close(ours, own)


@pytest.mark.parametrize(
    "step",
    [
        lambda logits, *_: logits[..., 1:],
        lambda logits, *_: logits[..., 0],
        lambda logits, *_: logits[None],
        lambda logits, *_: logits.view(-1, 2),
        lambda logits, *_: logits.to(torch.int32),
        lambda logits, *_: logits.tanh().tanh(),
        lambda logits, *_: logits - 1,
        lambda logits, *_: logits == 0,
        lambda logits, *_: logits.detach(),
        lambda logits, *_: logits.logsumexp(0),
        lambda logits, _, bias: logits.tanh() + bias,
        lambda logits, scalar, _: logits.tanh() * scalar,
        lambda logits, *_: F.cross_entropy(logits, torch.zeros(6, CLASSES).long()),
        lambda logits, *_: F.cross_entropy(logits[0], torch.rand(7, CLASSES)),
    ],
)
def test_refusals(step):
    with pytest.raises(NotImplementedError, match="loss of Model"):
        results(lazy_linear(), [step], 1)
