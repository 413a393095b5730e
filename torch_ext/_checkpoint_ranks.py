"""Steps that all ranks take together, so that an error on one is an error on all.

torch.distributed's own object collectives need NumPy, which neither it nor torch_ext requires.
"""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from torch_ext import _groups

Result = TypeVar("Result")

# The classes that an error keeps on its way to the other ranks, most specific first.
_ERROR_KINDS = FileNotFoundError, FileExistsError, OSError, ValueError, TypeError


class _Failure(NamedTuple):
    kind: type[Exception]
    text: str
    errno: int | None


class Ranks:
    """The default group's ranks, or this process alone. `op` starts the errors' messages."""

    def __init__(self, op: str) -> None:
        self._op = op
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self._size = dist.get_world_size() if dist.is_initialized() else 1

    def on_all(self, step: Callable[[], Result]) -> list[Result]:
        """Every rank's result."""
        outcome, cause = _attempt(step)
        outcomes = _all_gather(outcome, self._size) if self._size > 1 else [outcome]
        return [self._result(outcome, rank, cause) for rank, outcome in enumerate(outcomes)]

    def on_first(self, step: Callable[[], Result]) -> Result:
        """Only rank 0 takes the step, and all get its result."""
        outcome, cause = _attempt(step) if self.rank == 0 else (None, None)
        return self._result(_broadcast(outcome) if self._size > 1 else outcome, 0, cause)

    def _result(self, outcome: Any, rank: int, cause: Exception | None) -> Any:
        if not isinstance(outcome, _Failure):
            return outcome
        error = outcome.kind(f"{self._op}: {outcome.text}" + (f" (on rank {rank})" if rank else ""))
        if isinstance(error, OSError):
            error.errno = outcome.errno
        raise error from cause


def as_bytes(tensor: Tensor) -> bytearray:
    """A row-major copy of a tensor that has elements."""
    data = bytearray(tensor.nbytes)
    torch.frombuffer(data, dtype=tensor.dtype).view(tensor.shape).copy_(tensor.detach())
    return data


def _attempt(step: Callable[[], object]) -> tuple[object, Exception | None]:
    try:
        return step(), None
    except Exception as error:
        kind = next((kind for kind in _ERROR_KINDS if isinstance(error, kind)), RuntimeError)
        return _Failure(kind, str(error), getattr(error, "errno", None)), error


def _pickled(value: object) -> tuple[Tensor, Tensor]:
    """The bytes, and their count."""
    data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8).to(
        _groups.device_for(_groups.default_group(), torch.device("cpu"))
    )
    return data, torch.tensor([len(data)], device=data.device)


def _all_gather(value: object, size: int) -> list[Any]:
    data, length = _pickled(value)
    lengths = length.new_empty(size, 1)
    dist.all_gather(list(lengths), length)
    rows = data.new_empty(size, int(lengths.max()))
    dist.all_gather(list(rows), torch.cat([data, data.new_zeros(rows.size(1) - len(data))]))
    return [pickle.loads(as_bytes(row)) for row in rows]  # which ignores the padding


def _broadcast(value: object) -> Any:
    data, length = _pickled(value)
    dist.broadcast(length, 0)
    if dist.get_rank() > 0:
        data = data.new_empty(int(length))
    dist.broadcast(data, 0)
    return pickle.loads(as_bytes(data))
