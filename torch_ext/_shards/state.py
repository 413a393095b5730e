"""A shard's entry in a state dict. Importing this is slow, as importing DTensor is."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

from torch_ext import _compat
from torch_ext._agreement import size_mistake
from torch_ext._dtensors import splits_of
from torch_ext._shards.mark import Mark
from torch_ext._shards.meeting import meet_to_gather
from torch_ext._shards.saving import HOW_TO_SAVE, meet_to_save


class ShardState(DTensor):
    """A DTensor that one rank cannot save alone, and that mixes with its rank's plain shards.

    Moving averages of state dicts need the latter. In a file it is a stock DTensor.
    """

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if getattr(func, "__module__", None) == dist.distributed_c10d.__name__:
            raise RuntimeError(
                f"DistributedFCSoftmax: {name} cannot take a head's entry of a state dict, for "
                "each rank holds other classes. Leave it out, or use te.full_state_dict"
            )
        with _compat.subclasses_as_plain():
            if name in ("__get__", "__set__", "requires_grad_"):
                return _as_state(func(*args, **kwargs))
            if name.startswith("_foreach_") and name.endswith("_"):
                leaves, structure = _compat.flatten(args)
                parts = [_compat.local_part(each) for each in leaves]
                return func(*structure.unflatten(parts), **kwargs)
            if name.startswith("_foreach_"):
                return _one_by_one(func, args, kwargs)
            return _call(func, args, kwargs)

    def _holders(self) -> list[int]:
        """This rank, and those that hold the rest."""
        place = zip(self.placements, self.device_mesh.get_coordinate() or (), strict=True)
        holders = tuple(index if each.is_replicate() else slice(None) for each, index in place)
        return self.device_mesh.mesh[holders].flatten().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        meet_to_save(self._holders)
        return _compat.as_stock_dtensor(self).__reduce_ex__(protocol)

    def full_tensor(self, **options: Any) -> Tensor:
        """PEFT calls this as it saves, which may be on rank 0 alone."""
        meet_to_gather(self._holders())
        return _compat.as_stock_dtensor(self).full_tensor(**options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def untyped_storage(self) -> Any:
        """One without memory, by which safetensors' load_model sees that nothing is shared."""
        return torch.empty(self.shape, dtype=self.dtype, device="meta").untyped_storage()

    def data_ptr(self) -> int:
        if sys._getframe(1).f_globals["__name__"].startswith("torch."):
            return 0  # by which PyTorch knows a tensor that wraps another
        return self._refuse_raw_access()

    def __tensor_flatten__(self) -> Any:
        if sys._getframe(1).f_globals["__name__"].startswith("huggingface_hub."):
            self._refuse_raw_access()  # its saver looks inside, and would fail on the mesh
        return super().__tensor_flatten__()

    def _refuse_raw_access(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(
            "DistributedFCSoftmax: this entry of a state dict holds only one rank's classes, and "
            f"cannot be written as one tensor. {HOW_TO_SAVE}"
        )

    numpy = tolist = _refuse_raw_access


def _as_state(value: Any) -> Any:
    if type(value) is DTensor and splits_of(value) and not value.requires_grad:
        value.__class__ = ShardState
    return value


def _call(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    leaves, structure = _compat.flatten((args, kwargs))
    state = next(leaf for leaf in leaves if isinstance(leaf, ShardState))

    def lift(leaf: Any) -> Any:
        if isinstance(leaf, ShardState):
            return _compat.as_stock_dtensor(leaf)
        if not isinstance(leaf, Tensor) or isinstance(leaf, DTensor) or leaf.dim() == 0:
            return leaf
        if leaf.shape != _compat.local_part(state).shape:
            raise RuntimeError(
                f"DistributedFCSoftmax: this entry of a state dict holds only one rank's classes, "
                f"and does not mix with a tensor of shape {list(leaf.shape)}. te.full_state_dict "
                "gives whole tensors, and load_state_dict takes them"
            )
        return like(state, leaf.detach())

    lifted = [lift(leaf) for leaf in leaves]
    args, kwargs = structure.unflatten(lifted)
    result = func(*args, **kwargs)
    for leaf, stand_in in zip(leaves, lifted, strict=True):
        if result is stand_in:
            return leaf
    return _as_state(result)


def _one_by_one(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """A foreach op, for lists in which only some tensors are DTensors."""
    results = []
    for place in range(max(len(each) for each in args if isinstance(each, (list, tuple)))):
        row = [[each[place]] if isinstance(each, (list, tuple)) else each for each in args]
        sharded = any(isinstance(leaf, ShardState) for leaf in _compat.flatten(row)[0])
        (result,) = _call(func, row, kwargs) if sharded else func(*row, **kwargs)
        results.append(_as_state(result) if sharded else result)
    return results


def like(model: DTensor, local: Tensor) -> DTensor:
    """The DTensor that is split as `model` is, and of which this rank holds `local`."""
    return _from_local(local, model.device_mesh, model.placements, model.shape)


def _from_local(local: Tensor, mesh: DeviceMesh, placements: Any, shape: Sequence[int]) -> DTensor:
    # Left to itself, DTensor would take all shards to be as large as this one.
    whole = torch.empty(shape, device="meta")
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())


def on_mesh(mesh: DeviceMesh, classes: int, shard: Tensor) -> DTensor:
    """The whole tensor of which `shard` holds this rank's classes. They share memory."""
    return _from_local(shard.detach(), mesh, [Shard(0)], [classes, *shard.shape[1:]])


def state_of(mark: Mark, shard: Tensor) -> DTensor:
    """`shard` as a state dict should hold it. They share memory."""
    if isinstance(shard, DTensor):
        return _as_state(shard.detach())
    layout, group = mark.layout, mark.group()
    if (group.rank(), group.size()) != (layout.rank, layout.ranks):
        raise ValueError(
            f"DistributedFCSoftmax: expected the head to hold shard {group.rank()} of "
            f"{group.size()}, but it holds another rank's shard, {layout.rank} of {layout.ranks}"
        )
    if mistake := size_mistake(layout, shard):
        raise ValueError(f"DistributedFCSoftmax: {mistake}")
    with torch.device("cpu"):
        ranks = torch.tensor(mark.ranks(), dtype=torch.int32)
        mesh = DeviceMesh.from_group(group, "cpu" if shard.is_meta else shard.device.type, ranks)
    return _as_state(on_mesh(mesh, layout.classes, shard))
