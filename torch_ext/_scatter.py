"""Scatter, with or without a reduction."""

import torch
from torch import Tensor


def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str | None = None,
    include_self: bool = True,
) -> Tensor:
    """Returns a copy of `input` with the elements of `src` put at `index` along `dim`.

    It covers ONNX's ScatterElements, `torch.scatter` and `torch.scatter_reduce`. For `dim=0` in two
    dimensions, `src[i][j]` goes to `output[index[i][j]][j]`.

    Args:
        input: Gives the output's shape, and the elements that no index names.
        dim: The dimension along which `index` counts.
        index: int32, int64 or uint32. Negative values count from the end. It may be smaller than
            `src`, and than `input` in the other dimensions.
        src: Of `input`'s dtype.
        reduce: "sum", "mean", "prod", "max" or "min". With None the elements replace those of
            `input`, and the last duplicate along `dim` wins.
        include_self: Whether the elements of `input` take part in a reduction.
    """
    return torch.ops.torch_ext.scatter(input, dim, index, src, reduce, include_self)
