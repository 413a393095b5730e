"""Whole tensors from shards."""

import copy
import json
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from torch_ext import _compat, _groups
from torch_ext._agreement import class_range
from torch_ext._dtensors import is_dtensor, splits_of
from torch_ext._shards.mark import fingerprint, mark_of
from torch_ext._shards.marking import live_marks, mark_heads
from torch_ext._shards.meeting import meet_to_gather

# What a rank receives at a time, so that no device has to hold a whole layer.
_PIECE_BYTES = 64 << 20


def full_state_dict(
    model: nn.Module, optimizer: Optimizer | None = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The state dicts that `model` and `optimizer` would have in one process.

    All ranks call it together. Rank 0 gets plain, whole copies on the CPU, and the others get
    empty dicts. `load_state_dict` takes them on any number of ranks.
    """
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"full_state_dict: expected one Optimizer or None, but got {type(optimizer).__name__}"
        )
    states: tuple[Any, Any] = model_state(model), {}
    if optimizer is not None:
        states = states[0], optimizer.state_dict()
    keep = not dist.is_initialized() or dist.get_rank() == 0
    whole = gather(states, keep, copies=True)
    return whole if keep else ({}, {})


def model_state(model: nn.Module) -> dict[str, Any]:
    """`model.state_dict()`, with DTensors also for shards that a traced or loaded module holds."""
    mark_heads(model)
    state = model.state_dict(keep_vars=True)
    for key, value in state.items():
        if mark := mark_of(value):
            from torch_ext._shards.state import state_of

            state[key] = state_of(mark, value)
        elif isinstance(value, Tensor):
            state[key] = value.detach()
    return state


def gather(tree: Any, keep: bool, copies: bool = False) -> Any:
    """`tree` with whole CPU tensors for its DTensors if `keep`, or else as it is.

    All ranks call it together. With `copies`, the other tensors are copied to the CPU too.
    """
    if dist.is_initialized():
        _check_all_came(tree)

    def convert(_: str, tensor: Tensor) -> Tensor:
        if is_dtensor(tensor):
            whole = _gather_tensor(tensor, keep)
            return tensor if whole is None else whole
        return _copy_to_cpu(tensor) if keep and copies else tensor

    with torch.no_grad():
        return _map_tensors(convert, tree)


def _copy_to_cpu(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided:
        return tensor.to("cpu", copy=True)
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)


def _map_tensors(function: Callable[[str, Tensor], Tensor], tree: Any, path: str = "") -> Any:
    if isinstance(tree, Tensor):
        return function(path, tree)
    if isinstance(tree, dict):
        tree = copy.copy(tree)  # with the modules' versions, which are an attribute
        for key, value in tree.items():
            tree[key] = _map_tensors(function, value, f"{path}/{key}")
    elif type(tree) in (list, tuple):
        tree = type(tree)(
            _map_tensors(function, each, f"{path}/{place}") for place, each in enumerate(tree)
        )
    return tree


def _check_all_came(tree: Any) -> None:
    sharded: list[str] = []
    shard_like: dict[str, int] = {}
    shapes = {(len(range(*class_range(mark.layout))), mark.features) for mark in live_marks}

    def note(path: str, tensor: Tensor) -> Tensor:
        if is_dtensor(tensor):
            sharded.append(path)
        elif tensor.shape in shapes and tensor.layout == torch.strided and not tensor.is_meta:
            shard_like[path] = int(fingerprint(tensor))
        return tensor

    _map_tensors(note, tree)
    meet_to_gather(list(range(dist.get_world_size())), json.dumps([sharded, shard_like]), _judge)


def _judge(notes: list[str]) -> str:
    sharded, shard_like = zip(*map(json.loads, notes), strict=True)
    if any(paths != sharded[0] for paths in sharded):
        return (
            "the ranks hold different sharded tensors, so no rank can gather them all. Use "
            "te.save_checkpoint"
        )
    for path, own in shard_like[0].items():
        if any(others.get(path, own) != own for others in shard_like):
            return (
                f"{path} is a bare copy of each rank's classes, of which only rank 0's would be "
                "saved. Keep a moving average in a copy of the model, as AveragedModel does"
            )
    return ""


def _gather_tensor(tensor: Any, keep: bool) -> Tensor | None:
    splits = splits_of(tensor)
    if tensor.device_mesh.ndim > 1 or not splits or splits[0][0] != "S(0)":
        whole = _compat.as_stock_dtensor(tensor).full_tensor()
        return _copy_to_cpu(whole) if keep else None

    group, local = tensor.device_mesh.get_group(), _compat.local_part(tensor)
    name, ranks, device = (
        _groups.group_name(group),
        group.size(),
        _groups.device_for(group, local.device),
    )
    result = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu") if keep else None
    shard_size = -(-len(tensor) // ranks)
    step = max(1, _PIECE_BYTES // max(1, ranks * tensor.shape[1:].numel() * local.element_size()))
    for start in range(0, shard_size, step):
        rows = min(step, shard_size - start)
        own = local[start : start + rows].to(device)
        own = F.pad(own, [0, 0] * (own.dim() - 1) + [0, rows - len(own)])
        pieces = torch.ops.torch_ext.all_gather(own, name).split(rows)
        for rank, piece in enumerate(pieces if result is not None else ()):
            place = result[rank * shard_size + start :][:rows]  # type: ignore[index]
            place.copy_(piece[: len(place)])
    return result
