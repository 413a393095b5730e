"""The gradient of a head on a mesh, beside a backbone in DDP. Importing this is slow."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from torch_ext import _compat
from torch_ext._dtensors import to_whole
from torch_ext._shards import gradient
from torch_ext._shards.sparse import GradientSubclass


class MeshGradient(GradientSubclass, DTensor):
    """A DTensor that stock clipping and GradScaler can take together with plain tensors."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        with _compat.subclasses_as_plain():
            if _compat.is_foreach_norm(func):
                return gradient.foreach_norm(*args, **kwargs)
            if func is torch.linalg.vector_norm and len(args) < 3 and "dim" not in kwargs:
                return to_whole(func(*args, **kwargs))
            if name.startswith("_foreach_"):
                return gradient.call_foreach(func, name.removeprefix("_foreach_"), args, kwargs)
            if _compat.is_unscaling(func):  # the loss has told all ranks of any overflow
                return func(list(map(_compat.local_part, args[0])), *args[1:], **kwargs)
            return func(*args, **kwargs)


def claim(grad: DTensor) -> None:
    _compat.let_override_foreach_norm(MeshGradient)
    grad.__class__ = MeshGradient
