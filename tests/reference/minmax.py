"""The gradients of minimum and maximum in plain PyTorch."""

import torch
from torch import Tensor


def gradients(name: str, x: Tensor, y: Tensor, grad: Tensor, ties: str) -> tuple[Tensor, Tensor]:
    if ties == "split":
        x, y = x.detach().requires_grad_(), y.detach().requires_grad_()
        return torch.autograd.grad(getattr(torch, name)(x, y), (x, y), grad)
    x_wins = x >= y if name == "maximum" else x <= y
    return grad.where(x_wins, 0).sum_to_size(x.shape), grad.where(~x_wins, 0).sum_to_size(y.shape)
