"""Checkpoints that any number of ranks can load."""

import contextlib
import io
import os
import pickle
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from torch_ext import _checkpoint_index as index
from torch_ext._checkpoint_folder import Save, held_index
from torch_ext._checkpoint_ranks import Ranks, as_bytes
from torch_ext._checkpoint_state import Entries, Restoration, take_apart

if TYPE_CHECKING:
    from torch_ext._checkpoint_files import Reader

Optimizers = Optimizer | Sequence[Optimizer] | None

# The tensor of bytes that holds all entries that are no tensors, and `extra`.
OBJECTS = "objects"
# Among those, the checksum of the index's other tensors. It ties the index to the data, which
# would fit as well under another dtype of the same size. Release 0.2.0 did not write it.
INDEX_DIGEST = "index_crc32"


class PartialLoad(NamedTuple):
    """The saved `extra`, and the keys that were left out, each with its optimizer state."""

    extra: Any
    missing_keys: list[str]  # from the checkpoint
    unexpected_keys: list[str]  # by the model
    mismatched_keys: list[str]  # in shape, or for an optimizer's entries in kind


def save_checkpoint(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers = None, extra: Any = None
) -> None:
    """Saves every shard of `model`, and of its optimizers' state. All ranks call it together.

    A checkpoint that is already there stays whole until the new one is, and a save that fails
    leaves nothing behind. Other jobs may save to the folder, or load from it, at the same time.

    Args:
        path: A folder that all ranks share.
        model: Any module. Of what is not sharded, the lowest rank's copy is saved.
        optimizer: One optimizer or a list of them.
        extra: Anything that `torch.load(weights_only=True)` accepts. Rank 0's is saved.
    """
    from torch_ext._checkpoint_files import ChunkId, Writer, join_entries  # a slow import

    root, ranks = Path(path), Ranks("save_checkpoint")
    save, entries, writer = Save(root), Entries(), Writer({})

    def describe() -> tuple[bytes, dict[str, str], list[ChunkId]]:
        nonlocal entries, writer
        entries = take_apart(model, _as_list(optimizer))
        writer = Writer(entries.tensors)
        if ranks.rank == 0:
            entries.objects["extra"] = extra
        encoded = _encode(entries.objects)
        _decode(encoded)  # or a mistake would show only when the checkpoint is needed
        return encoded if ranks.rank > 0 else b"", entries.common, writer.chunk_ids()

    def write() -> index.Tensors:
        for of_rank in common:
            for name, value in of_rank.items():
                if entries.common.get(name, value) != value:
                    raise ValueError(f"{name} differs between ranks, so it cannot be resharded")
        held_by_lower_ranks = set().union(*chunk_ids[: ranks.rank])
        return writer.write(root, f"{folder}/{ranks.rank}.bin", held_by_lower_ranks)

    def commit() -> None:
        tensors = join_entries(written)
        objects: dict[str, Any] = {}
        for encoded in reversed(encoded_objects[1:]):
            objects |= _decode(encoded)
        objects |= entries.objects | {INDEX_DIGEST: index.digest(tensors)}
        data = torch.frombuffer(bytearray(_encode(objects)), dtype=torch.uint8)
        tensors |= Writer({OBJECTS: data}).write(root, f"{folder}/0.bin", set())
        index.check_tensors(tensors)
        index.check_files(tensors, root, ". All ranks must save to one shared folder")
        save.commit(folder, index.dump(tensors))

    encoded_objects, common, chunk_ids = zip(*ranks.on_all(describe), strict=True)
    succeeded = False
    try:
        folder = ranks.on_first(save.begin)
        written = ranks.on_all(write)
        ranks.on_first(commit)
        succeeded = True
    finally:
        save.end(succeeded)


def load_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    strict: bool = True,
) -> Any:
    """Loads what `save_checkpoint` wrote, and returns its `extra`. All ranks call it together.

    The number of ranks, and DDP or torch.compile wrappers, may differ from the saving job's. If any
    rank fails, all raise and nothing has changed. No code from the checkpoint is run.

    With `strict=False` it loads the entries that match in name and shape, and leaves the rest of
    the model and its optimizer state as they are. It then returns the named tuple
    `(extra, missing_keys, unexpected_keys, mismatched_keys)`.
    """
    from torch_ext._checkpoint_files import Reader  # a slow import

    root, ranks = Path(path), Ranks("load_checkpoint")
    restoration: Restoration | None = None
    objects: dict[str, Any] = {}

    def read() -> tuple[set[str], ...]:
        nonlocal restoration, objects
        optimizers = _as_list(optimizer)
        reader = Reader(root, index.parse(index_text, root))
        objects = _read_objects(reader)
        restoration = Restoration(model, optimizers, reader.layouts, objects, strict)
        reader.fill(restoration.tensors)
        wanted = ("model/", "optimizer") if optimizers else "model/"
        names = [*reader.layouts, *objects]
        saved = {name for name in names if name.startswith(wanted)}
        return saved, restoration.used, restoration.missing, restoration.mismatched

    with contextlib.ExitStack() as stack:
        # All ranks get rank 0's index, as another job may replace it at any moment.
        index_text = ranks.on_first(lambda: stack.enter_context(held_index(root)))
        by_rank = zip(*ranks.on_all(read), strict=True)
    saved, used, missing, mismatched = (set().union(*names) for names in by_rank)
    left = sorted(saved - used)
    shares_a_name = any(name.startswith("model/") for name in saved & used)
    if left and (strict or not shares_a_name):
        raise ValueError(
            f"load_checkpoint: the checkpoint has {len(left)} entries that have no place here, "
            f"such as {', '.join(left[:3])}"
        )
    assert restoration is not None
    restoration.apply()
    if strict:
        return objects["extra"]
    left_out = {*missing, *left, *mismatched}
    return PartialLoad(
        objects["extra"], *(_keys(names, left_out) for names in (missing, left, mismatched))
    )


def _keys(names: Iterable[str], left_out: set[str]) -> list[str]:
    """Model entries go by their keys in a state dict, and stand for their optimizer state too."""
    keys = set()
    for name in names:
        owner, key = name.split("/")[:2]
        if owner == "model":
            keys.add(name.removeprefix("model/"))
        elif f"model/{key}" not in left_out:
            keys.add(f"{owner}/{key}")
    return sorted(keys)


def _as_list(optimizer: Optimizers) -> list[Optimizer]:
    if optimizer is None:
        return []
    is_list = isinstance(optimizer, Iterable) and not isinstance(optimizer, (Optimizer, Mapping))
    optimizers: list[Any] = list(optimizer) if is_list else [optimizer]  # type: ignore[arg-type]
    for member in optimizers:
        if not isinstance(member, Optimizer):
            raise TypeError(
                "expected optimizer to be a torch.optim.Optimizer or a list of them, but got "
                f"{type(member).__name__}. Other state goes into extra: save with "
                'extra={"scheduler": scheduler.state_dict()}, and restore it from what '
                "load_checkpoint returns"
            )
    return optimizers


def _read_objects(reader: "Reader") -> dict[str, Any]:
    damaged = f"{reader.root / index.INDEX} is damaged"
    layout = reader.layouts.get(OBJECTS)
    if layout is None or layout.dtype != torch.uint8 or layout.dim() != 1 or len(layout) == 0:
        raise ValueError(f"{damaged}: it has no bytes named {OBJECTS}")
    encoded = torch.empty_like(layout, device="cpu")
    reader.fill({OBJECTS: encoded})
    try:
        objects = _decode(bytes(as_bytes(encoded)))
    except (RuntimeError, OSError, EOFError) as error:
        raise ValueError(f"{damaged}: {OBJECTS} cannot be read ({error})") from error
    if not isinstance(objects, dict) or "extra" not in objects:
        raise ValueError(f"{damaged}: {OBJECTS} holds something else")
    digest = index.digest(
        {name: entry for name, entry in reader.tensors.items() if name != OBJECTS}
    )
    if objects.pop(INDEX_DIGEST, digest) != digest:
        raise ValueError(f"{damaged}: it is not the index that was saved with the data")
    return objects


def _encode(objects: dict[str, Any]) -> bytes:
    stream = io.BytesIO()
    torch.save(objects, stream)
    return stream.getvalue()


def _decode(encoded: bytes) -> dict[str, Any]:
    stream = io.BytesIO(encoded)
    try:
        return torch.load(stream, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        stream.seek(0)
        unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(stream)
        raise ValueError(
            "expected extra and all other state to be tensors and plain Python data, which load "
            f"without running code, but found {', '.join(unsafe) or 'something else'}"
        ) from error
