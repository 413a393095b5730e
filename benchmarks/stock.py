"""The loss in stock PyTorch, in the form that suits eager mode or torch.compile best."""

import functools
import math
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


def inverse_norms(weight: Tensor) -> Tensor:
    return weight.norm(dim=1).clamp_min(1e-12).reciprocal()


def radial_share(grad: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    """The multiple of each class vector that normalising takes out of its gradient."""
    return (grad * weight).sum(1, keepdim=True) * scales.square()[:, None]


class DropRadialGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, weight: Tensor, scales: Tensor) -> Tensor:
        context.save_for_backward(weight, scales)
        return weight.view_as(weight)

    @staticmethod
    def backward(context, grad: Tensor):
        weight, scales = context.saved_tensors
        return grad - weight * radial_share(grad, weight, scales), None


def cosine_logits_to_compile(input: Tensor, weight: Tensor, cosine_scale: float) -> Tensor:
    """Inductor scales the logits in passes that it makes anyway, so the weight needs no copy."""
    scales = inverse_norms(weight.detach())
    dots = F.linear(cosine_scale * F.normalize(input), DropRadialGradient.apply(weight, scales))
    return dots * scales.to(dots.dtype)


def is_target(target: Tensor, classes: int) -> Tensor:
    return torch.arange(classes, device=target.device) == target[:, None]


class PickTargets(torch.autograd.Function):
    """A gather whose gradient Inductor can fuse."""

    @staticmethod
    def forward(context, logits: Tensor, target: Tensor) -> Tensor:
        context.save_for_backward(target)
        context.classes = logits.size(1)
        return logits.gather(1, target[:, None])[:, 0]

    @staticmethod
    def backward(context, grad: Tensor):
        return grad[:, None].where(is_target(*context.saved_tensors, context.classes), 0), None


def with_margins(logits: Tensor, cosine_scale: float, arc_margin: float, cos_margin: float):
    cosines = logits / cosine_scale
    turned = reference.with_margin(cosines, arc_margin, 0) if arc_margin else cosines
    return (cosine_scale * (turned - cos_margin)).to(logits.dtype)


def weights_of_rows(target: Tensor, class_weight: Tensor | None) -> Tensor:
    counted = target >= 0
    return counted if class_weight is None else counted * class_weight[target.clamp_min(0)]


def reduce_rows(losses: Tensor, weights: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / weights.sum()


def margin_loss_to_compile(logits, target, class_weight, margins, z_loss, smoothing, reduction):
    """Leaves the logits as they are. To change the targets', Inductor would copy all of them."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    classes, weights = logits.size(1), weights_of_rows(target, class_weight)
    plain = PickTargets.apply(logits, target.clamp_min(0))
    changed = with_margins(plain, *margins)
    rivals = logits.masked_fill(is_target(target, classes), -math.inf).logsumexp(1)
    logsumexp = torch.logaddexp(rivals, changed)
    losses = weights * ((1 - smoothing) * (logsumexp - changed) + z_loss * logsumexp.square())
    if smoothing:
        each = logits.new_ones(classes) if class_weight is None else class_weight
        gaps = each.sum() * logsumexp - (logits * each).sum(1) + weights * (plain - changed)
        losses = losses + smoothing / classes * gaps * (target >= 0)
    return reduce_rows(losses, weights, reduction)


def loss_of_logits(
    logits,
    target,
    class_weight,
    cosine_scale,
    z_loss=0.0,
    arc_margin=0.0,
    cos_margin=0.0,
    label_smoothing=0.0,
    reduction="mean",
):
    """Rows with a target of -100 are ignored."""
    if arc_margin or cos_margin:
        margins = cosine_scale, arc_margin, cos_margin
        if torch.compiler.is_compiling():
            return margin_loss_to_compile(
                logits, target, class_weight, margins, z_loss, label_smoothing, reduction
            )
        places = torch.arange(len(target), device=target.device), target.clamp_min(0)
        logits[places] = with_margins(logits[places], *margins)  # in place, as in InsightFace
    loss = F.cross_entropy(
        logits, target, class_weight, reduction=reduction, label_smoothing=label_smoothing
    )
    if not z_loss:
        return loss
    weights = weights_of_rows(target, class_weight)
    return loss + reduce_rows(logits.logsumexp(1).square() * weights * z_loss, weights, reduction)


def loss(softcap=None, cosine_scale=None, **options: object) -> Callable[..., Tensor]:
    """Unlike the tests' reference, it makes no call that these options can do without."""

    def stock_loss(input, weight, target, bias=None, class_weight=None):
        if cosine_scale is not None and torch.compiler.is_compiling():
            scores = cosine_logits_to_compile(input, weight, cosine_scale)
        else:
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


def sampled_arcface(
    input: Tensor, weight: Tensor, target: Tensor, sample: Tensor, arcface: Callable = _arcface
) -> Tensor:
    columns = torch.searchsorted(sample, target)
    return arcface(input, weight.index_select(0, sample), columns)
