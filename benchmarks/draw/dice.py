"""A drawn case, and the chances that all families share."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

FLOATS = [torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
MOST_ELEMENTS = 3e7


@dataclass
class Draw:
    label: str
    inputs: list[Tensor | None]  # those whose gradient is wanted require it
    ours: Callable
    peers: dict[str, Callable]  # made of ATen's ops, so every interface has them
    python_peers: dict[str, Callable] = field(default_factory=dict)
    compiled_peer: str | None = None  # which of `peers` compiles best, if not the first
    # The case's name in cpp/steps.cpp, and its other arguments.
    cpp: tuple[str, dict[str, object]] | None = None
    autocast: bool = False
    # What ours must agree with, where the peers draw random numbers of their own.
    reference: Callable | None = None
    # False where PyTorch's gradients differ from ours by design.
    same_gradients: bool = True
    peers_trace: bool = True
    incoming: list[Tensor] = field(default_factory=list)  # the outputs' gradients

    def leaves(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor is not None and tensor.requires_grad]


class Dice(random.Random):
    def __init__(self, family: str, seed: int, device: str, scale: float = 1) -> None:
        """A `scale` below 1 lowers the bound on a case's size."""
        super().__init__(f"{family} {seed}")
        torch.manual_seed(seed)
        self.device, self.scale = device, scale
        self.dtype = self.choice(FLOATS)
        self.layout = self.choice(["dense", "dense", "permuted", "cropped"])

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def size(self, low: float, high: float) -> int:
        return round(math.exp(self.uniform(math.log(low), math.log(max(low, high)))))

    def elements(self) -> int:
        return self.size(100, self.scale * MOST_ELEMENTS)

    def allow_integers(self) -> None:
        if self.chance(0.15):
            self.dtype = self.choice(INTEGERS)

    def tensor(self, *shape: int, spread: float = 1, mean: float = 0) -> Tensor:
        cropped = self.layout == "cropped" and len(shape) > 0
        whole = (*shape[:-1], shape[-1] + 3) if cropped else shape
        values = torch.empty(whole, dtype=self.dtype, device=self.device)
        if self.layout == "permuted" and len(shape) > 1:
            moved = 1 if len(shape) > 2 else 0
            values = values.movedim(moved, -1).contiguous().movedim(-1, moved)
        if self.dtype.is_floating_point:
            values.copy_(torch.randn(whole, device=self.device).mul_(spread).add_(mean))
        else:
            values.random_(0, 4)
        return values[..., :-3] if cropped else values

    def want_gradients(self, *tensors: Tensor | None) -> None:
        """Asks for the gradients of all, some or none."""
        share = self.choice([0, 0.6, 1]) if self.dtype.is_floating_point else 0
        for tensor in tensors:
            if tensor is not None:
                tensor.requires_grad_(self.chance(share))

    def images(self, multiple: int = 1) -> list[int]:
        """A batch of sequences, images or volumes, whose channels divide by `multiple`."""
        room = self.elements()
        channels = multiple * self.size(2, min(300, room / multiple))
        dims = self.choice([1, 2, 2, 2, 3])
        sides = [self.size(2, min(12_000, room / channels) ** (1 / dims)) for _ in range(dims)]
        return [max(1, room // channels // math.prod(sides)), channels, *sides]

    def layer(self) -> tuple[int, int, int]:
        """Rows, features and classes."""
        # Stock float16 products are very slow on most CPUs.
        budget = 1e12 if self.device == "cuda" else 3e7 if self.dtype == torch.float16 else 3e9
        budget *= self.scale
        rows = self.size(1, min(4096, budget / 1e4))
        features = self.size(8, min(2048, budget / 100 / (rows + 32)))
        return rows, features, self.size(10, budget / (rows + 64) / (features + 64))
