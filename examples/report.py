"""The training example's picture."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from torch import Tensor

ROWS, COLUMNS = 3, 6


def save_report(
    path: Path,
    title: str,
    losses: Sequence[float],
    images: Tensor,
    truths: list[str],
    guesses: list[str],
) -> None:
    """Draws the loss curve beside some images, each with its true class and the predicted one."""
    figure = Figure(figsize=(13, 4.8), layout="constrained")
    figure.suptitle(title)
    left, right = figure.subfigures(1, 2, width_ratios=[2, 3])
    curve = left.subplots()
    curve.plot(range(1, len(losses) + 1), losses)
    curve.set(xlabel="step", ylabel="ArcFace loss", ylim=(0, None))
    cells = right.subplots(ROWS, COLUMNS).flatten()
    for cell in cells:
        cell.axis("off")
    for cell, image, truth, guess in zip(cells, images, truths, guesses, strict=False):
        cell.imshow((image.permute(1, 2, 0) / 2 + 0.5).clamp(0, 1))
        color = "darkgreen" if guess == truth else "firebrick"
        cell.set_title(f"true {truth:.12}\nguess {guess:.12}", color=color, parse_math=False)
    figure.savefig(path)
