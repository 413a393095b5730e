"""What every call of the head goes through before it reaches its op."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.jit import is_scripting

from torch_ext._agreement import Layout
from torch_ext._compat import is_exporting, never_compiled
from torch_ext._cosine import COSINE_OPTIONS
from torch_ext._dtensors import is_dtensor, splits_of, to_whole
from torch_ext._head_layer import ShardedLayer
from torch_ext._shards.wrappers import refuse_join

Result = TypeVar("Result")


# Where the graph must be whole, PyTorch's message shows the names of these two.
@never_compiled
def _break_graph_for_want_of_max_rows(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The shapes depend on the other ranks' rows."""
    return method(*args, **kwargs)


@never_compiled
def _break_graph_for_sparse_gradient(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return method(*args, **kwargs)


class CallRunner(ShardedLayer):
    """Checks a call's surroundings, takes DTensors apart, and breaks a graph if it must."""

    _verify_replicas: bool

    def _run(
        self,
        method: Callable[..., Result],
        input: Tensor,
        feature_dims: int,
        sparse: bool,
        **arguments: Any,
    ) -> Result:
        """`method(layout, input, **arguments)`, which gives the weight a `sparse` gradient."""
        self._check_surroundings()
        if sparse:
            self._check_can_be_sparse()
        if is_dtensor(input):
            return self._run_on_dtensor(method, input, input.dim() - feature_dims, arguments)
        for name, value in arguments.items():
            if is_dtensor(value):
                if name not in COSINE_OPTIONS or value.numel() != 1:
                    raise TypeError(
                        f"DistributedFCSoftmax: expected a plain {name} with a plain input"
                    )
                arguments[name] = to_whole(value)
        has_static_shapes = self.group_size == 1 or self.max_rows is not None
        if is_exporting():
            if not has_static_shapes:
                raise RuntimeError("DistributedFCSoftmax: on several ranks, export needs max_rows")
        elif not has_static_shapes:
            return _break_graph_for_want_of_max_rows(method, self._layout(), input, **arguments)
        elif sparse and torch.is_grad_enabled() and any(p.requires_grad for p in self.parameters()):
            return _break_graph_for_sparse_gradient(method, self._layout(), input, **arguments)
        return method(self._layout(), input, **arguments)

    def _run_on_dtensor(self, method: Any, input: Any, row_dims: int, arguments: Any) -> Any:
        if not self._on_mesh:
            raise TypeError(
                "DistributedFCSoftmax: got a DTensor, but the head is on no mesh. Make it with "
                "group=mesh"
            )
        from torch_ext import _dtensor_calls

        return _dtensor_calls.call_head(method, self._layout(), input, row_dims, arguments)

    def _check_surroundings(self) -> None:
        if self.group_size > 1 and not torch.compiler.is_compiling():
            refuse_join()
        is_lone_copy = self._is_early and not self._is_averaged and dist.is_initialized()
        trains = is_lone_copy and torch.is_grad_enabled() and self.weight.requires_grad
        if trains and self.training and dist.get_world_size() > 1:
            raise RuntimeError(
                "DistributedFCSoftmax: this head was made before init_process_group or "
                "Accelerator(), so every rank would train a whole copy of its own. Make it "
                "afterwards, or use torch_ext.accelerate.prepare or torch_ext.lightning."
                "ShardedHeadStrategy, which shard it. For a copy on each rank, pass group=[rank]"
            )

    def _check_can_be_sparse(self) -> None:
        if is_dtensor(self.weight):
            raise TypeError(
                "DistributedFCSoftmax: sparse=True needs plain parameters, not DTensors. In place "
                "of a mesh pass group=mesh.get_group(), and pass fully_shard "
                "ignored_params=set(head.parameters())"
            )

    def _layer(self) -> tuple[Tensor, Tensor | None]:
        """This rank's weight and bias, as plain tensors."""
        weight, bias = self.weight, self.bias
        if not is_scripting():  # noqa: SIM102 (TorchScript skips only this form)
            if is_dtensor(weight):
                return self._local(weight), None if bias is None else self._local(bias)
        return weight, bias

    def _local(self, shard: Any) -> Tensor:
        if not self._is_under_fsdp(shard) or not splits_of(shard):
            return shard.to_local()
        # fully_shard has split it further, and gathers it only around forward.
        if torch.is_grad_enabled() and shard.requires_grad:
            raise RuntimeError(
                "DistributedFCSoftmax: under fully_shard, only forward can give the head a "
                "gradient. Make this call inside a wrapped module's forward, or under no_grad, or "
                'first call register_fsdp_forward_method(head, "loss_and_correct") or the like'
            )
        return to_whole(shard)[self.class_start : self.class_end]

    def _class_weight_for(self, weight: Tensor) -> Tensor | None:
        class_weight = self.class_weight
        if class_weight is None or class_weight.device == weight.device:
            return class_weight
        if class_weight.is_meta:
            raise RuntimeError(
                "DistributedFCSoftmax: class_weight was made on the meta device, and no state "
                'dict holds its values. Make it with device="cpu", or assign head.class_weight'
            )
        return class_weight.to(weight.device, non_blocking=weight.is_cuda)

    def _placement(self, layout: Layout) -> tuple[Tensor, int, str, bool, bool, int | None]:
        """The arguments by which a sharded op knows where the classes and rows are."""
        rows = layout.replicated_input, self._is_first_call(), layout.max_rows
        return self.shard, self.num_classes, self.group_name, *rows

    def _is_first_call(self) -> bool:
        if not self._verify_replicas:
            return False
        if not is_scripting():  # noqa: SIM102 (TorchScript skips only this form)
            if self._cannot_wait():
                return False
        self._verify_replicas = False
        return True

    def _cannot_wait(self) -> bool:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return True
        return self.weight.is_cuda and torch.cuda.is_current_stream_capturing()
