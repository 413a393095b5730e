"""Checks that a case's contenders agree, and finds whether ours is behind."""

import dataclasses
import statistics
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks.draw.dice import Draw
from benchmarks.draw.interfaces import INTERFACES, as_list, loop_of
from benchmarks.timing import Loop, samples

# Rounds, and a sample's seconds.
FIRST_LOOK, LONGER_LOOK = (3, 0.004), (11, 0.01)
LEAST_NOISE = 0.03
# Below this many elements, the other peers are also checked against the first.
SMALL_CASE = 1 << 20

Contenders = dict[str, dict[str, Loop]]  # by interface


@dataclass
class Verdict:
    interface: str
    seconds: float
    peer: str
    speedup: float  # over that peer, the fastest that a user of the interface has
    like_for_like: float  # over the fastest peer in the same interface
    noise: float

    @property
    def behind(self) -> bool:
        return self.speedup < 1 - self.noise

    @property
    def behind_its_like(self) -> bool:
        return self.like_for_like < 1 - self.noise


def widened(draw: Draw) -> Draw:
    def widen(tensor: Tensor | None) -> Tensor | None:
        if tensor is None or not tensor.is_floating_point():
            return tensor
        return tensor.detach().double().requires_grad_(tensor.requires_grad)

    inputs, incoming = ([widen(t) for t in tensors] for tensors in (draw.inputs, draw.incoming))
    return dataclasses.replace(draw, inputs=inputs, incoming=incoming)


def results_of(loop: Loop, draw: Draw) -> list[Tensor]:
    torch.manual_seed(torch.initial_seed())
    results = as_list(loop(1))
    return results if draw.same_gradients else results[: len(results) - len(draw.leaves())]


def check_close(name: str, results: list[Tensor], expected: list[Tensor], epsilon: float) -> None:
    for place, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        result, wanted = result.detach(), wanted.detach()
        if torch.equal(result, wanted.to(result.dtype)):
            continue
        if result.dtype == torch.bool:  # rounding may turn a close race between two classes
            agrees = (result != wanted).sum() <= 1 + epsilon * result.numel()
        elif result.is_floating_point():
            wanted = wanted.to(result.dtype).double().nan_to_num(posinf=0, neginf=0)
            error = result.double().nan_to_num(torch.nan, 0, 0).sub(wanted).norm()
            agrees = error <= epsilon * (wanted.norm() + 1e-3)
        else:
            agrees = False
        if result.shape != wanted.shape or not agrees:
            raise AssertionError(f"{name} and the first peer differ in result {place}")


def check_agreement(draw: Draw, contenders: Contenders, dtype: torch.dtype) -> None:
    """The peers run in float64, or their own rounding errors would set the tolerance."""
    wide = widened(draw)
    if draw.reference is not None:
        peers = {"reference": loop_of(draw.reference, wide.inputs, wide)}
    else:
        peers = INTERFACES["python"](wide) | (
            INTERFACES["cpp"](wide) if "cpp" in contenders else {}
        )
        del peers["ours"]
    dtype = torch.bfloat16 if draw.autocast else dtype
    epsilon = {torch.bfloat16: 5e-2, torch.float16: 1e-2, torch.float32: 1e-3}.get(dtype, 1e-9)

    first, *others = peers
    expected = results_of(peers[first], draw)
    if sum(tensor.numel() for tensor in draw.inputs if tensor is not None) < SMALL_CASE:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # or index_copy lets any duplicate win
        for name in others:
            check_close(name, results_of(peers[name], draw), expected, epsilon)
        torch.set_num_threads(threads)
    for interface, loops in contenders.items():
        check_close(f"ours from {interface}", results_of(loops["ours"], draw), expected, epsilon)


def spread(seconds: list[float]) -> float:
    """Half the interquartile range, relative to the median."""
    low, median, high = statistics.quantiles(seconds, n=4, method="inclusive")
    return (high - low) / median / 2


def rivals(interface: str, contenders: Contenders) -> list[str]:
    """The peers that a user of an interface has. From Python, eager and compiled are at hand."""
    sources = [interface] if interface == "cpp" else [interface, "python", "compile"]
    return [name for source in sources for name in contenders.get(source, {}) if name != "ours"]


def time_interfaces(
    interfaces: list[str], contenders: Contenders, device: str, look: tuple[int, float]
) -> dict[str, Verdict]:
    peers = {name: loop for loops in contenders.values() for name, loop in loops.items()}
    loops = {
        name: peers[name] for interface in interfaces for name in rivals(interface, contenders)
    }
    loops |= {interface: contenders[interface]["ours"] for interface in interfaces}
    seconds = samples(loops, device, *look)
    medians = {name: statistics.median(values) for name, values in seconds.items()}

    def verdict(interface: str) -> Verdict:
        ours, peer = medians[interface], min(rivals(interface, contenders), key=medians.__getitem__)
        alike = min(
            (medians[name] for name in contenders[interface] if name != "ours"),
            default=medians[peer],
        )
        noise = max(LEAST_NOISE, spread(seconds[interface]) + spread(seconds[peer]))
        return Verdict(interface, ours, peer, medians[peer] / ours, alike / ours, noise)

    return {interface: verdict(interface) for interface in interfaces}


def judge(draw: Draw, interfaces: list[str], dtype: torch.dtype, device: str) -> list[Verdict]:
    # With its cache, autocast would convert the weight once for a whole loop.
    with torch.autocast(device, torch.bfloat16, draw.autocast, cache_enabled=False):
        if draw.leaves():
            outputs = as_list(draw.ours(*draw.inputs))
            draw.incoming = [torch.rand_like(y) for y in outputs if y.is_floating_point()]
        contenders = {
            name: INTERFACES[name](draw) for name in dict.fromkeys(["python", *interfaces])
        }
        contenders = {name: loops for name, loops in contenders.items() if loops}
        check_agreement(draw, contenders, dtype)
        offered = [name for name in interfaces if name in contenders]
        verdicts = time_interfaces(offered, contenders, device, FIRST_LOOK)
        doubtful = [name for name, verdict in verdicts.items() if verdict.speedup < 1]
        verdicts |= time_interfaces(doubtful, contenders, device, LONGER_LOOK)
    return list(verdicts.values())
