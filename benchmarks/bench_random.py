"""Cases that nobody tuned for, drawn from a fresh seed and ranked by their distance to the peers.

A quick run compares eager Python only. A full one also times our ops under TorchScript and
torch.compile, and has the compiled peer. BENCHMARK_SEED repeats a draw.
"""

import functools
import math
import os
import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ext as te
from benchmarks.timing import median_seconds, print_header, print_row
from tests.reference import fc_softmax
from tests.reference.scatter import REDUCTIONS, TORCH_NAMES

DTYPES = [torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.float64]


@dataclass
class Draw:
    label: str
    inputs: list[Tensor]
    ours: Callable
    peer: Callable
    differentiable: bool = True


class Dice(random.Random):
    def __init__(self, seed: int, device: str) -> None:
        super().__init__(seed)
        self.device = device
        self.dtype = self.choice(DTYPES)
        self.layout = self.choice(["dense", "dense", "permuted", "cropped"])

    def size(self, low: float, high: float) -> int:
        return round(math.exp(self.uniform(math.log(low), math.log(high))))

    def tensor(self, *shape: int) -> Tensor:
        if self.layout == "cropped":
            shape = (*shape[:-1], shape[-1] + 3)
        values = torch.randn(shape, device=self.device).to(self.dtype)
        if self.layout == "permuted" and len(shape) > 1:
            return (
                values.movedim(1, -1).contiguous().movedim(-1, 1)
                if len(shape) > 2
                else values.T.contiguous().T
            )
        return values[..., :-3] if self.layout == "cropped" else values

    def images(self, channels: int) -> tuple[int, ...]:
        side = self.size(3, 56)
        return self.size(1, max(1, 8e6 / channels / side**2)), channels, side, side

    def layer(self) -> tuple[int, int, int]:
        rows, features = self.size(1, 2048), self.size(8, 1024)
        # Stock float16 products are very slow on most CPUs.
        budget = 1e12 if self.device == "cuda" else 2e7 if self.dtype == torch.float16 else 1e9
        return rows, features, self.size(100, max(100, budget / (rows + 32) / (features + 32)))


def draw_loss(dice: Dice) -> Draw:
    rows, features, classes = dice.layer()
    target = torch.randint(classes, (rows,), device=dice.device)
    arcface = {"cosine_scale": 64.0, "arc_margin": 0.5}
    options = dice.choice([{}, {}, {"label_smoothing": 0.1}, {"softcap": 30.0}, arcface])
    return Draw(
        f"loss {rows}, {features}, {classes} {' '.join(options)}",
        [dice.tensor(rows, features), dice.tensor(classes, features).div_(features**0.5)],
        lambda x, w: te.fc_softmax_loss(x, w, target, **options),
        lambda x, w: fc_softmax.fc_softmax_loss(x, w, target, **options),
    )


def draw_topk(dice: Dice) -> Draw:
    (rows, features, classes), k = dice.layer(), dice.size(1, 100)
    head = te.DistributedFCSoftmax(features, classes, device=dice.device, dtype=dice.dtype)
    head.requires_grad_(False)
    return Draw(
        f"topk {rows}, {features}, {classes}, k = {k}",
        [dice.tensor(rows, features)],
        lambda x: head.topk(x, k)[0],
        lambda x: F.linear(x, head.weight, head.bias).log_softmax(1).topk(k)[0],
        differentiable=False,
    )


def draw_shuffle(dice: Dice) -> Draw:
    groups = dice.choice([2, 2, 3, 4, 8])
    shape = dice.images(groups * dice.size(2, 150))
    return Draw(
        f"shuffle {list(shape)} in {groups}",
        [dice.tensor(*shape)],
        lambda x: te.channel_shuffle(x, groups),
        lambda x: F.channel_shuffle(x, groups),
    )


def draw_minimum(dice: Dice) -> Draw:
    shape = dice.images(dice.size(2, 300))
    other = shape if dice.random() < 0.3 else [dice.choice([1, size]) for size in shape]
    inputs = [dice.tensor(*shape), dice.tensor(*other)]
    return Draw(
        f"minimum {list(shape)}, {list(other)}",
        inputs,
        lambda x, y: te.minimum(x, y),
        torch.minimum,
    )


def draw_scatter(dice: Dice) -> Draw:
    dim, reduce, width = dice.choice([0, 1]), dice.choice(REDUCTIONS), dice.size(1, 512)
    count, places = dice.size(8, 2e6 / width), dice.size(4, 2e6 / width)
    source, output = ([size, width] if dim == 0 else [width, size] for size in (count, places))
    expanded = dice.random() < 0.5
    drawn = [size if axis == dim or not expanded else 1 for axis, size in enumerate(source)]
    index = torch.randint(places, drawn, device=dice.device).expand(source)

    def peer(x: Tensor, src: Tensor) -> Tensor:
        if reduce in (None, "sum"):
            return (x.scatter if reduce is None else x.scatter_add)(dim, index, src)
        return x.scatter_reduce(dim, index, src, TORCH_NAMES[reduce])

    return Draw(
        f"scatter {reduce} {source} into {output} by {drawn}",
        [dice.tensor(*output), dice.tensor(*source)],
        lambda x, src: te.scatter(x, dim, index, src, reduce),
        peer,
    )


def measure(dice: Dice, draw: Draw, quick: bool) -> tuple[str, float, dict[str, float]]:
    """The case's label, our eager time, and each interface's speed-up over the fastest peer."""
    wanted = [
        index for index in range(len(draw.inputs)) if draw.differentiable and dice.random() < 0.65
    ]
    leaves = [draw.inputs[index].requires_grad_() for index in wanted]
    ours, peers = {"Python": draw.ours}, {"eager": draw.peer}
    if not quick:
        torch.compiler.reset()
        ours["torch.compile"] = torch.compile(draw.ours, dynamic=False)
        peers["compiled"] = torch.compile(draw.peer, dynamic=False)
        if hasattr(torch.jit, "trace") and draw.differentiable:
            ours["TorchScript"] = torch.jit.trace(draw.ours, tuple(draw.inputs), check_trace=False)
    incoming = torch.randn_like(draw.peer(*draw.inputs))

    def step(function: Callable) -> object:
        output = function(*draw.inputs)
        return torch.autograd.grad(output, leaves, incoming) if leaves else output

    steps = {name: functools.partial(step, function) for name, function in (ours | peers).items()}
    seconds = median_seconds(steps, dice.device, rounds=3)
    fastest = min(seconds[name] for name in peers)
    details = f"{str(dice.dtype).removeprefix('torch.')}, {dice.layout}, gradients {wanted}"
    label = f"{draw.label}; {details}, {torch.get_num_threads()} thread(s)"
    return label, seconds["Python"], {name: fastest / seconds[name] for name in ours}


def run(device: str, quick: bool) -> None:
    seed = int(os.environ.get("BENCHMARK_SEED", random.randrange(10**6)))
    threads, results = torch.get_num_threads(), []
    families = [draw_loss, draw_topk, draw_shuffle, draw_minimum, draw_scatter]
    for number, family in enumerate(families * (30 if quick else 6)):
        dice = Dice(1000 * seed + number, device)
        torch.set_num_threads(dice.choice([1, threads]))
        results.append(measure(dice, family(dice), quick))
    torch.set_num_threads(threads)

    results.sort(key=lambda result: min(result[2].values()))
    title = (
        f"The worst of {len(results)} random cases (seed {seed}): speed-up over the fastest peer."
    )
    print_header(title, ["case", "µs", "by interface"])
    for label, seconds, ratios in results[:25]:
        print_row([label, 1e6 * seconds, ", ".join(f"{n} {r:.2f}" for n, r in ratios.items())])
    eager = [ratios["Python"] for *_, ratios in results]
    behind = sum(ratio < 0.95 for ratio in eager)
    mean = statistics.geometric_mean(eager)
    print(f"\nFrom Python: {mean:.2f}x (geometric mean), {behind} behind.")
