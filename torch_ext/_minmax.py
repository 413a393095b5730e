"""Elementwise minimum and maximum, whose two gradients come from one pass."""

import torch
from torch import Tensor


def minimum(x: Tensor, y: Tensor, ties: str = "first") -> Tensor:
    """`torch.minimum`, with a choice of where a tie's gradient goes.

    With `ties="first"`, x gets the gradient where `x <= y`, and y gets it everywhere else.
    `ties="split"` gives PyTorch's gradients, which halve it at a tie.
    """
    return torch.ops.torch_ext.minimum(x, y, ties)


def maximum(x: Tensor, y: Tensor, ties: str = "first") -> Tensor:
    """`torch.maximum`. With `ties="first"`, x gets the gradient where `x >= y`; see `minimum`."""
    return torch.ops.torch_ext.maximum(x, y, ties)


def minimum_grad(x: Tensor, y: Tensor, grad: Tensor, ties: str = "first") -> tuple[Tensor, Tensor]:
    """The gradients of x and y, given that of `minimum(x, y, ties)`, in their inputs' shapes."""
    return torch.ops.torch_ext.minimum_grad(x, y, grad, ties)


def maximum_grad(x: Tensor, y: Tensor, grad: Tensor, ties: str = "first") -> tuple[Tensor, Tensor]:
    """The gradients of x and y, given that of `maximum(x, y, ties)`, in their inputs' shapes."""
    return torch.ops.torch_ext.maximum_grad(x, y, grad, ties)
