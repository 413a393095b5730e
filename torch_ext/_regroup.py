"""Moves a head between one process and all ranks, for frameworks that start the job themselves."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist
from torch import Tensor, nn

from torch_ext import _groups
from torch_ext._head_layer import ShardedLayer
from torch_ext._shards.gather import gather
from torch_ext._shards.mark import SHARDS


def shard_early_heads(model: nn.Module) -> None:
    """Shards those that were made before there was a process group. All ranks call it together.

    As under DDP, rank 0's values win. The Parameters stay the objects that optimizers hold.
    """
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return
    for head in model.modules():
        if not (isinstance(head, ShardedLayer) and head._is_early):
            continue
        _check_can_shard(model, head)
        head._join(_groups.group_name(None))
        head._is_early = False
        for shard in head.weight, head.bias:
            if shard is not None:
                shard.grad, shard.data = None, _rank_zeros_part(head, shard.detach())
        if head.class_counts is not None:
            head.class_counts = _rank_zeros_part(head, head.class_counts)
        head._follow_parameters()


def _check_can_shard(model: nn.Module, head: ShardedLayer) -> None:
    if not all(name in head._parameters for name in SHARDS):
        raise TypeError(
            "DistributedFCSoftmax: a parametrized weight cannot be sharded. In place of "
            "weight_norm use cosine_scale, and put a low-rank factor into the backbone"
        )
    for path, module in model.named_modules():
        if module is not head and any(each is head.weight for each in module._parameters.values()):
            raise TypeError(
                f"DistributedFCSoftmax: {path or 'the model'} shares the head's weight, and would "
                "take one rank's classes for all of them. For tied embeddings, call head.embed(ids)"
            )


def _rank_zeros_part(head: ShardedLayer, whole: Tensor) -> Tensor:
    own = whole[head.class_start : head.class_end].clone()
    if not whole.is_meta:
        device = _groups.device_for(_groups.process_group(head.group_name), whole.device)
        for rank, part in enumerate(whole.split(head.shard_size)):
            part = part.to(device).contiguous()
            dist.broadcast(part, 0)
            if rank == head.rank:
                own.copy_(part)
    return own


@contextmanager
def made_whole(model: nn.Module) -> Iterator[None]:
    """Gives every rank all classes for a while, so that each can make calls by itself."""
    heads = [each for each in model.modules() if isinstance(each, ShardedLayer)]
    before = {head: dict(vars(head)) for head in heads if head.group_size > 1}
    try:
        for head in before:
            state, device = gather(head.state_dict(), keep=True), head.weight.device
            head._join("")
            head.class_counts = head.counted_steps = None
            head._parameters = head._parameters | {
                name: nn.Parameter(state[name].to(device), requires_grad=False)
                for name in SHARDS
                if name in state
            }
            head._follow_parameters()
        yield
    finally:
        for head, attributes in before.items():
            vars(head).update(attributes)
