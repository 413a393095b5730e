"""Channel shuffle, alone or fused with the concatenation before it and the split after it."""

from typing import Final

import torch
from torch import Tensor, nn


def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    """Interleaves `groups` groups of channels, as `F.channel_shuffle` does.

    `input` is `[batch, channels, ...]`, with three or more dimensions. A channels_last input gives
    a channels_last output and gradient.
    """
    return torch.ops.torch_ext.channel_shuffle(input, groups)


class ChannelShuffle(nn.Module):
    """Shuffles `cat([x1, x2], 1)` in one pass, without building the concatenation.

    Args:
        in_channels: The channels of both inputs together, which may differ in width. One input of
            this width is shuffled alone, as `m(x)` or `m(x, x)`.
        groups: A divisor of `in_channels`.
        split_shuffle: Return two dense tensors, the first `in_channels // groups` channels and the
            rest, rather than one.
    """

    split_shuffle: Final[bool]  # a constant, so that TorchScript compiles only one return type

    def __init__(self, in_channels: int, groups: int = 2, split_shuffle: bool = True) -> None:
        super().__init__()
        if in_channels <= 0:
            raise ValueError(f"ChannelShuffle: in_channels must be positive, got {in_channels}")
        if groups <= 0 or in_channels % groups:
            raise ValueError(
                f"ChannelShuffle: groups must be a positive divisor of the {in_channels} channels, "
                f"got {groups}"
            )
        self.in_channels = in_channels
        self.groups = groups
        self.split_shuffle = bool(split_shuffle)

    def forward(self, x1: Tensor, x2: Tensor | None = None):  # type: ignore[no-untyped-def]
        arguments = x1, x2, self.in_channels, self.groups
        if self.split_shuffle:
            return torch.ops.torch_ext.concat_shuffle_split(*arguments)
        else:
            return torch.ops.torch_ext.concat_shuffle(*arguments)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, groups={self.groups}, split_shuffle={self.split_shuffle}"
