"""Keeps DistributedDataParallel, and modules that would share a shard, from mixing classes."""

from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from torch_ext import _compat, _groups
from torch_ext._shards.mark import Head, is_head, mark_of, sharded_heads
from torch_ext._shards.marking import mark_heads
from torch_ext._shards.replicas import live_wrappers, synced_parameters

# Those made before there was a process group, each of which holds all classes.
early_heads: WeakSet[Head] = WeakSet()


def exclude_from_ddp(model: nn.Module) -> None:
    """Makes a DistributedDataParallel around `model` leave the shards of its heads alone.

    Call it just before wrapping, on the module that will be wrapped. It is not for a DDP over ranks
    that hold the same shard, which has to average that shard's gradients.
    """
    if isinstance(model, DistributedDataParallel):
        raise TypeError("exclude_from_ddp: expected the model before it is wrapped, but got a DDP")
    own = {each for head in sharded_heads(model) for each in (head.weight, head.bias, head.shard)}
    named = (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    )
    _compat.ignore_in_ddp(model, (name for name, tensor in named if tensor in own))


def needs_ddp(model: nn.Module) -> bool:
    """Whether `model` trains anything but shards. If not, DDP refuses it."""
    return any(each.requires_grad and not mark_of(each) for each in model.parameters())


def refuse_join() -> None:
    for wrapper in live_wrappers:
        if _compat.shadows_finished_ranks(wrapper):
            raise RuntimeError(
                "DistributedFCSoftmax: under ddp.join(), a rank that has run out of batches would "
                "leave the others waiting for its classes. Drop join(), and have that rank go on "
                "with empty batches until all are done"
            )


def _on_new_submodule(wrapper: nn.Module, name: str, model: nn.Module | None) -> None:
    """Runs as a wrapper takes its module. A DDP has not compared or broadcast anything by then."""
    if name == _compat.FSDP1_MODULE and model is not None:
        for head in early_heads.intersection(model.modules()):
            head._is_averaged = True
    if name != "module" or model is None or not isinstance(wrapper, DistributedDataParallel):
        return
    mark_heads(model)
    synced = synced_parameters(wrapper, model)
    for mark, shard in {mark_of(each): each for each in synced}.items():
        if mark is None:
            continue
        own = torch.tensor([[mark.layout.rank, mark.layout.ranks]], device=shard.device)
        places = torch.ops.torch_ext.all_gather(own, _groups.group_name(wrapper.process_group))
        if not places.eq(own).all():
            raise RuntimeError(
                "DistributedFCSoftmax: DistributedDataParallel would mix the different shards "
                f"{places[:, 0].tolist()} of a head. Call te.exclude_from_ddp(model) before "
                "wrapping the model, or wrap only the backbone. replicate() takes "
                "ignored_modules=[head]. With Lightning's Trainer use torch_ext.lightning."
                "ShardedHeadStrategy, and with Accelerate torch_ext.accelerate.prepare"
            )
        mark.averaged = True
    for head in early_heads:
        head._is_averaged |= all(parameter in synced for parameter in head.parameters())
    _admit_sparse_gradients(wrapper, model)
    live_wrappers.add(wrapper)


def _admit_sparse_gradients(wrapper: DistributedDataParallel, model: nn.Module) -> None:
    heads: list[Head] = list(filter(is_head, model.modules()))
    sparse = {
        shard: None
        for head in heads
        if getattr(head, "sparse", False)
        for shard in (head.weight, head.bias)
        if shard is not None
    }
    if not sparse:
        return
    trained = [each for each in synced_parameters(wrapper, model) if each.requires_grad]
    if wrapper.process_group.size() == 1 and any(each not in sparse for each in trained):
        # There is nothing to average, and NCCL would refuse a sparse tensor.
        named = model.named_parameters(remove_duplicate=False)
        names = (name for name, each in named if each in sparse)
        wrapper.parameters_to_ignore.update(_compat.names_in_ddp(names))
    else:
        _compat.expect_sparse_in_ddp(wrapper, list(sparse))


def _on_new_parameter(module: nn.Module, name: str, parameter: Tensor) -> None:
    stock = nn.Embedding.forward, nn.EmbeddingBag.forward, nn.Linear.forward
    if mark_of(parameter) and type(module).forward in stock:
        raise TypeError(
            f"DistributedFCSoftmax: {type(module).__name__} would take one rank's classes "
            "for all of them. For tied embeddings, call head.embed(ids)"
        )


nn.modules.module.register_module_module_registration_hook(_on_new_submodule)
nn.modules.module.register_module_parameter_registration_hook(_on_new_parameter)
