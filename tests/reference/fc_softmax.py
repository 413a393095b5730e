import math

import torch
import torch.nn.functional as F


def logits(input, weight, bias=None, softcap=None, cosine_scale=None):
    if cosine_scale is not None:
        return cosine_scale * F.linear(F.normalize(input, dim=-1), F.normalize(weight, dim=-1))
    result = F.linear(input, weight, bias)
    return result if softcap is None else softcap * torch.tanh(result / softcap)


def with_margin(cosine, arc_margin, cos_margin):
    sine = (1 - cosine * cosine).clamp_min(1e-30).sqrt()
    turned = cosine * math.cos(arc_margin) - sine * math.sin(arc_margin)
    past_pi = cosine - arc_margin * math.sin(arc_margin)
    return torch.where(cosine > -math.cos(arc_margin), turned, past_pi) - cos_margin


def fc_softmax_loss(
    input,
    weight,
    target,
    bias=None,
    class_weight=None,
    reduction="mean",
    ignore_index=-100,
    label_smoothing=0.0,
    z_loss=0.0,
    softcap=None,
    cosine_scale=None,
    arc_margin=0.0,
    cos_margin=0.0,
):
    shape = target.shape
    input, target = input.reshape(target.numel(), weight.shape[1]), target.reshape(-1).long()
    counted = target != ignore_index
    column = torch.where(counted, target, 0).unsqueeze(1)
    if arc_margin or cos_margin:
        # Only the targets' cosines change, in place, as in InsightFace.
        scores = F.linear(F.normalize(input, dim=-1), F.normalize(weight, dim=-1))
        rows = torch.arange(len(input), device=input.device).unsqueeze(1)
        scores[rows, column] = with_margin(scores[rows, column], arc_margin, cos_margin).to(scores)
        scores = scores * cosine_scale
    else:
        scores = logits(input, weight, bias, softcap, cosine_scale)

    options = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    loss = F.cross_entropy(scores, target, class_weight, reduction=reduction, **options)
    if z_loss:
        row_weights = counted * (1 if class_weight is None else class_weight[column[:, 0]])
        extra = z_loss * scores.logsumexp(1) ** 2 * row_weights
        loss = loss + (extra if reduction == "none" else extra.sum()) / (
            row_weights.sum() if reduction == "mean" else 1
        )
    return loss.reshape(shape) if reduction == "none" else loss
