"""A first program for a new install, which imports nothing that torch_ext does not require.

scripts/check_install runs it in each of its environments.
"""

import copy
import os
import re
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F

import torch_ext as te


def check_threads():
    """Must come first, since it counts the threads that the first parallel loop starts."""
    images = torch.empty(8, 16, 128, 128)
    for threads in [1, 3]:
        torch.set_num_threads(threads)
        before = len(os.listdir("/proc/self/task"))
        te.channel_shuffle(images, 4)
        assert len(os.listdir("/proc/self/task")) - before == threads - 1
    runtimes = set(re.findall(r"\S+/lib[gi]?omp\b\S*", Path("/proc/self/maps").read_text()))
    assert len(runtimes) <= 1, runtimes


def check_loss():
    for dtype, tolerance in [(torch.float64, 1e-12), (torch.float32, 1e-5)]:
        leaves = [torch.randn(count, 24, dtype=dtype, requires_grad=True) for count in [70, 900]]
        rows, weight = leaves
        target = torch.randint(900, [70])
        loss = te.fc_softmax_loss(rows, weight, target, softcap=30.0)
        logits = 30 * torch.tanh(F.linear(rows.double(), weight.double()) / 30)
        expected = F.cross_entropy(logits, target).to(dtype)
        torch.testing.assert_close(
            [loss, *torch.autograd.grad(loss, leaves)],
            [expected, *torch.autograd.grad(expected, leaves)],
            rtol=tolerance,
            atol=tolerance,
        )


def check_checkpoint():
    head = te.DistributedFCSoftmax(8, 20)
    saved = copy.deepcopy(head.state_dict())
    with tempfile.TemporaryDirectory() as folder:
        te.save_checkpoint(folder, head, extra={"step": 3})
        torch.nn.init.zeros_(head.weight)
        assert te.load_checkpoint(folder, head) == {"step": 3}
    torch.testing.assert_close(head.state_dict(), saved, rtol=0, atol=0)


if __name__ == "__main__":
    torch.manual_seed(0)
    for check in [check_threads, check_loss, check_checkpoint]:
        check()
        print(check.__name__, "passed")
