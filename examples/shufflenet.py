"""ShuffleNetV2 on te.ChannelShuffle. It loads torchvision's state dicts.

torchvision's block concatenates its halves and shuffles them, and the next block cuts them apart
again. Here the halves pass from block to block, and one op stands for all three steps.
"""

from collections.abc import Sequence

from torch import Tensor, nn

import torch_ext as te

Halves = tuple[Tensor, Tensor]


def pointwise(in_channels: int, out_channels: int) -> list[nn.Module]:
    convolution = nn.Conv2d(in_channels, out_channels, 1, bias=False)
    return [convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]


def separable(in_channels: int, out_channels: int, stride: int) -> list[nn.Module]:
    depthwise = nn.Conv2d(in_channels, in_channels, 3, stride, 1, groups=in_channels, bias=False)
    return [depthwise, nn.BatchNorm2d(in_channels), *pointwise(in_channels, out_channels)]


class DownsamplingBlock(nn.Module):
    """Starts a stage. Both branches see the whole input."""

    def __init__(self, in_channels: int, channels: int, split: bool) -> None:
        super().__init__()
        half = channels // 2
        self.branch1 = nn.Sequential(*separable(in_channels, half, stride=2))
        self.branch2 = nn.Sequential(*pointwise(in_channels, half), *separable(half, half, 2))
        self.shuffle = te.ChannelShuffle(channels, split_shuffle=split)

    def forward(self, x: Tensor):
        return self.shuffle(self.branch1(x), self.branch2(x))


class Block(nn.Module):
    """Transforms the second half, and lets the first through."""

    def __init__(self, channels: int, split: bool) -> None:
        super().__init__()
        half = channels // 2
        self.branch2 = nn.Sequential(*pointwise(half, half), *separable(half, half, stride=1))
        self.shuffle = te.ChannelShuffle(channels, split_shuffle=split)

    def forward(self, halves: Halves):
        return self.shuffle(halves[0], self.branch2(halves[1]))


class Stage(nn.ModuleList):
    """Every block but the last returns halves."""

    def __init__(self, in_channels: int, channels: int, repeats: int) -> None:
        blocks = [Block(channels, split=index < repeats - 1) for index in range(1, repeats)]
        super().__init__([DownsamplingBlock(in_channels, channels, split=repeats > 1), *blocks])

    def forward(self, x: Tensor) -> Tensor:
        for block in self:
            x = block(x)
        return x


class ShuffleNetV2(nn.Module):
    """Maps `[batch, 3, height, width]` images to `[batch, out_features]`.

    The defaults are torchvision's `shufflenet_v2_x1_0`.

    Args:
        repeats: The blocks in each of the three stages.
        widths: The channels of the stem, the three stages and the last convolution.
        out_features: Classes, or the size of an embedding.
        small_images: Keep the full resolution in the stem, for images of about 32 x 32.
    """

    def __init__(
        self,
        repeats: Sequence[int] = (4, 8, 4),
        widths: Sequence[int] = (24, 116, 232, 464, 1024),
        out_features: int = 1000,
        small_images: bool = False,
    ) -> None:
        super().__init__()
        if len(repeats) != 3 or len(widths) != 5:
            raise ValueError(f"expected 3 repeats and 5 widths, got {repeats} and {widths}")
        stem = nn.Conv2d(3, widths[0], 3, stride=1 if small_images else 2, padding=1, bias=False)
        self.conv1 = nn.Sequential(stem, nn.BatchNorm2d(widths[0]), nn.ReLU(inplace=True))
        self.maxpool = nn.Identity() if small_images else nn.MaxPool2d(3, stride=2, padding=1)
        self.stage2 = Stage(widths[0], widths[1], repeats[0])
        self.stage3 = Stage(widths[1], widths[2], repeats[1])
        self.stage4 = Stage(widths[2], widths[3], repeats[2])
        self.conv5 = nn.Sequential(*pointwise(widths[3], widths[4]))
        self.fc = nn.Linear(widths[4], out_features)

    def forward(self, images: Tensor) -> Tensor:
        x = self.maxpool(self.conv1(images))
        x = self.stage4(self.stage3(self.stage2(x)))
        return self.fc(self.conv5(x).mean([2, 3]))
