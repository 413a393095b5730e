"""The training example, launched as a user would."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

EXAMPLE = Path(__file__).parents[1] / "examples" / "train_classifier.py"


def launch(ranks, *arguments):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [*torchrun, f"--nproc-per-node={ranks}"] if ranks > 1 else []
    command = [sys.executable, *launcher, EXAMPLE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def accuracy_of(run):
    assert run.returncode == 0, run.stderr
    return float(re.search(r"held-out accuracy ([\d.]+)%", run.stdout)[1])


def test_learns_glyphs(tmp_path):
    run = launch(2, "--steps", 150, "--output", tmp_path)
    assert accuracy_of(run) > 20  # chance is below 0.1%
    assert int(re.match(r"(\d+) classes", run.stdout)[1]) >= 1000
    assert Image.open(tmp_path / "report.png").width > 1000


def test_learns_an_image_folder(tmp_path):
    random = np.random.default_rng(0)
    for channel, name in enumerate(["red", "green"]):
        folder = tmp_path / "data" / name
        folder.mkdir(parents=True)
        (folder / "notes.txt").write_text("no image")
        for index in range(6):
            pixels = random.integers(0, 60, (20 + index, 30, 3), np.uint8)
            pixels[..., channel] += 190
            Image.fromarray(pixels).save(folder / f"{index}.{['png', 'JPG'][index % 2]}")
    # Three ranks: one has no class, and one has no held-out image.
    options = ["--steps", 60, "--batch-size", 24, "--image-size", 16, "--output", tmp_path]
    assert accuracy_of(launch(3, "--data", tmp_path / "data", *options)) == 100


def test_explains_an_empty_folder(tmp_path):
    assert "must have a subfolder of images" in launch(1, "--data", tmp_path).stderr
