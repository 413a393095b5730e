"""Makes optimizers save and load shards as such, and refuses those that cannot train them."""

import functools
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torch_ext import _compat
from torch_ext._dtensors import is_dtensor, splits_of
from torch_ext._shards import gradient, replicas
from torch_ext._shards.coupling import couples_rows
from torch_ext._shards.loading import own_part
from torch_ext._shards.mark import Mark, mark_of
from torch_ext._shards.sparse import as_dense

_accepted: WeakKeyDictionary[Optimizer, list[int]] = WeakKeyDictionary()


@functools.cache
def watch_all_optimizers() -> None:
    """Called once a process has a sharded head."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    # PyTorch has no global hooks for these, and a state is loaded before the first step.
    save, load = Optimizer.state_dict, Optimizer.load_state_dict

    @functools.wraps(save)
    def state_dict(optimizer: Optimizer) -> dict[str, Any]:
        return _describe_shards(optimizer, save(optimizer))

    @functools.wraps(load)
    def load_state_dict(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        load(optimizer, _take_own_parts(optimizer, state_dict))

    for method in state_dict, load_state_dict:
        setattr(Optimizer, method.__name__, _compat.never_compiled(method))


def fit_state(optimizer: Optimizer) -> None:
    """Cuts down to this rank's classes a state that is older than its shard's mark."""
    for shard, _ in _shards_in(optimizer):
        values = optimizer.state.get(shard, {}).values()
        if any(
            is_dtensor(each) != is_dtensor(shard) or len(each) > len(shard)
            for each in values
            if _is_array(each)
        ):
            optimizer.load_state_dict(optimizer.state_dict())


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _shards_in(optimizer: Optimizer) -> Iterator[tuple[Tensor, Mark]]:
    return ((each, mark) for each in _parameters_of(optimizer) if (mark := mark_of(each)))


def _shard_states(optimizer: Optimizer, packed: Any) -> Iterator[tuple[Tensor, Mark, Any]]:
    """Each shard that has state in the state dict `packed`, and that state's key."""
    if not any(_shards_in(optimizer)):
        return
    keys = [key for group in packed["param_groups"] for key in group["params"]]
    parameters = _parameters_of(optimizer)
    if len(keys) == len(parameters):  # or PyTorch has an error of its own
        for key, parameter in zip(keys, parameters, strict=True):
            if (mark := mark_of(parameter)) and key in packed["state"]:
                yield parameter, mark, key


def _is_array(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def is_per_class(shard: Tensor, value: Any) -> bool:
    return _is_array(value) and len(value) == len(shard)


def _describe_shards(optimizer: Optimizer, packed: dict[str, Any]) -> dict[str, Any]:
    from torch_ext._shards.state import state_of

    for shard, mark, key in _shard_states(optimizer, packed):
        packed["state"][key] = {
            name: state_of(mark, as_dense(value)) if is_per_class(shard, value) else value
            for name, value in packed["state"][key].items()
        }
    return packed


def _take_own_parts(optimizer: Optimizer, packed: dict[str, Any]) -> dict[str, Any]:
    for shard, mark, key in list(_shard_states(optimizer, packed)):
        packed = {**packed, "state": dict(packed["state"])}  # the caller's stays as it is
        state = packed["state"][key] = dict(packed["state"][key])
        bare = []
        for name, value in state.items():
            if not _is_array(value):
                continue
            if is_dtensor(value) or len(value) == mark.layout.classes:
                try:
                    part = own_part(mark.layout, shard, value)
                except ValueError as error:
                    raise ValueError(f"DistributedFCSoftmax: {name}: {error}") from None
                # A slice would keep the whole tensor alive.
                state[name] = part if splits_of(value) else part.clone()
            elif is_per_class(shard, value):
                bare.append(value)  # version 0.2.0's files do not say whose it is
            elif (
                value.dim() == shard.dim() and value.shape[1:] == shard.shape[1:] and len(value) > 1
            ):
                raise ValueError(
                    f"DistributedFCSoftmax: expected {name} for all {mark.layout.classes} classes, "
                    f"but got {len(value)}. Save it with te.full_state_dict or te.save_checkpoint"
                )
        if shard.dim() == 2:  # the weight's state is enough to tell
            mark.note_suspect(as_dense(bare[0]) if bare else None)
    return packed


@_compat.never_compiled
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if mark := gradient.latest_mark():
        replicas.check_averaged(mark, optimizer)
    shards = [id(shard) for shard, _ in _shards_in(optimizer)]
    if shards and _accepted.get(optimizer) != shards:
        fit_state(optimizer)
        for group in optimizer.param_groups:
            _check_group(optimizer, group)
        _accepted[optimizer] = shards
    if shards:
        gradient.steps_under_way.add(optimizer)


@_compat.never_compiled
def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    gradient.steps_under_way.discard(optimizer)
    for parameter in _parameters_of(optimizer):
        grad = parameter.grad
        # Master weights carry no mark, but their gradient does.
        mark = grad.mark if isinstance(grad, gradient.ShardGradient) else mark_of(parameter)
        if mark and grad is not None and not is_dtensor(parameter):
            gradient.note_use(grad, mark)
            if not isinstance(grad, gradient.ShardGradient):
                # Stock clipping has seen only this rank's part, if it ran: the backbones tell.
                replicas.note_synced_gradient(mark)
            for value in optimizer.state.get(parameter, {}).values():
                gradient.make_plain(value)  # such as a momentum that began as a clone


def _check_group(optimizer: Optimizer, group: dict[str, Any]) -> None:
    kind = type(optimizer).__name__
    marks = {shard: mark for shard in group["params"] if (mark := mark_of(shard))}
    if hasattr(optimizer, "consolidate_state_dict"):  # it partitions its state over ranks
        partitioned_over = getattr(optimizer, "process_group", dist.group.WORLD)
        if any(mark.overlaps(partitioned_over) for mark in marks.values()):
            raise RuntimeError(
                f"DistributedFCSoftmax: {kind} would overwrite one rank's classes with another's. "
                "The head's state is sharded already: give it an ordinary optimizer of its own"
            )
    plain = [shard for shard in marks if not is_dtensor(shard)]
    batched = group.get("fused") or group.get("foreach", False)
    if batched is None:
        batched = any(shard.is_cuda for shard in marks)
    if batched and plain and any(map(is_dtensor, group["params"])):
        raise RuntimeError(
            f"DistributedFCSoftmax: {kind} cannot step plain shards together with DTensors. "
            "Make the head with group=mesh, or give it a parameter group of its own"
        )
    # DTensor takes a single number, such as a learned scale, for a replica.
    arrays = [each for each in group["params"] if each.requires_grad and each.numel() > 1]
    others = {each.dtype for each in arrays if not is_dtensor(each)}
    if batched and any(is_dtensor(shard) and shard.dtype in others for shard in marks):
        raise RuntimeError(
            f"DistributedFCSoftmax: {kind} cannot step a head on a mesh together with plain "
            "tensors. Give the head a parameter group of its own, or pass group=mesh.get_group()"
        )
    if plain and couples_rows(optimizer, group):
        raise RuntimeError(
            f"DistributedFCSoftmax: {kind} updates a class by statistics of other classes, "
            "of which each rank sees only its own. Give the head to an optimizer that treats "
            "each class by itself, such as SGD or AdamW"
        )
