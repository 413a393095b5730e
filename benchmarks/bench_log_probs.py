"""Log-probabilities with entropy, and margins that are tensors: forward and backward."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ext as te
from benchmarks import by_hand
from benchmarks.bench_head import COLUMNS, as_in_a_job, compare
from benchmarks.memory import peak_bytes
from benchmarks.stock import ARCFACE, PickTargets
from benchmarks.timing import Step, median_seconds, print_header, print_row

# Rows, features and classes.
CASES = [(1024, 128, 50_000), (512, 2048, 16_000)]
MARGIN_CASES = [(512, 128, 100_000), (256, 512, 50_000)]
IDS = 32
SMALL_WORKSPACE_MIB = 8


def stock_log_probs(input: Tensor, weight: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    every = F.linear(input, weight).log_softmax(1)
    return every.gather(1, ids[:, None])[:, 0], -(every.exp() * every).sum(1)


def log_probs_to_compile(input: Tensor, weight: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Inductor makes one pass over the logits in each direction, and stores nothing else."""
    logits = F.linear(input, weight)
    logsumexp = logits.logsumexp(1)
    every = logits - logsumexp[:, None]
    return PickTargets.apply(logits, ids) - logsumexp, -(every.exp() * every).sum(1)


class ChunkedLogProbs(torch.autograd.Function):
    """Takes the classes a tile at a time, in cache. It keeps the logits, or computes them again."""

    @staticmethod
    def forward(context, input: Tensor, weight: Tensor, ids: Tensor, keeps: bool):
        width = by_hand.tile_width(len(input))
        parts = [slice(start, start + width) for start in range(0, len(weight), width)]
        tiles = by_hand.tiles_of(len(input), len(weight)) if keeps else [(p, None) for p in parts]
        context.tiles, maxima, sums, moments = list(tiles), [], [], []
        for part, room in context.tiles:
            logits = torch.mm(input, weight[part].T, out=room)
            maxima.append(logits.amax(1, keepdim=True))
            exponentials = logits.sub(maxima[-1]).exp_()
            sums.append(exponentials.sum(1, keepdim=True))
            moments.append(exponentials.mul_(logits).sum(1, keepdim=True))
        logsumexp = by_hand.merged_logsumexp(maxima, sums)
        mean = torch.stack(maxima).sub_(logsumexp).exp_().mul_(torch.stack(moments)).sum(0)
        context.save_for_backward(input, weight, ids, logsumexp, mean)
        return (input * weight[ids]).sum(1) - logsumexp[:, 0], (logsumexp - mean)[:, 0]

    @staticmethod
    def backward(context, grad_log_probs: Tensor, grad_entropy: Tensor):
        input, weight, ids, logsumexp, mean = context.saved_tensors
        own, slope = grad_log_probs[:, None], -grad_entropy[:, None]
        offset = -own - slope * mean
        grad_input, grad_weight = own * weight[ids], torch.empty_like(weight)
        for part, kept in context.tiles:
            logits = input @ weight[part].T if kept is None else kept
            factors = torch.addcmul(offset, logits, slope)
            grad = logits.sub_(logsumexp).exp_().mul_(factors)
            grad_input.addmm_(grad, weight[part])
            torch.mm(grad.T, input, out=grad_weight[part])
        return grad_input, grad_weight.index_add_(0, ids, own * input), None, None


def fused_log_probs(input: Tensor, weight: Tensor, ids: Tensor, **options) -> tuple[Tensor, Tensor]:
    return te.fc_log_probs(input, weight, ids, entropy=True, **options)[::2]


def make_layer(rows: int, features: int, classes: int, device: str) -> list[Tensor]:
    input = torch.randn(rows, features, device=device)
    weight = torch.randn(classes, features, device=device) / features**0.5
    return [input.requires_grad_(), weight.requires_grad_()]


def step_of(function, layer: list[Tensor], ids: Tensor, *learned: Tensor) -> Step:
    def step():
        outputs = function(*layer, ids)
        outputs = [outputs] if isinstance(outputs, Tensor) else outputs
        return torch.autograd.grad(sum(each.sum() for each in outputs), [*layer, *learned])

    return step


def print_beside_first(case: tuple[int, int, int], steps: dict[str, Step], device: str) -> None:
    steps = as_in_a_job(steps, device)
    # Differences of a few percent need many samples, of which a slow step gets three in a call.
    calls = [list(median_seconds(steps, device).values()) for _ in range(3)]
    seconds = torch.tensor(calls)
    ratios = (seconds[:, 1:] / seconds[:, :1]).median(0).values
    print_row([name_of(case), seconds[:, 0].median().item() * 1e3, *ratios.tolist()])


def name_of(case: tuple[int, int, int]) -> str:
    return "{}, {}, {:,}".format(*case)


def time_beside_the_loss(device: str, quick: bool) -> None:
    print_header(
        'Time as a multiple of the loss\'s with reduction="none"',
        ["N, D, C", "loss, ms", "entropy and 1 id a row", f"entropy and {IDS} ids a row"],
    )
    for case in CASES[: 1 if quick else None]:
        layer, ids = (
            make_layer(*case, device),
            torch.randint(case[2], (case[0], IDS), device=device),
        )
        loss = functools.partial(te.fc_softmax_loss, reduction="none")
        steps = {
            "loss": step_of(loss, layer, ids[:, 0]),
            "one": step_of(fused_log_probs, layer, ids[:, 0]),
            "many": step_of(fused_log_probs, layer, ids),
        }
        print_beside_first(case, steps, device)


def time_beside_pytorch(device: str, quick: bool) -> None:
    print_header(
        "Entropy and one id a row, beside PyTorch. Memory includes the gradients.",
        ["N, D, C", *COLUMNS, f"ms with workspace_mib={SMALL_WORKSPACE_MIB}", "its MiB"],
    )
    for case in CASES[: 1 if quick else None]:
        layer, ids = make_layer(*case, device), torch.randint(case[2], case[:1], device=device)
        functions = {
            "ours": fused_log_probs,
            "eager": stock_log_probs,
            "compiled": torch.compile(log_probs_to_compile, dynamic=False),
        }
        if device == "cpu":
            functions["by hand"] = lambda *tensors: ChunkedLogProbs.apply(*tensors, True)
            functions["by hand, recomputed"] = lambda *tensors: ChunkedLogProbs.apply(
                *tensors, False
            )
        steps = {name: step_of(function, layer, ids) for name, function in functions.items()}
        capped = functools.partial(fused_log_probs, workspace_mib=SMALL_WORKSPACE_MIB)
        small = as_in_a_job({"small": step_of(capped, layer, ids)}, device)
        costs = (
            median_seconds(small, device)["small"] * 1e3,
            peak_bytes(small["small"], device) >> 20,
        )
        print_row([name_of(case), *compare(steps, device), *costs])


def time_margins(device: str, quick: bool) -> None:
    print_header(
        "ArcFace's time with tensors, as a multiple of that with numbers",
        ["N, D, C", "numbers, ms", "learned margins for each row", "a learned scale"],
    )
    for case in MARGIN_CASES[: 1 if quick else None]:
        layer, target = make_layer(*case, device), torch.randint(case[2], case[:1], device=device)

        def step_with(layer=layer, target=target, **tensors: Tensor) -> Step:
            loss = functools.partial(te.fc_softmax_loss, **ARCFACE | tensors)
            return step_of(loss, layer, target, *tensors.values())

        margins = [torch.rand(case[0], device=device, requires_grad=True) for _ in range(2)]
        scale = torch.tensor(ARCFACE["cosine_scale"], device=device, requires_grad=True)
        steps = {
            "numbers": step_with(),
            "margins": step_with(arc_margin=margins[0], cos_margin=margins[1]),
            "scale": step_with(cosine_scale=scale),
        }
        print_beside_first(case, steps, device)


def run(device: str, quick: bool) -> None:
    for table in time_beside_the_loss, time_beside_pytorch, time_margins:
        table(device, quick)
