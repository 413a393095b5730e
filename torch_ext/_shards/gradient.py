"""A shard's gradient, which knows that other ranks hold the rest."""

import contextlib
import copy
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_ext import _compat
from torch_ext._agreement import agree, holder_count
from torch_ext._dtensors import is_dtensor, to_whole
from torch_ext._shards import copies
from torch_ext._shards.mark import Mark, mark_of
from torch_ext._shards.norms import as_whole_norm
from torch_ext._shards.replicas import is_beside_ddp
from torch_ext._shards.saving import forget_saving
from torch_ext._shards.sparse import GradientSubclass, give_norm, summed_rows

_REFUSED_COLLECTIVES = {"all_reduce", "all_reduce_coalesced", "broadcast", "reduce"}
_RESHAPES = {"flatten", "ravel", "reshape", "squeeze", "t", "unsqueeze", "view"}
_SLICES = {"__getitem__", "narrow"}
_DENSE_FORMS = {"_values", "to_dense", "values"}
_JOINS = {"cat", "concat", "flatten_dense_tensors"}
_PRODUCTS = {"mul", "mul_", "__mul__", "__rmul__", "__imul__"}
_QUOTIENTS = {"div", "div_", "__truediv__", "__itruediv__"}
_UPDATES = {"add_", "sub_", "__iadd__", "__isub__"}


@dataclass
class _History:
    """What has been done to a gradient's memory since backward."""

    scale: Tensor | float | None = None
    overwritten: bool = False


class ShardGradient(GradientSubclass):
    """An ordinary tensor, but for three things.

    The norm that PyTorch's clipping takes covers all ranks. A collective that would mix it with
    other classes' is refused. And it remembers how it was scaled, for the ranks to compare.
    `grad.norm()` stays local, so that one rank can log it.
    """

    mark: Mark
    history: _History
    is_joined: bool  # with other tensors, as in a bucket

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if not all(issubclass(cls, kind) for kind in types):
            return NotImplemented
        with _compat.subclasses_as_plain():
            if torch.compiler.is_compiling():
                return _call_with_whole_norms(func, args, kwargs or {})
            return _call(func, args, kwargs or {})


_latest_mark: weakref.ref[Mark] | None = None
# Their factors need no comparing, and a scaler may skip the step on all but an empty shard.
steps_under_way: weakref.WeakSet[Any] = weakref.WeakSet()


def latest_mark() -> Mark | None:
    """That of the shard which got a gradient last."""
    return None if _latest_mark is None else _latest_mark()


def watch_gradient(shard: Tensor, mark: Mark) -> None:
    """Has backward, and torch.autograd.grad, give `shard` a ShardGradient."""
    _compat.let_override_foreach_norm(ShardGradient)
    trainable = shard.requires_grad
    shard.requires_grad_()  # it may be thawed later
    _compat.remove_gradient_hooks(shard, _is_ours)
    shard.register_post_accumulate_grad_hook(_after_accumulation)
    if not is_dtensor(shard):
        shard.register_hook(_OnGradient(mark))
    shard.requires_grad_(trainable)


@dataclass
class _OnGradient:
    mark: Mark
    __torch_unserializable__ = True  # keeps pickling from warning that the hook is left behind

    def __call__(self, grad: Tensor | None) -> None:
        if grad is not None and not torch.compiler.is_compiling():
            _convert(grad, self.mark, _History())


def _is_ours(hook: object) -> bool:
    return hook in (_after_accumulation, give_norm) or isinstance(hook, _OnGradient)


@_compat.never_compiled
def _after_accumulation(shard: Tensor) -> None:
    global _latest_mark
    if (mark := mark_of(shard)) is None:
        return
    _latest_mark = weakref.ref(mark)
    mark.forget_notes()
    forget_saving()
    if shard.dim() == 2:
        copies.remember(shard, mark, is_training=True)
    # By hooks of their own, users may average the gradient themselves.
    mark.averaged |= not all(map(_is_ours, _compat.gradient_hooks(shard)))
    _claim_gradient(shard)
    if mark.averaged:  # DDP is about to put a view of its bucket in this gradient's place
        _compat.after_backward(lambda: _claim_gradient(shard))


def _claim_gradient(shard: Tensor) -> None:
    """Makes a shard's gradient a ShardGradient, if it is a plain tensor."""
    grad: Any = shard.grad
    if grad is not None and (mark := mark_of(shard)):
        _convert(grad, mark, _History())
        if is_dtensor(grad) and grad.device_mesh.ndim == 1 and is_beside_ddp(mark):
            from torch_ext._shards import mesh_gradient

            mesh_gradient.claim(grad)


def _convert(tensor: Any, mark: Mark, history: _History, is_joined: bool = False) -> None:
    # In place, so that autograd, DDP and the user keep the very tensor that they hold.
    if type(tensor) is Tensor:
        tensor.__class__ = ShardGradient
        tensor.__dict__.update(mark=mark, history=history, is_joined=is_joined)


def make_plain(value: Any) -> None:
    if type(value) is ShardGradient:
        value.__class__ = Tensor  # type: ignore[assignment]
        value.__dict__.clear()


def note_use(grad: Tensor, mark: Mark) -> None:
    """Records what the ranks must compare, now that `grad` has moved the weights."""
    known = isinstance(grad, ShardGradient)
    history = grad.history if isinstance(grad, ShardGradient) else _History()
    if history.scale is not None:
        mark.note_gradient_scale(history.scale)
    if (history.overwritten or not known) and grad.dim() == 2:  # the weight's is enough to tell
        mark.note_suspect(_compat.sparse_parts(grad)[1] if grad.is_sparse else grad)
    history.scale, history.overwritten = None, False


def _call_with_whole_norms(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if _compat.is_foreach_norm(func):
        return foreach_norm(*args, **kwargs)
    if func is torch.linalg.vector_norm:
        return _vector_norm(*args, **kwargs)
    return func(*args, **kwargs)


def _call(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", "")
    if _compat.is_foreach_norm(func) or func is torch.linalg.vector_norm:
        return _call_with_whole_norms(func, args, kwargs)
    if _compat.is_operator(func) or not args:
        return _compat.call_without_subclass(ShardGradient, func, args, kwargs)
    if name.startswith("_foreach_"):
        return call_foreach(func, name.removeprefix("_foreach_"), args, kwargs)
    listed = args[0] if isinstance(args[0], (list, tuple)) else args
    source = next((each for each in listed if isinstance(each, ShardGradient)), None)
    if source is None:
        return func(*args, **kwargs)
    if name in _REFUSED_COLLECTIVES:
        _check_collective(name, source.mark, kwargs.get("group"))

    result = func(*args, **kwargs)
    if type(result) is Tensor and result is not args[0] and "out" not in kwargs:
        _pass_on(name, source, result)
    if name in _UPDATES and len(args) > 1 and isinstance(args[-1], ShardGradient):
        if not steps_under_way:
            _note_update_by_hand(args[0], args[-1], kwargs.get("alpha"))
        elif source is not args[0]:
            note_use(source, source.mark)
    elif name == "copy_" and source is not args[0]:
        _follow_into(args[0], source)
    elif name == "copy_" or (name == "__set__" and isinstance(args[1], Tensor)):
        source.history.overwritten |= source is args[0]
        if source is args[0] and isinstance(args[1], ShardGradient):
            source.history.scale = args[1].history.scale
    elif func is torch.where and isinstance(result, ShardGradient) and len(args) == 3:
        _note_choice(result, *args)
    elif isinstance(result, ShardGradient) and len(args) == 2:
        _note_scaling(name, result, args[1] if source is args[0] else args[0])
    return result


def _pass_on(name: str, source: ShardGradient, result: Tensor) -> None:
    """What holds the same elements, or a function of each, is a shard's gradient too."""
    if source.is_sparse != result.is_sparse:
        if name in _DENSE_FORMS:
            history = copy.copy(source.history) if name == "to_dense" else source.history
            _convert(result, source.mark, history)
        return
    if name == "new":  # by which SparseAdam makes its updates, unless it has no rows
        return
    is_joined = name in _JOINS
    if is_joined or name in _RESHAPES or (result.shape == source.shape and name not in _SLICES):
        is_alias = _compat.share_memory(result, source)
        history = source.history if is_alias else copy.copy(source.history)
        _convert(result, source.mark, history, is_joined or source.is_joined)


def _note_update_by_hand(destination: Tensor, grad: ShardGradient, factor: Any) -> None:
    note_use(grad, grad.mark)
    if factor is not None:
        grad.mark.note_gradient_scale(factor)
    _follow_into(destination, grad)


def _follow_into(destination: Tensor, source: ShardGradient) -> None:
    """What takes in a shard's gradient, as that of master weights does, becomes one."""
    is_weight = destination.requires_grad  # one that is being updated by hand
    if is_weight or destination.numel() != source.numel() or destination.is_sparse:
        return
    _convert(destination, source.mark, copy.copy(source.history), source.is_joined)
    if (base := _compat.view_base(destination)) is not None:
        is_joined = source.is_joined or base.numel() > source.numel()
        _convert(base, source.mark, copy.copy(source.history), is_joined)


def _note_scaling(name: str, grad: ShardGradient, factor: Any) -> None:
    is_scalar = (
        factor.dim() == 0 if isinstance(factor, Tensor) else isinstance(factor, (int, float))
    )
    if is_scalar and (name in _PRODUCTS or name in _QUOTIENTS):
        scale = 1.0 if grad.history.scale is None else grad.history.scale
        with contextlib.suppress(ZeroDivisionError):
            grad.history.scale = scale * factor if name in _PRODUCTS else scale / factor


def _note_choice(grad: ShardGradient, condition: Tensor, *choices: Any) -> None:
    """Adaptive clipping takes either the gradient or a multiple of it."""
    if condition.dim() > 0:
        return
    scales = [each.history.scale if isinstance(each, ShardGradient) else None for each in choices]
    first, second = (1.0 if scale is None else scale for scale in scales)
    grad.history.scale = torch.where(condition, first, second)


def call_foreach(func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensors = args[0] if isinstance(args[0], (list, tuple)) else []
    if name in ("mul_", "clamp_min_", "clamp_max_") and any(map(is_dtensor, tensors)):
        # Clipping beside an FSDP2 backbone, whose DTensors refuse to share a call.
        result = None
        for tensor in tensors:
            func([tensor], *args[1:], **kwargs)
    else:
        result = func(*args, **kwargs)
    for place, tensor in enumerate(tensors):
        if isinstance(tensor, ShardGradient) and name.endswith("_") and len(args) > 1:
            tensor.history.overwritten |= name == "copy_"
            listed = isinstance(args[1], (list, tuple))
            _note_scaling(name, tensor, args[1][place] if listed else args[1])
    if name == "copy_" or (name == "add_" and not steps_under_way):
        sources = args[1] if len(args) > 1 and isinstance(args[1], (list, tuple)) else []
        for destination, source in zip(tensors, sources, strict=False):
            if isinstance(source, ShardGradient):
                _follow_into(destination, source)
    return result


def _check_collective(name: str, mark: Mark, group: Any) -> None:
    if mark.overlaps(group):
        raise RuntimeError(
            f"DistributedFCSoftmax: {name} would mix the gradients of different classes. A "
            "shard's gradient is final: leave head.weight and head.bias out of the averaging"
        )
    mark.averaged = True


def _vector_norm(
    x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, **options: Any
) -> Tensor:
    if dim is not None or options.get("out") is not None or not _covers_shard(x):
        return torch.linalg.vector_norm(x, ord, dim, keepdim, **options)
    (norm,) = foreach_norm([x], ord, options.get("dtype"))
    return norm.view([1] * x.dim()) if keepdim else norm


def _covers_shard(tensor: Tensor) -> bool:
    return isinstance(tensor, ShardGradient) and not tensor.is_joined


def foreach_norm(
    tensors: Sequence[Any], ord: float = 2, dtype: torch.dtype | None = None
) -> tuple[Tensor, ...]:
    plain = [each for each in tensors if not _covers_shard(each) and not is_dtensor(each)]
    plain_norms = _compat.foreach_norm(plain, ord, dtype) if plain else []
    norms = []
    for tensor in tensors:
        if _covers_shard(tensor):
            norm = norm_over_ranks(tensor, tensor.mark, ord, dtype)
            norms.append(as_whole_norm(norm, tensor.mark))
        elif is_dtensor(tensor):
            norms.append(to_whole(torch.linalg.vector_norm(tensor, ord, dtype=dtype)))
        else:
            norms.append(plain_norms.pop(0))
    return tuple(norms)


def norm_over_ranks(grad: Tensor, mark: Mark, ord: float, dtype: torch.dtype | None) -> Tensor:
    """The norm of the whole gradient, of which `grad` is this rank's shard."""
    layout, dtype = mark.layout, dtype or grad.dtype
    grad = summed_rows(grad, ord) if grad.is_sparse else grad
    rowless = layout._replace(replicated_input=True)  # reading the most rows would break a graph
    agree("the gradient's norm", rowless, grad.new_empty(0), grad.new_empty(0), 0, 0, "")
    own = torch.linalg.vector_norm(grad, ord, dtype=dtype) if grad.numel() else grad.new_zeros(())
    own = own.to(torch.promote_types(dtype, torch.float32))
    norms = torch.ops.torch_ext.all_gather(own, layout.group)[: holder_count(layout)]
    return (norms.sum() if ord == 0 else torch.linalg.vector_norm(norms, ord)).to(dtype)
