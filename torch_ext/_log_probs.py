"""A fully connected layer's log-probabilities and entropy as one op."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.jit import is_scripting

from torch_ext._compat import exportable_tuple
from torch_ext._cosine import number_of
from torch_ext._dtensors import is_dtensor
from torch_ext._fc_softmax import refuse_learned


class LogProbs(NamedTuple):
    """What `fc_log_probs` and a head's `log_probs` return.

    Attributes:
        log_probs: Of the given ids, in their shape.
        logsumexp: `[...]`, of each row's logits.
        entropy: `[...]`, in nats, or None if it was not asked for.
    """

    log_probs: Tensor
    logsumexp: Tensor
    entropy: Tensor | None


exportable_tuple(LogProbs, "torch_ext.LogProbs")


def fc_log_probs(
    input: Tensor,
    weight: Tensor,
    ids: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    softcap: float | None = None,
    temperature: float = 1.0,
    entropy: bool = False,
    workspace_mib: float | int | None = None,
) -> LogProbs:
    """`F.linear(input, weight, bias).log_softmax(-1)` at `ids`, without the full logits.

    Args:
        input: `[..., D]`.
        weight: `[C, D]`, as in `nn.Linear`. A DTensor that is split by class stays so.
        ids: `[...]` or `[..., K]`, class ids of any integer dtype. They may repeat within a row.
        bias: `[C]`.
        ignore_index: This id gives 0.
        softcap: Logits become `softcap * tanh(logits / softcap)`.
        temperature: Divides the logits, after any softcap.
        entropy: Whether to compute each row's entropy too.
        workspace_mib: As in `fc_softmax_loss`.

    Returns:
        `(log_probs, logsumexp, entropy)` in float32, or in float64 for float64 inputs. All three
        are differentiable. They are DTensors if `input` is one.
    """
    workspace = number_of(workspace_mib)
    arguments = input, weight, ids, bias, ignore_index, softcap, temperature, entropy, workspace
    if not is_scripting():
        refuse_learned("fc_log_probs", softcap, temperature)
        if any(map(is_dtensor, arguments[:4])):
            return _log_probs_of_dtensors(arguments)
    log_probs, logsumexp, entropies = torch.ops.torch_ext.fc_log_probs(*arguments)
    return LogProbs(log_probs, logsumexp, entropies if entropy else None)


def _log_probs_of_dtensors(arguments: tuple[Any, ...]) -> LogProbs:
    from torch_ext import _dtensor_calls

    return LogProbs(*_dtensor_calls.fc_log_probs(*arguments))
