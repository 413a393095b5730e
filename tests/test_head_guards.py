"""Shards are never mixed or lost: state dicts, copies and DDP."""

import copy
import io
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_ext as te
from tests.ranks import run_ranks
from tests.test_head_ranks import FEATURES, make_head, on_each_backend, use


def through_a_file(value, **keywords):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **keywords)


def rank_zeros(value):
    """What each rank gets from a file that only rank 0 wrote."""
    file = io.BytesIO()
    torch.save(value, file)
    contents = [file.getvalue()]
    with torch.device("cpu"):
        dist.broadcast_object_list(contents)
    return torch.load(io.BytesIO(contents[0]), weights_only=False)


def assert_holds(head, linear):
    torch.testing.assert_close(head.to_linear().state_dict(), linear.state_dict(), rtol=0, atol=0)


def move_state_dicts(rank, size, folder, device):
    import torch.distributed.checkpoint as dcp

    use(device)
    for classes, group in itertools.product([4, 11, 12], [None, [2, 1, 0]]):
        head, linear, _ = make_head(classes, {"bias": True}, group=group)
        assert_holds(head, linear)
        state = head.state_dict()
        assert {key: (value.shape, value.stride()) for key, value in state.items()} == {
            "weight": ((classes, FEATURES), (FEATURES, 1)),
            "bias": ((classes,), (1,)),
        }
        other = te.DistributedFCSoftmax(FEATURES, classes, group=group)
        other.load_state_dict(through_a_file(state))
        assert_holds(other, linear)

        for source, assign in itertools.product([state, linear.state_dict()], [True, False]):
            other = te.DistributedFCSoftmax(FEATURES, classes, group=group, device="meta")
            if not assign:
                other.to_empty(device=device)
            other.load_state_dict(source, assign=assign)
            assert_holds(other, linear)
            assert other.weight.untyped_storage().nbytes() == other.weight.nbytes

        path = folder / f"{classes}-{group}"
        dcp.save(state, checkpoint_id=path)
        for other in nn.Linear(FEATURES, classes), te.DistributedFCSoftmax(FEATURES, classes):
            loaded = other.state_dict()
            dcp.load(loaded, checkpoint_id=path)
            other.load_state_dict(loaded)
            assert_holds(head, other if isinstance(other, nn.Linear) else other.to_linear())


@on_each_backend
def test_state_dicts(tmp_path, backend, where):
    run_ranks(3, move_state_dicts, tmp_path, where, backend=backend)


def load_other_shards(rank, size):
    head, linear, _ = make_head(12, {"bias": True})
    torch.testing.assert_close(head.state_dict()["weight"].full_tensor(), linear.weight)
    first = rank_zeros(head.state_dict())
    if rank > 0:
        with pytest.raises(RuntimeError, match="shard 1 of 2, but got another rank's shard, 0 of"):
            head.load_state_dict(first)
    with pytest.raises(RuntimeError, match="shard 0 of 1, but got another rank's shard, 0 of 2"):
        te.DistributedFCSoftmax(FEATURES, 12, group=[rank]).load_state_dict(first, strict=False)
    with pytest.raises(RuntimeError, match=r"\[12, 6\], but got \[6, 6\]. A bare shard"):
        head.load_state_dict({name: shard.data for name, shard in head.named_parameters()})
    assert_holds(head, linear)

    stray = rank_zeros(head)
    input, target = torch.ones(1, FEATURES), torch.tensor([0])
    for call in (
        lambda: stray(input, target),
        lambda: stray.topk(input, 1),
        lambda: stray.logits(input),
        lambda: stray.embed(target),
        stray.to_linear,
        lambda: te.save_checkpoint("/dev/null/unused", stray),
    ):
        with pytest.raises((RuntimeError, ValueError), match="another rank's shard"):
            call()


def test_another_ranks_shard_is_refused():
    run_ranks(2, load_other_shards)


class Model(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.backbone, self.head = nn.Linear(FEATURES, FEATURES), head
        self.tied = nn.ParameterList([head.weight])

    def forward(self, input, target):
        return self.head(self.backbone(input), target)


def wrap_heads(rank, size):
    from torch.distributed.fsdp import fully_shard

    copiers = [lambda x: x, copy.deepcopy, lambda x: through_a_file(x, weights_only=False)]
    settings = [{}, {"broadcast_buffers": False}, {"init_sync": False}]
    input, target = torch.randn(2, FEATURES), torch.tensor([0, 7])
    for classes, copier, setting in itertools.product([8, 9], copiers, settings):
        original, linear, _ = make_head(classes, {"bias": True})
        model = copier(Model(original))
        for module in model, model.head:
            with pytest.raises(RuntimeError, match=r"te\.exclude_from_ddp\(model\)"):
                DistributedDataParallel(module, **setting)
        te.exclude_from_ddp(model)
        DistributedDataParallel(model, **setting)(input, target).backward()
        assert_holds(model.head, linear)
        (grad,) = torch.autograd.grad(
            original(model.backbone(input).detach(), target), original.weight
        )
        torch.testing.assert_close(model.head.weight.grad, grad)
    with pytest.raises(TypeError, match="is a shard already"):
        fully_shard(Model(original))


def test_wrappers_do_not_mix_shards():
    run_ranks(2, wrap_heads)
