import math

import torch
import torch.nn.functional as F


def logits(input, weight, bias=None, softcap=None, cosine_scale=None, temperature=1.0):
    if cosine_scale is not None:
        result = cosine_scale * F.linear(F.normalize(input, dim=-1), F.normalize(weight, dim=-1))
    else:
        result = F.linear(input, weight, bias)
        result = result if softcap is None else softcap * torch.tanh(result / softcap)
    return result if temperature == 1 else result / temperature


def with_margin(cosine, arc_margin, cos_margin):
    library = torch if torch.is_tensor(arc_margin) else math
    arc_cos, arc_sin = library.cos(arc_margin), library.sin(arc_margin)
    sine = (1 - cosine * cosine).clamp_min(1e-30).sqrt()
    turned = cosine * arc_cos - sine * arc_sin
    past_pi = (cosine <= -arc_cos) & (arc_margin > 0)
    below_zero = (cosine >= arc_cos) & (arc_margin < 0)
    turned = torch.where(past_pi, cosine - arc_margin * arc_sin, turned)
    return turned.masked_fill(below_zero, 1) - cos_margin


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
    temperature=1.0,
    log_q=None,
):
    """`log_q` is the sampling correction of each class."""
    shape = target.shape
    input, target = input.reshape(target.numel(), weight.shape[1]), target.reshape(-1).long()
    counted = target != ignore_index
    column = torch.where(counted, target, 0).unsqueeze(1)
    if any(torch.is_tensor(margin) or margin for margin in (arc_margin, cos_margin)):
        margins = [m.reshape(-1, 1) if torch.is_tensor(m) else m for m in (arc_margin, cos_margin)]
        # Only the targets' cosines change, in place, as in InsightFace.
        scores = F.linear(F.normalize(input, dim=-1), F.normalize(weight, dim=-1))
        rows = torch.arange(len(input), device=input.device).unsqueeze(1)
        scores[rows, column] = with_margin(scores[rows, column], *margins).to(scores)
        scores = scores * (cosine_scale / temperature)
    else:
        scores = logits(input, weight, bias, softcap, cosine_scale, temperature)
    if log_q is not None:
        scores = scores - log_q.expand_as(scores).scatter(1, column, 0)

    options = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    loss = F.cross_entropy(scores, target, class_weight, reduction=reduction, **options)
    if z_loss:
        row_weights = counted * (1 if class_weight is None else class_weight[column[:, 0]])
        extra = z_loss * scores.logsumexp(1) ** 2 * row_weights
        loss = loss + (extra if reduction == "none" else extra.sum()) / (
            row_weights.sum() if reduction == "mean" else 1
        )
    return loss.reshape(shape) if reduction == "none" else loss


def fc_log_probs(input, weight, ids, bias=None, ignore_index=-100, entropy=False, **options):
    """`options` are those of `logits`."""
    scores = logits(input, weight, bias, **options)
    every = scores.log_softmax(-1)
    columns = ids.long() if ids.dim() == input.dim() else ids.long().unsqueeze(-1)
    ignored = columns == ignore_index
    chosen = every.gather(-1, columns.masked_fill(ignored, 0)).masked_fill(ignored, 0)
    terms = -every.exp() * every.masked_fill(every.isneginf(), 0)
    return chosen.view(ids.shape), scores.logsumexp(-1), terms.sum(-1) if entropy else None


def is_excluded(exclude, classes):
    """`[..., classes]`, from `[..., E]` ids."""
    return (exclude.unsqueeze(-1) == torch.arange(classes, device=exclude.device)).any(-2)


def target_rank(scores, target, excluded=False, ignore_index=-100):
    ignored = target == ignore_index
    own = scores.gather(-1, target.long().masked_fill(ignored, 0).unsqueeze(-1))
    beaten_by = (scores > own) & ~torch.as_tensor(excluded, device=scores.device)
    return beaten_by.sum(-1).masked_fill(ignored | own[..., 0].isnan(), scores.size(-1))
