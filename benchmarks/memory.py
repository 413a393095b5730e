"""The peak memory that a step adds."""

import ctypes
import re
from pathlib import Path

import torch

import torch_ext as te
from benchmarks import by_hand
from benchmarks.timing import Step


def peak_bytes(step: Step, device: str) -> int:
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    # Or the step would reuse pages that are already counted.
    te.empty_cache()
    by_hand.workspace.cache_clear()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak resident size
    before = _peak_resident_bytes()
    step()
    return _peak_resident_bytes() - before


def _peak_resident_bytes() -> int:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) << 10
