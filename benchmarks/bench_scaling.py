"""What ten times the size costs, along each axis, once the data no longer fits in the cache.

The aim is at most about twelve times the time and the memory. Memory is the inputs and the peak
that a step adds. A step includes backward where the op has one.
"""

import functools
import math
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn

import torch_ext as te
from benchmarks.memory import peak_bytes
from benchmarks.stock import ARCFACE
from benchmarks.timing import median_seconds, print_header, print_row
from tests.ranks import run_ranks

# A call and the tensors that it reads.
Job = tuple[Callable[[], object], list[Tensor]]


def values(*shape: int) -> Tensor:
    """Repeats a short random run, as drawing them all would take longer than the timing."""
    run = torch.randn(65_521) / 8
    return run.repeat(math.prod(shape) // len(run) + 1).resize_(shape)


def training(function: Callable, *leaves: Tensor, others: tuple[Tensor, ...] = ()) -> Job:
    outputs = function(*(leaf.requires_grad_() for leaf in leaves))
    grads = [torch.ones_like(y) for y in (outputs if isinstance(outputs, tuple) else [outputs])]
    return lambda: torch.autograd.grad(function(*leaves), leaves, grads), [*leaves, *others, *grads]


def make_head(features: int, classes: int, **options: object) -> te.DistributedFCSoftmax:
    head = te.DistributedFCSoftmax(features, classes, False, device="meta", **options)
    head.load_state_dict({"weight": values(classes, features)}, assign=True)
    return head


def loss(rows: int, features: int, classes: int, **options: object) -> Job:
    head, target = make_head(features, classes, **options), torch.randint(classes, (rows,))
    return training(lambda x, _: head(x, target), values(rows, features), head.weight)


def topk(rows: int, classes: int, k: int) -> Job:
    head, input = make_head(64, classes), values(rows, 64)
    return lambda: head.topk(input, k), [input, head.weight]


def logits(rows: int, classes: int) -> Job:
    head, input = make_head(64, classes), values(rows, 64)
    return lambda: head.logits(input), [input, head.weight]


def embed(rows: int, classes: int) -> Job:
    head, ids = make_head(128, classes), torch.randint(classes, (rows,))
    return training(lambda _: head.embed(ids), head.weight, others=(ids,))


def to_linear(classes: int) -> Job:
    head = make_head(128, classes)
    return head.to_linear, [head.weight]


def clip_grad_norm(tensors: int, elements: int) -> Job:
    model = nn.ParameterList(torch.empty(elements) for _ in range(tensors))
    for parameter, grad in zip(model, values(tensors, elements), strict=True):
        parameter.grad = grad
    return lambda: te.clip_grad_norm_(model, 0), [parameter.grad for parameter in model]


def shuffle(batch: int, channels: int, height: int, channels_last: bool) -> Job:
    shape = (batch, height, 28, channels) if channels_last else (batch, channels, height, 28)
    halves = [values(*shape).movedim(-1, 1 if channels_last else -1) for _ in range(2)]
    return training(te.ChannelShuffle(2 * channels), *halves)


def minimum(rows: int, columns: int, broadcast: bool) -> Job:
    y = values(columns) if broadcast else values(rows, columns)
    return training(te.minimum, values(rows, columns), y)


def scatter(count: int, places: int, width: int, reduce: str | None) -> Job:
    index = torch.randint(places, (count, 1))
    function = functools.partial(te.scatter, dim=0, index=index.expand(-1, width), reduce=reduce)
    tensors = values(places, width), values(count, width)
    return training(lambda input, src: function(input, src=src), *tensors, others=(index,))


def collective(elements: int, name: str) -> Job:
    return training(getattr(te.distributed, name), values(elements))


# A label, a job, the sizes of which each grows in turn, and the other arguments.
LAYER = {"rows": 128, "features": 64, "classes": 200_000}
IMAGES = {"batch": 128, "channels": 58, "height": 28}
ROWS = {"count": 160_000, "places": 160_000, "width": 64}
CASES = [
    ("to_linear", to_linear, {"classes": 100_000}, {}),
    ("loss", loss, LAYER, {}),
    ("ArcFace, sampled", loss, LAYER, {"sample_rate": 0.3, **ARCFACE}),
    ("topk", topk, {"rows": 128, "classes": 200_000, "k": 10}, {}),
    ("logits", logits, {"rows": 64, "classes": 200_000}, {}),
    ("embed", embed, {"rows": 100_000, "classes": 100_000}, {}),
    ("clip_grad_norm_", clip_grad_norm, {"tensors": 100, "elements": 200_000}, {}),
    ("shuffle", shuffle, IMAGES, {"channels_last": False}),
    ("shuffle, channels_last", shuffle, IMAGES, {"channels_last": True}),
    ("minimum", minimum, {"rows": 10_000}, {"columns": 1000, "broadcast": False}),
    ("minimum with a row", minimum, {"rows": 12_000, "columns": 1000}, {"broadcast": True}),
    *((f"scatter {r or 'replace'}", scatter, ROWS, {"reduce": r}) for r in (None, "sum", "max")),
    (
        "scatter sum, 1-D",
        scatter,
        {"count": 4 << 20, "places": 10 << 20},
        {"width": 1, "reduce": "sum"},
    ),
]
RANK_CASES = [
    (f"{name}, two ranks on shm", collective, {"elements": 8 << 20}, {"name": name})
    for name in ("reduce_scatter", "all_gather", "all_reduce")
]


def costs(job: Job, device: str) -> tuple[float, int]:
    step, inputs = job
    # One size after the other, or each would evict the memory that the other keeps for reuse.
    seconds = median_seconds({"step": step}, device)["step"]
    return seconds, peak_bytes(step, device) + sum(tensor.nbytes for tensor in inputs)


def measure(cases: list[tuple], device: str) -> None:
    for label, job, sizes, others in cases:
        for axis in [None, *sizes]:
            grown = {name: size * (10 if name == axis else 1) for name, size in sizes.items()}
            with torch.device(device):
                made = job(**grown, **others)
            seconds, memory = costs(made, device)
            del made
            if axis is None:
                base_seconds, base_memory = seconds, memory
            elif not dist.is_initialized() or dist.get_rank() == 0:
                shape = ", ".join(f"{name} {size:,}" for name, size in sizes.items())
                base = 1e3 * base_seconds, base_memory >> 20
                print_row([label, shape, *base, axis, seconds / base_seconds, memory / base_memory])


def measure_on_rank(rank: int, size: int) -> None:
    measure(RANK_CASES, "cpu")


def run(device: str, quick: bool) -> None:
    columns = ["op", "first size", "ms", "MiB", "grown axis", "time ratio", "memory ratio"]
    print_header("Ten times the size, float32", columns)
    measure(CASES[:1] if quick else CASES, device)
    if device == "cpu" and not quick:
        run_ranks(2, measure_on_rank, backend="shm", timeout=600)
