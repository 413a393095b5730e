"""The recipes of docs/language_models.md, against plain PyTorch."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Categorical
from torch.testing import assert_close

PAGE = (Path(__file__).parents[1] / "docs" / "language_models.md").read_text()


def recipe(heading):
    return re.search(rf"^#+ {heading}.*?^```python\n(.*?)^```", PAGE, re.S | re.M)[1]


def run(code):
    torch.manual_seed(0)
    names = {}
    exec(code, names)
    return SimpleNamespace(**names)


def assert_same_loss(loss, expected, *leaves):
    assert_close(loss, expected)
    assert_close([each.grad for each in leaves], list(torch.autograd.grad(expected, leaves)))


def test_lora(tmp_path, monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.chdir(tmp_path)
    code = recipe("Fine-tuning")
    fused, stock = run(code), run(code.replace("te.fuse_lm_head(model)", ""))
    assert_close(fused.model.state_dict(), stock.model.state_dict(), rtol=0, atol=2e-5)
    assert fused.model.lm_head.lora_B.default.weight.abs().max() > 1e-3
    ids = fused.rows[0]["input_ids"][None].to(fused.model.device)
    assert fused.model(ids, labels=ids).logits is None
    assert stock.model(ids, labels=ids).logits is not None


def test_grpo():
    given = run(recipe("GRPO"))
    logits = F.linear(given.hidden, given.weight) / 0.8
    policy, old = Categorical(logits=logits), Categorical(logits=0.9 * logits.detach())
    ratio = (policy.log_prob(given.tokens) - old.log_prob(given.tokens)).exp()
    clipped = torch.where(given.advantages > 0, ratio.clamp(max=1.2), ratio.clamp(min=0.8))
    assert (clipped != ratio).any()
    expected = -(clipped * given.advantages + 0.01 * policy.entropy())[given.mask].mean()
    assert_same_loss(given.loss, expected, given.hidden, given.weight)


def test_distillation():
    given = run(recipe("Top-k"))
    student = (F.linear(given.hidden, given.weight) / 2).log_softmax(-1)
    teacher = torch.zeros_like(student).scatter(
        -1, given.ids, (given.teacher_logits / 2).softmax(-1)
    )
    expected = 4 * F.kl_div(student.flatten(0, 1), teacher.flatten(0, 1), reduction="batchmean")
    assert_same_loss(given.loss, expected, given.hidden, given.weight)


def test_mixup():
    given = run(recipe("Mixup"))
    features, labels = given.features, F.one_hot(given.labels, 1000).float()
    mixed, soft = (
        torch.lerp(each[given.partners], each, given.share) for each in (features, labels)
    )
    expected = F.cross_entropy(F.linear(mixed, given.weight), soft)
    assert_same_loss(given.loss, expected, features, given.weight)
