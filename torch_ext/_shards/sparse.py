"""Sparse gradients, which list the rows that a step has used. A row may be listed twice."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext import _compat


def summed_rows(grad: Tensor, ord: float | None = None) -> Tensor:
    """A dense tensor with the norms of `grad`, or at least that of order `ord`.

    It costs no copy if the CPU finds no repeats, or for the Euclidean norm in float32 on a GPU.
    """
    indices, values = _compat.sparse_parts(grad if grad.sparse_dim() == 1 else grad.coalesce())
    rows = indices[0]
    if grad.sparse_dim() != 1 or grad.is_coalesced():
        return values
    if rows.is_cpu and bool((rows[1:] > rows[:-1]).all()):
        return values
    if ord == 2 and values.is_cuda and values.dtype == torch.float32 and values.dim() == 2:
        return torch.ops.torch_ext._row_norms(rows, values.detach())
    # Unlike coalesce, this does not wait for a GPU. The rows that it leaves over stay zero.
    places = torch.searchsorted(rows.sort().values, rows.contiguous())
    wide = values.to(torch.promote_types(values.dtype, torch.float32))
    return torch.zeros_like(wide).index_add_(0, places, wide).to(values.dtype)


def as_dense(value: Any) -> Any:
    """Stock SGD's momentum is sparse if the gradient is, and takes a dense one's place as well."""
    return value.to_dense() if isinstance(value, Tensor) and value.is_sparse else value


class GradientSubclass(Tensor):
    """Its copies, in memory or in a file, are plain tensors."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        with _compat.subclasses_as_plain():
            return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        with _compat.subclasses_as_plain():
            return self.detach().clone()


class _GradientWithNorm(GradientSubclass):
    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with _compat.subclasses_as_plain():
            if func is torch.linalg.vector_norm and len(args) < 3 and "dim" not in kwargs:
                ord = args[1] if len(args) > 1 else kwargs.get("ord", 2)
                args = summed_rows(args[0], None if kwargs.get("keepdim") else ord), *args[1:]
            return func(*args, **kwargs)


def allow_stock_clipping(parameter: Tensor) -> None:
    """For a head on one rank. Older releases cannot take a sparse tensor's norm."""
    if not _has_sparse_norm() and give_norm not in _compat.gradient_hooks(parameter):
        trainable = parameter.requires_grad
        parameter.requires_grad_().register_post_accumulate_grad_hook(give_norm)
        parameter.requires_grad_(trainable)


@functools.cache
def _has_sparse_norm() -> bool:
    try:
        torch.linalg.vector_norm(torch.ones(1, device="cpu").to_sparse())
    except NotImplementedError:
        return False
    return True


@_compat.never_compiled
def give_norm(parameter: Tensor) -> None:
    def convert() -> None:
        if type(parameter.grad) is Tensor and parameter.grad.is_sparse:
            parameter.grad.__class__ = _GradientWithNorm

    _compat.after_backward(convert)


vars(give_norm)["__torch_unserializable__"] = True  # or pickling warns that it is left behind
