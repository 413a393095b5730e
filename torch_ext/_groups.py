"""Names for process groups.

Ops take, and modules store, only a name, which csrc/collectives/names.cpp resolves:

    ""             this process alone
    "world"        the default group
    "world:4"      the same, which must have four ranks
    "ranks:2,0"    the group made for the list [2, 0]
    "ranks:0,2@7"  the ProcessGroup that c10d calls "7"; in another job, the group for [0, 2]
"""

import operator
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from torch_ext import _compat

GroupLike = ProcessGroup | Sequence[int] | None

WORLD = "world"


def default_group() -> ProcessGroup:
    if dist.group.WORLD is None:
        raise ValueError("torch_ext: there is no process group. Call init_process_group first")
    return dist.group.WORLD


def list_name(ranks: list[int]) -> str:
    return "ranks:" + ",".join([str(rank) for rank in ranks])


def group_name(group: GroupLike) -> str:
    """The name to store for `group`. A list's group is made here, if this rank is in it.

    None gives this process alone where torch.distributed is not initialised.
    """
    if group is None:
        return prepare(WORLD) if dist.is_initialized() else ""
    if isinstance(group, (list, tuple, range)):
        return prepare(list_name(_checked_ranks(group)))
    if torch.compiler.is_compiling() and isinstance(group, ProcessGroup):
        return _name_for_c10d_name(group.group_name)  # the compiler holds only a stand-in
    return _process_group_name(group)


@_compat.constant_when_compiled
def prepare(name: str) -> str:
    """Makes the group that a stored name needs, and returns the name to give an op."""
    if not dist.is_initialized():
        return name
    if name == WORLD:
        # With the size in the name, cached graphs are never used for another number of ranks.
        return _process_group_name(default_group())
    if name.startswith("ranks:") and _compat.find_group(name) is None:
        name = name.partition("@")[0]
        if _compat.find_group(name) is None:
            _make_group(name)
    return name


def process_group(name: str) -> ProcessGroup:
    """The group that `name` stands for, which must include this rank."""
    world = default_group()
    if name.startswith(WORLD):
        return world
    group = _compat.find_group(prepare(name))
    if group is None:
        raise ValueError(f"torch_ext: rank {world.rank()} is not in the group {name!r}")
    return group


def device_for(group: ProcessGroup, preferred: torch.device) -> torch.device:
    """A device on which `group` can communicate: NCCL takes no CPU tensors."""
    kinds = _compat.device_types(group)
    return preferred if preferred.type in kinds else torch.device(kinds[0])


def _checked_ranks(group: Sequence[int]) -> list[int]:
    try:
        ranks = [operator.index(rank) for rank in group]
    except TypeError:
        raise TypeError(f"torch_ext: expected group to list integers, but got {group}") from None
    if not ranks or min(ranks) < 0 or len(set(ranks)) < len(ranks):
        raise ValueError(
            f"torch_ext: expected group to list one or more different ranks, but got {ranks}"
        )
    return ranks


@_compat.constant_when_compiled
def _name_for_c10d_name(name: str) -> str:
    return _process_group_name(_compat.find_group(name))


def _process_group_name(group: object) -> str:
    if not isinstance(group, ProcessGroup):
        outside = isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER
        raise TypeError(
            "torch_ext: expected group to be None, a ProcessGroup or a list of ranks, but got "
            + ("a group that this rank is not in" if outside else repr(group))
        )
    if group is dist.group.WORLD and group.group_name == "0":
        return f"{WORLD}:{group.size()}"
    if _compat.knows_ranks(group):
        name = list_name(dist.get_process_group_ranks(group))
        if name == group.group_name:
            return name
        name += f"@{group.group_name}"
    else:
        name = f"unlisted@{id(group)}"
    if _compat.find_group(name) is not group:
        _compat.register_group(name, group)
    return name


def _make_group(name: str) -> None:
    ranks = [int(rank) for rank in name.removeprefix("ranks:").split(",")]
    world = default_group()
    if max(ranks) >= world.size():
        raise ValueError(
            f"torch_ext: expected group to list ranks below {world.size()}, but got {ranks}"
        )
    if world.rank() not in ranks:
        return
    timeout = timedelta(milliseconds=torch.ops.torch_ext._timeout_ms(world.group_name))
    _compat.new_group_of_members(name, ranks, timeout)
