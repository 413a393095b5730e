"""Scatter, forward and backward, against PyTorch's scatter and index ops, eager and compiled."""

import math
import statistics
from collections.abc import Iterator

import torch

import torch_ext as te
from benchmarks.timing import median_seconds, print_header, print_row
from tests.reference.scatter import TORCH_NAMES

LAYOUTS = ["first dim", "last dim", "rows", "skewed rows", "1-D", "skewed 1-D"]
REDUCTIONS = [None, "sum", "mean", "max"]
SIZES = {"cpu": [1_000, 30_000, 600_000, 8_000_000], "cuda": [100_000, 4_000_000, 50_000_000]}
COLUMNS = ["index", "src", "reduce", "ms", "eager", "compiled", "copy", "speed-up", "x copy"]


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


def make_steps(layout, elements, reduce, dtype, device):
    shape, dim, index = make_index(layout, elements, device)
    input = torch.randn(shape, dtype=dtype, device=device, requires_grad=True)
    src = torch.randn(index.shape, dtype=dtype, device=device, requires_grad=True)
    grad = torch.randn_like(input)

    def step(function, index):
        return lambda: torch.autograd.grad(
            function(input, dim, index, src, reduce), (input, src), grad
        )

    steps = {"ours": step(te.scatter, index), "eager": step(by_scatter, index)}
    compiled = by_scatter
    if "dim" not in layout:
        index = index[:, 0] if "rows" in layout else index
        steps["eager by index"] = step(by_index, index)
        compiled = by_index if "rows" in layout and reduce in (None, "sum") else by_scatter
    # A C++ compiler is too slow to specialise for every size.
    function = torch.compile(compiled, dynamic=device == "cpu")
    rows_again = compiled is by_scatter and "rows" in layout
    steps["compiled"] = step(function, index[:, None].expand_as(src) if rows_again else index)

    # Forward reads input, index and src and writes the output. Backward moves as much again,
    # unless a sum hands the output's gradient on as the input's.
    moved = 2 * (index.nbytes + src.nbytes) + (3 if reduce == "sum" else 4) * input.nbytes
    source = torch.ones(moved // 2, dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    steps["copy"] = lambda: target.copy_(source)
    return steps, "x".join(map(str, src.shape))


def measure(layout: str, sizes: list[int], dtype: torch.dtype, device: str) -> Iterator[float]:
    if device == "cuda" and "skewed" in layout:  # beyond these, PyTorch takes seconds a call
        sizes = [size for size in sizes if size < (10**7 if dtype == torch.float32 else 10**6)]
    for reduce in REDUCTIONS:
        torch.compiler.reset()
        for elements in sizes:
            steps, shape = make_steps(layout, elements, reduce, dtype, device)
            seconds = median_seconds(steps, device, rounds=3 if elements > 10**6 else 5)
            ms = {name: value * 1e3 for name, value in seconds.items()}
            eager = min(value for name, value in ms.items() if "eager" in name)
            speedup = min(eager, ms["compiled"]) / ms["ours"]
            times = ms["ours"], eager, ms["compiled"], ms["copy"]
            print_row(
                [layout, shape, reduce or "replace", *times, speedup, ms["ours"] / ms["copy"]]
            )
            yield speedup


def run(device: str, quick: bool) -> None:
    sizes = SIZES[device][-2:-1] if quick else SIZES[device]
    for dtype in [torch.float32] if quick or device == "cpu" else [torch.float32, torch.bfloat16]:
        print_header(f"Scatter, forward and backward, {dtype}", COLUMNS)
        speedups = [
            speedup
            for layout in (["rows"] if quick else LAYOUTS)
            for speedup in measure(layout, sizes, dtype, device)
        ]
        mean = statistics.geometric_mean(speedups)
        print(f"\nGeometric mean {mean:.2f}x the fastest peer, worst case {min(speedups):.2f}x")
