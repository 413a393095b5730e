"""Lets ranks find out, through the job's Store, whether all of them have come to a point.

A collective would not do: one that the others never join blocks until the group's timeout, and
leaves the group unusable.
"""

import time
import zlib
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from torch_ext import _groups

PATIENCE = timedelta(seconds=50)

_meetings: WeakKeyDictionary[dist.ProcessGroup, Counter[str]] = WeakKeyDictionary()


def job_store() -> Any:
    return _groups.default_group().get_group_store()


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
    store = job_store()
    counts = _meetings.setdefault(world, Counter())
    place = f"torch_ext/{purpose}/{zlib.crc32(str(ranks).encode())}"
    prefix = f"{place}/{counts[place]}"
    verdict_key, left_key = f"{prefix}/verdict", f"{prefix}/left"
    if rank != first:
        store.set(f"{prefix}/{rank}", note)
        patience = store.timeout if waits_for_first else PATIENCE
        if not comes_true(lambda: store.check([verdict_key]), patience):
            store.delete_key(f"{prefix}/{rank}")
            return None
        verdict = store.get(verdict_key).decode()
        store.add(left_key, 1)
    else:
        keys = [f"{prefix}/{other}" for other in ranks if other != first]
        if not comes_true(lambda: store.check(keys), PATIENCE):
            return None
        verdict = judge([note, *(store.get(key).decode() for key in keys)])
        store.set(verdict_key, verdict)
        # This rank may host the Store, so it is the last to leave.
        comes_true(lambda: store.add(left_key, 0) == len(keys), PATIENCE)
        for key in *keys, verdict_key, left_key:
            store.delete_key(key)
    counts[place] += 1
    return verdict


def comes_true(condition: Callable[[], bool], patience: timedelta) -> bool:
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
