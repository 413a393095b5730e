"""Channel shuffle in plain PyTorch."""

import torch
from torch import Tensor


def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    grouped = input.unflatten(1, (groups, input.size(1) // groups))
    return grouped.transpose(1, 2).flatten(1, 2)


def concat_shuffle(inputs, groups: int, split: bool, shuffle=channel_shuffle) -> tuple[Tensor, ...]:
    shuffled = shuffle(torch.cat(inputs, 1) if len(inputs) > 1 else inputs[0], groups)
    if not split:
        return (shuffled,)
    first = shuffled.size(1) // groups
    return shuffled.split([first, shuffled.size(1) - first], 1)
