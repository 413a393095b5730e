"""The loss's forward and backward, beside its peers and three bare matrix products."""

import functools
import importlib.util
import sys
from collections import defaultdict
from dataclasses import dataclass, replace

import torch

import torch_ext as te
from benchmarks import by_hand, stock
from benchmarks.memory import peak_bytes
from benchmarks.timing import (
    Step,
    median_seconds,
    print_header,
    print_row,
    repeat,
    seconds_per_call,
)

LOSSES = {
    "plain": {},
    "peaked": {},  # plain, on a trained layer
    "arcface": stock.ARCFACE,
}
# The tensors' dtype, and autocast's.
PRECISIONS = {
    "float32": (torch.float32, None),
    "bfloat16": (torch.bfloat16, None),
    "autocast": (torch.float32, torch.bfloat16),
}


@dataclass(frozen=True)
class Case:
    rows: int
    features: int
    classes: int
    loss: str = "plain"
    precision: str = "float32"
    workspace_mib: int | None = None  # None leaves the default


CPU_SIDE = 2048  # of the square product that gives the floor
DESIGN_SHAPES = [(1024, 64, 100_000), (512, 128, 200_000), (256, 512, 100_000), (2048, 768, 32_000)]
CPU_CASES = [
    Case(64, 64, 1000),
    *(Case(*shape) for shape in DESIGN_SHAPES),
    Case(200, 96, 1_000_000),
    Case(4096, 128, 30_011),
    Case(333, 515, 70_001),
    Case(512, 128, 200_000, "peaked"),
    Case(512, 128, 200_000, "arcface"),
    Case(256, 512, 100_000, "arcface"),
    Case(512, 128, 200_000, precision="bfloat16"),
    Case(512, 128, 200_000, precision="autocast"),
    Case(256, 512, 100_000, precision="bfloat16"),
    *(Case(*shape, workspace_mib=32) for shape in DESIGN_SHAPES),
    Case(1024, 32, 400_000, workspace_mib=32),
]
# Most plain cases have a multiple of 256 classes, which quack's and Liger's Hopper kernels need.
GPU_CASES = [
    *(
        Case(*shape, "bfloat16")
        for shape in [
            (1024, 128, 1_000_000, "arcface"),
            (4096, 128, 1_000_000, "arcface"),
            (1024, 512, 1_000_000, "arcface"),
            (4096, 512, 1_000_000, "arcface"),
            (4096, 64, 1_024_000, "plain"),
            (1024, 128, 1_024_000, "plain"),
            (3000, 256, 300_007, "plain"),
            (1024, 512, 1_024_000, "plain"),
            (8192, 4096, 128_256, "plain"),
            (32_768, 4096, 128_256, "plain"),
        ]
    ),
    Case(4096, 512, 1_000_000, "arcface", "bfloat16", workspace_mib=12_000),
    *(
        Case(*shape, "autocast")
        for shape in [
            (1024, 128, 1_000_000, "arcface"),
            (1024, 512, 1_000_000, "arcface"),
            (4096, 512, 1_000_000, "arcface"),
            (8192, 4096, 128_256, "plain"),
        ]
    ),
]


def make_tensors(case: Case, device: str) -> tuple[torch.Tensor, ...]:
    weight = torch.randn(case.classes, case.features, device=device) / case.features**0.5
    target = torch.randint(case.classes, (case.rows,), device=device)
    input = torch.randn(case.rows, case.features, device=device)
    if case.loss == "peaked":
        input = 100 * weight[target]  # most probabilities are denormal or zero
    dtype = PRECISIONS[case.precision][0]
    return input.to(dtype).requires_grad_(), weight.to(dtype).requires_grad_(), target


def hopper_peers(case: Case) -> dict:
    """Those in the CuTe DSL that are installed, at the shapes that their Hopper kernels take."""
    peers = {}
    if torch.cuda.get_device_capability() != (9, 0) or not importlib.util.find_spec("cutlass"):
        return peers
    if case.precision == "float32" or case.rows % 128 or case.classes % 256:
        return peers
    if importlib.util.find_spec("quack"):
        from quack.linear_cross_entropy import chunked_linear_cross_entropy

        peers["quack"] = functools.partial(
            chunked_linear_cross_entropy, chunk_size=min(case.rows, 4096)
        )
    if importlib.util.find_spec("liger_kernel"):
        from liger_kernel.ops.cutedsl.ops import fused_linear_cross_entropy_sm90 as liger

        peers["Liger sm90"] = lambda input, weight, target: (
            liger.LigerFusedLinearCrossEntropySM90Function.apply(
                input.bfloat16(), weight.bfloat16(), target
            )
        )
    return peers


def gpu_library_peers(case: Case, device: str) -> dict:
    """Those that are installed. None of them has a margin."""
    if device != "cuda" or case.loss == "arcface":
        return {}
    peers = hopper_peers(case)
    # With fewer features, Liger's Triton kernel takes chunks of a few rows, and seconds a step.
    if importlib.util.find_spec("liger_kernel") and case.features >= 1024:
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        peers["Liger"] = liger_fused_linear_cross_entropy
    if importlib.util.find_spec("cut_cross_entropy"):
        from cut_cross_entropy import linear_cross_entropy

        # Its default drops small probabilities from the gradient, which is another function.
        peers["CCE"] = lambda input, weight, target: linear_cross_entropy(
            input.bfloat16(), weight.bfloat16(), target, filter_eps=None
        )
    return peers


def make_steps(case: Case, workspaces: list[int | None], device: str) -> dict[str, Step]:
    input, weight, target = make_tensors(case, device)
    options = LOSSES[case.loss]
    autocast = PRECISIONS[case.precision][1]

    def step(loss_function):
        with torch.autocast(device, autocast, enabled=autocast is not None):
            loss = loss_function(input, weight, target)
        return torch.autograd.grad(loss, (input, weight))

    torch.compiler.reset()
    ours, eager = functools.partial(te.fc_softmax_loss, **options), stock.loss(**options)
    functions = {
        **{
            f"ours {mib}": ours if mib is None else functools.partial(ours, workspace_mib=mib)
            for mib in workspaces
        },
        "eager": eager,
        "compiled": torch.compile(eager, dynamic=False),
        **gpu_library_peers(case, device),
    }
    if device == "cpu" and case.precision == "float32":
        functions["by hand"] = functools.partial(by_hand.loss, **options)
    steps = {name: functools.partial(step, function) for name, function in functions.items()}
    sizes = [s for s in (32, 64, 128, 256, 512, 1024, 4096) if case.rows // 64 < s < 2 * case.rows]
    peers = stock.chunked_losses(sizes, **options)
    if chunked := {name: functools.partial(step, peer) for name, peer in peers.items()}:
        calls = 20 if case.rows * case.classes < 1e6 else 1
        best = min(
            chunked,
            key=lambda name: seconds_per_call(
                functools.partial(repeat, chunked[name]), device, calls
            ),
        )
        steps[best] = chunked[best]
    return steps


def square_cpu_products(dtype: torch.dtype) -> dict[str, Step]:
    """On AMD's CPUs, torch.mm is far from the peak in float32."""
    a, b, out = torch.randn(3, CPU_SIDE, CPU_SIDE).to(dtype)
    return {
        "torch.mm": functools.partial(torch.mm, a, b.T, out=out),
        "oneDNN": functools.partial(torch.ops.mkldnn._linear_pointwise, a, b, None, "none", [], ""),
    }


def print_cpu_rates() -> None:
    seconds = median_seconds(square_cpu_products(torch.float32), "cpu")
    rates = (f"{name} {2 * CPU_SIDE**3 / time / 1e9:.0f}" for name, time in seconds.items())
    print(f"\nGFLOP/s of a large square product in float32: {', '.join(rates)}.")


def make_floor(case: Case, device: str) -> tuple[Step, float]:
    """A product at the libraries' best rate, and how many of it make three of the case's size."""
    dtype, autocast = PRECISIONS[case.precision]
    if device == "cuda" and case.features >= 1024:  # the case's own products then run at that rate
        x, w = (tensor.detach().to(autocast or dtype) for tensor in make_tensors(case, device)[:2])
        logits = x @ w.T
        return lambda: (torch.mm(x, w.T, out=logits), logits @ w, logits.T @ x), 1
    side = 8192 if device == "cuda" else CPU_SIDE
    count = 3 * case.rows * case.features * case.classes / side**3
    if device == "cuda":  # it slows down as it heats up, so the floor runs as long as the case
        a, b, out = torch.randn(3, side, side, device=device).to(autocast or dtype)
        repeats = max(1, round(count))
        return lambda: [torch.mm(a, b.T, out=out) for _ in range(repeats)], count / repeats
    products = square_cpu_products(autocast or dtype)
    seconds = median_seconds(products, device, rounds=3)
    return products[min(seconds, key=seconds.__getitem__)], count


def measure(case: Case, workspaces: list[int | None], device: str) -> None:
    steps = make_steps(case, workspaces, device)
    floor_step, floor_count = make_floor(case, device)
    seconds = median_seconds(
        {**steps, "floor": floor_step}, device, rounds=9 if device == "cuda" else 3
    )
    floor = seconds.pop("floor") * floor_count
    own_seconds = {mib: seconds.pop(f"ours {mib}") for mib in workspaces}
    fastest = min(seconds, key=seconds.__getitem__)
    gradients = (case.rows + case.classes) * case.features * PRECISIONS[case.precision][0].itemsize

    def mebibytes(name: str) -> int:
        return max(peak_bytes(steps[name], device) - gradients, 0) >> 20

    peer_memory = mebibytes(fastest)
    for mib, ours in own_seconds.items():
        shape = f"{case.rows}, {case.features}, {case.classes:,}"
        kind = f"{case.loss}, {case.precision}" + (f", {mib} MiB" if mib is not None else "")
        peers = ", ".join(f"{name} {time / ours:.2f}" for name, time in seconds.items())
        ratios = seconds[fastest] / ours, ours / floor
        print_row([shape, kind, ours * 1e3, peers, *ratios, mebibytes(f"ours {mib}"), peer_memory])


def run_cases(cases: list[Case], device: str) -> None:
    if device == "cpu":
        print_cpu_rates()
    print_header(
        "FC-softmax, forward and backward. Memory is beyond inputs and gradients.",
        ["N, D, C", "case", "ms", "peers / ours", "speed-up", "ours / floor", "MiB", "peer's MiB"],
    )
    workspaces = defaultdict(list)  # cases that differ only in these share their peers' runs
    for case in cases:
        workspaces[replace(case, workspace_mib=0)].append(case.workspace_mib)
    for case, sizes in workspaces.items():
        measure(case, sizes, device)


def run(device: str, quick: bool) -> None:
    cases = GPU_CASES if device == "cuda" else CPU_CASES
    if device == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        # The peers' bfloat16 products would run at a few percent of the float32 rate.
        cases = [case for case in cases if case.precision == "float32"]
    run_cases(cases[:2] if quick else cases, device)


if __name__ == "__main__":  # for cases of one's own, such as 512,128,200000,arcface,autocast
    fields = [[int(f) if f.isdigit() else f for f in text.split(",")] for text in sys.argv[1:]]
    run_cases([Case(*values) for values in fields], "cuda" if torch.cuda.is_available() else "cpu")
