"""Lets ranks find out, through the job's Store, whether all of them have come to save.

A collective would not do: one that the others never join blocks until the group's timeout, and
leaves the group unusable.
"""

import os
import socket
import sys
from collections import Counter
from datetime import timedelta
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from torch_ext import _groups

PATIENCE = timedelta(seconds=50)

HOW_TO_SAVE = (
    "Call te.full_state_dict(model, optimizer) on all ranks, and save what rank 0 gets; or call "
    "te.save_checkpoint on all ranks. With Lightning use torch_ext.lightning.ShardedHeadStrategy, "
    "and with Accelerate torch_ext.accelerate.prepare"
)

_meetings: WeakKeyDictionary[dist.ProcessGroup, Counter[str]] = WeakKeyDictionary()


def meet(purpose: str, ranks: list[int], note: str, patient: bool = False) -> list[str] | None:
    """The note of each of `ranks`, or None if one has not come in time.

    A `patient` rank waits for as long as the Store allows.
    """
    world, rank = _groups.default_group(), dist.get_rank()
    store, counts = world.get_group_store(), _meetings.setdefault(world, Counter())
    place = f"torch_ext/{purpose}/{ranks}"
    prefix = f"{place}/{counts[place]}"
    arrivals = [f"{prefix}/came/{member}" for member in ranks]
    store.set(f"{prefix}/came/{rank}", note)
    try:
        store.wait(arrivals) if patient else store.wait(arrivals, PATIENCE)
    except RuntimeError:
        store.delete_key(f"{prefix}/came/{rank}")
        return None
    counts[place] += 1
    notes = [store.get(key).decode() for key in arrivals]
    store.set(f"{prefix}/left/{rank}", "")
    if rank == min(ranks):  # it may host the Store, so it is the last to leave
        departures = [f"{prefix}/left/{member}" for member in ranks]
        store.wait(departures)
        for key in arrivals + departures:
            store.delete_key(key)
    return notes


def meet_to_save(ranks: list[int]) -> None:
    """Raises unless all of `ranks` are pickling their shards, each into a file of its own."""
    if not dist.is_initialized():
        raise RuntimeError(
            "DistributedFCSoftmax: this rank holds only some of the classes, and the process "
            f"group is gone. Save before destroy_process_group. {HOW_TO_SAVE}"
        )
    files = meet("save", ranks, _file_being_saved())
    if files is None:
        raise RuntimeError(
            f"DistributedFCSoftmax: rank {dist.get_rank()} is saving its share of the classes, but "
            f"within {PATIENCE.seconds} s not all of the ranks {ranks} saved theirs. {HOW_TO_SAVE}"
        )
    if shared := [file for file in files if file and files.count(file) > 1]:
        raise RuntimeError(
            "DistributedFCSoftmax: ranks that hold different classes are overwriting one another "
            f"in {shared[0]}. Give each rank a file of its own. Or: {HOW_TO_SAVE}"
        )


def _file_being_saved() -> str:
    """The host and path that a torch.save further up the stack writes to, if there is one."""
    frame = sys._getframe()
    while frame.f_code is not torch.serialization.save.__code__:
        if frame.f_back is None:
            return ""
        frame = frame.f_back
    file = frame.f_locals["f"]
    path = file if isinstance(file, (str, os.PathLike)) else getattr(file, "name", None)
    if not isinstance(path, (str, os.PathLike)) or not os.path.isfile(path):
        return ""
    return f"{socket.gethostname()}:{os.path.realpath(path)}"
