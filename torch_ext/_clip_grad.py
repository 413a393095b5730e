"""Gradient clipping for models that hold shards."""

import torch
from torch import Tensor, nn

from torch_ext._shards import heads_by_shard, sharded_heads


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

    def norm_of(parameters: list[Tensor]) -> Tensor:
        grads = [p.grad for p in parameters if p.grad is not None and p.numel() > 0]
        return nn.utils.get_total_norm(grads, norm_type)

    owners = heads_by_shard(model)
    total = norm_of([parameter for parameter in model.parameters() if parameter not in owners])
    for head in sharded_heads(model):
        own = norm_of([shard for shard, owner in owners.items() if owner is head])
        own = own.to(head.weight.device, torch.promote_types(head.weight.dtype, torch.float32))
        norms = torch.ops.torch_ext.all_gather(own.view(1), head.group_name)
        total = torch.linalg.vector_norm(torch.cat([norms, total.to(own.device)[None]]), norm_type)
    nn.utils.clip_grads_with_norm_(list(model.parameters()), max_norm, total)
    return total
