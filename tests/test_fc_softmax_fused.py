"""The shapes and values at which the fused kernels change course. Other GPUs run them too."""

import pytest
import torch

import torch_ext as te
from tests.conftest import EMULATED
from tests.cuda_helpers import has_fused_kernels, shapes_of_products
from tests.emulation.cards import choose_card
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
)
from tests.head_helpers import leaf
from tests.test_fc_softmax_blocks import expect
from tests.test_sampling import Chances, loss_over

pytestmark = needs_cuda_kernels


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    if EMULATED:
        choose_card(monkeypatch, "H100")


@pytest.mark.parametrize("keeps_all", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["weighted", "arcface"])
@pytest.mark.parametrize("features", [24, 64, 101, 128, 200, 384, 512, 520])
def test_every_width(features, name, dtype, keeps_all):
    rows, classes, small_workspace = (133, 651, 0.15) if EMULATED else (333, 20011, 6)
    problem = make_problem(rows, features, classes, OPTIONS[name], dtype, CUDA_DEVICE)
    problem |= {"reduction": "none", "workspace_mib": 2048 if keeps_all else small_workspace}
    actual, expected = evaluate(te.fc_softmax_loss, problem), evaluate_exactly(problem)
    assert_near(actual, expected, TOLERANCE[dtype])
    # The targets' terms would hide an error in the other classes'.
    others = ~torch.isin(torch.arange(classes, device=CUDA_DEVICE), problem["target"])
    assert relative_error(actual["weight"][others], expected["weight"][others]) < TOLERANCE[dtype]


# A block's ring in shared memory goes round several times, whichever vectors it streams.
@pytest.mark.parametrize("features", [64, 128, 256])
@pytest.mark.parametrize("many", ["rows", "classes"])
def test_more_tiles_than_multiprocessors(many, features):
    more, fewer = (2500, 140) if EMULATED else (40000, 700)
    rows, classes = (more, fewer) if many == "rows" else (fewer, more)
    problem = make_problem(rows, features, classes, OPTIONS["bias"], torch.bfloat16, CUDA_DEVICE)
    assert_near(evaluate(te.fc_softmax_loss, problem), evaluate_exactly(problem), 2e-2)


@pytest.mark.parametrize("shift", [-200.0, 200.0])
@pytest.mark.parametrize("features", [128, 512])
def test_some_rows_far_from_zero(features, shift):
    if not has_fused_kernels():
        pytest.skip("elsewhere such logits are rounded to bfloat16, as in eager PyTorch")
    rows, classes = (260, 400) if EMULATED else (500, 3000)
    problem = make_problem(rows, features, classes, OPTIONS["bias"], torch.bfloat16, CUDA_DEVICE)
    problem["weight"][:, 0] = 1
    problem["input"][130:140, 0] = shift
    assert_near(evaluate(te.fc_softmax_loss, problem), evaluate_exactly(problem), 1e-2)


def makes_logits_itself(step, features):
    """Whether step() asks cuBLAS for no sum over the features."""
    return all(depth != features for _, depth, _ in shapes_of_products(step))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("features", [64, 136])
@pytest.mark.parametrize(
    ("options", "is_served"),
    [
        ({"bias": True, "temperature": 0.5}, True),
        ({"bias": True, "temperature": 16.0}, True),
        ({"bias": True, "temperature": 5000.0}, False),
        ({"cosine_scale": torch.tensor(20.0), "arc_margin": torch.linspace(-0.2, 0.5, 37)}, True),
        ({"cosine_scale": torch.tensor(0.01)}, True),
    ],
    ids=["cold", "warm", "hot", "margins", "tiny_scale"],
)
def test_scales(options, is_served, features, dtype):
    problem = make_problem(37, features, 300, options, dtype, CUDA_DEVICE)
    problem = {name: x.to(CUDA_DEVICE) if torch.is_tensor(x) else x for name, x in problem.items()}
    wanted = [name for name in problem if torch.is_tensor(problem[name]) and name != "target"]
    actual, expected = {}, evaluate_exactly(problem, wanted=wanted, scale=100.0)

    def step():
        actual.update(evaluate(te.fc_softmax_loss, problem, wanted, scale=100.0))

    assert makes_logits_itself(step, features) == (is_served and has_fused_kernels())
    others = ~torch.isin(torch.arange(300, device=CUDA_DEVICE), problem["target"])
    for each in actual, expected:
        each["others"] = each["weight"][others]
    assert_near(actual, expected, TOLERANCE[dtype])


# The last case takes its rows in blocks, for which the fused backward has no way to accumulate.
@pytest.mark.parametrize("options", [{"temperature": 0.5}, {"cosine_scale": 16.0}], ids=str)
@pytest.mark.parametrize(
    ("rows", "features", "workspace_mib", "needs_correct"),
    [(40, 64, None, False), (40, 136, None, False), (40, 64, None, True), (1056, 64, 0.48, False)],
)
def test_the_correction_as_a_bias(rows, features, workspace_mib, needs_correct, options):
    keywords = {"sample_rate": 0.25, "sampling_correction": True, "workspace_mib": workspace_mib}
    with torch.device(CUDA_DEVICE):
        head = te.DistributedFCSoftmax(features, 1024, **options, **keywords).bfloat16()
        input, target = leaf(torch.randn(rows, features).bfloat16()), torch.randint(100, (rows,))

        def step():
            (
                head.loss_and_correct(input, target)[0] if needs_correct else head(input, target)
            ).backward()

        with expect("keep" if workspace_mib is None else "blocks"):
            is_served = makes_logits_itself(step, features)
        assert is_served == (has_fused_kernels() and not needs_correct)
        leaves = {"input": input, **dict(head.named_parameters())}
        wide = {name: leaf(value.double()) for name, value in leaves.items()}
        sample = head.weight.grad.any(1).nonzero()[:, 0]
        log_q = Chances(head).log_after_step(target, sample).double()
        loss_over(sample, **{"bias": None} | wide, target=target, log_q=log_q, **options).backward()
    actual, expected = ({name: x.grad for name, x in each.items()} for each in (leaves, wide))
    for each in actual, expected:
        each["others"] = each["weight"][100:]
    assert_near(actual, expected, TOLERANCE[torch.bfloat16])
