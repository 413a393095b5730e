"""Takes a model and its optimizers apart into named entries, and puts them back.

Names do not depend on wrappers or on the number of ranks:

    model/<key>                       an entry of the model's state dict
    optimizer<i>/<parameter>          the parameter's group, and its state other than arrays
    optimizer<i>/<parameter>/<key>    an array of its state
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from torch_ext._compat import CHECKPOINTED_MODULE, COMPILED_MODULE, as_stock_dtensor, local_part
from torch_ext._dtensors import is_dtensor
from torch_ext._head_layer import NOT_STATE
from torch_ext._shards.counts import COUNTS, counts_of, set_counts
from torch_ext._shards.gather import model_state
from torch_ext._shards.mark import Head, fingerprint, is_head, mark_of
from torch_ext._shards.marking import mark_heads
from torch_ext._shards.optimizers import is_per_class
from torch_ext._shards.sparse import as_dense


@dataclass
class Entries:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    objects: dict[str, Any] = field(default_factory=dict)
    # Values beside a shard that are saved once, and so must be the same on all ranks.
    common: dict[str, Any] = field(default_factory=dict)


def _unwrapped(model: nn.Module, key: str) -> str:
    """`key` without the parts that wrappers add."""
    parts = []
    owner: Any = model
    for part in key.split("."):
        is_ddp = isinstance(owner, DistributedDataParallel) and part == "module"
        if not is_ddp and part not in (COMPILED_MODULE, CHECKPOINTED_MODULE):
            parts.append(part)
        owner = getattr(owner, part, None)
    return ".".join(parts)


def _heads(model: nn.Module) -> dict[str, Head]:
    """By what the names of their entries start with."""
    modules = model.named_modules(remove_duplicate=False)
    prefixes = {f"{path}.".lstrip("."): module for path, module in modules if is_head(module)}
    return {f"model/{_unwrapped(model, prefix)}": head for prefix, head in prefixes.items()}


def _names(model: nn.Module, optimizer: Optimizer) -> list[list[str]]:
    """The names of each group's parameters."""
    known = {parameter: _unwrapped(model, key) for key, parameter in model.named_parameters()}
    groups = [group["params"] for group in optimizer.param_groups]
    for parameter in (parameter for group in groups for parameter in group):
        if parameter not in known:
            raise ValueError(
                "expected the optimizer's parameters to be the model's, but one of shape "
                f"{list(parameter.shape)} is not"
            )
    return [[known[parameter] for parameter in group] for group in groups]


def _refuse_state(optimizer: Optimizer, name: str, key: str) -> ValueError:
    return ValueError(
        f"{type(optimizer).__name__}'s state {key!r} of {name} cannot be resharded: expected a "
        "number, or a tensor with a row for each class"
    )


def _check_kind(optimizer: Optimizer) -> None:
    parameters = optimizer.param_groups[0]["params"]
    if isinstance(optimizer, torch.optim.LBFGS) and any(map(mark_of, parameters)):
        raise ValueError("LBFGS's state cannot be resharded: it joins all parameters")


def _whole(parameter: Tensor, values: Tensor) -> Tensor:
    """`values`, which are split as `parameter` is, in a form that says so."""
    if (mark := mark_of(parameter)) is None:
        return values
    from torch_ext._shards.state import state_of

    return as_stock_dtensor(state_of(mark, values))


def _whole_shape(value: Tensor) -> torch.Size:
    return _whole(value, value.detach()).shape


def take_apart(model: nn.Module, optimizers: Sequence[Optimizer]) -> Entries:
    entries = Entries()
    for key, value in model_state(model).items():
        kind = entries.tensors if isinstance(value, Tensor) else entries.objects
        kind[f"model/{_unwrapped(model, key)}"] = value
    for prefix, head in _heads(model).items():  # one from a TorchScript file lists no counts
        for name, counts in counts_of(head).items():
            entries.tensors[prefix + name] = _whole(counts, counts)
    for key, shard in model.named_parameters():
        # Of the heads that several groups hold under one name, only one is saved.
        if (mark := mark_of(shard)) and not mark.averaged and shard.dim() == 2:
            name = f"part {mark.layout.rank} of the DistributedFCSoftmax {_unwrapped(model, key)}"
            entries.common[f"{name} (give each group's head a name of its own)"] = int(
                fingerprint(local_part(shard))
            )
    for index, optimizer in enumerate(optimizers):
        _check_kind(optimizer)
        packed = optimizer.state_dict()
        groups = packed["param_groups"], optimizer.param_groups, _names(model, optimizer)
        for place, (options, group, names) in enumerate(zip(*groups, strict=True)):
            settings = {key: options[key] for key in options.keys() - {"params", "param_names"}}
            for number, parameter, name in zip(
                options["params"], group["params"], names, strict=True
            ):
                prefix, is_shard = f"optimizer{index}/{name}", mark_of(parameter) is not None
                arrays, others = [], {}
                for key, value in packed["state"].get(number, {}).items():
                    if isinstance(value, Tensor) and value.dim() > 0:
                        if is_shard and not is_dtensor(value):
                            raise _refuse_state(optimizer, name, key)
                        arrays.append(key)
                        entries.tensors[f"{prefix}/{key}"] = as_dense(value)
                        continue
                    others[key] = value
                    if is_shard and len(parameter) > 0:
                        if not isinstance(value, (Tensor, int, float, type(None))):
                            raise _refuse_state(optimizer, name, key)
                        scalar = value.item() if isinstance(value, Tensor) else value
                        entries.common[f"{prefix}/{key}"] = repr(scalar)
                # An empty shard cannot overflow, so it may have counted other steps.
                if not is_shard or len(parameter) > 0:
                    entries.objects[prefix] = {
                        "kind": type(optimizer).__name__,
                        "group": place,
                        "settings": settings,
                        "arrays": arrays,
                        "others": others,
                    }
    return entries


class Restoration:
    """Checks saved entries against a model, and holds what is read until all of it is there.

    Unless it is `strict`, it passes over entries that are `missing` or `mismatched`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        layouts: dict[str, Tensor],
        objects: dict[str, Any],
        strict: bool,
    ) -> None:
        self._layouts, self._objects, self._strict = layouts, objects, strict
        # Version 0.2.0 left activation checkpointing's part in the names of an optimizer's entries.
        self._saved_names = {
            name.replace(f"{CHECKPOINTED_MODULE}.", ""): name for name in layouts | objects
        }
        mark_heads(model)
        self._steps: list[Callable[[], object]] = []
        self.tensors: dict[str, Tensor] = {}  # for the caller to fill
        self.used: set[str] = set()
        self.missing: set[str] = set()
        self.mismatched: set[str] = set()
        self._plan_model(model)
        for index, optimizer in enumerate(optimizers):
            self._plan_optimizer(f"optimizer{index}", optimizer, _names(model, optimizer))

    @torch.no_grad()
    def apply(self) -> None:
        for step in self._steps:
            step()

    def _saved(self, entries: dict[str, Any], name: str) -> Any:
        name = self._saved_names.get(name, name)
        if name not in entries:
            raise ValueError(f"the checkpoint has no {name}")
        self.used.add(name)
        return entries[name]

    def _passes_over(self, entries: dict[str, Any], name: str, value: Any = None) -> bool:
        if self._strict:
            return False
        if self._saved_names.get(name) not in entries:
            self.missing.add(name)
        elif isinstance(value, Tensor) and self._saved(entries, name).shape != _whole_shape(value):
            self.mismatched.add(name)
        return self._is_left_out(name)

    def _is_left_out(self, name: str) -> bool:
        return name in self.missing or name in self.mismatched

    def _stage(self, name: str, like: Tensor, shard: Tensor | None = None) -> Tensor:
        """Room for this rank's part of a saved tensor, in the layout of `like`."""
        layout = self._saved(self._layouts, name)
        device = None if is_dtensor(like) else "cpu"
        room = torch.empty_like(like, dtype=layout.dtype, device=device)
        whole = _whole(like if shard is None else shard, room)
        if whole.shape != layout.shape:
            raise ValueError(
                f"expected {name} of shape {list(whole.shape)}, but the checkpoint has "
                f"{list(layout.shape)}"
            )
        self.tensors[self._saved_names[name]] = whole
        return whole

    def _plan_model(self, model: nn.Module) -> None:
        state = model.state_dict(keep_vars=True)
        heads = _heads(model)
        # Version 0.2.0 saved NOT_STATE for a scripted head, which has its own.
        apart = {prefix + name for prefix in heads for name in (*NOT_STATE, *COUNTS)}
        self.used |= apart
        self._steps.append(functools.partial(model.load_state_dict, state))
        for key, value in state.items():
            name, is_tensor = f"model/{_unwrapped(model, key)}", isinstance(value, Tensor)
            entries = self._layouts if is_tensor else self._objects
            if name in apart or self._passes_over(entries, name, value):
                continue
            if not is_tensor:
                state[key] = self._saved(entries, name)
            elif value.is_meta:
                raise ValueError(f"{name} is on the meta device. Call model.to_empty() first")
            elif mark := mark_of(value):  # a traced or loaded head has the stock load_state_dict
                self._copy_later(name, value)
                self._steps.append(functools.partial(mark.note_loaded, None))
            else:
                state[key] = self._stage(name, value)
        for prefix, head in heads.items():
            self._plan_counts(head, prefix)

    def _copy_later(self, name: str, target: Tensor) -> None:
        whole = self._stage(name, target)
        part = whole if is_dtensor(target) else local_part(whole)
        self._steps.append(functools.partial(target.copy_, part))

    def _plan_counts(self, head: Head, prefix: str) -> None:
        """They go with the weight, and start afresh if the checkpoint has none."""
        if self._is_left_out(f"{prefix}weight"):
            return
        self._steps.append(functools.partial(set_counts, head, None))
        for name, counts in counts_of(head).items():
            if prefix + name in self._layouts:
                self._copy_later(prefix + name, counts)

    def _plan_optimizer(self, label: str, optimizer: Optimizer, names: list[list[str]]) -> None:
        _check_kind(optimizer)
        present = {} if self._strict else optimizer.state_dict()["state"]
        states: dict[int, Any] = {}
        groups = []
        number = 0
        for place, (group, members) in enumerate(zip(optimizer.param_groups, names, strict=True)):
            options = group
            for parameter, name in zip(group["params"], members, strict=True):
                state = present.get(number)
                if record := self._record(label, name, optimizer, place):
                    options = record["settings"] if record["group"] == place else options
                    state = dict(record["others"])
                    for key in record["arrays"]:
                        state[key] = self._stage_state(label, name, key, optimizer, parameter)
                if state:
                    states[number] = state
                number += 1
            groups.append({**options, "params": list(range(number - len(members), number))})
        packed = {"state": states, "param_groups": groups}
        self._steps.append(functools.partial(optimizer.load_state_dict, packed))

    def _record(self, label: str, name: str, optimizer: Optimizer, place: int) -> Any:
        """What was saved for one parameter besides arrays, or None if it is left out."""
        entry, kind = f"{label}/{name}", type(optimizer).__name__
        if self._is_left_out(f"model/{name}") or self._passes_over(self._objects, entry):
            return None
        record = self._saved(self._objects, entry)
        if record["kind"] != kind and not self._strict:
            self.mismatched.add(entry)
            for key in record["arrays"]:
                self._saved(self._layouts, f"{entry}/{key}")
            return None
        if record["kind"] != kind:
            raise ValueError(
                f"expected the state of {kind}, but the checkpoint has {record['kind']}'s"
            )
        if record["group"] != place and self._strict:
            raise ValueError(
                f"expected {name} in parameter group {place}, but the checkpoint has it in "
                f"group {record['group']}"
            )
        return record

    def _stage_state(
        self, label: str, name: str, key: str, optimizer: Optimizer, parameter: Tensor
    ) -> Tensor:
        entry = f"{label}/{name}/{key}"
        layout, whole = self._saved(self._layouts, entry), self._layouts[f"model/{name}"]
        if layout.shape == whole.shape:
            return self._stage(entry, parameter)
        if mark_of(parameter) is None or (
            is_dtensor(parameter) and layout.shape == whole.shape[:1]
        ):
            return self._stage(entry, layout)
        if is_per_class(whole, layout) and not is_dtensor(parameter):
            rows = layout.new_empty(len(parameter), *layout.shape[1:])
            return self._stage(entry, rows, parameter)
        raise _refuse_state(optimizer, name, key)
