from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT
from torch.optim.sgd import sgd

from torch_ext._compat import fused_sgd_is_right
from torch_ext.optim._base import Group, RowOptimizer, Update, dense_batches


class SGD(RowOptimizer):
    """`torch.optim.SGD`, which for a sparse gradient updates only the rows in it."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        momentum: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "dampening": 0,  # torch.optim.SGD needs it in a state dict
        }
        super().__init__(params, defaults)

    def _check_options(self, group: Group) -> None:
        super()._check_options(group)
        if group["nesterov"] and group["momentum"] == 0:
            raise ValueError(f"{self._name}: expected a momentum with nesterov=True, but got 0")

    def _state_names(self, group: Group) -> tuple[str, ...]:
        return ("momentum_buffer",) if group["momentum"] != 0 else ()

    def _step_group(self, group: Group, updates: list[Update]) -> None:
        options: dict[str, Any] = {
            name: float(group[name]) for name in ("lr", "momentum", "weight_decay")
        }
        options["nesterov"] = bool(group["nesterov"])
        for update in updates:
            if update.ids is not None:
                update.step_rows("SGD", **options)
        for fused, batch in dense_batches(updates, fused_sgd_is_right):
            sgd(
                [each.weights for each in batch],
                [each.values for each in batch],
                [state for each in batch for state in each.states],
                foreach=False,
                fused=fused,
                dampening=0,
                maximize=False,
                **options,
            )
