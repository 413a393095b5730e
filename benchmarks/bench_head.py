"""The head: topk beside plain PyTorch, and how a rank's costs fall with its share."""

import functools
import re
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F

import torch_ext as te
from benchmarks import by_hand
from benchmarks.memory import peak_bytes
from benchmarks.stock import ARCFACE
from benchmarks.timing import Step, median_seconds, print_header, print_row
from tests.ranks import run_ranks

# Rows, features, classes and k.
TOPK_CASES = [
    (512, 128, 200_000, 5),
    (256, 128, 1_000_000, 1),
    (100, 128, 70_001, 100),
    (8, 128, 200_000, 5),
]
# Ranks and classes, for 512 rows in all of 128 features.
SCALING_CASES = [(1, 400_000), (2, 400_000), (4, 400_000), (8, 400_000), (4, 4000), (4, 40_000)]
COLUMNS = ["ms", "peers / ours", "speed-up", "MiB", "peer's MiB"]


def as_in_a_job(steps: dict[str, Step], device: str) -> dict[str, Step]:
    """On a GPU the steps run under bfloat16 autocast."""
    if device != "cuda":
        return steps
    return {name: torch.autocast("cuda", torch.bfloat16)(step) for name, step in steps.items()}


def compare(steps: dict[str, Step], device: str) -> list[object]:
    steps = as_in_a_job(steps, device)
    seconds = median_seconds(steps, device)
    ours = seconds.pop("ours")
    fastest = min(seconds, key=seconds.__getitem__)
    return [
        ours * 1e3,
        ", ".join(f"{name} {peer / ours:.2f}" for name, peer in seconds.items()),
        seconds[fastest] / ours,
        *(peak_bytes(steps[name], device) >> 20 for name in ("ours", fastest)),
    ]


def linear_topk(input, weight, bias, k):
    return F.linear(input, weight, bias).log_softmax(1).topk(k)


def time_topk(device: str, quick: bool) -> None:
    print_header("topk, beside a linear layer, log_softmax and topk", ["N, D, C", "k", *COLUMNS])
    for rows, features, classes, k in TOPK_CASES[: 1 if quick else None]:
        head = te.DistributedFCSoftmax(features, classes, device=device).requires_grad_(False)
        input = torch.randn(rows, features, device=device)
        arguments = input, head.weight, head.bias, k
        steps = {
            "ours": functools.partial(head.topk, input, k),
            "eager": functools.partial(linear_topk, *arguments),
            "compiled": functools.partial(torch.compile(linear_topk, dynamic=False), *arguments),
        }
        if device == "cpu":
            steps["by hand"] = functools.partial(by_hand.topk, *arguments)
        print_row([f"{rows}, {features}, {classes:,}", k, *compare(steps, device)])


def bytes_written() -> int:
    return int(re.findall(r"wchar: (\d+)", Path("/proc/self/io").read_text())[0])


def measure_rank(rank: int, ranks: int, classes: int) -> None:
    head = te.DistributedFCSoftmax(128, classes, **ARCFACE)
    input = torch.randn(512 // ranks, 128, requires_grad=True)
    target = torch.randint(classes, (len(input),))

    def step():
        return torch.autograd.grad(head(input, target), (input, head.weight))

    def increase(counter):
        before = counter()
        step()
        return counter() - before

    step()
    seconds = statistics.median(increase(time.process_time) for _ in range(5))
    sent = increase(bytes_written)
    memory = head.weight.nbytes + peak_bytes(step, "cpu")
    if rank == 0:
        print_row([ranks, f"{classes:,}", seconds * 1e3, memory >> 20, sent])


def time_scaling(device: str, quick: bool) -> None:
    if device != "cpu":
        print("\nScaling with the ranks is measured on the CPU only: pass --device cpu")
        return
    print_header(
        "One rank's costs: ArcFace, 512 rows in all, D = 128, forward and backward, over Gloo.\n"
        "Time is its one thread's processor time. Memory includes the shard and its gradient.",
        ["ranks", "C", "ms", "MiB", "bytes sent"],
    )
    for ranks, classes in SCALING_CASES[-2:] if quick else SCALING_CASES:
        run_ranks(ranks, measure_rank, classes)


TABLES = {"topk": time_topk, "scaling": time_scaling}


def run(device: str, quick: bool) -> None:
    for table in TABLES.values():
        table(device, quick)


if __name__ == "__main__":  # for one table
    TABLES[sys.argv[1]]("cuda" if torch.cuda.is_available() else "cpu", quick=False)
