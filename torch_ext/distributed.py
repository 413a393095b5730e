"""Differentiable collectives. Importing this module also registers the "shm" backend.

`group` is None (all ranks), a ProcessGroup, or a list of global ranks in shard order. `op` is
"sum", "mean", "prod", "max" or "min". Gradients are those of the sum of all ranks' losses, so
every rank of the group must run backward.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torch_ext import _groups, _shm  # noqa: F401 (it registers the backend)
from torch_ext._compat import keep_in_order
from torch_ext._groups import GroupLike

__all__ = [
    "AllGather",
    "AllReduce",
    "ReduceScatter",
    "all_gather",
    "all_reduce",
    "group",
    "reduce_scatter",
]

if TYPE_CHECKING:
    _Group = GroupLike
else:
    _Group = list[int] | None  # all that TorchScript can pass

keep_in_order("reduce_scatter", "all_gather", "all_reduce", "_all_to_all")


def _name(group: _Group) -> str:
    if not torch.jit.is_scripting():
        return _groups.prepare(_groups.WORLD) if group is None else _groups.group_name(group)
    return "world" if group is None else _groups.list_name(list(group))  # type: ignore[arg-type]


def reduce_scatter(input: Tensor, op: str = "sum", group: _Group = None) -> Tensor:
    """Reduces over the ranks, and gives the r-th rank the r-th equal block of dimension 0."""
    return torch.ops.torch_ext.reduce_scatter(input, op, _name(group))


def all_gather(input: Tensor, group: _Group = None) -> Tensor:
    """Concatenates the ranks' inputs, which have one shape, along dimension 0."""
    return torch.ops.torch_ext.all_gather(input, _name(group))


def all_reduce(input: Tensor, op: str = "sum", group: _Group = None) -> Tensor:
    """Reduces over the ranks, and gives each the result as a new tensor."""
    return torch.ops.torch_ext.all_reduce(input, op, _name(group))


def group(ranks: Sequence[int]) -> dist.ProcessGroup | None:
    """Makes, once, the group of these global ranks in this order, as a loaded model needs.

    Only the members have to call it. Other ranks get None.
    """
    name = _groups.group_name(ranks)
    return _groups.process_group(name) if dist.get_rank() in ranks else None


class _Collective(nn.Module):
    def __init__(self, group: GroupLike = None) -> None:
        super().__init__()
        self.group = _groups.WORLD if group is None else _groups.group_name(group)

    def _prepared_group(self) -> str:
        if not torch.jit.is_scripting():
            return _groups.prepare(self.group)
        return self.group

    def extra_repr(self) -> str:
        return f"group={self.group!r}"


class _ReducingCollective(_Collective):
    def __init__(self, op: str = "sum", group: GroupLike = None) -> None:
        # A bad op is reported here, not at the first call.
        torch.ops.torch_ext.all_reduce(torch.empty(0, device="meta"), op, "")
        super().__init__(group)
        self.op = op

    def extra_repr(self) -> str:
        return f"op={self.op!r}, {super().extra_repr()}"


class ReduceScatter(_ReducingCollective):
    """reduce_scatter as a module."""

    def forward(self, input: Tensor) -> Tensor:
        return torch.ops.torch_ext.reduce_scatter(input, self.op, self._prepared_group())


class AllGather(_Collective):
    """all_gather as a module."""

    def forward(self, input: Tensor) -> Tensor:
        return torch.ops.torch_ext.all_gather(input, self._prepared_group())


class AllReduce(_ReducingCollective):
    """all_reduce as a module."""

    def forward(self, input: Tensor) -> Tensor:
        return torch.ops.torch_ext.all_reduce(input, self.op, self._prepared_group())
