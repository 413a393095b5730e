"""Gradient clipping for models that hold shards, sparse gradients, or DTensors on any meshes."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from torch_ext._compat import local_part, sparse_parts, subclasses_as_plain
from torch_ext._dtensors import is_dtensor, splits_of, to_whole
from torch_ext._shards.gradient import norm_over_ranks
from torch_ext._shards.mark import mark_of
from torch_ext._shards.marking import mark_heads
from torch_ext._shards.sparse import summed_rows


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """As `nn.utils.clip_grad_norm_` in one process that holds all shards. Returns the norm.

    All ranks call it together. Plain parameters outside the heads count once, so their gradients
    must be the same on all ranks, as they are after DDP. Gradients may be sparse.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"clip_grad_norm_: expected model to be a module, but got {type(model).__name__}"
        )
    norm_type = float(norm_type)
    if not norm_type > 0:
        raise ValueError(f"clip_grad_norm_: expected a positive norm_type, but got {norm_type}")

    mark_heads(model)
    norms, sparse = [], []
    # DTensors share a call only with others of their mesh.
    by_mesh: dict[Any, list[Any]] = {}
    for parameter in model.parameters():
        grad, mark = parameter.grad, mark_of(parameter)
        if grad is not None and local_part(grad).is_sparse and (mark or not splits_of(grad)):
            sparse.append(local_part(grad))
            rows = summed_rows(local_part(grad), norm_type)
            if mark:
                norms.append(norm_over_ranks(rows, mark, norm_type, None))
            elif rows.numel() > 0:
                norms.append(torch.linalg.vector_norm(rows, norm_type))
            continue
        if mark and not is_dtensor(parameter):
            own = parameter.new_empty(0) if grad is None else grad.as_subclass(Tensor)
            norms.append(norm_over_ranks(own, mark, norm_type, None))
        if grad is not None:
            by_mesh.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    for mesh, parameters in by_mesh.items():
        others = [each for each in parameters if mesh is not None or not mark_of(each)]
        if grads := [each.grad for each in others if each.numel() > 0]:
            norms.append(to_whole(nn.utils.get_total_norm(grads, norm_type)))
    total = nn.utils.get_total_norm(norms, norm_type) if len(norms) != 1 else norms[0]

    # Where a look at the norm costs no wait, it often saves a pass that multiplies by one.
    may_look = total.is_cpu and not torch.compiler.is_compiling()
    if not (may_look and total.item() + 1e-6 < max_norm):
        if sparse:
            dense = [each.grad for each in by_mesh.get(None, ()) if not mark_of(each)]
            _scale_sparse(sparse, dense, (max_norm / (total + 1e-6)).clamp(max=1.0))
        for parameters in by_mesh.values():
            nn.utils.clip_grads_with_norm_(parameters, max_norm, total)
    return total


def _scale_sparse(grads: list[Tensor], dense: list[Tensor], factor: Tensor) -> None:
    """A sparse tensor's `mul_` copies its values, which is needed only if they are shared.

    Those of an nn.Embedding are a view of its output's gradient, which may serve others too.
    """
    values = [sparse_parts(grad)[1] for grad in grads]
    users = Counter(each.untyped_storage().data_ptr() for each in (*values, *dense))
    for grad, own in zip(grads, values, strict=True):
        is_alone = users[own.untyped_storage().data_ptr()] == 1 and own.is_contiguous()
        with subclasses_as_plain():
            (own if is_alone else grad).mul_(factor.to(grad.device))
