"""The FC-softmax as a module whose classes are spread over ranks."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.jit import is_scripting

from torch_ext import _groups, _head_queries
from torch_ext._agreement import Layout
from torch_ext._compat import keep_in_order, scripted_too
from torch_ext._cosine import NumberOrTensor, number_of
from torch_ext._head_options import HeadOptions
from torch_ext._log_probs import LogProbs

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

# These hold collectives, which other ranks wait for even if this one has no use for the result.
keep_in_order(
    "_sharded_fc_softmax_forward",
    "_sharded_fc_softmax_backward",
    "_sharded_fc_log_probs_forward",
    "_sharded_fc_log_probs_backward",
    "_sharded_fc_topk",
    "_sharded_fc_target_rank",
)
for _name in "softmax_loss", "log_probs", "topk", "target_rank":
    _op = getattr(torch.ops.torch_ext, f"sharded_fc_{_name}")
    torch.fx.node.has_side_effect(_op)
    torch.fx.node.has_side_effect(_op.default)


def _traceable(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A trace of the plain function would fix the row counts, and drop the checks."""
    if torch.jit.is_tracing():
        return torch.jit.script(function)  # type: ignore[attr-defined]
    return function


class DistributedFCSoftmax(HeadOptions):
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
        sampling_correction: Whether to subtract from each sampled logit the log of its class's
            chance of being sampled. None means yes, unless `cosine_scale` is set.
        sparse: The weight's and the bias's gradients are sparse, and hold the classes used.
        class_weight: This and the following are as in `fc_softmax_loss`. `cosine_scale` and the
            margins may be tensors of one element, and a Parameter is trained.

    Attributes:
        weight: The vectors of classes `class_start` to `class_end`.
        bias: Their biases, or None.
    """

    # TorchScript reads the annotations of this class alone.
    shard: Tensor
    class_weight: Tensor | None
    class_counts: Tensor | None
    counted_steps: Tensor | None
    softcap: float | None
    max_rows: int | None
    sampling_correction: bool | None
    workspace_mib: float | int | None
    _scheduled: list[str]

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
        sampling_correction: bool | None = None,
        sparse: bool = False,
        class_weight: Tensor | None = None,
        reduction: str = "mean",
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        softcap: float | None = None,
        cosine_scale: NumberOrTensor = None,
        arc_margin: NumberOrTensor = 0.0,
        cos_margin: NumberOrTensor = 0.0,
        workspace_mib: float | int | None = None,
        temperature: float = 1.0,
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
        self.sampling_correction, self.sparse = sampling_correction, sparse
        self.reduction, self.ignore_index = reduction, ignore_index
        self.label_smoothing, self.z_loss = label_smoothing, z_loss
        self.softcap, self.temperature = softcap, temperature
        self.cosine_scale, self.arc_margin, self.cos_margin = cosine_scale, arc_margin, cos_margin
        self.workspace_mib = workspace_mib
        self._verify_replicas = replicated_input
        self._accept_options()

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        reduction: str | None = None,
        arc_margin: NumberOrTensor = None,
        cos_margin: NumberOrTensor = None,
        cosine_scale: NumberOrTensor = None,
    ) -> Tensor:
        """The loss. "mean" and "sum" cover all ranks' rows, and "none" gives this rank's.

        An option that is not None takes the place of the head's, for this call. A margin may be a
        tensor of `target`'s shape.
        """
        options = reduction, arc_margin, cos_margin, cosine_scale
        return self._run_loss(input, target, *options, False)[0]

    @scripted_too
    def loss_and_correct(
        self,
        input: Tensor,
        target: Tensor,
        reduction: str | None = None,
        arc_margin: NumberOrTensor = None,
        cos_margin: NumberOrTensor = None,
        cosine_scale: NumberOrTensor = None,
    ) -> tuple[Tensor, Tensor]:
        """The loss, and whether each row's target, without margin, beats all other classes."""
        return self._run_loss(input, target, reduction, arc_margin, cos_margin, cosine_scale, True)

    @scripted_too
    def log_probs(self, input: Tensor, ids: Tensor, entropy: bool = False) -> LogProbs:
        """As `fc_log_probs`, for this rank's rows: all classes, no margin."""
        if not is_scripting():
            results = self._run(self._log_probs, input, 1, self.sparse, ids=ids, entropy=entropy)
            return LogProbs(*results)
        else:
            return LogProbs(*self._log_probs(self._layout(), input, ids, entropy))

    @scripted_too
    def topk(self, input: Tensor, k: int, exclude: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The log-probabilities and ids of each row's `k` best classes: no margin, no gradient.

        `exclude` holds `[..., E]` ids to skip, padded with negative numbers. They still count in
        the softmax's sum. Where fewer than `k` classes are left, the rest are `-inf` and -1.
        """
        if not is_scripting():
            return self._run(self._topk, input, 1, False, k=k, exclude=exclude)
        else:
            return self._topk(self._layout(), input, k, exclude)

    @scripted_too
    def target_rank(self, input: Tensor, target: Tensor, exclude: Tensor | None = None) -> Tensor:
        """How many classes beat each row's target, without margin: 0 is best.

        `exclude` is as in `topk`. An ignored row gives `num_classes`.
        """
        if not is_scripting():
            return self._run(self._target_rank, input, 1, False, target=target, exclude=exclude)
        else:
            return self._target_rank(self._layout(), input, target, exclude)

    @scripted_too
    def logits(self, input: Tensor) -> Tensor:
        """The scores of all classes for this rank's rows: no margin, no gradient."""
        if not is_scripting():
            return self._run(self._logits, input, 1, False)
        else:
            return self._logits(self._layout(), input)

    @scripted_too
    def embed(self, ids: Tensor) -> Tensor:
        """The vectors of the classes `ids`, as `F.embedding` of the whole weight would give."""
        if not is_scripting():
            return self._run(self._embed, ids, 0, self.sparse)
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

    def _run_loss(
        self,
        input: Tensor,
        target: Tensor,
        reduction: str | None,
        arc_margin: NumberOrTensor,
        cos_margin: NumberOrTensor,
        cosine_scale: NumberOrTensor,
        needs_correct: bool,
    ) -> tuple[Tensor, Tensor]:
        if not is_scripting():
            return self._run(
                self._loss,
                input,
                1,
                self.sparse,
                target=target,
                reduction=reduction,
                arc_margin=arc_margin,
                cos_margin=cos_margin,
                cosine_scale=cosine_scale,
                needs_correct=needs_correct,
            )
        else:
            options = reduction, arc_margin, cos_margin, cosine_scale, needs_correct
            return self._loss(self._layout(), input, target, *options)

    def _loss(
        self,
        layout: Layout,
        input: Tensor,
        target: Tensor,
        reduction: str | None,
        arc_margin: NumberOrTensor,
        cos_margin: NumberOrTensor,
        cosine_scale: NumberOrTensor,
        needs_correct: bool,
    ) -> tuple[Tensor, Tensor]:
        weight, bias = self._layer()
        scale, scale_tensor = self._scale(layout, cosine_scale)
        arc, arc_tensor = self._margin(layout, "arc_margin", self.arc_margin, arc_margin, scale)
        cos, cos_tensor = self._margin(layout, "cos_margin", self.cos_margin, cos_margin, scale)
        class_counts, counted_steps = self._counts(scale is not None)
        return torch.ops.torch_ext.sharded_fc_softmax_loss(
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
            scale,
            arc,
            cos,
            number_of(self.workspace_mib),
            *self._placement(layout),
            self.sample_rate if self.training else 1.0,
            self.temperature,
            scale_tensor,
            arc_tensor,
            cos_tensor,
            class_counts,
            counted_steps,
            self.sparse,
            needs_correct,
        )

    def _log_probs(
        self, layout: Layout, input: Tensor, ids: Tensor, entropy: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        weight, bias = self._layer()
        log_probs, logsumexp, entropies = torch.ops.torch_ext.sharded_fc_log_probs(
            input,
            weight,
            ids,
            bias,
            self.ignore_index,
            self.softcap,
            self.temperature,
            entropy,
            number_of(self.workspace_mib),
            *self._scale(layout, None),
            *self._placement(layout),
            self.sparse,
        )
        return log_probs, logsumexp, entropies if entropy else None

    def _topk(
        self, layout: Layout, input: Tensor, k: int, exclude: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        weight, bias = self._layer()
        scale, scale_tensor = self._scale(layout, None)
        return torch.ops.torch_ext.sharded_fc_topk(
            input,
            weight,
            k,
            bias,
            self.softcap,
            scale,
            number_of(self.workspace_mib),
            *self._placement(layout),
            self.temperature,
            scale_tensor,
            exclude,
        )

    def _target_rank(
        self, layout: Layout, input: Tensor, target: Tensor, exclude: Tensor | None
    ) -> Tensor:
        weight, bias = self._layer()
        return torch.ops.torch_ext.sharded_fc_target_rank(
            input,
            weight,
            target,
            bias,
            self.ignore_index,
            self.softcap,
            None if self.cosine_scale is None else 1.0,  # its value changes no order
            number_of(self.workspace_mib),
            *self._placement(layout),
            exclude,
        )

    def _logits(self, layout: Layout, input: Tensor) -> Tensor:
        layer = *self._layer(), self.softcap, *self._scale(layout, None), self.temperature
        arguments = input, *layer, self.shard, layout, self._is_first_call()
        if not is_scripting():
            return _traceable(_head_queries.logits)(*arguments)
        else:
            return _head_queries.logits(*arguments)

    def _embed(self, layout: Layout, ids: Tensor) -> Tensor:
        arguments = ids, self._layer()[0], self.shard, layout, self.sparse
        if not is_scripting():
            return _traceable(_head_queries.embed)(*arguments)
        else:
            return _head_queries.embed(*arguments)
