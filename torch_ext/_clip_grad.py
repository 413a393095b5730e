"""Gradient clipping for models that hold shards, or DTensors on any meshes."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_ext._dtensors import is_dtensor, to_whole
from torch_ext._shards.gradient import norm_over_ranks
from torch_ext._shards.mark import mark_of
from torch_ext._shards.marking import mark_heads


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """As `nn.utils.clip_grad_norm_` in one process that holds all shards. Returns the norm.

    All ranks call it together. Plain parameters outside the heads count once, so their gradients
    must be the same on all ranks, as they are after DDP.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"clip_grad_norm_: expected model to be a module, but got {type(model).__name__}"
        )
    norm_type = float(norm_type)
    if not norm_type > 0:
        raise ValueError(f"clip_grad_norm_: expected a positive norm_type, but got {norm_type}")

    mark_heads(model)
    norms = []
    # DTensors share a call only with others of their mesh.
    by_mesh: dict[Any, list[Any]] = {}
    for parameter in model.parameters():
        if (mark := mark_of(parameter)) and not is_dtensor(parameter):
            grad = parameter.new_empty(0) if parameter.grad is None else parameter.grad
            norms.append(norm_over_ranks(grad.as_subclass(Tensor), mark, norm_type, None))
        if parameter.grad is not None:
            by_mesh.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    for mesh, parameters in by_mesh.items():
        others = [each for each in parameters if mesh is not None or not mark_of(each)]
        if grads := [each.grad for each in others if each.numel() > 0]:
            norms.append(to_whole(nn.utils.get_total_norm(grads, norm_type)))
    total = nn.utils.get_total_norm(norms, norm_type) if len(norms) != 1 else norms[0]

    # Where a look at the norm costs no wait, it often saves a pass that multiplies by one.
    may_look = total.is_cpu and not torch.compiler.is_compiling()
    if not (may_look and total.item() + 1e-6 < max_norm):
        for parameters in by_mesh.values():
            nn.utils.clip_grads_with_norm_(parameters, max_norm, total)
    return total
