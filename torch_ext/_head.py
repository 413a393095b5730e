"""The FC-softmax as a module whose classes are spread over ranks."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._jit_internal import FunctionModifiers
from torch.compiler import is_dynamo_compiling
from torch.jit import is_scripting

from torch_ext import _groups, _head_queries
from torch_ext._agreement import Layout
from torch_ext._fc_softmax import refuse_dtensors
from torch_ext._library import direct_call
from torch_ext._ordering import keep_in_order
from torch_ext._shards import as_dtensor, is_dtensor, own_part

Result = TypeVar("Result")
Method = TypeVar("Method", bound=Callable[..., Any])

_sharded_loss = direct_call("sharded_fc_softmax_loss")
_sharded_topk = direct_call("sharded_fc_topk")

# These hold collectives, which other ranks wait for even if this one has no use for the result.
keep_in_order("_sharded_fc_softmax_forward", "_sharded_fc_softmax_backward", "_sharded_fc_topk")
for _op in (torch.ops.torch_ext.sharded_fc_softmax_loss, torch.ops.torch_ext.sharded_fc_topk):
    torch.fx.node.has_side_effect(_op)
    torch.fx.node.has_side_effect(_op.default)


@torch._disable_dynamo  # torch.compiler.disable, without its slow import of the compiler
def _break_graph_for_want_of_max_rows(method: Callable[..., Any], *args: Any) -> Any:
    """The shapes depend on the other ranks' rows. PyTorch's message shows this function's name."""
    return method(*args)


def _scripted_too(method: Method) -> Method:
    """The mark of torch.jit.export, without a call into that deprecated module."""
    method._torchscript_modifier = FunctionModifiers.EXPORT  # type: ignore[attr-defined]
    return method


def _traceable(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A trace of the plain function would fix the row counts, and drop the checks."""
    if torch.jit.is_tracing():
        return torch.jit.script(function)  # type: ignore[attr-defined]
    return function


class _BlankLinear(nn.Linear):
    def reset_parameters(self) -> None:
        """Even on the meta device, this takes longer than copying a small layer."""


class DistributedFCSoftmax(nn.Module):
    """A classifier and its loss, of which each rank of a group holds a range of classes.

    Every rank of the group makes each call, and backward, together. Class ids are global. A
    backbone in DDP followed by this head trains as one process would on all ranks' rows.

    Args:
        in_features: The width of a row.
        num_classes: The number of classes over all ranks.
        bias: By default there is one, unless `cosine_scale` is set.
        group: None for all ranks, a ProcessGroup, or a list of global ranks in shard order.
            Without torch.distributed, this process holds all classes.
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
    softcap: float | None
    cosine_scale: float | None
    max_rows: int | None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        bias: bool | None = None,
        group: _groups.GroupLike = None,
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
        super().__init__()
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
        self.in_features = in_features
        self.num_classes = num_classes
        self.replicated_input = replicated_input
        self.sample_rate = float(sample_rate)
        self.max_rows = max_rows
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

        self.group_name = _groups.group_name(group)
        self.rank, self.group_size = 0, 1
        if self.group_name:
            members = _groups.process_group(self.group_name)
            self.rank, self.group_size = members.rank(), members.size()
        self.shard_size = math.ceil(num_classes / self.group_size)
        self.class_start = min(self.rank * self.shard_size, num_classes)
        self.class_end = min(self.class_start + self.shard_size, num_classes)

        def parameter(*shape: int) -> nn.Parameter:
            classes = self.class_end - self.class_start
            return nn.Parameter(torch.empty(classes, *shape, device=device, dtype=dtype))

        self.weight = parameter(in_features)
        has_bias = cosine_scale is None if bias is None else bias
        self.bias: nn.Parameter | None
        self.register_parameter("bias", parameter() if has_bias else None)
        self.class_weight: Tensor | None
        # No state dict holds them, so on the meta device they wait here for real parameters.
        self._waiting_class_weight = class_weight if self.weight.is_meta else None
        if class_weight is not None:
            class_weight = class_weight.detach().to(self.weight.device)
        self.register_buffer("class_weight", class_weight, persistent=False)
        # Whatever overwrites the shard with another rank's overwrites this too, and the op notices.
        record = torch.empty(3, dtype=torch.int64, device=device)
        self.register_buffer("shard", record, persistent=False)
        self.reset_parameters()
        self._check_options()

    def reset_parameters(self) -> None:
        """Draws the shard as `nn.Linear` would, from a random stream of its own."""
        if self.weight.is_meta:
            return
        generator = None
        if self.group_size > 1:
            seed = int(torch.randint(2**31, (), device="cpu")) + self.rank
            generator = torch.Generator(self.weight.device).manual_seed(seed)
        bound = 1 / math.sqrt(self.in_features)
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound, generator=generator)
        self._fill_buffers()

    def forward(self, input: Tensor, target: Tensor, reduction: str | None = None) -> Tensor:
        """The loss. "mean" and "sum" cover all ranks' rows, and "none" gives this rank's."""
        return self.loss_and_correct(input, target, reduction)[0]

    @_scripted_too
    def loss_and_correct(
        self, input: Tensor, target: Tensor, reduction: str | None = None
    ) -> tuple[Tensor, Tensor]:
        """The loss, and whether each row's target, without margin, beats all other classes."""
        if not is_scripting():
            return self._run(self._loss, input, target, reduction)
        else:
            return self._loss(input, target, reduction)

    @_scripted_too
    def topk(self, input: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The log-probabilities and ids of each row's `k` best classes: no margin, no gradient."""
        if not is_scripting():
            return self._run(self._topk, input, k)
        else:
            return self._topk(input, k)

    @_scripted_too
    def logits(self, input: Tensor) -> Tensor:
        """The scores of all classes for this rank's rows: no margin, no gradient."""
        if not is_scripting():
            return self._run(self._logits, input)
        else:
            return self._logits(input)

    @_scripted_too
    def embed(self, ids: Tensor) -> Tensor:
        """The vectors of the classes `ids`, as `F.embedding` of the whole weight would give."""
        if not is_scripting():
            return self._run(self._embed, ids)
        else:
            return self._embed(ids)

    def to_linear(self) -> nn.Linear:
        """The whole layer, gathered on every rank. Its vectors are not normalised."""
        has_bias = self.bias is not None
        linear: nn.Linear = _BlankLinear(self.in_features, self.num_classes, has_bias, "meta")
        linear.__class__ = nn.Linear
        for name, shard in self.named_parameters():
            whole = _head_queries.whole(shard, self.shard, self._layout())
            setattr(linear, name, nn.Parameter(whole))
        return linear

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, num_classes={self.num_classes}, "
            f"bias={self.bias is not None}, classes=[{self.class_start}, {self.class_end})"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weight", "bias") and is_dtensor(value) and self.group_size > 1:
            raise TypeError(
                f"DistributedFCSoftmax: {name} is a shard already, and cannot become a DTensor. "
                "With fully_shard, pass ignored_params=set(head.parameters())"
            )
        super().__setattr__(name, value)

    def _fill_buffers(self) -> None:
        if self._waiting_class_weight is not None and not self.weight.is_meta:
            self.class_weight = self._waiting_class_weight.detach().to(self.weight.device)
            self._waiting_class_weight = None
        record = self.weight.new_tensor(
            [self.class_start, self.class_end, self.num_classes], dtype=torch.int64
        )
        if self.shard.device == record.device:
            self.shard.copy_(record)  # a captured CUDA graph knows this address
        else:
            self.shard = record

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.group_size > 1 and not keep_vars:
            for name, shard in self.named_parameters(recurse=False):
                destination[prefix + name] = as_dtensor(self, shard)

    def _load_from_state_dict(  # type: ignore[override]
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        parts = {}
        for name, shard in self.named_parameters(recurse=False):
            if isinstance(value := state_dict.get(prefix + name), Tensor):
                try:
                    part = own_part(self, shard, value)
                except ValueError as error:
                    errors: list[str] = rest[-1]
                    errors.append(f"{prefix}{name}: {error}")
                    return
                # Assigning a slice would keep the whole layer alive.
                assigns = metadata.get("assign_to_params_buffers") and self.group_size > 1
                parts[prefix + name] = part.clone() if assigns else part
        super()._load_from_state_dict(state_dict | parts, prefix, metadata, *rest)
        if prefix + "weight" in parts:
            self._fill_buffers()  # those of a head from the meta device are still blank

    def _run(self, method: Callable[..., Result], *args: Any) -> Result:
        if self.group_size == 1 or self.max_rows is not None:
            return method(*args)
        if torch.compiler.is_exporting():
            raise RuntimeError("DistributedFCSoftmax: on several ranks, export needs max_rows")
        return _break_graph_for_want_of_max_rows(method, *args)

    def _layer(self, input: Tensor) -> tuple[Tensor, Tensor | None]:
        """The weight and bias, whose look-up is a good part of a small call."""
        weight, bias = self.weight, self.bias
        if not is_scripting():
            refuse_dtensors("DistributedFCSoftmax", input, weight, None, bias)
        return weight, bias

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

    def _loss(self, input: Tensor, target: Tensor, reduction: str | None) -> tuple[Tensor, Tensor]:
        weight, bias = self._layer(input)
        arguments = (
            input,
            weight,
            target,
            bias,
            self.class_weight,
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
            self.replicated_input,
            self._is_first_call(),
            self.max_rows,
            self.sample_rate if self.training else 1.0,
        )
        if is_scripting() or is_dynamo_compiling():
            return torch.ops.torch_ext.sharded_fc_softmax_loss(*arguments)
        else:
            return _sharded_loss(*arguments)

    def _topk(self, input: Tensor, k: int) -> tuple[Tensor, Tensor]:
        weight, bias = self._layer(input)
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
            self.replicated_input,
            self._is_first_call(),
            self.max_rows,
        )
        if is_scripting() or is_dynamo_compiling():
            return torch.ops.torch_ext.sharded_fc_topk(*arguments)
        else:
            return _sharded_topk(*arguments)

    def _layout(self) -> Layout:
        return Layout(
            self.group_name,
            self.rank,
            self.group_size,
            self.num_classes,
            self.shard_size,
            self.replicated_input,
            self.max_rows,
        )

    def _logits(self, input: Tensor) -> Tensor:
        weight, bias = self._layer(input)
        layer = weight, bias, self.softcap, self.cosine_scale, self.shard
        verify = self._is_first_call()
        if not is_scripting():
            return _traceable(_head_queries.logits)(input, *layer, self._layout(), verify)
        else:
            return _head_queries.logits(input, *layer, self._layout(), verify)

    def _embed(self, ids: Tensor) -> Tensor:
        weight = self._layer(ids)[0]
        if not is_scripting():
            return _traceable(_head_queries.embed)(ids, weight, self.shard, self._layout())
        else:
            return _head_queries.embed(ids, weight, self.shard, self._layout())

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
