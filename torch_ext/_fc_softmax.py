"""A fully connected layer and softmax cross-entropy as one op."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.jit import is_scripting

from torch_ext._dtensors import is_dtensor
from torch_ext._library import direct_call

_fc_softmax_loss = direct_call("fc_softmax_loss")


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
    cosine_scale: float | None = None,
    arc_margin: float = 0.0,
    cos_margin: float = 0.0,
    workspace_mib: int = 2048,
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
        cosine_scale: Logits become `cosine_scale * cos(angle between row and class vector)`.
        arc_margin: ArcFace's margin, which is added to the target's angle.
        cos_margin: CosFace's margin, which is taken from the target's cosine.
        workspace_mib: Cap on the memory that grows with rows x classes. Less is only slower.

    Returns:
        The loss in float32, or in float64 for float64 inputs. It is a DTensor if `input` is one.
    """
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
        cosine_scale,
        arc_margin,
        cos_margin,
        float(workspace_mib),
    )
    if not is_scripting():
        refuse_learned("fc_softmax_loss", cosine_scale, arc_margin, cos_margin, softcap)
        if any(map(is_dtensor, arguments[:5])):
            return _loss_of_dtensors(arguments)
    if is_scripting() or is_dynamo_compiling():
        return torch.ops.torch_ext.fc_softmax_loss(*arguments)
    else:
        return _fc_softmax_loss(*arguments)


def _loss_of_dtensors(arguments: tuple[Any, ...]) -> Tensor:
    from torch_ext import _dtensor_calls

    return _dtensor_calls.fc_softmax_loss(*arguments)


def refuse_learned(op: str, *options: object) -> None:
    for option in options:
        if isinstance(option, Tensor) and option.requires_grad:
            raise TypeError(
                f"{op}: expected numbers for cosine_scale, the margins and the other options, but "
                "got a tensor that requires a gradient. It would get none: pass float(value)"
            )
