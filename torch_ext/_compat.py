"""Every private name of PyTorch's that the package uses, and every workaround for its releases.

Each is looked up when it is used. What runs while torch_ext is imported says what happens without
its names, so one that a later PyTorch drops breaks only its own feature.
"""

import contextlib
import functools
import gc
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from types import FrameType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

Function = TypeVar("Function", bound=Callable[..., Any])

_RELEASE = tuple(int(part) for part in torch.__version__.split(".")[:2])
_GONE = ImportError, AttributeError

# Its registrations last as long as it does.
library = torch.library.Library("torch_ext", "FRAGMENT")

# Compilers and TorchScript. The public forms of these decorators import the compiler, which takes
# seconds, or call into the deprecated torch.jit.


def never_compiled(function: Function) -> Function:
    disable: Any = getattr(torch, "_disable_dynamo", torch.compiler.disable)
    return disable(function)


def constant_when_compiled(function: Function) -> Function:
    """As torch.compiler.assume_constant_result."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled
def is_exporting() -> bool:
    """Older releases' Dynamo takes the public function to be true under torch.compile too."""
    return torch.compiler.is_exporting()


def scripted_too(method: Function) -> Function:
    """As torch.jit.export."""
    return _for_torchscript(method, "EXPORT")


def kept_when_scripted(method: Function) -> Function:
    """As torch.jit.ignore, by which a scripted module keeps a Python method."""
    return _for_torchscript(method, "IGNORE")


def _for_torchscript(method: Function, modifier: str) -> Function:
    with contextlib.suppress(*_GONE):  # a scripted module then lacks the method
        from torch._jit_internal import FunctionModifiers

        vars(method)["_torchscript_modifier"] = getattr(FunctionModifiers, modifier)
    return method


def exportable_tuple(kind: type, name: str) -> None:
    """Lets torch.export save a program that returns this named tuple, which it stores as `name`."""
    with contextlib.suppress(*_GONE):  # it then refuses to
        from torch.utils._pytree import _register_namedtuple

        _register_namedtuple(kind, serialized_type_name=name)


def assert_on_device(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode AD is at work."""
    forward_mode = torch.autograd.forward_ad._current_level >= 0
    return forward_mode or torch._C._are_functorch_transforms_active()


def when_functionalized(op: Any, rule: Callable[..., Any]) -> None:
    """Has compilers and exporters call `rule(mode, op, types, args, kwargs)` as they trace `op`."""
    with contextlib.suppress(*_GONE):  # they then see the op as it is, and ONNX refuses it
        from torch._subclasses.functional_tensor import FunctionalTensorMode

        torch.library.register_torch_dispatch(op, FunctionalTensorMode, rule, lib=library)


def keep_in_order(*names: str) -> None:
    """Stops compilers from dropping, merging or reordering these ops of torch.ops.torch_ext.

    Ranks may compile different graphs, or none, and must still communicate in the same order.
    """
    for name in names:
        packet = getattr(torch.ops.torch_ext, name)
        torch.fx.node.has_side_effect(packet)
        torch.fx.node.has_side_effect(packet.default)
        try:
            from torch._library.effects import EffectType

            library._register_effectful_op(f"torch_ext::{name}", EffectType.ORDERED)
        except _GONE:
            torch.library.register_fake(packet.default, _refuse_tracing, allow_override=True)
        else:
            when_functionalized(packet.default, _functionalize_effect)


def _refuse_tracing(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError(
        f"torch_ext cannot keep collectives in order when PyTorch {torch.__version__} compiles "
        "them. Upgrade torch_ext, or make these calls in eager mode"
    )


def _functionalize_effect(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    # Importing Inductor takes seconds, so this waits until a graph is being traced for it.
    if _RELEASE < (2, 15) and (lowering := sys.modules.get("torch._inductor.lowering")):
        lowering.lowerings[op] = functools.partial(_lower_after_previous_effect, op)
    # An effect cannot be replayed in backward, so a checkpointed region keeps the op's output.
    node_meta = torch.fx.traceback.get_current_meta()
    policy = node_meta.pop("recompute", None)
    try:
        return mode.__torch_dispatch__(op, types, args, kwargs)
    finally:
        if policy is not None:
            node_meta["recompute"] = policy


def _lower_after_previous_effect(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Tells Inductor's scheduler of the previous effect, as PyTorch itself does from 2.15 on."""
    from torch._inductor.lowering import fallback_handler
    from torch._inductor.virtualized import V
    from torch._library.effects import EffectType

    first = len(V.graph.operations)
    result = fallback_handler(op, add_to_fallback_set=False)(*args, **kwargs)
    if previous := V.graph.effectful_ops.get(EffectType.ORDERED):
        for operation in V.graph.operations[first:]:
            V.graph.additional_buffer_deps[operation.get_operation_name()].add(previous.get_name())
    return result


# Tensor subclasses and autograd


def subclasses_as_plain() -> Any:
    """A context in which no subclass's __torch_function__ is called."""
    return torch._C.DisableTorchFunctionSubclass()


def is_operator(function: object) -> bool:
    """Whether `function` is from torch.ops."""
    return isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))


def call_without_subclass(subclass: type[Tensor], function: Any, args: Any, kwargs: Any) -> Any:
    """Older releases run a compiled graph first under a dispatch mode that refuses subclasses."""
    leaves = flatten((args, kwargs))[0] if _RELEASE < (2, 16) else []
    with disguised_as_plain([leaf for leaf in leaves if type(leaf) is subclass]):
        return function(*args, **kwargs)


@contextlib.contextmanager
def disguised_as_plain(tensors: Sequence[Tensor]) -> Iterator[None]:
    subclasses = [type(tensor) for tensor in tensors]
    try:
        for tensor in tensors:
            tensor.__class__ = Tensor
        yield
    finally:
        for tensor, subclass in zip(tensors, subclasses, strict=True):
            tensor.__class__ = subclass


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def share_memory(first: Tensor, second: Tensor) -> bool:
    return torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and the values of a sparse tensor, as they lie in memory."""
    with subclasses_as_plain():
        return tensor._indices(), tensor._values()


def is_foreach_norm(function: object) -> bool:
    return function is torch._foreach_norm


def is_unscaling(function: object) -> bool:
    """Whether `function` is the one by which GradScaler divides gradients and looks for inf."""
    return function is torch._amp_foreach_non_finite_check_and_unscale_


def foreach_norm(tensors: list[Tensor], ord: float, dtype: torch.dtype | None) -> list[Tensor]:
    return list(torch._foreach_norm(tensors, ord, dtype=dtype))


@functools.cache
def let_override_foreach_norm(subclass: type[Tensor]) -> None:
    from torch._dynamo.variables.torch import get_overridable_functions
    from torch.utils._foreach_utils import _foreach_supported_types

    # Or clipping would take all of a model's gradients one by one.
    _foreach_supported_types.append(subclass)
    # Or compiled code would not ask the subclass.
    get_overridable_functions().add(torch._foreach_norm)


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """The leaves of nested lists, tuples and dicts, and what can `unflatten` others like them."""
    from torch.utils._pytree import tree_flatten

    return tree_flatten(tree)


_HOOK_DICTS = "_backward_hooks", "_post_accumulate_grad_hooks"


def gradient_hooks(leaf: Tensor) -> list[Any]:
    return [hook for name in _HOOK_DICTS for hook in (getattr(leaf, name) or {}).values()]


def remove_gradient_hooks(leaf: Tensor, unwanted: Callable[[Any], bool]) -> None:
    """This also reconnects the others, which swap_tensors leaves cut off from autograd."""
    for name in _HOOK_DICTS:
        if hooks := getattr(leaf, name):
            setattr(
                leaf, name, OrderedDict(item for item in hooks.items() if not unwanted(item[1]))
            )


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_unwritten(tensor: Tensor) -> bool:
    """Whether no in-place op has touched `tensor`, as far as autograd knows."""
    return tensor._version == 0


def write_count(tensor: Tensor) -> int:
    return tensor._version


def local_part(tensor: Any) -> Tensor:
    """A DTensor's own memory, outside autograd. A plain tensor is its own."""
    return getattr(tensor, "_local_tensor", tensor)


def as_stock_dtensor(tensor: Any) -> Any:
    from torch.distributed.tensor import DTensor

    return DTensor(tensor._local_tensor, tensor._spec, requires_grad=False)


# Modules and optimizers

# The names under which wrappers hold their module.
COMPILED_MODULE = "_orig_mod"
CHECKPOINTED_MODULE = "_checkpoint_wrapped_module"
FSDP1_MODULE = "_fsdp_wrapped_module"

_ended_joins: WeakKeyDictionary[nn.Module, object] = WeakKeyDictionary()


def names_in_ddp(names: Iterable[str]) -> set[str]:
    """In some places DDP writes the root's own tensors with a leading dot."""
    return {each for name in names for each in (name, name if "." in name else f".{name}")}


def ignore_in_ddp(model: nn.Module, names: Iterable[str]) -> None:
    ignored = names_in_ddp(names).union(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, sorted(ignored))


def put_submodule(parent: nn.Module, name: str, submodule: Any) -> None:
    """Unlike setattr, it takes any object and runs no registration hooks."""
    parent._modules[name] = submodule


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def expect_sparse_in_ddp(wrapper: DistributedDataParallel, parameters: list[Tensor]) -> None:
    """Left to itself, DDP expects sparse gradients only from embeddings."""
    vars(wrapper)["_build_params_for_reducer"] = functools.partial(
        _parameters_for_reducer, wrapper, parameters
    )


def _parameters_for_reducer(wrapper: Any, sparse: list[Tensor]) -> tuple[list[Tensor], list[bool]]:
    parameters, expected = type(wrapper)._build_params_for_reducer(wrapper)
    added = set(sparse)
    return parameters, [
        was or each in added for each, was in zip(parameters, expected, strict=True)
    ]


def shadows_finished_ranks(wrapper: DistributedDataParallel) -> bool:
    """Whether `wrapper.join()` is in force, and lets some ranks finish before others."""
    config = wrapper._join_config
    if (
        not config.enable
        or config.throw_on_early_termination
        or _ended_joins.get(wrapper) is config
    ):
        return False
    # The setting outlasts the context, of which only the Join object's life tells.
    if any(type(each) is Join and wrapper in each._joinables for each in gc.get_objects()):
        return True
    _ended_joins[wrapper] = config
    return False


def fused_sgd_is_right(parameter: Tensor) -> bool:
    """On the CPU, 2.11 gets 16-bit parameters wrong, and 2.16 is known to get them right."""
    return _RELEASE >= (2, 16) or not parameter.is_cpu or parameter.element_size() > 2


def step_without_hooks(optimizer: Optimizer, closure: Callable[[], Tensor]) -> None:
    step: Any = type(optimizer).step
    if isinstance(optimizer, torch.optim.LBFGS):  # it keeps a list of its own
        optimizer._params, optimizer._numel_cache = optimizer.param_groups[0]["params"], None
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer, closure)


def dcp_request(frames: list[FrameType]) -> tuple[str, bool] | None:
    """If `frames` are those of dcp.save as it writes a tensor: its folder, if the save is this
    rank's alone, and whether it knows that other ranks write the rest.
    """
    variables: dict[str, Any] = {}
    for frame in frames:
        if frame.f_globals.get("__name__", "").startswith("torch.distributed.checkpoint"):
            variables = {**frame.f_locals, **variables}
    if "write_item" not in variables:
        return None
    if variables.get("no_dist"):
        return str(getattr(variables.get("storage_writer"), "path", "")), False
    return "", variables["write_item"].type.name == "SHARD"


# Process groups


def device_types(group: ProcessGroup) -> list[str]:
    return [device.type for device in group._device_types]


def find_group(name: str) -> ProcessGroup | None:
    try:
        return c10d._resolve_process_group(c10d.GroupName(name))
    except RuntimeError:
        return None


def register_group(name: str, group: ProcessGroup | None) -> None:
    """Makes `name` stand for `group` in C++, or for nothing."""
    c10d._unregister_process_group(c10d.GroupName(name))
    if group is not None:
        c10d._register_process_group(c10d.GroupName(name), group)


def knows_ranks(group: ProcessGroup) -> bool:
    return group in c10d._world.pg_group_ranks


def new_group_of_members(name: str, ranks: list[int], timeout: timedelta) -> None:
    """As dist.new_group, but it keeps the list's order and involves only the members."""
    world = c10d._get_default_group()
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
            timeout=timeout,
            device_id=bound_device,
        )
    finally:
        world.bound_device_id = bound_device
    assert isinstance(group, ProcessGroup)
    c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}


def replace_gloo_backend(options: Any, replace: Callable[[str], None]) -> Any:
    """Makes a Gloo backend, and returns what `replace` puts in its place.

    An op cannot take a backend, so `replace` gets the name of a group that carries it.
    """
    store, rank, size = options.store, options.group_rank, options.group_size
    gloo = c10d.ProcessGroupGloo(store, rank, size, timeout=options.timeout)
    gloo.options.global_ranks_in_group = options.global_ranks_in_group
    gloo.options.group_name = options.group_id
    cpu, carrier = torch.device("cpu"), ProcessGroup(store, rank, size)
    carrier._register_backend(cpu, ProcessGroup.BackendType.GLOO, gloo)
    register_group(name := f"carrier@{id(carrier)}", carrier)
    try:
        replace(name)
    finally:
        register_group(name, None)
    return carrier._get_backend(cpu)


def register_backend(name: str, create: Callable[..., Any]) -> None:
    """Registers a backend for the CPU and CUDA that has all of Gloo's calls."""
    if _RELEASE < (2, 14):
        _make_room_for_backend(name)
    dist.Backend.register_backend(name, create, extended_api=True, devices=["cpu", "cuda"])
    if _RELEASE >= (2, 14):
        # A group holds one backend of each type, and plugins such as "nccl-legacy" are all CUSTOM.
        # GLOO will not do: PyTorch takes a backend of that type for a ProcessGroupGloo.
        dist.Backend.backend_type_map[name] = ProcessGroup.BackendType.UNDEFINED


def _make_room_for_backend(name: str) -> None:
    class PassesForGloo(str):
        """monitored_barrier refuses a backend by the test `backend != "gloo"`."""

        def __ne__(self, other: object) -> bool:
            return other not in (name, "gloo")

    class Plugins(dict[str, Any]):
        """While keys() shows any plugin, a "cpu:gloo" group is left without a default backend."""

        def keys(self) -> Any:
            return [plugin for plugin in self if plugin != name.upper()]

    setattr(dist.Backend, name.upper(), PassesForGloo(name))
    dist.Backend._plugins = Plugins(dist.Backend._plugins)
