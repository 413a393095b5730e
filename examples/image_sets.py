"""The training example's data: distorted glyphs, or a folder of images.

Indexing a set by a tensor of sample numbers gives a batch of images in [-1, 1] and their classes.
"""

import math
import unicodedata
from multiprocessing.pool import ThreadPool
from pathlib import Path

import matplotlib
import numpy as np
import torch
import torch.nn.functional as F
from image_files import find_splits, read_image, reading_error, visible_files
from job import RANK, RANKS, from_all_ranks, say
from matplotlib.ft2font import FT2Font
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

FONT_FOLDER = Path(matplotlib.get_data_path()) / "fonts" / "ttf"
FONTS = ["DejaVuSans.ttf", "DejaVuSans-Bold.ttf", "DejaVuSans-Oblique.ttf"]


class Glyphs:
    """Each class is a character. Each sample has a font, and a distortion of its own."""

    def __init__(self, size: int, classes: int = 1200) -> None:
        self.size = size
        paths = [str(FONT_FOLDER / name) for name in FONTS]
        fonts = [ImageFont.truetype(path, size * 3 // 4) for path in paths]
        codes = set.intersection(*(set(FT2Font(path).get_charmap()) for path in paths))
        characters = [
            chr(code) for code in sorted(codes) if unicodedata.category(chr(code))[0] in "LNS"
        ]
        # Many characters look the same, such as Latin and Greek capital A. The first one stays.
        looks = F.normalize(
            torch.stack([self._draw(text, fonts[0]) for text in characters]).flatten(1)
        )
        distinct = ((looks @ looks.T).tril(-1).amax(1) < 0.93) & looks.any(1)
        self.class_names = [characters[index] for index in distinct.nonzero()[:classes, 0]]
        self.glyphs = torch.stack(
            [torch.stack([self._draw(text, font) for font in fonts]) for text in self.class_names]
        )
        count = len(self.class_names) * len(fonts)
        self.held_out = torch.arange(count)
        self.training = torch.arange(count, 200 * count)

    def _draw(self, text: str, font: ImageFont.FreeTypeFont) -> Tensor:
        image = Image.new("L", (self.size, self.size))
        left, top, right, bottom = font.getbbox(text)
        corner = (self.size - left - right) // 2, (self.size - top - bottom) // 2
        ImageDraw.Draw(image).text(corner, text, fill=255, font=font)
        return torch.from_numpy(np.array(image)) / 255

    def __getitem__(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        classes, fonts = self.glyphs.shape[:2]
        labels = samples % classes
        glyphs = self.glyphs[labels, samples // classes % fonts].unsqueeze(1)
        draws = [
            np.random.default_rng(n).random(6 + self.size**2, np.float32) for n in samples.tolist()
        ]
        chance = 2 * torch.from_numpy(np.stack(draws)) - 1
        transform = torch.eye(2, 3) + 0.12 * chance[:, :6].view(-1, 2, 3)
        grid = F.affine_grid(transform, list(glyphs.shape), align_corners=False)
        images = 2 * F.grid_sample(glyphs, grid, align_corners=False) - 1
        images += 0.2 * chance[:, 6:].view_as(images)
        return images.expand(-1, 3, -1, -1), labels


class ImageFolder:
    """One subfolder per class, in `folder` itself or in its train/ and val/.

    Without val/, a class with several images holds out a tenth of them. Files that cannot be used
    are named and skipped. All ranks make the set together.
    """

    def __init__(self, size: int, folder: Path) -> None:
        self.size = size
        splits = find_splits(folder)
        if splits != [folder]:
            say(f"using {' and '.join(map(str, splits))}")
        training, *rest = (_images_by_class(split) for split in splits)
        if rest:
            held_out = rest[0]
            unknown = [path for name in held_out if name not in training for path in held_out[name]]
            _report_skipped(dict.fromkeys(unknown, "its class has no training images"))
        else:
            held_out = {}
            for name, paths in training.items():
                kept = max(1, len(paths) - math.ceil(len(paths) / 10))
                training[name], held_out[name] = paths[:kept], paths[kept:]

        self.class_names = list(training)
        self.files: list[tuple[Path, int]] = []
        is_held_out = []
        for label, name in enumerate(self.class_names):
            spare = held_out.get(name, [])
            self.files += [(path, label) for path in training[name] + spare]
            is_held_out += [False] * len(training[name]) + [True] * len(spare)
        if len(self.class_names) < 2 or not any(is_held_out):
            raise SystemExit(
                f"{' and '.join(map(str, splits))} must have a subfolder of images for each of "
                "two or more classes, with an image to hold out"
            )
        self.held_out = torch.tensor(is_held_out).nonzero()[:, 0]
        self.training = torch.tensor(is_held_out).logical_not().nonzero()[:, 0]

    def __getitem__(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        paths, labels = zip(*(self.files[sample] for sample in samples.tolist()), strict=True)
        images = [read_image(path).resize((self.size, self.size)) for path in paths]
        pixels = torch.from_numpy(np.stack(images))
        return pixels.permute(0, 3, 1, 2) / 127.5 - 1, torch.tensor(labels)


def _images_by_class(folder: Path) -> dict[str, list[Path]]:
    """Decodes every file once, so that none can end the run later. The ranks share that work."""
    paths = visible_files(folder)
    say(f"checking {len(paths)} files in {folder}")
    skipped = {path: "it is in no class's subfolder" for path in paths if path.parent == folder}
    paths = [path for path in paths if path not in skipped]
    own = paths[RANK::RANKS]
    with ThreadPool(torch.get_num_threads()) as pool:
        errors = zip(own, pool.map(reading_error, own), strict=True)
    for of_rank in from_all_ranks({path: error for path, error in errors if error}):
        skipped |= of_rank
    _report_skipped(skipped)
    classes: dict[str, list[Path]] = {}
    for path in paths:
        if path not in skipped:
            classes.setdefault(path.relative_to(folder).parts[0], []).append(path)
    return classes


def _report_skipped(reasons: dict[Path, str]) -> None:
    for path in sorted(reasons):
        say(f"skipping {str(path)!r}: {reasons[path]}")
    if reasons:
        say(f"skipped {len(reasons)} file(s)")
