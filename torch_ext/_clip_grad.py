"""Gradient clipping for models that hold shards."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from torch_ext._shards import Head, sharded_heads


def _heads_and_parameters(model: nn.Module) -> tuple[list[Head], dict[int, Tensor]]:
    """The sharded heads, and all parameters by their ids.

    One walk finds both. With small layers, `model.parameters()` takes as long as the arithmetic.
    """
    heads: dict[Head, None] = {}
    parameters: dict[int, Tensor] = {}
    for module in model.modules():
        if "shard" in module._buffers:
            heads.update(dict.fromkeys(sharded_heads(module)))
        for parameter in module._parameters.values():
            if parameter is not None:
                parameters[id(parameter)] = parameter
    return list(heads), parameters


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """As `nn.utils.clip_grad_norm_` in one process that holds all shards. Returns the norm.

    All ranks call it together. Parameters outside the heads count once, so their gradients must be
    the same on all ranks, as they are after DDP.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"clip_grad_norm_: expected model to be a module, but got {type(model).__name__}"
        )
    norm_type = float(norm_type)
    if not norm_type > 0:
        raise ValueError(f"clip_grad_norm_: expected a positive norm_type, but got {norm_type}")

    def norm_of(parameters: Iterable[Tensor]) -> Tensor:
        grads = [grad for p in parameters if (grad := p.grad) is not None and grad.numel() > 0]
        return nn.utils.get_total_norm(grads, norm_type)

    heads, parameters = _heads_and_parameters(model)
    owners = {id(shard): head for head in heads for shard in head.parameters()}
    total = norm_of(parameter for key, parameter in parameters.items() if key not in owners)
    for head in heads:
        own = norm_of(parameters[key] for key, owner in owners.items() if owner is head)
        own = own.to(head.weight.device, torch.promote_types(head.weight.dtype, torch.float32))
        norms = torch.ops.torch_ext.all_gather(own.view(1), head.group_name)
        total = torch.linalg.vector_norm(torch.cat([norms, total.to(own.device)[None]]), norm_type)

    # Where a look at the norm costs no wait, it often saves a pass that multiplies by one.
    may_look = type(total) is Tensor and total.is_cpu and not torch.compiler.is_compiling()
    if not (may_look and total.item() + 1e-6 < max_norm):
        nn.utils.clip_grads_with_norm_(parameters.values(), max_norm, total)
    return total
