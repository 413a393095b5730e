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
mp.set_forkserver_preload(["torch", "torch._dynamo", "torch_ext", "pytest", "hypothesis"])


def run_ranks(size, body, *args, backend="gloo", timeout=120):
    """Calls body(rank, size, *args), a top-level function, in each rank of a new process group."""
    with tempfile.TemporaryDirectory() as folder:
        job = mp.start_processes(
            _rank_main,
            (size, body, args, backend, f"file://{folder}/store", timeout),
            nprocs=size,
            join=False,
            start_method="forkserver",
        )
        deadline = time.monotonic() + timeout
        try:
            while not job.join(timeout=1, grace_period=1):
                if time.monotonic() > deadline:
                    pytest.fail(f"the ranks still ran after {timeout} s")
        finally:
            for process in job.processes:
                process.kill()


def _rank_main(rank, size, body, args, backend, store, timeout):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    # NCCL lets ranks share a GPU only if it takes them for different hosts.
    os.environ["NCCL_HOSTID"] = f"rank-{rank}"
    dist.init_process_group(
        backend, init_method=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout)
    )
    try:
        body(rank, size, *args)
    except pytest.fail.Exception as failure:  # a BaseException, whose text would be lost
        raise AssertionError(str(failure)) from failure
    dist.barrier()
    dist.destroy_process_group()
