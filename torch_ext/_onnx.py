"""Under torch.onnx.export, replaces our ops with ATen ops that become standard ONNX ops.

The exporter functionalises its graph before it translates it, and these rules wait there. So they
cost eager mode nothing, import nothing, and also serve a program that was exported earlier.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_ext import _compat, _library  # noqa: F401 (the library registers the ops)

_REDUCTIONS = {"add": "sum", "mul": "prod", "avg": "mean", "max": "amax", "min": "amin"}


def _replaces(name: str) -> Callable[[Callable[..., Any]], None]:
    def register(replacement: Callable[..., Any]) -> None:
        def rule(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
            if "torch.onnx" not in sys.modules or not torch.onnx.is_in_onnx_export():
                return mode.__torch_dispatch__(op, types, args, kwargs)
            with mode:
                return replacement(*args, **kwargs)

        _compat.when_functionalized(getattr(torch.ops.torch_ext, name).default, rule)

    return register


@_replaces("_shuffle")
def _shuffle(
    x1: Tensor,
    x2: Tensor | None,
    channels: int,
    groups: int,
    split: int,
    wanted: list[bool],
    format: torch.memory_format,
) -> list[Tensor]:
    whole = x1 if x2 is None or x1.shape[1] == channels else torch.cat([x1, x2], 1)
    grouped = whole.reshape(whole.shape[0], groups, channels // groups, *whole.shape[2:])
    shuffled = grouped.transpose(1, 2).reshape(whole.shape)
    parts = [shuffled] if split == channels else shuffled.split([split, channels - split], 1)
    parts = [*parts, shuffled[:, :0]][:2]
    return [part.clone(memory_format=format) for part, on in zip(parts, wanted, strict=True) if on]


@_replaces("_extremum")
def _extremum(x: Tensor, y: Tensor, maximum: bool, split_ties: bool) -> Tensor:
    return torch.maximum(x, y) if maximum else torch.minimum(x, y)


@_replaces("_extremum_backward")
def _extremum_backward(
    x: Tensor, y: Tensor, grad: Tensor, maximum: bool, split_ties: bool, wanted: list[bool]
) -> list[Tensor]:
    low, high = (y, x) if maximum else (x, y)
    zero = grad.new_zeros(())
    if split_ties:
        share = torch.where(x == y, grad / 2, grad)
        grads = torch.where(low > high, zero, share), torch.where(low < high, zero, share)
    else:
        grads = torch.where(low <= high, grad, zero), torch.where(low <= high, zero, grad)
    summed = [grads[0].sum_to_size(x.shape), grads[1].sum_to_size(y.shape)]
    return [gradient for gradient, on in zip(summed, wanted, strict=True) if on]


@_replaces("scatter")
def _scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str | None = None,
    include_self: bool = True,
) -> Tensor:
    if index.numel() == 0:
        return input.clone()
    slots, index, src = (torch.atleast_1d(each) for each in (input, index.long(), src))
    for axis, size in enumerate(index.shape):  # ONNX wants them of one shape
        src = src.narrow(axis, 0, size)
    if reduce is None:
        return slots.scatter(dim, index, src).view(input.shape)
    # Half precision is accumulated in float32, as in our kernels, and ONNX has no order for bool.
    wide = torch.promote_types(src.dtype, torch.float if src.is_floating_point() else torch.int)
    reduce = _REDUCTIONS.get(reduce, reduce)
    reduced = _scatter_reduce(slots.to(wide), dim, index, src.to(wide), reduce, include_self)
    return reduced.to(input.dtype).view(input.shape)


def _scatter_reduce(
    slots: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool
) -> Tensor:
    """ScatterElements always includes the slots, has no mean, and may lose a NaN in max and min."""

    def tally(items: Tensor) -> Tensor:
        return torch.zeros_like(slots, dtype=torch.int).scatter_add(dim, index, items.int())

    compares = reduce in ("amax", "amin")
    if not include_self:
        neutral = src if compares else torch.full_like(src, int(reduce == "prod"))
        slots = slots.scatter(dim, index, neutral)
    if reduce == "mean":
        counts = (tally(torch.ones_like(src)) + int(include_self)).clamp_min(1).to(slots.dtype)
        rounding = None if slots.is_floating_point() else "floor"
        return slots.scatter_add(dim, index, src).div(counts, rounding_mode=rounding)
    reduced = slots.scatter_reduce(dim, index, src, reduce)
    if compares and slots.is_floating_point():
        return reduced.masked_fill(slots.isnan() | (tally(src.isnan()) > 0), torch.nan)
    return reduced


def _refuse(internal_name: str, name: str) -> None:
    @_replaces(internal_name)
    def refuse(*args: Any) -> None:
        raise NotImplementedError(
            f"{name}: ONNX has no such op. Export the head's logits() or to_linear() instead."
        )


_refuse("_fc_softmax_forward", "fc_softmax_loss")
_refuse("_fc_log_probs_forward", "fc_log_probs")
_refuse("_fc_topk", "topk")
_refuse("_fc_target_rank", "target_rank")
