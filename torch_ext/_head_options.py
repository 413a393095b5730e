"""The head's options: how they are set and checked, and what a call's op gets for them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import is_scripting

from torch_ext._agreement import Layout
from torch_ext._compat import kept_when_scripted
from torch_ext._cosine import (
    COSINE_OPTIONS,
    NumberOrTensor,
    as_tensor,
    as_tensor_if_changing,
    number_of,
    split,
    split_margin,
    split_scale,
)
from torch_ext._dtensors import is_dtensor, to_whole
from torch_ext._fc_softmax import fc_softmax_loss, refuse_learned
from torch_ext._head_runner import CallRunner

_NUMBERS = "label_smoothing", "z_loss", "softcap", "temperature"


class HeadOptions(CallRunner):
    """Options may be assigned at any time, as a schedule does."""

    sample_rate: float
    sampling_correction: bool | None
    sparse: bool
    reduction: str
    ignore_index: int
    label_smoothing: float
    z_loss: float
    softcap: float | None
    temperature: float
    cosine_scale: NumberOrTensor
    arc_margin: NumberOrTensor
    cos_margin: NumberOrTensor
    workspace_mib: float | int | None
    _scheduled: list[str]  # those of the scale and margins that were assigned a second time

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _NUMBERS:
            refuse_learned("DistributedFCSoftmax", value)
            value = number_of(value)
        elif name in COSINE_OPTIONS and not isinstance(value, Tensor):
            value = number_of(value)
            if hasattr(self, name) and name not in self._scheduled:
                self._scheduled = [*self._scheduled, name]
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        since_0_2 = {"sampling_correction": None, "sparse": False, "temperature": 1.0}
        super().__setstate__(since_0_2 | {"_scheduled": []} | state)

    @kept_when_scripted
    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        CallRunner._apply(self, fn, recurse)
        _move_cosine_tensors(self)
        return self

    def _accept_options(self) -> None:
        """Ends the constructor."""
        self._scheduled = []
        self._check_options()
        _move_cosine_tensors(self)
        self._counts(self.cosine_scale is not None)  # so that the state dict has them at once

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
        if self.sparse:
            self._check_can_be_sparse()
        options = {name: getattr(self, name) for name in _NUMBERS}
        options |= {name: _first_value(name, getattr(self, name)) for name in COSINE_OPTIONS}
        weight = torch.empty(1, 1, device="meta")
        fc_softmax_loss(
            weight[:0],
            weight,
            weight.new_empty(0, dtype=torch.int64),
            None if self.bias is None else weight[0],
            reduction=self.reduction,
            ignore_index=self.ignore_index,
            workspace_mib=self.workspace_mib,
            **options,
        )

    def _counts(self, has_cosine: bool) -> tuple[Tensor | None, Tensor | None]:
        """What the loss needs for its sampling correction, if it is to make one."""
        correction = self.sampling_correction
        corrects = not has_cosine if correction is None else correction
        if not (corrects and self.training and self.sample_rate < 1):
            return None, None
        self._keep_counts()
        return self.class_counts, self.counted_steps

    def _scale(self, layout: Layout, given: NumberOrTensor) -> tuple[float | None, Tensor | None]:
        return split_scale(self._cosine_option(layout, "cosine_scale", self.cosine_scale, given))

    def _margin(
        self,
        layout: Layout,
        name: str,
        own: NumberOrTensor,
        given: NumberOrTensor,
        scale: float | None,
    ) -> tuple[float, Tensor | None]:
        if scale is None:  # only the number 0 will do, as the op will say
            return split_margin(own if given is None else given)
        return split_margin(self._cosine_option(layout, name, own, given))

    def _cosine_option(
        self, layout: Layout, name: str, own: NumberOrTensor, given: NumberOrTensor
    ) -> NumberOrTensor:
        if not is_scripting():  # noqa: SIM102 (TorchScript skips only this form)
            if isinstance(given, Tensor) and not isinstance(given, nn.Parameter):
                return given.view_as(given)  # the op takes a leaf of shape [1] for a scalar
        if given is not None:
            return self._ready_to_change(layout, given)
        tensor = split(own)[1]
        if tensor is not None:
            return _as_scalar(tensor)
        return self._ready_to_change(layout, own) if name in self._scheduled else own

    def _ready_to_change(self, layout: Layout, value: NumberOrTensor) -> NumberOrTensor:
        # Ranks must pass the same tensors, whether or not they compile the call.
        if layout.ranks > 1 and layout.max_rows is not None:
            return as_tensor(value, self.weight.device)
        return as_tensor_if_changing(value, self.weight.device)


def _as_scalar(option: Tensor) -> Tensor:
    if not is_scripting():
        option = to_whole(option)
    # Without a dimension, it cannot pass for the margin of a rank's only row.
    return option.squeeze()


def _first_value(name: str, option: NumberOrTensor) -> float | None:
    if not isinstance(option, Tensor):
        return option
    if option.numel() != 1:
        raise ValueError(
            f"DistributedFCSoftmax: expected {name} to have one element, but got shape "
            f"{list(option.shape)}. Pass a margin for each row to the call, as in "
            "head(input, target, arc_margin=margins[target])"
        )
    return 1.0 if option.is_meta else float(to_whole(option.detach()))  # 1 suits all three


def _move_cosine_tensors(head: Any) -> None:
    """In place, because a schedule goes on updating the tensor that it gave. Dtypes stay."""
    device = head.weight.device
    for name in COSINE_OPTIONS:
        option = getattr(head, name)
        if not isinstance(option, Tensor) or not option.is_leaf or is_dtensor(option):
            continue
        if option.device != device and not option.is_meta and not head.weight.is_meta:
            option.data = option.data.to(device)
