"""Finds this rank's part in an entry of a state dict."""

from typing import Any

from torch import Tensor

from torch_ext import _compat
from torch_ext._agreement import Layout, class_range
from torch_ext._dtensors import is_dtensor, splits_of

_ADVICE = "te.full_state_dict and te.save_checkpoint save all shards, for any number of ranks"


def own_part(layout: Layout, parameter: Any, value: Any) -> Tensor:
    """This rank's part of `value`, split as `parameter` is. Other classes are a ValueError."""
    if value.shape[:1] != (layout.classes,):
        raise ValueError(
            f"expected the whole layer's shape, {[layout.classes, *parameter.shape[1:]]}, but got "
            f"{list(value.shape)}. A bare shard could be any rank's; {_ADVICE}"
        )
    if is_dtensor(parameter):
        wanted = splits_of(parameter)
    else:
        wanted = [("S(0)", layout.rank, layout.ranks)] if layout.ranks > 1 else []
    found = splits_of(value)
    if found and found != wanted:
        (placement, index, count), (_, rank, ranks) = found[0], (wanted or [("", 0, 1)])[0]
        if len(found) > 1 or len(wanted) > 1 or placement != "S(0)":
            raise ValueError(f"expected a DTensor with the splits {wanted}, but got {found}")
        raise ValueError(
            f"expected shard {rank} of {ranks}, but got another rank's shard, {index} of {count}; "
            + _ADVICE
        )
    local = _compat.local_part(value)
    if not is_dtensor(parameter):
        return local if found else local[slice(*class_range(layout))]

    from torch.distributed.tensor import distribute_tensor

    from torch_ext._shards.state import like

    if found:
        return like(parameter, local)
    mesh, placements = parameter.device_mesh, parameter.placements
    return distribute_tensor(local.detach(), mesh, placements, src_data_rank=None)
