"""The head in one process."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torch_ext as te
from tests.fc_softmax_helpers import ARCFACE, TOLERANCE, relative_error
from tests.fixture_models import FIXTURES, layer_state, ramp
from tests.reference import fc_softmax as reference


def test_starts_as_a_linear_layer():
    head = te.DistributedFCSoftmax(16, 40)
    torch.manual_seed(0)
    torch.testing.assert_close(head.to_linear().state_dict(), nn.Linear(16, 40).state_dict())
    assert (head.class_start, head.class_end) == (0, 40)
    assert te.DistributedFCSoftmax(16, 40, **ARCFACE).bias is None


def test_built_on_the_meta_device():
    with torch.device("meta"):
        head = te.DistributedFCSoftmax(4, 6)
    head.to_empty(device="cpu").reset_parameters()
    assert head(torch.ones(2, 4), torch.tensor([0, 5])).isfinite()


def test_class_weights_survive_the_meta_device():
    class_weight = torch.rand(6)
    head = te.DistributedFCSoftmax(4, 6, class_weight=class_weight, device="meta")
    head.to_empty(device="cpu").load_state_dict(nn.Linear(4, 6).state_dict())
    assert torch.equal(head.class_weight, class_weight)


def test_heads_that_version_0_2_0_pickled_whole():
    arcface, weighted = torch.load(FIXTURES / "0.2.0" / "whole_heads.pt", weights_only=False)
    input, target = ramp(3, 4), torch.tensor([4, 0, 4])
    for stored, options in [
        (arcface, {"cosine_scale": 4, "arc_margin": 0.2}),
        (weighted, {"class_weight": ramp(5) + 2}),
    ]:
        made = te.DistributedFCSoftmax(4, 5, sample_rate=0.5, **options)
        made.load_state_dict({name: layer_state()[name] for name, _ in made.named_parameters()})
        results = []
        for head in stored, made:
            torch.manual_seed(0)
            head.sample_rate, head.cos_margin = 0.8, head.arc_margin
            losses = head(input, target), head.eval()(input, target)
            results.append([losses, head.topk(input, 2), head.state_dict()])
        torch.testing.assert_close(*results)


@pytest.mark.kernels
def test_correct_ignores_the_margin(device):
    head = te.DistributedFCSoftmax(16, 300, device=device, **ARCFACE)
    input = torch.randn(2, 20, 16, device=device)
    best = reference.logits(input, head.weight, cosine_scale=1.0).argmax(-1)
    target = torch.where(torch.rand(2, 20, device=device) < 0.5, best, 7)
    target[0, 0] = -100
    loss, correct = head.loss_and_correct(input, target, reduction="none")
    assert torch.equal(correct, target == best)
    expected = reference.fc_softmax_loss(input, head.weight, target, reduction="none", **ARCFACE)
    torch.testing.assert_close(loss, expected)


@pytest.mark.kernels
@given(
    rows=st.integers(0, 70),
    classes=st.sampled_from([1, 5, 97, 300, 2500]),
    k=st.sampled_from([1, 2, 5, 150]),
    options=st.sampled_from([{}, {"softcap": 2.0}, {"bias": False}, ARCFACE]),
    dtype=st.sampled_from(list(TOLERANCE)),
    workspace_mib=st.sampled_from([0, 64]),
)
def test_topk(device, rows, classes, k, options, dtype, workspace_mib):
    k = min(k, classes)
    head = te.DistributedFCSoftmax(
        20, classes, device=device, dtype=dtype, workspace_mib=workspace_mib, **options
    )

    def draw_vectors(count):
        """Their norms are 64 times 1, 3 or 5, so that no dtype rounds them, normalised or not."""
        entries = [30, 26, 23, 21, 19, 17, 15, 13, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0]
        shuffled = torch.tensor(entries)[torch.rand(count, 20).argsort()]
        signs, sizes = torch.randn(count, 20).sign(), 2 * torch.randint(3, (count, 1)) + 1
        return (shuffled * signs * sizes / 128).to(device, dtype)

    head.weight.detach().copy_(draw_vectors(classes))
    input = draw_vectors(rows).requires_grad_()
    log_probs, ids = head.topk(input, k)

    bias = None if head.bias is None else head.bias.detach().double()
    layer = input.detach().double(), head.weight.detach().double(), bias
    logits = reference.logits(*layer, head.softcap, head.cosine_scale)
    expected = logits.log_softmax(1)
    close = {"rtol": 0, "atol": TOLERANCE[log_probs.dtype] * (head.cosine_scale or 4) / 4}
    assert not log_probs.requires_grad
    torch.testing.assert_close(log_probs.double(), expected.topk(k).values, **close)
    torch.testing.assert_close(log_probs.double(), expected.gather(1, ids), **close)
    assert (ids.sort().values.diff() > 0).all()


@pytest.mark.kernels
@pytest.mark.parametrize("rows", [8, 200])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("options", [{"label_smoothing": 0.1, "softcap": 5.0}, {}, ARCFACE])
def test_sampling_is_the_loss_over_the_sample(device, options, dtype, rows):
    keywords = {"sample_rate": 0.1, "sampling_correction": False, "device": device, "dtype": dtype}
    head = te.DistributedFCSoftmax(64, 1000, **keywords, **options)
    input = torch.randn(rows, 64, device=device, dtype=dtype, requires_grad=True)
    target = torch.randint(1000, (rows,), device=device)
    loss = head(input, target)
    loss.backward()

    sample = head.weight.grad.any(1).nonzero()[:, 0]
    assert len(sample) == max(100, len(target.unique()))
    assert torch.isin(target, sample).all()
    leaves = [input, *(parameter[sample] for parameter in head.parameters())]
    leaves = [leaf.detach().double().requires_grad_() for leaf in leaves]
    columns = torch.searchsorted(sample, target)
    expected = reference.fc_softmax_loss(*leaves[:2], columns, *leaves[2:], **options)
    expected.backward()
    grads = [input.grad, *(parameter.grad[sample] for parameter in head.parameters())]
    for actual, exact in zip([loss, *grads], [expected, *(x.grad for x in leaves)], strict=True):
        assert relative_error(actual.detach(), exact.detach()) < TOLERANCE[dtype]

    whole = te.fc_softmax_loss(input, head.weight, target, head.bias, **options)
    assert head.eval()(input, target) == whole
