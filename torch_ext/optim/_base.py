"""What the optimizers share: a step that checks every gradient before it writes anything."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torch_ext import _compat
from torch_ext._dtensors import is_dtensor
from torch_ext._huge_pages import in_huge_pages

_FLOATS = torch.float32, torch.float64, torch.bfloat16, torch.float16
# A state dict of PyTorch's may bring these along.
_UNSUPPORTED = "amsgrad", "dampening", "differentiable", "maximize"

Group = dict[str, Any]


@dataclass
class Update:
    """One parameter's part in a step. All but `parameter` are this rank's plain tensors."""

    parameter: Tensor
    weights: Tensor
    values: Tensor  # the gradient, or a row for each of `ids`
    ids: Tensor | None
    order: Tensor | None
    states: list[Tensor]

    def step_rows(self, rule: str, **options: Any) -> None:
        weights, values, *states = torch.atleast_1d(self.weights, self.values, *self.states)
        values = values.to(weights.dtype)
        torch.ops.torch_ext._step_rows(
            rule, weights, states, values, self.ids, self.order, **options
        )

    def can_fuse(self) -> bool:
        """PyTorch's fused kernels take each tensor for one array, whatever its strides."""
        weights = self.weights
        return (
            _has_kernels(weights)
            and weights.numel() > 0
            and (weights.is_contiguous() or _is_permuted_array(weights))
            and all(
                each.stride() == weights.stride() and each.dtype == weights.dtype
                for each in (self.values, *self.states)
            )
        )


def _has_kernels(weights: Tensor) -> bool:
    return weights.dtype in _FLOATS and (weights.is_cpu or weights.is_cuda)


def _is_permuted_array(tensor: Tensor) -> bool:
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride)[::-1]).is_contiguous()


def dense_batches(
    updates: list[Update], may_fuse: Callable[[Tensor], bool] = lambda weights: True
) -> Iterator[tuple[bool, list[Update]]]:
    """The dense updates, in a batch of those that can be fused and one of the others."""
    batches: dict[bool, list[Update]] = {}
    for update in updates:
        if update.ids is None:
            batches.setdefault(update.can_fuse() and may_fuse(update.weights), []).append(update)
    yield from batches.items()


class RowOptimizer(Optimizer):
    """A subclass says what its state is, and updates a group."""

    _steps_dense_rows = False

    def _state_names(self, group: Group) -> tuple[str, ...]:
        raise NotImplementedError

    def _state_shape(self, parameter: Tensor) -> torch.Size:
        return parameter.shape

    def _new_state(self, parameter: Tensor) -> Tensor:
        state = torch.empty_like(parameter)
        in_huge_pages(_compat.local_part(state))
        return state.zero_()

    def _step_group(self, group: Group, updates: list[Update]) -> None:
        raise NotImplementedError

    def _check_options(self, group: Group) -> None:
        for name in "lr", "weight_decay", "momentum", "eps":
            if not float(group.get(name, 0)) >= 0:
                raise ValueError(f"{self._name}: expected {name} >= 0, but got {group[name]}")
        self._refuse_unsupported(group)

    def _refuse_unsupported(self, group: Group) -> None:
        for name in _UNSUPPORTED:
            if group.get(name):
                raise ValueError(f"{self._name}: {name}={group[name]} is not supported")

    @property
    def _name(self) -> str:
        return type(self).__name__

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):  # or PyTorch has an error of its own
            self._check_options({**self.defaults, **param_group})
        super().add_param_group(param_group)

    @_compat.never_compiled
    def step(self, closure: Any = None) -> Any:
        """Updates the parameters that have a gradient. Returns what `closure` returns."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            plans = [self._plan_group(group) for group in self.param_groups]
            for group, updates in zip(self.param_groups, plans, strict=True):
                for update in updates:
                    update.states = [
                        self._local_state(update.parameter, name)
                        for name in self._state_names(group)
                    ]
                self._step_group(group, updates)
                torch.autograd.graph.increment_version([each.parameter for each in updates])
        return loss

    def _plan_group(self, group: Group) -> list[Update]:
        self._refuse_unsupported(group)
        return [self._plan(group, each) for each in group["params"] if each.grad is not None]

    def _plan(self, group: Group, parameter: Any) -> Update:
        grad, weights = parameter.grad, _compat.local_part(parameter)
        if is_dtensor(parameter) and grad.placements != parameter.placements:
            grad = grad.redistribute(placements=parameter.placements)
        values, ids, order = _compat.local_part(grad), None, None
        is_sparse = values.layout != torch.strided
        if (is_sparse or self._steps_dense_rows) and not (
            _has_kernels(weights) and weights.layout == torch.strided
        ):
            raise TypeError(
                f"{self._name}: expected a dense, real floating-point parameter on the CPU or "
                f"CUDA, but got {weights.layout} and {weights.dtype} on {weights.device}"
            )
        if is_sparse and values.sparse_dim() == 0:
            values = values.to_dense()
        elif is_sparse:
            values, ids, order = torch.ops.torch_ext._sparse_rows(values, self._name)
        for name in self._state_names(group):
            state = self.state.get(parameter, {}).get(name)
            if state is not None and state.shape != self._state_shape(parameter):
                raise ValueError(
                    f"{self._name}: expected {name} of shape {list(self._state_shape(parameter))}"
                    f", but got {list(state.shape)}"
                )
        return Update(parameter, weights, values, ids, order, [])

    def _local_state(self, parameter: Tensor, name: str) -> Tensor:
        state = self.state[parameter]
        if state.get(name) is None:
            state[name] = self._new_state(parameter)
        elif state[name].is_sparse:  # as torch.optim.SGD leaves it after sparse gradients
            state[name] = state[name].to_dense()
        return _compat.local_part(state[name])
