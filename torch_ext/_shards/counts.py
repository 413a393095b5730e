"""The entries of a state dict that say how often a sampling head has seen each class.

They are an estimate that rebuilds itself, so a state may lack them, and a head may ignore them.
"""

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from torch_ext._compat import local_part
from torch_ext._shards.loading import own_part
from torch_ext._shards.mark import Head, layout_of

COUNTS = "class_counts", "counted_steps"


def counts_of(head: Head) -> dict[str, Tensor]:
    """Empty if `head` keeps none."""
    return {name: value for name in COUNTS if (value := getattr(head, name, None)) is not None}


def take_saved_counts(head: Head, state: dict[str, Any], prefix: str) -> dict[str, Tensor] | None:
    """Removes them from `state`, and returns this rank's part. A misfit is a ValueError."""
    saved = {name: state.pop(prefix + name) for name in COUNTS if prefix + name in state}
    own = counts_of(head)
    if not saved or not own:
        return None
    has_other_classes = getattr(saved.get(COUNTS[0]), "shape", None) != (head.num_classes, 2)
    if has_other_classes and prefix + "weight" not in state:  # the caller has dropped that layer
        return None
    for name, kept in own.items():
        if not isinstance(saved.get(name), Tensor):
            raise ValueError(f"expected both {' and '.join(COUNTS)} as tensors, or neither")
        if kept.dim() > 0 and saved[name] is not kept:
            saved[name] = own_part(layout_of(head), kept, saved[name])
        if saved[name].shape != kept.shape:
            raise ValueError(
                f"expected this rank's {name} to have the shape {list(kept.shape)}, but got "
                f"{list(saved[name].shape)}"
            )
    return saved


def let_dcp_load_without_counts() -> None:
    """dcp.load wants every key of the model's state dict, and has no hook for an exception."""
    if planner := sys.modules.get("torch.distributed.checkpoint.default_planner"):
        _wrap_load_planning(planner)


@functools.cache
def _wrap_load_planning(planner: Any) -> None:
    plan = planner.create_default_local_load_plan

    @functools.wraps(plan)
    def plan_without_counts(state_dict: Any, metadata: Any, *args: Any, **kwargs: Any) -> Any:
        wanted, saved = dict(state_dict), metadata.state_dict_metadata
        for key in (key for key in state_dict if key.endswith(COUNTS[0])):
            prefix = key.removesuffix(COUNTS[0])
            keys = [prefix + name for name in COUNTS]
            if prefix + "weight" in saved and all(k in wanted and k not in saved for k in keys):
                for each in keys:
                    local_part(wanted.pop(each)).zero_()
        return plan(wanted, metadata, *args, **kwargs)

    planner.create_default_local_load_plan = plan_without_counts


@torch.no_grad()
def set_counts(head: Head, values: dict[str, Tensor] | None) -> None:
    """In place, because compiled and captured graphs hold them. None starts them afresh."""
    for name, kept in counts_of(head).items():
        if values is None:
            kept.zero_()
        else:
            kept.copy_(values[name])
