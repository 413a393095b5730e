"""Random cases of the shuffle, min/max and scatter."""

import torch
import torch.nn.functional as F

import torch_ext as te
from benchmarks.draw.dice import Dice, Draw
from tests.reference import channel_shuffle
from tests.reference.scatter import REDUCTIONS, TORCH_NAMES


def shuffle_last_dimension(input, groups):
    """Keeps channels_last, which the plain reference and compiled F.channel_shuffle lose."""
    pixels = input.movedim(1, -1).unflatten(-1, (groups, -1))
    return pixels.transpose(-1, -2).flatten(-2).movedim(-1, 1)


def stock_shuffles(dice: Dice) -> dict:
    last = dice.layout == "permuted"
    by_views = shuffle_last_dimension if last else channel_shuffle.channel_shuffle
    return {"views": by_views, "F.channel_shuffle": F.channel_shuffle}


def shuffle(dice: Dice) -> Draw:
    dice.allow_integers()
    groups = dice.choice([2, 2, 3, 4, 8])
    input = dice.tensor(*dice.images(groups))
    dice.want_gradients(input)

    def bind(function):
        return lambda input: function(input, groups)

    return Draw(
        f"channel_shuffle {list(input.shape)} in {groups}",
        [input],
        bind(te.channel_shuffle),
        {name: bind(function) for name, function in stock_shuffles(dice).items()},
        cpp=("channel_shuffle", {"groups": groups}),
    )


def shuffle_module(dice: Dice) -> Draw:
    dice.allow_integers()
    groups, split = dice.choice([2, 2, 2, 3, 4]), dice.chance(0.6)
    batch, channels, *sides = dice.images(groups)
    first = dice.choice([channels // 2, channels // 2, dice.randint(1, channels - 1), channels])
    inputs = [dice.tensor(batch, width, *sides) for width in (first, channels - first) if width]
    dice.want_gradients(*inputs)

    def peer(function):
        return lambda *inputs: channel_shuffle.concat_shuffle(inputs, groups, split, function)

    return Draw(
        f"ChannelShuffle {[batch, channels, *sides]} from {first} in {groups}" + " split" * split,
        inputs,
        te.ChannelShuffle(channels, groups, split),
        {name: peer(function) for name, function in stock_shuffles(dice).items()},
        cpp=("concat_shuffle", {"groups": groups, "channels": channels, "split": split}),
    )


def operands(dice: Dice) -> list[torch.Tensor]:
    shape = dice.images()
    broadcast = [dice.choice([1, size]) for size in shape][dice.randint(0, len(shape)) :]
    shapes = dice.sample([shape, shape if dice.chance(0.4) else broadcast], 2)
    return [dice.tensor(*shape) for shape in shapes]


def extremum(dice: Dice) -> Draw:
    dice.allow_integers()
    name, ties = dice.choice(["minimum", "maximum"]), dice.choice(["first", "first", "split"])
    x, y = operands(dice)
    dice.want_gradients(x, y)
    ours, peer = getattr(te, name), getattr(torch, name)
    return Draw(
        f"{name} {list(x.shape)}, {list(y.shape)} ties {ties}",
        [x, y],
        lambda x, y: ours(x, y, ties),
        {"eager": lambda x, y: peer(x, y)},
        cpp=("extremum", {"maximum": name == "maximum", "ties": ties}),
        same_gradients=ties == "split",
    )


def extremum_grad(dice: Dice) -> Draw:
    name, ties = dice.choice(["minimum", "maximum"]), dice.choice(["first", "first", "split"])
    x, y = operands(dice)
    ours = getattr(te, f"{name}_grad")

    def peer(multiply):
        def gradients(x, y, grad):
            wins = x >= y if name == "maximum" else x <= y
            to_x = grad * wins if multiply else grad.where(wins, 0)
            if ties == "split":
                to_x = to_x.addcmul_(grad, x == y, value=-0.5)
            return to_x.sum_to_size(x.shape), (grad - to_x).sum_to_size(y.shape)

        return gradients

    return Draw(
        f"{name}_grad {list(x.shape)}, {list(y.shape)} ties {ties}",
        [x, y, dice.tensor(*torch.broadcast_shapes(x.shape, y.shape))],
        lambda x, y, grad: ours(x, y, grad, ties),
        {"where": peer(False), "product": peer(True)},
        cpp=("extremum_grad", {"maximum": name == "maximum", "ties": ties}),
    )


def scatter(dice: Dice) -> Draw:
    reduce = dice.choice(REDUCTIONS)
    if reduce != "mean":  # PyTorch's count would wrap around in the narrow types
        dice.allow_integers()
    include_self = reduce is None or dice.chance(0.75)
    room = dice.elements() / 3
    others = [dice.size(1, min(512, room**0.5)) for _ in range(dice.choice([0, 1, 1, 1, 2]))]
    dim, width = dice.randint(0, len(others)), torch.Size(others).numel()
    count = max(1, round(room / width))
    places = dice.size(max(1, count / 1000), 3 * count)
    source, output = ([*others[:dim], size, *others[dim:]] for size in (count, places))
    expanded = not others or dice.chance(0.5)
    drawn = [size if axis == dim or not expanded else 1 for axis, size in enumerate(source)]
    index = torch.randint(places, drawn, device=dice.device)
    if ordered := dice.chance(0.15):
        index = index.sort(dim).values
    own_index = index.to(dice.choice([torch.int64, torch.int64, torch.int32]))
    values = {"mean": 1, "spread": 0.02} if reduce == "prod" else {}  # or products would vanish
    input, src = dice.tensor(*output, **values), dice.tensor(*source, **values)
    dice.want_gradients(input, src)
    adds, name = reduce == "sum" and include_self, TORCH_NAMES.get(reduce, "")

    def by_scatter(input, src, own_index, index, row_index):
        if reduce is None or adds:
            return (input.scatter_add if adds else input.scatter)(dim, index, src)
        return input.scatter_reduce(dim, index, src, name, include_self=include_self)

    def by_index(input, src, own_index, index, row_index):
        if reduce is None or adds:
            return (input.index_add if adds else input.index_copy)(dim, row_index, src)
        return input.index_reduce(dim, row_index, src, name, include_self=include_self)

    # index_reduce has no sum, and fails an internal assertion on 16-bit rows of one element.
    by_rows = expanded and (reduce != "sum" or adds) and not (others and width == 1)
    notes = (
        " sorted" * ordered + " int32" * (own_index is not index) + " alone" * (not include_self)
    )
    return Draw(
        f"scatter {reduce or 'replace'} {source} into {output} along {dim} by {drawn}{notes}",
        [
            input,
            src,
            own_index.expand(source),
            index.expand(source),
            index.flatten() if by_rows else None,
        ],
        lambda input, src, index, *_: te.scatter(input, dim, index, src, reduce, include_self),
        {"scatter": by_scatter} | ({"index": by_index} if by_rows else {}),
        compiled_peer="index" if by_rows and (reduce is None or adds) else None,
        cpp=("scatter", {"dim": dim, "reduce": name, "include_self": include_self}),
        same_gradients=reduce is not None and (include_self or reduce not in ("max", "min")),
    )


FAMILIES = {
    "shuffle": [shuffle, shuffle_module],
    "minmax": [extremum, extremum, extremum_grad],
    "scatter": [scatter],
}
