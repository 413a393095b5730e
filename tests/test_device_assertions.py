"""Bad values that only the device sees. On a real GPU each would end the process's CUDA context."""

import math

import pytest
import torch

import torch_ext as te
from tests.conftest import EMULATED
from tests.fc_softmax_helpers import make_problem

pytestmark = [pytest.mark.kernels, pytest.mark.skipif(not EMULATED, reason="needs the emulation")]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("arc_margin", [0, 1.6, 0]),
        ("arc_margin", -1.6),
        ("cos_margin", [0, 0, math.nan]),
        ("cosine_scale", 0.0),
        ("cosine_scale", math.inf),
    ],
    ids=str,
)
def test_margins_out_of_range(name, value):
    problem = make_problem(3, 4, 6, {"cosine_scale": 8.0, name: torch.tensor(value)})
    with pytest.raises((RuntimeError, ValueError), match=f"loss: .*{name}"):
        te.fc_softmax_loss(**problem)


@pytest.mark.parametrize("sample_rate", [0.5, 1])
@pytest.mark.parametrize("bad", [6, 2**40])
@pytest.mark.parametrize("call", ["loss", "log_probs", "target_rank", "exclude"])
def test_ids_past_the_last_class(call, bad, sample_rate):
    head = te.DistributedFCSoftmax(4, 6, sample_rate=sample_rate)
    input, ids = torch.randn(3, 4), torch.tensor([0, bad, 5])
    calls = {
        "loss": lambda: head(input, ids),
        "log_probs": lambda: head.log_probs(input, ids),
        "target_rank": lambda: head.target_rank(input, ids),
        "exclude": lambda: head.topk(input, 2, ids.unsqueeze(1)),
    }
    with pytest.raises((RuntimeError, IndexError), match="class id"):
        calls[call]()
