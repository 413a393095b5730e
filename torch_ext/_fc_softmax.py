"""A fully connected layer and softmax cross-entropy as one op."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.jit import is_scripting

from torch_ext import _library  # noqa: F401 (it registers the ops)
from torch_ext._cosine import (
    NumberOrTensor,
    as_tensor_if_changing,
    number_of,
    split_margin,
    split_scale,
)
from torch_ext._dtensors import is_dtensor


def fc_softmax_loss(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    class_weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    cosine_scale: NumberOrTensor = None,
    arc_margin: NumberOrTensor = 0.0,
    cos_margin: NumberOrTensor = 0.0,
    workspace_mib: float | int | None = None,
    temperature: float = 1.0,
) -> Tensor:
    """`F.cross_entropy(F.linear(input, weight, bias), target)`, without the full logits.

    Args:
        input: `[..., D]`.
        weight: `[C, D]`, as in `nn.Linear`. A DTensor that is split by class stays so.
        target: `[...]`, class ids of any integer dtype.
        bias: `[C]`.
        class_weight: `[C]`, `F.cross_entropy`'s `weight`.
        reduction: "mean", "sum" or "none".
        ignore_index: Rows with this target count for nothing.
        label_smoothing: As in `F.cross_entropy`.
        z_loss: Adds `z_loss * logsumexp ** 2` to each counted row, times its class weight.
        softcap: Logits become `softcap * tanh(logits / softcap)`.
        cosine_scale: Logits become `cosine_scale * cos(angle between row and class vector)`. It
            may be a tensor of one element, which gets a gradient.
        arc_margin: ArcFace's margin, which is added to the target's angle. It may be a tensor,
            a scalar or of `target`'s shape, which gets a gradient.
        cos_margin: CosFace's margin, which is taken from the target's cosine. It may be such a
            tensor too.
        workspace_mib: Cap on the memory that grows with rows x classes. Less is only slower. None
            takes the least that keeps the full speed.
        temperature: Divides the logits, after any softcap.

    Returns:
        The loss in float32, or in float64 for float64 inputs. It is a DTensor if `input` is one.
    """
    if not is_scripting():
        refuse_learned("fc_softmax_loss", label_smoothing, z_loss, softcap, temperature)
        tensors = input, weight, target, bias, class_weight, cosine_scale, arc_margin, cos_margin
        on_mesh = any(map(is_dtensor, tensors))
        # On a mesh, ranks that compile and ranks that do not must pass the same tensors.
        if is_dynamo_compiling() and cosine_scale is not None and not on_mesh:
            cosine_scale = as_tensor_if_changing(cosine_scale, input.device)
            arc_margin = as_tensor_if_changing(arc_margin, input.device)
            cos_margin = as_tensor_if_changing(cos_margin, input.device)
    scale, scale_tensor = split_scale(cosine_scale)
    arc, arc_tensor = split_margin(arc_margin)
    cos, cos_tensor = split_margin(cos_margin)
    arguments = (
        input,
        weight,
        target,
        bias,
        class_weight,
        reduction,
        ignore_index,
        label_smoothing,
        z_loss,
        softcap,
        scale,
        arc,
        cos,
        number_of(workspace_mib),
        temperature,
        scale_tensor,
        arc_tensor,
        cos_tensor,
    )
    if not is_scripting():  # noqa: SIM102 (TorchScript skips only this form)
        if on_mesh:
            return _loss_of_dtensors(arguments)
    return torch.ops.torch_ext.fc_softmax_loss(*arguments)


def _loss_of_dtensors(arguments: tuple[Any, ...]) -> Tensor:
    from torch_ext import _dtensor_calls

    return _dtensor_calls.fc_softmax_loss(*arguments)


def refuse_learned(op: str, *options: object) -> None:
    for option in options:
        if isinstance(option, Tensor) and option.requires_grad:
            raise TypeError(
                f"{op}: expected a number, but got a tensor that requires a gradient. Of the "
                "options, only cosine_scale and the margins get one: pass float(value)"
            )
