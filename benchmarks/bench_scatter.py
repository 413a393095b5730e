"""Scatter, forward and backward, against PyTorch's scatter and index ops, eager and compiled.

The mean and the maximum also have peers that are built by hand from those ops.
"""

import math

import torch

import torch_ext as te
from benchmarks.memory_bound import Case, compare
from tests.reference.scatter import TORCH_NAMES

LAYOUTS = ["first dim", "last dim", "rows", "skewed rows", "1-D", "skewed 1-D"]
REDUCTIONS = [None, "sum", "mean", "max"]


def make_index(layout: str, elements: int, device: str) -> tuple[list[int], int, torch.Tensor]:
    """The input's shape, dim and the index. On average four elements meet in a slot."""
    width = {"rows": 64, "1-D": 1}.get(layout.removeprefix("skewed "), math.isqrt(elements))
    shape = [elements] if width == 1 else [elements // width, width]
    dim = int(layout == "last dim")
    slots = shape[dim] // 4
    drawn = [shape[0], 1] if "rows" in layout else shape
    index = torch.randint(slots, drawn, device=device)
    if "skewed" in layout:  # four in five name one slot
        index = index.where(torch.rand(drawn, device=device) < 0.2, slots // 2)
    return [*shape[:dim], slots, *shape[dim + 1 :]], dim, index.expand(shape)


def by_scatter(input, dim, index, src, reduce):
    if reduce is None:
        return input.scatter(dim, index, src)
    if reduce == "sum":
        return input.scatter_add(dim, index, src)
    return input.scatter_reduce(dim, index, src, TORCH_NAMES[reduce])


def by_index(input, dim, index, src, reduce):
    if reduce is None:
        return input.index_copy(dim, index, src)
    if reduce == "sum":
        return input.index_add(dim, index, src)
    return input.index_reduce(dim, index, src, TORCH_NAMES[reduce])


def mean_by_sums(input, dim, index, src, reduce):
    """Counts an expanded index only once, and leaves a simpler backward than scatter_reduce."""
    is_expanded = index.stride(-1) == 0
    counted, counts = (index[:, :1], input[:, :1]) if is_expanded else (index, input)
    counts = torch.ones_like(counts).scatter_add_(dim, counted, src.new_ones(()).expand_as(counted))
    return input.scatter_add(dim, index, src).div_(counts)


class MaxByHand(torch.autograd.Function):
    """Its backward works in place, on masks of floats."""

    @staticmethod
    def forward(context, input, dim, index, src, reduce):
        output = input.scatter_reduce(dim, index, src, "amax")
        context.save_for_backward(input, index, src, output)
        context.dim = dim
        return output

    @staticmethod
    def backward(context, grad):
        (input, index, src, output), dim = context.saved_tensors, context.dim
        input_wins = torch.eq(input, output, out=torch.empty_like(input))
        src_wins = output.gather(dim, index).eq_(src)
        shares = input_wins.scatter_add(dim, index, src_wins)
        torch.div(grad, shares, out=shares)
        return input_wins.mul_(shares), None, None, src_wins.mul_(shares.gather(dim, index)), None


BY_HAND = {"mean": mean_by_sums, "max": MaxByHand.apply}


def make_case(layout, elements, reduce, dtype, device):
    shape, dim, index = make_index(layout, elements, device)
    input, src = (torch.randn(size, dtype=dtype, device=device) for size in (shape, index.shape))

    def bind(function, index):
        return lambda input, src: function(input, dim, index, src, reduce)

    plain = index[:, 0] if "rows" in layout else index
    peers = [bind(by_scatter, index), *([bind(by_index, plain)] if plain.dim() == 1 else [])]
    peers += [bind(BY_HAND[reduce], index)] if reduce in BY_HAND else []
    last_compiles_best = reduce == "mean" or ("rows" in layout and reduce in (None, "sum"))
    dtype_name = str(dtype).removeprefix("torch.")
    return Case(
        label=f"{reduce or 'replace'}, {layout}, {list(src.shape)} {dtype_name}",
        inputs=[input, src],
        ours=bind(te.scatter, index),
        eager=peers,
        to_compile=peers[-1] if last_compiles_best else peers[0],
        # A sum hands the output's gradient on as the input's.
        traffic=2 * (plain.nbytes + src.nbytes) + (3 if reduce == "sum" else 4) * input.nbytes,
    )


def sizes_and_dtypes(layout, device):
    if device == "cpu":
        sizes = [1_000, 20_000, 400_000, 8_000_000, *([50_000_000] if layout == "rows" else [])]
        return [(size, torch.float32) for size in sizes]
    if "skewed" in layout:  # beyond these, PyTorch takes up to seconds a call
        return [(100_000, torch.bfloat16), (4_000_000, torch.float32)]
    sizes = [(size, torch.float32) for size in (100_000, 4_000_000, 50_000_000)]
    return [*sizes, (50_000_000, torch.bfloat16)]


def cases(device, quick):
    for layout in ["rows"] if quick else LAYOUTS:
        for elements, dtype in sizes_and_dtypes(layout, device)[: 1 if quick else None]:
            for reduce in REDUCTIONS:
                yield make_case(layout, elements, reduce, dtype, device)


def run(device, quick):
    compare("scatter", cases(device, quick), device)
