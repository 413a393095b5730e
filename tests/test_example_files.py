"""The examples read images and text as people save them."""

import importlib
import shutil
import unicodedata
import warnings

import numpy as np
import pytest
import torch
from fontTools.ttLib import TTFont
from matplotlib import font_manager
from PIL import ExifTags, Image

from tests.launch import EXAMPLES

GREY = np.arange(0, 240, 10, np.uint8).reshape(4, 6)


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


def turned():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return Image.fromarray(np.rot90(GREY)), {"exif": exif}


WIDE = GREY.astype(np.uint16) * 257
CLEAR_CORNER = np.where(GREY == 0, 255, GREY)
WITH_ALPHA = Image.fromarray(np.dstack([GREY, np.where(GREY == 0, 0, 255).astype(np.uint8)]))
IMAGES = {
    "16 bits.png": (Image.fromarray(WIDE), {}, GREY),
    "16 bits.pgm": (Image.fromarray(WIDE), {}, GREY),
    "16 bits, big-endian.tif": (Image.fromarray(WIDE.astype(">u2")), {}, GREY),
    "16 bits, keyed.png": (Image.fromarray(WIDE), {"transparency": 0}, CLEAR_CORNER),
    "turned.png": (*turned(), GREY),
    "turned.tif": (*turned(), GREY),
    "cmyk.tif": (Image.fromarray(GREY).convert("CMYK"), {}, GREY),
    "grey and alpha.png": (WITH_ALPHA, {}, CLEAR_CORNER),
    "alpha.webp": (WITH_ALPHA.convert("RGBA"), {"lossless": True, "exact": True}, CLEAR_CORNER),
    "palette.png": (Image.fromarray(GREY).convert("P"), {"transparency": 0}, CLEAR_CORNER),
    "keyed.png": (Image.fromarray(GREY).convert("RGB"), {"transparency": (0, 0, 0)}, CLEAR_CORNER),
    "no suffix": (Image.fromarray(GREY), {"format": "png"}, GREY),
}


@pytest.mark.parametrize("name", IMAGES)
def test_images_look_as_in_a_viewer(example, tmp_path, name):
    image, options, expected = IMAGES[name]
    image.save(tmp_path / name, **options)
    pixels = np.asarray(example("image_files").read_image(tmp_path / name))
    assert np.array_equal(pixels, np.dstack([expected] * 3))


def write_files(folder, names):
    noise = np.random.default_rng(0).integers(0, 256, (64, 64), np.uint8)
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise).save(folder / name, "jpeg")


def members(images, folder):
    """The files for training and the held-out ones, each with its class."""
    return [
        {
            str(images.files[sample][0].relative_to(folder)): images.files[sample][1]
            for sample in samples
        }
        for samples in (images.training, images.held_out)
    ]


def test_unusable_files_are_named_counted_and_skipped(example, tmp_path, capsys):
    write_files(tmp_path, "car/1.jpg car/more/2.jpg car/z.jpg train/1.jpg loose.jpg")
    write_files(tmp_path, "car/.cache/1.jpg car/._1.jpg .git/1.jpg __MACOSX/car/._1.jpg")
    cut = tmp_path / "car/z.jpg"
    cut.write_bytes(cut.read_bytes()[:-900])
    (tmp_path / "car/table.h5").write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(99))
    (tmp_path / "car/film.mpg").write_bytes(b"\0\0\1\xb3\x14\x00\xf0" + bytes(99))
    (tmp_path / "car/phone.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(99))
    (tmp_path / "car/link.jpg").symlink_to("nowhere")
    Image.fromarray(GREY / np.float32(255)).save(tmp_path / "car/float.tif")

    images = example("image_sets").ImageFolder(8, tmp_path)
    assert images.class_names == ["car", "train"]
    assert members(images, tmp_path) == [{"car/1.jpg": 0, "train/1.jpg": 1}, {"car/more/2.jpg": 0}]
    output = capsys.readouterr().out
    for name in "loose.jpg", "z.jpg", "table.h5", "film.mpg", "phone.heic", "link.jpg", "float.tif":
        assert f"{name}': " in output
    assert "truncated" in output
    assert "skipped 7 file(s)" in output


def test_train_and_val_are_no_classes(example, tmp_path, capsys):
    write_files(tmp_path, "Train/a/1.jpg Train/a/2.jpg Train/b/1.jpg val/b/1.jpg val/c/1.jpg")
    write_files(tmp_path, "test/1.jpg")
    images = example("image_sets").ImageFolder(8, tmp_path)
    training = {"Train/a/1.jpg": 0, "Train/a/2.jpg": 0, "Train/b/1.jpg": 1}
    assert members(images, tmp_path) == [training, {"val/b/1.jpg": 1}]
    assert "c/1.jpg': its class has no training images" in capsys.readouterr().out

    for name in "val", "test":
        shutil.rmtree(tmp_path / name)
    images = example("image_sets").ImageFolder(8, tmp_path)
    assert members(images, tmp_path)[1] == {"Train/a/2.jpg": 0}


def test_class_names_are_drawn_in_a_font_that_has_them(example, tmp_path, monkeypatch):
    # The only fonts are the default one, and a copy of it that has one Chinese character.
    default = font_manager.findfont("DejaVu Sans")
    font = TTFont(default)
    for table in font["cmap"].tables:
        if table.isUnicode():
            table.cmap[ord("猫")] = "A"
    for record in font["name"].names:
        record.string = str(record).replace("DejaVu", "Other")
    font.save(tmp_path / "other.ttf")
    monkeypatch.setattr(font_manager.fontManager, "ttflist", [])
    for path in default, tmp_path / "other.ttf":
        font_manager.fontManager.addfont(path)

    report, names = example("report"), ["cat", "猫", "狗", "caf\udce9"]
    captions = [report.caption(names, label) for label in range(4)]
    assert captions == ["cat", "猫", "class 2", "class 3"]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")
        images = torch.zeros(2, 3, 4, 4)
        report.save_report(tmp_path / "report.png", "", [1], images, names, [0, 1], [2, 3])


WESTERN = "Each rank keeps a part of the vocabulary.\nIt\u2019s a “small” café, for 5 €.\n" * 3
TEXTS = [
    *((WESTERN, encoding) for encoding in ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"]),
    ("Only ASCII, for a long time.\n" * 20_000 + WESTERN, "utf-8"),
    ("Only ASCII, for a long time.\n" * 20_000 + WESTERN, "cp1252"),
    ("# coding: latin-1\n" + WESTERN, "utf-8"),
    ("In C++, a+b- +AGE- or ~{ab~}\n" * 9, "ascii"),
]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(("text", "encoding"), TEXTS, ids=[encoding for _, encoding in TEXTS])
def test_text_is_the_same_in_any_encoding(example, tmp_path, text, encoding, newline):
    (tmp_path / "text").write_text(text, encoding, newline=newline)
    assert example("text_files").read_text(tmp_path / "text") == text


def test_what_is_in_doubt_gets_a_message(example, tmp_path):
    read_text, path = example("text_files").read_text, tmp_path / "text"
    chinese = "每个进程保存词表的一部分。它们一起训练一个模型。\n" * 3
    path.write_text(chinese, "gbk")
    with pytest.raises(SystemExit, match=r"may be GB.*Name its --encoding"):
        read_text(path)
    assert read_text(path, "gbk") == chinese
    Image.fromarray(GREY).save(path, "png")
    with pytest.raises(SystemExit, match="does not look like text"):
        read_text(path)
    path.write_text(unicodedata.normalize("NFD", WESTERN), "utf-8-sig")
    assert read_text(path, "utf-8") == WESTERN
    for encoding in "ascii", "no such encoding":
        with pytest.raises(SystemExit, match="Name its --encoding"):
            read_text(path, encoding)
