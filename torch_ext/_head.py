"""The FC-softmax as a module whose classes are spread over ranks."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.jit import is_scripting

from torch_ext import _groups, _head_queries
from torch_ext._agreement import Layout
from torch_ext._compat import keep_in_order, never_compiled, scripted_too
from torch_ext._dtensors import is_dtensor, splits_of, to_whole
from torch_ext._fc_softmax import refuse_learned
from torch_ext._head_layer import ShardedLayer
from torch_ext._library import direct_call
from torch_ext._shards.wrappers import refuse_join

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Result = TypeVar("Result")

_sharded_loss = direct_call("sharded_fc_softmax_loss")
_sharded_topk = direct_call("sharded_fc_topk")

# These hold collectives, which other ranks wait for even if this one has no use for the result.
keep_in_order("_sharded_fc_softmax_forward", "_sharded_fc_softmax_backward", "_sharded_fc_topk")
for _op in (torch.ops.torch_ext.sharded_fc_softmax_loss, torch.ops.torch_ext.sharded_fc_topk):
    torch.fx.node.has_side_effect(_op)
    torch.fx.node.has_side_effect(_op.default)


@never_compiled
def _break_graph_for_want_of_max_rows(method: Callable[..., Any], *args: Any) -> Any:
    """The shapes depend on the other ranks' rows. PyTorch's message shows this function's name."""
    return method(*args)


def _traceable(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A trace of the plain function would fix the row counts, and drop the checks."""
    if torch.jit.is_tracing():
        return torch.jit.script(function)  # type: ignore[attr-defined]
    return function


class DistributedFCSoftmax(ShardedLayer):
    """A classifier and its loss, of which each rank of a group holds a range of classes.

    Every rank of the group makes each call, and backward, together. Class ids are global. A
    backbone in DDP followed by this head trains as one process would on all ranks' rows.

    Args:
        in_features: The width of a row.
        num_classes: The number of classes over all ranks.
        bias: By default there is one, unless `cosine_scale` is set.
        group: None for all ranks, a ProcessGroup, a list of global ranks in shard order, or a 1-D
            DeviceMesh, which makes the parameters DTensors. Without torch.distributed, this
            process holds all classes.
        replicated_input: Every rank passes the same rows, as in tensor parallelism.
        sample_rate: In training mode, the share of its classes that each rank uses (Partial FC).
            The batch's own classes are always among them.
        max_rows: A bound on each rank's rows, which gives static shapes and no host sync.
        class_weight: This and the following are as in `fc_softmax_loss`.

    Attributes:
        weight: The vectors of classes `class_start` to `class_end`.
        bias: Their biases, or None.
    """

    shard: Tensor
    class_weight: Tensor | None
    softcap: float | None
    cosine_scale: float | None
    max_rows: int | None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        bias: bool | None = None,
        group: "_groups.GroupLike | DeviceMesh" = None,
        replicated_input: bool = False,
        sample_rate: float = 1.0,
        max_rows: int | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        class_weight: Tensor | None = None,
        reduction: str = "mean",
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        softcap: float | None = None,
        cosine_scale: float | None = None,
        arc_margin: float = 0.0,
        cos_margin: float = 0.0,
        workspace_mib: int = 2048,
    ) -> None:
        bound = 1 if max_rows is None else max_rows
        for name, size in (
            ("in_features", in_features),
            ("num_classes", num_classes),
            ("max_rows", bound),
        ):
            if size < 1:
                raise ValueError(
                    f"DistributedFCSoftmax: expected a positive {name}, but got {size}"
                )
        numbers = label_smoothing, z_loss, softcap, cosine_scale, arc_margin, cos_margin
        refuse_learned("DistributedFCSoftmax", *numbers)
        super().__init__(
            in_features,
            num_classes,
            cosine_scale is None if bias is None else bias,
            group,
            replicated_input,
            max_rows,
            class_weight,
            device,
            dtype,
        )
        self.sample_rate = float(sample_rate)
        self.reduction = reduction
        self.ignore_index = ignore_index
        self.label_smoothing = float(label_smoothing)
        self.z_loss = float(z_loss)
        self.softcap = None if softcap is None else float(softcap)
        self.cosine_scale = None if cosine_scale is None else float(cosine_scale)
        self.arc_margin = float(arc_margin)
        self.cos_margin = float(cos_margin)
        self.workspace_mib = workspace_mib
        self._verify_replicas = replicated_input
        self._check_options()

    def forward(self, input: Tensor, target: Tensor, reduction: str | None = None) -> Tensor:
        """The loss. "mean" and "sum" cover all ranks' rows, and "none" gives this rank's."""
        return self.loss_and_correct(input, target, reduction)[0]

    @scripted_too
    def loss_and_correct(
        self, input: Tensor, target: Tensor, reduction: str | None = None
    ) -> tuple[Tensor, Tensor]:
        """The loss, and whether each row's target, without margin, beats all other classes."""
        if not is_scripting():
            return self._run(self._loss, input, 1, target, reduction)
        else:
            return self._loss(self._layout(), input, target, reduction)

    @scripted_too
    def topk(self, input: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The log-probabilities and ids of each row's `k` best classes: no margin, no gradient."""
        if not is_scripting():
            return self._run(self._topk, input, 1, k)
        else:
            return self._topk(self._layout(), input, k)

    @scripted_too
    def logits(self, input: Tensor) -> Tensor:
        """The scores of all classes for this rank's rows: no margin, no gradient."""
        if not is_scripting():
            return self._run(self._logits, input, 1)
        else:
            return self._logits(self._layout(), input)

    @scripted_too
    def embed(self, ids: Tensor) -> Tensor:
        """The vectors of the classes `ids`, as `F.embedding` of the whole weight would give."""
        if not is_scripting():
            return self._run(self._embed, ids, 0)
        else:
            return self._embed(self._layout(), ids)

    def to_linear(self) -> nn.Linear:
        """The whole layer, gathered on every rank. Its vectors are not normalised."""
        with torch.no_grad():
            weight, bias = _head_queries.whole_layer(*self._layer(), self.shard, self._layout())
        linear = nn.Linear(self.in_features, self.num_classes, bias is not None, "meta")
        linear.weight = nn.Parameter(weight)
        if bias is not None:
            linear.bias = nn.Parameter(bias)
        return linear

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, num_classes={self.num_classes}, "
            f"bias={self.bias is not None}, classes=[{self.class_start}, {self.class_end})"
        )

    def _run(
        self, method: Callable[..., Result], input: Tensor, feature_dims: int, *args: Any
    ) -> Result:
        self._check_surroundings()
        if is_dtensor(input):
            return self._run_on_dtensor(method, input, input.dim() - feature_dims, args)
        if args and is_dtensor(args[0]):
            raise TypeError("DistributedFCSoftmax: expected a plain target with a plain input")
        if self.group_size == 1 or self.max_rows is not None:
            return method(self._layout(), input, *args)
        if torch.compiler.is_exporting():
            raise RuntimeError("DistributedFCSoftmax: on several ranks, export needs max_rows")
        return _break_graph_for_want_of_max_rows(method, self._layout(), input, *args)

    def _run_on_dtensor(self, method: Any, input: Any, row_dims: int, args: Any) -> Any:
        if not self._on_mesh:
            raise TypeError(
                "DistributedFCSoftmax: got a DTensor, but the head is on no mesh. Make it with "
                "group=mesh"
            )
        from torch_ext import _dtensor_calls

        return _dtensor_calls.call_head(method, self._layout(), input, row_dims, args)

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

    def _loss(
        self, layout: Layout, input: Tensor, target: Tensor, reduction: str | None
    ) -> tuple[Tensor, Tensor]:
        weight, bias = self._layer()
        arguments = (
            input,
            weight,
            target,
            bias,
            self._class_weight_for(weight),
            self.reduction if reduction is None else reduction,
            self.ignore_index,
            self.label_smoothing,
            self.z_loss,
            self.softcap,
            self.cosine_scale,
            self.arc_margin,
            self.cos_margin,
            float(self.workspace_mib),
            self.shard,
            self.num_classes,
            self.group_name,
            layout.replicated_input,
            self._is_first_call(),
            layout.max_rows,
            self.sample_rate if self.training else 1.0,
        )
        if is_scripting() or is_dynamo_compiling():
            return torch.ops.torch_ext.sharded_fc_softmax_loss(*arguments)
        else:
            return _sharded_loss(*arguments)

    def _topk(self, layout: Layout, input: Tensor, k: int) -> tuple[Tensor, Tensor]:
        weight, bias = self._layer()
        arguments = (
            input,
            weight,
            k,
            bias,
            self.softcap,
            self.cosine_scale,
            float(self.workspace_mib),
            self.shard,
            self.num_classes,
            self.group_name,
            layout.replicated_input,
            self._is_first_call(),
            layout.max_rows,
        )
        if is_scripting() or is_dynamo_compiling():
            return torch.ops.torch_ext.sharded_fc_topk(*arguments)
        else:
            return _sharded_topk(*arguments)

    def _logits(self, layout: Layout, input: Tensor) -> Tensor:
        weight, bias = self._layer()
        layer = weight, bias, self.softcap, self.cosine_scale, self.shard
        verify = self._is_first_call()
        if not is_scripting():
            return _traceable(_head_queries.logits)(input, *layer, layout, verify)
        else:
            return _head_queries.logits(input, *layer, layout, verify)

    def _embed(self, layout: Layout, ids: Tensor) -> Tensor:
        weight = self._layer()[0]
        if not is_scripting():
            return _traceable(_head_queries.embed)(ids, weight, self.shard, layout)
        else:
            return _head_queries.embed(ids, weight, self.shard, layout)

    def _check_options(self) -> None:
        """Lets the op judge the options now, on an empty batch of a one-class layer."""
        if self.class_weight is not None and self.class_weight.shape != (self.num_classes,):
            raise ValueError(
                f"DistributedFCSoftmax: expected class_weight of shape [{self.num_classes}], "
                f"but got {list(self.class_weight.shape)}"
            )
        if not 0 < self.sample_rate <= 1:
            raise ValueError(
                f"DistributedFCSoftmax: expected sample_rate in (0, 1], but got {self.sample_rate}"
            )
        weight = torch.empty(1, 1, device="meta")
        torch.ops.torch_ext.fc_softmax_loss(
            weight[:0],
            weight,
            weight.new_empty(0, dtype=torch.int64),
            None if self.bias is None else weight[0],
            None,
            self.reduction,
            self.ignore_index,
            self.label_smoothing,
            self.z_loss,
            self.softcap,
            self.cosine_scale,
            self.arc_margin,
            self.cos_margin,
            self.workspace_mib,
        )
