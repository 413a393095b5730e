"""Registers the "shm" backend, which csrc/shm implements."""

import atexit
import sys
from typing import Any

import torch

from torch_ext import _compat, _library  # noqa: F401 (the library registers the ops)


def _create_backend(options: Any, _: object) -> Any:
    """C++ wraps a Gloo backend in one that shares memory where the ranks can."""
    return _compat.replace_gloo_backend(options, torch.ops.torch_ext._upgrade_to_shm)


_compat.register_backend("shm", _create_backend)
# A group that is destroyed because of an exception does not wait for its pending work.
_compat.library.define("_is_handling_exception() -> bool")
_compat.library.impl(
    "_is_handling_exception", lambda: sys.exc_info()[0] is not None, "CompositeImplicitAutograd"
)
# A thread that frees a tensor while Python shuts down would abort the process.
atexit.register(torch.ops.torch_ext._finish_shm_work)
