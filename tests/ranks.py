"""Runs a test's body on several real processes."""

import os
import tempfile
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

# Ranks fork from a server that has done the slow imports once.
mp.set_forkserver_preload(
    ["torch._dynamo", "torch.distributed.checkpoint", "torch_ext", "pytest", "hypothesis"]
)


def run_ranks(size, body, *args, backend="gloo", timeout=120):
    """Calls body(rank, size, *args), a top-level function, in each rank of a new process group."""
    with tempfile.TemporaryDirectory() as folder:
        _start(size, timeout, _in_a_group, body, args, backend, f"file://{folder}/store", timeout)


def run_job(size, body, *args, timeout=240):
    """The same in the environment that torchrun makes. The process group is the body's to start."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    _start(size, timeout, _as_under_torchrun, body, args, store.port)


def _start(size, timeout, main, *args):
    job = mp.start_processes(
        _rank_main, (size, main, args), nprocs=size, join=False, start_method="forkserver"
    )
    deadline = time.monotonic() + timeout
    try:
        while not job.join(timeout=1, grace_period=1):
            if time.monotonic() > deadline:
                pytest.fail(f"the ranks still ran after {timeout} s")
    finally:
        for process in job.processes:
            process.kill()


def _rank_main(rank, size, main, args):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    # NCCL lets ranks share a GPU only if it takes them for different hosts.
    os.environ["NCCL_HOSTID"] = f"rank-{rank}"
    try:
        main(rank, size, *args)
    except pytest.fail.Exception as failure:  # a BaseException, whose text would be lost
        raise AssertionError(str(failure)) from failure
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def _in_a_group(rank, size, body, args, backend, store, timeout):
    dist.init_process_group(
        backend, init_method=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout)
    )
    body(rank, size, *args)


def _as_under_torchrun(rank, size, body, args, port):
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        GROUP_RANK="0",
        WORLD_SIZE=str(size),
        LOCAL_WORLD_SIZE=str(size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        OMP_NUM_THREADS="1",
        TORCHELASTIC_RUN_ID="test",
        TORCHELASTIC_USE_AGENT_STORE="True",
    )
    body(rank, size, *args)
