"""ChannelShuffle of two halves, as in ShuffleNetV2, against the best of four forms in PyTorch."""

import functools

import torch
import torch.nn.functional as F

import torch_ext as te
from benchmarks.memory_bound import Case, compare
from tests.reference import channel_shuffle as reference

# Batch, the channels of one half, the side of the image, and the dtype.
SHAPES = {
    "cpu": [
        (1, 24, 7, torch.float32),
        (1, 58, 28, torch.float32),
        (8, 232, 7, torch.float32),
        (32, 116, 14, torch.bfloat16),
        (32, 122, 28, torch.float32),
        (256, 58, 28, torch.float32),
        (256, 122, 28, torch.float32),
    ],
    "cuda": [
        (32, 116, 14, torch.bfloat16),
        (2048, 58, 28, torch.float32),
        (4096, 58, 28, torch.bfloat16),
        (8192, 116, 14, torch.bfloat16),
        (16384, 232, 7, torch.bfloat16),
    ],
}


def shuffle_last_dimension(input, groups):
    """Keeps channels_last, which the plain reference and compiled F.channel_shuffle lose."""
    pixels = input.movedim(1, -1).unflatten(-1, (groups, -1))
    return pixels.transpose(-1, -2).flatten(-2).movedim(-1, 1)


def stack_quarters(first, second, dim):
    """Makes each half of the result in one pass, where cat, a shuffle and split take two."""
    quarters = (half.movedim(1, dim).chunk(2, dim) for half in (first, second))
    return tuple(
        torch.stack(pair, dim + 1).flatten(dim, dim + 1).movedim(dim, 1)
        for pair in zip(*quarters, strict=True)
    )


class CopySlices(torch.autograd.Function):
    """The same pass by strided copies, in both directions."""

    @staticmethod
    def forward(context, *halves):
        outputs = torch.empty_like(halves[0]), torch.empty_like(halves[1])
        for start, half in enumerate(halves):
            outputs[0][:, start::2], outputs[1][:, start::2] = half.chunk(2, 1)
        return outputs

    @staticmethod
    def backward(context, *grads):
        halves = torch.empty_like(grads[0]), torch.empty_like(grads[1])
        for start, half in enumerate(halves):
            for quarter, grad in zip(half.chunk(2, 1), grads, strict=True):
                quarter.copy_(grad[:, start::2])
        return halves


def make_case(batch, width, side, dtype, channels_last, device):
    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    shape = (batch, width, side, side)
    inputs = [
        torch.empty(shape, dtype=dtype, device=device, memory_format=memory_format).normal_()
        for _ in range(2)
    ]

    def peer(shuffle):
        return lambda *halves: reference.concat_shuffle(halves, 2, True, shuffle)

    by_views = peer(shuffle_last_dimension if channels_last else reference.channel_shuffle)
    by_stacks = functools.partial(stack_quarters, dim=3 if channels_last else 1)
    return Case(
        label=f"{list(shape)} {str(dtype).removeprefix('torch.')}",
        inputs=inputs,
        ours=te.ChannelShuffle(2 * width),
        eager=[by_views, peer(F.channel_shuffle), by_stacks, CopySlices.apply],
        to_compile=by_stacks if device == "cpu" else by_views,
        traffic=8 * inputs[0].nbytes,
    )


def cases(device, quick, channels_last):
    for shape in SHAPES[device][:: 3 if quick else 1]:
        yield make_case(*shape, channels_last, device)


def run(device, quick):
    compare("ChannelShuffle, contiguous", cases(device, quick, False), device)
    compare("ChannelShuffle, channels_last", cases(device, quick, True), device)
