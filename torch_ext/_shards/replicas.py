"""Finds heads of which several groups of ranks hold copies, and that nothing keeps in step."""

import gc
from weakref import WeakKeyDictionary, WeakSet

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from torch_ext import _groups
from torch_ext._dtensors import is_dtensor
from torch_ext._shards.mark import Mark

live_wrappers: WeakSet[DistributedDataParallel] = WeakSet()
_checked: WeakKeyDictionary[Mark, WeakSet[Optimizer]] = WeakKeyDictionary()


def synced_parameters(wrapper: DistributedDataParallel, model: nn.Module) -> dict[Tensor, None]:
    """An ordered set of those that `wrapper` does not ignore under every one of their names."""
    named = model.named_parameters(remove_duplicate=False)
    return {each: None for name, each in named if name not in wrapper.parameters_to_ignore}


def is_beside_ddp(mark: Mark) -> bool:
    """The same on all ranks, though each collects a dropped wrapper at a time of its own."""
    if live_wrappers and not mark.met_ddp:
        gc.collect()
        mark.met_ddp = bool(live_wrappers)
    return mark.met_ddp


def _key(mark: Mark, rank: int) -> str:
    return f"torch_ext/head/{mark.layout.classes}/{mark.layout.ranks}/{rank}"


def announce(mark: Mark) -> None:
    """Tells the ranks outside the head's group that this one has such a head."""
    if dist.is_initialized() and mark.layout.ranks < dist.get_world_size():
        _groups.default_group().get_group_store().set(_key(mark, dist.get_rank()), "")


def check_averaged(mark: Mark, optimizer: Optimizer) -> None:
    """Raises if `optimizer` trains a model together with ranks that have their own such head."""
    if mark.averaged or not dist.is_initialized() or mark.layout.ranks == dist.get_world_size():
        return
    checked = _checked.setdefault(mark, WeakSet())
    if optimizer in checked:
        return
    store = _groups.default_group().get_group_store()
    outsiders = sorted(_partners(optimizer).difference(mark.ranks()))
    if twins := [rank for rank in outsiders if store.check([_key(mark, rank)])]:
        raise RuntimeError(
            f"DistributedFCSoftmax: the ranks {twins} train the same model with a head of their "
            "own, but nothing averages the heads' gradients. Make the head with group=mesh and "
            "leave it in fully_shard, or put it into a DDP over the ranks that hold the same "
            "classes, or spread one head over all ranks"
        )
    checked.add(optimizer)


def note_synced_gradient(mark: Mark) -> None:
    """Has the ranks compare the norm of a gradient that DDP has made the same on all of them."""
    if not is_beside_ddp(mark):
        return
    for wrapper in live_wrappers:
        if set(mark.ranks()) <= set(dist.get_process_group_ranks(wrapper.process_group)):
            grads = [each.grad for each in synced_parameters(wrapper, wrapper.module)]
            for grad in [each for each in grads if each is not None and not each.is_sparse][:1]:
                mark.note_gradient_scale(grad.norm())


def _partners(optimizer: Optimizer) -> set[int]:
    """The ranks with which DDP or DTensor shares some of the optimizer's parameters."""
    parameters = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    meshes = {parameter.device_mesh for parameter in parameters if is_dtensor(parameter)}
    ranks = {rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()}
    for wrapper in live_wrappers:
        if parameters.intersection(synced_parameters(wrapper, wrapper.module)):
            ranks.update(dist.get_process_group_ranks(wrapper.process_group))
    return ranks
