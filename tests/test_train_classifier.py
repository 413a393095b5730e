"""The training example, launched as a user would."""

import json
import os
import re
import shutil
import time

import numpy as np
import pytest
from PIL import Image

from tests.hosts import Hosts
from tests.launch import EXAMPLES, launch

EXAMPLE = EXAMPLES / "train_classifier.py"


def accuracy_of(run):
    assert run.returncode == 0, run.stderr
    return float(re.search(r"held-out accuracy ([\d.]+)%", run.stdout)[1])


def write_images(data, classes):
    """Each class has a colour."""
    random = np.random.default_rng(0)
    for label in range(classes):
        folder = data / f"colour {label}"
        folder.mkdir(parents=True)
        (folder / "notes.txt").write_text("no image")
        colour = np.array([label >> channel & 1 for channel in range(3)], np.uint8)
        for index in range(6):
            pixels = random.integers(0, 60, (20 + index, 30, 3), np.uint8) + 190 * colour
            Image.fromarray(pixels).save(folder / f"{index}.{['png', 'JPG'][index % 2]}")
    return ["--data", data, "--image-size", 16]


def test_learns_glyphs(tmp_path):
    run = launch(EXAMPLE, 2, "--steps", 150, "--output", tmp_path)
    assert accuracy_of(run) > 10  # chance is below 0.1%
    assert int(re.match(r"(\d+) classes", run.stdout)[1]) >= 1000
    assert Image.open(tmp_path / "report.png").width > 1000


def test_learns_an_image_folder(tmp_path):
    # Three ranks: one has no class, and one has no held-out image.
    options = [*write_images(tmp_path / "data", 2), "--batch-size", 24, "--output", tmp_path]
    for label in range(2):  # last in their classes, where they would be held out
        whole = (tmp_path / f"data/colour {label}/1.JPG").read_bytes()
        (tmp_path / f"data/colour {label}/truncated.jpg").write_bytes(whole[:-50])
    run = launch(EXAMPLE, 3, *options, "--steps", 60)
    assert accuracy_of(run) == 100
    assert run.stdout.count("truncated.jpg") == 2
    assert run.stdout.index("skipped 4 file(s)") < run.stdout.index("step ")
    alone = launch(EXAMPLE, 1, *options, "--steps", 62, "--resume", "--precision", "bfloat16")
    assert accuracy_of(alone) == 100
    assert "resumed after step 60" in alone.stdout


def test_explains_an_empty_folder(tmp_path):
    assert "must have a subfolder of images" in launch(EXAMPLE, 1, "--data", tmp_path).stderr


def checksums(output):
    tensors = json.loads((output / "checkpoint" / "index.json").read_text())["tensors"]
    del tensors["objects"]
    return {name: [chunk["crc32"] for chunk in entry["chunks"]] for name, entry in tensors.items()}


@pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("ip"), reason="network namespaces need root and iproute2"
)
def test_resumes_after_one_of_two_hosts_dies(tmp_path, monkeypatch):
    # So that the runs can be compared bit for bit.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    options = [*write_images(tmp_path / "data", 8), "--steps", 40, "--batch-size", 4]
    options += ["--sample-rate", 0.5, "--precision", "float16"]
    broken, unbroken = tmp_path / "broken", tmp_path / "unbroken"

    with Hosts() as hosts:
        survivor, victim = hosts.connect().torchrun(
            EXAMPLE, *options, "--output", broken, "--save-every", 12, "--timeout", 10
        )
        while not (broken / "checkpoint" / "index.json").exists():
            assert survivor.poll() is None, survivor.communicate()[0]
            time.sleep(0.01)
        hosts.cut_power(1)
        victim.communicate()
        output, _ = survivor.communicate(timeout=60)
        assert survivor.returncode != 0
        assert "ChildFailedError" in output, output  # its rank failed, and not just the launcher

    with Hosts() as hosts:
        launchers = hosts.connect().torchrun(EXAMPLE, *options, "--output", broken, "--resume")
        outputs = [launcher.communicate(timeout=120)[0] for launcher in launchers]
        assert [launcher.returncode for launcher in launchers] == [0, 0], outputs
    assert re.search("resumed after step (12|24|36)", outputs[0])
    accuracy_of(launch(EXAMPLE, 2, *options, "--output", unbroken))
    assert checksums(broken) == checksums(unbroken)
