"""Finds bare copies of a shard, such as `weight.detach().cpu()`, in what a rank saves.

They carry no mark, so their size and values have to tell. A subclass that they would inherit
would change the type of tensors that users compare, compile and make Parameters of.
"""

import contextlib
import functools
import importlib
import itertools
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage, nn

from torch_ext import _compat, _groups
from torch_ext._agreement import Layout, holder_count
from torch_ext._shards.mark import Mark
from torch_ext._shards.saving import Saving, current_saving, note_saving, path_of, wait_for_savers

_DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int8, torch.uint8
_NUMPY_SUFFIXES = {"save": ".npy", "savez": ".npz", "savez_compressed": ".npz", "savetxt": ""}
_PROBES = 128  # rows, and columns
# A moving average or an earlier copy has both. Unrelated values would not, in 10^11 tries.
_LEAST_CORRELATION, _LEAST_T_VALUE, _LEAST_FREEDOM = 0.25, 10, 30


class _Place(NamedTuple):
    """A weak reference to a Parameter itself would keep `swap_tensors` from working."""

    storage: weakref.ref[UntypedStorage]
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]


@dataclass
class _Weight:
    layout: Layout
    place: _Place
    trained_probes: Tensor | None = None  # as of the last backward

    def probes(self) -> Tensor | None:
        storage = self.place.storage()
        if storage is None or not storage.nbytes():
            return self.trained_probes
        return _probes(storage, *self.place[1:])


_weights: WeakKeyDictionary[Mark, _Weight] = WeakKeyDictionary()
# Those of the trained heads that went last. Their copies may yet be saved.
_departed: deque[_Weight] = deque(maxlen=16)
# Rank 0's shard of a head that has grown can equal the whole of an earlier one.
_whole_shapes: set[tuple[int, ...]] = set()


def remember(weight: Tensor, mark: Mark, is_training: bool = False) -> None:
    own = _compat.local_part(weight)
    if type(own) not in (Tensor, nn.Parameter) or own.is_meta:
        return
    storage = weakref.ref(own.untyped_storage())
    place = _Place(storage, own.dtype, int(own.storage_offset()), own.shape, own.stride())
    known = _weights.get(mark)
    if known is None or known.place.shape != place.shape:
        known = _weights[mark] = _Weight(mark.layout, place)
    known.layout, known.place = mark.layout, place
    _whole_shapes.add((mark.layout.classes, mark.features))
    if is_training:
        if known.trained_probes is None:
            weakref.finalize(mark, _departed.append, known)
        known.trained_probes = _sample(own.detach()).clone()


@functools.cache
def watch_all_savers() -> None:
    """Called once a process has a sharded head."""
    tagger = functools.partial(_on_pickled_storage, os.getpid())
    torch.serialization.register_package(-7, tagger, lambda storage, tag: None)
    # These write their files without asking the taggers.
    torch.export.save = _checking(torch.export.save, "ep", lambda ep: ep.state_dict.values())
    if script_module := getattr(torch.jit, "RecursiveScriptModule", None):
        for name in "save", "save_to_buffer":
            method = _checking(getattr(script_module, name), "self", script_module.parameters)
            setattr(script_module, name, method)
    for module, name in itertools.product(["torch", "numpy"], ["serialize", "serialize_file"]):
        with contextlib.suppress(ImportError, AttributeError):
            # Programs import save and save_file by name, so only what those call can be replaced.
            safetensors = importlib.import_module(f"safetensors.{module}")
            setattr(safetensors, name, _checking_callers_tensors(getattr(safetensors, name)))
    if numpy := sys.modules.get("numpy"):
        for name, suffix in _NUMPY_SUFFIXES.items():
            setattr(numpy, name, _checking_arrays(getattr(numpy, name), suffix))


def _checking(save: Any, name: str, tensors_of: Callable[[Any], Iterable[Tensor]]) -> Any:
    """`save` takes the program, as the argument `name`, and then any file."""

    @functools.wraps(save)
    def save_and_check(*args: Any, **kwargs: Any) -> Any:
        result = save(*args, **kwargs)
        program = args[0] if args else kwargs[name]
        _check_written(tensors_of(program), args[1] if len(args) > 1 else kwargs.get("f"))
        return result

    return save_and_check


def _checking_callers_tensors(serialize: Any) -> Any:
    @functools.wraps(serialize)
    def serialize_and_check(*args: Any, **kwargs: Any) -> Any:
        result, arguments = serialize(*args, **kwargs), sys._getframe(1).f_locals
        tensors = arguments.get("tensors", arguments.get("tensor_dict", {}))
        _check_written(tensors.values(), arguments.get("filename"))
        return result

    return serialize_and_check


def _checking_arrays(save: Any, suffix: str) -> Any:
    @functools.wraps(save)
    def save_and_check(*args: Any, **kwargs: Any) -> None:
        save(*args, **kwargs)
        file = args[0] if args else kwargs.get("file", kwargs.get("fname"))
        if isinstance(file, (str, os.PathLike)):
            file = os.fsdecode(file).removesuffix(suffix) + suffix  # as NumPy names it
        _check_written([*args, *kwargs.values()], file)

    return save_and_check


def _check_written(values: Iterable[Any], file: Any) -> None:
    for value in values:
        tensor = torch.from_numpy(value) if _is_plain_array(value) else value
        if isinstance(tensor, Tensor) and tensor.layout == torch.strided:
            storage = _compat.local_part(tensor).untyped_storage()
            _check(storage, lambda: Saving(None, path_of(file)))


def _is_plain_array(value: Any) -> bool:
    if type(value) is not getattr(sys.modules.get("numpy"), "ndarray", None):
        return False
    return value.flags.forc and value.flags.behaved and value.dtype in ("b", "B", "e", "f", "d")


def _on_pickled_storage(process: int, storage: UntypedStorage) -> None:
    if os.getpid() == process:  # a forked one must leave the Store alone
        _check(storage, current_saving)


def _check(storage: UntypedStorage, describe: Callable[[], Saving]) -> None:
    """Raises if `storage` is a copy of this rank's shard, and the other ranks save none."""
    if storage.device.type == "meta":
        return
    # Without a group, an untrained shard is one that a single process has opened, as to convert it.
    alike = [
        weight
        for weight in [*_weights.values(), *_departed]
        if dist.is_initialized() or weight.trained_probes is not None
        if _fitting_dtypes(storage, weight) or weight.place.storage() is storage
    ]
    if not alike:
        return
    # Each rank vouches for anything that may be its shard, and insists only when it is sure.
    note_saving(saving := describe())
    if saving.is_alone_a_loss:
        originals = (weight for weight in alike if _is_copy(storage, weight))
        if original := next(originals, None):
            wait_for_savers(functools.partial(_holders, original.layout), saving)


def _fitting_dtypes(storage: UntypedStorage, weight: _Weight) -> list[torch.dtype]:
    elements = weight.place.shape.numel()
    return [each for each in _DTYPES if each.itemsize * elements == storage.nbytes() > 0]


def _holders(layout: Layout) -> list[int]:
    ranks = dist.get_process_group_ranks(_groups.process_group(layout.group))
    return ranks[: holder_count(layout)]


def _is_copy(storage: UntypedStorage, weight: _Weight) -> bool:
    dtypes = _fitting_dtypes(storage, weight)
    if weight.place.storage() is storage:
        return bool(dtypes)  # a larger storage may hold the whole layer
    rows, columns = shape = weight.place.shape
    freedom = (min(rows, _PROBES) - 1) * min(columns, _PROBES)
    if shape in _whole_shapes or freedom < _LEAST_FREEDOM or (probes := weight.probes()) is None:
        return False
    expected = _deviations(probes)
    as_it_is, transposed = (columns, 1), (1, rows)
    for dtype, strides in itertools.product(dtypes, [as_it_is, transposed]):
        found = _deviations(_probes(storage, dtype, 0, shape, strides))
        correlation = float(found.dot(expected) / found.norm() / expected.norm())
        is_significant = correlation**2 * (freedom + _LEAST_T_VALUE**2) > _LEAST_T_VALUE**2
        if correlation > _LEAST_CORRELATION and is_significant:
            return True
    return False


def _probes(
    storage: UntypedStorage, dtype: torch.dtype, offset: int, shape: Any, strides: Any
) -> Tensor:
    empty = torch.empty(0, dtype=dtype, device=storage.device)
    return _sample(empty.set_(storage, offset, shape, strides))


def _sample(matrix: Tensor) -> Tensor:
    return matrix[:: max(1, len(matrix) // _PROBES)][:_PROBES, :_PROBES]


def _deviations(probes: Tensor) -> Tensor:
    """Those from each column's mean, which unrelated vectors may share."""
    values = probes.cpu().double()
    return (values - values.mean(0)).flatten()
