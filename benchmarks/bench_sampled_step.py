"""A whole sampled step: the draw, forward, backward, clipping and the optimizer."""

import functools
import resource
import statistics
import sys
from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim.sgd import sgd

import torch_ext as te
from benchmarks import by_hand, stock
from benchmarks.bench_fc_softmax import Case, make_floor
from benchmarks.memory import peak_bytes
from benchmarks.timing import Step, print_header, print_row, repeat, samples

# Rows, features, classes and the sample rate.
CASES = [
    (128, 64, 5_000_000, 0.01),
    (256, 128, 4_000_000, 0.01),
    (1024, 256, 1_000_000, 0.01),
    (128, 128, 2_000_000, 0.05),
    (1024, 64, 500_000, 0.1),
    (256, 512, 1_000_000, 0.1),
    (1024, 512, 500_000, 0.1),
]
GPU_CASES = [
    (1024, 512, 10_000_000, 0.1),
    (1024, 512, 10_000_000, 0.01),
    (1024, 128, 10_000_000, 0.1),
    (256, 128, 10_000_000, 0.01),
]
GROWING_CLASSES = [2_000_000, 20_000_000]
FIXED_SAMPLE = 40_000
MAX_NORM = 1.0  # small enough to clip every step of ArcFace
SGD_OPTIONS = {"lr": 1e-3, "momentum": 0.9, "weight_decay": 5e-4}
COPIED_BYTES = 256 << 20  # more than any cache holds


def autocast_on_gpu(input: Tensor) -> torch.autocast:
    return torch.autocast(input.device.type, torch.bfloat16, enabled=input.is_cuda)


def head_step(head: te.DistributedFCSoftmax, optimizer, input: Tensor, target: Tensor) -> None:
    with autocast_on_gpu(input):
        loss = head(input, target)
    loss.backward()
    te.clip_grad_norm_(head, MAX_NORM)
    optimizer.step()
    optimizer.zero_grad()
    input.grad = None


class PartialFC:
    """Gathers the sample's rows and their momentum, steps them, and writes them back."""

    def __init__(self, weight: Tensor, momentum: Tensor, rate: float, loss: Callable) -> None:
        self.weight, self.momentum, self.rate, self.loss = weight.detach(), momentum, rate, loss
        # Kept from step to step, as fresh pages would cost more than the copy.
        self.rows, self.rows_momentum = weight.new_empty(0), weight.new_empty(0)

    def step(self, input: Tensor, target: Tensor) -> None:
        sample = stock.draw_classes(target, len(self.weight), self.rate)
        rows = torch.index_select(self.weight, 0, sample, out=self.rows).detach().requires_grad_()
        with autocast_on_gpu(input):
            loss = self.loss(input, rows, torch.searchsorted(sample, target))
        _, grad = torch.autograd.grad(loss, (input, rows))
        momentum = torch.index_select(self.momentum, 0, sample, out=self.rows_momentum)
        # The fused kernel divides by this, which saves clipping a pass.
        excess = ((torch.linalg.vector_norm(grad) + 1e-6) / MAX_NORM).clamp_min(1).float()
        options = {"dampening": 0, "nesterov": False, "maximize": False, **SGD_OPTIONS}
        sgd([self.rows], [grad], [momentum], fused=True, grad_scale=excess, **options)
        self.weight.index_copy_(0, sample, self.rows)
        self.momentum.index_copy_(0, sample, momentum)


def seconds_per_step(steps: dict[str, Step], device: str) -> dict[str, float]:
    """Short steps run several times in a row, as they do in training."""
    loops = {name: functools.partial(repeat, step) for name, step in steps.items()}
    seconds = samples(loops, device, rounds=5, sample_seconds=0.1)
    return {name: statistics.median(each) for name, each in seconds.items()}


def make_batch(rows: int, features: int, classes: int, device: str) -> tuple[Tensor, Tensor]:
    input = torch.randn(rows, features, device=device, requires_grad=True)
    return input, torch.randint(classes, (rows,), device=device)


def make_steps(rows, features, classes, rate, device) -> dict[str, Step]:
    """All of them step one weight and one momentum."""
    head = te.DistributedFCSoftmax(
        features, classes, sample_rate=rate, sparse=True, device=device, **stock.ARCFACE
    )
    optimizer = te.optim.SGD(head.parameters(), **SGD_OPTIONS)
    batch = make_batch(rows, features, classes, device)

    def ours(sparse: bool) -> None:
        head.sparse = sparse
        head_step(head, optimizer, *batch)

    ours(sparse=True)
    state = head.weight, optimizer.state[head.weight]["momentum_buffer"]
    torch.compiler.reset()  # or the shapes would add up to its limit on recompiling
    losses = {"compiled": torch.compile(stock.loss(**stock.ARCFACE), dynamic=False)}
    if device == "cpu":
        losses["by hand"] = functools.partial(by_hand.loss, **stock.ARCFACE)
    return {
        "ours": functools.partial(ours, sparse=True),
        "dense": functools.partial(ours, sparse=False),
        **{
            name: functools.partial(PartialFC(*state, rate, loss).step, *batch)
            for name, loss in losses.items()
        },
    }


def time_case(rows, features, classes, rate, device) -> tuple[dict[str, float], float]:
    """Prints the case's row. Returns our speed-up over each peer, and our time over the floor."""
    steps = make_steps(rows, features, classes, rate, device)
    sample = round(rate * classes)
    precision = "autocast" if device == "cuda" else "float32"
    product, products = make_floor(Case(rows, features, sample, precision=precision), device)
    source, copy = torch.ones(2, COPIED_BYTES, dtype=torch.uint8, device=device)
    # The optimizer reads three arrays and writes two. A copy reads one and writes one.
    copies = 2.5 * sample * features * 4 / COPIED_BYTES
    floor_steps = {"product": product, "copy": lambda: copy.copy_(source)}
    seconds = seconds_per_step(steps | floor_steps, device)
    floor = products * seconds.pop("product") + copies * seconds.pop("copy")
    ours, dense = seconds.pop("ours"), seconds.pop("dense")
    speedups = {name: peer / ours for name, peer in seconds.items()}
    fastest = min(speedups, key=speedups.__getitem__)
    memory = {name: peak_bytes(steps[name], device) for name in ("ours", fastest)}
    memory[fastest] += 2 * sample * features * 4  # the rows that it keeps
    print_row(
        [
            f"{rows}, {features}, {classes:,}",
            rate,
            ours * 1e3,
            dense * 1e3,
            ", ".join(f"{name} {speedup:.2f}" for name, speedup in speedups.items()),
            speedups[fastest],
            ours / floor,
            *(size >> 20 for size in memory.values()),
        ]
    )
    return speedups, ours / floor


def time_against_peers(device: str, quick: bool) -> None:
    print_header(
        f"ArcFace {'under bfloat16 autocast' if device == 'cuda' else 'in float32'}, with SGD and "
        "momentum. Memory is the peak beyond the weight and its momentum.",
        [
            *("N, D, C", "rate", "ms", "ms, sparse=False", "peers / ours", "speed-up"),
            *("ours / floor", "MiB", "peer's MiB"),
        ],
    )
    cases = GPU_CASES if device == "cuda" else CASES
    results = [time_case(*case, device) for case in cases[: 1 if quick else None]]
    speedups, over_floor = zip(*results, strict=True)
    means = (
        f"{name} / ours {statistics.geometric_mean(each[name] for each in speedups):.2f}"
        for name in speedups[0]
    )
    print(
        f"\nGeometric means: {', '.join(means)}, ours / floor "
        f"{statistics.geometric_mean(over_floor):.2f}."
    )


def time_rowwise_adagrad(classes: int, device: str) -> float:
    rate = FIXED_SAMPLE / classes
    head = te.DistributedFCSoftmax(128, classes, sample_rate=rate, sparse=True, device=device)
    optimizer = te.optim.RowwiseAdagrad(head.parameters(), lr=0.01)
    step = functools.partial(head_step, head, optimizer, *make_batch(256, 128, classes, device))
    return seconds_per_step({"ours": step}, device)["ours"]


def time_growth(device: str, quick: bool) -> None:
    """The peak is the process's, so this has to run before anything else that is large."""
    print_header(
        f"The corrected softmax with RowwiseAdagrad, at N = 256, D = 128 and a sample of "
        f"{FIXED_SAMPLE:,}. The peak is the whole process's.",
        ["C", "ms", "weight's GiB", "peak GiB"],
    )
    for classes in GROWING_CLASSES[: 1 if quick else None]:
        seconds = time_rowwise_adagrad(classes, device)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        if device == "cuda":
            peak = torch.cuda.max_memory_allocated()
        print_row([f"{classes:,}", seconds * 1e3, classes * 128 * 4 / 2**30, peak / 2**30])


TABLES = {"growth": time_growth, "peers": time_against_peers}


def run(device: str, quick: bool) -> None:
    for table in TABLES.values():
        table(device, quick)


if __name__ == "__main__":  # for one table
    TABLES[sys.argv[1]]("cuda" if torch.cuda.is_available() else "cpu", quick=False)
