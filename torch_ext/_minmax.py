"""Elementwise minimum and maximum, whose two gradients come from one pass."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.jit import is_scripting

from torch_ext._library import direct_call

_minimum = direct_call("minimum")
_maximum = direct_call("maximum")
_minimum_grad = direct_call("minimum_grad")
_maximum_grad = direct_call("maximum_grad")


def minimum(x: Tensor, y: Tensor, ties: str = "first") -> Tensor:
    """`torch.minimum`, with a choice of where a tie's gradient goes.

    With `ties="first"`, x gets the gradient where `x <= y`, and y gets it everywhere else.
    `ties="split"` gives PyTorch's gradients, which halve it at a tie.
    """
    if is_scripting() or is_dynamo_compiling():
        return torch.ops.torch_ext.minimum(x, y, ties)
    else:
        return _minimum(x, y, ties)


def maximum(x: Tensor, y: Tensor, ties: str = "first") -> Tensor:
    """`torch.maximum`. With `ties="first"`, x gets the gradient where `x >= y`; see `minimum`."""
    if is_scripting() or is_dynamo_compiling():
        return torch.ops.torch_ext.maximum(x, y, ties)
    else:
        return _maximum(x, y, ties)


def minimum_grad(x: Tensor, y: Tensor, grad: Tensor, ties: str = "first") -> tuple[Tensor, Tensor]:
    """The gradients of x and y, given that of `minimum(x, y, ties)`, in their inputs' shapes."""
    if is_scripting() or is_dynamo_compiling():
        return torch.ops.torch_ext.minimum_grad(x, y, grad, ties)
    else:
        return _minimum_grad(x, y, grad, ties)


def maximum_grad(x: Tensor, y: Tensor, grad: Tensor, ties: str = "first") -> tuple[Tensor, Tensor]:
    """The gradients of x and y, given that of `maximum(x, y, ties)`, in their inputs' shapes."""
    if is_scripting() or is_dynamo_compiling():
        return torch.ops.torch_ext.maximum_grad(x, y, grad, ties)
    else:
        return _maximum_grad(x, y, grad, ties)
