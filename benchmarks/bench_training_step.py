"""A whole training step on two CPU ranks, beside the same job in stock PyTorch on Gloo."""

import copy
import os

import torch
import torch.distributed as dist
import torchvision
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import torch_ext as te
from benchmarks import by_hand
from benchmarks.timing import median_seconds, print_header, print_row
from examples.shufflenet import ShuffleNetV2
from tests.ranks import run_ranks

RANKS, FEATURES, CLASSES = 2, 128, 500_000
SCALE, MARGIN = 64.0, 0.5


class GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(context, rows: Tensor, group) -> Tensor:
        context.group = group
        parts = [torch.empty_like(rows) for _ in range(RANKS)]
        dist.all_gather(parts, rows, group=group)
        return torch.cat(parts)

    @staticmethod
    def backward(context, grad: Tensor):
        dist.all_reduce(grad, group=context.group)
        return RANKS * grad.chunk(RANKS)[dist.get_rank()], None


class StockHead(nn.Module):
    """Shards the classes as Partial FC does."""

    def __init__(self, ours: te.DistributedFCSoftmax, group) -> None:
        super().__init__()
        self.weight = copy.deepcopy(ours.weight)
        self.start, self.group = ours.class_start, group

    def forward(self, features: Tensor, target: Tensor) -> Tensor:
        features, target = (GatherRows.apply(tensor, self.group) for tensor in (features, target))
        own = torch.stack(
            by_hand.rivals_and_target(features, self.weight, target - self.start, SCALE)
        )
        parts = [torch.empty_like(own) for _ in range(RANKS)]
        dist.all_gather(parts, own.detach(), group=self.group)
        parts[dist.get_rank()] = own
        rivals, target_logits = torch.stack(parts).unbind(1)
        return by_hand.mean_loss(rivals.logsumexp(0), target_logits.sum(0), SCALE, MARGIN)


def make_step(backbone: nn.Module, head: nn.Module, group, batch: int, losses: list[float]):
    backbone = backbone.to(memory_format=torch.channels_last)
    backbone = DistributedDataParallel(backbone, process_group=group)
    parameters = [*backbone.parameters(), *head.parameters()]
    optimizer = torch.optim.SGD(parameters, lr=1e-5, momentum=0.9, fused=True)
    generator = torch.Generator().manual_seed(dist.get_rank())

    def step() -> None:
        images = torch.randn(batch, 32, 32, 3, generator=generator).permute(0, 3, 1, 2)
        loss = head(backbone(images), torch.randint(CLASSES, (batch,), generator=generator))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    return step


def measure(rank: int, size: int, batches: list[int]) -> None:
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // size))
    gloo = dist.new_group(backend="gloo")
    for batch in batches:
        stock = torchvision.models.shufflenet_v2_x1_0(num_classes=FEATURES)
        ours = ShuffleNetV2(out_features=FEATURES)
        ours.load_state_dict(stock.state_dict())
        head = te.DistributedFCSoftmax(FEATURES, CLASSES, cosine_scale=SCALE, arc_margin=MARGIN)
        losses: dict[str, list[float]] = {"ours": [], "stock": []}
        steps = {
            "stock": make_step(stock, StockHead(head, gloo), gloo, batch, losses["stock"]),
            "ours": make_step(ours, head, None, batch, losses["ours"]),
        }
        seconds = median_seconds(steps, "cpu")
        # The faster job may have made more steps.
        gap = max(abs(a / b - 1) for a, b in zip(*losses.values(), strict=False))
        if rank == 0:
            ours_ms, stock_ms = 1e3 * seconds["ours"], 1e3 * seconds["stock"]
            print_row([batch, ours_ms, stock_ms, stock_ms / ours_ms, gap])


def run(device: str, quick: bool) -> None:
    if device != "cpu":
        return
    print_header(
        f"A training step on {RANKS} ranks: ShuffleNetV2 on 32 x 32 images, and an ArcFace head "
        f"of {CLASSES:,} classes at D = {FEATURES}.",
        ["images per rank", "ms", "stock ms", "speed-up", "largest relative gap in the losses"],
    )
    run_ranks(RANKS, measure, [128] if quick else [64, 128, 256], backend="shm", timeout=600)
