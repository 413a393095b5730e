"""How a head's ranks agree on a call that is made of plain collectives. All of it is scriptable.

The loss and topk have the same step inside their ops.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Layout(NamedTuple):
    """Where a head's classes and rows are."""

    group: str
    rank: int
    ranks: int
    classes: int
    shard_size: int
    replicated_input: bool
    max_rows: int | None


# TorchScript takes a Layout from a tracer only as a plain tuple.
LayoutFields = tuple[str, int, int, int, int, bool, int | None]


def holds(condition: Tensor, message: str, may_wait: bool) -> bool:
    """Whether `condition` is true throughout. Where the host must not look, the device asserts."""
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only this form)
        if torch.compiler.is_compiling() or not (may_wait or condition.is_cpu):
            torch._assert_async(condition.all(), message)
            return True
    return bool(condition.all())


def agree(op: str, layout: Layout, shard: Tensor, rows: int, mode: int, mistake: str) -> int:
    """Raises on every rank if any has a `mistake`, the wrong shard or another `mode` (0 or more).

    Returns the number of rows to which each rank pads its own.
    """
    max_rows = layout.max_rows
    if max_rows is not None and mistake == "" and rows > max_rows:
        mistake = f"expected at most max_rows={max_rows} rows, but got {rows}"
    headers = shard
    if layout.ranks > 1:
        status = shard.new_full([1], mode if mistake == "" else -1)
        header = torch.cat([status, shard[:1], shard.new_full([1], rows)])
        headers = torch.ops.torch_ext.all_gather(header.unsqueeze(0), layout.group)
    if mistake != "":
        raise RuntimeError(f"{op}: {mistake}")
    if layout.ranks == 1:
        return rows

    if max_rows is None:
        headers = headers.cpu()
    modes, starts, counts = headers.unbind(1)
    places = torch.arange(layout.ranks, device=headers.device)
    checks = [
        (modes >= 0, "another rank passed a bad argument"),
        (modes == mode, "the ranks differ in their calls, dtype, autocast or gradient mode"),
        (
            starts == (places * layout.shard_size).clamp_max(layout.classes),
            "the head holds another rank's shard. If it is inside DistributedDataParallel, call "
            "te.exclude_from_ddp(model) before wrapping the model",
        ),
    ]
    if layout.replicated_input:
        checks.append((counts == rows, "with replicated_input=True all ranks need the same rows"))
    for condition, message in checks:
        if not holds(condition, f"{op}: {message}", may_wait=False):
            raise RuntimeError(f"{op}: {message} (see rank {int(condition.int().argmin())})")
    if layout.replicated_input:
        return rows
    return int(counts.max()) if max_rows is None else max_rows


def check_replicas(op: str, layout: Layout, values: Tensor, may_wait: bool) -> None:
    message = f"{op}: with replicated_input=True all ranks must pass the same, but they differ"
    copies = torch.ops.torch_ext.all_gather(values.unsqueeze(0), layout.group)
    if not holds((copies == values) | (copies.isnan() & values.isnan()), message, may_wait):
        raise RuntimeError(message)
