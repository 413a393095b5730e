"""Interleaved timing, shared by every benchmark."""

import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping

import torch

Step = Callable[[], object]

# Short steps are repeated until a sample lasts this long.
SAMPLE_SECONDS = 0.01


def seconds_per_call(step: Step, device: str, calls: int = 1) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    synchronize()
    return (time.perf_counter() - start) / calls


def median_seconds(steps: Mapping[str, Step], device: str, rounds: int = 5) -> dict[str, float]:
    """Warms each step up, then times them in turn, so that drift hits all alike."""
    calls = {}
    for name, step in steps.items():
        step()
        calls[name] = max(1, int(SAMPLE_SECONDS / seconds_per_call(step, device)))
    samples: dict[str, list[float]] = {name: [] for name in steps}
    order = random.Random(0)  # on a GPU, a step runs slower after one that drew much power
    for _ in range(rounds):
        for name, step in order.sample(list(steps.items()), len(steps)):
            samples[name].append(seconds_per_call(step, device, calls[name]))
    return {name: statistics.median(values) for name, values in samples.items()}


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
