"""Stops torch.compile and torch.export from dropping, merging or reordering ops that communicate.

Ranks may compile different graphs, or none, and must still make the same calls in the same order.
"""

import functools
import sys
from typing import Any

import torch
from torch._library.effects import EffectType
from torch._subclasses.functional_tensor import FunctionalTensorMode

_registrations = torch.library.Library("torch_ext", "FRAGMENT")


def keep_in_order(*names: str) -> None:
    """Gives these ops of torch.ops.torch_ext an ordered effect."""
    for name in names:
        packet = getattr(torch.ops.torch_ext, name)
        torch.fx.node.has_side_effect(packet)
        torch.fx.node.has_side_effect(packet.default)
        _registrations._register_effectful_op(f"torch_ext::{name}", EffectType.ORDERED)
        torch.library.register_torch_dispatch(
            packet.default, FunctionalTensorMode, _functionalize, lib=_registrations
        )


def _functionalize(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    # Importing Inductor takes seconds, so this waits until a graph is being traced for it.
    if lowering := sys.modules.get("torch._inductor.lowering"):
        lowering.lowerings[op] = functools.partial(_lower, op)
    # An effect cannot be replayed in backward, so a checkpointed region keeps the op's output.
    node_meta = torch.fx.traceback.get_current_meta()
    policy = node_meta.pop("recompute", None)
    try:
        return mode.__torch_dispatch__(op, types, args, kwargs)
    finally:
        if policy is not None:
            node_meta["recompute"] = policy


def _lower(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Tells Inductor's scheduler of the previous effect, which PyTorch 2.11 fails to do."""
    from torch._inductor.lowering import fallback_handler
    from torch._inductor.virtualized import V

    first = len(V.graph.operations)
    result = fallback_handler(op, add_to_fallback_set=False)(*args, **kwargs)
    if previous := V.graph.effectful_ops.get(EffectType.ORDERED):
        for operation in V.graph.operations[first:]:
            V.graph.additional_buffer_deps[operation.get_operation_name()].add(previous.get_name())
    return result
