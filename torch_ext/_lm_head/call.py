"""What the stand-ins of one call of a model share, and how that call is refused."""

from typing import NoReturn

import torch
from torch import Tensor

# float32 products may run in TF32 or bfloat16, as torch.set_float32_matmul_precision allows.
LEAST_TOLERANCE = 5e-3
ROUNDINGS = 8


def refuse(model_name: str, reason: str) -> NoReturn:
    raise NotImplementedError(
        f"fuse_lm_head cannot reproduce the loss of {model_name}: {reason}. "
        "Train this model without fuse_lm_head"
    )


class Call:
    def __init__(self, model_name: str, checks: bool) -> None:
        self.model_name = model_name
        self.checks = checks  # whether to compare samples, which makes the host wait for a GPU
        self.is_grad_enabled = torch.is_grad_enabled()
        self.has_loss = False

    def refuse(self, reason: str) -> NoReturn:
        refuse(self.model_name, reason)

    def require_same_grad_mode(self) -> None:
        if torch.is_grad_enabled() != self.is_grad_enabled:
            self.refuse(
                "its logits pass through no_grad or an autograd function of its own, as those of "
                "a quantised layer do"
            )

    def require_close(self, what: str, ours: Tensor, own: Tensor, eps: float) -> None:
        """Infinities and NaNs of the model's own are no reason to refuse it."""
        if ours.shape != own.shape:
            self.refuse(f"{what} has the shape {list(ours.shape)} instead of {list(own.shape)}")
        finite = own.isfinite()
        ours, own = ours.detach().to(own.device)[finite].float(), own.detach()[finite].float()
        if len(own) > 0:
            gap, size = (ours - own).abs().max().item(), own.abs().max().item()
            if not gap <= size * max(LEAST_TOLERANCE, ROUNDINGS * eps):
                self.refuse(f"{what} is off by {gap:.3g}, where its own reaches {size:.3g}")
