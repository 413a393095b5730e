"""What a call does on a GPU, real or emulated."""

import itertools

import torch

from benchmarks import memory
from tests.conftest import EMULATED
from tests.emulation.cards import CARDS, compute_capability
from torch_ext._library import build


def has_fused_kernels():
    if EMULATED:
        return compute_capability() == CARDS["H100"]
    return torch.cuda.get_device_capability() == (9, 0) and "9.0" in build.cuda_targets


def shapes_of_products(step):
    """(rows, depth, columns) for each product that step() makes."""
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        step()
    products = [event for event in profile.function_events if event.name == "aten::addmm"]
    outermost = [event for event in products if event.cpu_parent not in products]
    return [(*event.input_shapes[1], event.input_shapes[2][1]) for event in outermost]


def peak_bytes(step):
    """The most that step() has allocated at once, whether or not it touches that memory."""
    if not EMULATED:
        return memory.peak_bytes(step, "cuda")
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]"))
