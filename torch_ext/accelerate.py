"""Trains sharded heads with Accelerate: `prepare(accelerator, model, optimizer, ...)`."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from accelerate import Accelerator, DistributedType
from torch import nn
from torch.optim import Optimizer

from torch_ext._regroup import shard_early_heads
from torch_ext._shards import optimizers
from torch_ext._shards.gather import gather
from torch_ext._shards.mark import sharded_heads
from torch_ext._shards.wrappers import exclude_from_ddp, needs_ddp

__all__ = ["prepare"]

_SHARD_BY_THEMSELVES = DistributedType.FSDP, DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM


def prepare(
    accelerator: Accelerator, *args: Any, device_placement: Sequence[bool | None] | None = None
) -> Any:
    """`accelerator.prepare`, for models that hold a DistributedFCSoftmax.

    It shards a head that was made before the Accelerator, and keeps the shards out of DDP. From
    then on the accelerator's `save_state`, `save_model` and `get_state_dict`, which all ranks
    call, give the writing process whole tensors. These load on any number of ranks.
    """
    if accelerator.distributed_type in _SHARD_BY_THEMSELVES:
        raise ValueError(
            "DistributedFCSoftmax: torch_ext.accelerate.prepare is for data parallelism by DDP, "
            f"but got {accelerator.distributed_type.value}. For FSDP2, make the head with "
            "group=mesh, and call fully_shard yourself"
        )
    models = [each for each in args if isinstance(each, nn.Module)]
    for model in models:
        shard_early_heads(model)
    for optimizer in (each for each in args if isinstance(each, Optimizer)):
        optimizers.fit_state(optimizer)
    prepared = list(args)
    for place, placement in enumerate(device_placement or [None] * len(args)):
        if isinstance(model := args[place], nn.Module):
            holds_shards = bool(sharded_heads(model))
            if holds_shards and not getattr(model, "_is_accelerate_prepared", False):
                exclude_from_ddp(model)
            without_ddp = holds_shards and not needs_ddp(model)
            prepared[place] = accelerator.prepare_model(model, placement, without_ddp)
    if "get_state_dict" not in vars(accelerator):
        _save_whole_tensors(accelerator)
    return accelerator.prepare(*prepared, device_placement=device_placement)


@dataclass
class _Saved:
    """Stands in for an optimizer, or a registered object, while its state is written."""

    state: Any

    def state_dict(self) -> Any:
        return self.state


def _save_whole_tensors(accelerator: Accelerator) -> None:
    def whole(state: Any) -> Any:
        on_each_node = accelerator.project_configuration.save_on_each_node
        writes = accelerator.is_local_main_process if on_each_node else accelerator.is_main_process
        return gather(state, writes)

    get_state_dict, save_state = accelerator.get_state_dict, accelerator.save_state

    @functools.wraps(get_state_dict)
    def get_whole_state_dict(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        state = get_state_dict(model, *args, **kwargs)
        return whole(state) if sharded_heads(model) else state

    @functools.wraps(save_state)
    def save_whole_state(*args: Any, **kwargs: Any) -> Any:
        lists = {name: getattr(accelerator, name) for name in ("_optimizers", "_custom_objects")}
        for name, owners in lists.items():
            setattr(accelerator, name, [_Saved(whole(each.state_dict())) for each in owners])
        try:
            return save_state(*args, **kwargs)
        finally:
            vars(accelerator).update(lists)

    vars(accelerator).update(get_state_dict=get_whole_state_dict, save_state=save_whole_state)
