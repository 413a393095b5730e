"""Finds a model's shards, and describes them to PyTorch as DTensors."""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torch_ext import _groups

# A DistributedFCSoftmax, or a scripted one, which keeps its attributes but not its class.
Head = Any


def sharded_heads(model: nn.Module) -> list[Head]:
    """The heads in `model` whose classes lie on more than one rank."""
    return [
        module
        for module in model.modules()
        if hasattr(module, "class_start") and getattr(module, "group_size", 1) > 1
    ]


def heads_by_shard(model: nn.Module) -> dict[Tensor, Head]:
    return {shard: head for head in sharded_heads(model) for shard in head.parameters()}


def whole_shape(head: Head, shard: Tensor) -> torch.Size:
    return torch.Size([head.num_classes, *shard.shape[1:]])


def is_dtensor(value: object) -> bool:
    # Importing DTensor is slow, and there can be none before somebody has.
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def as_dtensor(head: Head, shard: Tensor) -> Any:
    """The whole tensor of which `shard` holds this rank's classes. They share memory."""
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    group = _groups.process_group(head.group_name)
    if (group.rank(), group.size()) != (head.rank, head.group_size):
        raise ValueError(
            f"expected the head to hold shard {group.rank()} of {group.size()}, but it holds "
            f"another rank's shard, {head.rank} of {head.group_size}"
        )
    ranks = torch.tensor(dist.get_process_group_ranks(group), dtype=torch.int32, device="cpu")
    with torch.device("cpu"):
        mesh = DeviceMesh.from_group(group, "cpu" if shard.is_meta else shard.device.type, ranks)
    # Left to itself, DTensor would take all shards to be as large as this one.
    whole = torch.empty(whole_shape(head, shard), device="meta")
    return DTensor.from_local(
        shard.detach(), mesh, [Shard(0)], shape=whole.shape, stride=whole.stride()
    )


def own_part(head: Head, shard: Tensor, value: Any) -> Tensor:
    """What a state dict's `value` holds for `shard`. Other classes are a ValueError."""
    if value is shard:
        return shard
    whole = whole_shape(head, shard)
    advice = "te.save_checkpoint(path, model) saves all shards, for any number of ranks"
    if value.shape != whole:
        raise ValueError(
            f"expected the whole layer's shape, {list(whole)}, but got {list(value.shape)}. "
            f"A bare shard could be any rank's; {advice}"
        )
    if is_dtensor(value):
        mesh = value.device_mesh
        # A mesh remembers, even through a file, the place of the rank that made it.
        splits = [
            (placement, mesh.get_coordinate()[axis], mesh.size(axis))
            for axis, placement in enumerate(value.placements)
            if mesh.size(axis) > 1 and not placement.is_replicate()
        ]
        value = value.to_local()
        if splits:
            placement, index, count = splits[0]
            if len(splits) > 1 or not placement.is_shard(0):
                raise ValueError(f"expected a DTensor that is split by class, but got {placement}")
            if (index, count) != (head.rank, head.group_size):
                raise ValueError(
                    f"expected shard {head.rank} of {head.group_size}, but got another rank's "
                    f"shard, {index} of {count}; {advice}"
                )
            return value
    return value[head.class_start : head.class_end]
