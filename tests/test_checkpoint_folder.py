"""A checkpoint's folder under killed saves, full disks, and other savers and readers."""

import contextlib
import errno
import fcntl
import itertools
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn

import torch_ext as te
from tests.ranks import run_ranks
from torch_ext import _checkpoint, _checkpoint_files, _checkpoint_folder

TRACED_FILES = _checkpoint_files.__file__, _checkpoint_folder.__file__, shutil.__file__


def save(folder, version, features=2):
    """Every value is `version`, so that a mixture of two saves shows."""
    head = te.DistributedFCSoftmax(features, 4)
    for parameter in head.parameters():
        nn.init.constant_(parameter, version)
    te.save_checkpoint(folder, head, extra=version)


def load(folder, features=2):
    head = te.DistributedFCSoftmax(features, 4)
    version = te.load_checkpoint(folder, head)
    assert all(parameter.eq(version).all() for parameter in head.to_linear().parameters())
    return version


def assert_tidy(folder):
    assert sorted(path.name[:5] for path in folder.iterdir()) == ["data-", "index"]


def interrupted(action, interruption, visited, files=TRACED_FILES):
    """Runs `action`, and `interruption(line)` at the first of its lines that is not `visited`."""

    def trace(frame, event, _):
        if frame.f_code.co_filename not in files:
            return None
        line = f"{frame.f_code.co_name}:{frame.f_lineno}"
        if line not in visited:
            visited.add(line)
            sys.settrace(None)
            interruption(line)
        return trace

    sys.settrace(trace)
    try:
        return action()
    finally:
        sys.settrace(None)


def die_while_saving(_, folder):
    """Each child gets one line further through the code that writes, and is killed there."""
    torch.set_num_threads(1)
    outcomes, visited, status = [], set(), None
    while status != 0:
        save(folder, 1)
        assert_tidy(folder)
        report, reporter = os.pipe()
        if (child := os.fork()) == 0:

            def die(line, reporter=reporter):
                os.write(reporter, line.encode())
                os.kill(os.getpid(), signal.SIGKILL)

            interrupted(lambda: save(folder, 2), die, visited)
            os._exit(0)
        os.close(reporter)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        visited.add(os.read(report, 200).decode())
        os.close(report)
        outcomes.append(load(folder))
    assert outcomes.count(1) > 20
    assert outcomes.count(2) > 10


def test_a_killed_save_leaves_a_whole_checkpoint_and_the_next_tidies_up(tmp_path):
    mp.start_processes(die_while_saving, (tmp_path,), start_method="forkserver")


@pytest.mark.parametrize("has_locks", [True, False])
@pytest.mark.parametrize("action", [lambda folder: save(folder, 2), load], ids=["save", "load"])
def test_another_save_and_load_at_every_line(tmp_path, monkeypatch, action, has_locks):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "this file system has no locks")

    def other_job(_):
        save(tmp_path, 3)
        assert load(tmp_path) == 3

    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", refuse)
    files = [_checkpoint_folder.__file__]
    visited, failures = set(), 0
    for attempt in itertools.count():
        save(tmp_path, 1)
        assert_tidy(tmp_path)
        if len(visited) < attempt:
            break
        try:
            interrupted(lambda: action(tmp_path), other_job, visited, files)
        except (OSError, ValueError):
            failures += 1
        assert load(tmp_path) in ({2, 3} if action is not load else {1, 3})
        if action is not load:
            assert_tidy(tmp_path)
    assert len(visited) > 10
    assert (failures == 0) == has_locks


def save_and_load_in_a_loop(job, folder):
    torch.set_num_threads(1)
    for round in range(25):
        save(folder, 100 * job + round)
        load(folder)


def test_jobs_that_save_and_load_at_once_all_succeed(tmp_path):
    mp.start_processes(save_and_load_in_a_loop, (tmp_path,), nprocs=3, start_method="forkserver")
    save(tmp_path, 1)
    assert_tidy(tmp_path)


def load_while_the_index_is_replaced(rank, size, folder):
    save(folder / "other", 2)
    save(folder, 1)
    if rank == 0:

        @contextlib.contextmanager
        def hold_then_replace(root):
            with _checkpoint_folder.held_index(root) as text:
                shutil.copytree(folder / "other", folder, dirs_exist_ok=True)
                dist.send(torch.zeros(1), 1)
                yield text

        _checkpoint.held_index = hold_then_replace
    else:
        dist.recv(torch.zeros(1), 0)  # so this rank starts only when the index is the other one
    assert load(folder) == 1


def test_all_ranks_load_the_same_save(tmp_path):
    run_ranks(2, load_while_the_index_is_replaced, tmp_path, timeout=30)


@pytest.fixture
def small_disk(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=10m", "tmpfs", tmp_path]
    if not shutil.which("mount") or subprocess.run(mount, check=False).returncode != 0:
        pytest.skip("needs the right to mount a file system")
    yield tmp_path
    subprocess.run(["umount", tmp_path], check=True)


def fill_the_disk(rank, size, disk):
    folder, features = disk / "checkpoint", 7 << 15  # 3.5 MiB

    def on_first_rank(step):
        dist.barrier()
        if rank == 0:
            step()
        dist.barrier()
        return shutil.disk_usage(disk).free

    save(folder, 1, features)
    free = on_first_rank(lambda: None)
    # The disk fills up at the first byte, among the chunks, and at the index.
    needed = (10 << 20) - free
    for room in 0, needed // 2, needed - 4096:
        on_first_rank(lambda room=room: (disk / "filler").write_bytes(bytes(free - room)))
        with pytest.raises(OSError, match=r"save_checkpoint: .*No space left") as raised:
            save(folder, 2, features)
        assert raised.value.errno == errno.ENOSPC
        assert on_first_rank((disk / "filler").unlink) == free
        assert_tidy(folder)
        assert load(folder, features) == 1

    # What a killed save has left takes the room that the next one needs.
    on_first_rank(lambda: shutil.copytree(next(folder.glob("data-*")), folder / f"data-{'0' * 32}"))
    save(folder, 3, features)
    assert load(folder, features) == 3
    assert_tidy(folder)


def test_a_full_disk_fails_only_the_save_that_meets_it(small_disk):
    run_ranks(2, fill_the_disk, small_disk, backend="shm")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    "text", ['{"mine": 1}', "[]", "a,b", '{"version": 1}', '{"version": 2, "crc32": 0}', None]
)
def test_somebody_elses_index_is_refused_untouched(tmp_path, text):
    (tmp_path / f"data-{'0' * 32}").mkdir()
    index = tmp_path / "index.json"
    index.mkdir() if text is None else index.write_text(text)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=r"index\.json is not the index of a checkpoint"):
        save(tmp_path, 1)
    assert contents(tmp_path) == before


def test_other_files_stay_and_a_truncated_index_is_replaced(tmp_path):
    for name in "notes.txt", f"data-{'0' * 32}/table.csv", "data-old/0.bin":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    for length in 200, 10, 0:
        save(tmp_path, length)
        assert load(tmp_path) == length
        assert len(contents(tmp_path)) == len(before) + 3
        os.truncate(tmp_path / "index.json", length)
    save(tmp_path, 1)
    assert contents(tmp_path).items() > before.items()
