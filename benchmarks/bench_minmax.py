"""minimum and maximum, with equal shapes and with broadcasts, against PyTorch's.

The eager peer is the faster of the built-in op, and that op with a backward written by hand.
"""

import functools

import torch

import torch_ext as te
from benchmarks.memory_bound import Case, compare

SHAPES = {
    "cpu": [
        ((2, 10, 7, 7), torch.float32),
        ((4, 58, 14, 14), torch.float32),
        ((32, 116, 14, 14), torch.bfloat16),
        ((32, 122, 28, 28), torch.float32),
        ((256, 65, 56, 56), torch.float32),
    ],
    "cuda": [
        ((32, 116, 14, 14), torch.bfloat16),
        ((512, 65, 56, 56), torch.float32),
        ((16384, 232, 7, 7), torch.bfloat16),
    ],
}

# From a batch of images' shape to x's and y's.
BROADCASTS = {
    "equal": lambda n, c, h, w: ((n, c, h, w), (n, c, h, w)),
    "row": lambda n, c, h, w: ((n * c, h * w), (h * w,)),
    "channel": lambda n, c, h, w: ((n, c, h, w), (c, 1, 1)),
    "scalar": lambda n, c, h, w: ((n, c, h, w), ()),
}


class Extremum(torch.autograd.Function):
    """Multiplies by a mask of floats, as `where` and masks of bools are slow on the CPU.

    Unlike ours, it turns an infinite gradient into NaN.
    """

    @staticmethod
    def forward(context, name, x, y):
        context.save_for_backward(x, y)
        context.y_wins = torch.gt if name == "minimum" else torch.lt
        return getattr(torch, name)(x, y)

    @staticmethod
    def backward(context, grad):
        x, y = context.saved_tensors
        to_y = context.y_wins(x, y, out=torch.empty_like(grad)).mul_(grad)
        if y.shape == grad.shape:
            return None, grad - to_y, to_y
        grad_y = to_y.sum_to_size(y.shape)
        return None, torch.sub(grad, to_y, out=to_y), grad_y


def make_case(name, broadcast, shape, dtype, device):
    x, y = (torch.randn(size, dtype=dtype, device=device) for size in BROADCASTS[broadcast](*shape))
    peer = getattr(torch, name)
    return Case(
        label=f"{name}, {broadcast}, {list(x.shape)} {str(dtype).removeprefix('torch.')}",
        inputs=[x, y],
        ours=getattr(te, name),
        eager=[peer, functools.partial(Extremum.apply, name)],
        to_compile=peer,
        traffic=5 * x.nbytes + 3 * y.nbytes,
    )


def cases(device, quick):
    for index, (shape, dtype) in enumerate(SHAPES[device][: 2 if quick else None]):
        for broadcast in BROADCASTS:
            yield make_case(("minimum", "maximum")[index % 2], broadcast, shape, dtype, device)


def run(device, quick):
    compare("minimum and maximum", cases(device, quick), device)
