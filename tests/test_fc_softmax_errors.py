"""Bad arguments to the loss and the head."""

import pytest
import torch

import torch_ext as te
from tests.fc_softmax_helpers import make_problem


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": torch.ones(3, 5)}, r"input of shape \[\.\.\., 4\], but got \[3, 5\]"),
        ({"input": torch.tensor(1.0)}, "input of shape"),
        ({"input": torch.ones(3, 4).long()}, "input to be float32.* but got Long"),
        ({"weight": torch.ones(6)}, r"weight of shape \[classes, features\], but got \[6\]"),
        (
            {"weight": torch.ones(6, 4).double()},
            "weight to have input's dtype, Float, but got Double",
        ),
        (
            {"weight": torch.ones(6, 4, device="meta")},
            "weight on input's device, cpu, but got meta",
        ),
        ({"bias": torch.ones(5)}, r"bias of shape \[6\], but got \[5\]"),
        ({"bias": torch.ones(6).half()}, "bias to have input's dtype"),
        ({"target": torch.zeros(3)}, "target to hold integer class ids, but got Float"),
        ({"target": torch.zeros(3, 1).long()}, r"target of shape \[3\], but got \[3, 1\]"),
        ({"target": torch.tensor([0, 6, 1])}, r"class ids in \[0, 6\).* but got 6"),
        ({"target": torch.tensor([0, -1, 1])}, "but got -1"),
        ({"class_weight": torch.ones(7)}, r"class_weight of shape \[6\], but got \[7\]"),
        ({"class_weight": torch.ones(6, requires_grad=True)}, "class_weight gets no gradient"),
        ({"reduction": "max"}, 'reduction to be .* but got "max"'),
        ({"label_smoothing": 1.5}, r"label_smoothing to be in \[0, 1\], but got 1.5"),
        ({"z_loss": float("nan")}, "z_loss"),
        ({"softcap": 0.0}, "softcap to be positive"),
        ({"temperature": 0.0}, "temperature to be positive"),
        ({"cosine_scale": -1.0}, "cosine_scale to be positive"),
        ({"arc_margin": 0.5}, "need cosine_scale"),
        ({"cos_margin": 0.5}, "need cosine_scale"),
        ({"cosine_scale": 8.0, "arc_margin": 28.6}, "arc_margin to be in"),
        ({"cosine_scale": 8.0, "bias": torch.ones(6)}, "cannot be used with a bias"),
        ({"cosine_scale": 8.0, "softcap": 5.0}, "cannot be used with a softcap"),
        ({"workspace_mib": -1}, "workspace_mib to be zero or more"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(
        (RuntimeError, TypeError, IndexError), match="fc_softmax_loss: .*" + message
    ):
        te.fc_softmax_loss(**{**make_problem(3, 4, 6), **change})


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"num_classes": 0}, "positive num_classes"),
        ({"max_rows": 0}, "positive max_rows"),
        ({"sample_rate": 0}, "sample_rate"),
        ({"temperature": -1}, "temperature to be positive"),
        ({"class_weight": torch.ones(5)}, "class_weight of shape"),
        ({"arc_margin": 0.5}, "need cosine_scale"),
        ({"cosine_scale": 8, "bias": True}, "cannot be used with a bias"),
    ],
)
def test_head_refuses_bad_options_at_once(keywords, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        te.DistributedFCSoftmax(**{"in_features": 4, "num_classes": 6, **keywords})


@pytest.mark.parametrize("k", [0, 7])
def test_bad_k(k):
    with pytest.raises(RuntimeError, match=rf"topk: expected k in \[1, 6\], but got {k}"):
        te.DistributedFCSoftmax(4, 6).topk(torch.ones(2, 4), k)


def test_double_backward_is_refused():
    problem = make_problem(3, 4, 6)
    input = problem["input"].requires_grad_()
    (grad,) = torch.autograd.grad(te.fc_softmax_loss(**problem), input, create_graph=True)
    with pytest.raises(
        RuntimeError, match=r"derivative for .*fc_softmax_backward is not implemented"
    ):
        grad.sum().backward()


def test_torch_func_is_refused():
    problem = make_problem(3, 4, 6)
    with pytest.raises(RuntimeError, match="functorch transforms"):
        torch.func.grad(lambda x: te.fc_softmax_loss(**{**problem, "input": x}))(problem["input"])
