"""Refuses a save of one rank's shard, unless each other rank saves its own."""

import contextlib
import os
import socket
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist

from torch_ext import _compat
from torch_ext._shards import meeting
from torch_ext._shards.meeting import comes_true, job_store, meet

HOW_TO_SAVE = (
    "Call te.full_state_dict(model, optimizer) on all ranks, and save what rank 0 gets; or call "
    "te.save_checkpoint on all ranks. With Lightning's Trainer use torch_ext.lightning."
    "ShardedHeadStrategy, and with Accelerate torch_ext.accelerate.prepare"
)
_GROUP_IS_GONE = "the process group is gone. Save before destroy_process_group"

_rescue = threading.local()


@dataclass
class _Tally:
    """This rank's saves since backward. One of another rank's vouches for only one of them."""

    possible_shards: int = 0
    matched_shards: Counter[int] = field(default_factory=Counter)  # by the other rank
    expires: float = 0


_tally = _Tally()


class Saving(NamedTuple):
    """A save that is under way."""

    value: Any  # what torch.save is writing to `path`, if it is
    path: str
    is_alone_a_loss: bool = True


def meet_to_save(ranks: Callable[[], list[int]]) -> None:
    """Raises unless all of `ranks()` are pickling their shards, each into a file of its own."""
    if getattr(_rescue, "is_running", False):
        return
    saving = current_saving()
    if not dist.is_initialized():
        _refuse(saving, _GROUP_IS_GONE)
    shared = meet("save", ranks(), _file(saving), _shared_file)
    if shared is None:
        _refuse(saving, _not_all_saved())
    _refuse_shared(shared)
    note_saving(saving)
    _tally.matched_shards.update(ranks())


def note_saving(saving: Saving) -> None:
    """Tells `wait_for_savers` that this rank is saving what may be its shard."""
    if dist.is_initialized() and not getattr(_rescue, "is_running", False):
        _tally.possible_shards += 1
        note = f"{_tally.possible_shards} {_file(saving)}"
        with contextlib.suppress(dist.DistError):  # the Store's host may have left
            job_store().set(_saver_key(dist.get_rank()), note)
        # Ranks that save in the background go on training before the others have looked.
        in_background = threading.current_thread() is not threading.main_thread()
        _tally.expires = time.monotonic() + in_background * meeting.PATIENCE.total_seconds()


def forget_saving() -> None:
    """Called after backward, by when the other ranks are done with their saves."""
    _tally.matched_shards.clear()
    if _tally.possible_shards and time.monotonic() >= _tally.expires:
        _tally.possible_shards = 0
        if dist.is_initialized():
            job_store().delete_key(_saver_key(dist.get_rank()))


def wait_for_savers(ranks: Callable[[], list[int]], saving: Saving) -> None:
    """As `meet_to_save`, where the other ranks may not know that they are saving shards."""
    if getattr(_rescue, "is_running", False):
        return
    if not dist.is_initialized():
        _refuse(saving, _GROUP_IS_GONE)
    store, others = job_store(), [rank for rank in ranks() if rank != dist.get_rank()]
    files: dict[int, str] = {}

    def has_saved_one_more(rank: int) -> bool:
        # Unlike get, this does not wait for a key that is missing.
        count, files[rank] = store.compare_set(_saver_key(rank), "0 ", "0 ").decode().split(" ", 1)
        return int(count) > _tally.matched_shards[rank]

    with contextlib.suppress(dist.DistError):
        if not comes_true(lambda: all(map(has_saved_one_more, others)), meeting.PATIENCE):
            _refuse(saving, _not_all_saved())
        _tally.matched_shards.update(others)
        _refuse_shared(_file(saving) if _file(saving) in files.values() else "")


def _saver_key(rank: int) -> str:
    return f"torch_ext/saver/{rank}"


def _file(saving: Saving) -> str:
    return f"{socket.gethostname()}:{saving.path}" if saving.path else ""


def _shared_file(files: list[str]) -> str:
    return next((file for file, count in Counter(files).items() if file and count > 1), "")


def _refuse_shared(file: str) -> None:
    if file:
        raise RuntimeError(
            "DistributedFCSoftmax: ranks that hold different classes are overwriting one "
            f"another in {file}. Give each rank a file of its own. Or: {HOW_TO_SAVE}"
        )


def _not_all_saved() -> str:
    return f"within {meeting.PATIENCE.seconds} s not all other ranks saved theirs"


def _refuse(saving: Saving, complaint: str) -> NoReturn:
    if saving.path and saving.value is not None:
        _finish_saving(saving.value, saving.path)
    raise RuntimeError(
        f"DistributedFCSoftmax: this rank is saving its share of the classes, but {complaint}. "
        + HOW_TO_SAVE
    )


def current_saving() -> Saving:
    """That of a torch.save further up the stack, if there is one."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    save = next((each for each in frames if each.f_code is torch.serialization.save.__code__), None)
    if save is None:
        return Saving(None, "")
    callers = list(frames)
    if (request := _compat.dcp_request(callers)) is not None:
        folder, is_accounted_for = request
        return Saving(None, folder, is_alone_a_loss=not is_accounted_for)
    # What PyTorch pickles by itself goes to other ranks or into caches.
    modules = (each.f_globals.get("__name__", "") for each in callers)
    caller = next((name for name in modules if name != torch.storage.__name__), "")
    return Saving(
        save.f_locals["obj"], path_of(save.f_locals["f"]), not caller.startswith("torch.")
    )


def path_of(file: Any) -> str:
    path = file if isinstance(file, (str, os.PathLike)) else getattr(file, "name", None)
    if isinstance(path, (str, os.PathLike)) and os.path.isfile(path):
        return os.path.realpath(path)
    return ""


def _finish_saving(value: Any, path: str) -> None:
    """torch.save has already emptied the file, which may have been their last copy."""
    _rescue.is_running = True
    try:
        torch.save(value, draft := f"{path}.{os.getpid()}")
        os.replace(draft, path)
    finally:
        _rescue.is_running = False
