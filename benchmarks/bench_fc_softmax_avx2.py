"""The loss where `torch.mm` runs near the peak: every contender is held to AVX2.

On AMD's CPUs `torch.mm` gains nothing from AVX-512 in float32, while our products and oneDNN's do.
"""

import os
import subprocess
import sys

import torch

from benchmarks.bench_fc_softmax import ARCFACE_CASES, DESIGN_SHAPES, Case

ONLY_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",  # our kernels, ATen's and Inductor's
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",  # torch.mm
    "ONEDNN_MAX_CPU_ISA": "AVX2",  # the floor
    # Inductor's cache ignores the instruction set, and its AVX-512 loops go wrong under AVX2.
    "TORCH_COMPILE_CACHE_KEY_TAG": "avx2",
}
# Only float32: with these settings, PyTorch's bfloat16 products are far below any peak.
CASES = [*(Case(*shape) for shape in DESIGN_SHAPES), *ARCFACE_CASES]


def run(device: str, quick: bool) -> None:
    if device != "cpu" or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return
    print(f"\nWith `{' '.join(map('='.join, ONLY_AVX2.items()))}`.", flush=True)
    cases = [f"{c.rows},{c.features},{c.classes},{c.loss}" for c in CASES[: 1 if quick else None]]
    # The libraries read these variables only once.
    subprocess.run(
        [sys.executable, "-m", "benchmarks.bench_fc_softmax", *cases],
        env=os.environ | ONLY_AVX2 | {"CUDA_VISIBLE_DEVICES": ""},
        check=True,
    )
