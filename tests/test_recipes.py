"""The recipes of docs/margins.md, run from its text, against their papers' formulas."""

import math

import pytest
import torch
import torch.nn.functional as F
from pytorch_metric_learning import losses
from torch.testing import assert_close

import torch_ext as te
from tests.fc_softmax_helpers import default_dtype
from tests.test_docs import ROOT, programs_in

FEATURES, CLASSES, ROWS = 128, 1000, 24


@pytest.fixture(autouse=True)
def _in_float64():
    with default_dtype(torch.float64):
        yield


@pytest.fixture
def page(_in_float64, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    (program,) = programs_in(ROOT / "docs" / "margins.md")
    exec(program, names)
    return names


def batch_for(weight):
    """Norms from 2 to 130, and angles to the targets from nearly 0 to about pi / 2."""
    target = torch.randint(CLASSES, (ROWS,))
    noise = F.normalize(torch.randn(ROWS, FEATURES)) * torch.logspace(-2, 1, ROWS)[:, None]
    directions = F.normalize(F.normalize(weight.detach()[target]) + noise)
    norms = torch.linspace(2, 130, ROWS).roll(3)
    return (directions * norms[:, None]).requires_grad_(), target


def margin_softmax(features, weight, target, scale, of_angle):
    """Cross-entropy, where `of_angle` gives the target's cosine."""
    cosines = F.normalize(features) @ F.normalize(weight).T
    own = of_angle(cosines[range(ROWS), target].acos())
    return F.cross_entropy(scale * cosines.scatter(1, target[:, None], own[:, None]), target)


def assert_same_training(actual, expected, *leaves):
    assert_close(*((loss, torch.autograd.grad(loss, leaves)) for loss in (actual, expected)))


def test_adaface(page):
    module, mean, std = page["AdaFace"](FEATURES, CLASSES), 20, 100
    weight = module.head.weight
    for _ in range(3):
        features, target = batch_for(weight)
        norms = features.detach().norm(dim=1)
        mean, std = 0.99 * mean + 0.01 * norms.mean(), 0.99 * std + 0.01 * norms.std()
        quality = ((norms - mean) / (std / 0.333)).clip(-1, 1)

        def of_angle(angle, quality=quality):
            turned = angle - 0.4 * quality
            assert turned.min() < 0
            return turned.clip(0, math.pi).cos() - (0.4 * quality + 0.4)

        expected = margin_softmax(features, weight, target, 64, of_angle)
        assert_same_training(module(features, target), expected, features, weight)


def test_magface(page):
    head = page["head"]
    features, target = batch_for(head.weight)
    a = features.norm(dim=1).clip(10, 110)
    m = (0.8 - 0.45) / (110 - 10) * (a - 10) + 0.45
    expected = margin_softmax(features, head.weight, target, 64, lambda angle: (angle + m).cos())
    expected = expected + 35 * (a / 110**2 + 1 / a).mean()
    assert_same_training(page["magface"](head, features, target), expected, features, head.weight)


def test_a_margin_for_each_class(page):
    head, counts = page["head"], torch.randint(1, 5000, (CLASSES,))
    features, target = batch_for(head.weight)
    margins = 1 / counts.sqrt().sqrt()
    own = (0.5 * margins / margins.max())[target]
    expected = margin_softmax(features, head.weight, target, 30, lambda angle: angle.cos() - own)
    actual = page["ldam"](head, features, target, counts)
    assert_same_training(actual, expected, features, head.weight)


def test_a_learned_scale(page):
    head, scale = page["learned"], page["scale"]
    features, target = batch_for(head.weight)
    expected = margin_softmax(features, head.weight, target, scale, lambda angle: angle.cos() - 0.2)
    (grad,) = torch.autograd.grad(expected, scale, retain_graph=True)
    assert_same_training(head(features, target), expected, features, head.weight, scale)
    head(features, target).backward()
    page["optimizer"].step()
    assert_close(scale, 16 - 0.1 * grad)


def test_a_warm_up(page):
    head = page["warming"]
    compiled = torch.compile(head, fullgraph=True, backend="aot_eager")
    for step, m in (0, 0), (250, 0.05), (1000, 0.2), (5000, 0.2):
        page["warm_up"](step)
        features, target = batch_for(head.weight)
        expected = margin_softmax(features, head.weight, target, 32, lambda a, m=m: (a + m).cos())
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert_same_training(compiled(features, target), expected, features, head.weight)


def test_more_classes(page):
    model, other = page["model"], page["other"]
    assert model["head"].weight.shape == (1200, FEATURES)
    assert torch.equal(model["head"].weight[:CLASSES], page["head"].weight)
    assert_close(other["backbone"].state_dict(), model["backbone"].state_dict())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ArcFaceLoss", {"cosine_scale": 64, "arc_margin": math.radians(28.6)}),
        ("CosFaceLoss", {"cosine_scale": 64, "cos_margin": 0.35}),
        ("NormalizedSoftmaxLoss", {"cosine_scale": 1 / 0.05}),
    ],
)
def test_pytorch_metric_learning(name, options):
    """As in docs/migrating.md. Half of the rows are near pi from their class."""
    old = getattr(losses, name)(CLASSES, FEATURES)
    head = te.DistributedFCSoftmax(FEATURES, CLASSES, **options)
    head.load_state_dict({"weight": old.W.T})
    features, target = batch_for(head.weight)
    signed = features * torch.tensor([1, -1]).repeat(ROWS // 2)[:, None]
    ours, theirs = head(signed, target), old(signed, target)
    grads = torch.autograd.grad(theirs, [signed, old.W])
    actual = ours, *torch.autograd.grad(ours, [signed, head.weight])
    assert_close(actual, (theirs, grads[0], grads[1].T))
    if name != "NormalizedSoftmaxLoss":  # which leaves its logits unscaled
        assert_close(head.logits(signed), old.get_logits(signed))
