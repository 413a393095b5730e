"""Has a model's output layer return a stand-in for its logits."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torch_ext import _compat
from torch_ext._lm_head.call import Call
from torch_ext._lm_head.logits import LazyLogits


def is_fsdp_unit(module: nn.Module) -> bool:
    """Importing FSDP takes a second, so this goes by a method of FSDP2's and one of FSDP1's."""
    return hasattr(type(module), "unshard") or hasattr(type(module), "summon_full_params")


def run_with_lazy_logits(
    model: nn.Module, path: str, call: Call, forward: Callable[[], Any]
) -> Any:
    """Returns `forward()`, during which the submodule at `path` returns `LazyLogits`."""
    *parents, name = path.split(".")
    modules = [model]
    for each in parents:
        modules.append(getattr(modules[-1], each))
    parent, layer = modules[-1], getattr(modules[-1], name)
    modules = [*modules[1:], *layer.modules()]
    if any(_compat.has_backward_hooks(each) for each in modules):
        call.refuse(f"`{path}` has a backward hook, which needs the logits' gradient")
    if any(hasattr(each, _compat.CHECKPOINTED_MODULE) for each in modules):
        call.refuse(f"`{path}` is checkpointed, so backward would build the logits")

    is_sharded = any(is_fsdp_unit(each) for each in modules)
    _compat.put_submodule(parent, name, _LazyLayer(layer, call, is_sharded))
    try:
        output = forward()
    finally:
        _compat.put_submodule(parent, name, layer)
    if not call.has_loss:
        call.refuse(f"its loss is not a cross-entropy of the output of `{path}`")
    return output


def without_logits(output: Any) -> Any:
    """A model's output, with None for its stand-ins."""
    if isinstance(output, tuple):
        return tuple(None if isinstance(each, LazyLogits) else each for each in output)
    return type(output)(**{k: v for k, v in output.items() if not isinstance(v, LazyLogits)})


class _LazyLayer:
    """Runs the layer's own code, adapters and hooks included, but for its widest products.

    All attributes are the layer's, so the model's `parameters()` and `modules()` stay as they are.
    """

    def __init__(self, layer: Any, call: Call, is_sharded: bool) -> None:
        self._layer, self._call, self._is_sharded = layer, call, is_sharded

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def __call__(self, *args: Any, **kwargs: Any) -> LazyLogits:
        with _LazyLinear(self._call, self._layer.weight.size(0), self._is_sharded):
            logits = self._layer(*args, **kwargs)
        if not isinstance(logits, LazyLogits):
            self._call.refuse(
                f"the output of its {type(self._layer).__name__} does not come from F.linear"
            )
        return logits


class _LazyLinear(TorchFunctionMode):
    def __init__(self, call: Call, classes: int, is_sharded: bool) -> None:
        super().__init__()
        self.call, self.classes, self.is_sharded = call, classes, is_sharded

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (self.linear if function is F.linear else function)(*args, **(kwargs or {}))

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        if weight.size(0) != self.classes or isinstance(input, LazyLogits):
            return F.linear(input, weight, bias)
        for tensor in (input, weight):
            if type(tensor) not in (Tensor, nn.Parameter):
                self.call.refuse(f"its output layer multiplies a {type(tensor).__name__}")
        if self.is_sharded:
            # FSDP frees the parameters when the layer returns, and hooks backward to its outputs.
            input, weight = input.clone(), weight.clone()
            bias = None if bias is None else bias.clone()
        return LazyLogits.linear(self.call, input, weight, bias)
