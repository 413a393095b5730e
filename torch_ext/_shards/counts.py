"""The entries of a state dict that say how often a sampling head has seen each class.

They are an estimate that rebuilds itself, so a state may lack them, and a head may ignore them.
"""

from typing import Any

import torch
from torch import Tensor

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


@torch.no_grad()
def set_counts(head: Head, values: dict[str, Tensor] | None) -> None:
    """In place, because compiled and captured graphs hold them. None starts them afresh."""
    for name, kept in counts_of(head).items():
        if values is None:
            kept.zero_()
        else:
            kept.copy_(values[name])
