"""FlopCounterMode counts the loss and topk as it counts the linear layer that they replace."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import torch_ext as te
from tests.fc_softmax_helpers import OPTIONS, evaluate, make_problem
from tests.ranks import run_ranks
from tests.reference import fc_softmax as reference


def flops(step):
    with FlopCounterMode(display=False) as counter:
        step()
    return counter.get_total_flops()


@pytest.mark.parametrize("wanted", [["input"], ["weight"], ["bias"], ["input", "weight", "bias"]])
def test_loss_counts_as_the_stock_layer(device, wanted):
    problem = make_problem(6, 8, 20, OPTIONS["bias"], device=device)
    problem |= {"input": problem["input"].view(2, 3, 8), "target": problem["target"].view(2, 3)}
    expected = flops(lambda: evaluate(reference.fc_softmax_loss, problem, wanted))
    assert flops(lambda: evaluate(te.fc_softmax_loss, problem, wanted)) == expected > 0


def test_inference_and_topk_count_one_product():
    head, input = te.DistributedFCSoftmax(8, 20), torch.randn(6, 8)
    with torch.inference_mode():
        assert flops(lambda: head(input, torch.arange(6))) == 2 * 6 * 8 * 20
    assert flops(lambda: head.topk(input, 3)) == 2 * 6 * 8 * 20


def test_only_the_sample_counts():
    head = te.DistributedFCSoftmax(8, 200, sample_rate=0.1)
    assert flops(lambda: head(torch.randn(6, 8), torch.arange(6)).backward()) == 2 * 2 * 6 * 8 * 20


def count_on_ranks(rank, size):
    input = torch.ones(6, 8, requires_grad=True)

    def check(head, rows):
        product = 2 * rows * 8 * (11, 10)[rank]
        assert flops(lambda: head(input, torch.arange(6)).backward()) == 3 * product
        assert flops(lambda: head.topk(input, 3)) == product

    check(te.DistributedFCSoftmax(8, 21), rows=12)
    check(te.DistributedFCSoftmax(8, 21, replicated_input=True), rows=6)


def test_a_rank_counts_all_rows_by_its_own_classes():
    run_ranks(2, count_on_ranks)


def test_the_counter_may_be_imported_before_or_after_the_package():
    """The process forks, so that it imports PyTorch only once."""
    script = """
import os, sys, torch
if child := os.fork():
    os.waitpid(child, 0)
    import torch.utils.flop_counter
import torch_ext
assert ("torch.utils.flop_counter" in sys.modules) == bool(child)
from torch.utils.flop_counter import flop_registry
print(torch.ops.torch_ext._fc_softmax_forward in flop_registry, flush=True)
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[1])
    assert output.split() == [b"True", b"True"]
