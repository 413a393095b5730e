"""A checkpoint's folder, which savers and readers in other processes may use at the same time.

    index.json       names the current data folder
    data-<id>/       a save's data files
    data-<id>.draft  the next index, while that save runs

A save makes its draft before its data folder, and takes effect by renaming the draft to the index.
So a data folder that has no draft, and that the index does not name after that, can never become
current, and anyone may remove it. That holds without locks.

Locks only spare what is in use, and nobody waits for one: a saver locks its draft, and a reader
rank 0's data file. The kernel releases them when a process is killed.
"""

import contextlib
import fcntl
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from torch_ext._checkpoint_index import DATA_FILE, DATA_FOLDER, INDEX, VERSION, starts_as_an_index


class Save:
    """One rank's side of a save. Rank 0 alone begins and commits it, and every rank ends it."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._draft: IO[bytes] | None = None

    def begin(self) -> str:
        """Returns the name of a new data folder, for the ranks to make and fill."""
        self._root.mkdir(parents=True, exist_ok=True)
        _sweep(self._root)  # what killed saves have left may be the room that this one needs
        while True:
            folder = f"data-{uuid.uuid4().hex}"
            path = self._root / f"{folder}.draft"
            self._draft = path.open("xb")
            if _try_lock(self._draft, fcntl.LOCK_EX) and path.exists():
                return folder
            self._draft.close()  # a sweep came before the lock

    def commit(self, folder: str, index: bytes) -> None:
        assert self._draft is not None
        self._draft.write(index)
        flush(self._draft)
        _flush_folder(self._root / folder)
        _flush_folder(self._root)
        _current_folders(self._root)  # refuses an index that somebody else has put here since
        try:
            os.replace(self._draft.name, self._root / INDEX)
        except FileNotFoundError:
            raise OSError(f"another process removed this save's files in {self._root}") from None
        _flush_folder(self._root)

    def end(self, succeeded: bool) -> None:
        """Removes what the save has replaced or, if it failed, what it has written."""
        if self._draft is not None:
            with contextlib.suppress(OSError):  # on a full disk it closes, but raises again
                self._draft.close()
        # After a failure rank 0 may be dead, or another rank may have been given another folder.
        if self._draft is not None or not succeeded:
            with contextlib.suppress(OSError):  # if not now, then by the next save
                _sweep(self._root)


@contextlib.contextmanager
def held_index(root: Path) -> Iterator[bytes]:
    """The text of the current index. Its data files stay until the block ends."""
    if not (root / INDEX).is_file():
        raise FileNotFoundError(f"there is no checkpoint in {root}: {INDEX} is missing")
    while True:
        text = (root / INDEX).read_bytes()
        with contextlib.ExitStack() as stack:
            named = re.search(DATA_FOLDER.encode(), text)
            if named and (file := root / named[0].decode() / "0.bin").is_file():
                with contextlib.suppress(FileNotFoundError):
                    _try_lock(stack.enter_context(file.open("rb")), fcntl.LOCK_SH)
            if (root / INDEX).read_bytes() == text:  # or a sweep may have come before the lock
                yield text
                return


def flush(stream: IO[bytes]) -> None:
    stream.flush()
    os.fsync(stream.fileno())


def _flush_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _try_lock(stream: IO[bytes], kind: int) -> bool:
    """False if somebody else's lock is in the way."""
    try:
        fcntl.flock(stream, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # the file system has no locks
        pass
    return True


@contextlib.contextmanager
def _claim(path: Path) -> Iterator[bool]:
    """Whether nobody uses this file. If so, nobody starts to until the block ends."""
    with contextlib.ExitStack() as stack:
        is_free = True
        with contextlib.suppress(FileNotFoundError):
            # NFS grants an exclusive lock only on a file that is open for writing.
            stream = stack.enter_context(path.open("r+b" if os.access(path, os.W_OK) else "rb"))
            is_free = _try_lock(stream, fcntl.LOCK_EX)
        yield is_free


def _current_folders(root: Path) -> set[str]:
    """The data folders that the index names, even if it is damaged."""
    path = root / INDEX
    if not os.path.lexists(path):
        return set()
    if path.is_file():
        with path.open("rb") as stream:
            if starts_as_an_index(head := stream.read(256)):
                names = set(re.findall(DATA_FOLDER.encode(), head + stream.read()))
                return {name.decode() for name in names}
    raise FileExistsError(
        f"{path} is not the index of a checkpoint of format {VERSION}, and would be overwritten. "
        "Save to another folder, or move that file"
    )


def _sweep(root: Path) -> None:
    """Removes the files of all saves that are neither current, running nor being read."""
    _current_folders(root)  # a folder that is somebody else's stays untouched
    names = {path.name.removesuffix(".draft") for path in root.iterdir()}
    ended = set()
    for name in filter(re.compile(DATA_FOLDER).fullmatch, names):
        draft = root / f"{name}.draft"
        with contextlib.suppress(OSError), _claim(draft) as is_free:
            if is_free:
                draft.unlink(missing_ok=True)
                ended.add(name)
    stale = ended - _current_folders(root)
    if stale:
        _flush_folder(root)  # or a power cut could bring back an index that names them
    for name in stale:
        with contextlib.suppress(OSError):
            _remove_unless_used(root / name)


def _remove_unless_used(folder: Path) -> None:
    # A killed save of release 0.2.0 leaves its draft in here, and NFS renames files that are open.
    ours = re.compile(rf"{DATA_FILE}|{re.escape(INDEX)}|\.nfs.*")
    if not all(ours.fullmatch(path.name) for path in folder.iterdir()):
        return
    with _claim(folder / "0.bin") as is_free:
        pass  # a reader that comes later finds that the index has changed
    if is_free:
        shutil.rmtree(folder, ignore_errors=True)
