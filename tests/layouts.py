"""Random tensors with awkward strides, for property tests."""

import torch
from hypothesis import strategies as st

FLOATING = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
INTEGRAL = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.bool]


def random_values(shape, dtype, device):
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, device=device).to(dtype)
    return torch.randint(-100, 100, shape, device=device).to(dtype)


def draw_strided(data, shape, dtype, device, fill=random_values):
    """A view of that shape: permuted, and cropped, stepped or broadcast in some dimensions."""
    dims = list(range(len(shape)))
    order = data.draw(
        st.just(dims) | st.just(dims[:1] + dims[2:] + dims[1:2]) | st.permutations(dims)
    )
    kinds = st.sampled_from(["whole", "whole", "whole", "crop", "step", "broadcast"])
    if data.draw(st.booleans()):
        kinds = st.just("whole")
    stored, cuts = [], []
    for size in shape:
        length, cut = {
            "whole": (size, slice(None)),
            "crop": (size + 1, slice(1, None)),
            "step": (2 * size, slice(None, None, 2)),
            "broadcast": (1, slice(None)),
        }[data.draw(kinds)]
        stored.append(length)
        cuts.append(cut)
    storage = fill([stored[dim] for dim in order], dtype, device)
    return storage.permute([order.index(dim) for dim in dims])[tuple(cuts)].expand(shape)
