"""CPU versions of the ATen ops that exist only for CUDA, and that the CUDA path calls."""

import torch


@torch.library.impl("aten::addmm.dtype_out", "cpu")
def addmm_widening(addend, a, b, out_dtype, *, beta=1, alpha=1, out):
    return torch.addmm(addend, a.to(out_dtype), b.to(out_dtype), beta=beta, alpha=alpha, out=out)
