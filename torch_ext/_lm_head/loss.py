"""Cross-entropy of logits that are given by their factors."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torch_ext._fc_softmax import fc_softmax_loss
from torch_ext._log_probs import fc_log_probs

# A sum of products is computed for a block of classes at a time. Smaller blocks would leave a GPU
# idle, and compilers unroll the loop.
BLOCK_LOGITS, MAX_BLOCKS = 1 << 21, 32


class Factors(NamedTuple):
    """The logits `sum(input @ weight.T) + bias`, and then any softcap. LoRA adds a product."""

    inputs: list[Tensor]
    weights: list[Tensor]
    bias: Tensor | None
    softcap: float | None


def multiply_out(factors: Factors) -> Tensor:
    """The logits, in float32 or wider."""
    inputs, weights, bias, softcap = factors
    logits = F.linear(inputs[0], weights[0])
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    for input, weight in zip(inputs[1:], weights[1:], strict=True):
        logits = logits + F.linear(input, weight)
    if bias is not None:
        logits = logits + bias
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def cross_entropy(
    factors: Factors,
    target: Tensor,
    class_weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """As `F.cross_entropy(multiply_out(factors), ...)`, for inputs of `[rows, features]`."""
    inputs, weights, bias, softcap = factors
    if len(weights) == 1:
        return fc_softmax_loss(
            inputs[0],
            weights[0],
            target,
            None if bias is None else bias.to(weights[0].dtype),
            class_weight,
            reduction,
            ignore_index,
            label_smoothing,
            softcap=softcap,
        )

    # The fused op takes one product. Joining the weights for it would copy a frozen one, and give
    # the copy a gradient.
    classes = len(weights[0])
    if class_weight is None:
        class_weight = torch.ones(classes, device=target.device)
    counted = target != ignore_index
    ids = target.long() * counted
    row_weight = class_weight.index_select(0, ids) * counted  # also refuses bad ids
    smoothing = class_weight * (label_smoothing / classes) if label_smoothing else None
    logsumexp, target_logit, smoothed = _statistics_by_blocks(factors, ids, smoothing)
    losses = (1 - label_smoothing) * row_weight * (logsumexp - target_logit)
    if smoothing is not None:
        losses = losses + smoothing.sum() * logsumexp - smoothed
    losses = torch.where(counted, losses, 0)
    if reduction == "none":
        return losses
    return losses.sum() / row_weight.sum() if reduction == "mean" else losses.sum()


def logsumexp(factors: Factors) -> Tensor:
    inputs, weights, bias, softcap = factors
    ids = inputs[0].new_zeros(len(inputs[0]), dtype=torch.long)
    if len(weights) > 1:
        return _statistics_by_blocks(factors, ids, None)[0]
    bias = None if bias is None else bias.to(weights[0].dtype)
    return fc_log_probs(inputs[0], weights[0], ids, bias, softcap=softcap).logsumexp


def _statistics_by_blocks(
    factors: Factors, ids: Tensor, smoothing: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's logsumexp, its logit at `ids`, and the sum of its logits times `smoothing`."""
    inputs, weights, bias, softcap = factors
    classes = len(weights[0])
    blocks = min(MAX_BLOCKS, 1 + len(ids) * classes // BLOCK_LOGITS)
    width = -(-classes // blocks)
    if bias is not None:  # a block of masked classes must not have a logsumexp of -inf
        bias = bias.clamp(min=torch.finfo(bias.dtype).min)

    statistics = []
    for number, parts in enumerate(zip(*[each.split(width) for each in weights], strict=True)):
        span = slice(number * width, (number + 1) * width)
        statistics.append(
            checkpoint(
                _block_statistics,
                Factors(inputs, list(parts), None if bias is None else bias[span], softcap),
                ids - span.start,
                None if smoothing is None else smoothing[span],
                use_reentrant=False,
                preserve_rng_state=False,
            )
        )
    logsumexps, target_logits, sums = torch.stack(statistics, 1)
    return logsumexps.logsumexp(0), target_logits.sum(0), sums.sum(0)


def _block_statistics(factors: Factors, ids: Tensor, smoothing: Tensor | None) -> Tensor:
    logits = multiply_out(factors)
    columns = ids.clamp(0, logits.size(1) - 1)
    picked = torch.where(columns == ids, logits.gather(1, columns[:, None])[:, 0], 0)
    smoothed = torch.zeros_like(picked) if smoothing is None else (logits * smoothing).sum(1)
    return torch.stack([logits.logsumexp(1), picked, smoothed])
