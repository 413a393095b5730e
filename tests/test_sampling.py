"""The sample's draw, its log q correction, and sparse gradients."""

import copy
import itertools
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_ext as te
from tests.conftest import EMULATED
from tests.fc_softmax_helpers import ARCFACE, OPTIONS, TOLERANCE, assert_near, default_dtype
from tests.head_helpers import (
    MODES,
    UNEVEN_ROWS,
    assert_same_layer_gradients,
    data_parallel_ranks,
    leaf,
    own_classes,
    own_rows,
    rows_in,
    whole_sample,
)
from tests.ranks import run_ranks
from tests.reference import fc_softmax as reference
from tests.test_head_ranks import FEATURES, make_head, on_each_backend, use

CORRECTED = {
    "plain": {},
    "bias": {"bias": True, "temperature": 0.7},
    "all_linear": {**OPTIONS["all_linear"], "temperature": 1.5},
    "arcface": {"cosine_scale": 12.0, "arc_margin": 0.3, "temperature": 2.0},
}


class Chances:
    """Each class's chance of being sampled: `seen + (1 - seen) * drawn`."""

    def __init__(self, head):
        self.held, self.steps, self.shard_size = torch.zeros(head.num_classes), 0, head.shard_size

    def log_after_step(self, target, sample):
        classes = torch.arange(len(self.held))
        in_batch, in_sample = torch.isin(classes, target), torch.isin(classes, sample)
        self.held += in_batch
        self.steps += 1
        shards = zip(*(x.split(self.shard_size) for x in (in_batch, in_sample)), strict=True)
        drawn = torch.cat(
            [
                ((sampled & ~batch).sum() / (~batch).sum().clamp_min(1)).expand(len(batch))
                for batch, sampled in shards
            ]
        )
        seen = self.held / self.steps
        return (seen + (1 - seen) * drawn)[sample].log()


def skewed_targets(classes, rows):
    """Some classes come up in most steps. The last row is ignored."""
    target = (torch.rand(rows) ** 3 * classes).long() * 7 % classes
    target[-1] = -100
    return target


def loss_over(sample, input, weight, bias, target, **options):
    if "class_weight" in options:
        options["class_weight"] = options["class_weight"][sample]
    columns = torch.searchsorted(sample, target).where(target >= 0, target)
    bias = None if bias is None else bias[sample]
    return reference.fc_softmax_loss(input, weight[sample], columns, bias, **options)


def check_steps(options, classes, batches, corrects=True, **keywords):
    head, linear, options = make_head(classes, options, **keywords)
    chances = Chances(head)
    for counts, reduction in zip(batches, itertools.cycle(["mean", "none", "sum"])):
        rows, own, ranks = sum(counts), own_rows(head, counts), data_parallel_ranks(head)
        whole, target = leaf(torch.randn(rows, FEATURES)), skewed_targets(classes, rows)
        input = leaf(whole[own])
        nn.ModuleList([head, linear]).zero_grad()
        loss, correct = head.loss_and_correct(input, target[own], reduction)
        loss.sum().backward()

        sample = whole_sample(head)
        assert torch.isin(target[:-1], sample).all()
        log_q = chances.log_after_step(target, sample) if corrects else None
        layer = whole, linear.weight, linear.bias
        expected = loss_over(sample, *layer, target, reduction=reduction, log_q=log_q, **options)
        (expected.sum() / ranks if reduction == "none" else expected).backward()
        assert_close(loss, expected[own] if reduction == "none" else expected)
        assert_close(input.grad, ranks * whole.grad[own])
        assert_same_layer_gradients(head, linear)
        best = sample[reference.logits(*layer, None, head.cosine_scale)[:, sample].argmax(1)]
        assert torch.equal(correct, (best == target)[own])


@pytest.mark.kernels
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("name", CORRECTED)
def test_the_correction_follows_its_formula(device, name, sparse):
    """One batch has more classes than the sample's share, so that nothing is drawn."""
    with torch.device(device), default_dtype(torch.float64):
        batches = [[6], [9], [150], [2], [7]]
        keywords = {"sample_rate": 0.1, "sampling_correction": True, "sparse": sparse}
        check_steps(CORRECTED[name], 300, batches, **keywords)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("features", [64, 160])
def test_the_correction_in_every_dtype(device, features, dtype):
    with torch.device(device):
        head = te.DistributedFCSoftmax(features, 2000, sample_rate=0.1, dtype=dtype, sparse=True)
        chances = Chances(head)
        for _ in range(3):
            input, target = leaf(torch.randn(40, features, dtype=dtype)), skewed_targets(2000, 40)
            head.zero_grad()
            (loss := head(input, target)).backward()
            sample = whole_sample(head)
            leaves = {"input": input, "weight": head.weight, "bias": head.bias}
            wide = {name: leaf(value.double()) for name, value in leaves.items()}
            log_q = chances.log_after_step(target, sample).double()
            (exact := loss_over(sample, **wide, target=target, log_q=log_q)).backward()
            actual = {name: value.grad.to_dense() for name, value in leaves.items()}
            expected = {name: value.grad for name, value in wide.items()}
            for each, value in (actual, loss), (expected, exact):
                each["loss"], each["others"] = value.detach(), each["weight"].clone()
                each["others"][target[:-1]] = 0
            assert_near(actual, expected, TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("options", "correction", "corrects"),
    [({}, None, True), ({}, False, False), (ARCFACE, None, False), (ARCFACE, True, True)],
)
def test_the_correction_is_the_default_without_a_cosine(options, correction, corrects):
    keywords = {"sample_rate": 0.3, "sampling_correction": correction, "sparse": True}
    with default_dtype(torch.float64):
        check_steps(options, 50, [[4], [5]], corrects, **keywords)
    head = te.DistributedFCSoftmax(FEATURES, 50, **options, **keywords)
    assert ("class_counts" in head.state_dict()) == corrects


def chance_of_first(head, target):
    """q of class 0, which must be in the sample. All logits are zero."""
    head.zero_grad()
    head(torch.zeros(len(target), 1), target, "none")[0].backward()
    return float((1 + head.bias.grad[target[0]]) / head.bias.grad[0])


def blank_head(classes, **keywords):
    head = te.DistributedFCSoftmax(1, classes, **keywords)
    nn.init.zeros_(head.bias)
    return head


def test_a_sample_rate_that_is_set_later_is_corrected():
    head = blank_head(10)
    head.sample_rate = 0.5
    head(torch.zeros(1, 1), torch.tensor([9]))
    assert chance_of_first(head, torch.tensor([9, 0])) == pytest.approx(0.5 + 0.5 * 3 / 8)


def test_the_counts_forget():
    head, input = blank_head(1000, sample_rate=0.002), torch.zeros(2, 1)
    often, then = torch.tensor([1, 0]), torch.tensor([1, 2])
    with torch.no_grad():
        for _ in range(4200):
            head(input, often)
    assert chance_of_first(head, often) == pytest.approx(1, rel=1e-3)
    with torch.no_grad():
        for _ in range(8400):
            head(input, then)
    assert 0.08 < chance_of_first(head, often) < 0.25  # and its plain share is 0.33


def test_only_a_training_loss_counts(device):
    head = te.DistributedFCSoftmax(4, 30, sample_rate=0.3, device=device)
    input, target = torch.randn(3, 4, device=device), torch.tensor([0, 5, 5], device=device)
    head.log_probs(input, target)
    head.topk(input, 2)
    head.target_rank(input, target)
    head.eval()(input, target)
    assert head.counted_steps == 0
    assert not head.class_counts.any()
    head.train()(input, target)
    assert head.counted_steps == 1
    assert head.class_counts.any(1).nonzero().flatten().tolist() == [0, 5]


def test_a_bad_target_counts_for_nothing():
    head = te.DistributedFCSoftmax(4, 30, sample_rate=0.3)
    for bad in -1, 30:
        with pytest.raises(IndexError, match=f"but got {bad}"):
            head(torch.randn(2, 4), torch.tensor([3, bad]))
    assert head.counted_steps == 0
    assert not head.class_counts.any()


def steps_with_checkpoint(device, reentrant, compiled=False, **keywords):
    plain = te.DistributedFCSoftmax(8, 200, sample_rate=0.2, device=device, **keywords)
    head = copy.deepcopy(plain)

    def checkpointed(*batch):
        return checkpoint(head, *batch, use_reentrant=reentrant)

    if compiled:
        checkpointed = torch.compile(checkpointed, fullgraph=True, backend="aot_eager")
    for step in range(3):
        input, target = torch.randn(6, 8, device=device), skewed_targets(200, 6).to(device)
        results = []
        for model, function in (plain, plain), (head, checkpointed):
            torch.manual_seed(step)
            (loss := function(leaf(input), target)).backward()
            grad = model.weight.grad.to_dense()
            results.append([loss, grad, model.class_counts, model.counted_steps])
        assert_close(*results)
    assert head.counted_steps == 3


@pytest.mark.parametrize(("reentrant", "compiled"), [(False, False), (True, False), (False, True)])
def test_activation_checkpointing_counts_a_step_once(device, reentrant, compiled):
    steps_with_checkpoint(device, reentrant, compiled)


@pytest.mark.kernels
@pytest.mark.parametrize(("classes", "rate"), [(41, 0.3), (23, 0.8), (100, 0.05)])
def test_the_draw_is_uniform_and_distinct(device, classes, rate):
    head = te.DistributedFCSoftmax(1, classes, False, sample_rate=rate, sparse=True, device=device)
    target = torch.tensor([0, 7, 7, 8, -100], device=device)
    draws, size = 100 if EMULATED else 1000, round(rate * classes)
    tally, samples = torch.zeros(classes), set()
    for _ in range(draws):
        (grad,) = torch.autograd.grad(head(torch.ones(5, 1, device=device), target), head.weight)
        sample = grad._indices()[0].cpu()
        assert len(sample) == size
        assert (sample.diff() > 0).all()
        tally[sample] += 1
        samples.add(tuple(sample.tolist()))
    in_batch = torch.isin(torch.arange(classes), target.cpu())
    assert (tally[in_batch] == draws).all()
    chance = (size - 3) / (classes - 3)
    deviations = (tally[~in_batch] - draws * chance) / math.sqrt(draws * chance * (1 - chance))
    assert deviations.abs().max() < 4.5
    assert deviations.square().mean() < 2.5
    assert len(samples) > min(2 * classes, draws // 2)


@pytest.mark.kernels
@pytest.mark.parametrize(("classes", "rate", "size"), [(1, 0.5, 1), (9, 1e-9, 1), (9, 0.99, 9)])
@pytest.mark.parametrize("rows", [0, 2])
def test_degenerate_samples(device, rows, classes, rate, size):
    head = te.DistributedFCSoftmax(2, classes, sample_rate=rate, sparse=True, device=device)
    target = torch.zeros(rows, dtype=torch.int64, device=device)
    loss = head(torch.ones(rows, 2, device=device), target, "sum")
    loss.backward()
    assert len(rows_in(head.weight.grad)) == size
    assert all(x.to_dense().isfinite().all() for x in (loss, head.weight.grad, head.bias.grad))


def check_sparse_beside_dense(classes, options, counts, **keywords):
    """Two steps accumulate, through tied embeddings."""
    dense, _, _ = make_head(classes, options, **keywords)
    sparse = copy.deepcopy(dense)
    sparse.sparse = True
    own, batches = own_rows(dense, counts), torch.randint(classes, (2, 2, sum(counts)))
    losses = []
    for head in dense, sparse:
        torch.manual_seed(1)
        for ids, target in batches:
            losses.append(head(head.embed(ids[own]).sin(), target[own]))
            losses[-1].backward()
    assert_close(losses[2:], losses[:2])
    for ours, expected in zip(sparse.parameters(), dense.parameters(), strict=True):
        assert ours.grad.is_sparse
        assert_close(ours.grad.to_dense(), expected.grad)
    return sparse, dense


@pytest.mark.kernels
@pytest.mark.parametrize("sample_rate", [0.1, 1])
@pytest.mark.parametrize("name", ["all_linear", "arcface"])
def test_sparse_equals_dense(device, name, sample_rate):
    with torch.device(device):
        sparse, dense = check_sparse_beside_dense(300, OPTIONS[name], [9], sample_rate=sample_rate)
    assert torch.equal(rows_in(sparse.weight.grad), dense.weight.grad.any(1).nonzero()[:, 0])


@pytest.mark.kernels
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sparse_equals_dense_in_16_bits(device, dtype, autocast):
    options = {"device": device, "dtype": torch.float32 if autocast else dtype}
    input, target = torch.randn(20, 64, **options), torch.randint(900, (20,), device=device)
    grads = []
    for sparse in False, True:
        torch.manual_seed(0)
        head = te.DistributedFCSoftmax(64, 900, sample_rate=0.2, sparse=sparse, **options)
        with torch.autocast(device, dtype, enabled=autocast):
            head(input, target).backward()
        grads.append([each.grad.to_dense() for each in head.parameters()])
    assert_close(*grads)


def test_a_sparse_step_makes_nothing_of_the_weights_size():
    head = te.DistributedFCSoftmax(1, 1_000_000, sample_rate=1e-4, sparse=True)
    ids = torch.randint(1_000_000, (8,))
    with torch.profiler.profile(profile_memory=True) as profile:
        head(head.embed(ids), ids).backward()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest < head.num_classes // 2


def check_sparse_embed(rank, mode):
    """Only the ids' rows are in the gradient, even on a rank that holds none of them."""
    head, linear, _ = make_head(12, {}, sparse=True, **mode)
    ids, own = torch.tensor([5, 11, 5, 6, 11, 9]), own_rows(head, UNEVEN_ROWS[1])
    incoming = torch.randn(6, FEATURES)
    vectors = head.embed(ids[own])
    assert torch.equal(vectors, linear.weight[ids[own]])
    vectors.backward(incoming[own])
    linear.weight[ids].backward(incoming / data_parallel_ranks(head))
    assert_same_layer_gradients(head, linear)
    if not mode.get("max_rows"):
        used = linear.weight.grad[own_classes(head)].any(1).nonzero()[:, 0]
        assert torch.equal(rows_in(head.weight.grad), used)

    head.zero_grad()
    factor = math.inf if rank == 2 or head.replicated_input else 1
    (head.embed(ids[:1]) * factor).sum().backward()
    assert not head.weight.grad.to_dense().isfinite().all()  # on every rank, as GradScaler needs


def follow_one_process(rank, size, device):
    use(device)
    sparse = itertools.cycle([False, True, True])
    for options, mode in itertools.product(CORRECTED.values(), MODES):
        keywords = {"sample_rate": 0.2, "sampling_correction": True, "sparse": next(sparse)}
        check_steps(options, 70, 2 * UNEVEN_ROWS, **keywords, **mode)
    check_steps({"bias": True}, 4, UNEVEN_ROWS, sample_rate=0.5, sparse=True)  # an empty shard
    for mode, (classes, rate) in itertools.product(MODES, [(70, 0.2), (4, 0.5), (11, 1)]):
        check_sparse_beside_dense(classes, {"bias": True}, UNEVEN_ROWS[1], sample_rate=rate, **mode)
    for mode in MODES:
        check_sparse_embed(rank, mode)
    for reentrant in False, True:
        steps_with_checkpoint(device, reentrant, sparse=reentrant)
    if device == "cpu":
        head = te.DistributedFCSoftmax(4, 30, sample_rate=0.3, sampling_correction=rank == 1)
        with pytest.raises(RuntimeError, match="differ in their options"):
            head(torch.ones(1, 4), torch.tensor([0]))


@on_each_backend
def test_three_ranks(backend, where):
    run_ranks(3, follow_one_process, where, backend=backend)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_embeds_sparse_gradient_shares_nothing_with_the_caller(device, dtype):
    head = te.DistributedFCSoftmax(4, 9, sparse=True, device=device, dtype=dtype)
    ids = torch.arange(3, device=device)
    incoming = torch.ones(4, 3, device=device, dtype=dtype).T
    head.embed(ids).backward(incoming)
    te.clip_grad_norm_(head, 0.5, torch.inf)
    head.embed(ids.add_(3)).backward(incoming)
    expected = torch.tensor([0.5, 1, 0]).repeat_interleave(3)[:, None].expand(9, 4)
    assert_close(head.weight.grad.to_dense(), expected.to(device, dtype))
