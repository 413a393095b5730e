"""Marks a head's parameters as shards, and puts on them the hooks that follow from it."""

import importlib
from weakref import WeakSet

import torch
from torch import Tensor, nn

from torch_ext import _groups
from torch_ext._agreement import Layout
from torch_ext._shards import copies, gradient, optimizers, replicas
from torch_ext._shards.mark import Head, Mark, layout_of, mark_of, sharded_heads

live_marks: WeakSet[Mark] = WeakSet()


def mark_shards(weight: Tensor, bias: Tensor | None, record: Tensor, layout: Layout) -> Mark:
    """Does nothing twice, so it may be called whenever the parameters could be new ones."""
    mark = mark_of(weight) or mark_of(bias)
    if mark is None:
        # torch.load(weights_only=True) takes a file of shards only after this import.
        importlib.import_module("torch_ext._shards.state")
        optimizers.watch_all_optimizers()
        copies.watch_all_savers()
        mark = Mark(layout, record, weight.size(1))
        live_marks.add(mark)
        replicas.announce(mark)
    mark.layout, mark.record = layout, record
    copies.remember(weight, mark)
    for shard in weight, bias:
        if shard is not None and mark_of(shard) is not mark:
            shard._shard_mark = mark  # type: ignore[attr-defined]
            if shard.is_leaf and shard.is_floating_point():
                gradient.watch_gradient(shard, mark)
    return mark


def mark_head(head: Head) -> Mark:
    mark = mark_shards(head.weight, head.bias, head.shard, layout_of(head))
    if (counts := getattr(head, "class_counts", None)) is not None:
        counts._shard_mark = mark
    return mark


def mark_heads(model: nn.Module) -> None:
    """Marks those that came from a TorchScript file too, which have not run yet."""
    for head in sharded_heads(model):
        counts = getattr(head, "class_counts", None)
        if mark_of(head.weight) is None or (counts is not None and mark_of(counts) is None):
            mark_head(head)


@torch.library.impl("torch_ext::_mark_shards", "CompositeImplicitAutograd")
def _mark_loaded_shards(
    weight: Tensor,
    bias: Tensor | None,
    record: Tensor,
    group: str,
    num_classes: int,
    static_rows: bool,
) -> None:
    members = _groups.process_group(group)
    # Clipping, the only user of this layout, passes no rows. The bound keeps it from waiting.
    bound = 1 if static_rows else None
    layout = Layout(group, members.rank(), members.size(), num_classes, False, bound)
    mark_shards(weight, bias, record, layout)
