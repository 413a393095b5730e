"""What a Parameter carries to say that it is a shard."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torch_ext import _groups
from torch_ext._agreement import Layout
from torch_ext._shards.saving import meet_to_save

# A DistributedFCSoftmax, or a scripted one, which keeps its attributes but not its class.
Head = Any
SHARDS = "weight", "bias"

# The last fields of ShardRecord in csrc/fc_softmax/ranks/shard_record.h. As slices, they are
# empty in the shorter record of an older TorchScript file.
_LOADED_FINGERPRINT, _SUSPECT_FINGERPRINT, _LOG_GRADIENT_SCALE = (
    slice(field, field + 1) for field in range(3, 6)
)


def make_record(class_start: int, class_end: int, num_classes: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor([class_start, class_end, num_classes, 0, 0, 0], device="cpu")


@dataclass(eq=False)
class Mark:
    """A head's weight and bias share one. The ranks compare its `record` in their next call."""

    layout: Layout
    record: Tensor
    features: int
    averaged: bool = False  # over the ranks of other groups that hold the same classes
    met_ddp: bool = False
    _has_notes: bool = False

    def ranks(self) -> list[int]:
        return dist.get_process_group_ranks(self.group())

    def group(self) -> dist.ProcessGroup:
        if not dist.is_initialized():
            raise RuntimeError(
                "DistributedFCSoftmax: this head holds only some of the classes, and there is no "
                "process group. Call te.full_state_dict(model) before destroy_process_group"
            )
        return _groups.process_group(self.layout.group)

    def overlaps(self, group: dist.ProcessGroup | None) -> bool:
        """Whether `group` has a rank that holds other classes of this head."""
        others = dist.get_process_group_ranks(group or dist.group.WORLD)
        return len(set(others).intersection(self.ranks())) > 1

    def note_loaded(self, weight: Tensor | None) -> None:
        """`weight` is this rank's part of a whole layer, or None if it came as a shard."""
        self.record[_LOADED_FINGERPRINT] = 0 if weight is None else fingerprint(weight)
        self.record[_LOG_GRADIENT_SCALE] = 0

    def note_suspect(self, values: Tensor | None) -> None:
        """No other rank may have the same `values`."""
        self.record[_SUSPECT_FINGERPRINT] = 0 if values is None else fingerprint(values)
        self._has_notes = True

    def note_gradient_scale(self, scale: Tensor | float) -> None:
        """All ranks must have scaled their gradients alike."""
        logarithm = torch.as_tensor(scale, dtype=torch.float64).abs().log()
        if self.record.is_cpu:  # as that of a TorchScript file is after a move to the GPU
            logarithm = logarithm.cpu()
        self.record[_LOG_GRADIENT_SCALE].view(torch.float64).add_(logarithm)
        self._has_notes = True

    def forget_notes(self) -> None:
        if self._has_notes:
            self.record[_SUSPECT_FINGERPRINT.start :].zero_()
            self._has_notes = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "Mark":
        return self  # a copied head makes its own

    def __reduce__(self) -> tuple[Any, ...]:
        meet_to_save(self.ranks)
        return OrderedDict, ()  # something that torch.load(weights_only=True) accepts


def fingerprint(values: Tensor) -> Tensor:
    return torch.ops.torch_ext._fingerprint(values)


def mark_of(tensor: object) -> Mark | None:
    mark = getattr(tensor, "_shard_mark", None)
    return mark if isinstance(mark, Mark) else None


def is_head(module: nn.Module) -> bool:
    return hasattr(module, "class_start") and hasattr(module, "group_size")


def sharded_heads(model: nn.Module) -> list[Head]:
    """The heads in `model` whose classes lie on more than one rank."""
    heads: list[Head] = list(filter(is_head, model.modules()))
    return [head for head in heads if head.group_size > 1]


def layout_of(head: Head) -> Layout:
    return Layout(
        head.group_name,
        head.rank,
        head.group_size,
        head.num_classes,
        head.replicated_input,
        head.max_rows,
    )
