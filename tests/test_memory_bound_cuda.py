"""What only a GPU can show about the shuffle and min/max: streams, graphs and huge tensors."""

import pytest
import torch

import torch_ext as te
from tests.conftest import needs_gpu

pytestmark = needs_gpu


def training_step(x, bound):
    x, bound = x.detach().requires_grad_(), bound.detach().requires_grad_()
    first, second = te.ChannelShuffle(2 * x.size(1))(te.minimum(x, bound), x)
    output = te.maximum(first, second, "split")
    return output.detach(), *torch.autograd.grad(output, (x, bound), output.detach())


def step_inputs():
    return torch.randn(64, 58, 7, 7, device="cuda"), torch.randn(58, 1, 1, device="cuda")


def test_kernels_wait_for_earlier_work_on_a_side_stream():
    x, bound = step_inputs()
    expected = training_step(x, bound)
    late = torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        actual = training_step(late.copy_(x), bound)
    torch.cuda.synchronize()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_captured_graph_replays_on_new_values():
    x, bound = step_inputs()
    training_step(x, bound)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = training_step(x, bound)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(actual, training_step(x, bound), rtol=0, atol=0)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.huge(gib=36)
def test_shuffle_past_32_bit_offsets(channels_last):
    shape = (1, 6, 2**15 + 1, 2**15 - 1)
    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    x = torch.empty(shape, dtype=torch.uint8, device="cuda", memory_format=memory_format).random_()
    output = te.channel_shuffle(x, 2)
    for channel, source in enumerate([0, 3, 1, 4, 2, 5]):
        assert torch.equal(output[:, channel], x[:, source])


@pytest.mark.parametrize("y_shape", [(), (2**15 + 1,), (2**16 + 1, 1)], ids=str)
@pytest.mark.huge(gib=36)
def test_minimum_past_32_bit_offsets(y_shape):
    x = torch.randn(2**16 + 1, 2**15 + 1, dtype=torch.bfloat16, device="cuda")
    y = torch.randn(y_shape, dtype=x.dtype, device="cuda")
    assert torch.equal(te.minimum(x, y), torch.minimum(x, y))
    # Only the last row, which lies past 2^31, gets a gradient, so that sums are exact.
    grad = torch.zeros_like(x)
    grad[-1] = 1
    dx, dy = te.minimum_grad(x, y, grad)
    assert torch.equal(dx, grad.where(x <= y, 0))
    assert torch.equal(dy, grad.sub_(dx).sum_to_size(y_shape))
