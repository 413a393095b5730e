"""The training example's data: distorted glyphs, or a folder of images.

Indexing a set by a tensor of sample numbers gives a batch of images in [-1, 1] and their classes.
"""

import math
import unicodedata
from pathlib import Path

import matplotlib
import numpy as np
import torch
import torch.nn.functional as F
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
    """One subfolder per class. A class with several images holds out a tenth of them."""

    def __init__(self, size: int, folder: Path) -> None:
        self.size = size
        self.class_names: list[str] = []
        self.files: list[tuple[Path, int]] = []
        held_out = []
        suffixes = {
            key for key, kind in Image.registered_extensions().items() if kind in Image.OPEN
        }
        for subfolder in sorted(folder.glob("[!.]*")):
            paths = sorted(p for p in subfolder.rglob("[!.]*") if p.suffix.lower() in suffixes)
            if not paths:
                continue
            self.files += [(path, len(self.class_names)) for path in paths]
            self.class_names.append(subfolder.name)
            spare = math.ceil(len(paths) / 10) if len(paths) > 1 else 0
            held_out += [False] * (len(paths) - spare) + [True] * spare
        if len(self.class_names) < 2 or not any(held_out):
            raise SystemExit(
                f"{folder} must have a subfolder of images for each of two or more classes"
            )
        self.held_out = torch.tensor(held_out).nonzero()[:, 0]
        self.training = torch.tensor(held_out).logical_not().nonzero()[:, 0]

    def __getitem__(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        paths, labels = zip(*(self.files[sample] for sample in samples.tolist()), strict=True)
        pixels = torch.from_numpy(np.stack([self._read(path) for path in paths]))
        return pixels.permute(0, 3, 1, 2) / 127.5 - 1, torch.tensor(labels)

    def _read(self, path: Path) -> np.ndarray:
        try:
            with Image.open(path) as image:
                return np.array(image.convert("RGB").resize((self.size, self.size)))
        except OSError as error:
            raise SystemExit(f"cannot read {path}: {error}") from error
