"""Forward and backward of a memory-bound op, beside its peers and a plain copy."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks.timing import Step, median_seconds, print_header, print_row


@dataclass
class Case:
    label: str
    inputs: Sequence[Tensor]
    ours: Callable
    eager: Sequence[Callable]  # the fastest counts
    to_compile: Callable
    traffic: int  # the fewest bytes that forward and backward read and write


def training_step(function: Callable, inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> Step:
    return lambda: torch.autograd.grad(function(*inputs), inputs, grads)


def steps_of(case: Case) -> dict[str, Step]:
    torch.compiler.reset()
    compiled = torch.compile(case.to_compile, fullgraph=True, dynamic=False)
    inputs = [tensor.requires_grad_() for tensor in case.inputs]
    outputs = case.ours(*inputs)
    grads = [torch.randn_like(y) for y in (outputs if isinstance(outputs, tuple) else [outputs])]
    functions = {"ours": case.ours, "compiled": compiled}
    functions |= {f"eager {index}": function for index, function in enumerate(case.eager)}
    steps = {name: training_step(function, inputs, grads) for name, function in functions.items()}

    source = torch.ones(case.traffic // 8, device=inputs[0].device)
    target = torch.empty_like(source)
    return steps | {"copy": lambda: target.copy_(source)}


def compare(title: str, cases: Iterable[Case], device: str) -> None:
    columns = ["case", "MiB", "torch_ext", "eager", "compiled", "copy", "speed-up", "time / copy"]
    print_header(f"{title}, forward and backward (µs)", columns)
    over_best, over_eager = [], []
    for case in cases:
        seconds = median_seconds(steps_of(case), device)
        ours, compiled, copy = (seconds.pop(name) for name in ("ours", "compiled", "copy"))
        eager = min(seconds.values())
        over_best.append(min(eager, compiled) / ours)
        over_eager.append(eager / ours)
        times = [1e6 * time for time in (ours, eager, compiled, copy)]
        mebibytes = max(tensor.nbytes for tensor in case.inputs) / 2**20
        print_row([case.label, mebibytes, *times, over_best[-1], ours / copy])
    print(
        f"\nGeometric mean: {statistics.geometric_mean(over_best):.2f}x the faster peer "
        f"(lowest {min(over_best):.2f}x), {statistics.geometric_mean(over_eager):.2f}x eager"
    )
