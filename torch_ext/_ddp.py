"""Keeps DistributedDataParallel from mixing different shards."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torch_ext import _groups
from torch_ext._shards import Head, sharded_heads


def exclude_from_ddp(model: nn.Module) -> None:
    """Makes a DistributedDataParallel around `model` leave the shards of its heads alone.

    Call it just before wrapping, on the module that will be wrapped. It is not for a DDP over ranks
    that hold the same shard, which has to average that shard's gradients.
    """
    if isinstance(model, DistributedDataParallel):
        raise TypeError("exclude_from_ddp: expected the model before it is wrapped, but got a DDP")
    names = set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
    for head in sharded_heads(model):
        names |= _names_in(model, head)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, sorted(names))


def _names_in(model: nn.Module, head: Head) -> set[str]:
    """Every name that `model` has for the head's shards, and for its record of them."""
    own = {*head.parameters(), head.shard}
    named = (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    )
    names = {name for name, tensor in named if tensor in own}
    # In some places DDP writes the root's own tensors with a leading dot.
    return names | {f".{name}" for name in names if "." not in name}


def _refuse_mixed_shards(wrapper: nn.Module, name: str, model: nn.Module | None) -> None:
    """Runs as a DDP takes its module, which is before it compares or broadcasts anything."""
    if name != "module" or model is None or not isinstance(wrapper, DistributedDataParallel):
        return
    for head in sharded_heads(model):
        if all(
            key in wrapper.parameters_to_ignore for key in _names_in(model, head) if key[0] != "."
        ):
            continue
        own = torch.tensor([[head.rank, head.group_size]], device=head.weight.device)
        places = torch.ops.torch_ext.all_gather(own, _groups.group_name(wrapper.process_group))
        if not places.eq(own).all():
            raise RuntimeError(
                "DistributedFCSoftmax: DistributedDataParallel would mix the different shards "
                f"{places[:, 0].tolist()} of a head. Call te.exclude_from_ddp(model) before "
                "wrapping the model, or wrap only the backbone"
            )


nn.modules.module.register_module_module_registration_hook(_refuse_mixed_shards)
