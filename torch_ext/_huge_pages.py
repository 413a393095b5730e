"""Huge pages for arrays whose rows are read at random, where each row would miss the TLB."""

import ctypes
import mmap

from torch import Tensor

# From this size on, malloc gives a block a mapping of its own, which the advice does not outlive.
_SMALLEST_BYTES = 32 << 20


def in_huge_pages(tensor: Tensor) -> Tensor:
    """Returns `tensor`, which should be new and unwritten. It is a hint, which Linux may ignore."""
    if type(tensor) is Tensor and tensor.is_cpu and tensor.nbytes >= _SMALLEST_BYTES:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start, size = tensor.data_ptr() + skipped, tensor.nbytes - skipped
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return tensor
