"""Makes a copy of a head with another number of classes, whose shards therefore start elsewhere."""

import copy
import operator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from torch_ext import _groups
from torch_ext._agreement import Layout, agree, class_range, size_mistake
from torch_ext._compat import local_part
from torch_ext._cosine import COSINE_OPTIONS
from torch_ext._shards.mark import SHARDS, Head, layout_of


def resize(old: Head, num_classes: int) -> Head:
    before, weight = layout_of(old), local_part(old.weight).detach()
    mistake = _mistake(old, num_classes)
    classes = 0 if mistake else operator.index(num_classes)
    present = before._replace(ranks=1) if weight.is_meta else before
    agree("resized", present, weight, old.shard, 0, classes, mistake)

    shards = {name: each for name in SHARDS if (each := getattr(old, name)) is not None}
    new = object.__new__(type(old))
    replaced: dict[int, Any] = {id(old): new}
    replaced |= {id(each): None for each in (*shards.values(), old.class_counts)}
    # deepcopy refuses a scale or a margin that was computed from a Parameter.
    options = (getattr(old, name) for name in COSINE_OPTIONS)
    computed = [each for each in options if isinstance(each, Tensor) and not each.is_leaf]
    replaced |= {id(each): each.clone() for each in computed}
    vars(new).update(copy.deepcopy(old.__getstate__(), replaced))
    new.num_classes, new._is_averaged = classes, False
    new._join(old.group_name)
    mesh = old.weight.device_mesh if old._on_mesh else None
    for name, shard in shards.items():
        empty = new._empty_shard(list(shard.shape[1:]), mesh, shard.device, shard.dtype)
        new.register_parameter(name, empty.requires_grad_(shard.requires_grad))
    # Under the seed that drew the old head, its streams would repeat other classes' vectors.
    new._draw([getattr(new, name) for name in shards], stream=classes)
    if old.class_counts is not None:
        shards["class_counts"] = old.class_counts
        new.class_counts = old.class_counts.new_zeros(new.class_end - new.class_start, 2)
    if old.class_weight is not None:
        new.class_weight = F.pad(old.class_weight, [0, classes - old.num_classes], value=1)
    if not weight.is_meta:
        for name, shard in shards.items():
            _copy_common_classes(shard, before, getattr(new, name), layout_of(new))
    new._follow_parameters()
    return new


def _mistake(head: Head, num_classes: int) -> str:
    try:
        is_valid = operator.index(num_classes) > 0
    except TypeError:
        is_valid = False
    if not is_valid:
        return f"expected num_classes to be a positive integer, but got {num_classes!r}"
    if not all(name in head._parameters for name in SHARDS) or head._is_under_fsdp(head.weight):
        return "resize the head before fully_shard, FSDP1, pruning or a parametrization"
    return size_mistake(layout_of(head), local_part(head.weight))


@torch.no_grad()
def _copy_common_classes(source: Tensor, before: Layout, target: Tensor, after: Layout) -> None:
    """Each rank sends straight from its old shard, and receives into its new one."""
    sent, received = _overlaps(before, after), _overlaps(after, before)
    source, target = local_part(source)[: sum(sent)], local_part(target)[: sum(received)]
    if before.ranks == 1:
        target.copy_(source)
        return
    group = _groups.process_group(before.group)
    device = _groups.device_for(group, source.device)
    arrivals = target.to(device)
    dist.all_to_all_single(arrivals, source.to(device).contiguous(), received, sent, group)
    target.copy_(arrivals)


def _overlaps(own: Layout, other: Layout) -> list[int]:
    """How many of this rank's classes each rank has in the other layout."""
    start, end = class_range(own)
    ranges = (class_range(other._replace(rank=rank)) for rank in range(other.ranks))
    return [max(0, min(end, last) - max(start, first)) for first, last in ranges]
