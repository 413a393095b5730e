"""The loss's time and memory at the default workspace, beside `F.linear_cross_entropy`'s."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F

import torch_ext as te
from benchmarks import stock
from benchmarks.bench_fc_softmax import LOSSES, Case, make_floor, make_tensors
from benchmarks.memory import peak_bytes
from benchmarks.timing import median_seconds, print_header, print_row

CPU_CASES = [
    Case(1000, 512, 50_000),
    Case(2048, 128, 100_000),
    Case(30_000, 128, 5000),
    Case(8192, 512, 8000),
    Case(2048, 2048, 8000),
]
GPU_CASES = [
    Case(8192, 512, 1_000_000, precision="bfloat16"),
    Case(32_768, 4096, 128_256, precision="bfloat16"),
]
FEW_ROWS = [Case(rows, 512, 50_000, loss) for loss in ("plain", "arcface") for rows in (200, 1000)]
CHUNK_SIZES = [64, 128, 256, 512, 1024, 4096]
UNLIMITED = functools.partial(te.fc_softmax_loss, workspace_mib=1 << 20)


def measure(
    case: Case, losses: dict[str, Callable[..., torch.Tensor]], device: str, frozen: bool = False
) -> tuple[dict[str, float], dict[str, int], float]:
    """Each loss's seconds, its MiB beyond inputs and gradients, and the floor's seconds."""
    input, weight, target = make_tensors(case, device)
    trained = [input] if frozen else [input, weight]
    weight.requires_grad_(not frozen)

    def step(loss):
        return torch.autograd.grad(loss(input, weight, target, **LOSSES[case.loss]).sum(), trained)

    steps = {name: functools.partial(step, loss) for name, loss in losses.items()}
    floor_step, floor_count = make_floor(case, device)
    seconds = median_seconds({**steps, "floor": floor_step}, device)
    floor = seconds.pop("floor") * floor_count * (1 + len(trained)) / 3
    gradients = sum(tensor.nbytes for tensor in trained)
    sizes = {name: max(peak_bytes(steps[name], device) - gradients, 0) >> 20 for name in steps}
    return seconds, sizes, floor


def name_of(case: Case) -> str:
    return f"{case.rows}, {case.features}, {case.classes:,}"


def compare_with_peer(case: Case, device: str) -> None:
    chunked = stock.chunked_losses([size for size in CHUNK_SIZES if size < case.rows])
    peers = {
        "no options": F.linear_cross_entropy,
        "auto": functools.partial(
            F.linear_cross_entropy, options=torch.nn.LinearCrossEntropyOptions()
        ),
        **{name.removeprefix("chunked by "): loss for name, loss in chunked.items()},
    }
    ours = {"ours": te.fc_softmax_loss, "unlimited": UNLIMITED}
    seconds, sizes, floor = measure(case, ours | peers, device)

    def cell(name: str) -> str:
        return f"{seconds[name] / seconds['ours']:.2f}x, {sizes[name]} MiB"

    def fastest(names: list[str]) -> str:
        name = min(names, key=seconds.__getitem__, default=None)
        return "none" if name is None else f"{name}: {cell(name)}"

    chunks = [name for name in peers if name != "no options"]
    as_small = [name for name in peers if sizes[name] <= sizes["ours"]]
    own = seconds["ours"] * 1e3, sizes["ours"], seconds["ours"] / floor
    others = *map(cell, ["unlimited", "no options", "auto"]), fastest(chunks), fastest(as_small)
    print_row([name_of(case), *own, *others])


def compare_with_floor(case: Case, device: str, frozen: bool) -> None:
    loss = functools.partial(te.fc_softmax_loss, reduction="none" if frozen else "mean")
    seconds, sizes, floor = measure(case, {"ours": loss}, device, frozen)
    kind = 'frozen weight, "none"' if frozen else case.loss
    print_row([name_of(case), kind, seconds["ours"] * 1e3, sizes["ours"], seconds["ours"] / floor])


def run(device: str, quick: bool) -> None:
    cases = (GPU_CASES if device == "cuda" else CPU_CASES)[: 1 if quick else None]
    own = ["ms", "MiB", "ours / floor"]
    if hasattr(F, "linear_cross_entropy"):
        print_header(
            "Forward and backward. Memory is beyond inputs and gradients. The last five columns "
            "give the time as a multiple of ours, and the memory. Four are the peer's: without "
            "options, with `LinearCrossEntropyOptions()`, at its fastest chunk size, and at its "
            "fastest setting that takes no more memory than we do.",
            ["N, D, C", *own, "ours, unlimited", "no options", "auto", "fastest", "as small"],
        )
        for case in cases:
            compare_with_peer(case, device)
    print_header(
        "Few rows, and a frozen weight, whose floor is two products.", ["N, D, C", "case", *own]
    )
    for case in FEW_ROWS[: 1 if quick else None]:
        compare_with_floor(case, device, frozen=False)
    for case in cases:
        compare_with_floor(case, device, frozen=True)
