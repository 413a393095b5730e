"""`cosine_scale` and the margins, each of which an op takes as a number or as a tensor.

All of this is scriptable.
"""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.jit import is_scripting

COSINE_OPTIONS = "cosine_scale", "arc_margin", "cos_margin"

# TorchScript takes no int for a float, and can narrow this type only once None is ruled out.
NumberOrTensor = float | int | Tensor | None


def number_of(value: float | int | None) -> float | None:
    return None if value is None else float(value)


def split(value: NumberOrTensor) -> tuple[float | None, Tensor | None]:
    """At most one of the two is not None."""
    if value is None:
        return None, None
    if isinstance(value, Tensor):
        return None, value
    return float(value), None


def split_scale(scale: NumberOrTensor) -> tuple[float | None, Tensor | None]:
    """The op's two arguments for it. Beside a tensor, the number is 1."""
    number, tensor = split(scale)
    return number if tensor is None else 1.0, tensor


def split_margin(margin: NumberOrTensor) -> tuple[float, Tensor | None]:
    number, tensor = split(margin)
    return 0.0 if number is None else number, tensor


def as_tensor(value: NumberOrTensor, device: torch.device) -> Tensor | None:
    number, tensor = split(value)
    # Of the ways to make it, only a product keeps the number out of a compiled graph.
    return tensor if number is None else torch.ones([], dtype=torch.float64, device=device) * number


def as_tensor_if_changing(value: NumberOrTensor, device: torch.device) -> NumberOrTensor:
    """An op's numbers are constants of a compiled graph, which a schedule would compile anew."""
    if not is_scripting():  # noqa: SIM102 (TorchScript skips only this form)
        if is_dynamo_compiling() and isinstance(value, float) and not _is_constant(value):
            return as_tensor(value, device)
    return value


def _is_constant(number: float) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return has_static_value(number)
