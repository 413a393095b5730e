"""Makes optimizers save and load shards as such, and refuses those that cannot train them."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torch_ext import _compat
from torch_ext._dtensors import is_dtensor, splits_of
from torch_ext._shards import gradient, replicas
from torch_ext._shards.loading import own_part
from torch_ext._shards.mark import Mark, mark_of

_watched: WeakSet[Optimizer] = WeakSet()
_accepted: WeakKeyDictionary[Optimizer, list[int]] = WeakKeyDictionary()


@functools.cache
def watch_all_optimizers() -> None:
    """Called once a process has a sharded head."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    # A state is loaded before the first step, and PyTorch has no global hook that comes as early.
    add_param_group = Optimizer.add_param_group

    @functools.wraps(add_param_group)
    def add_and_watch(optimizer: Optimizer, param_group: dict[str, Any]) -> None:
        add_param_group(optimizer, param_group)
        watch(optimizer)

    Optimizer.add_param_group = add_and_watch  # type: ignore[method-assign, assignment]


def watch(optimizer: Optimizer) -> None:
    if _compat.takes_hooks(optimizer) and optimizer not in _watched and any(_shards_in(optimizer)):
        _watched.add(optimizer)
        optimizer.register_state_dict_post_hook(_describe_shards, prepend=True)
        optimizer.register_load_state_dict_pre_hook(_take_own_parts)


def adopt(optimizer: Optimizer) -> None:
    """Watches an optimizer that is older than its shards, and cuts its state down to them."""
    if optimizer not in _watched and any(_shards_in(optimizer)):
        state = optimizer.state_dict()
        watch(optimizer)
        optimizer.load_state_dict(state)


def _shards_in(optimizer: Optimizer) -> Iterator[tuple[Tensor, Mark]]:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if mark := mark_of(parameter):
                yield parameter, mark


def _shard_states(optimizer: Optimizer, packed: Any) -> Iterator[tuple[Tensor, Mark, Any]]:
    """Each shard that has state in the state dict `packed`, and that state's key."""
    keys = [key for group in packed["param_groups"] for key in group["params"]]
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if len(keys) == len(parameters):  # or PyTorch has an error of its own
        for key, parameter in zip(keys, parameters, strict=True):
            if (mark := mark_of(parameter)) and key in packed["state"]:
                yield parameter, mark, key


def _is_array(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def is_per_class(shard: Tensor, value: Any) -> bool:
    return _is_array(value) and len(value) == len(shard)


def _describe_shards(optimizer: Optimizer, packed: dict[str, Any]) -> None:
    from torch_ext._shards.state import state_of

    for shard, mark, key in _shard_states(optimizer, packed):
        packed["state"][key] = {
            name: state_of(mark, value) if is_per_class(shard, value) else value
            for name, value in packed["state"][key].items()
        }


def _take_own_parts(optimizer: Optimizer, packed: dict[str, Any]) -> None:
    packed["state"] = dict(packed["state"])
    for shard, mark, key in _shard_states(optimizer, packed):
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
        if shard.dim() == 2:
            mark.note_suspect(bare[0] if bare else None)


@_compat.never_compiled
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if mark := gradient.latest_mark():
        replicas.check_averaged(mark, optimizer)
    shards = [id(shard) for shard, _ in _shards_in(optimizer)]
    if shards and _accepted.get(optimizer) != shards:
        watch(optimizer)  # a copy has lost its hooks
        for group in optimizer.param_groups:
            _check_group(optimizer, group)
        _accepted[optimizer] = shards


@_compat.never_compiled
def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for shard, mark in _shards_in(optimizer):
        if shard.grad is not None and not is_dtensor(shard):
            gradient.note_use(shard.grad, mark)
            for value in optimizer.state.get(shard, {}).values():
                gradient.make_plain(value)  # such as a momentum that began as a clone


def _check_group(optimizer: Optimizer, group: dict[str, Any]) -> None:
    kind = type(optimizer).__name__
    for shard in group["params"]:
        if (mark := mark_of(shard)) is None:
            continue
        partitions = hasattr(optimizer, "consolidate_state_dict")
        if partitions and mark.overlaps(getattr(optimizer, "process_group", dist.group.WORLD)):
            raise RuntimeError(
                f"DistributedFCSoftmax: {kind} would overwrite one rank's classes with another's. "
                "The head's state is sharded already: give it an ordinary optimizer of its own"
            )
        if is_dtensor(shard):
            continue
        batched = group.get("fused") or group.get("foreach", False)
        if (batched or (batched is None and shard.is_cuda)) and any(
            map(is_dtensor, group["params"])
        ):
            raise RuntimeError(
                f"DistributedFCSoftmax: {kind} cannot step plain shards together with DTensors. "
                "Make the head with group=mesh, or give it a parameter group of its own"
            )
        if _couples_rows(optimizer, group):
            raise RuntimeError(
                f"DistributedFCSoftmax: {kind} updates a class by statistics of other classes, "
                "of which each rank sees only its own. Give the head to an optimizer that treats "
                "each class by itself, such as SGD or AdamW"
            )


def _couples_rows(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Tries the optimizer on two small matrices that have only their first rows in common."""
    if any(isinstance(value, Optimizer) for value in vars(optimizer).values()):
        return False  # the one that it wraps is tried by itself

    def first_row(factor: float) -> Tensor:
        torch.default_generator.manual_seed(0)
        values = torch.randn(3, 8, 8, dtype=torch.float32, device="cpu")
        values[:, 1:] *= factor
        matrix = nn.Parameter(values[0])
        trial = object.__new__(type(optimizer))
        options = {**group, "params": [matrix]} | ({"lr": 0.01} if group.get("lr") == 0 else {})
        vars(trial).update(vars(optimizer), state=defaultdict(dict), param_groups=[options])
        start = matrix[0].detach().clone()
        for matrix.grad in values[1:]:
            _compat.step_without_hooks(trial, lambda: torch.tensor(1.0))
        return matrix[0].detach() - start

    try:
        with torch.random.fork_rng(devices=[]):
            return not torch.allclose(first_row(1), first_row(7), rtol=1e-3, atol=0, equal_nan=True)
    except Exception:  # it needs a GPU, or state from its constructor, so there is no telling
        return False
