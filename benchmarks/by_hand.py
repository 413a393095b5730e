"""The float32 loss and topk in PyTorch, tuned by hand for a CPU.

They take the classes a tile at a time, so that the passes over the logits run in cache. Like ours,
they use the logits' memory again in the next call, so only one call may be under way.
"""

import functools
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import stock

GROUP = 32  # topk looks at the maximum of this many logits before it looks at any of them


@functools.lru_cache(maxsize=1)
def workspace(elements: int) -> Tensor:
    return torch.empty(elements)


def tile_width(rows: int) -> int:
    """A MiB of logits for each thread, unless that would make the products too thin."""
    return max(512, 2**18 * torch.get_num_threads() // rows // GROUP * GROUP)


def tiles_of(rows: int, classes: int) -> Iterator[tuple[slice, Tensor]]:
    """Each tile's classes, and the room for its logits."""
    width = tile_width(rows)
    for number, room in enumerate(workspace(rows * classes).split(rows * width)):
        yield slice(number * width, (number + 1) * width), room.view(rows, -1)


def targets_by_tile(columns: Tensor, classes: int) -> list[tuple[Tensor, Tensor]]:
    """The rows whose target is in each tile, and its column there."""
    width = tile_width(len(columns))
    columns, rows = columns.sort()
    bounds = torch.searchsorted(columns, torch.arange(0, classes + width, width).clamp_max(classes))
    parts = (values.tensor_split(bounds)[1:-1] for values in (rows, columns % width))
    return list(zip(*parts, strict=True))


def merged_logsumexp(maxima: list[Tensor], sums: list[Tensor]) -> Tensor:
    return torch.stack(sums).log_().add_(torch.stack(maxima)).logsumexp(0)


class RivalsAndTarget(torch.autograd.Function):
    """Each row's logsumexp without its target, and the target's logit.

    That logit is zero if the row's column lies outside the weight.
    """

    @staticmethod
    def forward(context, input: Tensor, weight: Tensor, columns: Tensor, normalize: bool):
        tiles = list(tiles_of(len(input), len(weight)))
        targets = targets_by_tile(columns, len(weight))
        scales = stock.inverse_norms(weight) if normalize else None
        target_logits, maxima, sums = input.new_zeros(len(input)), [], []
        for (part, logits), places in zip(tiles, targets, strict=True):
            torch.mm(input, weight[part].T, out=logits)
            if normalize:
                logits.mul_(scales[part])
            if len(places[0]):
                target_logits[places[0]] = logits[places]
                logits[places] = torch.finfo(logits.dtype).min
            maxima.append(logits.amax(1, keepdim=True))
            sums.append(logits.sub_(maxima[-1]).exp_().sum(1, keepdim=True))
        rivals = merged_logsumexp(maxima, sums)
        context.tiles, context.targets = tiles, targets
        context.save_for_backward(input, weight, scales, torch.stack(maxima).sub_(rivals).exp_())
        return rivals[:, 0], target_logits

    @staticmethod
    def backward(context, grad_rivals: Tensor, grad_target: Tensor):
        input, weight, scales, shares = context.saved_tensors
        grad_input, grad_weight = torch.zeros_like(input), torch.empty_like(weight)
        factors = shares * grad_rivals[:, None]
        for (part, grad), places, factor in zip(
            context.tiles, context.targets, factors, strict=True
        ):
            grad.mul_(factor)
            if len(places[0]):
                grad[places] = grad_target[places[0]]
            if scales is not None:
                grad.mul_(scales[part])
            vectors = weight[part]
            grad_input.addmm_(grad, vectors)
            sums = torch.mm(grad.T, input, out=grad_weight[part])
            if scales is not None:
                sums.addcmul_(vectors, stock.radial_share(sums, vectors, scales[part]), value=-1)
        return grad_input, grad_weight, None, None


def rivals_and_target(input, weight, columns, cosine_scale=None) -> tuple[Tensor, Tensor]:
    if cosine_scale is not None:
        input = cosine_scale * F.normalize(input)
    return RivalsAndTarget.apply(input, weight, columns, cosine_scale is not None)


def mean_loss(rivals: Tensor, target_logits: Tensor, cosine_scale=None, arc_margin=0.0) -> Tensor:
    if arc_margin:
        target_logits = stock.with_margins(target_logits, cosine_scale, arc_margin, 0)
    return F.softplus(rivals - target_logits).mean()


def loss(input, weight, target, cosine_scale=None, arc_margin=0.0) -> Tensor:
    parts = rivals_and_target(input, weight, target, cosine_scale)
    return mean_loss(*parts, cosine_scale, arc_margin)


def topk(input: Tensor, weight: Tensor, bias: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """A row's best classes lie in its best groups, so only those go through `torch.topk`."""
    rows, width = len(input), tile_width(len(input))
    count, groups = math.ceil(len(weight) / width), width // GROUP
    all_logits = workspace(count * rows * width).view(count, rows, width)
    group_maxima, maxima, sums = [], [], []
    for logits, vectors, offsets in zip(
        all_logits, weight.split(width), bias.split(width), strict=True
    ):
        torch.mm(input, vectors.T, out=logits[:, : len(vectors)]).add_(offsets)
        logits[:, len(vectors) :] = -math.inf
        group_maxima.append(logits.view(rows, GROUP, groups).amax(1))
        maxima.append(group_maxima[-1].amax(1, keepdim=True))
        sums.append(logits.sub(maxima[-1]).exp_().sum(1, keepdim=True))
    best = torch.cat(group_maxima, 1).topk(min(k, count * groups), sorted=False).indices[..., None]
    tile, column = best // groups, best % groups + torch.arange(0, width, groups)
    values, places = all_logits[tile, torch.arange(rows)[:, None, None], column].flatten(1).topk(k)
    classes = (tile * width + column).flatten(1).gather(1, places)
    return values - merged_logsumexp(maxima, sums), classes
