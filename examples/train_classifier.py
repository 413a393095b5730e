"""Trains a ShuffleNetV2 in DDP, followed by the class-sharded head with an ArcFace margin.

torchrun --nproc-per-node 2 examples/train_classifier.py [--data DIR] [--resume]
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from image_sets import Glyphs, ImageFolder
from job import RANK, RANKS, join_ranks, leave_ranks, say
from report import COLUMNS, ROWS, save_report
from shufflenet import ShuffleNetV2
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import torch_ext as te

FEATURES = 128

ImageSet = Glyphs | ImageFolder


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add(
        "--data",
        type=Path,
        help="a folder with a subfolder of images per class, or with train/ and val/ that have "
        "them (default: glyphs)",
    )
    add("--image-size", type=int, default=32)
    add("--steps", type=int, default=700)
    add("--batch-size", type=int, default=128, help="over all ranks")
    add("--learning-rate", type=float, default=0.01)
    add("--sample-rate", type=float, default=1.0, help="the share of the classes in each step")
    add("--precision", choices=["float32", "bfloat16", "float16"], default="float32")
    add("--workers", type=int, default=0, help="processes per rank that load images")
    add("--output", type=Path, default=Path("runs/classifier"))
    add("--save-every", type=int, default=200, help="steps between saves to OUTPUT/checkpoint")
    add("--resume", action="store_true", help="go on from the checkpoint, on any number of ranks")
    add("--timeout", type=float, default=600, help="seconds to wait for a silent rank")
    arguments = parser.parse_args()
    if arguments.batch_size < 2 * RANKS or min(arguments.steps, arguments.save_every) < 1:
        parser.error("there must be a step, and batch norm needs two images on each rank")
    return arguments


def make_backbone(image_size: int) -> nn.Module:
    network = ShuffleNetV2(
        (2, 2, 2), (24, 48, 96, 192, 512), FEATURES, small_images=image_size <= 64
    )
    return nn.Sequential(network, nn.BatchNorm1d(FEATURES)).to(memory_format=torch.channels_last)


def make_head(classes: int, sample_rate: float = 1.0) -> te.DistributedFCSoftmax:
    """With sampling, the gradient is sparse, so that a step touches only the sampled classes."""
    sampling = {"sample_rate": sample_rate, "sparse": sample_rate < 1}
    return te.DistributedFCSoftmax(FEATURES, classes, cosine_scale=24.0, arc_margin=0.3, **sampling)


def mean_over_ranks(total: Tensor, count: int) -> float:
    sums = torch.stack([total.float(), torch.tensor(float(count), device=total.device)])
    if RANKS > 1:
        dist.all_reduce(sums)
    return float(sums[0] / sums[1])


def training_samples(
    images: ImageSet, arguments: argparse.Namespace, done: int
) -> Iterator[Tensor]:
    """This rank's share of each batch. A batch depends on its step alone."""
    for step in range(done, arguments.steps):
        generator = torch.Generator().manual_seed(step)
        picks = torch.randint(len(images.training), (arguments.batch_size,), generator=generator)
        yield images.training[picks].tensor_split(RANKS)[RANK]


def resume(
    checkpoint: Path,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    scaler: torch.amp.GradScaler,
    images: ImageSet,
) -> list[float]:
    """Restores the run, and returns the losses of the steps that are done."""
    try:
        extra = te.load_checkpoint(checkpoint, model, optimizer)
    except (OSError, ValueError) as error:
        raise SystemExit(f"cannot resume: {error}") from error
    if extra["class_names"] != images.class_names:
        raise SystemExit(f"cannot resume: {checkpoint} was trained on other classes")
    if extra["scaler"]:
        scaler.load_state_dict(extra["scaler"])
    say(f"resumed after step {len(extra['losses'])}")
    return extra["losses"]


def train(model: nn.ModuleDict, images: ImageSet, arguments: argparse.Namespace) -> list[float]:
    device = model.head.weight.device
    optimizer = te.optim.AdamW(model.parameters(), arguments.learning_rate)
    mixed = arguments.precision != "float32"
    scaler = torch.amp.GradScaler(device.type, enabled=arguments.precision == "float16")
    checkpoint = arguments.output / "checkpoint"
    losses = resume(checkpoint, model, optimizer, scaler, images) if arguments.resume else []
    samples = training_samples(images, arguments, done=len(losses))
    batches = DataLoader(images, batch_size=None, sampler=samples, num_workers=arguments.workers)
    start = time.monotonic()
    for step, (pixels, labels) in enumerate(batches, start=len(losses) + 1):
        torch.manual_seed(step * RANKS + RANK)  # so that a resumed run samples the same classes
        progress = step / arguments.steps
        for group in optimizer.param_groups:  # up for a tenth of the run, then down
            group["lr"] = arguments.learning_rate * min(10 * progress, 1.01 - progress)
        with torch.autocast(device.type, getattr(torch, arguments.precision), enabled=mixed):
            features = model.backbone(pixels.to(device, memory_format=torch.channels_last))
            loss, correct = model.head.loss_and_correct(features, labels.to(device))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
        if step % arguments.save_every == 0 or step == arguments.steps:
            extra = {
                "losses": losses,
                "scaler": scaler.state_dict(),
                "class_names": images.class_names,
            }
            te.save_checkpoint(checkpoint, model, optimizer, extra)
        if step % 50 == 0 or step == arguments.steps:
            accuracy = mean_over_ranks(correct.sum(), len(correct))
            say(
                f"step {step:4}/{arguments.steps}  loss {losses[-1]:6.3f}  "
                f"batch accuracy {accuracy:6.1%}  {time.monotonic() - start:4.0f} s"
            )
    return losses


@torch.no_grad()
def predict(model: nn.ModuleDict, images: ImageSet, samples: Tensor) -> tuple[Tensor, ...]:
    """The samples' pixels, true classes and predicted classes. All ranks call it together."""
    # A rank without samples still has to help the others.
    pixels, labels = images[samples if len(samples) else images.held_out[:1]]
    features = model.backbone(
        pixels.to(model.head.weight.device, memory_format=torch.channels_last)
    )
    _, classes = model.head.topk(features[: len(samples)], k=1)
    return pixels, labels[: len(samples)], classes[:, 0].cpu()


def held_out_accuracy(model: nn.ModuleDict, images: ImageSet, batch_size: int) -> float:
    hits, count = torch.zeros((), device=model.head.weight.device), 0
    for batch in images.held_out.split(batch_size):
        _, labels, guesses = predict(model, images, batch.tensor_split(RANKS)[RANK])
        hits += int((labels == guesses).sum())
        count += len(labels)
    return mean_over_ranks(hits, count)


def main() -> None:
    arguments = parse_arguments()
    device = join_ranks(arguments.timeout)
    size = arguments.image_size
    images = ImageFolder(size, arguments.data) if arguments.data else Glyphs(size)
    arguments.output.mkdir(parents=True, exist_ok=True)
    classes = len(images.class_names)
    say(f"{classes} classes, {RANKS} rank(s) on {device.type}")

    torch.manual_seed(0)
    backbone = make_backbone(size).to(device)
    head = make_head(classes, arguments.sample_rate).to(device)
    # Only the backbone goes into DDP. Each rank has its own part of the head.
    wrapped = DistributedDataParallel(backbone) if RANKS > 1 else backbone
    model = nn.ModuleDict({"backbone": wrapped, "head": head})
    losses = train(model, images, arguments)

    model.eval()
    accuracy = held_out_accuracy(model, images, arguments.batch_size)
    result = (
        f"held-out accuracy {accuracy:.1%} on {len(images.held_out)} images of {classes} classes"
    )
    say(result)
    shown = images.held_out[torch.randperm(len(images.held_out))[: ROWS * COLUMNS]]
    pixels, *ids = predict(model, images, shown)
    if RANK == 0:
        truths, guesses = (column.tolist() for column in ids)
        path = arguments.output / "report.png"
        save_report(path, result, losses, pixels, images.class_names, truths, guesses)
        say(f"saved the checkpoint and report.png in {arguments.output}")
    leave_ranks()


if __name__ == "__main__":
    main()
