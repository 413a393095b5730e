"""Programs written for Gloo. Each runs on both backends, and must give the same results."""

import os
import random
import subprocess
import sys
import time
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import torch_ext as te
from tests.ranks import run_ranks
from tests.reference import collectives as reference

Op = dist.ReduceOp
ROOT = Path(__file__).parent.parent


def on_both_backends(rank, size, program, *args):
    warnings.simplefilter("ignore", FutureWarning)
    results = []
    for group in [dist.group.WORLD, dist.new_group(backend="gloo")]:
        torch.manual_seed(rank)
        results.append(list(program(rank, size, group, *args)))
    assert_close(*results)


def every_call(rank, size, group, where, async_op):
    def draw(*shape):
        return torch.randint(1, 9, shape).float().to(where)

    def finish(function, *args):
        work = function(*args, group=group, async_op=async_op)
        assert (work is not None) == async_op
        if async_op:
            assert work.wait()
        return args[0]

    for count in [0, 5, 100_003]:
        for op in [Op.SUM, Op.PRODUCT, Op.MAX, Op.MIN]:
            yield finish(dist.all_reduce, draw(count), op)
        yield finish(dist.broadcast, draw(count), size - 1)
        if count > 0:
            yield finish(dist.all_gather_into_tensor, draw(size * count), draw(count))
            yield finish(dist.all_gather, list(draw(size, count)), draw(count))
            yield finish(dist.reduce_scatter_tensor, draw(count), draw(size * count))
            yield finish(dist.reduce_scatter, draw(count), list(draw(size, count)))
    yield finish(dist.all_reduce, draw(4).int(), Op.BXOR)
    yield finish(dist.all_to_all_single, draw(2 * size), draw(2 * size))
    sent = [(rank + 2 * other) % 3 * 9_001 for other in range(size)]
    received = [(other + 2 * rank) % 3 * 9_001 for other in range(size)]
    yield finish(dist.all_to_all_single, draw(sum(received), 3), draw(sum(sent), 3), received, sent)
    reduced = finish(dist.reduce, draw(3), 0)
    yield reduced if rank == 0 else None
    if where != "cpu":
        return
    yield finish(dist.all_reduce, draw(4), Op.AVG)
    yield finish(dist.all_reduce, draw(4).cfloat())
    yield finish(dist.all_reduce, draw(4).sub(4).relu().to_sparse()).to_dense()
    yield finish(dist.all_reduce_coalesced, [draw(3), draw(2, 2)])
    yield finish(dist.reduce_scatter, draw(rank + 1), [draw(r + 1) for r in range(size)])
    yield finish(dist.scatter, draw(2), list(draw(size, 2)) if rank == 0 else None, 0)
    gathered = list(draw(size, 2)) if rank == 0 else None
    finish(dist.gather, draw(2), gathered, 0)
    yield gathered


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("async_op", [False, True])
def test_every_call(device, size, async_op):
    run_ranks(size, on_both_backends, every_call, device, async_op, backend="shm")


def other_interfaces(rank, size, group):
    x = torch.randn(4, 3)
    yield functional.all_reduce(x, "sum", group) + 0
    yield [y + 0 for y in functional.all_gather_into_tensor_coalesced([x, x[0]], group)]
    yield [y + 0 for y in functional.reduce_scatter_tensor_coalesced([x, x], "max", [0, 0], group)]

    objects = [None] * size
    dist.all_gather_object(objects, {"rank": [rank] * (rank + 1)}, group)
    yield objects
    received = torch.empty_like(x)
    transfers = [
        dist.P2POp(dist.isend, x, 1 - rank, group),
        dist.P2POp(dist.irecv, received, 1 - rank, group),
    ]
    for work in dist.batch_isend_irecv(transfers):
        work.wait()
    yield received
    dist.monitored_barrier(group, timedelta(seconds=60))

    # A barrier waits for earlier work, wherever that runs.
    large, bits = torch.randn(1 << 20), torch.randint(99, (1 << 20,))
    works = [
        dist.all_reduce(bits, Op.BOR, group=group, async_op=True),
        dist.all_reduce(large, group=group, async_op=True),
    ]
    dist.barrier(group)
    assert all(work.is_completed() for work in works)
    yield bits, works[1].result(), works[1].get_future().value()

    def again(future):
        return dist.all_reduce(future.value()[0], group=group, async_op=True).get_future().wait()

    yield dist.all_reduce(x, group=group, async_op=True).get_future().then(again).wait()

    # An asynchronous call must return before the other rank has made its own.
    if rank == 1:
        dist.recv(received, 0, group)
    work = dist.all_reduce(large, group=group, async_op=True)
    if rank == 0:
        assert not work.is_completed()
        dist.send(x, 1, group)
    work.wait()
    yield large


def test_other_interfaces():
    run_ranks(2, on_both_backends, other_interfaces, backend="shm")


def training(rank, size, group, where):
    # On a machine with a GPU, PyTorch's PowerSGD hook fails for CPU tensors on any backend.
    for kind in ["ddp"] if torch.cuda.is_available() else ["ddp", "power_sgd", "fsdp"]:
        model = nn.Sequential(nn.Linear(64, 600), nn.BatchNorm1d(600), nn.Linear(600, 600)).to(
            where
        )
        if kind == "fsdp":
            fully_shard(model, mesh=DeviceMesh.from_group(group, where))
        elif kind == "ddp":
            model = (
                model if where == "cpu" else nn.SyncBatchNorm.convert_sync_batchnorm(model, group)
            )
            model = DistributedDataParallel(model, process_group=group, bucket_cap_mb=0.1)
        else:
            model = DistributedDataParallel(model, process_group=group, bucket_cap_mb=100)
            state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2)
            model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(4):
            optimizer.zero_grad()
            loss = model(torch.randn(8, 64).to(where)).square().mean()
            loss.backward()
            optimizer.step()
            yield loss


def test_training(device):
    run_ranks(2, on_both_backends, training, device, backend="shm")


def awkward_tensors(rank, size):
    warnings.simplefilter("ignore", FutureWarning)
    inputs = torch.randint(9, (size, size, 70_001)).float()
    total = inputs.sum(0)
    for async_op in [False, True]:
        with torch.inference_mode():
            strided = inputs[rank].clone()
            dist.all_reduce(strided[:, ::2], async_op=async_op)
        dist.barrier()
        assert torch.equal(strided[:, ::2], total[:, ::2])
        assert torch.equal(strided[:, 1::2], inputs[rank, :, 1::2])
    weight = nn.Parameter(inputs[rank].clone().T)
    dist.broadcast(weight, 1)
    assert torch.equal(weight, inputs[1].T)

    # The lone block lies inside the whole: at this rank's place, at another's, or across two.
    count = inputs.shape[-1]
    for start in [rank * count, 0, 5]:
        whole = inputs[rank].clone().flatten()
        lone = whole[start : start + count]
        dist.reduce_scatter_tensor(lone, whole)
        assert torch.equal(lone, total[rank])
        dist.all_gather_into_tensor(whole, lone)
        assert torch.equal(whole, total.flatten())
    stacked = torch.empty(count, size).T
    dist.all_gather_into_tensor(stacked, total[rank])
    assert torch.equal(stacked, total)
    dist.all_to_all(list(stacked), list(inputs[rank]))
    assert torch.equal(stacked, inputs[:, rank])

    with pytest.raises((RuntimeError, ValueError), match="invalid"):
        dist.all_gather_into_tensor(torch.empty(size * 2 + 1), torch.empty(2))


def test_strided_and_overlapping_tensors():
    run_ranks(3, awkward_tensors, backend="shm")


def soak(rank, size, calls):
    warnings.simplefilter("ignore", FutureWarning)
    lists = [[0, 1, 2, 3], [0, 1], [2, 1], [3, 2, 0], [1, 3], [2, 3]]
    groups = [te.distributed.group(ranks) for ranks in lists]
    pools = [
        torch.randint(-3, 4, (size, 500_000)).to(dtype) for dtype in [torch.float32, torch.int16]
    ]
    ops = {"sum": Op.SUM, "prod": Op.PRODUCT, "max": Op.MAX, "min": Op.MIN}
    choices = random.Random(0)
    pending = []
    for call in range(calls):
        which, pool = choices.randrange(len(lists)), choices.choice(pools)
        kind, op = choices.randrange(6), choices.choice(list(ops))
        ranks, group = lists[which], groups[which]
        count = choices.randrange(100_000 if call % 500 == 0 else 200) * len(ranks)
        start, root, async_op = (
            choices.randrange(100_000),
            choices.choice(ranks),
            choices.random() < 0.2,
        )
        if group is None:
            continue
        inputs = [pool[member, start : start + count] for member in ranks]
        own, options = inputs[group.rank()], {"group": group, "async_op": async_op}
        output = own.clone()
        if kind == 0:
            right = reference.reduce(inputs, op)
            work = dist.all_reduce(output, ops[op], **options)
        elif kind == 1:
            right = reference.reduce_scatter(inputs, op)[group.rank()]
            output = output[: len(right)]
            work = dist.reduce_scatter_tensor(output, own, ops[op], **options)
        elif kind == 2:
            right = torch.cat(inputs)
            output = torch.full_like(right, 99)
            work = dist.all_gather_into_tensor(output, own, **options)
        elif kind == 3:
            right = inputs[ranks.index(root)]
            work = dist.broadcast(output, root, **options)
        elif kind == 4:
            right = torch.cat([x.tensor_split(len(ranks))[group.rank()] for x in inputs])
            work = dist.all_to_all_single(output, own, **options)
        else:
            right, work = own, dist.barrier(**options)
        pending.append((call, work, output, right))
        while pending and (len(pending) > 8 or call == calls - 1):
            check_result(*pending.pop(0))
    for result in pending:
        check_result(*result)


def check_result(call, work, output, right):
    if work is not None:
        work.wait()
    assert torch.equal(output, right), f"call {call}"


def test_soak_on_overlapping_groups():
    run_ranks(4, soak, 100_000, backend="shm", timeout=280)


def test_protocol_under_thread_sanitizer(tmp_path):
    sources = [
        ROOT / f"csrc/shm/{name}.cpp" for name in ["algorithms", "channel", "segment", "sequencer"]
    ]
    flags = ["-std=c++23", "-O1", "-g1", "-fsanitize=thread", f"-I{ROOT}/csrc"]
    program = tmp_path / "threads"
    subprocess.run(
        ["c++", *flags, ROOT / "tests/shm_threads.cpp", *sources, "-o", program], check=True
    )
    subprocess.run([program], check=True, env={"TSAN_OPTIONS": "halt_on_error=1"}, timeout=200)


def test_a_whole_program():
    """Importing changes no default, and the program may end with work in flight."""
    program = """
import torch, torch.distributed as dist

def start(backend):
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)

def defaults():
    start("cpu:gloo")
    found = dist.group.WORLD.name(), dict(dist.Backend.default_device_backend_map)
    dist.destroy_process_group()
    return found

before = defaults()
import torch_ext
assert defaults() == before

start("shm")
for _ in range(50):
    work = dist.all_reduce(torch.ones(1 << 20), async_op=True)
work.get_future().then(lambda _: print("finished"))
"""
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, timeout=100)
    assert b"finished" in output


def split(rank, size):
    time.sleep(0.3 * (rank == 2))  # the others' addresses are in the store by then
    part = dist.group.WORLD.split_group([0, 2] if rank != 1 else [1], group_name=f"part{rank % 2}")
    assert part._get_backend(torch.device("cpu")).name() == "shm"
    assert te.distributed.all_gather(torch.tensor(rank), part).tolist() == (
        [0, 2] if rank != 1 else [1]
    )


def test_split_groups_share_memory_too():
    run_ranks(3, split, backend="shm", timeout=30)


def debugged(rank, size):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    assert te.distributed.all_reduce(torch.ones(()), group=[1, 0]) == 2


@pytest.mark.parametrize("backend", ["shm", "cpu:shm"])
def test_debug_wrapper(backend):
    run_ranks(2, debugged, backend=backend)


def test_example():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    command = [*launcher, *loopback, ROOT / "examples/collectives.py"]
    output = subprocess.check_output(command, env=environment, text=True, timeout=120)
    assert "rank 1: shard [4.0, 6.0]" in output
    assert "rank 1: largest [1.0, 1.0], gradient [0.0, 2.0]" in output
