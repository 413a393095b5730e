import functools
import os
import resource
import signal
import stat
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch._C._distributed_c10d import WorkResult

import torch_ext as te
from tests.ranks import run_ranks

NOBODY = 65534
context = mp.get_context("forkserver")
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs to act as another user")


def exit_codes(size, body, *args, backend="shm"):
    """As run_ranks, for jobs that cannot end in good order."""
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store")
        store.touch()
        for path in [Path(folder), store]:
            path.chmod(0o777)
        processes = [
            context.Process(target=rank_main, args=(rank, size, backend, store, body, args))
            for rank in range(size)
        ]
        try:
            for process in processes:
                process.start()
            deadline = time.monotonic() + 60
            for process in processes:
                process.join(max(0, deadline - time.monotonic()))
            return [process.exitcode for process in processes]
        finally:
            for process in processes:
                process.kill()


def rank_main(rank, size, backend, store, body, args):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=size)
    body(rank, size, *args)


def segments():
    """This process's descriptors of shared memory."""
    links = [path for path in Path(f"/proc/{os.getpid()}/fd").iterdir() if path.exists()]
    return [link for link in links if "memfd:torch_ext" in os.readlink(link)]


def killed(rank, size, victim, collective, killed_at, survivors):
    x = torch.ones(size, 300_000)
    dist.barrier()
    if rank == victim:
        # A child that outlives the rank, as a data loader's worker may, must not hide its death.
        if dist.get_backend() == "shm" and os.fork() == 0:
            survivors.wait(30)
            os._exit(0)

        def die():
            killed_at.value = time.monotonic()
            os.kill(os.getpid(), signal.SIGKILL)

        threading.Timer(0.1, die).start()

    def repeat():
        while True:
            collective(x)

    message = f"rank {victim} of the group has died" if dist.get_backend() == "shm" else None
    with pytest.raises(RuntimeError, match=message):
        repeat()
    assert 0 < time.monotonic() - killed_at.value < 5
    # Each survivor must find out for itself, not through another's exit.
    survivors.wait(30)


def all_reduce_in_background(x):
    dist.all_reduce(x, async_op=True).get_future().wait()


@pytest.mark.parametrize(
    ("backend", "victim", "collective"),
    [
        ("shm", 0, te.distributed.all_gather),
        ("shm", 1, te.distributed.reduce_scatter),
        ("shm", 2, all_reduce_in_background),
        ("gloo", 0, te.distributed.all_gather),
        ("gloo", 1, te.distributed.reduce_scatter),
        ("gloo", 2, te.distributed.all_reduce),
    ],
)
def test_a_killed_rank_is_an_error_for_the_others(backend, victim, collective):
    survivors = context.Barrier(4 if backend == "shm" else 3)
    killed_at = context.Value("d", lock=False)
    codes = exit_codes(4, killed, victim, collective, killed_at, survivors, backend=backend)
    assert codes == [-signal.SIGKILL if rank == victim else 0 for rank in range(4)]


def stalled(rank, size, all_failed):
    dist.barrier()
    dist.group.WORLD.set_timeout(timedelta(seconds=1))
    is_shm = dist.get_backend() == "shm"
    if rank != 1:
        start, cpu_start = time.monotonic(), time.process_time()
        with pytest.raises(RuntimeError, match="timed out waiting for rank 1" if is_shm else None):
            te.distributed.all_reduce(torch.ones(3))
        # The first rank to time out ends the wait for all.
        assert 0.5 < time.monotonic() - start < 4
        assert not is_shm or time.process_time() - cpu_start < 0.2, "waiting must not burn a core"
    all_failed.wait(30)
    if is_shm:
        with pytest.raises(RuntimeError, match="timed out waiting for rank 1"):
            dist.barrier()


@pytest.mark.parametrize("backend", ["gloo", "shm"])
def test_a_stalled_rank_is_an_error_at_the_timeout(backend):
    assert exit_codes(3, stalled, context.Barrier(3), backend=backend) == [0, 0, 0]


def aborted(rank, size):
    dist.barrier()
    group = dist.new_group()
    if rank == 0:
        threading.Timer(0.1, group.abort).start()
    else:
        dist.barrier()
    with pytest.raises(RuntimeError, match="rank 0 of the group aborted it"):
        dist.barrier(group)
    if rank == 0:
        dist.barrier()


def test_abort_ends_a_wait():
    run_ranks(2, aborted, backend="shm", timeout=30)


# Ranks of the fork server skip the interpreter's shutdown, so these are forked from a new one.
ENDINGS = """
import gc, os, signal, sys, time, torch, torch.distributed as dist, torch_ext

gc.freeze()  # or collecting the imports would take most of the time

def raises():
    raise KeyError

def exits():
    sys.exit(1)

def raises_and_destroys():
    try:
        raise KeyError
    finally:
        dist.destroy_process_group()

for ending in raises, exits, raises_and_destroys:
    (reader, writer), ranks = os.pipe(), []
    for rank in range(2):
        if pid := os.fork():
            ranks.append(pid)
            continue
        signal.alarm(30)
        store = f"file://{sys.argv[1]}/{ending.__name__}"
        dist.init_process_group("shm", store, rank=rank, world_size=2)
        groups = [dist.new_group() for _ in range(3)]
        if rank == 1:
            signal.pause()
        for group in groups:
            dist.all_reduce(torch.ones(3), group=group, async_op=True)
        del groups, group
        dist.reduce(torch.ones(3), 0, async_op=True)  # through Gloo
        dist.barrier(async_op=True)
        os.write(writer, b".")
        ending()
    os.close(writer)
    os.read(reader, 1)
    start = time.monotonic()
    code = os.waitstatus_to_exitcode(os.waitpid(ranks[0], 0)[1])
    print(code, time.monotonic() - start, flush=True)
    os.kill(ranks[1], signal.SIGKILL)
    os.waitpid(ranks[1], 0)
"""


def test_pending_work_does_not_keep_a_failed_rank_alive(tmp_path):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.check_output([sys.executable, "-c", ENDINGS, tmp_path], env=environment)
    codes, seconds = zip(*(line.split() for line in output.decode().splitlines()), strict=True)
    assert codes == ("1", "1", "1")
    assert max(map(float, seconds)) < 5


def destroyed_in_good_order(rank, size):
    group, x = dist.new_group(), torch.ones(3)
    time.sleep(0.5 * rank)
    dist.all_reduce(x, group=group, async_op=True)
    dist.destroy_process_group(group)
    assert x.tolist() == [2, 2, 2]


def test_destroying_a_group_finishes_its_work():
    run_ranks(2, destroyed_in_good_order, backend="shm", timeout=30)


def disagreements(rank, size):
    x, Op = torch.ones(6), dist.ReduceOp

    def check(usual, odd, difference):
        with pytest.raises(RuntimeError, match=f"rank 0 called {difference}"):
            (odd if rank == 2 else usual)()
        assert te.distributed.all_reduce(torch.ones(())) == size

    for odd, text in [
        (lambda: dist.all_reduce(x, Op.MAX), r"all_reduce\(6 x Float, max\)"),
        (lambda: dist.all_reduce(x.int()), r"all_reduce\(6 x Int, sum\)"),
        (lambda: dist.all_reduce(torch.ones(10**6)), r"all_reduce\(1000000 x Float, sum\)"),
        (lambda: dist.all_reduce(x[:0], async_op=True).wait(), r"all_reduce\(0 x Float, sum\)"),
        (lambda: te.distributed.reduce_scatter(x), r"reduce_scatter\(6 x Float, sum\)"),
        (lambda: te.distributed.all_gather(x), r"all_gather\(6 x Float\)"),
        (dist.barrier, r"barrier\(\)"),
        (lambda: dist.all_reduce(x.int(), Op.BOR), "all_reduce via Gloo"),
        (lambda: dist.all_to_all_single(x.clone(), x), r"all_to_all\(Float\)"),
        (lambda: dist.reduce(x, 0), "reduce via Gloo"),
    ]:
        check(
            lambda: dist.all_reduce(x),
            odd,
            rf"all_reduce\(6 x Float, sum\) and rank 2 called {text}",
        )
    check(lambda: dist.broadcast(x, 0), lambda: dist.broadcast(x, 1), ".*from rank 0.*from rank 1")
    for other in [
        te.distributed.reduce_scatter,
        functools.partial(te.distributed.all_reduce, op="mean"),
    ]:
        with pytest.raises(RuntimeError, match="to make the same call"):
            (other if rank == 2 else te.distributed.all_reduce)(torch.ones(300_000).long())
    work = dist.all_reduce(torch.ones(rank), async_op=True)
    dist.barrier()
    with pytest.raises(RuntimeError, match="to make the same call"):
        work.wait()
    assert work.get_future_result().wait() == WorkResult.COMM_ERROR.value
    work = dist.barrier(async_op=True)
    assert work.get_future_result().wait() == WorkResult.SUCCESS.value
    with pytest.raises(RuntimeError, match="rank 2 expected 4 bytes from rank 0, which sent 8"):
        dist.all_to_all_single(x.clone(), x, [1, 3, 2] if rank == 2 else None)
    assert torch.equal(x, torch.ones(6))


def test_ranks_that_disagree_all_get_an_error():
    run_ranks(3, disagreements, backend="shm", timeout=30)


def footprint(rank, size):
    (segment,) = segments()
    status = segment.stat()
    assert status.st_nlink == 0
    assert stat.S_IMODE(status.st_mode) == 0o600
    assert status.st_size <= status.st_blocks * 512 < 5 << 20, "small, and reserved"
    assert te.distributed.all_reduce(torch.ones(20 << 20, dtype=torch.int32)).eq(size).all()
    assert segment.stat().st_size == status.st_size

    group = dist.new_group()
    assert len(segments()) == 2
    dist.destroy_process_group(group)
    del group
    assert len(segments()) == 1
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def test_memory_is_small_private_and_leaves_nothing_behind():
    def files():
        return {name for name in os.listdir("/dev/shm") if not name.startswith("sem.")}

    before = files()
    assert exit_codes(4, footprint) == [-signal.SIGKILL] * 4
    assert files() <= before


def stranger(rank, size):
    (segment,) = segments()
    subprocess.run(["head", "-c0", segment], check=True)
    attempt = subprocess.run(["head", "-c0", segment], user=NOBODY, env={}, capture_output=True)
    assert b"Permission denied" in attempt.stderr


@needs_root
def test_another_user_cannot_open_the_memory():
    run_ranks(1, stranger, backend="shm")


def without_shared_memory(rank, size, obstacle):
    dist.barrier()
    if obstacle == "no room" and rank == 0:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    if obstacle == "out of reach" and rank == 2:
        os.setuid(NOBODY)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        group = dist.new_group()
    assert group._get_backend(torch.device("cpu")).name() == "gloo"
    assert te.distributed.all_gather(torch.tensor(rank), group).tolist() == [0, 1, 2]
    gathered = torch.empty(1, 2 * size)  # as SyncBatchNorm does, unless the backend is "gloo"
    group._allgather_base(gathered, torch.full([2], float(rank))).wait()
    assert gathered.tolist() == [[0, 0, 1, 1, 2, 2]]
    dist.barrier(group)
    dist.barrier()


@pytest.mark.parametrize("obstacle", ["no room", pytest.param("out of reach", marks=needs_root)])
def test_all_ranks_fall_back_to_gloo_together(obstacle):
    assert exit_codes(3, without_shared_memory, obstacle) == [0, 0, 0]
