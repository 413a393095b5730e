"""Loads the compiled library, which registers every op under torch.ops.torch_ext."""

import importlib
from pathlib import Path

import torch

_REBUILD = "Rebuild it: pip install --force-reinstall --no-deps --no-cache-dir <its source>"


def _release(version: str) -> str:
    """Drops a label such as +cpu, which leaves the C++ interface as it is.

    In a build from source, such as 2.12.0a0+git1a2b3c4, the label is all that names the commit.
    """
    return version if "a0+" in version else version.partition("+")[0]


try:
    build = importlib.import_module("torch_ext._native")
except ModuleNotFoundError:
    raise ImportError(
        f"torch_ext is not built. Build it: pip install {Path(__file__).parents[1]}"
    ) from None

if _release(build.torch_version) != _release(str(torch.__version__)):
    raise ImportError(
        f"torch_ext was built for PyTorch {build.torch_version}, but this is {torch.__version__}. "
        + _REBUILD
    )

_root = Path(build.__path__[0])
library_path = str(_root / "lib" / "libtorch_ext.so")
cmake_prefix_path = str(_root / "share" / "cmake")

try:
    torch.ops.load_library(library_path)
except OSError as error:  # such as a symbol that this build of PyTorch lacks
    raise ImportError(
        f"torch_ext does not load with this build of PyTorch or this system. {_REBUILD}"
    ) from error


def empty_cache() -> None:
    """Frees the CPU memory that torch_ext's ops keep from freed tensors for their next calls."""
    torch.ops.torch_ext._empty_cache()
