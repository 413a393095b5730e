"""Finds the images of a labelled folder, and reads them as a viewer shows them."""

import glob
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

TRAINING_FOLDERS = ["train", "training"]
HELD_OUT_FOLDERS = ["val", "valid", "validation", "test", "testing"]  # the first one found is used


def find_splits(folder: Path) -> list[Path]:
    """The folder of training classes, then that of held-out classes if there is one."""
    subfolders = {path.name.lower(): path for path in folder.glob("[!._]*") if path.is_dir()}
    training, held_out = (
        [subfolders[name] for name in names if name in subfolders]
        for names in (TRAINING_FOLDERS, HELD_OUT_FOLDERS)
    )
    # Beside "car" and "boat", "train" is a class.
    if training and (held_out or len(subfolders) == 1):
        return training[:1] + held_out[:1]
    return [folder]


def visible_files(folder: Path) -> list[Path]:
    """All files below `folder`, except hidden ones and those in hidden folders."""
    paths = (folder / name for name in glob.glob("**", root_dir=folder, recursive=True))
    return sorted(path for path in paths if not path.is_dir())


def read_image(path: Path) -> Image.Image:
    """Upright, in 8-bit RGB, and on white where it is transparent."""
    # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles one that is turned.
    with path.open("rb") as stream, Image.open(stream) as opened:
        image = ImageOps.exif_transpose(opened)
    if image.mode.startswith("I;16") or (image.mode == "I" and opened.format in ("PNG", "PPM")):
        image = _to_8_bits(image)
    if image.mode in ("I", "F"):
        raise ValueError("32-bit pixels have no fixed white. Save it with 8 or 16 bits")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def reading_error(path: Path) -> str | None:
    """Why the file cannot be read as an image, if it cannot."""
    try:
        read_image(path)
    except UnidentifiedImageError:
        return "it is not an image in a format that Pillow reads"
    except Exception as error:  # Pillow's decoders raise many kinds
        return str(error) or type(error).__name__
    return None


def _to_8_bits(grey: Image.Image) -> Image.Image:
    """Scales 16-bit values, which convert() would clip at 255."""
    values = np.asarray(grey)
    scaled = Image.fromarray(np.rint(values / 257).astype(np.uint8))
    if "transparency" in grey.info:
        scaled.putalpha(Image.fromarray(values != grey.info["transparency"]))
    return scaled
