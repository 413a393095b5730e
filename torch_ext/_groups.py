"""Names for process groups, and every use of torch.distributed's private names.

Ops take, and modules store, only a name, which csrc/collectives/names.cpp resolves:

    ""             this process alone
    "world"        the default group
    "world:4"      the same, which must have four ranks
    "ranks:2,0"    the group made for the list [2, 0]
    "ranks:0,2@7"  the ProcessGroup that c10d calls "7"; in another job, the group for [0, 2]
"""

import atexit
import inspect
import operator
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d

GroupLike = ProcessGroup | Sequence[int] | None
Function = TypeVar("Function", bound=Callable[..., Any])

WORLD = "world"


def _constant_when_compiled(function: Function) -> Function:
    """torch.compiler.assume_constant_result, without its slow import of the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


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


@_constant_when_compiled
def prepare(name: str) -> str:
    """Makes the group that a stored name needs, and returns the name to give an op."""
    if not dist.is_initialized():
        return name
    if name == WORLD:
        # With the size in the name, cached graphs are never used for another number of ranks.
        return _process_group_name(c10d._get_default_group())
    if name.startswith("ranks:") and _registered(name) is None:
        name = name.partition("@")[0]
        if _registered(name) is None:
            _make_group(name)
    return name


def process_group(name: str) -> ProcessGroup:
    """The group that `name` stands for, which must include this rank."""
    world = c10d._get_default_group()
    if name.startswith(WORLD):
        return world
    group = _registered(prepare(name))
    if group is None:
        raise ValueError(f"torch_ext: rank {world.rank()} is not in the group {name!r}")
    return group


def object_device() -> str:
    """The type of device on which the default group carries bytes that start on the host."""
    return c10d._get_object_coll_device()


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


def _registered(name: str) -> ProcessGroup | None:
    try:
        return c10d._resolve_process_group(c10d.GroupName(name))
    except RuntimeError:
        return None


@_constant_when_compiled
def _name_for_c10d_name(name: str) -> str:
    return _process_group_name(_registered(name))


def _process_group_name(group: object) -> str:
    if not isinstance(group, ProcessGroup):
        outside = isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER
        raise TypeError(
            "torch_ext: expected group to be None, a ProcessGroup or a list of ranks, but got "
            + ("a group that this rank is not in" if outside else repr(group))
        )
    if group is c10d._world.default_pg and group.group_name == "0":
        return f"{WORLD}:{group.size()}"
    if group in c10d._world.pg_group_ranks:
        name = list_name(dist.get_process_group_ranks(group))
        if name == group.group_name:
            return name
        name += f"@{group.group_name}"
    else:
        name = f"unlisted@{id(group)}"
    if _registered(name) is not group:
        c10d._unregister_process_group(c10d.GroupName(name))
        c10d._register_process_group(c10d.GroupName(name), group)
    return name


def _make_group(name: str) -> None:
    """As dist.new_group, but it keeps the list's order and involves only the members."""
    ranks = [int(rank) for rank in name.removeprefix("ranks:").split(",")]
    world = c10d._get_default_group()
    if max(ranks) >= world.size():
        raise ValueError(
            f"torch_ext: expected group to list ranks below {world.size()}, but got {ranks}"
        )
    if world.rank() not in ranks:
        return
    backend, store = c10d._world.pg_map[world]
    # A group that was destroyed and is made again must not read its old addresses.
    generation = store.add(f"{name}/made by {world.rank()}", 1)
    # While the default group is bound, NCCL would split its communicator, which takes every rank.
    bound_device, world.bound_device_id = world.bound_device_id, None
    try:
        group, _ = c10d._new_process_group_helper(
            len(ranks),
            ranks.index(world.rank()),
            ranks,
            backend,
            dist.PrefixStore(str(generation), store),
            c10d.GroupName(name),
            timeout=timedelta(milliseconds=torch.ops.torch_ext._timeout_ms(world.group_name)),
            device_id=bound_device,
        )
    finally:
        world.bound_device_id = bound_device
    assert isinstance(group, ProcessGroup)
    c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}


def _create_shm_backend(options: Any, _: object) -> Any:
    """Makes a Gloo backend, which C++ wraps in one that shares memory where the ranks can."""
    store, rank, size = options.store, options.group_rank, options.group_size
    gloo = c10d.ProcessGroupGloo(store, rank, size, timeout=options.timeout)
    gloo.options.global_ranks_in_group = options.global_ranks_in_group
    gloo.options.group_name = options.group_id
    cpu = torch.device("cpu")
    carrier = ProcessGroup(store, rank, size)
    carrier._register_backend(cpu, ProcessGroup.BackendType.GLOO, gloo)
    name = c10d.GroupName(f"carrier@{id(carrier)}")
    c10d._register_process_group(name, carrier)
    try:
        torch.ops.torch_ext._upgrade_to_shm(name)
    finally:
        c10d._unregister_process_group(name)
    return carrier._get_backend(cpu)


class _ShmName(str):
    """Passes the test `backend != "gloo"`, by which monitored_barrier refuses other backends."""

    def __ne__(self, other: object) -> bool:
        return other not in ("shm", "gloo")


class _Plugins(dict[str, Any]):
    """While keys() shows any plugin, a "cpu:gloo" group is left without a default backend."""

    def keys(self) -> Any:
        return [name for name in self if name != "SHM"]


# Its registrations last as long as it does.
_LIBRARY = torch.library.Library("torch_ext", "FRAGMENT")


def register_shm_backend() -> None:
    dist.Backend.SHM = _ShmName("shm")  # type: ignore[attr-defined]
    dist.Backend._plugins = _Plugins(dist.Backend._plugins)
    dist.Backend.register_backend(
        "shm", _create_shm_backend, extended_api=True, devices=["cpu", "cuda"]
    )
    # A group holds one backend of each type, and plugins such as "nccl-legacy" are all CUSTOM.
    # GLOO will not do: PyTorch takes a backend of that type for a ProcessGroupGloo.
    if "_backend_type" in inspect.signature(dist.Backend.register_backend).parameters:
        dist.Backend.backend_type_map["shm"] = ProcessGroup.BackendType.UNDEFINED
    # A group that is destroyed because of an exception does not wait for its pending work.
    _LIBRARY.define("_is_handling_exception() -> bool")
    _LIBRARY.impl(
        "_is_handling_exception", lambda: sys.exc_info()[0] is not None, "CompositeImplicitAutograd"
    )
    # A thread that frees a tensor while Python shuts down would abort the process.
    atexit.register(torch.ops.torch_ext._finish_shm_work)
