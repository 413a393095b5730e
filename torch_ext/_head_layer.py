"""The head's parameters: where they lie, how they start, and how they are saved and loaded."""

import math
import sys
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torch_ext import _groups
from torch_ext._agreement import Layout, class_range, shard_size, size_mistake
from torch_ext._compat import is_unwritten, kept_when_scripted, local_part
from torch_ext._dtensors import is_dtensor, is_mesh, splits_of
from torch_ext._head_resizing import resize
from torch_ext._huge_pages import in_huge_pages
from torch_ext._shards.counts import (
    COUNTS,
    counts_of,
    let_dcp_load_without_counts,
    set_counts,
    take_saved_counts,
)
from torch_ext._shards.loading import own_part
from torch_ext._shards.mark import SHARDS, layout_of, make_record, mark_of
from torch_ext._shards.marking import mark_head
from torch_ext._shards.sparse import allow_stock_clipping
from torch_ext._shards.wrappers import early_heads

Layer = TypeVar("Layer", bound="ShardedLayer")

NOT_STATE = "shard", "class_weight"


class ShardedLayer(nn.Module):
    """A linear layer of which each rank of a group holds a range of classes.

    `shard`, `class_weight` and the counts are no buffers, because tools take those to be theirs to
    average, broadcast, convert or leave empty.
    """

    shard: Tensor  # the record that the ranks compare
    class_weight: Tensor | None
    class_counts: Tensor | None  # how often this rank's classes were targets, for the loss op
    counted_steps: Tensor | None
    max_rows: int | None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        bias: bool,
        group: Any,
        replicated_input: bool,
        max_rows: int | None,
        class_weight: Tensor | None,
        device: torch.device | str | int | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.in_features, self.num_classes = in_features, num_classes
        self.replicated_input, self.max_rows = replicated_input, max_rows
        self.class_weight = None if class_weight is None else class_weight.detach()
        self.class_counts = self.counted_steps = None
        mesh = group if is_mesh(group) else None
        if mesh is not None and mesh.ndim != 1:
            raise ValueError(
                f'DistributedFCSoftmax: expected a 1-D mesh, such as mesh["tp"], but got {mesh}'
            )
        self._on_mesh = mesh is not None
        self._is_early = group is None and not dist.is_initialized()
        self._is_averaged = False  # by a wrapper, with other ranks' copies of the same classes
        self._join(_groups.group_name(group if mesh is None else mesh.get_group()))

        place = mesh, device, dtype
        self.weight: nn.Parameter
        self.bias: nn.Parameter | None
        self.register_parameter("weight", self._empty_shard([in_features], *place))
        self.register_parameter("bias", self._empty_shard([], *place) if bias else None)
        self._follow_parameters()
        self.reset_parameters()

    def _empty_shard(self, row: list[int], mesh: Any, device: Any, dtype: Any) -> nn.Parameter:
        shard = torch.empty(self.class_end - self.class_start, *row, device=device, dtype=dtype)
        in_huge_pages(shard)
        if mesh is not None:
            from torch_ext._shards.state import on_mesh

            shard = on_mesh(mesh, self.num_classes, shard)
        return nn.Parameter(shard)

    def resized(self: Layer, num_classes: int) -> Layer:
        """A copy with more or fewer classes. All ranks call it together.

        Classes keep their ids and vectors. New ones are drawn, and their `class_weight` is 1.
        """
        return resize(self, num_classes)

    def reset_parameters(self) -> None:
        """Draws the shard as `nn.Linear` would, from a random stream of its own."""
        self._draw([each for each in (self.weight, self.bias) if each is not None])
        self._follow_parameters()
        set_counts(self, None)

    def _keep_counts(self) -> None:
        """Starts the counts, unless there are some."""
        if self.class_counts is None:
            if not torch.jit.is_scripting():
                with torch.inference_mode(False):
                    self._start_counts()
            else:
                self._start_counts()

    def _start_counts(self) -> None:
        classes, device = self.class_end - self.class_start, self.weight.device
        self.class_counts = torch.zeros(classes, 2, dtype=torch.int32, device=device)
        self.counted_steps = torch.zeros((), dtype=torch.int64, device=device)

    def _draw(self, shards: list[nn.Parameter], stream: int = 0) -> None:
        self._is_blank = self.weight.is_meta
        if self._is_blank or not shards:
            return
        place, places = (0, 1) if is_dtensor(self.weight) else (self.rank, self.group_size)
        for _, index, count in splits_of(self.weight):
            place, places = place * count + index, places * count
        generator = None
        if places > 1:
            seed = int(torch.randint(2**31, (), device="cpu")) + place + stream * places
            generator = torch.Generator(self.weight.device).manual_seed(seed)
        bound = 1 / math.sqrt(self.in_features)
        for shard in shards:
            nn.init.uniform_(local_part(shard), -bound, bound, generator=generator)

    def _join(self, group_name: str) -> None:
        """Takes this rank's place in a group. The parameters are the caller's to fit."""
        self.group_name, self.rank, self.group_size = group_name, 0, 1
        if group_name:
            members = _groups.process_group(group_name)
            self.rank, self.group_size = members.rank(), members.size()
        self.shard_size = shard_size(self._layout())
        self.class_start, self.class_end = class_range(self._layout())
        self.shard = make_record(self.class_start, self.class_end, self.num_classes)

    def _layout(self) -> Layout:
        """`layout_of(self)`, in a form that TorchScript can compile."""
        place = self.group_name, self.rank, self.group_size
        return Layout(*place, self.num_classes, self.replicated_input, self.max_rows)

    @kept_when_scripted
    def _follow_parameters(self) -> None:
        """Brings up to date what goes with the parameters, which may be new or have moved."""
        if self._is_early:
            early_heads.add(self)
        if "weight" not in self._parameters:  # it is parametrized
            return
        device = self.weight.device
        with torch.inference_mode(False):
            if not self.weight.is_meta:
                self.shard = self.shard.to(device)
                if self.class_weight is not None and not self.class_weight.is_meta:
                    self.class_weight = self.class_weight.to(device)
            for name, counts in counts_of(self).items():
                if counts.is_meta and not self.weight.is_meta:
                    counts = torch.zeros_like(counts, device=device)
                setattr(self, name, counts.to(device))
        if self.group_size > 1:
            mark_head(self).averaged |= self._is_averaged
        elif getattr(self, "sparse", False):
            for shard in self.weight, self.bias:
                if isinstance(shard, nn.Parameter):
                    allow_stock_clipping(shard)

    @kept_when_scripted
    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        nn.Module._apply(self, fn, recurse)
        self._follow_parameters()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(dict.fromkeys(COUNTS) | state)
        if "shard" in self._buffers:  # as version 0.2.0 pickled it
            record, self.class_weight = (
                self._buffers.pop("shard"),
                self._buffers.pop("class_weight"),
            )
            self.shard = nn.functional.pad(record, [0, 3])  # type: ignore[arg-type]
            self._on_mesh = self._is_early = self._is_blank = False
        self._is_averaged = False
        self._follow_parameters()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in SHARDS and value is not None:
            self._check_shard(name, value)
        if name in COUNTS and value is not None:
            self._assign_counts(name, value)
            return
        super().__setattr__(name, value)
        if name in SHARDS:
            self._is_averaged |= self._is_under_fsdp(value)
        if name in (*SHARDS, "sparse") and "weight" in self._parameters:
            self._follow_parameters()
        if name == "_is_hf_initialized" and self._is_blank:
            # Transformers' from_pretrained is done, and has left empty what its file lacked.
            shards = [each for key, each in self.named_parameters(recurse=False) if key in SHARDS]
            missing = [each for each in shards if not hasattr(each, name)]
            self._draw([each for each in missing if is_unwritten(each)])
            if not all(hasattr(each, name) for each in counts_of(self).values()):
                set_counts(self, None)
            self._follow_parameters()

    def _assign_counts(self, name: str, counts: Tensor) -> None:
        """Until the head is loaded they pass for Parameters, as from_pretrained demands."""
        if isinstance(counts, nn.Parameter) != self._is_blank:
            counts = nn.Parameter(counts, requires_grad=False) if self._is_blank else counts.data
        object.__setattr__(self, name, counts)

    def _is_under_fsdp(self, shard: Any) -> bool:
        """Only fully_shard adds a mesh dimension to the head's own."""
        return is_dtensor(shard) and shard.device_mesh.ndim > (1 if self._on_mesh else 0)

    def __delattr__(self, name: str) -> None:
        if name in SHARDS and self.group_size > 1:
            raise _derived_shard(name)
        super().__delattr__(name)

    def _check_shard(self, name: str, value: Any) -> None:
        if is_dtensor(value):
            if self.group_size > 1 and not self._on_mesh:
                raise TypeError(
                    f"DistributedFCSoftmax: {name} is a shard already, and cannot become a "
                    "DTensor. If fully_shard's ranks are the head's own, pass it "
                    "ignored_params=set(head.parameters()). If they are others, make the head "
                    "with group=mesh"
                )
        elif self.group_size > 1 and not isinstance(value, nn.Parameter):
            raise _derived_shard(name)
        elif self.group_size > 1 or (name == "weight" and value.dim() == 2):  # FSDP1 flattens
            mistake = size_mistake(self._layout(), value)
            if mistake:
                raise ValueError(f"DistributedFCSoftmax: {mistake}")

    @kept_when_scripted
    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        yield from nn.Module.named_buffers(self, prefix, recurse, remove_duplicate)
        # This is how its set_state_dict finds the keys that need a wrapper's prefix.
        if sys._getframe(1).f_globals["__name__"] == "torch.distributed.checkpoint.state_dict":
            for name, counts in counts_of(self).items():
                yield f"{prefix}.{name}" if prefix else name, counts

    @kept_when_scripted
    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        nn.Module._save_to_state_dict(self, destination, prefix, keep_vars)
        for name, counts in counts_of(self).items():
            destination[prefix + name] = counts if keep_vars else counts.detach()
            let_dcp_load_without_counts()
        if self.group_size == 1:
            return
        mark = mark_head(self)
        if not keep_vars:
            from torch_ext._shards.state import state_of

            for name in *SHARDS, "class_counts":
                if (shard := getattr(self, name)) is not None:
                    destination[prefix + name] = state_of(mark, shard)

    @kept_when_scripted
    def _load_from_state_dict(  # type: ignore[override]
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        # Version 0.2.0's scripted heads saved bare shards, and beside them whose they were.
        record, _ = (state_dict.pop(prefix + name, None) for name in NOT_STATE)
        is_own = record is not None and record.tolist()[:3] == self.shard.tolist()[:3]
        errors: list[str] = rest[-1]
        parts = {}
        for name in SHARDS:
            shard, value = getattr(self, name), state_dict.get(prefix + name)
            if shard is None or not isinstance(value, Tensor) or value is shard or is_own:
                continue
            try:
                part = own_part(layout_of(self), shard, value)
            except ValueError as error:
                errors.append(f"DistributedFCSoftmax: {prefix}{name}: {error}")
                return
            # Assigning a slice would keep the whole layer alive.
            assigns = metadata.get("assign_to_params_buffers") and self.group_size > 1
            parts[prefix + name] = part.clone() if assigns else part
        try:
            counts = take_saved_counts(self, state_dict, prefix)
        except ValueError as error:
            errors.append(f"DistributedFCSoftmax: {prefix}class_counts: {error}")
            return
        nn.Module._load_from_state_dict(self, state_dict | parts, prefix, metadata, *rest)
        is_loaded = prefix + "weight" in parts and not self.weight.is_meta
        if is_loaded:
            self._is_blank = False
        self._follow_parameters()
        if counts or any(key.startswith(prefix) for key in state_dict):
            set_counts(self, counts)
        if is_loaded and (mark := mark_of(self.weight)):
            came_whole = not splits_of(state_dict[prefix + "weight"])
            mark.note_loaded(local_part(self.weight) if came_whole else None)


def _derived_shard(name: str) -> TypeError:
    return TypeError(
        f"DistributedFCSoftmax: {name} must stay a Parameter of this rank's classes. A "
        "parametrization, pruning or FSDP1 would treat it as the whole layer. In place of "
        "weight_norm use cosine_scale, put a low-rank factor into the backbone, and pass FSDP1 "
        "ignored_modules=[head]"
    )
