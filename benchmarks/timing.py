"""Interleaved timing, shared by every benchmark."""

import functools
import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping

import torch
import torch.distributed as dist

Step = Callable[[], object]
Loop = Callable[[int], object]  # makes a step this many times

# Short steps are repeated until a sample lasts this long.
SAMPLE_SECONDS = 0.01
# A step whose samples have taken this long sits out the rounds after the third.
ENOUGH_SECONDS = 0.5


def repeat(step: Step, calls: int) -> object:
    for _ in range(calls - 1):
        step()
    return step()


def seconds_per_call(loop: Loop, device: str, calls: int = 1) -> float:
    """In a process group, all ranks start together and get the slowest one's time."""
    synchronize = torch.get_device_module(device).synchronize
    if dist.is_initialized():
        dist.barrier()
    synchronize()
    start = time.perf_counter()
    loop(calls)
    synchronize()
    seconds = torch.tensor((time.perf_counter() - start) / calls, dtype=torch.float64)
    if dist.is_initialized():
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def samples(
    loops: Mapping[str, Loop], device: str, rounds: int, sample_seconds: float = SAMPLE_SECONDS
) -> dict[str, list[float]]:
    """Warms each loop up, then times them in turn, so that drift hits all alike."""
    for loop in loops.values():
        loop(1)
    calls = dict.fromkeys(loops, 1)

    def sample(name: str) -> float:
        while True:
            each = seconds_per_call(loops[name], device, calls[name])
            if each * calls[name] >= sample_seconds / 2:
                return each
            calls[name] = int(sample_seconds / each)

    seconds: dict[str, list[float]] = {name: [] for name in loops}
    order = random.Random(0)  # on a GPU, a step runs slower after one that drew much power
    for number in range(rounds):
        for name in order.sample(list(loops), len(loops)):
            if number < 3 or sum(seconds[name]) < ENOUGH_SECONDS:
                seconds[name].append(sample(name))
    return seconds


def median_seconds(steps: Mapping[str, Step], device: str, rounds: int = 5) -> dict[str, float]:
    loops = {name: functools.partial(repeat, step) for name, step in steps.items()}
    return {name: statistics.median(s) for name, s in samples(loops, device, rounds).items()}


def print_row(cells: Iterable[object]) -> None:
    """Prints a row of a Markdown table, with floats to three significant digits."""
    texts = (
        f"{float(f'{cell:.3g}'):g}" if isinstance(cell, float) else str(cell) for cell in cells
    )
    print("| " + " | ".join(texts) + " |", flush=True)


def print_header(title: str, columns: list[str]) -> None:
    print(f"\n{title}\n")
    print_row(columns)
    print_row("---" for _ in columns)
