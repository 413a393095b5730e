from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from torch_ext import _compat
from torch_ext._dtensors import is_dtensor
from torch_ext.optim._base import Group, RowOptimizer, Update


class RowwiseAdagrad(RowOptimizer):
    """Adagrad with one number of state for each row, which is an index of the first dimension.

        grad += weight_decay * row
        sum += mean(grad ** 2)
        row -= lr * grad / (sqrt(sum) + eps)

    For a 1-D parameter that is `torch.optim.Adagrad`. The sums are float32 or wider.
    """

    _steps_dense_rows = True

    def __init__(
        self, params: ParamsT, lr: float | Tensor, eps: float = 1e-10, weight_decay: float = 0
    ) -> None:
        super().__init__(params, {"lr": lr, "eps": eps, "weight_decay": weight_decay})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # PyTorch would round the sums to their parameters' dtypes. A hook takes them out of its
        # way, because only a hook sees them after a head has cut out its shard.
        loaded: dict[str, Any] = {}

        def set_aside(_: Optimizer, packed: dict[str, Any]) -> dict[str, Any]:
            if any(state and "sum" not in state for state in packed["state"].values()):
                raise ValueError(
                    f"{self._name}: expected its own state, but got another optimizer's"
                )
            loaded.update(packed)
            return {**packed, "state": {}}

        def put_back(_: Optimizer) -> None:
            for saved, group in zip(loaded["param_groups"], self.param_groups, strict=True):
                for key, parameter in zip(saved["params"], group["params"], strict=True):
                    if state := loaded["state"].get(key):
                        self.state[parameter]["sum"] = _fit_sums(parameter, state["sum"])

        with (
            self.register_load_state_dict_pre_hook(set_aside),
            self.register_load_state_dict_post_hook(put_back, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _state_names(self, group: Group) -> tuple[str, ...]:
        return ("sum",)

    def _state_shape(self, parameter: Tensor) -> torch.Size:
        return parameter.shape[:1]

    def _new_state(self, parameter: Tensor) -> Tensor:
        return _fit_sums(parameter, torch.zeros(parameter.shape[:1], device=parameter.device))

    def _step_group(self, group: Group, updates: list[Update]) -> None:
        options = {name: float(group[name]) for name in ("lr", "eps", "weight_decay")}
        for update in updates:
            if any(map(_splits_columns, getattr(update.parameter, "placements", ()))):
                sums = self.state[update.parameter]["sum"]
                _step_split_rows(update.parameter, sums, **options)
            else:
                update.step_rows("RowwiseAdagrad", **options)


def _splits_columns(placement: Any) -> bool:
    return getattr(placement, "dim", 0) != 0


def _fit_sums(parameter: Any, sums: Tensor) -> Tensor:
    """`sums` in their dtype, on the parameter's device, and split as its rows are."""
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    local = _compat.local_part(sums).to(parameter.device, dtype).contiguous()
    if not is_dtensor(parameter):
        return local

    from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

    mesh, shape = parameter.device_mesh, parameter.shape[:1]
    placements = [Replicate() if _splits_columns(each) else each for each in parameter.placements]
    if not is_dtensor(sums):
        return distribute_tensor(local, mesh, placements, src_data_rank=None)
    return DTensor.from_local(local, mesh, placements, shape=shape, stride=(1,) * len(shape))


def _step_split_rows(parameter: Any, sums: Any, lr: float, eps: float, weight_decay: float) -> None:
    """For a DTensor of which each rank holds only a part of a row, as in tensor parallelism."""
    grad = parameter.grad.redistribute(placements=parameter.placements).to(sums.dtype)
    if weight_decay != 0:
        grad = grad.add(parameter, alpha=weight_decay)
    squares = grad.square().sum(tuple(range(1, grad.dim())))
    sums += squares.redistribute(placements=sums.placements) / parameter.shape[1:].numel()
    rates = _compat.local_part(-lr / (sums.sqrt() + eps)).view(-1, *[1] * (grad.dim() - 1))
    _compat.local_part(parameter).addcmul_(_compat.local_part(grad), rates)
