"""`F.embedding`, whose backward on the CPU adds one row at a time, in the weight's dtype.

That is slow, and in 16 bits it loses most of a frequent id's gradient. All of this is scriptable.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.jit import is_scripting

from torch_ext._agreement import holds
from torch_ext._compat import is_transformed
from torch_ext._scatter import scatter


def _as_index(ids: Tensor, features: int) -> Tensor:
    return ids.reshape(-1, 1).expand(-1, features)


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, ids: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(ids)
        context.shape = weight.shape
        return torch.embedding(weight, ids)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[None, Tensor]:  # type: ignore[override]
        index = _as_index(context.saved_tensors[0], grad.size(-1))
        zeros = grad.new_zeros(grad.size(-1)).expand(context.shape)
        return None, scatter(zeros, 0, index, grad.reshape(index.shape), "sum")


class _LookUpOwn(torch.autograd.Function):
    """Its sparse gradient has only the ids that are `own`, and any others that overflowed."""

    @staticmethod
    def forward(context: Any, ids: Tensor, own: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(ids, own)
        context.shape = weight.shape
        return torch.embedding(weight, ids)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[None, None, Tensor]:  # type: ignore[override]
        ids, own = context.saved_tensors
        kept = (own | grad.sum(1).isnan()).nonzero()[:, 0]
        rows = ids[kept].unsqueeze(0), grad.index_select(0, kept)
        return None, None, torch.sparse_coo_tensor(*rows, context.shape, check_invariants=False)


def look_up_own(ids: Tensor, weight: Tensor, start: int, sparse: bool, may_wait: bool) -> Tensor:
    """The vectors of those `ids` that a shard from `start` on has, and zeros for the others."""
    if weight.size(0) == 0:
        return look_up(ids[:0], weight, sparse).sum(0).expand(ids.size(0), -1)
    own = (ids >= start) & (ids < start + weight.size(0))
    rows = (ids - start) * own
    # As a product, an overflow in any row's gradient shows on every shard, as GradScaler needs.
    if not is_scripting():  # noqa: SIM102 (TorchScript skips only this form)
        if sparse and (may_wait or ids.is_cpu) and not is_compiling() and not is_transformed():
            return _LookUpOwn.apply(rows, own, weight) * own.unsqueeze(1)
    if sparse:  # the others' zeros go to a row that is in the gradient anyway, if there is one
        rows = rows.where(own, torch.cat([rows, rows.new_zeros(1)]).max())
    return look_up(rows, weight, sparse) * own.unsqueeze(1)


def look_up(ids: Tensor, weight: Tensor, sparse: bool) -> Tensor:
    if sparse:
        # The gradient would be made of views of the ids and of the incoming gradient, which their
        # owners may change. The product's backward makes a contiguous copy.
        vectors = torch.embedding(weight, ids.clone(), sparse=True)
        return vectors.flatten().mul(1).view_as(vectors)
    if not is_scripting():  # noqa: SIM102 (TorchScript skips only this form)
        if is_compiling():  # the compiler has a backward of its own
            return torch.embedding(weight, ids)
    if not (weight.requires_grad and weight.is_cpu and torch.is_grad_enabled()):
        return torch.embedding(weight, ids)
    if weight.element_size() > 2 and ids.numel() < 512 and weight.numel() < 1 << 22:
        return torch.embedding(weight, ids)  # too little work to pay for the detour
    if not is_scripting():
        # Scatter supports neither torch.func nor forward mode.
        return torch.embedding(weight, ids) if is_transformed() else _LookUp.apply(ids, weight)
    else:
        vectors = weight.gather(0, _as_index(ids, weight.size(1)))
        return vectors.view(list(ids.shape) + [weight.size(1)])  # noqa: RUF005 (TorchScript)


def check_ids(ids: Tensor, classes: int) -> None:
    valid = ids.clamp(0, classes - 1) == ids
    message = f"embed: expected ids in [0, {classes})"
    if not holds(valid, message, may_wait=False):
        raise IndexError(f"{message}, but got {int(ids[~valid][0])}")


def _look_up_then_check(ids: Tensor, weight: Tensor, sparse: bool) -> Tensor:
    try:
        return look_up(ids, weight, sparse)
    except IndexError:
        check_ids(ids, weight.size(0))
        raise


def look_up_and_check(ids: Tensor, weight: Tensor, sparse: bool) -> Tensor:
    if not is_scripting():  # noqa: SIM102 (TorchScript skips only this form)
        if not is_compiling():  # the lookup's own check will do, until it fails
            return _look_up_then_check(ids, weight, sparse)
    check_ids(ids, weight.size(0))
    return look_up(ids, weight, sparse)
