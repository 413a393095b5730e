"""Wraps a model's forward, so that training takes the loss without the logits."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from torch_ext._lm_head import trial
from torch_ext._lm_head.call import Call, refuse
from torch_ext._lm_head.layer import run_with_lazy_logits, without_logits

Model = TypeVar("Model", bound=nn.Module)


@dataclasses.dataclass
class Fusion:
    """What a fused model remembers."""

    path: str  # of the output layer, so that an adapter or a resized layer may take its place
    labels_position: int | None
    is_checked: bool = False


def fuse_lm_head(model: Model) -> Model:
    """Has a language model compute its training loss without the logits.

    In training mode and with `labels`, the model then returns its own loss, auxiliary terms
    included, and `logits=None`. Every other call is unchanged.

    Args:
        model: A Transformers causal LM, or a PEFT model around one. It is changed in place.

    Returns:
        `model`.

    Raises:
        NotImplementedError: The loss cannot be reproduced. A model that cannot run here and now,
            such as a sharded one, raises this in its first training step instead.
    """
    inner = _language_model_in(model)
    if "_lm_head_fusion" in vars(inner):
        return model
    fusion = Fusion(_output_layer_path(inner), _labels_position(inner))
    if trial.can_run_alone(model):
        is_peft = hasattr(type(model), "get_base_model")
        trial.compare_with_stock(model if is_peft else inner, inner, fusion.path)

    inner._lm_head_fusion = fusion
    # Hooks will not do, as PEFT calls forward directly.
    if "forward" in vars(inner):  # Accelerate's wrapper, which would bypass a subclass
        inner.forward = _fused_method(inner, inner.forward)
        if "_original_forward" in vars(inner):  # which its unwrap_model finds by __wrapped__
            inner._original_forward = _fused_method(inner, inner._original_forward)
            inner.forward.__wrapped__ = inner._original_forward
    else:
        stock: Any = type(inner)
        inner.__class__ = _fused_class(stock)
    return model


def _language_model_in(model: object) -> Any:
    modules = model.modules() if isinstance(model, nn.Module) else []
    found = [each for each in modules if hasattr(type(each), "get_output_embeddings")]
    if not found or not set(found) <= set(found[0].modules()):
        raise TypeError(
            "fuse_lm_head: expected one Transformers causal LM, or a PEFT model around one, but "
            f"got {type(model).__name__}"
        )
    return found[0]


def _output_layer_path(model: Any) -> str:
    layer = model.get_output_embeddings()
    if not isinstance(getattr(layer, "weight", None), Tensor):
        found = "nothing" if layer is None else f"a {type(layer).__name__}"
        refuse(type(model).__name__, f"get_output_embeddings() gives {found}, not a linear layer")
    return next(path for path, module in model.named_modules() if module is layer)


def _labels_position(model: nn.Module) -> int | None:
    parameters = inspect.signature(model.forward).parameters.values()
    positional = [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
    return positional.index("labels") if "labels" in positional else None


def _fused_method(model: nn.Module, stock: Callable[..., Any]) -> Any:
    forward = functools.partial(_forward, model, stock)
    vars(forward)["__signature__"] = inspect.signature(stock)
    return forward


@functools.cache
def _fused_class(stock: Any) -> Any:
    """Unlike a forward bound to one model, a subclass also serves copies and DataParallel."""

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return _forward(self, functools.partial(stock.forward, self), *args, **kwargs)

    def __reduce_ex__(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank_fused_model, (stock,), self.__getstate__()

    # The Trainer reads the signature. With functools.wraps, Accelerate would unwrap this too.
    vars(forward)["__signature__"] = inspect.signature(stock.forward)
    forward.__doc__ = stock.forward.__doc__
    # Transformers looks models up by their class's name and module, and saves the name.
    names = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
    methods = {"forward": forward, "__reduce_ex__": __reduce_ex__}
    return type(stock.__name__, (stock,), names | methods)


def _blank_fused_model(stock: Any) -> nn.Module:
    """Pickles name this function."""
    return object.__new__(_fused_class(stock))


def _forward(model: Any, stock_forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    fusion = getattr(model, "_lm_head_fusion", None)  # type(model)(config) makes a stock model
    if fusion is None or not model.training or _labels(fusion, args, kwargs) is None:
        return stock_forward(*args, **kwargs)

    checks = not torch.compiler.is_compiling() and not fusion.is_checked
    output = run_with_lazy_logits(
        model,
        fusion.path,
        Call(type(model).__name__, checks),
        lambda: stock_forward(*args, **kwargs),
    )
    if checks:
        fusion.is_checked = True
    return without_logits(output)


def _labels(fusion: Fusion, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    position = fusion.labels_position
    return args[position] if position is not None and position < len(args) else kwargs.get("labels")
