"""Checkpoints that any number of ranks can load."""

import io
import os
import pickle
import uuid
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from torch_ext._checkpoint_state import Entries, Restoration, take_apart

Optimizers = Optimizer | Sequence[Optimizer] | None
Result = TypeVar("Result")

# The tensor of bytes that holds all entries that are no tensors, and `extra`.
OBJECTS = "objects"


def save_checkpoint(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers = None, extra: Any = None
) -> None:
    """Saves every shard of `model`, and of its optimizers' state. All ranks call it together.

    A checkpoint that is already there stays whole until the new one is.

    Args:
        path: A folder that all ranks share.
        model: Any module. Of what is not sharded, the lowest rank's copy is saved.
        optimizer: One optimizer or a list of them.
        extra: Anything that `torch.load(weights_only=True)` accepts. Rank 0's is saved.
    """
    import torch.distributed.checkpoint as dcp

    from torch_ext._checkpoint_files import Writer

    rank = dist.get_rank() if dist.is_initialized() else 0
    entries = Entries()

    def describe() -> tuple[Tensor, dict[str, str], str]:
        nonlocal entries
        entries = take_apart(model, _as_list(optimizer))
        if rank == 0:
            entries.objects["extra"] = extra
        return _encode(entries.objects), entries.common, uuid.uuid4().hex

    def merge() -> None:
        objects: dict[str, Any] = {}
        for encoded, common, _ in reversed(described):
            for name, value in common.items():
                if entries.common.get(name, value) != value:
                    raise ValueError(f"{name} differs between ranks, so it cannot be resharded")
            if rank == 0:
                objects |= _decode(encoded)
        if rank == 0:
            entries.tensors[OBJECTS] = _encode(objects)

    described = _on_all_ranks("save_checkpoint", describe)
    _on_all_ranks("save_checkpoint", merge)
    writer = Writer(Path(path), save_id=described[0][2], rank=rank)
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False, dedup_save_to_lowest_rank=True)
    _on_all_ranks(
        "save_checkpoint",
        lambda: _call(dcp.save, entries.tensors, storage_writer=writer, planner=planner),
    )


def load_checkpoint(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers = None
) -> Any:
    """Loads what `save_checkpoint` wrote, and returns its `extra`. All ranks call it together.

    The number of ranks, and DDP or torch.compile wrappers, may differ from the saving job's. If any
    rank fails, all raise and nothing has changed. No code from the checkpoint is run.
    """
    import torch.distributed.checkpoint as dcp

    from torch_ext._checkpoint_files import INDEX, Reader

    optimizers = _as_list(optimizer)
    restoration: Restoration | None = None
    objects: dict[str, Any] = {}

    def read() -> tuple[set[str], set[str]]:
        nonlocal restoration, objects
        if not (Path(path) / INDEX).is_file():
            raise FileNotFoundError(f"there is no checkpoint in {path}: {INDEX} is missing")
        reader = Reader(Path(path))

        def fill(tensors: dict[str, Tensor]) -> None:
            planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)
            _call(dcp.load, tensors, storage_reader=reader, planner=planner, no_dist=True)

        layouts = {name: reader.layout(name) for name in reader.tensors}
        encoded = torch.empty_like(layouts[OBJECTS], device="cpu")
        fill({OBJECTS: encoded})
        objects = _decode(encoded)
        restoration = Restoration(model, optimizers, layouts, objects)
        fill(restoration.tensors)
        wanted = ("model/", "optimizer") if optimizers else "model/"
        return {name for name in [*layouts, *objects] if name.startswith(wanted)}, restoration.used

    saved, used = zip(*_on_all_ranks("load_checkpoint", read), strict=True)
    if left := sorted(saved[0].difference(*used)):
        raise ValueError(
            f"load_checkpoint: the checkpoint has {len(left)} entries that have no place here, "
            f"such as {', '.join(left[:3])}"
        )
    assert restoration is not None
    restoration.apply()
    return objects["extra"]


def _as_list(optimizer: Optimizers) -> list[Optimizer]:
    return [optimizer] if isinstance(optimizer, Optimizer) else list(optimizer or [])


def _encode(objects: dict[str, Any]) -> Tensor:
    stream = io.BytesIO()
    torch.save(objects, stream)
    encoded = torch.frombuffer(bytearray(stream.getvalue()), dtype=torch.uint8)
    _decode(encoded)  # or the mistake would show only when the checkpoint is needed
    return encoded


def _decode(encoded: Tensor) -> dict[str, Any]:
    stream = io.BytesIO(encoded.numpy().data)
    try:
        return torch.load(stream, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        stream.seek(0)
        unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(stream)
        raise ValueError(
            "expected extra and all other state to be tensors and plain Python data, which load "
            f"without running code, but found {', '.join(unsafe) or 'something else'}"
        ) from error


def _call(function: Callable[..., object], *args: Any, **kwargs: Any) -> None:
    """Calls into torch.distributed.checkpoint, and raises the first error that it has wrapped."""
    from torch.distributed.checkpoint import CheckpointException

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            function(*args, **kwargs)
    except CheckpointException as wrapper:
        raise wrapper.failures[min(wrapper.failures)][0] from None


def _on_all_ranks(op: str, function: Callable[[], Result]) -> list[Result]:
    """Every rank's result. If `function` raises on one rank, this raises on all."""
    result = cause = failure = None
    try:
        result = function()
    except Exception as error:
        cause = error
        kinds = FileNotFoundError, OSError, ValueError
        failure = (
            next((kind for kind in kinds if isinstance(error, kind)), RuntimeError),
            str(error),
        )
    outcomes: list[Any] = [(result, failure)]
    if dist.is_initialized():
        outcomes *= dist.get_world_size()
        dist.all_gather_object(outcomes, (result, failure))
    for rank, (_, failure) in enumerate(outcomes):
        if failure is not None:
            kind, text = failure
            raise kind(f"{op}: {text}" + (f" (on rank {rank})" if rank else "")) from cause
    return [result for result, _ in outcomes]
