"""Problems and comparisons for the FC-softmax's tests."""

import contextlib

import pytest
import torch

from tests.conftest import EMULATED, needs_gpu
from tests.reference import fc_softmax as reference

# For tests of the CUDA sweeps, which run on a GPU or in the emulation.
needs_cuda_kernels = [pytest.mark.kernels] + [needs_gpu] * (not EMULATED)
CUDA_DEVICE = "cpu" if EMULATED else "cuda"

ARCFACE = {"cosine_scale": 64.0, "arc_margin": 0.5}

# "bias" and "class_weight" stand for tensors that make_problem() draws.
OPTIONS = {
    "plain": {},
    "bias": {"bias": True},
    "weighted": {"bias": True, "class_weight": True, "ignore_index": 3},
    "smoothed": {"label_smoothing": 0.2},
    "z_loss": {"z_loss": 0.05, "class_weight": True},
    "softcap": {"bias": True, "softcap": 2.0},
    "all_linear": {
        "bias": True,
        "class_weight": True,
        "label_smoothing": 0.1,
        "z_loss": 0.01,
        "softcap": 3.0,
    },
    "cosine": {"cosine_scale": 16.0},
    "arcface": ARCFACE,
    "all_cosine": {
        "cosine_scale": 30.0,
        "arc_margin": 0.3,
        "cos_margin": 0.2,
        "class_weight": True,
        "label_smoothing": 0.1,
        "z_loss": 0.01,
    },
}

# Relative errors in norm. Sixteen-bit ones allow for logits of about 20 in those dtypes.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}
DIFFERENTIABLE = ("input", "weight", "bias")


def make_problem(rows, features, classes, options=(), dtype=torch.float32, device="cpu"):
    """Keyword arguments for the loss. Every fifth row is ignored."""
    problem = dict(options)
    target = torch.randint(classes, (rows,), device=device)
    target[4::5] = problem.get("ignore_index", -100)
    problem["target"] = target
    problem["input"] = torch.randn(rows, features, device=device).to(dtype)
    weight = torch.randn(classes, features, device=device) * 2 / max(features, 1) ** 0.5
    problem["weight"] = weight.to(dtype)
    if problem.get("bias"):
        problem["bias"] = torch.randn(classes, device=device).to(dtype)
    if problem.get("class_weight"):
        problem["class_weight"] = (torch.rand(classes, device=device) + 0.5).to(dtype)
    return problem


def evaluate(loss_function, problem, wanted=DIFFERENTIABLE, scale=1.0):
    """The loss and its gradients, by name. Rows get different incoming gradients of both signs."""
    leaves = {name: problem[name].detach().requires_grad_() for name in wanted if name in problem}
    loss = loss_function(**{**problem, **leaves})
    steps = torch.arange(loss.numel(), device=loss.device).view(loss.shape)
    incoming = (scale * (1 - steps % 7 / 4)).to(loss.dtype)
    grads = torch.autograd.grad(loss, list(leaves.values()), incoming)
    return {"loss": loss.detach(), **dict(zip(leaves, grads, strict=True))}


def under_autocast(loss_function, device, dtype):
    def run(**problem):
        with torch.autocast(device, dtype):
            return loss_function(**problem)

    return run


def in_float64(problem):
    """The reference's arguments."""

    def widen(value):
        return value.double() if torch.is_tensor(value) and value.is_floating_point() else value

    return {name: widen(value) for name, value in problem.items() if name != "workspace_mib"}


def evaluate_exactly(problem, **keywords):
    return evaluate(reference.fc_softmax_loss, in_float64(problem), **keywords)


@contextlib.contextmanager
def default_dtype(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def relative_error(actual, expected, floor=1e-300):
    assert actual.shape == expected.shape
    return float((actual.double() - expected).norm() / expected.norm().clamp_min(floor))


def assert_near(actual, expected, tolerance, floor=1e-300):
    assert actual.keys() == expected.keys()
    errors = {name: relative_error(actual[name], expected[name], floor) for name in expected}
    assert all(error <= tolerance for error in errors.values()), errors
