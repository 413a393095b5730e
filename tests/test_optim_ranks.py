"""The optimizers on a head's shards and on DTensors, and through every kind of checkpoint."""

import itertools

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import torch_ext as te
from tests.jobs import (
    MAX_NORM,
    assert_follows,
    assert_same,
    from_rank_zero,
    in_ddp,
    make_models,
    train,
)
from tests.ranks import run_ranks
from tests.test_optim import OPTIMIZERS
from tests.test_tools_saving import ROUTES

KINDS = "momentum", "adamw", "decayed adagrad"
# With 4 classes, the last of three shards is empty.
LAYOUTS = [("ddp", 4), ("ddp", 11), ("mesh", 11)]
RUNS = [
    (name, route, *layout)
    for name, route, layout in itertools.product(KINDS, ROUTES, LAYOUTS)
    # The other two have the state of PyTorch's optimizers.
    if name == "decayed adagrad" or (route[0] is te.save_checkpoint and layout[1] == 11)
]


def clip(model):
    return te.clip_grad_norm_(model, MAX_NORM)


def make_job(mesh, name, layout, classes):
    if layout == "mesh":
        model, alone = make_models(classes, group=mesh)
        fully_shard(model.backbone, mesh=mesh)
    else:
        model, alone = make_models(classes)
    ours, stock = OPTIMIZERS[name]
    wrapped = in_ddp(model) if layout == "ddp" else model
    return model, wrapped, alone, lambda each: (stock if each is alone else ours)(each.parameters())


def stop(rank, size, folder):
    mesh = init_device_mesh("cpu", (size,))
    for number, (name, (save, _), *layout) in enumerate(RUNS):
        model, wrapped, alone, make_optimizer = make_job(mesh, name, *layout)
        save(folder / str(number), model, assert_follows(wrapped, alone, make_optimizer, clip)[0])


def resume(rank, size, folder):
    mesh = init_device_mesh("cpu", (size,))
    for number, (name, (_, load), *layout) in enumerate(RUNS):
        model, wrapped, alone, make_optimizer = make_job(mesh, name, *layout)
        optimizers = make_optimizer(model), make_optimizer(alone)
        if layout[0] == "mesh" and load.__name__ == "load_whole":
            continue  # FSDP2's backbone takes no whole tensors
        load(folder / str(number), model, optimizers[0])
        train(wrapped, optimizers[0], range(3, 6), clip)
        train(alone, optimizers[1], range(6), clip)
        assert_same(model, alone, *optimizers)


def test_every_route_resumes_on_another_number_of_ranks(tmp_path):
    run_ranks(2, stop, tmp_path)
    run_ranks(3, resume, tmp_path)


def make_sampling_job(name, sparse=True):
    torch.manual_seed(0)
    head = te.DistributedFCSoftmax(4, 101, sample_rate=0.2, sparse=sparse)
    return head, OPTIMIZERS[name][0](head.parameters())


def train_tied(head, optimizer, steps):
    for step in steps:
        torch.manual_seed(100 * step + head.rank)
        optimizer.zero_grad()
        for last, target in torch.randint(101, (2, 2, 3)):
            head(head.embed(last), target).backward()
        clip(head)
        optimizer.step()


def whole_state(head, optimizer):
    weights, moments = te.full_state_dict(head, optimizer)
    return from_rank_zero([weights, moments.get("state")])


def check_sparse_jobs(rank, size, folder, saves):
    for name in KINDS:
        path, job = folder / name, make_sampling_job(name)
        if saves:
            train_tied(*job, range(2))
            te.save_checkpoint(path, *job, extra=whole_state(*job))
            train_tied(*job, range(2, 4))
        resumed = make_sampling_job(name)
        saved = te.load_checkpoint(path, *resumed)
        assert_close(whole_state(*resumed), saved, rtol=0, atol=0)
        train_tied(*resumed, range(2, 4))
        if saves:
            assert_close(whole_state(*resumed), whole_state(*job), rtol=0, atol=0)

    # Without momentum or decay, a row of zeros changes nothing, so a dense gradient does the same.
    jobs = [make_sampling_job("adagrad", sparse) for sparse in (True, False)]
    for job in jobs:
        train_tied(*job, range(3))
    assert_close(*(whole_state(*job) for job in jobs))


def test_a_sparse_job_resumes_exactly_and_loads_on_other_ranks(tmp_path):
    run_ranks(2, check_sparse_jobs, tmp_path, True)
    run_ranks(3, check_sparse_jobs, tmp_path, False)


def step_dtensors(rank, size):
    mesh = init_device_mesh("cpu", (size,))
    placements = [Shard(0)], [Shard(1)], [Replicate()]
    for name, placement in itertools.product(KINDS, placements):
        whole = nn.Parameter(torch.randn(5, 3, 2))
        split = nn.Parameter(distribute_tensor(whole.detach().clone(), mesh, placement))
        beside = nn.Parameter(whole.detach().clone())
        ours, stock = OPTIMIZERS[name][0]([split, beside]), OPTIMIZERS[name][1]([whole])
        for grad_placement in placement, [Partial()]:
            whole.grad = beside.grad = torch.randn_like(whole)
            split.grad = distribute_tensor(whole.grad.clone(), mesh, grad_placement)
            ours.step()
            stock.step()
            ours.load_state_dict(ours.state_dict())
        assert_close([split.full_tensor(), beside], [whole, whole])


def test_dtensors_beside_plain_parameters():
    run_ranks(2, step_dtensors)
