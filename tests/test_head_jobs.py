"""The head in whole jobs: groups, accumulation, clipping, loss scaling and sampling."""

import contextlib
import copy
import itertools
import math

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_ext as te
from tests.fc_softmax_helpers import OPTIONS
from tests.ranks import run_ranks
from tests.reference import fc_softmax as reference
from tests.test_head_ranks import FEATURES, make_head, on_each_backend, use

CLASSES = 11


class TiedModel(nn.Module):
    """`layer`, a head or a whole linear layer, holds both the embeddings and the classes."""

    def __init__(self, body, layer):
        super().__init__()
        self.body, self.layer = body, layer

    def forward(self, ids, target):
        if not isinstance(self.layer, nn.Linear):
            return self.layer(self.body(self.layer.embed(ids)), target)
        features = self.body(self.layer.weight[ids])
        return reference.fc_softmax_loss(features, self.layer.weight, target, self.layer.bias)


def make_models(**keywords):
    head, linear, _ = make_head(CLASSES, {"bias": True}, **keywords)
    body = nn.Sequential(nn.Linear(FEATURES, FEATURES), nn.Tanh())
    return TiedModel(copy.deepcopy(body), head), TiedModel(body, linear)


def assert_same_parameters(model, alone, **tolerances):
    ours = [*model.body.parameters(), *model.layer.to_linear().parameters()]
    torch.testing.assert_close(ours, list(alone.parameters()), **tolerances)


def train_beside(wrapped, model, alone, own_rows):
    """Each step accumulates two batches of 12 rows, and clips. `own_rows` picks this rank's."""
    optimizer = torch.optim.SGD([*model.parameters(), *alone.parameters()], 0.5, momentum=0.9)
    for norm_type in 2.0, math.inf, 1.0:
        optimizer.zero_grad()
        for is_last in False, True:
            ids, target = torch.randint(CLASSES, (2, 12))
            with contextlib.nullcontext() if is_last else wrapped.no_sync():
                wrapped(ids[own_rows], target[own_rows]).backward()
            alone(ids, target).backward()
        expected = nn.utils.clip_grad_norm_(alone.parameters(), 0.1, norm_type)
        assert expected > 0.1
        torch.testing.assert_close(te.clip_grad_norm_(wrapped, 0.1, norm_type), expected)
        optimizer.step()
        assert_same_parameters(model, alone)


def train_in_listed_groups(rank, size, device):
    use(device)
    for group in [2, 1, 0], [1, 2]:
        torch.manual_seed(0)
        if rank not in group:
            with pytest.raises(ValueError, match="rank 0 is not in the group"):
                make_models(group=group)
            continue
        model, alone = make_models(group=group)
        assert model.layer.class_start == group.index(rank) * math.ceil(CLASSES / len(group))
        te.exclude_from_ddp(model)
        wrapped = DistributedDataParallel(model, process_group=te.distributed.group(group))
        train_beside(
            wrapped,
            model,
            alone,
            torch.arange(12).tensor_split([3, 3][: len(group) - 1])[group.index(rank)],
        )


@on_each_backend
def test_accumulation_and_clipping_in_listed_groups(backend, where):
    run_ranks(3, train_in_listed_groups, where, backend=backend)


def train_two_by_two(rank, size, folder, device):
    use(device)
    replica, place = divmod(rank, 2)
    layer_ranks, same_shard = [2 * replica, 2 * replica + 1], [place, place + 2]
    model, alone = make_models(group=layer_ranks, replicated_input=True)
    for group in None, te.distributed.group([rank, 3 - rank] if rank < 2 else [3 - rank, rank]):
        with pytest.raises(RuntimeError, match="would mix the different shards"):
            DistributedDataParallel(model, process_group=group)
    wrapped = DistributedDataParallel(model, process_group=te.distributed.group(same_shard))
    train_beside(wrapped, model, alone, slice(6 * replica, 6 * replica + 6))

    te.save_checkpoint(folder, wrapped)
    if rank > 1:
        assert [file.stat().st_size for file in folder.glob(f"*/{rank}.bin")] == [0]
    spread, _ = make_models()
    te.load_checkpoint(folder, spread)
    assert_same_parameters(spread, alone)

    # Each rank has rows of its own, and the layer is split in two, twice.
    model, alone = make_models(group=layer_ranks)
    wrapped = DistributedDataParallel(model, process_group=te.distributed.group(same_shard))
    for parameter in model.body.parameters():
        parameter.register_hook(lambda grad: te.distributed.all_reduce(grad, "mean", layer_ranks))
    train_beside(wrapped, model, alone, slice(3 * rank, 3 * rank + 3))


@on_each_backend
def test_data_and_tensor_parallel(tmp_path, backend, where):
    run_ranks(4, train_two_by_two, tmp_path, where, backend=backend)


def scale_the_loss(rank, size, device):
    torch.set_default_device(device)
    for sample_rate in 1.0, 0.99:  # the second still takes every class
        torch.manual_seed(0)
        model, alone = make_models(sample_rate=sample_rate)
        te.exclude_from_ddp(model)
        wrapped = DistributedDataParallel(model)
        optimizer, plain = (torch.optim.SGD(each.parameters(), 0.1) for each in (model, alone))
        scaler = torch.amp.GradScaler(device, 2.0**24, backoff_factor=0.25)
        skipped = []
        for ids, target in torch.randint(CLASSES, (10, 2, size, 4)):
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16):
                loss = wrapped(ids[rank], target[rank])
            scaler.scale(loss).backward()
            scale = scaler.get_scale()
            scaler.unscale_(optimizer)
            te.clip_grad_norm_(wrapped, 0.5)
            scaler.step(optimizer)
            scaler.update()
            skipped.append(scaler.get_scale() < scale)
            if not skipped[-1]:
                plain.zero_grad()
                alone(ids, target).backward()
                nn.utils.clip_grad_norm_(alone.parameters(), 0.5)
                plain.step()
        assert 2 <= sum(skipped) <= 7
        assert te.distributed.all_gather(torch.tensor([skipped])).tolist() == [skipped] * size
        assert_same_parameters(model, alone, rtol=0, atol=3e-4)


@on_each_backend
def test_grad_scaler_skips_the_same_steps_on_all_ranks(backend, where):
    run_ranks(2, scale_the_loss, where, backend=backend)


def sample_shards(rank, size, device):
    use(device)
    modes = [{}, {"max_rows": 6}, {"replicated_input": True}]
    for options, mode, classes in itertools.product(
        [OPTIONS["all_linear"], OPTIONS["all_cosine"]], modes, [4, 40, 200]
    ):
        torch.manual_seed(classes)
        sampling = {"sample_rate": 0.2, "sampling_correction": False}
        head, linear, options = make_head(classes, options, **sampling, **mode)
        input = torch.randn(9, FEATURES, requires_grad=True)
        target = torch.randint(classes // 2, (9,))  # the last rank has none of them
        own = slice(None) if head.replicated_input else [slice(6), slice(0), slice(6, 9)][rank]
        loss = head(input[own], target[own])
        input_grad, weight_grad = torch.autograd.grad(loss, [input, head.weight])

        used = torch.zeros(classes, dtype=torch.bool)
        used[head.class_start : head.class_end] = weight_grad.any(1)
        present = torch.isin(torch.arange(head.class_start, head.class_end), target).sum()
        if len(head.weight) and (device == "cpu" or head.max_rows is None):
            assert used.sum() == max(round(0.2 * len(head.weight)), present, 1)
        sample = te.distributed.all_reduce(used, "max").nonzero()[:, 0]
        assert torch.isin(target, sample).all()
        if "class_weight" in options:
            options["class_weight"] = options["class_weight"][sample]
        weight, *bias = (parameter[sample] for parameter in linear.parameters())
        columns = torch.searchsorted(sample, target)
        expected = reference.fc_softmax_loss(input, weight, columns, *bias, **options)
        expected.backward()
        torch.testing.assert_close(loss, expected)
        factor = 1 if head.replicated_input else size
        torch.testing.assert_close(input_grad[own], factor * input.grad[own])
        torch.testing.assert_close(
            weight_grad, linear.weight.grad[head.class_start : head.class_end]
        )


@on_each_backend
def test_sampling_is_the_loss_over_all_ranks_samples(backend, where):
    run_ranks(3, sample_shards, where, backend=backend)


def clip_odd_gradients(rank, size):
    head = te.DistributedFCSoftmax(2, 1, dtype=torch.bfloat16)  # rank 1 has no class
    assert te.clip_grad_norm_(head, 1.0) == 0
    head.weight.grad = torch.full_like(head.weight, -4)
    assert te.clip_grad_norm_(head, 1.0, math.inf) == 4
    assert head.weight.grad.eq(-1).all()
    with pytest.raises(TypeError, match="expected model to be a module, but got generator"):
        te.clip_grad_norm_(head.parameters(), 1.0)


@pytest.mark.parametrize("max_norm", [0.1, 4.999, 5.0, 5.001, math.inf])
@pytest.mark.parametrize("last", [4.0, math.inf, math.nan])
def test_clipping_in_one_process(max_norm, last):
    def clipped(clip):
        model = nn.Sequential(nn.Linear(1, 1), te.DistributedFCSoftmax(1, 1))
        model[1].weight = model[0].weight  # which counts once
        model[0].weight.grad, model[1].bias.grad = torch.tensor([[3.0]]), torch.tensor([last])
        return clip(model), model[0].weight.grad, model[1].bias.grad

    actual = clipped(lambda model: te.clip_grad_norm_(model, max_norm))
    expected = clipped(lambda model: nn.utils.clip_grad_norm_(model.parameters(), max_norm))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_clipping_without_gradients_or_classes():
    run_ranks(2, clip_odd_gradients)
