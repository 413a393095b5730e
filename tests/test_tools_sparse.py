"""Clipping, scalers, stock optimizers, DDP and checkpoints take a head's sparse gradients."""

import copy
import functools
import itertools
import math

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import torch_ext as te
from tests.jobs import MAX_NORM, assert_same, clip, make_models, own_batch, refused, sgd
from tests.ranks import run_ranks
from tests.test_tools_saving import load_whole, save_whole
from torch_ext._shards.sparse import summed_rows


@given(st.lists(st.integers(0, 9), max_size=12), st.sampled_from([1, 2, 3.5, math.inf]))
@settings(derandomize=True, deadline=None, max_examples=60)
def test_clipping_counts_a_repeated_row_once(rows, norm_type):
    torch.manual_seed(0)
    sparse = nn.ModuleList(nn.Embedding(10, 3, sparse=True) for _ in range(2)).double()
    sparse.offsets = nn.Parameter(torch.zeros(len(rows), 3, dtype=torch.float64))
    dense, ids = copy.deepcopy(sparse), torch.tensor(rows, dtype=torch.int64)
    dense[0].sparse = dense[1].sparse = False
    factors = torch.randn_like(sparse.offsets)
    for model in sparse, dense:  # all three gradients are views of one tensor
        ((model[0](ids) + model[1](ids) + model.offsets) * factors).sum().backward()
    trained = [each for each in dense.parameters() if each.numel()]
    expected = nn.utils.clip_grad_norm_(trained, 0.5, norm_type)
    assert_close(te.clip_grad_norm_(sparse, 0.5, norm_type), expected, check_dtype=bool(rows))
    for found, wanted in zip(sparse.parameters(), dense.parameters(), strict=True):
        assert_close(found.grad.to_dense(), wanted.grad)


def test_sorted_rows_are_clipped_where_they_lie():
    model = nn.Embedding(2**40, 2, sparse=True, _weight=torch.zeros(2).expand(2**40, 2))
    (model(torch.tensor([3, 2**39])) * torch.tensor([[3.0, 0], [0, 4]])).sum().backward()
    values = model.weight.grad._values()
    assert summed_rows(model.weight.grad).data_ptr() == values.data_ptr()
    assert te.clip_grad_norm_(model, 6) == 5
    assert values._version == 0
    te.clip_grad_norm_(model, 1)
    assert_close(values, torch.tensor([[0.6, 0], [0, 0.8]]))


class UsedRows(torch.autograd.Function):
    @staticmethod
    def forward(context, shard, rows):
        context.rows, context.shape = rows, shard.shape
        return shard[rows]

    @staticmethod
    def backward(context, grad):
        rows = context.rows[None]
        return torch.sparse_coo_tensor(rows, grad, context.shape, check_invariants=True), None


class Lookup(nn.Module):
    """Gives a head, or an nn.Linear, sparse gradients for `ids`, which some ranks do not hold."""

    def __init__(self, head):
        super().__init__()
        self.head, self.offset = head, nn.Parameter(torch.ones(()))
        self.head.sparse = True

    def forward(self, ids):
        rows = torch.tensor(ids) - getattr(self.head, "class_start", 0)
        rows = rows[(rows >= 0) & (rows < len(self.head.weight))]
        used = [UsedRows.apply(each, rows) for each in (self.head.weight, self.head.bias)]
        return sum(each.cos().sum() for each in used) + self.offset.cos()


def lookups(classes=11, **options):
    return [Lookup(model.head) for model in make_models(classes, **options)]


def te_clip(model):
    return te.clip_grad_norm_(model, MAX_NORM)


def train(model, optimizer, steps, before_step):
    """With accumulation, so with repeated rows, and a scaler."""
    scaler, results = torch.amp.GradScaler("cpu"), []
    for step in steps:
        optimizer.zero_grad()
        for ids in [[[0, 1]], [[3, 0, 3], [1, 3]], [[0, 1, 2, 3]]][step % 3]:
            scaler.scale(model(ids)).backward()
        scaler.unscale_(optimizer)
        results.append(before_step(model))
        scaler.step(optimizer)
        scaler.update()
    return results


OPTIMIZERS = [
    sgd,
    functools.partial(sgd, foreach=True),
    lambda model: torch.optim.SparseAdam(model.head.parameters(), 0.05, eps=1e-3),
    lambda model: torch.optim.Adagrad(model.parameters(), 0.05, eps=1e-3),
]
ROUTES = (te.save_checkpoint, te.load_checkpoint), (save_whole, load_whole)


def follow_one_process(rank, size, folder):
    for number, (make, clipper) in enumerate(itertools.product(OPTIMIZERS, [clip, te_clip])):
        classes, (save, load) = [4, 5, 11][number % 3], ROUTES[number % 2 and size > 1]
        model, alone = lookups(classes)
        optimizer, alone_optimizer = make(model), make(alone)
        expected = train(alone, alone_optimizer, range(4), te_clip)
        assert_close(train(model, optimizer, range(2), clipper), expected[:2])
        model.head.to_linear()  # no guard objects
        save(folder / str(number), model, optimizer)
        dist.barrier()
        model, _ = lookups(classes)
        load(folder / str(number), model, optimizer := make(model))
        assert_close(train(model, optimizer, range(2, 4), clipper), expected[2:])
        assert_same(model, alone)
        assert copy.deepcopy(model.head.weight.grad).is_sparse


def average_in_ddp(rank, size):
    for process_group in None, te.distributed.group([rank]):
        model, alone = lookups(group=[rank])
        wrapped = DistributedDataParallel(copy.deepcopy(model), process_group=process_group)
        wrapped([rank, 7]).backward()
        partners = range(size) if process_group is None else [rank]
        for other in partners:
            (alone([other, 7]) / len(partners)).backward()
        assert_close(clip(wrapped), te_clip(alone))
        assert_close(wrapped.module.head.weight.grad.to_dense(), alone.head.weight.grad.to_dense())


def follow_bad_habits(rank, size):
    def scale_values(grad):
        grad._values().mul_(1 / grad._values().norm())

    def scale_merged(grad):
        return grad.coalesce() / grad.coalesce().values().norm()

    for habit, advice in [
        (scale_values, "different factors"),
        (scale_merged, "different factors"),
        (dist.all_reduce, "out of the averaging"),
    ]:
        model, _ = lookups()
        model([0, 4, 8]).backward()

        def step_and_call(model=model, habit=habit):
            if (replaced := habit(model.head.weight.grad)) is not None:
                model.head.weight.grad = replaced
            sgd(model).step()
            model.head(torch.ones(1, 8), own_batch(0)[1][:1])

        with refused(advice):
            step_and_call()


def check_all(rank, size, folder):
    follow_one_process(rank, size, folder)
    average_in_ddp(rank, size)
    if size > 1:
        follow_bad_habits(rank, size)


@pytest.mark.parametrize("size", [1, 3])
def test_stock_tools_take_sparse_gradients(tmp_path, size):
    run_ranks(size, check_all, tmp_path)
