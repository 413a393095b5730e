"""Exports the classifier that train_classifier.py saved, on however many ranks it was trained.

python examples/export_classifier.py [--data DIR] [--formats torchscript aoti onnx]

Each model maps float32 images, [batch, 3, size, size] in [-1, 1], to the log-probabilities and
ids of their best classes. examples/cpp runs the first two without Python.
"""

import argparse
from pathlib import Path

import torch
from image_sets import Glyphs, ImageFolder
from PIL import Image
from torch import Tensor, nn
from train_classifier import make_backbone, make_head

import torch_ext as te

DYNAMIC_BATCH = [{0: torch.export.Dim("batch")}]


class Classifier(nn.Module):
    def __init__(self, backbone: nn.Module, head: te.DistributedFCSoftmax) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head
        self.best_count = min(5, head.num_classes)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.head.topk(self.backbone(images), self.best_count)


class OnnxClassifier(Classifier):
    """ONNX has no fused top-k, so this makes all the logits."""

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.head.logits(self.backbone(images)).log_softmax(1).topk(self.best_count)


def save_torchscript(model: Classifier, example: Tensor, path: Path) -> None:
    torch.jit.save(torch.jit.script(model), path)


def save_aoti(model: Classifier, example: Tensor, path: Path) -> None:
    program = torch.export.export(model, (example,), dynamic_shapes=DYNAMIC_BATCH)
    options = {"aot_inductor.check_lowerbound": False}  # or its checks refuse a batch of one
    torch._inductor.aoti_compile_and_package(
        program, package_path=str(path), inductor_configs=options
    )


def save_onnx(model: Classifier, example: Tensor, path: Path) -> None:
    torch.onnx.export(
        OnnxClassifier(model.backbone, model.head).eval(),
        (example,),
        path,
        dynamic_shapes=DYNAMIC_BATCH,
        output_names=["log_probs", "classes"],
        verbose=False,
    )


FORMATS = {"aoti": (save_aoti, ".pt2"), "onnx": (save_onnx, ".onnx")}
if hasattr(torch.jit, "script"):  # up to PyTorch 2.15
    FORMATS["torchscript"] = (save_torchscript, ".pt")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--data", type=Path, help="as in training")
    add("--image-size", type=int, default=32, help="as in training")
    add("--output", type=Path, default=Path("runs/classifier"), help="as in training")
    add("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    return parser.parse_args()


def save_samples(pixels: Tensor, folder: Path) -> None:
    for number, image in enumerate(pixels.add(1).mul(127.5).round().clamp(0, 255).byte()):
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(folder / f"sample{number}.ppm")


def main() -> None:
    arguments = parse_arguments()
    size, folder = arguments.image_size, arguments.output
    images = ImageFolder(size, arguments.data) if arguments.data else Glyphs(size)
    model = Classifier(make_backbone(size), make_head(len(images.class_names))).eval()
    try:
        extra = te.load_checkpoint(folder / "checkpoint", model)
    except (OSError, ValueError) as error:
        raise SystemExit(f"cannot export: {error}") from error

    names = "".join(f"{name}\n" for name in extra["class_names"])
    (folder / "classes.txt").write_text(names, encoding="utf-8", errors="backslashreplace")
    save_samples(images[images.held_out[:3]][0], folder)
    for name in arguments.formats:
        save, suffix = FORMATS[name]
        # Convolutions choose their kernel at a batch of 16, and a smaller one would become a limit.
        save(model, torch.zeros(32, 3, size, size), folder / f"classifier{suffix}")
        print(f"saved {folder}/classifier{suffix}", flush=True)


if __name__ == "__main__":
    main()
