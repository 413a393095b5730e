"""The training example's picture."""

import functools
from collections.abc import Sequence
from pathlib import Path

from matplotlib import font_manager
from matplotlib.figure import Figure
from torch import Tensor

ROWS, COLUMNS = 3, 6
DEFAULT_FAMILY = "DejaVu Sans"


@functools.cache
def family_with(character: str) -> str | None:
    """An installed font family that can draw the character."""
    installed = {font.name for font in font_manager.fontManager.ttflist if font.weight == 400}
    for family in [DEFAULT_FAMILY, *sorted(installed)]:
        path = font_manager.findfont(font_manager.FontProperties(family=[family]))
        font = font_manager.get_font(path)
        # Last Resort has a box for every character.
        if not family.startswith("Last Resort") and font.get_char_index(ord(character)):
            return family
    return None


def caption(class_names: list[str], label: int) -> str:
    """The start of a class's name, or its number if no installed font can draw that."""
    name = class_names[label][:12]
    return name if all(map(family_with, name)) else f"class {label}"


def save_report(
    path: Path,
    title: str,
    losses: Sequence[float],
    images: Tensor,
    class_names: list[str],
    truths: list[int],
    guesses: list[int],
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
        lines = f"true {caption(class_names, truth)}", f"guess {caption(class_names, guess)}"
        families = list(dict.fromkeys(map(family_with, "".join(lines))))
        cell.set_title("\n".join(lines), color=color, family=families, parse_math=False)
    figure.savefig(path)
