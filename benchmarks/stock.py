"""The loss in stock PyTorch, as its users write it."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from tests.reference import fc_softmax as reference

ARCFACE = {"cosine_scale": 64.0, "arc_margin": 0.5}


def logits(input, weight, bias=None, softcap=None, cosine_scale=None):
    if cosine_scale is None:
        return reference.logits(input, weight, bias, softcap)
    return F.linear(cosine_scale * F.normalize(input), F.normalize(weight))


def loss_of_logits(
    logits,
    target,
    class_weight,
    cosine_scale,
    z_loss=0.0,
    arc_margin=0.0,
    cos_margin=0.0,
    **options,
):
    """Changes the targets' logits in place, as InsightFace does."""
    if arc_margin or cos_margin:
        places = torch.arange(len(target), device=target.device), target.clamp_min(0)
        cosines = logits[places] / cosine_scale
        turned = reference.with_margin(cosines, arc_margin, 0) if arc_margin else cosines
        logits[places] = (cosine_scale * (turned - cos_margin)).to(logits.dtype)
    loss = F.cross_entropy(logits, target, class_weight, **options)
    if not z_loss:
        return loss
    counts = target >= 0
    if class_weight is not None:
        counts = counts * class_weight[target.clamp_min(0)]
    extra = logits.logsumexp(1).square() * counts * z_loss
    reduction = options.get("reduction", "mean")
    if reduction == "none":
        return loss + extra
    return loss + (extra.sum() if reduction == "sum" else extra.sum() / counts.sum())


def loss(softcap=None, cosine_scale=None, **options: object) -> Callable[..., Tensor]:
    """Unlike the tests' reference, it makes no call that these options can do without."""

    def stock_loss(input, weight, target, bias=None, class_weight=None):
        scores = logits(input, weight, bias, softcap, cosine_scale)
        return loss_of_logits(scores, target, class_weight, cosine_scale, **options)

    return stock_loss


def chunked_losses(sizes: list[int], **options: object) -> dict[str, Callable[..., Tensor]]:
    """F.linear_cross_entropy at each chunk size, where PyTorch has it and it can do the job."""
    if not hasattr(F, "linear_cross_entropy") or options.keys() - {"reduction"}:
        return {}

    def chunked(chunking, input, weight, target, bias=None, class_weight=None):
        return F.linear_cross_entropy(
            input,
            weight,
            target,
            linear_bias=bias,
            weight=class_weight,
            options=chunking,
            **options,
        )

    return {
        f"chunked by {size}": functools.partial(
            chunked, torch.nn.LinearCrossEntropyOptions(batch_chunk_size=size, chunking_method=None)
        )
        for size in sizes
    }


def draw_classes(target: Tensor, classes: int, rate: float, least: int = 0) -> Tensor:
    """Partial FC's sample: the targets, and random other classes up to a share of `rate`."""
    scores = torch.rand(classes, device=target.device).index_fill_(0, target, 2)
    count = max(round(rate * classes), least)
    return scores.topk(count, sorted=False).indices.sort().values


_arcface = loss(**ARCFACE)


def sampled_arcface(input: Tensor, weight: Tensor, target: Tensor, sample: Tensor) -> Tensor:
    columns = torch.searchsorted(sample, target)
    return _arcface(input, weight.index_select(0, sample), columns)
