"""The head on several ranks, against one process on all their rows."""

import copy
import itertools
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_ext as te
from tests.conftest import EMULATED, needs_gpu
from tests.fc_softmax_helpers import ARCFACE, CUDA_DEVICE, OPTIONS, TOLERANCE, relative_error
from tests.ranks import run_ranks
from tests.reference import fc_softmax as reference

FEATURES = 6
# Rows per rank at each step: even, uneven, none on a rank, and a short last batch.
BATCHES = [(4, 4, 4), (5, 2, 3), (3, 0, 2), (0, 4, 1), (1, 1, 1)]

on_each_backend = pytest.mark.parametrize(
    ("backend", "where"),
    [
        ("gloo", "cpu"),
        pytest.param("gloo", "cuda", marks=needs_gpu),
        pytest.param("nccl", "cuda", marks=needs_gpu),
    ],
)


def use(device):
    torch.set_default_device(device)
    torch.set_default_dtype(torch.float64)


def make_head(classes, options, **keywords):
    """A head with uniform weights in [0, 1), the same as one layer, and the loss's options."""
    options = dict(options)
    linear = nn.Linear(FEATURES, classes, bias=options.pop("bias", False))
    nn.init.uniform_(linear.weight)
    if "class_weight" in options:
        options["class_weight"] = torch.rand(classes) + 0.1
    head = te.DistributedFCSoftmax(
        FEATURES, classes, linear.bias is not None, **options, **keywords
    )
    # A learned scale or margin keeps its value.
    head.load_state_dict(dict(head.named_parameters()) | linear.state_dict())
    return head, linear, options


def train_beside_one_process(rank, size, classes, options, reduction, **keywords):
    head, linear, options = make_head(classes, options, **keywords)
    alone = nn.Sequential(nn.Linear(5, FEATURES), nn.Tanh())
    backbone = copy.deepcopy(alone)
    if not head.replicated_input:
        backbone = DistributedDataParallel(backbone)
    models = nn.ModuleList([backbone, head, alone, linear])
    optimizer = torch.optim.SGD(models.parameters(), lr=0.02, momentum=0.9)
    for step, counts in enumerate(BATCHES):
        counts = [count + (size == 1) for count in counts[:size]]
        own = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
        if head.replicated_input:
            own = slice(None)
        images, target = torch.randn(sum(counts), 5), torch.randint(classes, (sum(counts),))
        target[0] = 0
        if step == 0 and size > 1:
            target[-counts[-1] :] = head.ignore_index  # all of the last rank's rows
        row_factors = torch.randn(sum(counts))

        loss, correct = head.loss_and_correct(backbone(images[own]), target[own], reduction)
        features = alone(images)
        expected = reference.fc_softmax_loss(
            features, linear.weight, target, linear.bias, reduction=reduction, **options
        )
        logits = reference.logits(features, linear.weight, linear.bias, None, head.cosine_scale)
        assert torch.equal(
            correct, (logits.argmax(1).eq(target) & (target != head.ignore_index))[own]
        )
        if reduction == "none":
            torch.testing.assert_close(loss, expected[own])
            loss = loss @ row_factors[own]
            expected = expected @ row_factors / (1 if head.replicated_input else size)
        else:
            torch.testing.assert_close(loss, expected)
        optimizer.zero_grad()
        loss.backward()
        expected.backward()
        optimizer.step()
        ours = [*backbone.parameters(), *head.to_linear().parameters()]
        torch.testing.assert_close(ours, [*alone.parameters(), *linear.parameters()])


def follow_one_process(rank, size, device):
    use(device)
    reductions = itertools.cycle(["mean", "none", "sum"])
    modes = [
        {},
        {"max_rows": 14},
        {"replicated_input": True},
        {"replicated_input": True, "max_rows": 14},
    ]
    for options, mode in itertools.product(OPTIONS.values(), modes):
        train_beside_one_process(rank, size, 11, options, next(reductions), **mode)
    train_beside_one_process(rank, size, 8, OPTIONS["smoothed"], "mean")
    # On three ranks the last shard is empty.
    train_beside_one_process(rank, size, 4, OPTIONS["all_linear"], "mean")
    train_beside_one_process(rank, size, 500, OPTIONS["all_cosine"], "mean")


@on_each_backend
@pytest.mark.parametrize("size", [1, 2, 3])
def test_training_follows_one_process(size, backend, where):
    run_ranks(size, follow_one_process, where, backend=backend)


def find_the_best_classes(rank, size, device):
    use(device)
    modes = [{}, {"max_rows": 9}, {"replicated_input": True}]
    for classes, k, options, mode in itertools.product(
        [4, 50], [1, 4], [OPTIONS["softcap"], ARCFACE], modes
    ):
        head, linear, _ = make_head(classes, options, **mode)
        input = torch.randn(size, 4, FEATURES)
        input = input[0] if head.replicated_input else input[rank, : 2 * rank]
        logits = reference.logits(
            input, linear.weight, linear.bias, head.softcap, head.cosine_scale
        )
        torch.testing.assert_close(head.topk(input, k), tuple(logits.log_softmax(1).topk(k)))


@on_each_backend
def test_topk(backend, where):
    run_ranks(3, find_the_best_classes, where, backend=backend)


def make_mistakes(rank, size):
    input, target = torch.randn(3, FEATURES), torch.tensor([0, 5, 8])
    mistakes = [
        (input, target + 1, r"class ids in \[0, 9\).* but got 9"),
        (input[:, :5], target, r"input of shape .* but got \[3, 5\] \(on rank 1"),
        (input, target[:2], r"target of shape \[3\], but got \[2\] \(on rank 1"),
        (input.double(), target, "input's dtype.*on rank 1"),
    ]
    for max_rows in None, 3:
        head = te.DistributedFCSoftmax(FEATURES, 9, max_rows=max_rows)
        for *arguments, message in mistakes:
            with pytest.raises((RuntimeError, IndexError), match=message):
                head(*(arguments if rank == 1 else (input, target)))
        with pytest.raises(RuntimeError, match="ranks 0 and 1 differ in their options"):
            head(input, target, reduction="sum" if rank == 1 else "mean")
        with pytest.raises(RuntimeError, match="ranks 0 and 1 differ in their options"):
            head.topk(input, 1 + rank)
        head(input, target).backward()  # and the group is still in step
    with pytest.raises(RuntimeError, match="at most max_rows=3 rows, but got 6"):
        head(input.repeat(1 + (rank == 2), 1), target.repeat(1 + (rank == 2)))

    head = te.DistributedFCSoftmax(FEATURES, 9)
    with torch.set_grad_enabled(rank != 1), pytest.raises(RuntimeError, match="disabled on rank 1"):
        head(input, target)
    for rows, message in (input + (rank == 2), "they differ"), (input[: 1 + rank], "rank 1 has 2"):
        head = te.DistributedFCSoftmax(FEATURES, 9, replicated_input=True)
        with pytest.raises(RuntimeError, match=f"replicated_input=True.*{message}"):
            head(rows, target[: len(rows)])


def test_a_mistake_on_one_rank_is_an_error_on_all():
    run_ranks(3, make_mistakes)


def need_different_gradients(rank, size):
    use("cpu")
    for frozen in False, True:
        head, linear, _ = make_head(9, {})
        head.requires_grad_(not frozen)
        inputs = torch.randn(size, 2, FEATURES, requires_grad=True)
        target = torch.tensor([[1, 8]] * size)
        own = inputs[rank].detach().requires_grad_(rank == 0)
        head(own, target[rank]).backward()
        reference.fc_softmax_loss(inputs, linear.weight, target).backward()
        torch.testing.assert_close(own.grad, size * inputs.grad[0] if rank == 0 else None)
        assert (head.weight.grad is None) == frozen


def test_ranks_may_need_different_gradients():
    run_ranks(2, need_different_gradients)


def pass_odd_batches(rank, size):
    use("cpu")
    head, linear, _ = make_head(9, {})
    input, column = torch.randn(1, FEATURES), torch.tensor([[1, 2]])[:, 0]
    expected = reference.fc_softmax_loss(input, linear.weight, column)
    torch.testing.assert_close(head(input[rank:], column[rank:]), expected)

    frozen = te.DistributedFCSoftmax(FEATURES, 9, max_rows=2).requires_grad_(False)
    with pytest.raises(RuntimeError, match="whether they need any gradient"):
        frozen(input.requires_grad_(rank == 0), column)


def test_a_lone_strided_row_and_a_rank_without_backward():
    run_ranks(2, pass_odd_batches)


def start_shards(rank, size):
    for seed in 0, -rank, rank:
        torch.manual_seed(100 + seed)
        head = te.DistributedFCSoftmax(16, 10)
        assert (head.class_start, head.class_end) == [(0, 4), (4, 8), (8, 10)][rank]
        whole = head.to_linear().weight
        assert len(whole.unique(dim=0)) == 10
        assert 0.2 < whole.abs().max() <= 0.25


def test_shards_start_different():
    run_ranks(3, start_shards)


def overflow_one_shard(rank, size, where):
    torch.set_default_device(where)
    cases = [
        (torch.float16, 1000.0, 200.0),
        *itertools.product([torch.bfloat16, torch.float32], [1e37], [100.0]),
        *itertools.product([torch.bfloat16, torch.float32], [100.0], [1e37]),
    ]
    for (dtype, feature, scale), overflows in itertools.product(cases, [True, False]):
        head = te.DistributedFCSoftmax(4, 8, dtype=dtype)
        nn.init.zeros_(head.weight)
        input = torch.full((2, 4), feature, dtype=dtype, requires_grad=True)
        # Only class 0's gradient, on rank 0, is past the dtype's range.
        ((scale if overflows else scale / 10) * head(input, torch.tensor([0, 0]))).backward()
        for grad in input.grad, head.weight.grad:
            assert grad.isfinite().all() != overflows, (dtype, feature, overflows)


@pytest.mark.kernels
@on_each_backend
def test_an_overflow_shows_on_all_ranks(backend, where):
    run_ranks(2, overflow_one_shard, where, backend=backend)


def overlap_the_exchange(rank, size):
    torch.set_default_device(CUDA_DEVICE)
    # The dtype, features, rows and options lead to kept scores, kept exponentials, and blocks.
    for dtype, features, rows, keywords in [
        (torch.float32, 40, 50, {}),
        (torch.bfloat16, 200, 50, {"replicated_input": True}),
        (torch.float32, 40, 600, {"workspace_mib": 1}),
    ]:
        linear = nn.Linear(features, 1002, bias=False, dtype=dtype)
        head = te.DistributedFCSoftmax(features, 1002, bias=False, dtype=dtype, **keywords)
        head.load_state_dict(linear.state_dict())
        parts = 1 if head.replicated_input else size
        inputs = torch.randn(parts, rows, features, dtype=dtype, requires_grad=True)
        targets = torch.randint(1002, (parts, rows))
        with torch.autograd.profiler.profile() as profile:
            loss = head(inputs[rank % parts], targets[rank % parts])
            grad, _ = torch.autograd.grad(loss, [inputs, head.weight])
        names = [event.name for event in profile.function_events]
        exchange = next(at for at, name in enumerate(names) if re.match("c10d::.*reduce", name))
        assert "aten::addmm" in names[exchange:]
        loss = reference.fc_softmax_loss(inputs.double(), linear.weight.double(), targets)
        expected = parts * torch.autograd.grad(loss, inputs)[0][rank % parts].double()
        assert relative_error(grad[rank % parts], expected) < TOLERANCE[dtype]


@(pytest.mark.kernels if EMULATED else needs_gpu)
def test_the_inputs_gradient_is_sent_before_the_weights_last_product():
    run_ranks(2, overlap_the_exchange, backend="shm" if EMULATED else "nccl")


def capture_a_graph(rank, size):
    use("cuda")
    head, linear, options = make_head(50, ARCFACE, max_rows=8)
    inputs, target = torch.randn(size, 5, FEATURES), torch.randint(50, (size, 5))

    def step():
        return torch.autograd.grad(head(inputs[rank], target[rank]), head.weight)[0]

    step()
    dist.barrier()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        grad = step()
    inputs.normal_()
    graph.replay()
    reference.fc_softmax_loss(inputs, linear.weight, target, **options).backward()
    torch.testing.assert_close(grad, linear.weight.grad[head.class_start : head.class_end])


@needs_gpu
def test_max_rows_needs_no_host_sync():
    run_ranks(2, capture_a_graph, backend="nccl")
