"""The schedules that finish the gradients in forward: blocks of rows, and a frozen layer's sums."""

import contextlib

import pytest
import torch
from functorch.compile import make_boxed_func
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.backends.common import aot_autograd
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_ext as te
from tests.conftest import EMULATED
from tests.fc_softmax_helpers import (
    OPTIONS,
    TOLERANCE,
    assert_near,
    evaluate,
    evaluate_exactly,
    make_problem,
    relative_error,
    under_autocast,
)
from tests.ranks import run_ranks
from tests.reference import fc_softmax as reference

FEATURES, CLASSES = 48, 300
BLOCK_ROWS, SUMS_CLASSES = 12, 13  # places among the internal ops' integers
FROZEN = ("input",)


class Plans(TorchDispatchMode):
    """Lists the schedule of each forward."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.__name__.endswith("fc_softmax_forward.default"):
            integers = args[11]
            blocks = "sums" if integers[SUMS_CLASSES] else "blocks"
            self.seen.append(blocks if integers[BLOCK_ROWS] else "keep")
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def expect(schedule):
    with Plans() as plans:
        yield
    assert set(plans.seen) == {schedule}


def in_blocks(device, dtype=torch.float32, classes=CLASSES):
    """A number of rows, and a workspace that holds under half of their logits."""
    on_gpu = device == "cuda" or EMULATED
    block = 528 if on_gpu and dtype.itemsize == 2 else 144
    logit_bytes = {2: 3, 4: 6, 8: 11}[dtype.itemsize] if on_gpu else max(dtype.itemsize, 4)
    sums = 4 * FEATURES if dtype.itemsize == 2 else 0
    return 2 * block + 117, max(classes, 128) * (block * logit_bytes + sums) / 2**20


def problem_in_blocks(device, options=(), dtype=torch.float32, classes=CLASSES, **more):
    rows, mib = in_blocks(device, dtype, classes)
    problem = make_problem(rows, FEATURES, classes, options, dtype, device)
    return problem | {"workspace_mib": mib} | more


def check(problem, schedule, wanted=("input", "weight", "bias"), scale=0.7, tolerance=None):
    with torch.enable_grad(), expect(schedule):
        leaves = {n: problem[n].detach().requires_grad_() for n in wanted if n in problem}
        te.fc_softmax_loss(**problem | leaves)
    actual = evaluate(te.fc_softmax_loss, problem, wanted, scale)
    expected = evaluate_exactly(problem, wanted=wanted, scale=scale)
    assert_near(actual, expected, tolerance or TOLERANCE[problem["weight"].dtype])


@pytest.mark.kernels
@pytest.mark.parametrize("name", OPTIONS)
def test_every_option(device, name):
    check(problem_in_blocks(device, OPTIONS[name]), "blocks")
    frozen = problem_in_blocks(device, OPTIONS[name], reduction="none")
    check(frozen, "blocks" if "label_smoothing" in frozen else "sums", FROZEN)


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["bias", "arcface"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_every_dtype(device, dtype, name):
    # ArcFace's logits are larger than the tolerances allow for.
    options = OPTIONS[name] | ({"cosine_scale": 16.0} if name == "arcface" else {})
    problem = problem_in_blocks(device, options, dtype, reduction="sum")
    if (EMULATED or device == "cuda") and dtype.itemsize == 2:  # or no logits would be kept
        problem["softcap"] = None if name == "arcface" else 30.0
        problem["label_smoothing"] = 0.1 if name == "arcface" else 0.0
    check(problem, "blocks")
    check(problem, "blocks" if problem.get("label_smoothing") else "sums", FROZEN)


@given(
    classes=st.integers(128, 700),
    name=st.sampled_from(list(OPTIONS)),
    reduction=st.sampled_from(["mean", "sum"]),
    wanted=st.sampled_from([("weight",), ("input", "bias"), ("input", "weight", "bias"), FROZEN]),
    ignored=st.tuples(st.integers(0, 400), st.integers(0, 350)),
    transposed=st.booleans(),
)
def test_any_shape(classes, name, reduction, wanted, ignored, transposed):
    problem = problem_in_blocks("cpu", OPTIONS[name], torch.float64, classes, reduction=reduction)
    problem["target"][ignored[0] :][: ignored[1]] = problem.get("ignore_index", -100)
    if transposed:
        problem |= {n: problem[n].T.contiguous().T for n in ("input", "weight")}
    actual = evaluate(te.fc_softmax_loss, problem, wanted)
    assert_near(actual, evaluate_exactly(problem, wanted=wanted), TOLERANCE[torch.float64])


@pytest.mark.kernels
@pytest.mark.parametrize("wanted", [FROZEN, ("input", "weight", "bias")])
def test_no_counted_rows_and_masked_classes(device, wanted):
    problem = problem_in_blocks(device, OPTIONS["bias"])
    problem["bias"][:200] = -torch.inf
    problem["target"].random_(200, CLASSES)
    check(problem, "sums" if wanted == FROZEN else "blocks", wanted)
    problem["target"].fill_(-100)
    results = evaluate(te.fc_softmax_loss, problem, wanted)
    assert results.pop("loss").isnan()
    assert not any(grad.any() for grad in results.values())
    # As when the caller divides a sum by the number of counted rows.
    results = evaluate(te.fc_softmax_loss, problem | {"reduction": "sum"}, wanted, torch.inf)
    assert not any(result.any() for result in results.values())


@pytest.mark.kernels
def test_an_ignored_row_takes_no_incoming_gradient(device):
    problem = problem_in_blocks(device, reduction="none")
    problem["target"][::3] = -100
    input = problem["input"].requires_grad_()
    with expect("sums"):
        losses = te.fc_softmax_loss(**problem)
    incoming = torch.where(problem["target"] < 0, torch.nan, 1.0)
    (actual,) = torch.autograd.grad(losses, input, incoming, retain_graph=True)
    assert_close(actual, *torch.autograd.grad(losses.sum(), input))
    assert not actual[::3].any()


def test_a_16_bit_weight_gradient_is_rounded_once():
    problem = problem_in_blocks("cpu", dtype=torch.float16)  # whose products are float32's here
    exact = evaluate_exactly(problem, scale=1000.3)["weight"]
    actual = evaluate(te.fc_softmax_loss, problem, scale=1000.3)["weight"]
    assert relative_error(actual, exact) < 1.01 * relative_error(exact.half(), exact)


@pytest.mark.kernels
def test_autocast_and_a_scale_that_float16_needs(device):
    problem = problem_in_blocks(device, OPTIONS["softcap"], torch.float16)
    expected = evaluate_exactly(problem, scale=2.0**14)
    assert_near(evaluate(te.fc_softmax_loss, problem, scale=2.0**14), expected, 3e-3)
    wide = {name: problem[name].float() for name in ("input", "weight", "bias")}
    loss = under_autocast(te.fc_softmax_loss, device, torch.float16)
    assert_near(evaluate(loss, problem | wide, scale=2.0**14), expected, 3e-3)


@pytest.mark.parametrize("wanted", [FROZEN, ("input", "weight", "bias")])
def test_autograd_tools(device, wanted):
    problem = problem_in_blocks(device, OPTIONS["bias"])
    expected = evaluate_exactly(problem, wanted=wanted, scale=3.0)
    leaves = [problem[name].requires_grad_() for name in wanted]

    def check_grads(loss, **keywords):
        grads = torch.autograd.grad(3 * loss, leaves, **keywords)
        assert_near(
            {"loss": loss.detach(), **dict(zip(wanted, grads, strict=True))}, expected, 1e-5
        )
        return grads

    loss = te.fc_softmax_loss(**problem)
    check_grads(loss, retain_graph=True)[0].zero_()
    with pytest.raises(RuntimeError, match="not implemented"):
        check_grads(loss, create_graph=True)[0].sum().backward()
    check_grads(loss)
    with pytest.raises(RuntimeError, match="a second time"):
        check_grads(loss)
    check_grads(checkpoint(lambda: te.fc_softmax_loss(**problem), use_reentrant=False))
    with torch.autograd.graph.save_on_cpu():
        check_grads(te.fc_softmax_loss(**problem))
    compiled = torch.compile(te.fc_softmax_loss, fullgraph=True, dynamic=False)
    check_grads(compiled(**problem))

    with FlopCounterMode(display=False) as counter:
        check_grads(te.fc_softmax_loss(**problem))
    product = 2 * len(problem["input"]) * FEATURES * CLASSES
    assert counter.get_total_flops() == (2 if wanted == FROZEN else 3) * product


def test_symbolic_rows_make_one_graph():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(te.fc_softmax_loss, backend=backend, fullgraph=True)
    for rows in (5, 700, 3000):
        problem = make_problem(rows, FEATURES, 5000, OPTIONS["bias"])

        def loss(input, target, **others):
            torch._dynamo.mark_dynamic(input, 0)
            torch._dynamo.mark_dynamic(target, 0)
            return compiled(input, target=target, **others)

        assert_near(evaluate(loss, problem, scale=2.0), evaluate_exactly(problem, scale=2.0), 1e-5)
    assert len(graphs) == 1


@pytest.mark.parametrize(("max_rows", "schedule"), [(None, "blocks"), (100, "keep")])
def test_symbolic_rows_are_planned_by_their_bound(max_rows, schedule):
    head = te.DistributedFCSoftmax(FEATURES, 5000, max_rows=max_rows, dtype=torch.bfloat16)
    input, target = torch.ones(9, FEATURES, dtype=torch.bfloat16), torch.arange(9)
    plans = []

    def read_plan(graph, inputs):
        calls = [n for n in graph.graph.nodes if "fc_softmax_forward" in str(n.target)]
        plans.extend("blocks" if call.args[11][BLOCK_ROWS] else "keep" for call in calls)
        return make_boxed_func(graph)

    for tensor in input, target:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    compiled = torch.compile(head, backend=aot_autograd(fw_compiler=read_plan), fullgraph=True)
    assert_close(compiled(input, target), head(input, target))
    assert plans == [schedule]


@pytest.mark.parametrize(
    ("rows", "dtype", "keywords", "wanted", "schedule"),
    [
        (400, torch.float32, {}, "weight", "keep"),
        (1000, torch.float32, {}, "weight", "blocks"),
        (1000, torch.float32, {"workspace_mib": 2048}, "weight", "keep"),
        (1000, torch.float32, {"workspace_mib": 200}, "weight", "blocks"),
        (1000, torch.float32, {"workspace_mib": 20}, "weight", "keep"),
        (1000, torch.float32, {"reduction": "none"}, "weight", "keep"),
        (1000, torch.bfloat16, {}, "weight", "keep"),  # the float32 sums would be larger
        (8000, torch.bfloat16, {}, "weight", "blocks"),
        (100, torch.bfloat16, {"reduction": "none"}, "input", "sums"),
        (8000, torch.float32, {}, None, "keep"),
    ],
)
def test_planner(rows, dtype, keywords, wanted, schedule):
    problem = make_problem(rows, 1024, 100_000, keywords, dtype, "meta")
    if wanted:
        problem[wanted].requires_grad_()
    with expect(schedule):
        te.fc_softmax_loss(**problem)


def train_on_ranks(rank, size):
    rows, mib = in_blocks("cpu", classes=CLASSES // 3 + 1)
    problem = make_problem(rows, FEATURES, CLASSES + 1, OPTIONS["bias"], torch.float32)
    own = [slice(0, 290), slice(290, 290), slice(290, rows)][rank]
    layer = torch.nn.Linear(FEATURES, CLASSES + 1)
    layer.load_state_dict({name: problem[name] for name in ("weight", "bias")})

    def run(schedule, frozen=(), factor=1.0 + rank, **options):
        # The ranks' workspaces may differ.
        options = {"workspace_mib": mib * (1 if "max_rows" in options else 1 + rank), **options}
        head = te.DistributedFCSoftmax(FEATURES, CLASSES + 1, **options)
        head.load_state_dict(layer.state_dict())
        head.requires_grad_(rank not in frozen)
        part = slice(None) if head.replicated_input else own
        input = problem["input"][part].clone().requires_grad_()
        with expect(schedule):
            loss = head(input, problem["target"][part])
        (factor * loss).sum().backward()
        return head, input.grad

    def exactly(factors, **options):
        leaves = [problem[name].double().requires_grad_() for name in ("input", "weight", "bias")]
        loss = reference.fc_softmax_loss(*leaves[:2], problem["target"], leaves[2], **options)
        return [grad.float() for grad in torch.autograd.grad((factors * loss).sum(), leaves)]

    def check_trained(head, input_grad, expected, of_input):
        assert_close(input_grad, of_input)
        for parameter, whole in zip(head.parameters(), expected[1:], strict=True):
            if parameter.requires_grad:
                assert_close(parameter.grad, whole[head.class_start : head.class_end])

    smoothed = exactly(2.0, label_smoothing=0.1)
    check_trained(*run("blocks", label_smoothing=0.1), smoothed, size * smoothed[0][own])
    plain = exactly(2.0)
    check_trained(*run("blocks", frozen=[1]), plain, size * plain[0][own])
    check_trained(*run("blocks", max_rows=300), plain, size * plain[0][own])
    check_trained(*run("blocks", factor=2.0, replicated_input=True), plain, plain[0])
    everyone = range(size)
    check_trained(*run("sums", frozen=everyone), plain, size * plain[0][own])
    by_row = exactly(torch.tensor([1.0] * 290 + [3.0] * (rows - 290)), reduction="none")
    check_trained(*run("sums", frozen=everyone, reduction="none"), by_row, by_row[0][own])

    # GradScalers have to skip the same step, though only one shard overflows.
    problem["input"][0, 0] = 1e30
    problem["weight"][:, 0] = 0
    problem["bias"][CLASSES // 3 + 1 :] = -200
    problem["target"][0] = 0
    layer.load_state_dict({name: problem[name] for name in ("weight", "bias")})
    head, _ = run("blocks", factor=1e15)
    assert not head.weight.grad.isfinite().all()


def test_several_ranks_with_uneven_rows():
    run_ranks(3, train_on_ranks)


@pytest.mark.kernels
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("options", [{"softcap": 5.0, "label_smoothing": 0.1}, {}], ids=str)
def test_sampling_gives_what_it_gives_with_kept_logits(device, sparse, options):
    rows, mib = in_blocks(device)
    input = torch.randn(rows, FEATURES, device=device)
    target = torch.randint(150, (rows,), device=device) * 6

    def step(workspace_mib, schedule, frozen=False):
        torch.manual_seed(1)
        head = te.DistributedFCSoftmax(FEATURES, 1000, sample_rate=0.3, device=device, **options)
        head.sparse, head.workspace_mib = sparse, workspace_mib
        leaves = [input.clone().requires_grad_(), *([] if frozen else head.parameters())]
        with expect(schedule):
            loss = head.requires_grad_(not frozen)(leaves[0], target)
        return loss, [grad.to_dense() for grad in torch.autograd.grad(0.3 * loss, leaves)]

    assert_close(step(mib, "blocks"), step(2048, "keep"))
    assert_close(step(mib, "blocks" if options else "sums", True), step(2048, "keep", True))
