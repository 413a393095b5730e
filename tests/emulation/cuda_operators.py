"""Matrix products on CPU tensors that refuse and round as PyTorch's do on the emulated card."""

import os
import warnings

import torch

from tests.emulation.cards import CARDS, DRY_RUN, compute_capability

flags = torch.backends.cuda.matmul


def to_tf32(factor):
    step = 1 << 13  # TF32 lacks the last 13 bits of float32
    rounded = (factor.view(torch.int32) + step // 2) & -step
    return rounded.view(torch.float32)


def addmm(addend, a, b, *, beta=1, alpha=1, out):
    if DRY_RUN in os.environ:
        return out
    has_tf32 = a.dtype == torch.float32 and compute_capability() >= CARDS["A100"]
    if has_tf32 and flags.fp32_precision == "tf32":
        a, b = to_tf32(a), to_tf32(b)
    return out.copy_(torch.addmm(addend, a, b, beta=beta, alpha=alpha))


def addmm_widening(addend, a, b, out_dtype, *, beta=1, alpha=1, out):
    """The conditions are those of aten/src/ATen/cuda/CUDABlas.cpp."""
    if a.dtype == torch.bfloat16 and compute_capability() < CARDS["A100"]:
        raise RuntimeError("bfloat16 products with float32 results need compute capability 8.0")
    if a.dtype == torch.float16 and flags.allow_fp16_accumulation:
        raise RuntimeError("allow_fp16_accumulation excludes float16 products with float32 results")
    if DRY_RUN in os.environ:
        return out
    a, b = a.to(out_dtype), b.to(out_dtype)
    return out.copy_(torch.addmm(addend, a, b, beta=beta, alpha=alpha))


with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # that the first replaces the CPU's kernel
    torch.library.impl("aten::addmm.out", "cpu", addmm)
    torch.library.impl("aten::addmm.dtype_out", "cpu", addmm_widening)
