"""From training on two ranks to ONNX Runtime and to C++, through the examples."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close

import torch_ext as te
from tests.conftest import needs_torchscript
from tests.test_onnx import run_onnx

EXAMPLES = Path(__file__).parents[1] / "examples"
SIZE = 16
NAMES = ["blue", "green", "red"]


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def options(folder):
    return ["--data", folder / "data", "--image-size", SIZE, "--output", folder]


def export(folder, format):
    run(sys.executable, EXAMPLES / "export_classifier.py", *options(folder), "--formats", format)


def images_in(folder):
    return [folder / "data" / name / f"{number}.ppm" for name in NAMES for number in range(6)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a run that was too short to be sure of anything, so that probabilities differ."""
    folder, random = tmp_path_factory.mktemp("classifier"), np.random.default_rng(0)
    for path in images_in(folder):
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = random.integers(0, 200, (SIZE, SIZE, 3), np.uint8)
        pixels[..., 2 - NAMES.index(path.parent.name)] += 50
        Image.fromarray(pixels).save(path)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    training = [EXAMPLES / "train_classifier.py", "--steps", 25, "--batch-size", 8]
    run(sys.executable, *torchrun, "--nproc-per-node=2", *training, *options(folder))
    return folder


@pytest.fixture
def reference(folder, monkeypatch):
    """Gives the pixels of some images and their log-probabilities, best first, with the ids."""
    monkeypatch.syspath_prepend(EXAMPLES)
    from train_classifier import make_backbone, make_head

    model = nn.ModuleDict({"backbone": make_backbone(SIZE), "head": make_head(len(NAMES))}).eval()
    te.load_checkpoint(folder / "checkpoint", model)

    @torch.no_grad()
    def classify(paths):
        pixels = torch.from_numpy(np.stack([Image.open(path) for path in paths]))
        pixels = pixels.permute(0, 3, 1, 2) / 127.5 - 1
        return pixels, model.head.topk(model.backbone(pixels), len(NAMES))

    return classify


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    build = tmp_path_factory.mktemp("cpp")
    run("cmake", "-S", EXAMPLES / "cpp", "-B", build, f"-DCMAKE_PREFIX_PATH={te.cmake_prefix_path}")
    run("cmake", "--build", build, "--parallel", 2)
    return build


def test_onnx_runtime_classifies(folder, reference):
    export(folder, "onnx")
    for count in [1, 18]:
        pixels, expected = reference(images_in(folder)[:count])
        actual = run_onnx(onnx.load(folder / "classifier.onnx"), [pixels])
        assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("format", "file"),
    [
        pytest.param("torchscript", "classifier.pt", marks=needs_torchscript),
        ("aoti", "classifier.pt2"),
    ],
)
def test_cpp_classifies(format, file, folder, reference, programs):
    export(folder, format)
    for paths in [[folder / "sample0.ppm"], images_in(folder)]:
        _, (log_probs, classes) = reference(paths)
        lines = run(programs / "classify", folder / file, *paths).splitlines()
        _, names, probabilities = zip(*(line.split("\t") for line in lines), strict=True)
        assert list(names) == [NAMES[index] for index in classes[:, 0]]
        assert list(map(float, probabilities)) == pytest.approx(log_probs[:, 0].exp(), abs=1e-4)


def test_cpp_differentiates(programs):
    assert "all gradients agree" in run(programs / "gradients")


def test_cpp_loads_our_library_and_no_python(programs):
    libraries = [line.split()[0] for line in run("ldd", programs / "classify").splitlines()]
    assert "libtorch_ext.so" in libraries
    assert not [name for name in libraries if "python" in name]
