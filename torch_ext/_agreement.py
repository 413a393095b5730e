"""How a head's ranks agree on a call that is made of plain collectives. All of it is scriptable.

The loss and topk take the same step inside their ops.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_ext import _library  # noqa: F401 (it registers the ops)
from torch_ext._compat import assert_on_device, keep_in_order

keep_in_order("_agree")


class Layout(NamedTuple):
    """Where a head's classes and rows are."""

    group: str
    rank: int
    ranks: int
    classes: int
    replicated_input: bool
    max_rows: int | None


# TorchScript takes a Layout from a tracer only as a plain tuple.
LayoutFields = tuple[str, int, int, int, bool, int | None]


def shard_size(layout: Layout) -> int:
    """The most classes that a rank has."""
    return (layout.classes + layout.ranks - 1) // layout.ranks


def holder_count(layout: Layout) -> int:
    """How many ranks have any classes. They are the first ones."""
    return -(-layout.classes // shard_size(layout))


def class_range(layout: Layout) -> tuple[int, int]:
    """This rank's first class, and the one after its last."""
    start = min(layout.rank * shard_size(layout), layout.classes)
    return start, min(start + shard_size(layout), layout.classes)


def size_mistake(layout: Layout, shard: Tensor) -> str:
    start, end = class_range(layout)
    if shard.size(0) == end - start:
        return ""
    return (
        f"expected this rank's weight to have {end - start} of the {layout.classes} classes, but "
        f"got {shard.size(0)}. head.load_state_dict takes a whole layer, and keeps this rank's part"
    )


def holds(condition: Tensor, message: str, may_wait: bool) -> bool:
    """Whether `condition` is true throughout. Where the host must not look, the device asserts."""
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only this form)
        if torch.compiler.is_compiling() or not (may_wait or condition.is_cpu):
            assert_on_device(condition.all(), message)
            return True
    return bool(condition.all())


def agree(
    op: str, layout: Layout, weight: Tensor, record: Tensor, rows: int, mode: int, mistake: str
) -> int:
    """Raises on every rank if any has a `mistake`, an unsound shard or another `mode`.

    Returns the number of rows to which each rank pads its own.
    """
    max_rows = layout.max_rows
    if max_rows is not None and mistake == "" and rows > max_rows:
        mistake = f"expected at most max_rows={max_rows} rows, but got {rows}"
    if mistake != "":
        mistake = f"{op}: {mistake}"
    if layout.ranks > 1:
        group, classes, replicated = layout.group, layout.classes, layout.replicated_input
        most = torch.ops.torch_ext._agree(
            op, weight, record, group, classes, rows, mode, mistake, replicated, max_rows
        )
        if not replicated:
            rows = int(most) if max_rows is None else max_rows
    if mistake != "":
        raise RuntimeError(f"DistributedFCSoftmax: {mistake}")
    return rows


def check_replicas(op: str, layout: Layout, values: Tensor, may_wait: bool) -> None:
    message = f"{op}: with replicated_input=True all ranks must pass the same, but they differ"
    copies = torch.ops.torch_ext.all_gather(values.unsqueeze(0), layout.group)
    if not holds((copies == values) | (copies.isnan() & values.isnan()), message, may_wait):
        raise RuntimeError(message)
