"""A model with another number of classes takes what fits, by `resized` or `strict=False`."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

import torch_ext as te
from tests.jobs import (
    FEATURES,
    adamw,
    assert_follows,
    assert_same,
    in_ddp,
    make_models,
    one_process_model,
    refused,
    sgd,
    train,
)
from tests.ranks import run_ranks
from tests.test_tools_counts import assert_counts, counting, whole_counts


def resize(rank, size):
    groups = [None, list(range(size))[::-1], init_device_mesh("cpu", (size,))]
    for group, (before, after) in itertools.product(groups, [(11, 40), (11, 4), (1, 13), (9, 9)]):
        weights, kept = torch.arange(before) + 2.0, min(before, after)
        old = counting(before, group=group, class_weight=weights, softcap=9).head.double()
        old.bias.requires_grad_(False)
        torch.manual_seed(0)
        new = old.resized(after)
        assert (new.num_classes, new.softcap, new.training) == (after, 9, True)
        assert (type(new.weight), new.weight.dtype) == (type(old.weight), torch.float64)
        assert (new.weight.requires_grad, new.bias.requires_grad) == (True, False)
        assert_close(new.class_weight, torch.cat([weights[:kept], torch.ones(after - kept)]))
        counts = torch.cat([whole_counts(kept), torch.zeros(after - kept, 2, dtype=torch.int32)])
        assert_close(new.class_counts, counts[new.class_start : new.class_end], rtol=0, atol=0)
        assert new.counted_steps.add_(1) == 8
        assert_counts(old)
        for was, now in zip(*(each.to_linear().parameters() for each in (old, new)), strict=True):
            assert torch.equal(now[:kept], was[:kept])
            assert now.unique().numel() == now.numel()
            assert now.abs().max() <= FEATURES**-0.5

    model, alone = make_models()
    model.head = model.head.resized(17)
    alone.head = model.head.to_linear()
    assert_follows(in_ddp(model), alone)
    blank = te.DistributedFCSoftmax(FEATURES, 5, bias=False, device="meta").resized(3 * size)
    assert (blank.weight.shape, blank.weight.is_meta, blank.bias) == ((3, FEATURES), True, None)
    for classes in 0, 2.5:
        with refused("positive integer"):
            model.head.resized(classes if rank == 0 else 5)
    if size > 1:
        with refused("differ in their"):
            model.head.resized(20 + rank)


def load_a_backbone(rank, size, folder):
    saved = counting()
    train(in_ddp(saved), saved_optimizer := adamw(saved), range(2))
    te.save_checkpoint(folder, saved, saved_optimizer, extra=5)

    for options in {}, {"group": init_device_mesh("cpu", (size,))}:
        model = counting(20, **options)
        train(model, optimizer := adamw(model), [7], lambda _: None)
        head, moments = copy.deepcopy([model.head, optimizer.state[model.head.weight]])
        result = te.load_checkpoint(
            folder, torch.compile(model, backend="eager"), optimizer, strict=False
        )
        assert result == (5, [], [], ["head.bias", "head.weight"])
        assert_close(list(model.backbone.parameters()), list(saved.backbone.parameters()))
        for pair in zip(model.backbone.parameters(), saved.backbone.parameters(), strict=True):
            assert_close(optimizer.state[pair[0]], saved_optimizer.state[pair[1]])
        assert torch.equal(model.head.to_linear().weight, head.to_linear().weight)
        assert optimizer.state[model.head.weight]["step"] == 1
        assert (optimizer.state[model.head.weight]["exp_avg"] == moments["exp_avg"]).all()
        assert_counts(model.head)

    model = counting(filled=False)
    assert te.load_checkpoint(folder, model, adamw(model), strict=False) == (5, [], [], [])
    assert_counts(model.head)
    dist.barrier()


def check_both(rank, size, folder):
    resize(rank, size)
    load_a_backbone(rank, size, folder)


@pytest.mark.parametrize(("size", "backend"), [(1, "gloo"), (2, "shm"), (3, "gloo")])
def test_resizing_and_loading_a_backbone(tmp_path, size, backend):
    run_ranks(size, check_both, tmp_path, backend=backend)


def test_a_resized_head_shares_nothing():
    head = te.DistributedFCSoftmax(FEATURES, 5).eval()
    head.learned = nn.Parameter(torch.tensor(3.0))
    bigger = head.resized(torch.tensor(6))
    nn.init.zeros_(bigger.weight), nn.init.zeros_(bigger.learned)
    assert (head.learned, bigger.training, bigger.num_classes) == (3, False, 6)
    assert head.weight.all()
    with refused("before fully_shard"):
        nn.utils.parametrizations.weight_norm(head).resized(6)


def test_what_is_left_out_is_named(tmp_path):
    saved = one_process_model()
    train(saved, optimizer := adamw(saved), range(2))
    te.save_checkpoint(tmp_path, saved, optimizer)

    model = nn.ModuleDict({"backbone": one_process_model().backbone, "new": nn.Linear(2, 2, False)})
    groups = [{"params": model.new.parameters(), "lr": 3}, {"params": model.backbone.parameters()}]
    other = torch.optim.AdamW(groups, lr=7)
    result = te.load_checkpoint(tmp_path, model, other, strict=False)
    assert result == (None, ["new.weight"], ["head.bias", "head.weight"], [])
    assert [group["lr"] for group in other.param_groups] == [3, 7]
    assert_close(other.state[model.backbone[0].bias], optimizer.state[saved.backbone[0].bias])

    model = one_process_model()
    optimizers = [sgd(model), sgd(model.head)]
    result = te.load_checkpoint(tmp_path, model, optimizers, strict=False)
    assert result.missing_keys == ["optimizer1/head.bias", "optimizer1/head.weight"]
    assert result.mismatched_keys == sorted(f"optimizer0/{key}" for key in model.state_dict())
    assert not result.unexpected_keys
    assert not optimizers[0].state
    assert_same(model, saved)
    with pytest.raises(ValueError, match="no place here, such as model/backbone"):
        te.load_checkpoint(tmp_path, model.backbone, strict=False)


def test_resizing_keeps_a_computed_scale():
    head = te.DistributedFCSoftmax(4, 9, cosine_scale=1.0)
    head.cosine_scale = nn.Parameter(torch.tensor(2.0)).square()
    assert head.resized(11).cosine_scale == 4
