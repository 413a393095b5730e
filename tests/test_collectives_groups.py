import copy
import inspect
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import torch_ext as te
from tests.backends import on_every_backend
from tests.conftest import needs_gpu
from tests.ranks import run_ranks


def rank_lists(rank, size, where):
    own = torch.tensor([float(rank)], device=where)
    assert te.distributed.all_gather(own, [2, 1, 0]).tolist() == [2, 1, 0]
    assert te.distributed.reduce_scatter(torch.arange(3).to(where), "max", (2, 1, 0)) == 2 - rank
    assert te.distributed.all_gather(own, [rank]).tolist() == [rank]

    tied = torch.ones(1, device=where, requires_grad=True)
    te.distributed.all_reduce(tied, "max", [2, 1, 0]).backward()
    assert tied.grad == (3 if rank == 2 else 0)

    # The groups overlap, and each is first used when its members have made different others.
    for ranks in [[1, 2], [0, 1], [2, 0]]:
        if rank in ranks:
            assert te.distributed.all_gather(own, ranks).tolist() == ranks
            group = te.distributed.group(ranks)
            assert group is te.distributed.group(tuple(ranks))
            assert dist.get_rank(group) == ranks.index(rank)
            assert dist.get_process_group_ranks(group) == ranks
            assert te.distributed.all_gather(own, group).tolist() == ranks
            value = own.clone()
            dist.broadcast(value, ranks[1], group)
            assert value == ranks[1]
        else:
            assert te.distributed.group(ranks) is None
            module = te.distributed.AllGather(ranks)
            with pytest.raises(RuntimeError, match="this process is in no group of the ranks"):
                module(own)

    # PyTorch's own groups still find each other after the ranks have made different lists.
    pair = dist.new_group([0, 2])
    if rank == 1:
        with pytest.raises(TypeError, match="a group that this rank is not in"):
            te.distributed.all_gather(own, pair)
    else:
        module = te.distributed.AllGather(pair)
        for twin in [module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))]:
            assert twin(own).tolist() == [0, 2]

    assert DeviceMesh.from_group(te.distributed.group([0, 1, 2]), where).get_local_rank() == rank
    dist.destroy_process_group(te.distributed.group([2, 1, 0]))
    assert te.distributed.all_gather(own, [2, 1, 0]).tolist() == [2, 1, 0]

    for bad, error in [([], ValueError), ([0, 0], ValueError), ([-1], ValueError)]:
        with pytest.raises(error, match="expected group to list one or more different ranks"):
            te.distributed.all_gather(own, bad)
    with pytest.raises(ValueError, match=r"ranks below 3, but got \[0, 3\]"):
        te.distributed.all_gather(own, [0, 3])
    for bad in ["world", [0.5], 1]:
        with pytest.raises(TypeError, match="expected group to"):
            te.distributed.all_gather(own, bad)


@on_every_backend
def test_rank_lists(backend, where):
    run_ranks(3, rank_lists, where, backend=backend)


def restarts(rank, size, store):
    dist.barrier()
    dist.destroy_process_group()
    modules = [te.distributed.AllGather(), te.distributed.AllGather([1, 0])]
    for attempt, backend in enumerate(["shm", "gloo"]):
        if dist.is_initialized():
            dist.destroy_process_group()
        dist.init_process_group(backend, f"file://{store}{attempt}", rank=rank, world_size=size)
        assert [module(torch.tensor(rank)).tolist() for module in modules] == [[0, 1], [1, 0]]


def test_modules_outlive_process_groups(tmp_path):
    run_ranks(2, restarts, tmp_path / "store")


def beside_a_plugin(rank, size, store):
    """A Gloo backend stands in for one of NCCL's, and notes the device that it is asked to use."""
    devices = []

    def create(options, _):
        devices.append(options.process_group.bound_device_id)
        return dist.ProcessGroupGloo(options.store, options.group_rank, options.group_size)

    dist.barrier()
    dist.destroy_process_group()
    dist.Backend.register_backend("plugin", create, extended_api=True, devices=["cuda"])
    for number, backends in enumerate(["cpu:shm,cuda:plugin", "cuda:plugin,cpu:shm"]):
        dist.init_process_group(backends, f"file://{store}{number}", rank=rank, world_size=size)
        gpu = dist.group.WORLD.bound_device_id = torch.device("cuda", 5 - rank)
        for group in dist.group.WORLD, te.distributed.group([1, 0]):
            assert group._get_backend(torch.device("cpu")).name() == "shm"
            assert group._get_backend(gpu).name() == "gloo"
            assert group.bound_device_id == gpu
        assert devices[-1] == gpu
        dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)


@pytest.mark.skipif(
    "_backend_type" not in inspect.signature(dist.Backend.register_backend).parameters,
    reason="this PyTorch allows a group only one plugin",
)
def test_another_plugin_keeps_its_tensors_and_its_device(tmp_path):
    run_ranks(2, beside_a_plugin, tmp_path / "store")


def bound_device(rank, size, store):
    dist.barrier()
    dist.destroy_process_group()
    gpu = torch.device("cuda", 0)
    dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=size, device_id=gpu)
    if rank > 0:
        assert te.distributed.all_gather(torch.tensor(rank, device=gpu), [2, 1]).tolist() == [2, 1]


@needs_gpu
def test_only_members_take_part_with_a_bound_device(tmp_path):
    run_ranks(3, bound_device, tmp_path / "store")
