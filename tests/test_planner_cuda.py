"""The loss's schedules on a GPU: their products, their memory, and blocks of rows on each path."""

import contextlib
import math
import os
import re
import resource
from pathlib import Path

import pytest
import torch

import torch_ext as te
from tests.conftest import EMULATED
from tests.cuda_helpers import has_fused_kernels, peak_bytes, shapes_of_products
from tests.emulation.cards import CARDS, DRY_RUN, VARIABLE, choose_card
from tests.fc_softmax_helpers import (
    CUDA_DEVICE,
    OPTIONS,
    TOLERANCE,
    assert_near,
    evaluate,
    evaluate_exactly,
    make_problem,
    needs_cuda_kernels,
    relative_error,
    under_autocast,
)
from tests.ranks import run_ranks
from tests.test_fc_softmax_blocks import expect

pytestmark = needs_cuda_kernels
huge = (lambda test: test) if EMULATED else pytest.mark.huge(gib=12)


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    if EMULATED:
        choose_card(monkeypatch, "H100")


@pytest.fixture
def make_layer(monkeypatch):
    """For sizes that the emulation can only go through dry."""
    monkeypatch.setenv(DRY_RUN, "1")
    make = torch.empty if EMULATED else torch.zeros

    def make_layer(rows, features, classes, dtype):
        input, weight = (
            make(n, features, dtype=dtype, device=CUDA_DEVICE) for n in (rows, classes)
        )
        target = torch.randint(classes, (rows,), device=CUDA_DEVICE)
        return input.requires_grad_(), weight.requires_grad_(), target

    yield make_layer
    te.empty_cache()


def count_products(step, rows, features, classes):
    """In units of all rows by all classes."""
    return sum(map(math.prod, shapes_of_products(step))) / (rows * features * classes)


@huge
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bfloat16", "autocast"])
def test_a_long_context_takes_three_products_within_4_gib(make_layer, dtype):
    shape = 32_768, 4096, 128_256
    input, weight, target = make_layer(*shape, dtype)

    def forward():
        with torch.autocast(CUDA_DEVICE, torch.bfloat16, enabled=dtype == torch.float32):
            te.fc_softmax_loss(input, weight, target)

    with expect("blocks"):
        forward()
    assert count_products(forward, *shape) == 3
    # A bfloat16 weight's gradient is not there yet: forward holds its float32 sums.
    gradients = input.nbytes + (weight.nbytes if dtype == torch.float32 else 0)
    assert 2 << 30 < peak_bytes(forward) - gradients < 4 << 30


@huge
def test_a_frozen_layer_takes_two_products_and_keeps_no_logits(make_layer):
    shape = 32_768, 64, 128_256
    input, weight, target = make_layer(*shape, torch.float32)

    def step():
        te.fc_softmax_loss(input, weight.detach(), target, reduction="none").sum().backward()

    assert 2 <= count_products(step, *shape) < 2.02  # the targets have small sweeps of their own
    assert peak_bytes(step) < 3 << 29


@contextlib.contextmanager
def room_for(room):
    if EMULATED:
        te.empty_cache()
        used = int(re.findall(r"VmSize:\s+(\d+)", Path("/proc/self/status").read_text())[0]) << 10
        before = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (used + room, before[1]))
    else:
        torch.cuda.empty_cache()
        share = (torch.cuda.memory_reserved() + room) / torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(share)
    try:
        yield
    finally:
        if EMULATED:
            resource.setrlimit(resource.RLIMIT_AS, before)
        else:
            torch.cuda.set_per_process_memory_fraction(1.0)


@huge
@pytest.mark.parametrize(("rows", "reduction"), [(2048, "none"), (16_384, "mean")])
def test_the_default_shrinks_rather_than_run_out_of_memory(make_layer, rows, reduction):
    shape = rows, 32, 128_256
    layer = make_layer(*shape, torch.float32)

    def step(**keywords):
        te.fc_softmax_loss(*layer, reduction=reduction, **keywords).sum().backward()

    assert count_products(step, *shape) == 3
    with room_for(400 << 20):
        assert 3 < count_products(step, *shape) < 4
        with pytest.raises(torch.OutOfMemoryError):
            step(workspace_mib=2048)


def train_on_different_cards(rank, size):
    os.environ[VARIABLE] = str(CARDS[["T4", "A100", "H100"][rank]])
    for features, dtype in (48, torch.bfloat16), (136, torch.float16):
        problem = make_problem(1200, features, 384)
        head = te.DistributedFCSoftmax(features, 384, bias=False, workspace_mib=0.25)
        head.load_state_dict({"weight": problem["weight"]})
        with torch.autocast("cpu", dtype):
            head(*(problem[name].chunk(size)[rank] for name in ("input", "target"))).backward()
        expected = evaluate_exactly(problem)["weight"][head.class_start : head.class_end]
        assert relative_error(head.weight.grad, expected) < TOLERANCE[dtype]


@pytest.mark.skipif(not EMULATED, reason="needs three kinds of GPU")
def test_ranks_on_different_cards_come_to_one_plan():
    run_ranks(3, train_on_different_cards)


# cuBLAS adds to the weight's gradient itself only for a multiple of 8 features, and not in float16.
# Past 512 features the weight's copy is kept only if a block's logits fit beside it, which
# here those of the shorter last block alone would.
@pytest.mark.parametrize(
    ("features", "name", "dtype"),
    [
        (136, "bias", torch.bfloat16),
        (136, "cosine", torch.bfloat16),
        (137, "cosine", torch.bfloat16),
        (21, "all_cosine", torch.float16),
        (520, "bias", torch.bfloat16),
    ],
    ids=str,
)
def test_blocks_add_up(features, name, dtype):
    rows, classes = 1058, 256
    problem = make_problem(rows, features, classes, OPTIONS[name], device=CUDA_DEVICE)
    problem |= {"workspace_mib": 0.68, "temperature": 2.0}
    problem["target"].clamp_max_(99)
    wanted = ["input", "weight", "bias"]
    if "cosine_scale" in problem:
        problem["cosine_scale"] = torch.tensor(30.0, device=CUDA_DEVICE)
        problem["arc_margin"] = torch.linspace(-0.2, 0.5, rows, device=CUDA_DEVICE)
        wanted += ["cosine_scale", "arc_margin"]
    actual, expected = {}, evaluate_exactly(problem, wanted=wanted)

    def step():
        loss = under_autocast(te.fc_softmax_loss, CUDA_DEVICE, dtype)
        actual.update(evaluate(loss, problem, wanted))

    with expect("blocks"):
        products = count_products(step, rows, math.ceil(features / 8) * 8, classes)
    assert int(products) == (2 if 128 < features <= 512 and has_fused_kernels() else 3)
    for each in actual, expected:
        each["classes without targets"] = each["weight"][100:]
    assert_near(actual, expected, TOLERANCE[dtype])
