"""Lets ranks find out, through the job's Store, whether all of them have come to save.

A collective would not do: one that the others never join blocks until the group's timeout, and
leaves the group unusable.
"""

import os
import socket
import sys
import threading
import time
import zlib
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from torch_ext import _groups

PATIENCE = timedelta(seconds=50)

HOW_TO_SAVE = (
    "Call te.full_state_dict(model, optimizer) on all ranks, and save what rank 0 gets; or call "
    "te.save_checkpoint on all ranks. With Lightning's Trainer use torch_ext.lightning."
    "ShardedHeadStrategy, and with Accelerate torch_ext.accelerate.prepare"
)

_meetings: WeakKeyDictionary[dist.ProcessGroup, Counter[str]] = WeakKeyDictionary()
_rescue = threading.local()


def meet(
    purpose: str,
    ranks: list[int],
    note: str = "",
    judge: Callable[[list[str]], str] = lambda notes: "",
    waits_for_first: bool = False,
) -> str | None:
    """What `judge` says of the ranks' notes, or None if a rank has not come in time.

    The lowest rank is the judge. With `waits_for_first`, the others give it the Store's timeout.
    """
    world, rank, first = _groups.default_group(), dist.get_rank(), min(ranks)
    store: Any = world.get_group_store()
    counts = _meetings.setdefault(world, Counter())
    place = f"torch_ext/{purpose}/{zlib.crc32(str(ranks).encode())}"
    prefix = f"{place}/{counts[place]}"
    verdict_key, left_key = f"{prefix}/verdict", f"{prefix}/left"
    if rank != first:
        store.set(f"{prefix}/{rank}", note)
        patience = store.timeout if waits_for_first else PATIENCE
        if not _comes_true(lambda: store.check([verdict_key]), patience):
            store.delete_key(f"{prefix}/{rank}")
            return None
        verdict = store.get(verdict_key).decode()
        store.add(left_key, 1)
    else:
        keys = [f"{prefix}/{other}" for other in ranks if other != first]
        if not _comes_true(lambda: store.check(keys), PATIENCE):
            return None
        verdict = judge([note, *(store.get(key).decode() for key in keys)])
        store.set(verdict_key, verdict)
        # This rank may host the Store, so it is the last to leave.
        _comes_true(lambda: store.add(left_key, 0) == len(keys), PATIENCE)
        for key in *keys, verdict_key, left_key:
            store.delete_key(key)
    counts[place] += 1
    return verdict


def _comes_true(condition: Callable[[], bool], patience: timedelta) -> bool:
    """Polls, because Store.wait would block the process's other threads from the Store."""
    start = time.monotonic()
    while not condition():
        waited = time.monotonic() - start
        if waited > patience.total_seconds():
            return False
        time.sleep(min(0.001 + waited / 10, 0.2))
    return True


def meet_to_gather(ranks: list[int], note: str = "", judge: Any = lambda notes: "") -> None:
    """Raises unless all of `ranks` have come, and `judge` has nothing against their notes."""
    # The first rank may be busy with an earlier file.
    complaint = meet("gather", ranks, note, judge, waits_for_first=True)
    if complaint is None:
        complaint = (
            f"not all ranks came within {PATIENCE.seconds} s to gather their classes. Call "
            "te.full_state_dict, or the framework's save, on all ranks: not under `if rank == 0`"
        )
    if complaint:
        raise RuntimeError(f"DistributedFCSoftmax: {complaint}")


def meet_to_save(ranks: Callable[[], list[int]]) -> None:
    """Raises unless all of `ranks()` are pickling their shards, each into a file of its own."""
    if getattr(_rescue, "is_running", False):
        return
    value, path = _what_is_being_saved()
    if not dist.is_initialized():
        complaint = "the process group is gone. Save before destroy_process_group"
    else:
        file = f"{socket.gethostname()}:{path}" if path else ""
        shared = meet("save", ranks(), file, _shared_file)
        if shared:
            raise RuntimeError(
                "DistributedFCSoftmax: ranks that hold different classes are overwriting one "
                f"another in {shared}. Give each rank a file of its own. Or: {HOW_TO_SAVE}"
            )
        if shared is not None:
            return
        complaint = f"within {PATIENCE.seconds} s not all other ranks saved theirs"
    if path:
        _finish_saving(value, path)
    raise RuntimeError(
        f"DistributedFCSoftmax: this rank is saving its share of the classes, but {complaint}. "
        + HOW_TO_SAVE
    )


def _shared_file(files: list[str]) -> str:
    return next((file for file, count in Counter(files).items() if file and count > 1), "")


def _what_is_being_saved() -> tuple[Any, str]:
    """The value and the path of a torch.save further up the stack, if there is one."""
    frame = sys._getframe()
    while frame.f_code is not torch.serialization.save.__code__:
        if frame.f_back is None:
            return None, ""
        frame = frame.f_back
    file = frame.f_locals["f"]
    path = file if isinstance(file, (str, os.PathLike)) else getattr(file, "name", None)
    if not isinstance(path, (str, os.PathLike)) or not os.path.isfile(path):
        return None, ""
    return frame.f_locals["obj"], os.path.realpath(path)


def _finish_saving(value: Any, path: str) -> None:
    """torch.save has already emptied the file, which may have been their last copy."""
    _rescue.is_running = True
    try:
        torch.save(value, draft := f"{path}.{os.getpid()}")
        os.replace(draft, path)
    finally:
        _rescue.is_running = False
