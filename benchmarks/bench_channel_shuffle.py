"""ChannelShuffle of two halves, as in ShuffleNetV2, against cat, a shuffle and split."""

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
    return Case(
        label=f"{list(shape)} {str(dtype).removeprefix('torch.')}",
        inputs=inputs,
        ours=te.ChannelShuffle(2 * width),
        eager=[by_views, peer(F.channel_shuffle)],
        to_compile=by_views,
        traffic=8 * inputs[0].nbytes,
    )


def cases(device, quick, channels_last):
    for shape in SHAPES[device][:: 3 if quick else 1]:
        yield make_case(*shape, channels_last, device)


def run(device, quick):
    compare("ChannelShuffle, contiguous", cases(device, quick, False), device)
    compare("ChannelShuffle, channels_last", cases(device, quick, True), device)
